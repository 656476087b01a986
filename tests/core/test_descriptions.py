"""`DataType`, `TensorInfo`, `QuantizationInfo`, `Status`, and what a number stands for."""

import copy
import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastk.core.data_type import DataType
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import as_float, as_fraction
from fastk.core.status import Status, ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import QTensor
from fastk.system.cpu_info import CPUInfo
from tests.reference import integer


@pytest.mark.parametrize("spelling", [DataType.U8, "U8", "uint8", np.uint8, np.dtype("u1")])
def test_spellings_of_a_type(spelling):
    assert TensorInfo((2,), spelling).data_type is DataType.U8


def test_no_name_means_another_type_in_numpy():
    for member in DataType:
        assert TensorInfo((2,), member.name).data_type is member
        try:
            theirs = np.dtype(member.name.lower())
        except TypeError:
            continue
        if theirs != member.dtype:
            with pytest.raises(ValidationError, match=f"in NumPy but '{member}'.*'{member.name}'"):
                TensorInfo((2,), member.name.lower())


def test_limits_of_types():
    assert (DataType.F32.min, DataType.F32.max) == (np.finfo("f4").min, np.finfo("f4").max)
    assert (DataType.C64.max, DataType.F16.max, DataType.QF8_E4M3FN.min) == (DataType.F32.max, 65504, -448)
    assert (DataType.S4.min, DataType.QASYMM8.max, DataType.BOOL.max) == (-8, 255, 1)


@pytest.mark.parametrize(
    ("dtype", "zero_point", "name"),
    [
        ("uint8", 3, "QASYMM8"),
        ("int8", 0, "QASYMM8_SIGNED"),
        ("uint16", 3, "QASYMM16"),
        ("int16", 0, "QSYMM16"),
        ("int16", 3, "QASYMM16_SIGNED"),
    ],
)
def test_quantization_makes_a_quantized_type(dtype, zero_point, name):
    q = QuantizationInfo(0.5, zero_point)
    described = TensorInfo.of(QTensor(np.zeros(2, dtype), q))
    assert described == TensorInfo((2,), dtype, q) == TensorInfo((2,), DataType[name], q)
    assert described.data_type is DataType[name]


def test_tensor_info_is_an_immutable_value():
    x = np.zeros((4, 6), np.int16)
    assert TensorInfo.of(x) == TensorInfo([4, 6], "s16", strides=(12, 2))
    assert TensorInfo.of(x).strides is None
    info = TensorInfo.of(x[::-1, ::2])
    assert (info.shape, info.strides) == ((4, 3), (-12, 4))
    assert {info} == {pickle.loads(pickle.dumps(info))}
    with pytest.raises(AttributeError):
        info.shape = (1,)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (((-1,), "U8"), "shape"),
        (((2.0,), "U8"), "shape"),
        ((None, "U8"), "shape"),
        (((2**40, 2**40), "U8"), "shape"),
        (((1,) * 65, "U8"), "shape"),
        (((2,), object), "data_type"),
        (((2,), None), "data_type"),
        (((2,), "U8", 0.5), "quantization"),
        (((2,), "U8", None, (1, 1)), "strides"),
        (((2,), "U8", None, (2**63,)), "strides"),
        (((2,), "f32", QuantizationInfo(1)), "float32"),
        (((2,), "qsymm16", QuantizationInfo(1, 5)), "zero_point"),
        (((2,), "U8", QuantizationInfo(1, 256)), "zero_point"),
        (((2,), "s8", QuantizationInfo([1, 1], [0, -129], 0)), "zero_point"),
        (((2, 3), "U8", QuantizationInfo([1, 1], axis=1)), "scale"),
        (((2, 3), "U8", QuantizationInfo([1, 1], axis=2)), "axis"),
        (((2, 5), "U8", QuantizationInfo(np.ones((2, 2)), axis=1, block_size=2)), "scale"),
    ],
)
def test_bad_tensor_info_is_refused(arguments, named):
    with pytest.raises(ValidationError, match=named):
        TensorInfo(*arguments)


@pytest.mark.parametrize(
    "scale", [np.nan, np.inf, -np.inf, 1e39, 1e-50, 10**400, "0.5", None, 1j, [1, np.nan], [[1], [1, 2]]], ids=type
)
def test_bad_scales_are_refused(scale):
    with pytest.raises(ValidationError, match="scale"):
        QuantizationInfo(scale, axis=0)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        *[((1, zero_point), "zero_point") for zero_point in (0.5, np.nan, "3", None, 2**70, 2**63)],
        (([1, 2], [0, 0, 0], 0), "zero_point"),
        (([1, 2],), "axis"),
        (([1, 2], 0, 0.0), "axis"),
        ((np.ones((2, 2)), 0, 0), "block_size"),
        (([1, 2], 0, 0, 0), "block_size"),
        (([1, 2], 0, None, 2), "axis"),
    ],
)
def test_bad_parameters_are_refused(arguments, named):
    with pytest.raises(ValidationError, match=named):
        QuantizationInfo(*arguments)


def test_quantization_is_an_immutable_value():
    scales = np.array([0.5, 0.1], np.float32)
    q = QuantizationInfo(scales, 3, axis=0)
    scales[0] = 9
    assert {q} == {QuantizationInfo([0.5, 0.1], [3, 3], 0), pickle.loads(pickle.dumps(q)), copy.deepcopy(q)}
    assert q != QuantizationInfo([0.5, 0.1], 3, axis=1)
    with pytest.raises(AttributeError):
        q.axis = 1
    with pytest.raises(AttributeError):
        del q.axis
    with pytest.raises(ValueError, match="read-only"):
        q.scale[0] = 1


def test_scales_are_float32():
    assert QuantizationInfo(0.1).scale == float(np.float32(0.1)) == QuantizationInfo(Fraction(1, 10)).scale


@pytest.mark.parametrize(
    "q", [QuantizationInfo(0.1, 3), QuantizationInfo(1e-9), QuantizationInfo([0.023529399, 1e-3 / 3], 1, 0)]
)
def test_the_repr_keeps_every_digit(q):
    assert eval(repr(q)) == q


def test_status():
    assert Status()
    Status().raise_if_error()
    failure = Status.failure(ValueError("why"))
    assert not failure
    with pytest.raises(ValidationError, match="why"):
        failure.raise_if_error()


def test_cpu_info_is_plausible():
    cpu = CPUInfo.get()
    assert cpu.model
    assert cpu.num_cpus >= 1
    assert 0 < cpu.l1_cache_size <= cpu.l2_cache_size


@given(st.integers(-(10**6), 10**6), st.integers(1, 2**20))
def test_a_quotient_stands_for_its_fraction(numerator, denominator):
    assert as_fraction(numerator / denominator) == Fraction(numerator, denominator)


@given(st.data(), st.sampled_from([16, 32, 64]))
def test_a_float_stands_for_the_simplest_fraction_that_rounds_to_it(data, bits):
    number = np.dtype(f"float{bits}").type(data.draw(st.floats(-1024, 1024, width=bits)))
    assert as_fraction(number) == integer.fraction(number)


@pytest.mark.parametrize(
    ("number", "nearest"),
    [
        (2**60 + 2**36 + 1, 2**60 + 2**37),
        (2**60 + 2**36, 2**60),
        (2**128 - 2**103 - 1, 2**128 - 2**104),
        (2**128 - 2**103, np.inf),
        (-(2**1100), -np.inf),
    ],
    ids=range(5),
)
def test_an_integer_is_rounded_to_float32_once(number, nearest):
    assert as_float(number, 32) == nearest
