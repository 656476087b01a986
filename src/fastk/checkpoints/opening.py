"""Telling which container a path holds."""

import os
from pathlib import Path

from fastk.checkpoints.checkpoint import Checkpoint
from fastk.checkpoints.paths import as_path
from fastk.core.status import ValidationError
from fastk.system.loading import imported


def opened(location: str | os.PathLike[str]) -> Checkpoint:
    path = Path(as_path(location))
    path.stat()  # A missing path raises the system's own error.
    try:
        if _is_gguf(path):
            checkpoint: Checkpoint = imported(f"{__package__}.gguf_reader").GGUFCheckpoint(path)
        else:
            checkpoint = imported(f"{__package__}.safetensors_reader").SafetensorsCheckpoint(path)
        return checkpoint
    except ValidationError as error:
        raise ValidationError(f"cannot read {path}: {error}") from None


def _is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ValidationError("it is a Git LFS pointer, not the weights; run `git lfs pull`")
    return start.startswith(b"GGUF") or path.suffix == ".gguf"
