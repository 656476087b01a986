"""Float codes, E8M0 and 2-bit integers as ordinary types, stochastic rounding, and `fake_quantize`."""

import dask.array as da
import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from tests.formats.test_schemes import some_quick
from tests.layouts import assert_same, place
from tests.reference import minifloat

Q, E8M0, E4M3, E5M2 = fk.QuantizationInfo, ml_dtypes.float8_e8m0fnu, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
SEEDED = {"rounding": "stochastic", "seed": 7}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_e8m0():
    codes = minifloat.every(E8M0)
    assert_same(fk.cast(codes, np.float32), codes.astype(np.float32))
    x = np.float32(np.outer([1, 1.49, 1.5, -1], 2.0 ** np.arange(-126, 128))).ravel()
    x = np.append(x, np.float32([0, np.inf, np.nan, 2.0**-127, 2.0**-140]))
    assert_same(fk.cast(x, E8M0, saturate=False), x.astype(E8M0))
    assert fk.cast(np.float32([0, np.inf, -1]), E8M0).view(np.uint8).tolist() == [0, 254, 255]
    for rounding, expected in ("floor", [2, 2**-127]), ("ceil", [4, 2**-127]):
        assert fk.cast(np.float32([2.1, 1e-44]), E8M0, rounding=rounding).tolist() == expected
    assert fk.max(codes[:-1]) == codes[-2] and fk.sort(codes[-2::-1])[0].tobytes() == codes[:-1].tobytes()


@pytest.mark.parametrize(("dtype", "low"), [(ml_dtypes.int2, -2), (ml_dtypes.uint2, 0)])
def test_two_bits(dtype, low):
    x = np.float32([-9, -1, 0.4, 1, 2.5, 9])
    expected = np.clip(np.rint(x) + 1, low, low + 3)
    t = fk.quantize(x, Q(1, 1), dtype)
    assert_same(t.data, expected.astype(np.int8).astype(dtype))
    assert_same(fk.dequantize(t), expected - 1)
    assert (int(fk.min(t.data)), int(fk.sum(t.data))) == (low, expected.sum())
    with pytest.raises(fk.ValidationError, match="outside"):
        fk.quantize(x, Q(1, low + 4), dtype)


@pytest.mark.parametrize(
    "dtype", some_quick([each.plain for each in fk.DataType if each.has_float_codes], "float8_e4m3fn")
)
def test_float_codes(rng, dtype):
    x, scales = np.float32(rng.standard_cauchy((3, 99)) * 9), np.float32([0.3, -2, 1e-3])
    t, largest = fk.quantize(x, Q(scales, axis=0), dtype), np.float32(-dtype.min_value)
    codes = (x / scales[:, None]).clip(-largest, largest).astype(dtype.dtype)
    values = codes.astype(np.float32) * scales[:, None]
    assert_same(t.data, codes)
    assert_same(fk.dequantize(t), values)
    assert_same(np.asarray(t), values)
    assert np.array_equal(fk.max(t, 1), values.max(1)) and np.array_equal(fk.sort(t[0])[0], np.sort(values[0]))
    assert_same(fk.sum(t[1]), np.float32(codes[1].astype(float).sum() * -2))
    assert_same(fk.add(t[0], t[0], quantization=Q(0.6)).data, fk.quantize(values[0] * 2, Q(0.6), dtype).data)
    for call in lambda: t + t, lambda: fk.quantize(x, Q(1, 1), dtype):
        with pytest.raises(fk.ValidationError):
            call()


@pytest.mark.parametrize(
    ("dtype", "value", "below", "above"),
    [
        (E5M2, 1.125, 1, 1.25),
        (E5M2, -(2.0**-18), -(2.0**-16), 0),
        (ml_dtypes.bfloat16, 2.0**-135, 0, 2.0**-133),
        (np.float16, 2049.5, 2048, 2050),
        (np.int8, -3.3, -4, -3),
    ],
)
@pytest.mark.sampled(3)
def test_stochastic_rounding_is_unbiased(dtype, value, below, above):
    rounded = fk.cast(np.full(1 << 18, value, np.float32), dtype, **SEEDED).astype(float)
    goes_up = rounded == above
    assert (goes_up | (rounded == below)).all()
    assert abs(goes_up.mean() - (value - below) / (above - below)) < 0.004
    assert all(abs(np.corrcoef(goes_up[lag:], goes_up[:-lag])[0, 1]) < 0.01 for lag in (1, 2, 256, 65536))


