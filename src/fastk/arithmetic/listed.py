"""Operands that are lists of numbers. Each entry means what it would mean as a number on its own."""

import operator
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fastk.arithmetic.exact import Exact, lane_for
from fastk.core.scalars import as_float
from fastk.ir.lane import Lane
from fastk.ir.vec import Vec


def _looked_up(index: Vec, entries: Sequence[float], lane: Lane) -> Vec:
    """Tables have few lengths, since the length selects code."""
    table = np.zeros(max(16, 1 << (len(entries) - 1).bit_length()), f"{lane.kind}{lane.itemsize}")
    table[: len(entries)] = entries
    return index.lookup(table, lane)


def floats(index: Vec, values: Sequence[Any], lane: Lane) -> Vec:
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


def as_ratio(number: Exact | Fraction | Ratio) -> Ratio:
    if isinstance(number, Fraction):
        return Ratio(*map(Exact.any_parameter, number.as_integer_ratio()))
    return number if isinstance(number, Ratio) else Ratio(number, Exact.constant(1))


def over_one_denominator(numbers: Sequence[Exact | Fraction | Ratio]) -> tuple[list[Exact], Exact]:
    """The numerators, and their denominator."""
    numerators, denominators = zip(*map(as_ratio, numbers), strict=True)
    scaled = [reduce(operator.mul, denominators[:at] + denominators[at + 1 :], n) for at, n in enumerate(numerators)]
    return scaled, reduce(operator.mul, denominators)
