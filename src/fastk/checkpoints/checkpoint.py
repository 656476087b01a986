"""`Checkpoint`, and the memory-mapped files behind it."""

import math
import mmap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from fastk.checkpoints.weights import Weight
from fastk.core.arrays import Array
from fastk.core.status import ValidationError
from fastk.core.tensors import Tensor


class MappedFile:
    """A read-only file in memory. The map lives as long as any array that views it."""

    def __init__(self, path: Path) -> None:
        if not path.is_file() or not path.stat().st_size:
            raise ValidationError(f"{path.name} is missing, empty or not an ordinary file")
        self.path = path
        with path.open("rb") as file:
            self.bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def array(self, name: str, offset: int, dtype: npt.DTypeLike, shape: Sequence[int]) -> Array:
        if offset + math.prod(shape) * np.dtype(dtype).itemsize > len(self.bytes):
            raise ValidationError(f"{self.path.name} is truncated or damaged: it ends before {name} does")
        try:
            return np.frombuffer(self.bytes, dtype, math.prod(shape), offset).reshape(shape)
        except (ValueError, OverflowError) as error:
            raise ValidationError(f"{name} does not make an array of shape {tuple(shape)} ({error})") from None


class Checkpoint(Mapping[str, Tensor]):
    """The tensors of a model by name. Those that were taken out stay valid after it is closed."""

    is_gguf = False
    #: The folder, unless a single file was named.
    folder: Path | None = None
    #: Whether a configuration declares a quantization.
    is_declared_quantized = False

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

    def release_pages(self) -> None:
        """Give back the resident pages of the files. Any that are touched again come from the system's cache."""
        if hasattr(mmap, "MADV_DONTNEED"):
            for file in self.files:
                file.bytes.madvise(mmap.MADV_DONTNEED)
