"""x86 code whose lanes stay in the order that unpack and pack instructions leave them in.

Those work within 128 bits, so widening in the natural order costs twice the instructions. No operation cares
about the order, so each width gets its own, and only loads and stores that are narrower than others shuffle.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import ir

from fastk.ir.lane import BOOL, U32, Lane
from fastk.ir.packing import unpacks
from fastk.ir.program import Step, Structure
from fastk.jit.codegen.code import Code, Value, Word
from fastk.jit.codegen.shuffles import filled, joined, pieces, shuffle, vector_type
from fastk.jit.codegen.target import TARGET
from fastk.jit.codegen.x86 import X86

_REGISTER_BITS = 8 * TARGET.vector_bytes
_RESIZING = ("convert", "saturate_to", "join", "mul_wide", "add_products", "high_half")
_READING = "load", "member"
_RGB = Lane("u", 8, 3)
_PACKS = {(32, True): "packssdw", (32, False): "packusdw", (16, True): "packsswb", (16, False): "packuswb"}


def widths_of(structure: Structure, varies: Sequence[bool], count: int) -> dict[int, int]:
    """For each step that vectors usually compute, the width whose order its lanes have.

    It is empty unless integers change width, in whole registers, and floats do not.
    """
    if not (TARGET.is_x86 and TARGET.has("avx2")) or unpacks(structure):
        return {}
    widths: dict[int, int] = {}  # A mask has the order of what was compared.
    resizes = False
    for index, step in enumerate(structure.steps):
        if not varies[index] or step.lane.members > 1 or (index in structure.fallbacks and step.op not in _READING):
            continue
        in_order = step.args[1:2] if step.op == "or_estimate" else step.args
        given = {widths[argument] for argument in in_order if argument in widths}
        width = widths[index] = max(given, default=0) if step.lane == BOOL else step.lane.bits
        narrowest = 8 if step.op == "lookup" else width
        if step.lane.kind == "c" or step.op == "call" or width > 64 or narrowest * count < _REGISTER_BITS:
            return {}
        if given - {width} and step.op != "lookup":
            source = structure.steps[step.args[0]].lane
            if source.is_float or step.lane.is_float or step.op not in _RESIZING or source == BOOL:
                return {}
        resizes |= bool(given - {width})
    return widths if resizes else {}


def _unpacked(bits: int, count: int) -> list[int]:
    """The lane of `bits` bits from which each lane of twice that width comes."""
    register, group = _REGISTER_BITS // bits, 128 // bits
    return [
        start + first + half + lane
        for start in range(0, count, register)
        for half in (0, group // 2)
        for first in range(0, register, group)
        for lane in range(group // 2)
    ]


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@cache
def _order(bits: int, natural_bits: int, count: int) -> list[int]:
    """The element in each lane."""
    if bits == natural_bits:
        return list(range(count))
    if bits > natural_bits:
        return [_order(bits // 2, natural_bits, count)[lane] for lane in _unpacked(bits // 2, count)]
    return [
        element
        for _, element in sorted(zip(_unpacked(bits, count), _order(2 * bits, natural_bits, count), strict=True))
    ]


class Interleaved(X86):
    """Lanes of `natural_bits` bits are in the order of memory."""

    def __init__(self, code: Code, count: int, context: Word, natural_bits: int, widths: dict[int, int]) -> None:
        super().__init__(code, count, context)
        self._widths = widths
        self._natural_bits, self._suits_pixels = natural_bits, (count, natural_bits, _REGISTER_BITS) == (32, 8, 256)
        #: The values that are a channel of three-byte pixels, as bytes or widened to 16 bits: the pixels, and which.
        self._channels: dict[Value, tuple[Value, int]] = {}
        #: What each loaded value was in memory.
        self._loaded: dict[Value, Value] = {}

    def from_memory(self, value: Value, lane: Lane) -> Value:
        if lane.members > 1:  # Its members are put in order one by one.
            return windows(self.code, value) if lane == _RGB and self._suits_pixels else value
        ordered = shuffle(self.builder, value, None, _order(lane.bits, self._natural_bits, self.count))
        self._loaded[ordered] = value
        return ordered

    def to_memory(self, value: Value, lane: Lane) -> Value:
        if lane.members > 1:
            return value
        return shuffle(self.builder, value, None, _inverse(_order(lane.bits, self._natural_bits, self.count)))

    def resolved(self, structure: Structure, step: Step, values: dict[int, Value], load: Any) -> Value:
        """A fallback may be any arithmetic, so it runs in the order of memory."""
        behind, steps = structure.behind(step.args[:1], values), structure.steps
        self.evaluate(structure, [index for index in behind if steps[index].op in _READING], values, load)
        for index in {*step.args, *structure.inputs(behind, values)}.intersection(values, self._widths):
            values[index] = self.to_memory(values[index], Lane("u", self._widths[index]))
        return self.from_memory(self._plain().resolved(structure, step, values, load), step.lane)

    def expand_all(self, *arguments: Any) -> list[Value]:
        """An expansion ends in the width that it starts with, so any order suits it."""
        return self._plain().expand_all(*arguments)

    def _plain(self) -> X86:
        plain = X86(self.code, self.count, self.context.address)
        plain.tables, plain.active = self.tables, self.active
        return plain

    def paired(self, low: Value, high: Value) -> Value:
        bits, builder = low.type.element.width, self.builder
        (groups, first), (others, second) = (self._channels.get(each, (each, -1)) for each in (low, high))
        if bits == 16 and groups is others and min(first, second) >= 0:
            return builder.bitcast(widened(self.code, groups, first, second), self.type_of(U32))
        lanes = _REGISTER_BITS // bits
        picks = [lane + side for lane in _unpacked(bits, lanes) for side in (0, lanes)]
        wide = vector_type(Lane("u", 2 * bits), lanes // 2)
        pairs = zip(pieces(builder, low, lanes), pieces(builder, high, lanes), strict=True)
        halves = picks[:lanes], picks[lanes:]
        return joined(
            builder, [builder.bitcast(shuffle(builder, a, b, half), wide) for a, b in pairs for half in halves]
        )

    def _member(self, step: Step, source: Lane, groups: Value) -> Value:
        if not isinstance(groups, list):
            return super()._member(step, source, groups)
        self._channels[value := channel(self.code, groups, step.attribute)] = groups, step.attribute
        return value

    def _group(self, step: Step, source: Lane, *members: Value) -> Value:
        if step.lane != _RGB or not self._suits_pixels:
            return super()._group(step, source, *members)
        return grouped(self.code, members)

    def _packed(self, value: Value, *, signed: bool) -> Value:
        """Signed lanes, saturated to half their width."""
        bits = value.type.element.width
        lanes = 2 * _REGISTER_BITS // bits
        name = f"x86.avx512.{_PACKS[bits, signed]}.512" if TARGET.has_masks else f"x86.avx2.{_PACKS[bits, signed]}"
        narrow, registers = vector_type(Lane("u", bits // 2), lanes), pieces(self.builder, value, lanes // 2)
        pairs = zip(registers[::2], registers[1::2], strict=True)
        return joined(self.builder, [self.code.intrinsic(name, narrow, *pair) for pair in pairs])

    def _halves(self, value: Value, half: int) -> Value:
        """The lower (0) or upper (1) half of each lane."""
        bits, builder = value.type.element.width, self.builder
        lanes, group = 2 * _REGISTER_BITS // bits, 256 // bits
        picks = [
            first + side + at for first in range(0, lanes, group) for side in (0, lanes) for at in range(half, group, 2)
        ]
        registers = pieces(builder, builder.bitcast(value, vector_type(Lane("u", bits // 2), 2 * self.count)), lanes)
        return joined(
            builder, [shuffle(builder, *pair, picks) for pair in zip(registers[::2], registers[1::2], strict=True)]
        )

    def _high_half(self, step: Step, source: Lane, value: Value) -> Value:
        return self._halves(value, 1) if TARGET.has_masks else super()._high_half(step, source, value)

    def _convert(self, step: Step, source: Lane, value: Value) -> Value:
        bits, builder = step.lane.bits, self.builder
        if source == BOOL or source.is_float or step.lane.is_float:
            return super()._convert(step, source, value)
        if value in self._loaded and source.bits < bits == self._natural_bits:  # A load widens by itself.
            return super()._convert(step, source, self._loaded[value])
        if (known := self._channels.get(value)) and bits == 32:
            return builder.bitcast(widened(self.code, *known, None), self.type_of(step.lane))
        if known and bits == 16 > source.bits:
            self._channels[value := self.paired(value, filled(value.type, 0))] = known
        while (width := value.type.element.width) < bits:
            is_negative = builder.icmp_signed("<", value, filled(value.type, 0))
            value = self.paired(
                value, builder.sext(is_negative, value.type) if source.signed else filled(value.type, 0)
            )
        if width == 64 > bits or ((width, bits) == (32, 16) and TARGET.has_masks):
            value = self._halves(value, 0)
        if value.type.element.width > bits:
            value = builder.and_(value, filled(value.type, (1 << bits) - 1))
        while value.type.element.width > bits:
            value = self._packed(value, signed=False)
        return value

    def _saturate_to(self, step: Step, source: Lane, value: Value) -> Value:
        if not (source.signed and step.lane.bits < source.bits <= 32):
            return super()._saturate_to(step, source, value)
        while (width := value.type.element.width) > step.lane.bits:
            value = self._packed(value, signed=step.lane.signed or width > 2 * step.lane.bits)
        return value

    def _join(self, step: Step, source: Lane, low: Value, high: Value) -> Value:
        return self.paired(low, high)

    def _mul_wide(self, step: Step, source: Lane, a: Value, b: Value) -> Value:
        return self.paired(self.builder.mul(a, b), self._mul_high(step, source, a, b))


def windows(code: Code, pixels: Value) -> list[Value]:
    """The pixels in three registers. They are opaque, since LLVM passes 96 bytes over a branch one by one."""
    parts = [
        shuffle(code.builder, pixels, None, [half + at for half in (0, 48) for at in range(start, start + 16)])
        for start in (0, 16, 32)
    ]
    return [code.builder.asm(ir.FunctionType(each.type, [each.type]), "", "=x,0", [each], False) for each in parts]


def _picked(code: Code, register: Value, picks: Sequence[int]) -> Value:
    """A pick of -1 gives 0."""
    return code.intrinsic("x86.avx2.pshuf.b", register.type, register, ir.Constant(register.type, [*picks] * 2))


def _blended(code: Code, registers: Sequence[Value], choices: Sequence[int]) -> Value:
    result = registers[0]
    for at in 1, 2:
        mask = ir.Constant(result.type, [-(each == at) for each in choices] * 2)
        result = code.intrinsic("x86.avx2.pblendvb", result.type, result, registers[at], mask)
    return result


def channel(code: Code, pixels: Sequence[Value], index: int) -> Value:
    """A channel's 16 bytes lie at 16 different places of the three windows."""
    together = _blended(code, pixels, [(index - place) % 3 for place in range(16)])
    return _picked(code, together, [(3 * pixel + index) % 16 for pixel in range(16)])


