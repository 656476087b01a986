"""`cast`: an array in another type or number format."""

from collections.abc import Sequence

from fastk.arithmetic import floating, integer, strategies
from fastk.arithmetic.computed import Computed, exact_value, is_exact
from fastk.arithmetic.operand import Operand, OperandLike
from fastk.arithmetic.rounding import Dither, from_float, to_float64
from fastk.core.data_type import DataType, ElementType, Kind, TypeLike
from fastk.core.policies import ConvertPolicy, RoundingPolicy
from fastk.core.scalars import Variable
from fastk.core.status import ValidationError
from fastk.core.tensors import Tensor
from fastk.formats import codec
from fastk.formats.codec import compute_lane, encode
from fastk.ir.lane import F32, F64, U8, Lane
from fastk.ir.vec import Vec
from fastk.kernels import evaluation
from fastk.kernels.elementwise import COMPLEX, FLOAT, INTEGER, QUANTIZED
from fastk.kernels.evaluation import Request
from fastk.kernels.function import declared
from fastk.kernels.function_kernel import FunctionKernel
from fastk.kernels.operation import Out, TensorLike
from fastk.kernels.options import Options
from fastk.ops.stochastic import Rounds

_EVEN = RoundingPolicy.TO_NEAREST_EVEN


def exact_lane(request: Request) -> Lane:
    """The narrowest float lane through which the source reaches the result with only one rounding."""
    if not request.types or request.result.is_quantized:
        return F64
    source = request.types[0]
    if source.kind is Kind.QUANTIZED:  # It stands for its float32 values.
        return F32
    # The conversion of an integer to float32 is itself the one rounding.
    is_direct = source.kind is Kind.INTEGER and request.result.data_type in (DataType.F32, DataType.C64)
    return F32 if is_direct and request.options.rounding is _EVEN else compute_lane(source)


class Cast(Rounds):
    def default_type(self, sources: Sequence[OperandLike], options: Options) -> ElementType:
        raise ValidationError("cast needs the result's type; give dtype, out or dst")

    def integers_from_codes(self, request: Request) -> Vec:
        raise ValidationError("x is a QTensor; cast it to a float, use fastk.requantize, or take its codes from .data")

    def evaluate(self, request: Request) -> Vec:
        (source,), element, options = request.sources, request.result.data_type, request.options
        _check_policies(element, options)
        if isinstance(source, Operand) and request.types:
            own = request.types[0]
            if own.kind is Kind.QUANTIZED and element.kind is Kind.QUANTIZED:
                return codec.requantize(request.result, source, rounding=options.rounding)
            if own is element and not options.saturate and not isinstance(source, Computed):
                return source.stored
            if element is DataType.BOOL and own.kind is not Kind.QUANTIZED:
                return is_nonzero(source).to(U8)
        if element.kind is Kind.INTEGER and isinstance(options.rounding, Dither):
            if isinstance(source, Computed) or not request.types:
                return from_float(evaluation.float_value(source, F64), request.integer_result)
            if is_exact(source):  # Integers have nothing to round.
                return super().evaluate(request._replace(options=options._replace(rounding=_EVEN)))
        if element.kind is Kind.COMPLEX:
            return _as_complex(_castable(source, request), request)
        if element.kind is Kind.FLOAT and (value := _castable(source, request)).lane.kind != "c":
            return encode(value, element, options.saturate, options.rounding)
        return super().evaluate(request)


def _as_complex(value: Vec, request: Request) -> Vec:
    options = request.options
    if options.saturate is None and options.rounding is _EVEN:
        return evaluation.stored_value(value, request)
    value, part = floating.promoted(value), DataType.F32 if request.result.data_type is DataType.C64 else DataType.F64
    real, imag = (encode(each, part, options.saturate, options.rounding) for each in (value.real(), value.imag()))
    return real.with_imag(imag)


