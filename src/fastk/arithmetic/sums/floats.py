"""The sum of a row of floats or their products, estimated in one float64 or in two.

The fold also finds the sum of the absolute values, which bounds the error, and the least nonzero one. Every term is a
multiple of the latter's last place, which often proves the estimate exact. That matters, since short sums often tie,
and long ones may cancel.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import cache, reduce
from typing import NamedTuple

from fastk.arithmetic.floating import two_product, two_sum
from fastk.arithmetic.sums.terms import Term, float_digits
from fastk.ir.lane import F32, F64, U32, U64, Lane
from fastk.ir.reducer import BATCH_DEPTH, Batch, Reducer, row_state
from fastk.ir.vec import Vec

#: Twice the relative error of one rounding. The factor of two covers the roundings in computing the bounds.
ROUNDING = 2.0**-52
#: What an addition drops counts so many times, so that it is never taken for the bound of an exact batch.
SLACK = 128
#: Stands in for an error that may have underflowed.
_TINY = 2.0**-1000


class Approximation(NamedTuple):
    """The number lies within `error` of `high + low`."""

    high: Vec
    low: Vec
    error: Vec

    @staticmethod
    def of_sum(parts: Sequence[Vec]) -> Approximation:
        zero = Vec.constant(0, F64)
        return reduce(Approximation.plus, [Approximation(each, zero, zero) for each in parts])

    def plus(self, other: Approximation) -> Approximation:
        high, lacking = two_sum(self.high, other.high)
        low, dropped = two_sum(self.low, lacking)
        dropped = abs(dropped)
        if other.low.op != "constant":  # The only constant is 0.
            low, more = two_sum(low, other.low)
            dropped += abs(more)
        # `min` makes an overflow's NaN infinite, so that the error is NaN only if one of the two was.
        rounded_off = (dropped * SLACK).min(math.inf)
        return Approximation(high, low, self.error + other.error + rounded_off)

    def in_multiples(self, quantum: Vec) -> Approximation:
        """If all terms are multiples of a power of two, so is the error. One under `quantum` is then zero."""
        return self._replace(error=(self.error < quantum).select(0, self.error))

    def normalized(self) -> Approximation:
        """The same number, with `high` rounded to nearest."""
        return Approximation(*two_sum(self.high, self.low), self.error)

    def times(self, factor: Vec) -> Approximation:
        high, lacking = two_product(self.high, factor)
        low = self.low * factor + lacking
        error = self.error * abs(factor) + (abs(self.low * factor) + abs(low)) * ROUNDING + _TINY
        is_exact = self.error.equal(0) & self.low.equal(0)
        return Approximation(high, low, is_exact.select(0, error)).normalized()

    def over(self, divisor: Vec) -> Approximation:
        """For a positive, whole divisor."""
        high = self.high / divisor
        rest, dropped = two_sum((-high).fma(divisor, self.high), self.low)
        low = rest / divisor
        missed = self.error + (abs(dropped) + abs((-low).fma(divisor, rest))) * 2
        return Approximation(high, low, missed.equal(0).select(0, missed / divisor + _TINY)).normalized()


#: The roundings that a term of the widest formula meets before it is added.
_ROUNDINGS_IN_TERM = 24
_DEPTH = BATCH_DEPTH + _ROUNDINGS_IN_TERM
#: A batch's error relative to the sum of its absolute values, for a state of one float64 or two. The second collects
#: each addition's exact error, and is itself rounded twice in each later addition.
_BATCH_ERROR = {1: _DEPTH * ROUNDING, 2: _DEPTH**2 * ROUNDING**2}
#: A batch is exact while its absolute values add up to fewer quanta than this. A hundredth covers that sum's error.
_EXACT_QUANTA = {1: 0.99 * 2.0**53, 2: 2.0**105 / _DEPTH}
assert SLACK > _DEPTH
#: Wider floats often hold pixels or narrower floats, whose long sums tie. So the fold notes which bits they use.
_MOST_ASSUMED_BITS = 11
_LEAST_SAFE_PRODUCT = 2.0**-900


@cache
def _reducer(parts: int, precision: int, size_lane: Lane, has_size: bool, watched: tuple[Lane, ...]) -> Reducer:
    """An element gives its `parts`, its size if that differs, its `_least_key`, and the bits of `watched` factors."""
    first_note = parts + has_size

    def notes(a: Sequence[Vec], b: Sequence[Vec]) -> list[Vec]:
        return [a[0].min(b[0]), *map(Vec.__or__, a[1:], b[1:])]

    def in_batch(a: Sequence[Vec], b: Sequence[Vec]) -> list[Vec]:
        high, lacking = two_sum(a[0], b[0])
        sums = [high, a[1] + b[1] + lacking] if parts == 2 else [high]
        return [*sums, *([a[parts] + b[parts]] if has_size else []), *notes(a[first_note:], b[first_note:])]

    def widened(batch: Sequence[Vec]) -> list[Vec]:
        low, size = batch[1] if parts == 2 else Vec.constant(-0.0, F64), batch[parts if has_size else 0]
        # Most batches are added exactly, since their least term is seldom far below the others.
        is_exact = size.to(F64) < _size_of(batch[first_note], size_lane) * (_EXACT_QUANTA[parts] * 2.0**-precision)
        return [batch[0], low, is_exact.select(0, size.to(F64) * _BATCH_ERROR[parts]), *batch[first_note:]]

    def in_row(a: Sequence[Vec], b: Sequence[Vec]) -> list[Vec]:
        return [*Approximation(*a[:3]).plus(Approximation(*b[:3])), *notes(a[3:], b[3:])]

    def identity(lanes: Sequence[Lane]) -> list[int]:
        return [0] * (len(lanes) - len(watched) - 1) + [U32.max] + [0] * len(watched)

    return Reducer(in_row, identity, batch=Batch(in_batch, identity, widened, (F64, F64, F64, U32, *watched)))


def _bits(value: Vec) -> Vec:
    return value.view(Lane("u", value.lane.bits))


def _least_key(size: Vec) -> Vec:
    """The leading 32 bits of the float just below. For zero they wrap around to the greatest key."""
    below = _bits(size) - 1
    return below if size.lane == F32 else below.high_half()


def _size_of(key: Vec, lane: Lane) -> Vec:
    return key.view(F32).to(F64) if lane == F32 else (key.to(U64) << 32).view(F64)


def _last_place(bits: Vec) -> Vec:
    """`2**-n`, given the OR of some floats' bits, where `n` is the most significant bits that any of them uses."""
    fraction = bits.lane.bits - (9 if bits.lane == U32 else 12)
    bits = bits.to(U64) | 1 << fraction
    lowest = ((bits & -bits) - 1 | _bits(Vec.constant(2.0**52, F64))).view(F64) - (2.0**52 - 1)
    return lowest * 2.0 ** -(fraction + 1)


