"""Integer results against exact rational arithmetic."""

import itertools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastk as fk
from tests import samples
from tests.layouts import assert_same
from tests.reference import integer
from tests.reference.integer import OVERFLOWS, ROUNDINGS
from tests.samples import INTEGERS

BINARY = ("mul", "add", "sub", "div", "minimum", "maximum")
SCALES = (
    1,
    2**-1,
    2**-7,
    2**-15,
    2**-31,
    1 / 255,
    0.1,
    3,
    1.5,
    Fraction(7, 1001),
    np.pi,
    1e-12,
    2**70,
    np.float32(1 / 255),
)
TYPES = (*INTEGERS, ml_dtypes.int4, ml_dtypes.uint4)
numbers = st.one_of(
    st.integers(-300, 300),
    st.integers(-(2**70), 2**70),
    st.floats(-300, 300),
    st.floats(allow_nan=False, allow_infinity=False),
    st.fractions(max_denominator=1000),
    st.integers(-600, 600).map(lambda n: n / 2),
)
scales = st.one_of(
    st.sampled_from(SCALES), st.floats(1e-9, 1e3), st.fractions(Fraction(1, 2**40), 99, max_denominator=2**62)
)
policies = st.fixed_dictionaries({"overflow": st.sampled_from(OVERFLOWS), "rounding": st.sampled_from(ROUNDINGS)})


def check(op, a, b, dtype, **options):
    assert_same(getattr(fk, op)(a, b, dtype=dtype, **options), integer.binary(op, a, b, dtype, **options), str(options))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("scale", [1, 1 / 255, 2**-4, 0.3])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.sampled(8)
def test_every_product_of_bytes(dtype, scale, rounding):
    for overflow in OVERFLOWS:
        check("mul", *samples.every_pair(dtype, dtype), dtype, scale=scale, overflow=overflow, rounding=rounding)


@pytest.mark.parametrize("op", BINARY[1:])
@pytest.mark.parametrize("types", [("uint8",) * 3, ("int8",) * 3, ("uint8", "int8", "int16")])
@pytest.mark.sampled(4)
def test_every_pair_of_bytes(op, types):
    for overflow, rounding in itertools.product(OVERFLOWS, ROUNDINGS if op == "div" else ROUNDINGS[:1]):
        check(op, *samples.every_pair(*types[:2]), types[2], overflow=overflow, rounding=rounding)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("overflow", OVERFLOWS)
