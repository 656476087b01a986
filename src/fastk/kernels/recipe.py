"""`Recipe`: elementwise operations and reductions composed into one."""

import math
from collections.abc import Sequence
from typing import Any

from fastk.arithmetic.computed import Computed
from fastk.arithmetic.operand import Operand, numbers_of
from fastk.core.caching import cached_property
from fastk.core.data_type import DataType, Kind
from fastk.core.numbers import is_value, with_numbers
from fastk.core.scalars import Real
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.thresholds import FITTED
from fastk.ir.access import LARGEST_PIXEL, Access
from fastk.ir.sizes import Facts, Length, Varying, value_of, varying
from fastk.kernels.elementwise import traced
from fastk.kernels.one_loop import RowFit
from fastk.kernels.operation import Described, Operation, accesses_of, elementwise_work, loaded, loop_shape
from fastk.kernels.options import Options
from fastk.kernels.reduction import Reduction, rounded
from fastk.kernels.results import broadcast_into
from fastk.kernels.steps import RecipeStep, Slot, View
from fastk.kernels.views.graph import Graph, is_reduction
from fastk.kernels.views.nodes import values_of
from fastk.kernels.views.results import Lowered
from fastk.runtime.work import Work


class Recipe(Operation):
    """Each value is a source's index or a step. Recipes that compute the same are equal."""

    takes_quantizations = takes_packed = True

    def __init__(
        self, values: tuple[int | RecipeStep, ...], outputs: tuple[Slot, ...], constants: frozenset[int] = frozenset()
    ) -> None:
        sources = tuple([f"operand {value}" for value in values if isinstance(value, int)])
        super().__init__(name="fused", sources=sources, result_count=len(outputs), constants=constants)
        self.values, self.outputs = values, outputs
        self._key = tuple([value if isinstance(value, int) else value.key for value in values]), outputs, constants
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._key == other._key

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, (self.values, self.outputs, self.constants)

    @cached_property
    def reductions(self) -> list[tuple[Slot, RecipeStep]]:
        """The reducing steps that the outputs need, in order."""
        steps = [(Slot(place), self.values[place]) for place in self._needed(self.outputs)]
        return [
            (slot, step)
            for slot, step in steps
            if isinstance(step, RecipeStep) and isinstance(step.operation, Reduction)
        ]

    def graph(self, sources: Sequence[Described]) -> Graph:
        return Graph(self.values, sources, unrolls=self.has_views)

    def long_reductions(self, graph: Graph) -> list[Slot]:
        """The reductions that need a loop. Beside views, one over a few elements is written out term by term."""
        return [slot for slot, _ in self.reductions if is_reduction(graph.nodes[slot.place])]

    def obstacle(self, sources: Sequence[Described], dsts: Sequence[TensorInfo | None]) -> str | None:
        """Why no single plan can serve such a call, or `None` if one can."""
        if not self.reductions and self.result_count == 1:
            return None
        graph = self.graph(sources)
        shapes = [values_of(node.shape) for node in graph.nodes]
        if reductions := self.long_reductions(graph):
            pairs = zip(self.outputs, dsts, strict=True)
            own = [
                shapes[slot.place] if slot in reductions else broadcast_into([shapes[slot.place]], dst)
                for slot, dst in pairs
            ]
            return RowFit.of(self.values, self.outputs, reductions, shapes).obstacle(own)
        loops = [values_of(part.shape) for part, _ in Lowered(graph, self.outputs, sources, dsts).parts]
        return "the shapes of its results do not fit one loop" if loop_shape(loops) is None else None

    @cached_property
    def has_views(self) -> bool:
        return any(isinstance(each, RecipeStep) and isinstance(each.operation, View) for each in self.values)

    def stand_ins(self, sources: Sequence[Any], options: dict[str, Any]) -> Sequence[Any]:
        return with_numbers(sources, self.sources)

    def describe(self, sources: Sequence[Described], dsts: Sequence[TensorInfo | None], options: Options) -> Work:
        if reason := self.obstacle(sources, dsts):  # A function runs such a call in phases, and never comes here.
            raise ValidationError(f"the body is no single kernel, since {reason}; call the fused function, or split it")
        if not self.has_views:
            work = self._work(loaded(sources), accesses_of(sources), dsts, options)
        else:
            lowered = Lowered(self.graph(sources), self.outputs, sources, dsts)
            outputs, plain = lowered.outputs(), lowered.plain
            recipe = Recipe(tuple(plain.values), outputs)
            work = lowered.work(recipe._work(plain.sources, plain.accesses, lowered.dsts(), options))
        return work._replace(ordered=self._ordered(sources))

    def _work(
        self, operands: Sequence[Any], accesses: Sequence[Access | None], dsts: Sequence[Any], options: Options
    ) -> Work:
        """The work of a recipe without views, whose tensors are `operands` that read `accesses`."""
        values = self.all_values(operands, dsts, options)
        results = self.results(values, dsts, options)
        if not self.reductions:
            return elementwise_work(operands, results, ())
        shapes = [each.info.shape if isinstance(each, Operand) else () for each in values]
        fit = RowFit.of(self.values, self.outputs, [slot for slot, _ in self.reductions], shapes)
        return fit.work(operands, accesses, results)

    def _ordered(self, sources: Sequence[Described]) -> list[tuple[Real, Real]]:
        """`Work.ordered` for the options of all steps, of which some may be among the sources."""
        given = {place: sources[value] for place, value in enumerate(self.values) if isinstance(value, int)}
        steps = [value._replace(operands=()).filled(given) for value in self.values if isinstance(value, RecipeStep)]
        return [pair for step in steps for pair in step.options.ordered]

    def result_shapes(self, sources: Sequence[Described], first: TensorInfo, options: Options) -> list[Shape]:
        """Unlike `describe`, this holds whatever the types of the results are."""
        nodes = self.graph(sources).nodes
        return [values_of(nodes[each.place].shape) for each in self.outputs]

    def _needed(self, outputs: Sequence[Slot]) -> list[int]:
        """The places of all values from which `outputs` follow, in order."""
        needed = {each.place for each in outputs}
        for place in range(max(needed), -1, -1):
            if place in needed and isinstance(step := self.values[place], RecipeStep):
                needed.update([each.place for each in step.slots])
        return sorted(needed)

    def only(self, *outputs: Slot) -> tuple["Recipe", list[int]]:
        """The recipe of these values, and the sources that it needs."""
        return self._keeping(self._needed(outputs), {}, outputs)

    def without_unused_steps(self) -> "Recipe":
        """The sources all stay, so that their places do not change."""
        sources = [place for place, value in enumerate(self.values) if isinstance(value, int)]
        return self._keeping(sorted({*sources, *self._needed(self.outputs)}), {}, self.outputs)[0]

    def with_values(self, sources: Sequence[Any]) -> "Recipe":
        """This recipe with the numbers and quantizations among `sources` in its steps, and only tensors as sources."""
        known = {
            place: sources[at] for place, at in enumerate(self.values) if isinstance(at, int) and is_value(sources[at])
        }
        return self._keeping([place for place in range(len(self.values)) if place not in known], known, self.outputs)[0]

    def _keeping(
        self, places: Sequence[int], known: dict[int, Any], outputs: Sequence[Slot]
    ) -> tuple["Recipe", list[int]]:
        """The recipe of the values at `places`, with `known` ones put into its steps, and the sources that it keeps."""
        slots = {place: Slot(at) for at, place in enumerate(places)}
        kept, moved = [self.values[place] for place in places], known | slots
        sources = [value for value in kept if isinstance(value, int)]
        values = [sources.index(value) if isinstance(value, int) else value.filled(moved) for value in kept]
        constants = frozenset([at for at, source in enumerate(sources) if source in self.constants])
        return Recipe(tuple(values), tuple([slots[each.place] for each in outputs]), constants), sources

    def all_values(self, inputs: Sequence[Any], dsts: Sequence[TensorInfo | None], options: Options) -> list[Any]:
        """The traced value at each place. Each `dst` is the `out` of the step that makes its result."""
        outs: dict[Slot, TensorInfo | None] = {}
        for slot, dst in zip(self.outputs, dsts, strict=True):
            outs.setdefault(slot, dst)
        values: list[Any] = []
        for place, value in enumerate(self.values):
            dst = outs.get(Slot(place))
            values.append(inputs[value] if isinstance(value, int) else value.traced(values, dst, options.keeps_order))
        return values

    def results(self, values: Sequence[Any], dsts: Sequence[TensorInfo | None], options: Options) -> list[Operand]:
        """The outputs among the traced `values`, each in the type in which it is stored."""
        results = []
        for at, (slot, dst) in enumerate(zip(self.outputs, dsts, strict=True)):
            value, result = self.values[slot.place], values[slot.place]
            if isinstance(result, Computed) or numbers_of(result):
                result = rounded(result, dst, options)
            elif isinstance(value, int):  # The body returns a source, which is copied.
                element, q = None if dst else result.info.data_type, result.info.quantization
                result = traced("cast", result, dst=dst, dtype=element, quantization=q, keeps_order=options.keeps_order)
            elif self.outputs.index(slot) != at:  # It returns a value again, perhaps for another `dst`.
                result = value.traced(values, dst, options.keeps_order)
            results.append(result)
        return results


