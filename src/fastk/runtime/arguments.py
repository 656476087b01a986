"""Bringing a call's arguments into the forms that the native entry recognises."""

import ctypes
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from fastk.core.arrays import Array
from fastk.core.data_type import Format, element_type, is_torch_dtype
from fastk.core.numbers import Table, is_value
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import is_readable
from fastk.core.status import ValidationError
from fastk.core.tensors import CodedTensor, Tensor, as_tensor, codes_of

_OVERLAP_SEARCH_LIMIT: Any = 100_000


#: The native entry knows these without interning: by their values, or because equal ones are identical.
_AS_THEY_ARE = frozenset({type(None), bool, QuantizationInfo, Table, type})
#: Equal values of these types may still differ, in the sign of a zero or in the types of their items.
_AMBIGUOUS = (float, complex, np.generic, tuple)
#: The most elements of an array that is given as an option.
LONGEST_VECTOR = 4096
_IMMUTABLE = (int, str, tuple, Fraction, Enum, type, np.dtype, Format)


@lru_cache(maxsize=4096, typed=True)
def _interned(value: Any, spelling: object = None) -> Any:
    """The first object that was given with this value, type and spelling."""
    return value


def canonical_option(value: Any) -> Any:
    """One lasting object for all that equal `value`, since a signature knows an option by its identity.

    Raises `TypeError` if `value` could change.
    """
    if type(value) in _AS_THEY_ARE or is_readable(value):
        return value
    if isinstance(value, float | complex | np.generic):
        return _interned(value, repr(value))  # The text tells 0.0 from -0.0.
    if isinstance(value, list | range) or (isinstance(value, tuple) and not _has_only_ints(value)):
        return _interned(tuple([canonical_option(item) for item in value]), repr(value))
    if isinstance(value, _IMMUTABLE):
        return _interned(value)
    if is_torch_dtype(value):
        return element_type(value)
    if getattr(value, "shape", None) == () and not isinstance(value, CodedTensor):
        return canonical_option(as_tensor(value, "an option")[()])
    if getattr(value, "ndim", 0) == 1 and len(value) <= LONGEST_VECTOR:
        return canonical_option(list(np.asarray(as_tensor(value, "an option"))))
    raise TypeError


def spelling(value: Any) -> tuple[object, object]:
    """A key that tells apart values which are equal but may mean different things, such as 0.0 and -0.0."""
    if isinstance(value, QuantizationInfo):
        return value.code_type, value
    if not isinstance(value, _AMBIGUOUS) or (type(value) is float and value):
        return type(value), value
    return type(value), repr(value)


def _has_only_ints(items: tuple[Any, ...]) -> bool:
    return all(type(item) is int or (isinstance(item, tuple) and _has_only_ints(item)) for item in items)


def with_codes(tensor: Tensor, codes: Array) -> Tensor:
    return codes if isinstance(tensor, np.ndarray) else tensor.with_data(codes)


def canonical_tensor(value: object, argument: str, *, writable: bool = False) -> Tensor:
    """`value` with the one dtype object by which signatures know its type. Byte-swapped elements are copied."""
    tensor = as_tensor(value, argument, writable=writable)
    codes = codes_of(tensor)
    dtype = element_type(codes.dtype, argument).dtype
    if codes.dtype is dtype:
        return tensor
    if writable:
        check_writable(codes, argument)
    return with_codes(tensor, codes.view(dtype) if codes.dtype.isnative else codes.astype(dtype))


def canonical_source(value: object, argument: str) -> Any:
    return canonical_option(value) if is_value(value) else canonical_tensor(value, argument)


def array_at(address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array over memory that something else owns."""
    first = np.frombuffer(memoryview((ctypes.c_char * dtype.itemsize).from_address(address)), f"V{dtype.itemsize}")
    return np.lib.stride_tricks.as_strided(first, shape, strides).view(dtype)


def check_writable(out: Array, argument: str) -> None:
    if _overlaps_itself(out):
        raise ValidationError(
            f"{argument} has elements that share memory (shape {out.shape}, strides {out.strides}); "
            "use an array that is not broadcast or a sliding window"
        )
    if not out.flags.writeable:
        raise ValidationError(f"{argument} is read-only; use a writable array, or leave it out")


def _overlaps_itself(array: Array) -> bool:
    if array.flags.forc or not array.size:
        return False
    reach, axes = array.itemsize, sorted(range(array.ndim), key=lambda axis: abs(array.strides[axis]))
    ordered = array.transpose(axes)
    for axis, (step, extent) in enumerate(zip(ordered.strides, ordered.shape, strict=True)):
        # A step within the reach of the inner axes may interleave without colliding, which only a search can tell.
        if extent > 1 and abs(step) < reach:
            inner = ordered[(slice(None),) * (axis + 1) + (0,) * (array.ndim - axis - 1)]
            if shares_memory(inner[..., :1], inner[..., 1:]):
                return True
        reach += abs(step) * (extent - 1)
    return False


def shares_memory(a: Array, b: Array) -> bool:
    """Exact, except that layouts too intricate to decide quickly count as sharing."""
    return bool(np.may_share_memory(a, b, max_work=_OVERLAP_SEARCH_LIMIT))
