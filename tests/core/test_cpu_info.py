"""The description of the processor, on each system."""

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


@pytest.mark.parametrize(
    ("files", "is_limited"),
    [
        ({"cpu.max": "50000 100000"}, True),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu.cfs_quota_us": "100000", "cpu.cfs_period_us": "100000"}, True),
        ({"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, False),
    ],
)
def test_a_containers_quota_limits_the_cores(monkeypatch, files, is_limited):
    monkeypatch.setattr(cpu_info, "_read", lambda path: "")
    unlimited = described_anew().num_cpus
    monkeypatch.setattr(cpu_info, "_read", lambda path: files.get(path.name, ""))
    assert described_anew().num_cpus == (1 if is_limited else unlimited)