def _product(term: Term, parts: int) -> list[Vec]:
    """The term's value as `parts` float64s: the rounded product, and what that lacks."""
    factors, low = list(term.factors), Vec.constant(-0.0, F64)
    if term.integer and term.integer.magnitude >> 53:
        high, low, _ = Approximation.of_sum(float_digits(term.integer.digits(32), 32)).normalized()
        precision = 106
    elif term.integer:
        high, precision = term.integer.to_float(F64), term.integer.magnitude.bit_length()
    else:
        high, precision = factors[0].value.to(F64), factors.pop(0).precision
    for factor in factors:
        value, had_low, precision = factor.value.to(F64), precision > 53, precision + factor.precision
        high, lacking = two_product(high, value)
        if precision > 53:
            low = low * value + lacking if had_low else lacking
    return [high, low][:parts]


def _may_underflow(term: Term) -> bool:
    return len(term.factors) > 1 and any(each.value.lane == F64 for each in term.factors)


def _is_never_negative(term: Term) -> bool:
    """Whether it is plainly a square, a size or a power of e."""
    (value, _), *others = term.factors
    is_square = value.op == "mul" and value.args[0] is value.args[1]
    return not others and not term.integer and (is_square or value.op in ("abs", "ldexp"))


def _size(term: Term, product: Vec) -> Vec:
    """The absolute value. It is infinite where the product may have underflowed, which puts the row in doubt."""
    if len(term.factors) == 1 and not term.integer:
        return term.factors[0].value if _is_never_negative(term) else abs(term.factors[0].value)
    if not _may_underflow(term):
        return abs(product)
    are_nonzero = reduce(operator.and_, [each.value.not_equal(0) for each in term.factors])
    if term.integer:
        are_nonzero &= term.integer.vec.not_equal(0)
    return (are_nonzero & (abs(product) < _LEAST_SAFE_PRODUCT)).select(math.inf, abs(product))


def total(term: Term, parts: int) -> Approximation:
    """Each row's sum, without the scales and the denominator.

    If a term is not finite, `high` is the IEEE sum. The error is NaN only if a term's rounded product is.
    """
    integer_bits = term.integer.magnitude.bit_length() if term.integer else 0
    precision = integer_bits + sum([each.precision for each in term.factors])
    watched = [each for each in term.factors if each.precision > _MOST_ASSUMED_BITS]
    product, seen = _product(term, parts), [_bits(each.value) for each in watched]
    size = _size(term, product[0])
    sizes = [] if _is_never_negative(term) else [size]
    reducer = _reducer(parts, precision, size.lane, bool(sizes), tuple([each.lane for each in seen]))
    high, low, error, least, *used = row_state(reducer, *product, *sizes, _least_key(size), *seen)
    assumed = precision - sum([each.precision for each in watched])
    quantum = reduce(operator.mul, map(_last_place, used), _size_of(least, size.lane) * 2.0**-assumed)
    # One float64 adds exactly while the sizes add up to less than 2**52 quanta, which is an error of `_DEPTH` quanta.
    return Approximation(high, low, error).in_multiples(quantum * _DEPTH if parts == 1 else quantum)
