"""The table of what is timed, against which peers, and the ratio that it should reach."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

import fastk as fk
from bench.general_peers import JAX, NUMKONG
from bench.operands import BROADCAST, STRIDED, Element
from bench.peers import Peer


@dataclass(frozen=True)
class Workload:
    name: str
    family: str
    function: str | Callable
    """The name of a fastk function, or a body to fuse."""
    sources: tuple
    """`Element`s and Python numbers."""
    dst: Element | None
    """None where the operation is not elementwise."""
    peers: tuple[Peer, ...]
    target: float = 1
    options: dict = field(default_factory=dict)
    constants: dict = field(default_factory=dict)
    """Further names for the peers' code."""
    scratch: type | None = None
    """The type of the peers' `tmp`, where it is not the output's."""
    layout: str = "dense"
    """The layout that the operands naturally have."""
    row: int | str | None = None
    """Fixes the length of the last axis: a number, or "all" for a single row."""
    image: bool = False
    light: bool = True
    """Whether memory, not arithmetic, should bound it on large arrays."""

    @property
    def kernel(self):
        """Its key in `fastk.kernels.KERNELS`."""
        return "complex_mul" if self.function == "mul" and self.dst == C64 else self.function

    @property
    def awkward_layouts(self):
        if self.row or self.layout != "dense":
            return ()
        layouts = STRIDED
        # Repeated in place, exp and log would soon see nothing but infinities and NaNs.
        if self.dst == self.sources[0] and self.function not in ("exp", "log"):
            layouts += ("in_place",)
        if len(self.sources) > 1 and isinstance(self.sources[-1], Element):
            layouts += BROADCAST
        return layouts


BOOL, U8, S16, S32 = map(Element, (np.bool_, np.uint8, np.int16, np.int32))
F16, F32, F64, C64 = map(Element, (np.float16, np.float32, np.float64, np.complex64))
BF16, F8 = Element(ml_dtypes.bfloat16), Element(ml_dtypes.float8_e4m3fn)
POSIT16 = Element(np.uint16, posit=True)
COUNTS = Element(np.int64, values=(1, 10**9))
POSITIVE = Element(np.float32, values=(0.01, 100))
ANGLES = Element(np.float32, values=(-1000, 1000))
QU8, QS8 = Element(np.uint8, 0.03, 120), Element(np.int8, 0.03, -8)
QU8_B, QS8_B = replace(QU8, scale=0.02, zero_point=131), replace(QS8, scale=0.02, zero_point=3)
QU8_OUT, QS8_OUT = replace(QU8, scale=0.07), replace(QS8, scale=0.07)
ACCUMULATORS = Element(np.int32, 1e-4, values=(-50_000, 50_000))
TABLE = np.random.default_rng(0).permutation(256).astype(np.uint8)

REPRESENTATIVE = ("mul_u8_255", "mul_qu8", "mul_f32", "add_s16", "clamp_u8", "quantize_u8", "max_qu8")
"""These run in every layout. The rest run in their own and in one drawn at random."""

WORKLOADS: dict[str, Workload] = {}


def _add(name, function, sources, dst, peers, target=1, **fields):
    """The workload joins the `family` that was named last."""
    general = [Peer(library, codes[name]) for library, codes in (("jax", JAX), ("numkong", NUMKONG)) if name in codes]
    WORKLOADS[name] = Workload(name, family, function, sources, dst, (*peers, *general), target, **fields)


def _each(target=None, **code):
    return [Peer(library, text, target) for library, text in code.items()]


def _ufunc(name, operands="a, b", *, torch=None, opencv=None):
    """The peers for an operation that NumPy and PyTorch have, and perhaps OpenCV."""
    peers = _each(numpy=f"np.{name}({operands}, out=out)", torch=f"torch.{torch or name}({operands}, out=out)")
    return peers + (_each(opencv=f"cv2.{opencv}({operands}, out)") if opencv else [])


