"""`histogram`: NumPy's counts in bins of equal width."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from fastk.arithmetic.floating import in_lanes
from fastk.arithmetic.operand import Operand
from fastk.core.arrays import Array, as_array
from fastk.core.data_type import DataType, ElementType, Format, Kind
from fastk.core.scalars import Real, as_float, as_index, as_real
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import CodedTensor, type_of
from fastk.ir.lane import F32, F64, I32, Lane
from fastk.ir.vec import Vec
from fastk.kernels.evaluation import float_value
from fastk.kernels.function import Function
from fastk.kernels.operation import Described, Operation, TensorLike, elementwise_work, loaded
from fastk.kernels.options import Options
from fastk.ops.counting import counting, counts, over_chunks
from fastk.ops.inputs import input_tensor
from fastk.runtime.arguments import canonical_tensor, with_codes
from fastk.runtime.work import Work
from fastk.system.float_mode import in_ieee_mode

MOST_BINS = 1 << 28
#: The least width of a bin, in ulp of its edges. Narrower bins are so uneven that `_bin` could miss the nearest edge.
_LEAST_WIDTH = 16
#: For elements of 1 and 2 bytes, the size from which it is faster to count each code, and to bin only the codes.
_LEAST_SIZE_BY_CODE = {1: 1 << 16, 2: 1 << 19}


def _bin(lane: Lane, edge_lane: Lane, x: Operand, first_edge: Real, step: Real, *numbers: Real) -> Vec:
    """The bin of `x`. Values outside the range go to one more bin after the last.

    It finds the nearest edge, computes that edge as NumPy does, and tests which side of it `x` lies on.
    """
    value = float_value(x, F32).to(lane) if x.info.is_quantized else float_value(x, lane)
    low, high, density, bins = (in_lanes(each, lane) for each in numbers)
    nearest = ((value - low) * density).max(0).min(bins).round_to(I32)
    edge = (nearest.to(edge_lane) * in_lanes(step, edge_lane) + in_lanes(first_edge, edge_lane)).to(lane)
    inside, outside = (value < edge).select(nearest - 1, nearest), bins.to(I32)
    return ((value >= low) & (value <= high)).select(inside.min(outside - 1).max(0), outside)


@dataclass(frozen=True, eq=False)
class _BinOfEach(Operation):
    bin_of: Callable[..., Vec]

    def describe(self, sources: Sequence[Described], dsts: Sequence[TensorInfo | None], options: Options) -> Work:
        operands = loaded(sources)
        bins = Operand(TensorInfo.checked(operands[0].info.shape, DataType.S32), self.bin_of(*operands))
        return elementwise_work(operands, [bins], ())


class _Binning(NamedTuple):
    """Two functions of the sources of `_bin`: one for `counts`, and one that gives each element's bin."""

    counting: Function
    bin_of_each: Function


@cache
def _by_value(lane: Lane, edge_lane: Lane) -> _Binning:
    bin_of, sources = partial(_bin, lane, edge_lane), ("x", "first_edge", "step", "low", "high", "density", "bins")
    return _Binning(counting(bin_of, len(sources)), Function(_BinOfEach(bin_of, name="histogram", sources=sources)))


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
def _binning(numpy_type: np.dtype[Any], bins: int, low: Any, high: Any) -> tuple[_Binning, list[float]] | None:
    """The functions that bin by the edges of `np.linspace`, and their numbers. `None` if only NumPy can do it."""
    if low == high:  # NumPy widens an empty range like this.
        low, high = low - 0.5, high + 0.5
    # NumPy computes the edges in one type, and compares the values with them in another.
    edge_type, compared_type = np.result_type(low, high, 1.0), np.result_type(low, high, numpy_type)
    if compared_type.kind != "f":
        compared_type = np.dtype(np.float64)
    width, magnitude = (float(high) - float(low)) / bins, max(abs(float(low)), abs(float(high)))
    precision = max(float(np.finfo(each).eps) for each in (compared_type, edge_type))
    has_float16 = precision > 2**-20
    if has_float16 or not 2.0**-100 < magnitude < 2.0**100 or width < _LEAST_WIDTH * precision * magnitude:
        return None
    step = np.subtract(high, low, dtype=edge_type) / edge_type.type(bins)
    lanes = [F32 if each == np.float32 else F64 for each in (compared_type, edge_type)]
    # NumPy compares each end in its common type with the values, which need not be that of the edges.
    ends = [float(np.result_type(each, numpy_type).type(each)) for each in (low, high)]
    return _by_value(*lanes), [float(edge_type.type(low)), float(step), *ends, 1 / width, bins]


