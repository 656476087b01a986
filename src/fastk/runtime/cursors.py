"""`Cursors`: the loops of a work, and what they step through.

A cursor is an address with a stride for each loop. It runs over an array, an index, or a state of the rows.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastk.core.quantization import QuantizationInfo
from fastk.core.tensor_info import TensorInfo, pixel_axes
from fastk.ir.graph import ordered
from fastk.ir.lane import INDEX, Lane
from fastk.ir.passes import Result, Scratch, State
from fastk.ir.reads import Channels, Count, Parameters, Source
from fastk.jit.native.pinning import Object
from fastk.jit.native.plan_records import Axis, OperandAxis, OperandPlan, Overlap, ScaleBlocks
from fastk.runtime.work import Work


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

    def __init__(self, work: Work, positions: Positions) -> None:
        self.work, self.positions = work, positions
        self._operands: dict[tuple[type, Any, int], OperandPlan | None] = {}
        self._tensors: list[tuple[Source | Result, int]] = []
        strides = max(map(self._strides, self._leading_tensors()), key=len)
        moving = [axis for axis in range(-1, -len(work.shape) - 1, -1) if work.shape[axis] != 1]
        #: The axis of each loop: the kept ones and then the reduced ones, each innermost first.
        self.loops = sorted(moving, key=lambda axis: (axis in work.reduced, abs(strides.get(axis, 0))))

    def _leading_tensors(self) -> Sequence[Source | Result]:
        """The loops follow the strides of the first of these that moves along the most axes."""
        work = self.work
        if work.reduced:
            return work.measured or [Source(place) for place in range(len(work.sources))]
        return (work.targets or [Result(place) for place in range(len(work.results))])[::-1]

    def info_of(self, tensor: Source | Result) -> TensorInfo:
        return (self.work.sources if isinstance(tensor, Source) else self.work.results)[tensor.place]

    def _axes_of(self, tensor: Source | Result) -> Sequence[Any]:
        """The work's axis for each of a tensor's own, or `None` for one that is picked."""
        info, picks = self.info_of(tensor), dict(tensor.picks)
        skipped = self.work.reduced if tensor.lacks_reduced else ()
        left = (axis for axis in itertools.count(-1, -1) if axis not in skipped)
        return [None if axis in picks else next(left) for axis in range(-1, -info.ndim - 1, -1)][::-1]

    def _strides(self, tensor: Source | Result) -> dict[int, int]:
        """A tensor's stride along each of the work's axes on which it has several elements."""
        info = self.info_of(tensor)
        steps = zip(self._axes_of(tensor), info.shape, info.byte_strides, strict=True)
        return {axis: stride for axis, extent, stride in steps if extent != 1 and axis is not None}

    def moving_axes(self, reached: Any) -> set[int | None]:
        """The work's axes along which something that a pass loads or stores may change."""
        if isinstance(reached, Source | Result):
            return set(self._strides(reached))
        if isinstance(reached, Channels):
            return {reached.axis}
        if isinstance(reached, Count):
            return set()
        return set(reached.axes if isinstance(reached, Parameters) else reached)

    def varies_along_row(self, reached: Any) -> bool:
        return not self.moving_axes(reached).isdisjoint(self.work.reduced)

    def cursor_of(self, reached: Any, lane: Lane) -> int:
        key = type(reached), reached, lane.members
        if key not in self._operands:
            cursor = len(self._operands)
            self._operands[key] = None if isinstance(reached, State | Scratch) else self._operand(reached, cursor, lane)
            if isinstance(reached, Source | Result):
                self._tensors.append((reached, cursor))
        return list(self._operands).index(key)

    def __len__(self) -> int:
        return len(self._operands)

    def _operand(self, reached: Any, cursor: int, lane: Lane) -> OperandPlan:
        if isinstance(reached, Source | Result):
            is_result = isinstance(reached, Result)
            position = (self.positions.results if is_result else self.positions.sources)[reached.place]
            axes = [own for own in self.own_axes(reached) if own.extent != 1]
            return OperandPlan(cursor, 3 * position, None, self.info_of(reached).data_type.itemsize, axes, is_result)
        if isinstance(reached, Parameters):
            return self._parameters(reached, cursor)
        if isinstance(reached, Channels):
            return OperandPlan(cursor, -1, Object(reached.values), lane.itemsize, [self._along(0, reached.axis)])
        # An index is read as a tuple of its axes.
        is_count = isinstance(reached, Count)
        along = [axis for axis in reversed(reached.axes if is_count else reached) if axis in self.loops]
        return OperandPlan(cursor, -1, None, 1, [self._along(0, axis) for axis in along], is_count=is_count)

    def _along(self, own: int, axis: int | None) -> OperandAxis:
        """An operand's axis `own`, which follows the loop of the work's `axis`, or else has one element."""
        return OperandAxis(own, self.loops.index(axis)) if axis in self.loops else OperandAxis(own, -1, 1)

    def own_axes(self, tensor: Source | Result) -> list[OperandAxis]:
        """All of a tensor's axes, by ascending stride."""
        info, work = self.info_of(tensor), self.work
        axes = [
            self._along(own, axis if info.shape[own] != 1 else None) for own, axis in enumerate(self._axes_of(tensor))
        ]
        if work.sort and work.sort.k is not None and isinstance(tensor, Result) and work.reduced:
            axes[work.reduced[0]] = axes[work.reduced[0]]._replace(extent=work.sort.k)
        for axis, index in tensor.picks:
            axes[axis] = OperandAxis(info.ndim + axis, -1, info.shape[axis], start=index)
        # Whether channels are read as groups depends on the distance between them, and between their pixels.
        if tensor.picks and tensor.picks[-1][0] == -1:
            for own in pixel_axes(info):
                axes[own] = axes[own]._replace(stride=info.byte_strides[own])
        axes.reverse()
        return sorted(axes, key=lambda own: abs(info.byte_strides[own.axis]))

    def _parameters(self, read: Parameters, cursor: int) -> OperandPlan:
        q, axes = read.quantization, [self._along(*pair) for pair in enumerate(read.axes)]
        if q.axis is not None and q.block_size:
            axes[q.axis] = axes[q.axis]._replace(block_size=q.block_size)
        position = self.positions.of(q)
        if position is None:
            return OperandPlan(cursor, -1, Object(q.arrays[read.part]), 4, axes[::-1])
        return OperandPlan(cursor, 3 * position + 1 + read.part, None, 4, axes[::-1])

    def operands(self) -> list[OperandPlan]:
        """All that a call measures. That includes sources and scales that no pass reads, to check their shapes."""
        operands = [operand for operand in self._operands.values() if operand]
        read = [each for each, _ in self._tensors if isinstance(each, Source)]
        operands += [self._operand(each, -1, INDEX) for each in self.work.measured if each not in read]
        # As tuples, a source and a result may be equal, so their types are part of the key.
        for _, tensor in dict.fromkeys((type(each), each) for each, _ in self._tensors):
            info = self.info_of(tensor)
            if info.quantization and info.quantization.axis is not None and not tensor.picks:
                operands.append(self._parameters(Parameters.of(info, 0, self._axes_of(tensor)), -1))
        return sorted(operands, key=lambda operand: any(own.block_size > 1 for own in operand.axes))

    def axes(self) -> list[Axis]:
        """The record of each loop."""
        work = self.work
        of_results = [self.moving_axes(each) for each, _ in self._tensors if isinstance(each, Result)]
        multiples = dict([node.attribute for node in ordered(work.values) if node.op == "in_multiples"])
        axes = []
        for loop, axis in enumerate(self.loops):
            if is_reduced := axis in work.reduced:
                least = work.least_extent
            else:  # An empty loop would skip a result that does not lie along it.
                is_in_all_results = of_results and all(axis in each for each in of_results)
                least = 0 if is_in_all_results or work.sort else 1
            is_skipped = is_reduced and work.is_idempotent and self._only_repeats(axis)
            axes.append(Axis(least, multiples.get(axis, 1), is_reduced, is_skipped, _blocks(self._block_sizes(loop))))
        return axes

    def _only_repeats(self, axis: int) -> bool:
        """Whether the first source is broadcast along `axis`, and no parameters change along it."""
        read = [reached for kind, reached, _ in self._operands if kind in (Parameters, Channels)]
        return not self._strides(Source(0)).get(axis) and all(axis not in self.moving_axes(each) for each in read)

    def _block_sizes(self, loop: int) -> list[int]:
        """For each cursor, the number of iterations of `loop` that share one of its scales, or 0."""
        return [
            sum([own.block_size for own in operand.axes if own.loop == loop and own.block_size > 1]) if operand else 0
            for operand in self._operands.values()
        ]

    def overlaps(self, given: Sequence[bool]) -> list[Overlap]:
        """The pairs that may not overlap: each result that is `given` with each source and each earlier result."""
        overlaps = []
        for result, cursor in self._tensors:
            if not isinstance(result, Result) or not given[result.place]:
                continue
            for other, second in self._tensors:
                if isinstance(other, Source) or other.place < result.place:
                    may_be_same = isinstance(other, Source) and self._may_be_same(other, result)
                    overlaps.append(Overlap(cursor, second, may_be_same))
        return overlaps

    def _may_be_same(self, source: Source, result: Result) -> bool:
        """Whether the result can replace the source in place."""
        same_size = self.info_of(source).data_type.itemsize == self.info_of(result).data_type.itemsize
        if [axis for axis, _ in source.picks] != [axis for axis, _ in result.picks]:
            return False
        visits_once = all(self.moving_axes(each) == set(self.loops) for each in (source, result))
        return same_size and visits_once and not self.work.sort


def _blocks(sizes: list[int]) -> ScaleBlocks | None:
    if not (largest := max(sizes, default=0)):
        return None
    period = min(math.lcm(*filter(None, sizes)), 1 << 62)
    return ScaleBlocks(largest, period, sizes, _blocks([size if size < largest else 0 for size in sizes]))
