"""Pixels and samples: fused formulas beside the fastest other way to about the same result."""

import math

import cv2
import numba
import numpy as np
import pytest

import fastk as fk
from bench import comparisons, timing

MATRIX = np.array([[1.66, -0.52, -0.14], [-0.21, 1.48, -0.27], [0.03, -0.55, 1.52]])
(RR, RG, RB), (GR, GG, GB), (BR, BG, BB) = MATRIX.tolist()
TONE = np.uint8(255 * np.linspace(0, 1, 4096) ** 0.45)
GAIN = 10 ** (-3 / 20)


def gray(p):
    return 0.299 * p[..., 0] + 0.587 * p[..., 1] + 0.114 * p[..., 2]


def colour_matrix(p):
    r, g, b = p[..., 0], p[..., 1], p[..., 2]
    return fk.stack([RR * r + RG * g + RB * b, GR * r + GG * g + GB * b, BR * r + BG * g + BB * b])


def to_ycrcb(p):
    y = gray(p)
    return fk.stack([y, (p[..., 0] - y) * 0.713 + 128, (p[..., 2] - y) * 0.564 + 128])


def premultiplied(p):
    alpha = p[..., 3]
    return fk.stack([p[..., 0] * alpha / 255, p[..., 1] * alpha / 255, p[..., 2] * alpha / 255, alpha])


def complex_q15(a, b):
    (ar, ai), (br, bi) = (a[..., 0], a[..., 1]), (b[..., 0], b[..., 1])
    return fk.stack([(ar * br - ai * bi) >> 15, (ar * bi + ai * br) >> 15])


def complex_q15_loop(a, b, out):
    for at in numba.prange(len(out) // 2):
        ar, ai, br, bi = a[2 * at], a[2 * at + 1], b[2 * at], b[2 * at + 1]
        out[2 * at] = min(max(ar * br - ai * bi >> 15, -32768), 32767)
        out[2 * at + 1] = min(max(ar * bi + ai * br >> 15, -32768), 32767)


def lookup_loop(a, table, out):
    for at in numba.prange(len(out)):
        out[at] = table[min(a[at], 4095)]


U8, RGB, RGBA, PAIRS = (np.uint8, 256, ()), (np.uint8, 256, (3,)), (np.uint8, 256, (4,)), (np.int16, 1 << 15, (2,))
#: The body, the type, range and channels of each source, the peers, and the target.
WORK = {
    "RGB to gray": (gray, [RGB], {"opencv": "cv2.cvtColor(a, cv2.COLOR_RGB2GRAY, out)"}, 2),
    "3 x 3 colour matrix": (colour_matrix, [RGB], {"opencv": "cv2.transform(a, matrix, out)"}, 2),
    "RGB to YCrCb": (to_ycrcb, [RGB], {"opencv": "cv2.cvtColor(a, cv2.COLOR_RGB2YCrCb, out)"}, 2),
    "Premultiplied alpha": (premultiplied, [RGBA], {"opencv": "cv2.cvtColor(a, cv2.COLOR_RGBA2mRGBA, out)"}, 2),
    "Weighted sum of two images": (
        lambda a, b: a * 0.7 + b * 0.3,
        [U8, U8],
        {"opencv": "cv2.addWeighted(a, 0.7, b, 0.3, 0, out)"},
        2,
    ),
    "The same, with weights of many digits": (
        lambda a, b: a / math.pi + b / math.e,
        [U8, U8],
        {"opencv": "cv2.addWeighted(a, 1 / math.pi, b, 1 / math.e, 0, out)"},
        2,
    ),
    "Complex Q15 product": (
        complex_q15,
        [PAIRS, PAIRS],
        {"numba": "product(a.ravel(), b.ravel(), out.ravel()); out"},
        1.5,
    ),
    "12-bit look-up": (
        lambda a: fk.lut(a, TONE),
        [(np.uint16, 4096, ())],
        {"numba": "lookup(a.ravel(), tone, out.ravel()); out"},
        1,
    ),
    "Q31 gain in dB": (lambda a: a * GAIN, [(np.int32, 1 << 31, ())], {"opencv": "cv2.multiply(a, gain, out)"}, 1),
}
LOOPS = {
    parallel: {
        "product": numba.njit(complex_q15_loop, parallel=parallel),
        "lookup": numba.njit(lookup_loop, parallel=parallel),
    }
    for parallel in (False, True)
}


@comparisons.each_thread_count
@comparisons.each_size
@pytest.mark.parametrize("description", WORK)
def test_formula(description, size, threads, pytestconfig, results):
    body, sources, theirs, target = WORK[description]
    rng, fused = np.random.default_rng(pytestconfig.option.seed), fk.fuse(body)
    arrays = [
        rng.integers(-limit * (np.dtype(dtype).kind == "i"), limit, comparisons.SHAPES[size] + channels, dtype)
        for dtype, limit, channels in sources
    ]
    fk.set_num_threads(threads)
    expected, labels = fused(*arrays), "ab"[: len(arrays)]
    names = dict(
        zip(labels, arrays, strict=True), out=expected.copy(), fused=fused, matrix=MATRIX, tone=TONE, gain=GAIN
    )
    names |= {"cv2": cv2, "math": math, **LOOPS[threads > 1]}
    ours = timing.Contender("fused", "fastk", f"fused({', '.join(labels)}, out=out)", names)
    rivals = [timing.Contender(name, name, code, names) for name, code in theirs.items()]
    for contender in ours, *rivals:
        np.testing.assert_allclose(contender.result(), expected, 0, 1.5, err_msg=contender.name)
    comparisons.record(
        results, "formulas", description, comparisons.column(size, threads), ours, rivals, target, threads
    )
