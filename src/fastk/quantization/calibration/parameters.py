"""The scale and zero point with which codes span a range, and the choices that lead to that range."""

from collections.abc import Sequence
from enum import StrEnum, auto
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastk.arithmetic.extremes import GREATEST, LEAST
from fastk.arithmetic.operand import Operand
from fastk.core.arrays import Array
from fastk.core.data_type import DataType, element_type, quantized_type
from fastk.core.policies import member_of
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import as_fraction, as_real
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import lazy_adapter
from fastk.ir.lane import F32, F64, I64
from fastk.ir.vec import Vec
from fastk.kernels.elementwise import traced
from fastk.kernels.function import Function
from fastk.kernels.options import Options
from fastk.kernels.order import check_ordered
from fastk.kernels.reduction import Reduction, Rows
from fastk.kernels.results import as_integer_type
from fastk.ops.casts import cast
from fastk.ops.reductions import extreme_of, minmax

_SMALLEST_SCALE = 2.0**-126


class Calibration(Reduction):
    """For each row, the scale and zero point with which the codes span its extremes and zero."""

    def reduced(
        self, sources: Sequence[Operand], rows: Rows, dsts: Sequence[TensorInfo | None], options: Options
    ) -> list[Operand]:
        (x,) = sources
        check_ordered(self.name, x.info)
        low, high = (traced("cast", extreme_of(x, rows, end), dtype=DataType.F64).stored for end in (LEAST, GREATEST))
        codes = as_integer_type(options.dtype or DataType.U8)
        if codes.has_float_codes:
            scale, zero_point = _scale(high.maximum(-low) / -codes.plain.min_value), Vec.constant(0, I64)
        elif options.symmetric or codes.symmetric:
            middle = (codes.min + codes.max + 1) // 2
            scale, zero_point = _scale(high.maximum(-low) / (codes.max - middle)), Vec.constant(middle, I64)
        else:
            low, high, steps = low.minimum(0), high.maximum(0), codes.max - codes.min
            scale = _scale(high / steps - low / steps)
            zero_point = (-low / scale.to(F64)).bounded(steps).rint().to(I64) + codes.min
        infos = (TensorInfo.checked(rows.shape, element) for element in (DataType.F32, DataType.S64))
        return list(map(Operand, infos, (scale, zero_point)))


def _scale(span: Vec) -> Vec:
    """`span` as a float32 scale that is normal, or 1 for a row of zeros."""
    return span.equal(0).select(1, span.maximum(_SMALLEST_SCALE)).to(F32)


#: `row_parameters.call(x, None, None, axes, codes, symmetric)` gives the scales and the zero points.
row_parameters = Function(
    Calibration(name="calibrate", sources=("x",), options=("axis", "dtype", "symmetric"), result_count=2)
)


class Method(StrEnum):
    MINMAX = auto()
    PERCENTILE = auto()
    MSE = auto()


DEFAULT_PERCENTILE = 99.99


class Choices(NamedTuple):
    """The checked options that `calibrate` and `Observer` share."""

    codes: DataType
    symmetric: bool
    method: Method
    percentile: float

    @staticmethod
    def of(dtype: Any, symmetric: Any, method: Any, percentile: Any) -> "Choices":
        codes, chosen = quantized_type(element_type(dtype), "dtype"), member_of(Method, method, "method")
        if not 50 <= (share := float(as_real(percentile, "percentile"))) <= 100:
            raise ValidationError(f"percentile is {percentile}; use 50 to 100")
        if share != DEFAULT_PERCENTILE and chosen is not Method.PERCENTILE:
            raise ValidationError(f"percentile is {percentile}, but method is '{chosen}'; use method='percentile'")
        if codes.has_float_codes and chosen is Method.MSE:
            raise ValidationError(f"method is 'mse', but {codes.plain} codes are floats; use 'percentile', or a Scheme")
        if not isinstance(symmetric, int | np.bool_ | np.integer):
            raise ValidationError(f"symmetric is {symmetric!r}; use True or False")
        return Choices(codes, bool(symmetric) or codes.symmetric or codes.has_float_codes, chosen, share)

    def clipped(self, count: int) -> int:
        """How many of `count` values lie beyond the percentile."""
        return int(count * (100 - as_fraction(self.percentile)) / 100)

    def parameters_for(self, ends: Array) -> tuple[Array, Array]:
        """The scales and zero points for ranges whose two ends lie along the first axis."""
        return row_parameters.call(ends, None, None, 0, self.codes, self.symmetric)  # type: ignore[no-any-return]

    def quantization(
        self, scale: Array, zero_point: Array, axis: int | None, block_size: int | None
    ) -> QuantizationInfo:
        try:
            if axis is None:
                return QuantizationInfo.per_tensor(scale.item(), zero_point.item(), self.codes.plain)
            return QuantizationInfo.per_axis(scale, zero_point, axis, block_size, self.codes.plain)
        except ValidationError:
            raise _not_finite("x") from None

    def check(self, ends: Array, argument: str) -> None:
        """Refuse ranges that have no finite scale."""
        if not np.isfinite(self.parameters_for(ends)[0]).all():
            raise _not_finite(argument)


def _not_finite(argument: str) -> ValidationError:
    return ValidationError(
        f"{argument} has NaN, infinity or a range beyond float32 scales; clamp or replace those values first"
    )


@lru_cache(maxsize=256)
def other_axes(ndim: int, axis: int | None) -> tuple[int, ...] | None:
    return None if axis is None else tuple([other for other in range(ndim) if other != axis])


def computed(*tensors: Any) -> Sequence[Any]:
    """The tensors in memory. Lazy ones are computed together, so that they share their tasks."""
    adapter = lazy_adapter(tensors[0])
    return adapter.computed(*tensors) if adapter else tensors


def range_of(x: Any, axes: tuple[int, ...] | None) -> Array:
    """The least values and then the greatest ones, in float64."""
    if not x.size:
        return np.zeros((2, *[n for axis, n in enumerate(x.shape) if axes is not None and axis not in axes]))
    return np.stack([cast(end, np.float64) for end in computed(*minmax(x, axes))])
