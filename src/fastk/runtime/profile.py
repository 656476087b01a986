"""Where threads and non-temporal stores start to pay: measured by the tuner, or else defaults."""

import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from fastk.core.status import ValidationError
from fastk.core.thresholds import FITTED
from fastk.runtime import threads
from fastk.system.atomic import replacing
from fastk.system.cpu_info import CPUInfo
from fastk.system.loading import imported

VERSION = 1
_MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Settings:
    """The measurements for one CPU, thread count and threading layer, by kernel family."""

    #: The least estimated work for a thread, in nanoseconds.
    thread_cost: Mapping[str, float] = field(default_factory=dict)
    #: The bytes of all operands from which results bypass the cache.
    streaming_bytes: Mapping[str, float] = field(default_factory=dict)


_DEFAULTS = Settings()
_override: Settings | None = None


def path() -> Path:
    return Path(os.environ.get("FASTK_PROFILE") or imported("platformdirs").user_config_path("fastk") / "profile.json")


def key(thread_count: int) -> str:
    layer = threads.threading_layer() if thread_count > 1 else "serial"
    return f"{CPUInfo.get().model} | {thread_count} | {layer}"


def parsed(content: bytes) -> dict[str, Settings]:
    """The settings of a profile file by key. Raises `ValueError` for anything else."""
    try:
        document = json.loads(content)
        if document["version"] != VERSION:
            raise ValueError(f"its version is {document['version']!r}, and this fastk reads {VERSION}")
        return {
            name: Settings(_amounts(entry["thread_cost"]), _amounts(entry["streaming_bytes"]))
            for name, entry in document["machines"].items()
        }
    except (TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"it is not a fastk profile: {error!r}") from None


def _amounts(values: Any) -> dict[str, float]:
    if not all(type(value) in (int, float) and 1 <= value < math.inf for value in values.values()):
        raise ValueError("it holds a size that is not a positive number")
    return {family: float(value) for family, value in values.items()}


def read(file: Path) -> dict[str, Settings]:
    with file.open("rb") as stream:
        return parsed(stream.read(_MAX_FILE_BYTES))


def to_keep() -> dict[str, Any]:
    """The file's whole document, to which an entry can be added. A file that fastk cannot read is never replaced."""
    try:
        with path().open("rb") as stream:
            content = stream.read(_MAX_FILE_BYTES)
        if content.strip():
            parsed(content)
            return dict(json.loads(content))
    except FileNotFoundError:
        pass
    except ValueError as error:
        raise ValidationError(
            f"{path()} is left as it is, since {error}; repair or remove it, or set FASTK_PROFILE to another file"
        ) from None
    return {"version": VERSION, "machines": {}}


def write(name: str, settings: Settings) -> None:
    """Store one entry, and keep all else. Machines that share the file may be tuned at the same time."""
    with imported("filelock").FileLock(f"{path()}.lock"):
        document = to_keep()
        document["machines"][name] = vars(settings)
        with replacing(path()) as temporary:
            Path(temporary).write_text(json.dumps(document, indent=1))
    stored.cache_clear()
    threads.settings_changed()


@cache
def stored() -> dict[str, Settings]:
    """The profile's entries for this CPU. A profile that cannot be used gives one warning."""
    try:
        entries = {name: entry for name, entry in read(path()).items() if name.startswith(f"{CPUInfo.get().model} |")}
        if not entries:
            raise ValueError("it was tuned on another CPU")
        return entries
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        message = f"fastk uses its defaults instead of {path()}, since {error}; run `python -m fastk tune`"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return {}


def active(thread_count: int) -> Settings:
    if _override:
        return _override
    # Until the pool has started, the entry for any layer will do.
    start = f"{CPUInfo.get().model} | {thread_count} | {(threads.layer or '') if thread_count > 1 else ''}"
    return next((entry for name, entry in stored().items() if name.startswith(start)), _DEFAULTS)


@contextmanager
def overridden(settings: Settings) -> Iterator[None]:
    """Plan with `settings` for a while, as the tuner does to compare them."""
    global _override
    before, _override = _override, settings
    threads.settings_changed()
    try:
        with threads.insisting():
            yield
    finally:
        _override = before
        threads.settings_changed()


def least_thread_cost() -> int:
    """A lower bound on `thread_cost` that needs no profile. The tuner may try any cost."""
    return 0 if _override else FITTED.least_thread_ns


def thread_cost(family: str, thread_count: int) -> float:
    """The least estimated work, in nanoseconds, that repays a thread."""
    tuned = active(thread_count).thread_cost.get(family)
    return tuned or dict(FITTED.thread_ns)[threads.layer or "omp"] * dict(FITTED.thread_factors).get(family, 1)


def usable_cache(thread_count: int) -> int:
    """The bytes of operands that stay in the caches from one call to the next. Threads add their own caches."""
    return CPUInfo.get().last_level_cache_size * (7 if thread_count == 1 else 8) // 8


def streaming_bytes(family: str, thread_count: int) -> int:
    """The size of all operands from which results bypass the cache."""
    size = active(thread_count).streaming_bytes.get(family, usable_cache(thread_count))
    return int(size if _override else max(size, CPUInfo.get().l2_cache_size))
