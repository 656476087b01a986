"""The named schemes against the programs that define them, on made-up and on real weights."""

import warnings

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from tests import ggml
from tests.layouts import assert_same
from tests.reference.schemes import decibels, weights

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def layers():
    """Some of SmolLM2-135M-Instruct (Ben Allal et al., Apache-2.0), in bfloat16."""
    hub = pytest.importorskip("huggingface_hub")
    tensors = fk.load(hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
    return [tensors[f"model.layers.{layer}.mlp.down_proj.weight"] for layer in range(0, 30, 3)]


@pytest.fixture(params=["float32", "bfloat16", "real"])
def x(request, rng):
    if request.param == "real":
        return request.getfixturevalue("layers")[3]
    return weights(rng, (96, 512), getattr(ml_dtypes, request.param, request.param))


def as_bytes(tensor):
    import torch

    return tensor.contiguous().view(torch.uint8).numpy()


@pytest.mark.parametrize("rule", ["mx", "up"])
@pytest.mark.parametrize("name", ["mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2"])
def test_torchao_mx(x, name, rule):
    torch, mx = pytest.importorskip("torch"), pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    types = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8": torch.float8_e4m3fn, "mxfp8_e5m2": torch.float8_e5m2}
    mode = mx.ScaleCalculationMode.FLOOR if rule == "mx" else mx.ScaleCalculationMode.RCEIL
    scale, codes = mx.to_mx(fk.to_torch(x), types.get(name, name[2:]), 32, mode)
    t = fk.quantize(x, fk.get_scheme(name).replace(rule=rule))
    assert_same(t.packed.scale.view(np.uint8), as_bytes(scale))
    assert_same(t.data.view(np.uint8) if t.scheme.bits == 6 else t.packed.codes, as_bytes(codes))


def test_torchao_nvfp4(x):
    torch, nv = pytest.importorskip("torch"), pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    given = fk.to_torch(x)
    theirs = nv.NVFP4Tensor.to_nvfp4(given, per_tensor_scale=nv.per_tensor_amax_to_scale(given.abs().max()))
    t = fk.quantize(x, "nvfp4")
    assert_same(t.packed.codes, as_bytes(theirs.qdata))
    assert_same(t.packed.scale.view(np.uint8), as_bytes(theirs.scale))
    assert_same(fk.dequantize(t), theirs.dequantize(torch.float32).numpy())


def test_gfloat_mxint8(x):
    gfloat, formats = pytest.importorskip("gfloat"), pytest.importorskip("gfloat.formats")
    blocks = x[:8].astype(float).reshape(-1, 32)
    expected = [gfloat.quantize_block(formats.format_info_mxint8, each, gfloat.compute_scale_amax) for each in blocks]
    assert np.array_equal(np.asarray(fk.quantize(x[:8], "mxint8")).reshape(-1, 32), expected)


def test_bitsandbytes_nf4(x):
    functional = pytest.importorskip("bitsandbytes.functional")
    codes, state = functional.quantize_4bit(fk.to_torch(x.astype(np.float32)), blocksize=64, quant_type="nf4")
    assert np.array_equal(fk.quantize(x, "nf4"), functional.dequantize_4bit(codes, state).numpy())


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"])
def test_ggml_bytes(x, name):
    x = x.astype(np.float32) + 0  # Which zero is least depends on the order of comparisons.
    assert_same(fk.quantize(x, name).packed.codes, ggml.quantized(name, x))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    "name", ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
)
def test_ggml_error(rng, layers, name, is_weighted):
    shape = 64, 2048
    others = rng.standard_t(3, shape), rng.uniform(-2, -1, shape), rng.lognormal(size=shape), rng.normal(0, 1e-4, shape)
    for x in (each.astype(np.float32) for each in (layers[0][:64], layers[7][:64], *others)):
        importance = np.float32(rng.lognormal(size=x.shape[1])) if is_weighted else None
        theirs = fk.QTensor.from_packed(name, x.shape, ggml.quantized(name, x, importance))
        ours, root = fk.quantize(x, name, method="mse", importance=importance), importance**0.5 if is_weighted else 1
        assert decibels(x * root, np.asarray(ours) * root) >= decibels(x * root, np.asarray(theirs) * root)


@pytest.mark.parametrize(("name", "gain"), [("nvfp4", 1.3), ("int4", 0.8), ("q4_0", 0.45), ("mxfp4", 0.3)])
def test_the_search_on_real_weights(layers, name, gain):
    gains = [decibels(x, fk.quantize(x, name, method="mse")) - decibels(x, fk.quantize(x, name)) for x in layers]
    assert np.mean(gains) >= gain


def test_onnx_node_tests():
    onnx = pytest.importorskip("onnx")
    from onnx.backend.test.case import node

    with warnings.catch_warnings(action="ignore"):
        for module in "quantizelinear", "dequantizelinear":
            __import__(f"{node.__name__}.{module}")
    cases = [
        case for case in node._NodeTestCases if case.model.graph.node[0].op_type.lower().endswith("quantizelinear")
    ]
    assert len(cases) >= 27
    for case in cases:
        (step,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
        x, scale, *zero_point, expected = (
            onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else np.asarray(each)
            for each in (*inputs, *outputs)
        )
        given = {each.name: each.i for each in step.attribute}
        axis = given.get("axis", 1) if scale.size > 1 else None
        points = zero_point[0].reshape(scale.shape) if zero_point else 0
        q = fk.QuantizationInfo(scale, points, axis, given.get("block_size"))
        if step.op_type == "QuantizeLinear":
            result = fk.quantize(x, q, expected.dtype).data
        else:
            result = fk.dequantize(fk.QTensor(x, q), expected.dtype)
        assert result.dtype == expected.dtype and np.array_equal(result, expected), case.name
