"""Bringing operands into the form that a function table's entries take, and their values into storage."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from fastk.arithmetic import floating, strategies
from fastk.arithmetic.computed import Computed, exact_value
from fastk.arithmetic.exact import Exact
from fastk.arithmetic.operand import Operand, OperandLike, arrays_of, numbers_of
from fastk.arithmetic.rounding import IntegerResult, from_float
from fastk.core.data_type import ElementType, Kind
from fastk.core.scalars import Scalar, ValueNeededError, Variable, is_complex
from fastk.core.tensor_info import TensorInfo
from fastk.formats import codec
from fastk.ir.lane import F64, Lane, storage_lane
from fastk.ir.vec import Vec
from fastk.kernels.options import Options
from fastk.kernels.results import as_integer_type

#: What an operation computes for each kind of result. `parameters` are its options scale, min and max.
#:
#: - INTEGER: `f(IntegerResult, *Formula, **parameters)` gives stored lanes; see `arithmetic.integer`. Without it,
#:   floats stand in.
#: - FLOAT and COMPLEX: `f(*Vec, **parameters)` gives values in the same precision.
#: - QUANTIZED: `f(TensorInfo, *Operand, **parameters)` gives codes. Without it, float64 values stand in.
FunctionTable: TypeAlias = Mapping[Kind, Callable[..., Vec]]


class Request(NamedTuple):
    """One checked application of an operation."""

    sources: Sequence[OperandLike]
    result: TensorInfo
    options: Options
    parameters: Mapping[str, Any]

    @property
    def types(self) -> list[ElementType]:
        return [source.info.data_type for source in arrays_of(self.sources)]

    @property
    def numbers(self) -> list[Scalar]:
        return [number for source in self.sources for number in numbers_of(source)]

    @property
    def has_complex_operand(self) -> bool:
        return any(element.kind is Kind.COMPLEX for element in self.types) or any(map(is_complex, self.numbers))

    @property
    def integer_result(self) -> IntegerResult:
        return IntegerResult(as_integer_type(self.result.data_type), self.options.overflow, self.options.rounding)


def float_value(source: OperandLike, lane: Lane) -> Vec:
    """The real or complex values of any operand, with the precision of `lane`."""
    if not isinstance(source, Operand) or numbers_of(source):
        return floating.in_lanes(source, lane)
    if isinstance(source, Computed):
        return strategies.to_float(source.formula, lane)
    element = source.info.data_type
    if element.kind is Kind.FLOAT:
        return codec.decode(source.stored, element, lane)
    if element.kind is Kind.COMPLEX:
        return source.stored.to(Lane("c", 2 * lane.bits))
    if element.kind is Kind.QUANTIZED:
        return codec.dequantize(source, lane)
    return Exact.of(source.stored, as_integer_type(element)).to_float(lane)


def stored_value(value: Vec, request: Request) -> Vec:
    """Real or complex values as elements of the result."""
    element = request.result.data_type
    if element.kind is Kind.FLOAT:
        return codec.encode(value, element)
    if element.kind is Kind.COMPLEX:
        return floating.promoted(value).to(storage_lane(element))
    if element.kind is Kind.QUANTIZED:
        return codec.quantize(value, request.result)
    return from_float(value, request.integer_result)


def float_lane(request: Request) -> Lane:
    """The precision in which an operation computes by default."""
    if request.result.is_quantized:
        return F64
    return codec.compute_lane(*request.types, request.result.data_type)


def in_integers(function: Callable[..., Vec], request: Request, *, selects: bool) -> Vec:
    operands = [exact_value(source, is_bound=selects) for source in request.sources]
    parameters = {name: exact_value(value, is_bound=selects) for name, value in request.parameters.items()}
    return function(request.integer_result, *operands, **parameters)


def in_floats(name: str, function: Callable[..., Vec], request: Request, lane: Lane) -> Vec:
    operands = [float_value(source, lane) for source in request.sources]
    value = function(*operands, **request.parameters)
    return stored_value(codec.kept_in_range(name, request.result.data_type, value, operands), request)


def in_own_format(name: str, request: Request) -> Vec | None:
    """A format's own version of the operation, if it has one and nothing else is involved."""
    element = request.result.data_type
    function = codec.own_arithmetic(name, element)
    if function is None or request.types != [element] * len(request.sources):
        return None
    if isinstance(scale := request.options.scale, Variable):
        raise ValueNeededError(scale.position)
    return function(*[source.stored for source in arrays_of(request.sources)]) if scale == 1 else None
