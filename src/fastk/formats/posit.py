"""Posits of 2 to 32 bits, correctly rounded."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any

from fastk.core.scalars import as_index
from fastk.core.status import ValidationError
from fastk.formats.base import Arithmetic, CodedFormat
from fastk.ir.lane import F32, F64, I32, I64, U32, Lane, storage_lane
from fastk.ir.vec import Vec

# With more, the product of two 32-bit posits would overflow float64.
_MAX_ES = 4
_FRACTION_AND_BIAS = {F32: (23, 127), F64: (52, 1023)}


@dataclass(frozen=True, eq=False, repr=False)
class Posit(CodedFormat):
    """A sign, a run of equal bits (the regime), `es` exponent bits and a fraction, in two's complement."""

    es: int

    def __repr__(self) -> str:
        return f"posit({self.bits}, es={self.es})"

    def __reduce__(self) -> tuple[Any, ...]:
        return posit, (self.bits, self.es)

    @property
    def min_value(self) -> float:
        return -(2.0**self._max_exponent)

    @property
    def _max_exponent(self) -> int:
        return self.bits - 2 << self.es

    @property
    def _precision(self) -> int:
        """The most significant bits that a value has."""
        return max(self.bits - 2 - self.es, 1)

    def decode(self, stored: Vec, lane: Lane) -> Vec:
        exact = F32 if self._precision <= 24 and self._max_exponent <= 126 else F64
        fraction, bias = _FRACTION_AND_BIAS[exact]
        signed, unsigned = Lane("i", exact.bits), Lane("u", exact.bits)
        word = (stored.to(U32) << 32 - self.bits).view(I32)
        body = abs(word) << 1
        ones = body >> 31
        run = (body ^ ones | 1).leading_zeros()
        regime = -run ^ ones
        tail = (body << run << 1).view(U32).to(unsigned) << exact.bits - 32
        exponent = ((regime << self.es) + bias).to(signed).view(unsigned)
        magnitude = ((exponent << fraction) + (tail >> exact.bits - fraction - self.es)).view(exact)
        value = magnitude.copysign(word.to(signed).view(exact))
        special = word.equal(0).select(Vec.constant(0, exact), math.nan)
        return body.equal(0).select(special, value).to(lane)

    def encode(self, value: Vec, saturate: bool | None) -> Vec:
        if saturate is False:
            raise ValidationError(f"saturate is False, but {self} never overflows; leave it out")
        if self._max_exponent > 126:
            value = value.to(F64)
        fraction, bias = _FRACTION_AND_BIAS[value.lane]
        width, tail_bits = value.lane.bits, fraction + self.es
        magnitude = abs(value).max(-1 / self.min_value).min(-self.min_value)
        unbiased = magnitude.view(Lane("i", width)) - (bias << fraction)
        below_one = unbiased >> width - 1
        # The word starts with 10 or 01, and an arithmetic shift stretches that into the regime.
        head = below_one & 3 << width - 2 ^ 2 << width - 2
        word = head | (unbiased & (1 << tail_bits) - 1) << width - 2 - tail_bits
        shift = (unbiased >> tail_bits ^ below_one) + (width - self.bits)
        kept = word >> shift  # One bit more than the code has.
        rounds_up = (kept << shift).equal(word).select(kept >> 1 & 1, 1)
        not_a_real = 1 << self.bits - 1
        code = kept + rounds_up >> 1 & not_a_real - 1
        code = (value < 0).select(-code & 2 * not_a_real - 1, code)
        is_real = ~value.is_nan() if saturate else abs(value) < math.inf
        code = is_real.select(value.equal(0).select(0, code), not_a_real)
        return code.to(storage_lane(self))

    def kept_in_range(self, name: str, value: Vec, operands: Sequence[Vec]) -> Vec:
        if name not in ("add", "sub", "mul", "div", "exp", "sigmoid", "pow"):
            return value
        # Of such operands the exact result is finite, and only a sum can be zero.
        regular = [abs(each) < math.inf for each in operands]
        regular += [each.not_equal(0) for each in operands if name in ("mul", "div")]
        regular += [operands[0].not_equal(0) & ~value.is_nan()] * (name == "pow")
        size = abs(value).min(-self.min_value).max(0 if name in ("add", "sub") else -1 / self.min_value)
        return reduce(operator.and_, regular).select(size.copysign(value), value)

    def own_arithmetic(self, name: str) -> Arithmetic | None:
        if name not in _OPERATIONS:
            return None
        return partial(self._correctly_rounded, name)

    def _correctly_rounded(self, name: str, *stored: Vec) -> Vec:
        operation, excess = _OPERATIONS[name]
        # Rounding twice is harmless when the first keeps 2p + 2 bits (Figueroa's theorem).
        needed = 2 * self._precision + 2
        lane = F32 if needed <= 24 and 2 * self._max_exponent <= 126 else F64
        operands = [self.decode(operand, lane) for operand in stored]
        result = operation(*operands)
        if needed > 53:
            result = _rounded_to_odd(result, excess(result, *operands))
        return self.encode(result, None)


def _sum_excess(total: Vec, a: Vec, b: Vec) -> Vec:
    part = total - a
    return (a - (total - part)) + (b - part)


# Each operation, and a value with the sign of its exact result minus its float64 result.
_OPERATIONS: dict[str, tuple[Arithmetic, Arithmetic]] = {
    "add": (operator.add, _sum_excess),
    "sub": (operator.sub, lambda total, a, b: _sum_excess(total, a, -b)),
    "mul": (operator.mul, lambda product, a, b: a.fma(b, -product)),
    "div": (operator.truediv, lambda quotient, a, b: (-quotient).fma(b, a) * b),
    "sqrt": (Vec.sqrt, lambda root, a: (-root).fma(root, a)),
}


def _rounded_to_odd(nearest: Vec, excess: Vec) -> Vec:
    """The odd neighbour of an inexact result, which no later rounding can take for a tie."""
    bits = nearest.view(I64)
    toward_zero = bits + ((bits ^ excess.view(I64)) >> 63)
    return (abs(excess) > 0).select(toward_zero | 1, bits).view(F64)


@cache
def _posit(bits: int, es: int) -> Posit:
    return Posit(f"posit{bits}_es{es}", bits, es)


def posit(bits: int, es: int = 2) -> Posit:
    """The posit format of `bits` bits (2 to 32) with up to `es` exponent bits (0 to 4).

    >>> posit(8).min_value
    -16777216.0
    """
    bits, es = as_index(bits, "bits"), as_index(es, "es")
    if not 2 <= bits <= 32:
        raise ValidationError(f"bits is {bits}; a posit has 2 to 32")
    if not 0 <= es <= _MAX_ES:
        raise ValidationError(f"es is {es}; use 0 to {_MAX_ES}")
    return _posit(bits, es)
