"""Seeing lists, buffers and other libraries' tensors as NumPy arrays."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from fastk.core.loading import imported, interop
from fastk.core.status import ValidationError

Array: TypeAlias = npt.NDArray[Any]

#: Top-level package -> the module of `fastk.interop` that adapts its arrays, imported when the first
#: one arrives. It has `as_array`; one for lazy arrays also has `apply`, which takes over a function's call.
ADAPTERS = {"torch": "torch_tensors", "dask": "dask_arrays"}
#: Exact types whose instances are in memory -> their `as_array`. Adapters add to it.
VIEWERS: dict[type, Callable[..., Array]] = {}


def adapter_for(value: Any) -> Any:
    return _adapter_of_class(value.__class__)


@lru_cache(maxsize=256)
def _adapter_of_class(cls: type) -> Any:
    packages = (base.__module__.partition(".")[0] for base in cls.__mro__)
    return next((interop(ADAPTERS[name]) for name in packages if name in ADAPTERS), None)


def is_lazy(value: object) -> bool:
    """Whether `value` is an array that has yet to be computed."""
    return type(value) is not np.ndarray and hasattr(adapter_for(value), "apply")


def as_array(value: Any, argument: str, *, writable: bool = False) -> Array:
    """`value` as an exact `ndarray`. With `writable`, one that would be a copy is refused."""
    if type(value) is np.ndarray:
        return value
    if adapter := adapter_for(value):
        return adapter.as_array(value, argument, writable=writable)  # type: ignore[no-any-return]
    if isinstance(value, np.ndarray) and isinstance(value, imported("numpy.ma").MaskedArray):
        raise ValidationError(f"{argument} is a masked array, whose mask would be lost; pass .filled(value)")
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        source = memoryview(value) if isinstance(value, bytes) else value
        return np.asarray(source, copy=False if writable else None)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        wanted = "an array or a writable buffer" if writable else "an array, a list of numbers or a buffer"
        reason = str(error).partition("\n")[0]
        raise ValidationError(f"{argument} is a {type(value).__name__}; use {wanted} ({reason})") from None
