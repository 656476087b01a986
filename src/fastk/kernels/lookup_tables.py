"""Reading a user's look-up table as a `Table`, so that changing the array later can never give stale results."""

from functools import lru_cache
from typing import Any

import numpy as np

from fastk.core.numbers import Table, TableForm
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import codes_of
from fastk.runtime.arguments import canonical_tensor

_MOST_ENTRIES, _MOST_FORMS = 1 << 16, 16
#: The native entry knows a form by its identity.
form_of = lru_cache(maxsize=256)(TableForm)
#: The latest table for each type and shape of a NumPy array whose bytes can be taken as they are.
_latest: dict[object, Table] = {}


def starts_with(known: bytes, array: Any) -> bool:
    """Whether the bytes of an array are the first of `known`. A dense one is compared without a copy."""
    try:
        return known.startswith(array)
    except (ValueError, BufferError):
        return known.startswith(array.tobytes())


def as_table(value: Any, argument: str = "table") -> Any:
    """A table with the same entries as the latest of its form is that one, and so finds any plan of its own."""
    if type(value) is not np.ndarray:
        # A fused body's tape reads its own values.
        return value if isinstance(value, Table) or hasattr(type(value), "tape") else _read(value, argument)
    key = value.dtype, value.shape
    if (table := _latest.get(key)) is None:
        table = _read(value, argument)
        if value.dtype.isnative:
            if len(_latest) >= _MOST_FORMS:
                _latest.clear()
            _latest[key] = table
    elif not starts_with(table.entries, value):
        table = _latest[key] = Table(table.form, value.tobytes().ljust(len(table.entries), b"\0"))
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
    form = form_of(info.data_type, info.quantization, info.size)
    entries = b"" if tensor is None else codes_of(tensor).tobytes()
    return Table(form, entries.ljust(form.padded_length * info.data_type.itemsize, b"\0"))