family = "Saturating integers"  # NumPy and PyTorch wrap, and take several passes to do anything else.
for name, element, scale, target in (
    ("u8_255", U8, 1 / 255, 3),
    ("q15", S16, 2**-15, 2),
    ("u8", U8, 1, 1),
    ("s16", S16, 1, 1),
):
    peers = _each(opencv=f"cv2.multiply(a, b, out, {scale})")
    _add(f"mul_{name}", "mul", (element, element), element, peers, target, options={"scale": scale})
_add("mul_u8_to_s16", "mul", (U8, U8), S16, _each(opencv="cv2.multiply(a, b, out, 1, cv2.CV_16S)"))
_add("mul_s32_wrap", "mul", (S32, S32), S32, _ufunc("multiply"), options={"overflow": "wrap"})
_add("mul_u8_scalar", "mul", (U8, 1.5), U8, _each(opencv="cv2.convertScaleAbs(a, out, b)"))
_add("add_u8_scalar", "add", (U8, -20), U8, _each(opencv="cv2.add(a, b, out)"))
for name, element in ("u8", U8), ("s16", S16):
    for function, opencv in ("add", "add"), ("sub", "subtract"):
        peers = _each(opencv=f"cv2.{opencv}(a, b, out)")
        _add(f"{function}_{name}", function, (element, element), element, peers)
DIVISOR = replace(U8, values=(1, 255))  # OpenCV's x/0 is 0
_add("div_u8", "div", (U8, DIVISOR), U8, _each(opencv="cv2.divide(a, b, out)"), light=False)
peers = _each(numpy="np.floor_divide(a, b, out=out)")
_add("div_s64", "div", (COUNTS, COUNTS), COUNTS, peers, options={"rounding": "floor"}, light=False)
_add("absdiff_u8", "absdiff", (U8, U8), U8, _each(opencv="cv2.absdiff(a, b, out)"))
_add("abs_s16", "abs", (S16,), S16, _each(opencv="cv2.absdiff(a, 0, out)"))

family = "Floats and complex numbers"
_add("mul_f16", "mul", (F16, F16), F16, _ufunc("multiply", opencv="multiply")[1:], 1.5)
_add("mul_bf16", "mul", (BF16, BF16), BF16, _each(torch="torch.mul(a, b, out=out)"), 1.5)
_add("mul_f32", "mul", (F32, F32), F32, _ufunc("multiply", opencv="multiply"), 1.2)
_add("mul_f32_scalar", "mul", (F32, 1.5), F32, _ufunc("multiply"), 1.2)
_add("mul_f64", "mul", (F64, F64), F64, _ufunc("multiply", opencv="multiply"))
_add("mul_c64", "mul", (C64, C64), C64, _ufunc("multiply"), 1.2)
_add("add_f16", "add", (F16, F16), F16, _ufunc("add", opencv="add")[1:])
for function, name in ("add", "add"), ("sub", "subtract"), ("div", "divide"):
    _add(f"{function}_f32", function, (F32, F32), F32, _ufunc(name, opencv=name))
_add("abs_f32", "abs", (F32,), F32, _ufunc("abs", "a"))
_add("conj_c64", "conj", (C64,), C64, _ufunc("conj", "a", torch="conj_physical"))

_add("abs_c64", "abs", (C64,), F32, _ufunc("abs", "a"), light=False)
_add("neg_f32", "neg", (F32,), F32, _ufunc("negative", "a"))

family = "Bits, selections and comparisons"
# NumPy's and PyTorch's left shifts wrap.
_add("shift_left_s16", "shift_left", (S16, 2), S16, _each(opencv="cv2.multiply(a, 4, out)"))
_add("shift_right_s16", "shift_right", (S16, 3), S16, _ufunc("right_shift", torch="bitwise_right_shift"))
for name in "bitwise_and", "bitwise_or", "bitwise_xor":
    _add(f"{name}_u8", name, (U8, U8), U8, _ufunc(name, opencv=name))
