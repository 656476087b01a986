"""GGUF's blocks, which hold their own scales. The layouts and the plain rules are those of ggml."""

import math
from dataclasses import replace
from typing import Any, NoReturn

from fastk.arithmetic.rounding import whole
from fastk.core.data_type import DataType
from fastk.core.status import ValidationError
from fastk.ir.lane import F32, I32
from fastk.ir.packing import BitField
from fastk.ir.vec import Vec
from fastk.quantization.schemes import fitting, scales
from fastk.quantization.schemes.block import SourceBlock, reciprocal
from fastk.quantization.schemes.codes import EVEN, Integers
from fastk.quantization.schemes.scheme import Decoded, Encoded, Location, ReadNumbers, Scheme

_HALF, _LARGEST_HALF = DataType.F16, 65504.0
#: No K type holds a larger magnitude. Clamping to it keeps the sums of a fit finite.
_FURTHEST = 2.0**28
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
    def integers(self) -> Integers:
        """The codes, which count up from the block's minimum if it has one."""
        assert isinstance(self.codes, Integers)
        return self.codes.with_zero(0) if self.has_offsets else self.codes

    def decode(self, read: ReadNumbers, scale_type: DataType, tensor_scale: Vec | None) -> Decoded:
        stored = read(lambda bits: bits, "codes")
        offset = read(Vec.from_half, "m") if self.has_offsets else None
        return Decoded(self.codes.unpacked(stored), self.integers.decode(stored), read(Vec.from_half, "d"), offset)


def _saturated(scale: Vec) -> Vec:
    return scale.max(-_LARGEST_HALF).min(_LARGEST_HALF)


def _as_half(scale: Vec) -> Vec:
    return _saturated(scale).to_half().from_half()


def _bits(scale: Vec) -> Vec:
    return scales.bits_of(scale, _HALF)


class Symmetric(Gguf):
    """q8_0, q5_0 and q4_0. By default the codes come from the scale before it is rounded to float16."""

    def encode(self, block: SourceBlock) -> Encoded:
        codes = self.integers
        if codes.signed:
            largest = block.largest()
            scale = (largest / codes.largest).min(_LARGEST_HALF)
        else:  # The sign of the scale gives the largest value the lowest code, which has no opposite.
            largest, value = block.first_largest()
            scale = _saturated(value * (-1 / codes.zero))
        if block.searches:
            scale = fitting.symmetric(block, codes, scale, largest, _as_half)
        is_plain = not block.searches and block.rounding is EVEN
        steps = block.values * reciprocal(scale if is_plain else _as_half(scale))
        if not is_plain:
            stored = codes.encode(steps, block.rounding)
        elif codes.signed:  # Adding the float just under 1/2 sends ties, and only ties, away from zero.
            stored = codes.narrowed(codes.clamped(steps + Vec.constant(0.5 - 2.0**-25, F32).copysign(steps)).to(I32))
        else:
            stored = codes.narrowed(codes.with_zero(0).clamped(steps + (codes.zero + 0.5)).to(I32))
        return Encoded({"codes": stored, "d": _bits(scale)}, ~(largest < math.inf))


class WithMinimum(Gguf):
    """q4_1 and q5_1."""

    def encode(self, block: SourceBlock) -> Encoded:
        codes, (low, high) = self.integers, block.ends()
        low = _saturated(low)
        scale = ((high - low) / codes.highest).max(0).min(_LARGEST_HALF)
        if block.searches:
            scale, low = fitting.affine(block, codes, scale, low, _as_half)
        if block.searches or block.rounding is not EVEN:
            stored = codes.encode((block.values - _as_half(low)) * reciprocal(_as_half(scale)), block.rounding)
        else:
            stored = codes.narrowed(codes.clamped((block.values - low) * reciprocal(scale) + 0.5).to(I32))
        return Encoded({"codes": stored, "d": _bits(scale), "m": _bits(low)}, ~(block.largest() < math.inf))


