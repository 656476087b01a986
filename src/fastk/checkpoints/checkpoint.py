"""`Checkpoint`, and the `Weight`s in it: tensors in files, which can be read a slab at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from fastk.checkpoints.disk import MappedFile, reading
from fastk.checkpoints.slabs import SlabReader
from fastk.core.data_type import DataType, Format
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor, Tensor
from fastk.ops.casts import cast
from fastk.ops.conversions import dequantize
from fastk.quantization.schemes.scheme import Scheme

#: How a tensor is stored: in a plain type, a scheme, codes with a `QuantizationInfo`, or a number format. A string
#: names a type that fastk can list but not read.
Storage: TypeAlias = np.dtype[Any] | Scheme | DataType | Format | str

#: The wide float types by name. They are not dtypes, since ml_dtypes is slow to import and GGUF seldom needs it.
FLOATS = {str(each): each for each in (DataType.BF16, DataType.F16, DataType.F32, DataType.F64)}


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    storage: Storage
    #: The bytes that it takes in its file, with its scales.
    nbytes: int
    #: Makes the tensor. For a few layouts that takes a copy, so it is put off until the tensor is needed.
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
    def is_real(self) -> bool:
        """Whether it holds floats, or codes that stand for them."""
        return not isinstance(self.storage, np.dtype) or "float" in self.storage.name

    @property
    def is_float(self) -> bool:
        """Whether it holds floats of 16 bits or more."""
        return str(self.storage) in FLOATS

    @property
    def unit(self) -> int:
        """Spans must start at multiples of this many elements."""
        if isinstance(self.storage, DataType) and isinstance(tensor := self.tensor(), QTensor):
            return unit(self.storage, self.shape) * (tensor.quantization.block_size or 1)
        return unit(self.storage, self.shape)

    def has(self, storage: Storage) -> bool:
        """Whether it can be copied as `storage`. The rule by which its scales were chosen does not matter."""
        return type(self.storage) is type(storage) and _on_disk(self.storage) == _on_disk(storage)

    def reader(self) -> SlabReader:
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

    def reader(self) -> SlabReader:
        tensor = self.tensor()

        def read(span: range) -> Tensor:
            *expert, rows = _rows(self.shape, span)
            columns = dequantize(tensor[*expert, :, rows])
            return cast(columns.T, np.float32, out=np.empty(columns.shape[::-1], np.float32))

        return read


def _rows(shape: tuple[int, ...], span: range) -> tuple[Any, ...]:
    """The index of a span of whole rows in one matrix."""
    matrix, start = divmod(span.start // shape[-1], shape[-2])
    return *map(int, np.unravel_index(matrix, shape[:-2])), slice(start, start + len(span) // shape[-1])


def _on_disk(storage: Storage) -> object:
    """What a loader has to know of a storage. Wide scales may have any type, and a tensor scale may be inverted."""
    if not isinstance(storage, Scheme) or storage.is_interleaved:
        return storage
    narrow_scale = storage.scale_type if storage.scale_type and storage.scale_type.bits == 8 else None
    return storage.code_type, storage.block_shape, storage.zero_point, bool(storage.tensor_scale), narrow_scale


def unit(storage: Storage, shape: tuple[int, ...]) -> int:
    """The fewest elements that can be converted on their own: one plain element, or the whole rows of one block."""
    if isinstance(storage, np.dtype) or not shape:
        return 1
    return shape[-1] * block_height(storage)


def block_height(storage: Storage) -> int:
    block = getattr(storage, "block_shape", None)
    return int(block[0]) if isinstance(block, tuple) and len(block) == 2 else 1


class Checkpoint(Mapping[str, Tensor]):
    """The tensors of a model by name. Those that were taken out stay valid after it is closed."""

    is_gguf = False
    #: The tensors that mean nothing once the weights have another type, such as the scales of activations.
    of_old_quantization: Set[str] = frozenset()
    #: The folder, unless a single file was named.
    folder: Path | None = None

    def __init__(
        self, path: Path, files: Sequence[MappedFile], weights: dict[str, Weight], metadata: Mapping[str, Any]
    ) -> None:
        self.path = path
        self.files = list(files)
        self.weights = weights
        #: The text pairs of a safetensors header, or the values of a GGUF header.
        self.metadata = metadata
        self._closed = False

    def __getitem__(self, name: str) -> Tensor:
        if self._closed:
            raise ValidationError(f"the checkpoint {self.path} is closed")
        return self.weights[name].tensor()

    def __contains__(self, name: object) -> bool:
        return name in self.weights

    def __iter__(self) -> Iterator[str]:
        return iter(self.weights)

    def __len__(self) -> int:
        return len(self.weights)

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self)} tensors in {self.path}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed, self.files, self.weights = True, [], {}

    def check_readable(self) -> None:
        """Refuse a checkpoint that has a tensor of a type which fastk can only list."""
        with reading(self.path):
            for weight in self.weights.values():
                if isinstance(weight.storage, str):
                    weight.tensor()
