"""The arrays of a packed tensor, the `Packing` that says what they mean, and how a kernel reads their values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastk.arithmetic.operand import Unpacked
from fastk.core.arrays import Array, as_array, detached, is_lazy
from fastk.core.data_type import DataType, element_type
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo, dense_strides
from fastk.formats import codec
from fastk.ir.access import Access, Counter, Index, Packed, Source, Term
from fastk.ir.lane import F32, INDEX
from fastk.ir.packing import unpacked
from fastk.ir.sizes import Length, varying
from fastk.ir.vec import GivenTable, Vec
from fastk.quantization.schemes.scheme import Scheme
from fastk.system.float_mode import in_ieee_mode

#: Values of these types give their own type to the scales, in a scheme whose `scale_type` is `None`.
OWN_SCALE_TYPES = DataType.F32, DataType.F16, DataType.BF16


class PackedArrays(NamedTuple):
    """A tensor's arrays. Those that its scheme lacks are `None`."""

    codes: Any
    scale: Any = None
    zero_point: Any = None
    tensor_scale: Any = None

    @property
    def per_block(self) -> list[Any]:
        """The scales and the zero points, as far as it has them."""
        return [each for each in (self.scale, self.zero_point) if each is not None]

    def changed(self, of_codes: Callable[[Any], Any], of_blocks: Callable[[Any], Any]) -> "PackedArrays":
        """Apply one function to the codes, and another to the scales and zero points if those have axes."""
        scale, zero_point = (of_blocks(part) if part is not None and part.ndim else part for part in self[1:3])
        return PackedArrays(of_codes(self.codes), scale, zero_point, self.tensor_scale)


