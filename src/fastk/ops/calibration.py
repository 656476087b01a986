"""`calibrate`: quantization parameters from an array's range."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fastk.arithmetic.extremes import GREATEST, LEAST
from fastk.arithmetic.operand import Operand
from fastk.core.arrays import Array, adapter_for, is_lazy
from fastk.core.data_type import DataType, TypeLike, element_type, quantized_type
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import as_index
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import CodedTensor, QTensor, as_tensor
from fastk.ir.lane import F32, F64, I64
from fastk.ir.vec import Vec
from fastk.kernels.elementwise import traced
from fastk.kernels.function import Function
from fastk.kernels.options import Options
from fastk.kernels.order import check_ordered, checked_axes
from fastk.kernels.reduction import Reduction, Rows
from fastk.kernels.results import as_integer_type
from fastk.ops.casts import cast
from fastk.ops.conversions import dequantize
from fastk.ops.reductions import extreme_of, minmax

_SMALLEST_SCALE = 2.0**-126


class Calibration(Reduction):
    """Each row's scale and zero point."""

    def reduced(
        self, sources: Sequence[Operand], rows: Rows, dsts: Sequence[TensorInfo | None], options: Options
    ) -> list[Operand]:
        (x,) = sources
        check_ordered(self.name, x.info)
        low, high = (traced("cast", extreme_of(x, rows, end), dtype=DataType.F64).stored for end in (LEAST, GREATEST))
        codes = as_integer_type(options.dtype or DataType.U8)
        if options.symmetric or codes.symmetric:
            middle = (codes.min + codes.max + 1) // 2
            scale, zero_point = _scale(high.maximum(-low) / (codes.max - middle)), Vec.constant(middle, I64)
        else:
            low, high, steps = low.minimum(0), high.maximum(0), codes.max - codes.min
            scale = _scale(high / steps - low / steps)
            zero_point = (-low / scale.to(F64)).bounded(steps).rint().to(I64) + codes.min
        infos = (TensorInfo.checked(rows.shape, element) for element in (DataType.F32, DataType.S64))
        return list(map(Operand, infos, (scale, zero_point)))


def _scale(span: Vec) -> Vec:
    return span.equal(0).select(1, span.maximum(_SMALLEST_SCALE)).to(F32)


_of_rows = Function(
    Calibration(name="calibrate", sources=("x",), options=("axis", "dtype", "symmetric"), result_count=2)
)


def calibrate(
    x: Any,
    dtype: TypeLike = np.uint8,
    *,
    axis: int | None = None,
    block_size: int | None = None,
    symmetric: bool = False,
) -> QuantizationInfo:
    """Parameters with which the codes of `dtype` span the values of `x`, and zero exactly.

    There is one pair for the tensor, for each index of `axis`, or for each block along it. `symmetric`
    gives the middle code as zero point and leaves the lowest unused: [-127, 127] for int8. Where all
    values are zero, the scale is 1. NaN and infinity are refused. The parameters remember `dtype`, and a
    result that is given them has it.

    >>> calibrate(np.float32([-1, 0.5, 2.984375]))
    QuantizationInfo(scale=0.015625, zero_point=64, dtype='uint8')
    """
    codes, plain = _known_codes(dtype) if isinstance(dtype, type) else _codes(dtype)
    if type(x) is not np.ndarray and not _is_lazy(x):
        x = as_tensor(x, "x")
    if axis is not None:
        (axis,) = checked_axes((as_index(axis, "axis"),), x.shape)
    if block_size is not None and (axis is None or as_index(block_size, "block_size") < 1):
        raise ValidationError(f"block_size is {block_size} with axis={axis}; blocks need a positive size and an axis")
    others = None if axis is None else _other_axes(x.ndim, axis)
    if block_size is not None and axis is not None:
        x, others = (
            _block_ranges(dequantize(x) if isinstance(x, QTensor) else x, axis, block_size := int(block_size)),
            (0,),
        )
    elif not x.size or (type(x) is not np.ndarray and _is_lazy(x)):
        x, others = _range(x, others), (0,)
    scale, zero_point = _of_rows.call(x, None, None, others, codes, bool(symmetric))
    try:
        if axis is None:
            return QuantizationInfo.per_tensor(scale.item(), zero_point.item(), plain)
        return QuantizationInfo.per_axis(scale, zero_point, axis, block_size, plain)
    except ValidationError:
        raise ValidationError(
            "x has NaN, infinity or a range beyond float32 scales; clamp or replace those values first"
        ) from None


def _codes(dtype: TypeLike) -> tuple[DataType, DataType]:
    codes = quantized_type(element_type(dtype), "dtype")
    return codes, codes.plain


_known_codes: Callable[[Any], tuple[DataType, DataType]] = lru_cache(maxsize=64)(_codes)


@lru_cache(maxsize=256)
def _other_axes(ndim: int, axis: int) -> tuple[int, ...]:
    return tuple([other for other in range(ndim) if other != axis])


def _data(x: Any) -> Any:
    return x.data if isinstance(x, CodedTensor) else x


def _is_lazy(x: Any) -> bool:
    return is_lazy(_data(x))


def _range(x: Any, axes: tuple[int, ...] | None) -> Array:
    """The least values and then the greatest ones, in a plain array."""
    if not x.size:
        return np.zeros((2, *[n for axis, n in enumerate(x.shape) if axes is not None and axis not in axes]))
    ends = minmax(x, axes)
    if _is_lazy(x):
        ends = adapter_for(_data(x)).computed(*ends)
    return np.stack(ends if type(ends[0]) is np.ndarray else [cast(end, np.float64) for end in ends])


def _block_ranges(x: Any, axis: int, size: int) -> Array:
    if _is_lazy(x):
        return adapter_for(_data(x)).ranges_by_chunk(_block_ranges, x, axis, size)  # type: ignore[no-any-return]
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    whole, ranges = length // size * size, []
    for start, stop in (0, whole), (whole, length):
        if stop > start or not length:
            count = -(-(stop - start) // size)
            blocks = x[(slice(None),) * axis + (slice(start, stop),)].reshape(
                *before, count, min(size, stop - start), *after
            )
            ranges.append(_range(blocks, (axis + 1,)))
    return np.concatenate(ranges, axis + 1)