@pytest.mark.sampled(2)
def test_q15_product(rng, overflow, rounding):
    a, b = samples.every("int16"), rng.permutation(samples.every("int16"))
    for other in b, np.int16([16384]), np.int16([-32768]), 23170, 16384, -32768:
        check("mul", a, other, "int16", scale=2**-15, overflow=overflow, rounding=rounding)
    for gain in -32768, -32767, -16384, -1, 0, 23170, 32767:
        check("mul", samples.every("int16"), gain, "int16", scale=2**-15, overflow=overflow, rounding=rounding)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(
    ("dtype", "denominators"), [("uint8", (65535, 65537)), ("int16", (255, 510, 513)), ("uint16", (254, 255, 257))]
)
def test_ties_where_float32_stops_being_enough(rng, dtype, denominators, rounding):
    low, high = integer.limits(dtype)
    for denominator in denominators:
        halves = np.concatenate([2 * rng.integers(low, high, 3000), np.arange(-40, 9) + 2 * high]) + 1
        x = np.int32((halves * denominator // 2)[:, None] + [-1, 0, 1, denominator // 2, denominator // 2 + 1])
        check("mul", x, Fraction(1, denominator), dtype, rounding=rounding)


@pytest.mark.parametrize("op", BINARY)
@pytest.mark.parametrize("dtype", INTEGERS[2:])
@pytest.mark.sampled(14)
def test_wide_types(rng, op, dtype):
    for overflow in OVERFLOWS:
        check(op, *samples.pairs(rng, dtype, dtype), dtype, overflow=overflow)


def mixed_types(op, types, scale, options):
    a, b = samples.pairs(np.random.default_rng(0), *types[:2], 200)
    check(op, a, b, types[2], **options, **({"scale": scale} if op in ("mul", "div") else {}))


def with_a_number(op, types, number, is_first, scale, options):
    operands = samples.values(np.random.default_rng(0), types[0], 300), number
    options = options | ({"scale": scale} if op in ("mul", "div") else {})
    check(op, *operands[:: -1 if is_first else 1], types[1], **options)


types = st.sampled_from(TYPES)
mixes = given(st.sampled_from(("mul", *BINARY)), st.tuples(types, types, types), scales, policies)
same_or_other = st.one_of(types.map(lambda each: (each, each)), st.tuples(types, types))
scalars = given(st.sampled_from(BINARY), same_or_other, numbers, st.booleans(), scales, policies)
test_mixed_types = settings(max_examples=40)(mixes(mixed_types))
test_numbers = settings(max_examples=60)(scalars(with_a_number))
test_mixed_types_at_length = pytest.mark.full(settings(max_examples=3000)(mixes(mixed_types)))
test_numbers_at_length = pytest.mark.full(settings(max_examples=5000)(scalars(with_a_number)))


@pytest.mark.parametrize("dtype", TYPES)
def test_abs_and_clamp(rng, dtype):
    x = samples.values(rng, dtype)
    assert_same(fk.abs(x), integer.absolute(x, dtype))
    for low, high in ((None, 5), (-3, None), (2.5, 3.5), (-(2**70), 2**70), (2**66, 2**67), (-np.inf, -1e30), (7, 7)):
        assert_same(fk.clamp(x, low, high), integer.clamp(x, low, high), f"{low}, {high}")


@pytest.mark.parametrize("source", [*TYPES, *samples.FLOATS])
@pytest.mark.sampled(3)
def test_casts_to_integers(rng, source):
    x = samples.values(rng, source)
    if x.dtype.kind == "f":
        with np.errstate(over="ignore"):
            powers = 2.0 ** np.arange(70)
            x = np.concatenate(
                [x, *[np.array(sign * powers + step, source) for sign in (1, -1) for step in (-1, -0.5, 0, 0.5)]]
            )
            x = np.concatenate([x, np.nextafter(x, x.dtype.type(0))])
    for dtype, overflow in itertools.product(TYPES, OVERFLOWS):
        options = {"overflow": overflow, "rounding": str(rng.choice(ROUNDINGS))}
        assert_same(fk.cast(x, dtype, **options), integer.cast(x, dtype, **options), f"{dtype} {options}")


@pytest.mark.parametrize("overflow", OVERFLOWS)
@pytest.mark.parametrize("source", ["float32", ml_dtypes.bfloat16])
def test_narrow_floats_fill_64_bit_integers(source, overflow):
    x = np.array([2**31, -(2**40), 3 * 2**60, -np.inf], source)
    assert fk.cast(x, np.int64, overflow=overflow).tolist() == [2**31, -(2**40), 3 * 2**60, -(2**63)]


@pytest.mark.parametrize("dtype", ["int16", "uint16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("gain", [3, 2**15, 2**64 + 1])
@pytest.mark.sampled(5)
def test_where_a_whole_gain_starts_to_saturate(dtype, gain):
    ends = np.iinfo(dtype)
    near = [end // gain + step for end in (ends.min, 0, ends.max) for step in range(-2, 3)]
    x = np.array([min(max(each, ends.min), ends.max) for each in near], dtype)
    assert_same(fk.fuse(lambda x: fk.mul(x, gain))(x), integer.binary("mul", x, gain, dtype))


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.sampled(3)
def test_quotients_of_64_bit_integers_of_every_size(rng, dtype, rounding):
    sizes = np.sort(rng.integers(0, 64, 900)).astype(dtype)  # Small neighbours share a vector, which is estimated.
    x = np.concatenate([samples.edges(dtype), samples.noise(rng, dtype, 900) >> sizes])
    for divisors in x[::-1], np.roll(x, -40), x % 7:
        check("div", x, divisors, dtype, rounding=rounding)
    for factor in Fraction(1, 2**32 - 2), Fraction(3, 10), Fraction(1, 6), Fraction(-(2**31) - 1, 2**31 - 2):
        scaled = fk.fuse(lambda x, factor=factor: fk.mul(x, factor, rounding=rounding))
        assert_same(scaled(x), integer.binary("mul", x, factor, dtype, rounding=rounding))


def test_result_types():
    u8, s8 = np.uint8([200]), np.int8([-100])
    assert_same(fk.mul(u8, s8), np.int16([-20000]))
    assert_same(fk.mul(u8, 1.5), np.uint8([255]))
    assert_same(fk.add(u8, np.int64(-20)), np.uint8([180]))
    assert_same(fk.mul(u8, [2]), np.uint8([255]))
    assert_same(fk.mul(u8, u8, out=np.empty(1, np.float32)), np.float32([40000]))
    assert_same(fk.mul(np.uint64([3]), s8, dtype=np.int16), np.int16([-300]))
    assert_same(fk.mul(u8, fk.sub(3, 2.5)), np.uint8([100]))
    assert_same(fk.cast(np.float32([0, -0.25, np.nan]), bool), np.array([False, True, True]))
    assert_same(fk.add(np.array([True, False]), np.array([True, False])), np.array([True, False]))
