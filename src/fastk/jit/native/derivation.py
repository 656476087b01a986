"""Python's arithmetic on a fused body's numbers, such as `1 - alpha`, as instructions that native code can repeat."""

from __future__ import annotations

import struct
from collections.abc import Callable
from enum import IntEnum, auto
from typing import Any, NamedTuple

from llvmlite import ir

from fastk.jit.codegen.code import WORD, Items, Word

_DOUBLE, _WITHOUT_SIGN = ir.DoubleType(), (1 << 63) - 1
_BITS_OF_2_TO_53, _BITS_OF_INFINITY = 1023 + 53 << 52, 2047 << 52


class Opcode(IntEnum):
    GIVEN = auto()
    CONSTANT = auto()
    FADD = auto()
    FSUB = auto()
    FMUL = auto()
    FDIV = auto()


class Instruction(NamedTuple):
    """Gives a float64. An operand is an earlier instruction, the index of a given number, or a constant's bits."""

    opcode: Opcode
    left: int
    right: int
    #: Whether Python's result is an `int`.
    is_whole: bool


class TracedNumber:
    """Stands for a Python float or int, and records `+ - * /` on it. Anything else is a `TypeError`."""

    def __init__(self, instructions: list[Instruction], instruction: Instruction) -> None:
        self.instructions, self.index, self.is_whole = instructions, len(instructions), instruction.is_whole
        instructions.append(instruction)

    def _operand(self, value: Any) -> TracedNumber:
        if isinstance(value, TracedNumber):
            return value
        if type(value) is not float and not (type(value) in (int, bool) and abs(value) < 1 << 53):
            raise TypeError("a float64 cannot stand for it")
        (bits,) = struct.unpack("q", struct.pack("d", value))
        return TracedNumber(self.instructions, Instruction(Opcode.CONSTANT, bits, 0, type(value) is not float))

    @staticmethod
    def _method(opcode: Opcode, *, is_reflected: bool = False) -> Callable[[TracedNumber, Any], TracedNumber]:
        def apply(self: TracedNumber, other: Any) -> TracedNumber:
            a, b = (self._operand(other), self) if is_reflected else (self, self._operand(other))
            is_whole = a.is_whole and b.is_whole and opcode is not Opcode.FDIV
            return TracedNumber(self.instructions, Instruction(opcode, a.index, b.index, is_whole))

        return apply

    __add__ = __radd__ = _method(Opcode.FADD)
    __mul__ = __rmul__ = _method(Opcode.FMUL)
    __sub__, __rsub__ = _method(Opcode.FSUB), _method(Opcode.FSUB, is_reflected=True)
    __truediv__, __rtruediv__ = _method(Opcode.FDIV), _method(Opcode.FDIV, is_reflected=True)
    __array_ufunc__ = None  # NumPy's numbers then defer to the methods above, which refuse them.

    def __neg__(self) -> TracedNumber:
        return self._method(Opcode.FMUL)(self, -1)


def is_exact_float(bits: Word, is_whole: Word) -> Word:
    """Whether a float64 is finite, and if it stands for an integer, small enough to hold that exactly."""
    return bits & _WITHOUT_SIGN < is_whole.select(_BITS_OF_2_TO_53, _BITS_OF_INFINITY)


def evaluate(instructions: Items, results: Word, given: Callable[[Word], Word]) -> Word:
    """Writes each instruction's value to `results`. Returns whether all are exact, and so equal to Python's."""
    code = results.code
    builder, are_exact = code.builder, code.variable(1)
    with code.each(instructions) as (at, instruction):
        bits = code.variable(instruction.left)
        with code.when(instruction.opcode.equal(Opcode.GIVEN)):
            bits.set(given(instruction.left))
        for opcode in Opcode.FADD, Opcode.FSUB, Opcode.FMUL, Opcode.FDIV:
            with code.when(instruction.opcode.equal(opcode)):
                a, b = (builder.bitcast(results[each].value, _DOUBLE) for each in (instruction.left, instruction.right))
                bits.set(Word(code, builder.bitcast(getattr(builder, opcode.name.lower())(a, b), WORD)))
        # An int has no negative zero.
        results[at] = (instruction.is_whole & (bits & _WITHOUT_SIGN).equal(0)).select(0, bits)
        are_exact.set(are_exact & is_exact_float(bits, instruction.is_whole))
    return are_exact.get()
