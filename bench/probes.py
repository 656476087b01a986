"""Costs that need a fresh process. `python -m bench.probes NAME` prints one, in seconds, bytes or a ratio."""

import functools
import os
import statistics
import subprocess
import sys
import time
import timeit
import tracemalloc

import numpy as np

import fastk as fk
from bench import operands, startup, timing
from bench.workloads import F32, U8
from tests import processes


def _process_seconds(*programs, rounds=3):
    """The median run time of each program, taking turns, after a round that fills the caches."""
    commands = [functools.partial(subprocess.run, [sys.executable, "-c", x], check=True) for x in programs]
    samples = [[timeit.timeit(command, number=1) for command in commands] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*samples[1:], strict=True)]


def _call_seconds(*statements, rounds=9, **names):
    contenders = [timing.Contender(code, "fastk", code, names | {"fk": fk}) for code in statements]
    for contender in contenders:
        contender.result()
    for _ in range(rounds):
        timing.run_round(contenders)
    return [contender.seconds for contender in contenders]


def _dense(element, shape, count=2):
    sources, out = operands.build((element,) * count, element, shape, "dense")
    return *sources, out


def _configure(dtype, scale):
    info = fk.TensorInfo(operands.SHAPES["64K"], dtype)
    start = time.perf_counter()
    fk.CpuMulKernel().configure(info, info, info, scale)
    return time.perf_counter() - start


def import_over_numpy():
    numpy, fastk = _process_seconds("import numpy", "import numpy, fastk", rounds=5)
    return fastk - numpy


def _over_opencv(script):
    fastk, opencv = _process_seconds(script, startup.OPENCV, rounds=5)
    return fastk / opencv


def two_formulas():
    return _over_opencv(startup.TWO_FORMULAS)


def dozen_calls():
    return _over_opencv(startup.DOZEN_CALLS)


def two_formulas_uncached():
    os.environ["FASTK_CACHE_DIR"] = ""
    return two_formulas()


def busy_threads_over_one():
    """Total times, since a median would hide the rare calls that wait for a worker."""
    a, b, out = _dense(U8, operands.SHAPES["1M"])
    fk.set_num_threads(fk.get_num_threads())
    fk.add(a, b, out=out)
    totals = {None: 0, 1: 0}
    with processes.busy():
        for count in [*totals] * 8:
            fk.set_num_threads(count)
            totals[count] += timeit.timeit(lambda: fk.add(a, b, out=out), number=2000)
    return totals[None] / totals[1]


def new_specialization():
    os.environ["FASTK_CACHE_DIR"] = ""
    _configure(np.float64, 1)  # loads the compiler
    fresh = (np.uint8, 1 / 255), (np.int16, 2**-15), (np.int8, 1), (np.float16, 1), (np.float32, 1)
    return statistics.median(_configure(*arguments) for arguments in fresh)


def known_specialization():
    return statistics.median(_configure(np.uint8, 1 / 255) for _ in range(101))


def _configure_each(infos):
    return statistics.median(
        timeit.timeit(functools.partial(fk.CpuMulKernel().configure, x, x, x), number=1) for x in infos
    )


def new_shape():
    return _configure_each(fk.TensorInfo((rows, 263), np.uint8) for rows in range(200, 301))


def new_scale():
    scales = np.linspace(0.01, 0.1, 101)
    return _configure_each(fk.TensorInfo((251, 263), np.uint8, fk.QuantizationInfo(scale, 3)) for scale in scales)


def ten_fused_operations():
    os.environ["FASTK_CACHE_DIR"] = ""

    @fk.fuse
    def chain(a, b):
        for _ in range(5):
            a = fk.add(fk.mul(a, b, scale=1 / 255), b)
        return a

    a, b, out = _dense(U8, operands.SHAPES["64K"])
    fk.exp(np.ones(1 << 20))  # loads the compiler
    return timeit.timeit(lambda: chain(a, b, out=out), number=1)


def memory_beyond_operands():
    """The peak memory that a large call adds for each thread, in the worst layout. Linux only."""

    def peak():
        with open("/proc/self/status") as status:
            return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    growth = []
    fk.set_num_threads(fk.get_num_threads())
    for layout in operands.LAYOUTS:
        sources, out = operands.build((F32, F32), F32, operands.SHAPES["16M"], layout)
        fk.mul(*sources, out=out)  # compiles, starts the threads and touches the output's pages
        with open("/proc/self/clear_refs", "w") as marks:
            marks.write("5")  # resets the peak
        tracemalloc.start()  # sees the scratch memory that the allocator kept from the first call
        before = peak()
        fk.mul(*sources, out=out)
        growth += peak() - before, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return max(growth) / fk.get_num_threads()


def two_threads_over_one():
    a, out = _dense(F32, operands.SHAPES["1M"], 1)
    statements = (f"fk.set_num_threads({count}); fk.tanh(a, out=out)" for count in (1, 2))
    one, two = _call_seconds(*statements, rounds=25, a=a, out=out)
    return one / two


def element_time_at_160m_over_16m():
    fk.set_num_threads(1)  # Where the system puts a second thread can double the bandwidth between samples.
    rows, columns = operands.SHAPES["16M"]
    large = _dense(F32, (10 * rows, columns))
    names = dict(zip("abcxyz", (*large, *(array[:rows] for array in large)), strict=True))
    large, small = _call_seconds("fk.mul(a, b, out=c)", "fk.mul(x, y, out=z)", rounds=5, **names)
    return large / (10 * small)


def torch_operand():
    import torch

    arrays = _dense(F32, operands.SHAPES["1K"])
    names = dict(zip("abcxyz", (*arrays, *map(torch.from_numpy, arrays)), strict=True))
    plain, tensors = _call_seconds("fk.mul(a, b, out=c)", "fk.mul(x, y, out=z)", **names)
    return (tensors - plain) / len(arrays)


def run_over_numpy():
    a, b, out = _dense(F32, operands.SHAPES["1K"])
    kernel = fk.CpuMulKernel()
    kernel.configure(*map(fk.TensorInfo.of, (a, b, out)))
    names = {"a": a, "b": b, "out": out, "kernel": kernel, "np": np}
    fastk, numpy = _call_seconds("kernel.run(a, b, out)", "np.multiply(a, b, out=out)", **names)
    return numpy / fastk


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
