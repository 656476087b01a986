import pickle
import random
from fractions import Fraction

import dask.array as da
import numba
import numpy as np
import pytest

import fastk as fk
from tests import runtimes
from tests.layouts import LAYOUTS, assert_same, guarded, place
from tests.reference import filters as reference
from tests.reference.filters import fractions, rounded

Q = fk.QuantizationInfo
SHAPES = (90,), (11, 70), (9, 37, 3), (2, 3), (2, 8, 9, 5)


def case(rng, seed):
    """A tensor of integers or codes, its exact values, a function that rounds such values, and some of its axes."""
    pick = random.Random(seed)
    shape, dtype = pick.choice(SHAPES), pick.choice([np.uint8, np.uint8, np.int8, np.int16, np.uint32])
    x = place(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True), pick.choice(list(LAYOUTS)))
    axes = pick.sample(range(-len(shape), 0) if seed % 2 else range(len(shape)), pick.randint(1, min(len(shape), 2)))
    zero = 37 if dtype != np.uint32 and pick.random() < 0.3 else None

    def check(found, exact):
        assert found.quantization == Q(0.3, zero) if zero else type(found) is np.ndarray
        assert_same(found.data if zero else found, rounded(exact, dtype, zero or 0))

    return pick, fk.QTensor(x, Q(0.3, zero)) if zero else x, fractions(x) - (zero or 0), axes, check


@pytest.mark.sampled(5)
@pytest.mark.parametrize("seed", range(100))
def test_correlate(rng, seed):
    pick, x, exact, axes, check = case(rng, seed)
    lines = [rng.integers(-3, 9, pick.randint(1, 5)) for _ in axes]
    whole = np.outer(*lines) if len(axes) > 1 else lines[0]
    whole = pick.choice([whole, whole + rng.integers(0, 2, whole.shape), np.ones_like(whole)])
    below, step = pick.choice([1, 16, 25, 1000]), pick.choice([1, 1, 2, 3])
    fits = all(n <= x.shape[axis] for n, axis in zip(whole.shape, axes, strict=True))
    mode = pick.choice(["constant", "edge", "reflect", "symmetric", "wrap", *["valid"] * fits])
    weights = pick.choice([whole / below, (whole / below).tolist(), np.float32(whole / below)])
    expected = reference.correlate(exact, fractions(whole) / below, axes, mode, step)
    check(fk.correlate(x, weights, axes=axes, mode=mode, step=step), expected)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(80))
def test_pools(rng, seed):
    pick, x, exact, axes, check = case(rng, seed)
    sizes = [min(pick.choice([2, 3, 4]), x.shape[axis]) for axis in axes]
    steps, padding, counts = [pick.randint(1, 3) for _ in axes], pick.randrange(min(sizes)), pick.random() < 0.5
    options = {"axes": axes, "padding": padding}
    check(fk.max_pool(x, sizes, steps, **options), reference.max_pool(exact, axes, sizes, steps, padding))
    expected = reference.avg_pool(exact, axes, sizes, steps, padding, counts)
    check(fk.avg_pool(x, sizes, steps, count_padding=counts, **options), expected)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("seed", range(120))
