"""Packed tensors whose arrays are Dask's. Chunks hold whole blocks, so each task has a packed tensor of its own."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import dask
import dask.array as da
import numpy as np

from fastk.arithmetic.operand import Operand, Unpacked
from fastk.core.arrays import Array, is_lazy
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.tensors import as_tensor, is_packed
from fastk.interop.dask_arrays.chunks import described, sizes_between
from fastk.kernels import phases
from fastk.kernels.elementwise import Elementwise
from fastk.kernels.operation import OPERATIONS
from fastk.kernels.options import Options
from fastk.kernels.recipe import Recipe
from fastk.kernels.steps import RecipeStep, Slot
from fastk.ops.reductions import minmax
from fastk.quantization.packing.encoders import Noise
from fastk.quantization.packing.quantizing import Quantizer, check_broadcasts, largest_magnitude, read_importance
from fastk.quantization.packing.tensor import PackedTensor, from_packed
from fastk.quantization.packing.unpacking import unpack
from fastk.quantization.schemes.reading import PackedArrays
from fastk.quantization.schemes.scheme import Scheme
from fastk.runtime.threads import serial

Chunks = Sequence[Shape]


def _in_whole_blocks(scheme: Scheme, chunks: Chunks, shape: Shape, *, shares_scales: bool) -> list[Shape]:
    """`chunks`, with their cuts moved back to where blocks and bytes start.

    A block that is a row or the tensor must lie in one chunk to be quantized. Chunks that are only read can share its
    scale, which `shares_scales` allows.
    """
    granules = [*[1] * len(shape), *scheme.block_extents][-len(shape) :]
    granules[-1] = math.lcm(granules[-1], 8 // math.gcd(8, scheme.bits))
    if not scheme.block_extents and not shares_scales:
        granules = [*(granules if scheme.block_shape == "row" else shape)[:-1], shape[-1]]
    cuts = [{cut // max(size, 1) * size for cut in accumulate(own)} for own, size in zip(chunks, granules, strict=True)]
    return [sizes_between(each, extent, 1) for each, extent in zip(cuts, shape, strict=True)]


def _chunks_of_parts(scheme: Scheme, chunks: Chunks) -> tuple[list[Shape], list[Shape]]:
    """The chunks of the codes and the chunks of the scales, for values that have these `chunks`."""
    sizes = [*[1] * len(chunks), *(scheme.block_extents or [max(*chunks[-1], 1)])][-len(chunks) :]
    blocks = [tuple([-(-extent // size) for extent in own]) for own, size in zip(chunks, sizes, strict=True)]
    if not scheme.block_extents:
        blocks[-1] = (1,)
    return [*chunks[:-1], tuple(map(scheme.row_bytes, chunks[-1]))], blocks


def quantized(
    x: Any, out: Any, quantizer: Quantizer, tensor_scale: Any, importance: Any, seed: int | None
) -> PackedTensor:
    """A lazy packed tensor. Only a scale for the whole tensor is computed at once."""
    scheme, shape = quantizer.scheme, described(x, "x").shape
    if out is not None:
        raise ValidationError("out= cannot take a lazy result; use the returned tensor")
    scheme.scale_shape(shape)  # This refuses a shape that the scheme cannot take.
    if scheme.tensor_scale:
        largest = largest_magnitude(dask.compute(*minmax(x))) if x.size and tensor_scale is None else 0
        tensor_scale = quantizer.tensor_scale(tensor_scale, largest)
    x = x.rechunk(tuple(_in_whole_blocks(scheme, x.chunks, shape, shares_scales=False)))
    task, meta = partial(_quantized_chunk, quantizer, tensor_scale, seed, shape), np.zeros((0,) * x.ndim, object)
    if importance is not None:
        weights = importance if is_lazy(importance) else da.from_array(read_importance(importance, shape), -1)
        check_broadcasts(weights.shape, shape)
        weights = weights[(None,) * (x.ndim - weights.ndim)]
        importance = weights.rechunk(
            [own if n == sum(own) else 1 for n, own in zip(weights.shape, x.chunks, strict=True)]
        )
    tensors, (rows, blocks) = (
        da.map_blocks(task, x, importance, dtype=object, meta=meta),
        _chunks_of_parts(scheme, x.chunks),
    )

    def part(place: int, dtype: Any, chunks: Chunks) -> Any:
        if scheme.block_shape == "tensor" and place:
            return da.map_blocks(
                partial(_part, place), tensors, drop_axis=list(range(x.ndim)), dtype=dtype, meta=np.zeros((), dtype)
            )
        return da.map_blocks(partial(_part, place), tensors, chunks=chunks, dtype=dtype, meta=meta.astype(dtype))

    scale = None if scheme.is_interleaved else part(1, quantizer.scale_type.dtype, blocks)
    zero_point = part(2, scheme.codes.byte.dtype, blocks) if scheme.zero_point else None  # type: ignore[attr-defined]
    return PackedTensor(scheme, shape, PackedArrays(part(0, np.uint8, rows), scale, zero_point, tensor_scale))


def _quantized_chunk(
    quantizer: Quantizer,
    tensor_scale: Any,
    seed: int | None,
    shape: Shape,
    chunk: Any,
    importance: Any,
    block_info: Any = None,
) -> Array:
    """The chunk's `PackedArrays`, as the only item of an array of objects, since a Dask task has one result."""
    starts = tuple([start for start, _ in block_info[0]["array-location"]])
    noise, held = None if seed is None else Noise(seed, shape, starts), np.empty((1,) * len(shape), object)
    with serial():
        weights = None if importance is None else read_importance(importance, chunk.shape)
        held[(0,) * len(shape)] = quantizer.new(as_tensor(chunk, "a chunk"), tensor_scale, weights, noise).packed
    return held


