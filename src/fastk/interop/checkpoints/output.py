"""What the containers' writers share: files whose layout is known before any tensor is converted."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fastk.core.arrays import Array
from fastk.core.loading import imported
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor
from fastk.interop.checkpoints.plan import Step
from fastk.interop.checkpoints.weights import Kind, Weight, label


class Part(NamedTuple):
    """One of the arrays as which a tensor is stored."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class FileLayout:
    header: bytes
    #: Where each part starts.
    offsets: dict[str, int]
    size: int


@dataclass
class Layout:
    """All that will be written, by paths inside the destination. A single file has the empty path."""

    files: dict[str, FileLayout]
    copies: dict[str, Path] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    #: What the user should know about the result.
    notes: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        copied = sum(path.stat().st_size for path in self.copies.values())
        return copied + sum(file.size for file in self.files.values()) + sum(map(len, self.texts.values()))


class Output(ABC):
    """A container to write: what its loader takes, and how it stores tensors."""

    fuses = False
    #: How scales are chosen unless the user says.
    method = "minmax"
    #: The type to which quantized weights are decoded on their way.
    float_type: np.dtype[Any] = np.dtype(np.float32)
    #: The type or scheme that was asked for, as this container has it.
    target: Kind

    @abstractmethod
    def why_not(self, name: str, weight: Weight, target: Kind) -> str | None: ...

    def kept(self, weight: Weight) -> Kind:
        if isinstance(weight.kind, np.dtype) and weight.kind in imported("fastk.interop.container").DTYPES.values():
            return weight.kind
        if label(weight.kind) == "complex128":
            raise ValidationError("safetensors has no complex128, so a conversion cannot carry such a tensor")
        return self.float_type if weight.is_real else np.dtype(np.int8)  # The rest are integers of a few bits.

    @abstractmethod
    def stored(self, step: Step, rows: QTensor) -> dict[str, Array]:
        """Views of the arrays that hold rows of a quantized tensor. Any that is no matrix describes all of it."""

    @abstractmethod
    def layout(self, steps: Sequence[Step], parts: Mapping[str, Mapping[str, Part]]) -> Layout:
        """`parts` has those of each step by its name."""


class OpenFile:
    """A file that threads fill in any order. It gets its header last, so that it never looks whole too early."""

    def __init__(self, path: Path, layout: FileLayout) -> None:
        path.touch()  # Not "wb": ext4 makes the close of a file that was truncated wait for the disk.
        self._file, self._layout, self._lock = path.open("r+b"), layout, threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._file as file:
            if error_type is None:
                file.truncate(self._layout.size)
                file.seek(0)
                file.write(self._layout.header)

    def write(self, key: str, offset: int, array: Array) -> None:
        start, data = self._layout.offsets[key] + offset, np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with self._lock:
            self._file.seek(start)
            self._file.write(data.data)
