"""Torch tensors as arrays and `QTensor`s, and back."""

from typing import Any

import numpy as np
import torch
from torch.autograd.graph import increment_version

from fastk.core.arrays import VIEWERS, Array, from_dlpack
from fastk.core.data_type import DataType
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensors import CustomTensor, QTensor, Tensor, as_tensor

#: For each torch type that `Tensor.numpy` refuses: the integer type that carries its bits, and fastk's type.
_CARRIED = {
    getattr(torch, t.dtype_name): (getattr(torch, f"int{t.bits}"), t)
    for t in DataType
    if t.dtype_name.startswith(("bfloat", "float8")) and hasattr(torch, t.dtype_name)
}
_CODES = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}
#: PyTorch has types of these names, but cannot compute with them.
_WIDENED = {"uint2": np.uint8, "int2": np.int8, "uint4": np.uint8, "int4": np.int8}

#: Called for each tensor that fastk has written, so that autograd notices if it had saved that tensor.
note_written = increment_version


class _Exported:
    """Hands a tensor's memory to NumPy. `Tensor.numpy` would forbid ever resizing it, and `__dlpack__` is slow."""

    __slots__ = ("tensor",)
    tensor: torch.Tensor

    def __dlpack__(self, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None) -> Any:
        return torch._C._to_dlpack_versioned(self.tensor) if max_version else torch._C._to_dlpack(self.tensor)


def as_array(tensor: Any, argument: str, *, writable: bool | None = None) -> Array:
    if writable and getattr(tensor, "requires_grad", False) and torch.is_grad_enabled():
        raise ValidationError(
            f"{argument} needs a gradient, which this write would make wrong; use torch.no_grad(), or another tensor"
        )
    try:
        carried = _CARRIED.get(tensor.dtype)
        source = tensor.detach().view(carried[0]) if carried else tensor
        # DLPack would export lazy signs, absent memory and subclasses that only wrap others as if they were plain.
        is_plain = type(source) in VIEWERS or type(source).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        may_borrow = writable is not None and is_plain  # The array will not outlive the call.
        if may_borrow and source.data_ptr() and not (source.is_neg() or source.is_conj()):
            exported = _Exported()
            exported.tensor = source
            array = from_dlpack(exported, writable=writable)
        elif may_borrow and source.is_cpu and not source.numel():  # It has no memory to export.
            array = torch.empty_like(source).numpy()
        else:
            array = source.detach().numpy()
        return array.view(carried[1].dtype) if carried else array
    except (AttributeError, TypeError, ValueError, RuntimeError, BufferError) as error:
        return _as_unusual_array(tensor, argument, writable, error)


VIEWERS.update(dict.fromkeys((torch.Tensor, torch.nn.Parameter), as_array))


def _as_unusual_array(tensor: Any, argument: str, writable: bool | None, error: Exception) -> Array:
    """For a tensor that could not be viewed: its values if they are only lazily signed, or else the reason."""
    _check_dense_on_cpu(tensor, argument)
    if tensor.is_quantized:
        raise ValidationError(f"{argument} is a quantized torch tensor; pass fastk.from_torch({argument})")
    if not (tensor.is_conj() or tensor.is_neg()):
        raise ValidationError(
            f"{argument} is a torch tensor of {tensor.dtype} that NumPy cannot view; use an ordinary "
            f"tensor of bool, integers, floats, complex64/128, bfloat16 or a signed float8 ({error})"
        ) from None
    if writable:
        raise ValidationError(
            f"{argument} is a lazily negated or conjugated view, whose memory does not hold its values; "
            "use an ordinary tensor, such as its .resolve_conj().resolve_neg()"
        )
    return as_array(tensor.resolve_conj().resolve_neg(), argument)


