"""`quantize`, and what it does with a scheme: check the call, make the arrays, and have their blocks encoded."""

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fastk.core.arrays import Array, as_array, detached, is_lazy
from fastk.core.data_type import DataType, Kind, TypeLike, element_type
from fastk.core.policies import Convention, RoundingPolicy, member_of
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape
from fastk.core.tensors import CodedTensor, QTensor, Tensor, as_tensor, codes_of, is_packed, lazy_adapter
from fastk.kernels.function import Function, Symbolic, aliased
from fastk.kernels.operation import OPERATIONS, Out, TensorLike
from fastk.kernels.options import is_stochastic, read_seed
from fastk.ops import conversions
from fastk.ops.casts import cast
from fastk.ops.reductions import minmax
from fastk.quantization.packing.encoders import Encoding, Inputs, Noise, encoder
from fastk.quantization.packing.tensor import PackedTensor
from fastk.quantization.packing.units import as_float32
from fastk.quantization.schemes import scales
from fastk.quantization.schemes.codes import Listed
from fastk.quantization.schemes.named import get_scheme
from fastk.quantization.schemes.reading import OWN_SCALE_TYPES, Columns, PackedArrays, packing_of, read_tensor_scale
from fastk.quantization.schemes.scheme import Scheme
from fastk.runtime.arguments import check_writable
from fastk.system.float_mode import in_ieee_mode

_METHODS = (_MINMAX := "minmax"), "mse"
_SCHEME_TYPES = str, Scheme
#: A tensor's scale lies between the first and its reciprocal, so that neither overflows beside a block's scale.
_LEAST_TENSOR_SCALE, _LARGEST = 2.0**-120, float(np.finfo(np.float32).max)
_BYTE = np.dtype(np.uint8)
_with_parameters = Function(OPERATIONS[conversions.quantize.__name__])


def quantize(
    x: TensorLike,
    quantization: QuantizationInfo | Scheme | str | None = None,
    dtype: TypeLike | None = None,
    *,
    rounding: RoundingPolicy | str = "to_nearest_even",
    convention: Convention | str | None = None,
    method: str = "minmax",
    importance: TensorLike | None = None,
    tensor_scale: float | None = None,
    seed: int | None = None,
    out: Out = None,
    q: QuantizationInfo | Scheme | str | None = None,
) -> QTensor:
    """The `QTensor` of `x` under `quantization`, or `q`: a `QuantizationInfo`, a `Scheme` or a scheme's name.

    With a `QuantizationInfo`, each code is `x / scale`, rounded by `rounding`, plus the zero point, saturated. The
    codes have the type `dtype`, else the `code_type` of the parameters, else uint8. `convention` names a runtime
    whose bits to reproduce. A `QTensor` as `out` can take the place of `quantization`.

    With a scheme, it finds the scales too, and packs the codes. `method="mse"` then searches for the scales with the
    least squared error. `importance` always does, and weighs each value's squared error: it broadcasts against `x`,
    and is finite and not negative. `tensor_scale` fixes the scale of the whole tensor, where the scheme has one.

    `rounding="stochastic"` takes a `seed`, as in `cast`.

    >>> quantize(np.float32([-1, 0.3, 99]), QuantizationInfo(0.25, 7)).data
    array([  3,   8, 255], dtype=uint8)
    """
    target = quantization if q is None else aliased(quantization, q, "quantization")
    if target is None and type(out) is PackedTensor:
        target = out.scheme
    if type(target) is QuantizationInfo or target is None or not isinstance(target, _SCHEME_TYPES):
        if method is not _MINMAX or importance is not None or tensor_scale is not None:
            check_no_search(method, importance, tensor_scale)
        return _with_parameters.call(x, out, target, dtype, rounding, convention, seed)  # type: ignore[no-any-return]
    if dtype is not None or convention is not None:
        name, value = ("convention", convention) if dtype is None else ("dtype", dtype)
        raise ValidationError(f"{name} is {value!r}, but a scheme decides that; leave it out")
    values = x if type(x) is np.ndarray else _as_source(x)
    element = values.dtype if type(x) is np.ndarray or not isinstance(values, CodedTensor) else None
    label, is_known = target if isinstance(target, str) else target.name, type(method) is type(rounding) is str
    quantizer = (_known_quantizer if is_known else _quantizer)(
        target, label, element, importance is not None, method, rounding
    )
    if tensor_scale is not None and not quantizer.scheme.tensor_scale:
        raise ValidationError(f"tensor_scale is given, but {quantizer.scheme} has none; leave it out")
    if seed is not None or quantizer.rounding is None:
        seed = read_seed({"seed": seed, "rounding": rounding})
    if type(values) is not np.ndarray and is_lazy(values):
        return lazy_adapter(values).packed.quantized(values, out, quantizer, tensor_scale, importance, seed)  # type: ignore[no-any-return]
    noise = None if seed is None else Noise(seed, values.shape, (0,) * values.ndim)
    weights = None if importance is None else read_importance(importance, values.shape)
    if out is None:
        return quantizer.new(values, tensor_scale, weights, noise)
    return quantizer.refill(out, values, tensor_scale, weights, noise)


