"""Writing native code in Python: loops, branches and records on 64-bit words. Addresses are words too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVarTuple, cast, get_args, get_origin, get_type_hints

from llvmlite import ir

from fastk.jit.codegen import engine
from fastk.jit.codegen.target import TARGET
from fastk.jit.native.internals import Symbol, symbol
from fastk.jit.native.pinning import TAILS

WORD, INT, BYTE, POINTER = ir.IntType(64), ir.IntType(32), ir.IntType(8), ir.PointerType()

Value: TypeAlias = Any
WordLike: TypeAlias = "Word | int"
Operand: TypeAlias = "Word | int | View"
Key = TypeVarTuple("Key")


def _resembles_address(number: int) -> bool:
    """Masks and limits have few runs of ones, and hash factors are larger than any address."""
    return 1 << 32 <= number < 1 << 57 and (number ^ number >> 1).bit_count() > 4


def _arithmetic(name: str) -> Callable[[Word, WordLike], Word]:
    return lambda a, b: Word(a.code, getattr(a.code.builder, name)(a.value, a.code.raw(b)))


def _comparison(relation: str) -> Callable[[Word, WordLike], Word]:
    return lambda a, b: a.code.word(a.code.builder.icmp_signed(relation, a.value, a.code.raw(b)))


class Word:
    """A signed 64-bit value. Comparisons give 0 or 1, `//` truncates, and `word[i]` is the i-th word here."""

    def __init__(self, code: Code, value: Value) -> None:
        self.code, self._value = code, value

    @property
    def value(self) -> Value:
        return self._value

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __floordiv__, __mod__ = _arithmetic("sub"), _arithmetic("sdiv"), _arithmetic("srem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equal, not_equal = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Word:
        return self * -1

    def __rsub__(self, other: int) -> Word:
        return -self + other

    def __rfloordiv__(self, other: int) -> Word:
        return self.code.constant(other) // self

    def __abs__(self) -> Word:
        return self.max(-self)

    def __bool__(self) -> bool:
        raise TypeError("a Word is known only at run time; use Code.when")

    def select(self, if_true: WordLike, if_false: WordLike) -> Word:
        code = self.code
        return Word(code, code.builder.select(code.truth(self), code.raw(if_true), code.raw(if_false)))

    def min(self, other: WordLike) -> Word:
        return (self < other).select(self, other)

    def max(self, other: WordLike) -> Word:
        return (self > other).select(self, other)

    def divided_up(self, divisor: WordLike) -> Word:
        return (self + divisor - 1) // divisor

    def bit_length(self) -> Word:
        return 64 - Word(self.code, self.code.intrinsic("ctlz.i64", WORD, self.value, ir.IntType(1)(0)))

    def at(self, offset: WordLike) -> Word:
        """The word `offset` bytes past this address."""
        return Word(self.code, self.load(WORD, offset))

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
        return self.at(index * 8)

    def __setitem__(self, index: WordLike, value: Operand) -> None:
        self.store(self.code.raw(value), index * 8)


class MutableWord(Word):
    """A word that reads as whatever was last assigned to it."""

    @property
    def value(self) -> Value:
        return self.code.builder.load(self._value)

    def get(self) -> Word:
        return Word(self.code, self.value)

    def set(self, value: Operand) -> None:
        self.code.builder.store(self.code.raw(value), self._value)


class View:
    """A record in memory, whose fields are attributes. Where a word is wanted, it stands for its address.

    A field reads as its annotation says: a record as a `View`, a list as `Items`, and all else as a `Word`. A record
    that is `followed_by` an array of words has that as one more attribute.
    """

    address: Word
    record: Any

    def __init__(self, address: Word | View, record: Any) -> None:
        start = address.address if isinstance(address, View) else address
        vars(self).update(address=Word(start.code, start.value), record=record)

    def __getattr__(self, name: str) -> Field:
        if name == TAILS.get(self.record):
            return cast("Field", self.address + size_of(self.record))
        word, annotation = self.field_address(name)[0], _annotations(self.record)[name]
        record, is_list = _record_in(annotation), get_origin(annotation) is list
        return cast("Field", Items(word + 8, record, word) if is_list else View(word, record) if record else word)

    def __setattr__(self, name: str, value: Operand) -> None:
        self.field_address(name)[0] = value

    def field_address(self, name: str) -> Word:
        place: int = self.record._fields.index(name)
        return self.address + 8 * place


class Items:
    """An array of records in memory, or of words if `record` is `None`. A pinned list has its count in front."""

    def __init__(self, start: Word, record: Any, count_address: Word | None = None) -> None:
        self.start, self.record, self._count_address = start, record, count_address

    @property
    def count(self) -> Word:
        assert self._count_address is not None
        return self._count_address[0]

    def __getitem__(self, index: WordLike) -> Field:
        item = View(self.start + index * size_of(self.record), self.record) if self.record else self.start[index]
        return cast("Field", item)


if TYPE_CHECKING:

    class Field(Items, Word, View):
        """A field or an item. Only its record's annotation tells which of the three it is."""

        value: Any


_annotations = cache(partial(get_type_hints, include_extras=True))


def _record_in(annotation: Any) -> Any:
    """The record in `Record`, `Record | None`, `list[Record]` or `Annotated[Pinned, Record]`, if any."""
    records = [annotation] if hasattr(annotation, "_fields") else map(_record_in, get_args(annotation))
    return next(filter(None, records), None)


def size_of(record: Any) -> int:
    return 8 * len(record._fields)


