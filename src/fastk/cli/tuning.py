"""Finding, for each kernel family, the sizes from which threads and non-temporal stores pay."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastk.core.quantization import QuantizationInfo
from fastk.core.tensor_info import TensorInfo
from fastk.kernels.function_kernel import KERNELS
from fastk.runtime import profile
from fastk.runtime.profile import Settings
from fastk.system.cpu_info import CPUInfo

_NEVER = 1e18
_ROUNDS, _SAMPLE_SECONDS, _LARGEST_BYTES, _ROW = 5, 1e-3, 256 << 20, 64
#: A change has to win by this much, so that noise alone does not move the crossover.
_MARGIN = 1.03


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
    """Measure every curve. `report` is called with the title of each before it starts."""
    curves, cpu = [], CPUInfo.get()
    for family, probe in PROBES.items():
        itemsize, base = np.dtype(probe.dtype).itemsize, Settings()
        if thread_count > 1:
            report(f"{family}: threads")
            low = 256 if family == "sort" else (16 << 10) / itemsize
            sizes = _sizes(low, low * 1024, 2)
            curves.append(Curve(family, "thread_cost", [_point(family, "thread_cost", n, base) for n in sizes]))
            base = Settings({family: curves[-1].value})
        if len(KERNELS[probe.kernel].operation.sources) == 2:
            report(f"{family}: non-temporal stores")
            largest = min(4 * cpu.last_level_cache_size, _LARGEST_BYTES)
            sizes = _sizes(min(cpu.l2_cache_size, largest) / 3 / itemsize, largest / 3 / itemsize, 2)
            curves.append(Curve(family, "streaming_bytes", [_point(family, "streaming_bytes", n, base) for n in sizes]))
    return curves


def settings_of(curves: Sequence[Curve]) -> Settings:
    return Settings(
        *[
            {curve.family: curve.value for curve in curves if curve.setting == name}
            for name in ("thread_cost", "streaming_bytes")
        ]
    )
