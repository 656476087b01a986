"""Recipes with views on Dask arrays. Each task gets the overlapping parts of the sources that its chunk reads."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask
import dask.array as da

from fastk.core.arrays import Array
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.tensors import as_tensor, codes_of
from fastk.interop.dask_arrays.chunks import Lazy, local_coding, sizes_between, wrapped
from fastk.ir.access import Border, Index
from fastk.ir.sizes import Facts, value_of
from fastk.kernels.options import Options
from fastk.kernels.phases import function_of
from fastk.kernels.recipe import Recipe
from fastk.kernels.steps import RecipeStep, Slot, View
from fastk.kernels.views.given import ruler
from fastk.kernels.views.graph import reads_of
from fastk.kernels.views.nodes import Assembled, Leaf, Node, Region, along, identity, in_order, mapped, values_of
from fastk.runtime.threads import serial

#: The start and the stop along each axis.
Box = tuple[tuple[int, int], ...]


def _ruler(numbers: Sequence[int]) -> Array:
    """With their places given so, all chunks share one plan."""
    return ruler(*[number + 2 for number in numbers])


def _numbers(given: Node) -> list[Any]:
    return [extent - 2 for extent in given.shape]


@dataclass(frozen=True)
class _Embedded(View):
    """A part of a source, in its place. Its operands are the part, and rulers of its start and of the whole shape."""

    axes: tuple[int, ...]

    def node(self, operands: Sequence[Node], facts: Facts) -> Node:
        part, (starts, whole) = operands[0], map(_numbers, operands[1:])
        shape, indices = list(part.shape), list(identity(part.shape))
        for axis, start, extent in zip(self.axes, starts, whole, strict=True):
            shape[axis], indices[axis] = extent, indices[axis]._replace(offset=start)
        borders = [Border(axis, "edge", start, part.shape[axis]) for axis, start in zip(self.axes, starts, strict=True)]
        return Assembled(tuple(shape), [part], regions=[Region(part.shape, tuple(indices))], borders=borders)


@dataclass(frozen=True)
class _Cropped(View):
    """One chunk of a result. Its operands are the result, and rulers of the chunk's start and shape."""

    axes: tuple[int, ...]

    def node(self, operands: Sequence[Node], facts: Facts) -> Node:
        whole, (starts, extents) = operands[0], map(_numbers, operands[1:])
        shape, indices = list(whole.shape), list(identity(whole.shape))
        for axis, start, extent in zip(self.axes, starts, map(facts.extent, extents), strict=True):
            shape[axis], indices[axis] = extent, along(axis, extent, 1, start)
        return mapped(whole, tuple(shape), indices)


def _reach(index: Index, box: Box) -> tuple[int, int]:
    ends = [sorted(value_of(step) * at for at in (box[axis][0], box[axis][1] - 1)) for axis, step, _ in index.terms]
    low, high = (value_of(index.offset) + sum([each[side] for each in ends]) for side in (0, 1))
    return low, high + 1


