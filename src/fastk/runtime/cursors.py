"""`Cursors`: the loops of a work, and what they step through.

A cursor is an address with a stride for each loop. It follows an `Access`, or runs over a state of the rows. An access
that takes whole axes and channels is an `OperandPlan`, which a call measures. Any other has a `Route`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastk.core.quantization import QuantizationInfo
from fastk.core.tensor_info import TensorInfo, dense_strides, pixel_axes
from fastk.ir.access import Access, Buffer, Counter, Index, Known, Packed, Parameters, Result, Source, array_of
from fastk.ir.graph import ordered
from fastk.ir.lane import INDEX, Lane
from fastk.ir.sizes import Size, value_of
from fastk.jit.native.pinning import Object
from fastk.jit.native.plan_records import ANY_EXTENT, Axis, OperandAxis, OperandPlan, Overlap, Route, ScaleBlocks
from fastk.runtime.routes import SizeTable
from fastk.runtime.work import Work

#: An index into a longer axis has a route, so that the plan serves any extent of that axis.
_MOST_CHANNELS = 16


class Positions(NamedTuple):
    """Where among a call's arguments each source, each result and each quantization is found."""

    sources: Sequence[int]
    results: Sequence[int]
    quantizations: dict[int, QuantizationInfo]

    def of(self, q: QuantizationInfo, ndim: int | None = None) -> int | None:
        """The position of an argument with the values of `q`. With `ndim`, its axis must be the same too."""
        wanted = q.values, q.position, q.form._replace(axis=None, code_type=None)
        for position, given in self.quantizations.items():
            suits = not ndim or given.axis is None or given.axis % ndim == q.axis
            if suits and (given.values, given.position, given.form._replace(axis=None, code_type=None)) == wanted:
                return position
        return None


