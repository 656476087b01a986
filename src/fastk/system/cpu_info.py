"""`CPUInfo`: the processor's model, cores and caches."""

from __future__ import annotations

import ctypes
import math
import os
import platform
import re
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fastk.system.loading import imported

#: The processor's name, and the bytes of its data cache at each level.
Description = tuple[str, dict[int, int]]
_WINDOWS_CPU_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
#: SYSTEM_LOGICAL_PROCESSOR_INFORMATION: its relationship, and for a cache its level, size and type.
_WINDOWS_RECORD = struct.Struct("8xi4xB3xIi4x")
_RELATION_CACHE, _INSTRUCTION_CACHE = 2, 1
_TYPICAL_CACHES = {1: 32 << 10, 2: 512 << 10, 3: 16 << 20}


@dataclass(frozen=True)
class CPUInfo:
    """The processor's name, the number of cores that this process may use, and one core's data caches in bytes.

    `num_cpus` respects the process's affinity and its container's quota. Where the system does not report a cache, a
    typical size stands in.
    """

    model: str
    num_cpus: int
    l1_cache_size: int
    l2_cache_size: int
    last_level_cache_size: int

    @staticmethod
    @cache
    def get() -> CPUInfo:
        """The description of this machine. The system is asked only once."""
        model, reported = {"darwin": _on_macos, "win32": _on_windows}.get(sys.platform, _on_linux)()
        caches = {level: size for level, size in reported.items() if size} or _TYPICAL_CACHES
        last_level = caches[max(caches)]
        return CPUInfo(
            model=model or platform.machine(),
            num_cpus=_usable_cpus(),
            l1_cache_size=caches.get(1, last_level),
            l2_cache_size=caches.get(2, last_level),
            last_level_cache_size=last_level,
        )


# The system is asked directly, since py-cpuinfo starts a process for this and misreads AMD's last-level cache.


def _read(path: Path) -> str:
    try:
        with path.open() as file:
            return file.read(4096).strip()
    except OSError:
        return ""


def _usable_cpus() -> int:
    """The least of the affinity, a container's quota, and the limit that joblib's users set."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    group = Path("/sys/fs/cgroup")
    quota = _read(group / "cpu.max").split() or [
        _read(group / f"cpu/cpu.cfs_{each}_us") for each in ("quota", "period")
    ]
    with suppress(ValueError, ZeroDivisionError):  # Without a quota, there is "max", -1 or no file.
        allowed, period = map(int, quota)
        limits += [math.ceil(allowed / period)] * (allowed > 0)
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["LOKY_MAX_CPU_COUNT"]))
    return max(min(limits), 1)


def _on_linux() -> Description:
    model = re.search(r"^(?:model name|CPU part)\s*: (.+)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    caches = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = _read(folder / "size")
        if _read(folder / "type") != "Instruction" and size.endswith("K"):
            caches[int(_read(folder / "level"))] = int(size[:-1]) << 10
    return model[1] if model else "", caches


def _sysctl(name: str) -> bytes:
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _on_macos() -> Description:
    model = _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()
    caches = {}
    for level, name in enumerate(("l1dcachesize", "l2cachesize", "l3cachesize"), 1):
        # On Apple's own processors, `perflevel0` describes the fastest cores and the plain name describes the others.
        caches[level] = int.from_bytes(_sysctl(f"hw.perflevel0.{name}") or _sysctl(f"hw.{name}"), "little")
    return model, caches


def _on_windows() -> Description:
    registry, model = imported("winreg"), ""
    with suppress(OSError), registry.OpenKey(registry.HKEY_LOCAL_MACHINE, _WINDOWS_CPU_KEY) as key:
        model = registry.QueryValueEx(key, "ProcessorNameString")[0].strip()
    records, size = ctypes.create_string_buffer(1 << 16), ctypes.c_uint32(1 << 16)
    kernel = vars(ctypes)["WinDLL"]("kernel32")
    found = records.raw[: size.value] if kernel.GetLogicalProcessorInformation(records, ctypes.byref(size)) else b""
    caches: dict[int, int] = {}
    for relation, level, cache_size, kind in _WINDOWS_RECORD.iter_unpack(found):
        if relation == _RELATION_CACHE and kind != _INSTRUCTION_CACHE:
            caches.setdefault(level, cache_size)  # Where cores differ, the first one counts.
    return model, caches
