"""Dask arrays: each function becomes tasks that call it on chunks. Errors come at once, results lazily."""

import math
import pickle
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.tokenize import normalize_token

from fastk.arithmetic.conventions import TORCH_VECTOR
from fastk.core import quantized_views
from fastk.core.arrays import Array, is_lazy
from fastk.core.data_type import DataType, Format, element_type
from fastk.core.numbers import is_value
from fastk.core.operators import FUNCTIONS
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.tensors import CodedTensor, CustomTensor, QTensor, as_tensor, codes_of
from fastk.ir.passes import Result
from fastk.kernels.channels import Split, has_channels, key_of
from fastk.kernels.elementwise import Elementwise
from fastk.kernels.operation import Operation
from fastk.kernels.options import Options
from fastk.kernels.order import checked_axes, parameters_vary
from fastk.kernels.recipe import Recipe
from fastk.kernels.reduction import Reduction
from fastk.kernels.steps import Slot, Step
from fastk.ops import sorting
from fastk.ops.casts import cast
from fastk.ops.conversions import dequantize
from fastk.ops.fusion.fused import function_of
from fastk.ops.reductions import Position
from fastk.runtime.threads import serial

#: How many chunks' candidates one task of `topk` merges.
_FAN_IN = 8

# Dask would walk the fields of a format or an operation, among which is compiled code.
normalize_token.register(Format, pickle.dumps)
normalize_token.register(Operation, lambda operation: normalize_token(operation.__reduce__()[1]))


def as_array(array: Any, argument: str, *, writable: bool | None = None) -> Array:
    if writable:
        raise ValidationError(f"{argument} is a Dask array, which has no memory to write to; use the returned value")
    return as_tensor(array.compute(), argument)  # type: ignore[return-value]


def apply(operation: Operation, sources: Sequence[Any], outs: Sequence[Any], options: Options) -> Any:
    if any(out is not None for out in outs):
        raise ValidationError("out= cannot take a lazy result; use the returned Dask array, or dask.array.store")
    named = zip(sources, operation.sources, strict=True)
    given = [operation.checked(each, name) if is_value(each) else _lazy(each, name) for each, name in named]
    if isinstance(operation, Elementwise):
        step = Step(operation, tuple(map(Slot, range(len(sources)))), options)
        operation = Recipe((*range(len(sources)), step), (Slot(len(sources)),))
    tensors = [each for each in given if isinstance(each, tuple)]
    if isinstance(operation, Recipe):
        operation = operation.with_values(given)
    infos = operation.describe([info for _, info in tensors], outs, options).results
    if isinstance(operation, Recipe):
        results = _stacked(operation, tensors)
    elif isinstance(operation, Reduction):
        results = _reduced(operation, *tensors[0], options)
    else:
        results = _sorted(*tensors[0], options, infos)
    wrapped = tuple(
        [_wrapped(codes, info.quantization or info.data_type) for codes, info in zip(results, infos, strict=True)]
    )
    return wrapped[0] if len(wrapped) == 1 else wrapped


def described(tensor: Any, argument: str) -> TensorInfo:
    """The description of a tensor whose codes may be lazy."""
    codes = tensor.data if isinstance(tensor, CodedTensor) else tensor
    if not isinstance(codes, da.Array | np.ndarray):
        raise ValidationError(f"{argument} is a {type(codes).__name__}; use a dask.array.Array")
    if any(map(math.isnan, codes.shape)):
        raise ValidationError(f"{argument} has chunks of unknown size; call its compute_chunk_sizes() first")
    as_tensor(getattr(codes, "_meta", codes), f"a chunk of {argument}")
    element = tensor.data_type if isinstance(tensor, CodedTensor) else element_type(codes.dtype, argument)
    return TensorInfo(codes.shape, element, getattr(tensor, "quantization", None))


def _lazy(source: Any, argument: str) -> tuple[Any, TensorInfo]:
    """A tensor's codes as a Dask array, and its description."""
    tensor = source if is_lazy(source) else as_tensor(source, argument)
    info = described(tensor, argument)
    return da.asarray(tensor.data if isinstance(tensor, CodedTensor) else tensor), info


def _sizes(cuts: set[int], extent: int, least: int) -> Shape:
    """The pieces between `cuts`, joined until they have `least` elements."""
    kept = [0]
    for cut in sorted(cuts):
        if kept[-1] + least <= cut <= extent - least:
            kept.append(cut)
    return tuple([stop - start for start, stop in pairwise([*kept, extent])])


