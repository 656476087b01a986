"""`fastk info`, and `fastk tune`, which finds the sizes from which threads and non-temporal stores pay."""

import math
import statistics
import sys
import time
import zlib
from argparse import Namespace
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastk.core.quantization import QuantizationInfo
from fastk.core.tensor_info import TensorInfo
from fastk.jit.codegen import cache
from fastk.jit.codegen.target import TARGET
from fastk.kernels.function_kernel import KERNELS
from fastk.runtime import profile, threads
from fastk.runtime.profile import Settings
from fastk.system.cpu_info import CPUInfo
from fastk.system.loading import imported

_NEVER = 1e18
_ROUNDS, _SAMPLE_SECONDS, _LARGEST_BYTES, _ROW = 5, 1e-3, 256 << 20, 64
#: A change has to win by this much, so that noise alone does not move the crossover.
_MARGIN = 1.03
_IDLE_CHECK_SECONDS, _LEAST_SHARE = 0.1, 0.85


class Probe(NamedTuple):
    """A typical kernel of a family."""

    kernel: str
    dtype: str
    quantization: QuantizationInfo | None = None
    options: tuple[Any, ...] = ()


PROBES = {
    "integer": Probe("mul", "uint8", options=(1 / 255,)),
    "float": Probe("mul", "float32"),
    "complex": Probe("mul", "complex64"),
    "quantized": Probe("add", "int8", QuantizationInfo(0.1, 3)),
    "reduction": Probe("max", "uint8"),
    "sort": Probe("sort", "uint8"),
}


class Point(NamedTuple):
    elements: int
    #: The size in the unit of the setting: estimated nanoseconds for each of two threads, or bytes.
    amount: float
    #: The time without the feature over the time with it.
    gain: float


class Curve(NamedTuple):
    family: str
    setting: str
    points: list[Point]

    @property
    def crossover(self) -> Point | None:
        """The point from which the gains add up to the most. Each is clipped, so a stray one cannot move it far."""
        gains = [max(min(math.log(point.gain / _MARGIN), 0.3), -0.3) for point in self.points]
        start = max(range(len(gains), -1, -1), key=lambda at: sum(gains[at:]))
        return self.points[start] if start < len(gains) else None

    @property
    def value(self) -> float:
        return _NEVER if self.crossover is None else max(self.crossover.amount, 1)


def _share_of_cpus(count: int) -> float:
    """The share of the time for which `count` threads that never wait do get a CPU."""
    data, deadline = bytes(1 << 20), time.perf_counter() + _IDLE_CHECK_SECONDS

    def spin(_: int) -> float:
        began, used = time.perf_counter(), time.thread_time()
        while time.perf_counter() < deadline:
            zlib.crc32(data)  # This releases the GIL.
        return (time.thread_time() - used) / (time.perf_counter() - began)

    with ThreadPoolExecutor(count) as pool:
        return statistics.mean(pool.map(spin, range(count)))


def _check_idle(thread_count: int) -> None:
    """Beside other work, threads would seem never to pay. A moment's disturbance is allowed."""
    count = min(thread_count, CPUInfo.get().num_cpus)
    shares = (_share_of_cpus(count) for _ in range(3))
    if not any(share >= _LEAST_SHARE for share in shares):
        raise OSError("other processes keep this machine busy, so nothing was saved; tune it when it is idle")


def _seconds(run: Callable[..., Any], operands: Sequence[Any], settings: Settings) -> float:
    with profile.overridden(settings):
        samples: list[float] = []
        deadline = time.perf_counter() + _SAMPLE_SECONDS
        while len(samples) < 3 or time.perf_counter() < deadline:
            start = time.perf_counter()
            run(*operands)
            samples.append(time.perf_counter() - start)
        return statistics.median(samples[1:])  # The first call reads the settings.


