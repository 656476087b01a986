"""Cliffs: an ordinary call beside a small variation of it, which should take about as long.

To add a pair, write a function that returns the names that its statements need, and list the pair with `@cliff`.
"""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import fastk as fk
from bench import timing

ROUNDS = 7
CLIFFS = {}
TONE = np.uint8(np.rint(255 * np.linspace(0, 1, 4096) ** (1 / 2.2)))
MATRIX = (1.66, -0.52, -0.14), (-0.21, 1.48, -0.27), (0.03, -0.55, 1.52)


def cliff(description, ordinary, varied, target=2):
    """Lists two statements. The decorated function gives their names, from a random generator."""
    CLIFFS[description] = None  # Decorators apply from the bottom up, but the rows keep the written order.

    def listed(names):
        CLIFFS[description] = names, ordinary, varied, target
        return names

    return listed


def stream(values):
    """A function that gives the next value on each call. There are enough that none gets a plan of its own."""
    return itertools.cycle(values).__next__


@cliff("`develop` at 1080p, with new gains", "develop(raw, 2.0, 1.6, out=out)", "develop(raw, *gains(), out=out)")
@cliff(
    "The same, with a new matrix too",
    "develop(raw, 2.0, 1.6, out=out)",
    "with_matrix(raw, *gains(), *matrix(), out=out)",
)
def frames(rng):
    def body(raw, red_gain, blue_gain, *matrix):
        balanced = (raw - 64) * 4095 / 4031
        r, g, b = balanced[..., 0] * red_gain, balanced[..., 1], balanced[..., 2] * blue_gain
        rows = [matrix[:3], matrix[3:6], matrix[6:]] if matrix else MATRIX
        return fk.lut(fk.stack([x * r + y * g + z * b for x, y, z in rows]), TONE)

    raw = rng.integers(0, 4096, (1080, 1920, 3), np.uint16)
    return {
        "develop": fk.fuse(body),
        "with_matrix": fk.fuse(body),
        "raw": raw,
        "out": np.empty(raw.shape, np.uint8),
        "gains": stream(rng.uniform(1.2, 2.4, (999, 2)).tolist()),
        "matrix": stream((np.ravel(MATRIX) + rng.normal(0, 0.05, (999, 9))).tolist()),
    }


@cliff(
    "`crossfade` with a gain below 2^-64",
    "crossfade(old, new, gain(), out=out)",
    "crossfade(old, new, tiny(), out=out)",
)
@cliff("The same, through `kernel.run`", "run(old, new, gain(), out)", "run(old, new, tiny(), out)")
@cliff("`crossfade` with a huge gain", "crossfade(old, new, gain(), out=out)", "crossfade(old, new, huge(), out=out)")
def blocks(rng):
    crossfade = fk.fuse(lambda old, new, gain: old * (1 - gain) + new * gain)
    old, new, out = rng.integers(-32768, 32768, (3, 256, 2), np.int16)
    kernel, info = crossfade.kernel(), fk.TensorInfo.of(old)
    kernel.configure(info, info, 0.3, info)
    names = {"crossfade": crossfade, "run": kernel.run, "old": old, "new": new, "out": out}
    ranges = {"gain": (-8, 0), "tiny": (-1000, -65), "huge": (33, 200)}
    return names | {name: stream((2 ** rng.uniform(*ends, 9999)).tolist()) for name, ends in ranges.items()}


@cliff(
    "`mean` of a reshaped 2 x 2 as uint8, beside four views",
    "quarter(rgb[::2, ::2], rgb[::2, 1::2], rgb[1::2, ::2], rgb[1::2, 1::2])",
    "fk.mean(rgb.reshape(540, 2, 960, 2, 3), axis=(1, 3), dtype=np.uint8)",
)
def picture(rng):
    quarter = fk.fuse(lambda a, b, c, d: (a + b + c + d) / 4)
    return {"rgb": rng.integers(0, 256, (1080, 1920, 3), np.uint8), "quarter": quarter}