def _pieces(node: Assembled, box: Box) -> list[tuple[Node, Box]]:
    """The box of each operand that fills a part of `box`, or of which a border there is a copy."""
    wanted, found = list(box), []
    if node.gather:
        axis, (step, first, block, last) = node.gather.axis, map(value_of, node.gather[1:])
        low, high = (min(max((at * step + first) // block, 0), last) for at in (box[axis][0], box[axis][1] - 1))
        wanted[axis] = low, high + 1
        return [(node.operands[0], tuple(wanted))]
    for axis, mode, offset, length in node.borders:
        (low, high), start, stop = wanted[axis], value_of(offset), value_of(offset + length)
        before, after = (stop if mode == "wrap" else beyond + 1 for beyond in (start - low, high - stop))
        low, high = min(low, stop - after) if high > stop else low, max(high, start + before) if low < start else high
        wanted[axis] = low, high
    for operand, region in zip(node.operands, node.regions, strict=True):
        own, meets = [(0, extent) for extent in values_of(region.shape)], True
        for index, (low, high) in zip(region.indices, wanted, strict=True):
            low, high = low - value_of(index.offset), high - value_of(index.offset)
            if index.terms:
                axis, step = max([(term.axis, value_of(term.step)) for term in index.terms], key=lambda each: each[1])
                own[axis] = max(low // step, 0), min(-(-high // step), own[axis][1])
            meets &= bool(index.terms) or low <= 0 < high
        if meets and all(low < high for low, high in own):
            found.append((operand, tuple([_reach(index, tuple(own)) for index in identity(operand.shape)])))
    return found


def _boxes_read(output: Node, box: Box) -> dict[int, Box]:
    """The box of each source from which a box of the result follows."""
    boxes = {output: box}
    for node in reversed(in_order([output])):
        if (own := boxes.get(node)) is None:
            continue
        if isinstance(node, Assembled):
            reads = _pieces(node, own)
        else:
            reads = [
                (each, tuple([_reach(at, own) for at in its])) for each, its in reads_of(node, identity(node.shape))
            ]
        for operand, read in reads:
            pairs = zip(read, boxes.get(operand, read), strict=True)
            boxes[operand] = tuple([(min(a[0], b[0]), max(a[1], b[1])) for a, b in pairs])
    return {node.place: box for node, box in boxes.items() if isinstance(node, Leaf) and node.place is not None}


def _chunks(output: Node, tensors: Sequence[Lazy]) -> list[Shape]:
    """Each axis of the result is cut like the sources' axes that move with it."""
    whole, chunks = tuple([(0, extent) for extent in values_of(output.shape)]), []
    for axis, (_, extent) in enumerate(whole):
        ends = [(*whole[:axis], (at, at + 1), *whole[axis + 1 :]) for at in (0, extent - 1)]
        first, last = (_boxes_read(output, end) for end in ends)
        cuts: set[int] = set()
        for place in first.keys() | last.keys():
            for at, sizes in enumerate(tensors[place][0].chunks):
                if place not in first or place not in last or first[place][at] != last[place][at]:
                    cuts.update([cut * extent // sum(sizes) for cut in itertools.accumulate(sizes)])
        chunks.append(sizes_between(cuts, extent, 1))
    return chunks


def with_views(recipe: Recipe, tensors: Sequence[Lazy]) -> Any:
    """The codes of the one result of a recipe that has no reductions over long rows."""
    infos = [info for _, info in tensors]
    (result,) = recipe.describe(infos, [None], Options()).results
    if not result.size:
        return da.zeros(result.shape, dtype=result.data_type.dtype)
    output = recipe.graph(infos).nodes[recipe.outputs[0].place]
    chunks, tasks = _chunks(output, tensors), []
    spans = [list(itertools.pairwise([0, *itertools.accumulate(sizes)])) for sizes in chunks]
    for box in itertools.product(*spans):
        read = _boxes_read(output, box)
        boxes = [_cut(read.get(place), info) for place, info in enumerate(infos)]
        parts = [codes[tuple([slice(*span) for span in own])] for (codes, _), own in zip(tensors, boxes, strict=True)]
        task = dask.delayed(_Task(recipe, infos, boxes, result.shape, box), pure=True)(*parts)
        tasks.append(da.from_delayed(task, [stop - start for start, stop in box], result.data_type.dtype))
    for sizes in reversed(chunks):
        tasks = [tasks[at : at + len(sizes)] for at in range(0, len(tasks), len(sizes))]
    return da.block(tasks[0])


def _cut(box: Box | None, info: TensorInfo) -> Box:
    """What a task gets of a source. It is never empty, and has all of an axis along which scales differ."""
    q = info.quantization
    are_whole = [bool(q and q.axis is not None and (q.block_size or q.axis == at)) for at in range(info.ndim)]
    spans = zip(box or [(0, 1)] * info.ndim, info.shape, are_whole, strict=True)
    return tuple([(0, n) if is_whole else (max(low, 0), min(high, n)) for (low, high), n, is_whole in spans])


@dataclass(frozen=True)
class _Task:
    recipe: Recipe
    infos: Sequence[TensorInfo]
    boxes: Sequence[Box]
    shape: Shape
    box: Box

    def __call__(self, *parts: Any) -> Array:
        values: list[int | RecipeStep] = []
        sources: list[Any] = []

        def source(tensor: Any) -> Slot:
            sources.append(tensor)
            values.append(len(sources) - 1)
            return Slot(len(values) - 1)

        def viewed(kind: Any, slot: Slot, box: Box, shape: Shape) -> Slot:
            if not (axes := [axis for axis in range(-len(box), 0) if box[axis] != (0, shape[axis])]):
                return slot
            extents = [shape[axis] if kind is _Embedded else box[axis][1] - box[axis][0] for axis in axes]
            rulers = source(_ruler([box[axis][0] for axis in axes])), source(_ruler(extents))
            values.append(RecipeStep(kind(tuple(axes)), (slot, *rulers), Options()))
            return Slot(len(values) - 1)

        slots: list[Slot] = []
        for value in self.recipe.values:
            if isinstance(value, int):
                info, box = self.infos[value], self.boxes[value]
                part = source(wrapped(as_tensor(parts[value], "a chunk"), local_coding(info, box)))
                slots.append(viewed(_Embedded, part, box, info.shape))
            else:
                values.append(value.filled(slots))
                slots.append(Slot(len(values) - 1))
        output = viewed(_Cropped, slots[self.recipe.outputs[0].place], self.box, self.shape)
        with serial():
            return codes_of(function_of(Recipe(tuple(values), (output,))).call(*sources, None))
