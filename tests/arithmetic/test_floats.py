"""Float and complex results against one IEEE operation at a time."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

import fastk as fk
from tests import samples
from tests.layouts import assert_same
from tests.reference import floating
from tests.samples import FLOATS, INTEGERS

COMPLEX = ("complex64", "complex128")
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")


@pytest.mark.parametrize("op", floating.OPERATIONS)
@pytest.mark.parametrize(
    "types",
    [
        *[(each,) * 3 for each in FLOATS],
        ("float16", "float32", "float16"),
        ("uint8", "float32", "float32"),
        ("int32", "float32", "float64"),
        ("float64", "float16", "float16"),
    ],
)
@pytest.mark.sampled(12)
def test_binary(rng, op, types):
    a, b = samples.pairs(rng, *types[:2])
    for other, options in ((b, {}), (0.1, {}), (-0.0, {}), (b, {"scale": 1 / 255} if op in ("mul", "div") else {})):
        expected = floating.binary(op, a, other, types[2], **options)
        assert_same(getattr(fk, op)(a, other, dtype=types[2], **options), expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_clamp_and_abs(rng, dtype):
    x = samples.values(rng, dtype)
    assert_same(fk.abs(x), abs(x))
    for low, high in (
        (-1, 2),
        (None, 0.1),
        (0.0, None),
        (-0.0, 0.0),
        (-5, -0.0),
        (0, 0),
        (-1e300, 1e300),
        (None, None),
    ):
        assert_same(fk.clamp(x, low, high), floating.clamp(x, low, high), f"{low}, {high}")


@pytest.mark.parametrize(("source", "dtype"), list(itertools.product((*FLOATS, *INTEGERS), FLOATS)))
@pytest.mark.sampled(14)
def test_casts(rng, source, dtype):
    x = samples.every(source) if source == "float16" else samples.values(rng, source, 5000)
    for saturate in None, True:
        assert_same(fk.cast(x, dtype, saturate=saturate), floating.cast(x, dtype, saturate=saturate))


def test_casts_round_once():
    above_a_tie = np.array([1 + 2**-11 + 2**-40, 2**-25 + 2**-70])
    assert_same(fk.cast(above_a_tie, np.float16), np.float16([1 + 2**-10, 2**-24]))
    assert_same(fk.cast(np.int64([2**60 + 2**36 + 1]), np.float32), np.float32([2**60 + 2**37]))
    assert float(fk.cast(np.int64([-(2**60 + 2**52 + 1)]), "bf16")[0]) == -(2**60 + 2**53)
    assert_same(fk.mul(np.float32([1]), Fraction(2**60 + 2**36 + 1, 2**60)), np.float32([1 + 2**-23]))


@pytest.mark.parametrize("op", ["mul", "add", "sub"])
@pytest.mark.parametrize(
    "types",
    [
        *[(each,) * 3 for each in COMPLEX],
        ("complex64", "complex128", "complex128"),
        ("complex128", "complex128", "complex128"),
    ],
)
def test_complex(rng, op, types):
    a, b = samples.pairs(rng, *types[:2])
    for other in b, 1.5 - 2j:
        assert_same(getattr(fk, op)(a, other, dtype=types[2]), floating.complex_binary(op, a, other, types[2]))


@pytest.mark.parametrize("dtype", COMPLEX)
def test_complex_with_real(rng, dtype):
    z, x = samples.pairs(rng, dtype, "float32")
    for a, b, scale in (z, x, 1), (x, z, 0.3), (z, 2.5, 1), (z, z, 0.3):
        assert_same(fk.mul(a, b, scale=scale), floating.complex_binary("mul", a, b, dtype, scale=scale))
    assert_same(fk.conj(z), z.conj())
    assert_same(fk.cast(x, dtype), x.astype(dtype))
    assert_same(fk.equal(z, z[::-1]), z == z[::-1])
    assert_same(fk.not_equal(z, x), z != x)


@pytest.mark.parametrize("op", COMPARISONS)
@pytest.mark.parametrize(
    "types", [("uint8", "int8"), ("uint64", "int64"), ("float32", "float16"), ("int32", "float32")]
)
@pytest.mark.sampled(8)
def test_comparisons(rng, op, types):
    a, b = samples.pairs(rng, *types)
    for other in b, 2, 2.5, -1, 2**65, np.inf, np.nan:
        with np.errstate(invalid="ignore"):
            expected = getattr(np, op)(a.astype(object), other.astype(object) if other is b else other).astype(bool)
        assert_same(getattr(fk, op)(a, other), expected, str(other))


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16", "float32", "complex64"])
def test_where(rng, dtype):
    (a, b), condition = samples.noise(rng, dtype, (2, 300)), samples.noise(rng, "int16", 300) % 3
    assert_same(fk.where(condition, a, b), np.where(condition, a, b))
    assert_same(fk.where(condition > 0, 7, b), np.where(condition, 7, b))
    assert_same(fk.where(False, a, b), b)
    assert_same(fk.where(condition, 1.0, 0), np.where(condition, 1.0, 0))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "int64", "complex128", "bool"])
@pytest.mark.parametrize("codes", ["uint8", "int8"])
def test_lut(rng, codes, dtype):
    x, table = (
        rng.permutation(samples.every(codes)),
        samples.noise(rng, dtype.replace("bool", "int8"), 256).astype(dtype),
    )
    for _ in range(2):
        assert_same(fk.lut(x, table), table[x.astype(int) - np.iinfo(codes).min])
        table[:] = table[::-1].copy()
