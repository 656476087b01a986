"""Views in fused bodies, against the same bodies on NumPy arrays of `Fraction`s."""

import random
from fractions import Fraction

import dask.array as da
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import fastk as fk
from fastk.fusion.tracing import Tracer
from tests.layouts import LAYOUTS, guarded

MODES = "constant", "edge", "reflect", "symmetric", "wrap"


def exactly(body, *arrays, dtype=None):
    """What `body` gives for fractions, rounded to nearest even and saturated."""
    given = [
        np.vectorize(Fraction, [object])(each.astype(object)) if hasattr(each, "ndim") else each for each in arrays
    ]
    value, limits = np.asarray(body(*given)), np.iinfo(dtype or arrays[0].dtype)
    rounded = [min(max(round(each), limits.min), limits.max) for each in value.ravel()]
    return np.array(rounded, limits.dtype.newbyteorder("=")).reshape(value.shape)


def assert_exact(body, *arrays, fused=None):
    np.testing.assert_array_equal((fused or fk.fuse(body))(*arrays), exactly(body, *arrays), strict=True)


def sharpen(x):
    p = np.pad(x, 1, mode="edge")
    rows = p[:, :-2] + 2 * p[:, 1:-1] + p[:, 2:]
    return 2 * x - (rows[:-2] + 2 * rows[1:-1] + rows[2:]) / 16


def at(axis, item):
    return (*[slice(None)] * axis, item)


def random_step(pick, shape):
    """A function of one array of `shape`, which has at least one axis and one element."""
    axis, small = pick.randrange(len(shape)), np.prod(shape) < 3000
    n, mode, count = shape[axis], pick.choice(MODES), pick.choice([2, 2, 3, 5])
    ends = [pick.choice([None, pick.randint(-n - 1, n + 1)]) for _ in range(2)]
    taken = slice(*ends, pick.choice([1, 1, -1, 2, -2, 3]))
    widths = [(pick.choice([0, 1, 2, 7]), pick.choice([0, 1, 3])) if pick.random() < 0.7 else (0, 0) for _ in shape]
    options = {"constant_values": pick.choice([0, 3, (-4, 300)])} if mode == "constant" else {}
    order, index, new = pick.sample(range(len(shape)), len(shape)), pick.randrange(-n, n), pick.randint(0, len(shape))
    steps = [
        lambda v: v[at(axis, taken)],
        lambda v: v.transpose(order),
        lambda v: v * 3 - 7,
        lambda v: v / 3 + abs(v - 100),
        lambda v: v - v[at(axis, slice(None, None, -1))] / 2,
        lambda v: v.reshape(*shape[:axis], -1, *shape[axis + 2 :]),
    ]
    if len(shape) > 1:
        steps += [lambda v: v[at(axis, index)], lambda v: v + v[at(axis, index)][at(axis, None)]]
    if n > 2:
        neighbours = [at(axis, each) for each in (slice(-2), slice(1, -1), slice(2, None))]
        steps += [lambda v: v[neighbours[0]] - 2 * v[neighbours[1]] + v[neighbours[2]] / 4] * 3
    if n % 2 == 0 and len(shape) < 4:
        steps += [lambda v: v.reshape(*shape[:axis], -1, 2, *shape[axis + 1 :])]
    if small:
        steps += [lambda v: np.pad(v, widths, mode, **options)] * 3
        steps += [lambda v: np.repeat(v, count, axis), lambda v: np.concatenate([v, v[at(axis, taken)] / 2], axis)]
    if small and len(shape) < 4:
        steps += [lambda v: np.stack([v, 1 - v], new), lambda v: sliding_window_view(v, min(n, count), axis)]
    if n >= count:
        steps += [lambda v: sliding_window_view(v, count, axis).max(-1)]
    return pick.choice(steps)


def random_body(seed):
    pick = random.Random(seed)
    shape = pick.choice([(150,), (9, 70), (12, 41, 3), (6, 8), (1, 33), (5, 4, 2)])
    steps, value = [], np.zeros(shape)
    while len(steps) < 2 + seed % 4:
        changed = (step := random_step(pick, value.shape))(value)
        if changed.size:
            steps.append(step)
            value = changed

    def body(v):
        for step in steps:
            v = step(v)
        return v

    return body, shape, pick


@pytest.mark.sampled(10)
@pytest.mark.parametrize("seed", range(300))
def test_random_bodies(rng, seed):
    body, shape, pick = random_body(seed)
    dtype = pick.choice([np.uint8, np.int16])
    x = pick.choice(list(LAYOUTS.values()))(shape, dtype)
    x[...] = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
    assert_exact(body, x)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(40))
