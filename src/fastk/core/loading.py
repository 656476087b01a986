"""Importing heavy or optional packages on first use, in a way that a concurrent `fork` cannot interrupt."""

import importlib
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

#: Held while importing or compiling, and across `fork`, so that a child finds neither half done.
LOADING = threading.RLock()
#: What runs before a fork, and then in the parent or in the child. Changed only under `LOADING`: a hook
#: that was given to `os.register_at_fork` during another thread's fork would run only its second half.
FORK_HOOKS: list[tuple[Callable[[], object], Callable[[], object], Callable[[], object]]] = []
#: Optional package -> the extra that installs it.
_EXTRAS = {"torch": "torch", "safetensors": "files", "dask": "dask"}


def _before_fork() -> None:
    LOADING.acquire()
    for before, _, _ in FORK_HOOKS:
        before()


def _after_fork(*, in_child: bool) -> None:
    for hooks in FORK_HOOKS:
        hooks[1 + in_child]()
    LOADING.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )


@cache
def imported(name: str) -> Any:
    with LOADING:
        return importlib.import_module(name)


@cache
def backend(name: str) -> Any:
    """The module `fastk.jit.<name>`, which imports Numba."""
    return imported(f"fastk.jit.{name}")


@cache
def interop(name: str) -> Any:
    """The module `fastk.interop.<name>`, or an `ImportError` that says what to install."""
    try:
        return imported(f"fastk.interop.{name}")
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        raise type(error)(
            f"this needs {package}, which did not import ({error}); install fastk with its extra, "
            f"fastk-kernels[{_EXTRAS[package]}]",
            name=package,
        ) from error


def pickled_by_value(value: object) -> bytes:
    """A pickle that holds functions' code, so that those of a script or a notebook reach other processes."""
    return bytes(imported("numba.cloudpickle").dumps(value))
