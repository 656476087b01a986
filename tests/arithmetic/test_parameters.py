"""Quantization parameters: the type that they remember, scales that are not positive, and other libraries' forms."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from tests import samples
from tests.layouts import assert_same
from tests.reference import quantized
from tests.reference.quantized import Q

Info, W = fk.QuantizationInfo, np.float32([[-1, 0.5, 2], [3, -4, 1]])


@pytest.mark.parametrize("granularity", [{}, {"axis": 0}, {"axis": -1, "block_size": 2}])
def test_calibrated_parameters_remember_their_type(granularity):
    q = fk.calibrate(W, np.int8, symmetric=True, **granularity)
    t = fk.quantize(W, q)
    assert_same(t.data, quantized.quantize(W, (q.scale, 0, q.axis, q.block_size), np.int8))
    u = fk.quantize(W, Info(0.1, 100))
    for result in fk.requantize(u, q), fk.add(u, u, quantization=q), fk.exp(u, quantization=q):
        assert result.dtype == np.int8
    for view, x in (pickle.loads(pickle.dumps(t)), W), (t[1:], W[1:]), (t.T, W.T), (t.reshape(1, 2, 3), W[None]):
        assert_same(fk.quantize(x, view.quantization).data, view.data)
    assert fk.quantize(W, q, out=np.empty(W.shape, np.int16)).dtype == np.int16
    wide = fk.quantize(W, q, np.int16)
    assert wide.dtype == fk.quantize(W, wide.quantization).dtype == np.int16


def test_equal_parameters_keep_their_own_types():
    parameters = [Info(0.5, 1, dtype=dtype) for dtype in (None, np.int8, np.int16)]
    assert parameters[0] == parameters[1] == parameters[2] and len(set(parameters)) == 1
    fused = fk.fuse(lambda x, q: fk.quantize(x, q))
    for function in fk.quantize, fused, lambda x, q: fk.fuse(lambda x: fk.quantize(x, q))(x):
        assert [function(W, q).dtype for q in parameters] == [np.uint8, np.int8, np.int16]


def test_negative_block_scales():
    t = fk.QTensor(np.array([-8, 2, -8, 4], ml_dtypes.int4), Info([-0.5, 0.25], axis=0, block_size=2))
    for result in fk.dequantize(t), np.asarray(t):
        assert_same(result, np.float32([4, -1, -2, 1]))


@pytest.mark.parametrize(
    "q", [Q(-0.05, 3), Q(0.0, 3), Q([-0.05, 0, 0.03], [3, 0, -9], 1)], ids=["negative", "zero", "mixed"]
)
@pytest.mark.sampled(1)
def test_scales_that_are_not_positive(rng, q):
    (a, b), positive = samples.noise(rng, "int8", (2, 200, 3)), Q(0.04, -5)
    t, u, real = fk.QTensor(a, Info(*q)), fk.QTensor(b, Info(*positive)), quantized.dequantize(a, q)
    assert_same(fk.dequantize(t), real)
    assert_same(fk.quantize(W, Info(*q), np.int8).data, quantized.quantize(W, q, "int8"))
    for qo in q, positive:
        for op in "mul", "add", "sub", "minimum", "maximum":
            result = getattr(fk, op)(t, u, quantization=Info(*qo))
            assert_same(result.data, quantized.binary(op, a, q, b, positive, qo, "int8"), op)
    assert_same(fk.requantize(t, Info(*positive)).data, quantized.requantize(a, q, positive, "int8"))
    assert_same(fk.requantize(u, Info(*q)).data, quantized.requantize(b, positive, q, "int8"))
    assert_same(fk.clamp(t, -1, 2).data, quantized.quantize(quantized.real(a, q).clip(-1, 2), q, "int8"))
    assert_same(t < u, real < np.asarray(u))
    assert np.array_equal(fk.max(t, 0), real.max(0)) and np.array_equal(fk.argmin(t, 0), real.argmin(0))
    for refused in lambda: fk.sort(t, 0), lambda: fk.add(t, u, quantization=Info(1), convention="litert"):
        with pytest.raises(fk.ValidationError):
            refused()


def test_coded_tensors_describe_their_codes():
    t, p = fk.quantize(W, Info(1), np.int16), fk.cast(W, fk.posit(8))
    assert (t.dtype, t.nbytes, p.dtype, p.nbytes) == (np.int16, 12, np.uint8, 6)


def test_scales_with_kept_axes():
    assert Info([[1], [2]], [[3], [4]], axis=0) == Info([[1], [2]], [3, 4], axis=0) == Info([1, 2], [3, 4], axis=0)
    assert Info([[1, 2]], axis=-1) == Info([1, 2], axis=-1)
    with pytest.raises(fk.ValidationError, match="shape"):
        Info([[1], [2]], axis=1)


def test_torch_parameters_and_types():
    torch = pytest.importorskip("torch")
    scales = torch.tensor([[0.5], [2]])
    for given in scales, scales.bfloat16(), torch.nn.Parameter(scales):
        assert Info(given, torch.tensor([1, 2]), axis=0) == Info([0.5, 2], [1, 2], axis=0)
    assert fk.quantize(W, Info(1), torch.int8).dtype == fk.quantize(W, fk.calibrate(W, torch.qint8)).dtype == np.int8
    assert fk.cast(W, torch.float8_e4m3fn).dtype == ml_dtypes.float8_e4m3fn
    assert fk.add(W, 0.5, dtype=torch.bfloat16).dtype == ml_dtypes.bfloat16
    assert fk.TensorInfo(3, torch.float16).data_type is fk.DataType.F16
    with pytest.raises(fk.ValidationError, match="unsupported"):
        fk.cast(W, torch.complex32)
