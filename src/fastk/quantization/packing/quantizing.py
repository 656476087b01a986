"""What `quantize` does with a scheme: check the call, make the arrays, and have their blocks encoded."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fastk.core.arrays import Array, is_lazy
from fastk.core.data_type import DataType, Kind, element_type
from fastk.core.policies import RoundingPolicy, member_of
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape
from fastk.core.tensors import CodedTensor, Tensor, as_tensor, codes_of, lazy_adapter
from fastk.kernels.elementwise import Detour
from fastk.kernels.seeds import read_seed
from fastk.ops.casts import cast
from fastk.ops.reductions import minmax
from fastk.quantization.packing import blocks
from fastk.quantization.packing.blocks import Noise
from fastk.quantization.packing.operations import Encoding
from fastk.quantization.schemes import scales
from fastk.quantization.schemes.scheme import Scheme
from fastk.quantization.schemes.tensor import OWN_SCALE_TYPES, PackedArrays, PackedTensor, read_tensor_scale
from fastk.runtime.arguments import check_writable
from fastk.system.float_mode import in_ieee_mode

_METHODS = "minmax", "mse"
#: A tensor's scale lies between the first and its reciprocal, so that neither overflows beside a block's scale.
_LEAST_TENSOR_SCALE, _LARGEST = 2.0**-120, float(np.finfo(np.float32).max)


def _encoding(x: Any, scheme: Scheme, options: dict[str, Any]) -> Encoding:
    method, rounding = options["method"], options["rounding"]
    for name in "dtype", "convention":
        if options[name] is not None:
            raise ValidationError(f"{name} is {options[name]!r}, but a scheme decides that; leave it out")
    if not isinstance(method, str) or method not in _METHODS:
        raise ValidationError(f"method is {method!r}; use 'minmax' or 'mse'")
    if options["tensor_scale"] is not None and not scheme.tensor_scale:
        raise ValidationError(f"tensor_scale is given, but {scheme} has none; leave it out")
    policy = None if read_seed(options) is not None else member_of(RoundingPolicy, rounding, "rounding")
    element = None if isinstance(x, CodedTensor) else element_type(x.dtype, "x")
    if element and element.kind is Kind.COMPLEX:
        raise ValidationError(f"x is {element}; quantize its .real and .imag parts separately")
    own = element if element in OWN_SCALE_TYPES else DataType.F32
    return Encoding(scheme, scheme.scale_type or own, method == "mse", policy)


def _refusal(scheme: Scheme) -> ValidationError:
    return ValidationError(f"x has NaN or infinity, which {scheme} cannot hold; replace those values first")


def largest_magnitude(ends: Any) -> float:
    """The largest magnitude of values whose minimum and maximum are `ends`."""
    low, high = map(float, ends)
    return math.nan if low != low else max(-low, high)


@in_ieee_mode
def tensor_scale_of(encoding: Encoding, given: Any, largest: float) -> Array:
    """The scale of a whole tensor: the `given` one, or else one that suits the `largest` magnitude.

    With a narrow type of scales, that gives the largest block the type's largest scale, and otherwise a scale of 1.
    """
    if given is not None:
        if not _LEAST_TENSOR_SCALE <= (scale := read_tensor_scale(given)) <= 1 / _LEAST_TENSOR_SCALE:
            raise ValidationError(f"tensor_scale is {given!r}; use a positive number between 2**-120 and 2**120")
        return scale.copy()
    if not largest < math.inf:
        raise _refusal(encoding.scheme)
    top = scales.largest_scale(encoding.scale_type)
    reach = encoding.scheme.peak * (top if top < 2**16 else 1)
    largest = float(np.float32(min(largest, _LARGEST))) or reach
    ideal = reach / largest if encoding.scheme.tensor_scale == "divides" else largest / reach
    return np.array(min(max(ideal, _LEAST_TENSOR_SCALE), 1 / _LEAST_TENSOR_SCALE), np.float32)


def _check_out(out: Any, encoding: Encoding, shape: Shape) -> None:
    wanted = encoding.scheme, encoding.scale_type, shape, encoding.scheme.zero_point
    if (
        type(out) is not PackedTensor
        or out.is_lazy
        or (out.scheme, out.scale_type, out.shape, out.packed.zero_point is not None) != wanted
    ):
        raise ValidationError(
            f"out is {out if type(out) is PackedTensor else f'a {type(out).__name__}'}; use a QTensor of shape {shape} "
            f"in {encoding.scheme}, with scales of {encoding.scale_type}"
        )
    check_writable(out.packed.codes, "out")
    for part in out.packed.per_block:
        if not part.flags.writeable:
            raise ValidationError("out has read-only scales, or shares them with other values; use whole rows")
        check_writable(part, "out")


def _kept_tensor_scale(out: PackedTensor, given: Any) -> Any:
    """The tensor scale to use for `out`. A view of some rows must keep its own, which the other rows share."""
    own = out.packed.tensor_scale
    if own is None or own.flags.writeable:
        return given
    if given is not None and read_tensor_scale(given) != own:
        raise ValidationError(f"tensor_scale is {given!r}, but out shares its own, {own}, with other values")
    return own


def _check_reach(encoding: Encoding, tensor_scale: float, largest: float) -> None:
    """Refuse values that would saturate under a tensor scale that other rows share, by more than a scale rounds."""
    factor = 1 / tensor_scale if encoding.scheme.tensor_scale == "divides" else tensor_scale
    reach = encoding.scheme.peak * scales.largest_scale(encoding.scale_type) * factor
    if largest > reach * (1 + 2**-5):
        raise ValidationError(
            f"x reaches {largest:g}, but out shares a tensor scale with other rows that holds at most {reach:g}; "
            "quantize the whole tensor again, or give it a larger tensor_scale from the start"
        )


def _as_source(x: Any) -> Any:
    """`x` as a tensor or a Dask array."""
    if type(x) is np.ndarray or is_lazy(x):
        return x
    if lazy_adapter(x):
        return cast(x, np.float32)
    return x if type(x) is PackedTensor else as_tensor(x, "x")


def detour(example: Any, scheme: Scheme, options: dict[str, Any]) -> Detour:
    """Check the options once, and give the function that quantizes any values of the type of `example`."""
    encoding, tensor_scale = _encoding(_as_source(example), scheme, options), options["tensor_scale"]
    quantizer = Quantizer(encoding)

    def run(sources: Sequence[Any], outs: Sequence[Any]) -> Any:
        x, seed = _as_source(sources[0]), None if encoding.rounding else read_seed(options)
        if type(x) is not np.ndarray and is_lazy(x):
            return PackedTensor.lazily.quantized(x, outs[0], encoding, tensor_scale, seed)
        noise = None if seed is None else Noise(seed, x.shape, (0,) * x.ndim)
        if outs[0] is None:
            return quantizer.new(x, tensor_scale, noise)
        return quantizer.refill(outs[0], x, tensor_scale, noise)

    return run


class Quantizer:
    """Quantizes tensors in memory with one `Encoding`."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding, self._scheme, self._encode = encoding, encoding.scheme, blocks.encoder(encoding)
        self._scale_shape = lru_cache(maxsize=64)(encoding.scheme.scale_shape)

    def new(self, x: Tensor, tensor_scale: Any, noise: Noise | None) -> PackedTensor:
        scheme, shape = self._scheme, x.shape
        scale_shape = self._scale_shape(shape)
        if scheme.tensor_scale:
            largest = self._largest(x) if tensor_scale is None else 0
            tensor_scale = tensor_scale_of(self._encoding, tensor_scale, largest)
        codes = np.empty((*shape[:-1], scheme.row_bytes(shape[-1])), np.uint8)
        scale = None if scheme.is_interleaved else np.empty(scale_shape, self._encoding.scale_type.dtype)
        zero_point = np.empty(scale_shape, scheme.codes.byte.dtype) if scheme.zero_point else None  # type: ignore[attr-defined]
        packed = PackedArrays(codes, scale, zero_point, tensor_scale)
        self._fill(packed, x, noise)
        return PackedTensor(scheme, shape, packed)

    def refill(self, out: Any, x: Tensor, tensor_scale: Any, noise: Noise | None) -> Any:
        """Nothing may be written before a refusal, so a first pass checks the values if the scheme can refuse any."""
        _check_out(out, self._encoding, x.shape)
        scheme, packed, tensor_scale = self._scheme, out.packed, _kept_tensor_scale(out, tensor_scale)
        largest = self._largest(x) if scheme.is_interleaved or self._encoding.scale_type is not scales.E8M0 else 0
        if scheme.tensor_scale:
            tensor_scale = tensor_scale_of(self._encoding, tensor_scale, largest)
            if not packed.tensor_scale.flags.writeable:
                _check_reach(self._encoding, float(tensor_scale), largest)
        read = x.packed if type(x) is PackedTensor else [codes_of(x)]
        if any(np.may_share_memory(a, b) for a in packed if a is not None for b in read if b is not None):
            x = x.copy()
        if scheme.tensor_scale and packed.tensor_scale.flags.writeable:
            packed.tensor_scale[...] = tensor_scale
        self._fill(packed, x, noise)
        return out

    def _largest(self, x: Tensor) -> float:
        """The largest magnitude. Values that are not finite are refused."""
        if not (largest := largest_magnitude(minmax(x)) if x.size else 0) < math.inf:
            raise _refusal(self._scheme)
        return largest

    def _fill(self, packed: PackedArrays, x: Tensor, noise: Noise | None) -> None:
        if not x.size:  # Empty rows still have scales, if the block is a row or the tensor.
            for array, value in zip(packed.per_block, (1, 0), strict=False):
                array[...] = value
        elif not self._encode(x, packed, noise):
            raise _refusal(self._scheme)
