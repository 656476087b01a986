"""Channels of traced values. A recipe that takes or stacks them becomes a plain one on parts of its tensors.

A part is what remains of a tensor or a value once `Picks` have fixed its index along some axes.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastk.core import quantized_views
from fastk.core.numbers import Numbers
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo, broadcast_shape
from fastk.ir.graph import rewritten
from fastk.ir.passes import Result
from fastk.ir.reads import Picks, Source
from fastk.ir.vec import Vec
from fastk.kernels import results
from fastk.kernels.pixel_groups import GroupReader, group_size, grouped
from fastk.kernels.reduction import Reduction
from fastk.kernels.steps import CHANNEL, MAX_CHANNELS, NeedsPhasesError, RecipeStep, Slot, Stack
from fastk.runtime.work import Work

_MOST_PARTS = 64


def has_channels(values: Sequence[int | RecipeStep]) -> bool:
    """Whether any step takes channels, or stacks them and has not been split yet."""
    steps = [each for each in values if isinstance(each, RecipeStep)]
    return any(
        each.operation is CHANNEL or (isinstance(each.operation, Stack) and each.options.k is None) for each in steps
    )


def key_of(picks: Picks, ndim: int) -> tuple[Any, ...]:
    """The NumPy index that takes this part from an array of `ndim` axes."""
    return tuple([dict(picks).get(axis, slice(None)) for axis in range(-ndim, 0)])


def part_of(info: TensorInfo, picks: Picks) -> TensorInfo:
    kept = [axis for axis in range(-info.ndim, 0) if axis not in dict(picks)]
    shape, strides = (tuple([each[axis] for axis in kept]) for each in (info.shape, info.byte_strides))
    return TensorInfo.checked(shape, info.data_type, _picked(info.quantization, info.shape, picks), strides)


def _picked(q: QuantizationInfo | None, shape: Shape, picks: Picks) -> QuantizationInfo | None:
    """The quantization of a part of a tensor of `shape`."""
    if q is None or q.axis is None or not picks:
        return q
    return quantized_views.indexed(q.for_shape(shape), shape, key_of(picks, len(shape)))


class _Extent(NamedTuple):
    """The shape of one of a recipe's values."""

    shape: Shape
    #: The axes along which it is made of separate values, so that only a part of it can be computed at a time.
    stacked: frozenset[int] = frozenset()


def _taken(step: RecipeStep, count: int) -> Any:
    """The index or the range of them that a `CHANNEL` step takes."""
    key: Any = step.options.axis
    try:
        return range(count)[slice(*key) if isinstance(key, tuple) else key]
    except IndexError:
        raise ValidationError(f"channel {key} is out of range for a last axis of {count}") from None


def _extent(step: RecipeStep, operands: Sequence[_Extent]) -> _Extent:
    """The shape of a step's value, given those of its operands."""
    if isinstance(step.operation, Reduction):
        return _Extent(step.operation.rows([each.shape for each in operands], step.options).shape)
    shape = broadcast_shape([each.shape for each in operands])
    stacked = frozenset([axis for each in operands for axis in each.stacked])
    if isinstance(step.operation, Stack) and step.options.axis == 0:
        return _Extent((len(step.operands), *shape), stacked | {-len(shape) - 1})
    if isinstance(step.operation, Stack):
        return _Extent((*shape, len(step.operands)), frozenset([-1, *[axis - 1 for axis in stacked]]))
    if step.operation is not CHANNEL:
        return _Extent(shape, stacked)
    if not shape:
        raise ValidationError("a value without axes has no channels; pass an array whose last axis holds them")
    taken = _taken(step, shape[-1])
    if isinstance(taken, int):
        return _Extent(shape[:-1], frozenset([axis + 1 for axis in stacked - {-1}]))
    return _Extent((*shape[:-1], len(taken)), stacked | {-1})


