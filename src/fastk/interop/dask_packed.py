"""Packed tensors whose arrays are Dask's. Chunks hold whole blocks, so each task has a packed tensor of its own."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import dask
import dask.array as da
import numpy as np

from fastk.core.arrays import Array
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape
from fastk.core.tensors import as_tensor
from fastk.formats.schemes.scheme import Scheme
from fastk.formats.schemes.tensor import Packed, PackedTensor, from_packed
from fastk.interop.dask_arrays.chunks import described, sizes_between
from fastk.kernels.packing import Encoding
from fastk.kernels.unpacking import unpack
from fastk.ops import schemes
from fastk.ops.blocks import Origin
from fastk.ops.reductions import minmax
from fastk.runtime.threads import serial

Chunks = Sequence[Shape]


def _in_whole_blocks(scheme: Scheme, chunks: Chunks, shape: Shape, *, shares_rows: bool) -> list[Shape]:
    """`chunks` with their cuts moved back to where blocks and bytes start. With `shares_rows`, any row may be cut."""
    granules = [*[1] * len(shape), *scheme.sizes][-len(shape) :]
    granules[-1] = math.lcm(granules[-1], 8 // math.gcd(8, scheme.bits))
    if not scheme.sizes and not shares_rows:
        granules = [*(granules if scheme.block_shape == "row" else shape)[:-1], shape[-1]]
    cuts = [{cut // max(size, 1) * size for cut in accumulate(own)} for own, size in zip(chunks, granules, strict=True)]
    return [sizes_between(each, extent, 1) for each, extent in zip(cuts, shape, strict=True)]


def _chunks_of_parts(scheme: Scheme, chunks: Chunks) -> tuple[list[Shape], list[Shape]]:
    """Those of the codes, and those of the scales."""
    sizes = [*[1] * len(chunks), *(scheme.sizes or [max(*chunks[-1], 1)])][-len(chunks) :]
    blocks = [tuple([-(-extent // size) for extent in own]) for own, size in zip(chunks, sizes, strict=True)]
    if not scheme.sizes:
        blocks[-1] = (1,)
    return [*chunks[:-1], tuple(map(scheme.row_bytes, chunks[-1]))], blocks


def quantized(x: Any, out: Any, encoding: Encoding, tensor_scale: Any, seed: int | None) -> PackedTensor:
    """A scale for the whole tensor is computed at once, and all else lazily."""
    scheme, shape = encoding.scheme, described(x, "x").shape
    if out is not None:
        raise ValidationError("out= cannot take a lazy result; use the returned tensor")
    scheme.scale_shape(shape)
    if scheme.tensor_scale:
        largest = schemes.largest_magnitude(dask.compute(*minmax(x))) if x.size and tensor_scale is None else 0
        tensor_scale = schemes.tensor_scale_of(encoding, tensor_scale, largest)
    x = x.rechunk(tuple(_in_whole_blocks(scheme, x.chunks, shape, shares_rows=False)))
    task, meta = partial(_quantized_chunk, encoding, tensor_scale, seed, shape), np.zeros((0,) * x.ndim, object)
    tensors, (rows, blocks) = da.map_blocks(task, x, dtype=object, meta=meta), _chunks_of_parts(scheme, x.chunks)

    def part(place: int, dtype: Any, chunks: Chunks) -> Any:
        if scheme.block_shape == "tensor" and place:
            return da.map_blocks(
                partial(_part, place), tensors, drop_axis=list(range(x.ndim)), dtype=dtype, meta=np.zeros((), dtype)
            )
        return da.map_blocks(partial(_part, place), tensors, chunks=chunks, dtype=dtype, meta=meta.astype(dtype))

    scale = None if scheme.is_interleaved else part(1, encoding.scale_type.dtype, blocks)
    zero_point = part(2, scheme.codes.byte.dtype, blocks) if scheme.zero_point else None  # type: ignore[attr-defined]
    return PackedTensor(scheme, shape, Packed(part(0, np.uint8, rows), scale, zero_point, tensor_scale))


def _quantized_chunk(
    encoding: Encoding, tensor_scale: Any, seed: int | None, shape: Shape, chunk: Any, block_info: Any = None
) -> Array:
    """The chunk's arrays, as the one item of an array."""
    origin = Origin(seed, shape, tuple([start for start, _ in block_info[0]["array-location"]]))
    held = np.empty((1,) * len(shape), object)
    with serial():
        held[(0,) * len(shape)] = schemes.quantize(
            as_tensor(chunk, "a chunk"), None, encoding, tensor_scale, origin
        ).packed
    return held


def _part(place: int, held: Array) -> Any:
    return held.item()[place]


def _aligned(t: PackedTensor) -> tuple[Packed, list[Shape]]:
    """Dask arrays whose chunks belong together, and the chunks of the values."""
    scheme, codes = t.scheme, da.asarray(t.packed.codes)
    per_byte = t.shape[-1] / max(codes.shape[-1], 1)
    columns = np.diff([0, *[math.ceil(cut * per_byte) for cut in accumulate(codes.chunks[-1])]]).tolist()
    chunks = _in_whole_blocks(scheme, [*codes.chunks[:-1], tuple(columns)], t.shape, shares_rows=True)
    rows, blocks = _chunks_of_parts(scheme, chunks)
    return t.packed.changed(
        lambda _: codes.rechunk(tuple(rows)), lambda part: da.asarray(part).rechunk(tuple(blocks))
    ), chunks


def unpacked(t: PackedTensor, wanted: str) -> Any:
    (*parts, whole), chunks = _aligned(t)
    dtype = t.dtype if wanted == "codes" else np.dtype(np.float32)
    task, arrays = partial(_unpacked_chunk, t.scheme, whole, wanted), [part for part in parts if part is not None]
    return da.map_blocks(task, *arrays, chunks=chunks, dtype=dtype, meta=np.zeros((0,) * t.ndim, dtype))


def _unpacked_chunk(scheme: Scheme, whole: Any, wanted: str, *parts: Any, block_info: Any = None) -> Any:
    with serial():
        return unpack(
            from_packed(scheme, block_info[None]["chunk-shape"], *Packed(*parts)._replace(tensor_scale=whole)), wanted
        )


def computed(t: PackedTensor, options: dict[str, Any]) -> PackedTensor:
    return from_packed(t.scheme, t.shape, *dask.compute(*t.packed, **options))


def persisted(t: PackedTensor, options: dict[str, Any]) -> PackedTensor:
    return PackedTensor(t.scheme, t.shape, Packed(*dask.persist(*t.packed, **options)))