_add("bitwise_not_u8", "bitwise_not", (U8,), U8, _ufunc("bitwise_not", "a", opencv="bitwise_not"))

# OpenCV's float minimum and maximum drop NaNs.
_add("minimum_u8", "minimum", (U8, U8), U8, _ufunc("minimum", opencv="min"))
_add("maximum_f32", "maximum", (F32, F32), F32, _ufunc("maximum"))
for name, element, low, high, target in (("u8", U8, 20, 200, 2), ("s16", S16, -999, 999, 1), ("f32", F32, -1, 2, 1)):
    # Typed bounds halve the cost of NumPy's call.
    bounds = {"low": element.dtype(low), "high": element.dtype(high)}
    peers = _each(numpy="a.clip(low, high, out)", torch=f"torch.clamp(a, {low}, {high}, out=out)")
    options = {"min": low, "max": high}
    _add(f"clamp_{name}", "clamp", (element,), element, peers, target, options=options, constants=bounds)
peers = [Peer("torch quantized", "torch.clamp(a, 0, 3)"), Peer("numpy", "a.clip(low, high, out)")]
bounds = {"low": np.uint8(120), "high": np.uint8(220)}
_add("clamp_qu8", "clamp", (QU8,), QU8, peers, 2, options={"min": 0, "max": 3}, constants=bounds)
peers = _each(opencv="cv2.LUT(a, table, out)")
_add("lut_u8", "lut", (U8,), U8, peers, options={"table": TABLE}, constants={"table": TABLE})
peers = _each(numpy="np.where(a, b, c)", torch="torch.where(a, b, c, out=out)")
_add("where_f32", "where", (BOOL, F32, F32), F32, peers)
for function, torch, name, element in (
    ("less", "lt", "f32", F32),
    ("less_equal", "le", "s16", S16),
    ("greater", "gt", "u8", U8),
    ("greater_equal", "ge", "f32", F32),
    ("equal", "eq", "u8", U8),
    ("not_equal", "ne", "s32", S32),
):
    _add(f"{function}_{name}", function, (element, element), BOOL, _ufunc(function, torch=torch))

family = "Casts"
# OpenCV's Python module has no `convertTo`; adding zero is its general saturating cast.
COPY = _each(numpy="np.copyto(out, a, 'unsafe'); out", torch="out.copy_(a)")
TO_U8 = _each(opencv="cv2.add(a, 0, out, None, cv2.CV_8U)")
CLIP = _each(numpy="a.clip(np.int16(0), np.int16(255), out, casting='unsafe')")
_add("cast_f32_u8", "cast", (replace(F32, values=(-50, 300)),), U8, TO_U8)
_add("cast_s16_u8", "cast", (replace(S16, values=(-50, 300)),), U8, TO_U8 + CLIP)
_add("cast_u8_f32", "cast", (U8,), F32, COPY)
_add("cast_f32_f16", "cast", (F32,), F16, COPY[1:])
_add("cast_f32_bf16", "cast", (F32,), BF16, COPY)
_add("cast_f32_f8", "cast", (F32,), F8, COPY[1:] + _each(ml_dtypes=COPY[0].code), 4)
_add("cast_f8_f32", "cast", (F8,), F32, COPY[1:] + _each(ml_dtypes=COPY[0].code), 4)

family = "float8 arithmetic"
peers = _each(ml_dtypes="np.multiply(a, b, out)", torch="torch.mul(a, b, out=out)")
_add("mul_f8", "mul", (F8, F8), F8, peers, 15, light=False)
family = "Posits"
peers = _each(softposit="[(posit16(bits=x) * posit16(bits=y)).v.v for x, y in zip(a, b)]")
_add("mul_posit16", "mul", (POSIT16, POSIT16), POSIT16, peers, 1000, light=False)

