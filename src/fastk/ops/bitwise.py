"""Shifts and bitwise logic. They take plain integers and masks, and give those."""

from collections.abc import Callable, Sequence

from fastk.arithmetic import integer
from fastk.arithmetic.computed import types_of
from fastk.arithmetic.formulas import Formula
from fastk.arithmetic.operand import OperandLike
from fastk.arithmetic.rounding import IntegerResult
from fastk.arithmetic.strategies import stored
from fastk.core.arrays import Array
from fastk.core.data_type import DataType, ElementType, TypeLike
from fastk.core.policies import ConvertPolicy, RoundingPolicy
from fastk.core.status import ValidationError
from fastk.ir.vec import Vec
from fastk.kernels.elementwise import INTEGER, Elementwise
from fastk.kernels.evaluation import Request
from fastk.kernels.function import declared
from fastk.kernels.function_kernel import FunctionKernel
from fastk.kernels.operation import Out, TensorLike
from fastk.kernels.options import Options


class OnIntegers(Elementwise):
    def evaluate(self, request: Request) -> Vec:
        for element in (*request.types, request.result.data_type):
            if element.kind is not INTEGER or request.has_complex_operand:
                raise ValidationError(
                    f"{self.name} is for plain integers, but got {element}; cast it, or take a QTensor's .data"
                )
        return super().evaluate(request)


class Shift(OnIntegers):
    def default_type(self, sources: Sequence[OperandLike], options: Options) -> ElementType:
        """The type of `x`. Only where `x` is a number or a mask does the type of `count` matter."""
        has_own_type = any(each is not DataType.BOOL for each in types_of(sources[:1]))
        return super().default_type(sources[:1] if has_own_type else sources, options)


def _shifted_left(result: IntegerResult, x: Formula, count: Formula) -> Vec:
    if count.constant is not None and x.unknowns:
        return stored(integer.shift_left(x, count), result)
    known, denominator = x.as_ratio()
    divisor = known.unit.denominator * (denominator.high if denominator else 1)
    # Once a count has cancelled the divisor and passed the result's bits, a larger one gives the same result. That
    # does not hold for a wrapped quotient, whose bits go on for ever unless its divisor is a power of two.
    if not result.saturates and (denominator or divisor.bit_count() > 1):
        return stored(integer.shift_left(x, count), result)
    return stored(integer.shift_left(x, count, result.element.bits + (divisor - 1).bit_length()), result)


@declared(Shift({INTEGER: _shifted_left}))
def shift_left(
    x: TensorLike,
    count: TensorLike,
    *,
    overflow: ConvertPolicy | str = "saturate",
    dtype: TypeLike | None = None,
    out: Out = None,
) -> Array:
    """`x * 2**count` for integers, saturated or wrapped as `overflow` says. The result has the type of `x`.

    A negative `count` is refused if it is a number, and is taken as 0 if it is in an array.

    >>> shift_left(np.int8([3, -40, 40]), 2)
    array([  12, -128,  127], dtype=int8)
    """


class CpuShiftLeftKernel(FunctionKernel, function=shift_left):
    """The `Kernel` of `shift_left`."""


@declared(Shift({INTEGER: lambda result, x, count: stored(integer.shift_right(x, count, result.rounding), result)}))
def shift_right(
    x: TensorLike,
    count: TensorLike,
    *,
    rounding: RoundingPolicy | str = "floor",
    dtype: TypeLike | None = None,
    out: Out = None,
) -> Array:
    """`x / 2**count` for integers, rounded down unless `rounding` says otherwise.

    The result has the type of `x`, or is saturated to `dtype`. `count` is as for `shift_left`.

    >>> shift_right(np.int16([7, -7]), 1), shift_right(np.int16([7, -7]), 1, rounding="to_nearest_up")
    (array([ 3, -4], dtype=int16), array([ 4, -3], dtype=int16))
    """


class CpuShiftRightKernel(FunctionKernel, function=shift_right):
    """The `Kernel` of `shift_right`."""


def _low_bits(function: Callable[[Vec, Vec], Vec]) -> Callable[..., Vec]:
    return lambda result, a, b: stored(integer.bitwise(function)(a, b), result._replace(overflow=ConvertPolicy.WRAP))


@declared(OnIntegers({INTEGER: _low_bits(Vec.__and__)}))
def bitwise_and(a: TensorLike, b: TensorLike, *, out: Out = None) -> Array:
    """`a & b` for integers and masks, in two's complement. The result keeps the low bits that its type holds.

    >>> bitwise_and(np.uint8([7, 255]), -2)
    array([  6, 254], dtype=uint8)
    """


class CpuBitwiseAndKernel(FunctionKernel, function=bitwise_and):
    """The `Kernel` of `bitwise_and`."""


@declared(OnIntegers({INTEGER: _low_bits(Vec.__or__)}))
def bitwise_or(a: TensorLike, b: TensorLike, *, out: Out = None) -> Array:
    """`a | b`, like `bitwise_and`.

    >>> bitwise_or(np.uint8([6, 16]), 1)
    array([ 7, 17], dtype=uint8)
    """


class CpuBitwiseOrKernel(FunctionKernel, function=bitwise_or):
    """The `Kernel` of `bitwise_or`."""


@declared(OnIntegers({INTEGER: _low_bits(Vec.__xor__)}))
def bitwise_xor(a: TensorLike, b: TensorLike, *, out: Out = None) -> Array:
    """`a ^ b`, like `bitwise_and`.

    >>> bitwise_xor(np.uint8([6, 17]), 1)
    array([ 7, 16], dtype=uint8)
    """


class CpuBitwiseXorKernel(FunctionKernel, function=bitwise_xor):
    """The `Kernel` of `bitwise_xor`."""


class Inversion(OnIntegers):
    """`x ^ b`, where `b` has every bit of the type of `x` set: -1 if that is signed, and else its maximum."""

    def evaluate(self, request: Request) -> Vec:
        (element,) = request.types
        ones = element.min + element.max if isinstance(element, DataType) and element.kind is INTEGER else 0
        return super().evaluate(request._replace(parameters={"b": ones}))


@declared(Inversion({INTEGER: _low_bits(Vec.__xor__)}))
def bitwise_not(x: TensorLike, *, out: Out = None) -> Array:
    """`x` with each bit of its type inverted. For a mask that is `not x`.

    >>> bitwise_not(np.uint8([0, 200]))
    array([255,  55], dtype=uint8)
    """


class CpuBitwiseNotKernel(FunctionKernel, function=bitwise_not):
    """The `Kernel` of `bitwise_not`."""