class _Unrolling(Recipe):
    has_views = True


def reduction_work(
    reduction: Reduction, sources: Sequence[Described], dsts: Sequence[TensorInfo | None], options: Options
) -> Work:
    """The work of a function that reduces. Many rows of a few elements each are written out term by term."""
    work, facts = reduction.describe(sources, dsts, options), Facts()
    x, *others = work.sources
    is_plain = isinstance(x.data_type, DataType) and not x.is_quantized and x.data_type.kind is Kind.INTEGER
    if others or not is_plain or len(dsts) > 1 or not reduction.unrolls(loaded([x])) or not work.reduced:
        return work
    extents = {axis - x.ndim: varying(Length(0, axis), extent) for axis, extent in enumerate(x.shape)}
    rows = math.prod([extent for axis, extent in extents.items() if axis not in work.reduced])
    are_short = isinstance(rows, Varying) and all(facts.at_least(LARGEST_PIXEL, extents[axis]) for axis in work.reduced)
    if not are_short or not facts.at_least(rows, FITTED.rows_worth_unrolling) or not 1 < x.size <= 16 * value_of(rows):
        return work._replace(facts=facts)
    step = RecipeStep(reduction, (Slot(0),), options._replace(keeps_order=False))
    return _Unrolling((0, step), (Slot(1),)).describe(sources, dsts, options)
