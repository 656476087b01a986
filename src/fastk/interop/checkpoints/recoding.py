"""Turning the slabs of one tensor into the arrays of its new type or scheme."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fastk.core.arrays import Array
from fastk.core.loading import imported
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor, Tensor
from fastk.formats.schemes.scales import E8M0
from fastk.formats.schemes.scheme import Scheme
from fastk.interop.checkpoints import measures
from fastk.interop.checkpoints.measures import Error
from fastk.interop.checkpoints.output import Output, Part
from fastk.interop.checkpoints.plan import Step
from fastk.interop.checkpoints.weights import FLOATS, Reader, block_height, label, spans, unit, values
from fastk.ops.conversions import quantize
from fastk.ops.reductions import minmax

_E8M0_NAN = 255


class Recoder:
    def __init__(self, step: Step, output: Output, method: str) -> None:
        self.step, self._output, self._method = step, output, method
        weight = step.weight
        self._unit = math.lcm(weight.unit, unit(step.kind, weight.shape))
        #: The type of the values that are quantized.
        self.float_type = FLOATS[label(weight.kind)].dtype if label(weight.kind) in FLOATS else output.float_type
        #: The arrays as which the whole tensor is stored.
        self.parts: dict[str, Part]
        if isinstance(step.kind, Scheme):
            like = weight.tensor() if step.is_copy else _stand_in(step.kind, weight.shape, self.float_type)
            self.parts = {key: Part(each.dtype, each.shape) for key, each in self._stored(like).items()}
        else:
            self.parts = {step.name: Part(np.dtype(step.kind), weight.shape)}

    def spans(self) -> Iterator[range]:
        return spans(self.step.weight.shape, self._unit)

    def offset(self, key: str, span: range) -> int:
        """The byte of a part at which a slab starts."""
        part, shape = self.parts[key], self.step.weight.shape
        if part.shape == shape:
            return span.start * part.dtype.itemsize
        if len(part.shape) < 2:  # It describes the whole tensor.
            return 0
        matrix, row = divmod(span.start // shape[-1], shape[-2])
        if part.shape[-2] != shape[-2]:
            row //= block_height(self.step.kind)
        return (matrix * part.shape[-2] + row) * part.shape[-1] * part.dtype.itemsize

    def recoded(self, slab: Tensor, scale: "TensorScale") -> tuple[dict[str, Array], Error | None]:
        """The slab's share of each part, and its error unless it is copied."""
        step = self.step
        if step.is_copy:
            return self._stored(slab), None
        if isinstance(step.kind, np.dtype):
            result = values(slab, step.kind)
            self._check_range(slab, result)
            return {step.name: result}, measures.estimated(slab, result, self._unit)
        assert isinstance(step.kind, Scheme)
        rows = values(slab, self.float_type).reshape(-1, step.weight.shape[-1])
        try:
            codes = quantize(rows, step.kind, method=self._method, **scale.options())
        except ValidationError as error:
            raise ValidationError(f"cannot quantize {step.name}: {error}") from None
        scales = codes.packed.scale  # MX marks a block with NaN, where other schemes refuse it.
        if scales is not None and step.kind.scale_type is E8M0 and scales.view(np.uint8).max() == _E8M0_NAN:
            raise _not_finite(step)
        return self._stored(codes), measures.estimated(rows, codes, self._unit)

    def _stored(self, tensor: Any) -> dict[str, Array]:
        return {self.step.name: tensor} if isinstance(tensor, np.ndarray) else self._output.stored(self.step, tensor)

    def _check_range(self, slab: Tensor, result: Array) -> None:
        """A weight that became infinite, or was cut short, would break the model."""
        if result.dtype != np.float16 and result.itemsize > 1 and self.float_type != np.float64:
            return
        largest = float((np if hasattr(np, result.dtype.name) else imported("ml_dtypes")).finfo(result.dtype).max)
        if not float(_magnitude(result)) < largest:
            exact = np.abs(values(slab, np.dtype(np.float64)))
            if (worst := exact.max(where=np.isfinite(exact), initial=0)) > largest:
                name = self.step.name
                raise ValidationError(f"{name} holds {worst:.4g}, which overflows {result.dtype}; --skip leaves it")


class TensorScale:
    """The one scale that a group of tensors shares above its blocks' scales, if their scheme has one."""

    def __init__(self, group: Sequence[Recoder]) -> None:
        self._group = [
            each for each in group if getattr(each.step.kind, "tensor_scale", None) and not each.step.is_copy
        ]
        self._magnitudes: list[Future[Any]] = []

    def tasks(self) -> Iterator[Callable[[], None]]:
        """A first pass over the group, which must start before any task that asks for `options`."""
        for recoder in self._group:
            read = recoder.step.weight.reader()
            for span in recoder.spans():
                self._magnitudes.append(Future())
                yield partial(_measure, recoder, read, span, self._magnitudes[-1])

    def options(self) -> dict[str, Any]:
        if not self._group:
            return {}
        largest = max((each.result() for each in self._magnitudes), key=float)
        return {"tensor_scale": _scale_for(self._group[0].step.kind, largest)}


def _measure(recoder: Recoder, read: Reader, span: range, future: Future[Any]) -> None:
    try:
        if not math.isfinite(magnitude := _magnitude(values(read(span), recoder.float_type))):
            raise _not_finite(recoder.step)
    except BaseException as error:
        future.set_exception(error)
        raise
    future.set_result(magnitude)


def _not_finite(step: Step) -> ValidationError:
    return ValidationError(f"cannot quantize {step.name}: it holds NaN or infinity")


def _magnitude(x: Array) -> Any:
    """The largest, in the type of `x`."""
    least, greatest = minmax(x)
    return max(-least[()], greatest[()])


@lru_cache(maxsize=16)
def _scale_for(scheme: Scheme, magnitude: Any) -> float:
    """The tensor scale that `quantize` chooses where this is the largest magnitude."""
    return float(quantize(np.full((1, 256), magnitude), scheme).packed.tensor_scale)


@lru_cache(maxsize=64)
def _stand_in(scheme: Scheme, shape: tuple[int, ...], float_type: np.dtype[Any]) -> QTensor:
    """A tensor with the types and shapes that quantizing would give, in the memory of one row."""
    row = quantize(np.zeros((1, shape[-1]), float_type), scheme)
    codes, scale, zero_point, tensor_scale = row.packed
    scale, zero_point = (x if x is None else np.broadcast_to(x, scheme.scale_shape(shape)) for x in (scale, zero_point))
    codes = np.broadcast_to(codes, (*shape[:-1], codes.shape[-1]))
    return QTensor.from_packed(row.scheme, shape, codes, scale, zero_point, tensor_scale)
