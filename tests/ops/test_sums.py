"""`sum`, `mean` and `dot` against rational arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import fastk as fk
from tests import catalogue, samples
from tests.catalogue import codes
from tests.layouts import LAYOUTS, assert_same, guarded, place
from tests.reference import sums

BF16, F8, POSIT16, POSIT32 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, fk.posit(16), fk.posit(32)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def hard_rows(rng, dtype, length):
    """Rows that cancel, tie, mix huge with tiny, underflow, overflow, and hold infinities and NaN."""
    info = ml_dtypes.finfo(dtype)
    bits, lowest, highest = int(info.nmant) + 1, int(info.minexp) - int(info.nmant), int(info.maxexp) - 1

    def drawn(low, high, digits=bits):
        exponents = np.clip(rng.integers(low, high + 1, length), lowest, highest - digits + 1)
        return np.ldexp(rng.integers(1 - 2**digits, 2**digits, length).astype(float), exponents)

    rows = [
        drawn(*ends) for ends in [(-bits, -bits), (-bits - 5, -bits + 5), (lowest, lowest + 3), (lowest, highest)] * 6
    ]
    rows += [drawn(highest, highest), abs(drawn(highest, highest)), drawn(0, 0, 2), np.zeros(length), -np.zeros(length)]
    for row in rows[:12]:  # All but a little cancels.
        rows.append(np.concatenate([row[: length // 2], -row[: length // 2], drawn(lowest, highest)])[:length])
        rows.append(np.concatenate([drawn(lowest, 0)[:1], rows[-1]])[:length])
    for precision in 8, 11, 24, 53:  # A tie, and a hair to either side of it.
        for odd, hair in np.ndindex(2, 3):
            tie = [1, 2.0**-precision * (1 + 2 * odd), (hair - 1) * 2.0**lowest]
            rows.append(np.resize(tie + [0] * length, length) * rng.choice([-1, 1]))
    for specials in [np.inf], [-np.inf], [np.nan], [np.inf, -np.inf], [np.inf, np.inf]:
        rows.append(np.resize([*specials, *rows[3]], length))
    with np.errstate(all="ignore"):
        return rng.permuted(np.array(rows), axis=1).astype(dtype)


def check(x, element, axes=(-1,), **options):
    for axis in axes:
        for function in fk.sum, fk.mean:
            expected = sums.total(x, axis, element, is_mean=function is fk.mean)
            assert_same(codes(function(x, axis, **options)), expected, f"{function.__name__} along {axis}")


@pytest.mark.parametrize(
    ("source", "result"),
    [
        ("float32", "float32"),
        ("float64", "float64"),
        (BF16, "float32"),
        ("float32", "int64"),
        full("float16", "float32"),
        full(F8, "float32"),
        *[full("float32", each) for each in ("float64", "float16", BF16, F8, "uint8", "int32", POSIT16)],
        *[full("float64", each) for each in ("float32", "int64", "uint64", POSIT32)],
    ],
    ids=str,
)
def test_floats_that_defeat_the_estimate(rng, source, result):
    for length in 3, 4, 37, 75:
        x = hard_rows(rng, source, length)
        check(x, result, dtype=result)
        assert_same(codes(fk.sum(x.T.copy(), 0, dtype=result)), codes(fk.sum(x, 1, dtype=result)))


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("float32", "float32", "float32"),
        ("float64", "float64", "float64"),
        full("float32", "float32", "float64"),
        full("float64", "float32", "float32"),
        full("float64", "float64", "int64"),
        full(BF16, BF16, "float32"),
        full(F8, "float16", "float32"),
        full("float64", "float64", POSIT16),
    ],
    ids=str,
)
def test_dot_of_floats(rng, first, second, result):
    for length in 3, 37, 75:
        a, b = hard_rows(rng, first, length), hard_rows(rng, second, length)
        taps = np.resize([0.25, -0.5, 0, 1], length).astype(second)
        for other in b, rng.permutation(b), np.broadcast_to(taps, b.shape).copy():
            assert_same(codes(fk.dot(a, other, dtype=result)), sums.dot(a, other, -1, result))


@pytest.mark.parametrize("dtype", ["float32", BF16], ids=str)
def test_sums_around_the_last_that_float64_holds(rng, dtype):
    """A huge pair cancels, but may first swallow the hair that breaks a tie."""
    rows = [[2.0**k, -(2.0**k), 1, 2.0**-24, 2.0**-hair] for k in range(30) for hair in range(25, 57)]
    check(rng.permuted(np.repeat(rows, 3, 0), axis=1).astype(dtype), "float32")


def test_an_overflow_on_the_way_gives_no_nan():
    codes_at_zero = fk.QTensor(np.int8([[100, 100, 1, 1]]), fk.QuantizationInfo([[0, 1]], axis=1, block_size=2))
    assert fk.dot(codes_at_zero, np.float64([1e308, 1, 2, 3]), dtype=np.float64).tolist() == [5]
    assert fk.sum(np.repeat([1e308, -1e308, 1], 5000)) == 5000


@pytest.mark.parametrize("denominator", [3, (1 << 31) - 1, (1 << 31) + 1, 10**12 + 1])
def test_a_sum_in_doubt_is_divided_exactly(rng, denominator):
    x, weights = hard_rows(rng, "float64", 3), np.int8([1, 1, 1])
    x = x[np.isfinite(x).all(1)]
    scaled = fk.fuse(lambda x, w: fk.dot(x, w / denominator))
    assert scaled(x / 4, weights).tolist() == [float(sum(map(Fraction, row)) / denominator) for row in x / 4]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@settings(max_examples=60)
@given(data=st.data())
def test_any_floats(dtype, data):
    a, b = data.draw(hnp.arrays(dtype, st.tuples(st.just(2), st.integers(2, 4), st.integers(2, 9))))
    check(a, dtype)
    assert_same(fk.dot(a, b), sums.dot(a, b, -1, dtype))


@pytest.mark.parametrize(
    "dtype", ["uint8", "int16", "int64", *map(full, ["bool", "int8", "uint16", "int32", "uint32", "uint64"])]
)
def test_integers(rng, dtype):
    x = samples.noise(rng, dtype, (9, 77)) if dtype != "bool" else rng.random((9, 77)) < 0.5
    x[:2] = np.iinfo(dtype).min if dtype != "bool" else 0
    x[1:3, ::2] = x[3] = np.iinfo(dtype).max if dtype != "bool" else 1
    wide = "uint64" if dtype == "uint64" else "int64"
    for axis in 0, 1:
        assert_same(fk.sum(x, axis), sums.total(x, axis, wide))
        assert_same(fk.mean(x, axis), sums.total(x, axis, "float64", is_mean=True))
    assert_same(fk.dot(x, x[::-1]), sums.dot(x, x[::-1], -1, wide))


@pytest.mark.parametrize(
    "result", ["uint8", *map(full, ["int8", "int32", "uint64", "float16", "float32", POSIT16])], ids=str
)
@pytest.mark.parametrize("source", ["int16", full("int64")])
def test_integers_to_other_types(rng, source, result):
    check(samples.noise(rng, source, (200, 6)), result, dtype=result)


@pytest.mark.full
@pytest.mark.parametrize("first", ["uint8", "int8", "int16", "uint32", "int64", "uint64"])
@pytest.mark.parametrize(
    ("second", "result"), [("int8", "int64"), ("int64", "float64"), ("float32", "float32"), ("float64", "float64")]
)
def test_dot_of_mixed_types(rng, first, second, result):
    a, b = (rng.choice(samples.values(rng, each, 100), (60, 5)) for each in (first, second))
    assert_same(fk.dot(a, b, dtype=result), sums.dot(a, b, -1, result))


@pytest.mark.parametrize(
    ("dtype", "axis", "block_size"),
    [
        ("uint8", None, None),
        ("int8", 0, None),
        ("int8", 1, 8),
        *[full(each, 1, None) for each in ("uint8", "int16", "int32")],
        full("int32", None, None),
    ],
)
@pytest.mark.sampled(2)
def test_quantized_tensors_stand_for_their_exact_values(rng, dtype, axis, block_size):
    shape = 12, 45
    q = samples.parameters(rng, dtype, shape, axis, block_size)
    t = fk.QTensor(samples.noise(rng, dtype, shape), fk.QuantizationInfo(*q))
    vector = samples.noise(rng, "float32", 45)
    check(t, "float32", (0, 1))
    assert_same(fk.dot(t, vector), sums.dot(t, vector, -1, "float32"))
    assert_same(fk.dot(t, t), sums.dot(t, t, -1, "float32"))


def test_negative_and_zero_scales():
    t = fk.QTensor(np.int8([[1, -1], [3, 4], [5, 6]]), fk.QuantizationInfo([-0.5, -0.1, 0], axis=0))
    check(t, "float32")


@pytest.mark.parametrize("format", [POSIT16, *map(full, [fk.posit(8), POSIT32, fk.posit(32, 4)])], ids=str)
def test_a_posit_dot_product_is_the_quire(rng, format):
    a, b = (catalogue.tensor(format, catalogue.drawn(rng, format, (40, 9))) for _ in "ab")
    check(a, format)
    assert_same(fk.dot(a, b).data, sums.dot(a, b, -1, format))


def test_a_users_format():
    eighths = fk.register_format(
        "summed_eighths", 8, lambda bits: bits / 8, lambda x: int(min(max(np.rint(8 * x), 0), 255))
    )
    x = fk.CustomTensor(np.uint8([[1, 2, 4, 3], [200, 100, 0, 2], [1, 1, 0, 0]]), eighths)
    assert fk.sum(x, 1).data.tolist() == [10, 255, 2] and fk.mean(x, 1).data.tolist() == [2, 76, 0]
    assert fk.dot(x, x, dtype=np.float64).tolist() == [30 / 64, 50004 / 64, 2 / 64]


@pytest.mark.parametrize("part", ["float32", full("float64")])
def test_complex_values(rng, part):
    real, imag = hard_rows(rng, part, 5), rng.permutation(hard_rows(rng, part, 5))
    result = fk.mean(samples.from_parts(real, imag, np.result_type(part, 1j)), 1)
    for found, values in (result.real, real), (result.imag, imag):
        assert_same(found, sums.total(values, 1, part, is_mean=True))


@pytest.mark.parametrize("dtype", ["float32", full("uint8"), full("float64")])
@pytest.mark.parametrize("shape", [(5, 7, 70), full((300, 3, 3)), full((2, 2, 3000))])
def test_every_layout_and_axis(rng, dtype, shape):
    x = samples.noise(rng, dtype, shape)
    if dtype != "uint8":
        x[0, 0, :2], x[1, 0, :2] = (1e30, -1e30), (-1e30, 1e30)
    for axis in None, 0, 2, (0, 1), (0, 2), ():
        expected = sums.total(x, axis, "float64" if dtype == "uint8" else dtype, is_mean=True)
        for layout in LAYOUTS:
            assert_same(fk.mean(place(x, layout), axis), expected, f"{layout} {axis}")
        for edge in "start", "end":
            assert_same(fk.mean(guarded(x, edge), axis), expected)


@pytest.mark.parametrize("shape", [(1 << 20,), (3, 1 << 18), (1 << 18, 3), (1000, 700)])
def test_long_rows_on_any_threads(rng, threads, shape):
    """Small whole numbers have a sum that NumPy gets right, and the huge ones cancel."""
    whole = rng.integers(-(1 << 20), 1 << 20, shape)
    x = whole.astype(np.float32)
    x[0], x[-1], whole[0], whole[-1] = 1e30, -1e30, 0, 0
    for count in 1, 2:
        threads(count)
        for axis in None, 0:
            assert_same(fk.sum(x, axis), np.asarray(whole.sum(axis), np.float32))
            assert_same(fk.sum(whole.astype(np.float32), axis), np.asarray(whole.sum(axis), np.float32))
            assert_same(fk.sum(whole.astype(np.uint8), axis), np.asarray(whole.astype(np.uint8).sum(axis, np.int64)))


def test_it_agrees_with_fsum(rng):
    x = rng.standard_normal(300_000) * 10.0 ** rng.integers(-3, 3, 300_000)
    assert fk.sum(x) == math.fsum(x) and fk.mean(x) == float(sum(map(Fraction, x)) / x.size)


def test_sums_that_others_get_wrong():
    assert fk.mean(np.float16([40000, 40000])) == 40000
    assert fk.mean(np.broadcast_to(np.uint8(255), (1 << 16, 1 << 16 | 1))) == 255
    assert fk.sum(np.ones(1 << 25, np.float32)) == 1 << 25
    assert fk.dot(np.uint8([250, 250]), np.int8([120, 120])) == 60000
    assert fk.dot(np.int8([-128]), np.int8([-1])) == 128
    assert fk.dot(np.full(70000, -32768, np.int16), np.full(70000, -32768, np.int16)) == 70000 << 30
    assert fk.dot(np.full(70000, 255, np.uint8), np.full(70000, 255, np.uint8)) == 70000 * 255**2


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_several_empty_chunks(dtype):
    empty = pytest.importorskip("dask.array").zeros((0, 6), dtype=dtype, chunks=3)
    assert np.isnan(fk.mean(empty).compute())
    assert fk.mean(empty, dtype=np.int32).compute() == fk.sum(empty).compute() == 0


def test_no_elements():
    x = np.zeros((3, 0), np.float32)
    assert_same(fk.sum(x, 1), np.zeros(3, np.float32))
    assert_same(fk.mean(x, 1), np.full(3, np.nan, np.float32))
    assert_same(fk.dot(x, x), np.zeros(3, np.float32))
    assert fk.sum(x, 0).shape == (0,) and fk.sum(x) == 0 and fk.sum(np.zeros(0, np.uint8)) == 0 and fk.sum(2.5) == 2.5


@pytest.mark.parametrize(
    ("first", "second", "axis"),
    [
        ((4, 3), (3,), -1),
        ((3, 4), (3,), 0),
        ((3,), (3, 2, 4), 0),
        ((2, 1, 3), (5, 3), -1),
        ((2, 3, 1), (3, 4), -2),
        ((2, 3, 4), (4, 3), 1),
    ],
)
def test_dot_broadcasts_like_vecdot(rng, first, second, axis):
    a, b = (rng.integers(-99, 99, shape, np.int8) for shape in (first, second))
    assert_same(fk.dot(a, b, axis), np.asarray(np.vecdot(a.astype(int), b.astype(int), axis=axis)))


def test_dot_takes_a_numpy_integer_as_axis():
    a, b = np.arange(12, dtype=np.float32).reshape(3, 4), np.float32([1, 2, 3])
    assert fk.dot(a, b, axis=np.int64(0)).tolist() == (b @ a).tolist()


def test_a_list_beside_an_array_is_read_like_numbers():
    assert_same(fk.dot(np.float32([[1, 2, 4]]), [0.25, 0.5, 0.1]), np.float32([1.25 + 4 * float(np.float32(0.1))]))
    assert_same(fk.dot(np.uint8([[10, 20, 45]]), [0.1, 0.2, 1 / 3], dtype=np.uint8), np.uint8([20]))


def test_out_gives_the_type_and_may_overlap():
    x = np.arange(12, dtype=np.int32).reshape(3, 4)
    assert fk.mean(x, 1, out=np.empty(3, np.uint8)).tolist() == [2, 6, 10]
    assert fk.sum(x, 0, keepdims=True, out=x[1:2]).tolist() == [[12, 15, 18, 21]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fk.sum(x, 2), "axis is 2"),
        (lambda x: fk.sum(x, 0, out=np.zeros(2)), "out has shape"),
        (lambda x: fk.sum(x, dtype=bool), "plain numbers"),
        (lambda x: fk.sum(x * 1j, dtype=np.float32), "complex"),
        (lambda x: fk.dot(x, x * 1j), "real operands"),
        (lambda x: fk.dot(x, x[:, :1]), "differ along axis"),
        (lambda x: fk.dot(x, x, None), "one axis"),
        (lambda x: fk.dot(x, 2), "is a number"),
        (lambda x: fk.dot(x, fk.cast(x, POSIT16)), "no safe common type"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(fk.ValidationError, match=message):
        call(np.ones((2, 3)))


def test_many_rows_of_a_few_integers(rng):
    """Their number selects code, so a plan for one number must not serve another."""
    for length in 2, 9, 3:
        x = rng.integers(0, 256, (70, length, 70, 2), np.uint8)
        assert_same(fk.mean(x, (1, 3), dtype=np.uint8), np.uint8(np.rint(x.mean((1, 3)))))
        assert_same(fk.max(x, (1, 3), keepdims=True), x.max((1, 3), keepdims=True))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_sums_that_cancel(rng, dtype):
    noise = rng.standard_normal(20000)
    centred = dtype(noise - noise.mean())
    steps = np.repeat(dtype([2.0**70, 1, 2.0**-70, -(2.0**70), -1]), 1024)  # Each batch alone is exact.
    for x in centred, np.append(centred, dtype(1e-20)), steps:
        assert fk.sum(x) == dtype(math.fsum(x.tolist()))
