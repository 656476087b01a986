"""Quantizing to schemes and back, beside ggml's C, torchao and `torch.compile`."""

import functools

import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

import fastk as fk
from bench import comparisons, timing
from tests import ggml

#: Rows hold whole blocks of every scheme.
SHAPES = {"64K": (17, 3840), "1M": (273, 3840), "8M": (2183, 3840)}
ROUNDS = 5
INT8_GROUPS = fk.Scheme("int8", 128)


def to_nvfp4(x):
    return nvfp4_tensor.nvfp4_quantize(x, 16, nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max()))


@torch.compile(dynamic=False)
def to_int8(x):
    groups = x.view(len(x), -1, 128)
    scale = groups.abs().amax(-1, keepdim=True) / 127
    return (groups / scale).round().clamp(-128, 127).to(torch.int8), scale


@torch.compile(dynamic=False)
def to_int4(x):
    groups = x.view(len(x), -1, 128)
    scale = groups.abs().amax(-1, keepdim=True) / 7.5
    codes = (groups / scale).round().clamp(-8, 7).to(torch.int8)
    return codes[..., ::2] & 15 | codes[..., 1::2] << 4, scale


#: The scheme, the target, whether ggml has it, and PyTorch's way.
ENCODED = {
    "`q8_0`": ("q8_0", 1.3, True, None),
    "`q4_0`": ("q4_0", 6, True, None),
    "`q4_k`": ("q4_k", 8, True, None),
    "`q6_k`": ("q6_k", 5, True, None),
    "`iq4_nl`": ("iq4_nl", 3, True, None),
    "`mxfp4`": ("mxfp4", 20, True, lambda x: mx_tensor.to_mx(x, torch.float4_e2m1fn_x2, 32)),
    "`nvfp4`": ("nvfp4", 20, True, to_nvfp4),
    "`mxfp8`": ("mxfp8", 15, False, lambda x: mx_tensor.to_mx(x, torch.float8_e4m3fn, 32)),
    "int8 in groups of 128": (INT8_GROUPS, 2, False, to_int8),
    "`int4`": ("int4", 2, False, to_int4),
}
DECODED = {"mxfp4": 2, "nvfp4": 2, "q8_0": 1, "q4_0": 1, "q4_k": 1}

each_size = pytest.mark.parametrize("size", SHAPES)


@functools.cache
def weights(size, seed):
    return np.random.default_rng(seed).standard_normal(SHAPES[size], np.float32)


def contender(name, call):
    return timing.Contender(name, name, "call()", {"call": call})


@each_size
@pytest.mark.parametrize(
    ("description", "method"),
    [
        *[(each, "minmax") for each in ENCODED],
        *[(f"`{each}`", "mse") for each in ("q8_0", "q4_0", "mxfp4", "nvfp4", "mxfp8")],
    ],
)
def test_quantize(description, method, size, pytestconfig, results):
    x, (scheme, target, is_in_ggml, of_torch) = weights(size, pytestconfig.option.seed), ENCODED[description]
    call, _blocks = ggml.quantizer(scheme, x) if is_in_ggml else (None, None)
    if (scheme, method) == ("q8_0", "minmax"):
        call, _blocks = ggml.vector_quantizer(x)
    rivals = [contender("ggml", call)] if call else []
    if of_torch:
        name = "torch.compile" if of_torch in (to_int8, to_int4) else "torchao"
        rivals.append(contender(name, functools.partial(of_torch, torch.from_numpy(x))))
    ours = contender("fastk", functools.partial(fk.quantize, x, scheme, method=method))
    if method == "mse":
        description, target = f'{description} with `"mse"`, the peer without', 1
    comparisons.record(results, "schemes", f"to {description}", size, ours, rivals, target, rounds=ROUNDS)


@each_size
@pytest.mark.parametrize(("name", "target"), [("q4_0", 5), ("q4_k", 8), ("iq4_xs", 3)])
def test_importance(name, target, size, pytestconfig, results):
    x = weights(size, pytestconfig.option.seed)
    importance = np.square(x[:16]).mean(0)
    call, _blocks = ggml.quantizer(name, x, importance)
    ours = contender("fastk", functools.partial(fk.quantize, x, name, importance=importance))
    description, rivals = f"to `{name}` with importance", [contender("ggml", call)]
    comparisons.record(results, "schemes", description, size, ours, rivals, target, rounds=ROUNDS)


@each_size
@pytest.mark.parametrize("name", ["q4_0", "mxfp4", "nvfp4", "mxfp8"])
def test_quantize_beside_the_limit(name, size, pytestconfig, results):
    """Keeping the low byte of each value reads as much, and writes at least as much."""
    x = weights(size, pytestconfig.option.seed)
    limit = functools.partial(fk.cast, x.view(np.uint32), overflow="wrap", out=np.empty(x.shape, np.uint8))
    ours, rivals = contender("fastk", functools.partial(fk.quantize, x, name)), [contender("the limit", limit)]
    comparisons.record(results, "schemes", f"to `{name}`, beside the limit", size, ours, rivals, 0.7, rounds=ROUNDS)


@each_size
@pytest.mark.parametrize("name", DECODED)
def test_dequantize(name, size, pytestconfig, results):
    t = fk.quantize(x := weights(size, pytestconfig.option.seed), name)
    blocks, out = t.packed.codes if name.startswith("q") else ggml.quantized(name, x), np.zeros_like(x)
    ours = contender("fastk", functools.partial(fk.dequantize, t, out=out))
    rival = contender("ggml", ggml.dequantizer(name, blocks, out))
    comparisons.record(results, "schemes", f"from `{name}`", size, ours, [rival], DECODED[name], rounds=ROUNDS)
