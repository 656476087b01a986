"""Quantized matrices by vectors, beside ggml, onnxruntime and NumKong."""

import functools

import numkong
import numpy as np
import pytest

import fastk as fk
from bench import comparisons, product_peers, timing

#: NumKong is several times slower where the rows are no multiple of its tile.
WIDTH, DISTINCT_ROWS, ROUNDS = 4096, 1024, 5
#: How often the rows are repeated. In 4 bits, the first size lies in the cache and the second does not.
SIZES = {"4M": 1, "100M": 24}
each_size = pytest.mark.parametrize("size", SIZES)


@functools.cache
def normal(rows):
    return np.random.default_rng(rows).standard_normal((rows, WIDTH), np.float32)


def matrix(scheme, size):
    return fk.quantize(normal(DISTINCT_ROWS), scheme)[np.tile(np.arange(DISTINCT_ROWS), SIZES[size])]


def record(results, description, size, threads, ours, peer, call, target):
    contenders = (
        timing.Contender("fastk", "fastk", "call()", {"call": ours}),
        timing.Contender(peer, peer, "call()", {"call": call}),
    )
    column = comparisons.column(size, threads)
    comparisons.record(results, "products", description, column, contenders[0], contenders[1:], target, threads, ROUNDS)


def by_codes(w, x):
    out = np.empty((len(x), len(w)), np.float32)
    return lambda: fk.dot(w, fk.quantize(x, "q8_0"), out=out)


@comparisons.each_thread_count
@each_size
@pytest.mark.parametrize("scheme", ["q4_0", "q8_0", "q4_k", "q6_k", "mxfp4", "nvfp4"])
def test_beside_ggml(results, scheme, size, threads):
    x = normal(1)[:, None]
    call = product_peers.with_ggml(scheme, normal(DISTINCT_ROWS), SIZES[size], x, threads)
    record(
        results,
        f"`{scheme}` by a vector in `q8_0`",
        size,
        threads,
        by_codes(matrix(scheme, size), x),
        "ggml",
        call,
        1.5,
    )


@comparisons.each_thread_count
@each_size
@pytest.mark.parametrize(
    ("count", "is_quantized"), [(1, True), (4, True), (32, True), (1, False), (4, False), (32, False)]
)
def test_beside_onnxruntime(results, count, is_quantized, size, threads):
    w, x = matrix("q4_0", size), normal(count)[:, None]
    ours = (
        by_codes(w, x) if is_quantized else functools.partial(fk.dot, w, x, out=np.empty((count, len(w)), np.float32))
    )
    call = product_peers.with_onnxruntime(matrix(fk.Scheme("uint4", 32), size), x, threads, 4 * is_quantized)
    description = f"4 bits by {count} vector{'s' * (count > 1)} in {'8 bits' if is_quantized else 'float32'}"
    record(results, description, size, threads, ours, "onnxruntime", call, 1)


@each_size
@pytest.mark.parametrize("count", [1, 32])
@pytest.mark.parametrize("is_scheme", [False, True])
def test_beside_numkong(results, is_scheme, count, size):
    """NumKong has no threads. It gets the same codes, and applies no scales."""
    w, queries = matrix("int8", size), fk.quantize(normal(count), "int8")
    call = functools.partial(numkong.dots_packed, np.array(queries.data), numkong.dots_pack(np.array(w.data)))
    if not is_scheme:
        w, queries = (
            fk.QTensor(each.data, fk.QuantizationInfo(each.packed.scale[:, 0], axis=0)) for each in (w, queries)
        )
    ours = functools.partial(fk.dot, w, queries[:, None], out=np.empty((count, len(w)), np.float32))
    kind = "the `int8` scheme" if is_scheme else "int8 with a scale for each row"
    record(results, f"{kind} by {count} such vector{'s' * (count > 1)}", size, 1, ours, "NumKong", call, 1)
