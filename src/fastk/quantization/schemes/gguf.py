"""GGUF's blocks, which hold their own scales. The layouts and the plain rules are those of ggml."""

import math
from dataclasses import replace
from typing import Any, NoReturn

from fastk.arithmetic.operand import Decoded
from fastk.arithmetic.rounding import whole
from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.core.status import ValidationError
from fastk.ir.lane import F32, I32
from fastk.ir.packing import BitField
from fastk.ir.vec import Vec
from fastk.quantization.schemes import scales
from fastk.quantization.schemes.block import SourceBlock, reciprocal
from fastk.quantization.schemes.codes import EVEN, Codes, Integers
from fastk.quantization.schemes.scheme import Encoded, Location, ReadNumbers, Scheme
from fastk.quantization.schemes.search import Fit, Storage, improved, searched

_HALF, _LARGEST_HALF, _TO_ZERO = DataType.F16, 65504.0, RoundingPolicy.TO_ZERO
#: No K type holds a larger magnitude. Clamping to it keeps the sums of a fit finite.
_FURTHEST = 2.0**28
#: The neighbouring levels that a part tries: of its scale alone, and of its scale and its minimum.
_STEPS, _PAIRS = ((1, 0), (-1, 0)), ((1, 0), (-1, 0), (0, 1), (0, -1))
#: A `BitField` in short: its first byte, which may end in a half, its width in bits, and then its `digits`.
Place = tuple[Any, ...]


class Gguf(Scheme):
    """A block of `size` values in `block_bytes` bytes.

    `numbers` lists the places of each number's bits, from the lowest. The names follow ggml: `d` is a float16 scale,
    and `m` a float16 minimum.
    """

    is_interleaved = True
    size: int
    block_bytes: int
    _layout: dict[str, Location]

    def __init__(self, name: str, code_type: Any, size: int, block_bytes: int, **numbers: list[Place]) -> None:
        super().__init__(code_type, size, scales.E8M0 if "scale" in numbers else _HALF, name=name)

        def field(byte: float, bits: int, *digits: tuple[int, int]) -> BitField:
            return BitField(int(8 * byte), bits, digits or ((size, 0),), 8 * block_bytes)

        layout = {key: Location("codes", tuple([field(*each) for each in places])) for key, places in numbers.items()}
        scale_name = next(key for key in ("scales", "d", "scale") if key in layout)
        vars(self).update(_key=name, size=size, block_bytes=block_bytes, _layout=layout)
        vars(self).update(has_offsets="m" in layout, scale_name=scale_name)

    @property
    def generic(self) -> Scheme:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    def __repr__(self) -> str:
        return f"get_scheme({self.name!r})"

    def replace(self, **fields: Any) -> NoReturn:
        raise ValidationError(f"{self} is a fixed layout of GGUF; make a Scheme from its fields instead")

    @property
    def bits_per_value(self) -> float:
        return 8 * self.block_bytes / self.size

    def row_bytes(self, length: int) -> int:
        return length // self.size * self.block_bytes

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape and shape[-1] % self.size:
            raise ValidationError(f"the shape is {shape}, but {self} needs rows of a multiple of {self.size} values")
        return super().scale_shape(shape)

    def layout(self, scale_type: DataType) -> dict[str, Location]:
        return self._layout

    @property
    def counted(self) -> Codes:
        """The codes, which count up from the block's minimum if it has one."""
        return Integers(self.bits, False) if self.has_offsets else self.codes

    def decode(self, read: ReadNumbers, scale_type: DataType, tensor_scale: Vec | None) -> Decoded:
        stored = read(lambda bits: bits, "codes")
        offset = read(Vec.from_half, "m") if self.has_offsets else None
        return Decoded(self.codes.unpacked(stored), self.counted.decode(stored), read(Vec.from_half, "d"), offset)


def _saturated(scale: Vec) -> Vec:
    return scale.max(-_LARGEST_HALF).min(_LARGEST_HALF)


def _as_half(scale: Vec) -> Vec:
    return _saturated(scale).to_half().from_half()


def _bits(scale: Vec) -> Vec:
    return scales.bits_of(scale, _HALF)


def _signed_scale(block: SourceBlock, codes: Codes) -> Vec:
    """The scale whose sign gives the largest magnitude the lowest code, which has no opposite."""
    return block.first_largest()[1] * (-1 / codes.reaches[0])


def _encoded(block: SourceBlock, codes: Codes, fit: Fit) -> Vec:
    """The codes of a block under a `fit` that is stored exactly."""
    above = block.values if fit.minimum is None else block.values - fit.minimum
    return codes.encode(above * reciprocal(fit.scale), block.rounding)


