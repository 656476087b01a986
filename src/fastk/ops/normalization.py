"""`softmax`, `layer_norm` and `rms_norm`. Each is a fused body, and has the bits of the calls that it is made of."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from fastk.arithmetic.computed import Computed
from fastk.arithmetic.exact import Exact
from fastk.arithmetic.extremes import GREATEST
from fastk.arithmetic.operand import Operand, OperandLike, infos_of
from fastk.arithmetic.quantized import scale_of
from fastk.core.data_type import DataType, ElementType, Kind, TypeLike
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import SCALAR_TYPES, Real, as_real
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import Tensor, as_tensor
from fastk.formats.codec import compute_lane
from fastk.fusion.fused import fuse
from fastk.fusion.placeholder import Placeholder
from fastk.ir.lane import F32, Lane
from fastk.ir.vec import Vec
from fastk.kernels import results
from fastk.kernels.elementwise import FLOAT, Elementwise, is_per_axis, traced
from fastk.kernels.evaluation import Request, float_value
from fastk.kernels.function import declared
from fastk.kernels.operation import Out, TensorLike
from fastk.kernels.options import Options, read_options
from fastk.kernels.reduction import Axes
from fastk.ops.reductions import Extremes
from fastk.ops.sums import mean, sum
from fastk.ops.unary import exp, sqrt

_WITHOUT_TYPE = (list, tuple, range, str, bytes, type(None), *SCALAR_TYPES)


def _is_byte_coded(x: OperandLike) -> bool:
    """Whether it holds integers or evenly spaced codes of up to 8 bits, in the order of their values."""
    (info,) = infos_of([x])
    q = info.quantization
    is_ordered = q is None or (q.form.has_positive_scales and not is_per_axis(info))
    is_whole = info.data_type.plain.kind is Kind.INTEGER and not isinstance(x, Computed)
    return is_whole and info.data_type.bits <= 8 and is_ordered


class _AsFloat(Elementwise):
    """A cast to the float type of the arithmetic. With `keeps_codes`, a byte-coded operand stays as it is."""

    keeps_codes = False

    def trace(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        (x,) = sources
        assert isinstance(x, Operand)
        if x.info.data_type.kind is Kind.COMPLEX:
            raise ValidationError(f"x is {x.info.data_type}, but only real values can be normalized")
        if self.keeps_codes and _is_byte_coded(x):
            return x
        element = DataType.F32 if compute_lane(x.info.data_type) == F32 else DataType.F64
        return traced("cast", x, dtype=element, keeps_order=options.keeps_order)


class _AsFloatOrBytes(_AsFloat):
    keeps_codes = True


class _MinusPeak(Elementwise):
    def default_type(self, sources: Sequence[OperandLike], options: Options) -> ElementType:
        return DataType.F32 if _is_byte_coded(sources[0]) else super().default_type(sources, options)

    def evaluate(self, request: Request) -> Vec:
        x, peak = request.sources
        assert isinstance(x, Operand) and isinstance(peak, Operand)
        if not _is_byte_coded(x):
            return x.stored - peak.stored
        # The difference fits one byte, so the planner can replace the exponential that follows by a table.
        low, high = (Exact.of(each.stored, results.as_integer_type(x.info.data_type)) for each in (x, peak))
        steps = abs(high - low).to_float(F32)
        return -(steps * scale_of(x.info, F32) if x.info.is_quantized else steps)


class _Peak(Extremes):
    """Like `max`, but a row may be empty. Nothing uses its value then."""

    selects = False


class _SizeBits(Elementwise):
    def default_type(self, sources: Sequence[OperandLike], options: Options) -> ElementType:
        return DataType.S32 if super().default_type(sources, options) is DataType.F32 else DataType.S64

    def evaluate(self, request: Request) -> Vec:
        x = float_value(request.sources[0], compute_lane(*request.types))
        return abs(x).view(Lane("i", x.lane.bits))


class _Unit(Elementwise):
    def default_type(self, sources: Sequence[OperandLike], options: Options) -> ElementType:
        return DataType.F32 if super().default_type(sources, options) is DataType.S32 else DataType.F64

    def evaluate(self, request: Request) -> Vec:
        (peak, eps), lane = request.sources, compute_lane(request.result.data_type)
        assert isinstance(peak, Operand)
        size = peak.stored.max(float_value(eps, lane).sqrt().view(peak.stored.lane))
        bias = (1 << lane.bits - lane.fraction_bits - 2) - 1
        exponent = (size >> lane.fraction_bits) - bias
        is_moderate = (exponent > -bias // 4) & (exponent < bias // 2 - 1)
        return (is_moderate.select(bias, (bias - exponent).max(1)) << lane.fraction_bits).view(lane)


def _eps_in_units(unit: Vec, eps: Vec) -> Vec:
    """It must not underflow to 0, or a large constant row would give 0 / 0."""
    return (eps * unit * unit).max(eps.min(2.0**-126 if eps.lane == F32 else 2.0**-1022))


class _CastLike(Elementwise):
    def trace(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        value, model = sources
        assert isinstance(model, Operand)
        if dst is None and options.dtype is None and options.quantization is None:
            element = model.info.data_type
            options = options._replace(dtype=element if element.kind is Kind.FLOAT else DataType.F32)
        name = "quantize" if results.requested_quantization(dst, options) else "cast"
        shape = results.broadcast_into([info.shape for info in infos_of(sources)], dst)
        if not isinstance(value, Operand):
            dst = TensorInfo.checked(shape, options.dtype or DataType.F32)
        return traced(name, value, dst=dst, **options._asdict())


@declared(_AsFloat())
def _as_float(x: Any, *, out: Any = None) -> Any:
    """`x` in the float type that arithmetic on it uses."""


@declared(_AsFloatOrBytes())
def _as_float_or_bytes(x: Any, *, out: Any = None) -> Any:
    """Like `_as_float`, but a byte-coded `x` stays as it is."""


@declared(_MinusPeak())
def _minus_peak(x: Any, peak: Any, *, out: Any = None) -> Any:
    """`x - peak` as floats. For byte-coded operands it is the difference of the codes times the scale."""


@declared(_Peak((GREATEST,)))
def _peak(x: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The greatest value of each row."""


