"""The default quantized arithmetic, and calibration."""

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from tests import samples
from tests.layouts import assert_same, place
from tests.reference import floating, integer, quantized
from tests.reference.quantized import Q

CODES = ("uint8", "int8", "uint16", "int16", "int32", "uint32", ml_dtypes.int4, ml_dtypes.uint4)
SHAPE = (5, 37, 70)
GRANULARITIES = [(None, None), (0, None), (1, None), (-1, None), (1, 8), (2, 32), (2, 7), (0, 2), (1, 1), (2, 100)]


def info(q):
    return fk.QuantizationInfo(*q)


def tensor(codes, q):
    return fk.QTensor(codes, info(q))


@pytest.mark.parametrize("op", floating.OPERATIONS)
@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.sampled(10)
def test_binary(rng, op, dtype):
    a, b = (samples.every_pair if np.dtype(dtype).itemsize == 1 else lambda *t: samples.pairs(rng, *t))(dtype, dtype)
    if op == "mul" and dtype in ("int32", "uint32"):
        a, b = a // 4, b // 4  # The reference multiplies in int64.
    for out_scale in 0.1, 3e-4, 1e-30, 40:
        qa, qb, qo = (samples.parameters(rng, dtype, scale=scale) for scale in (0.05, 0.02, out_scale))
        if op == "mul" and dtype in ("int32", "uint32"):
            qa, qb = (q._replace(zero_point=q.zero_point // 4) for q in (qa, qb))
        options = {"scale": 0.3} if op in ("mul", "div") and out_scale == 3e-4 else {}
        result = getattr(fk, op)(tensor(a, qa), tensor(b, qb), quantization=info(qo), **options)
        assert result.quantization == info(qo)
        assert_same(result.data, quantized.binary(op, a, qa, b, qb, qo, dtype, **options), str(out_scale))


@pytest.mark.parametrize("op", floating.OPERATIONS)
@pytest.mark.parametrize("dtype", ["uint8", "int16"])
@pytest.mark.sampled(6)
def test_with_a_number(rng, op, dtype):
    codes, (q, qo) = samples.every(dtype), (samples.parameters(rng, dtype) for _ in "io")
    function = getattr(fk, op)
    assert_same(
        function(tensor(codes, q), 1.7, quantization=info(qo)).data,
        quantized.binary(op, codes, q, 1.7, None, qo, dtype),
    )
    assert_same(
        function(-2, tensor(codes, q), quantization=info(qo)).data, quantized.binary(op, -2, None, codes, q, qo, dtype)
    )


@pytest.mark.parametrize(("axis", "block_size"), GRANULARITIES)
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", ml_dtypes.uint4])
@pytest.mark.sampled(16)
def test_quantize_and_dequantize(rng, dtype, axis, block_size):
    q = samples.parameters(rng, dtype, SHAPE, axis, block_size)
    x = samples.near_ties(rng, quantized.spread(q, SHAPE)[0], SHAPE)
    x.flat[:21] = samples.edges("float32")
    expected = quantized.quantize(x, q, dtype)
    assert_same(fk.quantize(x, info(q), dtype).data, expected)
    assert_same(fk.quantize(place(x, "transposed"), info(q), dtype).data, expected)
    assert_same(fk.dequantize(tensor(expected, q)), quantized.dequantize(expected, q))
    assert_same(np.asarray(tensor(expected, q)), quantized.dequantize(expected, q))


@pytest.mark.parametrize("source", ["float16", "float64", "uint8", "int64"])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32"])
def test_quantize_other_types(rng, source, dtype):
    x, q = samples.values(rng, source), samples.parameters(rng, dtype)
    codes = quantized.quantize(x, q, dtype)
    assert_same(fk.quantize(x, info(q), dtype).data, codes)
    for real in np.float16, np.float64:
        assert_same(
            fk.dequantize(tensor(codes, q), real), floating.cast(quantized.dequantize(codes, q), real, saturate=True)
        )


@pytest.mark.parametrize(
    ("first", "second"), list(zip(GRANULARITIES, GRANULARITIES[3:] + GRANULARITIES[:3], strict=True))
)
@pytest.mark.sampled(2)
def test_parameters_of_different_granularities(rng, first, second):
    a, b = samples.noise(rng, "int8", (2, *SHAPE))
    qa, qb, qo = (samples.parameters(rng, "int8", SHAPE, *each) for each in (first, second, second))
    for op in "mul", "add", "maximum":
        result = getattr(fk, op)(tensor(a, qa), tensor(b, qb), quantization=info(qo))
        assert_same(result.data, quantized.binary(op, a, qa, b, qb, qo, "int8"), op)
    assert_same(fk.clamp(tensor(a, qa), -1, 2.5).data, quantized.clamp(a, qa, -1, 2.5))
    assert_same(fk.requantize(tensor(a, qa), info(qo)).data, quantized.requantize(a, qa, qo, "int8"))


@pytest.mark.parametrize("axis", [None, 0, 2])
@pytest.mark.parametrize("source", ["int32", "uint8", "int16"])
def test_requantize(rng, source, axis):
    codes = samples.noise(rng, source, SHAPE)
    q, qo = samples.parameters(rng, source, SHAPE, axis, scale=1e-3), samples.parameters(rng, "int8")
    for scale in 1, 0.37:
        assert_same(
            fk.requantize(tensor(codes, q), info(qo), "int8", scale=scale).data,
            quantized.requantize(codes, q, qo, "int8", scale=scale),
        )
    assert_same(
        fk.requantize(codes, info(qo), "int8", scale=1e-3).data,
        quantized.requantize(codes, Q(1), qo, "int8", scale=1e-3),
    )


@pytest.mark.parametrize("count", [20, pytest.param(3000, marks=pytest.mark.full)])
def test_the_division_is_exact_around_every_tie(rng, count):
    """It goes through a reciprocal, for which scales of all ones are the hardest."""
    ones = np.nextafter(np.float32(2.0 ** np.array([-130, -61, -59, -7, 0, 59, 61, 100])), np.float32(0))
    for scale in [*ones, *np.float32(2 ** rng.uniform(-20, 20, count))]:
        ties = np.float32((np.arange(-32770, 32770) + 0.5) * float(scale))
        x = (ties.view(np.int32) + np.arange(-2, 3, dtype=np.int32)[:, None]).view(np.float32)
        assert_same(fk.quantize(x, fk.QuantizationInfo(scale), "int16").data, quantized.quantize(x, Q(scale), "int16"))


def test_exact_ties_in_requantize():
    codes = np.arange(-3000, 3000, dtype=np.int32)
    for q, qo in (Q(0.25), Q(1.5, 3)), (Q(0.1), Q(0.6)), (Q(3), Q(14)):
        assert_same(
            fk.requantize(tensor(codes, q), info(qo), "int16").data, quantized.requantize(codes, q, qo, "int16")
        )


@pytest.mark.parametrize("dtype", CODES)
def test_clamp(rng, dtype):
    codes, (q, qo) = samples.values(rng, dtype), (samples.parameters(rng, dtype) for _ in "io")
    for low, high in (0, 6), (None, -0.3), (1e30, None), (-1e300, 1e300):
        expected = quantized.clamp(codes, q, low, high)
        result = fk.clamp(tensor(codes, q), low, high)
        assert result.quantization == info(q)
        assert_same(result.data, expected)
    out = tensor(np.empty_like(codes), qo)
    assert fk.clamp(tensor(codes, q), 0, 6, out=out) is out
    assert_same(out.data, quantized.requantize(quantized.clamp(codes, q, 0, 6), q, qo, dtype))


def test_product_of_symmetric_codes(rng):
    a, b = samples.pairs(rng, "int16", "int16")
    result = fk.mul(tensor(a, Q(0.5)), tensor(b, Q(3)), dtype=np.int32, scale=0.25, rounding="to_zero")
    assert_same(result, integer.binary("mul", a, b, "int32", scale=0.25, rounding="to_zero"))


def test_real_values_are_compared_and_chosen():
    a, b = tensor(np.uint8([10, 20, 30]), Q(1, 10)), tensor(np.int8([1, 1, 1]), Q(10))
    assert_same(a > b, np.array([False, False, True]))
    assert_same(fk.where(a >= 10, a, 3).data, np.uint8([13, 20, 30]))
    assert_same(fk.add(a, b, dtype=np.float32), np.float32([10, 20, 30]))
    a += b
    assert_same(a.data, np.uint8([20, 30, 40]))


@pytest.mark.parametrize(("axis", "block_size"), GRANULARITIES)
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "int8", ml_dtypes.int4, "int16"])
@pytest.mark.sampled(30)
def test_calibrate(rng, dtype, symmetric, axis, block_size):
    x = np.float32(rng.standard_normal(SHAPE) * rng.uniform(0.1, 9, (5, 37, 1)) + 1)
    q = fk.calibrate(x, dtype, axis=axis, block_size=block_size, symmetric=symmetric)
    t, (low, high) = fk.quantize(x, q, dtype), integer.limits(dtype)
    scale, zero_point = quantized.spread((q.scale, q.zero_point, q.axis, q.block_size), SHAPE)
    assert (abs(np.asarray(t) - x) <= 0.51 * scale).all()
    groups = np.broadcast_to(
        quantized.spread((np.arange(np.size(q.scale)).reshape(np.shape(q.scale)), 0, q.axis, q.block_size), SHAPE)[0],
        SHAPE,
    ).astype(int)
    ends = np.zeros((2, groups.max() + 1))
    np.minimum.at(ends[0], groups, x)
    np.maximum.at(ends[1], groups, x)
    wanted = abs(ends).max(0) / ((high - low) // 2) if symmetric else (ends[1] - ends[0]) / (high - low)
    np.testing.assert_allclose(np.ravel(q.scale), wanted, rtol=1e-7)
    assert not symmetric or (zero_point == (low + high + 1) // 2).all()


def test_calibrate_edges():
    q = fk.calibrate(np.float32([[0, 0], [0, 1e-44], [3e38, -3e38]]), np.int8, axis=0)
    assert q.scale[0] == 1 and q.scale[1] == 2.0**-126 and np.isfinite(q.scale[2])
    assert fk.calibrate(np.zeros(0)) == fk.QuantizationInfo(1, 0)
    assert fk.calibrate(np.ones(3, ml_dtypes.bfloat16) * 255) == fk.QuantizationInfo(1, 0)
    for bad in np.nan, np.inf, -1e300:
        with pytest.raises(fk.ValidationError, match="NaN, infinity"):
            fk.calibrate([1, bad])


def test_the_parameters_of_a_tensor_have_its_type():
    x, q = np.float32([-1, 0.5]), fk.QuantizationInfo(0.5)
    made = fk.quantize(x, q, np.int8)
    overruled = fk.quantize(x, fk.QuantizationInfo(0.5, dtype=np.uint8), np.int8)
    packed = fk.quantize(x, fk.Scheme("int8", 2, peak=2))
    for t in made, made[::-1], fk.QTensor(made.data, q), overruled, fk.TensorInfo(2, np.int8, q), packed:
        again = fk.quantize(x, t.quantization)
        assert (again.dtype, again.data.tolist()) == (np.int8, [-2, 1])
    assert q.code_type is None
