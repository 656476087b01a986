"""Writing a scheme's arrays: short blocks side by side, and long ones as the rows of a row program."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastk.arithmetic.extremes import GREATEST
from fastk.arithmetic.operand import Operand
from fastk.arithmetic.rounding import Dither, Rounding, uniform_noise
from fastk.core.arrays import Array
from fastk.core.data_type import DataType, ElementType, element_type
from fastk.core.policies import RoundingPolicy
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.tensors import Tensor
from fastk.formats import codec
from fastk.ir import packing
from fastk.ir.lane import F32, I32, I64, Lane, storage_lane
from fastk.ir.vec import Vec
from fastk.kernels.function import Function
from fastk.kernels.operation import Described, Operation, elementwise_work, loaded
from fastk.kernels.options import Options
from fastk.kernels.reduction import Rows
from fastk.quantization.packing.units import Key, address_of, as_float32, in_units, pack_bits
from fastk.quantization.schemes.block import SourceBlock
from fastk.quantization.schemes.reading import PackedArrays
from fastk.quantization.schemes.scheme import Encoded, Scheme
from fastk.runtime.work import Work

#: Longer blocks would not stay in the first-level cache side by side.
LONGEST_UNIT = 256
_READ_DIRECTLY = DataType.F32, DataType.F16, DataType.BF16, DataType.F64


class Encoding(NamedTuple):
    """All that selects the machine code of a call to `quantize`."""

    #: A `generic` scheme.
    scheme: Scheme
    scale_type: DataType
    searches: bool
    is_weighted: bool
    #: `None` stands for stochastic rounding.
    rounding: RoundingPolicy | None

    @property
    def sources(self) -> tuple[str, ...]:
        """Those that are the same for all blocks come first.

        For stochastic rounding, `rows + columns` is the index of an element, or of a unit's first element.
        """
        shared = "numbers", *["tensor_scale"] * bool(self.scheme.tensor_scale), *["seed"] * (not self.rounding)
        return *shared, "x", *["importance"] * self.is_weighted, *["rows", "columns"] * (not self.rounding)

    @property
    def arrays(self) -> list[str]:
        """The names of the `PackedArrays` that are written. The operations have one more result, for refusals."""
        return list(dict.fromkeys(each.array for each in self.scheme.layout(self.scale_type).values()))

    def encoded(self, named: dict[str, Vec], size: int | None, count: Vec, place_in_unit: Vec | int = 0) -> Encoded:
        """`named` has the value of each source, but for the address of the "numbers"."""
        rounding: Rounding = self.rounding or Dither(
            uniform_noise(named["seed"], named["rows"] + named["columns"] + place_in_unit)
        )
        others = map(named.get, ("tensor_scale", "importance"))
        options = rounding, self.searches, self.scale_type, named["numbers"]
        return self.scheme.encode(SourceBlock(named["x"], size, count, *options, *others))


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


class Inputs(NamedTuple):
    """What an encoder reads beside the values and any tensor scale."""

    #: The `numbers` of the scheme.
    numbers: Array
    #: Float32 weights that broadcast against the values, and have their rank.
    importance: Array | None
    noise: Noise | None

    def shared(self, packed: PackedArrays) -> list[Array]:
        """The first sources of an `Encoding`."""
        shared = [self.numbers] if packed.tensor_scale is None else [self.numbers, packed.tensor_scale]
        return shared if self.noise is None else [*shared, np.array(self.noise.seed, np.uint64)]


#: Fills the codes, scales and zero points for some values, and returns whether the scheme can stand for them all.
Encoder = Callable[[Tensor, PackedArrays, Inputs], bool]


@lru_cache(maxsize=256)
def encoder(encoding: Encoding) -> Encoder:
    extents, bits = encoding.scheme.block_extents, encoding.scheme.bits
    fields: dict[str, Any] = {"name": "quantize", "sources": encoding.sources, "result_count": len(encoding.arrays) + 1}
    if len(extents) == 1 and (unit := math.lcm(extents[0] * bits, 8) // bits) <= LONGEST_UNIT:
        return _SideBySide(**fields, encoding=encoding, unit=unit).encoder()
    return _AsRows(**fields, options=("axis",), encoding=encoding).encoder()


@lru_cache(maxsize=64)
def _is_read_directly(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and element_type(dtype, "x") in _READ_DIRECTLY


def _needs_converting(x: Tensor) -> bool:
    return type(x) is not np.ndarray or not _is_read_directly(x.dtype)


def _is_whole(x: Tensor, unit: int) -> bool:
    """Whether all of `x` lies in dense units that can be read as they are."""
    return (
        type(x) is np.ndarray and not x.shape[-1] % unit and x.strides[-1] == x.itemsize and _is_read_directly(x.dtype)
    )


def _float32(stored: Vec, element: ElementType) -> Vec:
    """The values of a float type as float32, in which finite ones stay finite."""
    value = codec.decode(stored, element, F32)
    return (abs(stored) < math.inf).select(codec.finite(value), value) if element is DataType.F64 else value


@dataclass(frozen=True, eq=False, kw_only=True)
class _SideBySide(Operation):
    """Encodes short blocks. Each element of `x` and of the results is the first of a `unit` (see `units.py`)."""

    encoding: Encoding
    #: The fewest elements that make whole blocks and whole bytes.
    unit: int

    def _read(self, name: str, operand: Operand) -> Vec:
        address, lane = address_of(operand), operand.stored.lane
        if name in ("x", "importance"):
            return packing.members(address, self.unit, lane, lambda each: _float32(each, operand.info.data_type))
        if name in ("rows", "columns"):
            return packing.members(address, 1, lane, lambda each: each)
        return address if name == "numbers" else packing.entry(address, 0, lane)

    def describe(self, sources: Sequence[Described], dsts: Sequence[Any], options: Options) -> Work:
        operands, scheme, size = loaded(sources), self.encoding.scheme, self.encoding.scheme.block_extents[0]
        named = dict(zip(self.sources, map(self._read, self.sources, operands), strict=True))
        places = packing.places(named["x"]).to(I64)
        numbers, is_refused = self.encoding.encoded(named, size, Vec.constant(size, I64), places)
        layout, stored = scheme.layout(self.encoding.scale_type), []
        for array in self.encoding.arrays:
            names = [name for name, each in layout.items() if each.array == array]
            stored.append(packing.packed(self.unit, [layout[n].number for n in names], [numbers[n] for n in names]))
        if self.unit > size:
            is_refused = packing.folded(GREATEST.of_keys, self.unit // size, [is_refused.to(I32)])[0] > 0
        return elementwise_work(operands, list(map(Operand, dsts, [*stored, packing.flag(is_refused)])), ())

    def encoder(self) -> Encoder:
        function, unit, scheme = Function(self), self.unit, self.encoding.scheme
        # These are the items that a unit gives in the codes, and in any scales and zero points.
        widths, bits = (
            [scheme.row_bytes(unit), *[unit // scheme.block_extents[0]] * (self.result_count - 2)],
            scheme.bits,
        )

        keys = [(at, np.s_[..., ::width]) for at, width in enumerate(widths)]

        def encode(x: Tensor, packed: PackedArrays, inputs: Inputs) -> bool:
            (_, importance, noise), shared, is_refused = inputs, inputs.shared(packed), np.zeros((), np.uint8)
            if importance is None and noise is None and _is_whole(x, unit):  # Short vectors gain much from this.
                firsts = [packed[at][key] for at, key in keys]
                function.call(*shared, x[..., ::unit], *firsts, is_refused)
                return not is_refused
            importance = None if importance is None else _in_whole_units(importance, x.shape, unit)

            def run(firsts: Array, key: Key, outs: list[Array]) -> None:
                others = [] if importance is None else [importance[key]]
                others += [] if noise is None else noise.indices(x.shape, key)
                function.call(*shared, firsts, *others, *outs, is_refused)

            in_units(run, x, unit, [*zip(packed, widths, strict=False)], converts=_needs_converting(x))
            if spare := -x.shape[-1] * bits % 8:  # These bits hold the code of the padding, which need not be 0.
                packed.codes[..., -1] &= 255 >> spare
            return not is_refused

        return encode


def _in_whole_units(importance: Array, shape: Shape, unit: int) -> Array:
    """The weights of values of this `shape`, in dense rows that are padded with zeros to whole units."""
    length = -(-shape[-1] // unit) * unit
    if importance.shape[-1] != length or importance.strides[-1] != importance.itemsize:
        padded = np.zeros((*importance.shape[:-1], length), np.float32)
        padded[..., : shape[-1]], importance = importance, padded
    return np.broadcast_to(importance, (*shape[:-1], length))


@dataclass(frozen=True, eq=False, kw_only=True)
class _AsRows(Operation):
    """Encodes long blocks, which lie along the option `axis`. It gives each code a byte or two of its own."""

    encoding: Encoding

    def describe(self, sources: Sequence[Described], dsts: Sequence[Any], options: Options) -> Work:
        operands = dict(zip(self.sources, loaded(sources), strict=True))
        x, named = operands["x"], {name: each.stored for name, each in operands.items()}
        named |= {"x": _float32(x.stored, x.info.data_type), "numbers": address_of(operands["numbers"])}
        rows = Rows.of(x.info.shape, options.axis, True)
        count = Vec.count(rows.from_end)
        numbers, is_refused = self.encoding.encoded(named, None, count)
        stored = [*[numbers[name] for name in self.encoding.arrays], is_refused]
        results = list(map(Operand, dsts, map(_as_stored, stored, dsts)))
        return rows.work(list(operands.values()), results, [False] * len(dsts), least_extent=1)

    def encoder(self) -> Encoder:
        function, scheme = Function(self), self.encoding.scheme

        def encode(values: Tensor, packed: PackedArrays, inputs: Inputs) -> bool:
            x = as_float32(values) if _needs_converting(values) else np.asarray(values)
            codes = packed.codes if scheme.bits == 8 else np.empty(x.shape, np.uint8 if scheme.bits < 8 else np.uint16)
            is_refused, shared = np.zeros(packed.scale.shape, np.uint8), inputs.shared(packed)
            others = [] if inputs.importance is None else [inputs.importance]
            others += [] if inputs.noise is None else inputs.noise.indices(x.shape, (..., slice(None)))
            per_element = [x, *[np.broadcast_to(each, x.shape) for each in others], codes]
            for arguments in _as_rows(scheme, per_element, [*packed.per_block, is_refused]):
                function.call(*shared, *arguments)
            if codes is not packed.codes:
                pack_bits(codes, scheme.bits, packed.codes)
            return not is_refused.any()

        return encode


def _as_stored(bits: Vec, dst: TensorInfo) -> Vec:
    lane = storage_lane(dst.data_type)
    return bits.to(Lane("u", lane.bits)).view(lane)


def _as_rows(scheme: Scheme, per_element: Sequence[Array], per_block: Sequence[Array]) -> list[tuple[Any, ...]]:
    """For each call of `_AsRows`, views of these arrays and then the axes along which its blocks lie."""
    whole, rank, calls = per_element[0].shape, len(scheme.block_extents), list[tuple[Any, ...]]()
    if scheme.block_shape == "tensor":
        return [(*per_element, *[each.reshape((1,) * len(whole)) for each in per_block], None)]
    if scheme.block_shape == "row":
        return [(*per_element, *per_block, -1)]
    # Each axis that has blocks becomes two: one from block to block, and one inside a block.
    for spans in itertools.product(*map(_spans, whole[-rank:], scheme.block_extents)):
        elements: Key = ..., *[span.elements for span in spans]
        blocks: Key = ..., *[item for span in spans for item in (span.blocks, None)]
        shape = *whole[:-rank], *[extent for span in spans for extent in span.shape]
        views = [each[elements].reshape(shape) for each in per_element]
        calls.append((*views, *[each[blocks] for each in per_block], (-3, -1)[-rank:]))
    return calls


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