class Mx(Gguf):
    """MXFP4 with its scale before each block's codes."""

    def decode(self, read: ReadNumbers, scale_type: DataType, tensor_scale: Vec | None) -> Decoded:
        return Scheme.decode(self, read, scale_type, None)

    def encode(self, block: SourceBlock) -> Encoded:
        """ggml has no NaN for a scale, so a block that would get one is refused."""
        numbers = super().encode(block).numbers
        return Encoded(numbers, (numbers["scale"] & 255).equal(scales.E8M0_NAN))


class TwoLevels(Gguf):
    """The K types, whose blocks have parts of 16 or 32 values.

    A part's scale is a small integer, its *level* in `scales`, times the block's `d`. Where parts have minima too, each
    is minus its level in `minima` times the block's `m`.
    """

    def _levels(self, name: str) -> Integers:
        """The codes of the levels. Without minima, they can be negative."""
        bits = sum([field.bits for field in self._layout[name].number])
        return Integers(bits, bits == 8, 0 if bits == 8 or self.has_offsets else 1 << bits - 1)

    def decode(self, read: ReadNumbers, scale_type: DataType, tensor_scale: Vec | None) -> Decoded:
        def product(unit: str, name: str, sign: int) -> Vec:
            return read(lambda bits, level: bits.from_half() * sign * self._levels(name).decode(level), unit, name)

        stored = read(lambda bits: bits, "codes")
        offset = product("m", "minima", -1) if self.has_offsets else None
        return Decoded(stored, self.integers.decode(stored), product("d", "scales", 1), offset)

    def encode(self, block: SourceBlock) -> Encoded:
        part_size = self._layout["scales"].number[0].shared_by
        # `parts` folds the values of each part, and `across` folds what the parts of a block give.
        parts, across = replace(block, size=part_size), replace(block, size=self.size // part_size)
        return self._with_minima(block, parts, across) if self.has_offsets else self._symmetric(parts, across)

    def _symmetric(self, parts: SourceBlock, across: SourceBlock) -> Encoded:
        codes, levels = self.integers, self._levels("scales")
        largest, value = parts.first_largest()
        ideal = fitting.symmetric(parts, codes, value * (-1 / codes.zero), largest, lambda scale: scale)
        unit = _as_half(across.first_largest(ideal)[1] * (-1 / (levels.largest + 1)))
        tried = [[levels.clamped((ideal * reciprocal(unit)).rint() + step)] for step in (0, -1, 1, -2, 2)]
        (level,) = fitting.best_levels(parts, codes, tried, [unit])
        stored = codes.encode(parts.values * reciprocal(level * unit), parts.rounding)
        numbers = {"codes": stored, "scales": levels.encode(level, EVEN), "d": _bits(unit)}
        return Encoded(numbers, ~(across.largest(largest) < math.inf))

    def _with_minima(self, block: SourceBlock, parts: SourceBlock, across: SourceBlock) -> Encoded:
        codes, levels = self.integers, self._levels("scales")
        low, high = parts.ends()
        low = low.min(0).max(-_FURTHEST)
        plain = (high.min(_FURTHEST) - low) / codes.highest
        scale, low = fitting.affine(parts, codes, plain, low, lambda each: each, highest=0)
        units = [_as_half(each / levels.highest) for each in across.greatest(scale, -low)]
        near = [each * reciprocal(unit) for each, unit in zip((scale, -low), units, strict=True)]
        pairs = [
            [levels.clamped(whole(each, EVEN) + step) for each, step in zip(near, steps, strict=True)]
            for steps in ((0, 0), (0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, -1))
        ]
        level, minimum = fitting.best_levels(parts, codes, pairs, units)
        stored = codes.encode((block.values + minimum * units[1]) * reciprocal(level * units[0]), block.rounding)
        numbers = {"codes": stored, "scales": level.to(I32), "minima": minimum.to(I32)}
        return Encoded(numbers | {"d": _bits(units[0]), "m": _bits(units[1])}, ~(block.largest() < math.inf))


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

GGUF_SCHEMES = [
    Symmetric("q8_0", "int8", 32, 34, codes=[(2, 8, (32, 8))], d=[(0, 16)]),
    Symmetric("q5_0", "uint5", 32, 22, codes=[_halves(6), (2, 1, (32, 1))], d=[(0, 16)]),
    Symmetric("q4_0", "uint4", 32, 18, codes=[_halves(2)], d=[(0, 16)]),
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
