"""`Observer`: calibration from any number of batches, in constant memory."""

from typing import Any, Self

import numpy as np

from fastk.core.arrays import Array
from fastk.core.data_type import TypeLike
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import Real, as_index
from fastk.core.status import ValidationError
from fastk.kernels.order import checked_axes
from fastk.ops.inputs import input_tensor
from fastk.quantization.calibration.distribution import Distribution, widest
from fastk.quantization.calibration.parameters import DEFAULT_PERCENTILE, Choices, Method, other_axes, range_of
from fastk.system.float_mode import in_ieee_mode


class Observer:
    """Takes batches one by one, and gives the parameters for them all. The options are those of `calibrate`.

    The result depends neither on the order of the batches nor on how the values are divided among them, or among
    observers that are then merged. It pickles, so each thread or process can have its own.

    >>> observer = Observer(np.int8, method="minmax", symmetric=True)
    >>> observer.update(np.float32([1, -2])).update(np.float32([31.75])).result()
    QuantizationInfo(scale=0.25, zero_point=0, dtype='int8')
    """

    def __init__(
        self,
        dtype: TypeLike = np.uint8,
        method: Method | str = "mse",
        *,
        axis: int | None = None,
        symmetric: bool = False,
        percentile: Real = DEFAULT_PERCENTILE,
    ) -> None:
        self._choices = Choices.of(dtype, symmetric, method, percentile)
        self._axis = None if axis is None else as_index(axis, "axis")
        #: The two fields of a `Distribution`. The method "minmax" needs no counts, and has `None` for them.
        self._seen: tuple[Array, Array | None] | None = None

    def __repr__(self) -> str:
        codes, symmetric, method, percentile = self._choices
        last = f", percentile={percentile}" * (method is Method.PERCENTILE)
        return f"Observer('{codes.plain}', '{method}', axis={self._axis}, symmetric={symmetric}{last})"

    @in_ieee_mode
    def update(self, batch: Any) -> Self:
        """Take in the values of `batch`, and return this observer.

        A batch with NaN or infinity is refused, and changes nothing.
        """
        x = input_tensor(batch, "batch", "Observer.update")
        axis = None if self._axis is None else checked_axes((self._axis,), x.shape)[0]
        if x.size:
            extremes = range_of(x, other_axes(x.ndim, axis))
            self._choices.check(extremes, "batch")
            is_counted = self._choices.method is not Method.MINMAX
            self._add(extremes, Distribution.of(x, axis, extremes).counts if is_counted else None, "batch")
        return self

    @in_ieee_mode
    def merge(self, other: "Observer") -> Self:
        """Take in all that `other` has seen, and return this observer. Both must have the same options."""
        if not isinstance(other, Observer) or (other._choices, other._axis) != (self._choices, self._axis):
            raise ValidationError(f"other is {other!r}; use an {self!r}")
        if other._seen:
            self._add(*other._seen, "other")
        return self

    def _add(self, extremes: Array, counts: Array | None, argument: str) -> None:
        if self._seen is None:
            self._seen = extremes, counts
            return
        known, known_counts = self._seen
        if extremes.shape != known.shape:
            raise ValidationError(f"{argument} has {extremes.shape[1]} channels, but earlier ones had {known.shape[1]}")
        if counts is None or known_counts is None:
            self._seen = widest(known, extremes), None
        else:
            self._seen = Distribution(known, known_counts).merged(Distribution(extremes, counts))

    @in_ieee_mode
    def result(self) -> QuantizationInfo:
        """The `QuantizationInfo` for all values so far. More batches may follow."""
        if self._seen is None:
            raise ValidationError("the observer has seen no values; call update first")
        extremes, counts = self._seen
        ends = extremes if counts is None else Distribution(extremes, counts).ends(self._choices)
        return self._choices.quantization(*self._choices.parameters_for(ends), self._axis, None)
