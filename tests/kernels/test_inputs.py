"""Every form of input works, and every refusal is clear and writes nothing."""

import array
import ctypes
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastk as fk
from fastk.jit.codegen.engine import compilation_count
from fastk.kernels.function_kernel import KERNELS
from tests.layouts import assert_same, place

Q = fk.QuantizationInfo(0.5, 3)
TABLE = np.arange(256, dtype=np.uint8)[::-1]
FUNCTIONS = {
    **{
        name: lambda x, name=name: getattr(fk, name)(x, x)
        for name in [
            "mul",
            "add",
            "sub",
            "div",
            "minimum",
            "maximum",
            "less",
            "less_equal",
            "greater",
            "greater_equal",
            "equal",
            "not_equal",
        ]
    },
    **{name: getattr(fk, name) for name in ["abs", "conj", "sqrt", "exp", "log", "sigmoid", "tanh"]},
    **{
        name: lambda x, name=name: getattr(fk, name)(x, -1)
        for name in ["min", "max", "minmax", "argmin", "argmax", "sort"]
    },
    "topk": lambda x: fk.topk(x, 1),
    "clamp": lambda x: fk.clamp(x, 3, 9),
    "cast": lambda x: fk.cast(x, np.float16),
    "where": lambda x: fk.where(x, x, 7),
    "lut": lambda x: fk.lut(fk.cast(x, np.uint8), TABLE),
    "quantize": lambda x: fk.quantize(x, Q),
    "dequantize": lambda x: fk.dequantize(fk.QTensor(x, Q)),
    "requantize": lambda x: fk.requantize(x, Q),
    "calibrate": lambda x: fk.calibrate(x).scale,
    "fused": fk.fuse(lambda x: x * x + 1),
}


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


def read_only(x):
    x.flags.writeable = False
    return x


def mapped(x, folder):
    memory = np.memmap(folder / "array", x.dtype, "w+", shape=x.shape)
    memory[...] = x
    return memory


