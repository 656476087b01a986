"""sqrt, exp, log, sigmoid and tanh against NumPy's long double."""

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from tests import samples
from tests.layouts import assert_same
from tests.reference import minifloat, quantized

EXACT = {"sqrt": np.sqrt, "exp": np.exp, "log": np.log, "tanh": np.tanh, "sigmoid": lambda x: 1 / (1 + np.exp(-x))}
FLOAT32_BOUNDS = {"sqrt": 0.5, "exp": 2, "log": 2, "tanh": 2, "sigmoid": 3}


@np.errstate(all="ignore")
def worst_ulps(name, x, wide):
    actual, exact = getattr(fk, name)(x), EXACT[name](x.astype(wide))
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
