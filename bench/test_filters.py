"""Filters, pools and resizing beside OpenCV, Halide and onnxruntime. The recipes are those of docs/filters.md."""

import doctest
import functools
from pathlib import Path

import cv2
import numpy as np
import pytest
from cmsisdsp import arm_fir_decimate_init_q15, arm_fir_decimate_instance_q15, arm_fir_decimate_q15

import fastk as fk
from bench import comparisons, halide_peers, timing
from tests import runtimes

#: Even, since OpenCV's NV12 needs that.
SHAPES = {"64K": (250, 262), "1M": (1020, 1030), "16M": (4002, 4102)}
BINOMIAL = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256
GAUSSIAN = np.outer([2, 7, 14, 18, 14, 7, 2], [2, 7, 14, 18, 14, 7, 2]) / 4096
ANY = np.float32(np.random.default_rng(0).integers(-20, 40, (5, 5)) / 256)
SQUARE = np.ones((3, 3), np.uint8)
MATRIX = np.array([[1.66, -0.52, -0.14], [-0.21, 1.48, -0.27], [0.03, -0.55, 1.52]]) * (2.0, 1, 1.6)
INPUT_CODES = fk.QuantizationInfo(1 / 255, -128)


@functools.cache
def manual():
    """The names that the page's examples define."""
    names, text = {"__name__": "manual"}, (Path(__file__).parent.parent / "docs/filters.md").read_text("utf-8")
    for example in doctest.DocTestParser().get_examples(text.replace("```", "")):
        exec(example.source, names)

    def unsharp(x):
        p = np.pad(x, 2, mode="reflect")
        columns = p[:-4] + 4 * p[1:-3] + 6 * p[2:-2] + 4 * p[3:-1] + p[4:]
        return (
            2 * x
            - (columns[:, :-4] + 4 * columns[:, 1:-3] + 6 * columns[:, 2:-2] + 4 * columns[:, 3:-1] + columns[:, 4:])
            / 256
        )

    edges = names["edges"]
    outlines = fk.fuse(lambda x: fk.where(edges(fk.correlate(x, BINOMIAL)) > 60, 255, 0, dtype=np.uint8))
    return names | {"unsharp": fk.fuse(unsharp), "outlines": outlines, "demosaic": fk.fuse(names["demosaic"])}


def sobel(x, s):
    cv2.spatialGradient(x, s.dx, s.dy)
    return cv2.add(cv2.convertScaleAbs(s.dx, s.a), cv2.convertScaleAbs(s.dy, s.b), s.a)


def develop(raw, s):
    rgb = cv2.transform(cv2.cvtColor(raw, cv2.COLOR_BayerRGGB2RGB, s.wide), MATRIX, s.wide)
    np.take(manual()["TONE"], rgb, mode="clip", out=s.rgb)
    return cv2.addWeighted(s.rgb, 2, cv2.GaussianBlur(s.rgb, (3, 3), 0, s.other), -1, 0, s.other)


