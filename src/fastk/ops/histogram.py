"""`histogram`: NumPy's counts in bins of equal width."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from fastk.arithmetic.floating import in_lanes
from fastk.arithmetic.operand import Operand
from fastk.core.arrays import Array, adapter_for, is_lazy
from fastk.core.data_type import DataType, ElementType, Format, Kind, element_type
from fastk.core.float_mode import in_ieee_mode
from fastk.core.scalars import Real, as_index, as_real
from fastk.core.status import ValidationError
from fastk.core.tensors import CodedTensor, codes_of
from fastk.ir.lane import F32, F64, I32, Lane
from fastk.ir.vec import Vec
from fastk.kernels.evaluation import float_value
from fastk.kernels.function import Function
from fastk.ops.counting import counting, counts
from fastk.runtime.arguments import canonical_tensor, with_codes

MOST_BINS = 1 << 28
#: The least width of a bin, in last places of its edges. Narrower bins are too uneven to compute the nearest edge.
_LEAST_WIDTH = 16


def _bin(lane: Lane, edge_lane: Lane, x: Operand, first_edge: Real, step: Real, *numbers: Real) -> Vec:
    """Finds the nearest edge, and then the side of it that `x` lies on. One more bin takes what is outside."""
    value = float_value(x, lane)
    low, high, density, bins = (in_lanes(each, lane) for each in numbers)
    nearest = ((value - low) * density).max(0).min(bins).round_to(I32)
    edge = (nearest.to(edge_lane) * in_lanes(step, edge_lane) + in_lanes(first_edge, edge_lane)).to(lane)
    inside, outside = (value < edge).select(nearest - 1, nearest), bins.to(I32)
    return ((value >= low) & (value <= high)).select(inside.min(outside - 1).max(0), outside)


@cache
def _by_value(lane: Lane, edge_lane: Lane) -> Function:
    return counting(partial(_bin, lane, edge_lane), 7)


@cache
def _by_code() -> Function:
    return counting(lambda x: x.stored.view(Lane("u", x.stored.lane.bits)).to(I32), 1)


def _numpy_type(element: ElementType) -> np.dtype[Any]:
    """The type in which NumPy would take the values."""
    if isinstance(element, Format):
        return np.dtype(np.float64)
    is_narrow = element.kind is Kind.FLOAT and element.bits < 32 and element is not DataType.F16
    if is_narrow or element.kind is Kind.QUANTIZED:
        return np.dtype(np.float32)
    return np.dtype(np.uint8 if element is DataType.BOOL else np.int8) if element.bits < 8 else element.dtype


@lru_cache(maxsize=64, typed=True)
def _binning(
    numpy_type: np.dtype[Any], bins: int, low: Any, high: Any
) -> tuple[Callable[[], Function], list[float]] | None:
    """The function that bins by the edges of `np.linspace`, and its numbers. `None` if only NumPy can."""
    low, high = (low - 0.5, high + 0.5) if low == high else (low, high)
    compared, computed = np.result_type(low, high, numpy_type), np.result_type(low, high, 1.0)
    compared = compared if compared.kind == "f" else np.dtype(np.float64)
    width, size = (float(high) - float(low)) / bins, max(abs(float(low)), abs(float(high)))
    precision = max(float(np.finfo(each).eps) for each in (compared, computed))
    if precision > 2**-20 or not 2.0**-100 < size < 2.0**100 or width < _LEAST_WIDTH * precision * size:
        return None
    step = np.subtract(high, low, dtype=computed) / computed.type(bins)
    lanes = [F32 if each == np.float32 else F64 for each in (compared, computed)]
    # NumPy compares each end in its common type with the values, which need not be that of the edges.
    ends = [float(np.result_type(each, numpy_type).type(each)) for each in (low, high)]
    return partial(_by_value, *lanes), [float(computed.type(low)), float(step), *ends, 1 / width, bins]


def _with_numpy(
    values: Any, weights: Array | None, numpy_type: np.dtype[Any], bins: int, range: tuple[Any, Any]
) -> Array:
    try:
        with np.errstate(all="ignore"):
            return np.histogram(np.asarray(values).astype(numpy_type, copy=False), bins, range, weights=weights)[0]
    except (ValueError, IndexError):
        raise ValidationError(
            f"{numpy_type} cannot tell the edges of {bins} bins in {range} apart; use fewer"
        ) from None


def _checked_range(range: Any) -> Any:
    if not hasattr(range, "__len__") or len(range) != 2:
        raise ValidationError(f"range is {range!r}; use (low, high)")
    ends = [np.asarray(each)[()] if hasattr(each, "shape") else each for each in range]
    low, high = (float(as_real(each, "range")) for each in ends)
    if not -math.inf < low <= high < math.inf:
        raise ValidationError(f"range is {(low, high)}; use finite numbers with low <= high")
    # NumPy's own floats decide the precision of the edges.
    return tuple(
        [given if isinstance(given, np.floating) else each for given, each in zip(ends, (low, high), strict=True)]
    )


@in_ieee_mode
def histogram(x: Any, bins: int, range: tuple[Real, Real]) -> Any:
    """How many values of `x` lie in each of `bins` equal parts of `range`: the int64 counts of `np.histogram`.

    Only the last bin includes its upper edge. Values outside, and NaN, are not counted.

    >>> histogram(np.float32([0, 0.5, 0.9, 2, 7]), 2, (0, 2))
    array([3, 1])
    """
    bins, range = as_index(bins, "bins"), _checked_range(range)
    if not 1 <= bins <= MOST_BINS:
        raise ValidationError(f"bins is {bins}; use 1 to {MOST_BINS}")
    x = x if is_lazy(codes_of(x)) else canonical_tensor(x, "x")
    element = x.data_type if isinstance(x, CodedTensor) else element_type(x.dtype, "x")
    if element.kind is Kind.COMPLEX:
        raise ValidationError(f"x is {element}, which has no order; histogram needs real values")
    if is_lazy(codes_of(x)):
        return adapter_for(codes_of(x)).counted(partial(histogram, bins=bins, range=range), x, (bins,), None)
    numpy_type, q = _numpy_type(element), getattr(x, "quantization", None)
    if element.itemsize <= 2 and (q is None or q.axis is None):  # NumPy then sorts each code into its bin just once.
        found = counts(_by_code, x, (), 1 << 8 * element.itemsize)
        codes = np.flatnonzero(found)
        values = with_codes(x, codes.astype(f"u{element.itemsize}").view(element.dtype))
        return _with_numpy(values, found[codes], numpy_type, bins, range)
    if binning := _binning(numpy_type, bins, *range):
        return counts(binning[0], x, binning[1], bins + 1)[:bins]
    return _with_numpy(x, None, numpy_type, bins, range)