@cliff("`sum` of 1M float32 less their mean", "fk.sum(x)", "fk.sum(centred)", 3)
@cliff("The same in rows of 1,000", "fk.sum(rows, 1)", "fk.sum(centred_rows, 1)", 3)
@cliff("The same, centred in float64", "fk.sum(x)", "fk.sum(narrowed)", 3)
@cliff("`sum` of whole periods of a sine, which is in doubt", "fk.sum(x)", "fk.sum(sine)", 3)
@cliff("`sum` of 1M float64 less their mean", "fk.sum(wide)", "fk.sum(wide_centred)", 3)
def noise(rng):
    wide = rng.standard_normal(1_000_000)
    x = np.float32(wide)
    rows = x.reshape(1000, 1000)
    centred = {
        "centred": x - x.mean(),
        "wide_centred": wide - wide.mean(),
        "centred_rows": rows - rows.mean(1)[:, None],
    }
    return {
        "x": x,
        "sine": np.float32(np.sin(np.arange(x.size) * np.pi / 50)),
        "wide": wide,
        "narrowed": np.float32(wide - wide.mean()),
        "rows": rows,
        **centred,
    }


@cliff(
    "`fake_quantize` of 1M, with a new list of values", "fk.fake_quantize(w, 'nf4')", "fk.fake_quantize(w, listed())"
)
@cliff("`fake_quantize` of 1M, with a new `peak`", "fk.fake_quantize(w, 'int4')", "fk.fake_quantize(w, peaked())")
@cliff("`quantize` to `int4` of ragged rows", "fk.quantize(w, 'int4')", "fk.quantize(w[:, :-8], 'int4')")
@cliff("The same in rows of 64", "fk.quantize(w, 'int4')", "fk.quantize(w.reshape(-1, 64), 'int4')")
@cliff("The same, transposed", "fk.quantize(w, 'int4')", "fk.quantize(w.T, 'int4')")
@cliff("The same in blocks of 20", "fk.quantize(w, 'int4')", "fk.quantize(w[:, :1000], in_twenties)")
@cliff("The search, with `importance`", "fk.quantize(w, 'int4', method='mse')", "fk.quantize(w, 'int4', importance=v)")
@cliff("`calibrate` by `mse`, in blocks", "fk.calibrate(w, method='mse')", "fk.calibrate(w, **in_blocks)")
def schemes(rng):
    lists, peaks = stream(np.sort(rng.normal(size=(9999, 16)))), stream(rng.uniform(6, 8, 9999).tolist())
    return {
        "w": rng.standard_normal((1024, 1024), np.float32),
        "v": rng.random(1024, np.float32),
        "listed": lambda: fk.Scheme(lists(), 64),
        "peaked": lambda: fk.Scheme("int4", 128, peak=peaks()),
        "in_twenties": fk.Scheme("int4", 20),
        "in_blocks": {"method": "mse", "axis": 1, "block_size": 32},
    }


@cliff("A body that calls `np.log(10)`", "number(f, out=f)", "with_log(f, out=f)")
@cliff("A body that reads `self.gain`", "times(f, 1.0, out=f)", "mixer.apply(f, out=f)")
@cliff("A body that tests its gain, or takes its cosine", "fade(x, x, gain(), out=y)", "turn(x, x, gain(), out=y)")
@cliff("A body that asks for a shape", "number(f, out=f)", "with_shape(f, out=f)")
@cliff("63 taps in a list", "fk.dot(windows, taps)", "fk.dot(windows, listed)")
@cliff("The same in `mul`", "fk.mul(f[:63], taps)", "fk.mul(f[:63], listed)")
@cliff("A captured table of 4,096 entries", "fk.lut(x, TONE)", "toned(x)")
@cliff("A new table for each `lut` of 256 elements", "fk.lut(x, TONE)", "fk.lut(x, tones())")
def bodies(rng):
    class Mixer:
        gain = 1.0
        apply = fk.fuse(lambda self, x: x * self.gain)

    (x, y), f = rng.integers(0, 4096, (2, 256), np.uint16), np.zeros(256, np.float32)
    taps = rng.random(63, np.float32)
    return {
        "x": x,
        "y": y,
        "f": f,
        "taps": taps,
        "listed": taps.tolist(),
        "windows": np.lib.stride_tricks.sliding_window_view(rng.random(126, np.float32), 63),
        "TONE": TONE,
        "tones": stream([np.roll(TONE, at) for at in range(99)]),
        "gain": stream(rng.uniform(0.1, 0.9, 9999).tolist()),
        "mixer": Mixer(),
        "number": fk.fuse(lambda x: x * 2.3),
        "times": fk.fuse(lambda x, gain: x * gain),
        "with_log": fk.fuse(lambda x: x * float(np.log(10))),
        "with_shape": fk.fuse(lambda x: x / x.shape[-1]),
        "fade": fk.fuse(lambda a, b, gain: a * (1 - gain) + b * gain),
        "turn": fk.fuse(lambda a, b, gain: a * math.cos(gain) + b * math.sin(gain) if gain > 0 else a),
        "toned": fk.fuse(lambda x: fk.lut(x, TONE)),
    }


