"""Scales and zero points as NumPy values, which are combined before the run, and as lanes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.operand import Operand
from fastk.core.data_type import DataType
from fastk.core.quantization import QuantizationInfo
from fastk.core.tensor_info import TensorInfo
from fastk.jit.lane import F32, U16, Lane
from fastk.jit.vec import Spread, Vec


def quantization_of(info: TensorInfo) -> QuantizationInfo:
    assert info.quantization is not None
    return info.quantization


def codes_type(info: TensorInfo) -> DataType:
    assert isinstance(info.data_type, DataType)
    return info.data_type


def _spread(values: Any, info: TensorInfo) -> Spread:
    q = quantization_of(info)
    if q.axis is None:
        return Spread(values)
    return Spread(q.aligned(values, info.ndim), q.axis - info.ndim, q.block_size)


@np.errstate(all="ignore")
def derived(formula: Callable[..., Any], *tensors: TensorInfo) -> Spread:
    """`formula` of the tensors' float32 scales, for every channel or block."""
    scales = [_spread(np.float32(quantization_of(info).scale), info) for info in tensors]
    values, blocked = [scale.values for scale in scales], [scale[1:] for scale in scales if scale.block_size]
    if not blocked:
        return Spread(formula(*values))
    if all(scale[1:] == blocked[0] for scale in scales if np.ndim(scale.values)):
        return Spread(formula(*values), *blocked[0])
    each = [quantization_of(info).expanded(np.float32(quantization_of(info).scale), info.shape) for info in tensors]
    return Spread(formula(*each))


def in_lanes(spread: Spread, lane: Lane) -> Vec:
    values = spread.values
    if not getattr(values, "ndim", 0):
        return Vec.parameter(values, lane)
    return Vec.spread(spread._replace(values=values.astype(f"{lane.kind}{lane.itemsize}", copy=False)), lane)


def scale_of(info: TensorInfo, lane: Lane) -> Vec:
    return in_lanes(_spread(quantization_of(info).scale, info), lane)


def reciprocal_scale(info: TensorInfo) -> Vec:
    """Worked out before the run for channels, which may lie along a row, and not for blocks, which are too many."""
    q = quantization_of(info)
    return 1 / scale_of(info, F32) if q.axis is None or q.block_size else in_lanes(derived(np.reciprocal, info), F32)


def zero_point_of(info: TensorInfo, lane: Lane, plus: float = 0) -> Vec:
    low, high = quantization_of(info).zero_point_range
    if low == high:
        return Vec.parameter(low + plus, lane)
    return in_lanes(_spread(quantization_of(info).zero_point + plus, info), lane)


def centred(operand: Operand, bits: int = 32) -> Exact:
    """`code - zero_point`, in lanes of at least `bits` bits."""
    element = codes_type(operand.info)
    codes, span = Exact.of(operand.stored, element), element.max - element.min
    # Symmetric channels and accumulators are common, and would otherwise cost an operand or wider lanes.
    q = quantization_of(operand.info)
    if (element.bits == 32 or q.axis is not None) and q.zero_point_range == (0, 0):
        return codes
    lane = Lane("i", max(lane_for(-span, span).bits, bits))
    return Exact(from_lowest(operand).to(lane) - zero_point_of(operand.info, lane, -element.min), -span, span)


def from_lowest(operand: Operand) -> Vec:
    """`code - lowest code`, which as an unsigned number widens without its sign."""
    codes = Exact.of(operand.stored, codes_type(operand.info))
    return (codes.vec - codes.low if codes.low else codes.vec).view(Lane("u", codes.vec.lane.bits))


def _above_two_to_23(operand: Operand) -> tuple[Vec, int]:
    """Codes of up to 16 bits as the low bits of a float32, unconverted, and how much that adds to them."""
    return from_lowest(operand).to(U16).join(0x4B00).view(F32), 2**23 - codes_type(operand.info).min


def code_floats(operand: Operand) -> Vec:
    floats, excess = _above_two_to_23(operand)
    return floats - excess


def centred_floats(operand: Operand) -> Vec:
    if codes_type(operand.info).bits > 16:
        return centred(operand).to_float(F32)
    floats, excess = _above_two_to_23(operand)
    return floats - zero_point_of(operand.info, F32, excess)
