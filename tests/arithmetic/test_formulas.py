"""Operators in fused bodies equal Python's `int` and `Fraction`, rounded once."""

import itertools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastk as fk
from fastk.jit.codegen.engine import compilation_count
from tests import samples
from tests.layouts import assert_same
from tests.reference import integer

TYPES = ["uint8", "uint8", "int8", "uint16", "int16", "int16", "int32", "uint32", "int64", "bool"]
NUMBERS = [0, 1, 2, 3, -1, 7, 255, 256, -300, 70000, 0.5, 0.25, -0.75, 0.299, 0.2126, 1 / 255, 1 / 3, 1 - 0.7, math.pi]
NUMBERS += [0.168736, 2.0**-15, 1e-9, 10 ** (-3 / 20), Fraction(2, 7), 2**31, -(2**32) - 1, 2**40 + 0.5]
ARITHMETIC = [operator.add, operator.sub, operator.mul] * 3 + [operator.truediv, operator.floordiv, operator.mod]
BYTES = samples.every_pair("uint8", "uint8")


def exact(value):
    """An array or a number as `Fraction`s."""
    return (
        np.frompyfunc(Fraction, 1, 1)(value.astype(object))
        if isinstance(value, np.ndarray)
        else integer.fraction(value)
    )


def narrowed(values, dtype, **policies):
    return integer.narrow(*np.frompyfunc(lambda x: Fraction(x).as_integer_ratio(), 1, 2)(values), dtype, **policies)


def random_tree(rng, depth, count):
    """A function of the arrays, of the numbers and of a way to lift constants, and whether its values are whole."""
    if not depth or rng.random() < 0.1:
        at = rng.integers(count)
        return (lambda arrays, numbers, lift: arrays[at]), True
    (a, a_is_whole), (b, b_is_whole) = (random_tree(rng, depth - 1, count) for _ in range(2))
    kind, number, at = rng.integers(12), NUMBERS[rng.integers(len(NUMBERS))], rng.integers(2)

    def constant(arrays, numbers, lift):
        return lift(number)

    if kind < 4:
        b, b_is_whole = constant, isinstance(number, int)
        if kind == 0:
            b, b_is_whole = (lambda arrays, numbers, lift: numbers[at]), False
        if rng.random() < 0.3:
            (a, a_is_whole), (b, b_is_whole) = (b, b_is_whole), (a, a_is_whole)
    elif kind == 4:
        unary = [operator.neg, abs][at]
        return (lambda *given: unary(a(*given))), a_is_whole
    elif kind == 5 and a_is_whole and b_is_whole:
        shift, count = [operator.lshift, operator.rshift][at], int(rng.integers(20))
        by = (lambda *given: count) if rng.random() < 0.7 else lambda *given: b(*given) % 9
        return (lambda *given: shift(whole(a(*given)), whole(by(*given)))), True
    elif kind == 6 and a_is_whole and b_is_whole:
        logic = [operator.and_, operator.or_, operator.xor][rng.integers(3)]
        return (lambda *given: logic(whole(a(*given)), whole(b(*given))) + 0), True
    function = ARITHMETIC[rng.integers(len(ARITHMETIC))]
    is_whole = function is operator.floordiv or (a_is_whole and b_is_whole and function is not operator.truediv)
    if function in ARITHMETIC[:3]:
        return (lambda *given: function(a(*given), b(*given))), is_whole
    if b is constant and number:
        return (lambda *given: function(fraction(a(*given)), b(*given))), is_whole
    return (lambda *given: function(fraction(a(*given)), 1 + abs(b(*given)) if at else -3 - abs(b(*given)))), is_whole


def whole(value):
    return np.frompyfunc(int, 1, 1)(value) if isinstance(value, np.ndarray) else value


def fraction(value):
    return exact(value) if isinstance(value, np.ndarray) else value


