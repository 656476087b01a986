"""Replacing a file or a folder in one step.

A result is made in a hidden folder beside its target. The writer holds a lock for as long as it lives, so the next
writer in that place can tell what a killed one left. It puts back a folder that was moved aside, and clears the rest.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fastk.core.status import ValidationError

_LEFTOVER = re.compile(r"(\.fastk-[0-9a-f]{16})\.(?:tmp|lock)")
#: In a workspace: the result, and the folder that holds what it replaces, under its own name.
_NEW, _REPLACED = "new", "replaced"


@contextmanager
def replacing(target: str | os.PathLike[str], *, durable: bool = True) -> Iterator[str]:
    """A temporary path that takes the place of `target` once it is whole and, if `durable`, on the disk."""
    path = Path(os.path.realpath(target))
    if path.exists() and not path.is_file():
        raise ValidationError(f"path {path} is a directory or a special file; name an ordinary file")
    with _workspace(path) as workspace:
        new = workspace / _NEW
        new.touch()
        # Some libraries make the file private as they write it. The result gets the mode that `open` would leave.
        mode = (path if path.exists() else new).stat().st_mode
        yield str(new)
        if durable:
            _flush(new)
        new.chmod(mode)
        new.replace(path)


@contextmanager
def replacing_folder(target: str | os.PathLike[str], *, durable: bool = True) -> Iterator[Path]:
    """An empty folder that takes the place of `target` once its files are whole and, if `durable`, on the disk."""
    path = Path(os.path.realpath(target))
    with _workspace(path) as workspace:
        new = workspace / _NEW
        new.mkdir()
        yield new
        if durable:
            for file in filter(Path.is_file, new.rglob("*")):
                _flush(file)
        # A folder cannot be replaced in one step. If the second does not happen, `_restore` undoes the first.
        (workspace / _REPLACED).mkdir()
        with suppress(FileNotFoundError):
            path.rename(workspace / _REPLACED / path.name)
        new.rename(path)


@contextmanager
def _workspace(target: Path) -> Iterator[Path]:
    """A new hidden folder beside `target`, which is locked while in use and removed afterwards."""
    target.parent.stat()  # Raises if the folder is missing, which `FileLock` would silently create.
    recover(target)
    with _owning(target.with_name(f".fastk-{os.urandom(8).hex()}"), wait=True) as workspace:
        workspace.mkdir()
        yield workspace


def recover(target: Path) -> None:
    """Undo and remove the work beside `target` of writers that have died."""
    target = Path(os.path.realpath(target))
    try:
        names = os.listdir(target.parent)
    except OSError:  # The folder may be yet to be made, or allow writing but not listing.
        return
    for stem in {match[1] for match in map(_LEFTOVER.fullmatch, names) if match}:
        # Locking raises TimeoutError for a living writer's workspace, and PermissionError for another user's.
        with suppress(OSError), _owning(target.with_name(stem), wait=False):
            pass


@contextmanager
def _owning(stem: Path, *, wait: bool) -> Iterator[Path]:
    """Lock a workspace, and remove it afterwards."""
    # These are imported here to keep them out of `import fastk`.
    import shutil

    from filelock import FileLock

    workspace, lock = stem.with_suffix(".tmp"), stem.with_suffix(".lock")
    with FileLock(lock, blocking=wait):
        try:
            yield workspace
        finally:
            if _restore(workspace):
                shutil.rmtree(workspace, ignore_errors=True)
                workspace.unlink(missing_ok=True)
            with suppress(OSError):  # Windows cannot remove an open file. There filelock removes it on release.
                lock.unlink()


def _restore(workspace: Path) -> bool:
    """Put back a folder that was moved aside but not replaced, and tell whether nothing is left worth keeping."""
    if not (workspace / _NEW).exists():
        return True
    for old in (workspace / _REPLACED).glob("*"):
        if os.path.lexists(home := workspace.with_name(old.name)):
            return False
        old.rename(home)
    return not (workspace / "old").exists()  # Earlier versions moved a folder there, and did not record its name.


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