def _part(place: int, held: Array) -> Any:
    return held.item()[place]


def _aligned(t: PackedTensor) -> tuple[PackedArrays, list[Shape]]:
    """The tensor's arrays, rechunked so that their chunks hold the same blocks, and the chunks of its values."""
    scheme, codes = t.scheme, da.asarray(t.packed.codes)
    per_byte = t.shape[-1] / max(codes.shape[-1], 1)
    columns = np.diff([0, *[math.ceil(cut * per_byte) for cut in accumulate(codes.chunks[-1])]]).tolist()
    chunks = _in_whole_blocks(scheme, [*codes.chunks[:-1], tuple(columns)], t.shape, shares_scales=True)
    rows, blocks = _chunks_of_parts(scheme, chunks)
    packed = t.packed.changed(
        lambda _: codes.rechunk(tuple(rows)), lambda each: da.asarray(each).rechunk(tuple(blocks))
    )
    return packed, chunks


def unpacked(t: PackedTensor, wanted: str) -> Any:
    (*parts, tensor_scale), chunks = _aligned(t)
    dtype = t.dtype if wanted == "codes" else np.dtype(np.float32)
    task, arrays = (
        partial(_unpacked_chunk, t.scheme, tensor_scale, wanted),
        [part for part in parts if part is not None],
    )
    return da.map_blocks(task, *arrays, chunks=chunks, dtype=dtype, meta=np.zeros((0,) * t.ndim, dtype))


def _unpacked_chunk(scheme: Scheme, tensor_scale: Any, wanted: str, *parts: Any, block_info: Any = None) -> Any:
    packed = PackedArrays(*parts)._replace(tensor_scale=tensor_scale)
    with serial():
        return unpack(from_packed(scheme, block_info[None]["chunk-shape"], *packed), wanted)


def computed(t: PackedTensor, options: dict[str, Any]) -> PackedTensor:
    return from_packed(t.scheme, t.shape, *dask.compute(*t.packed, **options))


def persisted(t: PackedTensor, options: dict[str, Any]) -> PackedTensor:
    return PackedTensor(t.scheme, t.shape, PackedArrays(*dask.persist(*t.packed, **options)))


class _Stored(Elementwise):
    """Marks an array as the values of a packed tensor, so that it combines as those do."""

    def trace(self, sources: Sequence[Any], dst: TensorInfo | None, options: Options) -> Operand:
        return Unpacked(*sources[0])


OPERATIONS["unpacked"] = _STORED = _Stored(name="unpacked", sources=("t",))


def on_values(operation: Any, sources: Sequence[Any], options: Options) -> Any:
    """A lazy call with packed sources. Their values are tasks of their own, since their chunks are whole blocks."""
    if not isinstance(operation, Recipe):
        steps = [OPERATIONS["min"], OPERATIONS["max"]] if operation.name == "minmax" else [operation]
        slots = tuple(map(Slot, range(len(sources) + len(steps))))
        values = *range(len(sources)), *[RecipeStep(each, slots[: len(sources)], options) for each in steps]  # type: ignore[arg-type]
        operation = Recipe(values, slots[len(sources) :])
    marked: list[int | RecipeStep] = []
    places: list[Slot] = []
    for place, value in enumerate(operation.values):
        marked.append(value if isinstance(value, int) else value.filled(places))
        if isinstance(value, int) and is_packed(sources[value]):
            marked.append(RecipeStep(_STORED, (Slot(len(marked) - 1),), Options()))
            if Slot(place) in operation.outputs:
                marked.append(RecipeStep(OPERATIONS["dequantize"], (Slot(len(marked) - 1),), Options()))  # type: ignore[arg-type]
        places.append(Slot(len(marked) - 1))
    recipe = Recipe(tuple(marked), tuple([places[each.place] for each in operation.outputs]), operation.constants)
    arrays = [unpack(each, "values") if is_packed(each) else each for each in sources]
    return phases.run(recipe, arrays, [None] * recipe.result_count)
