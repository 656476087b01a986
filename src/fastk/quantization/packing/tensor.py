"""`PackedTensor`: the `QTensor` of a scheme, whose codes are packed and whose scales have their own type."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from fastk.core.arrays import Array
from fastk.core.data_type import DataType, element_type
from fastk.core.operators import FUNCTIONS
from fastk.core.quantization import QuantizationInfo
from fastk.core.quantized_views import one_item_per_axis
from fastk.core.scalars import as_index
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, check_shape
from fastk.core.tensors import CodedTensor, QTensor
from fastk.kernels.function import DETOUR_KEYS
from fastk.ops.conversions import dequantize
from fastk.quantization.packing.lazy import LazyArrays
from fastk.quantization.packing.unpacking import unpack
from fastk.quantization.schemes.codes import Floats, Integers
from fastk.quantization.schemes.named import get_scheme
from fastk.quantization.schemes.reading import Columns, PackedArrays, Packing, checked_arrays, packing_of
from fastk.quantization.schemes.scheme import Scheme

#: Gives a packed tensor its shape. It has no memory of its own.
_shaped = lru_cache(maxsize=1024)(partial(np.broadcast_to, np.zeros((), np.uint8)))
_WHOLE_ROWS = Columns()


def _stand_in(shape: Shape, scheme: Scheme) -> Array:
    """The array from which the native entry takes a tensor's shape, and the address of its scheme's `table`."""
    if scheme.table is None:
        return _shaped(shape)
    return np.ndarray(shape, np.uint8, scheme.table.data.toreadonly(), strides=(0,) * len(shape))


class _Packed(LazyArrays):
    """What a packed tensor and its views share. Each is a direct subclass of `QTensor`, for the native entry."""

    __slots__ = ()
    _arrays: PackedArrays
    _coding: Packing
    _shape: Shape

    @property
    def _stored(self) -> Array:
        return self._arrays.codes  # type: ignore[no-any-return]

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    def __len__(self) -> int:
        return len(_shaped(self._shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._coding.scheme.codes.element.dtype

    @property
    def nbytes(self) -> int:
        """The bytes of all its arrays."""
        return sum([part.nbytes for part in self._arrays if part is not None])

    @property
    def data_type(self) -> DataType:
        return self.ordinary().data_type

    def ordinary(self) -> QTensor:
        raise NotImplementedError

    def with_data(self, data: Any) -> Any:
        return QTensor(data, self.quantization)  # type: ignore[attr-defined]

    def _real_values(self) -> Array:
        return dequantize(self)  # type: ignore[arg-type,return-value]


class PackedTensor(_Packed, QTensor):
    """Made by `quantize(x, scheme)` or `QTensor.from_packed`. In arithmetic it stands for its float32 values."""

    __slots__ = ("_shape", "scheme")
    scheme: Scheme

    def __init__(self, scheme: Scheme, shape: Shape, packed: PackedArrays, packing: Packing | None = None) -> None:
        """The arrays are not checked; `from_packed` does that. A caller that knows their `packing` saves time."""
        if packing is None:
            scale_type = scheme.scale_type or element_type(packed.scale.dtype)
            packing = packing_of(scheme.as_read, scale_type, packed.zero_point is not None, _WHOLE_ROWS)
        _set_scheme(self, scheme)
        _set_shape(self, shape)
        _set_arrays(self, packed)
        _set_coding(self, packing)
        if type(packed.codes) is np.ndarray:  # Without this slot, the native entry leaves a lazy tensor to Python.
            _set_data(self, _stand_in(shape, scheme))

    def __reduce__(self) -> tuple[Any, ...]:
        return QTensor.from_packed, (self.scheme, self.shape, *self.packed)

    def __repr__(self) -> str:
        return f"<QTensor of shape {self.shape} in {self.scheme}>"

    @property
    def packed(self) -> PackedArrays:
        """New scales lie in unsigned integers until they are asked for, since ml_dtypes is slow to import."""
        arrays = self._arrays
        is_raw = arrays.scale is not None and arrays.scale.dtype.kind == "u"
        return arrays._replace(scale=arrays.scale.view(self.scale_type.dtype)) if is_raw else arrays

    @property
    def scale_type(self) -> DataType:
        return self._coding.scale_type

    @property
    def data(self) -> Array:  # type: ignore[override]
        """The codes, unpacked into a read-only array."""
        codes: Array = unpack(self, "codes")
        if not self.is_lazy:
            codes.flags.writeable = False
        return codes

    @property
    def quantization(self) -> QuantizationInfo:
        """The ordinary parameters that describe `data`, with float32 scales. Some schemes have none, and raise."""
        if (found := self._parameters()) is None:
            raise ValidationError(
                f"no QuantizationInfo describes this tensor in {self.scheme}; its scales are in .packed"
            )
        return found

    def _parameters(self) -> QuantizationInfo | None:
        """The `quantization`, or `None` for listed codes, formats, minima and scales that are not finite."""
        scheme, zero_point = self.scheme, self.packed.zero_point
        if not isinstance(scheme.codes, Integers | Floats) or scheme.has_offsets:
            return None
        size = min(scheme.layout(self.scale_type)[scheme.scale_name].number[0].shared_by, max(self._shape[-1], 1))
        scale = np.asarray(unpack(self, "scale")[..., ::size])
        if zero_point is None:
            zero_point = 0 if scheme.zero_point else getattr(scheme.codes, "zero", 0)
        else:
            zero_point = np.broadcast_to(self.by_rows().packed.zero_point, scale.shape)
        is_finite = np.isfinite(scale).all()
        return QuantizationInfo(scale, zero_point, self.ndim - 1, size, self.dtype) if is_finite else None

    def ordinary(self) -> QTensor:
        """An unpacked copy."""
        return self._rearranged(lambda each: each)

    def _rearranged(self, change: Callable[[Any], Any]) -> QTensor:
        """`change` of an unpacked copy. Where no parameters describe the result, each value is its own scale."""
        t = self.compute()
        if parameters := t._parameters():
            with suppress(ValidationError):  # The change would break up the blocks.
                return change(QTensor(unpack(t, "codes"), parameters))  # type: ignore[no-any-return]
        return _with_values_as_scales(np.asarray(change(t._real_values()), order="C"))

    def copy(self) -> PackedTensor:
        copies = [None if each is None else each.copy() for each in self.packed]
        return PackedTensor(self.scheme, self._shape, PackedArrays(*copies))

    def by_rows(self) -> PackedTensor:
        """The same codes, with the scales of two-dimensional blocks repeated for each of their rows."""
        if len(self.scheme.block_extents) < 2:
            return self
        rows = np.arange(self._shape[-2]) // self.scheme.block_extents[0]
        packed = self.packed.changed(lambda codes: codes, lambda part: _read_only(np.take(part, rows, -2)))
        return PackedTensor(self.scheme.by_rows, self._shape, packed)

    def __getitem__(self, key: Any) -> Any:
        """The result stays packed if the key takes whole rows, or whole blocks and bytes of them."""
        shape, extents = np.broadcast_to(False, self._shape)[key].shape, self.scheme.block_extents
        try:
            *outer, last = items = one_item_per_axis(key, self.ndim)
        except ValidationError:
            return self._gathered(key, shape)
        if not (columns := isinstance(last, slice) and self._columns(last)):
            at = max([place for place, item in enumerate(items) if item is not None])
            return PackedView.of(self[(*items[:at], slice(None))])[(..., *items[at:])]
        # Blocks of two axes stay as they are if the key takes whole ones, and otherwise become blocks of one row.
        has_two_axes, blocks = len(extents) == 2, None
        if has_two_axes and isinstance(outer[-1], slice):
            blocks = _blocks_of(outer[-1], self._shape[-2], extents[0])
        tensor, rows = (self, [*outer[:-1], blocks]) if blocks else (self.by_rows(), outer)
        packed = tensor.packed.changed(itemgetter((*outer, columns[0])), itemgetter((*rows, columns[1])))
        # Values outside the view may share these scales, so `quantize(out=view)` must not change them.
        if shape[-1] != self._shape[-1] or has_two_axes or self.scheme.block_shape == "tensor":
            packed = packed._replace(scale=_read_only(packed.scale))
        return PackedTensor(tensor.scheme, shape, packed._replace(tensor_scale=_read_only(packed.tensor_scale)))

    def _gathered(self, key: Any, shape: Shape) -> Any:
        """`self[key]` for a key with several arrays, or one of several axes, such as a batch of token numbers."""
        items = key if isinstance(key, tuple) else (key,)
        axes = [np.ndim(item) if np.asarray(item).dtype == bool else 1 for item in items if item is not None]
        if self.is_lazy or sum(axes) >= self.ndim or any(item is ... for item in items):
            return PackedView.of_ordinary(self._rearranged(itemgetter(key)))
        tensor = self.by_rows()
        return from_packed(tensor.scheme, shape, *tensor.packed.changed(itemgetter(key), itemgetter(key))).copy()

    def _columns(self, taken: slice) -> tuple[slice, slice] | None:
        """The bytes and the blocks of a row that hold exactly these values, if any do."""
        scheme, length = self.scheme, self._shape[-1]
        start, stop, step = taken.indices(length)
        granule = scheme.block_extents[0] if scheme.is_interleaved else 8 // math.gcd(8, scheme.bits)
        blocks = _blocks_of(taken, length, scheme.block_extents[-1]) if scheme.block_extents else slice(None)
        if blocks is None or step != 1 or stop < start or start % granule or (stop % granule and stop < length):
            return None
        return slice(scheme.row_bytes(start), scheme.row_bytes(stop)), blocks

    def reshape(self, *shape: Any) -> Any:
        """The result stays packed if the blocks stay whole."""
        new = np.broadcast_to(False, self._shape).reshape(*shape).shape
        if new == self._shape:
            return self
        if not new or (new[-1] != self._shape[-1] and not all(map(self._is_whole, (new[-1], self._shape[-1])))):
            if new and self.size and (shorter := self._in_blocks_that_divide(new[-1])) is not None:
                return PackedView.of(shorter.reshape(new))
            return PackedView.of_ordinary(self._rearranged(methodcaller("reshape", new)))
        tensor, rows = self.by_rows(), (*new[:-1], self.scheme.row_bytes(new[-1]))
        changes = (methodcaller("reshape", each) for each in (rows, tensor.scheme.scale_shape(new)))
        return from_packed(tensor.scheme, new, *tensor.packed.changed(*changes))

    def _in_blocks_that_divide(self, length: int) -> PackedTensor | None:
        """The same codes with each scale repeated, so that rows of `length` hold whole blocks. `None` if none can."""
        tensor, old = self.compute().by_rows(), self._shape[-1]
        (block,) = tensor.scheme.block_extents or (old,)
        size = math.gcd(block, old, length)
        if self.scheme.is_interleaved or self.scheme.block_shape == "tensor" or size * self.scheme.bits % 8:
            return None
        packed = tensor.packed.changed(
            lambda codes: codes, lambda part: part.take(np.arange(0, old, size) // block, -1)
        )
        return PackedTensor(tensor.scheme.replace(block_shape=size), self._shape, packed)

    def _is_whole(self, length: int) -> bool:
        """Whether a row of this length ends at the end of a block and of a byte."""
        scheme = self.scheme
        return not (scheme.block_shape == "row" or length * scheme.bits % 8 or length % (1, *scheme.block_extents)[-1])

    def transpose(self, *axes: Any) -> Any:
        """The result stays packed if the last axis stays last."""
        order = self._order_of(axes)
        if order[-1] != self.ndim - 1:
            return PackedView.of(self).transpose(order)
        tensor = self if order[-2:] == tuple(range(self.ndim))[-2:] else self.by_rows()
        shape, change = tuple([self._shape[axis] for axis in order]), methodcaller("transpose", order)
        return PackedTensor(tensor.scheme, shape, tensor.packed.changed(change, change))


class PackedView(_Packed, QTensor):
    """Some columns of packed rows, along any axis. It shares the arrays of those rows.

    No scheme describes it, so its `data` and `quantization` are those of an unpacked copy.
    """

    __slots__ = ("_rows", "_shape", "_taken")
    _rows: PackedTensor
    _taken: range | int
    is_lazy = False

    def __init__(self, rows: PackedTensor, taken: range | int, axis: int) -> None:
        """A range of columns lies along `axis`, and a single one has no axis."""
        shape, columns = list(rows.shape[:-1]), Columns(None, taken if isinstance(taken, int) else 0)
        if isinstance(taken, range):
            shape.insert(axis, len(taken))
            columns = Columns(axis - len(shape), taken.start, taken.step)
        own = rows._coding
        slots: dict[str, Any] = {"_rows": rows, "_taken": taken, "_shape": tuple(shape), "_arrays": rows._arrays}
        slots["_coding"] = packing_of(own.scheme, own.scale_type, own.has_zero_points, columns)
        for name, value in slots.items():
            object.__setattr__(self, name, value)
        _set_data(self, _stand_in(self._shape, rows.scheme))

    @staticmethod
    def of(t: PackedTensor) -> PackedView:
        return PackedView(t.compute(), range(t.shape[-1]), t.ndim - 1)

    @staticmethod
    def of_ordinary(t: QTensor) -> PackedView:
        """A copy in which each code has its own scale, for elements that no longer lie in rows."""
        q, shape, element = t.quantization, t.shape or (1,), element_type(t.dtype)
        scheme = Scheme(element, 1, zero_point=not t.data_type.has_float_codes)
        scale, zero_point = (np.broadcast_to(q.expanded(each, t.shape), shape) for each in (q.scale, q.zero_point))
        bits = np.unpackbits(t.data.reshape(*shape, 1).view(np.uint8), -1, scheme.bits, "little")
        codes = np.packbits(bits.reshape(*shape[:-1], shape[-1] * scheme.bits), -1, "little")
        points = zero_point.astype(scheme.codes.byte.dtype) if scheme.zero_point else None  # type: ignore[attr-defined]
        rows = from_packed(scheme, shape, codes, scale.astype(np.float32), points)
        return PackedView(rows, range(shape[-1]) if t.ndim else 0, len(shape) - 1)

    @property
    def _axis(self) -> int:
        """The axis of the columns. A single column counts as lying after the last."""
        return self.ndim + (self._coding.columns.axis or 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedView, (self._rows, self._taken, self._axis)

    def __repr__(self) -> str:
        return f"<QTensor of shape {self.shape}, a view of {self._rows.scheme}>"

    def __dask_graph__(self) -> None:
        return None

    def __dask_tokenize__(self) -> Any:
        return self._rows.__dask_tokenize__(), repr(self._taken), self._axis

    def _unpacked(self, change: Callable[[Any], Any]) -> QTensor:
        """`change` of an unpacked copy."""
        taken, order = self._taken, list(range(self.ndim))
        key: Any = taken
        if isinstance(taken, range):
            key = slice(taken.start, taken.stop if taken.stop >= 0 else None, taken.step) if taken else slice(0)
            order.insert(self._axis, order.pop())
        return self._rows._rearranged(lambda each: change(each[..., key].transpose(order)))

    def ordinary(self) -> QTensor:
        return self._unpacked(lambda each: each)

    @property
    def data(self) -> Array:  # type: ignore[override]
        return _read_only(self.ordinary().data)  # type: ignore[no-any-return]

    @property
    def quantization(self) -> QuantizationInfo:
        return self.ordinary().quantization

    def copy(self) -> PackedView:
        return PackedView(self._rows.copy(), self._taken, self._axis)

    def __getitem__(self, key: Any) -> Any:
        _shaped(self._shape)[key]  # NumPy checks the key.
        with suppress(ValidationError):
            items, taken, axis = one_item_per_axis(key, self.ndim), self._taken, 0
            if all(type(item) in (int, slice, type(None)) for item in items):
                if isinstance(taken, range):
                    at = [place for place, item in enumerate(items) if item is not None][self._axis]
                    taken, axis = taken[items.pop(at)], sum([type(item) is not int for item in items[:at]])
                return PackedView(self._rows[(*items, slice(None))], taken, axis)
        return PackedView.of_ordinary(self._unpacked(itemgetter(key)))

    def reshape(self, *shape: Any) -> Any:
        new = _shaped(self._shape).reshape(*shape).shape
        if self._axis == self.ndim - 1 and self._taken == range(self._rows.shape[-1]):
            reshaped = self._rows.reshape(new)
            return PackedView.of(reshaped) if type(reshaped) is PackedTensor else reshaped
        return self if new == self._shape else PackedView.of_ordinary(self._unpacked(methodcaller("reshape", new)))

    def transpose(self, *axes: Any) -> Any:
        order, own = self._order_of(axes), self._axis
        others = [axis - (axis > own) for axis in order if axis != own]
        return PackedView(self._rows.transpose(*others, len(others)), self._taken, (*order, own).index(own))


# A `QTensor` refuses assignments. The slots' own setters get past that, and are faster than `object.__setattr__`.
_set_shape, _set_scheme = (vars(PackedTensor)[name].__set__ for name in PackedTensor.__slots__)
_set_arrays, _set_coding, _set_data = (vars(CodedTensor)[name].__set__ for name in CodedTensor.__slots__)


def _with_values_as_scales(values: Array) -> QTensor:
    """A tensor whose codes are 1, or NaN where a value is, since a scale cannot be NaN."""
    is_nan, one, nan = np.isnan(values), *np.array([1, np.nan], DataType.F8_E4M3FN.dtype)
    along = (values.ndim - 1, 1) if values.ndim else (None, None)
    return QTensor(np.where(is_nan, nan, one), QuantizationInfo(np.where(is_nan, 1, values), 0, *along))


def _read_only(part: Any) -> Any:
    return np.broadcast_to(part, part.shape) if isinstance(part, np.ndarray) else part


def _blocks_of(taken: slice, length: int, size: int) -> slice | None:
    """The blocks that a slice covers, or `None` unless it starts where a block does and has a step of 1."""
    start, stop, step = taken.indices(length)
    return slice(start // size, -(-stop // size)) if step == 1 and start % size == 0 and stop >= start else None


def from_packed(
    scheme: Scheme | str, shape: Any, codes: Any, scale: Any = None, zero_point: Any = None, tensor_scale: Any = None
) -> PackedTensor:
    scheme = get_scheme(scheme)
    shape = tuple([as_index(n, "shape") for n in (shape if np.iterable(shape) else [shape])])
    check_shape(shape, 4)
    return PackedTensor(scheme, shape, checked_arrays(scheme, shape, codes, scale, zero_point, tensor_scale))


FUNCTIONS["from_packed"] = from_packed
DETOUR_KEYS[PackedTensor] = lambda t: None if t.is_lazy else (t._coding, t.ndim)
