"""Files as bytes: telling their container, mapping them to read, and filling them in any order to write."""

import math
import mmap
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt

from fastk.core.arrays import Array
from fastk.core.status import ValidationError

GGUF, SAFETENSORS = ".gguf", ".safetensors"


def as_path(path: object) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise ValidationError(f"path is a {type(path).__name__}; use a string or a pathlib.Path")
    return Path(os.fsdecode(path))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Put the path into any refusal."""
    try:
        yield
    except ValidationError as error:
        raise ValidationError(f"cannot read {path}: {error}") from None


def container_of(path: Path) -> str | None:
    """`GGUF` or `SAFETENSORS` if the path is a file that starts like one."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(9)
    # Safetensors starts with the length of a JSON object, in 8 bytes of which the last four are always zero.
    return GGUF if start.startswith(b"GGUF") else SAFETENSORS if start.endswith(b"\0\0\0\0{") else None


class MappedFile:
    """A read-only file in memory. The map lives as long as any array that views it."""

    def __init__(self, path: Path) -> None:
        if not path.is_file() or not path.stat().st_size:
            raise ValidationError(f"{path.name} is missing, empty or not an ordinary file")
        self.path = path
        with path.open("rb") as file:
            self.bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if self.bytes[:64].startswith(b"version https://git-lfs"):
            raise ValidationError(f"{path.name} is a Git LFS pointer, not the weights; run `git lfs pull`")

    def array(self, name: str, offset: int, dtype: npt.DTypeLike, shape: Sequence[int]) -> Array:
        if offset + math.prod(shape) * np.dtype(dtype).itemsize > len(self.bytes):
            raise ValidationError(f"{self.path.name} is truncated or damaged: it ends before {name} does")
        try:
            return np.frombuffer(self.bytes, dtype, math.prod(shape), offset).reshape(shape)
        except (ValueError, OverflowError) as error:
            raise ValidationError(f"{name} does not make an array of shape {tuple(shape)} ({error})") from None

    def release_pages(self) -> None:
        """Give back the resident pages. Any that are touched again come from the system's cache."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.bytes.madvise(mmap.MADV_DONTNEED)


class TensorFile(NamedTuple):
    """A file that is yet to be written."""

    header: bytes
    #: The first byte of each array, by its name.
    offsets: dict[str, int]
    size: int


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
        """Write `array` at the byte `offset` of the file's array `key`."""
        start, data = self._described.offsets[key] + offset, np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with self._lock:
            self._file.seek(start)
            self._file.write(data.data)
