"""Cutting a tensor into the whole blocks that the operations of `kernels/packing.py` take, and running those."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastk.core.arrays import Array
from fastk.core.data_type import DataType, element_type
from fastk.core.tensor_info import Shape
from fastk.core.tensors import Tensor
from fastk.formats.schemes.scheme import Scheme
from fastk.formats.schemes.tensor import Packed, from_packed
from fastk.kernels import packing
from fastk.kernels.function import Function
from fastk.kernels.packing import Encoding
from fastk.kernels.unpacking import unpack
from fastk.ops.casts import cast

#: Longer blocks would not stay in the first-level cache side by side.
_LONGEST_UNIT = 256
#: What cannot be read where it lies is copied, so many elements at a time.
_SLAB_ELEMENTS = 1 << 18
_BITS_UNIT = 32
_LARGEST = np.finfo(np.float32).max

Key = tuple[slice, ...]


def _slabs(shape: Shape, unit: int) -> Iterator[Key]:
    """Boxes that cover `shape`, and whose columns start at multiples of `unit`."""
    steps, room = [], _SLAB_ELEMENTS // unit
    for extent, size in zip(reversed(shape), [unit, *[1] * len(shape)], strict=False):
        count = max(min(-(-extent // size), room), 1)
        steps.append([slice(start, min(start + count * size, extent)) for start in range(0, extent, count * size)])
        room //= count
    return itertools.product(*reversed(steps))


@lru_cache(maxsize=64)
def _is_read_directly(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and element_type(dtype, "x") in (DataType.F32, DataType.F16, DataType.BF16)


def is_readable(x: Tensor) -> bool:
    return type(x) is np.ndarray and _is_read_directly(x.dtype)


def as_float32(x: Tensor, out: Array | None = None) -> Array:
    """Finite values stay finite."""
    values: Array = cast(x, np.float32, out=out)
    if x.dtype.itemsize == 8 or not isinstance(x, np.ndarray):
        beyond = np.isinf(values)
        if beyond.any():
            beyond &= np.isfinite(cast(x, np.float64))
            values[beyond] = np.copysign(_LARGEST, values[beyond])
    return values


def _in_units(
    run: Callable[[Array, Key, list[Array]], object],
    x: Any,
    unit: int,
    outs: Sequence[tuple[Array, int]],
    staged: type[np.generic] | None,
) -> None:
    """Call `run` with the first element of each unit, their place in `x`, and their first items in the `outs`.

    Each of those comes with a unit's number of items. Ragged and strided rows go through copies that are padded with
    zeros, and so does everything that has to be `staged` in another type.
    """
    length, rows = x.shape[-1], (slice(None),) * (x.ndim - 1)
    count = length // unit if staged is None and x.strides[-1] == x.itemsize else 0
    if count:
        key = (*rows, slice(0, count * unit, unit))
        run(x[key], key, [out[..., : count * width : width] for out, width in outs])
    if (done := count * unit) == length:
        return
    for *outer, columns in _slabs((*x.shape[:-1], length - done), unit):
        start, stop = done + columns.start, done + columns.stop
        part, first, count = x[(*outer, slice(start, stop))], start // unit, -(-(stop - start) // unit)
        padded = np.empty((*part.shape[:-1], count * unit), staged or x.dtype)
        padded[..., stop - start :] = 0
        (as_float32 if staged else cast)(part, out=padded[..., : stop - start])
        targets = [out[(*outer, slice(first * width, (first + count) * width))] for out, width in outs]
        wholes = [
            target if target.shape[-1] == count * width else np.empty((*part.shape[:-1], count * width), target.dtype)
            for target, (_, width) in zip(targets, outs, strict=True)
        ]
        firsts = [whole[..., ::width] for whole, (_, width) in zip(wholes, outs, strict=True)]
        run(padded[..., ::unit], (*outer, slice(start, stop, unit)), firsts)
        for target, whole in zip(targets, wholes, strict=True):
            if target is not whole:
                target[...] = whole[..., : target.shape[-1]]


def pack_bits(codes: Array, bits: int, out: Array | None = None) -> Array:
    """The low `bits` of each element along the last axis, lowest bits first."""
    out = np.empty((*codes.shape[:-1], -(-codes.shape[-1] * bits // 8)), np.uint8) if out is None else out
    call, outs = packing.of_bits(bits, _BITS_UNIT).call, [(out, _BITS_UNIT * bits // 8)]
    _in_units(lambda x, _, firsts: call(x, *firsts), codes.view(f"u{codes.itemsize}"), _BITS_UNIT, outs, None)
    return out


def unpack_bits(packed: Array, bits: int, length: int) -> Array:
    """The reverse of `pack_bits` for up to 8 bits, as bytes."""
    t = from_packed(Scheme(f"uint{bits}", "tensor"), (*packed.shape[:-1], length), packed, np.float32(1))
    return unpack(t, "codes").view(np.uint8)  # type: ignore[no-any-return]


class Origin(NamedTuple):
    """What stochastic rounding needs: its seed, the shape of the whole tensor, and where in that the values start."""

    seed: int | None
    shape: Shape
    starts: Shape

    def indices(self, extents: Shape, key: Key) -> list[Array]:
        """Two arrays that add up to the index of each element at `key`, among values of the shape `extents`."""
        ranges = zip(key, extents, self.starts, strict=True)
        *outer, columns = np.ix_(*[start + np.arange(*each.indices(extent)) for each, extent, start in ranges])
        rows = [each * math.prod(self.shape[axis + 1 :]) for axis, each in enumerate(outer)]
        return [sum(rows, np.zeros((1,) * len(extents), np.int64)), columns]


@lru_cache(maxsize=256)
def _units(encoding: Encoding) -> tuple[Function, int, tuple[int, ...]] | None:
    """For short blocks: the function, the elements that fill whole bytes, and their items in each array."""
    sizes, bits = encoding.scheme.sizes, encoding.scheme.bits
    if len(sizes) != 1 or (unit := math.lcm(sizes[0] * bits, 8) // bits) > _LONGEST_UNIT:
        return None
    widths = encoding.scheme.row_bytes(unit), *[unit // sizes[0]] * (len(encoding.results) - 2)
    return packing.side_by_side(encoding, unit), unit, widths


def encode(x: Tensor, encoding: Encoding, packed: Packed, origin: Origin) -> bool:
    """Fill the arrays of `packed`, but for its `tensor_scale`. Returns whether the scheme can stand for all values."""
    given = [] if packed.tensor_scale is None else [packed.tensor_scale]
    given += [] if origin.seed is None else [np.array(origin.seed, np.uint64)]
    if not (units := _units(encoding)):
        return _encode_long(x if is_readable(x) else as_float32(x), encoding, packed, given, origin)  # type: ignore[arg-type]
    (function, unit, widths), is_refused = units, np.zeros((), np.uint8)

    def run(firsts: Array, key: Key, outs: list[Array]) -> None:
        function.call(firsts, *given, *(() if origin.seed is None else origin.indices(x.shape, key)), *outs, is_refused)

    _in_units(run, x, unit, list(zip(packed, widths, strict=False)), None if is_readable(x) else np.float32)
    if spare := -x.shape[-1] * encoding.scheme.bits % 8:
        packed.codes[..., -1] &= 255 >> spare
    return not is_refused


def _encode_long(x: Array, encoding: Encoding, packed: Packed, given: Sequence[Array], origin: Origin) -> bool:
    scheme, block = encoding.scheme, encoding.scheme.block_shape
    codes = packed.codes if scheme.bits == 8 else np.empty(x.shape, np.uint8 if scheme.bits < 8 else np.uint16)
    indices = [] if encoding.rounding else origin.indices(x.shape, (slice(None),) * x.ndim)
    indices = [np.broadcast_to(each, x.shape) for each in indices]
    is_refused, call = np.zeros(packed.scale.shape, np.uint8), packing.as_rows(encoding).call
    shared = [part for part in (*packed[1:3], is_refused) if part is not None]
    if isinstance(block, str):
        shared = [part.reshape((1,) * x.ndim) if block == "tensor" else part for part in shared]
        call(x, *given, *indices, codes, *shared, None if block == "tensor" else -1)
    else:
        # Each of the blocked axes becomes one from block to block, and one inside a block.
        for spans in itertools.product(*map(_spans, x.shape[-len(block) :], block)):
            elements: Any = ..., *[slice(at * size, at * size + count * length) for at, count, size, length in spans]
            blocks = (..., *[item for first, count, *_ in spans for item in (slice(first, first + count), None)])
            shape = (*x.shape[: -len(block)], *[extent for _, count, _, length in spans for extent in (count, length)])
            values, own, *places = (each[elements].reshape(shape) for each in (x, codes, *indices))
            call(values, *given, *places, own, *[part[blocks] for part in shared], (-3, -1)[-len(block) :])
    if codes is not packed.codes:
        pack_bits(codes, scheme.bits, packed.codes)
    return not is_refused.any()


def _spans(extent: int, size: int) -> list[tuple[int, int, int, int]]:
    """The whole blocks and the ragged one: the first, how many, a whole one's size, and their own."""
    count, rest = divmod(extent, size)
    return [span for span in ((0, count, size, size), (count, 1, size, rest)) if span[1] and span[3]]
