"""`Sorting`: sort and topk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from fastk.arithmetic import quantized
from fastk.arithmetic.exact import Exact
from fastk.arithmetic.operand import Operand
from fastk.core.arrays import Array
from fastk.core.data_type import ElementType, Format, Kind
from fastk.core.float_mode import in_ieee_mode
from fastk.core.scalars import Scalar
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.formats import codec
from fastk.jit.lane import F64, storage_lane
from fastk.jit.vec import Vec
from fastk.kernels import order
from fastk.kernels.elementwise import is_per_axis
from fastk.kernels.operation import Operation
from fastk.kernels.options import Options
from fastk.kernels.results import as_integer_type
from fastk.runtime.sorting import CodeSort, NumPySort, RowWork
from fastk.runtime.tabulation import evaluated
from fastk.runtime.work import Work

_SHORTEST_PARTITIONED_ROW = 512


@dataclass(frozen=True, eq=False)
class Sorting(Operation):
    name: str
    options: tuple[str, ...]

    sources = ("x",)
    result_count = 2

    def describe(
        self, sources: Sequence[TensorInfo | Scalar], dsts: Sequence[TensorInfo | None], options: Options
    ) -> Work:
        source = order.ordered_source(self.name, sources)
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
        work: RowWork
        if element.itemsize > 2 or not codec.decodes_every_code(element):
            work = NumPySort(source, results, axis, partial(_order, element, descends))
        else:
            work = CodeSort(source, results, axis, _keys(element, descends))
        work.conversion = _conversion(source, values)
        return work


@in_ieee_mode
def _conversion(source: TensorInfo, values: TensorInfo) -> Vec | None:
    if values.data_type is source.data_type and values.quantization == source.quantization:
        return None
    is_convertible = values.is_quantized and values.data_type.itemsize == source.data_type.itemsize
    if not is_convertible or is_per_axis(source) or is_per_axis(values):
        raise ValidationError(
            f"dst is {values.data_type}; use the type of x, or per-tensor codes as wide as those of x"
        )
    return quantized.requantize(values, Operand(source, Vec.load(0, storage_lane(source.data_type))))


def _keys(element: ElementType, descends: bool) -> int | Callable[[], Array]:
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
        codes = evaluated(value, codes).view(np.float64)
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


SORT = Sorting("sort", ("axis", "descending", "stable"))
TOPK = Sorting("topk", ("k", "axis", "largest"))