class Split:
    """`values` and `outputs` make a plain recipe, whose tensors are `sources` and whose results are `targets`."""

    def __init__(
        self,
        values: Sequence[int | RecipeStep],
        outputs: Sequence[Slot],
        given: Sequence[Any],
        dsts: Sequence[TensorInfo | None],
    ) -> None:
        self._values, self._given, self._dsts = values, given, dsts
        self._extents: list[_Extent] = []
        for value in values:
            if isinstance(value, int):
                self._extents.append(_Extent(given[value].shape if isinstance(given[value], TensorInfo) else ()))
            else:
                self._extents.append(_extent(value, [self._extents[each.place] for each in value.slots]))
        self.values: list[int | RecipeStep] = []
        self.sources: list[Source] = []
        self.targets: list[Result] = []
        self.shapes: list[Shape] = []
        self._slots: dict[tuple[Slot, Picks], Slot] = {}
        for place, (output, dst) in enumerate(zip(outputs, dsts, strict=True)):
            self.shapes.append(results.broadcast_into([self._extents[output.place].shape], dst))
            self.targets += [Result(place, picks) for picks in self._parts_of(output, outputs, self.shapes[place])]
        if len(self.targets) > _MOST_PARTS:
            raise ValidationError(f"the results have over {_MOST_PARTS} channels in all; split the function in two")
        self.outputs = tuple([self._slot(outputs[place], picks) for place, picks, _ in self.targets])

    def _parts_of(self, output: Slot, outputs: Sequence[Slot], shape: Shape) -> list[Picks]:
        """The parts of a result of `shape`. Outputs of one shape are split alike, so that their parts fit one loop."""
        extents = [self._extents[each.place] for each in outputs]
        own_shape = self._extents[output.place].shape
        stacked = sorted({axis for each in extents if each.shape == own_shape for axis in each.stacked})
        if not all(0 < shape[axis] <= MAX_CHANNELS for axis in stacked):
            raise ValidationError(
                f"a result of shape {shape} is stacked from too many or no values; use 1 to {MAX_CHANNELS} "
                "channels, and add or slice longer axes before the call"
            )
        choices = [[(axis, index) for index in range(shape[axis])] for axis in stacked]
        return list(itertools.islice(itertools.product(*choices), _MOST_PARTS + 1))

    def _within(self, slot: Slot, picks: Picks) -> tuple[Slot, Picks]:
        """A value's part that serves these picks, though the value may be broadcast along their axes."""
        shape = self._extents[slot.place].shape
        return slot, tuple([(axis, index if shape[axis] > 1 else 0) for axis, index in picks if -axis <= len(shape)])

    def _slot(self, slot: Slot, picks: Picks) -> Slot:
        """The plain recipe's slot for a part of a value. This adds all that it needs, without recursing."""
        pending = [wanted := self._within(slot, picks)]
        while pending:
            needs = self._needs(*pending[-1])
            if missing := [each for each in needs if each not in self._slots]:
                pending += missing
            elif (part := pending.pop()) not in self._slots:
                self._slots[part] = self._added(*part, needs)
        return self._slots[wanted]

    def _needs(self, slot: Slot, picks: Picks) -> list[tuple[Slot, Picks]]:
        """The parts of a step's operands from which a part of its value follows."""
        if isinstance(step := self._values[slot.place], int):
            return []
        if isinstance(step.operation, Reduction):
            reduces_stack = any(self._extents[each.place].stacked for each in step.slots)
            if picks or reduces_stack:
                raise NeedsPhasesError("it reduces stacked channels, or takes channels of a reduction")
        inner = dict(picks)
        if isinstance(step.operation, Stack):  # Its operands lack the new axis, so those before it move up.
            new = -len(self._extents[slot.place].shape) if step.options.axis == 0 else -1
            inner = {axis + 1 if axis < new else axis: index for axis, index in picks if axis != new}
        elif step.operation is CHANNEL:
            taken = _taken(step, self._extents[step.slots[0].place].shape[-1])
            if isinstance(taken, int):  # Its operand has one more axis at the end.
                inner = {axis - 1: index for axis, index in picks} | {-1: taken}
            else:
                inner[-1] = taken[inner[-1]]
        return [self._within(each, tuple(sorted(inner.items()))) for each in step.slots]

    def _added(self, slot: Slot, picks: Picks, needs: Sequence[tuple[Slot, Picks]]) -> Slot:
        """Add a part to the plain recipe, which already has all that it `needs`."""
        step, shape = self._values[slot.place], self._extents[slot.place].shape
        if isinstance(step, int):
            self.sources.append(Source(step, picks))
            self.values.append(len(self.sources) - 1)
        elif step.operation is CHANNEL:
            return self._slots[needs[0]]
        else:
            inputs = {each.place: self._per_axis_quantization(each) or self._slots[each, its] for each, its in needs}
            self.values.append(step.filled(inputs).picked(shape, picks, _picked))
        return Slot(len(self.values) - 1)

    def _per_axis_quantization(self, slot: Slot) -> QuantizationInfo | None:
        """The per-axis quantization at `slot`, if it is one. It goes into its steps, so that each part gets its own."""
        at = self._values[slot.place]
        q = self._given[at] if isinstance(at, int) else None
        return q if isinstance(q, QuantizationInfo) and q.axis is not None else None

    def described(self) -> tuple[list[Any], list[TensorInfo | None]]:
        """The plain recipe's sources and `dst`s."""
        sources = [
            part_of(self._given[place], picks) if picks else self._given[place] for place, picks, _ in self.sources
        ]
        dsts = [part_of(dst, picks) if (dst := self._dsts[place]) else None for place, picks, _ in self.targets]
        return list(map(self._as_constant, sources, self.sources)), dsts

    def _as_constant(self, part: Any, source: Source) -> Any:
        """One entry of a flat list of numbers is a known number, which needs no look-up. Other parts stay."""
        if not source.picks or not isinstance(part.data_type, Numbers) or self._given[source.place].ndim > 1:
            return part
        ((_, index),) = source.picks
        return TensorInfo.checked((), Numbers("numbers", part.data_type.bits, (part.data_type.values[index],)))

    def results(self, parts: Sequence[TensorInfo]) -> list[TensorInfo]:
        """The whole results, given their parts."""
        whole = []
        for place, (shape, dst) in enumerate(zip(self.shapes, self._dsts, strict=True)):
            own = [
                (part, target.picks) for part, target in zip(parts, self.targets, strict=True) if target.place == place
            ]
            first, picks = own[0]
            if picks:
                q = dst.quantization if dst and dst.quantization else _joined(own, len(shape))
                whole.append(results.result_info(shape, first.data_type, q, dst))
            else:
                whole.append(first)
        return whole

    def work(self, plain: Work) -> Work:
        """`plain`, the work on the parts, in terms of the whole tensors."""
        tensors = [at for at, each in enumerate(self._given) if isinstance(each, TensorInfo)]
        infos, wholes = [self._given[at] for at in tensors], self.results(plain.results)
        sources = [Source(tensors.index(place), picks) for place, picks, _ in self.sources if place in tensors]
        reader = GroupReader()

        def whole(part: Source) -> Source:
            return sources[part.place]._replace(lacks_reduced=part.lacks_reduced)

        def load(node: Vec, arguments: tuple[Vec, ...]) -> Vec | None:
            if node.op == "convert" and arguments[0] in reader.widened and node.lane.bits > 8:
                return reader.widened[arguments[0]].to(node.lane)
            if not isinstance(node.attribute, Source):
                return None
            source = whole(node.attribute)
            return reader.load(source, infos[source.place], node.lane)

        values, stores = rewritten(plain.values, load), dict[Result, Vec]()
        for at, (place, picks, _) in enumerate(self.targets):
            target = Result(place, picks, bool(plain.targets) and plain.targets[at].lacks_reduced)
            if not (count := group_size(wholes[place], picks, values[at].lane)):
                stores[target] = values[at]
            elif picks[-1] == (-1, 0):  # The first channel's store takes the whole pixel.
                stores[target] = grouped(values[at : at + count])
        measured = list(map(whole, plain.measured)) if plain.reduced else sources
        return plain._replace(
            sources=infos, results=wholes, values=[*stores.values()], targets=[*stores], measured=measured
        )


def _joined(parts: Sequence[tuple[TensorInfo, Picks]], ndim: int) -> QuantizationInfo | None:
    """The quantization of a result, from those of its parts."""
    each, picks = [part.quantization for part, _ in parts], parts[0][1]
    if each[0] is None or all(q == each[0] and q.axis is None for q in each):
        return each[0]
    if len(picks) > 1 or any(q is None or q.axis is not None for q in each):
        raise ValidationError("stacked channels need one scale each; give the result's parameters with out=")
    scales, zero_points = zip(*[(q.scale, q.zero_point) for q in each if q], strict=True)
    return QuantizationInfo(scales, zero_points, ndim + picks[0][0], dtype=each[0].code_type)
