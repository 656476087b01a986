"""`fuse`: a Python function of elementwise operations and reductions as one kernel."""

import functools
import operator
import pickle
from collections.abc import Callable, Sequence
from fractions import Fraction
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastk.core.caching import cached_property
from fastk.core.numbers import is_value
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import VARIABLE_TYPES
from fastk.core.status import ValidationError
from fastk.core.tensors import CodedTensor
from fastk.fusion.captures import MISSING, Captures, is_constant
from fastk.fusion.kernel import FusedKernel
from fastk.fusion.placeholder import Placeholder
from fastk.fusion.tape import Tape, is_tensor
from fastk.fusion.traced import Traced
from fastk.jit.native.call_records import MAX_RESULTS
from fastk.kernels.function import Function
from fastk.kernels.phases import function_of
from fastk.kernels.recipe import Recipe
from fastk.runtime.arguments import spelling
from fastk.system.loading import LazyModule

if TYPE_CHECKING:
    from fastk.jit.native import shortcut as native
    from fastk.jit.numba import internals
else:
    internals, native = LazyModule("fastk.jit.numba.internals"), LazyModule("fastk.jit.native.shortcut")

_MAX_TRACES = 64
_PLACEHOLDER_TYPES = frozenset({*VARIABLE_TYPES, Fraction, QuantizationInfo})


