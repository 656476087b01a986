"""`Elementwise`: an operation that is defined by a function table, and the rules that all of them share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastk.arithmetic.computed import types_of, typing_numbers
from fastk.arithmetic.conventions import TAKE_SCALE, Formulas
from fastk.arithmetic.operand import Operand, OperandLike, Unpacked, arrays_of, infos_of
from fastk.arithmetic.quantized import have_positive_scales
from fastk.core.data_type import DataType, ElementType, Kind
from fastk.core.numbers import as_numbers, numpy_type, with_numbers
from fastk.core.policies import ConvertPolicy
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import Real, ValueNeededError, Variable, plain
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.formats import codec
from fastk.ir.access import Access, Known
from fastk.ir.lane import F32, F64, Lane, storage_lane
from fastk.ir.vec import Vec
from fastk.kernels import evaluation, results
from fastk.kernels.evaluation import FunctionTable, Request
from fastk.kernels.operation import OPERATIONS, Described, Operation, elementwise_work, loaded
from fastk.kernels.options import Options
from fastk.runtime.work import Work

INTEGER, FLOAT, COMPLEX, QUANTIZED = Kind
_PARAMETERS = ("scale", "min", "max")
#: `detour(sources, outs)` makes a call's results in Python. It also serves later arguments of those types and ranks.
Detour = Callable[[Sequence[Any], Sequence[Any]], Any]


@dataclass(frozen=True, eq=False)
class Elementwise(Operation):
    """Each element of the result follows from the same element of each source, by the function for its kind."""

    functions: FunctionTable = field(default_factory=dict)
    conventions: Formulas = field(default_factory=dict)
    #: Whether the result is always one of the operands' values, so that infinite scalars make sense.
    selects: bool = False
    #: Whether a quantized result has its sources' parameters unless it is given others.
    keeps_quantization: bool = False
    float_lane: Callable[[Request], Lane] = evaluation.float_lane
    takes_packed = True

    def stand_ins(self, sources: Sequence[Any], options: dict[str, Any]) -> Sequence[Any]:
        return with_numbers(super().stand_ins(sources, options), self.sources)

    def detour(self, sources: Sequence[Any], outs: Sequence[Any], options: dict[str, Any]) -> Detour | None:
        """A way through Python for a function's call that no plan can serve, if the operation has one."""
        return None

    def describe(self, sources: Sequence[Described], dsts: Sequence[TensorInfo | None], options: Options) -> Work:
        operands = loaded(sources)
        return elementwise_work(operands, [self.trace(operands, dsts[0], options)], options.ordered)

    def trace(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        """The result in terms of the sources. Those may be results themselves, which is how calls are fused."""
        if any(isinstance(each, Unpacked) for each in sources):
            sources = list(map(_as_unpacked, sources))
        result = self._result(sources, dst, options)
        parameters = {
            name: _parameter(getattr(options, name), name, result.shape) for name in _PARAMETERS if name in self.options
        }
        sources = [each if isinstance(each, Operand) else plain(each) for each in sources]
        return Operand(result, self.evaluate(Request(sources, result, options, parameters)))

    def _result(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> TensorInfo:
        for source, name in zip(sources, self.sources, strict=True):
            if isinstance(source, Operand) and source.info.is_quantized and source.info.quantization is None:
                raise ValidationError(f"{name} is {source.info.data_type} without parameters; give its quantization")
        tensors = infos_of(sources)
        shape = results.broadcast_into([info.shape for info in tensors], dst)
        element = results.requested_type(dst, options) or self.default_type(sources, options)
        quantization = results.requested_quantization(dst, options)
        if quantization and element is DataType.F32 and any(isinstance(each, Unpacked) for each in sources):
            raise ValidationError(f"{self.name} of a packed tensor needs the type of its result's codes; give dtype=")
        if quantization is None and element.kind in (Kind.INTEGER, Kind.QUANTIZED):
            quantization = self.default_quantization(sources, shape, options)
        return results.result_info(shape, element, quantization, dst, tensors if options.keeps_order else ())

    def default_type(self, sources: Sequence[OperandLike], options: Options) -> ElementType:
        """The result's type where the call names none."""
        types = types_of(sources)
        self.check_not_mixed(types)
        if self.functions and Kind.INTEGER not in self.functions and all(each.kind is Kind.INTEGER for each in types):
            return DataType.F32
        common, numbers = results.common_type(*types or [DataType.BOOL]), typing_numbers(sources)
        # Quantized operands give codes of their own type, whether those are floats or integers.
        if common.kind is Kind.FLOAT and types[0].has_float_codes:
            return types[0]
        return numpy_type(numbers) if common is DataType.BOOL and numbers else common

    def default_quantization(
        self, sources: Sequence[OperandLike], shape: tuple[int, ...], options: Options
    ) -> QuantizationInfo | None:
        """The parameters that all sources share, if the operation keeps them and they fit a result of `shape`."""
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
        if element.kind is Kind.COMPLEX or request.has_complex_operand:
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
        # On 16-bit floats, float32 gives the same bits for all but a few inputs, which can be patched.
        if lane == F64 and element in (DataType.F16, DataType.BF16) and request.types == [element]:
            (source,) = [each.stored for each in request.sources if isinstance(each, Operand)]
            return value.or_patched(evaluation.in_floats(self.name, self.functions[kind], request, F32), source)
        return value

    def _in_codes(self, request: Request) -> Vec:
        self.check_saturates(request)
        if request.types and all(isinstance(each, Unpacked) for each in arrays_of(request.sources)):
            return self._in_floats(Kind.FLOAT, request)
        if any(element.kind is not Kind.QUANTIZED for element in request.types):
            raise ValidationError(
                f"{self.name} of plain arrays has no quantized result; use fastk.quantize on the result, or "
                "wrap codes in QTensor"
            )
        are_integers = not any(each.has_float_codes for each in (*request.types, request.result.data_type))
        if Kind.QUANTIZED in self.functions and len(request.types) == len(request.sources) and are_integers:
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
        """The codes by another runtime's formula. Only cases that were checked against that runtime are accepted."""
        convention, scale = request.options.convention, request.options.scale
        if convention not in self.conventions:
            known = "".join(f"'{each}', " for each in self.conventions)
            raise ValidationError(f"convention '{convention}' is not defined for {self.name}; use {known}None")
        self.check_saturates(request)
        if isinstance(scale, Variable) and self.conventions[convention] not in TAKE_SCALE:
            raise ValueNeededError(scale.position)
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
        formula = self.conventions[convention]
        return formula(request.result, *operands) if scale == 1 else formula(request.result, *operands, scale=scale)

    def convention_needs(self, request: Request) -> str | None:
        """What the request lacks for its convention."""
        tensors = [*infos_of(request.sources), request.result]
        types = {info.data_type for info in tensors}
        has_numbers = not all(isinstance(each, Operand) for each in request.sources)
        if has_numbers or types not in ({DataType.QASYMM8}, {DataType.QASYMM8_SIGNED}):
            return "QTensors and a result of one 8-bit type"
        return "per-tensor parameters" if any(map(is_per_axis, tensors)) else None


def _as_unpacked(source: OperandLike) -> OperandLike:
    """Beside a packed tensor, a quantized one stands for its float32 values too."""
    if not isinstance(source, Operand) or source.info.quantization is None:
        return source
    return Unpacked(TensorInfo.checked(source.info.shape, DataType.F32), codec.dequantize(source))


def is_per_axis(info: TensorInfo) -> bool:
    return info.quantization is not None and info.quantization.axis is not None


def traced(name: str, *sources: OperandLike, dst: TensorInfo | None = None, **options: Any) -> Operand:
    """The result of a declared elementwise operation, as a step of another."""
    operation = OPERATIONS[name]
    assert isinstance(operation, Elementwise)
    return operation.trace(sources, dst, Options(**options))


def converted(source: OperandLike, request: Request) -> Vec:
    """What `cast` would store in the result, for operations that only choose values."""
    operation = OPERATIONS["cast"]
    assert isinstance(operation, Elementwise)
    return operation.evaluate(request._replace(sources=[source]))


def for_channels(bounds: tuple[Real, ...], name: str, shape: Shape) -> tuple[Real, ...]:
    """`bounds`, which must have one entry for each index of the last axis."""
    if shape[-1:] != (len(bounds),):
        raise ValidationError(
            f"{name} has {len(bounds)} bounds, but x has shape {shape}; give one for each channel of the last axis"
        )
    return bounds


def _parameter(value: Any, name: str, shape: Shape) -> Any:
    """An option as arithmetic takes it. Bounds for each channel become an operand that the plan itself holds."""
    if type(value) is not tuple:
        return value
    indices = as_numbers(for_channels(value, name, shape), name, any_type=True)
    access = Access.whole(Known(indices.data), indices.shape)
    return Operand(TensorInfo.of(indices), Vec.load(access, storage_lane(indices.format)))
