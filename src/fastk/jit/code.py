"""Structured code on 64-bit words, for loops and glue. Addresses are words too."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

from fastk.jit import engine
from fastk.jit.target import TARGET

WORD, INT, BYTE, POINTER = ir.IntType(64), ir.IntType(32), ir.IntType(8), ir.PointerType()

Value: TypeAlias = Any
WordLike: TypeAlias = "Word | int"

_serials = itertools.count()


def _arithmetic(name: str) -> Callable[[Word, WordLike], Word]:
    return lambda a, b: Word(a.code, getattr(a.code.builder, name)(a.value, a.code.raw(b)))


def _comparison(relation: str) -> Callable[[Word, WordLike], Word]:
    return lambda a, b: a.code.word(a.code.builder.icmp_signed(relation, a.value, a.code.raw(b)))


class Word:
    """A signed 64-bit value. Comparisons give 0 or 1, and `word[i]` is the i-th word at this address."""

    def __init__(self, code: Code, value: Value) -> None:
        self.code, self._value = code, value

    @property
    def value(self) -> Value:
        return self._value

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __floordiv__ = _arithmetic("sub"), _arithmetic("udiv")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equal, not_equal = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Word:
        return self * -1

    def __bool__(self) -> bool:
        raise TypeError("a Word is known only at run time; use Code.when")

    def select(self, if_true: WordLike, if_false: WordLike) -> Word:
        code = self.code
        return Word(code, code.builder.select(code.truth(self), code.raw(if_true), code.raw(if_false)))

    def min(self, other: WordLike) -> Word:
        return (self < other).select(self, other)

    def trailing_zeros(self) -> Word:
        return Word(self.code, self.code.intrinsic("cttz.i64", WORD, self.value, ir.IntType(1)(0)))

    def pointer(self, offset: WordLike = 0) -> Value:
        builder = self.code.builder
        return builder.gep(builder.inttoptr(self.value, POINTER), [self.code.raw(offset)], source_etype=BYTE)

    def load(self, type: Any, offset: WordLike = 0) -> Value:
        return self.code.builder.load(self.pointer(offset), typ=type, align=1)

    def prefetch(self, offset: WordLike, size: int, *, writes: bool = False) -> None:
        """A hint that reads nothing and cannot fault, so it may point past an operand."""
        for line in range(0, size, 64):
            self.code.intrinsic(
                "prefetch.p0", ir.VoidType(), self.pointer(offset + line), INT(int(writes)), INT(3), INT(1)
            )

    def store(self, value: Value, offset: WordLike = 0) -> None:
        self.code.builder.store(value, self.pointer(offset), align=1)

    def __getitem__(self, index: WordLike) -> Word:
        return Word(self.code, self.load(WORD, index * 8))

    def __setitem__(self, index: WordLike, value: WordLike) -> None:
        self.store(self.code.raw(value), index * 8)


class Variable(Word):
    """A word that reads as whatever was last assigned to it."""

    @property
    def value(self) -> Value:
        return self.code.builder.load(self._value)

    def get(self) -> Word:
        return Word(self.code, self.value)

    def set(self, value: WordLike) -> None:
        self.code.builder.store(self.code.raw(value), self._value)


class Code:
    """A C function of words that returns a word, in a module of its own."""

    def __init__(self, name: str, argument_count: int) -> None:
        self.module = ir.Module()
        signature = ir.FunctionType(WORD, [WORD] * argument_count)
        self.function = ir.Function(self.module, signature, f"fastk_{name}_{next(_serials)}")
        self._frame = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._frame.position_before(self._frame.branch(self.builder.block))
        self.arguments = [Word(self, argument) for argument in self.function.args]

    def raw(self, word: WordLike) -> Value:
        return word.value if isinstance(word, Word) else WORD(word)

    def word(self, value: Value) -> Word:
        """A narrower integer, zero-extended."""
        return Word(self, self.builder.zext(value, WORD))

    def truth(self, word: WordLike) -> Value:
        return self.builder.icmp_signed("!=", self.raw(word), WORD(0))

    def opaque(self, word: Word) -> Word:
        """`word`, which LLVM then tests as one value instead of as the conditions that it came from."""
        return Word(self, self.builder.asm(ir.FunctionType(WORD, [WORD]), "", "=r,0", [word.value], False))

    def slot(self, type: Any) -> Value:
        """A local variable of any type."""
        return self._frame.alloca(type)

    def variable(self, initial: WordLike) -> Variable:
        variable = Variable(self, self.slot(WORD))
        variable.set(initial)
        return variable

    def buffer(self, size: int) -> Word:
        """The address of `size` bytes on the stack, aligned to a cache line."""
        memory = self.slot(ir.ArrayType(BYTE, size))
        memory.align = 64
        return Word(self, self._frame.ptrtoint(memory, WORD))

    def when(self, condition: Word, likely: bool | None = None) -> Any:
        return self.builder.if_then(self.truth(condition), likely)

    def either(self, condition: Word) -> Any:
        """`with code.either(c) as (then, otherwise)`, each a context in turn."""
        return self.builder.if_else(self.truth(condition))

    @contextmanager
    def repeat(self, condition: Callable[[], Word]) -> Iterator[None]:
        """A `while` loop, with its test at the bottom."""
        body, after = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.cbranch(self.truth(condition()), body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(self.truth(condition()), body, after)
        self.builder.position_at_end(after)

    @contextmanager
    def range(self, start: WordLike, stop: WordLike, step: WordLike = 1) -> Iterator[Word]:
        index = self.variable(start)
        with self.repeat(lambda: index < stop):
            current = index.get()
            yield current
            index.set(current + step)

    def call(self, address: WordLike, *arguments: WordLike) -> Word:
        """Call a C function whose arguments and result are words or pointers."""
        signature = ir.FunctionType(WORD, [WORD] * len(arguments))
        function = self.builder.inttoptr(self.raw(address), signature.as_pointer())
        return Word(self, self.builder.call(function, [self.raw(argument) for argument in arguments]))

    def intrinsic(self, name: str, result: Any, *arguments: Value) -> Value:
        """Call `llvm.<name>`, which includes any type suffixes."""
        function = self.module.globals.get(f"llvm.{name}") or ir.Function(
            self.module, ir.FunctionType(result, [argument.type for argument in arguments]), f"llvm.{name}"
        )
        return self.builder.call(function, arguments)

    def copy(self, target: Word, source: Word, size: WordLike) -> None:
        arguments = target.pointer(), source.pointer(), self.raw(size), ir.IntType(1)(0)
        self.intrinsic("memcpy.p0.p0.i64", ir.VoidType(), *arguments)

    def leave(self, result: WordLike) -> None:
        self.builder.ret(self.raw(result))

    def leave_if(self, condition: Word, result: WordLike) -> None:
        with self.when(condition):
            self.leave(result)

    @property
    def source(self) -> str:
        # llvmlite has no string attributes. Without these, LLVM halves the vectors of some CPUs.
        bits = 8 * TARGET.vector_bytes
        attributes = f'nounwind "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        return str(self.module).replace("\n{", f" {attributes}\n{{", 1)

    def compile(self) -> int:
        return engine.load(self.source, self.function.name)
