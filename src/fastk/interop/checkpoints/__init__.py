"""Whole models on disk: reading, converting and comparing them. The modules here load on first use."""

import os
from typing import TYPE_CHECKING

from fastk.core.loading import imported

if TYPE_CHECKING:
    from fastk.interop.checkpoints.checkpoint import Checkpoint


def open_checkpoint(path: str | os.PathLike[str]) -> "Checkpoint":
    """A lazy mapping over a safetensors file, a Hugging Face folder or a GGUF file. Needs the `files` extra.

    Tensors are read-only views of the memory-mapped files. A quantized weight is one `QTensor` under its original
    name, however the file splits it. A layout that fastk does not know is refused.

    >>> with open_checkpoint("model.gguf") as checkpoint:  # doctest: +SKIP
    ...     up = dequantize(checkpoint["blk.0.ffn_up.weight"])
    """
    checkpoint: Checkpoint = imported("fastk.interop.checkpoints.opening").opened(path)
    return checkpoint
