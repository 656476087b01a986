"""The code cache: entries on disk, and the keys that name them.

An entry is a file that starts with a checksum of its key and content. Whatever goes wrong with the disk, the entry
only counts as missing.
"""

import dataclasses
import hashlib
import operator
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType

from fastk.system.loading import IMPORTED_AT, imported

#: The most bytes of all entries.
LIMIT = 128 << 20
#: Each subfolder has an equal share of the limit, so that a writer has to list only one.
_SUBFOLDERS = 64
_DISK_BLOCK = 4096
#: An entry, or what a killed writer left of one. No other file is ever removed.
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.code(\.[0-9a-f]{16})?")
_PACKAGE = Path(__file__).parents[2]
#: Types whose `repr` says all.
_PLAIN = {type(None), type(...), bool, int, float, complex, str, bytes, range, operator.attrgetter}


def _spelled(value: object) -> str:
    """Text that says all there is to `value`, given fastk's source, and is the same in every process."""
    if type(value) in _PLAIN:
        return repr(value)
    if isinstance(value, tuple | list):
        return f"{type(value).__name__}({','.join(map(_spelled, value))})"
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, type) and value.__module__.startswith("fastk."):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, FunctionType):
        if not value.__module__.startswith("fastk."):  # What it reads and calls is unknown, so it equals nothing.
            return os.urandom(16).hex()
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = value.__defaults__, [*(value.__kwdefaults__ or {}).items()]
        return _spelled((value.__module__, value.__code__, captured, defaults))
    if isinstance(value, CodeType):  # A name would not do, since lambdas share theirs.
        return _spelled((value.co_qualname, value.co_code.hex(), value.co_names, value.co_consts))
    if isinstance(value, frozenset):
        return f"frozenset({sorted(map(_spelled, value))})"
    if isinstance(value, BuiltinFunctionType) and value.__module__ in ("_operator", "math"):
        return repr(value)
    if isinstance(value, partial):
        return _spelled((value.func, value.args, [*value.keywords.items()]))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _spelled((type(value), [getattr(value, field.name) for field in dataclasses.fields(value)]))
    raise TypeError(
        f"{value!r} cannot select code, since another process could not tell it from others. Use numbers, text, "
        "tuples, dataclasses and functions, or pass it to the code as data."
    )


def key_of(*parts: object) -> str:
    return hashlib.sha256(_spelled(parts).encode()).hexdigest()


def _source_files(folder: str | Path = _PACKAGE) -> Iterator[os.DirEntry[str]]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            yield entry
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _source_files(entry.path)


def source_is_unchanged() -> bool:
    """Whether the files are still those that were imported. An upgrade may replace them under a running program."""
    try:
        changes = [max(each.stat().st_mtime, each.stat().st_ctime) for each in _source_files()]
    except OSError:
        return False
    now = time.time()
    return bool(changes) and not any(IMPORTED_AT <= change <= now for change in changes)


@cache
def source_digest() -> str:
    """The hash of fastk's source. If that cannot be known, it is one that no other process has."""
    digest = hashlib.sha256()
    with suppress(OSError):
        for entry in _source_files():
            with open(entry, "rb", buffering=0) as file:
                digest.update(entry.name.encode() + file.read())
    return digest.hexdigest() if source_is_unchanged() else os.urandom(32).hex()


@cache
def folder() -> Path | None:
    """Where the entries lie, or `None` if the cache is turned off."""
    given = os.environ.get("FASTK_CACHE_DIR")
    if given is None:
        return Path(imported("platformdirs").user_cache_dir("fastk"))
    return Path(os.path.abspath(os.path.expanduser(given))) if given else None


def _others_may_write(status: os.stat_result) -> bool:
    if os.name != "posix":  # Windows' access lists do not show in the mode.
        return False
    return status.st_uid not in (0, os.geteuid()) or bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def is_shared(path: Path) -> bool:
    """Whether another user could put code into this folder."""
    return os.path.exists(path) and _others_may_write(path.stat())


def _path(key: str) -> Path:
    """Raises `OSError` if the cache cannot be used."""
    if (root := folder()) is not None:
        subfolder = root / f"{int(key[:2], 16) % _SUBFOLDERS:02x}"
        if not is_shared(root) and not is_shared(subfolder):
            return subfolder / f"{key}.code"
    raise PermissionError


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> bytes | None:
    with suppress(OSError), (path := _path(key)).open("rb") as file:
        checksum, content = file.read(32), file.read(LIMIT)
        if checksum == _checksum(key, content) and not _others_may_write(os.fstat(file.fileno())):
            with suppress(OSError):
                os.utime(path)  # The entries that were used last are kept longest.
            return content
    return None


def write(key: str, content: bytes) -> None:
    with suppress(OSError):
        path = _path(key)
        for each in path.parents[1], path.parent:
            each.mkdir(0o755, parents=True, exist_ok=True)
        temporary = path.with_name(f"{path.name}.{os.urandom(8).hex()}")
        try:
            with open(temporary, "xb", opener=partial(os.open, mode=0o644)) as file:
                file.write(_checksum(key, content) + content)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
        _trim(path.parent)


def _entries(subfolder: Path) -> Iterator[tuple[float, int, str]]:
    """The time of last use, the bytes on the disk and the path of each."""
    with suppress(OSError):
        for entry in list(os.scandir(subfolder)):
            if _OWN_FILE.fullmatch(entry.name):
                with suppress(FileNotFoundError):  # Another process may just have removed it.
                    yield entry.stat().st_mtime, entry.stat().st_size + _DISK_BLOCK - 1 & -_DISK_BLOCK, entry.path


def _trim(subfolder: Path) -> None:
    room = LIMIT // _SUBFOLDERS
    for _, size, path in sorted(_entries(subfolder), reverse=True):
        room -= size
        if room < 0:
            Path(path).unlink(missing_ok=True)


def size(root: Path) -> int:
    return sum(size for number in range(_SUBFOLDERS) for _, size, _ in _entries(root / f"{number:02x}"))
