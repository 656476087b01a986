"""Channels of traced values. A recipe that takes or stacks them becomes a plain one on parts of its tensors."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastk.core import quantized_views
from fastk.core.numbers import Numbers
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo, broadcast_shape, pixel_axes
from fastk.ir.graph import rewritten
from fastk.ir.lane import U8, U16, Lane
from fastk.ir.passes import Result
from fastk.ir.reads import Picks, Source
from fastk.ir.vec import Vec
from fastk.kernels import results
from fastk.kernels.reduction import Reduction
from fastk.kernels.steps import CHANNEL, MAX_CHANNELS, NeedsStagesError, RecipeStep, Slot, Stack
from fastk.runtime.work import Work

_LARGEST_GROUP, _MOST_PARTS = 4, 64


def has_channels(values: Sequence[int | RecipeStep]) -> bool:
    steps = [each for each in values if isinstance(each, RecipeStep)]
    return any(
        each.operation is CHANNEL or (isinstance(each.operation, Stack) and each.options.k is None) for each in steps
    )


def key_of(picks: Picks, ndim: int) -> tuple[Any, ...]:
    """NumPy's index."""
    return tuple([dict(picks).get(axis, slice(None)) for axis in range(-ndim, 0)])


def part_of(info: TensorInfo, picks: Picks) -> TensorInfo:
    kept = [axis for axis in range(-info.ndim, 0) if axis not in dict(picks)]
    shape, strides = (tuple([each[axis] for axis in kept]) for each in (info.shape, info.byte_strides))
    return TensorInfo.checked(shape, info.data_type, _picked(info.quantization, info.shape, picks), strides)


def _picked(q: QuantizationInfo | None, shape: Shape, picks: Picks) -> QuantizationInfo | None:
    if q is None or q.axis is None or not picks:
        return q
    return quantized_views.indexed(q.for_shape(shape), shape, key_of(picks, len(shape)))


