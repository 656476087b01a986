"""Sums of Dask arrays. Each chunk's exact sum is a long integer, those are added, and only the total is rounded."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da

from fastk.core.arrays import Array
from fastk.core.data_type import ElementType
from fastk.core.tensor_info import Shape
from fastk.core.tensors import codes_of
from fastk.interop.dask_arrays.chunks import Lazy, reduced_chunks, result_of
from fastk.interop.dask_arrays.elementwise import Chunked, on_chunks
from fastk.kernels.recipe import Recipe
from fastk.kernels.reduction import Rows
from fastk.ops.partial_sums import PartialSums
from fastk.runtime.threads import serial

#: The most bytes of digits that one task makes.
_DIGIT_BYTES = 4 << 20


def summed(recipe: Recipe, tensors: Sequence[Lazy]) -> tuple[Any, Rows]:
    """The codes of a recipe that ends in a sum, with the reduced axes kept."""
    recipe, used = recipe.only(*recipe.outputs)
    parts = [tensors[at] for at in used]
    chunked, arrays = Chunked.of(recipe, parts)
    sums, element = PartialSums.of(recipe, [info for _, info in parts]), chunked.infos[-1].data_type
    axes, ndim = tuple(sums.rows.axes), len(chunked.chunks)
    as_results, as_records = result_of(ndim, element.dtype), result_of(ndim, sums.record)
    if all(len(chunked.chunks[axis]) == 1 for axis in axes):  # No row crosses chunks, so each task can round.
        task, chunks = partial(_whole_rows, chunked, axes), reduced_chunks(chunked.chunks, axes)
        return da.map_blocks(task, *arrays, chunks=chunks, **as_results), sums.rows

    # A row's digits may be far larger than the row, so each task gets a limited number of rows.
    cuts = _finer(chunked.chunks, axes, _DIGIT_BYTES // sums.record.itemsize)
    finer = [
        x.rechunk({axis % x.ndim: size for axis, size in cuts.items() if -axis <= x.ndim and x.shape[axis] > 1})
        for x in arrays
    ]
    chunked, arrays = Chunked.of(recipe, [(x, info) for x, (_, info) in zip(finer, parts, strict=True)])
    task, chunks = partial(_digits, chunked, sums), reduced_chunks(chunked.chunks, axes)
    digits = da.map_blocks(task, *arrays, chunks=chunks, **as_records)
    total = da.reduction(digits, _added, _added, axis=axes, keepdims=True, **as_records)
    return da.map_blocks(partial(_rounded, sums, element), total, **as_results), sums.rows


def _result_shape(chunked: Chunked, axes: Sequence[int], block_id: Sequence[int]) -> Shape:
    return tuple([sizes[at] for sizes, at in zip(reduced_chunks(chunked.chunks, axes), block_id, strict=True)])


def _finer(chunks: Sequence[Shape], reduced: Shape, most_rows: int) -> dict[int, Shape]:
    """Smaller chunks for the kept axes, so that none has over `most_rows` rows. Its keys count axes from the end."""
    cuts = {}
    for axis in (axis for axis in reversed(range(len(chunks))) if axis not in reduced):
        if (longest := max(chunks[axis])) > most_rows:
            pieces = [min(most_rows, size - start) for size in chunks[axis] for start in range(0, size, most_rows)]
            cuts[axis - len(chunks)] = tuple(pieces)
        most_rows = max(most_rows // max(longest, 1), 1)
    return cuts


def _whole_rows(chunked: Chunked, axes: Shape, *chunks: Any, block_id: Any = None) -> Array:
    return on_chunks(chunked, *chunks, block_id=block_id).reshape(_result_shape(chunked, axes, block_id))


def _digits(chunked: Chunked, sums: PartialSums, *chunks: Any, block_id: Any = None) -> Array:
    with serial():
        return sums.of_chunk(*chunked.at(block_id, chunks), _result_shape(chunked, sums.rows.axes, block_id))


def _added(records: Any, axis: Shape, keepdims: bool, computing_meta: bool = False) -> Any:
    return records if computing_meta else PartialSums.added(records, axis)


def _rounded(sums: PartialSums, element: ElementType, records: Array) -> Array:
    with serial():
        return codes_of(sums.rounded(records, element))