def _check_dense_on_cpu(tensor: Any, argument: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ValidationError(f"{argument} is a {type(tensor).__name__}; use a torch.Tensor") from None
    if not tensor.is_cpu:
        raise ValidationError(
            f"{argument} is on the device {tensor.device}, but fastk runs on the CPU; pass {argument}.cpu()"
        ) from None
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ValidationError(
            f"{argument} is a sparse, nested or blocked torch tensor ({tensor.layout}); use a dense one"
        ) from None


def fake_quantize(x: Any, q: Any, dtype: Any, **options: Any) -> Any:
    import fastk.interop.torch_quantization as module  # As a statement, which `torch.compile` can follow.

    return module.fake_quantize(x, q, dtype, options)


def from_torch(tensor: Any) -> Tensor:
    _check_dense_on_cpu(tensor, "tensor")
    if not tensor.is_quantized:
        return as_array(tensor, "tensor")
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        quantization = QuantizationInfo(tensor.q_scale(), tensor.q_zero_point())
    else:
        quantization = QuantizationInfo(
            tensor.q_per_channel_scales().numpy(force=True),
            tensor.q_per_channel_zero_points().numpy(force=True),
            tensor.q_per_channel_axis(),
        )
    return QTensor(_codes(tensor), quantization)


def _codes(tensor: torch.Tensor) -> Array:
    if tensor.dtype in _CODES:  # `int_repr` would copy.
        codes = torch.empty(0, dtype=_CODES[tensor.dtype], device="cpu")
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return codes.set_(tensor.untyped_storage(), *place).numpy()  # type: ignore[no-any-return]
    if not tensor.is_contiguous() or tensor.storage_offset():
        raise ValidationError(f"tensor is a view of packed {tensor.dtype} codes; convert the whole tensor")
    bits = 4 if tensor.dtype is torch.quint4x2 else 2
    fields: Array = tensor.int_repr().numpy()[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return fields.reshape(-1)[: tensor.numel()].reshape(tensor.shape).view(DataType.U4.dtype)


def to_torch(x: Any) -> torch.Tensor:
    if isinstance(x, torch.Tensor):
        return x
    tensor = as_tensor(x, "x")
    if isinstance(tensor, CustomTensor):
        raise ValidationError(f"x is in the format {tensor.format}, which torch lacks; cast it to a float")
    return _quantized(tensor) if isinstance(tensor, QTensor) else _plain(tensor)


def _plain(array: Array) -> torch.Tensor:
    if array.dtype.name in _WIDENED:
        array = array.astype(_WIDENED[array.dtype.name])
    dtype = getattr(torch, array.dtype.name, None)
    if dtype not in _CARRIED and (dtype is None or array.dtype.type.__module__ != "numpy"):
        raise ValidationError(f"x holds {array.dtype}, which torch lacks; cast it to a wider type")
    steps_suit = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    if not (steps_suit and array.flags.writeable and array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if dtype in _CARRIED:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array.view(array.dtype.name))  # torch knows only one of NumPy's two uint64s.


def _quantized(tensor: QTensor) -> torch.Tensor:
    q = tensor.quantization.fitted(tensor.shape, tensor.data_type)
    codes = to_torch(tensor.data)
    if q.block_size or codes.dtype not in _CODES.values():
        raise ValidationError(
            f"x has {tensor.data.dtype} codes and block_size={q.block_size}, but torch's quantized tensors "
            "have 4 or 8 bits or are int32, per tensor or per channel; requantize it, or convert x.data"
        )
    if tensor.data.dtype.name == "uint4":
        return _packed(codes, q)
    if q.axis is None:
        return torch._make_per_tensor_quantized_tensor(codes, q.scale, q.zero_point)
    scales, zero_points = _plain(q.scale.astype(np.float64)), _plain(q.zero_point)
    return torch._make_per_channel_quantized_tensor(codes, scales, zero_points, q.axis)


def _packed(codes: torch.Tensor, q: QuantizationInfo) -> torch.Tensor:
    """A `quint4x2` tensor, which has the first of each two codes in the low bits."""
    like = {"size": codes.shape, "dtype": torch.quint4x2, "device": "cpu"}
    if q.axis is None:
        packed = torch._empty_affine_quantized(scale=q.scale, zero_point=q.zero_point, **like)
    else:  # PyTorch unpacks channels only where their zero points are floats.
        scales, zero_points = _plain(q.scale), _plain(q.zero_point.astype(np.float32))
        packed = torch._empty_per_channel_affine_quantized(scales=scales, zero_points=zero_points, axis=q.axis, **like)
    pairs = torch.nn.functional.pad(codes.reshape(-1), (0, codes.numel() % 2))
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(packed.untyped_storage())
    memory[: len(pairs) // 2] = pairs[::2] | pairs[1::2] << 4
    return packed
