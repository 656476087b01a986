"""Dask arrays give the bits of NumPy arrays, lazily."""

import os
from unittest import mock

import numpy as np
import pytest

import fastk as fk
from tests import processes, samples
from tests.allocations import peak_bytes
from tests.catalogue import codes
from tests.layouts import assert_same
from tests.ops.test_fusion import blend

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
SHAPE = (21, 50)
GRANULARITIES = [{}, {"axis": 0}, {"axis": 1}, {"axis": 1, "block_size": 8}]


def both(function, *arrays):
    """`function` on arrays with differing chunks equals it on the arrays themselves."""
    lazy = [da.from_array(x, [(8, 13), (5, 50), (21, 7)][at][-x.ndim :]) for at, x in enumerate(arrays)]
    results = function(*lazy), function(*arrays)
    for actual, expected in zip(*[each if isinstance(each, tuple) else (each,) for each in results], strict=True):
        assert isinstance(actual, da.Array) or isinstance(actual.data, da.Array)
        assert codes(expected).dtype == getattr(actual, "data", actual).dtype
        assert getattr(actual, "quantization", None) == getattr(expected, "quantization", None)
        assert_same(np.asarray(codes(actual.compute())), codes(expected))


def test_elementwise_and_fused(rng):
    a, b, c = samples.noise(rng, "uint8", (3, *SHAPE))
    both(lambda a, row: fk.mul(a, row, scale=1 / 255), a, b[0])
    both(lambda a: fk.sub(b[:, :1], a, dtype=np.int16), a)
    both(blend, a, b, c)
    both(fk.fuse(lambda a, row: (a * row, row + 1)), a, b[0])
    both(lambda a: fk.max(fk.sigmoid(fk.cast(a, fk.posit(16))), 0), a)
    both(lambda a: fk.cast(fk.lut(a, np.arange(256.0)), "bf16"), a)


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_calibrate(rng, granularity):
    x = samples.noise(rng, "float32", SHAPE)
    assert fk.calibrate(da.from_array(x, (8, 13)), np.int8, **granularity) == fk.calibrate(x, np.int8, **granularity)


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.sampled(2)
def test_quantization(rng, granularity):
    x = samples.noise(rng, "float32", SHAPE)
    q = fk.calibrate(x, np.int8, **granularity)
    both(lambda x: fk.quantize(x, q, np.int8), x)
    both(fk.fuse(lambda x: fk.dequantize(fk.clamp(fk.quantize(x * 2, q, np.int8), 0, 6))), x)
    t = fk.quantize(x, q, np.int8).data
    both(lambda a, b: fk.add(fk.QTensor(a, q), fk.QTensor(b, q), quantization=q), t, t[::-1])
    both(lambda a: (*fk.minmax(fk.QTensor(a, q), 1), fk.argmax(fk.QTensor(a, q))), t)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64"])
@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.sampled(4)
def test_order(rng, dtype, axis):
    x = rng.choice(samples.edges(dtype), SHAPE)
    both(
        lambda x: (
            fk.min(x, axis),
            fk.max(x, axis, keepdims=True),
            fk.argmin(x, axis),
            fk.argmax(x, axis, keepdims=True),
        ),
        x,
    )


@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64"])
@pytest.mark.parametrize("axis", [None, 0, -1], ids=["flat", "first", "last"])
def test_sorting(rng, dtype, axis):
    both(lambda x: (*fk.sort(x, axis), *fk.topk(x, 3, axis)), rng.choice(samples.edges(dtype), SHAPE))


@pytest.mark.parametrize("shapes", [((40, 1), (40, 9)), ((40, 9), (40, 9)), ((40, 9), (9,))])
def test_chunks_do_not_change_a_convention(shapes):
    a, b = np.full(shapes[0], 77, np.uint8), np.resize(np.arange(256, dtype=np.uint8), shapes[1])

    def added(a, b):
        a, b = fk.QTensor(a, fk.QuantizationInfo(0.05, 128)), fk.QTensor(b, fk.QuantizationInfo(0.03, 121))
        return fk.add(a, b, quantization=fk.QuantizationInfo(0.1, 139), convention="onnxruntime").data

    assert_same(added(da.from_array(a, 1), da.from_array(b, 1)).compute(scheduler="sync"), added(a, b))


def test_results_computed_together():
    x = np.arange(12, dtype=np.uint8).reshape(3, 4)

    def results(x):
        t = fk.QTensor(x, fk.QuantizationInfo(0.5))
        return fk.add(x, 1), fk.add(x, 2), *fk.minmax(x), *fk.minmax(t, 0), *fk.sort(t), fk.argmin(x), fk.argmax(x)

    lazy = results(da.from_array(x, 2))
    for computed in dask.compute(*lazy), dask.compute(*dask.persist(*lazy)), [x.persist().compute() for x in lazy]:
        for actual, expected in zip(computed, results(x), strict=True):
            assert_same(np.asarray(actual), np.asarray(expected))


