"""`Bundle`: the values of a few short blocks, in buffers that stay in the cache, and the loops that fill those."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from llvmlite import ir

from fastk.ir.lane import BOOL, U8, Lane
from fastk.ir.program import Structure
from fastk.jit.codegen.code import BYTE, INT, Code, Value, Word, WordLike
from fastk.jit.codegen.emitter import TargetLowering
from fastk.jit.codegen.lowering import Lowering
from fastk.jit.codegen.shuffles import joined, resized, splat, vector_type
from fastk.jit.codegen.target import TARGET

#: The 32-bit lanes of a register, and the members whose codes fill one with AVX2.
LANES, LONGEST_RUN = TARGET.vector_bytes // 4, 32
#: A bundle of more registers hides the wait for its scales, unless those take more than so many steps.
_MOST_STEPS_IN_WIDE_BUNDLES, _MEMBERS_IN_BUNDLE, _MOST_BLOCKS = 100, 2048, min(4 * LANES, 32)
_LEAST_AHEAD = 8192


class Members(NamedTuple):
    """`compute(blocks, place)` gives a vector for each wanted step: `run` members of each block, from `place` on."""

    compute: Callable[[Sequence[Word], WordLike], list[Value]]
    run: int
    steps: int


def _member_counts(structure: Structure) -> list[int]:
    sizes: list[int] = []
    for step in structure.steps:
        size = step.attribute[0] if step.op == "members" else max([sizes[at] for at in step.args], default=1)
        sizes.append(
            size // (step.attribute[1] if step.op == "folded" else step.attribute if step.op == "summed" else 1)
        )
    return sizes


def _uniform_steps(structure: Structure) -> set[int]:
    """The steps that are the same for all blocks. Each loop computes them for itself."""
    found: set[int] = set()
    for index, step in enumerate(structure.steps):
        if step.op == "entry" or (step.op != "load" and found.issuperset(step.args)):
            found.add(index)
    return found | {structure.steps[index].args[0] for index in found if structure.steps[index].op == "entry"}


def _scopes(structure: Structure) -> dict[int, frozenset[int]]:
    """For each step between "in_turn" and "settled", the variables of the loops in which it must be computed."""
    scopes: dict[int, frozenset[int]] = {}
    for index, step in enumerate(structure.steps):
        inner = [scopes[at] for at in step.args if at in scopes]
        scope = frozenset().union(*inner)
        if step.op in ("in_turn", "carried"):
            scopes[index] = scope | {index}
        elif step.op == "summed":
            scopes[index] = frozenset([at for at in scope if structure.steps[at].op != "in_turn"])
        elif inner and step.op != "settled":
            scopes[index] = scope.difference(step.args) if step.op == "repeated" else scope
    return scopes


class Bundle:
    """A step with several members is computed anew in each loop, unless a loop over more members needs it."""

    def __init__(self, structure: Structure, code: Code, context: Word) -> None:
        self.structure, self.steps, self.sizes = structure, structure.steps, _member_counts(structure)
        self.code, self.builder, self.context, self.entry = code, code.builder, context, code.builder.block
        self.uniform, self.scopes = _uniform_steps(structure), _scopes(structure)
        fitting = 1 << max(_MEMBERS_IN_BUNDLE // max(self.sizes), LANES).bit_length() - 1
        is_light = bool(self.scopes) or self.sizes.count(1) <= _MOST_STEPS_IN_WIDE_BUNDLES
        #: The most blocks that it has, and the lowering with a lane for each.
        self.width = min(fitting, _MOST_BLOCKS) if is_light else LANES
        self.blocks = TargetLowering(code, self.width, context)
        for step in self.steps:
            if step.op == "lookup":
                self.blocks.load_table(step)
        #: The vector of each known step that has one member, and the buffer of each step that loops can read.
        self.single: dict[int, Value] = {}
        self.kept: dict[int, Word] = {}
        self._scratch: dict[tuple[int, int], Word] = {}

    def start(self, firsts: Sequence[Word], strides: Sequence[Word], count: Word) -> None:
        """It has `count` blocks, of which the first is at `firsts` for each pointer."""
        self._firsts, self._strides, self.count = firsts, strides, count

    def address(self, pointer: int, block: WordLike) -> Word:
        return self._firsts[pointer] + self._strides[pointer] * block

    def loader(self, count: int) -> Callable[[int, Lane], Value]:
        """What a lowering of `count` lanes needs for a load, which here is always an address."""
        return lambda pointer, _: splat(self.builder, self._firsts[pointer].value, count)

    def states_of(self, index: int) -> list[tuple[int, int]]:
        """The steps that take one of the results of step `index`, and that result's place."""
        return [(at, each.attribute) for at, each in enumerate(self.steps) if each.args == (index,)]

    def lowering(self, count: int) -> Lowering:
        lowering = TargetLowering(self.code, count, self.context)
        lowering.tables = self.blocks.tables
        return lowering

    def each(self, count: WordLike, body: Callable[[Word], None]) -> None:
        with self.code.range(0, count) as index:
            body(index & 0xFFFF)  # The mask spares signed divisions.

    def buffer(self, size: int) -> Word:
        """Zeros at first, since idle lanes are computed too, and leftovers could be subnormal floats."""
        buffer = self.code.buffer(size)
        with self.builder.goto_block(self.entry):
            arguments = buffer.pointer(), BYTE(0), self.code.raw(size), ir.IntType(1)(0)
            self.code.intrinsic("memset.p0.i64", ir.VoidType(), *arguments)
        return buffer

    def scratch(self, number: int, size: int) -> Word:
        """A buffer that steps take turns to use, to keep the stack small."""
        if (number, size) not in self._scratch:
            self._scratch[number, size] = self.buffer(size)
        return self._scratch[number, size]

    def _stored_lane(self, index: int) -> Lane:
        return U8 if self.steps[index].lane == BOOL else self.steps[index].lane

    def store(self, index: int, place: WordLike, value: Value) -> None:
        """`place` counts a step's members on from block to block."""
        lane = self._stored_lane(index)
        if index not in self.kept:
            self.kept[index] = self.buffer(self.width * self.sizes[index] * lane.itemsize)
        if self.steps[index].lane == BOOL:
            value = self.builder.zext(value, vector_type(U8, value.type.count))
        self.kept[index].store(value, place * lane.itemsize)

    def load(self, index: int, place: WordLike, count: int) -> Value:
        lane = self._stored_lane(index)
        value = self.kept[index].load(vector_type(lane, count), place * lane.itemsize)
        return self.builder.trunc(value, vector_type(BOOL, count)) if self.steps[index].lane == BOOL else value

    def read(self, index: int, block: Word, place: WordLike, count: int) -> Value:
        """`count` lanes of a step that is "members" or "places"."""
        step, values = self.steps[index], dict[int, Value]()
        if step.op == "places":
            first = splat(self.builder, self.builder.trunc(self.code.raw(place), INT), count)
            return self.builder.add(first, ir.Constant(first.type, list(range(count))))
        decoding, address = step.attribute[1], self.address(self.steps[step.args[0]].attribute, block)
        lane = decoding.pointer_lanes[0]
        stored = address.load(vector_type(lane, count), place * lane.itemsize)
        self.lowering(count).evaluate(decoding, range(len(decoding.steps)), values, lambda *_: stored)
        return values[decoding.results[0]]

    def prefetch(self, block: Word, place: WordLike, count: int) -> None:
        """Those members of a later bundle, if the blocks lie end to end."""
        step = next(each for each in self.steps if each.op == "members")
        size, itemsize = step.attribute[0], step.attribute[1].pointer_lanes[0].itemsize
        ahead = max(self.width * size * itemsize, _LEAST_AHEAD)
        self.address(self.steps[step.args[0]].attribute, block).prefetch(place * itemsize + ahead, count * itemsize)

    def _inputs(self, wanted: Iterable[int], size: int) -> tuple[list[int], list[int]]:
        """What `wanted` start from in a loop over `size` members, and the steps between."""
        pending, inputs, between = list(dict.fromkeys(wanted)), [], []
        for index in pending:
            if index in self.kept or self.sizes[index] < size or self.steps[index].op in ("members", "places"):
                inputs.append(index)
            else:
                between.append(index)
                pending += [each for each in dict.fromkeys(self.steps[index].args) if each not in pending]
        return inputs, between

    def members(self, wanted: Sequence[int], size: int, longest: int) -> Members:
        """A run is at most `longest`, and shares one member of each step that has fewer than `size`."""
        inputs = self._inputs(wanted, size)[0]
        constants = [index for index in inputs if index in self.uniform]
        coarser = [index for index in inputs if self.sizes[index] < size and index not in constants]
        self.keep(coarser)
        run = math.gcd(longest, size, *[size // self.sizes[index] for index in coarser])
        needed = self.structure.needed(wanted, set(inputs).difference(constants))

        def given(index: int, block: Word, place: WordLike) -> Value:
            if index not in self.kept:
                return self.read(index, block, place, run)
            own = self.sizes[index]
            value = self.load(index, block * own + place // (size // own), run if own == size else 1)
            return resized(self.builder, value, run)

        def compute(blocks: Sequence[Word], place: WordLike) -> list[Value]:
            values = {
                index: joined(self.builder, [given(index, block, place) for block in blocks])
                for index in inputs
                if index not in constants
            }
            count = run * len(blocks)
            self.lowering(count).evaluate(self.structure, needed, values, self.loader(count))
            return [values[index] for index in wanted]

        return Members(compute, run, len(needed))

    def keep(self, wanted: Sequence[int]) -> None:
        """Fill the buffers of `wanted`, and of the steps on their way that others will use."""
        for index in wanted:
            if index in self.single and index not in self.kept:
                self.store(index, 0, self.single[index])
        for size in sorted({self.sizes[index] for index in wanted}):
            if missing := {index for index in wanted if self.sizes[index] == size and index not in self.kept}:
                between = set(self._inputs(missing, size)[1]) if size < max(self.sizes) else set()
                used = {each for at, step in enumerate(self.steps) if at not in between for each in step.args}
                self._fill(sorted(missing | between & used), size)

    def _fill(self, wanted: Sequence[int], size: int) -> None:
        are_elements = size == max(self.sizes)
        compute, run, _ = self.members(wanted, size, LONGEST_RUN if are_elements else LANES)

        def body(turn: Word) -> None:
            block, place = turn // (size // run), turn % (size // run) * run
            self.prefetch(block, place, run * are_elements)
            for index, value in zip(wanted, compute([block], place), strict=True):
                self.store(index, turn * run, value)

        self.each(self.count * (size // run), body)