def _point(family: str, setting: str, elements: int, base: Settings) -> Point:
    probe, kernel = PROBES[family], KERNELS[PROBES[family].kernel]()
    info = TensorInfo((elements // _ROW, _ROW), probe.dtype, probe.quantization)
    count = len(kernel.operation.sources)
    kernel.configure(*[info] * count, info if count == 2 else None, *probe.options)
    row = np.random.default_rng(0).integers(1, 100, _ROW).astype(probe.dtype)
    operands = [np.tile(row, (info.shape[0], 1)) for _ in range(count)]
    results = kernel.run(*operands)
    operands += results if isinstance(results, tuple) else [results]
    without, with_it = (Settings(**vars(base) | {setting: {family: value}}) for value in (_NEVER, 1.0))
    gains = [_seconds(kernel.run, operands, without) / _seconds(kernel.run, operands, with_it) for _ in range(_ROUNDS)]
    amount = kernel.estimated_cost / 2 if setting == "thread_cost" else 3 * operands[0].nbytes
    return Point(info.size, amount, statistics.median(gains))


def _sizes(low: float, high: float, per_octave: int) -> list[int]:
    return [int(low * 2 ** (step / per_octave)) for step in range(int(per_octave * math.log2(high / low)) + 1)]


def measured(thread_count: int, report: Callable[[str], None]) -> list[Curve]:
    """Measure every curve, or raise `OSError` on a busy machine. `report` is called with each title in turn."""
    curves: list[Curve] = []
    cpu = CPUInfo.get()

    def measure(family: str, setting: str, sizes: Sequence[int], base: Settings) -> None:
        curves.append(Curve(family, setting, [_point(family, setting, size, base) for size in sizes]))
        _check_idle(thread_count)

    _check_idle(thread_count)
    for family, probe in PROBES.items():
        itemsize, base = np.dtype(probe.dtype).itemsize, Settings()
        if thread_count > 1:
            report(f"{family}: threads")
            low = 256 if family == "sort" else (16 << 10) / itemsize
            measure(family, "thread_cost", _sizes(low, low * 1024, 2), base)
            base = Settings({family: curves[-1].value})
        if len(KERNELS[probe.kernel].operation.sources) == 2:
            report(f"{family}: non-temporal stores")
            largest = min(4 * cpu.last_level_cache_size, _LARGEST_BYTES)
            sizes = _sizes(min(cpu.l2_cache_size, largest) / 3 / itemsize, largest / 3 / itemsize, 2)
            measure(family, "streaming_bytes", sizes, base)
    return curves


def settings_of(curves: Sequence[Curve]) -> Settings:
    """Threads that never paid get no entry. They may pay on larger work, and back off by themselves if not."""
    thread_cost = {each.family: each.value for each in curves if each.setting == "thread_cost" and each.crossover}
    return Settings(thread_cost, {each.family: each.value for each in curves if each.setting == "streaming_bytes"})


_TITLES = {"thread_cost": "threads", "streaming_bytes": "non-temporal stores"}


def info(options: Namespace) -> None:
    cpu, count = CPUInfo.get(), threads.get_num_threads()
    is_tuned = profile.key(count) in profile.stored()
    caches = cpu.l1_cache_size, cpu.l2_cache_size, cpu.last_level_cache_size
    for label, text in {
        "versions": ", ".join(f"{name} {imported(name).__version__}" for name in ("fastk", "numba", "numpy")),
        "CPU": f"{cpu.model}, {cpu.num_cpus} cores, caches of {', '.join(f'{size >> 10} KiB' for size in caches)}",
        "vector width": f"{8 * TARGET.vector_bytes} bits (code for {TARGET.cpu})",
        "threads": count,
        "threading layer": threads.threading_layer(),
        "profile": profile.path() if is_tuned else f"defaults; `python -m fastk tune` writes {profile.path()}",
        "code cache": _cache_summary(),
    }.items():
        print(f"{label + ':':17}{text}")


def _cache_summary() -> str:
    if (folder := cache.folder()) is None:
        return "off, since FASTK_CACHE_DIR is empty"
    if cache.is_shared(folder):
        return f"off, since other users may write to {folder}; run `chmod go-w` on it, or set FASTK_CACHE_DIR"
    return f"{folder}, {cache.size(folder) / 2**20:.1f} MiB of at most {cache.LIMIT >> 20} MiB"


def tune(options: Namespace) -> None:
    threads.set_num_threads(options.threads)
    count = threads.get_num_threads()
    profile.path().parent.mkdir(parents=True, exist_ok=True)
    profile.to_keep()  # Refuse a damaged file before measuring.
    curves = measured(count, lambda step: print(f"measuring {step}", file=sys.stderr, flush=True))
    print(f"\n{profile.key(count)}\n{'family':12}" + "".join(f"{title + ' from':>28}" for title in _TITLES.values()))
    cells = {
        (curve.family, curve.setting): f"{curve.crossover.elements:,} elements" if curve.crossover else "no gain seen"
        for curve in curves
    }
    for family in PROBES:
        print(f"{family:12}" + "".join(f"{cells.get((family, setting), '-'):>28}" for setting in _TITLES))
    profile.write(profile.key(count), settings_of(curves))
    print(f"\nSaved in {profile.path()}")
    if options.plot:
        _plot(curves, options.plot)


def _plot(curves: Sequence[Curve], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 4), layout="constrained")
    for axes, (setting, title) in zip(figure.subplots(1, 2), _TITLES.items(), strict=True):
        axes.set(title=f"Speed-up from {title}", xlabel="elements", xscale="log")
        axes.axhline(1, color="grey")
        for curve in (each for each in curves if each.setting == setting):
            sizes, _, gains = zip(*curve.points, strict=True)
            (line,) = axes.plot(sizes, gains, label=curve.family)
            if curve.crossover:
                axes.plot(curve.crossover.elements, curve.crossover.gain, "o", color=line.get_color())
            axes.legend()
    figure.savefig(path)
