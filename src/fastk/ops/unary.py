"""Functions of one array. `dtype`, `quantization` and `out` describe the result, as for `mul`."""

from typing import Any

from fastk.core.data_type import TypeLike
from fastk.core.quantization import QuantizationInfo
from fastk.kernels import table
from fastk.ops.function import Function

_abs = Function(table.ABS, "dtype", "quantization")
_conj = Function(table.CONJ, "dtype", "quantization")
_sqrt = Function(table.SQRT, "dtype", "quantization")
_exp = Function(table.EXP, "dtype", "quantization")
_log = Function(table.LOG, "dtype", "quantization")
_sigmoid = Function(table.SIGMOID, "dtype", "quantization")
_tanh = Function(table.TANH, "dtype", "quantization")


def abs(x: Any, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Any = None) -> Any:
    """`|x|`. The most negative integer saturates.

    >>> abs(np.int8([-128, -3]))
    array([127,   3], dtype=int8)
    """
    return _abs.call(x, out, dtype, quantization)


def conj(
    x: Any, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Any = None
) -> Any:
    """The complex conjugate; real values stay as they are.

    >>> conj(np.complex64([1 + 2j]))
    array([1.-2.j], dtype=complex64)
    """
    return _conj.call(x, out, dtype, quantization)


def sqrt(
    x: Any, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Any = None
) -> Any:
    """The correctly rounded square root. Plain integers give float32.

    >>> sqrt(np.uint8([4, 9]))
    array([2., 3.], dtype=float32)
    """
    return _sqrt.call(x, out, dtype, quantization)


def exp(x: Any, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Any = None) -> Any:
    """`e**x`, within 2 ulp in float32 and 4 in float64.

    >>> exp(np.float32([0, -np.inf]))
    array([1., 0.], dtype=float32)
    """
    return _exp.call(x, out, dtype, quantization)


def log(x: Any, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Any = None) -> Any:
    """The natural logarithm, within 2 ulp in float32 and 4 in float64.

    >>> log(np.float32([1, 0]))
    array([  0., -inf], dtype=float32)
    """
    return _log.call(x, out, dtype, quantization)


def sigmoid(
    x: Any, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Any = None
) -> Any:
    """`1 / (1 + e**-x)`, within 3 ulp in float32 and 4 in float64.

    >>> sigmoid(np.float32([0, 100]))
    array([0.5, 1. ], dtype=float32)
    """
    return _sigmoid.call(x, out, dtype, quantization)


def tanh(
    x: Any, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Any = None
) -> Any:
    """The hyperbolic tangent, within 2 ulp in float32 and 4 in float64.

    >>> tanh(np.float32([0, -20]))
    array([ 0., -1.], dtype=float32)
    """
    return _tanh.call(x, out, dtype, quantization)