class Symmetric(Gguf):
    """q8_0, q5_0, q4_0 and iq4_nl. Without a search, codes come from the scale before it is rounded to float16."""

    def encode(self, block: SourceBlock) -> Encoded:
        codes, is_q8 = self.codes.reading(block.number), self.bits == 8
        largest = block.largest() if is_q8 else block.first_largest()[0]
        scale = (largest / codes.largest).min(_LARGEST_HALF) if is_q8 else _saturated(_signed_scale(block, codes))
        if not isinstance(codes, Integers) or block.searches:
            fit = searched(block, codes, largest, Fit(_as_half(scale)), Storage(_as_half, is_signed=not is_q8))
            scale, stored = fit.scale, _encoded(block, codes, fit)
        elif block.rounding is not EVEN:
            stored = _encoded(block, codes, Fit(_as_half(scale)))
        else:
            steps, most = (each * reciprocal(scale) for each in (block.values, largest))
            if is_q8:  # Setting the last bit moves ties away from zero, and no other value across one.
                stored = codes.encode_within((steps.view(I32) | 1).view(F32), EVEN, abs(most))
            else:
                stored = codes.with_zero(0).encode_within(steps + (codes.zero + 0.5), _TO_ZERO, abs(most))
        return Encoded({"codes": stored, "d": _bits(scale)}, ~(largest < math.inf))


class WithMinimum(Gguf):
    """q4_1 and q5_1."""

    def encode(self, block: SourceBlock) -> Encoded:
        codes, (low, high) = Integers(self.bits, False), block.ends()
        low = _saturated(low)
        scale = ((high - low) / codes.highest).max(0).min(_LARGEST_HALF)
        fit = Fit(_as_half(scale), _as_half(low))
        if block.searches:
            fit = searched(block, self.codes, block.largest(), fit, Storage(_as_half, _as_half))
        assert fit.minimum is not None
        if block.searches or block.rounding is not EVEN:
            stored = _encoded(block, codes, fit)
        else:
            stored = codes.encode((block.values - low) * reciprocal(scale) + 0.5, _TO_ZERO)
        return Encoded({"codes": stored, "d": _bits(fit.scale), "m": _bits(fit.minimum)}, ~(block.largest() < math.inf))


class Mx(Gguf):
    """MXFP4 with its scale before each block's codes."""

    def decode(self, read: ReadNumbers, scale_type: DataType, tensor_scale: Vec | None) -> Decoded:
        return Scheme.decode(self, read, scale_type, None)

    def encode(self, block: SourceBlock) -> Encoded:
        """ggml has no NaN for a scale, so a block that would get one is refused."""
        numbers = super().encode(block).numbers
        return Encoded(numbers, (numbers["scale"] & 255).equal(scales.E8M0_NAN))