family = "Quantized arithmetic"
# A convention has the full target over its own runtime and must match the others.
RUNTIMES = {"xnnpack": Peer("xnnpack"), "onnxruntime": Peer("onnxruntime"), "torch": Peer("torch operator")}
for function, sources, dst, target in (
    ("mul", (QS8, QS8_B), QS8_OUT, 2.5),
    ("add", (QS8, QS8_B), QS8_OUT, 2),
    ("quantize", (F32,), QS8, 1.2),
):
    for convention in ("litert", *RUNTIMES, *(["acl"] if function == "mul" else [])):
        peers = [peer._replace(target=None if name == convention else 1) for name, peer in RUNTIMES.items()]
        _add(f"{function}_{convention}", function, sources, dst, peers, target, options={"convention": convention})
for function, target in ("mul", 2.5), ("add", 2):
    _add(f"{function}_qu8", function, (QU8, QU8_B), QU8_OUT, RUNTIMES.values(), target)
    _add(f"{function}_qs8", function, (QS8, QS8_B), QS8_OUT, RUNTIMES.values(), target)
# On codes, a quantized difference is a weighted sum.
offset = "out_zero - (a_scale * a_zero - b_scale * b_zero) / out_scale"
peers = _each(opencv=f"cv2.addWeighted(a, a_scale / out_scale, b, -b_scale / out_scale, {offset}, out)")
_add("sub_qu8", "sub", (QU8, QU8_B), QU8_OUT, peers)

family = "Quantization"
for name, element, libraries, target in (
    ("u8", QU8, RUNTIMES, 1.2),
    ("first_axis", replace(QS8, axis=0), ("onnxruntime", "torch"), 1),
    ("last_axis", replace(QS8, axis=1), ("onnxruntime", "torch"), 1),
    ("blocks", replace(QS8, axis=1, block_size=32), ("onnxruntime",), 1),
):
    peers = [RUNTIMES[library] for library in libraries]
    _add(f"quantize_{name}", "quantize", (F32,), element, peers, target)
    _add(f"dequantize_{name}", "dequantize", (element,), F32, peers, target)
rescale = "cv2.addWeighted(a, a_scale / out_scale, a, 0, out_zero - a_zero * a_scale / out_scale, out, cv2.CV_8S)"
_add("requantize_s8", "requantize", (QS8_B,), QS8_OUT, [Peer("xnnpack", "QUANTIZE"), Peer("opencv", rescale)])
_add("requantize_s32", "requantize", (ACCUMULATORS,), QS8_OUT, _each(opencv=rescale))
rescale = "tmp.copy_(a).mul_(a_scale / out_scale).add_(out_zero).round_().clamp_(-128, 127); out.copy_(tmp)"
for name, element, options in (
    ("first_axis", replace(ACCUMULATORS, axis=0), {}),
    ("last_axis", replace(ACCUMULATORS, axis=1), {}),
    ("litert", replace(ACCUMULATORS, axis=1), {"convention": "litert"}),
):
    peers = _each(torch=rescale if element.axis else rescale.replace("a_scale", "a_scale[:, None]"))
    _add(f"requantize_{name}", "requantize", (element,), QS8_OUT, peers, options=options, scratch=np.float32)
for name, axis, across in ("f32", None, None), ("first_axis", 0, 1), ("last_axis", 1, 0):
    dim = "" if across is None else f"dim={across}"
    peers = _each(
        numpy=f"(np.maximum(a.max({across}), 0) - np.minimum(a.min({across}), 0)) / 255",
        torch=f"low, high = a.amin({dim}), a.amax({dim}); (high.clamp(min=0) - low.clamp(max=0)) / 255",
    )
    _add(f"calibrate_{name}", "calibrate", (F32,), None, peers, options={"axis": axis})

family = "Transcendental functions"
# On 8 bits, the peers that look up a table must be matched.
for function, element, opencv in (
    ("sqrt", POSITIVE, True),
    ("exp", F32, True),
    ("log", POSITIVE, True),
    ("tanh", F32, False),
):
    peers = _ufunc(function, "a") + (_each(1, opencv=f"cv2.{function}(a, out)") if opencv else [])
    _add(f"{function}_f32", function, (element,), F32, peers, 1 if function == "sqrt" else 1.5, light=False)