def _with_common_chunks(arrays: Sequence[Any], shape: Shape, granule: int) -> list[Any]:
    """Each array cut wherever any is. Dask's `unify_chunks` is missing under `array.query-planning`."""
    cuts: list[set[int]] = [set() for _ in shape]
    for array in arrays:
        for axis, sizes in enumerate(array.chunks, -array.ndim):
            if sum(sizes) == shape[axis]:
                cuts[axis].update(accumulate(sizes))
    cuts = [{cut // granule * granule for cut in each} for each in cuts]
    common = [_sizes(each, extent, min(granule, 2)) for each, extent in zip(cuts, shape, strict=True)]
    return [
        x.rechunk(tuple([common[axis] if n == shape[axis] else (n,) for axis, n in enumerate(x.shape, -x.ndim)]))
        for x in arrays
    ]


def computed(*tensors: Any) -> list[Any]:
    return [as_tensor(each, "a result") for each in dask.compute(*tensors)]


def ranges_by_chunk(ranges: Any, x: Any, axis: int, size: int) -> Array:
    """`ranges(x, axis, size)`, the two ends of each block along `axis`, from chunks of whole blocks."""
    codes, info = _lazy(x, "x")
    sizes = _sizes({cut // size * size for cut in accumulate(codes.chunks[axis])}, info.shape[axis], 1)
    codes = codes.rechunk({axis: sizes})
    chunks = ((2,), *codes.chunks[:axis], tuple([-(-n // size) for n in sizes]), *codes.chunks[axis + 1 :])
    task, meta = partial(_ranges_in_chunk, ranges, info.data_type, axis, size), np.zeros((0,) * len(chunks))
    return np.asarray(da.map_blocks(task, codes, chunks=chunks, new_axis=0, dtype=meta.dtype, meta=meta).compute())


def _ranges_in_chunk(ranges: Any, element: Any, axis: int, size: int, chunk: Any) -> Array:
    with serial():
        return np.asarray(ranges(_wrapped(chunk, element), axis, size), np.float64)


def _field(name: str, dtype: Any, records: Array) -> Array:
    return np.array(records[name].view(dtype))


def _column(records: Any, name: str, dtype: Any) -> Any:
    return da.map_blocks(partial(_field, name, dtype), records, dtype=dtype, meta=np.zeros((0,) * records.ndim, dtype))


def _wrapped(codes: Any, coding: object) -> Any:
    if isinstance(coding, QuantizationInfo):
        return QTensor(codes, coding)
    return CustomTensor(codes, coding) if isinstance(coding, Format) else codes


def _meta(info: TensorInfo) -> Array:
    return np.zeros((0,) * info.ndim, info.data_type.dtype)


def _stacked(recipe: Recipe, tensors: Sequence[tuple[Any, TensorInfo]]) -> list[Any]:
    """Dask itself takes the channels of the sources, and stacks those of the results."""
    if not has_channels(recipe.values):
        return [_mapped(recipe, output, tensors) for output in recipe.outputs]
    split = Split(recipe.values, recipe.outputs, [info for _, info in tensors], [None] * recipe.result_count)
    codes = [tensors[place][0][key_of(picks, tensors[place][1].ndim)] for place, picks in split.sources]
    plain, parts = Recipe(tuple(split.values), split.outputs), list(zip(codes, split.described()[0], strict=True))
    found = {target: _mapped(plain, output, parts) for target, output in zip(split.targets, split.outputs, strict=True)}

    def joined(place: int, picks: Any) -> Any:
        own = [each.picks for each in found if each.place == place and each.picks[: len(picks)] == picks]
        if own == [picks]:
            return found[Result(place, picks)]
        following = dict.fromkeys(each[len(picks)] for each in own)
        return da.stack([joined(place, (*picks, pick)) for pick in following], own[0][len(picks)][0])

    return [joined(place, ()) for place in range(recipe.result_count)]


def _mapped(recipe: Recipe, output: Slot, tensors: Sequence[tuple[Any, TensorInfo]]) -> Any:
    recipe, used = recipe.only(output)
    codes, infos = zip(*[tensors[at] for at in used], strict=True)
    values = [
        value.info
        for value in (*recipe.all_values(infos, [None], Options())[:-1], *recipe.traced(infos, [None], Options()))
    ]
    # A convention's formula may depend on which operand is broadcast, and on the rows' length.
    has_convention = any(isinstance(value, Step) and value.options.convention for value in recipe.values)
    arrays = _with_common_chunks(codes, values[-1].shape, TORCH_VECTOR if has_convention else 1)
    if any(
        isinstance(value, Step) and tuple in (type(value.options.min), type(value.options.max))
        for value in recipe.values
    ):
        arrays = [each.rechunk({each.ndim - 1: -1}) if each.ndim else each for each in arrays]
    task, result = partial(_on_chunks, recipe, values), values[-1]
    chunks = [
        next(x.chunks[axis] for x in arrays if -axis <= x.ndim and x.shape[axis] == extent)
        for axis, extent in enumerate(result.shape, -result.ndim)
    ]
    return da.map_blocks(task, *arrays, chunks=chunks, dtype=result.data_type.dtype, meta=_meta(result))


def _local(info: TensorInfo, location: Sequence[tuple[int, int]]) -> Any:
    """How the part of a tensor that broadcasts to a chunk of the result is coded."""
    q = info.quantization
    if q is None or q.axis is None:
        return q or info.data_type
    spans = zip(info.shape, location[len(location) - info.ndim :], strict=True)
    return quantized_views.indexed(q, info.shape, tuple([slice(None) if n == 1 else slice(*span) for n, span in spans]))


def _on_chunks(recipe: Recipe, infos: Sequence[TensorInfo], *chunks: Any, block_info: Any = None) -> Array:
    location = block_info[None]["array-location"]
    values, sources = [], []
    for value, info in zip(recipe.values, infos, strict=True):
        if isinstance(value, int):
            sources.append(_wrapped(as_tensor(chunks[value], "a chunk"), _local(info, location)))
        elif info.quantization is not None:
            value = value._replace(options=value.options._replace(quantization=_local(info, location)))
        values.append(value)
    with serial():
        return codes_of(function_of(Recipe(tuple(values), recipe.outputs)).call(*sources, None))


def _reduced(operation: Reduction, codes: Any, info: TensorInfo, options: Options) -> list[Any]:
    axes = tuple(checked_axes(options.axis, info.shape))
    results = _reduced_keeping_axes(operation, codes, info, axes)
    if options.keepdims or not axes:
        return results
    # Dropped afterwards: under `array.query-planning` a reduction to no dimensions takes the type of a sum.
    squeeze, shape = partial(np.squeeze, axis=axes), (0,) * (info.ndim - len(axes))
    return [da.map_blocks(squeeze, x, drop_axis=axes, dtype=x.dtype, meta=np.zeros(shape, x.dtype)) for x in results]


def _reduced_keeping_axes(operation: Reduction, codes: Any, info: TensorInfo, axes: Shape) -> list[Any]:
    if parameters_vary(info, axes):
        codes, info = _lazy(dequantize(_wrapped(codes, info.quantization)), "x")
    codes = codes.rechunk({axis: tuple(filter(None, codes.chunks[axis])) for axis in axes})
    reduce = partial(da.reduction, axis=axes, keepdims=True)
    if not isinstance(operation, Position):
        names = ("min", "max") if operation.name == "minmax" else (operation.name,)
        steps = [partial(_extreme, name, info.data_type) for name in names]
        return [reduce(codes, step, step, dtype=info.data_type.dtype, meta=_meta(info)) for step in steps]
    is_float = info.data_type.kind == "float"
    record = np.dtype([("value", np.float64 if is_float else info.data_type.dtype), ("index", np.int64)])
    chunks = [(1,) * len(sizes) if axis in axes else sizes for axis, sizes in enumerate(codes.chunks)]
    task, meta = (partial(_first_in_chunk, operation.name, info, axes, record), np.zeros((0,) * info.ndim, record))
    merge = partial(_first_of_records, operation.name[3:])
    records = da.map_blocks(task, codes, chunks=chunks, dtype=record, meta=meta)
    return [_column(reduce(records, merge, merge, dtype=record, meta=meta), "index", np.dtype(np.int64))]


def _extreme(name: str, element: Any, chunk: Any, axis: Shape, keepdims: bool, computing_meta: bool = False) -> Any:
    if computing_meta:
        return chunk
    with serial():
        return codes_of(FUNCTIONS[name](_wrapped(chunk, element), axis, keepdims=keepdims))


def _first_in_chunk(name: str, info: TensorInfo, axes: Shape, record: Any, chunk: Any, block_info: Any = None) -> Array:
    tensor, location = _wrapped(chunk, info.data_type), block_info[0]["array-location"]
    with serial():
        local = FUNCTIONS[name](tensor, axes, keepdims=True)
        records = np.zeros(local.shape, record)
        cast(FUNCTIONS[name[3:]](tensor, axes, keepdims=True), out=records["value"])
    step = 1
    for axis in reversed(axes):
        local, coordinate = np.divmod(local, chunk.shape[axis])
        records["index"] += (coordinate + location[axis][0]) * step
        step *= info.shape[axis]
    return records


def _first_of_records(name: str, records: Any, axis: Shape, keepdims: bool, computing_meta: bool = False) -> Any:
    if computing_meta:
        return records
    values = records["value"]
    best = _extreme(name, None, values, axis, True)
    indices = np.where((values == best) | (values != values), records["index"], DataType.S64.max)
    merged = np.empty(best.shape, records.dtype)
    merged["value"], merged["index"] = best, indices.min(axis, keepdims=True)
    return merged


def _sorted(codes: Any, info: TensorInfo, options: Options, results: Sequence[TensorInfo]) -> list[Any]:
    axes = checked_axes(options.axis, info.shape)
    if options.k is not None and axes and codes.numblocks[axes[0]] > 1:
        best = _best(codes, info, options, axes[0], options.k)
        return [_column(best, name, each.data_type.dtype) for name, each in zip(best.dtype.names, results, strict=True)]
    codes = codes.rechunk(dict.fromkeys(axes, -1))
    chunks = [(results[0].shape[axis],) if axis in axes else sizes for axis, sizes in enumerate(codes.chunks)]
    pairs = da.map_blocks(
        partial(_sort_chunk, info.data_type, options),
        codes,
        chunks=chunks,
        dtype=object,
        meta=np.zeros((0,) * info.ndim, object),
    )
    return [
        da.map_blocks(partial(_item, at), pairs, dtype=result.data_type.dtype, meta=_meta(result))
        for at, result in enumerate(results)
    ]


def _best(codes: Any, info: TensorInfo, options: Options, axis: int, k: int) -> Any:
    """`topk` as records of a code and its index: that of each chunk, then of a few neighbours' at a time."""
    record = np.dtype([("code", f"u{info.data_type.itemsize}"), ("index", np.int64)])
    task, meta = partial(_best_in_chunk, info, options, axis, record), np.zeros((0,) * info.ndim, record)
    while True:
        sizes = tuple([min(size, k) for size in codes.chunks[axis]])
        chunks = (*codes.chunks[:axis], sizes, *codes.chunks[axis + 1 :])
        codes = da.map_blocks(task, codes, chunks=chunks, dtype=record, meta=meta)
        if len(sizes) == 1:
            return codes
        groups = tuple([sum(sizes[at : at + _FAN_IN]) for at in range(0, len(sizes), _FAN_IN)])
        codes = codes.rechunk({axis: tuple(filter(None, groups)) or (0,)})


def _best_in_chunk(
    info: TensorInfo, options: Options, axis: int, record: Any, chunk: Any, block_info: Any = None
) -> Array:
    """Equal candidates stay in the order of their indices, so the first still wins."""
    are_candidates = chunk.dtype == record
    codes = chunk["code"].view(info.data_type.dtype) if are_candidates else chunk
    options = options._replace(k=min(options.k or 0, chunk.shape[axis]))
    values, places = _sort_chunk(info.data_type, options, codes)
    best = np.empty(places.shape, record)
    best["code"] = codes_of(values).view(record["code"])
    if are_candidates:
        best["index"] = np.take_along_axis(chunk["index"], places, axis)
    else:
        best["index"] = places + block_info[0]["array-location"][axis][0]
    return best


def _sort_chunk(element: Any, options: Options, chunk: Any) -> Any:
    with serial():
        if options.k is None:
            return sorting.sort(_wrapped(chunk, element), options.axis, descending=options.descending)  # type: ignore[arg-type]
        return sorting.topk(_wrapped(chunk, element), options.k, options.axis, largest=options.largest)  # type: ignore[arg-type]


def _item(at: int, pair: Any) -> Array:
    return codes_of(pair[at])
