"""A user's function of one element, compiled by Numba so that a block can call it."""

from collections.abc import Callable
from typing import Any, NoReturn

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from fastk.core.status import ValidationError
from fastk.jit import engine, internals

_SIGNATURE = types.uint64(types.uint64, types.uint64, types.CPointer(types.int64))


def _compiled(decorator: Callable[[Any], Any], function: Callable[..., Any]) -> Any:
    def build() -> Any:
        with internals.jit_enabled():  # Blocks need native code even under NUMBA_DISABLE_JIT.
            return decorator(function)

    return engine.compiling(build)


def _jitted(function: Callable[..., Any], signature: tuple[Any, ...] | None, argument: str) -> Any:
    decorator = numba.njit(signature and [signature], nogil=True, boundscheck=True)
    try:
        return _compiled(decorator, getattr(function, "py_func", function))
    except Exception as error:  # Numba's errors have no common class.
        raise _refusal(argument, error) from None


def _refusal(argument: str, error: Exception) -> ValidationError:
    reason = "\n".join(str(error).strip().splitlines()[:12])
    return ValidationError(f"{argument} does not compile with Numba; use numbers, math and NumPy only. {reason}")


def lazily_jitted(function: Callable[..., Any], argument: str) -> Callable[..., Any]:
    """`function`, compiled for the types of each call, with checked indices."""
    if internals.is_jit_disabled():
        return function
    dispatcher, known = _jitted(function, None, argument), set[tuple[Any, ...]]()

    def call(*values: Any) -> Any:
        try:
            if (signature := tuple(map(dispatcher.typeof_pyval, values))) not in known:
                engine.compiling(lambda: dispatcher.compile(signature))
                known.add(signature)
            return dispatcher(*values)
        except internals.COMPILE_ERRORS as error:
            raise _refusal(argument, error) from None

    return call


@intrinsic  # type: ignore[untyped-decorator]
def _words_at(typing_context: Any, address: Any) -> Any:
    pointer = types.CPointer(types.uint64)
    return pointer(types.int64), lambda context, builder, _, arguments: builder.inttoptr(
        arguments[0], context.get_value_type(pointer)
    )


def _adapter(function: Any, arity: int, takes: Any, gives_float: bool) -> Any:
    """`function` from and to words. The conditions are constants, so Numba drops the other branches."""
    is_float, is_unsigned = takes == types.float64, takes == types.uint64

    def value_of(word: Any) -> Any:
        return np.uint64(word).view(np.float64) if is_float else word if is_unsigned else np.int64(word)

    def word_of(value: Any) -> Any:
        return np.float64(value).view(np.uint64) if gives_float else np.uint64(np.int64(value))

    read, written = (_jitted(each, None, "") for each in (value_of, word_of))
    call = (lambda a, b: written(function(read(a)))) if arity == 1 else lambda a, b: written(function(read(a), read(b)))
    return _jitted(call, (types.uint64, types.uint64), "")


class CompiledScalar:
    """A `ScalarFunction`. `takes_float` and `gives_float` tell float64 from raw bits."""

    def __init__(
        self, function: Callable[..., Any], argument: str, arity: int, bits: int, takes_float: bool, gives_float: bool
    ) -> None:
        takes = types.float64 if takes_float else types.uint64 if bits == 64 else types.int64
        self.call = _jitted(function, (takes,) * arity, argument)
        returned = self.call.nopython_signatures[0].return_type
        if not isinstance(returned, types.Integer | types.Float | types.Boolean):
            raise ValidationError(f"{argument} returns {returned}; it must return a number on every path")
        self._argument, self._failed_on = argument, np.zeros(2, np.uint64)
        adapted = self._adapted = _adapter(self.call, arity, takes, gives_float)
        failed_on = self._failed_on.ctypes.data

        def guarded(a: Any, b: Any, failed: Any) -> Any:
            try:
                return adapted(a, b)
            except Exception:
                arguments = _words_at(failed_on)
                arguments[0], arguments[1], failed[0] = a, b, 1
                return np.uint64(0)

        self._native = _compiled(numba.cfunc(_SIGNATURE), guarded)
        self.address: int = self._native.address

    def raise_failure(self) -> NoReturn:
        """Native code cannot carry the exception, so the call that failed is repeated from Python."""
        self._adapted(*self._failed_on)
        raise RuntimeError(f"{self._argument} raised an exception")
