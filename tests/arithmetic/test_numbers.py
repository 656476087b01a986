"""Numbers and lists of numbers beside arrays: their types, their meaning, and the caller's float mode."""

import ctypes
import math
import platform
from contextlib import contextmanager
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from tests import samples
from tests.layouts import assert_same
from tests.reference import floating, integer

Info, MASK = fk.QuantizationInfo, np.array([True, False])
BINARY = ("add", "sub", "mul", "div", "minimum", "maximum")


def test_a_list_never_widens():
    assert_same(fk.add(np.uint8([[250, 250]]), (10, 0)), np.uint8([[255, 250]]))
    assert_same(fk.sub([[300], [-1]], np.uint8([100, 0])), np.uint8([[200, 255], [0, 0]]))
    assert_same(fk.where(MASK, np.uint8([1, 2]), [7, 300]), np.uint8([1, 255]))
    assert_same(fk.where([0, 1], np.int8([1, 2]), [-2.5, 0.5]), np.int8([-2, 2]))
    assert_same(fk.mul(np.complex64([1, 2]), [1j, 0.5]), np.complex64([1j, 1]))
    assert_same(fk.add(np.uint8([]), []), np.uint8([]))
    assert_same(fk.add(np.uint8(np.zeros(70000)), list(range(70000))), np.uint8(np.minimum(np.arange(70000), 255)))
    assert_same(fk.add(np.uint8([1]), [np.int32(300)]), np.int32([301]))
    assert_same(fk.add([1, 2], [0.5, 1]), np.float64([1.5, 3]))
    with pytest.raises(fk.ValidationError):
        fk.add(np.uint8([1, 2]), [[1], [1, 2]])


@pytest.mark.parametrize("op", BINARY)
@pytest.mark.parametrize(
    ("dtype", "numbers", "policies"),
    [
        ("uint8", (0.29, 1 / 255, -2.5, 3, 0), {"rounding": "floor"}),
        ("int16", (300, -70000, 0), {"overflow": "wrap"}),
        ("int64", (2**70, math.pi, Fraction(-1, 2)), {"rounding": "to_nearest_away"}),
    ],
)
def test_a_list_beside_integers_is_exact(rng, op, dtype, numbers, policies):
    x = samples.every(dtype) if dtype == "uint8" else samples.values(rng, dtype, 100)
    expected = np.stack([integer.binary(op, x, each, dtype, **policies) for each in numbers], 1)
    assert_same(getattr(fk, op)(x[:, None], numbers, **policies), expected)
    if op in ("sub", "div"):
        expected = np.stack([integer.binary(op, each, x, dtype, **policies) for each in numbers], 1)
        assert_same(getattr(fk, op)(numbers, x[:, None], **policies), expected)


@pytest.mark.parametrize("dtype", samples.FLOATS)
def test_a_list_beside_floats(rng, dtype):
    x, numbers = samples.values(rng, dtype), [0.1, -0.0, 70000, math.inf]
    expected = np.stack([floating.binary("mul", x, each, dtype) for each in numbers], 1)
    assert_same(fk.mul(x[:, None], numbers), expected)


def test_a_list_beside_coded_tensors():
    t, p = fk.QTensor(np.uint8([4, 8]), Info(0.5)), fk.cast([1, 2], fk.posit(8))
    assert_same(fk.add(t, (1, 2.5), quantization=Info(0.5)).data, np.uint8([6, 13]))
    assert_same(np.asarray(fk.where(MASK, t, [9, 1])), np.float32([2, 1]))
    assert_same(np.asarray(p * [3, 0.25]), np.float64([3, 0.5]))


def test_lists_that_are_equal_but_differ():
    for numbers in [0.0, 1], [-0.0, 1], [0, True]:
        assert_same(fk.mul(np.float32([1, 1]), numbers), np.float32(numbers))


def test_a_list_that_changes_between_calls():
    gains, x = [1, 2], np.uint8([3, 3])
    for gain in 1, 1, 2.5, 1:
        gains[0] = gain
        assert_same(fk.mul(x, gains), np.uint8([round(3 * gain), 6]))
        assert_same(fk.mul(x.astype(np.float32)[None], gains), np.float32([[3 * gain, 6]]))


def test_bounds_for_many_channels():
    x, bounds = np.full((2, 300), 100, np.int16), np.arange(300, dtype=np.int16)
    assert_same(fk.clamp(x, bounds), np.maximum(x, bounds))
    with pytest.raises(fk.ValidationError, match=r"fastk\.maximum"):
        fk.clamp(x, x)


