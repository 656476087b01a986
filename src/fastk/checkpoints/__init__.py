"""Whole models on disk: reading, converting and comparing them. The modules here load on first use."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fastk.core.tensors import Tensor
from fastk.system.loading import LazyModule, imported

if TYPE_CHECKING:
    from fastk.checkpoints import files as _files
    from fastk.checkpoints.checkpoint import Checkpoint
else:
    _files = LazyModule("fastk.checkpoints.files")


def open_checkpoint(path: str | os.PathLike[str]) -> "Checkpoint":
    """A lazy mapping over a safetensors file, a Hugging Face folder or a GGUF file. Needs the `files` extra.

    Tensors are read-only views of the memory-mapped files. A quantized weight is one `QTensor` under its original
    name, however the file splits it. A layout that fastk does not know is refused.

    >>> with open_checkpoint("model.gguf") as checkpoint:  # doctest: +SKIP
    ...     up = dequantize(checkpoint["blk.0.ffn_up.weight"])
    """
    checkpoint: Checkpoint = imported("fastk.checkpoints.opening").opened(path)
    return checkpoint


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
