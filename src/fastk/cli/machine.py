"""`fastk info` and `fastk tune`."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from fastk.cli.tuning import PROBES, Curve, measured, settings_of
from fastk.jit.codegen import cache
from fastk.jit.codegen.target import TARGET
from fastk.runtime import profile, threads
from fastk.system.cpu_info import CPUInfo
from fastk.system.loading import imported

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