def _check_policies(element: ElementType, options: Options) -> None:
    if options.overflow is ConvertPolicy.WRAP and (element.kind is not Kind.INTEGER or element is DataType.BOOL):
        raise ValidationError(f"overflow is 'wrap', but {element} does not wrap; leave it at 'saturate'")
    if options.saturate is not None and element.kind not in (Kind.FLOAT, Kind.COMPLEX):
        raise ValidationError(f"saturate is for floats, but the result is {element}; integers take overflow=")
    if options.rounding is not _EVEN and element is DataType.BOOL:
        raise ValidationError(f"rounding is '{options.rounding}', but a cast to bool tests for zero; leave it out")


def _castable(source: OperandLike, request: Request) -> Vec:
    """The source as floats that round to the same result as it does.

    Where float64 cannot hold the source, it is rounded to odd, which a second and coarser rounding cannot notice.
    """
    element, rounding, lane = request.result.data_type, request.options.rounding, exact_lane(request)
    part_bits = element.bits // 2 if element.kind is Kind.COMPLEX else element.bits
    if isinstance(source, Computed):
        bits = part_bits if isinstance(element, DataType) else 0  # No lane rounds as a format does.
        if bits == 64 and rounding is not _EVEN:
            raise ValidationError(f"an exact value becomes {element} only by 'to_nearest_even'; leave rounding out")
        is_direct = bits in (32, 64) and rounding is _EVEN
        return strategies.to_float(source.formula, Lane("f", bits) if is_direct else F64, odd=not is_direct)
    if isinstance(source, Operand) and source.info.data_type in (DataType.S64, DataType.U64) and lane == F64:
        if part_bits <= 32:
            return floating.rounded_to_odd(source.stored)
        if isinstance(rounding, Dither):
            raise ValidationError(f"rounding is 'stochastic', which a cast of 64-bit integers to {element} lacks")
        if rounding is not _EVEN:
            return to_float64(source.stored, rounding)
    return evaluation.float_value(source, lane)


def is_nonzero(source: OperandLike) -> Vec:
    """A mask that is true where `source` is not zero, also where it is NaN."""
    if isinstance(source, Variable):
        return Vec.variable(source.position).not_equal(0) | Vec.variable(source.position, "second").not_equal(0)
    if not isinstance(source, Operand):
        return Vec.parameter(bool(source), U8) > 0
    element = source.info.data_type
    if element.kind is Kind.INTEGER:
        is_stored = element is DataType.BOOL and not isinstance(source, Computed)
        return source.stored.not_equal(0) if is_stored else exact_value(source).compared(Vec.not_equal, 0)
    value = evaluation.float_value(source, compute_lane(element))
    return value.real().not_equal(0) | value.imag().not_equal(0) if value.lane.kind == "c" else value.not_equal(0)


@declared(
    Cast(
        {INTEGER: integer.identity, FLOAT: floating.identity, COMPLEX: floating.identity, QUANTIZED: codec.requantize},
        selects=True,
        float_lane=exact_lane,
    )
)
def cast(
    x: TensorLike,
    dtype: TypeLike | None = None,
    *,
    overflow: ConvertPolicy | str = "saturate",
    rounding: RoundingPolicy | str = "to_nearest_even",
    saturate: bool | None = None,
    seed: int | None = None,
    out: Out = None,
    dtype_or_format: TypeLike | None = None,
) -> Tensor:
    """`x` in the type or number format `dtype`, or in that of `out`, rounded once by `rounding`.

    A format gives a `CustomTensor`. `overflow` is for integer results, where NaN gives 0, and `saturate` is for
    floats. A float that overflows becomes infinite, or the largest finite value in a type without infinity.
    `saturate=True` always gives the latter, and `saturate=False` overflows as ml_dtypes does.

    `rounding="stochastic"` is unbiased. Its random bits follow from `seed` and each element's index in C order.
    `dtype_or_format` is another name for `dtype`.

    >>> cast(np.float32([-3, 2.5, 999]), np.uint8)
    array([  0,   2, 255], dtype=uint8)
    """


class CpuCastKernel(FunctionKernel, function=cast):
    """The `Kernel` of `cast`."""