class Trace(NamedTuple):
    """What a body does, as a recipe and the function that runs it.

    The function takes the body's arguments at `places`, then the `extras`, and then the outs.
    """

    recipe: Recipe
    function: Function
    places: Sequence[int]
    #: The sources that the body captured or computed, as they were when it was traced.
    known: tuple[Any, ...]
    #: For each of those that it computed from its arguments, the place in `known` and how to compute it again.
    derived: Sequence[tuple[int, Callable[[Sequence[Any]], Any]]]
    returns_tuple: bool
    #: `None` if the trace holds for one call only.
    captures: Captures | None

    def extras(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The sources that are not arguments, for a call with these `arguments`."""
        if not self.derived:
            return self.known
        extras = list(self.known)
        for place, derive in self.derived:
            extras[place] = derive(arguments)
        return tuple(extras)

    def sources(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        return *[arguments[at] for at in self.places], *self.extras(arguments)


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
        #: The positions of the numbers and quantizations whose values the body looks at.
        self._demanded: frozenset[int] = frozenset()
        #: What a call goes to: `_call`, or the native shortcut for the latest trace.
        self._current: Callable[..., Any] = self._call

    if TYPE_CHECKING:

        def __call__(self, *arguments: Any, out: Any = None, **keywords: Any) -> Any: ...

    else:
        # As a property, a call reaches the shortcut without running any Python code.
        __call__ = property(operator.attrgetter("_current"))

    def _shortcut(self, trace: Trace, captures: Captures) -> Callable[..., Any]:
        """A native call path for a trace with one result. Arguments that match none of its plans go to `_call`."""

        def extras(*arguments: Any) -> tuple[Any, ...]:
            if captures.arrays and not captures.are_unchanged():
                raise LookupError  # The shortcut then falls back on `_call`.
            return trace.extras(arguments)

        known = extras if trace.derived or captures.arrays else trace.known
        return native.shortcut(
            captures.names, captures.attributes, MISSING, known, trace.function.call_if_planned, self._call
        )

    def _call(self, /, *arguments: Any, out: Any = None, **keywords: Any) -> Any:
        values = (*arguments, *keywords.values())
        trace = None if keywords else self._traces.get(tuple(map(type, arguments)))
        if not (trace and trace.captures and trace.captures.are_unchanged()):
            self._current = self._call
            if out is None and Traced in map(type, values):  # Inside another fused body, it becomes a part of that.
                return self._fused_body(*arguments, **keywords)
            trace = self.traced(arguments, keywords)
        function, sources = trace.function, trace.sources(values)
        if not trace.returns_tuple and type(out) is not tuple:
            result = function.call(*sources, out)
            if trace.captures and not keywords and trace is self._traces.get(tuple(map(type, arguments))):
                self._current = self._shortcut(trace, trace.captures)
            return result
        count = function.operation.result_count
        outs = (None,) * count if out is None else out if isinstance(out, tuple | list) else (out,)
        if len(outs) != count:
            raise ValidationError(
                f"out has {len(outs)} arrays, but the function has {count} results; use a tuple of {count}"
            )
        results = function.call(*sources, *outs)
        return (results,) if trace.returns_tuple and count == 1 else results

    def _key_parts(self, values: Sequence[Any]) -> list[object]:
        """What a trace may depend on, for each argument.

        That is the class of one that becomes a source, and the value of a constant. For anything else it is `None`,
        and no trace can be kept.
        """
        parts: list[object] = []
        for position, value in enumerate(values):
            cls = type(value)
            if cls in _PLACEHOLDER_TYPES:
                parts.append(spelling(value) if position in self._demanded else cls)
            elif cls is np.ndarray or is_tensor(value):
                parts.append(cls)
            else:
                parts.append(spelling(value) if cls is not tuple and is_constant(value) else None)
        return parts

    def traced(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Trace:
        """The trace for these arguments. The body runs unless an earlier trace still holds."""
        values = [*arguments, *keywords.values()]
        parts = self._key_parts(values)
        key = *parts, *keywords
        trace = self._traces.get(key)
        if trace and trace.captures and trace.captures.are_unchanged():
            return trace
        captures = self._current_captures()
        # A body whose captures are known has no side effects, so it may be tried with placeholders first.
        is_pure = captures.are_known and None not in parts
        places = [
            at for at, part in enumerate(parts) if isinstance(part, type) and (is_pure or not is_value(values[at]))
        ]
        tape, placeholders = Tape(), {at for at in places if is_value(values[at])}
        for at in places:
            slot = tape.source(values[at])
            values[at] = (
                Placeholder.of_argument(tape, at, values[at], slot) if at in placeholders else Traced(tape, slot)
            )
        named = dict(zip(keywords, values[len(arguments) :], strict=True))
        try:
            returned = self._fused_body(*values[: len(arguments)], **named)
            recipe = _recipe_of(tape, returned)
        except Exception:
            if not placeholders:
                raise
            # Any placeholder may be the cause, unless the body has said which it needs.
            tape.demanded = tape.demanded or placeholders
        finally:
            tape.is_open = False
        if tape.demanded:
            return self._traced_with_values(tape.demanded, arguments, keywords)
        trace = Trace(
            recipe=recipe,
            function=function_of(recipe, tuple(map(is_value, tape.sources))),
            places=places,
            known=tuple(tape.sources[len(places) :]),
            derived=[(place - len(places), derive) for place, derive in tape.derived],
            returns_tuple=isinstance(returned, tuple | list),
            captures=captures if is_pure and not tape.was_inspected else None,
        )
        if trace.captures:
            if len(self._traces) >= _MAX_TRACES:
                self._traces.clear()
            self._traces[key] = trace
        return trace

    def _current_captures(self) -> Captures:
        captures = self._captures
        if captures is None or (captures.are_known and not captures.are_unchanged()):
            captures = self._captures = Captures(self._fused_body)
        return captures

    def _traced_with_values(self, demanded: set[int], arguments: Sequence[Any], keywords: dict[str, Any]) -> Trace:
        """Trace again with the real values. If that fails too, the call is wrong, so the demand is not remembered."""
        before, self._demanded = self._demanded, self._demanded | demanded
        try:
            return self.traced(arguments, keywords)
        except Exception:
            self._demanded = before
            raise

    @cached_property
    def kernel(self) -> type[FusedKernel]:
        """This function as a kernel class, with `configure(*arguments, dst=None)`."""
        return type("FusedKernel", (FusedKernel,), {"fused": staticmethod(self), "__module__": __name__})

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<fused function {getattr(self, '__qualname__', self._fused_body)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (internals.pickled_by_value(self._fused_body),)


def _unpickled(body: bytes) -> Fused:
    return Fused(pickle.loads(body))


def _recipe_of(tape: Tape, returned: Any) -> Recipe:
    results = returned if isinstance(returned, tuple | list) else (returned,)
    are_arrays = all(isinstance(each, Traced | np.ndarray | CodedTensor) for each in results)
    if not are_arrays or not 1 <= len(results) <= MAX_RESULTS:
        raise ValidationError(
            f"the fused function returned a {type(returned).__name__}; return a value computed from an array "
            f"argument, or a tuple of up to {MAX_RESULTS}"
        )
    outputs = tuple([tape.slot_of(each) for each in results])
    return Recipe(tuple(tape.values), outputs, frozenset(tape.constants))


def fuse(body: Callable[..., Any]) -> Fused:
    """Turn a function of fastk's elementwise functions, operators and reductions into one pass over memory.

    The fused function takes the arguments of `body`, and `out=`: an array, or a tuple of them if `body` returns
    several. fastk's functions give the bits of the unfused calls. Python's operators on integers are exact, and
    their value is rounded and saturated only where it is returned or passed to a function. The fused function's
    `kernel` is a `Kernel` class for it.

    >>> @fuse
    ... def brighten(image, gain):
    ...     return image * gain + 10
    >>> brighten(np.array([10, 200], np.uint8), 1.5)
    array([ 25, 255], dtype=uint8)
    """
    return Fused(body)
