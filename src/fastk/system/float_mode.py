"""Running Python code in IEEE 754's default mode, whatever mode the calling thread has.

Scales and constants are computed once and then cached for all threads, so one thread's rounding or flush-to-zero
mode must not affect them.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# These are variables, since Python would compute an expression of literals once, when it compiles the module.
_SUBNORMAL, _NEGLIGIBLE = 5e-324, 1e-30
_ENVIRONMENT_BYTES = 128  # More than any `fenv_t`.


def is_ieee_mode() -> bool:
    """Whether this thread keeps subnormals and rounds to nearest."""
    return _SUBNORMAL + _SUBNORMAL > 0.0 and 1.0 + _NEGLIGIBLE == 1.0 - _NEGLIGIBLE


@cache
def _c_library() -> tuple[Any, Any]:
    """The library that has `fesetenv`, and its `FE_DFL_ENV`."""
    if sys.platform == "win32":
        return ctypes.CDLL("ucrtbase"), (ctypes.c_ulong * 2)(0x3F00003F, 0)
    library = ctypes.CDLL(None)
    if sys.platform == "darwin":
        return library, ctypes.byref(ctypes.c_char.in_dll(library, "_FE_DFL_ENV"))
    return library, ctypes.c_void_p(-1)


def in_ieee_mode(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, unaffected by the calling thread's rounding and flush-to-zero modes."""

    @wraps(function)
    def guarded(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if is_ieee_mode():
            return function(*arguments, **keywords)
        (library, default), saved = _c_library(), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
        library.fegetenv(saved)
        try:
            library.fesetenv(default)
            return function(*arguments, **keywords)
        finally:
            library.fesetenv(saved)

    return guarded
