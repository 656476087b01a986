"""`absdiff`, `neg`, shifts, bitwise logic, complex `abs`, wide tables and `vectorize`."""

import math
import operator
import pickle

import numpy as np
import pytest

import fastk as fk
from tests import samples
from tests.layouts import assert_same
from tests.reference import integer

TYPES = ["uint8", "int8", "int16", "uint32", "int64"]
ONE = np.array([1], object)
GAMMA = 2.0


@pytest.mark.parametrize("dtype", TYPES)
def test_absdiff_and_neg(rng, dtype):
    a, b = samples.pairs(rng, dtype, dtype)
    x, y = a.astype(object), b.astype(object)
    assert_same(fk.absdiff(a, b), integer.narrow(abs(x - y), ONE, dtype))
    assert_same(fk.neg(a), integer.narrow(-x, ONE, dtype))
    for number in 20, -300, 2.5:
        assert_same(fk.absdiff(a, number), integer.narrow(abs(2 * x - int(2 * number)), 2 * ONE, dtype))


def test_absdiff_and_neg_of_other_kinds():
    x = np.float32([1.5, -0.0, np.inf])
    assert_same(fk.absdiff(x, 2), abs(x - 2))
    assert_same(fk.neg(x), -x)
    assert_same(fk.neg(z := np.complex64([1 - 2j, 0])), -z)
    t = fk.quantize([1.0, -3], q := fk.QuantizationInfo(0.5, 100))
    assert np.asarray(fk.neg(t, quantization=q)).tolist() == [-1, 3]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.sampled(2)
def test_shifts(rng, dtype):
    x = samples.values(rng, dtype, 99)
    counts = rng.choice(np.int16([*range(70), -1, 300, 32767]), x.size)
    for count in 0, 1, 7, 8, 33, 64, 9999, counts:
        powers = 2 ** np.clip(count, 0, 200).astype(object) * ONE
        for overflow in integer.OVERFLOWS:
            expected = integer.narrow(x.astype(object) * powers, ONE, dtype, overflow)
            assert_same(fk.shift_left(x, count, overflow=overflow), expected, f"{count} {overflow}")
        for rounding in "floor", "to_nearest_even", "to_zero":
            expected = integer.narrow(x.astype(object), powers, dtype, rounding=rounding)
            assert_same(fk.shift_right(x, count, rounding=rounding), expected, f"{count} {rounding}")
    for function in fk.shift_left, fk.shift_right:
        for wrong in (x, -1), (x, 0.5), (np.float32(x), 1):
            with pytest.raises(fk.ValidationError):
                function(*wrong)


def test_a_kernel_shifts_as_the_function_does():
    kernel, x = fk.CpuShiftRightKernel(), np.int16([7, -7])
    kernel.configure(fk.TensorInfo.of(x), 1)
    assert kernel.run(x).tolist() == [3, -4] and kernel.run(x, 2).tolist() == [1, -2]


@pytest.mark.parametrize("dtype", [*TYPES, "bool"])
def test_bitwise_logic(rng, dtype):
    a, b = rng.random((2, 99)) < 0.5 if dtype == "bool" else samples.pairs(rng, dtype, dtype)
    assert_same(fk.bitwise_not(a), ~a)
    for name in "bitwise_and", "bitwise_or", "bitwise_xor":
        assert_same(getattr(fk, name)(a, b), getattr(np, name)(a, b))
        for number in 5, 6, -2:
            assert_same(
                getattr(fk, name)(a, number),
                getattr(np, name)(a.astype(np.int64), number).astype(dtype.replace("bool", "int64")),
            )


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_abs(rng, dtype):
    part = np.finfo(dtype).dtype
    z = np.stack(samples.pairs(rng, part, part), -1).view(dtype)[:, 0]
    with np.errstate(over="ignore"):
        expected = np.hypot(z.real.astype(np.longdouble), z.imag.astype(np.longdouble)).astype(part)
    result = fk.abs(z)
    assert result.dtype == part
    np.testing.assert_array_max_ulp(result[~np.isnan(expected)], expected[~np.isnan(expected)], 1)
    assert np.isnan(result[np.isnan(expected)]).all()


@pytest.mark.parametrize("length", [1, 3, 200, 257, 4096, 65536])
@pytest.mark.parametrize(
    ("dtype", "entry"), [("uint8", "uint8"), ("int8", "float32"), ("uint16", "uint8"), ("int16", "int64")]
)
def test_tables_of_any_length(rng, dtype, entry, length):
    x, table = samples.every(dtype), samples.noise(rng, entry, length)
    for _ in range(2):
        first = np.iinfo(dtype).min if length == x.size else 0
        assert_same(fk.lut(x, table), table[np.clip(x.astype(int) - first, 0, length - 1)])
        table[-1] = 1


def test_a_signed_formula_indexes_a_short_table_by_its_value():
    assert fk.fuse(lambda x: fk.lut(x * 0.5, [10, 20, 30]))(np.int16([-9, 0, 2, 4, 99])).tolist() == [
        10,
        10,
        20,
        30,
        30,
    ]


def test_tables_that_are_refused():
    for x, table in (np.int32([1]), [1, 2]), (np.uint8([1]), np.zeros(65537)), (np.uint8([1]), np.zeros(0)):
        with pytest.raises(fk.ValidationError):
            fk.lut(x, table)


def test_vectorize(rng):
    sine, x = fk.vectorize(math.sin), samples.every("int16")
    assert_same(sine(x), np.float32([math.sin(each) for each in x.tolist()]))
    assert sine(np.float64([1])).tolist() == [math.sin(1)]
    kernel = fk.fuse(lambda x: fk.cast(sine(x / 100) * 100, np.int8)).kernel()
    kernel.configure(fk.TensorInfo.of(x))
    assert " call:" not in kernel.explain().partition("steps:")[2]
    assert kernel.run(np.int16([157, -52])).tolist() == [100, -50]
    assert fk.vectorize(lambda x, y: x + y)(np.uint8([1]), np.int32(3)).tolist() == [4]
    between = fk.vectorize(lambda a, b, t: a + (b - a) * t)
    assert between(np.uint8([10]), np.uint8([0]), 0.25, dtype=np.uint8).tolist() == [8]
    assert_same(fk.vectorize(lambda a, b: math.gcd(a, b) * 9)(np.uint8([12, 200]), 100), np.uint8([36, 255]))
    assert_same(fk.vectorize(lambda a: a > 1)(np.float16([1, 2])), np.array([False, True]))
    t = fk.quantize([0.5, 1], q := fk.QuantizationInfo(0.25))
    assert np.asarray(pickle.loads(pickle.dumps(sine))(t, quantization=q)).tolist() == [0.5, 0.75]


def test_a_vectorized_function_is_current_and_raises(monkeypatch):
    power, x = fk.vectorize(lambda x: x**GAMMA), np.float32([2])
    fused = fk.fuse(lambda x: power(x) + 1)
    assert [fused(x), fused(x), power(x)] == [5, 5, 4]
    monkeypatch.setitem(globals(), "GAMMA", 3.0)
    assert [fused(x), power(x)] == [9, 8]
    inverse = fk.vectorize(lambda x: operator.floordiv(12, x))
    assert inverse(np.uint8([3])) == 4
    with pytest.raises(ZeroDivisionError):
        inverse(np.uint8([3, 0]))
    with pytest.raises(fk.ValidationError, match="Numba"):
        fk.vectorize(lambda x: open(x))(x)  # noqa: SIM115
