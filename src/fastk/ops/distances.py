"""`hamming`, as a short fused body."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fastk.arithmetic.operand import Operand
from fastk.core.data_type import DataType, ElementType, TypeLike, element_type
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import Tensor, as_tensor
from fastk.fusion.fused import fuse
from fastk.ir.lane import U8
from fastk.kernels import results
from fastk.kernels.elementwise import Elementwise
from fastk.kernels.function import declared
from fastk.kernels.operation import Out, TensorLike
from fastk.kernels.options import Options
from fastk.ops.sums import lined_up, sum


class _DifferingBits(Elementwise):
    def trace(self, sources: Sequence[Any], dst: TensorInfo | None, options: Options) -> Operand:
        for name, each in zip("ab", sources, strict=True):
            element = each.info.data_type if type(each) is Operand else "a number or an exact value"
            if element not in (DataType.U8, DataType.S8):
                raise ValidationError(
                    f"{name} is {element}, but hamming takes bytes; use np.packbits, or view it as uint8"
                )
        a, b = (each.stored.view(U8) for each in sources)
        shape = results.broadcast_into([each.info.shape for each in sources], dst)
        return Operand(results.result_info(shape, DataType.U8, None, dst), (a ^ b).count_ones())


@declared(_DifferingBits())
def _differing_bits(a: Any, b: Any, *, out: Any = None) -> Any:
    """How many bits differ in each pair of bytes."""


@lru_cache(maxsize=256)
def _hamming(axis: int, dtype: ElementType | None, keepdims: bool) -> Callable[..., Any]:
    return fuse(lambda a, b: sum(_differing_bits(a, b), axis, dtype=dtype, keepdims=keepdims))


def hamming(
    a: TensorLike,
    b: TensorLike,
    axis: int = -1,
    *,
    dtype: TypeLike | None = None,
    keepdims: bool = False,
    out: Out = None,
) -> Tensor:
    """The number of bits that differ between `a` and `b` along `axis`. The other axes broadcast as in `dot`.

    The operands are uint8 or int8, as from `np.packbits`. The result is int64, unless `dtype` or `out` says otherwise.

    >>> hamming(np.uint8([[0b1111, 0], [0, 0]]), np.uint8([0b0101, 255]))
    array([10, 10])
    """
    a, b = (each if hasattr(each, "shape") else as_tensor(each, name) for each, name in ((a, "a"), (b, "b")))
    shapes = tuple(a.shape), tuple(b.shape)
    if not isinstance(axis, int | np.integer) or not all(-len(shape) <= axis < len(shape) for shape in shapes):
        raise ValidationError(f"axis is {axis}, but a and b have the shapes {shapes}; use one axis that both have")
    if shapes[0][axis] != shapes[1][axis]:
        raise ValidationError(f"a and b have the shapes {shapes}, which differ along axis {axis}")
    element = None if dtype is None else element_type(dtype, "dtype")
    result: Tensor = _hamming(int(axis), element, bool(keepdims))(*lined_up((a, b), axis), out=out)
    return result
