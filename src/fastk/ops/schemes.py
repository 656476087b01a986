"""What `quantize` does with a scheme: check the call, make the arrays, and have their blocks encoded."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fastk.core.arrays import Array, is_lazy
from fastk.core.data_type import DataType, Kind, element_type
from fastk.core.float_mode import in_ieee_mode
from fastk.core.policies import RoundingPolicy, member_of
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape
from fastk.core.tensors import CodedTensor, Tensor, as_tensor, codes_of
from fastk.formats.schemes import scales
from fastk.formats.schemes.scheme import Scheme
from fastk.formats.schemes.tensor import OWN_SCALE_TYPES, Packed, PackedTensor, read_tensor_scale
from fastk.kernels.elementwise import Detour
from fastk.kernels.options import read_seed
from fastk.kernels.packing import Encoding
from fastk.ops import blocks
from fastk.ops.blocks import Origin
from fastk.ops.casts import cast
from fastk.ops.reductions import minmax
from fastk.runtime.arguments import check_writable

_METHODS = "minmax", "mse"
#: Within these bounds, neither a tensor's scale nor its reciprocal overflows beside a block's.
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


def refusal(scheme: Scheme) -> ValidationError:
    return ValidationError(f"x has NaN or infinity, which {scheme} cannot hold; replace those values first")


def largest_magnitude(ends: Any) -> float:
    low, high = map(float, ends)
    return math.nan if low != low else max(-low, high)


@in_ieee_mode
def tensor_scale_of(encoding: Encoding, given: Any, largest: float) -> Array:
    """Unless it is `given`, the one that gives a block of the `largest` magnitude the top scale of a narrow type."""
    if given is not None:
        if not _LEAST_TENSOR_SCALE <= (scale := read_tensor_scale(given)) <= 1 / _LEAST_TENSOR_SCALE:
            raise ValidationError(f"tensor_scale is {given!r}; use a positive number between 2**-120 and 2**120")
        return scale.copy()
    if not largest < math.inf:
        raise refusal(encoding.scheme)
    top = scales.largest_scale(encoding.scale_type)
    reach, largest = encoding.scheme.peak * (top if top < 2**16 else 1), float(np.float32(min(largest, _LARGEST)))
    ideal = 1 if not largest else reach / largest if encoding.scheme.tensor_scale == "divides" else largest / reach
    return np.array(min(max(ideal, _LEAST_TENSOR_SCALE), 1 / _LEAST_TENSOR_SCALE), np.float32)


@lru_cache(maxsize=256)
def shapes_of(scheme: Scheme, shape: Shape) -> tuple[Shape, Shape]:
    """Those of the codes and of the scales, for a `shape` that is checked."""
    scale_shape = scheme.scale_shape(shape)
    return (*shape[:-1], scheme.row_bytes(shape[-1])), scale_shape


def _empty(encoding: Encoding, shape: Shape, tensor_scale: Array | None) -> PackedTensor:
    scheme, (rows, shared) = encoding.scheme, shapes_of(encoding.scheme, shape)
    scale = None if scheme.is_interleaved else np.empty(shared, encoding.scale_type.dtype)
    zero_point = np.empty(shared, scheme.codes.byte.dtype) if scheme.zero_point else None  # type: ignore[attr-defined]
    return PackedTensor(scheme, shape, Packed(np.empty(rows, np.uint8), scale, zero_point, tensor_scale))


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
    for part in (each for each in out.packed[1:3] if each is not None):
        if not part.flags.writeable:
            raise ValidationError("out has read-only scales, or shares them with other values; use whole rows")
        check_writable(part, "out")


def _kept_tensor_scale(out: PackedTensor, given: Any) -> Any:
    """A view of some rows keeps the one that the others have too."""
    own = out.packed.tensor_scale
    if own is None or own.flags.writeable:
        return given
    if given is not None and read_tensor_scale(given) != own:
        raise ValidationError(f"tensor_scale is {given!r}, but out shares its own, {own}, with other values")
    return own


def _as_source(x: Any) -> Any:
    """A tensor, or a Dask array."""
    if type(x) is np.ndarray or is_lazy(x):
        return x
    if is_lazy(codes_of(x)):
        return cast(x, np.float32)
    return x if type(x) is PackedTensor else as_tensor(x, "x")


def detour(model: Any, scheme: Scheme, options: dict[str, Any]) -> Detour:
    """For values of the type of `model`."""
    encoding, tensor_scale = _encoding(_as_source(model), scheme, options), options["tensor_scale"]

    def run(sources: Sequence[Any], outs: Sequence[Any]) -> Any:
        x, seed = _as_source(sources[0]), None if encoding.rounding else read_seed(options)
        if type(x) is not np.ndarray and is_lazy(x):
            return PackedTensor.lazily.quantized(x, outs[0], encoding, tensor_scale, seed)
        return quantize(x, outs[0], encoding, tensor_scale, Origin(seed, x.shape, (0,) * x.ndim))

    return run


def quantize(x: Tensor, out: Any, encoding: Encoding, tensor_scale: Any, origin: Origin) -> PackedTensor:
    scheme = encoding.scheme
    if out is not None:
        _check_out(out, encoding, x.shape)
        tensor_scale = _kept_tensor_scale(out, tensor_scale)
    # Nothing may be written before a refusal, so with `out` the values are checked first.
    is_checked = out is not None and (scheme.is_interleaved or encoding.scale_type is not scales.E8M0)
    is_measured = x.size and (is_checked or (scheme.tensor_scale and tensor_scale is None))
    largest = largest_magnitude(minmax(x)) if is_measured else 0
    if not largest < math.inf:
        raise refusal(scheme)
    tensor_scale = tensor_scale_of(encoding, tensor_scale, largest) if scheme.tensor_scale else None
    if out is None:
        out = _empty(encoding, x.shape, tensor_scale)
    else:
        read = x.packed if type(x) is PackedTensor else [codes_of(x)]
        if any(np.may_share_memory(a, b) for a in out.packed if a is not None for b in read if b is not None):
            x = x.copy()
        if tensor_scale is not None and out.packed.tensor_scale.flags.writeable:
            out.packed.tensor_scale[...] = tensor_scale
    if not x.size:
        for part in (each for each in out.packed[1:3] if each is not None):
            part[...] = part is out.packed.scale
    elif not blocks.encode(x, encoding, out.packed, origin):
        raise refusal(scheme)
    return out  # type: ignore[no-any-return]