def _checked_array(given: Any, name: str, types: tuple[DataType, ...], shape: Shape) -> Any:
    """One of the arrays for `from_packed`, as one of `types` with this `shape` and dense rows.

    It may have extra axes of one element, and may be uint8 in the place of any type of one byte.
    """
    part = given if is_lazy(given) else as_array(detached(given), name)
    element = element_type(part.dtype, name)
    if element not in types and not (element is DataType.U8 and types[0].bits == 8):
        raise ValidationError(f"{name} is {element}; use {' or '.join(map(str, types))}")
    if [n for n in part.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValidationError(f"{name} has shape {part.shape}, but the tensor needs {shape}")
    dtype = (element if element in types else types[0]).dtype
    part = part if part.shape == shape else part.reshape(shape)
    if is_lazy(part):
        return part if part.dtype == dtype else part.view(dtype)
    part = part.view(dtype) if part.dtype.isnative else part.astype(dtype)
    return part.copy() if part.shape[-1:] > (1,) and part.strides[-1] != part.itemsize else part


@in_ieee_mode
def read_tensor_scale(given: Any) -> Array:
    """`given` as a float32 array without axes."""
    value = as_array(detached(given), "tensor_scale")
    if value.size != 1 or element_type(value.dtype, "tensor_scale").kind not in ("float", "integer"):
        raise ValidationError(f"tensor_scale is {given!r:.200}; use one real number")
    with np.errstate(over="ignore"):
        return np.asarray(value, np.float32).reshape(())


def checked_arrays(
    scheme: Scheme, shape: Shape, codes: Any, scale: Any, zero_point: Any, tensor_scale: Any
) -> PackedArrays:
    """The arrays that a user gives for a tensor of `shape`, as kernels read them."""
    blocks = scheme.scale_shape(shape)
    given = {"scale": scale, "zero_point": zero_point, "tensor_scale": tensor_scale}
    for name, has in zip(given, (not scheme.is_interleaved, scheme.zero_point, scheme.tensor_scale), strict=True):
        if given[name] is not None and not has:
            raise ValidationError(f"{name} is given, but {scheme} has no such array; leave it out")
    if not is_lazy(codes):
        scale, zero_point = (part.compute() if is_lazy(part) else part for part in (scale, zero_point))
    codes = _checked_array(codes, "codes", (DataType.U8,), (*shape[:-1], scheme.row_bytes(shape[-1])))
    if not scheme.is_interleaved:
        if scale is None:
            raise ValidationError(f"scale is None, but {scheme} needs an array of shape {blocks}")
        scale = _checked_array(scale, "scale", (scheme.scale_type,) if scheme.scale_type else OWN_SCALE_TYPES, blocks)
    if zero_point is not None:
        zero_point = _checked_array(zero_point, "zero_point", (scheme.codes.byte,), blocks)  # type: ignore[attr-defined]
    if scheme.tensor_scale:
        tensor_scale = read_tensor_scale(1 if tensor_scale is None else tensor_scale)
    return PackedArrays(codes, scale, zero_point, tensor_scale)


class Columns(NamedTuple):
    """Which elements of the packed rows a tensor has: every `step`th from `start` on, along its `axis`."""

    #: It counts from the end. With `None`, the tensor has only the element at `start`, and no axis for it.
    axis: int | None = -1
    start: int = 0
    step: int = 1


@dataclass(frozen=True, eq=False)
class Packing:
    """All that selects the code which reads a packed tensor. A signature knows it by its identity."""

    scheme: Scheme
    scale_type: DataType
    has_zero_points: bool
    columns: Columns

    def described(self, shape: Shape) -> "PackedInfo":
        """Its strides only tell that the packed rows are the innermost axis."""
        axis = self.columns.axis
        order = sorted(range(len(shape)), key=lambda each: each - len(shape) == axis)
        info = PackedInfo.checked(shape, DataType.F32, None, dense_strides(shape, 4, order))
        vars(info)["packing"] = self
        return info  # type: ignore[return-value]


@lru_cache(maxsize=1024)
def packing_of(scheme: Scheme, scale_type: DataType, has_zero_points: bool, columns: Columns) -> Packing:
    return Packing(scheme, scale_type, has_zero_points, columns)


class PackedValues(Unpacked):
    """Values that come straight from a packed tensor's arrays."""

    packing: Packing


class PackedInfo(TensorInfo):
    """The description of a packed tensor's float32 values."""

    packing: Packing

    def unpacked(self, access: Access) -> Unpacked:
        """The values that `access` reads. It takes whole axes of a source."""
        assert isinstance(access.array, Source)
        (scheme, scale_type), place = (self.packing.scheme, self.packing.scale_type), access.array.place
        layout, (rows, column) = scheme.layout(scale_type), self._rows_and_column(access, place)

        def read(function: Callable[..., Vec], *names: str) -> Vec:
            part = PackedArrays._fields.index(layout[names[0]].array)
            if names[0] == "zero_point" and not self.packing.has_zero_points:  # Those that are left out are 0.
                return Vec.constant(0, F32)
            indices = (*rows, Index())
            if part and scheme.block_shape == "tensor":
                indices = ()
            elif part and scheme.block_extents[1:]:
                indices = (*rows[:-1], rows[-1]._replace(block=scheme.block_extents[0]), Index())
            row = Access(Packed(place, part, scale_type.itemsize if part == 1 else 1), indices)
            return unpacked(Vec.load(row, INDEX), column, [layout[name].number for name in names], function)

        tensor_scale = None
        if scheme.tensor_scale:
            tensor_scale = Vec.load(Access(Packed(place, PackedArrays._fields.index("tensor_scale"), 4), ()), F32)
        decoded = scheme.decode(read, scale_type, tensor_scale)
        if scheme.table is not None:
            decoded = decoded._replace(steps=decoded.codes.lookup_given(GivenTable(place, 1 << scheme.bits, True), F32))
        _, steps, scale, offset = decoded
        value = steps * scale if offset is None else steps * scale + offset
        # A float16 scale times a code of ordinary size cannot overflow, and needs no saturation.
        if scale_type is not DataType.F16 or scheme.tensor_scale or scheme.codes.largest > 2.0**100:
            value = codec.finite(value)
        operand = PackedValues(TensorInfo.checked(self.shape, DataType.F32, None, self.strides), value)
        operand.decoded, operand.packing = decoded, self.packing
        return operand

    def _rows_and_column(self, access: Access, place: int) -> tuple[list[Index], Vec]:
        """The indices of an element's row, and its place in that row."""
        (axis, start, step), rows, terms = self.packing.columns, list(access.indices), list[Term]()
        if axis is not None:
            for term in rows.pop(axis).terms:  # No array has the rows' length as its extent, so the tensor gives it.
                length = varying(Length(place, len(access.indices) + axis), self.shape[term.axis])
                terms.append(Term(term.axis, step, length))
        return rows, Vec.load(Access(Counter.POSITION, (Index(tuple(terms), start),)), INDEX)
