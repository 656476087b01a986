"""Python's arithmetic on a fused body's numbers, such as `1 - alpha`, as steps that native code can repeat."""

from __future__ import annotations

import struct
from collections.abc import Callable
from enum import IntEnum, auto
from typing import Any, NamedTuple

from llvmlite import ir

from fastk.jit.code import WORD, Word

_DOUBLE, _SIZE = ir.DoubleType(), (1 << 63) - 1
_BITS_OF_2_TO_53, _BITS_OF_INFINITY = 1023 + 53 << 52, 2047 << 52


class Operator(IntEnum):
    GIVEN = auto()
    CONSTANT = auto()
    FADD = auto()
    FSUB = auto()
    FMUL = auto()
    FDIV = auto()


class Step(NamedTuple):
    """It gives a float64. Its operands are earlier steps, or the index of a given number, or a constant's bits."""

    operator: Operator
    left: int
    right: int
    #: Whether Python's result is an `int`.
    is_whole: bool


class Number:
    """Stands for a Python float or int, and adds what is done with it to `steps`. Anything else is a `TypeError`."""

    def __init__(self, steps: list[Step], step: Step) -> None:
        self.steps, self.index, self.is_whole = steps, len(steps), step.is_whole
        steps.append(step)

    def _operand(self, value: Any) -> Number:
        if isinstance(value, Number):
            return value
        if type(value) is not float and not (type(value) in (int, bool) and abs(value) < 1 << 53):
            raise TypeError("a float64 cannot stand for it")
        (bits,) = struct.unpack("q", struct.pack("d", value))
        return Number(self.steps, Step(Operator.CONSTANT, bits, 0, type(value) is not float))

    @staticmethod
    def _method(operator: Operator, order: int = 1) -> Callable[[Number, Any], Number]:
        def apply(self: Number, other: Any) -> Number:
            a, b = (self, self._operand(other))[::order]
            is_whole = a.is_whole and b.is_whole and operator is not Operator.FDIV
            return Number(self.steps, Step(operator, a.index, b.index, is_whole))

        return apply

    __add__ = __radd__ = _method(Operator.FADD)
    __mul__ = __rmul__ = _method(Operator.FMUL)
    __sub__, __rsub__ = _method(Operator.FSUB), _method(Operator.FSUB, -1)
    __truediv__, __rtruediv__ = _method(Operator.FDIV), _method(Operator.FDIV, -1)
    __array_ufunc__ = None

    def __neg__(self) -> Number:
        return self._method(Operator.FMUL)(self, -1)


def is_exact(bits: Word, is_whole: Word) -> Word:
    """Whether a float64 is finite, and for an integer also small enough to be that very one."""
    return bits & _SIZE < is_whole.select(_BITS_OF_2_TO_53, _BITS_OF_INFINITY)


def evaluate(steps: Word, results: Word, given: Callable[[Word], Word]) -> Word:
    """Fills in a word of `results` for each step. Returns whether all are exact, and so are what Python would get."""
    code, builder, are_exact = steps.code, steps.code.builder, steps.code.variable(1)
    with code.each(steps, Step) as (at, step):
        bits = code.variable(step.left)
        with code.when(step.operator.equal(Operator.GIVEN)):
            bits.set(given(step.left))
        for operator in Operator.FADD, Operator.FSUB, Operator.FMUL, Operator.FDIV:
            with code.when(step.operator.equal(operator)):
                a, b = (builder.bitcast(results[each].value, _DOUBLE) for each in (step.left, step.right))
                bits.set(Word(code, builder.bitcast(getattr(builder, operator.name.lower())(a, b), WORD)))
        results[at] = (step.is_whole & (bits & _SIZE).equal(0)).select(0, bits)  # An int has no negative zero.
        are_exact.set(are_exact & is_exact(bits, step.is_whole))
    return are_exact.get()
