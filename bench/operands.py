"""What a case computes on: element types, shapes, layouts and random data."""

import functools
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

SHAPES = {"1K": (29, 37), "64K": (251, 263), "1M": (1021, 1031), "16M": (4001, 4099)}
STRIDED = ("padded", "transposed", "step2")
BROADCAST = ("row", "column", "rgb_vector", "rgb_mask")
LAYOUTS = ("dense", *STRIDED, "in_place", *BROADCAST)

# A prime period far beyond any branch predictor's memory; tiling it is cheaper than drawing 16M values.
_PERIOD = 1_000_003


@dataclass(frozen=True)
class Element:
    """An operand's type, described without fastk so that a missing feature fails only its own cases."""

    dtype: type
    scale: float | None = None
    zero_point: int = 0
    axis: int | None = None
    block_size: int | None = None
    posit: bool = False
    values: tuple[float, float] | None = None
    """The range to draw from, where the default would leave the operation's domain."""

    def quantization(self, shape):
        """`(scale, zero_point)`, as arrays of ONNX's shapes when per axis or per block."""
        if self.axis is None:
            return self.scale, self.zero_point
        if self.block_size is None:
            extents = [shape[self.axis]]
        else:
            extents = list(shape)
            extents[self.axis] = math.ceil(shape[self.axis] / self.block_size)
        scale = self.scale * np.random.default_rng(0).uniform(0.75, 1.25, extents)
        return scale.astype(np.float32), np.full(extents, self.zero_point, np.int32)


def random_shape(size, rng):
    """A matrix of the size class, between four times taller and four times wider than square."""
    count = math.prod(SHAPES[size])
    columns = int(math.sqrt(count) * 2 ** rng.uniform(-1, 1)) | 1
    return count // columns, columns


def as_image(shape):
    return shape[0], shape[1] // 3, 3


def build(sources, dst, shape, layout):
    """The source arrays (Python numbers pass through) and the output, which is None without a `dst`.

    A broadcast layout shrinks the last source. "transposed" turns only the first, so that no order of
    traversal suits every operand.
    """
    if layout.startswith("rgb"):
        shape = as_image(shape)
    small = {"row": shape[1:], "column": (shape[0], 1), "rgb_vector": (3,), "rgb_mask": (*shape[:2], 1)}
    arrays = []
    for index, element in enumerate(sources):
        if not isinstance(element, Element):
            arrays.append(element)
            continue
        draw = functools.partial(_draw, element, index)
        if layout in small and index == len(sources) - 1:
            arrays.append(draw(small[layout]))
        elif layout == "in_place" and index and kind_of(element.dtype) in "fc":
            # Factors of one keep a product that feeds on itself away from denormals.
            arrays.append(np.where(draw(shape).real < 0, -1, 1).astype(element.dtype))
        else:
            arrays.append(_lay_out(draw, shape, "dense" if layout == "transposed" and index else layout))
    if dst is None:
        return arrays, None
    if layout == "in_place":
        return arrays, arrays[0]
    allocate = functools.partial(np.empty, dtype=dst.dtype)
    return arrays, _lay_out(allocate, shape, layout if layout == "padded" else "dense")


def kind_of(dtype):
    """Like `dtype.kind`, which says only "V" for most of ml_dtypes."""
    name = np.dtype(dtype).name
    return "f" if "float" in name else name[0]


def _lay_out(make, shape, layout):
    rows, columns, *rest = shape
    if layout == "padded":
        return make((rows, columns + 13, *rest))[:, :columns]
    if layout == "transposed":
        return make((columns, rows, *rest)).swapaxes(0, 1)
    if layout == "step2":
        return make((rows, 2 * columns, *rest))[:, ::2]
    return make(shape)


def _draw(element, seed, shape):
    period = _period(element.dtype, element.values, seed)
    flat = np.empty(math.prod(shape), element.dtype)
    for start in range(0, flat.size, _PERIOD):
        flat[start : start + _PERIOD] = period[: flat.size - start]
    return flat.reshape(shape)


@functools.cache
def _period(dtype, values, seed):
    rng, kind = np.random.default_rng(seed), kind_of(dtype)
    if kind == "b":
        return rng.random(_PERIOD) < 0.5
    if kind in "iu":
        low, high = values or (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
        return rng.integers(low, high, _PERIOD, endpoint=True).astype(dtype)
    real, imaginary = rng.uniform(*values or (-4, 4), (2, _PERIOD))
    return (real + 1j * imaginary if kind == "c" else real).astype(dtype)
