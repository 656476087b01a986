"""PyTorch and Dask. The modules here import their optional packages, so they load on first use."""

from typing import TYPE_CHECKING, Any

from fastk.core.tensors import Tensor
from fastk.system.loading import LazyModule

if TYPE_CHECKING:
    from fastk.interop import torch_tensors as _torch
else:
    _torch = LazyModule("fastk.interop.torch_tensors")


def from_torch(tensor: Any) -> Tensor:
    """A CPU torch tensor as an array, or as a `QTensor` if it is quantized. Needs the `torch` extra.

    The result shares the tensor's memory, unless that holds packed 4-bit codes or a pending negation
    or conjugation. bfloat16 and float8 become `ml_dtypes` arrays.

    >>> from_torch(torch.ones(2, dtype=torch.bfloat16))  # doctest: +SKIP
    array([1, 1], dtype=bfloat16)
    """
    return _torch.from_torch(tensor)


def to_torch(x: Any) -> Any:
    """An array or `QTensor` as a torch tensor. Needs the `torch` extra.

    An array's memory is shared where torch can describe it: writable, aligned, in native byte order
    and without negative strides. A `QTensor` is copied into a `quint4x2`, `quint8`, `qint8` or `qint32`
    tensor. Other 2 and 4-bit integers widen to 8 bits.

    >>> to_torch(np.arange(3, dtype=np.uint8))  # doctest: +SKIP
    tensor([0, 1, 2], dtype=torch.uint8)
    """
    return _torch.to_torch(x)
