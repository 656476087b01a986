"""Schemes one block at a time, from their specifications, in NumPy's float32 and with ml_dtypes' conversions."""

import itertools
import math

import ml_dtypes
import numpy as np

import fastk as fk

F32 = np.float32
LEAST_SCALES = {"float32": 2.0**-126, "bfloat16": 2.0**-126, "float16": 2.0**-24, "float8_e4m3fn": 2.0**-6}


def packed(codes, bits):
    """Each row as one long integer, whose lowest bits are its first code."""
    rows = np.asarray(codes).reshape(math.prod(codes.shape[:-1]), codes.shape[-1]).view(f"u{codes.itemsize}").tolist()
    length = -(-codes.shape[-1] * bits // 8)
    numbers = [sum((code % 2**bits) << bits * at for at, code in enumerate(row)) for row in rows]
    data = b"".join(number.to_bytes(length, "little") for number in numbers)
    return np.frombuffer(data, np.uint8).reshape(*codes.shape[:-1], length)


def blocks(shape, block):
    """The index of each block's scale, and that of its values."""
    if block == "tensor":
        return [((), ...)]
    sizes = [*[1] * len(shape), *((shape[-1],) if block == "row" else block)][-len(shape) :]
    places = itertools.product(*[range(-(-extent // size)) for extent, size in zip(shape, sizes, strict=True)])
    return [(at, tuple(slice(n * size, (n + 1) * size) for n, size in zip(at, sizes, strict=True))) for at in places]


def _integer_range(scheme):
    name = str(scheme.code_type)
    if "int" not in name:
        return None
    return (0, 2**scheme.bits - 1) if name.startswith("u") else (-(2 ** (scheme.bits - 1)), 2 ** (scheme.bits - 1) - 1)


def _nearest(steps, scheme, zero):
    """The values of the codes nearest to `steps`."""
    if ends := _integer_range(scheme):
        return np.clip(np.rint(steps) + zero, *ends) - F32(zero)
    if isinstance(scheme.code_type, tuple):
        values = F32(scheme.code_type)
        return values[np.searchsorted((values[1:] + values[:-1]) / 2, steps)]
    if isinstance(scheme.code_type, fk.Format):
        return np.asarray(fk.cast(steps, scheme.code_type), F32)
    largest = F32(ml_dtypes.finfo(scheme.code_type.dtype).max)
    return steps.clip(-largest, largest).astype(scheme.code_type.dtype).astype(F32)


def _mx(x, scheme, zero):
    unit, largest = 2.0 ** (2 - scheme.bits) if _integer_range(scheme) else 1, float(abs(x).max())
    exponent = math.frexp(largest)[1] - math.frexp(scheme.peak * unit)[1] if largest else -127
    exponent += scheme.rule == "up" and largest > math.ldexp(scheme.peak * unit, exponent)
    scale = 2.0 ** min(max(exponent, -127), 127)
    return scale, _nearest(F32(x.astype(float) / scale / unit), scheme, zero).astype(float) * (scale * unit)


def _block(x, scheme, scale_type, whole):
    """A block's scale, and its values as they come back."""
    ends, largest = _integer_range(scheme), abs(x).max()
    zero = (ends[1] + 1) // 2 if ends and not ends[0] else 0
    if scale_type.name == "float8_e8m0fnu":
        return _mx(x, scheme, zero)
    low, high = min(x.min(), F32(0)), max(x.max(), F32(0))
    ideal = (high / 2 - low / 2) / F32((ends[1] - ends[0]) / 2) if scheme.zero_point else largest / F32(scheme.peak)
    combine, undo = (np.divide, np.multiply) if scheme.tensor_scale == "divides" else (np.multiply, np.divide)
    ideal = np.clip(undo(ideal, whole), F32(LEAST_SCALES[scale_type.name]), F32(ml_dtypes.finfo(scale_type).max))
    scale = ideal.astype(scale_type)
    if scheme.rule == "up" and F32(scale) < ideal:
        scale = np.array(np.array(scale).view(f"u{scale_type.itemsize}") + 1, f"u{scale_type.itemsize}").view(
            scale_type
        )
    scale = F32(scale if largest or scheme.tensor_scale else 1)
    if isinstance(scheme.code_type, tuple) and not largest:
        return 0, x
    real = combine(scale, whole)
    if scheme.zero_point:
        zero = min(int(np.rint(-low / real)) + ends[0], ends[1])
    if scheme.tensor_scale == "multiplies":
        steps = x * (1 / whole / scale)
    else:
        steps = x * (1 / real) if isinstance(scheme.code_type, tuple) else x / real
    return scale, _nearest(steps, scheme, zero) * real


@np.errstate(over="ignore", under="ignore")
def quantized(x, scheme):
    """The scales and the dequantized values, for any scheme but GGUF's."""
    scheme = fk.get_scheme(scheme)
    scale_type, x, whole = scheme.scale_type.dtype if scheme.scale_type else x.dtype, x.astype(F32), F32(1)
    if scheme.tensor_scale:
        reach = F32(scheme.peak * 448)
        whole = reach / abs(x).max() if scheme.tensor_scale == "divides" else abs(x).max() / reach
    scales, values = np.zeros(scheme.scale_shape(x.shape), F32), np.zeros(x.shape)
    for place, key in blocks(x.shape, scheme.block_shape):
        scales[place], values[key] = _block(x[key], scheme, scale_type, whole)
    return scales.astype(scale_type), F32(values.clip(-np.finfo(F32).max, np.finfo(F32).max))


def least_error(x, values, importance=1):
    """For each row, the least weighted squared error that a positive scale gives with codes of these `values`."""
    x, values = x.astype(float), np.array(values, float)
    least, whole = (importance * x * x).sum(1), abs(x).max(1, keepdims=True) / abs(values).max()
    for factor in np.geomspace(0.02, 16, 400):
        codes = values[np.searchsorted((values[1:] + values[:-1]) / 2, x / (whole * factor))]
        products, squares = ((importance * codes * each).sum(1, keepdims=True) for each in (x, codes))
        scale = products.clip(0) / squares.clip(1e-300)
        least = np.minimum(least, (importance * (x - codes * scale) ** 2).sum(1))
    return least


def weights(rng, shape, dtype=F32):
    """Blocks of very different sizes, with zeros, ties and repeated extremes."""
    x = rng.standard_t(5, shape) * 2.0 ** rng.integers(-9, 5, (*shape[:-1], 1))
    flat = x.reshape(-1, shape[-1])
    flat[::3] = np.rint(flat[::3] * 8 / abs(flat[::3]).max(-1, keepdims=True)) * 0.75
    flat[1::4, : shape[-1] // 2] = 0
    return x.astype(dtype)


def decibels(x, t):
    x = np.asarray(x, float)
    return 10 * np.log10((x**2).sum() / ((np.asarray(t) - x) ** 2).sum())
