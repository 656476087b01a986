"""`fuse`: a Python function of elementwise operations as one pass over memory."""

import functools
import pickle
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from fastk.core.caching import cached_property
from fastk.core.loading import pickled_by_value
from fastk.core.status import ValidationError
from fastk.core.tensors import CodedTensor
from fastk.jit.plan import MAX_RESULTS
from fastk.kernels.recipe import Recipe
from fastk.ops.captures import Captures, is_constant
from fastk.ops.function import Function, function_of
from fastk.ops.fused_kernel import FusedKernel
from fastk.ops.traced import Tape, Traced, is_tensor
from fastk.runtime.arguments import spelling

_MAX_TRACES = 64


class Trace(NamedTuple):
    """What a body does for some arguments. Its function takes their tensors, then `captured`, then outs."""

    function: Function
    captured: tuple[Any, ...]
    returns_tuple: bool
    captures: Captures


class Fused:
    """The result of `fuse`."""

    _fused_body: Any = None

    def __init__(self, body: Callable[..., Any]) -> None:
        if not callable(body):
            raise ValidationError(f"fuse got a {type(body).__name__}; use it on a function")
        functools.update_wrapper(self, body, updated=())
        self._fused_body = body
        self._traces: dict[object, Trace] = {}
        self._captures: Captures | None = None
        #: The last trace of tensors alone with one result. Only such arguments can match one of its plans.
        self._shortcut: tuple[Callable[[], bool], Callable[..., Any], tuple[Any, ...]] | None = None

    def __call__(self, *arguments: Any, out: Any = None, **keywords: Any) -> Any:
        if self._shortcut and not keywords:
            are_unchanged, call, captured = self._shortcut
            if are_unchanged() and (result := call(*(arguments + captured + (out,)))) is not NotImplemented:
                return result
        return self._call(arguments, out, keywords)

    def _call(self, arguments: tuple[Any, ...], out: Any, keywords: dict[str, Any]) -> Any:
        trace = known = None if keywords else self._traces.get(tuple(map(type, arguments)))
        tensors: Sequence[Any] = arguments
        if trace is None or not trace.captures.are_unchanged():
            self._shortcut = None
            if out is None and Traced in map(type, (*arguments, *keywords.values())):
                return self._fused_body(*arguments, **keywords)
            trace, tensors = self.traced(arguments, keywords)
        function, captured, returns_tuple, captures = trace
        if not returns_tuple and type(out) is not tuple:
            result = function.call(*tensors, *captured, out)
            if trace is known:
                self._shortcut = captures.are_unchanged, function.call_if_planned, captured
            return result
        count = function.operation.result_count
        outs = (None,) * count if out is None else out if isinstance(out, tuple | list) else (out,)
        if len(outs) != count:
            raise ValidationError(
                f"out has {len(outs)} arrays, but the function has {count} results; use a tuple of {count}"
            )
        results = function.call(*tensors, *captured, *outs)
        return (results,) if returns_tuple and count == 1 else results

    def kept_trace(self, arguments: Sequence[Any]) -> Trace | None:
        """An earlier trace that holds for these arguments, whatever the shapes of their tensors."""
        trace = self._traces.get(tuple(_key_parts(arguments)[0]))
        return trace if trace is not None and trace.captures.are_unchanged() else None

    def traced(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[Trace, list[Any]]:
        """The trace for these arguments, and the tensors among them."""
        values = [*arguments, *keywords.values()]
        parts, tensors = _key_parts(values)
        key = None if None in parts else (*parts, *keywords)
        trace = self._traces.get(key)
        if trace is not None and trace.captures.are_unchanged():
            return trace, tensors
        captures = self._captures
        if captures is None or (captures.are_known and not captures.are_unchanged()):
            captures = self._captures = Captures(self._fused_body)
        tape = Tape()
        given = [
            tape.input(value) if isinstance(part, type) else value for value, part in zip(values, parts, strict=True)
        ]
        try:
            returned = self._fused_body(
                *given[: len(arguments)], **dict(zip(keywords, given[len(arguments) :], strict=True))
            )
            recipe = _recipe_of(tape, returned)
        finally:
            tape.is_open = False
        trace = Trace(
            function_of(recipe), tuple(tape.tensors[len(tensors) :]), isinstance(returned, tuple | list), captures
        )
        if key is not None and captures.are_known and not tape.was_inspected:
            if len(self._traces) >= _MAX_TRACES:
                self._traces.clear()
            self._traces[key] = trace
        return trace, tensors

    @cached_property
    def kernel(self) -> type[FusedKernel]:
        """This function as a kernel class, with `configure(*arguments, dst=None)`."""
        return type("FusedKernel", (FusedKernel,), {"fused": staticmethod(self)})

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<fused function {getattr(self, '__qualname__', self._fused_body)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (pickled_by_value(self._fused_body),)


def _key_parts(values: Sequence[Any]) -> tuple[list[object], list[Any]]:
    """The class of each tensor, the spelling of each constant and `None` for the rest; and the tensors."""
    tensors: list[Any] = []
    parts: list[object] = []
    for value in values:
        cls = type(value)
        if cls is np.ndarray or (cls not in (int, float) and is_tensor(value)):
            tensors.append(value)
            parts.append(cls)
        else:
            is_key = cls in (int, float) or (cls is not tuple and is_constant(value))
            parts.append(spelling(value) if is_key else None)
    return parts, tensors


def _unpickled(body: bytes) -> Fused:
    return Fused(pickle.loads(body))


def _recipe_of(tape: Tape, returned: Any) -> Recipe:
    results = returned if isinstance(returned, tuple | list) else (returned,)
    if not 1 <= len(results) <= MAX_RESULTS or not all(
        isinstance(each, Traced | np.ndarray | CodedTensor) for each in results
    ):
        raise ValidationError(
            f"the fused function returned a {type(returned).__name__}; return a value computed from an array "
            f"argument, or a tuple of up to {MAX_RESULTS}"
        )
    outputs = tuple([tape.slot_of(each) for each in results])
    return Recipe(tuple(tape.values), outputs)


def fuse(body: Callable[..., Any]) -> Fused:
    """Turn a function of fastk's elementwise functions and operators into one pass with no temporaries.

    The result has the bits of the unfused calls. It takes `out=`, which is the `out` of the last call,
    or a tuple of them for several results.

    >>> @fuse
    ... def brighten(image, gain):
    ...     return image * gain + 10
    >>> brighten(np.array([10, 200], np.uint8), 1.5)
    array([ 25, 255], dtype=uint8)
    """
    return Fused(body)
