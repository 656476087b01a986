"""Turning the slabs of one tensor into the arrays of its new type or scheme."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fastk.checkpoints.checkpoint import FLOATS
from fastk.checkpoints.slabs import SlabReader, SquaredError, estimated_error, spans, values
from fastk.checkpoints.writer import SPARING, ArraySpec, Decision, Writer
from fastk.core.arrays import Array
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor, Tensor
from fastk.fusion.fused import fuse
from fastk.ops.casts import cast
from fastk.ops.reductions import minmax
from fastk.ops.selections import where
from fastk.ops.sums import mean
from fastk.quantization.packing.quantizing import quantize
from fastk.quantization.schemes.scales import E8M0, E8M0_NAN
from fastk.quantization.schemes.scheme import Scheme
from fastk.system.loading import imported


def recoders(group: Sequence[Decision], writer: Writer) -> list["Recoder"]:
    """The recoders of a group. Tensors that are to share a tensor scale are copied only if they already do."""
    scaled = [each for each in group if getattr(each.storage, "tensor_scale", None)]
    present = {_tensor_scale(each) if each.weight.has(each.storage) else None for each in scaled}
    return [Recoder(each, writer, may_copy=len(present) < 2) for each in group]


def _tensor_scale(decision: Decision) -> tuple[str, float]:
    tensor: Any = decision.weight.tensor()
    return tensor.scheme.tensor_scale, tensor.packed.tensor_scale.item()


class Recoder:
    """Carries out the decision about one tensor. Its slabs may be converted in any order, on any thread."""

    def __init__(self, decision: Decision, writer: Writer, *, may_copy: bool) -> None:
        self.decision, self._writer, weight = decision, writer, decision.weight
        self.is_copy = may_copy and weight.has(decision.storage)
        self._rows_together = writer.rows_together(decision.storage)
        self._unit = weight.unit
        if not isinstance(decision.storage, np.dtype):
            self._unit = math.lcm(weight.unit, weight.shape[-1] * self._rows_together)
        #: The type of the values that are quantized. Float32 keeps those exact that only get another tensor scale.
        self.float_type = FLOATS[str(weight.storage)].dtype if weight.is_float else writer.float_type
        if weight.has(decision.storage) and not weight.is_float:
            self.float_type = np.dtype(np.float32)
        #: The arrays that will hold the whole tensor, by their names in the file.
        self.specs: dict[str, ArraySpec]
        if isinstance(decision.storage, Scheme):
            like = weight.tensor() if self.is_copy else _stand_in(decision.storage, weight.shape, self.float_type)
            self.specs = {key: ArraySpec(each.dtype, each.shape) for key, each in self._stored(like).items()}
        else:
            self.specs = {decision.name: ArraySpec(np.dtype(decision.storage), weight.shape)}

    def spans(self) -> Iterator[range]:
        return spans(self.decision.weight.shape, self._unit)

    def offset(self, key: str, span: range) -> int:
        """The byte at which a slab starts in the array `key`."""
        spec, shape = self.specs[key], self.decision.weight.shape
        if spec.shape == shape:
            return span.start * spec.dtype.itemsize
        if len(spec.shape) < 2:  # It describes the whole tensor.
            return 0
        matrix, row = divmod(span.start // shape[-1], shape[-2])
        if spec.shape[-2] != shape[-2]:  # Several rows share these scales, or these words of zero points.
            row //= self._rows_together
        return (matrix * spec.shape[-2] + row) * spec.shape[-1] * spec.dtype.itemsize

    def recoded(self, slab: Tensor, span: range, scale: "TensorScale") -> tuple[dict[str, Array], SquaredError | None]:
        """The slab's share of each array, and its error unless it is copied."""
        decision = self.decision
        if self.is_copy:
            return self._stored(slab), None
        if isinstance(decision.storage, np.dtype):
            result = values(slab, decision.storage)
            self._check_range(slab, result)
            return {decision.name: result}, estimated_error(slab, result, self._unit)
        assert isinstance(decision.storage, Scheme)
        rows = values(slab, self.float_type).reshape(-1, decision.weight.shape[-1])
        try:
            codes = quantize(rows, decision.storage, **self._search(rows, span), **scale.options())
        except ValidationError as error:
            raise ValidationError(f"cannot quantize {decision.name}: {error}") from None
        scales = codes.packed.scale  # MX marks a block with NaN, where other schemes refuse it.
        if scales is not None and decision.storage.scale_type is E8M0 and scales.view(np.uint8).max() == E8M0_NAN:
            raise _not_finite(decision)
        return self._stored(codes), estimated_error(rows, codes, self._unit)

    def _search(self, rows: Array, span: range) -> dict[str, Any]:
        """The arguments of `quantize` that say how the scales of these rows are chosen."""
        method = (self._writer.request.method or self._writer.default_method(self.decision.storage)).lower()
        importance = self._writer.importance(self.decision, span)
        if importance is None and method == SPARING:
            importance = _importance_by_size(rows)
        return {"method": method} if importance is None else {"importance": importance}

    def _stored(self, tensor: Any) -> dict[str, Array]:
        if isinstance(tensor, np.ndarray):
            return {self.decision.name: tensor}
        return self._writer.stored(self.decision, tensor)

    def _check_range(self, slab: Tensor, result: Array) -> None:
        """Refuse a finite value that became infinite or saturated, which would break the model."""
        # bfloat16 has nearly the range of float32, so only a float64 source is checked against either.
        if result.dtype != np.float16 and result.itemsize > 1 and self.float_type != np.float64:
            return
        largest = float((np if hasattr(np, result.dtype.name) else imported("ml_dtypes")).finfo(result.dtype).max)
        if not float(_magnitude(result)) < largest:
            exact = np.abs(values(slab, np.dtype(np.float64)))
            if (worst := exact.max(where=np.isfinite(exact), initial=0)) > largest:
                name = self.decision.name
                raise ValidationError(f"{name} holds {worst:.4g}, which overflows {result.dtype}; --skip leaves it")


