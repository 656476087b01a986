"""`fake_quantize`: values as they come back from a quantization, a scheme or a format."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from fastk.arithmetic.computed import types_of
from fastk.arithmetic.operand import Operand, OperandLike
from fastk.core.arrays import adapter_of_class, as_array, is_lazy
from fastk.core.data_type import DataType, ElementType, Kind, TypeLike, element_type
from fastk.core.policies import RoundingPolicy
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import CodedTensor, QTensor, type_of
from fastk.formats.codec import compute_lane, encode
from fastk.formats.registry import get_format
from fastk.ir.lane import F32, F64
from fastk.ir.vec import Vec
from fastk.kernels.elementwise import traced
from fastk.kernels.evaluation import float_value
from fastk.kernels.function import Function, Symbolic, aliased
from fastk.kernels.operation import OPERATIONS, Out, TensorLike
from fastk.kernels.options import Options
from fastk.ops.conversions import dequantize
from fastk.ops.stochastic import Rounds
from fastk.quantization.packing.quantizing import check_no_search, quantize
from fastk.quantization.schemes.named import SCHEMES, get_scheme
from fastk.quantization.schemes.scheme import Scheme
from fastk.system.loading import constant_when_traced

_OPTIONS = "quantization", "dtype", "rounding", "seed"
#: Other libraries' versions of `fake_quantize`. `torch.compile` cannot trace the import of an adapter, so that happens
#: in `_library_of`, which it only calls. That function can return no more than a name, so it leaves the version here.
_OF_LIBRARIES = SimpleNamespace()


def _real_type(element: ElementType) -> ElementType:
    return element if element.kind is Kind.FLOAT else DataType.F32


class _RoundTrip(Rounds):
    """Quantizes and dequantizes. Without a `quantization`, it casts to the format `dtype` and back instead."""

    def call_with(self, x: Any, out: Any, options: dict[str, Any]) -> Any:
        return _round_trip.call(x, out, *[options[name] for name in _OPTIONS])

    def trace(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        there, back = ("cast", "cast") if options.quantization is None else ("quantize", "dequantize")
        element = None if dst else _real_type(next(iter(types_of(sources)), DataType.F64))
        coded = traced(there, *sources, **options._asdict())
        result = traced(back, coded, dst=dst, dtype=element, keeps_order=options.keeps_order)
        (x,) = sources
        if isinstance(x, Operand) and x.info.data_type.kind is Kind.INTEGER:
            return result
        # Many types of codes have no NaN, and would hide it as an ordinary value.
        is_nan = float_value(x, compute_lane(x.info.data_type) if isinstance(x, Operand) else F64).is_nan()
        nan = encode(Vec.constant(math.nan, F32), result.info.data_type)
        return Operand(result.info, is_nan.select(nan, result.stored))


OPERATIONS["fake_quantize"] = _RoundTrip(name="fake_quantize", sources=("x",), options=_OPTIONS)
_round_trip = Function(OPERATIONS["fake_quantize"])


def target_of(given: Any) -> QuantizationInfo | Scheme | ElementType:
    """What the `q` of `fake_quantize` stands for. A name is first looked up among the schemes, so "int8" is one."""
    if isinstance(given, QuantizationInfo | Scheme):
        return given
    if isinstance(given, str):
        try:
            return get_scheme(given) if given.lower() in SCHEMES else get_format(given)
        except ValidationError:
            raise ValidationError(
                f"q is {given!r}; name a float type, a format or one of {', '.join(SCHEMES)}"
            ) from None
    if (element := element_type(given, "q")).kind is not Kind.FLOAT:
        raise ValidationError(f"q is {element}; use a QuantizationInfo, a scheme, a float type or a format")
    return element


@constant_when_traced
def _library_of(cls: type) -> str:
    """The attribute of `_OF_LIBRARIES` that has the version for tensors of `cls`, or "" if they need none."""
    function = getattr(adapter_of_class(cls), "fake_quantize", None)
    if function is None:
        return ""
    name: str = function.__module__.rpartition(".")[2]
    setattr(_OF_LIBRARIES, name, function)
    return name


def fake_quantize(
    x: TensorLike,
    quantization: QuantizationInfo | Scheme | TypeLike | None = None,
    dtype: TypeLike | None = None,
    *,
    rounding: RoundingPolicy | str = "to_nearest_even",
    method: str = "minmax",
    importance: TensorLike | None = None,
    tensor_scale: float | None = None,
    seed: int | None = None,
    out: Out = None,
    q: QuantizationInfo | Scheme | TypeLike | None = None,
) -> Any:
    """`x` quantized and dequantized again, or cast to a format and back, in its own float type or else in float32.

    `quantization`, or `q`, is a `QuantizationInfo`, a scheme, a float type or a format, or the name of one of the last
    three. The options are those of `quantize`, so `dtype` is the type of the codes for a `QuantizationInfo`. A torch
    tensor gives a torch tensor, with a straight-through gradient.

    >>> fake_quantize(np.float32([0.3, 5.2, -7]), "mxfp4")
    array([ 0.5,  6. , -6. ], dtype=float32)
    """
    q = quantization if q is None else aliased(quantization, q, "quantization")
    if library := _library_of(type(x)):
        options = {"rounding": rounding, "method": method, "tensor_scale": tensor_scale, "seed": seed, "out": out}
        return getattr(_OF_LIBRARIES, library)(x, q, dtype, importance=importance, **options)
    target = q if type(q) is QuantizationInfo else target_of(q)
    if not isinstance(target, Scheme):
        check_no_search(method, importance, tensor_scale)
        if isinstance(target, QuantizationInfo):
            return _round_trip.call(x, out, target, dtype, rounding, seed)
        if dtype is not None:
            raise ValidationError(f"dtype is {dtype!r}, but {target} has no other codes; leave it out")
        return _round_trip.call(x, out, None, target, rounding, seed)
    x = x if isinstance(x, CodedTensor | Symbolic) or is_lazy(x) else as_array(x, "x")
    t = quantize(
        x, target, dtype, rounding=rounding, method=method, importance=importance, tensor_scale=tensor_scale, seed=seed
    )
    own = DataType.F32 if isinstance(x, QTensor) else type_of(x, "x")
    return dequantize(t, _real_type(own) if out is None else None, out=out)