def test_random_bits_follow_from_the_seed_and_the_index(rng, threads):
    x = rng.standard_normal((300, 701), np.float32)
    expected = fk.cast(x.ravel(), E5M2, **SEEDED).reshape(x.shape)
    threads(2)
    kernel = fk.CpuCastKernel()
    kernel.configure(fk.TensorInfo.of(x), fk.TensorInfo.of(expected), **SEEDED)
    fused = fk.fuse(lambda x, seed: fk.cast(x, E5M2, rounding="stochastic", seed=seed))
    others = [fk.cast(place(x, layout), E5M2, **SEEDED) for layout in ("transposed", "reversed", "padded")]
    for other in *others, kernel.run(x), fused(x, 7), fk.cast(da.from_array(x, 200), E5M2, **SEEDED).compute():
        assert_same(other, expected)
    assert_same(fk.cast(expected.astype(np.float32), E5M2, **SEEDED), expected)
    unseeded = fk.fuse(lambda x: fk.cast(x, E5M2, rounding="stochastic"))
    draws = [fused(x, seed) for seed in (7, 8, 2**63)] + [unseeded(x) for _ in range(3)]
    draws += [fk.cast(x, E5M2, rounding="stochastic") for _ in range(2)]
    assert len({each.tobytes() for each in draws}) == len(draws)


@pytest.mark.parametrize("q", some_quick([Q(0.5, 9), "mxfp4", "int8", "nf4", "q4_k", "fp8_block"], "mxfp4"))
def test_stochastic_quantization(rng, q):
    row = np.float32(rng.uniform(-1, 1, 256))
    row[::16] = 1.5
    x = np.tile(row, (2000, 1))
    t = fk.quantize(x, q, **SEEDED)
    bias, plain = np.asarray(t).mean(0) - row, np.asarray(fk.quantize(x, q))[0] - row
    assert np.median(abs(bias)) < np.median(abs(plain)) / 10
    for other in place(x, "transposed"), da.from_array(x, (700, 100)):
        assert_same(np.asarray(fk.quantize(other, q, **SEEDED)), np.asarray(t))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fk.add(x, x, rounding="stochastic"),
        lambda x: fk.cast(x, E5M2, seed=1),
        lambda x: fk.cast(x, E5M2, rounding="stochastic", seed=-1),
        lambda x: fk.cast(x, E5M2, rounding="stochastic", seed=1.5),
        lambda x: fk.cast(x, fk.posit(8), **SEEDED),
        lambda x: fk.fake_quantize(x, np.int8),
        lambda x: fk.fake_quantize(x, "float9"),
        lambda x: fk.fake_quantize(x, E5M2, method="mse"),
    ],
)
def test_refusals(call):
    with pytest.raises(fk.ValidationError):
        call(np.ones(3, np.float32))


def test_fake_quantize(rng):
    x = rng.standard_normal((4, 64)).astype(np.float16)
    for q in Q(0.1, dtype=np.int8), "mxfp4":
        assert_same(fk.fake_quantize(x, q), fk.dequantize(fk.quantize(x, q), np.float16))
    assert_same(fk.fake_quantize(x, "float8_e5m2"), x.astype(E5M2).astype(np.float16))
    assert_same(fk.fake_quantize(x, E5M2, **SEEDED), fk.cast(x, E5M2, **SEEDED).astype(np.float16))
    assert_same(fk.fuse(lambda x: fk.fake_quantize(x, Q(0.1)) - x)(x), fk.fake_quantize(x, Q(0.1)) - x)
    assert_same(fk.fake_quantize(np.int8([3, 4]), Q(2.0)), np.float32([4, 4]))
    expected = fk.fake_quantize(x, "mxfp4")
    assert_same(fk.fake_quantize(x, "mxfp4", out=x), expected)


@pytest.mark.parametrize("q", [Q(0.5, 3), Q(0.5, dtype="float4_e2m1fn"), "float4_e2m1fn"], ids=str)
def test_fake_quantize_keeps_nan(q):
    np.testing.assert_array_equal(fk.fake_quantize(np.float32([np.nan, 1, -0.9]), q), np.float32([np.nan, 1, -1]))
