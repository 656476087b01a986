"""What a buffer holds: the elements of its pieces in one type, or the numerators of exact values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from fastk.arithmetic.computed import Computed, exact_value, is_exact, is_mask, types_of
from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.formulas import Formula
from fastk.arithmetic.operand import Operand, OperandLike, Unpacked, arrays_of, numbers_of, with_info
from fastk.arithmetic.polynomials import common_unit
from fastk.core.data_type import DataType, Kind
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import ValueNeededError, Variable, plain
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.ir.lane import Lane, storage_lane
from fastk.ir.vec import Vec
from fastk.kernels import results
from fastk.kernels.elementwise import Elementwise, converted
from fastk.kernels.evaluation import Request
from fastk.kernels.options import Options


class Contents(NamedTuple):
    lane: Lane
    #: What to store for each of the values that go into the buffer.
    stored: Sequence[Vec]
    #: `operand(lanes, shape, quantization)` gives elements that were loaded their meaning again.
    operand: Callable[[Vec, Shape, QuantizationInfo | None], Operand]


def contents_of(
    values: Sequence[OperandLike], shapes: Sequence[Shape], quantizations: Sequence[QuantizationInfo | None]
) -> Contents | None:
    """`None` for exact values that no buffer can hold. Each value fills one of `shapes`, with its own quantization."""
    arrays = arrays_of(values)
    is_plain = all(type(each) is Operand for each in arrays) and len(set(types_of(values))) == 1
    if all(map(is_exact, values)) and not all(map(is_mask, values)) and not (is_plain and _numbers_fit(values)):
        return _exact_contents(values)
    are_unpacked = bool(arrays) and all(isinstance(each, Unpacked) for each in arrays)
    stack = Elementwise(name="stack")
    element = arrays[0].info.data_type if is_plain else stack.default_type(values, Options())
    stored = []
    for value, shape, q in zip(values, shapes, quantizations, strict=True):
        is_stored = isinstance(value, Operand) and not isinstance(value, Computed)
        if is_stored and (value.info.data_type, value.info.quantization) == (element, q):  # type: ignore[union-attr]
            stored.append(value.stored)  # type: ignore[union-attr]
        else:
            source = value if isinstance(value, Operand) else plain(value)
            stored.append(converted(source, Request([], results.result_info(shape, element, q, None), Options(), {})))

    def operand(lanes: Vec, shape: Shape, q: QuantizationInfo | None) -> Operand:
        return (Unpacked if are_unpacked else Operand)(TensorInfo.checked(shape, element, q), lanes)

    return Contents(storage_lane(element), stored, operand)


def _numbers_fit(values: Sequence[OperandLike]) -> bool:
    """Whether the one type of the arrays also holds the numbers beside them."""
    element = types_of(values)[0]
    assert isinstance(element, DataType) and element.kind is Kind.INTEGER
    for number in (number for each in values for number in numbers_of(each)):
        if isinstance(number, Variable):
            raise ValueNeededError(number.position)
        if Fraction(plain(number)).denominator > 1 or not element.min <= number <= element.max:  # type: ignore[arg-type]
            return False
    return True


def _exact_contents(values: Sequence[OperandLike]) -> Contents | None:
    sums = [known for each in values if (known := exact_value(each).known)]
    if len(sums) < len(values):
        return None
    unit = common_unit([each.unit for each in sums])
    numerators = [each.in_units(unit) for each in sums]
    low, high = min(each.low for each in numerators), max(each.high for each in numerators)
    if (lane := lane_for(low, high)).bits > 64:
        return None
    element = results.computed_info([_without_shape(each) for each in values], ()).data_type

    def operand(lanes: Vec, shape: Shape, q: QuantizationInfo | None) -> Operand:
        return Computed.of(Formula.of(Exact(lanes, low, high)) * unit, values, TensorInfo.checked(shape, element))

    return Contents(lane, [each.vec.to(lane) for each in numerators], operand)


def _without_shape(value: OperandLike) -> OperandLike:
    return with_info(value, TensorInfo.checked((), value.info.data_type)) if isinstance(value, Operand) else value
