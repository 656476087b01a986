"""`sort` and `topk`. They compare real values, and the first occurrence wins ties."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from fastk.arithmetic import extremes
from fastk.arithmetic.extremes import GREATEST
from fastk.core.arrays import Array
from fastk.core.data_type import ElementType
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import Tensor, as_tensor
from fastk.formats import codec
from fastk.ir.lane import Lane, storage_lane
from fastk.ir.vec import Vec
from fastk.kernels import order
from fastk.kernels.elementwise import is_per_axis
from fastk.kernels.function import declared
from fastk.kernels.function_kernel import FunctionKernel
from fastk.kernels.operation import Described, Operation, TensorLike, loaded
from fastk.kernels.options import Options
from fastk.ops.inputs import values_if_packed
from fastk.runtime.work import Sort, Work
from fastk.system.loading import LazyModule

if TYPE_CHECKING:
    from fastk.runtime import tables
else:
    tables = LazyModule("fastk.runtime.tables")


class Sorting(Operation):
    def stand_ins(self, sources: Sequence[Any], options: dict[str, Any]) -> Sequence[Any]:
        x = values_if_packed(sources[0])
        if options["axis"] is None and getattr(x, "ndim", None) != 1:
            return [(x if hasattr(x, "reshape") else as_tensor(x, "x")).reshape(-1)]
        return super().stand_ins([x], options)

    def describe(self, sources: Sequence[Described], dsts: Sequence[TensorInfo | None], options: Options) -> Work:
        (source,) = sources
        assert isinstance(source, TensorInfo)
        order.check_ordered(self.name, source)
        if isinstance(options.axis, tuple):
            raise ValidationError(f"axis is {options.axis}; {self.name} takes one axis")
        axes = order.checked_axes(-1 if options.axis is None else options.axis, source.shape)
        if order.parameters_vary(source, axes):
            raise ValidationError(
                f"x has {source.quantization}, so its codes along this axis are not in the order of their values; "
                "use another axis, or dequantize first"
            )
        axis = axes[0] if axes else None
        is_topk, element = "k" in self.options, source.data_type
        k = _checked_k(options.k, source.shape, axis) if is_topk else None
        shape = tuple([k if at == axis and k is not None else n for at, n in enumerate(source.shape)])
        values = order.values_info(shape, element, source.quantization, dsts[0], options)
        results = values, order.indices_info(shape, dsts[1])
        method = Sort(k, partial(_key, element, options.largest if is_topk else options.descending))
        reduced, conversion = () if axis is None else (axis - source.ndim,), _conversion(source, values)
        return Work(
            [source], results, source.shape, conversion, "sort", reduced=reduced, least_extent=k or 0, sort=method
        )


def _checked_k(k: int | None, shape: tuple[int, ...], axis: int | None) -> int:
    least, length = (1, 1) if axis is None else (0, shape[axis])  # A 0-d result cannot be empty.
    if k is None or not least <= k <= length:
        raise ValidationError(f"k is {k}; use {least} to {length}, the length of the axis")
    return k


def _conversion(source: TensorInfo, values: TensorInfo) -> list[Vec]:
    """The arithmetic that turns the sorted codes into those of `values`, if they differ."""
    if values.data_type is source.data_type and values.quantization == source.quantization:
        return []
    is_convertible = values.is_quantized and values.data_type.itemsize == source.data_type.itemsize
    if not is_convertible or is_per_axis(source) or is_per_axis(values):
        raise ValidationError(
            f"dst is {values.data_type}; use the type of x, or per-tensor codes as wide as those of x"
        )
    return [codec.requantize(values, loaded([source])[0])]


def _key(element: ElementType, descends: bool) -> Vec:
    """Unsigned integers that ascend in the wanted order, from the bits of elements."""
    element = element.plain if element.has_float_codes else element
    bits = Vec.load(0, Lane("u", 8 * element.itemsize))
    key = _computed_key(bits, element, descends)
    if element.itemsize < key.lane.itemsize and element.itemsize <= 2 and codec.decodes_every_code(element):
        return bits.lookup(_ranks(element, descends), bits.lane)
    return key


def _computed_key(bits: Vec, element: ElementType, descends: bool) -> Vec:
    """NaN comes last in either direction, and the two zeros are equal."""
    value = order.Comparable.of(bits.view(storage_lane(element)), element)
    lane = Lane("u", value.stored.lane.bits)
    sign = 1 << lane.bits - 1
    if value.infinity:
        signed = value.bits ^ Vec.parameter(sign * descends, value.bits.lane)
        return extremes.rank(signed, value.infinity, GREATEST).view(lane) ^ sign
    flips = sign * value.stored.lane.signed ^ lane.max * descends
    return (bits if value.element is element else value.stored.view(lane)) ^ Vec.parameter(flips, lane)


@lru_cache(maxsize=64)
def _ranks(element: ElementType, descends: bool) -> Array:
    """Each code's place among the distinct values, which is a narrower key than the value itself."""
    codes = np.arange(1 << 8 * element.itemsize, dtype=f"u{element.itemsize}")
    keys = tables.evaluated(_computed_key(Vec.load(0, Lane("u", 8 * element.itemsize)), element, descends), codes)
    return np.unique(keys, return_inverse=True)[1].astype(codes.dtype)


@declared(Sorting(result_count=2))
def sort(
    x: TensorLike, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> tuple[Tensor, npt.NDArray[np.int64]]:
    """The sorted values of `x` along `axis`, and their int64 indices, as a pair. `axis=None` flattens `x` first.

    The sort is always stable, whatever `stable` says, and NaN comes last in either direction. A `QTensor` keeps its
    parameters, and a packed one gives float32 values.

    >>> sort(np.uint8([4, 9, 9, 1]), descending=True)
    (array([9, 9, 4, 1], dtype=uint8), array([1, 2, 0, 3]))
    """


class CpuSortKernel(FunctionKernel, function=sort):
    """The kernel of `sort`. Its `dst` is a pair: the values and their indices."""


@declared(Sorting(result_count=2))
def topk(x: TensorLike, k: int, axis: int | None = -1, *, largest: bool = True) -> tuple[Tensor, npt.NDArray[np.int64]]:
    """The `k` largest values of `x` along `axis`, or the smallest, and their int64 indices, as a pair.

    They are the first `k` of `sort(x, axis, descending=largest)`.

    >>> topk(np.uint8([4, 9, 9, 1]), 2)
    (array([9, 9], dtype=uint8), array([1, 2]))
    """


class CpuTopKKernel(FunctionKernel, function=topk):
    """The kernel of `topk`. Its `dst` is a pair: the values and their indices."""
