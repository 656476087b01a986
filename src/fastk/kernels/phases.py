"""A recipe that fits no single plan runs as a list of phases, each with a plan of its own.

Only the results of reductions wait between them.
"""

import itertools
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
from fastk.core.tensors import as_tensor, codes_of, lazy_adapter
from fastk.jit.native.call_records import Mode, Part, PartBytes
from fastk.kernels.elementwise import Elementwise, traced
from fastk.kernels.entry import description_of
from fastk.kernels.function import Function, Symbolic
from fastk.kernels.operation import Described
from fastk.kernels.options import Options
from fastk.kernels.recipe import Recipe
from fastk.kernels.reduction import Reduction
from fastk.kernels.steps import RecipeStep, Slot
from fastk.runtime.arguments import check_writable, with_codes
from fastk.runtime.scheduler import encoded_part

_MOST_PATTERNS = 256
_SHAPELESS = frozenset({int, float, type(None)})
_FIND = encoded_part(Part(Mode.FIND))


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


class Phase(NamedTuple):
    recipe: Recipe
    #: Places among the call's sources, which are followed by the result of each reduction so far.
    sources: Sequence[int]
    #: Which of the call's results it gives. A reduction that is none of those has no entry.
    results: Sequence[int]
    #: Whether it is a reduction, whose result is one more source for later phases.
    is_kept: bool


def phases_of(
    recipe: Recipe, sources: Sequence[Described], dsts: Sequence[Any], *, is_lazy: bool = False
) -> list[Phase]:
    """Take out one reduction after the other until the rest fits, and then the results of each shape.

    If it `is_lazy`, every reduction is a phase, since it is a set of tasks of its own.
    """
    phases, places, infos = list[Phase](), list(range(len(sources))), list(sources)

    def taking(part: Recipe, used: Sequence[int], results: Sequence[int], is_kept: bool) -> Phase:
        return Phase(part, [places[at] for at in used], results, is_kept)

    while True:
        reductions = recipe.long_reductions(recipe.graph(infos))
        is_mixed = is_lazy and reductions and list(recipe.outputs) != reductions[:1]
        if not is_mixed and not recipe.obstacle(infos, dsts):
            return [*phases, taking(recipe, range(len(infos)), range(recipe.result_count), False)]
        if not reductions:
            break
        slot = reductions[0]
        first, used = recipe.only(slot)
        own = [at for at, each in enumerate(recipe.outputs) if each == slot][:1]
        phases.append(taking(first, used, own, True))
        infos += first.describe([infos[at] for at in used], [dsts[own[0]] if own else None], Options()).results
        places.append(len(sources) + len(phases) - 1)
        values = *recipe.values[: slot.place], len(recipe.sources), *recipe.values[slot.place + 1 :]
        recipe, used = Recipe(values, recipe.outputs, recipe.constants).only(*recipe.outputs)
        places, infos = [places[at] for at in used], [infos[at] for at in used]
    shapes = recipe.result_shapes(infos, infos[0], Options())  # type: ignore[arg-type]
    shapes = [shape if dst is None else dst.shape for shape, dst in zip(shapes, dsts, strict=True)]
    groups = [[at for at, each in enumerate(shapes) if each == shape] for shape in sorted(set(shapes), key=math.prod)]
    if len(groups) == 1:
        groups = [[at] for at in groups[0]]
    return phases + [taking(*recipe.only(*[recipe.outputs[at] for at in own]), own, False) for own in groups]


def inferred(recipe: Recipe, sources: Sequence[Described]) -> TensorInfo:
    """The description of the only result of a recipe, which may need phases."""
    infos = list(sources)
    for phase in (
        phases_of(recipe, sources, [None]) if recipe.reductions else [Phase(recipe, range(len(infos)), [0], False)]
    ):
        infos += phase.recipe.describe([infos[at] for at in phase.sources], [None], Options()).results
    return infos[-1]  # type: ignore[return-value]


