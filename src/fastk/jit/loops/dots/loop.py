"""`Dot`: the loop itself. It has a third extent, the `Context`'s number of vectors, and strides for that too."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from fastk.core.thresholds import FITTED
from fastk.ir import dots
from fastk.ir.dots import MOST_VECTORS, ROUNDING
from fastk.ir.lane import F32, F64, I32, I64, U32, U64, Lane
from fastk.ir.program import Structure
from fastk.ir.vec import Vec
from fastk.jit.codegen.code import Code, Items, Value, View, Word, size_of
from fastk.jit.codegen.shuffles import filled, splat, vector_type
from fastk.jit.codegen.target import TARGET
from fastk.jit.loops.dots.matrix import Matrix
from fastk.jit.loops.dots.operands import Lanes, Pointer
from fastk.jit.loops.dots.vectors import Arranging, Norms, as_float, paired
from fastk.jit.native.call_records import Failure
from fastk.jit.native.layout_records import Context

_ON_STACK = 16 << 10
#: So many products of floats are added one after the other.
_CHAIN = 8


class _Running:
    """A value for each row, which each group updates."""

    def __init__(self, lanes: Lanes, lane: Lane, start: float) -> None:
        self.lanes, self.lane, self.slot = lanes, lane, lanes.code.slot(vector_type(lane, lanes.count))
        lanes.builder.store(filled(self.slot.allocated_type, start), self.slot)

    def get(self) -> Vec:
        return self.lanes.of(self.lanes.builder.load(self.slot), self.lane)

    def update(self, change: Callable[[Vec], Vec]) -> None:
        self.lanes.builder.store(*self.lanes.emitted(change(self.get())), self.slot)


class Dot(Code):
    """With `is_single` it takes one vector."""

    def __init__(self, structure: Structure, is_single: bool) -> None:
        super().__init__("dot", 5)
        starts, strides, self.columns, rows, context = self.arguments
        count, step = len(structure.pointer_lanes), structure.steps[structure.results[0]]
        pointers = [Pointer(starts[at], *[strides[at + count * on] for on in range(3)]) for at in range(count)]
        self.is_single, self.states, self.steps = is_single, pointers[-2:], step.args[2:]
        self.shape: dots.Shape = step.attribute
        self.lanes, self.bytes, elements = (
            Lanes(structure, lanes, context)
            for lanes in (TARGET.vector_bytes // 4, TARGET.vector_bytes, self.shape.group)
        )
        self.matrix = Matrix(self.lanes, pointers)
        self.arranging = Arranging(elements, pointers, self.matrix.order)
        self.group = self.arranging.group
        self.norms = Items(self.buffer(size_of(Norms) * MOST_VECTORS), Norms)
        self._totals = self.buffer(16 * self.lanes.count * MOST_VECTORS)
        self.write(rows, self.constant(1) if is_single else View(context, Context).vectors)
        self.leave(0)

    def write(self, rows: Word, vectors: Word) -> None:
        """Long rows go in stretches, for each of which the arranged vectors fit the cache."""
        period, first = self.matrix.period, self.matrix.first
        lowest, stop = first & -period, first + self.columns
        size = vectors.min(MOST_VECTORS) * (period // self.shape.group * self.group.size)
        periods = (FITTED.arranged_bytes // size).max(1).min((stop - lowest).divided_up(period))
        with self.memory(periods * size, _ON_STACK) as arranged:
            self.leave_if(arranged.equal(0), Failure.MEMORY)
            with self.range(0, vectors, MOST_VECTORS) as z, self.range(lowest, stop, periods * period) as start:
                self.vectors = self.constant(1) if self.is_single else (vectors - z).min(MOST_VECTORS)
                end = (start + periods * period).min(stop)
                self.arrange(arranged, z, start - first, (end + period - 1 & -period) - first)
                with self.range(0, rows, self.lanes.count) as y:
                    height = (rows - y).min(self.lanes.count)
                    self.multiply(arranged, y, height, start, end)
                    self.finish(y, height, z, end - start + period)

    @contextmanager
    def each_vector(self) -> Iterator[Word]:
        if self.is_single:
            yield self.constant(0)
        else:
            with self.range(0, self.vectors) as vector:
                yield vector

    def totals(self, vector: Word) -> list[Word]:
        """Where a vector has each row's total, and the sum of the squares of its terms."""
        return [self._totals + (2 * vector + at) * 8 * self.lanes.count for at in range(2)]

    def arrange(self, arranged: Word, z: Word, start: Word, stop: Word) -> None:
        """In memory, each group has all the vectors in turn."""
        with self.each_vector() as vector:
            place, norms = self.variable(arranged + vector * self.group.size), self.norms[vector]
            norms.squares, norms.missed, norms.grain = 0, 0, -1
            with self.range(start, stop, self.shape.group) as x:
                self.arranging.arrange(z + vector, x, self.columns, place, norms)
                place.set(place + self.vectors * self.group.size)

    def multiply(self, arranged: Word, y: Word, height: Word, start: Word, end: Word) -> None:
        #: The bits of the greatest reach, where NaN is greatest, or else the sum of the squares of the matrix's floats.
        self.sizes = _Running(self.lanes, U32, 0) if self.shape.digits else _Running(self.lanes, F64, 0.0)
        #: The bits of the least grain less one, by which 0 counts as the greatest.
        self.grain = _Running(self.lanes, U32, -1)
        with self.each_vector() as vector:
            self.lanes.store(self.totals(vector), [Vec.constant(0, F64)] * 2)
        place = self.variable(arranged)
        with self.matrix.each_period(y, height, start, end):
            for first in range(0, self.matrix.period, self.shape.group):
                (self.multiply_codes if self.shape.digits else self.multiply_floats)(first, place.get())
                place.set(place + self.vectors * self.group.size)

    def kept(self, value: Value) -> Vec:
        """Bytes as words. Without the barrier, LLVM would repeat the last step of unpacking for each vector."""
        words = self.builder.bitcast(value, vector_type(U32, self.lanes.count))
        if not self.is_single and (TARGET.is_x86 or TARGET.is_arm):
            constraints = "=w,0" if TARGET.is_arm else "=v,0"
            words = self.builder.asm(ir.FunctionType(words.type, [words.type]), "", constraints, [words], False)
        return self.lanes.of(words, U32)

    def multiply_codes(self, first: int, place: Word) -> None:
        lanes, shape, size, matrix = self.lanes, self.shape, self.shape.group, self.matrix
        reach_and_grain, offset, (bytes_, zeros, scales) = shape.parts(self.steps)
        fours = [[first + each for each in matrix.order[at : at + 4]] for at in range(0, size, 4)]
        words = [list(map(self.kept, self.bytes.emitted(*matrix.read(self.bytes, bytes_, four)))) for four in fours]
        reach, grain, *others = matrix.read(lanes, [*reach_and_grain, *zeros, *scales, *offset], [first])
        self.sizes.update(reach.view(U32).max)
        self.grain.update((grain.view(U32) - 1).min)
        factors = lanes.fixed(*[each.to(F64) for each in others[len(zeros) :]])
        with self.each_vector() as vector:
            group = place + vector * self.group.size
            digits = [
                [lanes.repeated(group + start + at, U32) for at in range(0, size, 4)]
                for start in range(0, self.group.sums, size)
            ]
            sums = [lanes.repeated(group + self.group.sums + 2 * at, I32) for at in range(0, shape.digits, 2)]
            integers = []
            for plane, largest, zero in zip(zip(*words, strict=True), shape.largest, others, strict=False):
                pairs = paired([Vec.byte_products(plane, digit, largest) for digit in digits])
                integers.append(as_float([pair - zero * own for pair, own in zip(pairs, sums, strict=True)]))
            integers += [lanes.repeated(group + self.group.total, F64) for _ in offset]
            total, squares = (lanes.at(each, F64) for each in self.totals(vector))
            scale = lanes.repeated(group + self.group.scale, F64)
            terms = list(map(operator.mul, integers, factors))
            if offset and shape.digits == 1:  # Both products are exact, so their sum is rounded only once.
                terms = [integers[1].roughly(factors[1], terms[0])]
            for term in terms:
                total, squares = term.roughly(scale, total), term.roughly(term, squares)
            lanes.store(self.totals(vector), (total, squares))

    def multiply_floats(self, first: int, place: Word) -> None:
        """One vector takes a few values at a time, which then stay in registers."""
        lanes, size = self.lanes, _CHAIN if self.is_single else self.shape.group
        for start in range(0, self.shape.group, size):
            elements = range(start, start + size)
            values = lanes.fixed(*[self.matrix.read(lanes, self.steps, [first + at])[0].to(F64) for at in elements])
            self.sizes.update(_inner(values, values).__add__)
            with self.each_vector() as vector:
                group, (total, _) = place + vector * self.group.size, self.totals(vector)
                factors = [lanes.repeated(group + 8 * at, F64) for at in elements]
                lanes.store([total], [lanes.at(total, F64) + _inner(values, factors)])

    def finish(self, y: Word, height: Word, z: Word, length: Word) -> None:
        """Add each vector's totals over `length` elements to the states, with a bound on their errors.

        By Cauchy and Schwarz, the terms' sizes add up to at most the root of the product of two sums of squares.
        """
        lanes, shape = self.lanes, self.shape
        in_group = len(shape.largest) + shape.has_offset if shape.digits else shape.group // _CHAIN
        roundings = splat(self.builder, (length // shape.group * in_group + 2 * _CHAIN).value, lanes.count)
        relative_error, sizes, grain = lanes.fixed(
            lanes.of(roundings, I64).to(I32).to(F64) * ROUNDING,
            self.sizes.get().view(F32).to(F64) if shape.digits else self.sizes.get(),
            (self.grain.get() + 1).view(F32).to(F64),
        )
        with self.each_vector() as vector:
            total, squares = (lanes.at(each, F64) for each in self.totals(vector))
            own_squares, missed, own_grain = (
                lanes.repeated(self.norms[vector].field_address(name), F64) for name in Norms._fields
            )
            error = ((squares if shape.digits else sizes) * own_squares).sqrt() * relative_error
            if shape.digits:  # Every term is a multiple of both grains, and so is the error. A smaller one is none.
                is_exact = error < grain * (own_grain.view(U64) + 1).view(F64)
                error = is_exact.select(0, error) + sizes * missed
            self.add_to_states(lanes.fixed(total, error), y, height, z + vector, self.totals(vector))

    def add_to_states(self, new: Sequence[Vec], y: Word, height: Word, z: Word, spare: Sequence[Word]) -> None:
        lanes, starts = self.lanes, [each.start + y * each.y + z * each.z for each in self.states]
        with self.either(height.equal(lanes.count) & self.states[0].y.equal(8)) as (together, singly):
            with together:
                lanes.store(starts, dots.combined([lanes.at(each, F64) for each in starts], new))
            with singly:
                lanes.store(spare, new)
                with self.range(0, height) as row:
                    places = [start + row * each.y for start, each in zip(starts, self.states, strict=True)]
                    old, own = (
                        [lanes.repeated(each, F64) for each in both]
                        for both in (places, [each + 8 * row for each in spare])
                    )
                    for place, value in zip(places, lanes.fixed(*dots.combined(old, own)), strict=True):
                        lanes.store_first(place, value)


def _inner(a: Sequence[Vec], b: Sequence[Vec]) -> Vec:
    """In several chains, so that no step waits long for the one before."""
    count = len(a) // _CHAIN
    chains = list(map(Vec.__mul__, a[:count], b))
    for at in range(count, len(a)):
        chains[at % count] = a[at].roughly(b[at], chains[at % count])
    return functools.reduce(Vec.__add__, chains)