def test_random_bodies_on_dask_arrays(rng, seed):
    body, shape, pick = random_body(seed)
    x = rng.integers(0, 256, shape, np.uint8)
    lazy = fk.fuse(body)(da.from_array(x, [pick.randint(n // 3 + 1, n) for n in shape]))
    np.testing.assert_array_equal(lazy.compute(scheduler="sync"), exactly(body, x), strict=True)


def test_one_plan_serves_many_shapes_and_reads_nothing_outside(rng, threads):
    fused = fk.fuse(sharpen)
    for shape in (20, 70), (31, 200), (2, 33), (1, 1), (5, 1), (1, 90), (64, 64):
        for side in "start", "end":
            assert_exact(sharpen, guarded(rng.integers(0, 256, shape, np.uint8), side), fused=fused)
    # Floats are exact here, and fast enough for pictures of many tiles.
    for count, shape in (1, (700, 1900)), (2, (700, 1900)), (2, (9, 150_000)), (2, (60_000, 7)):
        threads(count)
        x = rng.integers(0, 256, shape, np.uint8)
        assert np.array_equal(fused(x), np.rint(sharpen(x.astype(float))).clip(0, 255))


@pytest.mark.parametrize("mode", MODES)
def test_borders_of_any_width_around_many_tiles(rng, mode):
    for shape, widths in ((400, 500), ((3, 250), (70, 2))), ((3, 2), ((11, 8), (7, 9))), ((1, 1), 4):
        x = rng.integers(0, 256, shape, np.uint8)
        assert np.array_equal(fk.fuse(lambda v: np.pad(v, widths, mode))(x), np.pad(x, widths, mode))  # noqa: B023


def test_in_place(rng):
    x = rng.integers(0, 256, (50, 80), np.uint8)
    for body in sharpen, lambda v: v[::-1], lambda v: v + v[:1]:
        y = x.copy()
        assert np.array_equal(fk.fuse(body)(y, out=y), exactly(body, x))


def test_values_that_no_buffer_holds(rng):
    def body(x, y, gain):
        p = np.pad(x * gain + x / (y + 1), 1, constant_values=5)
        return np.repeat(p[2:] - p[:-2], 2, axis=1)

    (x, y), fused = rng.integers(0, 256, (2, 6, 40), np.uint8), fk.fuse(body)
    for gain in Fraction(3, 10), Fraction(7, 8):
        assert np.array_equal(fused(x, y, float(gain)), exactly(body, x, y, gain))


def test_floats_keep_their_order(rng):
    def body(x):
        p = np.pad(x * 0.1, 1, mode="reflect")
        return (p[:-2] + p[1:-1] * 0.3 + p[2:])[:, 1:-1]

    x = rng.standard_normal((30, 50), np.float32)
    assert fk.fuse(body)(x).tobytes() == body(x).tobytes()


def test_reductions_of_views_and_views_of_reductions(rng):
    x = rng.integers(0, 256, (300, 400), np.uint8)
    wide = x.astype(np.int64)
    assert fk.fuse(lambda v: fk.sum(abs(np.pad(v, 1)[2:, 1:-1] - v)))(x) == abs(np.pad(wide, 1)[2:, 1:-1] - wide).sum()
    assert np.array_equal(fk.fuse(lambda v: fk.max(v, 1)[1:] - fk.min(v[:-1], 1) / 1)(x), x.max(1)[1:] - x[:-1].min(1))
    means = fk.fuse(lambda v: fk.mean(sliding_window_view(v, 3, axis=1), -1))(x.astype(np.float32))
    assert np.array_equal(means, (sliding_window_view(wide, 3, axis=1).sum(-1) / 3).astype(np.float32))


def test_quantized_and_packed_tensors(rng):
    def body(t):
        return fk.dequantize(np.pad(t, ((1, 1), (0, 2), (0, 0)))[::2, :, ::-1])

    x = rng.standard_normal((6, 32, 32), np.float32)
    for q in fk.QuantizationInfo(0.05, 100), fk.calibrate(x, np.int8, axis=2), "q4_0":
        t = fk.quantize(x, q)
        assert np.array_equal(fk.fuse(body)(t), np.pad(np.asarray(t), ((1, 1), (0, 2), (0, 0)))[::2, :, ::-1])


@pytest.mark.parametrize("size", [3, 19])
def test_sums_over_windows_keep_the_type(rng, size):
    x = rng.integers(0, 256, (20, 21), np.uint8)
    weights = rng.integers(-3, 9, (size, size))

    def windows(x):
        return sliding_window_view(x, (size, size))

    assert_exact(lambda x: windows(x).mean((-2, -1)), x)
    assert_exact(lambda x: windows(x).sum((2, 3)) / size**2, x)
    assert_exact(lambda x: (windows(x) * weights.tolist()).sum(-1).mean(-1) / (3 * size), x)
    total = fk.fuse(lambda x: windows(x).max((-2, -1)).sum((0, 1)))(x)
    np.testing.assert_array_equal(total, windows(x).max((-2, -1)).sum(dtype=np.int64), strict=True)


@pytest.mark.parametrize("scheme", ["nf4", "q4_k", "mxfp4", "q8_0"])
def test_views_of_packed_tensors_keep_their_algebra_and_size(rng, scheme):
    t = fk.quantize(rng.standard_normal((8, 512), np.float32), scheme)
    values = fk.dequantize(t)
    np.testing.assert_array_equal(t[:, ::2] * 2, values[:, ::2] * 2, strict=True)
    np.testing.assert_array_equal(t.T + values.T, 2 * values.T, strict=True)
    np.testing.assert_array_equal(fk.sum(t[1::3, 5:]), fk.sum(values[1::3, 5:]), strict=True)
    assert t.T.nbytes <= t.nbytes


def test_shapes_and_slices_that_change_need_no_new_trace(rng, monkeypatch):
    def body(x, top, width):
        h, w = x.shape
        even = np.pad(x, [(0, h % 2), (width, width + w % 2)], mode="reflect")
        halved = even.reshape((h + 1) // 2, 2, -1, 2).sum((1, 3)) / 4
        mean = sliding_window_view(np.pad(x, 1, mode="edge"), (3, 3)).mean((-2, -1))
        return (np.repeat(np.repeat(halved, 2, 0), 2, 1)[:h, 2 : w + 2] - mean / 2)[top : top + 7, :-width]

    fused, traces, new = fk.fuse(body), [], Tracer._new
    monkeypatch.setattr(Tracer, "_new", lambda *given, **named: traces.append(1) or new(*given, **named))
    for h, w, top, width in rng.integers([20, 20, 0, 1], [60, 60, 25, 9], (40, 4)).tolist():
        x = rng.integers(0, 256, (h, w), np.uint8)
        np.testing.assert_array_equal(fused(x, top, width, dtype=np.uint8), exactly(body, x, top, width), strict=True)
    assert len(traces) == 2
    for shape, top, width in ((1, 9), 0, 1), ((3, 4), -2, 2), ((9, 5), -20, 3):
        x = rng.integers(0, 256, shape, np.uint8)
        np.testing.assert_array_equal(fused(x, top, width, dtype=np.uint8), exactly(body, x, top, width), strict=True)
    with pytest.raises(fk.ValidationError, match="negative widths"):
        fused(x, 0, -1, dtype=np.uint8)


def test_results_of_different_shapes(rng):
    x = rng.integers(0, 256, (9, 14), np.uint8)
    bodies = lambda x: x.T / 2, lambda x: (x[:-1:2] + x[1::2]) / 2
    for result, body in zip(fk.fuse(lambda x: tuple(body(x) for body in bodies))(x), bodies, strict=True):
        np.testing.assert_array_equal(result, exactly(body, x), strict=True)


def test_a_kernel_writes_exactly_its_window(rng):
    x, out = rng.integers(1, 200, (40, 90), np.uint8), np.zeros((40, 90), np.uint8)
    kernel = fk.fuse(sharpen).kernel()
    kernel.configure(fk.TensorInfo.of(x))
    assert kernel.get_split_dimension_hint() == fk.Window.DimY
    kernel.run_op(fk.TensorPack(x, dst=out), fk.Window((10, 50, 1), (4, 22, 3)))
    expected = np.zeros_like(out)
    expected[4:22:3, 10:50] = exactly(sharpen, x)[4:22:3, 10:50]
    assert np.array_equal(out, expected)
    assert_exact(sharpen, x[:17, :50].copy(), fused=kernel.run)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda v: v[9], "index 9 is out of range"),
        (lambda v: v[0, 0, 0], "too many items"),
        (lambda v: v[1:] + v, "do not broadcast"),
        (lambda v: v.reshape(7, -1), "cannot be reshaped"),
        (lambda v: np.pad(v, -1), "no negative widths"),
        (lambda v: np.pad(v, 1, "mean"), "use 'constant'"),
        (lambda v: np.pad(v[:0], 1, "edge"), "empty axis"),
        (lambda v: np.repeat(v, [1, 2], 0), "one count"),
        (lambda v: np.concatenate([v, v[:, 1:]]), "cannot be joined"),
        (lambda v: sliding_window_view(v, 9, 0), "pad it first"),
        (lambda v: v.transpose(0, 0), "each axis once"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(fk.ValidationError, match=message):
        fk.fuse(body)(np.zeros((4, 6), np.uint8))
