"""`CPUInfo`: the processor's model, cores and caches."""

from __future__ import annotations

import os
import platform
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class CPUInfo:
    """The cores that this process may use, and the data caches of one of them in bytes.

    Where the system does not report a cache, a typical size stands in.
    """

    model: str
    num_cpus: int
    l1_cache_size: int
    l2_cache_size: int
    last_level_cache_size: int

    @staticmethod
    @cache
    def get() -> CPUInfo:
        caches = _data_caches() or {1: 32 << 10, 2: 512 << 10, 3: 16 << 20}
        last_level = caches[max(caches)]
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return CPUInfo(_model(), cores, caches.get(1, last_level), caches.get(2, last_level), last_level)


def _read(path: Path) -> str:
    try:
        with path.open() as file:
            return file.read(4096).strip()
    except OSError:
        return ""


def _model() -> str:
    found = re.search(r"^(?:model name|CPU part)\s*: (.+)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1] if found else platform.machine()


def _data_caches() -> dict[int, int]:
    return {
        int(_read(index / "level")): int(size[:-1]) << 10
        for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")
        if _read(index / "type") != "Instruction" and (size := _read(index / "size")).endswith("K")
    }
