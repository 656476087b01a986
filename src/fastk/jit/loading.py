"""Importing the compiler on first use, in a way that a concurrent `fork` cannot interrupt."""

import importlib
import os
import threading
from functools import cache
from typing import Any

#: Held while compiling or importing the compiler, and across `fork`, so that a child finds neither half done.
COMPILING = threading.RLock()
os.register_at_fork(
    before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release
)


@cache
def backend(name: str) -> Any:
    """The module `fastk.jit.<name>`, which imports Numba."""
    with COMPILING:
        return importlib.import_module(f"fastk.jit.{name}")


def pickled_by_value(value: object) -> bytes:
    """A pickle that holds functions' code, so that those of a script or a notebook reach other processes."""
    with COMPILING:
        from numba import cloudpickle

    return cloudpickle.dumps(value)  # type: ignore[no-any-return]
