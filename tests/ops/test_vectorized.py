"""`vectorize` on quantized tensors. Plain arrays are in tests/arithmetic/test_bits_and_tables.py."""

import ml_dtypes
import numba
import numpy as np
import pytest

import fastk as fk
from tests.layouts import assert_same

doubled = fk.vectorize(lambda x: 2 * x)
thousandths = fk.vectorize(lambda x: round(1000 * x))


@pytest.mark.parametrize("codes", [np.int8, ml_dtypes.float8_e4m3fn])
def test_the_result_does_not_take_the_type_of_the_codes(codes):
    t = fk.QTensor(np.array([-3, 7], codes), fk.QuantizationInfo(100.5))
    assert_same(doubled(t), np.float32([-603, 1407]))
    assert_same(thousandths(t), np.float32([-301_500, 703_500]))


def test_a_packed_tensor_stands_for_its_values(rng):
    t = fk.quantize(rng.standard_normal((2, 64), np.float32), "mxfp4")
    assert_same(doubled(t), 2 * np.asarray(t))


def test_numba_functions_that_it_calls_see_current_values():
    gain = 2

    @numba.njit("int64(int64)")
    def inner(x):
        return x * gain

    @numba.njit
    def outer(x):
        return inner(x) + 1

    function, x = fk.vectorize(lambda x: outer(x)), np.int32([1, 2])
    assert function(x).tolist() == [3, 5]
    gain = 10
    assert function(x).tolist() == fk.fuse(lambda x: function(x))(x).tolist() == [11, 21]
