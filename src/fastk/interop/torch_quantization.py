"""`fake_quantize` on torch tensors, with its gradient. Importing this defines `torch.ops.fastk.fake_quantize`.

A plain tensor is computed on directly. Under `torch.compile`, `torch.export` and `torch.func` the call goes through
the operator, which `torch_arguments` gives its arguments as text.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from fastk.arithmetic.operand import Operand
from fastk.arithmetic.quantized import centred, codes_type, scale_of, zero_point_of
from fastk.arithmetic.rounding import whole
from fastk.core.arrays import Array, as_array
from fastk.core.data_type import DataType, element_type, quantized_type
from fastk.core.policies import RoundingPolicy
from fastk.core.quantization import QuantizationInfo
from fastk.core.quantization_arguments import needs_gradient
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.formats.codec import compute_lane, decode
from fastk.interop.torch_arguments import as_text, from_text, has_mask
from fastk.ir.lane import F64, U8
from fastk.ir.vec import Vec
from fastk.kernels.elementwise import traced
from fastk.kernels.evaluation import float_value
from fastk.kernels.function import Function
from fastk.kernels.operation import OPERATIONS, Described, Operation, elementwise_work, loaded
from fastk.kernels.options import Options, is_stochastic
from fastk.ops.arithmetic import mul
from fastk.ops.sums import sum
from fastk.quantization import fake as fake_quantization
from fastk.quantization.calibration.parameters import other_axes
from fastk.quantization.packing.quantizing import check_no_search
from fastk.runtime.work import Work
from fastk.system.loading import constant_when_traced

_OPTIONS = OPERATIONS["fake_quantize"].options
_other_options = operator.itemgetter(*_OPTIONS[2:])  # Those after the quantization and the dtype.
_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter


def _steps_within(x: Operand, codes: TensorInfo, options: Options) -> tuple[Vec, Vec]:
    """`x / scale`, and whether that rounds to a value within the range of the `codes`."""
    lane, element = compute_lane(x.info.data_type), codes_type(codes)
    steps = float_value(x, lane) / scale_of(codes, lane)
    if element.has_float_codes:
        return steps, abs(steps) <= -element.plain.min_value
    rounding = RoundingPolicy.TO_NEAREST_EVEN if is_stochastic(options.rounding) else options.rounding
    lane = lane if element.bits <= 16 else F64  # float32 cannot hold the ends of wider codes.
    rounded, zero_point = whole(steps, rounding).to(lane), zero_point_of(codes, lane)
    return steps, (rounded >= element.min - zero_point) & (rounded <= element.max - zero_point)


class _WithMask(Operation):
    """The values through a `QuantizationInfo`, and in the same pass whether each lies within the codes' range."""

    def describe(self, sources: Sequence[Described], dsts: Sequence[TensorInfo | None], options: Options) -> Work:
        (x,), given = loaded(sources), options._asdict()
        values, codes = traced("fake_quantize", x, dst=dsts[0], **given), traced("quantize", x, **given).info
        is_within = _steps_within(x, codes, options)[1]
        mask = Operand(dsts[1] or TensorInfo(values.info.shape, DataType.BOOL), is_within.to(U8))
        return elementwise_work([x], [values, mask], ())


_masking = Function(_WithMask(name="fake_quantize", sources=("x",), options=_OPTIONS, result_count=2))


class _Slopes(Operation):
    """Each element's share of the gradients of its scale and its zero point, with rounding taken as the identity."""

    def describe(self, sources: Sequence[Described], dsts: Sequence[TensorInfo | None], options: Options) -> Work:
        x, gradient = operands = loaded(sources)
        codes = traced("quantize", x, **options._asdict())
        (steps, is_within), element = _steps_within(x, codes.info, options), codes_type(codes.info)
        lane = steps.lane
        value = decode(codes.stored, element.plain, lane) if element.has_float_codes else centred(codes).to_float(lane)
        slopes = (
            (is_within | steps.is_nan()).select(value - steps, value),
            is_within.select(0, -scale_of(codes.info, lane)),
        )
        info = TensorInfo(x.info.shape, DataType.F64 if lane == F64 else DataType.F32)
        return elementwise_work(operands, [Operand(info, each * float_value(gradient, lane)) for each in slopes], ())


_slopes = Function(_Slopes(name="fake_quantize", sources=("x", "gradient"), options=_OPTIONS, result_count=2))


def _values_like(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x) if x.is_floating_point() else torch.empty_like(x, dtype=torch.float32)