for function, ufunc, sources in (
    ("sin", "sin", (ANGLES,)),
    ("cos", "cos", (ANGLES,)),
    ("atan2", "arctan2", (F32, F32)),
    ("pow", "power", (POSITIVE, F32)),
):
    peers = _ufunc(ufunc, ", ".join("ab"[: len(sources)]), torch=function)
    _add(f"{function}_f32", function, sources, F32, peers, 1.5, light=False)
_add("sigmoid_f32", "sigmoid", (F32,), F32, _each(torch="torch.sigmoid(a, out=out)"), 1.5, light=False)
for function, operator, dst in (
    ("sigmoid", "LOGISTIC", Element(np.uint8, 1 / 256, 0)),
    ("tanh", "TANH", Element(np.uint8, 1 / 128, 128)),
):
    peers = [Peer("torch quantized", f"torch.{function}(a)"), Peer("xnnpack", operator, 1)]
    _add(f"{function}_qu8", function, (QU8,), dst, peers, 10)

family = "Extremes"
# NumPy and plain PyTorch work on the codes.
for function in "min", "max":
    peers = [
        *_each(numpy=f"a.{function}()"),
        *_each(1, torch=f"a.{function}()"),
        Peer("torch quantized", f"a.{function}()", 20),
    ]
    _add(f"{function}_qu8", function, (QU8,), None, peers, 1.2)
_add("max_f32", "max", (F32,), None, _each(numpy="a.max()", torch="a.max()"))
for name, element in ("qu8", QU8), ("f32", F32):
    _add(f"minmax_{name}", "minmax", (element,), None, _each(numpy="a.min(), a.max()", torch="a.aminmax()"))
for function, name, element in ("argmin", "f32", F32), ("argmax", "qu8", QU8):
    _add(f"{function}_{name}", function, (element,), None, _each(numpy=f"a.{function}()"))
for axis, side in enumerate(("first_axis", "last_axis")):
    for function, name, element, numpy, torch in (
        ("min", "f32", F32, "a.min({0})", "a.amin({0})"),
        ("max", "qu8", QU8, "a.max({0})", "a.amax({0})"),
        ("minmax", "qu8", QU8, "a.min({0}), a.max({0})", "a.amin({0}), a.amax({0})"),
        ("argmin", "f32", F32, "a.argmin({0})", "a.min({0}).indices"),
        ("argmax", "qu8", QU8, "a.argmax({0})", "a.max({0}).indices"),
    ):
        peers = _each(numpy=numpy.format(axis), torch=torch.format(axis))
        _add(f"{function}_{name}_{side}", function, (element,), None, peers, options={"axis": axis})

family = "Integer sums"
_add("sum_s16", "sum", (S16,), None, _each(numpy="a.sum()", opencv="np.int64(cv2.sumElems(a)[0])"))
_add(
    "mean_u8_first_axis",
    "mean",
    (U8,),
    None,
    _each(numpy="a.mean(0)", opencv="cv2.reduce(a, 0, cv2.REDUCE_AVG, dtype=cv2.CV_64F)[0]"),
    options={"axis": 0},
)
_add(
    "dot_u8",
    "dot",
    (U8, U8),
    None,
    _each(numpy="np.einsum('ij,ij->i', a, b, dtype=np.int64)", torch="(a.int() * b).sum(1)"),
)

family = "Sorting"
# NumPy's radix sort of 8 and 16 bits beats both its own partition and gathering by the indices.
SORT = _each(numpy="np.sort(a, kind='stable'), a.argsort(kind='stable')", torch="a.sort(stable=True)")
TOPK = _each(numpy="i = a.argsort(kind='stable')[:, : -k - 1 : -1]; np.take_along_axis(a, i, 1), i", torch="a.topk(k)")
for row, k in (8, 3), (100, 5), (1000, 10), ("all", 100):
    name = "one_row" if row == "all" else f"rows_of_{row}"
    _add(f"sort_qu8_{name}", "sort", (QU8,), None, SORT, 2, row=row, light=False)
    fields = {"options": {"k": k}, "constants": {"k": k}, "row": row, "light": False}
    _add(f"topk_qu8_{name}", "topk", (QU8,), None, TOPK, 2, **fields)
