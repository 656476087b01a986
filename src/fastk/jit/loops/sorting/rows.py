"""What the sorting loops share: their rows, and the keys of those."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from fastk.ir.program import Structure
from fastk.jit.codegen.code import INT, Code, Value, View, Word, WordLike
from fastk.jit.codegen.emitter import Emitter
from fastk.jit.codegen.shuffles import splat
from fastk.jit.native.call_records import Failure
from fastk.jit.native.layout_records import Context

#: By the bytes of a key, the longest row for which comparing every pair beats counting each of those bytes.
_LONGEST_RANKED = {1: 32, 2: 64, 4: 128, 8: 128}
_LONG_ROW, _SCRATCH_ON_STACK = 4096, 8192


class SortData(NamedTuple):
    #: What the program of the keys reads.
    key_data: tuple[Any, ...]
    k: int


class Method(NamedTuple):
    """What selects a loop's code."""

    #: The program from an element's bits to its key.
    key: Structure
    is_dense: bool
    #: The bits of a counter, or 0 for comparing every pair, and then the lanes that hold a row.
    counter_bits: int = 0
    lanes: int = 0

    @property
    def key_size(self) -> int:
        return self.key.pointer_lanes[1].itemsize

    @property
    def only_flips_bits(self) -> bool:
        """If so, the key of a key is the element again."""
        return all(step.op in ("load", "parameter", "xor") for step in self.key.steps)

    def for_rows_up_to(self, length: int) -> "Method":
        if length <= _LONGEST_RANKED[self.key_size]:
            return self._replace(lanes=lanes_for(length))
        return self._replace(counter_bits=16 if length < _LONG_ROW else 32 if length < 1 << 32 else 64)


def lanes_for(length: int) -> int:
    return max(1 << (length - 1).bit_length(), 8)


class Rows(Code):
    """A loop that works on one row at a time."""

    def __init__(self, name: str, method: Method) -> None:
        super().__init__(name, 5)
        _, strides, self.length, _, self.context = self.arguments
        self.method, self.itemsize = method, method.key.pointer_lanes[0].itemsize
        self.element_type, self.key_type = ir.IntType(8 * self.itemsize), ir.IntType(8 * method.key_size)
        dense = self.itemsize, self.itemsize, 8
        self.steps: list[WordLike] = [dense[at] if method.is_dense else strides[at] for at in range(3)]
        data = View(View(self.context, Context).data, SortData)
        self.k, self._key_context = data.k, self.new(Context, data=data.key_data)
        self._single_key = self.key_function(1)

    def key_function(self, count: int) -> Callable[[Value], Value]:
        """A function from `count` elements to their keys. Make it outside the loops, since it loads its data here."""
        emitter = Emitter(self, self.method.key, [1], count, self._key_context.address, keeps_order=True)
        return lambda elements: emitter.results(lambda _: elements)[0]

    @contextmanager
    def each_row(self, scratch_size: WordLike = 0) -> Iterator[None]:
        pointers, strides, _, rows, _ = self.arguments
        places = [(pointers[at], strides[3 + at]) for at in range(3)]
        with self.memory(self.variable(scratch_size), _SCRATCH_ON_STACK) as self.scratch:
            self.leave_if(self.scratch.equal(0), Failure.MEMORY)
            with self.range(0, rows) as y:
                self.elements, self.values, self.indices = (start + y * step for start, step in places)
                yield
        self.leave(0)

    def read(self, type: Value, array: Word, index: WordLike) -> Word:
        return self.word(array.load(type, index * (type.width // 8)))

    def write(self, type: Value, array: Word, index: WordLike, value: Word) -> None:
        array.store(self.builder.trunc(value.value, type), index * (type.width // 8))

    def claim(self, type: Value, counters: Word, index: Word) -> Word:
        """Count one up, and return the count from before."""
        count = self.read(type, counters, index)
        self.write(type, counters, index, count + 1)
        return count

    def spread(self, word: Word, type: Value) -> Value:
        """The low bits of `word` in each lane of a vector of `type`."""
        return splat(self.builder, self.builder.trunc(word.value, type.element), type.count)

    def element_at(self, index: Word) -> Word:
        return self.word(self.elements.load(self.element_type, index * self.steps[0]))

    def elements_at(self, index: Word, count: int) -> Value:
        """For dense rows."""
        return self.elements.load(ir.VectorType(self.element_type, count), index * self.itemsize)

    def key_of(self, element: Word) -> Word:
        keys = self._single_key(self.spread(element, ir.VectorType(self.element_type, 1)))
        return self.word(self.builder.extract_element(keys, INT(0)))

    def key_at(self, index: Word) -> Word:
        return self.key_of(self.element_at(index))

    def put(self, place: Word, index: Word, element: Word | None) -> None:
        """Write one place of the results."""
        self.indices.store(index.value, place * self.steps[2])
        if element is not None:
            self.values.store(self.builder.trunc(element.value, self.element_type), place * self.steps[1])