@pytest.mark.parametrize("number", [255, 0.25, True, np.uint8(254), np.int64(3), np.float32(2), np.float64(2), 1j])
def test_a_mask_beside_a_number_follows_numpy(number):
    assert_same(fk.mul(MASK, number), MASK * number)
    assert_same(fk.add(number, MASK), number + MASK)
    assert_same(fk.mul(MASK, [number, number]), MASK * number)
    assert_same(fk.where(MASK, MASK, number), np.where(MASK, MASK, number))


def test_where_of_two_numbers_has_their_type():
    numbers = [True, 3, 0.5, np.uint8(255), np.int8(-1), np.int64(3), np.float32(0.5), np.float64(0.5)]
    fused = fk.fuse(lambda mask, x, y: fk.where(mask, x, y))
    for x in numbers:
        for y in numbers:
            assert_same(fk.where(MASK, x, y), np.where(MASK, x, y), f"{x!r}, {y!r}")
        assert_same(fused(MASK, x, np.uint8(1)), np.where(MASK, x, np.uint8(1)))
    assert fk.where(True, np.uint8(1), 2).dtype == np.uint8


@pytest.mark.parametrize("dtype", [np.float16, np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_a_number_is_compared_in_the_arrays_type(dtype):
    x = np.array([0.1, 0.3], dtype)
    assert fk.equal(x, 0.1).tolist() == [True, False]
    assert fk.equal([0.1, 0.3], x).all() and fk.less_equal(x, 0.3).all() and fk.greater_equal(x, 0.1).all()
    assert not fk.not_equal(x, 0.1 + 0j)[0]


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn])
def test_a_number_beyond_a_type_equals_none_of_it(dtype):
    x = np.array([0, ml_dtypes.finfo(dtype).max], dtype)
    assert fk.less(x, 1000).all() and fk.less(x, math.inf).all() and not fk.equal(x, math.nan).any()


def test_integers_are_compared_exactly():
    assert fk.less(np.int64([2**62 + 1] * 3), [2**62 + 2, Fraction(2**63 + 1, 2), math.inf]).tolist() == [1, 0, 1]
    assert fk.equal(np.uint8([1, 2]), [1, math.nan]).tolist() == [True, False]


def test_a_qtensor_is_compared_as_float32():
    t = fk.quantize(np.float32([0.3, 0.7]), Info(0.1))
    assert (t <= float(fk.max(t))).all()
    a, b = fk.QTensor(np.arange(85, dtype=np.uint8) * 3, Info(0.1)), fk.QTensor(np.uint8(range(85)), Info(0.3))
    assert_same(a == b, np.asarray(a) == np.asarray(b))
    assert_same(a < 0.9, np.asarray(a) < 0.9)


@contextmanager
def float_mode(bits):
    """With these bits of MXCSR set. glibc keeps it in the last word of its `fenv_t`."""
    library, saved = ctypes.CDLL(None), (ctypes.c_uint32 * 8)()
    library.fegetenv(saved)
    changed = (ctypes.c_uint32 * 8)(*saved[:7], saved[7] | bits)
    library.fesetenv(changed)
    try:
        yield
        library.fegetenv(changed)
        assert changed[7] & bits == bits
    finally:
        library.fesetenv(saved)


@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="sets MXCSR")
@pytest.mark.parametrize(("bits", "base"), [(0x8040, 1e-40), (0x4000, 0.7), (0x2000, 0.1)], ids=["flush", "up", "down"])
def test_the_callers_float_mode_is_not_cached(bits, base):
    one, codes = np.float32([1]), np.uint8([1])

    def results():
        t = fk.QTensor(codes, Info(base))
        products = fk.mul(one, 1, scale=base), fk.mul(one, base), fk.mul(one, [base])
        return *products, fk.clamp(one, None, base), fk.dequantize(t), np.asarray(t)

    fk.dequantize(fk.QTensor(codes, Info(1.0)))
    with float_mode(bits):
        inside = results()
    for result in *inside, *results():
        assert_same(result, np.float32([base]))


def test_lists_in_fused_and_lazy_calls():
    x, fused = np.uint8([[250, 250]] * 2), fk.fuse(lambda x, gains: x * gains)
    expected = [np.uint8([[255, 125]] * 2), np.uint8([[25, 250]] * 2)]
    for gains, result in zip([(2, 0.5), (0.1, 1)], expected, strict=True):
        assert_same(fused(x, gains), result)
    da = pytest.importorskip("dask.array")
    lazy = [fk.mul(da.from_array(x, chunks=1), gains) for gains in [(2, 0.5), (0.1, 1)]]
    assert_same(da.stack(lazy).compute(), np.stack(expected))
