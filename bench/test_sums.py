"""Sums, normalization and calibration beside the fastest peer, whose sums are not exact."""

import math
import warnings

import cv2  # noqa: F401 (the timed code uses it)
import ml_dtypes
import numkong  # noqa: F401
import numpy as np
import pytest
import torch

import fastk as fk
from bench import comparisons, peers, timing


@fk.fuse
def squared_error(a, b):
    return fk.sum((a - b) * (a - b))


@fk.fuse
def quantization_error(x, t):
    error = fk.dequantize(t) - x
    return fk.sum(error * error)


def observed(x):
    with warnings.catch_warnings(action="ignore"):
        observer = torch.ao.quantization.HistogramObserver()
    observer(x)
    return observer.calculate_qparams()


#: fastk's code, each peer's, and the target. A name that starts with `t` is the torch tensor of the rest.
WORK = {
    "sum of uint8": ("fk.sum(a)", {"opencv": "cv2.sumElems(a)", "numkong": "numkong.sum(a)"}, 1),
    "sum of bfloat16": ("fk.sum(b16)", {"torch": "tb16.sum()", "jax": "b16.sum(dtype='float32')"}, 1),
    "sum of float32": ("fk.sum(x)", {"torch": "tx.sum()", "numkong": "numkong.sum(x)", "opencv": "cv2.sumElems(x)"}, 1),
    "sum of float32 along rows": ("fk.sum(x, 1)", {"torch": "tx.sum(1)", "jax": "x.sum(1)"}, 1),
    "sum of float32 across rows": ("fk.sum(x, 0)", {"torch": "tx.sum(0)"}, 0.8),
    "sum of float64": ("fk.sum(d)", {"torch": "td.sum()"}, 0.6),
    "dot of float32, rounded from float64 by the peer": ("fk.dot(x1, y1)", {"numkong": "numkong.dot(x1, y1)"}, 1),
    "squared error of two images": (
        "squared_error(a, b)",
        {"opencv": "cv2.norm(a, b, cv2.NORM_L2SQR)", "numkong": "numkong.sqeuclidean(a1, b1)"},
        1,
    ),
    "softmax": ("fk.softmax(x, out=out)", {"torch": "tx.softmax(-1)", "jax": "jax.nn.softmax(x)"}, 2),
    "softmax of 8-bit codes": (
        "fk.softmax(q, out=out)",
        {"torch": "tcodes.sub(128.0).mul_(0.03).softmax(-1)", "jax": "jax.nn.softmax((codes - 128.0) * 0.03)"},
        2,
    ),
    "layer norm": (
        "fk.layer_norm(x, w, w, out=out)",
        {"torch": "torch.layer_norm(tx, tw.shape, tw, tw)", "jax": "jax.nn.standardize(x) * w + w"},
        1.5,
    ),
    "RMS norm": (
        "fk.rms_norm(x, w, out=out)",
        {
            "torch": "torch.rms_norm(tx, tw.shape, tw)",
            "jax": "x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w",
        },
        1.5,
    ),
    "float32 histogram": ("fk.histogram(x, 256, (-3, 3))", {"torch": "torch.histc(tx, 256, -3, 3)"}, 4),
    '`"mse"` calibration': ("fk.calibrate(x, method='mse')", {"torch": "observed(tx)"}, 4),
    "error of a quantized tensor, fused": (
        "quantization_error(x, q)",
        {
            "torch": "torch.nn.functional.mse_loss(tcodes.sub(128.0).mul_(0.03), tx)",
            "jax": "(((codes - 128.0) * 0.03 - x) ** 2).sum()",
        },
        4,
    ),
}


@comparisons.each_thread_count
@comparisons.each_size
@pytest.mark.parametrize("description", WORK)
def test_sum(description, size, threads, pytestconfig, results):
    rng, shape = np.random.default_rng(pytestconfig.option.seed), comparisons.SHAPES[size]
    (x, y), (a, b) = rng.standard_normal((2, *shape), np.float32), rng.integers(0, 256, (2, *shape), np.uint8)
    q = fk.quantize(x, fk.QuantizationInfo(0.03, 128))
    arrays = {"x": x, "d": rng.standard_normal(shape), "b16": x.astype(ml_dtypes.bfloat16), "w": y[0], "codes": q.data}
    names = arrays | {f"t{name}": fk.to_torch(array) for name, array in arrays.items()} | globals()
    names |= {
        "a": a,
        "b": b,
        "a1": a.ravel(),
        "b1": b.ravel(),
        "x1": x.ravel(),
        "y1": y.ravel(),
        "q": q,
        "out": y.copy(),
    }
    code, theirs, target = WORK[description]
    rivals = [
        peers.jitted(text, arrays, threads) if name == "jax" else timing.Contender(name, name, text, names)
        for name, text in theirs.items()
    ]
    ours, column = timing.Contender("fastk", "fastk", code, names), comparisons.column(size, threads)
    comparisons.record(results, "sums", description, column, ours, rivals, target, threads)


def _cancelling(rng, shape):
    half = rng.standard_normal((shape[0], shape[1] // 2))
    return np.hstack([half, -half, np.full((shape[0], 1), 1e-200)])


def _ties(rng, shape):
    rows = np.zeros(shape)
    rows[:, :3] = 1, 2.0**-53, 2.0**-300
    return rows


def _centred(rng, shape):
    rows = rng.standard_normal(shape)
    return rows - rows.mean(1, keepdims=True)


HARD = {
    "noise less its mean": _centred,
    "heavy cancellation": _cancelling,
    "a tie in every row, but for a hair": _ties,
    "huge beside tiny": lambda rng, shape: _cancelling(rng, shape) * np.resize([1e150, 1e-150], shape[1] // 2 * 2 + 1),
}


@pytest.mark.parametrize("length", [9, 101, 1_000_001])
@pytest.mark.parametrize("description", HARD)
def test_data_that_defeats_the_estimate(description, length, pytestconfig, results):
    """`math.fsum` gets Python lists, on which it is fastest."""
    x = HARD[description](np.random.default_rng(pytestconfig.option.seed), (max(100_000 // length, 1), length))
    names = {"fk": fk, "x": x, "rows": x.tolist(), "fsum": math.fsum}
    ours = timing.Contender("fastk", "fastk", "fk.sum(x, 1)", names)
    rival = timing.Contender("math.fsum", "python", "[fsum(row) for row in rows]", names)
    assert ours.result().tolist() == rival.result()
    comparisons.record(results, "hard_sums", description, f"float64 rows of {length:,}", ours, [rival], 1)