def check_no_search(method: object, importance: object, tensor_scale: object) -> None:
    """Refuse the options that only a scheme takes."""
    is_plain = method is _MINMAX or (isinstance(method, str) and method.lower() == _MINMAX)
    if is_plain and importance is None and tensor_scale is None:
        return
    name = "method" if not is_plain else "tensor_scale" if importance is None else "importance"
    raise ValidationError(f"{name} is given, but only a scheme takes that; fastk.calibrate finds parameters")


def _as_source(x: Any) -> Any:
    """`x` as a tensor or a Dask array."""
    if isinstance(x, Symbolic):
        raise ValidationError("quantize takes a scheme only outside fused functions; pass its result in")
    if is_lazy(x):
        return x
    if lazy_adapter(x):
        return cast(x, np.float32)
    return x if type(x) is PackedTensor else as_tensor(x, "x")


def _quantizer(
    target: Scheme | str, name: str | None, dtype: np.dtype[Any] | None, is_weighted: bool, method: Any, rounding: Any
) -> "Quantizer":
    """Check the options for values of `dtype`, which is `None` for a coded tensor. Equal schemes differ in `name`."""
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise ValidationError(f"method is {method!r}; use 'minmax' or 'mse'")
    scheme, element = get_scheme(target), None if dtype is None else element_type(dtype, "x")
    if element and element.kind is Kind.COMPLEX:
        raise ValidationError(f"x is {element}; quantize its .real and .imag parts separately")
    scale_type = scheme.scale_type or (element if element in OWN_SCALE_TYPES else DataType.F32)
    policy = None if is_stochastic(rounding) else member_of(RoundingPolicy, rounding, "rounding")
    return Quantizer(scheme, scale_type, is_weighted or method.lower() == "mse", policy)


#: Checking the options takes longer than quantizing a few thousand values.
_known_quantizer = lru_cache(maxsize=64)(_quantizer)


def check_broadcasts(own: Shape, shape: Shape) -> None:
    """Refuse an importance whose `own` shape does not suit values of `shape`."""
    if len(own) > len(shape) or any(n not in (1, wanted) for n, wanted in zip(own[::-1], shape[::-1], strict=False)):
        raise ValidationError(f"importance has shape {own}, which does not broadcast to the shape {shape} of x")


def read_importance(given: Any, shape: Shape) -> Array:
    """`given` as float32 weights with the rank of `shape`, and only one index along each axis that repeats."""
    weights = np.asarray(given) if isinstance(given, CodedTensor) else as_array(detached(given), "importance")
    check_broadcasts(weights.shape, shape)
    if element_type(weights.dtype, "importance").kind is Kind.COMPLEX:
        raise ValidationError(f"importance is {weights.dtype}; use real weights")
    distinct = [slice(None) if stride else slice(1) for stride in weights.strides]
    weights = weights[(*[None] * (len(shape) - weights.ndim), *distinct, ...)]
    low, high = map(float, minmax(weights)) if weights.size else (0, 0)
    if not 0 <= low <= high < math.inf:
        raise ValidationError(f"importance ranges from {low:g} to {high:g}; use finite weights that are not negative")
    if weights.dtype.itemsize == 8 and high and not 2.0**-60 < high < 2.0**60:  # Only their ratios matter.
        weights = np.ldexp(weights, -math.frexp(high)[1])
    return weights if weights.dtype == np.float32 else as_float32(weights)


