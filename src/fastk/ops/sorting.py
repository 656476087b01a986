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
from fastk.runtime.work import Sort, Work

if TYPE_CHECKING:
    from fastk.runtime import tables
else:
    tables = LazyModule("fastk.runtime.tables")

_SHORTEST_PARTITIONED_ROW = 512


class Sorting(Operation):
    def stand_ins(self, sources: Sequence[Any], options: dict[str, Any]) -> Sequence[Any]:
        (x,) = sources
        if options["axis"] is None and getattr(x, "ndim", None) != 1:
            return [(x if hasattr(x, "reshape") else as_tensor(x, "x")).reshape(-1)]
        return super().stand_ins(sources, options)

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
        k = length = 1 if axis is None else source.shape[axis]
        if "k" in self.options:
            if options.k is None or not (axis is None) <= options.k <= length:
                raise ValidationError(f"k is {options.k}; use {int(axis is None)} to {length}, the length of the axis")
            k = options.k
        shape, element = (tuple([k if at == axis else n for at, n in enumerate(source.shape)]), source.data_type)
        values = order.values_info(shape, element, source.quantization, dsts[0], options)
        results = values, order.indices_info(shape, dsts[1])
        descends = options.largest if "k" in self.options else options.descending
        wanted = k if "k" in self.options else None
        if element.itemsize > 2 or not codec.decodes_every_code(element):
            method = Sort(wanted, None, partial(_order, element, descends))
        else:
            method = Sort(wanted, _keys(element, descends))
        reduced, conversion = () if axis is None else (axis - source.ndim,), _conversion(source, values)
        return Work(
            [source], results, source.shape, conversion, "sort", reduced=reduced, least_extent=wanted or 0, sort=method
        )


def _conversion(source: TensorInfo, values: TensorInfo) -> list[Vec]:
    if values.data_type is source.data_type and values.quantization == source.quantization:
        return []
    is_convertible = values.is_quantized and values.data_type.itemsize == source.data_type.itemsize
    if not is_convertible or is_per_axis(source) or is_per_axis(values):
        raise ValidationError(
            f"dst is {values.data_type}; use the type of x, or per-tensor codes as wide as those of x"
        )
    return [coded.requantize(values, Operand(source, Vec.load(Source(0), storage_lane(source.data_type))))]


def _keys(element: ElementType, descends: bool) -> int | Callable[[], Array]:
    element = element.plain if element.has_float_codes else element
    if element.kind is Kind.FLOAT or element.bits < 8:
        return partial(_ranks, element, descends)
    return -as_integer_type(element).min ^ descends * ((1 << element.bits) - 1)


def _comparable(codes: Array, element: ElementType, descends: bool) -> Array:
    """Values that NumPy sorts in the wanted order. It puts NaN last in either."""
    if isinstance(element, Format) or element.itemsize <= 2:
        stored = Vec.load(0, storage_lane(element))
        is_float = element.kind is Kind.FLOAT
        value = (
            codec.decode(stored, element, F64) if is_float else Exact.of(stored, as_integer_type(element)).to_float(F64)
        )
        codes = tables.evaluated(value, codes).view(np.float64)
    return codes if not descends else -codes if codes.dtype.kind == "f" else ~codes


@lru_cache(maxsize=64)
def _ranks(element: ElementType, descends: bool) -> Array:
    codes = np.arange(1 << 8 * element.itemsize, dtype=f"u{element.itemsize}")
    return np.unique(_comparable(codes, element, descends), return_inverse=True)[1].astype(codes.dtype)


@in_ieee_mode
def _order(element: ElementType, descends: bool, rows: Array, k: int) -> Array:
    keys = _comparable(rows, element, descends)
    if keys.shape[1] < max(_SHORTEST_PARTITIONED_ROW, 4 * k):
        return keys.argsort(1, kind="stable")[:, :k]
    orders = []
    for row, limit in zip(keys, np.partition(keys, k - 1, 1)[:, k - 1], strict=True):
        candidates = np.flatnonzero(~(row > limit))
        orders.append(candidates[row[candidates].argsort(kind="stable")[:k]])
    return np.stack(orders)


@declared(Sorting(result_count=2))
def sort(x: Any, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Any:
    """`(values, int64 indices)` along `axis`, or of the flattened `x` for `None`.

    The sort is always stable, and NaN comes last in either direction.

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
    """The first `k` values and indices of `sort(x, axis, descending=largest)`.

    >>> topk(np.uint8([4, 9, 9, 1]), 2)
    (array([9, 9], dtype=uint8), array([1, 2]))
    """


class CpuTopKKernel(Kernel, function=topk):
    @configuring
    def configure(self, src: TensorInfo, dst: Dsts, k: int, axis: int | None = -1, largest: bool = True) -> None: ...

    validate = validating(configure)
