"""Dask arrays give the bits of NumPy arrays, lazily."""

import os
from unittest import mock

import numpy as np
import pytest

import fastk as fk
from tests import samples
from tests.catalogue import codes
from tests.layouts import assert_same
from tests.test_fusion import blend

da = pytest.importorskip("dask.array")
SHAPE = (21, 50)


def both(function, *arrays):
    """`function` on arrays with differing chunks equals it on the arrays themselves."""
    lazy = [da.from_array(x, [(8, 13), (5, 50), (21, 7)][at][-x.ndim :]) for at, x in enumerate(arrays)]
    results = function(*lazy), function(*arrays)
    for actual, expected in zip(*[each if isinstance(each, tuple) else (each,) for each in results], strict=True):
        assert isinstance(actual, da.Array) or isinstance(actual.data, da.Array)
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


@pytest.mark.parametrize("granularity", [{}, {"axis": 0}, {"axis": 1}, {"axis": 1, "block_size": 8}])
def test_quantization(rng, granularity):
    x = samples.noise(rng, "float32", SHAPE)
    q = fk.calibrate(x, np.int8, **granularity)
    assert fk.calibrate(da.from_array(x, (8, 13)), np.int8, **granularity) == q
    both(lambda x: fk.quantize(x, q, np.int8), x)
    both(fk.fuse(lambda x: fk.dequantize(fk.clamp(fk.quantize(x * 2, q, np.int8), 0, 6))), x)
    t = fk.quantize(x, q, np.int8).data
    both(lambda a, b: fk.add(fk.QTensor(a, q), fk.QTensor(b, q), quantization=q), t, t[::-1])
    both(lambda a: (*fk.minmax(fk.QTensor(a, q), 1), fk.argmax(fk.QTensor(a, q))), t)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64"])
@pytest.mark.parametrize("axis", [None, 0, -1])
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
    both(lambda x: (*fk.sort(x, axis), *fk.topk(x, 3, axis)), x)


def test_nothing_is_computed_early_and_errors_come_at_once():
    def explode(block):
        raise AssertionError("computed")

    x = da.ones(SHAPE, chunks=8).map_blocks(explode, meta=np.empty((0, 0)))
    assert fk.argmax(fk.exp(x), 0).shape == (50,)
    for call in (
        lambda: fk.add(x, np.ones(3)),
        lambda: fk.abs(x, out=np.empty(SHAPE)),
        lambda: fk.abs(np.ones(SHAPE), out=x),
        lambda: fk.abs(x[x > 0]),
    ):
        with pytest.raises(fk.ValidationError):
            call()


def threads_in_use():
    from fastk.runtime import threads

    return threads._driver is not None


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
