"""Channels in and out of fused bodies, against NumPy on each channel."""

import pickle

import numpy as np
import pytest

import fastk as fk
from tests import samples
from tests.layouts import LAYOUTS, assert_padding_untouched, assert_same, blank, guarded, place

Q = fk.QuantizationInfo


def mixed(p, stack, axis=-1):
    count = p.shape[-1]
    return stack([(p[..., at] + p[..., at - 1] * 3) // 4 for at in range(count)], axis)


def expected_of(p, axis=-1):
    return mixed(p.astype(np.int64), np.stack, axis).astype(p.dtype)


fused = fk.fuse(mixed)


@pytest.mark.parametrize(("dtype", "count"), [("uint8", 3), ("uint8", 4), ("int16", 2), ("int16", 3), ("int32", 5)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sampled(8)
def test_any_layout_in_and_out(rng, dtype, count, layout):
    values = samples.noise(rng, dtype, (9, 131, count))
    p, out = place(values, layout), LAYOUTS[layout](values.shape, values.dtype)
    assert_same(fused(p, fk.stack), expected_of(values))
    assert_same(fused(p, fk.stack, 0), expected_of(values, 0))
    assert_same(fused(values, fk.stack, out=out), expected_of(values))
    assert_padding_untouched(out)
    assert_same(fused(p, fk.stack, out=p), expected_of(values))


@pytest.mark.parametrize("edge", ["start", "end"])
def test_pixels_at_a_protected_page(rng, edge):
    for length in 1, 2, 31, 33, 400:
        p, out = guarded(samples.noise(rng, "uint8", (length, 3)), edge), guarded(blank((length, 3), "uint8"), edge)
        assert_same(fused(p, fk.stack, out=out), expected_of(p))


def test_overlap_reads_the_inputs_first(rng):
    p = samples.noise(rng, "uint8", (500, 3))
    expected = expected_of(p[:-1])
    assert_same(fused(p[:-1], fk.stack, out=p[1:]), expected)
    expected = expected_of(p)
    assert_same(fused(p, fk.stack, out=p[:, ::-1]), expected)


@pytest.mark.parametrize(
    "body",
    [
        lambda p, a, stack: p[..., ::-1],
        lambda p, a, stack: p[..., :3] * p[..., 3:],
        lambda p, a, stack: p[..., -1] - a,
        lambda p, a, stack: p * a[..., None],
        lambda p, a, stack: (p * np.float32([1, 2, 3, 4]) + 1)[..., 2],
        lambda p, a, stack: stack([a, p[..., 1]], -1) * np.float32([2, 3]),
        lambda p, a, stack: stack([a, p[..., 1]], 0) - np.float32([2, 3])[:, None, None],
        lambda p, a, stack: stack([p[..., 1:3], p[..., :2]], 0),
        lambda p, a, stack: stack([a, a * 2], -1)[..., 1] + p[..., 0][..., 2][..., None],
    ],
)
@pytest.mark.parametrize("shape", [(6, 7), (1, 3), (0, 3)])
def test_indexing_follows_numpy(rng, body, shape):
    p, a = np.float32(rng.integers(0, 99, (*shape, 4))), np.float32(rng.integers(0, 99, shape))
    assert_same(fk.fuse(body)(p, a, fk.stack), body(p, a, np.stack))


def test_the_number_of_channels_may_change(rng):
    last = fk.fuse(lambda p: p[..., -1] + 0)
    for count in 3, 4, 3, 1, 40, 4:
        assert_same(last(p := samples.noise(rng, "uint8", (50, count))), p[:, -1])


def test_stacked_values_broadcast_and_share_a_type():
    a, b = np.uint8([[1], [200]]), np.int16([-3, 4])
    assert_same(fk.stack([a, b, 7]), np.stack(np.broadcast_arrays(a, b, np.int16(7)), -1))
    assert_same(fk.fuse(lambda a, b: fk.stack([a, b])[..., 0])(a, b), np.int16([[1, 1], [200, 200]]))
    assert fk.fuse(lambda a: fk.stack([a / 2, a * 2]) / 2)(a).tolist() == [[[0, 1]], [[50, 200]]]
    assert fk.stack([np.float16([1]), 0.5], 0).dtype == np.float16


def test_each_channel_has_its_own_parameters(rng):
    q, x = Q([0.5, 1, 2], [0, 1, 2], axis=-1), np.float32(rng.integers(0, 99, (5, 3)))
    t = fk.quantize(x, q)
    assert_same(fk.fuse(lambda t: fk.dequantize(t[..., ::-1][..., 0]))(t), fk.dequantize(t)[:, 2])
    result = fk.fuse(lambda x, q: fk.quantize(x[..., ::-1], q))(x, q)
    assert_same(np.asarray(result), np.asarray(fk.quantize(x[:, ::-1], q)))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_a_bound_for_each_channel(rng, dtype):
    p, low, high = rng.integers(0, 256, (40, 9, 3)).astype(dtype), (16, 20, 0), [235, 240, 100]
    expected = p.clip(low, high).astype(dtype)
    assert_same(fk.clamp(p, low, high), expected)
    assert_same(fk.clamp(p, np.array(low), 1000), np.maximum(p, low).astype(dtype))
    assert_same(fk.fuse(lambda p: fk.clamp(p[..., ::-1], low, high))(p[..., ::-1]), expected)
    assert_same(np.asarray(fk.clamp(fk.quantize(p, Q(1)), low, high)), np.float32(expected))
    for bounds, message in (((low[:2], None), "each channel"), ((low, 18), "min <= max")):
        with pytest.raises(fk.ValidationError, match=message):
            fk.clamp(p, *bounds)
    with pytest.raises(fk.ValidationError, match="each channel"):
        fk.clamp(p[:, :, :2], low, high)


def test_a_kernel_and_threads(rng, threads):
    threads(3)
    p, kernel = samples.noise(rng, "uint8", (700, 900, 3)), fk.fuse(lambda p: mixed(p, fk.stack)).kernel()
    kernel.configure(fk.TensorInfo.of(p))
    kernel, out = pickle.loads(pickle.dumps(kernel)), np.zeros_like(p)
    for part in range(3):
        kernel.run_op(fk.TensorPack(p, dst=out), kernel.window.split_window(0, part, 3))
    assert_same(out, expected_of(p))
    assert_same(kernel.run(p[5:]), out[5:])


@pytest.mark.parametrize("axis", [-1, 0])
def test_dask(rng, axis):
    da = pytest.importorskip("dask.array")
    lazy = da.from_array(p := samples.noise(rng, "uint8", (9, 8, 3)), (4, 5, 2))
    assert_same(fused(lazy, fk.stack, axis).compute(), expected_of(p, axis))
    assert_same(fk.clamp(lazy, (1, 50, 99)).compute(), np.maximum(p, np.uint8([1, 50, 99])))


def test_dask_broadcasts_stacked_values():
    da = pytest.importorskip("dask.array")
    x = np.uint8([[1, 2, 3], [40, 50, 60]])
    for others in [255], [x[0]]:
        assert_same(fk.stack([da.from_array(x, 2), *others]).compute(), fk.stack([x, *others]))
    bounded = fk.fuse(lambda a, b: fk.clamp(a, (3,), 50) + b)(da.from_array(x[:, :1], 1), da.from_array(x, 1))
    assert bounded.shape == (2, 3) and bounded.compute().tolist() == [[4, 5, 6], [80, 90, 100]]


@pytest.mark.parametrize("shape", [(2, 2), (3, 3), (3, 3, 3)])
def test_in_place_where_a_channel_broadcasts_along_another_axis(shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    expected = x - x[..., 1]
    assert_same(fk.fuse(lambda x: x - x[..., 1])(x, out=x), expected)


def test_results_with_and_without_channels(rng):
    p = samples.noise(rng, "uint8", (5, 3))
    for result, expected in zip(
        fk.fuse(lambda p: (p, p[..., ::-1], p[..., 0]))(p), (p, p[:, ::-1], p[:, 0]), strict=True
    ):
        assert_same(result, expected)
