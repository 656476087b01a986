"""Whole models on disk: reading, converting and comparing them.

The modules here need the `files` extra, so they load on first use.

| Modules | Job |
|---|---|
| `disk`, `slabs`, `checkpoint` | Bytes in files; pieces of tensors; a model's tensors by name |
| `container`, `files` | Safetensors, and fastk's own description in it, for `save` and `load` |
| `gguf_reader`, `safetensors_reader` | Reading each, helped by `folders`, `declarations` and `split_weights` |
| `writer`, `gguf_writer`, `safetensors_writer` | Deciding what each tensor becomes, and describing the new files |
| `gguf_presets`, `compressed_tensors`, `layers`, `model_types` | What llama.cpp, transformers and vLLM expect |
| `conversion`, `destinations`, `recoding`, `comparison` | Carrying out `convert` and `compare` |
"""

import errno
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fastk.checkpoints.disk import GGUF, SAFETENSORS, as_path, container_of, reading
from fastk.core.tensors import Tensor
from fastk.system.loading import imported

if TYPE_CHECKING:
    from fastk.checkpoints.checkpoint import Checkpoint
    from fastk.checkpoints.conversion import Report


def open_checkpoint(path: str | os.PathLike[str]) -> "Checkpoint":
    """A lazy mapping over a safetensors file, a Hugging Face folder or a GGUF file. Needs the `files` extra.

    Tensors are read-only views of the memory-mapped files. A quantized weight is one `QTensor` under its original
    name, however the file splits it. A layout that fastk does not know is refused.

    >>> with open_checkpoint("model.gguf") as checkpoint:  # doctest: +SKIP
    ...     up = dequantize(checkpoint["blk.0.ffn_up.weight"])
    """
    checkpoint = open_to_list(path)
    checkpoint.check_readable()
    return checkpoint


def open_to_list(location: str | os.PathLike[str]) -> "Checkpoint":
    """As `open_checkpoint`, but a tensor of an unknown type is refused only when it is read."""
    path = as_path(location)
    could_be_on_hub = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", path.as_posix()) and path.suffix not in (
        GGUF,
        SAFETENSORS,
    )
    if could_be_on_hub and not path.exists():
        advice = f"For a model on the Hugging Face Hub, first run `hf download {path.as_posix()} --local-dir FOLDER`"
        raise FileNotFoundError(errno.ENOENT, f"No such file or folder. {advice}", str(path))
    path.stat()  # Any other missing path raises the system's own error.
    with reading(path):
        if container_of(path) == GGUF or (path.suffix == GGUF and not path.is_dir()):
            checkpoint: Checkpoint = imported(f"{__name__}.gguf_reader").GGUFCheckpoint(path)
        else:
            checkpoint = imported(f"{__name__}.safetensors_reader").SafetensorsCheckpoint(path)
    return checkpoint


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    to: str,
    *,
    method: str | None = None,
    skip: str | Sequence[str] = (),
    block: int | None = None,
    zero_points: bool = False,
    imatrix: str | os.PathLike[str] | None = None,
    types: Mapping[str, str] | None = None,
    pure: bool = False,
    force: bool = False,
    unchecked: bool = False,
) -> "Report":
    """Write a Hugging Face folder, a safetensors file or a GGUF file in another precision, as `fastk convert` does.

    The options are those of the command, and `types` maps each pattern of `--type` to its type. Nothing is printed.
    The result has the new model's `size` in bytes, its mean `bits` for each weight, the relative RMS `errors` of the
    changed tensors, the reason why each other one was `left`, and the command's `notes`. Needs the `files` extra.

    >>> convert("model.gguf", "small.gguf", "q4_k_m", types={"token_embd": "q8_0"}).bits  # doctest: +SKIP
    4.91
    """
    module, patterns = imported(f"{__name__}.conversion"), [skip] if isinstance(skip, str) else skip
    importance = None if imatrix is None else as_path(imatrix)
    request = module.Request(to, method, patterns, block, zero_points, importance, types or {}, pure, force, unchecked)
    with open_checkpoint(source) as checkpoint:
        report: Report = module.Conversion(checkpoint, as_path(destination), request).run()
    return report


def save(path: str | os.PathLike[str], tensors: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> None:
    """Write `tensors`, a mapping from names to arrays, `QTensor`s and `CustomTensor`s, to a safetensors file.

    The file is replaced in one step: a reader, or a crash, finds the whole old file or the whole new one. `metadata`
    is text for other programs. If it is left out and `tensors` came from `load`, the metadata of that file is kept.
    Needs the `files` extra.

    >>> save("weights.safetensors", {"bias": np.zeros(3)})  # doctest: +SKIP
    """
    imported(f"{__name__}.files").save(path, tensors, metadata)


def load(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The tensors of a safetensors file by name, whether `save` or another program wrote it.

    The dict also has the file's `metadata` as an attribute. A format of your own must be registered first. Nothing
    in the file is executed. Needs the `files` extra.

    >>> load("weights.safetensors")  # doctest: +SKIP
    {'bias': array([0., 0., 0.])}
    """
    tensors: dict[str, Tensor] = imported(f"{__name__}.files").load(path)
    return tensors
