"""What the writers of all containers share.

A writer describes its files completely before any tensor is converted, so that threads can fill them in any order.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fastk.checkpoints.weights import Storage, Weight
from fastk.core.arrays import Array
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor
from fastk.quantization.schemes.named import get_scheme
from fastk.quantization.schemes.scheme import Scheme
from fastk.system.loading import imported

#: The schemes whose loaders take several sizes of block, and those sizes.
SCHEMES_WITH_ANY_BLOCK, BLOCKS = ("int4", "fp8_block"), (128, 64, 32)


@dataclass(frozen=True)
class Decision:
    """One tensor of the source, and the type or scheme in which it is written."""

    name: str
    weight: Weight
    storage: Storage
    #: Why the tensor is left and does not get the target's storage, if it is.
    reason: str | None = None

    @property
    def is_copy(self) -> bool:
        return self.weight.has(self.storage)


class ArraySpec(NamedTuple):
    """The type and shape of one of the arrays that will hold a tensor, such as its codes or its scales."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class TensorFile:
    header: bytes
    #: The first byte of each array, by its name.
    offsets: dict[str, int]
    size: int


@dataclass
class Contents:
    """All that will be written, by its path inside the destination. The path of a single file is empty."""

    files: dict[str, TensorFile]
    copies: dict[str, Path] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    #: What the user should know about the result.
    notes: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        copied = sum(path.stat().st_size for path in self.copies.values())
        return copied + sum(file.size for file in self.files.values()) + sum(map(len, self.texts.values()))


class Writer(ABC):
    """A container to write: what its loader takes, and how it stores tensors."""

    #: Whether layers that a server fuses must be treated alike.
    minds_fusion = False
    #: How scales are chosen by default.
    method = "minmax"
    #: The type to which a quantized source is decoded before it is quantized again or left.
    float_type: np.dtype[Any] = np.dtype(np.float32)
    #: The type or scheme that was asked for, as this container has it.
    target: Storage

    @abstractmethod
    def why_left(self, name: str, weight: Weight) -> str | None:
        """The reason why the container's loader cannot take this tensor in the target's storage, if there is one."""

    def kept(self, weight: Weight) -> Storage:
        """The storage of a tensor that is left. By default that is one of safetensors' plain types."""
        if (
            isinstance(weight.storage, np.dtype)
            and weight.storage in imported("fastk.checkpoints.container").DTYPES.values()
        ):
            return weight.storage
        if str(weight.storage) == "complex128":
            raise ValidationError("safetensors has no complex128, so a conversion cannot carry such a tensor")
        return self.float_type if weight.is_real else np.dtype(np.int8)  # The rest are integers of a few bits.

    @abstractmethod
    def stored(self, decision: Decision, rows: QTensor) -> dict[str, Array]:
        """The arrays that hold some rows of a quantized tensor, by their names in the file.

        An array of fewer than two axes, such as a tensor scale, describes the whole tensor and not only these rows.
        """

    @abstractmethod
    def contents(self, decisions: Sequence[Decision], specs: Mapping[str, Mapping[str, ArraySpec]]) -> Contents:
        """The files to write. `specs` has the arrays of each tensor, by the tensor's name and then by their own."""


def why_ragged(weight: Weight, block: int, remedy: str = "") -> str | None:
    """The reason to leave a weight whose last block would be ragged, or `None` if the block divides its rows."""
    width = weight.shape[-1]
    return f"width {width} is no multiple of {block}{remedy}" if width % block else None


def named_scheme(name: str, block: int | None) -> Scheme:
    """The scheme of this name, with the block that --block asked for."""
    scheme = get_scheme(name)
    return scheme.replace(block_shape=(block,) * len(scheme.block_shape), name=name) if block else scheme


class OpenFile:
    """A file that threads fill in any order. It gets its header last, so that it never looks whole too early."""

    def __init__(self, path: Path, described: TensorFile) -> None:
        path.touch()  # Not "wb": ext4 makes the close of a file that was truncated wait for the disk.
        self._file, self._described, self._lock = path.open("r+b"), described, threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._file as file:
            if error_type is None:
                file.truncate(self._described.size)
                file.seek(0)
                file.write(self._described.header)

    def write(self, key: str, offset: int, array: Array) -> None:
        start, data = self._described.offsets[key] + offset, np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with self._lock:
            self._file.seek(start)
            self._file.write(data.data)
