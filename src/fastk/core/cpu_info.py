"""`CPUInfo`: the processor's model, cores and caches."""

from __future__ import annotations

import ctypes
import platform
import re
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fastk.core.loading import imported

#: The processor's name, and the bytes of its data cache at each level.
Description = tuple[str, dict[int, int]]
_WINDOWS_CPU_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
#: SYSTEM_LOGICAL_PROCESSOR_INFORMATION: its relationship, and for a cache its level, size and type.
_WINDOWS_RECORD, _RELATION_CACHE, _INSTRUCTION_CACHE = struct.Struct("8xi4xB3xIi4x"), 2, 1


@dataclass(frozen=True)
class CPUInfo:
    """The cores that this process may use, and the data caches of one of them in bytes.

    The cores are within its affinity and its container's quota. Where the system does not report a cache, a typical
    size stands in.
    """

    model: str
    num_cpus: int
    l1_cache_size: int
    l2_cache_size: int
    last_level_cache_size: int

    @staticmethod
    @cache
    def get() -> CPUInfo:
        model, caches = {"darwin": _on_macos, "win32": _on_windows}.get(sys.platform, _on_linux)()
        caches = {level: size for level, size in caches.items() if size} or {1: 32 << 10, 2: 512 << 10, 3: 16 << 20}
        last_level, cores = caches[max(caches)], imported("loky").cpu_count()
        return CPUInfo(
            model or platform.machine(), cores, caches.get(1, last_level), caches.get(2, last_level), last_level
        )


# The system is asked directly, since py-cpuinfo starts a process for this and misreads AMD's last-level cache.


def _read(path: Path) -> str:
    try:
        with path.open() as file:
            return file.read(4096).strip()
    except OSError:
        return ""


def _on_linux() -> Description:
    found = re.search(r"^(?:model name|CPU part)\s*: (.+)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1] if found else "", {
        int(_read(index / "level")): int(size[:-1]) << 10
        for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")
        if _read(index / "type") != "Instruction" and (size := _read(index / "size")).endswith("K")
    }


def _sysctl(name: str) -> bytes:
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _on_macos() -> Description:
    """Apple's own processors list their fastest cores as level 0, and the others under the plain names."""
    names = {1: "l1dcachesize", 2: "l2cachesize", 3: "l3cachesize"}
    return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(), {
        level: int.from_bytes(_sysctl(f"hw.perflevel0.{name}") or _sysctl(f"hw.{name}"), "little")
        for level, name in names.items()
    }


def _on_windows() -> Description:
    registry, model = imported("winreg"), ""
    with suppress(OSError), registry.OpenKey(registry.HKEY_LOCAL_MACHINE, _WINDOWS_CPU_KEY) as key:
        model = registry.QueryValueEx(key, "ProcessorNameString")[0].strip()
    records, size = ctypes.create_string_buffer(1 << 16), ctypes.c_uint32(1 << 16)
    kernel = vars(ctypes)["WinDLL"]("kernel32")
    found = records.raw[: size.value] if kernel.GetLogicalProcessorInformation(records, ctypes.byref(size)) else b""
    return model, {  # The first core has the last word.
        level: cache_size
        for relation, level, cache_size, kind in reversed(list(_WINDOWS_RECORD.iter_unpack(found)))
        if relation == _RELATION_CACHE and kind != _INSTRUCTION_CACHE
    }
