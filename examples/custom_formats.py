"""Two formats of one's own: float32 in disguise with every operation overridden, and a logarithmic one."""

import math

import numba
import numpy as np

import fastk as fk


@numba.njit
def unwrap(bits):
    return np.uint32(bits).view(np.float32)


@numba.njit
def wrap(x):
    return np.float32(x).view(np.uint32)


def register_wrapped_float():
    """TVM's template for a custom datatype. Replace the bodies to try arithmetic of your own."""
    ops = {
        "add": lambda a, b: wrap(unwrap(a) + unwrap(b)),
        "sub": lambda a, b: wrap(unwrap(a) - unwrap(b)),
        "mul": lambda a, b: wrap(unwrap(a) * unwrap(b)),
        "div": lambda a, b: wrap(np.divide(unwrap(a), unwrap(b))),
        "minimum": lambda a, b: a if unwrap(a) < unwrap(b) else b,
        "maximum": lambda a, b: a if unwrap(a) > unwrap(b) else b,
        "abs": lambda a: a & 0x7FFFFFFF,
        "sqrt": lambda a: wrap(np.sqrt(unwrap(a))),
        "exp": lambda a: wrap(np.exp(unwrap(a))),
        "log": lambda a: wrap(np.log(unwrap(a))),
        "sigmoid": lambda a: wrap(1 / (1 + np.exp(-unwrap(a)))),
        "tanh": lambda a: wrap(np.tanh(unwrap(a))),
    }
    return fk.register_format("myfloat", 32, unwrap, wrap, np.finfo(np.float32).min, ops)


def register_logarithmic():
    """A sign and 7 bits of eighths of an octave, up to 2. There is no fraction, and 0 is the lowest step."""

    def to_float(bits):
        size = 2.0 ** (((bits & 127) - 119) / 8) if bits & 127 else 0.0
        return -size if bits & 128 else size

    def from_float(x):
        step = min(max(8 * math.log2(abs(x)) + 119, 0), 127) if abs(x) > 0 else 0
        return round(step) | (128 if x < 0 else 0)

    return fk.register_format("log8", 8, to_float, from_float)


if __name__ == "__main__":
    values = np.float32([-1.5, 0.1, 0.75])
    for format in register_wrapped_float(), register_logarithmic():
        t = fk.cast(values, format)
        print(
            f"{format}: {np.asarray(t)}, sigmoid of squares {np.asarray(fk.sigmoid(t * t))}, least {format.min_value:g}"
        )