def test_resize(rng, seed):
    pick, x, exact, axes, check = case(rng, seed)
    extents = [x.shape[axis] for axis in axes]
    shape = [max(pick.choice([1, 2, n, n // 2, n // 3, 2 * n, pick.randint(1, 2 * n)]), 1) for n in extents]
    method = ("linear", "area", "nearest")[seed % 3]
    check(fk.resize(x, shape, method=method, axes=axes), reference.resize(exact, axes, shape, method))


@pytest.mark.parametrize("method", ["linear", pytest.param("area", marks=pytest.mark.full)])
def test_resize_over_many_tiles_reads_nothing_outside(rng, method):
    x = rng.integers(0, 256, (300, 401, 3), np.uint8)
    for shape, side in ((131, 600), "start"), ((700, 150), "end"):
        exact = reference.resize(x.astype(float), (0, 1), shape, method).astype(float)
        assert abs(fk.resize(guarded(x, side), shape, method=method) - exact).max() <= 0.5 + 1e-9


def test_mistakes_of_other_libraries():
    assert fk.correlate(np.uint8([5]), [1, 1, 1]).tolist() == [15]
    assert (fk.correlate(np.full((3, 4), 128, np.uint8), np.full((9, 9), 1 / 81)) == 128).all()
    ones = np.ones((3, 4), np.uint8)[:, 1:]
    assert fk.correlate(ones, [1, 1, 1], axes=1, mode="constant").tolist() == [[2, 3, 2]] * 3
    one_code = fk.QTensor(np.uint8([[136]]), Q(0.1, 100))
    assert fk.avg_pool(one_code, 3, padding=1, count_padding=True).data.tolist() == [[104]]
    assert_same(fk.avg_pool(np.float32([np.nan, 1, 1, 1]), 2, 1), np.float32([np.nan, 1, 1]))


def test_floats_follow_the_stated_order(rng):
    x, weights = rng.standard_normal((9, 40), np.float32), rng.standard_normal((2, 3), np.float32)
    taps = [x[i : 8 + i, j : 38 + j] * weights[i, j] for i in range(2) for j in range(3)]
    assert_same(fk.correlate(x, weights, mode="valid"), sum(taps[1:], taps[0]))
    columns = x[:-1] + x[1:]
    assert_same(fk.avg_pool(x, 2, 1), (columns[:, :-1] + columns[:, 1:]) / np.float32(4))
    assert_same(fk.resize(np.float16([0, 1]), 4), np.float16([0, 0.25, 0.75, 1]))


def test_weights_that_change_with_every_call(rng):
    x = rng.integers(-999, 999, (7, 50), np.int16)
    for _ in range(4):
        whole = rng.integers(-50, 50, (3, 3))
        expected = reference.correlate(fractions(x), fractions(whole) / 64, (0, 1), "reflect", 1)
        assert_same(fk.correlate(x, whole / 64), rounded(expected, np.int16))


@pytest.mark.full
def test_windows_too_large_for_one_loop(rng):
    x, whole = rng.integers(0, 256, (20, 320), np.uint8), rng.integers(-9, 20, (17, 17))
    for given, zero in (x, 0), (fk.QTensor(x, Q(0.5, 9)), 9):
        exact = x.astype(object) - zero
        pairs = [
            (
                fk.correlate(given, whole / 2000),
                fractions(reference.correlate(exact, whole, (0, 1), "reflect", 1)) / 2000,
            ),
            (
                fk.avg_pool(given, (2, 300), 7, padding=1),
                reference.avg_pool(fractions(exact), (0, 1), (2, 300), (7, 7), 1, False),
            ),
            (fk.max_pool(given, (2, 300), 7), reference.max_pool(exact, (0, 1), (2, 300), (7, 7), 0)),
            (fk.resize(given, (7, 9), method="area"), reference.resize(exact, (0, 1), (7, 9), "area")),
        ]
        for found, expected in pairs:
            assert_same(found.data if zero else found, rounded(expected, np.uint8, zero))


@pytest.mark.full
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("size", "step", "padding"), [(2, 2, 0), (3, 1, 1), (4, 3, 0)])
@pytest.mark.parametrize("runtime", ["litert", "onnxruntime"])
def test_averages_of_the_runtimes(rng, runtime, size, step, padding, dtype):
    pytest.importorskip("ai_edge_litert" if runtime == "litert" else runtime)
    for counts in [False] if runtime == "litert" else [False, True]:
        x, qx = rng.integers(0, 256, (22, 31, 24)).astype(dtype), (rng.uniform(0.01, 0.2), int(rng.integers(0, 100)))
        qo = (rng.uniform(0.01, 0.2), 7) if counts else qx
        theirs = runtimes.pool(runtime, "avg", x, qx, qo, size, step, padding, count_padding=counts)
        options = {"padding": padding, "count_padding": counts, "quantization": Q(*qo), "convention": runtime}
        assert_same(fk.avg_pool(fk.QTensor(x, Q(*qx)), size, step, **options).data, theirs.result()[0])


def test_conventions_break_ties_their_own_way():
    t = fk.QTensor(np.int8([[0, 1, -2, -3], [0, 1, -2, -3]]), Q(0.5))
    assert fk.avg_pool(t, 2).data.tolist() == [[0, -2]]
    assert fk.avg_pool(t, 2, convention="litert").data.tolist() == [[1, -3]]


def test_other_result_types(rng):
    x = rng.integers(0, 256, (6, 40), np.uint8)
    exact, t = reference.correlate(fractions(x), [-1, 0, 1], (1,), "edge", 1), fk.QTensor(x, Q(0.5, 3))
    assert_same(fk.correlate(x, [-1, 0, 1], axes=1, mode="edge", dtype=np.int16), rounded(exact, np.int16))
    assert_same(
        fk.correlate(t, [-1, 0, 1], axes=1, mode="edge", out=np.empty(x.shape, np.float32)), np.float32(exact / 2)
    )
    means = reference.avg_pool(fractions(x) - 3, (0, 1), (2, 2), (2, 2), 0, False)
    assert_same(fk.avg_pool(t, 2, quantization=Q(0.75, 20)).data, rounded(means * Fraction(2, 3), np.uint8, 20))
    channels = fk.QTensor(x.reshape(6, 10, 4), Q([1, 2, 3, 4], [0, 2, 4, 6], axis=2))
    pooled = fk.avg_pool(channels, 2)
    assert pooled.quantization == channels.quantization
    assert_same(pooled.data, fk.avg_pool(channels.data, 2))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("kernel", "function", "arguments", "options"),
    [
        (fk.CpuCorrelateKernel, fk.correlate, [np.outer([1, 2, 1], [1, 2, 1]) / 16], {"mode": "edge"}),
        (fk.CpuMaxPoolKernel, fk.max_pool, [3, 2], {"padding": 1}),
        (fk.CpuAvgPoolKernel, fk.avg_pool, [2], {}),
        (fk.CpuResizeKernel, fk.resize, [(31, 45)], {}),
    ],
)
def test_kernels_bodies_numba_and_dask(rng, kernel, function, arguments, options):
    x = rng.integers(0, 256, (20, 70), np.uint8)
    expected, made = function(x, *arguments, **options), kernel()
    assert kernel.validate(fk.TensorInfo.of(x), *arguments, **options)
    assert not kernel.validate(fk.TensorInfo.of(x), *arguments, axes=(0, 5))
    made.configure(fk.TensorInfo.of(x), *arguments, **options)
    assert_same(pickle.loads(pickle.dumps(made)).run(x), expected)
    assert_same(made.run(x[:9, :33].copy()), function(x[:9, :33], *arguments, **options))
    out = np.zeros_like(expected)
    for part in range(3):
        made.run_op(fk.TensorPack(x, dst=out), made.window.split_window(fk.Window.DimY, part, 3))
    assert_same(out, expected)
    assert_same(numba.njit(lambda k, x: k.run(x))(made, x), expected)
    assert_same(fk.fuse(lambda v: 255 - function(v + 0, *arguments, **options))(x), 255 - expected)
    assert_same(function(da.from_array(x, (7, 30)), *arguments, **options).compute(scheduler="sync"), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fk.correlate(x, []), "at least one weight"),
        (lambda x: fk.correlate(x, [1, np.nan]), "finite"),
        (lambda x: fk.correlate(x, [1, 2], mode="mirror"), "use 'reflect'"),
        (lambda x: fk.correlate(x, np.ones((2, 2, 2))), "the value has 2 axes"),
        (lambda x: fk.correlate(x, np.ones(9), mode="valid"), "does not fit"),
        (lambda x: fk.max_pool(x, 2, padding=2), "less than the size"),
        (lambda x: fk.max_pool(x, 0), "from 1 on"),
        (lambda x: fk.avg_pool(x, 2, convention="litert"), "needs 8-bit codes"),
        (lambda x: fk.resize(x, (0, 3)), "cannot be resized"),
        (lambda x: fk.resize(x, 3, method="cubic"), "use 'linear'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(fk.ValidationError, match=message):
        call(np.zeros((4, 6), np.uint8))


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (fk.max_pool, {"size": 2}),
        (fk.avg_pool, {"size": 2}),
        (fk.correlate, {"weights": [0.25, 0.75]}),
        (fk.resize, {"shape": (3, 4)}),
        (fk.resize, {"shape": (3, 4), "method": "nearest"}),
    ],
)
def test_a_plain_out_takes_the_codes(rng, function, options):
    t = fk.QTensor(rng.integers(-128, 128, (6, 8), np.int8), fk.QuantizationInfo(0.1, 3))
    expected = function(t, **options).data
    function(t, **options, out=(out := np.zeros_like(expected)))
    np.testing.assert_array_equal(out, expected)
