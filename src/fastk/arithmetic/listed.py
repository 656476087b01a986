"""Operands that are lists of numbers. Each entry means what it would mean as a number on its own."""

import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

import numpy as np

from fastk.arithmetic import integer
from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.rounding import IntegerResult
from fastk.core.scalars import Scalar, as_float
from fastk.jit.lane import U8, Lane
from fastk.jit.vec import Vec

_ONE = Fraction(1)


def _looked_up(index: Vec, entries: Sequence[float], lane: Lane) -> Vec:
    """Tables have few lengths, since the length selects code."""
    table = np.zeros(max(16, 1 << (len(entries) - 1).bit_length()), f"{lane.kind}{lane.itemsize}")
    table[: len(entries)] = entries
    return index.lookup(table, lane)


def floats(index: Vec, values: Sequence[Scalar], lane: Lane) -> Vec:
    real = _looked_up(index, [as_float(each.real, lane.bits) for each in values], lane)
    if not any(isinstance(each, complex) for each in values):
        return real
    return real.with_imag(_looked_up(index, [as_float(each.imag, lane.bits) for each in values], lane))


def _integers(index: Vec, values: Sequence[int]) -> Exact:
    lane = lane_for(min(values), max(values))
    limb = Lane("u", min(lane.bits, 64))
    limbs = [
        _looked_up(index, [each >> at & limb.max for each in values], limb).to(Lane("u", lane.bits)) << at
        for at in range(0, lane.bits, 64)
    ]
    return Exact(reduce(operator.or_, limbs).view(lane), lane.min, lane.max)


class Ratio(NamedTuple):
    """Fractions that differ between elements. The denominators are positive."""

    numerator: Exact
    denominator: Exact


def exact(index: Vec, values: Sequence[Fraction]) -> Exact | Ratio:
    numerators, denominators = zip(*[each.as_integer_ratio() for each in values], strict=True)
    numerator = _integers(index, numerators)
    return numerator if max(denominators) == 1 else Ratio(numerator, _integers(index, denominators))


def _as_ratio(number: integer.Number | Ratio) -> Ratio:
    if isinstance(number, Fraction):
        return Ratio(*map(Exact.any_parameter, number.as_integer_ratio()))
    return number if isinstance(number, Ratio) else Ratio(number, Exact(Vec.constant(1, U8), 1, 1))


def over_one_denominator(a: integer.Number | Ratio, b: integer.Number | Ratio) -> tuple[Exact, Exact, Exact]:
    """The two numerators, and their denominator."""
    (an, ad), (bn, bd) = _as_ratio(a), _as_ratio(b)
    return an * bd, bn * ad, ad * bd


_OF_NUMERATORS: dict[Callable[..., Vec], Callable[[Exact, Exact], Exact]] = {
    integer.add: Exact.__add__,
    integer.sub: Exact.__sub__,
    integer.minimum: Exact.min,
    integer.maximum: Exact.max,
}


def of_ratios(
    function: Callable[..., Vec], result: IntegerResult, *operands: integer.Number | Ratio, scale: Fraction = _ONE
) -> Vec:
    """An integer `function`, as one exact division."""
    if function is integer.identity:
        return integer.div(result, *_as_ratio(*operands))
    a, b, denominator = over_one_denominator(*operands)
    if function is integer.div:
        return integer.div(result, a, b, scale)
    if function is integer.mul:
        first, second = map(_as_ratio, operands)
        return integer.div(result, first.numerator * second.numerator, denominator, scale)
    return integer.div(result, _OF_NUMERATORS[function](a, b), denominator)
