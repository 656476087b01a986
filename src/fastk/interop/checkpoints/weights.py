"""A tensor in a file, which can be read a slab at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fastk.core.arrays import Array
from fastk.core.data_type import DataType, Format
from fastk.core.tensors import QTensor, Tensor
from fastk.formats.schemes.scheme import Scheme
from fastk.ops.casts import cast
from fastk.ops.conversions import dequantize

#: How a tensor is stored: in a plain type, a scheme, codes with a `QuantizationInfo`, or a number format.
Kind: TypeAlias = np.dtype[Any] | Scheme | DataType | Format
#: Reads the elements in a range of C order.
Reader: TypeAlias = Callable[[range], Tensor]

#: No dtypes, because ml_dtypes is slow to import, and most GGUF files do without it.
FLOATS = {str(each): each for each in (DataType.BF16, DataType.F16, DataType.F32, DataType.F64)}
#: A slab of this many elements stays in the cache, and hides the cost of the calls.
SLAB = 1 << 21


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    kind: Kind
    #: The bytes that it takes in its file, with its scales.
    nbytes: int
    tensor: Callable[[], Tensor]

    @staticmethod
    def of(tensor: Tensor) -> "Weight":
        if isinstance(tensor, np.ndarray):
            return Weight(tensor.shape, tensor.dtype, tensor.nbytes, lambda: tensor)
        return Weight(tensor.shape, getattr(tensor, "scheme", None) or tensor.data_type, tensor.nbytes, lambda: tensor)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_plain(self) -> bool:
        return isinstance(self.kind, np.dtype)

    @property
    def is_real(self) -> bool:
        """Whether it holds floats, or codes that stand for them."""
        return not isinstance(self.kind, np.dtype) or "float" in self.kind.name

    @property
    def unit(self) -> int:
        """The elements that are read together."""
        if isinstance(self.kind, DataType) and isinstance(tensor := self.tensor(), QTensor):
            return unit(self.kind, self.shape) * (tensor.quantization.block_size or 1)
        return unit(self.kind, self.shape)

    def has(self, kind: Kind) -> bool:
        """Whether its codes and scales are as good as they are for `kind`, by whatever rule they were chosen."""
        return type(self.kind) is type(kind) and _storage(self.kind) == _storage(kind)

    def reader(self) -> Reader:
        tensor = self.tensor()
        if isinstance(tensor, np.ndarray):
            flat = tensor.reshape(-1)
            return lambda span: flat[span.start : span.stop]
        return lambda span: tensor[_rows(self.shape, span)] if len(self.shape) > 1 else tensor


class TransposedWeight(Weight):
    """MXFP4 experts, whose `tensor` has its last two axes swapped so that blocks lie along the last."""

    @property
    def unit(self) -> int:
        return 32 * self.shape[-1]

    def reader(self) -> Reader:
        tensor = self.tensor()

        def read(span: range) -> Tensor:
            *expert, rows = _rows(self.shape, span)
            columns = dequantize(tensor[*expert, :, rows])
            transposed: Array = cast(columns.T, np.float32, out=np.empty(columns.shape[::-1], np.float32))
            return transposed

        return read


def _rows(shape: tuple[int, ...], span: range) -> tuple[Any, ...]:
    """The index of a span of whole rows in one matrix."""
    matrix, start = divmod(span.start // shape[-1], shape[-2])
    return *map(int, np.unravel_index(matrix, shape[:-2])), slice(start, start + len(span) // shape[-1])


def _storage(kind: Kind) -> object:
    if not isinstance(kind, Scheme) or kind.is_interleaved:
        return kind
    narrow_scale = kind.scale_type if kind.scale_type and kind.scale_type.bits == 8 else None
    return kind.code_type, kind.block_shape, kind.zero_point, bool(kind.tensor_scale), narrow_scale


def unit(kind: Kind, shape: tuple[int, ...]) -> int:
    """The fewest elements that stand alone: one float, or the rows of one block."""
    if isinstance(kind, np.dtype) or not shape:
        return 1
    return shape[-1] * block_height(kind)


def block_height(kind: Kind) -> int:
    block = getattr(kind, "block_shape", None)
    return int(block[0]) if isinstance(block, tuple) and len(block) == 2 else 1


def spans(shape: tuple[int, ...], unit: int) -> Iterator[range]:
    """Slabs of whole units. One of rows stays inside its matrix."""
    size = math.prod(shape)
    if size:
        is_by_rows = bool(shape) and unit >= shape[-1]
        matrix = math.prod(shape[-2:]) if is_by_rows else size
        step = max(SLAB // unit, 1) * unit
        for first in range(0, size, matrix):
            for start in range(first, first + matrix, step):
                yield range(start, min(start + step, first + matrix))


def values(slab: Tensor, dtype: np.dtype[Any]) -> Array:
    """A slab's real values in a float type, along one axis."""
    if not isinstance(slab, np.ndarray) or slab.dtype != dtype:
        slab = dequantize(slab, dtype) if isinstance(slab, QTensor) else cast(slab, dtype)
    return np.reshape(slab, -1)


def label(kind: Kind) -> str:
    return str(kind)
