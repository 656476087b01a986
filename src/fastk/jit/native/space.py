"""`Space`: the nested loops of a call, in native memory. Each operand has a cursor: an address, and its strides."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fastk.jit.codegen.code import Code, Operand, View, Word, WordLike, size_of
from fastk.jit.native.pinning import followed_by
from fastk.jit.native.plan_records import ScaleBlocks


@followed_by("strides")
class NestedLoop(NamedTuple):
    """It is followed by each cursor's stride in bytes. For scales in blocks, that is from one block to the next."""

    extent: int
    is_reduced: bool
    blocks: ScaleBlocks | None
    #: The index of the first iteration in the whole tensor, and the step of that index. Only blocks need them.
    first: int
    step: int


def words_of_space(loops: Any, cursors: Any) -> Any:
    return 2 + cursors + (len(NestedLoop._fields) + cursors) * loops


class Space:
    """In memory: the number of loops, the number of cursors, each cursor's address, and the loops."""

    def __init__(self, address: Word, cursors: Word | None = None) -> None:
        self.code, self.address = address.code, address
        self.cursors, self.addresses = address[1] if cursors is None else cursors, address + 16
        self._pitch = size_of(NestedLoop) + 8 * self.cursors

    @staticmethod
    def with_room(code: Code, loops: WordLike, cursors: Word) -> Space:
        """An empty space on the stack, with room for so many loops."""
        space = Space(code.words(words_of_space(loops, cursors)), cursors)
        space.clear()
        return space

    def clear(self) -> None:
        self.address[0], self.address[1] = 0, self.cursors

    @property
    def count(self) -> Word:
        return self.address[0]

    def loop(self, index: WordLike) -> View:
        return View(self.addresses + 8 * self.cursors + self._pitch * index, NestedLoop)

    @contextmanager
    def loops(self, start: WordLike = 0, stop: WordLike | None = None) -> Iterator[tuple[Word, View]]:
        with self.code.range(start, self.count if stop is None else stop) as index:
            yield index, self.loop(index)

    def append(self, extent: WordLike, is_reduced: WordLike = 0, blocks: Operand = 0) -> View:
        """A new outermost loop, whose strides are yet to be set."""
        loop = self.loop(self.count)
        loop.extent, loop.is_reduced, loop.blocks, loop.first, loop.step = extent, is_reduced, blocks, 0, 1
        self.address[0] += 1
        return loop

    def keep(self, count: WordLike) -> None:
        """Drop all but the first `count` loops."""
        self.address[0] = count

    def assign(self, other: Space) -> None:
        self.code.copy(self.address, other.address, other.loop(other.count).address - other.address)

    def move(self, target: View, source: View) -> None:
        with self.code.range(0, len(NestedLoop._fields) + self.cursors) as at:
            target.address[at] = source.address[at]

    def kept_count(self) -> Word:
        """Kept loops come before reduced ones."""
        count = self.code.variable(0)
        with self.loops() as (_, loop):
            count.set(count + loop.is_reduced.equal(0))
        return count.get()

    def size(self, start: WordLike = 0, stop: WordLike | None = None) -> Word:
        size = self.code.variable(1)
        with self.loops(start, stop) as (_, loop):
            size.set(size * loop.extent)
        return size.get()

    def narrow(self, loop: View, start: WordLike, count: WordLike, step: WordLike = 1) -> None:
        """Keep `count` iterations of `loop`, which are `step` apart."""
        code, strides = self.code, loop.strides
        with code.range(0, self.cursors) as cursor, code.when(block_size(loop, cursor).equal(0)):
            self.addresses[cursor] += strides[cursor] * start
            strides[cursor] *= step
        loop.extent, loop.first, loop.step = count, loop.first + loop.step * start, loop.step * step

    def merge(self) -> None:
        """Join each loop with the one inside it, wherever all its strides step exactly over that one."""
        code, count = self.code, self.code.variable(self.count.min(1))
        with self.loops(1) as (index, outer):
            inner = self.loop(count - 1)
            differs = code.variable(inner.is_reduced ^ outer.is_reduced | inner.blocks | outer.blocks)
            with code.range(0, self.cursors) as cursor:
                differs.set(differs | outer.strides[cursor] ^ inner.strides[cursor] * inner.extent)
            with code.either(differs) as (apart, together):
                with apart:
                    with code.when(count < index):
                        self.move(self.loop(count), outer)
                    count.set(count + 1)
                with together:
                    inner.extent *= outer.extent
        self.keep(count)


def block_size(loop: View, cursor: Word) -> Word:
    """The size of a cursor's blocks along `loop`, or 0."""
    size = cursor.code.variable(0)
    with cursor.code.when(loop.blocks):
        size.set(loop.blocks.sizes[cursor])
    return size.get()
