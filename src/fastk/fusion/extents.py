"""Shapes that change from call to call, and the slices, widths and extents that a body works out from them.

Known ones give the fastest code. So they are placeholders only once a trace has failed to hold for a later call.
"""

import operator
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from fastk.core.numbers import is_value
from fastk.core.scalars import as_index
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.tensors import lazy_adapter
from fastk.fusion.placeholder import Placeholder, known
from fastk.fusion.prelude import Name
from fastk.ir.sizes import Facts, Size, evaluated
from fastk.kernels.entry import description_of
from fastk.kernels.recipe import Recipe
from fastk.kernels.steps import Slot, View
from fastk.kernels.views.given import Given, WithGiven, ruler

#: A ruler is so much longer than its number, which may then be negative.
_RULER_OFFSET = 1 << 30


def _may_vary(tape: Any) -> bool:
    """Dask would cut a ruler into chunks."""
    is_lazy = any(lazy_adapter(each) for each in tape.sources if not is_value(each))
    return tape.has_missed and tape.has_placeholders and not tape.doubt and not is_lazy


def shape_of(tape: Any, slot: Slot) -> tuple[Any, ...]:
    """The shape of a traced value. If it can, the prelude works out the extents that vary."""
    recipe, used = Recipe(tuple(tape.values), (slot,)).only(slot)
    tensors = [at for at in used if not is_value(tape.sources[at])]
    if not _may_vary(tape) or not all(hasattr(tape.sources[at], "shape") for at in tensors):
        return tape.described(slot).shape  # type: ignore[no-any-return]
    tape.described(slot, "ndim")
    infos = list(map(description_of, recipe.stand_ins([tape.sources[at] for at in used], {})))
    graph, shapes = recipe.graph(infos), [each.shape for each in infos if isinstance(each, TensorInfo)]
    sizes = graph.nodes[recipe.outputs[0].place].shape
    extents = lru_cache(maxsize=64)(partial(_extents, sizes, graph.facts, _ones(shapes)))
    names = map(tape.shape_in_prelude, tensors)
    whole, shape = tape.prelude.call(extents, *names), list[Any](extents(*shapes))
    for axis, size in enumerate(sizes):
        if not isinstance(size, int):
            shape[axis] = Placeholder(tape, name := tape.prelude.call(operator.getitem, whole, axis), shape[axis])
            if isinstance(tape.values[slot.place], int):
                tape.extents[name] = slot, axis, 0
    return tuple(shape)


def _ones(shapes: Sequence[Shape]) -> list[list[bool]]:
    return [[extent == 1 for extent in shape] for shape in shapes]


def _extents(sizes: Sequence[Size], facts: Facts, ones: object, *shapes: Shape) -> Shape:
    """An exception tells the prelude that its trace does not hold."""
    if _ones(shapes) != ones or not facts.hold_for(shapes):
        raise LookupError
    return tuple([evaluated(size, shapes) for size in sizes])


class ViewNumbers:
    """Reads the integers of one view of `x`. Those that may change become `Given`s, each with an operand."""

    def __init__(self, x: Any) -> None:
        self._tape, self._operands = x.tape, [x]

    def read(self, number: Any, argument: str) -> Any:
        is_varying = isinstance(number, Placeholder) and type(number.value) is int and type(number.name) is Name
        if not (is_varying and _may_vary(self._tape) and abs(number.value) < _RULER_OFFSET // 2):
            return as_index(known(number), argument)
        name, offset = self._tape.prelude.less_constants(number.name)
        if name not in self._tape.extents:
            own = self._tape.source(_ruler(number.value - offset), self._tape.prelude.call(_ruler, name))
            self._tape.extents[name] = own, 0, -_RULER_OFFSET
        slot, axis, start = self._tape.extents[name]
        self._operands.append(self._tape.at(slot))
        return Given(len(self._operands) - 1, axis, start + offset)

    def recorded(self, view: View) -> Any:
        return self._tape.view(WithGiven(view) if self._operands[1:] else view, self._operands)


def _ruler(number: int) -> Any:
    return ruler(number + _RULER_OFFSET)
