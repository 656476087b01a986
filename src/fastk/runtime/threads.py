"""How many threads to use, and when Numba's thread pool is safe to enter."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from fastk.core.cpu_info import CPUInfo
from fastk.core.loading import FORK_HOOKS, LOADING, backend, imported
from fastk.core.scalars import as_index
from fastk.core.status import ValidationError

MAX_THREADS = 1024
_FORKED_WITHOUT_EXEC = 0x40
_OMP_LAYER, _OMP_PAUSE_SOFT = "numba.np.ufunc.omppool", 1

#: Called when plans that were made for the old settings must go.
on_change: list[Callable[[], None]] = []


class _ThisThread(threading.local):
    serial = False


def _was_forked() -> bool:
    """For a child that first imports fastk after the fork, which no hook can tell."""
    with suppress(OSError, ValueError, IndexError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    return False


_this_thread, _forked, _requested, _driver = _ThisThread(), _was_forked(), 0, None


@cache
def _default_threads() -> int:
    """OMP_NUM_THREADS may be a list, of which the first is for the outermost level."""
    limits = [os.environ.get(name, "").split(",")[0].strip() for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS")]
    asked = next((int(limit) for limit in limits if limit.isdecimal() and int(limit)), MAX_THREADS)
    return min(asked, CPUInfo.get().num_cpus)


def get_num_threads() -> int:
    """The most threads that one call uses. In a forked child it is always 1."""
    return 1 if _forked else _requested or _default_threads()


def set_num_threads(n: int | None) -> None:
    """Use at most `n` threads for each call. `None` restores the default.

    The default is `NUMBA_NUM_THREADS`, else `OMP_NUM_THREADS`, within the CPUs that this process may use.
    """
    global _requested
    if n is not None and not 1 <= as_index(n, "n") <= MAX_THREADS:
        raise ValidationError(f"n is {n}; use 1 to {MAX_THREADS} threads, or None for the default")
    before, _requested = get_num_threads(), int(n or 0)
    if get_num_threads() != before:
        settings_changed()


def settings_changed() -> None:
    for callback in on_change:
        callback()


@contextmanager
def serial() -> Iterator[None]:
    """Keep this thread's calls on this thread, because the caller has its own pool."""
    before, _this_thread.serial = _this_thread.serial, True
    try:
        yield
    finally:
        _this_thread.serial = before


@cache
def threading_layer() -> str:
    """Start Numba's pool, undo what that does to the rest of the process, and name the layer."""
    with LOADING:
        import multiprocessing

        from numba.np.ufunc import parallel

        unset = multiprocessing.get_start_method(allow_none=True) is None
        counts = [(runtime, runtime.omp_get_max_threads()) for runtime in _openmp_runtimes()]
        parallel._launch_threads()
        if unset:
            multiprocessing.set_start_method(None, force=True)
        layer = str(parallel.threading_layer())
        if layer == "omp":
            for runtime, count in counts:
                runtime.omp_set_num_threads(count)  # PyTorch reads its thread count from here.
            FORK_HOOKS.append((_stop_openmp_team, _nothing, _adopt_openmp))
        return layer


def _openmp_runtimes() -> list[Any]:
    """The runtime that Numba links to, and any that has taken its place for the whole process, as PyTorch's does."""
    libraries = [ctypes.CDLL(None)] if os.name == "posix" else []
    with suppress(ImportError):
        libraries.append(ctypes.CDLL(imported(_OMP_LAYER).__file__))
    return [library for library in libraries if hasattr(library, "omp_pause_resource_all")]


def _stop_openmp_team() -> None:
    """A child would wait for ever for the threads of a team that it inherited."""
    for runtime in _openmp_runtimes():
        runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _adopt_openmp() -> None:
    """Numba kills a process other than the one that started its pool. With the team stopped, it need not."""
    if _openmp_runtimes():
        ctypes.CFUNCTYPE(None, ctypes.c_int)(imported(_OMP_LAYER).launch_threads)(0)


def parallel_driver() -> int:
    """The address of the `prange` loop, or 0 if this call has to run on its own thread."""
    global _driver
    if _forked or _this_thread.serial:
        return 0
    # workqueue aborts when two threads enter it, and any other Python thread might.
    if threading_layer() == "workqueue" and len(sys._current_frames()) > 1:
        return 0
    if _driver is None:
        with LOADING:
            _driver = _driver or backend("parallel").compile_driver()
    return _driver.address  # type: ignore[no-any-return]


def _note_fork() -> None:
    global _forked
    _forked = True


def _nothing() -> None:
    pass


FORK_HOOKS.append((_nothing, _nothing, _note_fork))