def tree_equals_python(seed):
    rng = np.random.default_rng(seed)
    types = [TYPES[at] for at in rng.integers(len(TYPES), size=rng.integers(1, 4))]
    arrays = [
        rng.random(150) < 0.5 if each == "bool" else rng.choice(samples.values(rng, each, 40), 150) for each in types
    ]
    tree, _ = random_tree(rng, rng.integers(1, 4), len(arrays))
    dtype = str(rng.choice(["uint8", "uint8", "int8", "int16", "int32", "int64", "uint64", "float32", "float64"]))
    policies = {"rounding": str(rng.choice(integer.ROUNDINGS)), "overflow": str(rng.choice(integer.OVERFLOWS))}
    policies = policies if "int" in dtype and rng.random() < 0.5 else {}
    # A number that changes is kept from Python's own arithmetic, which would round.
    first = arrays[0]

    @fk.fuse
    def fused(x, y, *arrays):
        return fk.cast(tree(arrays, [arrays[0] * 0 + x, arrays[0] * 0 + y], lambda c: c), dtype, **policies)

    for numbers in [0.3, 2.0], [0.7, 1 - 0.7], [-0.5, rng.normal()]:
        values = tree(list(map(exact, arrays)), [exact(first) * 0 + exact(x) for x in numbers], exact)
        try:
            result = fused(*numbers, *arrays)
        except fk.ValidationError as error:
            assert "the limit is" in str(error)
            return
        expected = (
            narrowed(values, dtype, **policies) if "int" in dtype else np.array([nearest(x, dtype) for x in values])
        )
        assert_same(result + 0, expected, f"{types} {numbers} {policies}")


def nearest(value, dtype):
    with np.errstate(over="ignore"):
        guess = np.dtype(dtype).type(
            float(value) if abs(value) < 2**1024 - 2**970 else math.inf if value > 0 else -math.inf
        )
    if not np.isfinite(guess) or Fraction(float(guess)) == value:
        return guess
    others = [each for side in (-np.inf, np.inf) if np.isfinite(each := np.nextafter(guess, type(guess)(side)))]
    return min([guess, *others], key=lambda each: abs(Fraction(float(each)) - value))


seeds = given(st.integers(0, 2**32))
test_random_trees = settings(max_examples=15)(seeds(tree_equals_python))
test_random_trees_at_length = pytest.mark.full(settings(max_examples=600)(seeds(tree_equals_python)))

EVERYDAY = [
    lambda a, b, n: (a + b) / 2,
    lambda a, b, n: (a + b + 1) // 2,
    lambda a, b, n: abs(a - b),
    lambda a, b, n: a * n(0.7) + b * n(0.3),
    lambda a, b, n: a * n(0.7) + b * n(1 - 0.7),
    lambda a, b, n: a * n(0.2126) + b * n(0.7152) + n(0.5),
    lambda a, b, n: 128 + a * n(0.168736) - b * n(0.331264),
    lambda a, b, n: a * n(1 / math.pi) + b * n(1 / math.e),
    lambda a, b, n: (a * b + 77 * (255 - b)) / 255,
    lambda a, b, n: 255 - (255 - a) * (255 - b) / 255,
    lambda a, b, n: (a - b) * 100 / (a + b + 1),
    lambda a, b, n: a * (1, 1)[0] % (b + 1) + a // 3,
]


