"""`Reduction`: min, max, minmax, argmin and argmax."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastk.arithmetic import extremes, quantized
from fastk.arithmetic.exact import Exact
from fastk.arithmetic.extremes import GREATEST, LEAST
from fastk.arithmetic.operand import Operand
from fastk.core.data_type import DataType, ElementType, Kind
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import Scalar
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.formats import codec
from fastk.jit.lane import F32, I64, Lane, storage_lane
from fastk.jit.vec import Extreme, Vec
from fastk.kernels import order, table
from fastk.kernels.operation import Operation
from fastk.kernels.options import Options
from fastk.kernels.results import as_integer_type
from fastk.runtime.reduction import ReductionWork
from fastk.runtime.work import Work

_INFINITIES: dict[ElementType, int] = {
    DataType.F16: 0x7C00,
    DataType.BF16: 0x7F80,
    DataType.F32: 0x7F80 << 16,
    DataType.F64: 0x7FF0 << 48,
}


@dataclass(frozen=True, eq=False)
class Reduction(Operation):
    name: str
    extremes: tuple[Extreme, ...]
    #: Whether the result is the extreme's first position instead of its value.
    finds: bool = False

    sources = ("x",)
    options = ("axis", "keepdims")

    @property
    def result_count(self) -> int:  # type: ignore[override]
        return len(self.extremes)

    def describe(
        self, sources: Sequence[TensorInfo | Scalar], dsts: Sequence[TensorInfo | None], options: Options
    ) -> Work:
        source = order.ordered_source(self.name, sources)
        axes = order.checked_axes(options.axis, source.shape)
        if not all(source.shape[axis] for axis in axes):
            raise ValidationError(f"x has shape {source.shape}, and an empty axis has no {self.name}; reduce others")
        full = tuple([1 if axis in axes else extent for axis, extent in enumerate(source.shape)])
        kept = [axis for axis in range(source.ndim) if options.keepdims or axis not in axes]
        shape, is_real = tuple([full[axis] for axis in kept]), order.parameters_vary(source, axes)
        key, key_type = _key(source, is_real)
        q = None if is_real else source.quantization
        if self.finds:
            results = [order.indices_info(shape, dsts[0])]
        else:
            element = DataType.F32 if is_real else source.data_type
            moved = q
            if q is not None and q.axis is not None:
                moved = QuantizationInfo(q.scale, q.zero_point, kept.index(q.axis), dtype=q.code_type)
            results = [order.values_info(shape, element, moved, dst, options, is_real=is_real) for dst in dsts]
        aligned = [_aligned(result, full, kept) for result in results]

        infinity = _INFINITIES.get(key_type)
        keys = [key] * len(self.extremes)
        if infinity:
            convert, bits = extremes.rank if self.finds else extremes.ordinal, key.view(Lane("i", key.lane.bits))
            keys = [convert(bits, infinity, extreme) for extreme in self.extremes]

        def finish(states: list[Vec]) -> list[Vec]:
            if self.finds:
                return [states[1].to(I64)]
            if infinity:
                pairs = zip(states, self.extremes, strict=True)
                states = [extremes.from_ordinal(state, infinity, each).view(key.lane) for state, each in pairs]
            found = TensorInfo.checked(full, key_type, q)
            return [_stored(Operand(found, state), result) for state, result in zip(states, aligned, strict=True)]

        return ReductionWork(source, results, aligned, keys, self.extremes, self.finds, finish)


def _key(source: TensorInfo, is_real: bool) -> tuple[Vec, ElementType]:
    """The values as the stored elements of an integer or IEEE type, and that type."""
    element = source.data_type
    stored = Vec.load(0, storage_lane(element))
    if is_real:
        return quantized.dequantize(Operand(source, stored)), DataType.F32
    if element.kind is Kind.FLOAT and element not in _INFINITIES:
        lane = codec.compute_lane(element)
        return codec.decode(stored, element, lane), DataType.F32 if lane == F32 else DataType.F64
    if element.bits >= 8:
        return stored, element
    key = Exact.of(stored, as_integer_type(element)).vec
    return key, DataType.S8 if key.lane.signed else DataType.U8


def _stored(found: Operand, result: TensorInfo) -> Vec:
    if result.data_type.bits == 4 and result.quantization is found.info.quantization and found.stored.lane.bits == 8:
        return Exact(found.stored, found.stored.lane.min, found.stored.lane.max).stored(
            as_integer_type(result.data_type)
        )
    conversion = table.QUANTIZE if result.is_quantized else table.CAST
    return conversion.trace([found], result, Options()).stored


def _aligned(result: TensorInfo, full: Shape, kept: Sequence[int]) -> TensorInfo:
    """`result` with every reduced axis in its place."""
    strides = dict(zip(kept, result.byte_strides, strict=True))
    q = result.quantization
    if q is not None and q.axis is not None:
        blocks = dict(zip(kept, q.scale.shape, strict=False))
        shape = [blocks.get(axis, 1) for axis in range(len(full))] if q.block_size else -1
        q = QuantizationInfo(
            q.scale.reshape(shape), q.zero_point.reshape(shape), kept[q.axis], q.block_size, q.code_type
        )
    return TensorInfo.checked(full, result.data_type, q, tuple([strides.get(axis, 0) for axis in range(len(full))]))


MIN, MAX = Reduction("min", (LEAST,)), Reduction("max", (GREATEST,))
MINMAX = Reduction("minmax", (LEAST, GREATEST))
ARGMIN, ARGMAX = Reduction("argmin", (LEAST,), finds=True), Reduction("argmax", (GREATEST,), finds=True)
