"""PyTorch, Dask and files. The modules here import their optional packages, so they load on first use."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fastk.core.loading import LazyModule
from fastk.core.tensors import Tensor

if TYPE_CHECKING:
    from fastk.interop import files as _files
    from fastk.interop import torch_tensors as _torch
else:
    _files, _torch = LazyModule("fastk.interop.files"), LazyModule("fastk.interop.torch_tensors")


def from_torch(tensor: Any) -> Tensor:
    """A CPU torch tensor as an array, or as a `QTensor` if it is quantized. Needs the `torch` extra.

    The result shares the tensor's memory, unless that holds packed 4-bit codes or a pending negation
    or conjugation. bfloat16 and float8 become `ml_dtypes` arrays.

    >>> from_torch(torch.ones(2, dtype=torch.bfloat16))  # doctest: +SKIP
    array([1, 1], dtype=bfloat16)
    """
    return _torch.from_torch(tensor)


def to_torch(x: Any) -> Any:
    """An array or `QTensor` as a torch tensor. Needs the `torch` extra.

    An array's memory is shared where torch can describe it: writable, aligned, in native byte order
    and without negative strides. A `QTensor` is copied into a `quint4x2`, `quint8`, `qint8` or `qint32`
    tensor. Other 2 and 4-bit integers widen to 8 bits.

    >>> to_torch(np.arange(3, dtype=np.uint8))  # doctest: +SKIP
    tensor([0, 1, 2], dtype=torch.uint8)
    """
    return _torch.to_torch(x)


def save(path: str | os.PathLike[str], tensors: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> None:
    """Write `tensors`, a mapping from names to arrays, `QTensor`s and `CustomTensor`s, to a safetensors file.

    The file is replaced in one step: a reader, or a crash, finds the whole old file or the whole new one. `metadata`
    is text for other programs. If it is left out and `tensors` came from `load`, the metadata of that file is kept.
    Needs the `files` extra.

    >>> save("weights.safetensors", {"bias": np.zeros(3)})  # doctest: +SKIP
    """
    _files.save(path, tensors, metadata)


def load(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The tensors of a safetensors file by name, whether `save` or another program wrote it.

    The dict also has the file's `metadata` as an attribute. A format of your own must be registered first. Nothing
    in the file is executed. Needs the `files` extra.

    >>> load("weights.safetensors")  # doctest: +SKIP
    {'bias': array([0., 0., 0.])}
    """
    return _files.load(path)
