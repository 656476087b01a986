"""Tensors as Dask arrays of codes, and the chunks of those as tensors again."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import dask.array as da
import numpy as np

from fastk.core import quantized_views
from fastk.core.arrays import is_lazy
from fastk.core.data_type import Format
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.tensors import CustomTensor, QTensor, as_tensor, codes_of, type_of

#: A tensor's codes as a Dask array, and its description.
Lazy: TypeAlias = tuple[Any, TensorInfo]


def described(tensor: Any, argument: str) -> TensorInfo:
    """The description of a tensor whose codes may be lazy."""
    codes = codes_of(tensor)
    if not isinstance(codes, da.Array | np.ndarray):
        raise ValidationError(f"{argument} is a {type(codes).__name__}; use a dask.array.Array")
    if any(map(math.isnan, codes.shape)):
        raise ValidationError(f"{argument} has chunks of unknown size; call its compute_chunk_sizes() first")
    as_tensor(getattr(codes, "_meta", codes), f"a chunk of {argument}")  # This refuses masked chunks, for instance.
    return TensorInfo(tensor.shape, type_of(tensor, argument), getattr(tensor, "quantization", None))


def lazy(source: Any, argument: str) -> Lazy:
    """Any tensor as a Dask array of codes and its description."""
    tensor = source if is_lazy(source) else as_tensor(source, argument)
    info = described(tensor, argument)
    codes = codes_of(tensor)
    # The caller may change its array before the tasks run, and only newer versions of Dask make a copy.
    return da.asarray(codes.copy("K") if isinstance(codes, np.ndarray) else codes), info


def wrapped(codes: Any, coding: object) -> Any:
    """The tensor of `codes` under `coding`, which is a quantization, a format or a plain type."""
    if isinstance(coding, QuantizationInfo):
        return QTensor(codes, coding)
    return CustomTensor(codes, coding) if isinstance(coding, Format) else codes


def result_of(ndim: int, dtype: Any) -> dict[str, Any]:
    """The keywords that tell Dask a task's result, so that it does not run the task to find out."""
    return {"dtype": dtype, "meta": np.zeros((0,) * ndim, dtype)}


def location_of(chunks: Sequence[Shape], block_id: Sequence[int]) -> list[tuple[int, int]]:
    """Where a chunk starts and stops along each axis."""
    return [(sum(sizes[:at]), sum(sizes[: at + 1])) for sizes, at in zip(chunks, block_id, strict=True)]


def local_coding(info: TensorInfo, location: Sequence[tuple[int, int]]) -> Any:
    """The quantization, or else the type, of the part of a tensor that broadcasts to the chunk at `location`."""
    q = info.quantization
    if q is None or q.axis is None:
        return q or info.data_type
    spans = zip(info.shape, location[len(location) - info.ndim :], strict=True)
    return quantized_views.indexed(q, info.shape, tuple([slice(None) if n == 1 else slice(*span) for n, span in spans]))


def sizes_between(cuts: set[int], extent: int, least: int) -> Shape:
    """The sizes of the pieces between `cuts`. A cut that would leave fewer than `least` elements is skipped."""
    kept = [0]
    for cut in sorted(cuts):
        if kept[-1] + least <= cut <= extent - least:
            kept.append(cut)
    return tuple([stop - start for start, stop in pairwise([*kept, extent])])


def with_common_chunks(arrays: Sequence[Any], shape: Shape, granule: int) -> list[Any]:
    """The arrays, which broadcast to `shape`, each cut wherever any of them is, at multiples of `granule`.

    Dask's own `unify_chunks` is missing under `array.query-planning`.
    """
    cuts: list[set[int]] = [set() for _ in shape]
    for array in arrays:
        for axis, sizes in enumerate(array.chunks, -array.ndim):
            if sum(sizes) == shape[axis]:
                cuts[axis].update(accumulate(sizes))
    cuts = [{cut // granule * granule for cut in each} for each in cuts]
    common = [sizes_between(each, extent, min(granule, 2)) for each, extent in zip(cuts, shape, strict=True)]
    return [
        x.rechunk(tuple([common[axis] if n == shape[axis] else (n,) for axis, n in enumerate(x.shape, -x.ndim)]))
        for x in arrays
    ]