@cliff("`@` and `lut`, with a new matrix and table", "graded(raw, MATRIX, TONE)", "regraded(raw, matrix(), tones())")
@cliff("A new list of gains for the channels", "gained(raw, [1.137, 1.0, 0.871])", "changing(raw, gains())")
@cliff("`np.clip` with new bounds, beside `clamp`", "clamped(raw)", "clipped(raw, bound())")
@cliff("`np.sum` of the channels, beside `+`", "added(raw)", "summed(raw)")
def spellings(rng):
    return {
        "raw": rng.integers(0, 4096, (240, 320, 3), np.uint16),
        "MATRIX": MATRIX,
        "TONE": TONE,
        "matrix": stream((MATRIX + rng.normal(0, 0.05, (999, 3, 3))).tolist()),
        "tones": stream([np.roll(TONE, at) for at in range(99)]),
        "gains": stream(rng.uniform(0.5, 1.5, (999, 3)).tolist()),
        "bound": stream(range(500, 4000)),
        "graded": fk.fuse(lambda p, matrix, tone: fk.lut(p @ matrix, tone)),
        "regraded": fk.fuse(lambda p, matrix, tone: fk.lut(p @ matrix, tone)),
        "gained": fk.fuse(lambda p, gains: p * gains),
        "changing": fk.fuse(lambda p, gains: p * gains),
        "clamped": fk.fuse(lambda p: fk.clamp(p * 3 / 2, 9, 999)),
        "clipped": fk.fuse(lambda p, bound: np.clip(p * 3 / 2, 9, bound)),
        "added": fk.fuse(lambda p: p[..., 0] + p[..., 1] + p[..., 2]),
        "summed": fk.fuse(lambda p: np.sum(p, -1).astype(np.uint16)),
    }


@cliff("`dot` across rows that three heads share", "fk.dot(own, weights, -2)", "fk.dot(shared, weights, -2)")
def attention(rng):
    shared, weights = (rng.standard_normal(shape, np.float32) for shape in ((3, 1, 350, 64), (3, 3, 350, 1)))
    return {"shared": shared, "own": np.repeat(shared, 3, 1), "weights": weights}


@cliff("`mul` of 64K int16 with a new gain", "fk.mul(x, 0.3, out=out)", "fk.mul(x, gain(), out=out)")
@cliff("`mul` of 512 int16 with a new `Fraction`", "fk.mul(block, gain())", "fk.mul(block, fraction())")
@cliff("The same with a second changing number", "fk.mul(block, gain())", "fk.mul(block, gain(), scale=gain())")
@cliff("`sub` of 512 int64 with a new number beyond 2^53", "fk.sub(times, start() >> 20)", "fk.sub(times, start())")
@cliff("Fused variance of 64K int16 about a new float", "variance(x, 3)", "variance(x, gain())")
@cliff(
    "`add` of 512 codes by a convention, with a new scale",
    "fk.add(t, t, quantization=scale())",
    "fk.add(t, t, quantization=scale(), convention='xnnpack')",
)
def numbers(rng):
    x, gains = rng.integers(-32768, 32768, 66_000, np.int16), rng.uniform(0.2, 0.9, 9999).tolist()
    return {
        "x": x,
        "out": x.copy(),
        "block": x[:512],
        "times": rng.integers(2**60, 2**61, 512),
        "t": fk.QTensor(np.int8(x[:512] >> 8), fk.QuantizationInfo(0.4)),
        "variance": fk.fuse(lambda x, centre: fk.mean((x - centre) * (x - centre))),
        "gain": stream(gains),
        "fraction": stream([Fraction(n, 9973) for n in range(1, 9973)]),
        "start": stream(rng.integers(2**60, 2**61, 9999).tolist()),
        "scale": stream(list(map(fk.QuantizationInfo, gains))),
    }


@pytest.mark.parametrize("description", CLIFFS)
def test_cliff(description, pytestconfig, results):
    build, *statements, target = CLIFFS[description]
    names = {"fk": fk, "np": np, **build(np.random.default_rng(pytestconfig.option.seed))}
    fk.set_num_threads(1)
    ordinary, varied = field = [timing.Contender(code, "fastk", code, names) for code in statements]
    for contender in field * 3:
        contender.result()
    for _ in range(ROUNDS):
        timing.run_round(field)
    results["cliffs"][description] = {"target": target, "ordinary": ordinary.seconds, "varied": varied.seconds}
