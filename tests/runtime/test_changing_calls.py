"""Extents, numbers and scales that are new on every call: right results, without planning or compiling."""

import math
from contextlib import contextmanager
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest

import fastk as fk
from fastk.jit.codegen.engine import compilation_count
from fastk.kernels.entry import Entry
from fastk.runtime.plans import Signed
from tests import processes, samples
from tests.layouts import assert_same
from tests.reference import floating, integer, quantized

Info, Q = fk.TensorInfo, fk.QuantizationInfo
INTEGERS = [
    "uint8",
    "int16",
    "int32",
    *[pytest.param(each, marks=pytest.mark.full) for each in ("int8", "uint16", "uint32", "int64", "uint64")],
]
EDGES = [
    0.0,
    -0.0,
    0.5,
    -0.5,
    1.0,
    -1.0,
    1.5,
    2.5,
    1 / 3,
    -2 / 3,
    1 / 255,
    0.1,
    2.0**-15,
    2.0**-40,
    127.5,
    255.5,
    32767.5,
]
EDGES += [math.pi, 1e-300, 5e-324, 1e9 + 0.5, -(2.0**31), 2.0**52 + 1, 2.0**63, -(2.0**64), 3e25, 1e300, 1.7e308]


def numbers(rng, count=25):
    near_ties = [math.nextafter(each, side) for each in (0.5, 1.5, 1 / 6) for side in (0, 9)]
    fractions = (rng.integers(-3000, 3000, count) / rng.integers(1, 3000, count)).tolist()
    return [*EDGES, *near_ties, *fractions, *(rng.normal(size=count) * 10.0 ** rng.integers(-9, 9, count)).tolist()]


@contextmanager
def nothing_new():
    before = compilation_count()
    with mock.patch.object(Entry, "plan", side_effect=AssertionError("the call was planned again")):
        yield
    assert compilation_count() == before


def policies(rng):
    return [{}, {"rounding": str(rng.choice(integer.ROUNDINGS[:2] + integer.ROUNDINGS[3:]))}, {"overflow": "wrap"}]


@pytest.mark.parametrize("op", ["mul", "div", "add", "sub", "minimum"])
@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.sampled(6)
def test_any_number_beside_integers(rng, op, dtype):
    x = samples.values(rng, dtype, 60)
    for options in policies(rng):
        for number in numbers(rng, 6)[:: 1 if "overflow" not in options or op != "div" else 9]:
            for a, b in [(x, number), (number, x)][: 1 + (op in ("div", "sub"))]:
                assert_same(
                    getattr(fk, op)(a, b, **options), integer.binary(op, a, b, dtype, **options), f"{number} {options}"
                )