@declared(_SizeBits())
def _size_bits(x: Any, *, out: Any = None) -> Any:
    """The bits of `abs(x)`, which are in the order of the sizes and cheaper to compare."""


@declared(_Unit())
def _unit(peak: Any, eps: Any, *, out: Any = None) -> Any:
    """A power of two that keeps a row's squares in range, given its greatest `_size_bits`. It is usually 1."""


@declared(Elementwise({FLOAT: _eps_in_units}))
def _scaled_eps(unit: Any, eps: Any, *, out: Any = None) -> Any:
    """`eps` for a row that was multiplied by `unit`."""


@declared(_CastLike())
def _cast_like(
    value: Any, x: Any, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Any = None
) -> Any:
    """`value` in the float type of `x`, or else in float32, unless the options say otherwise."""


@lru_cache(maxsize=256)
def _softmax(axis: Axes, dtype: ElementType | None) -> Callable[..., Any]:
    def body(x: Any, quantization: QuantizationInfo | None = None) -> Any:
        values = _as_float_or_bytes(x)
        powers = exp(_minus_peak(values, _peak(values, axis, keepdims=True)))
        return _cast_like(powers * (1 / sum(powers, axis, keepdims=True)), x, dtype=dtype, quantization=quantization)

    return fuse(body)


def _in_range(x: Any, eps: Real) -> tuple[Any, Any]:
    """`x` as floats and `eps`, scaled for each row so that no square overflows and not all of them underflow."""
    values = _as_float(x)
    unit = _unit(_peak(_size_bits(values), -1, keepdims=True), eps)
    return values * unit, _scaled_eps(unit, eps)


@fuse
def _layer_norm(x: Any, weight: Any, bias: Any, eps: Real) -> Any:
    values, eps = _in_range(x, eps)
    centred = values - mean(values, -1, keepdims=True)
    normalized = centred * (1 / sqrt(mean(centred * centred, -1, keepdims=True) + eps))
    return _cast_like(normalized * _cast_like(weight, values) + _cast_like(bias, values), x)


@fuse
def _rms_norm(x: Any, weight: Any, eps: Real) -> Any:
    values, eps = _in_range(x, eps)
    normalized = values * (1 / sqrt(mean(values * values, -1, keepdims=True) + eps))
    return _cast_like(normalized * _cast_like(weight, values), x)


def _tensor(x: Any) -> Any:
    """A fused body would take a number or a tuple for a constant, and a list for numbers without a type."""
    return as_tensor(x, "x") if isinstance(x, _WITHOUT_TYPE) else x


def _parameter(given: Any, default: float) -> Any:
    """A weight or a bias as a fused body takes it. The default must change no value, so that of a bias is -0.0."""
    return default if given is None else list(given) if isinstance(given, tuple) else given


def _checked_eps(eps: Any) -> Any:
    if not isinstance(eps, Placeholder) and not 0 <= as_real(eps, "eps") < math.inf:  # type: ignore[operator]
        raise ValidationError(f"eps is {eps}; use a finite number that is not negative")
    return eps


def softmax(
    x: TensorLike,
    axis: Axes = -1,
    *,
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    out: Out = None,
) -> Tensor:
    """`e * (1 / sum(e))` along `axis`, for `e = exp(x - max(x))`.

    The result has the type of `out`, else `dtype`, else the float type of `x`, else float32. With `quantization` it
    is a `QTensor`.

    >>> softmax(np.float32([0, 0, -np.inf]))
    array([0.5, 0.5, 0. ], dtype=float32)
    """
    if type(axis) is not int or dtype is not None:
        options = read_options([("axis", axis), ("dtype", dtype)])
        axis, dtype = options.axis, options.dtype
    x, body = _tensor(x), _softmax(axis, dtype)
    return body(x, out=out) if quantization is None else body(x, quantization, out=out)


def layer_norm(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    eps: Real = 1e-5,
    out: Out = None,
) -> Tensor:
    """`c * (1 / sqrt(mean(c * c) + eps)) * weight + bias` along the last axis, for `c = x - mean(x)`.

    `weight` and `bias` are optional, and broadcast against `x`. The result has the type of `out`, else the float
    type of `x`, else float32.

    >>> layer_norm(np.float32([1, 3]), eps=0)
    array([-1.,  1.], dtype=float32)
    """
    return _layer_norm(_tensor(x), _parameter(weight, 1.0), _parameter(bias, -0.0), _checked_eps(eps), out=out)


def rms_norm(x: TensorLike, weight: TensorLike | None = None, *, eps: Real = 1e-5, out: Out = None) -> Tensor:
    """`x * (1 / sqrt(mean(x * x) + eps)) * weight` along the last axis. The arguments are as for `layer_norm`.

    >>> rms_norm(np.float32([2, -2]), eps=0)
    array([ 1., -1.], dtype=float32)
    """
    return _rms_norm(_tensor(x), _parameter(weight, 1.0), _checked_eps(eps), out=out)
