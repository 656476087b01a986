"""The formulas of other runtimes' vector kernels, on 8-bit codes. Arithmetic is float32 unless widened."""

import numpy as np

from tests.reference.floating import fma
from tests.reference.integer import limits
from tests.reference.quantized import centred, f32, f64, spread, to_codes

RUNTIMES = ("litert", "xnnpack", "onnxruntime", "torch")
ARM64 = ("xnnpack_arm64", "onnxruntime_arm64")


def away(x):
    """Rounds to nearest, ties away from zero."""
    x = f64(x)
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def double_round(x, ratio):
    """LiteRT's MultiplyByQuantizedMultiplier, on unbounded integers."""
    mantissa, exponent = np.frexp(f64(ratio))
    multiplier = away(mantissa * 2**31).astype(np.int64).astype(object)
    left, right = (np.asarray(np.maximum(e, 0)).astype(object) for e in (exponent, -exponent))
    y = ((x.astype(object) << left) * multiplier + 2**30) >> 31
    return np.sign(y) * ((2 * abs(y) + (1 << right)) >> (right + 1))


@np.errstate(all="ignore")
def mul(convention, a, qa, b, qb, qo, *, scale=1):
    """Only "acl" has a `scale`."""
    (x, sa), (y, sb), (so, zo) = centred(a, qa), centred(b, qb), spread(qo, ())
    product, m = x * y, sa * sb / so * f32(scale)
    if convention == "litert":
        steps = double_round(product, f64(sa) * f64(sb) / f64(so))
    elif convention == "xnnpack":
        steps = f32(product) * m
    elif convention == "xnnpack_arm64":
        steps = np.floor(product * f64(m) + 0.5)
    elif convention == "onnxruntime_arm64":
        steps, zo = fma(f32(product), m, f32(zo)), 0
    elif convention == "onnxruntime":
        steps, zo = f32(product) * m + f32(zo), 0
    elif convention == "torch":
        steps = f32(product) * (sa * sb * (1 / so))
    elif 65536 * m + f32(zo) <= 8191:
        steps = (product * int(m * 2**18) + 163840) >> 18
    else:
        steps = (f32(x) * sa) * (f32(y) * sb) * (1 / (so / f32(scale)))
    return to_codes(f64(steps), zo, a.dtype)


@np.errstate(all="ignore")
def add(convention, a, qa, b, qb, qo):
    row = next((axis for axis in range(-1, -max(a.ndim, b.ndim) - 1, -1) if np.broadcast(a, b).shape[axis] != 1), None)
    if convention == "onnxruntime" and (row is None or a.ndim < -row or a.shape[row] == 1):
        a, qa, b, qb = b, qb, a, qa  # Only its second operand can be constant along a row.
    (sa, za), (sb, zb), (so, zo) = (spread(q, ()) for q in (qa, qb, qo))
    x, y, ra, rb = a.astype(np.int64) - za, b.astype(np.int64) - zb, sa / so, sb / so
    if convention == "litert":
        twice = 2 * f64(max(sa, sb))
        total = double_round(x << 20, sa / twice) + double_round(y << 20, sb / twice)
        steps = double_round(total, twice / (2**20 * f64(so)))
    elif convention == "onnxruntime_arm64":
        unit = 2.0 ** (np.floor(np.log2(f64(max(ra, rb)))) - 21)
        steps = away((x * np.rint(f64(ra) / unit) + y * np.rint(f64(rb) / unit)) * unit)
    elif convention.startswith("xnnpack"):
        shift = 20 - int(np.floor(np.log2(f64(max(ra, rb)))))
        ma, mb = (round(float(ratio) * 2**shift) for ratio in (ra, rb))
        steps = (x * ma + y * mb + 2 ** (shift - 1)) >> shift
    elif convention == "onnxruntime":
        steps, zo = fma(a, ra, fma(b, rb, f32(zo) - fma(ra, za, rb * f32(zb)))), 0
    else:
        steps = (fma(a, sa, -sa * f32(za)) + fma(b, sb, -sb * f32(zb))) * (1 / so)
    return to_codes(f64(steps), zo, a.dtype)


@np.errstate(all="ignore")
def quantize(convention, x, q, dtype):
    scale, zero_point = spread(q, x.shape)
    low, high = limits(dtype)
    if convention == "litert":
        # x86 converts whatever int32 cannot hold to INT32_MIN, and adding the zero point wraps.
        steps = away(x / scale)
        steps = np.where(abs(steps) < 2**31, steps, -(2**31)).astype(np.int64)
        return np.clip((steps + zero_point).astype(np.int32), low, high).astype(dtype)
    if convention.startswith("xnnpack"):
        codes = to_codes(x * (1 / scale), zero_point, dtype)
    elif convention.startswith("onnxruntime"):
        codes = to_codes(x / scale, zero_point, dtype)
    else:
        codes = to_codes(fma(x, 1 / scale, zero_point), 0, dtype)
    codes[np.isnan(x)] = low if "onnxruntime" in convention else zero_point if convention == "xnnpack_arm64" else high
    return codes


def litert_requantize(codes, q, qo, dtype, *, scale=1):
    (steps, sa), (so, zo) = centred(codes, q), spread(qo, codes.shape)
    return to_codes(f64(double_round(steps, f64(sa) * scale / f64(so))), zo, dtype)


@np.errstate(all="ignore")
def float_requantize(sums, q, qo, dtype, *, scale=1):
    """XNNPACK's and onnxruntime's, on x86-64 and AArch64."""
    (sa, _), (so, zo) = spread(q, sums.shape), spread(qo, sums.shape)
    return to_codes(f64(f32(sums) * (f32(scale) * sa / so)), zo, dtype)