class Cursors:
    """Whatever a pass loads or stores gets a cursor the first time that it is asked for."""

    def __init__(self, work: Work, positions: Positions, sizes: SizeTable, shape: Sequence[Size] = ()) -> None:
        """For a piece of a buffer, `shape` has the extents of `work` as sizes."""
        self.work, self.positions, self.sizes, self._shape = work, positions, sizes, shape or work.shape
        self.is_piece = not work.results
        #: The arrays that stages read, and their numbers of axes.
        self._staged = {
            each.attribute.array: len(each.attribute.indices)
            for each in ordered(work.all_values[len(work.values) :])
            if isinstance(array_of(each.attribute), Source | Packed)
        }
        #: The lane in which each access or state is read. Its place here is its cursor.
        self._lanes: dict[tuple[Any, int], Lane] = {}
        # The loops follow the strides of the first of these that moves along the most axes.
        leaders = (work.measured or self._whole_sources()) if work.reduced else work.stores[::-1]
        #: The distance in memory that decides the order of the loops.
        self.strides = max(map(self._strides, leaders), key=len)
        moving = [axis for axis in range(-1, -len(work.shape) - 1, -1) if work.shape[axis] != 1]
        # An axis along which the leader repeats comes first, so that it stays in the cache. But vectors across rows
        # need the states along the leader's own nearest axis to lie side by side.
        distances = {axis: abs(stride) for axis, stride in self.strides.items()}
        nearest = min(distances, key=distances.__getitem__, default=None)
        repeating = distances[nearest] + 0.5 if work.reduced and nearest and nearest not in work.reduced else 0
        #: The axis of each loop: the kept ones and then the reduced ones, each innermost first.
        self.loops = sorted(moving, key=lambda axis: (axis in work.reduced, distances.get(axis, repeating)))

    def _whole_sources(self) -> list[Access]:
        return [Access.whole(Source(place), info.shape) for place, info in enumerate(self.work.sources)]

    def info_of(self, tensor: Source | Result) -> TensorInfo:
        return (self.work.sources if isinstance(tensor, Source) else self.work.results)[tensor.place]

    def _strides(self, access: Access) -> dict[int, int]:
        """The stride of a tensor or a buffer along each of the work's axes on which it moves."""
        if isinstance(access.array, Buffer):
            own = dense_strides(tuple(map(value_of, access.array.shape)), access.array.itemsize)
        else:
            own = self.info_of(access.array).byte_strides  # type: ignore[arg-type]
        pairs = zip(access.indices, own, strict=True)
        return {term.axis: value_of(term.step) * stride for index, stride in pairs for term in index.terms}

    def varies_along_row(self, access: Access) -> bool:
        return not access.axes.isdisjoint(self.work.reduced)

    def cursor_of(self, reached: Any, lane: Lane) -> int:
        self._lanes.setdefault(key := (reached, lane.itemsize), lane)
        return list(self._lanes).index(key)

    def __len__(self) -> int:
        return len(self._lanes)

    def _accesses(self) -> list[tuple[int, Access, Lane]]:
        """Each cursor that follows an access."""
        pairs = enumerate(self._lanes.items())
        return [(cursor, reached, lane) for cursor, ((reached, _), lane) in pairs if isinstance(reached, Access)]

    def has_route(self, access: Access) -> bool:
        array = access.array
        if isinstance(array, Buffer) or any(index.terms and not index.is_whole for index in access.indices):
            return True
        if not isinstance(array, Source):
            return array is Counter.POSITION and any(index.offset for index in access.indices)
        pairs = zip(access.indices, self.info_of(array).shape, strict=True)
        return any(
            not each.terms and (extent > _MOST_CHANNELS or not isinstance(each.offset, int)) for each, extent in pairs
        )

    def is_apart(self, access: Access) -> bool:
        """Whether a call makes sure that what `access` reads is no part of a result."""
        may_be_result = isinstance(access.array, Source | Result) and not self.is_piece
        return not may_be_result or access.array in self._staged or self.has_route(access)

    def routes(self, cursors: Sequence[int] | None = None) -> list[Route]:
        """The routes that a call sets and measures, or else those of these cursors, whatever their accesses are."""
        if cursors is None:
            found = [each for each in (*self._accesses(), *self._only_measured()) if self.has_route(each[1])]
        else:
            found = [each for each in self._accesses() if each[0] in cursors]
        return [self.sizes.route(access, lane, cursor, self.loops.index, self._shape) for cursor, access, lane in found]

    def _only_measured(self) -> list[tuple[int, Access, Lane]]:
        read = {access for _, access, _ in self._accesses()}
        return [(-1, each, INDEX) for each in dict.fromkeys(self.work.measured) if each not in read]

    def add_ranges(self) -> None:
        """Give a cursor that stays in place to each array that only routes read. The check for overlap needs it."""
        routed = {each.array: len(each.indices) for _, each, _ in self._accesses() if self.has_route(each)}
        for array, ndim in (routed | self._staged).items():
            if isinstance(array, Source | Packed):
                self.cursor_of(_Range(array, ndim), INDEX)

    def operands(self) -> list[OperandPlan]:
        """All that a call measures. That includes sources and scales that no pass reads, to check their shapes."""
        accesses = [each for each in (*self._accesses(), *self._only_measured()) if not self.has_route(each[1])]
        operands = [self._operand(access, cursor, lane) for cursor, access, lane in accesses]
        for cursor, (reached, _) in enumerate(self._lanes):
            if isinstance(reached, _Range):
                operands.append(self._operand(Access(reached.array, (Index(),) * reached.ndim), cursor, INDEX, True))
        for access in dict.fromkeys(each for _, each, _ in accesses if isinstance(each.array, Source | Result)):
            q = self.info_of(access.array).quantization  # type: ignore[arg-type]
            if q and q.axis is not None and all(access.indices[at].is_whole for at in self._quantized_axes(access)):
                operands.append(self._operand(access.parameters(q, 0), -1, INDEX))
        return sorted(operands, key=lambda operand: any(own.block_size > 1 for own in operand.axes))

    def _quantized_axes(self, access: Access) -> list[int]:
        """The axes of several elements along which a tensor has parameters."""
        info = self.info_of(access.array)  # type: ignore[arg-type]
        assert info.quantization and info.quantization.axis is not None
        axes = range(info.ndim) if info.quantization.block_size else [info.quantization.axis]
        return [axis for axis in axes if info.shape[axis] != 1]

    def _operand(self, access: Access, cursor: int, lane: Lane, is_range: bool = False) -> OperandPlan:
        array, positions = access.array, self.positions
        if isinstance(array, Source | Result):
            is_result = isinstance(array, Result)
            position = (positions.results if is_result else positions.sources)[array.place]
            axes = [own for own in self.own_axes(access, is_range) if own.extent != 1]
            return OperandPlan(cursor, position, 0, None, self.info_of(array).data_type.itemsize, axes, is_result)
        indices = list(enumerate(access.indices))[::-1]
        if isinstance(array, Packed):
            axes = [self._along(own, index, ANY_EXTENT) for own, index in indices]
            return OperandPlan(cursor, positions.sources[array.place], 1 + array.part, None, array.itemsize, axes)
        axes = [self._along(own, index, 1) for own, index in indices]
        if isinstance(array, Parameters) and (position := positions.of(array.quantization)) is not None:  # type: ignore[assignment]
            return OperandPlan(cursor, position, 1 + array.part, None, 4, axes)
        if isinstance(array, Parameters | Known):
            return OperandPlan(cursor, -1, 0, Object(array.values), array.values.itemsize, axes)
        moving = [own for own in axes if own.loop >= 0]
        return OperandPlan(cursor, -1, 0, None, 1, moving, is_count=array is Counter.SIZE)

    def _along(self, own: int, index: Index, extent: int) -> OperandAxis:
        """An operand's axis `own`, which follows a loop, or else has `extent` and stays at one index."""
        if index.terms and index.terms[0].axis in self.loops:
            return OperandAxis(own, self.loops.index(index.terms[0].axis), block_size=index.block)
        return OperandAxis(own, -1, extent, start=value_of(index.offset))

    def own_axes(self, access: Access, is_range: bool = False) -> list[OperandAxis]:
        """All of a tensor's axes, by ascending stride."""
        info, work = self.info_of(access.array), self.work  # type: ignore[arg-type]
        extents = [ANY_EXTENT if is_range and extent != 1 else extent for extent in info.shape]
        axes = list(map(self._along, range(info.ndim), access.indices, extents))
        if work.sort and work.sort.k is not None and isinstance(access.array, Result) and work.reduced:
            axes[work.reduced[0]] = axes[work.reduced[0]]._replace(extent=work.sort.k)
        # Whether channels are read as groups depends on the distance between them, and between their pixels.
        if info.ndim and not access.indices[-1].terms and 1 < info.shape[-1] <= _MOST_CHANNELS:
            for own in pixel_axes(info):
                axes[own] = axes[own]._replace(stride=info.byte_strides[own])
        axes.reverse()
        return sorted(axes, key=lambda own: abs(info.byte_strides[own.axis]))

    def axes(self) -> list[Axis]:
        """The record of each loop."""
        work = self.work
        of_results = [each.axes for _, each, _ in self._accesses() if isinstance(each.array, Result)]
        multiples = dict([node.attribute for node in ordered(work.values) if node.op == "in_multiples"])
        axes = []
        for axis in self.loops:
            if is_reduced := axis in work.reduced:
                least = work.least_extent
            else:  # An empty loop would skip a result that does not lie along it.
                is_in_all_results = of_results and all(axis in each for each in of_results)
                least = 0 if is_in_all_results or work.sort else 1
            is_skipped = is_reduced and work.is_idempotent and self._only_repeats(axis)
            axes.append(Axis(least, multiples.get(axis, 1), is_reduced, is_skipped, _blocks(self._block_sizes(axis))))
        return axes

    def _only_repeats(self, axis: int) -> bool:
        """Whether the first source is broadcast along `axis`, and no parameters change along it."""
        others = [each for _, each, _ in self._accesses() if isinstance(each.array, Parameters | Known | Packed)]
        return not self._strides(self._whole_sources()[0]).get(axis) and all(axis not in each.axes for each in others)

    def _block_sizes(self, axis: int) -> list[int]:
        """For each cursor, the number of iterations along `axis` that share one of its elements, or 0."""
        sizes = [0] * len(self)
        for cursor, access, _ in self._accesses():
            sizes[cursor] = sum(
                [each.block for each in access.indices if each.block > 1 and each == Index.whole(axis, each.block)]
            )
        return sizes

    def overlaps(self, given: Sequence[bool]) -> list[Overlap]:
        """The pairs that may not overlap: each result that is `given` with each source and each earlier result."""
        measured = [(cursor, access) for cursor, access, _ in self._accesses() if not self.has_route(access)]
        ranges = [cursor for cursor, (reached, _) in enumerate(self._lanes) if isinstance(reached, _Range)]
        overlaps = []
        for cursor, result in measured:
            if isinstance(result.array, Result) and given[result.array.place]:
                overlaps += [Overlap(cursor, second, False) for second in ranges]
                for second, other in measured:
                    is_earlier = isinstance(other.array, Result) and other.array.place < result.array.place
                    if is_earlier or isinstance(other.array, Source | Packed):
                        overlaps.append(Overlap(cursor, second, self._may_be_same(other, result)))
        return overlaps

    def _may_be_same(self, source: Access, result: Access) -> bool:
        """Whether the result can replace the source in place."""
        if not isinstance(source.array, Source) or self.work.sort:
            return False
        infos = self.info_of(source.array), self.info_of(result.array)  # type: ignore[arg-type]
        channels = [
            [axis for axis in range(-info.ndim, 0) if not access.indices[axis].terms and info.shape[axis] != 1]
            for access, info in zip((source, result), infos, strict=True)
        ]
        same_size = infos[0].data_type.itemsize == infos[1].data_type.itemsize
        return same_size and channels[0] == channels[1] and source.axes == result.axes == set(self.loops)


class _Range(NamedTuple):
    """All of an array."""

    array: Source | Packed
    ndim: int


def _blocks(sizes: list[int]) -> ScaleBlocks | None:
    if not (largest := max(sizes, default=0)):
        return None
    period = min(math.lcm(*filter(None, sizes)), 1 << 62)
    return ScaleBlocks(largest, period, sizes, _blocks([size if size < largest else 0 for size in sizes]))