class TwoLevels(Gguf):
    """The K types and iq4_xs, whose blocks have parts of 16 or 32 values.

    A part's scale is a small integer, its *level* in `scales`, times the block's `d`. Where parts have minima too, each
    is minus its level in `minima` times the block's `m`.
    """

    @property
    def largest_level(self) -> int:  # type: ignore[override]
        levels = self._levels("scales")
        return levels.highest if self.has_offsets else 1 << levels.bits - 1

    def _levels(self, name: str) -> Integers:
        """The codes of the levels. Without minima, they can be negative."""
        bits = sum([field.bits for field in self._layout[name].number])
        return Integers(bits, bits == 8, 0 if bits == 8 or self.has_offsets else 1 << bits - 1)

    def decode(self, read: ReadNumbers, scale_type: DataType, tensor_scale: Vec | None) -> Decoded:
        def product(unit: str, name: str, sign: int) -> Vec:
            return read(lambda bits, level: bits.from_half() * sign * self._levels(name).decode(level), unit, name)

        stored = read(lambda bits: bits, "codes")
        offset = product("m", "minima", -1) if self.has_offsets else None
        return Decoded(stored, self.counted.decode(stored), product("d", "scales", 1), offset)

    def encode(self, block: SourceBlock) -> Encoded:
        """One search fits any scale to each part, the next a unit to those scales, and the last picks the levels."""
        parts = block.in_parts(part_size := self._layout["scales"].number[0].shared_by)
        codes, levels = self.counted.reading(block.number), self._levels("scales")
        if self.has_offsets:
            largest, (low, high) = parts.largest(), parts.ends()
            low = low.min(0).max(-_FURTHEST)
            plain = Fit((high.min(_FURTHEST) - low) / (2**self.bits - 1), low)
            ideal = searched(parts, self.codes, largest, plain, Storage(lambda each: each, lambda each: each.min(0)))
        else:
            largest, plain = parts.first_largest()[0], Fit(_signed_scale(parts, codes))
            ideal = searched(parts, codes, largest, plain, Storage(lambda each: each, is_signed=True))
        importance = None if block.importance is None else parts.largest(block.importance)
        across = replace(block.in_parts(self.size // part_size), values=ideal.scale, importance=importance)
        d = _unit_of(across, levels)
        if ideal.minimum is None:
            storage, numbers = Storage(lambda each: _level(each, d, levels) * d), {}
            fit = improved(parts, codes, largest, Fit(storage.scale(ideal.scale)), storage, _STEPS, d)
        else:
            m = _unit_of(replace(across, values=-ideal.minimum), levels)
            storage = Storage(lambda each: _level(each, d, levels) * d, lambda each: _level(each, -m, levels) * -m)
            near = Fit(storage.scale(ideal.scale), _level(ideal.minimum, -m, levels) * -m)
            fit = improved(parts, self.codes, largest, near, storage, _PAIRS, d, m)
            assert fit.minimum is not None
            numbers = {"minima": _level(fit.minimum, -m, levels).to(I32), "m": _bits(m)}
        numbers |= {"scales": levels.encode(_level(fit.scale, d, levels), EVEN), "d": _bits(d)}
        return Encoded({"codes": _encoded(parts, codes, fit), **numbers}, ~(across.largest(largest) < math.inf))


def _unit_of(ideals: SourceBlock, levels: Integers) -> Vec:
    """The float16 whose multiples by `levels` come nearest to the `ideals` of a block's parts."""
    if levels.reaches[0]:
        largest, plain = ideals.first_largest()[0], _signed_scale(ideals, levels)
    else:
        plain = (largest := ideals.greatest(ideals.values)[0]) / levels.highest
    return searched(ideals, levels, largest, Fit(_as_half(plain)), Storage(_as_half, is_signed=True)).scale


def _level(ideal: Vec, unit: Vec, levels: Integers) -> Vec:
    return whole(levels.clamped(ideal * reciprocal(unit)), EVEN)


def _halves(byte: int) -> Place:
    """The first 16 codes in the low halves of 16 bytes, and the others in the high ones."""
    return byte, 4, (16, 8), (2, 4)


def _pairs(byte: int) -> Place:
    """Two bits of each code. Each 32 bytes hold four runs of 32 codes, with the first run in the lowest bits."""
    return byte, 2, (32, 8), (4, 2), (2, 256)


def _six_bits(byte: int, distance: int) -> list[Place]:
    """Eight levels of 6 bits. The first four have a byte each, whose spare bits hold the top bits of the last four."""
    return [(byte, 4, (32, 0), (4, 8), (2, distance)), (byte + 0.5, 2, (32, 0), (4, 8), (2, 2))]


_K4: dict[str, Any] = {"d": [(0, 16)], "m": [(2, 16)], "scales": _six_bits(4, 64), "minima": _six_bits(8, 36)}
#: The values of ggml's non-linear codes of 4 bits.
_IQ4 = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

GGUF_SCHEMES = [
    Symmetric("q8_0", "int8", 32, 34, codes=[(2, 8, (32, 8))], d=[(0, 16)]),
    Symmetric("q5_0", "uint5", 32, 22, codes=[_halves(6), (2, 1, (32, 1))], d=[(0, 16)]),
    Symmetric("q4_0", "uint4", 32, 18, codes=[_halves(2)], d=[(0, 16)]),
    Symmetric("iq4_nl", _IQ4, 32, 18, codes=[_halves(2)], d=[(0, 16)]),
    WithMinimum("q5_1", "uint5", 32, 24, codes=[_halves(8), (4, 1, (32, 1))], d=[(0, 16)], m=[(2, 16)]),
    WithMinimum("q4_1", "uint4", 32, 20, codes=[_halves(4)], d=[(0, 16)], m=[(2, 16)]),
    Mx("gguf_mxfp4", DataType.F4_E2M1FN, 32, 17, codes=[_halves(1)], scale=[(0, 8)]),
    TwoLevels(
        "q6_k", "uint6", 256, 210,
        codes=[(0, 4, (64, 8), (2, 4), (2, 512)), _pairs(128)], scales=[(192, 8, (16, 0), (16, 8))], d=[(208, 16)],
    ),
    TwoLevels("q5_k", "uint5", 256, 176, codes=[(48, 4, (32, 8), (2, 4), (4, 256)), (16, 1, (32, 8), (8, 1))], **_K4),
    TwoLevels("q4_k", "uint4", 256, 144, codes=[(16, 4, (32, 8), (2, 4), (4, 256))], **_K4),
    TwoLevels(
        "iq4_xs", _IQ4, 256, 136,
        codes=[(*_halves(8), (8, 128))], scales=[(4, 4, (32, 0), (8, 4)), (2, 2, (32, 0), (8, 2))], d=[(0, 16)],
    ),
    TwoLevels(
        "q3_k", "uint3", 256, 110,
        codes=[_pairs(32), (0, 1, (32, 8), (8, 1))],
        scales=[(96, 4, (16, 0), (8, 8), (2, 4)), (104, 2, (16, 0), (4, 8), (4, 2))], d=[(108, 16)],
    ),
    TwoLevels(
        "q2_k", "uint2", 256, 84,
        codes=[_pairs(16)], scales=[(0, 4, (16, 0), (16, 8))], minima=[(0.5, 4, (16, 0), (16, 8))],
        d=[(80, 16)], m=[(82, 16)],
    ),
]  # fmt: skip


def _named(name: str) -> Scheme:
    """Pickles refer to this function by name."""
    return next(each for each in GGUF_SCHEMES if each.name == name)