@fuse
def _importance_by_size(rows: Any) -> Any:
    """A model depends on its few large weights more than their squared errors show, and a plain search clips them.

    The 4 is the best of a few numbers on one model, SmolLM2-135M, and the evidence for it is weak. Rows that are not
    finite are left for `quantize` to refuse.
    """
    squares = cast(rows, np.float32) * cast(rows, np.float32)
    importance = 4 * mean(squares, -1, keepdims=True) + squares
    return where(importance < math.inf, importance, 1)


class TensorScale:
    """The one scale that a group of tensors shares above its blocks' scales, if their scheme has one."""

    def __init__(self, group: Sequence[Recoder]) -> None:
        self._group = [
            each for each in group if getattr(each.decision.storage, "tensor_scale", None) and not each.is_copy
        ]
        self._magnitudes: list[Future[Any]] = []

    def tasks(self) -> Iterator[Callable[[], None]]:
        """The tasks that find the group's largest magnitude. They must start before any task that calls `options`."""
        for recoder in self._group:
            read = recoder.decision.weight.reader()
            for span in recoder.spans():
                self._magnitudes.append(Future())
                yield partial(_measure, recoder, read, span, self._magnitudes[-1])

    def options(self) -> dict[str, Any]:
        """The arguments for `quantize`. This waits until all of `tasks` have finished."""
        if not self._group:
            return {}
        largest = max((each.result() for each in self._magnitudes), key=float)
        return {"tensor_scale": _scale_for(self._group[0].decision.storage, largest)}


def _measure(recoder: Recoder, read: SlabReader, span: range, future: Future[Any]) -> None:
    try:
        if not math.isfinite(magnitude := _magnitude(values(read(span), recoder.float_type))):
            raise _not_finite(recoder.decision)
    except BaseException as error:
        future.set_exception(error)
        raise
    future.set_result(magnitude)


def _not_finite(decision: Decision) -> ValidationError:
    return ValidationError(f"cannot quantize {decision.name}: it holds NaN or infinity")


def _magnitude(x: Array) -> Any:
    """The largest magnitude, in the type of `x`."""
    least, greatest = minmax(x)
    return max(-least[()], greatest[()])


@lru_cache(maxsize=16)
def _scale_for(scheme: Scheme, magnitude: Any) -> float:
    """The tensor scale that `quantize` chooses where this is the largest magnitude."""
    return float(quantize(np.full((1, 256), magnitude), scheme).packed.tensor_scale)


@lru_cache(maxsize=64)
def _stand_in(scheme: Scheme, shape: tuple[int, ...], float_type: np.dtype[Any]) -> QTensor:
    """A tensor with the types and shapes that quantizing would give, in the memory of one row."""
    codes, *per_block, tensor_scale = quantize(np.zeros((0, shape[-1]), float_type), scheme).packed  # Nothing compiles.

    def zeros(like: Array | None, shape: tuple[int, ...]) -> Array | None:
        return None if like is None else np.broadcast_to(np.zeros(shape[-1:], like.dtype), shape)

    scale, zero_point = (zeros(each, scheme.scale_shape(shape)) for each in per_block)
    codes = zeros(codes, (*shape[:-1], codes.shape[-1]))
    return QTensor.from_packed(scheme, shape, codes, scale, zero_point, tensor_scale)