class _Extent(NamedTuple):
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
    if isinstance(step.operation, Reduction):
        return _Extent(step.operation.rows([each.shape for each in operands], step.options).shape)
    shape, stacked = (
        broadcast_shape([each.shape for each in operands]),
        frozenset[int]().union(*[each.stacked for each in operands]),
    )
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
            # Results of one shape are split alike, so that their parts fit one loop.
            shape = self._extents[output.place].shape
            stacked = {
                axis
                for each in outputs
                for axis in self._extents[each.place].stacked
                if self._extents[each.place].shape == shape
            }
            self.shapes.append(shape := results.broadcast_into([shape], dst))
            indices = [[(axis, index) for index in range(shape[axis])] for axis in sorted(stacked)]
            if not all(0 < len(each) <= MAX_CHANNELS for each in indices):
                raise ValidationError(
                    f"a result of shape {shape} is stacked from too many or no values; use 1 to {MAX_CHANNELS} "
                    "channels, and add or slice longer axes before the call"
                )
            self.targets += [
                Result(place, picks) for picks in itertools.islice(itertools.product(*indices), _MOST_PARTS + 1)
            ]
        if len(self.targets) > _MOST_PARTS:
            raise ValidationError(f"the results have over {_MOST_PARTS} channels in all; split the function in two")
        self.outputs = tuple([self._slot(outputs[place], picks) for place, picks, _ in self.targets])

    def _within(self, slot: Slot, picks: Picks) -> tuple[Slot, Picks]:
        """The picks that remain for a value that is broadcast."""
        shape = self._extents[slot.place].shape
        return slot, tuple([(axis, index * (shape[axis] > 1)) for axis, index in picks if -axis <= len(shape)])

    def _slot(self, slot: Slot, picks: Picks) -> Slot:
        pending = [wanted := self._within(slot, picks)]
        while pending:
            needs = self._needs(*pending[-1])
            if missing := [each for each in needs if each not in self._slots]:
                pending += missing
            elif (part := pending.pop()) not in self._slots:
                self._slots[part] = self._added(*part, needs)
        return self._slots[wanted]

    def _needs(self, slot: Slot, picks: Picks) -> list[tuple[Slot, Picks]]:
        if isinstance(step := self._values[slot.place], int):
            return []
        inner = dict(picks)
        if isinstance(step.operation, Reduction) and (
            picks or any(self._extents[each.place].stacked for each in step.slots)
        ):
            raise NeedsStagesError("it reduces stacked channels, or takes channels of a reduction")
        if isinstance(step.operation, Stack):
            own = -len(self._extents[slot.place].shape) if step.options.axis == 0 else -1
            inner = {axis + (axis < own): index for axis, index in picks if axis != own}
        elif step.operation is CHANNEL:
            taken = _taken(step, self._extents[step.slots[0].place].shape[-1])
            is_one = isinstance(taken, int)
            inner = {axis - is_one: index for axis, index in picks} | {-1: taken if is_one else taken[inner[-1]]}
        return [self._within(each, tuple(sorted(inner.items()))) for each in step.slots]

    def _added(self, slot: Slot, picks: Picks, needs: Sequence[tuple[Slot, Picks]]) -> Slot:
        step, shape = self._values[slot.place], self._extents[slot.place].shape
        if isinstance(step, int):
            self.sources.append(Source(step, picks))
            self.values.append(len(self.sources) - 1)
        elif step.operation is CHANNEL:
            return self._slots[needs[0]]
        else:
            known = {each.place: self._known(each) or self._slots[each, inner] for each, inner in needs}
            self.values.append(step.filled(known).picked(shape, picks, _picked))
        return Slot(len(self.values) - 1)

    def _known(self, slot: Slot) -> QuantizationInfo | None:
        """A step's parameters along an axis, of which each channel needs its own."""
        at = self._values[slot.place]
        q = self._given[at] if isinstance(at, int) else None
        return q if isinstance(q, QuantizationInfo) and q.axis is not None else None

    def described(self) -> tuple[list[Any], list[TensorInfo | None]]:
        """The plain recipe's sources and `dst`s."""
        sources = [self._given[place] for place, *_ in self.sources]
        parts = [
            part_of(each, picks) if picks else each for each, (_, picks, _) in zip(sources, self.sources, strict=True)
        ]
        return parts, [dst and part_of(dst, picks) for place, picks, _ in self.targets for dst in [self._dsts[place]]]

    def with_known_entries(self, parts: list[Any]) -> list[Any]:
        """One entry of a list of numbers is a constant."""

        def entry(part: Any, place: int, picks: Picks) -> Any:
            if not picks or not isinstance(part.data_type, Numbers) or self._given[place].ndim > 1:
                return part
            return TensorInfo.checked(
                (), Numbers("numbers", part.data_type.bits, (part.data_type.values[picks[0][1]],))
            )

        return [entry(part, source.place, source.picks) for part, source in zip(parts, self.sources, strict=True)]

    def results(self, parts: Sequence[TensorInfo]) -> list[TensorInfo]:
        """The whole results, given their parts."""
        whole = []
        for place, (shape, dst) in enumerate(zip(self.shapes, self._dsts, strict=True)):
            own = [
                (part, target.picks) for part, target in zip(parts, self.targets, strict=True) if target.place == place
            ]
            if not own[0][1]:
                whole.append(own[0][0])
            else:
                q = dst.quantization if dst and dst.quantization else _joined(own, len(shape))
                whole.append(results.result_info(shape, own[0][0].data_type, q, dst))
        return whole

    def work(self, plain: Work) -> Work:
        """`plain`, the work on the parts, in terms of the whole tensors."""
        tensors = [at for at, each in enumerate(self._given) if isinstance(each, TensorInfo)]
        infos, wholes = [self._given[at] for at in tensors], self.results(plain.results)
        sources = [Source(tensors.index(place), picks) for place, picks, _ in self.sources if place in tensors]

        widened: dict[Vec, Vec] = {}

        def whole(part: Source) -> Source:
            return sources[part.place]._replace(lacks_reduced=part.lacks_reduced)

        def load(node: Vec, arguments: tuple[Vec, ...]) -> Vec | None:
            if node.op == "convert" and arguments[0] in widened and node.lane.bits > 8:
                return widened[arguments[0]].to(node.lane)
            if not isinstance(node.attribute, Source):
                return None
            place, picks, lacks_reduced = source = whole(node.attribute)
            if not (count := _group_size(infos[place], picks, node.lane)):
                return Vec.load(source, node.lane)
            return _member(
                Source(place, (*picks[:-1], (-1, 0)), lacks_reduced), node.lane, count, picks[-1][1], widened
            )

        values, stores = rewritten(plain.values, load), dict[Result, Vec]()
        for at, (place, picks, _) in enumerate(self.targets):
            count = _group_size(wholes[place], picks, values[at].lane)
            if not count or not picks[-1][1]:
                lacks_reduced = bool(plain.targets) and plain.targets[at].lacks_reduced
                stores[Result(place, picks, lacks_reduced)] = _grouped(values[at : at + max(count, 1)])
        measured = list(map(whole, plain.measured)) if plain.reduced else sources
        return plain._replace(
            sources=infos, results=wholes, values=[*stores.values()], targets=[*stores], measured=measured
        )


