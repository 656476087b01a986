"""A user's function of one element, compiled by Numba so that a loop can call it."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NoReturn

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from fastk.core.status import ValidationError
from fastk.jit.codegen import engine
from fastk.jit.numba import internals

_SIGNATURE = types.uint64(types.CPointer(types.uint64), types.CPointer(types.int64))


def compiled(decorator: Callable[[Any], Any], function: Callable[..., Any]) -> Any:
    def build() -> Any:
        with internals.jit_enabled():  # Loops need native code even under NUMBA_DISABLE_JIT.
            return decorator(function)

    return engine.compiling(build)


def jitted_like(dispatcher: Any, function: Callable[..., Any]) -> Any:
    """`function` with the options of a user's Numba function."""
    return numba.jit(function, locals=dict(dispatcher.locals), **dispatcher.targetoptions)


def copy_signatures(dispatcher: Any, other: Any) -> None:
    """Limit `other` to the signatures that `dispatcher` was declared with, if any."""
    if not internals.can_compile(dispatcher):
        for signature in dispatcher.nopython_signatures:
            compiled(other.compile, signature)
        other.disable_compile()


def _jitted(function: Callable[..., Any], signature: tuple[Any, ...] | None, argument: str) -> Any:
    decorator = numba.njit(signature and [signature], nogil=True, boundscheck=True)
    try:
        return compiled(decorator, getattr(function, "py_func", function))
    except Exception as error:  # Numba's errors have no common class.
        raise refusal(argument, error) from None


def refusal(argument: str, error: Exception) -> ValidationError:
    reason = "\n".join(str(error).strip().splitlines()[:12])
    advice = "use only numbers, math, NumPy and functions that have @numba.njit"
    return ValidationError(f"{argument} does not compile with Numba; {advice}. {reason}")


@intrinsic  # type: ignore[untyped-decorator]
def _words_at(typing_context: Any, address: Any) -> Any:
    """An address as a pointer, in compiled code."""
    pointer = types.CPointer(types.uint64)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64), generate


#: How a word is read as each kind of number.
_READ = {"f": "np.uint64(words[{}]).view(np.float64)", "i": "np.int64(words[{}])", "u": "words[{}]"}
_TYPES = {"f": types.float64, "i": types.int64, "u": types.uint64}


def _adapter(function: Any, takes: str, gives_float: bool) -> Any:
    """A compiled function that reads the arguments of `function` from words, and returns its result as a word."""
    called = f"function({', '.join([_READ[kind].format(at) for at, kind in enumerate(takes)])})"
    word = f"np.float64({called}).view(np.uint64)" if gives_float else f"np.uint64(np.int64({called}))"
    return _jitted(eval(f"lambda words: {word}", {"np": np, "function": function}), None, "")


class CompiledScalar:
    """A `ScalarFunction`. `takes` has "f", "i" or "u" for each argument, which is a float64, an int64 or a uint64.

    The result is a float64 or an integer, as `gives_float` says or else as the function's own is.
    """

    def __init__(self, function: Callable[..., Any], argument: str, takes: str, gives_float: bool | None) -> None:
        if not isinstance(getattr(function, "py_func", function), FunctionType):
            # Numba can call a built-in function or a ufunc, but can compile only a Python function.
            names = ", ".join([f"x{at}" for at in range(len(takes))])
            function = eval(f"lambda {names}: function({names})", {"function": function})
        self.call = _jitted(function, tuple(map(_TYPES.__getitem__, takes)), argument)
        returned = self.call.nopython_signatures[0].return_type
        if not isinstance(returned, types.Integer | types.Float | types.Boolean):
            raise ValidationError(f"{argument} returns {returned}; it must return a real number on every path")
        #: NumPy's letter for the kind of the function's own result.
        self.gives: str = np.dtype(str(getattr(returned, "literal_type", returned))).kind
        self._argument, self._failed_on = argument, np.zeros(len(takes), np.uint64)
        if gives_float is None:
            gives_float = self.gives == "f"
        adapted = self._adapted = _adapter(self.call, takes, gives_float)
        failed_on, count = self._failed_on.ctypes.data, len(takes)

        def guarded(words: Any, failed: Any) -> Any:
            try:
                return adapted(words)
            except Exception:
                for at in range(count):
                    _words_at(failed_on)[at] = words[at]
                failed[0] = 1
                return np.uint64(0)

        self._native = compiled(numba.cfunc(_SIGNATURE), guarded)
        self.address: int = self._native.address

    def raise_failure(self) -> NoReturn:
        """Native code cannot carry the exception, so the call that failed is repeated from Python."""
        engine.compiling(lambda: self._adapted.compile((numba.typeof(self._failed_on),)))
        self._adapted(self._failed_on)
        raise RuntimeError(f"{self._argument} raised an exception")
