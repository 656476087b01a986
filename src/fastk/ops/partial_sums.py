"""Exact sums of parts of rows, for Dask.

A part's sum is a long integer in base 2**32, whose digits are int64s. So the digits of many parts can be added in
any order without a carry, and only the total is rounded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, reduce
from operator import add
from typing import Any

import numpy as np

from fastk.arithmetic.computed import Computed, exact_value
from fastk.arithmetic.operand import Operand
from fastk.arithmetic.sums.rounding import settled
from fastk.arithmetic.sums.terms import amounts_of
from fastk.core.arrays import Array
from fastk.core.data_type import ElementType
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.tensors import codes_of
from fastk.ir.lane import BOOL, F64, I32
from fastk.ir.reducer import MOST_DIVISOR_BITS, NAN_COUNTER, SPECIAL_COUNTERS, ExactSum, Tally
from fastk.ir.vec import Vec
from fastk.kernels import terms
from fastk.kernels.elementwise import Elementwise, traced
from fastk.kernels.function import Function
from fastk.kernels.operation import Described, Operation, loaded
from fastk.kernels.options import Options
from fastk.kernels.recipe import Recipe
from fastk.kernels.reduction import Reduction, Rows
from fastk.ops.partial_results import Location, Partials
from fastk.ops.sums import Sum, joined
from fastk.runtime.work import Work

#: How many digits one 128-bit counter of a tally spans.
_DIGITS = 4


def _amounts(recipe: Recipe, sources: Sequence[Described]) -> tuple[Rows, list[tuple[list[Vec], ExactSum]]]:
    """The rows of the recipe's one sum, and `amounts_of` its real part and any imaginary part."""
    ((_, step),), values = recipe.reductions, recipe.all_values(loaded(sources), [None], Options())
    assert isinstance(step.operation, Sum)
    operands = [values[each.place] for each in step.slots]
    rows = step.operation.rows([each.info.shape for each in operands], step.options)
    length = math.prod([rows.whole[axis] for axis in rows.axes]) if step.operation.is_mean else 1
    parts = map(amounts_of, terms.parts_of(operands, rows))
    return rows, [(amounts, exact._replace(length=length)) for amounts, exact in parts]


@dataclass(frozen=True, eq=False)
class _Tallying(Operation):
    """Its `dst` is the first word of each row's counters."""

    recipe: Recipe
    part: int
    counters: int

    def describe(self, sources: Sequence[Described], dsts: Sequence[Any], options: Options) -> Work:
        rows, parts = _amounts(self.recipe, sources)
        amounts, exact = parts[self.part]
        assert exact.counters <= self.counters
        tensors: Any = sources
        return Work(tensors, dsts, rows.whole, amounts, "reduction", (), rows.from_end, Tally.AMOUNTS)


@lru_cache(maxsize=64)
def _tallying(recipe: Recipe, part: int, counters: int) -> Function:
    return Function(_Tallying(recipe, part, counters, name="sum", sources=recipe.sources))


@dataclass(frozen=True, eq=False)
class _Rounding(Reduction):
    """Its sources hold the digits of each part along their last axis."""

    exact: ExactSum
    selects = False

    def reduced(
        self, sources: Sequence[Operand], rows: Rows, dsts: Sequence[TensorInfo | None], options: Options
    ) -> list[Operand]:
        assert options.dtype
        zero, always, bit = Vec.constant(0, F64), Vec.constant(1, BOOL), Vec.index(rows.from_end).to(I32) * 32
        rounding = terms.rounding_to(options.dtype)
        parts = [settled(zero, zero, always, [each.stored, bit], self.exact, rounding) for each in sources]
        return [Operand(TensorInfo.checked(rows.shape, options.dtype), joined(parts, options.dtype))]


@lru_cache(maxsize=64)
def _rounding(exact: ExactSum, parts: int) -> Function:
    return Function(_Rounding(exact, name="sum", sources=("real", "imag")[:parts], options=("axis", "dtype")))