def _refusal(scheme: Scheme) -> ValidationError:
    return ValidationError(f"x has NaN or infinity, which {scheme} cannot hold; replace those values first")


def largest_magnitude(ends: Any) -> float:
    """The largest magnitude of values whose minimum and maximum are `ends`."""
    low, high = map(float, ends)
    return math.nan if low != low else max(-low, high)


def _kept_tensor_scale(out: PackedTensor, given: Any) -> Any:
    """The tensor scale to use for `out`. A view of some rows must keep its own, which the other rows share."""
    own = out.packed.tensor_scale
    if own is None or own.flags.writeable:
        return given
    if given is not None and read_tensor_scale(given) != own:
        raise ValidationError(f"tensor_scale is {given!r}, but out shares its own, {own}, with other values")
    return own


class Quantizer:
    """Quantizes any tensor in memory with one set of options. A `rounding` of `None` is stochastic."""

    def __init__(self, scheme: Scheme, scale_type: DataType, searches: bool, rounding: RoundingPolicy | None) -> None:
        self.scheme, self.scale_type, self.searches, self.rounding = scheme, scale_type, searches, rounding
        is_raw = scheme.scale_type not in (None, DataType.F32, DataType.F16)  # See `PackedTensor.packed`.
        self._scale_dtype = np.dtype(f"u{scale_type.itemsize}") if is_raw else scale_type.dtype
        self._packing = packing_of(scheme.as_read, scale_type, scheme.zero_point, Columns())
        self._block_length = scheme.block_extents[0] if len(scheme.block_extents) == 1 else 1
        self._encoding = Encoding(scheme.generic, scale_type, searches, False, rounding)
        self._unweighted, self._shapes = encoder(self._encoding), lru_cache(maxsize=16)(partial(_shapes, scheme))

    def __reduce__(self) -> tuple[Any, ...]:
        return Quantizer, (self.scheme, self.scale_type, self.searches, self.rounding)

    def new(self, x: Tensor, tensor_scale: Any, importance: Array | None, noise: Noise | None) -> PackedTensor:
        scheme, shape = self.scheme, x.shape
        codes_shape, scale_shape = self._shapes(shape)
        if scheme.tensor_scale:
            tensor_scale = self.tensor_scale(tensor_scale, self._largest(x) if tensor_scale is None else 0)
        codes = np.empty(codes_shape, _BYTE)
        scale = None if scheme.is_interleaved else np.empty(scale_shape, self._scale_dtype)
        zero_point = np.empty(scale_shape, scheme.codes.byte.dtype) if scheme.zero_point else None  # type: ignore[attr-defined]
        packed = PackedArrays(codes, scale, zero_point, tensor_scale)
        self._fill(packed, x, importance, noise)
        return PackedTensor(scheme, shape, packed, self._packing)

    def refill(self, out: Any, x: Tensor, tensor_scale: Any, importance: Array | None, noise: Noise | None) -> QTensor:
        """Nothing may be written before a refusal, so a first pass checks the values if the scheme can refuse any."""
        self._check_out(out, x.shape)
        scheme, packed, tensor_scale = self.scheme, out.packed, _kept_tensor_scale(out, tensor_scale)
        largest = self._largest(x) if scheme.is_interleaved or self.scale_type is not scales.E8M0 else 0
        if scheme.tensor_scale:
            tensor_scale = self.tensor_scale(tensor_scale, largest)
            if not packed.tensor_scale.flags.writeable:
                self._check_reach(float(tensor_scale), largest)
        x, importance = _apart(x, packed), _apart(importance, packed)
        if scheme.tensor_scale and packed.tensor_scale.flags.writeable:
            packed.tensor_scale[...] = tensor_scale
        self._fill(packed, x, importance, noise)
        return out  # type: ignore[no-any-return]

    @in_ieee_mode
    def tensor_scale(self, given: Any, largest: float) -> Array:
        """The scale of a whole tensor: the `given` one, or else one that suits the `largest` magnitude.

        With a narrow type of scales, that gives the largest block the type's largest scale, and otherwise a scale of 1.
        """
        if given is not None:
            if not _LEAST_TENSOR_SCALE <= (scale := read_tensor_scale(given)) <= 1 / _LEAST_TENSOR_SCALE:
                raise ValidationError(f"tensor_scale is {given!r}; use a positive number between 2**-120 and 2**120")
            return scale.copy()
        if not largest < math.inf:
            raise _refusal(self.scheme)
        top = scales.largest_scale(self.scale_type)
        reach = self.scheme.peak * (top if top < 2**16 else 1)
        largest = float(np.float32(min(largest, _LARGEST))) or reach
        ideal = reach / largest if self.scheme.tensor_scale == "divides" else largest / reach
        return np.array(min(max(ideal, _LEAST_TENSOR_SCALE), 1 / _LEAST_TENSOR_SCALE), np.float32)

    def _check_out(self, out: Any, shape: Shape) -> None:
        wanted = self.scheme, self.scale_type, shape, self.scheme.zero_point
        if (
            type(out) is not PackedTensor
            or out.is_lazy
            or (out.scheme, out.scale_type, out.shape, out.packed.zero_point is not None) != wanted
        ):
            given = out if is_packed(out) else f"a {type(out).__name__}"
            raise ValidationError(
                f"out is {given}; use a QTensor of shape {shape} in {self.scheme}, with scales of {self.scale_type}"
            )
        check_writable(out.packed.codes, "out")
        for part in out.packed.per_block:
            if not part.flags.writeable:
                raise ValidationError("out has read-only scales, or shares them with other values; use whole rows")
            check_writable(part, "out")

    def _check_reach(self, tensor_scale: float, largest: float) -> None:
        """Refuse values that would saturate under a tensor scale that other rows share, by more than a scale rounds."""
        factor = 1 / tensor_scale if self.scheme.tensor_scale == "divides" else tensor_scale
        reach = self.scheme.peak * scales.largest_scale(self.scale_type) * factor
        if largest > reach * (1 + 2**-5):
            raise ValidationError(
                f"x reaches {largest:g}, but out shares a tensor scale with other rows that holds at most {reach:g}; "
                "quantize the whole tensor again, or give it a larger tensor_scale from the start"
            )

    def _largest(self, x: Tensor) -> float:
        """The largest magnitude. Values that are not finite are refused."""
        if not (largest := largest_magnitude(minmax(x)) if x.size else 0) < math.inf:
            raise _refusal(self.scheme)
        return largest

    def _fill(self, packed: PackedArrays, x: Tensor, importance: Array | None, noise: Noise | None) -> None:
        scheme = self.scheme
        if not x.size:  # Empty rows still have scales, if the block is a row or the tensor.
            if packed.scale is not None:
                packed.scale.view(self.scale_type.dtype)[...] = 1
            if packed.zero_point is not None:
                packed.zero_point[...] = 0
            return
        if importance is None and self.searches and isinstance(scheme.codes, Listed):
            # The zeros that pad a ragged block need a weight of 0, since a list may have no value near them.
            is_ragged = x.shape[-1] % self._block_length
            importance = np.ones((1,) * x.ndim, np.float32) if is_ragged else None
        encode = self._unweighted if importance is None else encoder(self._encoding._replace(is_weighted=True))
        if not self.searches and x.shape[-1] < self._block_length and x.shape[-1] % 32 == 0:  # This spares the padding.
            encode = encoder(self._encoding._replace(scheme=_with_block(scheme.generic, x.shape[-1])))
        if not encode(x, packed, Inputs(scheme.numbers, importance, noise)):
            raise _refusal(scheme)


def _shapes(scheme: Scheme, shape: Shape) -> tuple[Shape, Shape]:
    """The shapes of the codes and of the scales."""
    scale_shape = scheme.scale_shape(shape)
    return (*shape[:-1], scheme.row_bytes(shape[-1])), scale_shape


@lru_cache(maxsize=64)
def _with_block(scheme: Scheme, length: int) -> Scheme:
    return scheme.replace(block_shape=length)


def _apart(tensor: Any, written: PackedArrays) -> Any:
    """`tensor`, which may be `None`, or a copy if it overlaps what will be `written`."""
    read = tensor.packed if is_packed(tensor) else [codes_of(tensor)]
    overlaps = any(np.may_share_memory(a, b) for a in written if a is not None for b in read if b is not None)
    return tensor.copy() if overlaps else tensor
