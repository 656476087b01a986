"""The adapter for xarray and pandas. fastk pairs elements by position, so it refuses labels that disagree."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from fastk.core.arrays import Array, converted
from fastk.core.status import ValidationError


def as_array(value: Any, argument: str, *, writable: bool | None = None) -> Array:
    if _is_pandas(value) and hasattr(value, "isna"):
        dtypes = value.dtypes if value.ndim == 2 and hasattr(value, "columns") else [value.dtype]
        # NumPy's types hold a missing value as NaN. pandas' own types keep a mask beside the values.
        may_have_mask = not all(isinstance(dtype, np.dtype) for dtype in dtypes)
        if may_have_mask and np.asarray(value.isna()).any():
            raise ValidationError(f"{argument} has missing values, whose mask would be lost; pass .fillna(value)")
    return converted(value, argument, writable=bool(writable))


def _is_pandas(value: object) -> bool:
    return any(base.__module__.partition(".")[0] == "pandas" for base in type(value).__mro__)


def _labels(value: Any) -> list[tuple[Any, Any]]:
    """The name and the index of each axis, from the last one. Either may be `None`."""
    if _is_pandas(value):
        return [(None, index) for index in reversed(getattr(value, "axes", ()))]
    indexes = getattr(value, "indexes", {})
    return [(name, indexes.get(name)) for name in reversed(list(getattr(value, "dims", ())))]


def check_aligned(operands: Sequence[Any]) -> None:
    for first, second in combinations(map(_labels, operands), 2):
        for axis, ((name, index), (other_name, other_index)) in enumerate(zip(first, second, strict=False), 1):
            names_differ = name is not None and other_name is not None and name != other_name
            if names_differ or not (index is None or other_index is None or index.equals(other_index)):
                raise ValidationError(
                    f"the operands' labels differ along axis {-axis}, and fastk pairs elements by position; "
                    "align and transpose them first, or pass their .values"
                )