def _edges(bins: int, low: Any, high: Any, numpy_type: np.dtype[Any]) -> Array | None:
    """NumPy's edges for values of this type, or `None` if they overflow or coincide."""
    # The width of a range may overflow where its ends do not. Halving such large ends is exact.
    unit = 2 if np.isinf(high - low) else 1
    try:
        edges = np.histogram_bin_edges(np.empty(0, numpy_type), bins, (low / unit, high / unit)) * unit
    except ValueError:
        return None
    return edges if np.isfinite(edges).all() else None


@np.errstate(all="ignore")
def _with_numpy(
    values: Any, weights: Array | None, numpy_type: np.dtype[Any], bins: int, range: tuple[Any, Any]
) -> Array:
    """The counts between the edges of the narrowest float type that can tell them apart.

    Given only a range, NumPy would find each bin by arithmetic in the values' type, which may overflow.
    """
    wider = [(float(range[0]), float(range[1]), np.result_type(numpy_type, each)) for each in (np.float32, np.float64)]
    for low, high, compared_type in (*range, numpy_type), *wider:
        if (edges := _edges(bins, low, high, compared_type)) is not None:
            counted: Array = np.histogram(np.asarray(values).astype(numpy_type, copy=False), edges, weights=weights)[0]
            return counted
    raise ValidationError(f"float64 cannot tell the edges of {bins} bins in {range} apart; use fewer")


def _checked_range(range: Any) -> tuple[Any, Any]:
    if not hasattr(range, "__len__") or len(range) != 2:
        raise ValidationError(f"range is {range!r}; use (low, high)")
    low, high = map(_end, range)
    if not -math.inf < float(low) <= float(high) < math.inf:
        raise ValidationError(f"range is {(float(low), float(high))}; use finite numbers with low <= high")
    return low, high


def _end(given: Any) -> Any:
    """One end of a range as a float. NumPy's own floats stay, since they decide the precision of the edges."""
    if hasattr(given, "shape"):
        given = np.asarray(given if isinstance(given, CodedTensor) else as_array(given, "range", writable=False))[()]
    real = as_real(given, "range")
    return given if isinstance(given, np.floating) else as_float(real)


def _distinct(x: Any) -> tuple[Any, Array]:
    """The distinct elements of a tensor of 1 or 2 bytes each, and how often each occurs."""
    element = type_of(x, "x")
    found = counts(_by_code(), x, (), 1 << 8 * element.itemsize)
    codes = np.flatnonzero(found != 0)
    return with_codes(x, codes.astype(f"u{element.itemsize}").view(element.dtype)), found[codes]


@in_ieee_mode
def _counts_in_memory(x: Any, bins: int, range: tuple[Any, Any]) -> Array:
    x, weights = canonical_tensor(x, "x"), None
    element, q = type_of(x, "x"), getattr(x, "quantization", None)
    numpy_type = _numpy_type(element)
    binning = _binning(numpy_type, bins, *range)
    has_few_values = element.itemsize <= 2 and (q is None or q.axis is None)
    if has_few_values and (not binning or x.size >= _LEAST_SIZE_BY_CODE[element.itemsize]):
        x, weights = _distinct(x)
    if not binning:
        return _with_numpy(x, weights, numpy_type, bins, range)
    functions, numbers = binning
    if weights is None:
        return counts(functions.counting, x, numbers, bins + 1)[:bins]
    found = np.zeros(bins + 1, np.int64)
    np.add.at(found, functions.bin_of_each.call(x, *numbers, None), weights)
    return found[:bins]


@in_ieee_mode
def histogram(x: TensorLike, bins: int, range: tuple[Real, Real]) -> npt.NDArray[np.int64]:
    """How many values of `x` lie in each of `bins` equal parts of `range`: the int64 counts of `np.histogram`.

    `range` is `(low, high)`. Only the last bin includes its upper edge. Values outside, and NaN, are not counted.

    >>> histogram(np.float32([0, 0.5, 0.9, 2, 7]), 2, (0, 2))
    array([3, 1])
    """
    bins, range = as_index(bins, "bins"), _checked_range(range)
    if not 1 <= bins <= MOST_BINS:
        raise ValidationError(f"bins is {bins}; use 1 to {MOST_BINS}")
    x = input_tensor(x, "x", "histogram")
    if (element := type_of(x, "x")).kind is Kind.COMPLEX:
        raise ValidationError(f"x is {element}, which has no order; histogram needs real values")
    return over_chunks(partial(_counts_in_memory, bins=bins, range=range), x, (bins,))
