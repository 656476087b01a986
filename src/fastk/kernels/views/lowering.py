"""From a graph with views to recipes without any: one for the results, and one for each piece of each buffer.

Views are pushed down to the loads, where they become the indices of accesses. A value that cannot be reached so, or
that neighbours share, goes into a buffer instead.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from fastk.arithmetic.operand import Operand
from fastk.core.numbers import Numbers
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import ValueNeededError
from fastk.core.tensor_info import TensorInfo
from fastk.ir.access import LARGEST_PIXEL, Access, Buffer, Gather, Index, Known, Parameters, Source, array_of
from fastk.ir.graph import ordered
from fastk.ir.sizes import constant_of, value_of
from fastk.ir.vec import Vec
from fastk.kernels.operation import load
from fastk.kernels.steps import RecipeStep, Slot, stack_of
from fastk.kernels.views import groups, parameters
from fastk.kernels.views.buffers import Contents, contents_of
from fastk.kernels.views.graph import Graph, channel_axes, is_reduction, reads_of, shared_values
from fastk.kernels.views.groups import Member
from fastk.kernels.views.nodes import (
    Applied,
    Assembled,
    Indices,
    Leaf,
    Mapped,
    Node,
    Region,
    Sizes,
    Stacked,
    broadcast,
    identity,
    is_value,
    mapped,
    substituted,
    values_of,
)
from fastk.kernels.views.paces import Pace
from fastk.kernels.views.parameters import as_whole, shape_of
from fastk.quantization.schemes.reading import PackedInfo
from fastk.runtime.work import Piece, Span, Stage

#: The most channels along one axis, and in all, that a loop computes one by one. Others go through a buffer.
_MOST_CHANNELS, _MOST_PARTS = 16, 64
_GATHERED_ROWS = 4


class _Held(NamedTuple):
    """A value in a buffer."""

    buffer: Buffer
    contents: Contents
    quantization: QuantizationInfo | None
    paces: Sequence[Pace]
    #: The indices at which it is read.
    reads: list[Indices]


class _Wanted(NamedTuple):
    """The elements of a node at some indices, in a loop of `ndim` axes."""

    node: Node
    indices: Indices
    ndim: int
    #: Whether it is computed here even if it has a buffer, as a result is, and the value that fills that buffer.
    is_own: bool = False


class Part(NamedTuple):
    """What a loop computes for one index along each axis that it unrolls."""

    indices: Indices
    #: The shape of the loop, which lacks those axes.
    shape: Sizes


class Plain:
    """A recipe without views. Each of its sources is an `Operand`, whose access is in `accesses`, or a value."""

    def __init__(self, lowering: Lowering, paces: dict[int, Pace]) -> None:
        self.lowering, self.facts, self.paces = lowering, lowering.facts, paces
        self.values: list[int | RecipeStep] = []
        self.sources: list[Any] = []
        self.accesses: list[Access | None] = []
        self.members: dict[Access, Member] = {}
        self._slots: dict[_Wanted, Slot] = {}

    def slot_of(self, node: Node, part: Part, *, is_own: bool = False) -> Slot:
        """Add a part of a value with all that it needs. This does not recurse, since chains of steps can be long."""
        pending = [first := _Wanted(node, broadcast(part.indices, node.shape), len(part.shape), is_own)]
        while pending:
            if (wanted := pending.pop()) not in self._slots:
                found = self._resolved(wanted)
                if isinstance(found, Slot):
                    self._slots[wanted] = found
                else:
                    pending += wanted, *found
        return self._slots[first]

    def _resolved(self, wanted: _Wanted) -> Slot | list[_Wanted]:
        """Its slot, or what has to be added first."""
        node, indices, ndim, is_own = wanted
        if isinstance(node, Leaf):
            return self._of_leaf(node, wanted)
        if (
            node in self.lowering.shared
            and not is_own
            and (slot := self._from_buffer(self.lowering.alone(node), wanted))
        ):
            return slot
        if isinstance(node, Stacked) and indices[node.axis].terms:
            return self._same_as(wanted._replace(node=node.assembled))
        if isinstance(node, Assembled):
            return self._from_buffer(node, wanted) or self._same_as(wanted._replace(node=node.distributed))
        if is_reduction(node):
            needs = [_Wanted(each, identity(each.shape), len(each.shape)) for each in node.operands]
        else:
            needs = [_Wanted(each, its, ndim) for each, its in reads_of(node, indices)]
        if isinstance(node, Mapped):
            return self._same_as(needs[0]._replace(is_own=is_own))
        step = self._step(node, wanted)
        if step is None:
            return self._same_as(wanted._replace(node=self.lowering.alone(node)))
        needs = [_Wanted(each.node, (), 0) if is_value(each.node) else each for each in needs]
        if missing := [each for each in needs if each not in self._slots]:
            return missing
        self.values.append(step.filled([self._slots[each] for each in needs]))
        return Slot(len(self.values) - 1)

    def _same_as(self, other: _Wanted) -> Slot | list[_Wanted]:
        return self._slots.get(other) or [other]

    def _step(self, node: Node, wanted: _Wanted) -> RecipeStep | None:
        if isinstance(node, Stacked):
            return stack_of(len(node.operands), self.facts.fixed(wanted.indices[node.axis].offset))
        assert isinstance(node, Applied)
        # A quantization along an axis goes into its step, so that each part gets its own.
        given = [each.value if isinstance(each, Leaf) else None for each in node.operands]
        are_along = [isinstance(each, QuantizationInfo) and each.axis is not None for each in given]
        step = node.step.filled([each if are_along[at] else Slot(at) for at, each in enumerate(given)])
        if is_reduction(node):
            return step
        return parameters.step_at(step, node.shape, wanted.indices, wanted.ndim, self.facts)

    def _added(self, source: Any, access: Access | None = None, member: Member | None = None) -> Slot:
        self.sources.append(source)
        self.accesses.append(access)
        self.values.append(len(self.sources) - 1)
        if access and member:
            self.members[access] = member
        return Slot(len(self.values) - 1)

    def _of_leaf(self, leaf: Leaf, wanted: _Wanted) -> Slot | list[_Wanted]:
        info, facts = leaf.value, self.facts
        if leaf.place is None:
            return self._added(info)
        shape = values_of(shape_of(wanted.indices, wanted.ndim))
        indices = tuple(map(as_whole, wanted.indices, leaf.shape, itertools.repeat(facts)))
        access = Access(Source(leaf.place), indices)
        if isinstance(info, PackedInfo):  # Only whole axes are fast to unpack.
            if not all(index.is_whole or extent == 1 for index, extent in zip(indices, leaf.shape, strict=True)):
                return self._same_as(wanted._replace(node=self.lowering.alone(leaf)))
            return self._added(load(info.packing.described(shape), access), access)
        element = info.data_type
        if isinstance(element, Numbers) and not any(index.terms for index in indices):  # It needs no look-up.
            place = 0
            for index, extent in zip(indices, leaf.shape, strict=True):
                place = place * facts.fixed(extent) + facts.fixed(index.offset)
            element = Numbers("numbers", element.bits, (element.values[place],))
        q = parameters.viewed(info.quantization, leaf.shape, wanted.indices, wanted.ndim, facts)
        strides = dict.fromkeys(range(-wanted.ndim, 0), 0)
        for index, stride in zip(indices, info.byte_strides, strict=True):
            for term in index.terms:
                strides[term.axis] += value_of(term.step) * stride
        operand = load(TensorInfo.checked(shape, element, q, tuple(strides.values())), access)
        return self._added(operand, access, groups.member_of(access, operand.stored.lane, info, leaf.shape))

    def _from_buffer(self, node: Assembled, wanted: _Wanted) -> Slot | None:
        """`None` if no buffer can hold the value."""
        paces = [
            Pace() if value_of(extent) <= LARGEST_PIXEL else Pace.of(index, self.paces)
            for index, extent in zip(wanted.indices, node.shape, strict=True)
        ]
        if (held := self.lowering.held(node, tuple(paces))) is None:
            return None
        held.reads.append(wanted.indices or (Index(),))
        access, lane = Access(held.buffer, held.reads[-1]), held.contents.lane
        q = parameters.viewed(held.quantization, node.shape, wanted.indices, wanted.ndim, self.facts)
        operand = held.contents.operand(Vec.load(access, lane), values_of(shape_of(wanted.indices, wanted.ndim)), q)
        return self._added(operand, access, groups.member_of(access, lane, None, held.buffer.shape))

    def traced(self, slots: Sequence[Slot]) -> list[Any]:
        values: list[Any] = []
        for value in self.values:
            values.append(self.sources[value] if isinstance(value, int) else value.traced(values, None))
        return [values[slot.place] for slot in slots]


class Lowering:
    """Fills `stages` as the plain recipes ask for buffers."""

    def __init__(self, graph: Graph, outputs: Sequence[Node]) -> None:
        self.facts, self.shared = graph.facts, shared_values(outputs)
        self._channels = channel_axes(outputs, self.shared)
        self._alone: dict[Node, Assembled] = {}
        self._held: dict[tuple[Node, tuple[Pace, ...]], _Held | None] = {}
        self._filled: list[tuple[_Held, Sequence[Piece], Assembled]] = []

    @property
    def stages(self) -> list[Stage]:
        return [
            Stage(held.buffer, pieces, node.borders, _margins(held, node.gather)) for held, pieces, node in self._filled
        ]

    def alone(self, node: Node) -> Assembled:
        """A node as the only piece of a buffer."""
        if node not in self._alone:
            self._alone[node] = Assembled(node.shape, [node], regions=[Region(node.shape, identity(node.shape))])
        return self._alone[node]

    def channels_of(self, node: Node, shape: Sizes) -> set[int]:
        """The axes to unroll in a loop of `shape` that computes `node`."""
        if node not in self._channels:
            self._channels = channel_axes([node], self.shared) | self._channels
        return {axis for axis in self._channels[node] if 1 < value_of(shape[axis]) <= _MOST_CHANNELS}

    def parts(self, shape: Sizes, unrolled: set[int]) -> list[Part]:
        """The parts of a loop over `shape`, which unrolls as many of these axes as it can, from the last on."""
        axes = sorted(unrolled)
        while math.prod([value_of(shape[axis]) for axis in axes]) > _MOST_PARTS:
            del axes[0]
        kept = [axis for axis in range(-len(shape), 0) if axis not in axes]
        own = tuple([shape[axis] for axis in kept])
        running, parts = dict(zip(kept, identity(own), strict=True)), []
        for place in itertools.product(*[range(self.facts.fixed(shape[axis])) for axis in axes]):
            indices = running | {axis: Index((), at) for axis, at in zip(axes, place, strict=True)}
            parts.append(Part(tuple([indices[axis] for axis in range(-len(shape), 0)]), own))
        return parts

    def held(self, node: Assembled, paces: tuple[Pace, ...]) -> _Held | None:
        """The buffer of `node` for reads at these paces, or `None` if there can be none."""
        if (node, paces) not in self._held:
            self._held[node, paces] = self._new_buffer(node, paces)
        return self._held[node, paces]

    def _new_buffer(self, node: Assembled, paces: Sequence[Pace]) -> _Held | None:
        if node.gather:
            return self._gathered(node, paces)
        if not node.shape:  # A box needs an axis.
            node = Assembled((1,), node.operands, regions=[Region(each.shape, (Index(),)) for each in node.regions])
            paces = (Pace(),)
        loops = [self._loop(node, *each, paces) for each in zip(node.operands, node.regions, strict=True)]
        values = [(value, part, target) for _, _, own in loops for value, part, target in own]
        arrays = [
            (value.info.quantization, value.info.ndim, at) for value, _, at in values if isinstance(value, Operand)
        ]
        q = parameters.assembled(arrays, node.shape)
        seen = [parameters.viewed(q, node.shape, target, len(part.shape), self.facts) for _, part, target in values]
        shapes = [values_of(part.shape) for _, part, _ in values]
        if (contents := contents_of([value for value, _, _ in values], shapes, seen)) is None:
            return None
        shape = self._with_pixels(node.shape)
        held, stored, pieces = (
            _Held(Buffer(shape, contents.lane.itemsize), contents, q, paces, []),
            iter(contents.stored),
            [],
        )
        for plain, region, own in loops:
            targets = [Access(held.buffer, target) for _, _, target in own]
            members = {each: found for each in targets if (found := groups.member_of(each, contents.lane, None, shape))}
            loaded = groups.with_group_loads([next(stored) for _ in own], plain.members)
            stores = groups.with_group_stores(loaded, targets, members)
            self._check_parameters(stores.values(), own[0][1].shape)
            pieces.append(Piece(own[0][1].shape, region, [*stores.values()], [*stores]))
        self._filled.append((held, pieces, node))
        return held

    def _gathered(self, node: Assembled, paces: Sequence[Pace]) -> _Held | None:
        """Native code copies the elements, so the operand has to be in memory: in a source, or in a buffer."""
        (view,), plain = node.operands, Plain(self, dict(zip(range(-len(paces), 0), paces, strict=True)))
        view = mapped(view, view.shape, identity(view.shape))
        (inner,) = view.operands
        is_stored = isinstance(inner, Assembled) or (
            isinstance(inner, Leaf) and not isinstance(inner.value, PackedInfo)
        )
        view = mapped(inner if is_stored else self.alone(inner), view.shape, view.indices)
        at = plain.values[plain.slot_of(view, Part(identity(view.shape), view.shape)).place]
        if not isinstance(at, int):
            return None
        source, access = plain.sources[at], plain.accesses[at]
        assert access is not None
        known = [held.contents for held, _, _ in self._filled if held.buffer is access.array]
        contents = known[0] if known else contents_of([source], [source.info.shape], [source.info.quantization])
        assert contents is not None
        indices = identity(node.shape)
        q = parameters.assembled([(source.info.quantization, source.info.ndim, indices)], node.shape)
        held = _Held(Buffer(self._with_pixels(node.shape), contents.lane.itemsize), contents, q, paces, [])
        spans, target = list(map(_span, indices, indices)), Access(held.buffer, indices)
        self._filled.append(
            (held, [Piece(node.shape, spans, [Vec.load(access, contents.lane)], [target], node.gather)], node)
        )
        return held

    def _with_pixels(self, shape: Sizes) -> Sizes:
        """The shape of a buffer. Pixels are read and written whole, so their number of channels is fixed."""
        return (*shape[:-1], self.facts.fixed(shape[-1])) if value_of(shape[-1]) <= LARGEST_PIXEL else shape

    def _loop(
        self, whole: Assembled, node: Node, region: Region, paces: Sequence[Pace]
    ) -> tuple[Plain, list[Span], list[tuple[Any, Part, Indices]]]:
        """The recipe that fills a region, what it covers in each step, and the value and the target of each part."""
        parts = self.parts(region.shape, self.channels_of(node, region.shape) | _grouped_axes(region))
        covered = substituted(region.indices, parts[0].indices)
        own = {
            max(index.terms, key=lambda term: value_of(term.step)).axis: pace.inside(index)
            for index, pace in zip(covered, paces, strict=True)
            if index.terms
        }
        plain = Plain(self, own)
        is_own = node in self._alone and whole.operands is self._alone[node].operands
        values = plain.traced([plain.slot_of(node, part, is_own=is_own) for part in parts])
        targets = [substituted(region.indices, part.indices) for part in parts]
        return plain, list(map(_span, region.indices, covered)), list(zip(values, parts, targets, strict=True))

    def _check_parameters(self, values: Any, shape: Sizes) -> None:
        """A piece measures no arrays, so it must have the very extents that its scales and bounds were checked for."""
        for node in ordered(values):
            array = array_of(node.attribute)
            if isinstance(array, Parameters) and array.quantization.position is not None:
                raise ValueNeededError(array.quantization.position)
            axes = node.attribute.axes if isinstance(array, Parameters | Known) else ()
            for axis in node.attribute[:1] if node.op == "in_multiples" else axes:
                self.facts.fixed(shape[axis])


def _span(index: Index, looped: Index) -> Span:
    """What a region fills along one axis. `looped` is its `index` without the terms that are unrolled."""
    if not index.terms:
        return Span(None, index.offset, 1, 1)
    _, step, length = max(index.terms, key=lambda term: value_of(term.step))
    assert length is not None
    axes = [term.axis for term in looped.terms if term.step == step]
    return Span(axes[0], index.offset, step, length) if axes else Span(None, index.offset, step * length, 1)


def _grouped_axes(region: Region) -> set[int]:
    """The axes of a region that are short and fill neighbouring elements, as the copies of a repeated pixel do."""
    axes: list[int] = []
    for index in reversed(region.indices):
        by_step = sorted(index.terms, key=lambda term: value_of(term.step))
        short = list(itertools.takewhile(lambda term: value_of(term.length or 0) <= LARGEST_PIXEL, by_step))
        axes += [term.axis for term in short]
        if len(short) < len(by_step):
            is_small = math.prod([value_of(region.shape[axis]) for axis in axes]) <= 2 * LARGEST_PIXEL
            return set(axes) if short and is_small else set()
    return set()


def _margins(held: _Held, gather: Gather | None) -> dict[int, int]:
    margins: dict[int, int] = {}
    for at, pace in enumerate(held.paces):
        offsets = [constant_of(each[at].offset) for each in held.reads] or [0]
        windows = [value_of(term.length or 0) for each in held.reads for term in each[at].terms[1:]]
        for axis, rate in pace.rates:
            margins[axis] = math.ceil(
                (max(offsets) - min(offsets) + max(windows, default=1) - 1) / (abs(rate) or Fraction(1))
            )
    if gather and -gather.axis < len(held.paces):  # It copies a column at a time, which needs a few rows to pay.
        margins |= {axis: _GATHERED_ROWS for axis, _ in held.paces[gather.axis - 1].rates}
    return margins
