"""Reading a user's look-up table as a `Table`, so that changing the array later can never give stale results."""

from functools import lru_cache
from typing import Any

import numpy as np

from fastk.core.numbers import Table, TableForm
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import codes_of
from fastk.runtime.arguments import canonical_tensor

_MOST_ENTRIES, _MOST_REMEMBERED = 1 << 16, 24
#: The native entry knows a form by its identity.
_form_of = lru_cache(maxsize=256)(TableForm)
#: The latest table of each type and shape of NumPy array, and the one that each recent array had.
_latest: dict[object, Table] = {}


def starts_with(known: bytes, array: Any) -> bool:
    """Whether the bytes of an array are the first of `known`. A dense one is compared without a copy."""
    try:
        return known.startswith(array)
    except (ValueError, BufferError):
        return known.startswith(array.tobytes())


def as_table(value: Any, argument: str = "table") -> Any:
    """A table with the same entries as a recent one is that one, and so finds any plan of its own."""
    if type(value) is not np.ndarray:
        # A fused body's tape reads its own values.
        return value if isinstance(value, Table) or hasattr(type(value), "tape") else _read(value, argument)
    kind = value.dtype, value.shape
    table = _latest.get(own := (id(value), kind)) or _latest.get(kind)
    if table and starts_with(table.entries, value):
        return table
    if not value.dtype.isnative:
        return _read(value, argument)
    new = Table(table.form, value.tobytes().ljust(len(table.entries), b"\0")) if table else _read(value, argument)
    if len(_latest) >= _MOST_REMEMBERED:
        _latest.clear()
    _latest[own] = _latest[kind] = new
    return new


def as_configured_table(configured: TensorInfo, given: Any) -> Table:
    """A kernel takes a plain array as the codes of the table that it was configured for."""
    table: Table = as_table(given)
    is_codes = type(given) is np.ndarray and given.dtype == configured.data_type.dtype
    if is_codes and configured.data_type is not table.form.data_type:
        return Table(_form_of(configured.data_type, configured.quantization, table.form.length), table.entries)
    return table


def _read(value: Any, argument: str) -> Table:
    """A kernel is configured with the description of a table, which gives one of zeros."""
    tensor = None if isinstance(value, TensorInfo) else canonical_tensor(value, argument)
    info = value if tensor is None else TensorInfo.of(tensor, argument)
    is_per_axis = info.quantization is not None and info.quantization.axis is not None
    if info.ndim != 1 or not 1 <= info.size <= _MOST_ENTRIES or is_per_axis:
        raise ValidationError(
            f"{argument} has shape {info.shape}; use 1 to {_MOST_ENTRIES} entries, with one scale if they are quantized"
        )
    form = _form_of(info.data_type, info.quantization, info.size)
    entries = b"" if tensor is None else codes_of(tensor).tobytes()
    return Table(form, entries.ljust(form.padded_length * info.data_type.itemsize, b"\0"))
