"""A few ways to call every registered kernel, for the tests that go through all of them."""

from typing import Any, NamedTuple

import numpy as np

import fastk as fk
from fastk.kernels.function_kernel import KERNELS
from tests import samples

U8, S8, S16, S32 = (fk.QuantizationInfo(*each) for each in ((0.03, 120), (0.05, -8), (1e-3, 0), (2e-5, 0)))
QU8, QS8, QS16, QS32 = ("uint8", U8), ("int8", S8), ("int16", S16), ("int32", S32)
POSIT8, POSIT16, POSIT32 = map(fk.posit, (8, 16, 32))
BF16, F8 = "bfloat16", "float8_e4m3fn"


class Call(NamedTuple):
    """Types are names, formats, or (name, quantization). Without a `dst` the result is inferred."""

    kernel: str
    sources: tuple
    dst: Any = None
    options: dict = {}  # noqa: RUF012

    def __str__(self):
        types = [str(each[0] if isinstance(each, tuple) else each) for each in (*self.sources, self.dst) if each]
        return "-".join(
            [self.kernel, *types, *[str(value)[:12] for key, value in self.options.items() if key != "table"]]
        )

    @property
    def is_elementwise(self):
        return "axis" not in KERNELS[self.kernel].operation.options

    def tensors(self, rng, shapes):
        return [tensor(each, drawn(rng, each, shape)) for each, shape in zip(self.sources, shapes, strict=True)]

    def configured(self, tensors, dst=None):
        infos = [fk.TensorInfo.of(each) for each in tensors]
        if dst is None and self.dst:
            dst = info(self.dst, np.broadcast_shapes(*[each.shape for each in infos]))
        kernel = KERNELS[self.kernel]()
        kernel.configure(*infos, dst, **self.options)
        return kernel


def info(type, shape):
    return fk.TensorInfo(shape, *type if isinstance(type, tuple) else (type,))


def drawn(rng, type, shape):
    """Random codes, with a share of the edge values."""
    dtype = info(type, ()).data_type.dtype
    if dtype.kind in "Vb" or dtype.name.startswith("float8"):
        return (
            rng.integers(0, 2 if dtype.kind == "b" else 256**dtype.itemsize, shape)
            .astype(f"u{dtype.itemsize}")
            .view(dtype)
        )
    return np.asarray(
        np.where(rng.random(shape) < 0.02, rng.choice(samples.edges(dtype), shape), samples.noise(rng, dtype, shape))
    )


def tensor(type, codes):
    if isinstance(type, tuple):
        return fk.QTensor(codes, type[1])
    return fk.CustomTensor(codes, type) if isinstance(type, fk.Format) else codes


def codes(tensor):
    return tensor if isinstance(tensor, np.ndarray) else tensor.data


def _calls():
    real = ("uint8", "int16", "int32", "int64", "float16", "float32", "float64", BF16, F8, POSIT16, POSIT32)
    for name in "mul", "add", "sub", "div", "minimum", "maximum":
        yield from (Call(name, (each, each)) for each in real)
        yield from (Call(name, (each, each), each) for each in (QU8, QS16))
    for type, scale in (("uint8", 1 / 255), ("int16", 2**-15), ("int16", 1 / 255), ("uint16", np.pi), ("int32", 0.3)):
        yield Call("mul", (type, type), None, {"scale": scale})
    for convention in "litert", "xnnpack", "onnxruntime", "torch":
        yield from (Call(name, (QS8, QS8), QS8, {"convention": convention}) for name in ("mul", "add"))
        yield Call("quantize", ("float32",), QS8, {"convention": convention})
    yield Call("mul", (QU8, QU8), QU8, {"convention": "acl"})
    yield from (Call("complex_mul", each) for each in (("complex64",) * 2, ("complex128", "float64")))
    yield from (Call(name, ("complex64",) * count) for name, count in (("conj", 1), ("add", 2)))
    yield from (Call("abs", (each,)) for each in ("int8", "float32"))
    yield from (Call("clamp", (each,), None, {"min": 0, "max": 3}) for each in ("uint8", "float16", "float32", QS8))
    for name in "sqrt", "exp", "log", "sigmoid", "tanh":
        yield from (Call(name, (each,), each) for each in ("float16", "float32", "float64", QU8, POSIT8))
    for other in "uint8", "int32", "uint64", "int4", "float16", BF16, F8, POSIT16:
        yield from (Call("cast", (a,), b) for wide in ("float32", "float64") for a, b in ((wide, other), (other, wide)))
    yield from (Call("cast", (a,), b) for a, b in (("int16", "uint8"), ("int32", "int8"), ("uint32", "int16")))
    for type in "uint8", "int16", "float32", "float64":
        yield Call("lut", ("int8",), None, {"table": drawn(np.random.default_rng(0), type, 256)})
    yield from (Call("quantize", ("float32",), each) for each in (QU8, QS16, QS32))
    yield from (Call("dequantize", (each,)) for each in (QU8, QS32))
    yield from (Call("requantize", (QS32,), QS8, options) for options in ({}, {"convention": "litert"}))
    yield from (Call("where", ("bool", each, each)) for each in ("uint8", "float32"))
    for name in "less", "less_equal", "greater", "greater_equal", "equal", "not_equal":
        yield from (Call(name, (each, each)) for each in ("uint8", "float32"))
    for type in QU8, "int16", "float32", POSIT16:
        for name in "min", "max", "minmax", "argmin", "argmax":
            yield from (Call(name, (type,), None, {"axis": axis}) for axis in (None, 0, -1))
        for axis in 0, -1:
            yield from (
                Call("sort", (type,), None, {"axis": axis}),
                Call("topk", (type,), None, {"axis": axis, "k": 1}),
            )
    yield from (Call("absdiff", (each, each)) for each in ("uint8", "int16", "float32"))
    yield from (Call("neg", (each,)) for each in ("int8", "float16", "complex64"))
    yield from (Call("abs", (each,)) for each in ("complex64", "complex128"))
    yield from (Call(name, ("int16", "uint8")) for name in ("shift_left", "shift_right"))
    yield from (Call(f"bitwise_{name}", ("uint8", "uint8")) for name in ("and", "or", "xor"))
    yield Call("bitwise_not", ("int32",))
    yield Call("lut", ("uint16",), None, {"table": drawn(np.random.default_rng(0), "uint8", 40000)})
    for type in "uint8", "int64", "float32", "float64", BF16, QS8, POSIT16, "complex64":
        yield Call("sum", (type,), None, {"axis": -1})
        yield Call("mean", (type,), None, {"axis": 0})
    yield from (Call("dot", pair) for pair in [("uint8", "int8"), (QS8, "float32"), ("float64",) * 2, (POSIT16,) * 2])
    for convention in "xnnpack_arm64", "onnxruntime_arm64":
        yield from (Call(name, (QS8, QS8), QS8, {"convention": convention}) for name in ("mul", "add"))
    yield Call("requantize", (QS32,), QS8, {"convention": "xnnpack"})
    for name, count in ("sin", 1), ("cos", 1), ("atan2", 2), ("pow", 2):
        yield from (Call(name, (each,) * count, each) for each in ("float16", "float32", "float64", QU8))


CALLS = list(_calls())
