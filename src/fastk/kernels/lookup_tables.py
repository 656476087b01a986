"""`Table`: a user's look-up table, as an option that cannot change."""

from functools import lru_cache
from typing import Any

import numpy as np

from fastk.core.data_type import ElementType
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import codes_of
from fastk.runtime.arguments import Constant, canonical_tensor


class Table(Constant):
    """A copy of the entries of a look-up table."""

    def __init__(self, data_type: ElementType, quantization: QuantizationInfo | None, entries: bytes) -> None:
        self.data_type, self.quantization, self.entries = data_type, quantization, entries


_MOST_ENTRIES = 1 << 16
_interned_table = lru_cache(maxsize=32)(Table)
#: For an array's identity and layout, a list that holds its last table. Comparing with that is quicker than hashing.
_seen_at = lru_cache(maxsize=32)(lambda *array: [None])


def as_table(value: Any, argument: str = "table") -> Table:
    """The one `Table` with these entries, so that changing the array later can never give stale results."""
    seen: list[Any] = (
        _seen_at(id(value), value.dtype, value.shape, value.strides) if type(value) is np.ndarray else [None]
    )
    if (table := seen[0]) and table.entries.startswith(value):  # This compares bytes without copying the array.
        return table  # type: ignore[no-any-return]
    if isinstance(value, Table):
        return value
    tensor = canonical_tensor(value, argument)
    info = TensorInfo.of(tensor, argument)
    is_per_axis = info.quantization is not None and info.quantization.axis is not None
    if info.ndim != 1 or not 1 <= info.size <= _MOST_ENTRIES or is_per_axis:
        raise ValidationError(
            f"{argument} has shape {info.shape}; use 1 to {_MOST_ENTRIES} entries, with one scale if they are quantized"
        )
    table = _interned_table(info.data_type, info.quantization, codes_of(tensor).tobytes())
    if type(value) is np.ndarray and value.dtype.kind in "iuf" and value.dtype.isnative and value.flags.c_contiguous:
        seen[0] = table
    return table