@dataclass(frozen=True, eq=False, kw_only=True)
class _Weighting(Elementwise):
    """Like `_Rounding`, for a sum of integers whose denominator is too long for that. Each source is one digit."""

    unit: Fraction

    def trace(self, sources: Sequence[Any], dst: TensorInfo | None, options: Options) -> Operand:
        digits = [exact_value(each) * (self.unit * 2 ** (32 * at)) for at, each in enumerate(sources)]
        return traced("cast", Computed.of(reduce(add, digits), sources, sources[0].info), dtype=options.dtype)


@lru_cache(maxsize=64)
def _weighting(unit: Fraction, count: int) -> Function:
    return Function(_Weighting(unit=unit, name="sum", sources=("digit",) * count, options=("dtype",)))


@dataclass(frozen=True)
class PartialSums(Partials):
    """For a recipe that ends in a sum. A record has a row's digits."""

    exact: ExactSum
    #: 1 for real values, and 2 for complex ones.
    parts: int
    element: ElementType
    #: Gives the recipe and the sources for the pieces at a location, each with its own share of any scales.
    localized: Callable[[Location, Sequence[Any]], tuple[Recipe, Sequence[Any]]]

    @staticmethod
    def of(
        recipe: Recipe, sources: Sequence[TensorInfo], element: ElementType, localized: Any
    ) -> tuple[Rows, PartialSums]:
        rows, parts = _amounts(recipe, sources)
        _, exact = parts[0]
        # A piece has zero points of its own, which may need wider arithmetic. Spare counters leave room for that.
        return rows, PartialSums(exact._replace(counters=exact.counters + _DIGITS), len(parts), element, localized)

    @property
    def record(self) -> np.dtype[Any]:
        return np.dtype([("digits", np.int64, (self.parts, self.exact.counters + _DIGITS))])

    def of_piece(self, pieces: Sequence[Any], location: Location, axes: Shape) -> Array:
        recipe, sources = self.localized(location, pieces)
        shape = [1 if axis in axes else stop - start for axis, (start, stop) in enumerate(location)]
        records, count = np.zeros(shape, self.record), self.exact.counters
        for part in range(self.parts):
            counters, digits = np.zeros((*shape, 2 * count), np.int64), records["digits"][..., part, :]
            _tallying(recipe, part, count).call(*sources, counters[..., 0])
            # Of infinities and NaN it matters only whether there are any, so their counts must not carry.
            counters[..., : 2 * SPECIAL_COUNTERS] = counters[..., : 2 * SPECIAL_COUNTERS] > 0
            counters[..., 2 * NAN_COUNTER] |= self.exact.length == 0  # The mean of no elements is NaN.
            for at in range(_DIGITS):
                digit_type = np.int32 if at == _DIGITS - 1 else np.uint32  # A counter's top digit has its sign.
                digits[..., at : at + count] += counters.view(digit_type)[..., at::_DIGITS]
        return records

    def merged(self, records: Array, axis: int) -> Array:
        digits = records["digits"].sum(axis, keepdims=True)
        total = np.empty(digits.shape[:-2], records.dtype)
        total["digits"] = digits
        return total

    def finished(self, records: Array, place: int) -> Array:
        return codes_of(self._rounded(records, self.element))

    def _rounded(self, records: Array, element: ElementType) -> Any:
        """Each record's value, rounded once to `element`."""
        exact = self.exact._replace(counters=self.exact.counters + 2 * _DIGITS)
        if exact.denominator >> MOST_DIVISOR_BITS and exact.length:
            digits = np.moveaxis(records["digits"][..., 0, SPECIAL_COUNTERS:], -1, 0)
            unit = Fraction(2) ** exact.lowest / (exact.denominator * exact.length)
            return _weighting(unit, len(digits)).call(*digits, None, element)
        exact = exact._replace(denominator=exact.denominator if exact.length else 1)
        return _rounding(exact, self.parts).call(*np.moveaxis(records["digits"], -2, 0), None, -1, element)