def _is_word(lane: Lane, count: int) -> bool:
    """Such pixels come apart faster by halving them as integers than by shuffles."""
    return count in (2, 4) and lane.bits * count <= 32


def _member(pixels: Source, lane: Lane, count: int, index: int, widened: dict[Vec, Vec]) -> Vec:
    """An unsigned byte is also noted in `widened`, as the 16 bits that it came from."""
    if not _is_word(lane, count):
        return Vec.load(pixels, lane._replace(members=count)).member(index)
    word = Vec.load(pixels, Lane("u", lane.bits * count))
    if count == 4:
        word = word.high_half() if index >= 2 else word.to(U16)
    if lane != U8:
        return (word.high_half() if index % 2 else word.to(Lane("u", lane.bits))).view(lane)
    wide = word >> 8 if index % 2 else word & 255
    widened[member := wide.to(U8)] = wide
    return member


def _grouped(members: Sequence[Vec]) -> Vec:
    if not _is_word(members[0].lane, len(members)):
        return members[0].group(*members[1:]) if members[1:] else members[0]
    words = [each.view(Lane("u", each.lane.bits)) for each in members]
    while len(words) > 1:
        words = list(map(Vec.join, words[::2], words[1::2]))
    return words[0]


def _group_size(info: TensorInfo, picks: Picks, lane: Lane) -> int:
    """The number of channels, where they lie together in pixels without gaps. Otherwise 0."""
    count, size = info.shape[-1] if picks and picks[-1][0] == -1 else 0, info.data_type.itemsize
    is_dense = [info.byte_strides[axis] for axis in pixel_axes(info)] == [size, count * size]
    return count * (is_dense and count <= _LARGEST_GROUP and lane.kind != "c")


def _joined(parts: Sequence[tuple[TensorInfo, Picks]], ndim: int) -> QuantizationInfo | None:
    each, picks = [part.quantization for part, _ in parts], parts[0][1]
    if each[0] is None or all(q == each[0] and q.axis is None for q in each):
        return each[0]
    if len(picks) > 1 or any(q is None or q.axis is not None for q in each):
        raise ValidationError("stacked channels need one scale each; give the result's parameters with out=")
    scales, zero_points = zip(*[(q.scale, q.zero_point) for q in each if q], strict=True)
    return QuantizationInfo(scales, zero_points, ndim + picks[0][0], dtype=each[0].code_type)