def grouped(code: Code, channels: Sequence[Value]) -> Value:
    """The reverse of `channel`. 11 is the inverse of 3."""
    placed = [
        _picked(code, each, [11 * (place - index) % 16 for place in range(16)]) for index, each in enumerate(channels)
    ]
    a, b, c = (_blended(code, placed, [(start + place) % 3 for place in range(16)]) for start in (0, 16, 32))
    order = [32 * window + half + at for half in (0, 16) for window in range(3) for at in range(16)]
    return shuffle(code.builder, joined(code.builder, [a, b]), joined(code.builder, [c, c]), order)


def widened(code: Code, pixels: Sequence[Value], first: int, second: int | None) -> Value:
    """Four bytes for each pixel, in the order that unpacking gives: one channel, or two as 16 bits each."""
    registers = []
    for quarter in range(4):
        start = min(12 * quarter, 32)
        places = range(12 * quarter - start, 12 * quarter - start + 12, 3)
        picks = [each for at in places for each in (at + first, -1, -1 if second is None else at + second, -1)]
        across = [half + at % 16 + 32 * (at > 15) for half in (0, 16) for at in range(start % 16, start % 16 + 16)]
        registers.append(
            _picked(code, shuffle(code.builder, pixels[start // 16], pixels[-(-start // 16)], across), picks)
        )
    return joined(code.builder, registers)
