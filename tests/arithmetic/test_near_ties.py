"""Results next to a tie, where an estimate must either be right or give way to the definition.

One doubtful lane sends its whole vector the exact way, so each value stands alone among harmless ones.
"""

import tracemalloc
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from tests import samples
from tests.layouts import assert_same
from tests.reference import conventions, quantized
from tests.reference.integer import limits
from tests.reference.quantized import Q

Info, APART = fk.QuantizationInfo, 64
DRAWS = [4, pytest.param(200, marks=pytest.mark.full)]


def alone(values, harmless=0):
    spaced = np.full((values.size, APART), harmless, values.dtype)
    spaced[np.arange(values.size), np.arange(values.size) % APART] = values.ravel()
    return spaced


def found(result):
    codes = result.data if isinstance(result, fk.QTensor) else result
    return codes[np.arange(len(codes)), np.arange(len(codes)) % APART]


def drawn(rng, dtype, scale):
    low, high = limits(dtype)
    return Q(np.float32(scale * 2 ** rng.uniform(-1, 1)), int(rng.choice([low, high, rng.integers(low, high)])))


def near_ties(dtype, zero_point, reach=24):
    """Steps from the zero point, up to `reach` times 2**-17 from each tie."""
    low, high = limits(dtype)
    return (np.arange(low - 1, high + 1)[:, None] - zero_point + 0.5 + np.arange(-reach, reach + 1) * 2.0**-17).ravel()


@pytest.mark.parametrize("draws", DRAWS)
@pytest.mark.parametrize("convention", [None, "litert", "onnxruntime", "torch"])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_quantize(rng, dtype, convention, draws):
    payloads = np.uint32([0x7FC01234, 0xFF801234, 0x7FFFFFFF, 0x7F800000, 0xFF800000, 1, 0x80000000]).view(np.float32)
    for _ in range(draws):
        q = drawn(rng, dtype, 10 ** rng.uniform(-9, 9))
        steps = [*near_ties(dtype, q.zero_point), *np.outer([-1, 1], 1.37 * 2.0 ** np.arange(8, 40)).ravel()]
        x = np.concatenate([np.float32(np.multiply(steps, float(q.scale))), payloads])
        expected = conventions.quantize(convention, x, q, dtype) if convention else quantized.quantize(x, q, dtype)
        assert_same(found(fk.quantize(alone(x), Info(*q), dtype, convention=convention)), expected, f"{q}")


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", ["int8", ml_dtypes.uint4])
def test_quantize_by_channel(rng, dtype, axis):
    steps = alone(near_ties(dtype, 0))
    q = Q(np.float32(2 ** rng.uniform(-9, 9, steps.shape[axis])), 0, axis)
    x = np.float32(steps * np.expand_dims(q.scale, 1 - axis))
    assert_same(fk.quantize(x, Info(*q), dtype).data, quantized.quantize(x, q, dtype))


@pytest.mark.parametrize("draws", DRAWS)
@pytest.mark.parametrize("convention", [None, "litert"])
@pytest.mark.parametrize("ratio", [3e-7, 1e-5, 3e-4, 0.02, 0.4])
def test_requantize(rng, ratio, convention, draws):
    reference = conventions.litert_requantize if convention else quantized.requantize
    for _ in range(draws):
        q, qo = Q(np.float32(ratio)), drawn(rng, "int8", 1)
        nearest = np.rint(near_ties("int8", qo.zero_point) * float(qo.scale) / float(q.scale))
        x = np.int32([*np.unique(np.add.outer(nearest, [-1, 0, 1])), -(2**31), 2**31 - 1])
        result = fk.requantize(fk.QTensor(alone(x), Info(*q)), Info(*qo), "int8", convention=convention)
        assert_same(found(result), reference(x, q, qo, "int8"), f"{q} {qo}")


@pytest.mark.parametrize("draws", DRAWS)
@pytest.mark.parametrize(("op", "scale"), [("add", 0.004), ("add", 0.03), ("add", 0.1), ("mul", 0.2), ("mul", 0.003)])
def test_every_pair_of_codes_under_litert(rng, op, scale, draws):
    a, b = samples.every_pair("int8", "int8")
    for _ in range(draws // 2):
        qa, qb, qo = (drawn(rng, "int8", each) for each in (0.03, 0.02, scale))
        operands = [fk.QTensor(alone(x, q.zero_point), Info(*q)) for x, q in ((a, qa), (b, qb))]
        result = getattr(fk, op)(*operands, quantization=Info(*qo), convention="litert")
        assert_same(found(result), getattr(conventions, op)("litert", a, qa, b, qb, qo), f"{qa} {qb} {qo}")


@pytest.mark.parametrize("draws", DRAWS)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_every_product_times_a_long_fraction(rng, dtype, draws):
    a, b = samples.every_pair(dtype, dtype)
    products, places = np.unique(a.astype(int) * b, return_index=True)
    for _ in range(draws):
        # One product lands on a tie, and its multiples close to others.
        scale = Fraction(2 * int(rng.integers(20, 127)) + 1, 2 * int(rng.choice(products[products > 9000])))
        scale += Fraction(int(rng.integers(-3, 4)), 2**31)
        expected = np.clip([round(product * scale) for product in products.tolist()], *limits(dtype)).astype(dtype)
        assert_same(found(fk.mul(alone(a[places]), alone(b[places]), scale=scale)), expected, f"{scale}")


def test_channels_along_two_axes_need_no_ratio_for_each_element(rng):
    codes = rng.integers(-9999, 9999, (900, 1100), np.int32)
    q, qo = (
        Q(np.float32(rng.uniform(scale, 2 * scale, codes.shape[axis])), 0, axis) for axis, scale in enumerate((0.01, 1))
    )
    out = fk.QTensor(np.empty(codes.shape, np.int8), Info(*qo))
    fk.requantize(fk.QTensor(codes, Info(q.scale * 2, 0, 0)), Info(*qo), "int8", out=out)
    tracemalloc.start()
    fk.requantize(fk.QTensor(codes, Info(*q)), Info(*qo), "int8", out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < codes.size // 2
    assert_same(out.data, quantized.requantize(codes, q, qo, "int8"))
