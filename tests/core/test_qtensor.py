"""A view of a `QTensor` has the real values of the same view of an array, or is refused."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor
from tests import samples
from tests.layouts import assert_same
from tests.reference import quantized


def tensor_and_values(shape, axis=None, block_size=None, dtype="int8"):
    rng = np.random.default_rng(0)
    codes, q = samples.noise(rng, dtype, shape), samples.parameters(rng, dtype, shape, axis, block_size)
    return QTensor(codes, QuantizationInfo(*q)), quantized.dequantize(codes, q)


@st.composite
def tensors(draw):
    shape = draw(arrays.array_shapes(max_dims=4, min_side=0, max_side=7))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    return tensor_and_values(shape, axis, draw(st.sampled_from([None, 1, 2, 3, 8])))


@pytest.mark.parametrize("dtype", ["int4", "uint4", "uint8", "int8", "uint16", "int16", "int32", "uint32"])
@pytest.mark.parametrize("granularity", [(), (0,), (-1,), (1, 2)])
def test_converting_gives_real_values(dtype, granularity):
    t, values = tensor_and_values((3, 5), *granularity, dtype=dtype)
    assert_same(np.asarray(t), values)
    assert_same(np.asarray(pickle.loads(pickle.dumps(t))), values)


def test_codes_are_shared():
    codes = np.zeros((2, 3), np.uint8)
    t = QTensor(codes, QuantizationInfo([1, 2], axis=0))
    assert t.data is codes
    assert all(np.shares_memory(view.data, codes) for view in (t[1], t[:, ::2], t.T, t.reshape(2, 1, 3)))
    assert (t.shape, t.ndim, t.size, len(t)) == ((2, 3), 2, 6, 2)
    assert "scale=[1.0, 2.0]" in repr(t)


@settings(max_examples=300)
@given(tensors(), st.data())
def test_basic_indexing(pair, data):
    t, values = pair
    key = data.draw(arrays.basic_indices(t.shape, allow_newaxis=True))
    assert_same(np.asarray(t[key]), np.asarray(values[key]))


@given(tensors(), st.data())
def test_transposing(pair, data):
    t, values = pair
    order = data.draw(st.permutations(range(-t.ndim, 0)))
    assert_same(np.asarray(t.transpose(order)), values.transpose(order))
    assert_same(np.asarray(t.transpose(*order)), values.transpose(order))
    assert_same(np.asarray(t.T), values.T)


def test_transposing_many_dimensions():
    t, values = tensor_and_values((2, *[1] * 29, 3), 0)
    assert_same(np.asarray(t.T), values.T)


@pytest.mark.parametrize("granularity", [(), (0,), (1,), (2,), (1, 2), (2, 4)])
@pytest.mark.parametrize(
    "key",
    [
        np.s_[[2, 0]],
        np.s_[:, [4, 4, -1, 0]],
        np.s_[..., np.arange(6) % 2 == 0],
        np.s_[None, 1:, [1, 2], ::-1],
        np.s_[:, []],
        np.s_[np.int8(1), :, np.uint64(3)],
        np.s_[:, np.array(2)],
    ],
)
def test_a_vector_of_indices(granularity, key):
    t, values = tensor_and_values((3, 5, 6), *granularity)
    assert_same(np.asarray(t[key]), values[key])


@pytest.mark.parametrize("key", [np.s_[[0, 1], [1, 2]], np.s_[0, :, [1, 2]], np.ones((3, 5), bool), True])
def test_scattered_indices_need_one_scale(key):
    t, values = tensor_and_values((3, 5, 6))
    assert_same(np.asarray(t[key]), values[key])
    with pytest.raises(ValidationError, match="dequantize"):
        tensor_and_values((3, 5, 6), 1)[0][key]


@pytest.mark.parametrize("block_size", [None, 4])
def test_reshaping_keeps_the_quantized_axis_whole(block_size):
    t, values = tensor_and_values((2, 3, 6, 4), 2, block_size)
    for shape in [(6, 6, 4), (-1, 6, 2, 2), (3, 1, 2, 6, 4, 1)]:
        assert_same(np.asarray(t.reshape(shape)), values.reshape(shape))
    for shape in [(-1,), (6, 24), (6, 4, 6), (6, 2, 3, 4)]:
        with pytest.raises(ValidationError, match="axis"):
            t.reshape(shape)


@pytest.mark.parametrize("codes", [np.zeros(2), np.zeros(2, np.int64), np.zeros(2, bool), "codes"])
def test_codes_are_narrow_integers(codes):
    with pytest.raises(ValidationError, match="codes"):
        QTensor(codes, QuantizationInfo(1))
