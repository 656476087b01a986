"""`sort` and `topk`. They compare real values, and the first occurrence wins ties."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fastk.arithmetic.exact import Exact
from fastk.arithmetic.operand import Operand
from fastk.core.arrays import Array
from fastk.core.data_type import ElementType, Format, Kind
from fastk.core.float_mode import in_ieee_mode
from fastk.core.loading import LazyModule
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import as_tensor
from fastk.formats import codec, coded
from fastk.ir.lane import F64, storage_lane
from fastk.ir.reads import Source
from fastk.ir.vec import Vec
from fastk.kernels import order
from fastk.kernels.elementwise import is_per_axis
from fastk.kernels.function import declared
from fastk.kernels.kernel import Dsts, Kernel, configuring, validating
from fastk.kernels.operation import Described, Operation
from fastk.kernels.options import Options
from fastk.kernels.results import as_integer_type
from fastk.ops.inputs import values_if_packed
from fastk.runtime.work import Sort, Work

if TYPE_CHECKING:
    from fastk.runtime import tables
else:
    tables = LazyModule("fastk.runtime.tables")

#: From this length on, `topk` partitions a row first, and sorts only the candidates.
_SHORTEST_PARTITIONED_ROW = 512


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
        descends = options.largest if is_topk else options.descending
        if element.itemsize > 2 or not codec.decodes_every_code(element):
            method = Sort(k, None, partial(_order, element, descends))
        else:
            method = Sort(k, _keys(element, descends))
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
    return [coded.requantize(values, Operand(source, Vec.load(Source(0), storage_lane(source.data_type))))]


def _keys(element: ElementType, descends: bool) -> int | Callable[[], Array]:
    """How a code becomes an unsigned key that ascends in the wanted order: by a mask to XOR with, or by a table."""
    element = element.plain if element.has_float_codes else element
    if element.kind is Kind.FLOAT or element.bits < 8:
        return partial(_ranks, element, descends)
    sign_bit, all_bits = -as_integer_type(element).min, (1 << element.bits) - 1
    return sign_bit ^ all_bits if descends else sign_bit


def _comparable(codes: Array, element: ElementType, descends: bool) -> Array:
    """Numbers whose ascending order is the wanted order of the codes. NumPy puts NaN last either way."""
    if isinstance(element, Format) or element.itemsize <= 2:
        stored = Vec.load(0, storage_lane(element))
        is_float = element.kind is Kind.FLOAT
        value = (
            codec.decode(stored, element, F64) if is_float else Exact.of(stored, as_integer_type(element)).to_float(F64)
        )
        codes = tables.evaluated(value, codes).view(np.float64)
    if not descends:
        return codes
    return -codes if codes.dtype.kind == "f" else ~codes


@lru_cache(maxsize=64)
def _ranks(element: ElementType, descends: bool) -> Array:
    """For each code, its place among the distinct values."""
    codes = np.arange(1 << 8 * element.itemsize, dtype=f"u{element.itemsize}")
    return np.unique(_comparable(codes, element, descends), return_inverse=True)[1].astype(codes.dtype)


@in_ieee_mode
def _order(element: ElementType, descends: bool, rows: Array, k: int) -> Array:
    """The indices of the first `k` elements of each row, by NumPy, for types that are too wide for keys."""
    keys = _comparable(rows, element, descends)
    if keys.shape[1] < max(_SHORTEST_PARTITIONED_ROW, 4 * k):
        return keys.argsort(1, kind="stable")[:, :k]
    orders = []
    for row, limit in zip(keys, np.partition(keys, k - 1, 1)[:, k - 1], strict=True):
        candidates = np.flatnonzero(~(row > limit))  # This keeps NaN, which may be the limit.
        orders.append(candidates[row[candidates].argsort(kind="stable")[:k]])
    return np.stack(orders)


@declared(Sorting(result_count=2))
def sort(x: Any, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Any:
    """The sorted values of `x` along `axis`, and their int64 indices, as a pair. `axis=None` flattens `x` first.

    The sort is always stable, whatever `stable` says, and NaN comes last in either direction. A `QTensor` keeps its
    parameters, and a packed one gives float32 values.

    >>> sort(np.uint8([4, 9, 9, 1]), descending=True)
    (array([9, 9, 4, 1], dtype=uint8), array([1, 2, 0, 3]))
    """


class CpuSortKernel(Kernel, function=sort):
    @configuring
    def configure(
        self, src: TensorInfo, dst: Dsts = None, axis: int | None = -1, descending: bool = False, stable: bool = True
    ) -> None: ...

    validate = validating(configure)


@declared(Sorting(result_count=2))
def topk(x: Any, k: int, axis: int | None = -1, *, largest: bool = True) -> Any:
    """The `k` largest values of `x` along `axis`, or the smallest, and their int64 indices, as a pair.

    They are the first `k` of `sort(x, axis, descending=largest)`.

    >>> topk(np.uint8([4, 9, 9, 1]), 2)
    (array([9, 9], dtype=uint8), array([1, 2]))
    """


class CpuTopKKernel(Kernel, function=topk):
    @configuring
    def configure(self, src: TensorInfo, dst: Dsts, k: int, axis: int | None = -1, largest: bool = True) -> None: ...

    validate = validating(configure)