@pytest.mark.parametrize("op", ["mul", "div"])
@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.sampled(4)
def test_any_scale(rng, op, dtype):
    a, b = (each[:: len(each) // 100 + 1] for each in samples.pairs(rng, dtype, dtype, 60))
    for options in policies(rng)[: 3 if op == "mul" else 2]:
        for scale in (abs(each) for each in numbers(rng, 6) if each):
            expected = integer.binary(op, a, b, dtype, scale=scale, **options)
            assert_same(getattr(fk, op)(a, b, scale=scale, **options), expected, f"{scale} {options}")


@pytest.mark.parametrize("kind", [float, np.float32, int, np.int16])
def test_each_type_of_number_means_its_own_fraction(rng, kind):
    x = np.int64([1 << 62, 3 << 40, 7, -12345])
    for number in rng.integers(1, 30000, 60) / rng.choice([1, 7, 1000, 65535, 999983], 60):
        assert_same(fk.mul(x, kind(number)), integer.binary("mul", x, kind(number), "int64"), repr(kind(number)))


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.sampled(3)
def test_any_bounds_and_thresholds(rng, dtype):
    x, values = samples.values(rng, dtype, 60), numbers(rng, 6)
    for low, high in map(sorted, zip(values, rng.permutation(values).tolist(), strict=True)):
        exact = integer.fraction(low), integer.fraction(high)
        assert_same(fk.clamp(x, low, high), integer.clamp(x, *exact), f"{low} {high}")
        assert fk.less(x, low).tolist() == [each < exact[0] for each in x.tolist()]
        assert fk.equal(x, low).tolist() == [each == exact[0] for each in x.tolist()]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_any_number_beside_floats(rng, dtype):
    x = samples.values(rng, dtype, 60)
    for number in [*numbers(rng, 6), math.inf, math.nan]:
        assert_same(fk.mul(x, number), floating.binary("mul", x, number, dtype), str(number))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
@pytest.mark.sampled(1)
def test_any_quantization(rng, dtype):
    a, b, x = samples.noise(rng, dtype, 300), samples.noise(rng, dtype, 300), np.float32(rng.normal(size=300))
    low, high = integer.limits(dtype)
    for _ in range(25):
        pa, pb, po = (quantized.Q(np.float32(10 ** rng.uniform(-4, 1)), int(rng.integers(low, high))) for _ in range(3))
        ta, tb, qo = fk.QTensor(a, Q(*pa)), fk.QTensor(b, Q(*pb)), Q(*po)
        assert_same(fk.quantize(x, qo, dtype).data, quantized.quantize(x, po, dtype))
        assert_same(fk.dequantize(ta), quantized.dequantize(a, pa))
        assert_same(fk.requantize(ta, qo).data, quantized.requantize(a, pa, po, dtype))
        for op in "add", "mul":
            result = getattr(fk, op)(ta, tb, quantization=qo)
            assert_same(result.data, quantized.binary(op, a, pa, b, pb, po, dtype))
            assert result.quantization == qo


def test_values_that_are_wrong_are_refused_after_right_ones():
    x, scaled = np.ones(4, np.float32), fk.fuse(lambda x, s, low: fk.clamp(fk.mul(x, x, scale=s), low, 9))
    for value in 2.0, 3.0, 4.0:
        fk.mul(x, x, scale=value), fk.clamp(x, 1.0, value), scaled(x, value, value)
    for call in (
        lambda: fk.mul(x, x, scale=-2.0),
        lambda: fk.mul(x, x, scale=0.0),
        lambda: fk.clamp(x, 3.0, 2.0),
        lambda: scaled(x, -1.0, 2.0),
        lambda: scaled(x, 2.0, 10.0),
    ):
        with pytest.raises(fk.ValidationError, match=r"scale is|min is"):
            call()


def a_fade_a_region_and_dynamic_quantization_stay_native():
    rng = np.random.default_rng(0)
    samples16, image, x = (
        samples.noise(rng, "int16", 9000),
        samples.noise(rng, "uint8", (300, 300)),
        rng.normal(size=600),
    )
    mix = fk.fuse(lambda a, b, gain: fk.add(fk.mul(a, gain), fk.mul(b, 1 - gain)))
    kernel, fused = fk.CpuMulKernel(), mix.kernel()
    kernel.configure(Info(256, "int16"), 0.3)
    fused.configure(Info(256, "int16"), Info(256, "int16"), 0.3)

    def use(size, gain):
        a, region = samples16[:size], image[3 : 9 + size % 99, 1 : 7 + size % 97]
        faded = fk.mul(a, gain)
        assert_same(kernel.run(a, gain), faded)
        assert_same(mix(a, a, gain), fk.add(faded, fk.mul(a, 1 - gain)))
        assert_same(fused.run(a, a, gain), mix(a, a, gain))
        assert fk.max(a) == a.max() and (fk.minimum(region, region) == region).all()
        values = np.float32(x[: size % 500 + 50] * gain)
        assert (
            abs(fk.dequantize(fk.quantize(values, fk.calibrate(values, np.int8, symmetric=True))) - values).max()
            < gain / 50
        )

    use(256, 0.3)
    with mock.patch.object(Entry, "plan", side_effect=AssertionError("the call was planned again")):
        for _ in range(100):
            use(int(rng.integers(100, 9000)), rng.uniform(0.01, 1))


def values_that_recur_get_a_plan_of_their_own():
    """But only in long calls, since brief ones would notice the pause."""
    block, gain = np.arange(256, dtype=np.uint8), fk.fuse(lambda x, gain: fk.mul(x, gain))
    gain(block, 0.3)
    for x, calls, plans in (block, 9000, 0), (np.tile(block, 1000), 200, 1):
        with mock.patch.object(Entry, "plan", autospec=True, side_effect=Entry.plan) as plan:
            results = {gain(x, 0.7)[:256].tobytes() for _ in range(calls)}
        assert results == {integer.binary("mul", block, 0.7, "uint8").tobytes()} and plan.call_count == plans


@pytest.mark.parametrize(
    "check", [a_fade_a_region_and_dynamic_quantization_stay_native, values_that_recur_get_a_plan_of_their_own]
)
def test_when_plans_are_made(check):
    """In a process of its own, because that depends on the plans that earlier calls have left or pushed out."""
    processes.script(f"from {__name__} import {check.__name__} as check; check()")


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16"])
def test_a_kernel_never_compiles_for_a_number_or_an_extent(rng, dtype):
    kernel, numbers = fk.CpuMulKernel(), [2, 0.5, 2.0**-15, math.pi, 1, 0, -3, Fraction(1, 3), np.float32(0.1), True]
    kernel.configure(Info((50, 70), dtype), 0.25)
    arrays = [samples.noise(rng, dtype, shape) for shape in ((3, 5), (1, 1), (0, 4), (9,), (700, 3), (900, 1100))]
    arrays += [arrays[-1][:rows, :columns] for rows, columns in ((600, 3), (70, 17), (2, 999))]
    before = compilation_count()
    results = [[kernel.run(x, number) for x in arrays] for number in numbers]
    assert compilation_count() == before
    for number, found in zip(numbers, results, strict=True):
        for x, result in zip(arrays[:5], found, strict=False):
            assert_same(result, fk.mul(x, number))


@pytest.mark.parametrize("name", ["CpuMaxKernel", "CpuArgMinKernel", "CpuSortKernel"])
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_never_compile_for_an_extent(rng, name, axis):
    kernel, reference = (
        getattr(fk, name)(),
        {"CpuMaxKernel": np.max, "CpuArgMinKernel": np.argmin, "CpuSortKernel": np.sort}[name],
    )
    kernel.configure(Info((50, 70), "int16"), None, axis)
    before = compilation_count()
    for shape in (2, 2), (3, 900), (900, 3), (1, 9), (9, 1), (17, 33), (1200, 1100):
        result = kernel.run(x := samples.noise(rng, "int16", shape))
        assert_same(result[0] if isinstance(result, tuple) else result, reference(x, axis))
    assert compilation_count() == before


def test_a_run_makes_no_garbage():
    """In a process of its own, because the collector also counts what other threads allocate."""
    processes.script(
        """
        import gc
        import fastk as fk

        x, kernel = np.ones(9000, np.int16), fk.CpuMulKernel()
        kernel.configure(fk.TensorInfo.of(x), 0.5, fk.TensorInfo.of(x))

        def objects_left(sizes):
            before = gc.get_count()[0]
            for size in sizes:
                kernel.run(x[:size], size / 599, x[-size:])
            return gc.get_count()[0] - before

        gc.disable()
        objects_left(range(2, 9))  # Python counts the objects in its free lists, which these calls fill.
        assert objects_left(range(9, 600)) == 0
        """
    )


@pytest.mark.parametrize(
    "body",
    [
        lambda x, g: x * g if g > 1 else x - g,
        lambda x, g: x * math.cos(g) + 10 ** (g / 20),
        lambda x, g: x * np.float32(g) + np.float32(2) * g,
        lambda x, g: x * [g, 1, 2] + fk.mul(g, 3),
        lambda x, g: x * np.array([g, 1, 2], np.float32) + round(g),
        lambda x, g: fk.quantize(x, Q(g)),
        lambda x, g: x * (-g) ** 2 + abs(1 - g) / g,
    ],
)
def test_a_fused_body_may_do_anything_with_its_numbers(body):
    fused, x = fk.fuse(body), np.float32([1, 2, 3])
    for number in 0.5, 1.5, 0.5, 0.75, 3, 2.25, np.float32(0.5):
        expected = body(x, number)
        np.testing.assert_allclose(np.asarray(fused(x, number)), np.asarray(expected), 1e-6)


def test_a_repeated_call_follows_its_arrays(rng):
    for call, reference in (
        (lambda x: fk.add(x, x[0]), lambda x: x + x[0]),
        (lambda x: fk.argmax(x, 0), lambda x: x.argmax(0)),
        (lambda x: fk.minmax(x[:, ::2], 1)[1], lambda x: x[:, ::2].max(1)),
        (lambda x: fk.add(x[1:], x[:-1], out=x[1:]), lambda x: x[1:] + x[:-1]),
    ):
        for shape in [(5, 7)] * 5 + [(7, 5)] * 5:
            expected = reference(x := rng.integers(0, 99, shape, np.int16))
            assert_same(call(x), expected)


@pytest.mark.parametrize(
    ("call", "values"),
    [
        (lambda x, n: fk.mul(x, n), [Fraction(n, 21) for n in (1, 2, -7, 30)]),
        (lambda x, n: fk.sub(x, n), [2**60 + 1, 2**62 + 3, -(2**55) - 1, 2**63 - 1]),
        (lambda x, n: fk.mul(x, n / 2, scale=n), [0.3, 0.7, 1e-40, 3.25]),
        (lambda x, n: fk.div(x, n, overflow="wrap"), [0.3, 0.7, 1e-40, 3.25]),
        (lambda x, n: fk.mul(np.float32(x), n), [2**60 + 2**36 + n for n in (1, 0, -1, 2)]),
        (lambda x, n: fk.quantize(np.float32(x), Q(n, 3)).data, [-0.5, -0.3, 0.0, -7.0]),
    ],
)
@pytest.mark.sampled(3)
def test_unusual_numbers_are_data_too(call, values):
    """The reference is the plan for just that value."""
    x = np.int64([0, 1, -5, 21, 1001, 2**62, -(2**63)])
    with mock.patch.object(Signed, "can_vary", return_value=False):
        expected = [call(x[None, None], each)[0, 0] for each in values]
    assert_same(call(x, values[0]), expected[0])
    with nothing_new():
        for value, result in zip(values, expected, strict=True):
            assert_same(call(x, value), result, str(value))


@pytest.mark.parametrize("convention", ["litert", "xnnpack", "xnnpack_arm64", "onnxruntime", "torch"])
@pytest.mark.parametrize("function", [fk.add, fk.mul])
@pytest.mark.sampled(2)
def test_a_convention_takes_new_scales(rng, function, convention):
    """The reference is the plan for just those scales."""
    codes = samples.noise(rng, "int8", (2, 640))

    def call(scales, shape):
        a, b = (fk.QTensor(each.reshape(shape), Q(scale, 9)) for each, scale in zip(codes, scales, strict=False))
        return function(a, b, quantization=Q(scales[2], 11), convention=convention).data.ravel()

    streams = rng.uniform(0.02, 0.06, (9, 3)).tolist()
    with mock.patch.object(Signed, "can_vary", return_value=False):
        expected = [call(scales, (1, 1, 1, 1, -1)) for scales in streams]
    call(streams[0], (1, 1, 1, -1))
    with nothing_new():
        for scales, result in zip(streams, expected, strict=True):
            assert_same(call(scales, (1, 1, 1, -1)), result)
    with pytest.raises(fk.ValidationError, match="ratio"):
        call([0.03, 0.04, 1e-9], (1, 1, 1, -1))
