"""Comparisons, which look at real values and give bool arrays, and choosing by them or from a table."""

from typing import Any

from fastk.core.data_type import TypeLike
from fastk.core.quantization import QuantizationInfo
from fastk.kernels import table as operations
from fastk.kernels.options import as_table
from fastk.ops.function import Function

_lut = Function(operations.LUT, "table")
_where = Function(operations.WHERE, "dtype", "quantization")
_less = Function(operations.LESS)
_less_equal = Function(operations.LESS_EQUAL)
_greater = Function(operations.GREATER)
_greater_equal = Function(operations.GREATER_EQUAL)
_equal = Function(operations.EQUAL)
_not_equal = Function(operations.NOT_EQUAL)


def lut(x: Any, table: Any, *, out: Any = None) -> Any:
    """`table[x - minimum of x's type]` for uint8 or int8 values or codes. The result has the table's type.

    >>> lut(np.uint8([0, 200]), np.arange(256, dtype=np.uint8)[::-1])
    array([255,  55], dtype=uint8)
    """
    return _lut.call(x, out, as_table(table))


def where(
    condition: Any,
    x: Any,
    y: Any,
    *,
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    out: Any = None,
) -> Any:
    """`x` where `condition` is not zero and `y` elsewhere, each cast to the result's type.

    >>> where([True, False], np.uint8([1, 2]), 300)
    array([  1, 255], dtype=uint8)
    """
    return _where.call(condition, x, y, out, dtype, quantization)


def less(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a < b`.

    >>> less([1, 2, 3], 2)
    array([ True, False, False])
    """
    return _less.call(a, b, out)


def less_equal(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a <= b`.

    >>> less_equal([1, 2, 3], 2)
    array([ True,  True, False])
    """
    return _less_equal.call(a, b, out)


def greater(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a > b`.

    >>> greater([1, 2, 3], 2)
    array([False, False,  True])
    """
    return _greater.call(a, b, out)


def greater_equal(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a >= b`.

    >>> greater_equal([1, 2, 3], 2)
    array([False,  True,  True])
    """
    return _greater_equal.call(a, b, out)


def equal(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a == b`.

    >>> equal([1, 2, 3], 2)
    array([False,  True, False])
    """
    return _equal.call(a, b, out)


def not_equal(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a != b`.

    >>> not_equal([1, 2, 3], 2)
    array([ True, False,  True])
    """
    return _not_equal.call(a, b, out)