_add("sort_s16_one_row", "sort", (S16,), None, SORT[:1], 2, row="all", light=False)
# NumPy's fastest sort of floats is not stable, which does not show in the values.
peers = _each(numpy="np.take_along_axis(a, a.argsort(), 1)")
_add("sort_f32_rows_of_1000", "sort", (F32,), None, peers, 2, row=1000, light=False)
for name, row, k in ("rows_of_1000", 1000, 10), ("one_row", "all", 100):
    fields = {"options": {"k": k}, "constants": {"k": k}, "row": row, "light": False}
    _add(f"topk_f32_{name}", "topk", (F32,), None, TOPK[1:], 2, **fields)


family = "Fused chains"
MEAN, INVERSE_DEVIATION = np.float32([123.7, 116.3, 103.5]), 1 / np.float32([58.4, 57.1, 57.4])


def blend(fg, bg, alpha):
    return fk.add(fk.mul(fg, alpha, scale=1 / 255), fk.mul(bg, fk.sub(255, alpha), scale=1 / 255))


def normalize(image):
    real = fk.mul(fk.sub(fk.cast(image, np.float32), MEAN), INVERSE_DEVIATION)
    return fk.quantize(real, fk.QuantizationInfo(QS8.scale, QS8.zero_point), np.int8)


def mix(left, right):
    return fk.add(fk.mul(left, 23170, scale=2**-15), fk.mul(right, 16384, scale=2**-15))


def scaled_relu(a, b, c):
    return fk.maximum(fk.mul(fk.add(fk.mul(a, b), c), 0.5), 0)


peers = [
    Peer(
        "opencv",
        "cv2.multiply(b, cv2.bitwise_not(c, tmp), tmp, 1 / 255); cv2.add(cv2.multiply(a, c, out, 1 / 255), tmp, out)",
    ),
    Peer("torch.compile", "((a.float() * c + b.float() * (255 - c)) * (1 / 255) + 0.5).to(torch.uint8)"),
]
_add("fused_blend", blend, (U8, U8, U8), U8, peers, 2, layout="rgb_mask")
gain = (INVERSE_DEVIATION / QS8.scale).tolist()
shift = (MEAN - QS8.zero_point / np.array(gain)).tolist()
peers = [
    Peer(
        "opencv",
        f"cv2.multiply(cv2.subtract(a, {tuple(shift)}, tmp, None, cv2.CV_32F), {tuple(gain)}, out, 1, cv2.CV_8S)",
    ),
    Peer("torch.compile", "((a.float() - shift) * gain).round().clamp(-128, 127).to(torch.int8)"),
]
constants = {"shift": np.float32(shift), "gain": np.float32(gain)}
_add("fused_normalize", normalize, (U8,), QS8, peers, 2, image=True, constants=constants, scratch=np.float32)
peers = [
    Peer("opencv", "cv2.addWeighted(a, 23170 / 32768, b, 0.5, 0, out)"),
    Peer("torch.compile", "((a.int() * 23170 + b.int() * 16384 + 16384) >> 15).clamp(-32768, 32767).short()"),
]
_add("fused_q15_mix", mix, (S16, S16), S16, peers, 2)
peers = [
    Peer("opencv", "cv2.multiply(a, b, out); cv2.addWeighted(out, 0.5, c, 0.5, 0, out); cv2.max(out, 0, out)"),
    Peer("numexpr", "maximum((a * b + c) / 2, 0)"),
    Peer("torch.compile", "((a * b + c) * 0.5).clamp(min=0)"),
]
_add("fused_f32", scaled_relu, (F32, F32, F32), F32, peers, 2)
