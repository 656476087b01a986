"""Default quantized results. Functions take codes and parameters, and return codes."""

from typing import Any, NamedTuple

import numpy as np

from tests.reference import floating
from tests.reference.integer import limits

f32, f64 = np.float32, np.float64


class Q(NamedTuple):
    """The arguments of `QuantizationInfo`, in order."""

    scale: Any
    zero_point: Any = 0
    axis: int | None = None
    block_size: int | None = None


def spread(q, shape):
    """The float32 scale and int64 zero point of every element, as arrays that broadcast to `shape`."""
    q = Q(*q)
    scale = np.asarray(q.scale, f32)
    parameters = scale, np.broadcast_to(q.zero_point, scale.shape).astype(np.int64)
    if q.axis is None:
        return parameters
    if q.block_size is None:
        others = [axis for axis in range(len(shape)) if axis != q.axis % len(shape)]
        return tuple(np.expand_dims(values, others) for values in parameters)
    blocks = np.arange(shape[q.axis]) // q.block_size
    return tuple(values.take(blocks, q.axis) for values in parameters)


def centred(codes, q):
    """`codes - zero_point` as int64, and the scales."""
    scale, zero_point = spread(q, codes.shape)
    return codes.astype(np.int64) - zero_point, scale


def real(codes, q):
    steps, scale = centred(codes, q)
    return steps * f64(scale)


def to_codes(steps, zero_point, dtype):
    """`rint(steps) + zero_point`, saturated. NaN gives the zero point."""
    steps = np.where(np.isnan(steps), 0, np.rint(f64(steps)))
    return np.clip(steps + zero_point, *limits(dtype)).astype(np.int64).astype(dtype)


@np.errstate(all="ignore")
def quantize(x, q, dtype):
    scale, zero_point = spread(q, x.shape)
    return to_codes(x.astype(floating.compute_type(x.dtype)) / scale, zero_point, dtype)


@np.errstate(all="ignore")
def dequantize(codes, q):
    steps, scale = centred(codes, q)
    return floating.cast(f32(steps) * scale, f32, saturate=True)


def requantize(codes, q, qo, dtype, *, scale=1):
    return quantize(real(codes, q) * scale, qo, dtype)


@np.errstate(all="ignore")
def binary(op, a, qa, b, qb, qo, dtype, *, scale=1):
    """An operand whose parameters are None is a real number."""
    if op not in ("mul", "add", "sub") or qa is None or qb is None:
        x, y = (f64(codes) if q is None else real(codes, q) for codes, q in ((a, qa), (b, qb)))
        return quantize(floating.OPERATIONS[op](x, y) * scale, qo, dtype)
    (a, sa), (b, sb) = centred(a, qa), centred(b, qb)
    so, zo = spread(qo, np.broadcast(a, b).shape)
    if op == "mul":
        return to_codes(f32(a * b) * (sa * sb / so * f32(scale)), zo, dtype)
    return to_codes(floating.OPERATIONS[op](f32(a) * (sa / so), f32(b) * (sb / so)), zo, dtype)


@np.errstate(all="ignore")
def clamp(codes, q, low=None, high=None):
    bounds = -np.inf if low is None else low, np.inf if high is None else high
    low, high = (quantize(np.full(codes.shape, bound, f32), q, codes.dtype) for bound in bounds)
    return np.clip(*(x.astype(np.int64) for x in (codes, low, high))).astype(codes.dtype)
