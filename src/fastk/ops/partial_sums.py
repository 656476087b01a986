"""Exact sums of parts of rows, for Dask, as digits that can be added up in any order and rounded at the end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastk.arithmetic.operand import Operand
from fastk.arithmetic.sums.rounding import settled
from fastk.arithmetic.sums.terms import amounts_of
from fastk.core.arrays import Array
from fastk.core.data_type import ElementType
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.ir.lane import BOOL, F64, I32
from fastk.ir.passes import Result
from fastk.ir.reducer import NAN_COUNTER, SPECIAL_COUNTERS, ExactSum, Tally
from fastk.ir.vec import Vec
from fastk.kernels import terms
from fastk.kernels.function import Function
from fastk.kernels.operation import Described, Operation
from fastk.kernels.options import Options
from fastk.kernels.recipe import Recipe
from fastk.kernels.reduction import Reduction, Rows
from fastk.ops.sums import Sum, joined
from fastk.runtime.work import Work

#: The digits of 32 bits in a counter. As many spare counters cover a part whose zero points need wider arithmetic.
_DIGITS = 4


def _amounts(recipe: Recipe, sources: Sequence[Described]) -> tuple[Rows, list[tuple[list[Vec], ExactSum]]]:
    """The rows of the recipe's one sum, and `amounts_of` its real part and any imaginary part."""
    ((_, step),), values = recipe.reductions, recipe.all_values(sources, [None], Options())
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
        return Work(tensors, dsts, rows.whole, amounts, "reduction", [Result(0)], rows.from_end, Tally.AMOUNTS)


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


class PartialSums(NamedTuple):
    """For a recipe that ends in a sum. Each row's digits are one `record`."""

    rows: Rows
    exact: ExactSum
    parts: int

    @staticmethod
    def of(recipe: Recipe, sources: Sequence[TensorInfo]) -> PartialSums:
        rows, parts = _amounts(recipe, sources)
        return PartialSums(rows, parts[0][1]._replace(counters=parts[0][1].counters + _DIGITS), len(parts))

    @property
    def record(self) -> np.dtype[Any]:
        return np.dtype([("digits", np.int64, (self.parts, self.exact.counters + _DIGITS))])

    def of_part(self, recipe: Recipe, sources: Sequence[Any], shape: Shape) -> Array:
        """The records of the same recipe on parts of its sources. Their `shape` keeps the reduced axes."""
        records, count = np.zeros(shape, self.record), self.exact.counters
        for part in range(self.parts):
            counters, digits = np.zeros((*shape, 2 * count), np.int64), records["digits"][..., part, :]
            _tallying(recipe, part, count).call(*sources, counters[..., 0])
            counters[..., : 2 * SPECIAL_COUNTERS] = counters[..., : 2 * SPECIAL_COUNTERS] > 0
            counters[..., 2 * NAN_COUNTER] |= self.exact.length == 0  # The mean of no elements.
            for at in range(_DIGITS):
                digits[..., at : at + count] += counters.view(np.int32 if at == 3 else np.uint32)[..., at::_DIGITS]
        return records

    @staticmethod
    def added(records: Array, axes: Shape) -> Array:
        digits = records["digits"].sum(axes, keepdims=True)
        total = np.empty(digits.shape[:-2], records.dtype)
        total["digits"] = digits
        return total

    def rounded(self, records: Array, element: ElementType) -> Any:
        exact = self.exact._replace(counters=self.exact.counters + 2 * _DIGITS)
        return _rounding(exact, self.parts).call(*np.moveaxis(records["digits"], -2, 0), None, -1, element)
