"""The description of the processor, on each system."""

import builtins
import io
import os
import sys

import pytest

import fastk as fk
from fastk.system import cpu_info

APPLE_M1 = {
    "machdep.cpu.brand_string": b"Apple M1\0",
    "hw.perflevel0.l1dcachesize": (128 << 10).to_bytes(4, "little"),
    "hw.perflevel0.l2cachesize": (12 << 20).to_bytes(4, "little"),
    "hw.l1dcachesize": (64 << 10).to_bytes(8, "little"),
    "hw.l2cachesize": (4 << 20).to_bytes(8, "little"),
}
described_anew = fk.CPUInfo.get.__wrapped__


def test_this_machine():
    cpu = fk.CPUInfo.get()
    assert cpu.model and 1 <= cpu.num_cpus <= os.cpu_count()
    assert 8 << 10 <= cpu.l1_cache_size <= cpu.l2_cache_size <= cpu.last_level_cache_size < 1 << 32


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_windows_reports_a_name_and_caches():
    model, caches = cpu_info._on_windows()
    assert model and caches.keys() >= {1, 2}


def test_macos_gives_the_fastest_cores(monkeypatch):
    cores = fk.CPUInfo.get().num_cpus
    monkeypatch.setattr(cpu_info, "_sysctl", lambda name: APPLE_M1.get(name, b""))
    monkeypatch.setattr(cpu_info, "sys", type("System", (), {"platform": "darwin"}))
    assert described_anew() == fk.CPUInfo("Apple M1", cores, 128 << 10, 12 << 20, 12 << 20)


def test_a_containers_quota_limits_the_cores(monkeypatch):
    quota, exists, opened = "/sys/fs/cgroup/cpu.max", os.path.exists, open
    fk.CPUInfo.get()
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota or exists(path))
    monkeypatch.setattr(
        builtins, "open", lambda path, *rest: io.StringIO("50000 100000") if path == quota else opened(path, *rest)
    )
    assert described_anew().num_cpus == 1
