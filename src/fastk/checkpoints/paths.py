"""Reading an argument that names a file."""

import os

from fastk.core.status import ValidationError


def as_path(path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise ValidationError(f"path is a {type(path).__name__}; use a string or a pathlib.Path")
    return os.fsdecode(path)
