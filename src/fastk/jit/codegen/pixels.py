"""AVX2 code for 32 pixels of three bytes. Each half of a register takes 16 of them, so that no byte changes halves."""

from collections.abc import Sequence

from llvmlite import ir

from fastk.jit.codegen.code import Code, Value
from fastk.jit.codegen.shuffles import joined, shuffle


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