def letterbox(rgb, size):
    height, width = (round(extent * size / max(rgb.shape[:2])) for extent in rgb.shape[:2])
    bars = [(size - extent + side) // 2 for extent in (height, width) for side in (0, 1)]
    square = cv2.copyMakeBorder(cv2.resize(rgb, (width, height)), *bars, cv2.BORDER_CONSTANT, value=(114,) * 3)
    return np.bitwise_xor(np.stack(cv2.split(square)), 128).view(np.int8)


class Scratch:
    """The peers' temporaries, which are made before they are timed."""

    def __init__(self, shape):
        self.a, self.b = np.zeros((2, *shape), np.uint8)
        self.dx, self.dy = np.zeros((2, *shape), np.int16)
        self.rgb, self.other = np.zeros((2, *shape, 3), np.uint8)
        self.wide, self.planar = np.zeros((*shape, 3), np.uint16), np.zeros((shape[0] * 3 // 2, shape[1]), np.uint8)


def resizing(source, method, factor, target):
    ours = f"fk.resize({source}, (int(h * {factor}), int(w * {factor})), method={method!r}, out=out)"
    return ours, {"opencv": f"cv2.resize({source}, out.shape[1::-1], out, 0, 0, cv2.INTER_{method.upper()})"}, target


#: fastk's call, those of its peers, and the target.
WORK = {
    "5 x 5 blur": (
        "fk.correlate(x, BINOMIAL, out=out)",
        {"opencv": "cv2.GaussianBlur(x, (5, 5), 0, out)", "halide": "blur"},
        2,
    ),
    "Unsharp mask": (
        "unsharp(x, out=out)",
        {"opencv": "cv2.addWeighted(x, 2, cv2.GaussianBlur(x, (5, 5), 0, s.a), -1, 0, out)", "halide": "unsharp"},
        2,
    ),
    "Sobel edges": ("edges(x, out=out)", {"opencv": "sobel(x, s)", "halide": "edges"}, 2),
    "7 x 7 blur of RGB": (
        "fk.correlate(rgb, GAUSSIAN, out=out)",
        {"opencv": "cv2.GaussianBlur(rgb, (7, 7), 0, out)"},
        2,
    ),
    "Any 5 x 5 weights": ("fk.correlate(x, ANY, out=out)", {"opencv": "cv2.filter2D(x, -1, ANY, out)"}, 2),
    "11 x 11 box": ("fk.correlate(x, box, out=out)", {"opencv": "cv2.blur(x, (11, 11), out)"}, 1.5),
    "3 x 3 erosion": ("erode(x, out=out)", {"opencv": "cv2.erode(x, SQUARE, out)"}, 1),
    "3 x 3 opening": ("opening(x, out=out)", {"opencv": "cv2.morphologyEx(x, cv2.MORPH_OPEN, SQUARE, out)"}, 1),
    "3 x 3 median": ("median(x, out=out)", {"opencv": "cv2.medianBlur(x, 3, out)"}, 1),
    "Demosaicing": ("demosaic(x, out=out)", {"opencv": "cv2.cvtColor(x, cv2.COLOR_BayerRGGB2RGB, out)"}, 1),
    "NV12 to RGB": (
        "from_nv12(x, uv, out=out)",
        {"opencv": "cv2.cvtColorTwoPlane(x, uv, cv2.COLOR_YUV2RGB_NV12, out)"},
        1,
    ),
    "RGB to NV12": ("to_nv12(rgb, out=out)", {"opencv": "cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420, s.planar)[:h]"}, 1),
    "Blur, edges and threshold": (
        "outlines(x, out=out)",
        {"opencv": "cv2.threshold(sobel(cv2.GaussianBlur(x, (5, 5), 0, out), s), 60, 255, cv2.THRESH_BINARY, out)[1]"},
        3,
    ),
    "The same, beside Halide": ("outlines(x, out=out)", {"halide": "outlines"}, 1),
    "Camera pipeline": ("camera(raw, 2.0, 1.6, out=out)", {"opencv": "develop(raw, s)"}, 3),
    "Letterboxed model input": (
        "letterbox(rgb, INPUT_CODES, h * 5 // 8).data",
        {"opencv": "boxed(rgb, h * 5 // 8)"},
        3,
    ),
    "Linear resize of gray to 0.67": resizing("x", "linear", 0.67, 1),
    "Linear resize of gray to 2": resizing("x", "linear", 2, 1),
    "Linear resize of RGB to 0.37": resizing("rgb", "linear", 0.37, 1),
    "Linear resize of RGB to 1.5": resizing("rgb", "linear", 1.5, 1),
    "Resize of gray by area to 0.5": resizing("x", "area", 0.5, 3),
    "Resize of RGB by area to 0.37": resizing("rgb", "area", 0.37, 3),
}


def _first(result):
    return result[0] if isinstance(result, tuple) else result


@comparisons.each_thread_count
@pytest.mark.parametrize("size", SHAPES)
@pytest.mark.parametrize("description", WORK)
def test_filter(description, size, threads, pytestconfig, results):
    (call, theirs, target), (h, w) = WORK[description], SHAPES[size]
    if size == "16M" and threads == 1:
        pytest.skip("the largest pictures are timed on all threads")
    rgb = np.random.default_rng(pytestconfig.option.seed).integers(0, 256, (h, w, 3), np.uint8)
    x, uv, raw = rgb[..., 0].copy(), rgb[::2, ::2, 1:].copy(), np.uint16(rgb[..., 0]) * 16
    names = globals() | manual() | {"x": x, "rgb": rgb, "uv": uv, "raw": raw, "h": h, "w": w, "s": Scratch((h, w))}
    names |= {"boxed": letterbox, "box": np.full((11, 11), 1 / 121), "out": None}
    names["out"] = eval(call, names)
    expected, ours = _first(names["out"]).copy(), timing.Contender("fastk", "fastk", call, names)
    if "halide" in theirs:
        names["scheduled"] = halide_peers.compiled(theirs["halide"], threads > 1)
    rivals = [
        timing.Contender(name, name, "scheduled(x, out); out" if name == "halide" else code, names)
        for name, code in theirs.items()
    ]
    for rival in rivals:  # The peers round after each step, and differ at the edges.
        assert np.mean(abs(rival.result().astype(int) - expected) > 4) < 0.06, rival.name
    column = comparisons.column(size, threads)
    comparisons.record(
        results, "filters", description, column, ours, rivals, 1 if size == "16M" else target, threads, 5
    )


@comparisons.each_thread_count
@comparisons.each_size
@pytest.mark.parametrize(
    ("kind", "window", "target"), [("max", (3, 2, 1), 1.5), ("avg", (2, 2, 0), 3), ("avg", (3, 1, 1), 3)]
)
def test_pool(kind, window, target, size, threads, pytestconfig, results):
    side, q = {"64K": 31, "1M": 127}[size], (0.05, 3)
    x = np.random.default_rng(pytestconfig.option.seed).integers(-128, 128, (side, side + 2, 64), np.int8)
    t, function, (length, step, padding) = fk.QTensor(x, fk.QuantizationInfo(*q)), getattr(fk, f"{kind}_pool"), window
    theirs = runtimes.pool("onnxruntime", kind, x, q, q, *window, threads=threads)
    names = {"t": t, "function": function, "out": function(t, length, step, padding=padding), "run": theirs.run}
    np.testing.assert_allclose(names["out"].data, theirs.result()[0], 0, 1)
    ours = timing.Contender("fastk", "fastk", f"function(t, {length}, {step}, padding={padding}, out=out)", names)
    rivals = [timing.Contender("onnxruntime", "onnxruntime", "run()", names)]
    description = f"`{kind}_pool` of int8, {length} x {length}, step {step}"
    comparisons.record(
        results, "filters", description, comparisons.column(size, threads), ours, rivals, target, threads, 5
    )


@pytest.mark.parametrize("length", [256, 4096, 65536])
def test_decimator(length, pytestconfig, results):
    block = np.random.default_rng(pytestconfig.option.seed).integers(-20000, 20000, length, np.int16)
    taps, state = np.int16(manual()["TAPS"] * 32768), arm_fir_decimate_instance_q15()
    arm_fir_decimate_init_q15(state, len(taps), 2, taps, np.zeros(length + len(taps) - 1, np.int16))
    names = manual() | {"block": block, "history": block[-14:].copy(), "state": state, "fir": arm_fir_decimate_q15}
    names |= {
        "floats": np.float32(np.r_[names["history"], block])[None],
        "taps": np.float32(names["TAPS"])[None],
        "cv2": cv2,
    }
    ours = timing.Contender("fastk", "fastk", "decimate(history, block)", names)
    theirs = {"cmsis-dsp": "fir(state, block)", "opencv": "cv2.filter2D(floats, -1, taps)[0, ::2]"}
    rivals = [timing.Contender(name, name, code, names) for name, code in theirs.items()]
    comparisons.record(results, "decimator", "15 Q15 taps, every second sample", f"{length} samples", ours, rivals, 1)