class Code:
    """A C function of words that returns a word, in a module of its own."""

    def __init__(self, name: str, argument_count: int) -> None:
        self.module = ir.Module()
        signature = ir.FunctionType(WORD, [WORD] * argument_count)
        self.function = ir.Function(self.module, signature, f"fastk_{name}")
        self._frame = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._frame.position_before(self._frame.branch(self.builder.block))
        self.arguments = [Word(self, argument) for argument in self.function.args]
        #: What each open `memory` has taken from the heap, or 0.
        self._taken: list[Word] = []
        self._symbols: dict[Symbol, Value] = {}

    def raw(self, word: Operand) -> Value:
        if isinstance(word, View):
            return word.address.value
        if isinstance(word, Word):
            return word.value
        if isinstance(word, Symbol):
            if word not in self._symbols:
                name = engine.symbol_name(len(self._symbols))
                self._symbols[word] = ir.GlobalVariable(self.module, ir.ArrayType(BYTE, 0), name)
            return self.builder.ptrtoint(self._symbols[word], WORD)
        assert not _resembles_address(word), f"{word:#x} would be cached; use `address_of`, or `constant` for a number"
        return WORD(int(word))

    def constant(self, number: int) -> Word:
        return Word(self, WORD(number))

    def word(self, value: Value) -> Word:
        """A narrower integer, zero-extended."""
        return Word(self, self.builder.zext(value, WORD))

    def truth(self, word: Operand) -> Value:
        return self.builder.icmp_signed("!=", self.raw(word), WORD(0))

    def opaque(self, word: Word, *, stays: bool = False) -> Word:
        """`word`, which LLVM then tests as one value instead of as the conditions that it came from.

        If it `stays`, LLVM does not move it past anything that has an effect, such as a change of the float mode.
        """
        return Word(self, self.builder.asm(ir.FunctionType(WORD, [WORD]), "", "=r,0", [word.value], stays))

    def slot(self, type: Any) -> Value:
        """A local variable of any type."""
        return self._frame.alloca(type)

    def variable(self, initial: Operand) -> MutableWord:
        variable = MutableWord(self, self.slot(WORD))
        variable.set(initial)
        return variable

    def buffer(self, size: int) -> Word:
        """The address of `size` bytes on the stack, aligned to a cache line."""
        memory = self.slot(ir.ArrayType(BYTE, size))
        memory.align = 64
        return Word(self, self._frame.ptrtoint(memory, WORD))

    def words(self, count: WordLike) -> Word:
        """The address of `count` words on the stack. Use it outside loops, since each use takes new ones."""
        return Word(self, self.builder.ptrtoint(self.builder.alloca(WORD, self.raw(count)), WORD))

    def new(self, record: Any, **fields: Operand) -> View:
        """A record on the stack, with 0 in the other fields."""
        view = View(Word(self, self._frame.ptrtoint(self._frame.alloca(WORD, len(record._fields)), WORD)), record)
        for name in record._fields:
            setattr(view, name, fields.pop(name, 0))
        assert not fields, fields
        return view

    @contextmanager
    def memory(self, size: Word, on_stack: int) -> Iterator[Word]:
        """`size` bytes at a cache line, from the heap if over `on_stack`. It is 0 if the heap has none."""
        start, taken = self.variable(self.buffer(on_stack)), self.variable(0)
        with self.when(size > on_stack):
            taken.set(self.api("PyMem_RawMalloc", size + 64))
            start.set(taken + 63 & -64)
        self._taken.append(taken)
        yield start.get()
        self._free(self._taken.pop())

    def _free(self, taken: Word) -> None:
        with self.when(taken):
            self.api("PyMem_RawFree", taken)

    def when(self, condition: Word | View, likely: bool | None = None) -> Any:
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

    @contextmanager
    def each(self, items: Items) -> Iterator[tuple[Word, Field]]:
        """The index and the value of each item."""
        with self.range(0, items.count) as index:
            yield index, items[index]

    def api(self, name: str, *arguments: Operand) -> Word:
        return self.call(symbol(f"python {name}"), *arguments)

    def recurse(self, *arguments: Operand) -> Word:
        return Word(self, self.builder.call(self.function, [self.raw(argument) for argument in arguments]))

    def call(self, address: WordLike, *arguments: Operand) -> Word:
        """Call a C function whose arguments and result are words or pointers."""
        assert isinstance(address, Word | Symbol), "a bare address would be cached"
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
        for taken in self._taken:
            self._free(taken)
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

    def finished(self) -> engine.Module:
        return engine.Module(self.function.name, self.source, list(self._symbols))

    def assembly(self) -> str:
        return engine.assembly(self.source, TARGET.machine)


def machine_code(write: Callable[[*Key], Code]) -> engine.compiled_once[*Key, int]:
    """A function that gives the address of `write(*key)`, which it compiles once or finds in the cache.

    So `write` may depend only on its arguments, fastk's source, the target, the caches' sizes and `FITTED`.
    """

    def load(*key: *Key) -> int:
        return engine.load((write, key), lambda: write(*key).finished(), TARGET.machine)

    return engine.compiled_once(load)


def routine(write: Callable[..., WordLike]) -> Callable[[], int]:
    """`write(code, *words)` gives a native function's result. This gives its address, as `machine_code` does."""

    def whole() -> Code:
        code = Code(write.__name__, write.__code__.co_argcount - 1)
        code.leave(write(code, *code.arguments))
        return code

    return machine_code(whole)