def _computed(x: torch.Tensor, q: Any, dtype: Any, options: dict[str, Any]) -> torch.Tensor:
    out = as_array(values := _values_like(x), "out", writable=True)
    fake_quantization.fake_quantize(as_array(x, "x", writable=False), q, dtype, out=out, **options)
    return values


def _with_mask(x: torch.Tensor, q: Any, dtype: Any, options: dict[str, Any], mask: Array | None) -> tuple[Any, Any]:
    """The values, and the mask as an array."""
    check_no_search(options["method"], options["importance"], options["tensor_scale"])
    source, out = as_array(x, "x", writable=False), as_array(values := _values_like(x), "out", writable=True)
    return values, _masking.call(source, out, mask, q, dtype, *_other_options(options))[1]


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor has memory of its own, and no compiler or transform is recording what is done with it."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in _PLAIN_TYPES
        and tensor.is_cpu
        and not (torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())
        and not torch._C._is_tracing()
    )


class _StraightThrough(torch.autograd.Function):  # type: ignore[misc]
    """The gradient for plain tensors. Unlike the operator, it takes `q` as it is and skips the dispatcher."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, arguments: tuple[Any, Any, dict[str, Any]]) -> Any:
        if isinstance(arguments[0], QuantizationInfo):
            values, context.mask = _with_mask(x, *arguments, None)
        else:
            values, context.mask = _computed(x, *arguments), None
        return values

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        if (mask := context.mask) is None:
            return gradient, None
        # fastk's product is faster, but PyTorch's is needed for a second derivative and for batched gradients.
        if torch.is_grad_enabled() or not _is_plain(gradient) or not torch._C._has_storage(gradient):
            return gradient * torch.from_numpy(mask), None
        out = as_array(result := torch.empty_like(gradient), "out", writable=True)
        mul(as_array(gradient, "gradient", writable=False), mask, out=out)
        return result, None

    @staticmethod
    def jvp(context: Any, tangent: torch.Tensor, of_arguments: None) -> Any:
        return tangent.clone() if context.mask is None else tangent * torch.from_numpy(context.mask)


class _Learning(torch.autograd.Function):  # type: ignore[misc]
    """Passes on the `values` of `x`, and gives the `learned` scale and zero point their gradients."""

    @staticmethod
    def forward(context: Any, values: torch.Tensor, x: torch.Tensor, arguments: tuple[Any, ...], *learned: Any) -> Any:
        context.mark_dirty(values)
        context.save_for_backward(x)
        context.arguments, context.shapes = arguments, [getattr(each, "shape", None) for each in learned]
        return values

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        arrays = [as_array(each, "x", writable=False) for each in (*context.saved_tensors, gradient)]
        shares = zip(_slopes.call(*arrays, None, None, *context.arguments), context.shapes, strict=True)
        q, needed = context.arguments[0], context.needs_input_grad[3:]
        return gradient, None, None, *[_summed(*each, q) if needed[at] else None for at, each in enumerate(shares)]


def _summed(shares: Array, shape: torch.Size, q: QuantizationInfo) -> torch.Tensor:
    """The gradient of a parameter of this `shape`, from the `shares` of all elements."""
    if q.axis is None or shape.numel() == 1:
        total = sum(shares)
    elif q.block_size:
        total = np.add.reduceat(shares, np.arange(0, shares.shape[q.axis], q.block_size), q.axis)
    else:
        total = sum(shares, other_axes(shares.ndim, q.axis % shares.ndim))
    return torch.from_numpy(np.asarray(total)).reshape(shape)


@torch._disable_dynamo  # type: ignore[untyped-decorator]
def _with_learned(x: torch.Tensor, given: QuantizationInfo, dtype: Any, options: dict[str, Any]) -> Any:
    """`fake_quantize` with parameters that need a gradient. They change with every step, so no graph can hold them."""
    assert given.learned
    if torch.is_grad_enabled() and QuantizationInfo(*given.learned, given.axis, given.block_size) != given:
        raise ValidationError(
            "q was made from a scale or zero point that has changed since; make the QuantizationInfo in each step"
        )
    # As in PyTorch, a zero point that training has moved beyond the codes counts as the nearest code.
    codes = quantized_type(given.code_type or DataType.U8 if dtype is None else element_type(dtype), "dtype")
    zero_point = given.zero_point
    if needs_gradient(given.learned[1]) and not codes.has_float_codes:
        zero_point = np.clip(zero_point, codes.min, codes.max)
    q = QuantizationInfo(given.scale, zero_point, given.axis, given.block_size, given.code_type)
    if options["out"] is not None and torch.is_grad_enabled():
        raise ValidationError("q needs a gradient, which out cannot carry; leave it out, or use torch.no_grad()")
    values = fake_quantize(x, q, dtype, options)  # This draws any seed, and leaves it in the options.
    if not torch.is_grad_enabled():
        return values
    return _Learning.apply(values, x.detach(), (q, dtype, *_other_options(options)), *given.learned)


@constant_when_traced
def _is_stochastic(rounding: Any) -> bool:
    return is_stochastic(rounding)


@torch.library.custom_op("fastk::fake_quantize", mutates_args=(), device_types="cpu")  # type: ignore[untyped-decorator]
def _operator(
    x: torch.Tensor,
    arguments: str,
    seed: torch.Tensor | None,
    tensor_scale: float | None,
    importance: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The values, and the mask of where the gradient passes. If it passes everywhere, the mask is empty."""
    q, dtype, options = from_text(arguments)
    options = options | {
        "seed": seed if seed is None else seed.item(),
        "tensor_scale": tensor_scale,
        "importance": importance,
    }
    mask = _mask_like(x, arguments)
    if isinstance(q, QuantizationInfo):
        return _with_mask(x, q, dtype, options, as_array(mask, "mask", writable=True))[0], mask
    return _computed(x, q, dtype, options), mask


