"""`Elementwise`: an operation that is defined by a function table, and the rules that all of them share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from fastk.arithmetic.conventions import TAKE_SCALE, Formulas
from fastk.arithmetic.operand import Operand, Source, arrays_of, numbers_of
from fastk.arithmetic.quantized import have_positive_scales
from fastk.core.data_type import DataType, ElementType, Kind
from fastk.core.float_mode import in_ieee_mode
from fastk.core.numbers import numpy_type
from fastk.core.policies import ConvertPolicy
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import Scalar, plain
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.jit.lane import F32, F64, Lane, storage_lane
from fastk.jit.vec import Vec
from fastk.kernels import evaluation, results
from fastk.kernels.evaluation import FunctionTable, Request
from fastk.kernels.operation import Operation
from fastk.kernels.options import Options
from fastk.runtime.elementwise import ElementwiseWork
from fastk.runtime.expression import Expression
from fastk.runtime.work import Work

_PARAMETERS = ("scale", "min", "max")


def loaded(sources: Sequence[TensorInfo | Scalar]) -> list[Source]:
    """Each tensor as a load of the next operand."""
    indices = iter(range(len(sources)))
    return [
        Operand(each, Vec.load(next(indices), storage_lane(each.data_type))) if isinstance(each, TensorInfo) else each
        for each in sources
    ]


def infos_of(sources: Sequence[Source]) -> list[TensorInfo]:
    return [source.info for source in sources if isinstance(source, Operand)]


@dataclass(frozen=True, eq=False)
class Elementwise(Operation):
    name: str
    sources: tuple[str, ...]
    functions: FunctionTable = field(default_factory=dict)
    options: tuple[str, ...] = ()
    conventions: Formulas = field(default_factory=dict)
    #: Whether the result is always one of the operands' values, so that infinite scalars make sense.
    selects: bool = False
    #: Whether a quantized result has its sources' parameters unless it is given others.
    keeps_quantization: bool = False
    float_lane: Callable[[Request], Lane] = evaluation.float_lane

    @in_ieee_mode
    def describe(
        self, sources: Sequence[TensorInfo | Scalar], dsts: Sequence[TensorInfo | None], options: Options
    ) -> Work:
        operands = loaded(sources)
        tensors, result = infos_of(operands), self._result(operands, dsts[0], options)
        if any(map(is_per_axis, (*tensors, result))):
            return ElementwiseWork(tensors, [result], Expression([self._value(operands, result, options)]))
        typed = [_typed(each, options) if isinstance(each, TensorInfo) else each for each in (*sources, result)]
        return ElementwiseWork(tensors, [result], _expression(self, tuple(typed), options, options.spelled(sources)))

    @in_ieee_mode
    def trace(self, sources: Sequence[Source], dst: TensorInfo | None, options: Options) -> Operand:
        """The result in terms of the sources, which may be results themselves: fusion needs no more."""
        result = self._result(sources, dst, options)
        return Operand(result, self._value(sources, result, options))

    def _result(self, sources: Sequence[Source], dst: TensorInfo | None, options: Options) -> TensorInfo:
        for source, name in zip(sources, self.sources, strict=True):
            if isinstance(source, Operand) and source.info.is_quantized and source.info.quantization is None:
                raise ValidationError(f"{name} is {source.info.data_type} without parameters; give its quantization")
        tensors = infos_of(sources)
        shape = results.broadcast_into(tensors, dst)
        element = results.requested_type(dst, options) or self.default_type(sources, options)
        quantization = results.requested_quantization(dst, options)
        if quantization is None and element.kind in (Kind.INTEGER, Kind.QUANTIZED):
            quantization = self.default_quantization(sources, shape, options)
        return results.result_info(shape, element, quantization, dst, tensors if options.keeps_order else ())

    def _value(self, sources: Sequence[Source], result: TensorInfo, options: Options) -> Vec:
        parameters = {name: getattr(options, name) for name in _PARAMETERS if name in self.options}
        sources = [each if isinstance(each, Operand) else plain(each) for each in sources]
        return self.evaluate(Request(sources, result, options, parameters))

    def default_type(self, sources: Sequence[Source], options: Options) -> ElementType:
        types = [each.info.data_type for each in arrays_of(sources)]
        self.check_not_mixed(types)
        if Kind.INTEGER not in self.functions and all(each.kind is Kind.INTEGER for each in types):
            return DataType.F32
        common, numbers = results.common_type(*types), [number for each in sources for number in numbers_of(each)]
        return numpy_type(numbers) if common is DataType.BOOL and numbers else common

    def default_quantization(
        self, sources: Sequence[Source], shape: tuple[int, ...], options: Options
    ) -> QuantizationInfo | None:
        tensors = infos_of(arrays_of(sources)) if self.keeps_quantization else []
        shared = {None if is_per_axis(info) and info.shape != shape else info.quantization for info in tensors}
        return shared.pop() if len(shared) == 1 else None

    def check_not_mixed(self, types: Sequence[ElementType]) -> None:
        if len({element.kind is Kind.QUANTIZED for element in types}) > 1:
            raise ValidationError(
                f"{self.name} got {' and '.join(map(str, types))}: a QTensor does not combine with a plain "
                "array; quantize the array, or dequantize the QTensor"
            )

    def evaluate(self, request: Request) -> Vec:
        """The stored elements of the result."""
        types, element = request.types, request.result.data_type
        kinds = {each.kind for each in types}
        self.check_not_mixed(types)
        if request.options.convention:
            return self.by_convention(request, *request.sources)
        if Kind.COMPLEX in (*kinds, element.kind) or any(isinstance(each, complex) for each in request.numbers):
            if element.kind is not Kind.COMPLEX and Kind.COMPLEX in self.functions:
                raise ValidationError(
                    f"an operand is complex, but the result is {element}; use a complex dtype, or the .real part"
                )
            return self._in_floats(Kind.COMPLEX, request)
        if element.kind is Kind.QUANTIZED:
            return self._in_codes(request)
        if element.kind is Kind.INTEGER and Kind.QUANTIZED in kinds:
            return self.integers_from_codes(request)
        if element.kind is Kind.INTEGER and kinds <= {Kind.INTEGER} and Kind.INTEGER in self.functions:
            return evaluation.in_integers(self.functions[Kind.INTEGER], request, selects=self.selects)
        own = evaluation.in_own_format(self.name, request)
        return self._in_floats(Kind.FLOAT, request) if own is None else own

    def _in_floats(self, kind: Kind, request: Request) -> Vec:
        if kind not in self.functions:
            got, wanted = ("complex", "real") if kind is Kind.COMPLEX else ("real", "complex")
            raise ValidationError(f"{self.name} takes no {got} operands or result; use {wanted} ones")
        lane, element = self.float_lane(request), request.result.data_type
        value = evaluation.in_floats(self.name, self.functions[kind], request, lane)
        if lane == F64 and element in (DataType.F16, DataType.BF16) and request.types == [element]:
            (source,) = [each.stored for each in request.sources if isinstance(each, Operand)]
            return value.or_patched(evaluation.in_floats(self.name, self.functions[kind], request, F32), source)
        return value

    def _in_codes(self, request: Request) -> Vec:
        self.check_saturates(request)
        if any(element.kind is not Kind.QUANTIZED for element in request.types):
            raise ValidationError(
                f"{self.name} of plain arrays has no quantized result; use fastk.quantize on the result, or "
                "wrap codes in QTensor"
            )
        if Kind.QUANTIZED in self.functions and len(request.types) == len(request.sources):
            return self.functions[Kind.QUANTIZED](request.result, *request.sources, **request.parameters)
        return self._in_floats(Kind.FLOAT, request)

    def check_saturates(self, request: Request) -> None:
        if request.options.overflow is ConvertPolicy.WRAP:
            raise ValidationError("overflow is 'wrap', but quantized results always saturate; use 'saturate'")

    def integers_from_codes(self, request: Request) -> Vec:
        raise ValidationError(
            f"{self.name} of a QTensor needs its result's parameters: pass quantization=, or an out that is a "
            "QTensor; a float dtype gives real values"
        )

    def by_convention(self, request: Request, *operands: Any) -> Vec:
        """Only what has been checked against the runtime itself is accepted."""
        convention, scale = request.options.convention, request.options.scale
        if convention not in self.conventions:
            known = "".join(f"'{each}', " for each in self.conventions)
            raise ValidationError(f"convention '{convention}' is not defined for {self.name}; use {known}None")
        self.check_saturates(request)
        if scale != 1 and self.conventions[convention] not in TAKE_SCALE:
            raise ValidationError(f"scale is {scale}, but convention '{convention}' has none; leave it at 1")
        needs, tensors = self.convention_needs(request), [*infos_of(request.sources), request.result]
        if not needs and not have_positive_scales(*[info for info in tensors if info.is_quantized]):
            needs = "positive scales"
        if needs:
            got = ", ".join(map(str, request.types))
            raise ValidationError(
                f"convention '{convention}' of {self.name} needs {needs}, but got {got} with a result of "
                f"{request.result.data_type}; use those, or no convention"
            )
        return self.conventions[convention](request.result, *operands, **({"scale": scale} if scale != 1 else {}))

    def convention_needs(self, request: Request) -> str | None:
        """What the request lacks for its convention."""
        tensors = [*infos_of(request.sources), request.result]
        types = {info.data_type for info in tensors}
        if len(tensors) <= len(request.sources) or types not in ({DataType.QASYMM8}, {DataType.QASYMM8_SIGNED}):
            return "QTensors and a result of one 8-bit type"
        return "per-tensor parameters" if any(map(is_per_axis, tensors)) else None


class Product(Elementwise):
    def integers_from_codes(self, request: Request) -> Vec:
        """As in Arm Compute, two QSYMM16 tensors give the int32 product of their codes."""
        if [*request.types, request.result.data_type] != [DataType.QSYMM16, DataType.QSYMM16, DataType.S32]:
            return super().integers_from_codes(request)
        self.check_saturates(request)
        return evaluation.in_integers(self.functions[Kind.INTEGER], request, selects=False)


def _typed(info: TensorInfo, options: Options) -> tuple[Any, ...]:
    """Without parameters along an axis, shapes matter only to a convention, which sees the extents that are 1."""
    shape = tuple([1 if extent == 1 else 2 for extent in info.shape]) if options.convention else ()
    return shape, info.data_type, info.quantization


@lru_cache(maxsize=512)
def _expression(operation: Elementwise, typed: tuple[Any, ...], options: Options, spelled: object) -> Expression:
    """The last of `typed` is the result's."""
    *sources, result = [TensorInfo.checked(*each) if isinstance(each, tuple) else each for each in typed]
    return Expression([operation._value(loaded(sources), result, options)])


def is_per_axis(info: TensorInfo) -> bool:
    return info.quantization is not None and info.quantization.axis is not None
