"""NumPy's spellings in a fused body, against the same body on arrays of `Fraction`s and of floats."""

import math
from fractions import Fraction

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastk as fk
from fastk.jit.codegen.engine import compilation_count
from tests.layouts import assert_same

MATRIX = [[Fraction(3, 2), -1, Fraction(1, 7)], [2, Fraction(1, 4), 0], [-1, 1, Fraction(-2, 3)]]


def each(function):
    """NumPy has no such ufunc for `Fraction`s."""
    return lambda x, *more: np.frompyfunc(lambda v: Fraction(function(v, *more)), 1, 1)(x)


def fractions(x):
    return each(int)(x)


EXACT = {
    "ufuncs": lambda a, b: np.subtract(np.add(a, b) / 3, np.multiply(np.negative(a), np.divide(b, 7))),
    "minimum and maximum": lambda a, b: np.minimum(a * 3 / 2, b + 100) - np.maximum(a / 3, b / 7) * 21,
    "clip": lambda a, b: np.clip(a * b / 3, -100, b * 9) * 3 + (a + b).clip(max=Fraction(1, 2)) * 2,
    "where": lambda a, b: np.where(a > b, a / 3, np.where(b % 2, 300, b / 6)) * 6,
    "where of numbers": lambda a, b: np.where(a > b, Fraction(1, 2), -3) * a,
    "floor and ceil": lambda a, b: np.floor(b / 7) * 3 - np.ceil(b * a / 11) + np.trunc(b / 3),
    "abs, sign, square": lambda a, b: np.abs(b / 3) * 3 + np.sign(a - b * 2) + np.square(a / 2),
    "powers": lambda a, b: (a / 3) ** 3 - b**2 + (a + 1) ** -2 * 9999 + b**0,
    "sum of channels": lambda a, b: np.sum(a / 3 + b, axis=-1) * 3,
    "sum of rows": lambda a, b: (a / 3).sum((0, 1), keepdims=True) * 3 + b,
    "sum of quotients": lambda a, b: (b / (a + 1)).sum(-1) * 7,
    "mean of channels": lambda a, b: (a.mean(-1, keepdims=True) * 3 + b) / 2,
    "mean of all": lambda a, b: np.mean(a + b / 5) * 1500 - a,
    "min and max": lambda a, b: np.max(a + b / 3, -1) * 3 - (a * b / 7).min(axis=(0, 2)) * 7,
    "max of quotients": lambda a, b: np.amax(b / (a + 1), axis=2) * 99,
    "long rows of quotients": lambda a, b: np.sum(b / (a + 1) / 999) * 99999 + np.max(b / (a + 1) / 7) * 77,
    "sum after a mean": lambda a, b: np.sum(a - b.mean(0), axis=1) * 5 / 2,
    "variance": lambda a, b: np.mean((a - a.mean(axis=(0, 1))) ** 2, axis=(0, 1)) * 99,
    "reduce": lambda a, b: np.add.reduce(a / 3) * 3 + np.maximum.reduce(b * 2, axis=0),
    "matrix": lambda a, b: (a - b / 2) @ MATRIX,
    "vector": lambda a, b: a @ MATRIX[0] + np.dot(b, (1, 2, 3)),
    "matrix first": lambda a, b: MATRIX[:2] @ a[:, :3] / 2,
    "unpacked": lambda a, b: sum(x * k for k, x in enumerate(np.moveaxis(a, -1, 0))) / len(b),
    "masks": lambda a, b: np.logical_xor(a % 3 > 0, np.logical_not(b > 0)) * a + np.any(a > 240, -1, keepdims=True),
}
#: Bodies that NumPy cannot run on fractions, each with one that it can.
EXACT_BY_OTHERS = {
    "rint": (lambda a, b: np.rint(b / 2) * 3 + round(a / 4), lambda a, b: each(round)(b / 2) * 3 + each(round)(a / 4)),
    "round": (
        lambda a, b: np.round(b / 7, 1) * 10 + (a * 5).round(-1),
        lambda a, b: each(round)(b / 7, 1) * 10 + each(round)(a * 5, -1),
    ),
    "astype": (lambda a, b: (b * 5 / 3).astype(np.int8) * 2, lambda a, b: np.trunc(b * 5 / 3).clip(-128, 127) * 2),
    "divmod": (lambda a, b: divmod(b, 7)[0] * 9 + np.divmod(b / 2, 3)[1] * 2, lambda a, b: b // 7 * 9 + b / 2 % 3 * 2),
    "invert": (lambda a, b: (a & ~b) + ~a, lambda a, b: (a.astype(int) & -b.astype(int) - 1) - a - 1),
    "parts": (lambda a, b: (a / 2).real * 2 + b.imag + np.conj(b / 2) * 2, lambda a, b: a + b),
    "vecdot": (lambda a, b: np.vecdot(a / 3, b) * 3, lambda a, b: (a * b).sum(-1)),
}
BODIES = {name: (body, body) for name, body in EXACT.items()} | EXACT_BY_OTHERS


@pytest.fixture
def pictures(rng):
    return rng.integers(0, 256, (5, 30, 3), np.uint8), rng.integers(-128, 128, (5, 30, 3), np.int8)


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.sampled(10)
def test_exact_values_stay_exact(pictures, name):
    body, reference = BODIES[name]
    wanted = np.asarray(each(round)(reference(*map(fractions, pictures))))
    assert_same(fk.fuse(body)(*pictures, dtype=np.int32), wanted.astype(np.int32))


#: Each takes two values of one shape, and a number.
STEPS = [
    lambda x, y, g: x * g + y,
    lambda x, y, g: (x - y) / 3,
    lambda x, y, g: np.minimum(x, y * g),
    lambda x, y, g: np.clip(x, -64 * g, 90),
    lambda x, y, g: np.where(x > y, x, g),
    lambda x, y, g: np.floor(x * g) - np.ceil(y / 7),
    lambda x, y, g: abs(x) ** 2 / 256 - y,
    lambda x, y, g: x * (g, 1, 2 * g),
    lambda x, y, g: x @ [[g, 0, 1], [1, -g, 0], [0, 2, g / 2]],
    lambda x, y, g: x - y.mean(-1, keepdims=True),
    lambda x, y, g: x - np.mean(y, axis=0),
    lambda x, y, g: x + y.sum(1, keepdims=True) / 16,
    lambda x, y, g: x.max(-1, keepdims=True) - np.min(y, axis=(0, 1)),
    lambda x, y, g: x[::-1] + y[..., ::-1] if g > 1 else x % 5,
]


def random_body_equals_numpy(seed):
    rng = np.random.default_rng(seed)
    steps = [
        (STEPS[rng.integers(len(STEPS))], *rng.integers(max(at - 2, 0), at, 2)) for at in range(2, rng.integers(3, 7))
    ]
    numbers, firsts, seconds = zip(*[(STEPS.index(step), int(x), int(y)) for step, x, y in steps], strict=True)

    def body(a, b, gain):
        values = (a, b)
        for number, x, y in zip(numbers, firsts, seconds):  # noqa: B905
            values += (STEPS[number](values[x], values[y], gain),)
        return values[-1]

    fused = fk.fuse(body)
    for _ in range(3):
        shape, gain = (*rng.integers(1, 9, 2), 3), Fraction(int(rng.integers(1, 200)), 100)
        a, b = rng.integers(0, 256, shape, np.uint8), rng.integers(-999, 999, shape, np.int16)
        wanted = each(round)(body(fractions(a), fractions(b), gain)).clip(-(2**31), 2**31 - 1)
        assert_same(fused(a, b, float(gain), dtype=np.int32), wanted.astype(np.int32), f"{numbers} {firsts} {seconds}")


seeds = given(st.integers(0, 2**32))
test_random_bodies = settings(max_examples=3)(seeds(random_body_equals_numpy))
test_random_bodies_at_length = pytest.mark.full(settings(max_examples=100)(seeds(random_body_equals_numpy)))


@pytest.mark.full
@pytest.mark.parametrize("name", BODIES)
def test_dask_arrays_give_the_same(pictures, name):
    fused, lazy = fk.fuse(BODIES[name][0]), [da.from_array(x, (2, 11, 2)) for x in pictures]
    assert_same(fused(*lazy, dtype=np.int32).compute(), fused(*pictures, dtype=np.int32))


@pytest.mark.parametrize(
    "body",
    [
        lambda x: np.floor(x) + np.ceil(x) * np.trunc(x * 3) - np.rint(x / 2),
        lambda x: np.ceil(x),
        lambda x: np.sign(x),
        lambda x: np.round(x, 2) + x**2 + np.abs(x) ** 0.5 + x**-1,
        lambda x: np.where(np.isfinite(x), np.clip(x, -1, 2), np.isnan(x) * np.float32(3) + np.isinf(x)),
        lambda x: np.minimum(x, 1) + np.maximum(x.real, x.imag),
    ],
)
@pytest.mark.sampled(3)
def test_floats_take_the_written_steps(rng, body):
    x = np.float32([0.0, -0.0, 0.5, -0.5, 1.5, 2.5, math.inf, -math.inf, math.nan, 1e30, *rng.normal(0, 9, 99)])
    with np.errstate(all="ignore"):
        assert_same(fk.fuse(body)(x), body(x))


def test_a_trace_for_short_rows_does_not_serve_long_ones():
    fused = fk.fuse(lambda x: x.sum(-1).max())
    assert [fused(np.full((2, length), 255, np.uint8)) for length in (3, 999, 4)] == [765, 254745, 1020]


def test_default_types(pictures):
    a, _ = pictures
    for body, dtype in [
        (lambda a: np.clip(a * 2, 3, 300), np.uint8),
        (lambda a: a.sum(-1), np.int64),
        (lambda a: np.mean(a, 0), np.float64),
        (lambda a: (a / 2).max(-1), np.uint8),
        (lambda a: np.where(a > 9, 1, 0), np.int64),
    ]:
        assert fk.fuse(body)(a).dtype == dtype
    z = np.complex64([1 + 2j, -3j])
    assert_same(fk.fuse(lambda z: z.real - np.imag(z * z))(z), z.real - (z * z).imag)


def test_matrices_and_tables_change_with_every_call(rng, pictures):
    p, _ = pictures
    develop = fk.fuse(lambda p, matrix, gains, tone: fk.lut(p * gains @ matrix, tone))
    for call in range(7):
        before = compilation_count()
        matrix, gains, tone = (
            rng.integers(-999, 2999, (3, 3)),
            rng.integers(500, 999, 3),
            rng.integers(0, 256, 777, np.uint8),
        )
        index = each(round)(fractions(p) * fractions(gains) @ fractions(matrix) / 10**6).astype(int)
        assert_same(develop(p, (matrix / 1000).tolist(), (gains / 1000).tolist(), tone), tone[index.clip(0, 776)])
        assert call < 4 or compilation_count() == before


@pytest.mark.parametrize("dtype", [np.int16, np.int64, np.float32])
@pytest.mark.sampled(1)
def test_a_matrix_that_is_an_array(rng, pictures, dtype):
    p, tone = pictures[0], rng.integers(0, 256, 999, np.uint8)
    fused = fk.fuse(lambda p, matrix: (p @ matrix, fk.lut(p @ matrix, tone)))
    for _ in range(2):
        matrix = rng.integers(-3, 4, (3, 2)).astype(dtype)
        product, looked_up = fused(p, matrix)
        assert_same(product, p @ matrix)
        assert_same(looked_up, tone[(p @ matrix).astype(int).clip(0, 998)])


@pytest.mark.parametrize("dtype", ["uint8", "int4", "int64", "bool"])
@pytest.mark.sampled(1)
def test_a_choice_that_is_rounded_in_parts(pictures, dtype):
    def body(a, b, gain):
        return np.where(a > 9, np.clip(b * gain, -a / 7, a / 2), a - 300)

    exact, fused = body(*map(fractions, pictures), Fraction(3, 2)), fk.fuse(body)
    limits = fk.TensorInfo((), dtype).data_type
    wanted = exact != 0 if dtype == "bool" else np.floor(exact).clip(limits.min, limits.max)
    options = {} if dtype == "bool" else {"rounding": "floor"}
    assert fused(*pictures, 1.5, dtype=dtype, **options).astype(int).tolist() == wanted.astype(int).tolist()
