"""Tensors as Dask arrays of codes, and the chunks of those as tensors again."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import dask.array as da
import numpy as np

from fastk.core import quantized_views
from fastk.core.arrays import Array, is_lazy
from fastk.core.data_type import Format, element_type
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.tensors import CodedTensor, CustomTensor, QTensor, as_tensor, codes_of

#: A tensor's codes as a Dask array, and its description.
Lazy: TypeAlias = tuple[Any, TensorInfo]


def described(tensor: Any, argument: str) -> TensorInfo:
    """The description of a tensor whose codes may be lazy."""
    codes = codes_of(tensor)
    if not isinstance(codes, da.Array | np.ndarray):
        raise ValidationError(f"{argument} is a {type(codes).__name__}; use a dask.array.Array")
    if any(map(math.isnan, codes.shape)):
        raise ValidationError(f"{argument} has chunks of unknown size; call its compute_chunk_sizes() first")
    as_tensor(getattr(codes, "_meta", codes), f"a chunk of {argument}")
    element = tensor.data_type if isinstance(tensor, CodedTensor) else element_type(codes.dtype, argument)
    return TensorInfo(codes.shape, element, getattr(tensor, "quantization", None))


def lazy(source: Any, argument: str) -> Lazy:
    tensor = source if is_lazy(source) else as_tensor(source, argument)
    info = described(tensor, argument)
    return da.asarray(codes_of(tensor)), info


def wrapped(codes: Any, coding: object) -> Any:
    if isinstance(coding, QuantizationInfo):
        return QTensor(codes, coding)
    return CustomTensor(codes, coding) if isinstance(coding, Format) else codes


def meta_of(info: TensorInfo) -> Array:
    return np.zeros((0,) * info.ndim, info.data_type.dtype)


def local_coding(info: TensorInfo, location: Sequence[tuple[int, int]]) -> Any:
    """The quantization, or else the type, of the part of a tensor that broadcasts to the chunk at `location`."""
    q = info.quantization
    if q is None or q.axis is None:
        return q or info.data_type
    spans = zip(info.shape, location[len(location) - info.ndim :], strict=True)
    return quantized_views.indexed(q, info.shape, tuple([slice(None) if n == 1 else slice(*span) for n, span in spans]))


def sizes_between(cuts: set[int], extent: int, least: int) -> Shape:
    """The pieces between `cuts`, joined until they have `least` elements."""
    kept = [0]
    for cut in sorted(cuts):
        if kept[-1] + least <= cut <= extent - least:
            kept.append(cut)
    return tuple([stop - start for start, stop in pairwise([*kept, extent])])


def with_common_chunks(arrays: Sequence[Any], shape: Shape, granule: int) -> list[Any]:
    """Each array cut wherever any is. Dask's `unify_chunks` is missing under `array.query-planning`."""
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


def _field(name: str, dtype: Any, records: Array) -> Array:
    return np.array(records[name].view(dtype))


def column(records: Any, name: str, dtype: Any) -> Any:
    return da.map_blocks(partial(_field, name, dtype), records, dtype=dtype, meta=np.zeros((0,) * records.ndim, dtype))
