"""Changing an array's type: casts and quantization."""

from typing import Any

from fastk.core.data_type import TypeLike
from fastk.core.policies import Convention, ConvertPolicy, RoundingPolicy
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import Real
from fastk.kernels import table
from fastk.ops.function import Function

_cast = Function(table.CAST, "dtype", "overflow", "rounding", "saturate")
_quantize = Function(table.QUANTIZE, "quantization", "dtype", "rounding", "convention")
_dequantize = Function(table.DEQUANTIZE, "dtype")
_requantize = Function(table.REQUANTIZE, "quantization", "dtype", "scale", "convention")


def cast(
    x: Any,
    dtype_or_format: TypeLike | None = None,
    *,
    overflow: ConvertPolicy | str = "saturate",
    rounding: RoundingPolicy | str = "to_nearest_even",
    saturate: bool | None = None,
    out: Any = None,
) -> Any:
    """`x` in another type or number format, rounded once.

    `overflow` is for integer results, where NaN gives 0, and `saturate` for floats. A float that overflows becomes
    infinite, or the largest finite value in a format without infinity; `saturate=True` always gives the latter,
    and `saturate=False` overflows as ml_dtypes does.

    >>> cast(np.float32([-3, 2.5, 999]), np.uint8)
    array([  0,   2, 255], dtype=uint8)
    """
    return _cast.call(x, out, dtype_or_format, overflow, rounding, saturate)


def quantize(
    x: Any,
    q: QuantizationInfo | None = None,
    dtype: TypeLike | None = None,
    *,
    rounding: RoundingPolicy | str = "to_nearest_even",
    convention: Convention | str | None = None,
    out: Any = None,
) -> Any:
    """The `QTensor` of `x / scale`, rounded, plus `zero_point`, saturated.

    By default the codes have the type that `q` was calibrated for, or else uint8.

    >>> quantize(np.float32([-1, 0.3, 99]), QuantizationInfo(0.25, 7)).data
    array([  3,   8, 255], dtype=uint8)
    """
    return _quantize.call(x, out, q, dtype, rounding, convention)


def dequantize(t: Any, dtype: TypeLike | None = None, *, out: Any = None) -> Any:
    """The real values of a `QTensor`: `(code - zero_point) * scale` in float32, then cast to `dtype`. Both saturate.

    >>> dequantize(QTensor(np.int8([120, -128]), QuantizationInfo(0.5, -100)))
    array([110., -14.], dtype=float32)
    """
    return _dequantize.call(t, out, dtype)


def requantize(
    t: Any,
    q: QuantizationInfo | None = None,
    dtype: TypeLike | None = None,
    *,
    scale: Real = 1,
    convention: Convention | str | None = None,
    out: Any = None,
) -> Any:
    """The real values of `t`, times `scale`, with the parameters `q`.

    By default the codes have the type that `q` was calibrated for, or else keep theirs. A plain integer array
    counts as accumulators of scale 1.

    >>> accumulators = QTensor(np.int32([1000, -50000]), QuantizationInfo(0.001))
    >>> requantize(accumulators, QuantizationInfo(0.125), np.int8).data
    array([   8, -128], dtype=int8)
    """
    return _requantize.call(t, out, q, dtype, scale, convention)
