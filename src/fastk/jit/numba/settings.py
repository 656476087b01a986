"""What fastk shares with Numba even before Numba is imported, which takes a quarter of a second."""

import os
import sys
from contextlib import suppress
from typing import Any

import llvmlite.binding as llvm

from fastk.system.loading import FORK_HOOKS, loading


def target_cpu() -> tuple[str, str]:
    """The name and the features of the CPU to compile for. Numba's environment variables override the host's."""
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None and str(name).lower() != "generic":
        with suppress(RuntimeError):  # LLVM cannot list the features of every CPU.
            found = llvm.get_host_cpu_features()
            if os.environ.get("NUMBA_ENABLE_AVX") == "0":
                found.update({feature: False for feature in found if feature.startswith("avx")})
            features = found.flatten()
    return llvm.get_host_cpu_name() if name is None else name, features or ""


def compiler_lock() -> Any:
    """The lock that Numba holds while it uses LLVM, or `None` if nothing has imported Numba."""
    return getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)


_held_over_fork: list[Any] = []


def _before_fork() -> None:
    """A user's own Numba code takes only Numba's lock, so a fork has to wait for that too."""
    if lock := compiler_lock():
        lock.acquire()
        _held_over_fork.append(lock)


def _after_fork() -> None:
    if _held_over_fork:
        _held_over_fork.pop().release()


with loading():
    FORK_HOOKS.append((_before_fork, _after_fork, _after_fork))