FORMS = {
    "sliced": lambda x, _: place(x, "step3"),
    "reversed": lambda x, _: place(x, "reversed"),
    "fortran": lambda x, _: np.asfortranarray(x),
    "broadcast": lambda x, _: np.broadcast_to(x[0], x.shape),
    "0-d": lambda x, _: x[1, 1, ...],
    "empty": lambda x, _: x[:0],
    "read-only": lambda x, _: read_only(x),
    "unaligned": lambda x, _: place(x, "unaligned"),
    "byte-swapped": lambda x, _: place(x, "byte_swapped"),
    "memory-mapped": mapped,
    "64 dimensions": lambda x, _: place(x, "padded").reshape(4, *[1] * 62, 6),
    "8 dimensions": lambda x, _: np.resize(x, (3,) * 8)[(slice(2),) * 8].T,
    "subclass": lambda x, _: x.view(type("Subclass", (np.ndarray,), {})),
    "list of scalars": lambda x, _: list(x[0]),
    "memoryview": lambda x, _: memoryview(x),
    "array.array": lambda x, _: array.array("h", x[0]),
    "ctypes": lambda x, _: (ctypes.c_int16 * 6)(*x[0]),
    "DLPack": lambda x, _: OnlyDLPack(x),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_through_every_function(tmp_path, form):
    given = FORMS[form](np.arange(24, dtype=np.int16).reshape(4, 6) * 7 % 13, tmp_path)
    plain = np.array(np.from_dlpack(given) if form == "DLPack" else given, np.int16, order="C", subok=False)
    for name, function in FUNCTIONS.items():
        actual, expected = (each if isinstance(each, tuple) else (each,) for each in (function(given), function(plain)))
        for a, b in zip(actual, expected, strict=True):
            assert type(a) is type(b), name
            assert_same(np.asarray(a), np.asarray(b), name)


@pytest.mark.parametrize(
    "form", ["byte-swapped", "memory-mapped", "subclass", "memoryview", "array.array", "ctypes", "DLPack"]
)
def test_writable_forms_as_out(tmp_path, form):
    out = FORMS[form](np.zeros((4, 6), np.int16), tmp_path)
    for value in 5, 6:
        assert fk.add(np.int16([value]), 300, out=out) is out
        assert (np.asarray(np.from_dlpack(out) if form == "DLPack" else out) == 300 + value).all()


def test_bytes_are_uint8():
    out = bytearray(2)
    fk.add(b"\x01\xff", 1, out=out)
    assert out == b"\x02\xff"


U8, F32, C64 = np.ones(4, np.uint8), np.ones(4, np.float32), np.ones(4, np.complex64)
T, CHANNELS = fk.QTensor(U8, Q), fk.QTensor(np.ones((2, 2), np.uint8), fk.QuantizationInfo([1, 2], axis=1))
REFUSALS = [
    (lambda out: fk.mul(U8, np.ones(3, np.uint8), out=out), "do not broadcast"),
    (lambda out: fk.mul(np.ones((2, 4), np.uint8), U8, out=out), "out has shape"),
    *[
        (lambda out, scale=scale: fk.mul(U8, U8, scale=scale, out=out), "scale")
        for scale in (0, -1, np.nan, np.inf, "1", 1j, None, U8, 10**5000)
    ],
    (lambda out: fk.mul(U8, U8, overflow="clip", out=out), "overflow is 'clip'.*'saturate'"),
    (lambda out: fk.mul(U8, U8, rounding=2, out=out), "rounding is 2"),
    (lambda out: fk.mul(U8, U8, dtype=np.int8, out=out), "dtype is int8, but out is uint8"),
    (lambda out: fk.mul(U8, U8, dtype="text"), "dtype"),
    (lambda out: fk.mul(U8, np.nan, out=out), "no integer result"),
    (lambda out: fk.mul(U8, None, out=out), "b has the unsupported type"),
    (lambda out: fk.mul(U8, [[1], [2, 3]], out=out), "b is a list"),
    (lambda out: fk.mul(U8, np.ones(4, "U1"), out=out), "b has the unsupported type"),
    (lambda out: fk.mul(U8.astype(np.longdouble), 2, out=out), "a has the unsupported type"),
    (lambda out: fk.mul(np.ma.masked_array(U8), U8, out=out), "mask"),
    (lambda out: fk.mul(U8, U8, out=np.ma.masked_array(out)), "mask"),
    (lambda out: fk.mul(U8, U8, out=read_only(out)), "read-only"),
    (lambda out: fk.mul(U8, U8, out=np.lib.stride_tricks.as_strided(out, (2, 4), (0, 1))), "share memory"),
    (lambda out: fk.mul(U8, U8, out=[0] * 4), "out is a list"),
    (lambda out: fk.mul(U8, U8, out=np.uint8(0)), "out"),
    (lambda out: fk.mul(U8.astype(np.uint64), U8.astype(np.int8)), "no safe common type"),
    (lambda out: fk.mul(F32.astype(ml_dtypes.float8_e5m2), F32), "no safe common type"),
    (lambda out: fk.mul(C64, U8, out=out), "complex"),
    (lambda out: fk.mul(F32, 1j), "complex"),
    (lambda out: fk.div(C64, C64), "no complex"),
    (lambda out: fk.less(C64, C64), "no order"),
    (lambda out: fk.mul(T, U8, quantization=Q, out=out), "plain array"),
    (lambda out: fk.mul(T, T, out=out), "quantization="),
    (lambda out: fk.exp(T), "quantization="),
    (lambda out: T + T, "quantization="),
    (lambda out: fk.mul(T, T, overflow="wrap", quantization=Q, out=out), "always saturate"),
    (lambda out: fk.mul(T, T, quantization=fk.QuantizationInfo(1), out=fk.QTensor(out, Q)), "give only one"),
    (lambda out: fk.mul(T, T, quantization=fk.QuantizationInfo(1, 300), out=out), "zero_point 300"),
    (lambda out: fk.mul(U8, U8, quantization=Q, out=out), "fastk.quantize"),
    (lambda out: fk.mul(U8, U8, convention="torch", out=out), "needs QTensors"),
    (lambda out: fk.mul(T, 2, convention="torch", quantization=Q, out=out), "needs QTensors"),
    (lambda out: fk.mul(T, T, scale=2, convention="torch", quantization=Q, out=out), "has none"),
    (lambda out: fk.add(T, T, convention="acl", quantization=Q, out=out), "not defined"),
    (lambda out: fk.sub(T, T, convention="torch", quantization=Q, out=out), "not defined"),
    (lambda out: fk.add(CHANNELS, CHANNELS, convention="torch", quantization=Q), "per-tensor"),
    (lambda out: fk.add(T, T, convention="xnnpack", quantization=fk.QuantizationInfo(1e-6), out=out), "ratio"),
    (lambda out: fk.quantize(np.ones(4), Q, convention="torch", out=out), "float32"),
    (lambda out: fk.quantize(F32, out=out), "give q"),
    (lambda out: fk.quantize(F32, 0.5, out=out), "QuantizationInfo"),
    (lambda out: fk.quantize(F32, Q, np.float16), "codes are"),
    (lambda out: fk.quantize(F32, fk.QuantizationInfo([1, 2], axis=0), out=out), "scale has shape"),
    (lambda out: fk.dequantize(U8), "QTensor"),
    (lambda out: fk.dequantize(T, out=out), "float dtype"),
    (lambda out: fk.clamp(U8, 5, 4, out=out), "min <= max"),
    (lambda out: fk.clamp(F32, np.nan, out=out), "NaN"),
    (lambda out: fk.cast(U8), "result's type"),
    (lambda out: fk.cast(T, out=out), "fastk.requantize"),
    (lambda out: fk.lut(F32, TABLE, out=out), "8 or 16 bits"),
    (lambda out: fk.lut(U8, TABLE[:0], out=out), "1 to 65536 entries"),
    (lambda out: fk.max(np.ones((0, 4), np.uint8), 0, out=out), "empty"),
    (lambda out: fk.max(U8, 1), "axis is 1"),
    (lambda out: fk.max(U8, (0, -1)), "distinct"),
    (lambda out: fk.max(U8, 0.5), "axis"),
    (lambda out: fk.max(U8, out=out), "out has shape"),
    (lambda out: fk.max(F32[None], 0, out=out), "out is uint8"),
    (lambda out: fk.max(T, out=np.zeros((), np.float32)), "out is float32"),
    (lambda out: fk.argmax(U8[None], 0, out=out), "int64"),
    (lambda out: fk.minmax(U8[None], 0, out=(out, out)), "overlaps"),
    (lambda out: fk.sort(C64), "no order"),
    (lambda out: fk.sort(CHANNELS), "dequantize"),
    (lambda out: fk.topk(U8, 5), "k is 5"),
    (lambda out: fk.topk(U8, -1), "k is -1"),
    (lambda out: fk.calibrate(F32, block_size=2), "axis"),
    (lambda out: fk.set_num_threads(0), "n is 0"),
    (lambda out: fk.TensorInfo((1,) * 65, "uint8"), "limit is 64"),
]


@pytest.mark.parametrize(("call", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_refusals(call, message):
    out = np.full(4, 77, np.uint8)
    with pytest.raises(fk.ValidationError, match=message):
        call(out)
    assert (out == 77).all()


@st.composite
def infos(draw):
    shape = draw(st.sampled_from([(), (0,), (3,), (3,), (2, 3), (2, 3), (2, 1), (2**20, 2**20)]))
    types = st.sampled_from([*fk.DataType, *["uint8", "int8", "float32", "int16"] * 8, fk.posit(9)])
    parameters = [
        None,
        None,
        Q,
        fk.QuantizationInfo(1e-30),
        fk.QuantizationInfo([1, 2, 3], axis=-1),
        fk.QuantizationInfo([[1, 2]] * 2, 0, 1, 2),
    ]
    strides = draw(st.none() | st.none() | st.tuples(*[st.integers(-9, 70)] * len(shape)))
    try:
        return fk.TensorInfo(shape, draw(types), draw(st.sampled_from(parameters)), strides)
    except fk.ValidationError:
        return fk.TensorInfo(shape, "uint8", Q)


JUNK = st.sampled_from(
    [
        None,
        0,
        1,
        -1,
        2,
        0.5,
        np.nan,
        np.inf,
        1j,
        10**30,
        Fraction(1, 3),
        True,
        "wrap",
        "floor",
        "torch",
        "litert",
        (0, 1),
        U8,
        TABLE,
        object(),
        b"x",
    ]
)


def validate_agrees_with_configure(name, data):
    kernel = KERNELS[name]
    sources = [data.draw(st.one_of(*[infos()] * 6, JUNK)) for _ in kernel.operation.sources]
    dst = data.draw(st.one_of(st.none(), st.none(), infos(), infos(), st.tuples(infos(), st.none()), JUNK))
    options = data.draw(st.dictionaries(st.sampled_from([*kernel.operation.options * 4, "other"]), JUNK, max_size=2))
    before = compilation_count()
    status = kernel.validate(*sources, dst, **options)
    assert compilation_count() == before
    if status:
        kernel().configure(*sources, dst, **options)
    else:
        with pytest.raises(fk.ValidationError) as refusal:
            kernel().configure(*sources, dst, **options)
        assert str(refusal.value) == status.description


descriptions = given(st.sampled_from(list(KERNELS)), st.data())
test_random_descriptions = settings(max_examples=250)(descriptions(validate_agrees_with_configure))
test_random_descriptions_at_length = pytest.mark.full(
    settings(max_examples=30_000)(descriptions(validate_agrees_with_configure))
)
