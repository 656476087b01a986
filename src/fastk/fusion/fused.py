"""`fuse`: a Python function of elementwise operations and reductions as one kernel."""

import functools
import operator
import sys
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

from fastk.core.caching import cached_property
from fastk.core.status import ValidationError
from fastk.fusion.body import HasBody
from fastk.fusion.captures import MISSING
from fastk.fusion.explanation import explanation
from fastk.fusion.kernel import FusedKernel
from fastk.fusion.placeholder import known
from fastk.fusion.traced import Traced
from fastk.fusion.tracing import Trace, Tracer
from fastk.kernels.function import Symbolic
from fastk.system.loading import LazyModule

if TYPE_CHECKING:
    from fastk.jit.native import shortcut as native
else:
    native = LazyModule("fastk.jit.native.shortcut")  # It needs LLVM.

#: How many kinds of call may take turns without leaving native code.
_MOST_SHORTCUTS = 6


class Fused(HasBody):
    """The result of `fuse`."""

    def __init__(self, body: Callable[..., Any]) -> None:
        if not callable(body):
            raise ValidationError(f"fuse got a {type(body).__name__}; use it on a function")
        functools.update_wrapper(self, body, updated=())
        self._tracer = Tracer(body)
        self._body = self._tracer.body
        #: What a call goes to: a chain of so many native shortcuts, which ends in `_call`.
        self._current: Callable[..., Any] = self._call
        self._shortcut_count = 0
        #: For `explain`: the latest trace, or else its doubt.
        self._latest: Trace | str = ""

    if TYPE_CHECKING:

        def __call__(self, *arguments: Any, out: Any = None, **keywords: Any) -> Any: ...

    else:
        # As a property, a call reaches the shortcut without running any Python code.
        __call__ = property(operator.attrgetter("_current"))

    def _call(self, /, *arguments: Any, **given: Any) -> Any:
        keywords = dict(given)
        out, values = keywords.pop("out", None), (*arguments, *keywords.values())
        if any(isinstance(each, Symbolic) for each in values):
            return self._inside_another(arguments, keywords, out)
        trace, sources = self._tracer.traced(arguments, keywords)
        count = trace.recipe.result_count
        self._latest = trace.doubt or trace  # One that is in doubt may hold arrays of the call.
        outs = (None,) * count if out is None else out if isinstance(out, tuple) else (out,)
        outs = tuple(out) if trace.returns_tuple and isinstance(out, list) else outs
        if len(outs) != count:
            raise ValidationError(
                f"out has {len(outs)} arrays, but the function has {count} results; use a tuple of {count}"
            )
        results = trace.function.call(*sources, *outs)
        if trace.returns_tuple and count == 1:
            return (results,)
        if not trace.doubt and (out is None or type(out) is tuple or count == 1):
            self._add_shortcut(trace, arguments, given)
        return results

    def _inside_another(self, arguments: tuple[Any, ...], keywords: dict[str, Any], out: Any) -> Any:
        """Called by another fused body with its traced values, this one becomes a part of that."""
        traced = next((each for each in (*arguments, *keywords.values()) if isinstance(each, Traced)), None)
        if traced is None:
            return self(*known(arguments), out=out, **{name: known(each) for name, each in keywords.items()})
        if out is not None:
            raise ValidationError("out= has no place inside a fused function; return the value instead")
        return self._tracer.run(self._body.function, traced.tape, arguments, keywords)

    def _add_shortcut(self, trace: Trace, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        count = self._shortcut_count = self._shortcut_count % _MOST_SHORTCUTS + 1
        captures = trace.captures
        self._current = native.shortcut(
            native.Shortcut(
                types=tuple(map(type, (*arguments, *keywords.values()))),
                keywords=tuple(map(sys.intern, keywords)),
                reads=tuple(map(tuple, captures.watched.values())),
                missing=MISSING,
                lists=tuple(captures.lists),
                sources=trace.extras if trace.extras is not None and not captures.checks else trace.checked_sources,
                no_outs=(None,) * trace.recipe.result_count,
                call=trace.function.call,
                otherwise=self._current if count > 1 else self._call,
            )
        )

    def explain(self, *arguments: Any, **keywords: Any) -> str:
        """Says whether the Python body runs on every call, whether a call takes a slow route, and why.

        It is about a call with these arguments, which is not made, or else about the latest call.
        """
        keywords.pop("out", None)
        if arguments or keywords:
            return explanation(self._body, *self._tracer.traced(arguments, keywords))
        return explanation(self._body, self._latest)

    @cached_property
    def kernel(self) -> type[FusedKernel]:
        """This function as a kernel class, with `configure(*arguments, dst=None)`."""
        return type("FusedKernel", (FusedKernel,), {"fused": staticmethod(self), "__module__": __name__})

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<fused function {getattr(self, '__qualname__', self._body.function)}>"


def fuse(body: Callable[..., Any]) -> Fused:
    """Turn a function of fastk's elementwise functions, operators and reductions into one pass over memory.

    The fused function takes the arguments of `body`, and `out=`: an array, or a tuple of them if `body` returns
    several. Unless `body` has such parameters itself, it also takes `dtype=` and `rounding=` for its results.
    fastk's functions give the bits of the unfused calls. Python's operators on integers are exact, and
    their value is rounded and saturated only where it is returned or passed to a function. The fused function's
    `kernel` is a `Kernel` class for it.

    >>> @fuse
    ... def brighten(image, gain):
    ...     return image * gain + 10
    >>> brighten(np.array([10, 200], np.uint8), 1.5)
    array([ 25, 255], dtype=uint8)
    """
    return Fused(body)
