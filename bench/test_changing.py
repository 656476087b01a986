"""Calls whose length, region, gain or scale is new every time."""

import itertools

import cv2
import numpy as np
import pytest
import torch

import fastk as fk
from bench import peers, timing
from bench.workloads import blend

CALLS, ROUNDS = 3000, 15
Info = fk.TensorInfo


def configured(kernel, *arguments):
    kernel.configure(*arguments)
    return kernel.run


def new_lengths(rng, count):
    arrays = [rng.integers(-9999, 9999, 9000, np.int16) for _ in range(count)]
    return [[array[:length] for array in arrays] for length in rng.integers(100, 9000, CALLS)]


def add(rng):
    row = Info(9000, "int16")
    names = {"run": configured(fk.CpuAddKernel(), row, row, row), "fused": fk.fuse(lambda a, b: fk.add(a, b))}
    ours = {"function": "fk.add(a, b, out=out)", "run": "run(a, b, out)", "fused": "fused(a, b, out=out)"}
    return "a, b, out", new_lengths(rng, 3), names, ours, {"opencv": "cv2.add(a, b, out)"}


def maximum(rng):
    names = {"run": configured(fk.CpuMaxKernel(), Info(9000, "int16"))}
    ours = {"function": "fk.max(a)", "run": "run(a)"}
    return "a,", new_lengths(rng, 1), names, ours, {"opencv": "cv2.minMaxLoc(a)", "numpy": "a.max()"}


def region(rng):
    images, fused = [rng.integers(0, 256, (480, 640), np.uint8) for _ in range(5)], fk.fuse(blend)
    boxes = zip(*rng.integers(0, 300, (2, CALLS)), *rng.integers(8, 129, (2, CALLS)), strict=True)
    calls = [[image[y : y + height, x : x + width] for image in images] for y, x, height, width in boxes]
    names = {"fused": fused, "run": configured(fused.kernel(), *[Info.of(images[0][:128, :128])] * 4)}
    opencv = (
        "cv2.multiply(b, cv2.bitwise_not(c, tmp), tmp, 1 / 255); cv2.add(cv2.multiply(a, c, out, 1 / 255), tmp, out)"
    )
    return (
        "a, b, c, out, tmp",
        calls,
        names,
        {"run": "run(a, b, c, out)", "fused": "fused(a, b, c, out=out)"},
        {"opencv": opencv},
    )


def gain(rng):
    a, row = rng.integers(-32768, 32768, 256, np.int16), Info(256, "int16")
    names = {
        "a": a,
        "out": a.copy(),
        "run": configured(fk.CpuMulKernel(), row, 0.5, row),
        "fused": fk.fuse(lambda a, g: a * g),
    }
    ours = {"function": "fk.mul(a, g, out=out)", "run": "run(a, g, out)", "fused": "fused(a, g, out=out)"}
    return "g", rng.random(CALLS).tolist(), names, ours, {"opencv": "cv2.multiply(a, g, out)"}


def dynamic_quantization(rng):
    arrays = [rng.normal(size=576).astype(np.float32) for _ in range(CALLS)]
    fused = fk.fuse(lambda x, q: fk.dequantize(fk.quantize(x, q)))
    names = {"fused": fused, "run": configured(fused.kernel(), Info(576, "float32"), fk.calibrate(arrays[0]))}
    ours = {
        "function": "fk.dequantize(fk.quantize(x, fk.calibrate(x)))",
        "run": "run(x, fk.calibrate(x))",
        "fused": "fused(x, fk.calibrate(x))",
    }
    theirs = {"torch": "torch.quantize_per_tensor_dynamic(t, torch.quint8, False).dequantize()"}
    return "x, t", [(x, torch.from_numpy(x)) for x in arrays], names, ours, theirs


WORK = {
    "`add`, a new length of 100 to 9,000 int16": (add, 1),
    "`max`, a new length of 100 to 9,000 int16": (maximum, 1),
    "Fused blend, a new region of up to 128 x 128": (region, 2),
    "`mul`, a new gain for 256 int16": (gain, 1),
    "`calibrate`, `quantize` and `dequantize` 576 new floats": (dynamic_quantization, 1),
}


@pytest.mark.parametrize("description", WORK, ids=[build.__name__ for build, _ in WORK.values()])
def test_changing(description, pytestconfig, results):
    build, target = WORK[description]
    parameters, calls, names, ours, theirs = build(np.random.default_rng(pytestconfig.option.seed))
    fk.set_num_threads(1)
    peers.set_threads(1)
    names |= {"fk": fk, "np": np, "cv2": cv2, "torch": torch, "following": itertools.cycle(calls).__next__}
    field = {
        name: timing.Contender(name, "fastk" if name in ours else name, f"{parameters} = following(); {code}", names)
        for name, code in (ours | theirs).items()
    }
    for contender in field.values():
        contender.result()
    for _ in range(ROUNDS):
        timing.run_round(field.values())
    results["changing"][description] = {
        "target": target,
        "fastk": {name: field[name].seconds for name in ours},
        "peers": {name: field[name].seconds for name in theirs},
    }
