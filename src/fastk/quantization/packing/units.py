"""Running operations that pack on rows of any length and layout, and packing plain bits with them.

Those operations take a *unit* at a time: a fixed number of neighbouring elements whose codes fill whole bytes. They are
given only the first element of each unit, and read or write the rest from its address on. So what is not dense and
whole has to pass through a buffer.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from fastk.arithmetic.operand import Operand
from fastk.core.arrays import Array
from fastk.core.tensor_info import Shape
from fastk.core.tensors import CustomTensor, Tensor, codes_of
from fastk.ir import packing
from fastk.ir.lane import INDEX
from fastk.ir.packing import BitField
from fastk.ir.vec import Vec
from fastk.kernels.function import Function
from fastk.kernels.operation import Described, Operation, elementwise_work, loaded
from fastk.kernels.options import Options
from fastk.ops.casts import cast
from fastk.quantization.packing.tensor import from_packed
from fastk.quantization.packing.unpacking import unpack
from fastk.quantization.schemes.scheme import Scheme
from fastk.runtime.work import Work

#: The most elements in the buffer. Smaller slabs would spend too much of their time in Python.
_SLAB_ELEMENTS = 1 << 18
#: A slab of many rows is no wider than this, so that it takes whole cache lines of a transposed source.
_SLAB_COLUMNS = 4096
_BITS_UNIT = 32
_LARGEST = np.finfo(np.float32).max

Key = tuple[Any, ...]
#: Takes the first element of each unit, their index in the source, and the first item of each unit in each result.
Run = Callable[[Array, Key, list[Array]], object]


def as_float32(x: Tensor, out: Array | None = None) -> Array:
    """`x` as float32, in which finite values stay finite."""
    values = codes_of(cast(x, np.float32, out=out))
    may_overflow = isinstance(x, CustomTensor) or x.dtype.type is np.float64
    if may_overflow and (beyond := np.isinf(values)).any():
        beyond &= np.isfinite(cast(x, np.float64))
        values[beyond] = np.copysign(_LARGEST, values[beyond])
    return values


def in_units(run: Run, x: Any, unit: int, outs: Sequence[tuple[Array, int]], *, converts: bool = False) -> None:
    """Call `run` for all of `x`. Each of `outs` is a result, and the number of its items that one unit gives.

    If it `converts`, then `run` sees `x` as float32.
    """
    length = x.shape[-1]
    count = length // unit if not converts and x.strides[-1] == x.itemsize else 0
    if count:
        key = ..., slice(0, count * unit, unit)
        run(x[key], key, [out[..., : count * width : width] for out, width in outs])
    if count * unit < length:
        _through_buffer(run, x, unit, outs, count, converts)


def _through_buffer(run: Run, x: Any, unit: int, outs: Sequence[tuple[Array, int]], done: int, converts: bool) -> None:
    """Run the units of each row after the first `done`, a slab at a time. A ragged unit is padded with zeros."""
    rows, units = x.shape[:-1], -(-x.shape[-1] // unit)
    buffer = np.empty(min(math.prod(rows) * (units - done) * unit, _SLAB_ELEMENTS), np.float32 if converts else x.dtype)
    for *outer, own in _slabs(rows, range(done, units), unit):
        source = x[(*outer, slice(own.start * unit, own.stop * unit))]
        (*height, length), count = source.shape, own.stop - own.start
        padded = buffer[: math.prod(height) * count * unit].reshape(*height, count * unit)
        padded[..., length:] = 0
        (as_float32 if converts else cast)(source, out=padded[..., :length])
        firsts, ragged = [], []
        for out, width in outs:
            target = out[(*outer, slice(own.start * width, own.stop * width))]
            if target.shape[-1] < count * width:  # The padding would be written past the end of the row.
                ragged.append((target, target := np.empty((*height, count * width), out.dtype)))
            firsts.append(target[..., ::width])
        run(padded[..., ::unit], (*outer, slice(own.start * unit, own.stop * unit, unit)), firsts)
        for target, written in ragged:
            target[...] = written[..., : target.shape[-1]]


def _slabs(rows: Shape, units: range, unit: int) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most `_SLAB_ELEMENTS` that cover these `units` of all rows. Their last slices count in units."""
    widest = max(_SLAB_COLUMNS, _SLAB_ELEMENTS // max(math.prod(rows), 1))
    count = min(len(units), widest // unit)
    cuts, room = [_cuts(units, count)], _SLAB_ELEMENTS // (count * unit)
    for extent in reversed(rows):
        count = max(min(extent, room), 1)
        cuts.insert(0, _cuts(range(extent), count))
        room //= count
    return itertools.product(*cuts)


def _cuts(indices: range, length: int) -> list[slice]:
    return [slice(start, min(start + length, indices.stop)) for start in indices[::length]]


def address_of(operand: Operand) -> Vec:
    return Vec.load(operand.stored.attribute, INDEX)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Bits(Operation):
    """Packs the low `bits` of each element of a unit."""

    bits: int

    def describe(self, sources: Sequence[Described], dsts: Sequence[Any], options: Options) -> Work:
        (x,) = loaded(sources)
        codes = packing.members(address_of(x), _BITS_UNIT, x.stored.lane, lambda each: each)
        stored = packing.packed(_BITS_UNIT, [(BitField.dense(self.bits),)], [codes])
        return elementwise_work([x], [Operand(dsts[0], stored)], ())


@cache
def _packer(bits: int) -> Function:
    return Function(_Bits(name="pack", sources=("codes",), bits=bits))


def pack_bits(codes: Array, bits: int, out: Array | None = None) -> Array:
    """The low `bits` of each element, packed into bytes along the last axis, lowest bits first."""
    out = np.empty((*codes.shape[:-1], -(-codes.shape[-1] * bits // 8)), np.uint8) if out is None else out
    call, outs = _packer(bits).call, [(out, _BITS_UNIT * bits // 8)]
    in_units(lambda x, _, firsts: call(x, *firsts), codes.view(f"u{codes.itemsize}"), _BITS_UNIT, outs)
    return out


def unpack_bits(packed: Array, bits: int, length: int) -> Array:
    """The reverse of `pack_bits` for up to 8 bits. It gives a byte for each of a row's `length` elements."""
    t = from_packed(Scheme(f"uint{bits}", "tensor"), (*packed.shape[:-1], length), packed, np.float32(1))
    return unpack(t, "codes").view(np.uint8)  # type: ignore[no-any-return]
