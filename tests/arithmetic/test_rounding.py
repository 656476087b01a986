"""Every rounding policy in casts to floats and in `quantize`, and results at the ends of a range."""

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from tests import samples
from tests.layouts import assert_same
from tests.reference import integer, minifloat, quantized
from tests.reference.integer import ROUNDINGS

Info = fk.QuantizationInfo
NARROW = [each.dtype for each in fk.DataType if each.kind == "float" and each.bits <= 16 and each.signed]
QUICK = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn")


@np.errstate(all="ignore")
def check_cast(x, dtype, rounding, saturate=None):
    expected = np.array([minifloat.rounded(value, dtype, rounding, saturate) for value in x.tolist()]).astype(dtype)
    assert_same(fk.cast(x, dtype, rounding=rounding, saturate=saturate), expected, f"{rounding} from {x.dtype}")


@np.errstate(all="ignore")
def around(values, dtype):
    """`values` and the ties above them, each with its neighbours in `dtype`, in both signs."""
    ties = values / 2 + np.nextafter(values, values.dtype.type(np.inf)).astype(np.float64) / 2
    x = np.concatenate([values.astype(np.float64), ties]).astype(dtype)
    x = np.concatenate([x, np.nextafter(x, dtype(0)), np.nextafter(x, dtype(np.inf)), samples.edges(dtype)])
    return np.concatenate([x, -x])[np.tile(~np.isnan(x), 2)]


@pytest.mark.parametrize(
    "dtype", [pytest.param(each, marks=() if each.name in QUICK else pytest.mark.full, id=each.name) for each in NARROW]
)
@pytest.mark.sampled(2)
def test_casts_to_narrow_floats(rng, dtype):
    values = minifloat.every(dtype)
    values = values[: len(values) // 2]
    values = values[np.isfinite(values.astype(np.float32))].astype(np.float64)
    values = np.append(values, 2 * values[-1] - values[-2])
    picked = np.unique([0, 1, len(values) - 3, len(values) - 2, *rng.integers(0, len(values) - 1, 30)])
    points = np.concatenate([values[picked + 1], (values[picked] + values[picked + 1]) / 2])
    for rounding in ROUNDINGS:
        for source in np.float32, np.float64:
            check_cast(around(points, source), dtype, rounding)
    check_cast(around(points, np.float32), dtype, "ceil", saturate=True)
    assert np.isnan(fk.cast(np.float32([np.nan]), dtype, rounding="floor")) == (ml_dtypes.finfo(dtype).bits >= 8)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_casts_from_wide_types(rng, rounding):
    x = around(samples.values(rng, "float32", 50), np.float64)
    check_cast(x, np.float32, rounding)
    parts = fk.cast(x.view(np.complex128), np.complex64, rounding=rounding).view(np.float32)
    assert_same(parts, fk.cast(x, np.float32, rounding=rounding))
    ties = [
        (1 << top) + (odd << top - bits) + near
        for top in (30, 62)
        for bits in (8, 24, 53)
        if top > bits
        for odd in (1, 3)
        for near in (-1, 0, 1)
    ]
    for source, dtype in (
        ("int64", "float64"),
        ("uint64", "float64"),
        ("int64", "float32"),
        ("int32", "float32"),
        ("uint64", ml_dtypes.bfloat16),
    ):
        low, high = integer.limits(source)
        near = np.array([each for tie in ties for each in (tie, -tie) if low <= each <= high], source)
        check_cast(np.concatenate([samples.values(rng, source, 100), near]), dtype, rounding)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_quantize(rng, rounding, dtype):
    x = np.concatenate([samples.edges("float32"), samples.near_ties(rng, 0.25, 300), samples.near_ties(rng, 0.5, 300)])
    with np.errstate(over="ignore"):
        steps = integer.cast(x / np.float32(0.25), "int64", rounding=rounding)
    assert_same(fk.quantize(x, Info(0.25, 3), dtype, rounding=rounding).data, quantized.to_codes(steps, 3, dtype))
    codes = samples.every("int8")
    result = fk.quantize(fk.QTensor(codes, Info(0.25)), Info(1), dtype, rounding=rounding)
    assert_same(result.data, integer.binary("div", codes, 4, dtype, rounding=rounding))


def test_finite_data_comes_back_finite():
    x = np.float32([np.finfo(np.float32).min, 0])
    t = fk.quantize(x, fk.calibrate(x, np.int8, symmetric=True))
    for result in fk.dequantize(t), np.asarray(t), fk.cast(t, np.float32):
        assert_same(result, x)
    assert np.isfinite(fk.dequantize(t, ml_dtypes.bfloat16)).all()
    x = np.float16([-65504, 100])
    assert fk.dequantize(fk.quantize(x, fk.calibrate(x)), np.float16)[0] == -65504
    assert fk.dequantize(fk.QTensor(np.int8([100]), Info(1000)), ml_dtypes.float8_e5m2)[0] == 57344


def test_posits_stay_in_their_range():
    posit = fk.posit(16)
    t, most = fk.cast([1000, -1000], posit), -posit.min_value
    for result, expected in [
        (fk.exp(t), [most, 1 / most]),
        (fk.exp(np.float32([1000, -1000]), dtype=posit), [most, 1 / most]),
        (fk.sigmoid(t), [1, 1 / most]),
        (t * 1e308, [most, -most]),
        (fk.div(t, 1e300, scale=1e-300), [1 / most, -1 / most]),
        (fk.add(np.float64([1e308, -1e308]), 1e308, dtype=posit), [most, 0]),
        (t * 0, [0, 0]),
        (t / 0, [np.nan, np.nan]),
        (fk.exp(np.float64([np.nan, -np.inf]), dtype=posit), [np.nan, 0]),
        (fk.cast([np.inf, np.nan], posit, saturate=True), [most, np.nan]),
    ]:
        assert_same(np.asarray(result), np.float64(expected))
