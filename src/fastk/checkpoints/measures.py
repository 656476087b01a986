"""How far one tensor's values are from another's."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastk.checkpoints.weights import values
from fastk.core.arrays import Array
from fastk.core.tensors import Tensor

#: An estimate measures this share of a slab, but at least this many elements.
_SHARE, _FEWEST = 1 / 32, 1 << 16


class SquaredError(NamedTuple):
    """Two sums of squares. Those of slabs and of tensors can be added up."""

    squared_difference: float = 0.0
    squared_reference: float = 0.0

    def plus(self, other: "SquaredError") -> "SquaredError":
        return SquaredError(
            self.squared_difference + other.squared_difference, self.squared_reference + other.squared_reference
        )

    @property
    def relative(self) -> float:
        """The root mean square of the differences, over that of the reference."""
        if not self.squared_difference:
            return 0.0
        return math.sqrt(self.squared_difference / self.squared_reference) if self.squared_reference else math.inf


def error(reference: Tensor, other: Tensor) -> SquaredError:
    """Equal infinities do not differ, and nor do two NaNs. Any other value that is not finite differs infinitely."""
    with np.errstate(all="ignore"):
        if all(map(_fits_float32, (reference, other))):
            first, second = (values(slab, np.dtype(np.float32)) for slab in (reference, other))
            quick = SquaredError(_squares(first - second), _squares(first))
            if math.isfinite(sum(quick)) and quick.squared_reference > 2.0**-60:
                return quick
        # Float32 overflowed or underflowed, or there are values that are not finite.
        first, second = (np.asarray(slab).reshape(-1) for slab in (reference, other))
        differs = (first != second) & ~(np.isnan(first) & np.isnan(second))
        first, second = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (first, second))
        difference = _squares(np.abs(first[differs] - second[differs]))
        return SquaredError(
            math.inf if math.isnan(difference) else difference, _squares(np.abs(first[np.isfinite(first)]))
        )


def estimated(reference: Tensor, other: Tensor, unit: int) -> SquaredError:
    """The error of a slab, estimated from its first `unit`s. Measuring all would take longer than converting it."""
    count = min(-(-max(int(reference.size * _SHARE), _FEWEST) // unit) * unit, reference.size)
    first, second = (slab[: len(slab) * count // slab.size] if slab.ndim else slab for slab in (reference, other))
    return SquaredError(*(total * reference.size / count for total in error(first, second)))


def _fits_float32(slab: Any) -> bool:
    return not isinstance(slab, np.ndarray) or ("float" in slab.dtype.name and slab.itemsize <= 4)


def _squares(x: Array) -> float:
    """Short runs are summed in the type of `x`, which is fast, and their sums in float64, which is accurate."""
    runs, rest = x[: x.size & -1024].reshape(-1, 1024), x[x.size & -1024 :]
    return float(np.einsum("ij,ij->i", runs, runs).sum(dtype=np.float64)) + float(np.einsum("i,i", rest, rest))
