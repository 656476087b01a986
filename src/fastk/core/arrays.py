"""Seeing lists, buffers and other libraries' tensors as NumPy arrays."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from fastk.core.loading import imported
from fastk.core.status import ValidationError

Array: TypeAlias = npt.NDArray[Any]

#: Top-level package -> the module of `fastk.interop` that adapts its arrays, imported when the first
#: one arrives. It has `as_array`, and may have:
#:
#: - `apply`, which takes over a function's call, and the rest of `dask_arrays.__all__`, if the arrays are lazy;
#: - `note_written`, if the library tracks writes;
#: - `check_aligned`, if elements are paired by their labels.
ADAPTERS = {"torch": "torch_tensors", "dask": "dask_arrays", "pandas": "labelled", "xarray": "labelled"}
#: Exact types whose instances are in memory -> their `as_array`. Adapters add to it.
VIEWERS: dict[type, Callable[..., Array]] = {}
_NESTS = (list, tuple, deque)


def adapter_for(value: Any) -> Any:
    return adapter_of_class(value.__class__)


@lru_cache(maxsize=256)
def adapter_of_class(cls: type) -> Any:
    packages = (base.__module__.partition(".")[0] for base in cls.__mro__)
    return next((imported(f"fastk.interop.{ADAPTERS[name]}") for name in packages if name in ADAPTERS), None)


def is_lazy(value: object) -> bool:
    """Whether `value` is an array that has yet to be computed."""
    return type(value) is not np.ndarray and hasattr(adapter_for(value), "apply")


def as_array(value: Any, argument: str, *, writable: bool | None = None) -> Array:
    """`value` as an exact `ndarray`.

    With `writable=True`, a value that would have to be copied is refused. With `None` the array may outlive the
    call, so its owner is stopped from moving the memory.
    """
    if type(value) is np.ndarray:
        return value
    if adapter := adapter_for(value):
        return adapter.as_array(value, argument, writable=writable)  # type: ignore[no-any-return]
    for each in _nested(value):
        if isinstance(each, np.ndarray) and hasattr(each, "mask"):
            verb = "is" if each is value else "holds"
            raise ValidationError(f"{argument} {verb} a masked array, whose mask would be lost; pass .filled(value)")
        if hasattr(adapter_for(each), "check_aligned"):
            raise ValidationError(f"{argument} holds a {type(each).__name__}, whose labels would be lost; use .values")
    return converted(value, argument, writable=bool(writable))


def converted(value: Any, argument: str, *, writable: bool) -> Array:
    """NumPy's own conversion."""
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return from_dlpack(_Producer(value), writable=writable)
        source = memoryview(value) if isinstance(value, bytes) else value
        return np.asarray(source, copy=False if writable else None)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        wanted = "an array or a writable buffer" if writable else "an array, a list of numbers or a buffer"
        reason = str(error).partition("\n")[0]
        raise ValidationError(f"{argument} is a {type(value).__name__}; use {wanted} ({reason})") from None


class _Producer:
    """NumPy 2.0 looks for `__dlpack__` on an object's class only."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __dlpack__(self, **options: Any) -> Any:
        return self.value.__dlpack__(**options)


def from_dlpack(value: Any, *, writable: bool | None) -> Array:
    array = np.from_dlpack(value)
    if not writable or array.flags.writeable:
        return array
    # The first protocol, NumPy 2.0's only one, has no flag for writing. It refuses to export read-only memory instead.
    value.__dlpack__()
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def _nested(value: Any) -> Iterator[Any]:
    """`value`, or the items of its nested lists. Lists of nothing but Python numbers are skipped."""
    pending, seen = [value], set()
    while pending:
        each = pending.pop()
        if not isinstance(each, _NESTS):
            yield each
        elif id(each) not in seen and not {int, float, bool, complex}.issuperset(map(type, each)):
            seen.add(id(each))
            pending.extend(each)


def check_aligned(operands: Iterable[Any]) -> None:
    """Refuse operands whose labels pair their elements otherwise than their positions do."""
    labelled = [
        each for each in operands if type(each) is not np.ndarray and hasattr(adapter_for(each), "check_aligned")
    ]
    if len(labelled) > 1:
        adapter_for(labelled[0]).check_aligned(labelled)


def writing(outs: Sequence[Any], function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, which writes to views of `outs`, and tell their libraries unless it refuses."""
    try:
        return function(*arguments)
    except ValidationError:
        outs = ()
        raise
    finally:
        for out in outs:
            if out is not None and (note := getattr(adapter_for(out), "note_written", None)):
                note(out)
