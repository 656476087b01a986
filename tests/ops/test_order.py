"""Reductions, sort and topk against NumPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from tests import samples
from tests.layouts import LAYOUTS, assert_padding_untouched, assert_same, guarded, place
from tests.reference import quantized

REDUCTIONS = ("min", "max", "argmin", "argmax")
TYPES = [
    "uint8",
    "int8",
    "int16",
    "uint16",
    "int32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
    "bool",
    ml_dtypes.int4,
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
]


def drawn(rng, dtype, shape, pattern="random"):
    base = {"bool": "uint8", "bfloat16": "float32", "float8_e4m3fn": "float16"}.get(np.dtype(dtype).name, dtype)
    x = samples.noise(rng, base, shape)
    if pattern == "tied":
        x = rng.choice(samples.edges(base), shape)
    elif pattern == "constant":
        x[...] = x.flat[0]
    elif pattern != "random":
        x = np.sort(x.astype(np.float64) if x.dtype.kind == "V" else x, None)[
            :: 1 if pattern == "ascending" else -1
        ].reshape(shape)
    with np.errstate(all="ignore"):
        return (x & 1 if dtype == "bool" else x).astype(dtype)


def comparable(x):
    return x.astype(np.float32) if x.dtype.type.__module__ == "ml_dtypes" else x


def reduced(name, x, axis=None, keepdims=False):
    axes = range(x.ndim) if axis is None else sorted(np.atleast_1d(axis).astype(int) % x.ndim)
    kept = [n for at, n in enumerate(x.shape) if at not in axes]
    rows = np.moveaxis(comparable(x), axes, range(-len(axes), 0)).reshape(*kept, -1)
    result = np.asarray(getattr(rows, name)(-1))
    if not name.startswith("arg"):
        if rows.dtype.kind == "f":  # -0 is below +0.
            has_own = ((rows == 0) & (np.signbit(rows) == (name == "min"))).any(-1)
            result = np.where(result == 0, np.where(has_own == (name == "min"), -0.0, 0.0), result)
        result = result.astype(x.dtype)
    return result.reshape([1 if at in axes else n for at, n in enumerate(x.shape)]) if keepdims else result


def check_reductions(x, axis, names=REDUCTIONS):
    for name in names:
        assert_same(getattr(fk, name)(x, axis), reduced(name, x, axis), f"{name} {x.shape} {axis}")


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.sampled(6)
def test_reductions_of_every_type(rng, dtype):
    for pattern, axis in itertools.product(("random", "tied", "constant", "ascending"), (None, 0, 1)):
        x = drawn(rng, dtype, (70, 131), pattern)
        check_reductions(x, axis)
        for result, name in zip(fk.minmax(x, axis, keepdims=True), ("min", "max"), strict=True):
            assert_same(result, reduced(name, x, axis, True))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.sampled(12)
def test_reductions_in_every_layout(rng, layout, dtype):
    for shape, axis in itertools.product([(6, 35, 70), (21, 300, 3)], [None, 0, 1, 2, (0, 1), (0, 2), (2, 1)]):
        check_reductions(place(drawn(rng, dtype, shape), layout), axis, ("min", "argmax"))


@pytest.mark.parametrize(
    "shape", [(1_000_003,), (1021, 1031), (300_001, 3), (3, 300_001), (5, 40_001, 7), (70_001, 20), (2, 3, 70_000)]
)
@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.sampled(6)
def test_large_reductions_at_any_thread_count(rng, threads, shape, dtype):
    x = drawn(rng, dtype, shape)
    for axis in None, *range(len(shape)):
        expected = {name: reduced(name, x, axis) for name in ("max", "argmin")}
        for count, name in itertools.product((1, 2, 7), expected):
            threads(count)
            assert_same(getattr(fk, name)(x, axis), expected[name], f"{name} {axis} {count}")


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_an_extreme_at_every_position(dtype):
    for length, edge in itertools.product((1, 2, 5, 31, 64, 65, 130), ("start", "end")):
        x = guarded(np.ones(length, dtype), edge)
        for at in range(length):
            x[at] = 2
            assert (fk.argmax(x), fk.max(x)) == (at, 2)
            x[at] = 1
    x = np.zeros(20_000, dtype)[3:]
    for at in range(len(x) - 1, 0, -397):
        x[at] = 2
        assert fk.argmax(x) == at


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
@pytest.mark.parametrize("step", [1, 2])
def test_the_first_of_two_extremes_in_a_long_row(rng, dtype, step):
    """Around the ends of the row, and of the groups and chunks in which it is searched."""
    for offset, length in itertools.product((0, 1, 13), (700, 2111, 33_000)):
        x = np.zeros(step * length + offset, dtype)[offset::step]
        for first in {
            *range(70),
            *range(length - 70, length),
            *range(16_100, min(16_200, length)),
            *rng.choice(length, 50),
        }:
            x[[first, min(first + rng.integers(1, 300), length - 1)]] = 2
            assert fk.argmax(x) == first
            x[:] = 0


@pytest.mark.parametrize("dtype", ["uint8", "float32", ml_dtypes.float8_e4m3fn])
def test_reducing_across_any_number_of_rows(rng, dtype):
    for rows in range(1, 14):
        check_reductions(guarded(drawn(rng, dtype, (rows, 150), "tied"), "end"), 0)


def test_broadcast_and_degenerate_shapes(rng):
    x = np.broadcast_to(drawn(rng, "int16", (1, 40, 1)), (9, 40, 70))
    for axis in None, 0, 1, 2, (0, 2):
        check_reductions(x, axis)
    assert_same(fk.max(np.array(5, np.uint8), 0), np.array(5, np.uint8))
    assert_same(fk.argmin(np.array(2, np.float32)), np.array(0))
    assert_same(fk.min(x, ()), np.array(x))
    assert fk.min(np.zeros((0, 3)), axis=1).shape == (0,)


@pytest.mark.parametrize("dtype", ["int8", "int32", ml_dtypes.int4])
@pytest.mark.parametrize(("q_axis", "block_size"), [(None, None), (0, None), (2, None), (1, 8), (2, 32)])
@pytest.mark.sampled(4)
def test_quantized_reductions(rng, dtype, q_axis, block_size):
    codes = drawn(rng, dtype, (5, 300, 70))
    q = samples.parameters(rng, dtype, codes.shape, q_axis, block_size)
    t = fk.QTensor(codes, fk.QuantizationInfo(*q))
    for axis in None, (0,), (2,), (0, 1):
        is_real = block_size or (q_axis is not None and (axis is None or q_axis in axis))
        result = fk.max(t, axis)
        assert isinstance(result, np.ndarray if is_real else fk.QTensor)
        assert_same(np.asarray(result), reduced("max", quantized.dequantize(codes, q), axis))
        assert_same(fk.argmin(t, axis), reduced("argmin", np.asarray(t) if is_real else codes, axis))


def test_reducing_into_out(rng):
    codes, q, qo = drawn(rng, "uint8", (40, 70)), (0.5, 100), (0.7, -20)
    t = fk.QTensor(codes, fk.QuantizationInfo(*q))
    out = fk.QTensor(place(np.zeros(70, np.int8), "step2"), fk.QuantizationInfo(*qo))
    assert fk.min(t, 0, out=out) is out
    assert_same(out.data, quantized.requantize(codes.min(0), q, qo, "int8"))
    assert_padding_untouched(out.data)
    assert_same(fk.max(codes, out=np.empty((), np.int32)), np.array(codes.max(), np.int32))
    expected = codes.max(0)
    assert_same(fk.max(codes, 0, out=codes[5]), expected)


def sorted_order(x, axis, descending):
    keys = comparable(x)
    return (keys if not descending else -keys if keys.dtype.kind == "f" else ~keys).argsort(axis, kind="stable")


def check_sort(x, axis=-1, ks=()):
    for descending in False, True:
        order = sorted_order(x, axis, descending)
        results = {None: fk.sort(x, axis, descending=descending)} | {
            k: fk.topk(x, k, axis, largest=descending) for k in ks
        }
        for k, (values, indices) in results.items():
            expected = order.take(range(order.shape[axis])[:k], axis)
            assert_same(indices, expected, f"{x.shape} {k} {descending}")
            assert_same(values, np.take_along_axis(x, expected, axis))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("pattern", ["random", "tied", "constant", "ascending", "descending"])
@pytest.mark.sampled(16)
def test_sort_and_topk(rng, dtype, pattern):
    for length in 1, 8, 13, 32, 33, 64, 100, 128, 256, 300, 4095, 5001:
        check_sort(drawn(rng, dtype, (3, length), pattern), ks={0, 1, min(5, length), length // 3, length - 1, length})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["int8", "uint16", "float32"])
@pytest.mark.sampled(14)
def test_sort_in_every_layout(rng, layout, dtype):
    for axis in range(3):
        check_sort(place(drawn(rng, dtype, (5, 40, 150)), layout), axis, [3])


@pytest.mark.parametrize("varying", [0, 0xFF, 0xFF00FF00, 0xFF << 48, 0x8000_00FF_0000_0001])
def test_sorting_keys_that_share_some_bytes(rng, varying):
    check_sort((drawn(rng, "uint64", (2, 700)) & varying | 0x0101 << 16).view(np.int64), ks=[300])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", pytest.param("float64", marks=pytest.mark.full)])
@pytest.mark.parametrize("shape", [(1, 300_007), (3, 70_001), (20_001, 9)])
def test_large_sorts(rng, threads, dtype, shape):
    x = guarded(drawn(rng, dtype, shape), "end")
    for count in 1, 3:
        threads(count)
        check_sort(x, ks=[4, shape[1] // 2])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
@pytest.mark.parametrize("length", [9, 300])
def test_a_sort_kernel_in_place(rng, dtype, length):
    x, indices = drawn(rng, dtype, (3, length)), np.empty((3, length), np.int64)
    values, order = fk.sort(x)
    kernel = fk.CpuSortKernel()
    kernel.configure(fk.TensorInfo.of(x))
    with pytest.raises(fk.ValidationError, match="overlaps"):
        kernel.run_op(fk.TensorPack(x, dst=(x, indices)), kernel.window)
    kernel.run(x, x, indices)
    assert_same(x, values)
    assert_same(indices, order)


def test_sort_of_quantized_and_degenerate_tensors(rng):
    codes = drawn(rng, "int8", (4, 50))
    t = fk.QTensor(codes, fk.QuantizationInfo([1, 2, 3, 4], axis=0))
    values, _ = fk.topk(t, 50, largest=False)
    assert values.quantization == t.quantization
    assert_same(values.data, np.sort(codes))
    assert_same(fk.sort(codes, None)[0], np.sort(codes, None))
    assert [each.tolist() for each in fk.sort(np.array(7, np.uint8))] == [7, 0]
    assert [each.shape for each in fk.sort(np.zeros((3, 0), np.uint8))] == [(3, 0)] * 2

    source, other = fk.QuantizationInfo(0.5), fk.QuantizationInfo(2, 100)
    kernel = fk.CpuSortKernel()
    kernel.configure(fk.TensorInfo((4, 50), "int8", source), (fk.TensorInfo((4, 50), "uint8", other), None))
    assert_same(kernel.run(codes)[0].data, quantized.requantize(np.sort(codes), (0.5,), (2, 100), "uint8"))


@pytest.mark.parametrize("scheme", ["int4", pytest.param("nf4", marks=pytest.mark.full)])
def test_a_packed_tensor_is_sorted_by_its_values(rng, scheme):
    t = fk.quantize(rng.standard_normal((3, 300), np.float32), scheme)
    values = np.asarray(t)
    for axis in -1, 0, None:
        order = (-values).argsort(axis, kind="stable")
        for actual in (
            fk.sort(t, axis, descending=True),
            fk.topk(t, values.size if axis is None else t.shape[axis], axis),
        ):
            assert_same(actual[0], np.take_along_axis(values, order, axis))
            assert_same(actual[1], order)


@pytest.mark.full
@pytest.mark.parametrize("pattern", ["random", "tied", "constant", "ascending"])
def test_against_torch(rng, pattern):
    t = fk.QTensor(drawn(rng, "uint8", (30, 500), pattern), fk.QuantizationInfo(0.1, 7))
    theirs = fk.to_torch(t)
    assert fk.max(t).data == theirs.max().int_repr().item()
    assert_same(fk.argmin(t, 1), theirs.min(1).indices.numpy())
    assert_same(fk.topk(t, 9)[0].data, theirs.topk(9).values.int_repr().numpy())
    for descending in False, True:
        assert_same(
            fk.sort(t, descending=descending)[1], theirs.sort(descending=descending, stable=True).indices.numpy()
        )
