"""Reductions in fused bodies have the bits of the unfused calls, as one row program or in phases."""

import math
import pickle
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from fastk.jit.codegen.engine import compilation_count
from tests import samples
from tests.allocations import peak_bytes
from tests.catalogue import codes
from tests.layouts import LAYOUTS, assert_same, place
from tests.reference import integer, sums

Q = fk.QuantizationInfo


def cosine(x, w):
    return fk.div(fk.dot(x, w), fk.sqrt(fk.mul(fk.dot(x, x), fk.dot(w, w))))


#: Each takes a matrix and one of its rows. Operators on float arrays mean the same in NumPy.
ONE_PROGRAM = {
    "rms": lambda x, w: fk.sqrt(fk.mean(x * x, -1)),
    "centred": lambda x, w: x - fk.mean(x, -1, keepdims=True),
    "across": lambda x, w: (x - fk.mean(x, 0)) * w,
    "whole": lambda x, w: x / fk.sum(abs(x)),
    "variance": lambda x, w: fk.mean((x - fk.mean(x)) * (x - fk.mean(x))),
    "layer": lambda x, w: fk.quantize(fk.maximum(fk.dot(x, w) + BIAS, 0), Q(BIAS * BIAS + 1, axis=0)),
    "several": lambda x, w: (fk.argmax(x * w, -1), x - fk.min(x, -1, keepdims=True), *fk.minmax(x, -1)),
    "mask": lambda x, w: fk.sum(x > w, -1),
}
PHASED = {
    "cosine": cosine,
    "nested": lambda x, w: fk.mean(fk.max(x, -1)),
    "both axes": lambda x, w: x - fk.mean(x, 0) - fk.mean(x, 1, keepdims=True),
    "wider result": lambda x, w: (x * fk.sum(w), fk.sum(w)),
    "margins": lambda x, w: (fk.sum(x, 0), x - fk.max(x), fk.sum(x, 1)),
    "slice": lambda x, w: fk.sum(x[..., :3] * 2, -1),
}
BIAS = np.linspace(-1, 1, 9, dtype=np.float32)


def several(results):
    return results if isinstance(results, tuple) else (results,)


def assert_all_same(actual, expected):
    for got, wanted in zip(several(actual), several(expected), strict=True):
        assert_same(codes(got), codes(wanted))


@pytest.mark.parametrize("name", [*ONE_PROGRAM, *PHASED])
@pytest.mark.sampled(4)
def test_the_bits_of_the_unfused_calls(rng, name):
    body = (ONE_PROGRAM | PHASED)[name]
    fused = fk.fuse(body)
    for columns in 70, 9, 131:
        x = samples.noise(rng, "float32", (9, columns))
        assert_all_same(fused(x, x[2]), expected := body(x, x[2]))
    outs = tuple([each.copy() for each in several(expected)])
    for out in outs:
        codes(out)[...] = 0
    fused(x, x[2], out=outs)
    assert_all_same(outs, expected)
    kernel, infos = fused.kernel(), (fk.TensorInfo.of(x), fk.TensorInfo.of(x[2]))
    if name in PHASED:
        assert "no single kernel" in kernel.validate(*infos).description
    else:
        kernel.configure(*infos)
        assert_all_same(pickle.loads(pickle.dumps(kernel)).run(x, x[2]), expected)


@pytest.mark.parametrize(
    "name",
    ["layer", "variance", "nested", *[pytest.param(each, marks=pytest.mark.full) for each in ONE_PROGRAM | PHASED]],
)
def test_dask(rng, name):
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    body, x = (ONE_PROGRAM | PHASED)[name], samples.noise(rng, "float32", (9, 70))
    for chunks in (4, 30), (4, -1):
        lazy = fk.fuse(body)(da.from_array(x, chunks), x[2])
        assert_all_same(dask.compute(*several(lazy), scheduler="sync"), body(x, x[2]))


def test_equal_extents_do_not_decide_later_calls():
    fused = fk.fuse(lambda a, b: fk.sum(a) - fk.sum(b))
    for first, second in (5, 5), (5, 8), (8, 8), (1, 8), (0, 3):
        assert fused(np.ones(first), np.ones(second)) == first - second
    square = np.arange(9.0).reshape(3, 3)
    assert_same(fk.fuse(lambda x: x - fk.mean(x, -1))(square), square - square.mean(-1))


def test_exact_values_are_summed_before_they_are_rounded(rng):
    a, b = rng.integers(0, 256, (2, 40, 50), np.uint8)
    wide = a.astype(int)
    assert_same(fk.fuse(lambda a, b: fk.sum((a - b) * (a - b)))(a, b), np.asarray(((wide - b) ** 2).sum()))
    assert_same(fk.fuse(lambda a, b: (a - b).argmin(1))(a, b), (wide - b).argmin(1))
    assert_same(fk.fuse(lambda a, b: (a - b).max(1))(a, b), np.uint8((wide - b).max(1)))


