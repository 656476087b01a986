"""x86 code whose lanes stay in the order that unpack and pack instructions leave them in.

Those work within 128 bits, so widening in the natural order costs twice the instructions. No operation cares
about the order, so each width gets its own, and only loads and stores that are narrower than others shuffle.
"""

from collections.abc import Sequence
from functools import cache

from fastk.jit.code import Code, Value, Word
from fastk.jit.lane import BOOL, Lane
from fastk.jit.program import Step, Structure
from fastk.jit.shuffles import filled, joined, pieces, shuffle, vector_type
from fastk.jit.target import TARGET
from fastk.jit.x86 import X86

_REGISTER_BITS = 8 * TARGET.vector_bytes
_RESIZING = ("convert", "saturate_to", "join", "mul_wide")
_PACKS = {(32, True): "packssdw", (32, False): "packusdw", (16, True): "packsswb", (16, False): "packuswb"}


def suits(structure: Structure, varies: Sequence[bool], count: int) -> bool:
    """Whether integers change width, in whole registers, and nothing else does."""
    if not (TARGET.is_x86 and TARGET.has("avx2")):
        return False
    widths: dict[int, int] = {}  # A mask has the order of what was compared.
    resizes = False
    for index, step in enumerate(structure.steps):
        if not varies[index]:
            continue
        given = {widths[argument] for argument in step.args if varies[argument]}
        width = widths[index] = max(given) if step.lane == BOOL else step.lane.bits
        narrowest = 8 if step.op == "lookup" else width
        if step.lane.kind == "c" or step.op == "call" or width > 64 or narrowest * count < _REGISTER_BITS:
            return False
        if given - {width} and step.op != "lookup":
            source = structure.steps[step.args[0]].lane
            if step.op not in _RESIZING or source == BOOL or source.is_float or step.lane.is_float:
                return False
        resizes |= bool(given - {width})
    return resizes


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


@cache
def _order(bits: int, natural_bits: int, count: int) -> list[int]:
    """The element in each lane of a width up to the natural one."""
    if bits == natural_bits:
        return list(range(count))
    return [
        element
        for _, element in sorted(zip(_unpacked(bits, count), _order(2 * bits, natural_bits, count), strict=True))
    ]


class Interleaved(X86):
    """Lanes of `natural_bits` bits are in the order of memory."""

    def __init__(self, code: Code, count: int, parameters: Word, natural_bits: int) -> None:
        super().__init__(code, count, parameters)
        self._natural_bits = natural_bits

    def from_memory(self, value: Value, lane: Lane) -> Value:
        return shuffle(self.builder, value, None, _order(lane.bits, self._natural_bits, self.count))

    def to_memory(self, value: Value, lane: Lane) -> Value:
        order = _order(lane.bits, self._natural_bits, self.count)
        return shuffle(self.builder, value, None, sorted(range(self.count), key=order.__getitem__))

    def paired(self, low: Value, high: Value) -> Value:
        bits, builder = low.type.element.width, self.builder
        lanes = _REGISTER_BITS // bits
        picks = [lane + side for lane in _unpacked(bits, lanes) for side in (0, lanes)]
        wide = vector_type(Lane("u", 2 * bits), lanes // 2)
        pairs = zip(pieces(builder, low, lanes), pieces(builder, high, lanes), strict=True)
        halves = picks[:lanes], picks[lanes:]
        return joined(
            builder, [builder.bitcast(shuffle(builder, a, b, half), wide) for a, b in pairs for half in halves]
        )

    def _packed(self, value: Value, *, signed: bool) -> Value:
        """Signed lanes, saturated to half their width; 64-bit lanes are truncated."""
        bits, builder = value.type.element.width, self.builder
        lanes = 2 * _REGISTER_BITS // bits
        narrow, registers = vector_type(Lane("u", bits // 2), lanes), pieces(builder, value, lanes // 2)

        def pack(a: Value, b: Value) -> Value:
            if bits == 64:
                picks = [first + side + word for first in range(0, lanes, 4) for side in (0, lanes) for word in (0, 2)]
                return shuffle(builder, builder.bitcast(a, narrow), builder.bitcast(b, narrow), picks)
            name = f"x86.avx512.{_PACKS[bits, signed]}.512" if TARGET.has_masks else f"x86.avx2.{_PACKS[bits, signed]}"
            return self.code.intrinsic(name, narrow, a, b)

        return joined(builder, list(map(pack, registers[::2], registers[1::2])))

    def _convert(self, step: Step, source: Lane, value: Value) -> Value:
        bits, builder = step.lane.bits, self.builder
        if source == BOOL or source.is_float or step.lane.is_float:
            return super()._convert(step, source, value)
        while (width := value.type.element.width) < bits:
            is_negative = builder.icmp_signed("<", value, filled(value.type, 0))
            value = self.paired(
                value, builder.sext(is_negative, value.type) if source.signed else filled(value.type, 0)
            )
        if width > bits and bits < 32:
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
