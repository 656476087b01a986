"""A recipe that fits no single row program runs in phases. Only the results of its reductions wait between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastk.arithmetic.operand import Operand, OperandLike
from fastk.core.numbers import is_value
from fastk.core.operators import FUNCTIONS
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import as_tensor, codes_of
from fastk.kernels.elementwise import Elementwise, traced
from fastk.kernels.function import Function
from fastk.kernels.operation import Described
from fastk.kernels.options import Options
from fastk.kernels.recipe import Recipe
from fastk.kernels.reduction import Reduction
from fastk.kernels.steps import NeedsPhasesError, RecipeStep, Slot
from fastk.runtime.arguments import check_writable, with_codes

_MOST_PATTERNS = 256


@dataclass(frozen=True, eq=False)
class _StoredOperand(Elementwise):
    """Gives a reduction's operand as an array that can be stored."""

    reduction: Any = None

    def trace(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        value = self.reduction.storable(sources[0])
        return traced("cast", value, dtype=value.info.data_type, quantization=value.info.quantization)

    def __reduce__(self) -> tuple[Any, ...]:
        return _stored_operand, (self.reduction,)


@cache
def _stored_operand(reduction: Reduction) -> _StoredOperand:
    return _StoredOperand(name=f"operand of {reduction.name}", sources=("x",), reduction=reduction)


def operand_of(recipe: Recipe, step: RecipeStep, slot: Slot) -> tuple[Recipe, list[int]]:
    """The recipe that stores one operand of a reducing `step`, and the sources that it needs."""
    values = (*recipe.values, RecipeStep(_stored_operand(step.operation), (slot,), Options()))
    return Recipe(values, recipe.outputs, recipe.constants).only(Slot(len(recipe.values)))


class Phases(NamedTuple):
    """The `first` recipe gives the value at `slot`. For the `rest`, that is one more source after the others."""

    slot: Slot
    first: Recipe
    first_sources: list[int]
    rest: Recipe
    rest_sources: list[int]


@lru_cache(maxsize=256)
def phases_of(recipe: Recipe) -> Phases:
    """Cut after the first reduction.

    If that is the only output, it needs phases because its operand is stacked, so the cut comes after that operand.
    """
    slot, step = recipe.reductions[0]
    if recipe.outputs == (slot,):
        slot = next(each for each in step.slots if isinstance(recipe.values[each.place], RecipeStep))
        first = operand_of(recipe, step, slot)
    else:
        first = recipe.only(slot)
    values = (*recipe.values[: slot.place], len(recipe.sources), *recipe.values[slot.place + 1 :])
    return Phases(slot, *first, *Recipe(values, recipe.outputs, recipe.constants).only(*recipe.outputs))


def inferred(recipe: Recipe, sources: Sequence[Described]) -> TensorInfo:
    """The description of the only result of a recipe, which may need phases."""
    try:
        return recipe.describe(sources, [None], Options()).results[0]
    except NeedsPhasesError:
        _, first, first_sources, rest, rest_sources = phases_of(recipe)
    sources = [*sources, inferred(first, [sources[at] for at in first_sources])]
    return inferred(rest, [sources[at] for at in rest_sources])


def _pattern_of(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments' types and ranks, and which of their extents are 1 or equal to each other."""
    extents = [extent for each in arguments for extent in (*getattr(each, "shape", ()), None)]
    first_place_of = [1, *extents].index
    return *map(type, arguments), *map(first_place_of, extents)


class _PhasedFunction(Function):
    """Remembers the patterns of arguments that needed phases. Phases suit any, so a false match only costs time."""

    operation: Recipe

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._phased: set[object] = set()

    def _on_miss(self, *given: Any, **keywords: Any) -> Any:
        pattern = _pattern_of(given)
        if pattern not in self._phased:
            try:
                return super()._on_miss(*given, **keywords)
            except NeedsPhasesError:
                kept = self._phased if len(self._phased) < _MOST_PATTERNS else set()
                self._phased = kept | {pattern}
        count = len(self.operation.sources)
        return self._in_phases(list(given[:count]), given[count : count + self.operation.result_count])

    def _in_phases(self, sources: list[Any], outs: Sequence[Any]) -> Any:
        slot, first, first_sources, rest, rest_sources = phases_of(self.operation)
        # A reduction that is also a result takes the type of its `out`, but writing there could change a source.
        out = outs[self.operation.outputs.index(slot)] if slot in self.operation.outputs else None
        sources.append(run(first, [sources[at] for at in first_sources], [_blank_like(out)]))
        sources = [sources[at] for at in rest_sources]
        return run(rest, sources, outs) if rest.reductions or len(outs) == 1 else _by_shape(rest, sources, outs)


def _blank_like(out: Any) -> Any:
    """A temporary of the type and shape of `out`, which is checked now so that a bad one leaves nothing written."""
    if out is None:
        return None
    tensor = as_tensor(out, "out", writable=True)
    check_writable(codes_of(tensor), "out")
    return with_codes(tensor, np.empty_like(codes_of(tensor)))


def _by_shape(recipe: Recipe, sources: Sequence[Any], outs: Sequence[Any]) -> tuple[Any, ...]:
    """Results of several shapes. Writing the largest may change a source, so the others go to temporaries first."""

    def computed(places: Sequence[int], outs: Sequence[Any]) -> Any:
        part, used = recipe.only(*[recipe.outputs[at] for at in places])
        return run(part, [sources[at] for at in used], outs)

    described: Any = [each if is_value(each) else TensorInfo(np.shape(each), np.uint8) for each in sources]
    shapes = recipe.result_shapes(described, described[0], Options())
    largest = [at for at, shape in enumerate(shapes) if shape == max(shapes, key=math.prod)]
    small = {at: computed([at], [_blank_like(outs[at])]) for at in range(len(outs)) if at not in largest}
    large = computed(largest, [outs[at] for at in largest])
    results = dict(zip(largest, large if len(largest) > 1 else [large], strict=True))
    results |= {at: each if outs[at] is None else FUNCTIONS["cast"](each, out=outs[at]) for at, each in small.items()}
    return tuple([results[at] for at in range(len(outs))])


@lru_cache(maxsize=256)
def function_of(recipe: Recipe, are_values: tuple[bool, ...] = ()) -> Function:
    """`are_values` only keys the cache: traces with numbers in different places must not share plans."""
    return _PhasedFunction(recipe) if recipe.reductions else Function(recipe)


def run(recipe: Recipe, sources: Sequence[Any], outs: Sequence[Any]) -> Any:
    return function_of(recipe, tuple(map(is_value, sources))).call(*sources, *outs)
