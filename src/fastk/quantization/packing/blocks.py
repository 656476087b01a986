"""Cutting a tensor into a scheme's blocks, and encoding them with the operations of `operations.py`."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from fastk.core.arrays import Array
from fastk.core.data_type import DataType, element_type
from fastk.core.tensor_info import Shape
from fastk.core.tensors import Tensor
from fastk.quantization.packing import operations as packing
from fastk.quantization.packing.operations import Encoding
from fastk.quantization.packing.units import Key, as_float32, in_units, pack_bits
from fastk.quantization.schemes.tensor import PackedArrays

#: Longer blocks would not stay in the first-level cache side by side.
_LONGEST_UNIT = 256
_READ_DIRECTLY = DataType.F32, DataType.F16, DataType.BF16, DataType.F64


class Noise(NamedTuple):
    """What stochastic rounding needs: its seed, the shape of the whole tensor, and where in that the values start."""

    seed: int
    shape: Shape
    starts: Shape

    def indices(self, extents: Shape, key: Key) -> list[Array]:
        """Two arrays whose sum is the index in the whole tensor of each element of `x[key]`, if `x` has `extents`."""
        key = (*[slice(None)] * (len(extents) - 1), key[-1]) if key[0] is ... else key
        ranges = zip(key, extents, self.starts, strict=True)
        *outer, columns = np.ix_(*[start + np.arange(*each.indices(extent)) for each, extent, start in ranges])
        rows = [each * math.prod(self.shape[axis + 1 :]) for axis, each in enumerate(outer)]
        return [sum(rows, np.zeros((1,) * len(extents), np.int64)), columns]


#: Fills the codes, scales and zero points for some values, and returns whether the scheme can stand for them all.
Encoder = Callable[[Tensor, PackedArrays, Noise | None], bool]


@lru_cache(maxsize=256)
def encoder(encoding: Encoding) -> Encoder:
    extents, bits = encoding.scheme.block_extents, encoding.scheme.bits
    if len(extents) == 1 and (unit := math.lcm(extents[0] * bits, 8) // bits) <= _LONGEST_UNIT:
        return _ShortBlocks(encoding, unit).encode
    return partial(_encode_long_blocks, encoding)


@lru_cache(maxsize=64)
def _is_read_directly(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and element_type(dtype, "x") in _READ_DIRECTLY


def _needs_converting(x: Tensor) -> bool:
    return type(x) is not np.ndarray or not _is_read_directly(x.dtype)


def _scalars(packed: PackedArrays, noise: Noise | None) -> list[Array]:
    """The sources of an `Encoding` that are the same for all blocks."""
    scalars = [] if packed.tensor_scale is None else [packed.tensor_scale]
    return scalars if noise is None else [*scalars, np.array(noise.seed, np.uint64)]


class _ShortBlocks:
    """Encodes blocks side by side. A `unit` is the fewest elements that make whole blocks and whole bytes."""

    def __init__(self, encoding: Encoding, unit: int) -> None:
        scheme = encoding.scheme
        self._function, self._unit, self._bits = packing.side_by_side(encoding, unit), unit, scheme.bits
        #: The items that a unit gives in the codes, and in any scales and zero points.
        self._widths = scheme.row_bytes(unit), *[unit // scheme.block_extents[0]] * (len(encoding.arrays) - 1)

    def encode(self, x: Tensor, packed: PackedArrays, noise: Noise | None) -> bool:
        scalars, is_refused = _scalars(packed, noise), np.zeros((), np.uint8)

        def run(firsts: Array, key: Key, outs: list[Array]) -> None:
            indices = () if noise is None else noise.indices(x.shape, key)
            self._function.call(firsts, *scalars, *indices, *outs, is_refused)

        in_units(run, x, self._unit, [*zip(packed, self._widths, strict=False)], converts=_needs_converting(x))
        if spare := -x.shape[-1] * self._bits % 8:  # These bits hold the code of the padding, which need not be 0.
            packed.codes[..., -1] &= 255 >> spare
        return not is_refused


def _encode_long_blocks(encoding: Encoding, values: Tensor, packed: PackedArrays, noise: Noise | None) -> bool:
    """Each block is a row of a row program, which leaves the codes to be packed afterwards."""
    scheme, x = encoding.scheme, as_float32(values) if _needs_converting(values) else np.asarray(values)
    codes = packed.codes if scheme.bits == 8 else np.empty(x.shape, np.uint8 if scheme.bits < 8 else np.uint16)
    is_refused, scalars = np.zeros(packed.scale.shape, np.uint8), _scalars(packed, noise)
    indices = [] if noise is None else noise.indices(x.shape, (..., slice(None)))
    per_element = [x, *[np.broadcast_to(each, x.shape) for each in indices], codes]
    per_block, call = [*packed.per_block, is_refused], packing.as_rows(encoding).call

    def run(per_element: Sequence[Array], per_block: Sequence[Array], axis: int | Shape | None) -> None:
        call(per_element[0], *scalars, *per_element[1:], *per_block, axis)

    if scheme.block_shape == "tensor":
        run(per_element, [each.reshape((1,) * x.ndim) for each in per_block], None)
    elif scheme.block_shape == "row":
        run(per_element, per_block, -1)
    else:
        # Each axis that has blocks becomes two: one from block to block, and one inside a block.
        rank = len(scheme.block_extents)
        for spans in itertools.product(*map(_spans, x.shape[-rank:], scheme.block_extents)):
            elements: Key = ..., *[span.elements for span in spans]
            blocks: Key = ..., *[item for span in spans for item in (span.blocks, None)]
            shape = *x.shape[:-rank], *[extent for span in spans for extent in span.shape]
            views = [each[elements].reshape(shape) for each in per_element]
            run(views, [each[blocks] for each in per_block], (-3, -1)[-rank:])
    if codes is not packed.codes:
        pack_bits(codes, scheme.bits, packed.codes)
    return not is_refused.any()


class _Span(NamedTuple):
    """Blocks of one length along an axis."""

    elements: slice
    blocks: slice
    #: The number of blocks, and their length.
    shape: tuple[int, int]


def _spans(extent: int, size: int) -> list[_Span]:
    """The whole blocks of an axis, and then its ragged one, as far as it has them."""
    count, rest = divmod(extent, size)
    whole = _Span(slice(count * size), slice(count), (count, size))
    ragged = _Span(slice(count * size, None), slice(count, None), (1, rest))
    return [span for span in (whole, ragged) if all(span.shape)]
