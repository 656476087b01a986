"""Elementwise arithmetic, NumPy style. docs/arithmetic.md defines every bit of the results."""

from typing import Any

from fastk.core.data_type import TypeLike
from fastk.core.policies import Convention, ConvertPolicy, RoundingPolicy
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import Real
from fastk.kernels import table
from fastk.ops.function import Arithmetic, Function

_POLICIES, _RESULT = ("overflow", "rounding"), ("dtype", "quantization")
_mul = Arithmetic(table.MUL, "scale", *_POLICIES, *_RESULT, "convention")
_add = Arithmetic(table.ADD, *_POLICIES, *_RESULT, "convention")
_sub = Arithmetic(table.SUB, *_POLICIES, *_RESULT, "convention")
_div = Arithmetic(table.DIV, "scale", *_POLICIES, *_RESULT)
_minimum = Arithmetic(table.MINIMUM, *_POLICIES, *_RESULT)
_maximum = Arithmetic(table.MAXIMUM, *_POLICIES, *_RESULT)
_clamp = Function(table.CLAMP, "min", "max")


def mul(
    a: Any,
    b: Any,
    *,
    scale: Real = 1,
    overflow: ConvertPolicy | str = "saturate",
    rounding: RoundingPolicy | str = "to_nearest_even",
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    convention: Convention | str | None = None,
    out: Any = None,
) -> Any:
    """`a * b * scale`. An integer result is exact, rounded once, and then saturated or wrapped.

    The result has the type of `out`, else `dtype`, else the arrays' common type; numbers never widen it.
    A quantized result takes its parameters from `out` or `quantization`, and `convention` names a runtime
    whose bits to reproduce.

    >>> mul(np.uint8([255, 128]), np.uint8([200, 128]), scale=1 / 255)
    array([200,  64], dtype=uint8)
    """
    return _mul.call(a, b, out, scale, overflow, rounding, dtype, quantization, convention)


def add(
    a: Any,
    b: Any,
    *,
    overflow: ConvertPolicy | str = "saturate",
    rounding: RoundingPolicy | str = "to_nearest_even",
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    convention: Convention | str | None = None,
    out: Any = None,
) -> Any:
    """`a + b`, with the options of `mul`.

    >>> add(np.uint8([10, 250]), 20)
    array([ 30, 255], dtype=uint8)
    """
    return _add.call(a, b, out, overflow, rounding, dtype, quantization, convention)


def sub(
    a: Any,
    b: Any,
    *,
    overflow: ConvertPolicy | str = "saturate",
    rounding: RoundingPolicy | str = "to_nearest_even",
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    convention: Convention | str | None = None,
    out: Any = None,
) -> Any:
    """`a - b`, with the options of `mul`.

    >>> sub(np.uint8([10, 250]), 20)
    array([  0, 230], dtype=uint8)
    """
    return _sub.call(a, b, out, overflow, rounding, dtype, quantization, convention)


def div(
    a: Any,
    b: Any,
    *,
    scale: Real = 1,
    overflow: ConvertPolicy | str = "saturate",
    rounding: RoundingPolicy | str = "to_nearest_even",
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    out: Any = None,
) -> Any:
    """`a / b * scale`, with the options of `mul`. For integers, x/0 saturates by sign and 0/0 is 0.

    >>> div(np.int8([7, -7, 0]), np.int8([2, 0, 0]))
    array([   4, -128,    0], dtype=int8)
    """
    return _div.call(a, b, out, scale, overflow, rounding, dtype, quantization)


def minimum(
    a: Any,
    b: Any,
    *,
    overflow: ConvertPolicy | str = "saturate",
    rounding: RoundingPolicy | str = "to_nearest_even",
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    out: Any = None,
) -> Any:
    """The smaller of `a` and `b`. NaN propagates, and -0 is below +0.

    >>> minimum(np.float32([1, 3, np.nan]), 2)
    array([ 1.,  2., nan], dtype=float32)
    """
    return _minimum.call(a, b, out, overflow, rounding, dtype, quantization)


def maximum(
    a: Any,
    b: Any,
    *,
    overflow: ConvertPolicy | str = "saturate",
    rounding: RoundingPolicy | str = "to_nearest_even",
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    out: Any = None,
) -> Any:
    """The larger of `a` and `b`. NaN propagates, and -0 is below +0.

    >>> maximum(np.float32([1, 3, np.nan]), 2)
    array([ 2.,  3., nan], dtype=float32)
    """
    return _maximum.call(a, b, out, overflow, rounding, dtype, quantization)


def clamp(x: Any, min: Real | None = None, max: Real | None = None, *, out: Any = None) -> Any:
    """`x` within `[min, max]`. NaN stays. For a `QTensor` the bounds are real values.

    >>> clamp(np.uint8([0, 77, 255]), 20, 300)
    array([ 20,  77, 255], dtype=uint8)
    """
    return _clamp.call(x, out, min, max)
