"""fastk where other libraries call it: `fake_quantize` with its gradient, and kernels and bodies under Numba."""

import numba
import numpy as np
import pytest
import torch

import fastk as fk
from bench import timing
from bench.comparisons import SHAPES, column, each_size, each_thread_count, record

CALLS = 1000
#: What `fake_quantize` is given, and PyTorch's own way to the same values and gradient.
FAKE_QUANTIZATIONS = {
    "per tensor": ("per_tensor", "torch.fake_quantize_per_tensor_affine(x, 0.02, 120, 0, 255)"),
    "per channel": ("per_channel", "torch.fake_quantize_per_channel_affine(x, scales, points, 0, -128, 127)"),
    "mxfp4": (
        "'mxfp4'",
        "x + (MXTensor.to_mx(x.detach(), torch.float4_e2m1fn_x2, 32).dequantize(x.dtype) - x).detach()",
    ),
}


def whole_blocks(size):
    rows, columns = SHAPES[size]
    return rows, columns // 32 * 32


@each_thread_count
@each_size
@pytest.mark.parametrize("description", FAKE_QUANTIZATIONS)
def test_fake_quantize(description, size, threads, results):
    target, theirs = FAKE_QUANTIZATIONS[description]
    shape = whole_blocks(size)
    x, scales = torch.randn(shape, requires_grad=True), torch.rand(shape[0]) / 50 + 0.01
    names = {"x": x, "g": torch.randn_like(x), "scales": scales, "points": torch.zeros_like(scales, dtype=torch.int32)}
    names |= {"per_tensor": fk.QuantizationInfo(0.02, 120), "fk": fk, "torch": torch}
    names["per_channel"] = fk.QuantizationInfo(scales, axis=0, dtype=np.int8)
    if "MXTensor" in theirs:
        names["MXTensor"] = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor").MXTensor
    ours, rival = (
        timing.Contender(name, name, f"y = {code}; (y, *torch.autograd.grad(y, x, g))", names)
        for name, code in (("fastk", f"fk.fake_quantize(x, {target})"), ("torch", theirs))
    )
    for mine, wanted in zip(ours.result(), rival.result(), strict=True):
        assert ((mine - wanted).abs() > 1e-5).float().mean() < 1e-3
    row = f"`fake_quantize` and its gradient, {description}"
    record(results, "gradients", row, column(size, threads), ours, [rival], 5, threads)


@numba.njit
def repeated(kernel, a, b, out):
    for _ in range(CALLS):
        kernel.run(a, b, out)
    return out


@pytest.mark.parametrize("name", ["mul", "fused"])
def test_a_kernel_inside_njit(name, results):
    kernel = fk.CpuMulKernel() if name == "mul" else fk.fuse(lambda a, b: a * b + 2).kernel()
    a, b, out = np.ones((3, 1024), np.float32)
    kernel.configure(fk.TensorInfo.of(a), fk.TensorInfo.of(b))
    names = {"repeated": repeated, "kernel": kernel, "a": a, "b": b, "out": out}
    ours = timing.Contender("njit", "fastk", "repeated(kernel, a, b, out)", names, work=CALLS)
    rival = timing.Contender("from Python", "fastk", "kernel.run(a, b, out)", names)
    np.testing.assert_array_equal(ours.result().copy(), rival.result())
    record(results, "numba", f"`kernel.run` inside `@njit`, {name}", column("1K", 1), ours, [rival], 1)


def pack_nibbles(x, out):
    for row in range(out.shape[0]):
        for at in range(out.shape[1]):
            out[row, at] = x[row, 2 * at] & 15 | x[row, 2 * at + 1] << 4


@each_size
def test_a_numba_body(size, results):
    schema = "bench::pack.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)"
    x = np.random.default_rng(0).integers(0, 256, whole_blocks(size), np.uint8)
    names = {"op": fk.custom_op(schema, elementwise=False)(pack_nibbles), "plain": numba.njit(pack_nibbles), "x": x}
    names["out"] = x[:, ::2].copy()
    ours = timing.Contender("custom_op", "fastk", "op(x, out=out)", names)
    rival = timing.Contender("unchecked njit", "numba", "plain(x, out); out", names)
    np.testing.assert_array_equal(ours.result().copy(), rival.result())
    record(results, "numba", "A `custom_op` body that packs nibbles", column(size, 1), ours, [rival], 1)