def _mask_like(x: torch.Tensor, arguments: str) -> torch.Tensor:
    return torch.empty_like(x, dtype=torch.bool) if has_mask(arguments) else x.new_empty(0, dtype=torch.bool)


_operator.register_fake(lambda x, arguments, *numbers: (_values_like(x), _mask_like(x, arguments)))


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    """The operator with its gradient, in the form that `torch.func` needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor, arguments: str, seed: Any, tensor_scale: Any, importance: Any) -> Any:
        return _operator(x, arguments, seed, tensor_scale, importance)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        ctx.save_for_backward(output[1] if has_mask(inputs[1]) else None)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor, of_mask: object) -> Any:
        (mask,) = context.saved_tensors
        return gradient if mask is None else gradient * mask, *[None] * (len(context.needs_input_grad) - 1)


_operator.register_autograd(_Transformable.backward, setup_context=_Transformable.setup_context)


def _through_operator(x: torch.Tensor, q: Any, dtype: Any, options: dict[str, Any]) -> Any:
    if x.device.type not in ("cpu", "meta"):
        raise ValidationError(f"x is on the device {x.device}, but fastk runs on the CPU; pass x.cpu()")
    text = as_text(q, dtype, options["rounding"], options["method"])
    seed, tensor_scale = options["seed"], options["tensor_scale"]
    if seed is not None and not isinstance(seed, torch.Tensor):
        seed = torch.full((), seed, dtype=torch.uint64, device="cpu")
    importance = None if options["importance"] is None else torch.as_tensor(options["importance"]).detach()
    is_transformed = not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()
    apply = _Transformable.apply if is_transformed else _operator
    values, _ = apply(x, text, seed, tensor_scale and float(tensor_scale), importance)
    return values


def fake_quantize(x: torch.Tensor, q: Any, dtype: Any, options: dict[str, Any]) -> Any:
    if isinstance(q, QuantizationInfo) and q.learned:
        return _with_learned(x, q, dtype, options)
    out, is_tracked = options.pop("out"), x.requires_grad and torch.is_grad_enabled()
    if out is not None and is_tracked:
        raise ValidationError("x needs a gradient, which out cannot carry; leave it out, or use torch.no_grad()")
    if options["seed"] is None and _is_stochastic(options["rounding"]):
        # From PyTorch's generator, so that activation checkpointing draws the same seed when it repeats the call.
        options["seed"] = torch.randint(1 << 52, (), device="cpu")
    if out is None and not _is_plain(x):
        return _through_operator(x, q, dtype, options)
    if isinstance(options["seed"], torch.Tensor):
        options["seed"] = options["seed"].item()
    if out is not None:
        return fake_quantization.fake_quantize(as_array(x, "x", writable=False), q, dtype, out=out, **options)
    may_have_tangent = forward_ad._current_level >= 0
    if is_tracked or may_have_tangent:
        return _StraightThrough.apply(x, (q, dtype, options))
    return _computed(x, q, dtype, options)