def test_nothing_is_computed_early_and_errors_come_at_once():
    def explode(block):
        raise AssertionError("computed")

    x = da.ones(SHAPE, chunks=8).map_blocks(explode, meta=np.empty((0, 0)))
    assert fk.argmax(fk.exp(x), 0).shape == (50,)
    assert fk.fuse(lambda x: (x > 0) & (x < x.shape[0]))(x).shape == SHAPE
    for call in (
        lambda: fk.add(x, np.ones(3)),
        lambda: fk.abs(x, out=np.empty(SHAPE)),
        lambda: fk.abs(np.ones(SHAPE), out=x),
        lambda: fk.abs(x[x > 0]),
        lambda: fk.abs(da.ma.masked_array(x)),
    ):
        with pytest.raises(fk.ValidationError):
            call()


@pytest.mark.parametrize("k", [0, 1, 4, 50])
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.sampled(3)
def test_topk_across_many_chunks(rng, k, largest):
    x = rng.choice(np.float32([-0.0, 0, 1, 2, np.nan]), (3, 50))
    lazy = da.from_array(x, (2, (0, *[2] * 20, 0, 7, 3)))
    for convert in lambda x: x, lambda x: fk.cast(x, "bfloat16"), lambda x: fk.cast(x, fk.posit(8)):
        results = dask.compute(*fk.topk(convert(lazy), k, largest=largest))
        for actual, expected in zip(results, fk.topk(convert(x), k, largest=largest), strict=True):
            assert_same(codes(actual), codes(expected))


def test_topk_holds_only_a_few_chunks():
    x = da.arange(2**22, dtype=np.float64, chunks=2**16)  # 32 MiB
    values, indices = dask.compute(*fk.topk(x, 5), scheduler="sync")
    assert values.tolist() == indices.tolist() == list(range(2**22 - 1, 2**22 - 6, -1))
    assert peak_bytes(lambda: dask.compute(*fk.topk(x, 5), scheduler="sync"), 2) < 8 << 20


def test_packed_tensors_stand_for_their_values(rng):
    x = rng.standard_normal((4, 64), np.float32)
    t, values = fk.quantize(da.from_array(x, (2, 32)), "mxfp4"), np.asarray(fk.quantize(x, "mxfp4"))
    assert_same(fk.topk(t, 3)[1].compute(), fk.topk(values, 3)[1])
    assert_same(fk.histogram(t, 4, (-2, 2)).compute(), np.histogram(values, 4, (-2, 2))[0])
    assert fk.calibrate(t) == fk.calibrate(values)
    assert_same(fk.fuse(lambda t: t / t.shape[-1])(t).compute(), values / 64)


def test_an_operand_in_memory_is_read_at_once():
    other = np.ones(4)
    result = fk.add(da.zeros(4, chunks=2), other)
    other[:] = 5
    assert result.compute().tolist() == [1] * 4


def test_tokens_are_deterministic_and_tell_tensors_apart():
    thirds = fk.register_format("dask_thirds", 8, lambda bits: bits / 3, lambda x: int(3 * x))
    x = da.arange(20.0, chunks=7)

    def results():
        t = fk.cast(x, thirds)
        return t, fk.max(t), fk.argmax(t), *fk.sort(t), *fk.topk(t, 2), fk.lut(codes(t), np.arange(256))

    with dask.config.set({"tokenize.ensure-deterministic": True}):
        assert list(map(dask.base.tokenize, results())) == list(map(dask.base.tokenize, results()))
        assert np.asarray(results()[0]).tolist() == list(range(20))
        ones = np.ones(2000, np.uint8)
        other = np.where(np.arange(2000) == 1000, 2, ones)
        pairs = (ones, ones), (other, ones), (ones, other)
        assert len({dask.base.tokenize(fk.QTensor(a, fk.QuantizationInfo(b, axis=0))) for a, b in pairs}) == 3


@pytest.mark.full
def test_with_query_planning():
    selected = "not (planning or cluster or flat or early)"  # The last two need reshape and masks, which it lacks.
    processes.python("-m", "pytest", "-q", __file__, "-k", selected, DASK_ARRAY__QUERY_PLANNING="True")


def threads_in_use():
    from fastk.runtime import threads

    return bool(threads._team.words[threads._DRIVER])


@pytest.mark.full
@mock.patch.dict(os.environ, NUMBA_NUM_THREADS="2")  # It also undoes the limits that Dask sets here.
def test_a_cluster_and_more_data_than_its_memory():
    from distributed import Client, LocalCluster

    halves = fk.register_format("cluster_halves", 8, lambda bits: bits / 2, lambda x: int(min(2 * x, 255)))
    scaled = fk.fuse(lambda x: fk.cast(fk.mul(x, 2**-26, dtype=np.float32), halves))
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "memory_limit": "600MB",
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        x = da.arange(2**29, dtype=np.int64, chunks=2**22)  # 4 GiB
        result = scaled(x)
        largest, first = client.compute([fk.max(result), fk.argmax(result)], sync=True)
        assert (float(largest), first) == (8, 2**29 - 16)
        assert not any(client.run(threads_in_use).values())

        kernel = scaled.kernel()
        kernel.configure(fk.TensorInfo(1, "int64"))
        assert client.submit(lambda k, f: (float(k.run([2**27])), float(f([2**26]))), kernel, scaled).result() == (2, 1)
