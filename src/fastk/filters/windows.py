"""What the filters' bodies share: reading their axes, taking the neighbours along those, and running as functions."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.fusion import views
from fastk.fusion.fused import Fused, fuse
from fastk.fusion.kernel import FusedKernel
from fastk.fusion.placeholder import known
from fastk.kernels.configuration import Configuration
from fastk.kernels.function import Symbolic
from fastk.kernels.views.kinds import Padded, Windowed

#: The most neighbours that one loop reads. A larger window is a reduction.
MOST_TAPS = 256
_INTEGERS = frozenset([int])
_UNTYPED = list, tuple, int, float, np.generic


def axes_for(axes: Any, count: int, argument: str) -> tuple[int, ...]:
    """`axes`, or else the first `count`."""
    found = tuple(range(count)) if axes is None else views.integers(axes, "axes")
    if len(found) != count or len(set(found)) < count or not count:
        raise ValidationError(f"axes is {axes}, but {argument} has {count} axes; give as many, and each once")
    return found


def per_axis(given: Any, count: int, argument: str, least: int = 1) -> tuple[int, ...]:
    """One integer for all axes, or one for each."""
    found = views.integers(given, argument)
    if len(found) not in (1, count) or min(found) < least:
        raise ValidationError(
            f"{argument} is {given}; use one integer from {least} on, or one for each of {count} axes"
        )
    return found * (count // len(found))


def hashable(option: Any) -> Any:
    """An option as the key of a cache."""
    if option is None or type(option) is int or (type(option) is tuple and _INTEGERS.issuperset(map(type, option))):
        return option
    option = known(option)
    return tuple(option) if isinstance(option, list | range) or np.ndim(option) else option


def padded(x: Any, axes: Sequence[int], widths: Sequence[tuple[int, int]], mode: str) -> Any:
    return views.recorded(Padded(tuple(widths), mode, axes=tuple(axes)), x)


def windows(x: Any, axes: Sequence[int], lengths: Sequence[int], steps: Sequence[int]) -> Any:
    """Every `step`th window, along new last axes."""
    found = views.recorded(Windowed(tuple(lengths), tuple(axes)), x)
    for axis, step in zip(axes, steps, strict=True):
        found = (
            views.indexed_along(found, axis if axis >= 0 else axis - len(axes), slice(None, None, step))
            if step > 1
            else found
        )
    return found


def neighbours(x: Any, axes: Sequence[int], lengths: Sequence[int], steps: Sequence[int]) -> list[Any]:
    """The value at each place of the windows, in C order."""
    each = windows(x, axes, lengths, steps)
    return [each[(..., *place)] for place in itertools.product(*map(range, lengths))]


@lru_cache(maxsize=256)
def _fused(body: Callable[..., Any], settings: tuple[Any, ...]) -> Fused:
    return fuse(lambda x, *operands: body(x, *settings, *operands))


def applied(body: Callable[..., Any], settings: tuple[Any, ...], x: Any, *operands: Any, out: Any) -> Any:
    """`body(x, *settings, *operands)` as a fused call, or as a part of the body that `x` belongs to.

    Each combination of `settings` is a function of its own. `operands` may change with every call.
    """
    if not isinstance(x, Symbolic):
        return _fused(body, settings)(as_operand(x), *operands, out=out)
    if out is not None:
        raise ValidationError("out= has no place inside a fused function; return the value, and give out= to the call")
    return body(x, *settings, *operands)


def as_operand(x: Any) -> Any:
    """A fused body would take a number or a list for numbers without a type."""
    return np.asarray(x) if isinstance(x, _UNTYPED) else x


class FilterKernel(FusedKernel):
    """`configure` takes the arguments of `function`, with a `TensorInfo` as `x`, and `dst` in the place of `out`."""

    function: ClassVar[Callable[..., Any]]
    fused = fuse(lambda x: x)

    def __init_subclass__(cls, function: Callable[..., Any] | None = None) -> None:
        super().__init_subclass__()
        if function is not None:
            cls.function = staticmethod(function)

    @classmethod
    def _body(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, list[Any]]:
        """The fused function of `x` alone, and what its kernel is configured with."""
        function, options = cls.function, dict(keywords)
        dst = options.pop("dst", None)
        try:
            options = inspect.signature(function).bind(*arguments, **options).arguments
        except TypeError as error:
            raise ValidationError(f"the kernel takes the arguments of {function.__name__}, and dst: {error}") from None
        if not isinstance(source := options.pop("x"), TensorInfo):
            raise ValidationError(f"x is a {type(source).__name__}; use TensorInfo.of(x)")
        options = {name: np.copy(each) if isinstance(each, np.ndarray) else each for name, each in options.items()}
        return fuse(lambda x: function(x, **options)), [source, dst]

    @classmethod
    def _checked(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> Configuration:
        fused, described = cls._body(arguments, keywords)
        return fused.kernel._checked(described, {})  # type: ignore[no-any-return]

    def configure(self, *arguments: Any, **keywords: Any) -> None:
        fused, described = self._body(arguments, keywords)
        kernel = fused.kernel()
        kernel.configure(*described)
        vars(self).pop("window", None)
        vars(self).update(vars(kernel), fused=fused, _given=(arguments, keywords))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), vars(self).get("_given")

    def __setstate__(self, state: Any) -> None:
        self.configure(*state[0], **state[1])
