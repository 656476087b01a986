"""Replacing a file in one step."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fastk.core.status import ValidationError


@contextmanager
def replacing(target: str | os.PathLike[str]) -> Iterator[str]:
    """A temporary path that takes the place of `target` once it is whole and on the disk."""
    path = os.path.realpath(target)
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValidationError(f"path {path} is a directory or a special file; name an ordinary file")
    temporary = os.path.join(os.path.dirname(path), f".fastk-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb"):
            # A writer may make its file private; the result has the mode that `open` would leave.
            mode = os.stat(path if os.path.exists(path) else temporary).st_mode
        yield temporary
        with open(temporary, "r+b") as file:
            os.fsync(file.fileno())
        os.chmod(temporary, mode)
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
