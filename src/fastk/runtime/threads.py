"""How many threads to use, whether they pay just now, and when Numba's thread pool is safe to enter.

Threads have a credit: the time that they have saved of late, as each job measures it. Beside busy processes a job may
wait milliseconds for a worker, and the credit falls below 0. Calls then rest on one thread, and earn it back with a
share of their cost. A process starts in debt, so a short script never pays for starting the pool.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastk.core.scalars import as_index
from fastk.core.status import ValidationError
from fastk.core.thresholds import FITTED
from fastk.jit.native.call_records import Team
from fastk.jit.native.pinning import Pinned
from fastk.system.cpu_info import CPUInfo
from fastk.system.loading import FORK_HOOKS, LazyModule, imported, loading

if TYPE_CHECKING:
    from fastk.jit.numba import internals, parallel
else:
    internals, parallel = LazyModule("fastk.jit.numba.internals"), LazyModule("fastk.jit.numba.parallel")

MAX_THREADS = 1024
_FORKED_WITHOUT_EXEC = 0x40
_OMP_PAUSE_SOFT = 1

#: Called when the thread count or the profile has changed.
on_change: list[Callable[[], None]] = []


class _ThisThread(threading.local):
    serial = False


def _was_forked() -> bool:
    """Whether this process is a forked child. No hook can tell if it first imports fastk after the fork."""
    if sys.platform != "linux":  # Wine shows the /proc of the process that it forked.
        return False
    with suppress(OSError, ValueError, IndexError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    return False


_this_thread, _forked = _ThisThread(), _was_forked()
#: The count that `set_num_threads` was given, or 0.
_requested = 0
_team, (_DRIVER, _CREDIT) = Pinned(Team(driver=0, credit=FITTED.least_credit)), range(2)
_is_resting, _insists = True, False
#: The threading layer, once the pool has started.
layer: str | None = None


@cache
def _default_threads() -> int:
    """OMP_NUM_THREADS may be a list, of which the first is for the outermost level."""
    limits = [os.environ.get(name, "").split(",")[0].strip() for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS")]
    asked = next((int(limit) for limit in limits if limit.isdecimal() and int(limit)), MAX_THREADS)
    return min(asked, CPUInfo.get().num_cpus)


def get_num_threads() -> int:
    """The most threads that one call uses. In a forked child it is always 1."""
    return 1 if _forked else (_requested or _default_threads())


def set_num_threads(n: int | None) -> None:
    """Use at most `n` threads for each call. `None` restores the default.

    The default is `NUMBA_NUM_THREADS`, else `OMP_NUM_THREADS`, within the CPUs that this process may use.
    By default threads start once the work so far would have repaid that. With an `n`, the next large call starts them.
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


@contextmanager
def insisting() -> Iterator[None]:
    """Use threads whatever their credit, in order to measure or test them."""
    global _insists
    before, _insists = _insists, True
    try:
        yield
    finally:
        _insists = before


@cache
def threading_layer() -> str:
    """Start Numba's pool, undo what that does to the rest of the process, and name the layer."""
    global layer
    multiprocessing, start_pool = imported("multiprocessing"), internals.start_pool
    imported("multiprocessing.synchronize")  # Numba would import it on the caller's stack, which may be small.
    with loading():  # TBB wants its pool started from the caller's own thread.
        unset = multiprocessing.get_start_method(allow_none=True) is None
        counts = [(runtime, runtime.omp_get_max_threads()) for runtime in _openmp_runtimes()]
        layer = start_pool()
        if unset:
            multiprocessing.set_start_method(None, force=True)
        if layer == "omp":
            for runtime, count in counts:
                runtime.omp_set_num_threads(count)  # PyTorch reads its thread count from here.
            FORK_HOOKS.append((_stop_openmp_team, _nothing, _adopt_openmp))
        settings_changed()
        return layer


def _openmp_runtimes() -> list[Any]:
    """The runtime that Numba links to, and any that has taken its place for the whole process, as PyTorch's does."""
    libraries = [ctypes.CDLL(None)] if os.name == "posix" else []
    if path := internals.openmp_library():
        libraries.append(ctypes.CDLL(path))
    return [library for library in libraries if hasattr(library, "omp_pause_resource_all")]


def _stop_openmp_team() -> None:
    """A child would wait for ever for the threads of a team that it inherited."""
    for runtime in _openmp_runtimes():
        runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _adopt_openmp() -> None:
    """With the team stopped, a child can start one of its own."""
    if _openmp_runtimes():
        internals.adopt_openmp_pool()


def _may_pay(cost: int) -> bool:
    """Whether the credit allows threads for a call of this cost. If not, the call earns some."""
    global _is_resting
    credit = _team.words[_CREDIT]
    if not FITTED.least_credit <= credit <= FITTED.most_credit:
        credit = min(max(credit, FITTED.least_credit), FITTED.most_credit)
    if _is_resting or credit < 0:
        is_asked_for = _insists or (_requested and not _team.words[_DRIVER])
        credit = FITTED.trial_credit if is_asked_for else credit + cost // FITTED.rest_factor
        _is_resting = credit < FITTED.trial_credit
    _team.words[_CREDIT] = credit
    return not _is_resting


def team_for(cost: int) -> int:
    """The address of the `Team`, or 0 if a call of so many estimated nanoseconds has to run on its own thread."""
    if _forked or _this_thread.serial or not _may_pay(cost):
        return 0
    # workqueue aborts when two threads enter it, and any other Python thread might.
    if threading_layer() == "workqueue" and len(sys._current_frames()) > 1:
        return 0
    if not _team.words[_DRIVER]:
        _team.words[_DRIVER] = parallel.driver().address
        # The first jobs also create the threads, and wait for the system to spread those over the cores.
        _team.words[_CREDIT] = FITTED.most_credit
    return _team.address


def _note_fork() -> None:
    global _forked
    _forked = True
    settings_changed()


def _nothing() -> None:
    pass


FORK_HOOKS.append((_nothing, _nothing, _note_fork))
