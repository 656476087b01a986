"""Bringing operands into the form that a function table's entries take, and their values into storage."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from fastk.arithmetic import floating, quantized
from fastk.arithmetic.exact import Exact
from fastk.arithmetic.integer import Number
from fastk.arithmetic.operand import Operand, Source
from fastk.arithmetic.rounding import IntegerResult, from_float
from fastk.core.data_type import ElementType, Kind
from fastk.core.scalars import Real, as_fraction
from fastk.core.tensor_info import TensorInfo
from fastk.formats import codec
from fastk.jit.lane import F64, Lane, storage_lane
from fastk.jit.vec import Vec
from fastk.kernels.options import Options
from fastk.kernels.results import as_integer_type

#: What an operation computes for each kind of result. `parameters` are its options scale, min and max.
#:
#: - INTEGER: `f(IntegerResult, *Number, **parameters)` gives stored lanes. Without it, floats stand in.
#: - FLOAT and COMPLEX: `f(*Vec, **parameters)` gives values in the same precision.
#: - QUANTIZED: `f(TensorInfo, *Operand, **parameters)` gives codes. Without it, float64 values stand in.
FunctionTable: TypeAlias = Mapping[Kind, Callable[..., Vec]]

_BEYOND_EVERY_INTEGER = Fraction(1 << 80)


class Request(NamedTuple):
    """One checked application of an operation."""

    sources: Sequence[Source]
    result: TensorInfo
    options: Options
    parameters: Mapping[str, Real]

    @property
    def types(self) -> list[ElementType]:
        return [source.info.data_type for source in self.sources if isinstance(source, Operand)]

    @property
    def integer_result(self) -> IntegerResult:
        return IntegerResult(as_integer_type(self.result.data_type), self.options.overflow, self.options.rounding)


def exact_value(source: Any, *, is_bound: bool = False) -> Number:
    """A bound may be infinite."""
    if isinstance(source, Operand):
        return Exact.of(source.stored, as_integer_type(source.info.data_type))
    if is_bound and source in (math.inf, -math.inf):
        return _BEYOND_EVERY_INTEGER if source > 0 else -_BEYOND_EVERY_INTEGER
    return as_fraction(source)


def float_value(source: Source, lane: Lane) -> Vec:
    """The real or complex values of any operand, with the precision of `lane`."""
    if isinstance(source, complex):
        return floating.parameter(source.real, lane).with_imag(floating.parameter(source.imag, lane))
    if not isinstance(source, Operand):
        return floating.parameter(source, lane)
    element = source.info.data_type
    if element.kind is Kind.FLOAT:
        return codec.decode(source.stored, element, lane)
    if element.kind is Kind.COMPLEX:
        return source.stored.to(Lane("c", 2 * lane.bits))
    if element.kind is Kind.QUANTIZED:
        return quantized.dequantize(source, lane)
    return Exact.of(source.stored, as_integer_type(element)).to_float(lane)


def stored_value(value: Vec, request: Request) -> Vec:
    """Real or complex values as elements of the result."""
    element = request.result.data_type
    if element.kind is Kind.FLOAT:
        return codec.encode(value, element, request.options.saturate)
    if element.kind is Kind.COMPLEX:
        return floating.promoted(value).to(storage_lane(element))
    if element.kind is Kind.QUANTIZED:
        return quantized.quantize(value, request.result)
    return from_float(value, request.integer_result)


def float_lane(request: Request) -> Lane:
    if request.result.is_quantized:
        return F64
    return codec.compute_lane(*request.types, request.result.data_type)


def in_integers(function: Callable[..., Vec], request: Request, *, selects: bool) -> Vec:
    operands = [exact_value(source, is_bound=selects) for source in request.sources]
    parameters = {name: exact_value(value, is_bound=selects) for name, value in request.parameters.items()}
    return function(request.integer_result, *operands, **parameters)


def in_floats(function: Callable[..., Vec], request: Request, lane: Lane) -> Vec:
    operands = [float_value(source, lane) for source in request.sources]
    return stored_value(function(*operands, **request.parameters), request)


def in_own_format(name: str, request: Request) -> Vec | None:
    """A format's own version of the operation, if it has one and nothing else is involved."""
    element = request.result.data_type
    function = codec.own_arithmetic(name, element)
    if function is None or request.options.scale != 1 or any(each is not element for each in request.types):
        return None
    stored = [source.stored for source in request.sources if isinstance(source, Operand)]
    return function(*stored) if len(stored) == len(request.sources) else None
