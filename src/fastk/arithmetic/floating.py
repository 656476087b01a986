"""Real and complex results in float32 or float64 lanes: IEEE, one rounding for each operation."""

import math
from collections.abc import Sequence
from typing import Any

from fastk.arithmetic.operand import Operand, OperandLike, looked_up, numbers_of
from fastk.core.scalars import Real, Variable, as_float, is_complex
from fastk.ir.lane import F64, I64, U64, Lane
from fastk.ir.vec import Vec


def in_lanes(number: OperandLike, lane: Lane) -> Vec:
    """A real or complex number, or a list of them, rounded once."""
    if isinstance(number, Operand):
        values: Sequence[Any] = numbers_of(number)
        real = looked_up(number.stored, [as_float(each.real, lane.bits) for each in values], lane)
        if not any(map(is_complex, values)):
            return real
        return real.with_imag(looked_up(number.stored, [as_float(each.imag, lane.bits) for each in values], lane))
    if isinstance(number, Variable):
        real = (Vec.integer(number) if number.is_long else Vec.variable(number.position)).to(lane)
        return real.with_imag(Vec.variable(number.position, "second").to(lane)) if is_complex(number) else real
    if isinstance(number, complex):
        return in_lanes(number.real, lane).with_imag(in_lanes(number.imag, lane))
    return Vec.parameter(as_float(number, lane.bits), lane)


def _times(value: Vec, scale: Real) -> Vec:
    if scale == 1:
        return value
    if value.lane.kind != "c":
        return value * in_lanes(scale, value.lane)
    factor = in_lanes(scale, Lane("f", value.lane.bits // 2))
    return value * factor.with_imag(factor)


def mul(a: Vec, b: Vec, scale: Real = 1) -> Vec:
    return _times(a * b, scale)


def div(a: Vec, b: Vec, scale: Real = 1) -> Vec:
    return _times(a / b, scale)


def identity(x: Vec) -> Vec:
    return x


def at_least(x: Vec, low: float) -> Vec:
    """NaN stays, here and in `at_most`."""
    return Vec.constant(low, x.lane).max(x)


def at_most(x: Vec, high: float) -> Vec:
    return Vec.constant(high, x.lane).min(x)


def clamp(x: Vec, min: Real, max: Real) -> Vec:
    """These comparisons keep NaN, and either zero at a zero bound; the bounds' signs then settle the zero."""
    low, high, bits = in_lanes(min, x.lane), in_lanes(max, x.lane), Lane("i", x.lane.bits)
    kept, forced = low.view(bits) | bits.max, high.view(bits) & bits.min
    return (high.min(low.max(x)).view(bits) & kept | forced).view(x.lane)


def promoted(value: Vec) -> Vec:
    return value if value.lane.kind == "c" else value.with_imag(0)


def complex_mul(a: Vec, b: Vec, scale: Real = 1) -> Vec:
    if a.lane.kind != "c" or b.lane.kind != "c":
        real, other = (a, b) if a.lane.kind != "c" else (b, a)
        return mul(real, other, scale) if other.lane == real.lane else mul(real.with_imag(real), other, scale)
    by_real, by_imag = a.shuffle_parts(0, 0) * b, a.shuffle_parts(1, 1) * b.shuffle_parts(1, 0)
    return _times((by_real - by_imag).shuffle_parts(0, 3, by_real + by_imag), scale)


def complex_add(a: Vec, b: Vec) -> Vec:
    return promoted(a) + promoted(b)


def complex_sub(a: Vec, b: Vec) -> Vec:
    return promoted(a) - promoted(b)


def conj(x: Vec) -> Vec:
    return x.shuffle_parts(0, 3, -x) if x.lane.kind == "c" else x


def magnitude(x: Vec) -> Vec:
    """`sqrt(re**2 + im**2)` in float64, scaled so that only the result can overflow. Infinity wins over NaN."""
    if x.lane.kind != "c":
        return abs(x)
    real, imag, part = abs(x.real()).to(F64), abs(x.imag()).to(F64), Lane("f", x.lane.bits // 2)
    is_infinite = real.equal(math.inf) | imag.equal(math.inf)
    if part == F64:
        larger = real.max(imag)
        unit = (larger > 2.0**400).select(2.0**-600, (larger < 2.0**-400).select(2.0**600, Vec.constant(1, F64)))
        real, imag = real * unit, imag * unit
    root = (real * real + imag * imag).sqrt()
    return is_infinite.select(math.inf, root / unit if part == F64 else root).to(part)


def complex_equal(a: Vec, b: Vec) -> Vec:
    return a.real().equal(b.real()) & a.imag().equal(b.imag())


def two_sum(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """The rounded sum and exactly what it lacks, unless it overflows (Knuth)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def two_product(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """The same for a product that is not near underflow."""
    product = a * b
    return product, a.fma(b, -product)


def made_odd(value: Vec, excess: Vec | None = None) -> Vec:
    """A float64 that rounds to every narrower float as the exact value does. `excess` has the sign of what it lacks."""
    if excess is None:
        return value
    bits = value.view(I64)
    toward_zero = ((bits ^ excess.view(I64)) < 0).select(bits - 1, bits)
    return excess.equal(0).select(value, (toward_zero | 1).view(F64))


def rounded_to_odd(integers: Vec) -> Vec:
    """64-bit integers as float64 values that round to every narrower float as they do."""
    dropped = (1 << 11) - 1
    sticky = (integers | (integers & dropped) + dropped) & ~dropped
    return (abs(integers).view(U64) < 1 << 53).select(integers, sticky).to(F64)
