"""The transcendental functions, and sqrt, against NumPy's long double."""

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from tests import samples
from tests.layouts import assert_same
from tests.reference import minifloat, quantized

EXACT = {"sqrt": np.sqrt, "exp": np.exp, "log": np.log, "tanh": np.tanh, "sigmoid": lambda x: 1 / (1 + np.exp(-x))}
EXACT |= {"sin": np.sin, "cos": np.cos}
OF_TWO = {"atan2": np.arctan2, "pow": np.power}
FLOAT32_BOUNDS = {"sqrt": 0.5, "exp": 2, "log": 2, "tanh": 2, "sigmoid": 3, "sin": 2, "cos": 2, "atan2": 2, "pow": 1}


@np.errstate(all="ignore")
def worst_ulps(name, x, wide, *others):
    actual, exact = getattr(fk, name)(x, *others), (EXACT | OF_TWO)[name](*[each.astype(wide) for each in (x, *others)])
    nearest = exact.astype(x.dtype)
    is_special = ~np.isfinite(nearest) | (exact == 0)
    assert_same(actual[is_special], nearest[is_special])
    ulp = np.spacing(np.where(abs(nearest) > abs(exact), np.nextafter(abs(nearest), x.dtype.type(0)), abs(nearest)))
    return np.max((abs(actual - exact) / ulp)[~is_special], initial=0)


def inputs(rng, dtype):
    size = np.dtype(dtype).itemsize
    spans = [rng.uniform(-reach, reach, 50_000) for reach in (0.01, 1, 3, 20, 110, 750)]
    any_bits = np.frombuffer(rng.bytes(100_000 * size), dtype)
    return np.concatenate([samples.edges(dtype), any_bits, *spans, 1 + spans[0]], dtype=dtype)


@pytest.mark.parametrize("name", EXACT)
def test_float32(rng, name):
    assert worst_ulps(name, inputs(rng, np.float32), np.float64) <= FLOAT32_BOUNDS[name]


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="needs a long double")
@pytest.mark.parametrize("name", EXACT)
def test_float64(rng, name):
    assert worst_ulps(name, inputs(rng, np.float64), np.longdouble) <= 4


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 1e-3), (np.float64, 1e-7)])
def test_sines_peak_at_one(dtype, width):
    assert [fk.cos(dtype(0)), fk.sin(dtype(np.pi / 2)), fk.cos(dtype(np.pi))] == [1, 1, -1]
    assert abs(fk.cos(dtype(np.linspace(-width, width, 9999) + np.pi * np.arange(9)[:, None]))).max() == 1


def test_angles_nearest_to_a_quarter_turn():
    assert worst_ulps("cos", np.float32([16367173 * 2.0**72, 252.898208618164]), np.float64) <= 2
    assert fk.cos(6381956970095103 * 2.0**797) == pytest.approx(-4.687165924254627e-19, 5e-16, 0)


@np.errstate(all="ignore")
def pairs(rng, name, dtype, count):
    """Special values, any bits, and pairs whose results lie all over the range."""
    special = np.concatenate([samples.edges(dtype), dtype([1, -1, 2, -2, 3, -3, 0.5, -0.5, 2**24 - 1, 2**53 - 1])])
    any_bits = np.frombuffer(rng.bytes(2 * count * np.dtype(dtype).itemsize), dtype).reshape(2, -1)
    first = np.concatenate([any_bits[0], rng.uniform(0, 3, count), 1 + rng.normal(0, 1e-4, count)], dtype=dtype)
    reach = np.finfo(dtype).maxexp * 1.2
    second = (
        rng.uniform(-reach, reach, 3 * count) / np.log2(abs(first))
        if name == "pow"
        else first * rng.normal(0, 2, 3 * count)
    )
    grid = np.reshape(np.meshgrid(special, special), (2, -1))
    return np.concatenate([grid, any_bits, [first, second], [-first, np.rint(second)]], 1, dtype=dtype)


@pytest.mark.parametrize("rounds", [1, pytest.param(300, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", OF_TWO)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_of_two(rng, name, dtype, rounds):
    wide, bound = (np.float64, FLOAT32_BOUNDS[name]) if dtype is np.float32 else (np.longdouble, 4)
    if np.finfo(wide).nmant <= np.finfo(dtype).nmant:
        pytest.skip("needs a long double")
    worst = max(worst_ulps(name, a, wide, b) for a, b in (pairs(rng, name, dtype, 10_000) for _ in range(rounds)))
    print(f"{name}: {worst:.3f} ulp")
    assert worst <= bound


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_whole_powers_are_exact(dtype):
    base, exponent = np.meshgrid(np.arange(-15, 16), np.arange(7))
    assert fk.pow(dtype(base), dtype(exponent)).tolist() == (base**exponent).tolist()


@pytest.mark.full
@pytest.mark.parametrize("name", EXACT)
def test_every_float32(name):
    low = np.arange(1 << 13, dtype=np.uint32)  # The reference's temporaries then stay in the cache.
    worst = max(worst_ulps(name, (low + np.uint32(high << 13)).view(np.float32), np.float64) for high in range(1 << 19))
    print(f"{name}: {worst:.3f} ulp")
    assert worst <= FLOAT32_BOUNDS[name]


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
@np.errstate(all="ignore")
def test_narrow_floats_round_the_float64_result(name, dtype):
    x = minifloat.every(dtype)
    assert_same(getattr(fk, name)(x), minifloat.nearest(EXACT[name](x.astype(np.float64)), dtype))


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
@np.errstate(all="ignore")
def test_quantized(name, dtype):
    codes, q, qo = samples.every(dtype), (0.037, 11), (1 / 99, 3)
    result = getattr(fk, name)(fk.QTensor(codes, fk.QuantizationInfo(*q)), quantization=fk.QuantizationInfo(*qo))
    assert_same(result.data, quantized.quantize(EXACT[name](quantized.real(codes, q)), qo, dtype))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64"])
def test_integers_give_float32(dtype):
    assert_same(fk.sqrt(np.array([0, 2, 81], dtype)), np.sqrt(np.float32([0, 2, 81])))