def _pattern_of(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments' types and ranks, and which of their extents are 1 or equal to each other."""
    types = tuple(map(type, arguments))
    shapes = [
        each.shape
        for each, cls in zip(arguments, types, strict=True)
        if cls not in _SHAPELESS and hasattr(each, "shape")
    ]
    extents = [1, *itertools.chain(*shapes)]
    return types, *map(len, shapes), *map(extents.index, extents)


class _PhasedFunction(Function):
    """Keeps the phases of each pattern of arguments. They suit any, so a false match costs only time."""

    operation: Recipe

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._phases: dict[object, list[tuple[Phase, Function]]] = {}

    def _on_miss(self, *given: Any, **keywords: Any) -> Any:
        if self._phases and (calls := self._phases.get(_pattern_of(given))):
            return _in_phases(calls, *self._sorted_out(given)[:2])
        return super()._on_miss(*given, **keywords)

    def intercept(self, arguments: Sequence[Any], keywords: dict[str, Any], part: Sequence[PartBytes]) -> Any:
        sources, outs, _ = self._sorted_out(arguments)
        if any(isinstance(each, Symbolic | list | tuple) for each in sources):
            return super().intercept(arguments, keywords, part)
        infos = list(map(description_of, sources, self._names.sources))
        dsts = [None if out is None else description_of(out, "out") for out in outs]
        phases = phases_of(self.operation, infos, dsts, is_lazy=any(map(lazy_adapter, sources)))
        if len(phases) == 1:
            return super().intercept(arguments, keywords, part)
        are_values = [*map(is_value, sources), *[False] * len(phases)]
        calls = [(each, function_of(each.recipe, tuple([are_values[at] for at in each.sources]))) for each in phases]
        self._phases = (self._phases if len(self._phases) < _MOST_PATTERNS else {}) | {_pattern_of(arguments): calls}
        return _in_phases(calls, sources, outs)


def _in_phases(calls: Sequence[tuple[Phase, Function]], given: Sequence[Any], outs: Sequence[Any]) -> Any:
    """No `out` is written until no later phase can refuse the call, or read what was there."""
    sources, results, copies, last = list(given), list(outs), list[int](), []
    for phase, function in calls:
        arguments = [sources[at] for at in phase.sources]
        if phase.is_kept:  # A reduction that is also a result takes the type of its `out`.
            sources.append(function.call(*arguments, _blank_like(outs[phase.results[0]]) if phase.results else None))
        else:
            last.append((phase.results, function, arguments, [outs[at] for at in phase.results]))
    is_direct = len(last) == 1 or _are_ready(last, sources, outs)
    for places, function, arguments, own in last:
        if not is_direct and places is not last[-1][0]:
            own = list(map(_blank_like, own))
            copies += [at for at in places if outs[at] is not None]
        found = function.call(*arguments, *own)
        for at, result in zip(places, found if len(own) > 1 else [found], strict=True):
            results[at] = result
    for at in copies:
        results[at] = FUNCTIONS["cast"](results[at], out=outs[at])
    return tuple(results) if len(outs) > 1 else results[0]


def _are_ready(calls: Sequence[Any], sources: Sequence[Any], outs: Sequence[Any]) -> bool:
    """Whether each call has a plan for its arguments, and no `out` shares memory with another array."""
    arrays = [each for each in sources if type(each) not in (int, float) and not is_value(each)]
    for out in [each for each in outs if each is not None]:
        for other in arrays:
            if not type(out) is type(other) is np.ndarray or np.may_share_memory(out, other):
                return False
        arrays.append(out)
    found = [function.call_if_planned(*arguments, *own, _FIND) for _, function, arguments, own in calls]
    return NotImplemented not in found


def _blank_like(out: Any) -> Any:
    """A temporary of the type and shape of `out`, which is checked now so that a bad one leaves nothing written."""
    if out is None:
        return None
    tensor = as_tensor(out, "out", writable=True)
    check_writable(codes_of(tensor), "out")
    return with_codes(tensor, np.empty_like(codes_of(tensor)))


@lru_cache(maxsize=256)
def function_of(recipe: Recipe, are_values: tuple[bool, ...] = ()) -> Function:
    """`are_values` only keys the cache: traces with numbers in different places must not share plans."""
    return _PhasedFunction(recipe) if recipe.reductions or recipe.result_count > 1 else Function(recipe)


def run(recipe: Recipe, sources: Sequence[Any], outs: Sequence[Any]) -> Any:
    return function_of(recipe, tuple(map(is_value, sources))).call(*sources, *outs)
