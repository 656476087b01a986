"""Reductions and sorting of Dask arrays. One tree of tasks serves every reduction, by way of its `Partials`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from fastk.core.arrays import Array
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.tensors import codes_of
from fastk.interop.dask_arrays.chunks import Lazy, lazy, location_of, result_of, wrapped
from fastk.interop.dask_arrays.elementwise import Chunked, mapped, on_chunks
from fastk.kernels.options import Options
from fastk.kernels.order import checked_axes, parameters_vary
from fastk.kernels.phases import operand_of
from fastk.kernels.recipe import Recipe
from fastk.kernels.reduction import Reduction, Rows
from fastk.kernels.steps import RecipeStep, Slot
from fastk.ops import sorting
from fastk.ops.conversions import dequantize
from fastk.ops.partial_results import PartialExtremes, PartialPosition, Partials, PartialTop
from fastk.ops.partial_sums import PartialSums
from fastk.ops.reductions import Position
from fastk.ops.sums import Sum
from fastk.runtime.threads import serial

#: How many chunks' partial results one task merges.
_FAN_IN = 8
#: The most bytes of a sum's digits that one task makes.
_DIGIT_BYTES = 4 << 20


def _alone(task: Callable[..., Any], *arguments: Any) -> Any:
    with serial():
        return task(*arguments)


def _of_piece(partials: Partials, chunks: Sequence[Shape], axes: Shape, *pieces: Any, block_id: Any = None) -> Any:
    return _alone(partials.of_piece, pieces, location_of(chunks, block_id), axes)


def _kept(chunks: Sequence[Shape], axes: Sequence[int], kept: Callable[[int], int]) -> list[Shape]:
    return [tuple(map(kept, sizes)) if axis in axes else sizes for axis, sizes in enumerate(chunks)]


def _in_a_tree(
    partials: Partials, arrays: Sequence[Any], chunks: Sequence[Shape], axes: Shape, dtypes: Sequence[Any]
) -> list[Any]:
    """The codes of each result, with the reduced axes kept. The `arrays` broadcast to these `chunks`."""
    as_records, task = result_of(len(chunks), partials.record), partial(_of_piece, partials, chunks, axes)
    records = da.map_blocks(task, *arrays, chunks=_kept(chunks, axes, partials.kept), **as_records)
    for axis in axes:
        while len(sizes := records.chunks[axis]) > 1:
            groups = [sum(sizes[at : at + _FAN_IN]) for at in range(0, len(sizes), _FAN_IN)]
            records = records.rechunk({axis: tuple(filter(None, groups)) or (0,)})
            kept = _kept(records.chunks, [axis], partials.kept)
            records = da.map_blocks(
                partial(_alone, partial(partials.merged, axis=axis)), records, chunks=kept, **as_records
            )
    return [
        da.map_blocks(
            partial(_alone, partial(partials.finished, place=place)), records, **result_of(len(chunks), dtype)
        )
        for place, dtype in enumerate(dtypes)
    ]


def _without_reduced_axes(x: Any, rows: Rows) -> Any:
    if len(rows.shape) == x.ndim:
        return x
    axes = tuple(rows.axes)
    return da.map_blocks(partial(np.squeeze, axis=axes), x, drop_axis=axes, **result_of(len(rows.shape), x.dtype))


def reduced(recipe: Recipe, tensors: Sequence[Lazy]) -> list[Any]:
    """The codes of a recipe whose only reduction is its last step."""
    step = recipe.values[recipe.outputs[0].place]
    assert isinstance(step, RecipeStep) and isinstance(step.operation, Reduction)
    if not isinstance(step.operation, Sum):
        return extremes(step.operation, _stored(recipe, step, step.slots[0], tensors), step.options)
    if recipe.has_views:  # The views of each operand are tasks of their own.
        tensors = [_stored(recipe, step, slot, tensors) for slot in step.slots]
        step = step._replace(operands=tuple(map(Slot, range(len(tensors)))))
        recipe = Recipe((*range(len(tensors)), step), (Slot(len(tensors)),))
    return [_without_reduced_axes(*_summed(recipe, tensors))]


def _stored(recipe: Recipe, step: RecipeStep, slot: Slot, tensors: Sequence[Lazy]) -> Lazy:
    """An operand of a reducing step."""
    operand, used = operand_of(recipe, step, slot)
    tensors = [tensors[at] for at in used]
    return mapped(operand, tensors)[0], operand.describe([info for _, info in tensors], [None], Options()).results[0]


def extremes(operation: Reduction, x: Lazy, options: Options) -> list[Any]:
    """The codes of the least or greatest values, or of their positions."""
    (codes, info), rows = x, operation.rows([x[1].shape], options)
    axes, name = tuple(rows.axes), operation.name
    if parameters_vary(info, axes) or info.data_type.has_float_codes:
        codes, info = lazy(dequantize(wrapped(codes, info.quantization)), "x")
    codes = codes.rechunk({axis: tuple(filter(None, codes.chunks[axis])) for axis in axes})  # Drop empty chunks.
    element, names = info.data_type.plain, ("min", "max") if name == "minmax" else (name,)
    if isinstance(operation, Position):
        results = _in_a_tree(PartialPosition(element, name[3:], info.shape), [codes], codes.chunks, axes, [np.int64])
    else:
        results = _in_a_tree(PartialExtremes(element, names), [codes], codes.chunks, axes, [element.dtype] * len(names))
    return [_without_reduced_axes(each, rows) for each in results]


def _summed(recipe: Recipe, tensors: Sequence[Lazy]) -> tuple[Any, Rows]:
    """The codes of a recipe that ends in a sum, with the reduced axes kept."""
    recipe, used = recipe.only(*recipe.outputs)
    infos = [tensors[at][1] for at in used]
    chunked, arrays = Chunked.of(recipe, [tensors[at] for at in used])
    element = chunked.infos[-1].data_type
    rows, sums = PartialSums.of(recipe, infos, element, chunked.at)
    axes = tuple(rows.axes)
    if all(len(chunked.chunks[axis]) == 1 for axis in axes):  # No row crosses chunks, so each task can round.
        chunks = _kept(chunked.chunks, axes, sums.kept)
        task = partial(_whole_rows, chunked, chunks)
        return da.map_blocks(task, *arrays, chunks=chunks, **result_of(len(chunks), element.dtype)), rows
    # A row's digits may be far larger than the row, so each task gets a limited number of rows.
    cuts = _finer(chunked.chunks, axes, _DIGIT_BYTES // sums.record.itemsize)
    finer = [
        x.rechunk({axis % x.ndim: size for axis, size in cuts.items() if -axis <= x.ndim and x.shape[axis] > 1})
        for x in arrays
    ]
    chunked, arrays = Chunked.of(recipe, list(zip(finer, infos, strict=True)))
    return _in_a_tree(sums, arrays, chunked.chunks, axes, [element.dtype])[0], rows


def _finer(chunks: Sequence[Shape], reduced: Shape, most_rows: int) -> dict[int, Shape]:
    """Smaller chunks for the kept axes, so that none has over `most_rows` rows. Its keys count axes from the end."""
    cuts = {}
    for axis in (axis for axis in reversed(range(len(chunks))) if axis not in reduced):
        if (longest := max(chunks[axis])) > most_rows:
            pieces = [min(most_rows, size - start) for size in chunks[axis] for start in range(0, size, most_rows)]
            cuts[axis - len(chunks)] = tuple(pieces)
        most_rows = max(most_rows // max(longest, 1), 1)
    return cuts


def _whole_rows(chunked: Chunked, chunks: Sequence[Shape], *pieces: Any, block_id: Any = None) -> Array:
    shape = [sizes[at] for sizes, at in zip(chunks, block_id, strict=True)]
    return on_chunks(chunked, *pieces, block_id=block_id).reshape(shape)


def sorted_along(codes: Any, info: TensorInfo, options: Options, results: Sequence[TensorInfo]) -> list[Any]:
    """The codes of the values, and the indices. Only `topk` can do without joining the chunks along its axis."""
    axes, dtypes = tuple(checked_axes(options.axis, info.shape)), [each.data_type.dtype for each in results]
    if options.k is not None and axes:
        return _in_a_tree(
            PartialTop(info.data_type.plain, options.k, options.largest), [codes], codes.chunks, axes, dtypes
        )
    codes = codes.rechunk(dict.fromkeys(axes, -1))
    pairs = da.map_blocks(partial(_sorted, info.data_type, options), codes, **result_of(info.ndim, object))
    return [da.map_blocks(partial(_item, at), pairs, **result_of(info.ndim, each)) for at, each in enumerate(dtypes)]


def _sorted(element: Any, options: Options, chunk: Any) -> Any:
    with serial():
        return sorting.sort(wrapped(chunk, element), options.axis, descending=options.descending)  # type: ignore[arg-type]


def _item(at: int, pair: Any) -> Array:
    return codes_of(pair[at])
