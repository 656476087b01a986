"""`Recipe`: elementwise operations composed into one."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from fastk.arithmetic.operand import Operand, Source
from fastk.core.scalars import Scalar
from fastk.core.tensor_info import Shape, TensorInfo, broadcast_shape
from fastk.kernels import table
from fastk.kernels.elementwise import Elementwise, infos_of, loaded
from fastk.kernels.operation import Operation
from fastk.kernels.options import Options
from fastk.runtime.elementwise import ElementwiseWork
from fastk.runtime.expression import Expression
from fastk.runtime.work import Work

MAX_STEPS, MAX_TENSORS = 256, 64


class Slot(NamedTuple):
    """An earlier value of a recipe."""

    place: int


class Step(NamedTuple):
    operation: Elementwise
    operands: tuple[Slot | Scalar, ...]
    options: Options

    @property
    def key(self) -> Hashable:
        return self.operation, self.options, self.options.spelled(self.operands)


class Recipe(Operation):
    """Each value is a source's index or a step. Recipes that compute the same are equal."""

    name = "fused"

    def __init__(self, values: tuple[int | Step, ...], outputs: tuple[Slot, ...]) -> None:
        self.values, self.outputs, self.result_count = values, outputs, len(outputs)
        self.sources = tuple([f"array {value}" for value in values if isinstance(value, int)])
        self._key = tuple([value if isinstance(value, int) else value.key for value in values]), outputs
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._key == other._key

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, (self.values, self.outputs)

    def describe(
        self, sources: Sequence[TensorInfo | Scalar], dsts: Sequence[TensorInfo | None], options: Options
    ) -> Work:
        results, values = zip(*self.traced(sources, dsts, options), strict=True)
        return ElementwiseWork(infos_of(loaded(sources)), results, Expression(values))

    def result_shapes(self, sources: Sequence[TensorInfo]) -> list[Shape]:
        """Unlike `describe`, this holds whatever the types of the results are."""
        return [broadcast_shape([sources[at].shape for at in self.only(output)[1]]) for output in self.outputs]

    def only(self, output: Slot) -> tuple["Recipe", list[int]]:
        """The recipe of one value, and the sources that it needs."""
        needed = {output.place}
        for place in range(output.place, -1, -1):
            if place in needed and isinstance(step := self.values[place], Step):
                needed.update([each.place for each in step.operands if isinstance(each, Slot)])
        slots = {place: Slot(at) for at, place in enumerate(sorted(needed))}
        kept = [self.values[place] for place in slots]
        sources = [value for value in kept if isinstance(value, int)]
        values = [
            sources.index(value)
            if isinstance(value, int)
            else value._replace(operands=tuple([slots[x.place] if isinstance(x, Slot) else x for x in value.operands]))
            for value in kept
        ]
        return Recipe(tuple(values), (slots[output.place],)), sources

    def all_values(
        self, sources: Sequence[TensorInfo | Scalar], dsts: Sequence[TensorInfo | None], options: Options
    ) -> list[Operand]:
        """Each `dst` is the `out` of the step that makes its result."""
        inputs, outs = loaded(sources), dict(reversed(list(zip(self.outputs, dsts, strict=True))))
        values: list[Any] = []
        for place, value in enumerate(self.values):
            values.append(
                inputs[value] if isinstance(value, int) else _applied(value, values, outs.get(Slot(place)), options)
            )
        return values

    def traced(
        self, sources: Sequence[TensorInfo | Scalar], dsts: Sequence[TensorInfo | None], options: Options
    ) -> list[Operand]:
        values = self.all_values(sources, dsts, options)
        results = []
        for at, (slot, dst) in enumerate(zip(self.outputs, dsts, strict=True)):
            value, result = self.values[slot.place], values[slot.place]
            if isinstance(value, int):
                same = Options(dtype=None if dst else result.info.data_type, quantization=result.info.quantization)
                result = _applied(Step(table.CAST, (slot,), same), values, dst, options)
            elif self.outputs.index(slot) != at:
                result = _applied(value, values, dst, options)
            results.append(result)
        return results


def _applied(step: Step, values: Sequence[Source], dst: TensorInfo | None, outer: Options) -> Operand:
    operands = [values[each.place] if isinstance(each, Slot) else each for each in step.operands]
    return step.operation.trace(operands, dst, step.options._replace(keeps_order=outer.keeps_order))
