"""Seeing lists, buffers and other libraries' tensors as NumPy arrays."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from fastk.core.status import ValidationError
from fastk.system.loading import imported

Array: TypeAlias = npt.NDArray[Any]

#: For another library's top-level package, its adapter: a module of `fastk.interop` that is imported when the first of
#: that library's arrays arrives. An adapter has `as_array`, and may have:
#:
#: - `apply`, which takes over a function's call, and the rest of `dask_arrays.__all__`, if the arrays are lazy;
#: - `note_written`, if the library tracks writes;
#: - `check_aligned`, if the library pairs elements by their labels;
#: - `fake_quantize`, if the library has gradients.
ADAPTERS = {"torch": "torch_tensors", "dask": "dask_arrays", "pandas": "labelled", "xarray": "labelled"}
#: The `as_array` of each class whose instances can be viewed in place. Adapters add theirs; subclasses do not count.
VIEWERS: dict[type, Callable[..., Array]] = {}
_SEQUENCES = (list, tuple, deque)


def adapter_for(value: Any) -> Any:
    """The adapter of the library that `value` comes from, or `None`."""
    return adapter_of_class(value.__class__)


@lru_cache(maxsize=256)
def adapter_of_class(cls: type) -> Any:
    packages = (base.__module__.partition(".")[0] for base in cls.__mro__)
    return next((imported(f"fastk.interop.{ADAPTERS[name]}") for name in packages if name in ADAPTERS), None)


def is_lazy(value: object) -> bool:
    """Whether `value` is an array that has yet to be computed."""
    return type(value) is not np.ndarray and hasattr(adapter_for(value), "apply")


def _is_labelled(value: object) -> bool:
    return type(value) is not np.ndarray and hasattr(adapter_for(value), "check_aligned")


def detached(value: Any) -> Any:
    """A torch tensor without its gradient. Anything else comes back as it is."""
    return value.detach() if hasattr(value, "detach") else value


def as_array(value: Any, argument: str, *, writable: bool | None = None) -> Array:
    """`value` as an `ndarray`, never as a subclass. `argument` is its name in errors.

    `writable` is `True` for an array that the call writes, which is refused if it would have to be copied, and
    `False` for one that the call only reads. `None` is for an array that outlives the call, whose owner must not
    move its memory afterwards.
    """
    if type(value) is np.ndarray:
        return value
    if adapter := adapter_for(value):
        return adapter.as_array(value, argument, writable=writable)  # type: ignore[no-any-return]
    for each in _nested(value):
        if isinstance(each, np.ndarray) and hasattr(each, "mask"):
            verb = "is" if each is value else "holds"
            raise ValidationError(f"{argument} {verb} a masked array, whose mask would be lost; pass .filled(value)")
        if _is_labelled(each):
            raise ValidationError(f"{argument} holds a {type(each).__name__}, whose labels would be lost; use .values")
    return converted(value, argument, writable=bool(writable))


def converted(value: Any, argument: str, *, writable: bool) -> Array:
    """`value` as NumPy converts it, with a `ValidationError` where NumPy cannot."""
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
    """Gives any object's `__dlpack__` a class, since NumPy 2.0 does not look for it on instances."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __dlpack__(self, **options: Any) -> Any:
        return self.value.__dlpack__(**options)


def from_dlpack(value: Any, *, writable: bool | None) -> Array:
    array = np.from_dlpack(value)
    if not writable or array.flags.writeable:
        return array
    # NumPy 2.0 knows only the first version of DLPack, and marks all its arrays read-only. In that version a producer
    # refuses to export read-only memory, so the memory is writable if this export succeeds.
    value.__dlpack__()
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def _nested(value: Any) -> Iterator[Any]:
    """`value`, or the items of its nested lists. Lists of nothing but Python numbers are skipped."""
    pending, seen = [value], set()
    while pending:
        each = pending.pop()
        if not isinstance(each, _SEQUENCES):
            yield each
        elif id(each) not in seen and not {int, float, bool, complex}.issuperset(map(type, each)):
            seen.add(id(each))
            pending.extend(each)


def check_aligned(operands: Iterable[Any]) -> None:
    """Refuse operands whose labels would pair their elements differently from their positions."""
    labelled = list(filter(_is_labelled, operands))
    if len(labelled) > 1:
        adapter_for(labelled[0]).check_aligned(labelled)


def writing(outs: Sequence[Any], function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, which writes to views of `outs`, and tell their libraries that they have changed.

    They are also told if it fails halfway, but not after a `ValidationError`, which comes before any write.
    """
    try:
        return function(*arguments)
    except ValidationError:
        outs = ()
        raise
    finally:
        for out in outs:
            if out is not None and (note := getattr(adapter_for(out), "note_written", None)):
                note(out)