@pytest.mark.full
def test_exact_channels_gains_and_quotients_are_summed(rng):
    a, b = rng.integers(0, 256, (2, 40, 50), np.uint8)
    p, wide = rng.integers(0, 256, (40, 50, 3), np.uint8), a.astype(int)
    a[0, 0] = wide[0, 0] = 255
    gray = sums.real_values(p.astype(int) @ [299, 587, 114]) / 1000
    fused = fk.fuse(lambda p: fk.mean(0.299 * p[..., 0] + 0.587 * p[..., 1] + 0.114 * p[..., 2], -1))
    assert_same(fused(p), sums.reduced(gray, -1, "float64", is_mean=True))
    fused = fk.fuse(lambda p: fk.stack([fk.sum(p[..., 2], -1), fk.sum(p[..., 0] * 300, -1)]))
    assert_same(fused(p), p.sum(1, int)[:, [2, 0]] * [1, 300])
    with_gain = fk.fuse(lambda a, gain: fk.mean(a * gain))
    for gain, exact in (0.3, (3, 10)), (0.7, (7, 10)), (1 / 3, (1, 3)):
        assert with_gain(a, gain) == int(wide.sum()) * exact[0] / (exact[1] * a.size)
    assert_same(fk.fuse(lambda a, b: fk.mean(a / (b + 1)))(a, b), fk.mean(a / (b + 1.0)))
    assert_same(fk.fuse(lambda a: a * 255 / fk.max(a))(a // 2), np.uint8(np.rint(wide // 2 * 255 / 127)))


def test_a_traced_reduction_has_a_shape():
    fused = fk.fuse(lambda x: x / fk.max(fk.sum(x, 0), keepdims=True).shape[0] / fk.sum(x, 1).shape[0])
    assert_same(fused(np.ones((4, 2))), np.full((4, 2), 0.25))


def test_a_sum_takes_any_gain_in_one_plan(rng):
    x = rng.integers(-999, 999, (5, 70), np.int16)
    kernel = fk.fuse(lambda x, centre, unit: fk.mean((x - centre) * (x - centre) / unit, 1)).kernel()
    kernel.configure(fk.TensorInfo.of(x), 0.5, 2.0)
    before = compilation_count()
    for numbers in (0.5, 2.0), (0.1, 3.0), (math.pi, math.e), (1e-200, 1e200):
        centre, unit = map(integer.fraction, numbers)
        expected = [float(sum((each - centre) ** 2 for each in row) / unit / 70) for row in x.tolist()]
        assert kernel.run(x, *numbers).tolist() == expected
    assert compilation_count() == before and np.isnan(kernel.run(x[:, :0], 0.3, 0.7)).all()


@pytest.mark.full
def test_a_sum_with_a_long_denominator_is_exact_in_chunks_too(rng):
    x, fused = rng.integers(-999, 999, (3, 50), np.int16), fk.fuse(lambda x: fk.mean(x / math.pi / math.e, 1))
    expected = [float(sum(row) / Fraction(math.pi) / Fraction(math.e) / 50) for row in x.tolist()]
    assert fused(x).tolist() == expected
    assert fused(pytest.importorskip("dask.array").from_array(x, 20)).compute().tolist() == expected


def test_positions_compare_exact_values():
    a, b = np.int64([2**62, 2**62 + 1, 2**62 + 1, -5, -4]), np.int64([2**62, 2**62, 2**62, 0, 0])
    assert fk.fuse(lambda a, b: (fk.argmax(a + b), fk.argmin(a + b)))(a, b) == (1, 3)
    assert fk.fuse(lambda a, b: (fk.argmax(a / b), fk.argmin(a / b)))(a[::-1], b[::-1]) == (2, 0)


def test_no_temporaries():
    x = np.ones((512, 2048), np.float32)
    calls = [lambda: fk.softmax(x, out=x), lambda: fk.layer_norm(x, out=x), lambda: fk.fuse(cosine)(x, x[0])]
    for call in calls:
        call()
        assert peak_bytes(call) < x.nbytes / 16


def softmax(x, axis=-1):
    powers = fk.exp(x - fk.max(x, axis, keepdims=True))
    return powers * (1 / fk.sum(powers, axis, keepdims=True))


def layer_norm(x, weight, bias, eps):
    centred = x - fk.mean(x, -1, keepdims=True)
    return centred * (1 / fk.sqrt(fk.mean(centred * centred, -1, keepdims=True) + eps)) * weight + bias


@pytest.mark.parametrize(
    "dtype", ["float32", ml_dtypes.bfloat16, pytest.param("float64", marks=pytest.mark.full)], ids=str
)
def test_softmax_and_the_norms_are_their_definitions(rng, dtype):
    x = (rng.standard_normal((40, 333)) * 3 + 1).astype(dtype)
    values, exact = x.astype("float64" if dtype == "float64" else "float32"), x.astype(np.float64)
    weight, bias = values[:2]
    assert_same(fk.softmax(x), softmax(values).astype(dtype))
    assert_same(fk.layer_norm(x, x[0], x[1], eps=0.5), layer_norm(values, weight, bias, 0.5).astype(dtype))
    root = fk.sqrt(fk.mean(values * values, -1, keepdims=True) + 1e-5)
    assert_same(fk.rms_norm(x, x[0]), (values * (1 / root) * weight).astype(dtype))
    powers, centred = np.exp(exact - exact.max(-1, keepdims=True)), exact - exact.mean(-1, keepdims=True)
    np.testing.assert_allclose(fk.softmax(values), powers / powers.sum(-1, keepdims=True), 3e-6)
    np.testing.assert_allclose(
        fk.layer_norm(values), centred / np.sqrt(exact.var(-1, keepdims=True) + 1e-5), 1e-6, 1e-6
    )


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.full)])
def test_norms_of_huge_and_tiny_rows(dtype):
    limits, row = np.finfo(dtype), dtype([3, -3, -3, 1])
    sizes = dtype([1, 2.0 ** (limits.maxexp - 2), 2.0 ** (limits.maxexp // 2), limits.smallest_subnormal])
    for norm in fk.rms_norm, fk.layer_norm:
        assert_same(norm(sizes[:, None] * row, eps=0.0), np.tile(norm(row, eps=0.0), (4, 1)))
        np.testing.assert_allclose(
            norm(dtype([[3e19, -3e19], [1e-30, -1e-30]]), eps=1e-4), [[1, -1], [1e-28, -1e-28]], 2e-7
        )
    assert fk.layer_norm(np.full((1, 2), limits.max)).tolist() == [[0, 0]]


@pytest.mark.parametrize("shape", [(6, 7, 50), pytest.param((3, 2, 70000), marks=pytest.mark.full)])
def test_softmax_in_any_layout_and_in_place(rng, threads, shape):
    x = samples.noise(rng, "float32", shape)
    for axis in -1, 1, None:
        threads(1)
        expected = softmax(x, axis)
        threads(2)
        for layout in list(LAYOUTS)[:: 3 if x.size < 9999 else 1]:
            assert_same(fk.softmax(place(x, layout), axis), expected, layout)
            assert_same(fk.softmax(same := place(x, layout), axis, out=same), expected, layout)


def test_softmax_of_bytes(rng):
    t = fk.QTensor(rng.integers(-128, 128, (30, 100), np.int8), Q(0.07, -3))
    powers = fk.exp(np.float32(t.data - t.data.max(-1, keepdims=True).astype(int)) * np.float32(-0.07) * -1)
    expected = powers * (1 / fk.sum(powers, -1, keepdims=True))
    assert_same(fk.softmax(t), expected)
    assert_same(fk.softmax(t, quantization=Q(1 / 256)).data, fk.quantize(expected, Q(1 / 256)).data)
    assert_same(
        fk.softmax(t, out=fk.QTensor(t.data.copy(), Q(1 / 256, -128))).data,
        fk.quantize(expected, Q(1 / 256, -128), np.int8).data,
    )
    assert_same(fk.softmax(t.data), softmax(np.float32(t.data)))
    kernel = fk.fuse(lambda t: fk.softmax(t)).kernel()
    kernel.configure(fk.TensorInfo.of(t))
    steps = [line for line in kernel.explain().splitlines() if line.startswith("steps")]
    assert any("lookup" in line for line in steps) and not any("ldexp" in line for line in steps)


def test_softmax_of_special_values():
    x = np.float32([[0, -np.inf, 0], [-np.inf] * 3, [np.inf, 0, 0], [np.nan, 0, 0], [3e38, -3e38, 3e38]])
    assert_same(fk.softmax(x), np.float32([[0.5, 0, 0.5], *[[np.nan] * 3] * 3, [0.5, 0, 0.5]]))
    assert fk.softmax(np.zeros((0, 3))).shape == (0, 3) and fk.softmax([1, 1]).tolist() == [0.5, 0.5]
    assert fk.layer_norm([1.0, 3], [2, 2], (1, 0.5), eps=0).tolist() == [-1, 2.5]
    with pytest.raises(fk.ValidationError, match="eps is -1"):
        fk.layer_norm(x, eps=-1)
    with pytest.raises(fk.ValidationError, match="only real values"):
        fk.softmax(np.ones(3, complex))


@pytest.mark.parametrize("function", [fk.softmax, fk.layer_norm, fk.rms_norm])
@pytest.mark.parametrize("shape", [(3, 0), (0, 3)])
def test_normalizing_nothing(function, shape):
    result = function(np.zeros(shape, np.uint8))
    assert (result.shape, result.dtype) == (shape, np.float32)
