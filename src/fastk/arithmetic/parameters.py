"""Scales and zero points as lanes. They are operands like any other, so arithmetic on them is written on `Vec`."""

import numpy as np

from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.operand import Operand
from fastk.core.data_type import DataType
from fastk.core.quantization import QuantizationInfo
from fastk.core.tensor_info import TensorInfo
from fastk.ir.access import parameters_of
from fastk.ir.lane import F32, I32, I64, U16, U32, Lane
from fastk.ir.vec import Vec


def quantization_of(info: TensorInfo) -> QuantizationInfo:
    assert info.quantization is not None
    return info.quantization


def codes_type(info: TensorInfo) -> DataType:
    assert isinstance(info.data_type, DataType)
    return info.data_type


def known_scale(info: TensorInfo) -> np.float32:
    """The one scale, for arithmetic that has to look at it. Each value then gets a plan of its own."""
    return np.float32(quantization_of(info).scale)


def scale_of(info: TensorInfo, lane: Lane) -> Vec:
    q = quantization_of(info)
    if q.axis is not None:
        return Vec.load(parameters_of(info, 0), F32).to(lane)
    return Vec.parameter(q.scale, lane) if q.position is None else Vec.variable(q.position).to(lane)


def zero_point_of(info: TensorInfo, lane: Lane, plus: float = 0) -> Vec:
    q = quantization_of(info)
    if not q.form.has_one_zero_point:
        points = Vec.load(parameters_of(info, 1), U32 if q.form.positive_bits == 32 else I32).to(lane)
        return points + plus if plus else points
    if q.position is None:
        return Vec.parameter(q.values[1] + plus, lane)
    point = Vec.variable(q.position, "second") + plus
    return (point if lane.is_float else point.to(I64)).to(lane)


def centred(operand: Operand, bits: int = 32) -> Exact:
    """`code - zero_point`, in lanes of at least `bits` bits."""
    element = codes_type(operand.info)
    codes, span = Exact.of(operand.stored, element), element.max - element.min
    # Symmetric channels and accumulators are common, and would otherwise cost an operand or wider lanes.
    q = quantization_of(operand.info)
    if (element.bits == 32 or q.axis is not None) and q.form.is_symmetric:
        return codes
    lane = Lane("i", max(lane_for(-span, span).bits, bits))
    return Exact(from_lowest(operand).to(lane) - zero_point_of(operand.info, lane, -element.min), -span, span)


def from_lowest(operand: Operand) -> Vec:
    """`code - lowest code`, which is unsigned and so cheaper to widen."""
    codes = Exact.of(operand.stored, codes_type(operand.info))
    return (codes.vec - codes.low if codes.low else codes.vec).view(Lane("u", codes.vec.lane.bits))


def _above_two_to_23(operand: Operand) -> tuple[Vec, int]:
    """Codes of up to 16 bits as float32s, and by how much those exceed them.

    Putting a code into the low bits of 2**23 is cheaper than converting it.
    """
    return from_lowest(operand).to(U16).join(0x4B00).view(F32), 2**23 - codes_type(operand.info).min


def code_floats(operand: Operand) -> Vec:
    """Codes of up to 16 bits, as float32s."""
    floats, excess = _above_two_to_23(operand)
    return floats - excess


def centred_floats(operand: Operand) -> Vec:
    """`code - zero_point`, as float32s."""
    if codes_type(operand.info).bits > 16:
        return centred(operand).to_float(F32)
    floats, excess = _above_two_to_23(operand)
    return floats - zero_point_of(operand.info, F32, excess)