@pytest.mark.parametrize("step", [23, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("body", EVERYDAY)
@pytest.mark.sampled(6)
def test_everyday_formulas_on_every_pair(body, step):
    pairs = [each[::step].copy() for each in BYTES]
    values = body(*map(exact, pairs), exact)
    assert_same(fk.fuse(lambda a, b: body(a, b, float))(*pairs), narrowed(values, "uint8"))
    for rounding in "floor", "to_nearest_up":
        fused = fk.fuse(lambda a, b, rounding: fk.cast(body(a, b, float), np.int16, rounding=rounding))
        assert_same(fused(*pairs, rounding), narrowed(values, "int16", rounding=rounding))


def test_a_crossfade_takes_any_gain_without_compiling(rng):
    a, b = (each[::7] for each in samples.pairs(rng, "int16", "int16", 30))
    mix = fk.fuse(lambda a, b, gain: a * gain + b * (1 - gain))
    kernel = mix.kernel()
    kernel.configure(fk.TensorInfo.of(a), fk.TensorInfo.of(b), 0.25)
    before = compilation_count()
    for gain in 0.0, 1.0, 0.5, 0.3, 0.7, 1 / 3, 1e-12, -2.5, 4e9, 1e-30, 5e-324, -1e300, *rng.random(9).tolist():
        assert_same(
            kernel.run(a, b, gain), narrowed(exact(a) * exact(gain) + exact(b) * exact(1 - gain), "int16"), str(gain)
        )
    assert compilation_count() == before
    for gain in 0.3, 1e-30, 1e20, 3:
        assert_same(mix(a, b, gain), narrowed(exact(a) * exact(gain) + exact(b) * exact(1 - gain), "int16"), str(gain))


GAINS = [0.0, 0.5, -0.25, 0.7, 1 - 0.7, 1 / 3, 2.0, 0.123, math.pi, 1e-9, -1e-17, 2.0**-70, -1e-200, 1e-300, 5e-324]
GAINS += [2.0**-53, 1e6 + 0.5, -(2.0**40), 1e20, 1e200, -1.7e308]
WITH_GAINS = [
    lambda a, b, g, h: a * g,
    lambda a, b, g, h: a * g + b * h,
    lambda a, b, g, h: (a + b) / 2 + (a - b) * g,
    lambda a, b, g, h: (a * g - b) * h / 3 + a * g * g,
    lambda a, b, g, h: a / (abs(b) + 1) * g - h,
    lambda a, b, g, h: abs(a * g - b * h),
    lambda a, b, g, h: a / g + b / 2,
    lambda a, b, g, h: (a + h) / (b * b + g),
]
RESULTS = [("uint8", {}), ("int16", {"rounding": "floor"}), ("float32", {}), ("int32", {"rounding": "to_nearest_away"})]
RESULTS += [
    ("int64", {}),
    ("int16", {"overflow": "wrap"}),
    ("float64", {}),
    ("uint64", {"overflow": "wrap", "rounding": "ceil"}),
]


@pytest.mark.parametrize(
    "source", ["int16", pytest.param("uint8", marks=pytest.mark.full), pytest.param("int64", marks=pytest.mark.full)]
)
@pytest.mark.parametrize(("dtype", "policies"), RESULTS)
@pytest.mark.parametrize("body", WITH_GAINS)
@pytest.mark.sampled(5)
def test_gains_of_any_size_share_one_plan(rng, body, dtype, policies, source):
    a, b = (
        np.concatenate([rng.choice(samples.values(rng, source, 9), 30), rng.integers(0, 4, 30).astype(source)])
        for _ in range(2)
    )
    rounding, overflow = policies.get("rounding", "to_nearest_even"), policies.get("overflow", "saturate")
    kernel = fk.fuse(lambda a, b, g, h: fk.cast(body(a, b, g, h), dtype, rounding=rounding, overflow=overflow)).kernel()
    kernel.configure(fk.TensorInfo.of(a), fk.TensorInfo.of(b), 1e-200, math.e)
    before = compilation_count()
    pairs = [(g, h) for g in GAINS[1:] for h in (1 - g, GAINS[rng.integers(len(GAINS))])]
    for g, h in (1e-200, math.e), *pairs:
        values = body(exact(a), exact(b), exact(g), exact(h))
        expected = (
            narrowed(values, dtype, **policies) if "int" in dtype else np.array([nearest(x, dtype) for x in values])
        )
        assert_same(kernel.run(a, b, g, h), expected, f"{g} {h}")
        assert compilation_count() == before, f"{g} {h}"


@pytest.mark.parametrize("rounding", integer.ROUNDINGS)
@pytest.mark.parametrize("source", ["uint16", "int16", "uint8"])
@pytest.mark.sampled(1)
def test_gains_on_short_integers(rng, source, rounding):
    a, b = (np.append(samples.values(rng, source, 150), np.zeros(1, source)) for _ in range(2))

    def body(a, b, g, h):
        return a * g + b * h, a * h - 9, a * g > b * h, abs(a * g - b)

    @fk.fuse
    def fused(a, b, g, h):
        return [fk.cast(each, source, rounding=rounding) for each in body(a, b, g, h)]

    for g, h in (
        (0.0, 0.0),
        (0.5, -0.25),
        (0.7, 0.3),
        (0.7, 1 - 0.7),
        (1.999, -63.5),
        (1e-30, 300.1),
        *rng.normal(size=(4, 2)).tolist(),
    ):
        for found, values in zip(fused(a, b, g, h), body(*map(exact, (a, b, g, h))), strict=True):
            assert_same(found, narrowed(values.astype(object), source, rounding=rounding), f"{g} {h}")


@pytest.mark.parametrize("decibels", [-3, -0.1, 6, -60])
@pytest.mark.parametrize("rounding", integer.ROUNDINGS)
def test_a_q31_gain_in_decibels(rng, decibels, rounding):
    x, gain, kernel = samples.values(rng, "int32"), 10 ** (decibels / 20), fk.CpuMulKernel()
    x = np.concatenate([x, np.int32([round((k + side) / gain) for k in range(-99, 99) for side in (0, 0.5)])])
    kernel.configure(fk.TensorInfo.of(x), gain, rounding=rounding)
    assert_same(kernel.run(x), integer.binary("mul", x, gain, "int32", rounding=rounding))


def test_a_function_takes_the_exact_value():
    a, b = np.uint8([200, 10, 3]), np.uint8([200, 200, 4])
    for body, expected in (
        (lambda a, b: fk.sub(a + b, 150), [250, 60, 0]),
        (lambda a, b: fk.sub(a, b) + b, [200, 200, 4]),
        (lambda a, b: a + b > 300, [True, False, False]),
        (lambda a, b: (a + b) / 2 == 3.5, [False, False, True]),
        (lambda a, b: fk.clamp((a - b) / 2 + 100, 20, 99.6), [100, 20, 100]),
        (lambda a, b: fk.maximum(a - b, b - a), [0, 190, 1]),
        (lambda a, b: fk.absdiff(a * 1.5, b / 2), [200, 85, 2]),
        (lambda a, b: fk.where(a - b, (a + b) / 2, 1), [1, 105, 4]),
        (lambda a, b: fk.mul(a + b, b, scale=1 / 400), [200, 105, 0]),
        (lambda a, b: fk.sqrt(a * a + b * b, dtype=np.uint8), [255, 200, 5]),
        (lambda a, b: fk.lut(a + b, np.arange(300, dtype=np.int16)), [299, 210, 7]),
        (lambda a, b: fk.quantize((a - b) / 4, fk.QuantizationInfo(0.5), np.int8), [0, -47.5, 0]),
        (lambda a, b: a * (0.5, 2, 1 / 3) + b, [255, 220, 5]),
    ):
        assert np.asarray(fk.fuse(body)(a, b)).tolist() == expected


def test_result_types():
    u8, s16, mask, f32 = np.uint8([200]), np.int16([-7]), np.array([True]), np.float32([0.5])
    for body, arrays, dtype, expected in (
        (lambda a, b: a * b / 3, (u8, s16), np.int16, -467),
        (lambda a, b: a + b, (mask, mask), np.int64, 2),
        (lambda a: a * 0.25, (mask,), np.float64, 0.25),
        (lambda a, b: a * 100 + b, (mask, u8), np.uint8, 255),
        (lambda a, b: (a & b) ^ ~a | False, (mask, mask), np.bool_, True),
        (lambda a, x: (a + a) / 3 * x, (u8, f32), np.float32, np.float32(400 / 3) / 2),
    ):
        result = fk.fuse(body)(*arrays)
        assert (result.dtype, result[0]) == (dtype, expected)
    with pytest.raises(fk.ValidationError, match="common type"):
        fk.fuse(lambda a, b: a + b)(np.uint64([1]), s16)
    assert fk.fuse(lambda a, b: a + b)(np.uint64([1]), s16, out=np.empty(1, np.int8)) == -6


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_narrow_float_is_rounded_once(dtype):
    half = 1 << ml_dtypes.finfo(dtype).nmant + 1
    x = np.int64([-1, 0, 1])
    result = fk.fuse(lambda x: fk.cast(1 + Fraction(1, half) + x / 3**40, dtype))(x)
    assert result.tolist() == [1, 1, 1 + 2 / half]


def test_division_by_zero():
    a, zero = np.int16([5, -5, 0]), np.zeros(3, np.int16)
    for body, expected in (
        (lambda a, z: a / z, [32767, -32768, 0]),
        (lambda a, z: (a + a) / (z * 3), [32767, -32768, 0]),
        (lambda a, z: a / 0 + 7, [32767, -32768, 7]),
        (lambda a, z: a // z, [32767, -32768, 0]),
        (lambda a, z: a / z + a / z, [32767, -32768, 0]),
        (lambda a, z: a / z - a / z, [0, 0, 0]),
        (lambda a, z: 1 / (a / z + 1), [0, 0, 1]),
        (lambda a, z: a % z + 1, [1, 1, 1]),
    ):
        assert fk.fuse(body)(a, zero).tolist() == expected
    assert fk.fuse(lambda a, z: a // z)(np.int64([5, -5]), np.uint8([0])).tolist() == [2**63 - 1, -(2**63)]


def with_infinity(name, x, y):
    """An operator on fractions and infinities, where 0 takes the place of NaN."""
    if name == "mod":
        return 0 if abs(x) == math.inf or not y else x if abs(y) == math.inf else x % y
    function = (lambda x, y: x / y if y else x * math.inf) if "div" in name else getattr(operator, name)
    value = function(x, y)
    value = 0 if value != value else value
    return math.floor(value) if name == "floordiv" and abs(value) < math.inf else value


@pytest.mark.parametrize("dtype", ["int8", pytest.param("int64", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "eq"])
def test_operators_on_quotients_by_zero(name, dtype):
    cases, limits = list(itertools.product([-7, 0, 2], repeat=4)), np.iinfo(dtype)
    quotients = [[with_infinity("truediv", Fraction(n), d) for n, d in (each[:2], each[2:])] for each in cases]
    expected = [round(min(max(with_infinity(name, x, y), limits.min), limits.max)) for x, y in quotients]
    fused = fk.fuse(lambda a, b, c, d: getattr(operator, name)(a / b, c / d))
    assert fused(*np.array(cases, dtype).T.copy()).tolist() == expected


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (lambda x: math.prod([x] * 40), "fastk.cast"),
        (lambda x: 1 << x, "limit a count"),
        (lambda x: x >> -1, "0 or more"),
        (lambda x: x / 3 & 1, "//"),
        (lambda x: x << 0.5, "whole numbers"),
        (lambda x: fk.cast(x, np.float32) // 2, "fastk.cast"),
        (lambda x: math.sin(x), "vectorize"),
        (lambda x: x[..., x], "fastk.lut"),
        (lambda x: x[..., 3], "out of range"),
        (lambda x: operator.setitem(x, 0, 1), "fastk.where"),
        (lambda x: x + "1", "use"),
    ],
)
def test_refusals_say_what_to_write(body, advice):
    with pytest.raises(fk.ValidationError, match=advice):
        fk.fuse(body)(np.int16([1, 2, 3]))


@pytest.mark.full
def test_complex_q15_equals_cmsis_dsp(rng):
    cmsisdsp = pytest.importorskip("cmsisdsp")

    @fk.fuse
    def multiplied(a, b):
        (ar, ai), (br, bi) = (a[..., 0], a[..., 1]), (b[..., 0], b[..., 1])
        return fk.stack([(ar * br >> 17) - (ai * bi >> 17), (ar * bi >> 17) + (ai * br >> 17)])

    a, b = (rng.choice(samples.values(rng, "int16", 20), (20000, 2)) for _ in range(2))
    assert_same(multiplied(a, b), np.int16(cmsisdsp.arm_cmplx_mult_cmplx_q15(a.ravel(), b.ravel())).reshape(-1, 2))


A, ZERO, ENTRIES = np.uint8([200, 10, 0]), np.zeros(3, np.uint8), np.arange(256, dtype=np.uint8)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda a, z: (a + 2**31) / 2, [255] * 3),
        (lambda a, z: fk.cast((a + 2**40) >> 1, np.int64), [2**39 + 100, 2**39 + 5, 2**39]),
        (lambda a, z: fk.cast((a - 2**32 - 1) * 1.5, np.int64), [round((x - 2**32 - 1) * 1.5) for x in (200, 10, 0)]),
        (lambda a, z: (a + 1) / 0, [255] * 3),
        (lambda a, z: (a - a) / (z + 3), [0] * 3),
        (lambda a, z: fk.cast((a - a) / (z + 3**90), np.float64), [0] * 3),
        (lambda a, z: a // 0, [255, 255, 0]),
        (lambda a, z: a / (z * 0), [255, 255, 0]),
        (lambda a, z: a / z % 7, [0, 0, 0]),
        (lambda a, z: fk.lut(a / z, ENTRIES), [255, 255, 0]),
        (lambda a, z: fk.shift_right(a / z, 1, rounding="ceil"), [255, 255, 0]),
        (lambda a, z: fk.lut((a > 5) + (a > 100), ENTRIES), [2, 1, 0]),
        (lambda a, z: a * 2**90 < math.inf, [True] * 3),
        (lambda a, z: a / z == math.inf, [True, True, False]),
        (lambda a, z: a + 1 > 1e300, [False] * 3),
        (lambda a, z: fk.shift_left(a / 7, 20, overflow="wrap"), [146, 110, 0]),
        (lambda a, z: fk.shift_left(a / 999, 9999), [255, 255, 0]),
        (lambda a, z: fk.add(a, (1e-300, 2, 1e300), rounding="ceil"), [201, 12, 255]),
        (lambda a, z: fk.clamp(a, None, (2, 2.5, 1e300)), [2, 2, 0]),
        (lambda a, z: fk.stack([a > 5, True])[..., 0] & (True, False, True), [True, False, False]),
    ],
)
def test_extreme_values(body, expected):
    result = fk.fuse(body)(A, ZERO)
    assert result.tolist() == expected and (result.dtype == bool) == isinstance(expected[0], bool)


def test_numbers_that_change_reach_other_functions_and_tuples():
    x, indexed = np.int8([9, -9, 0]), fk.fuse(lambda x, g: fk.lut(x * g, ENTRIES))
    for gain, expected in (1.0, [137, 119, 128]), (2.0, [146, 110, 128]), (1e20, [255, 0, 128]):
        assert indexed(x, gain).tolist() == expected
        assert fk.fuse(lambda x, g: x * (g, 1, g))(x, gain).tolist() == [min(9 * gain, 127), -9, 0]


def test_masks_and_lists_as_results():
    assert fk.fuse(lambda a: (a > 3) & ~(a > 99))(A, out=np.empty(3, np.float32)).tolist() == [0, 1, 0]
    assert fk.fuse(lambda a, w: (a, w))(A, [1, 2.5, 3])[1].tolist() == [1, 2.5, 3]
    assert fk.stack([(1, 2), (3, 4)]).tolist() == [[1, 3], [2, 4]]
    for function in fk.add, fk.less, lambda a, q: fk.max(q), lambda a, q: fk.stack([a, q]):
        with pytest.raises(fk.ValidationError, match="QuantizationInfo"):
            function(A, fk.QuantizationInfo(1.0))


def test_small_and_large_int64s_become_the_nearest_float64(rng):
    a, b = rng.integers(-(2**62), 2**62, (2, 400)) >> np.arange(400) // 7
    for body in lambda a, b: (a * 3 - b) / 7, lambda a, b: (a + b) / (abs(b) + 1):
        result = fk.fuse(body)(a, b, out=np.empty(400))
        assert result.tolist() == list(map(float, body(exact(a), exact(b))))
