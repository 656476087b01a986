"""Operands that are lists of numbers. Each entry means what it would mean as a number on its own."""

import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.formulas import Formula
from fastk.core.scalars import as_float
from fastk.ir.lane import Lane
from fastk.ir.vec import Vec


def _looked_up(index: Vec, entries: Sequence[float], lane: Lane) -> Vec:
    """`entries[index]`. The length of a table selects code, so it is padded to a power of two."""
    if len(entries) == 1:
        return Vec.parameter(entries[0], lane)
    table = np.zeros(max(16, 1 << (len(entries) - 1).bit_length()), f"{lane.kind}{lane.itemsize}")
    table[: len(entries)] = entries
    return index.lookup(table, lane)


def floats(index: Vec, values: Sequence[Any], lane: Lane) -> Vec:
    real = _looked_up(index, [as_float(each.real, lane.bits) for each in values], lane)
    if not any(isinstance(each, complex) for each in values):
        return real
    return real.with_imag(_looked_up(index, [as_float(each.imag, lane.bits) for each in values], lane))


def _integers(index: Vec, values: Sequence[int]) -> Exact:
    """`values[index]`. Entries of over 64 bits come from a table for each 64."""
    lane = lane_for(min(values), max(values))
    limb = Lane("u", min(lane.bits, 64))
    limbs = [
        _looked_up(index, [each >> at & limb.max for each in values], limb).to(Lane("u", lane.bits)) << at
        for at in range(0, lane.bits, 64)
    ]
    return Exact(reduce(operator.or_, limbs).view(lane), min(values), max(values))


def exact(index: Vec, values: Sequence[Fraction]) -> Exact | Formula:
    if len(values) == 1:
        return Formula.of(values[0])
    numerators, denominators = zip(*[each.as_integer_ratio() for each in values], strict=True)
    if (scale := math.lcm(*denominators)) >= 1 << 64:
        return Formula.of(_integers(index, numerators)) / _integers(index, denominators)
    numerator = _integers(index, [int(each * scale) for each in values])
    return numerator if scale == 1 else Formula.of(numerator) / scale
