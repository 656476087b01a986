"""The block of a pass that packs. It takes a *bundle* of short blocks at a time, which stays in the first-level cache.

Work on members has vectors along a block. Work on a whole block, such as finding its scale, has a lane for each block
of the bundle. A fold leads from the one to the other, in an order that is the same on every CPU.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from llvmlite import ir

from fastk.ir.lane import BOOL, U8, Lane
from fastk.ir.packing import BitField
from fastk.ir.program import Structure
from fastk.jit import arranging
from fastk.jit.arranging import State
from fastk.jit.code import BYTE, INT, Code, Value, Word, WordLike
from fastk.jit.emitter import TargetLowering
from fastk.jit.lowering import Lowering
from fastk.jit.shuffles import joined, pieces, resized, shuffle, splat, vector_type
from fastk.jit.target import TARGET

#: The most members in one vector of a fold, which decides its order, and in one that is packed.
_FOLDED_RUN, _PACKED_RUN = 16, 32
#: A fold is unrolled up to so many steps, and a bundle is wide up to so many for each block.
_MOST_UNROLLED, _MOST_IN_WIDE_BUNDLES = 200, 100
_BUNDLE_MEMBERS = 2048
_LEAST_AHEAD = 8192
_LANES = TARGET.vector_bytes // 4

#: Gives the members from a place on, in each of a few blocks, end to end.
Computer = Callable[[Sequence[Word], WordLike], State]


def build(structure: Structure) -> Code:
    code = Code("block", 5)
    pointers, strides, columns, rows, context = code.arguments
    count, bundle = len(structure.pointer_lanes), _Bundle(structure, code, context)
    starts, steps = [pointers[at] for at in range(count)], [strides[at] for at in range(2 * count)]
    with code.range(0, rows) as y, code.range(0, columns, bundle.width) as x:
        firsts = [start + x * steps[at] + y * steps[count + at] for at, start in enumerate(starts)]
        bundle.emit(firsts, steps, (columns - x).min(bundle.width))
    code.leave(0)
    return code


def _member_counts(structure: Structure) -> list[int]:
    sizes: list[int] = []
    for step in structure.steps:
        size = step.attribute[0] if step.op == "members" else max([sizes[at] for at in step.args], default=1)
        sizes.append(size // step.attribute[1] if step.op == "folded" else size)
    return sizes


class _Bundle:
    """Steps with several members are computed anew in each loop, unless a loop over more members needs them."""

    def __init__(self, structure: Structure, code: Code, context: Word) -> None:
        self.structure, self.steps, self.sizes = structure, structure.steps, _member_counts(structure)
        self.code, self.builder, self.context = code, code.builder, context
        #: The blocks in a bundle. More registers of them hide the wait for their scales, unless that is long work.
        fitting = min(1 << max(_BUNDLE_MEMBERS // max(self.sizes), _LANES).bit_length() - 1, 4 * _LANES)
        self.width = fitting if self.sizes.count(1) <= _MOST_IN_WIDE_BUNDLES else _LANES
        self.blocks = TargetLowering(code, self.width, context)
        for step in self.steps:
            if step.op == "lookup":
                self.blocks.load_table(step)
        self._entry = self.builder.block
        #: The vector of each known step that has one member, and the buffer of each step that loops can read.
        self.single: dict[int, Value] = {}
        self.kept: dict[int, Word] = {}

    def emit(self, firsts: Sequence[Word], strides: Sequence[Word], count: Word) -> None:
        """For `count` blocks, where each pointer starts at `firsts`."""
        self.firsts, self.strides, self.count = firsts, strides, count
        for pointer, result in enumerate(self.structure.results, self.structure.load_count):
            step = self.steps[result]
            self._prepare(step.args)
            if step.op == "packed":
                self._write(result, pointer)
            else:
                with self.builder.if_then(self.blocks.any(self.single[step.args[0]]), likely=False):
                    firsts[pointer].store(BYTE(1))

    def _lowering(self, count: int) -> Lowering:
        lowering = TargetLowering(self.code, count, self.context)
        lowering.tables = self.blocks.tables
        return lowering

    def _address(self, pointer: int, block: Word) -> Word:
        return self.firsts[pointer] + block * self.strides[pointer]

    def _each(self, count: WordLike, body: Callable[[Word], None]) -> None:
        with self.code.range(0, count) as index:
            body(index & 0xFFFF)  # The mask spares signed divisions.

    def _buffer(self, size: int) -> Word:
        """Zeros at first, since the last bundle leaves some blocks idle."""
        buffer = self.code.buffer(size)
        with self.builder.goto_block(self._entry):
            self.code.intrinsic(
                "memset.p0.i64", ir.VoidType(), buffer.pointer(), BYTE(0), self.code.raw(size), ir.IntType(1)(0)
            )
        return buffer

    def _stored_lane(self, index: int) -> Lane:
        return U8 if self.steps[index].lane == BOOL else self.steps[index].lane

    def _store(self, index: int, place: WordLike, value: Value) -> None:
        lane = self._stored_lane(index)
        if index not in self.kept:
            self.kept[index] = self._buffer(self.width * self.sizes[index] * lane.itemsize)
        if self.steps[index].lane == BOOL:
            value = self.builder.zext(value, vector_type(U8, value.type.count))
        self.kept[index].store(value, place * lane.itemsize)

    def _load(self, index: int, place: WordLike, count: int) -> Value:
        lane = self._stored_lane(index)
        value = self.kept[index].load(vector_type(lane, count), place * lane.itemsize)
        return self.builder.trunc(value, vector_type(BOOL, count)) if self.steps[index].lane == BOOL else value

    def _read(self, index: int, block: Word, place: WordLike, count: int) -> Value:
        step, values = self.steps[index], dict[int, Value]()
        if step.op == "places":
            first = splat(self.builder, self.builder.trunc(self.code.raw(place), INT), count)
            return self.builder.add(first, ir.Constant(first.type, list(range(count))))
        decoding, address = step.attribute[1], self._address(self.steps[step.args[0]].attribute, block)
        lane = decoding.pointer_lanes[0]
        stored = address.load(vector_type(lane, count), place * lane.itemsize)
        self._lowering(count).evaluate(decoding, range(len(decoding.steps)), values, lambda *_: stored)
        return values[decoding.results[0]]

    def _prepare(self, wanted: Iterable[int]) -> None:
        """Emit the folds behind `wanted`, and the steps that have one member."""
        for index in self.structure.needed(list(wanted), self.single.keys() | self.kept.keys()):
            step = self.steps[index]
            if index in self.single or index in self.kept or step.op == "load":
                continue
            if step.op == "folded":
                self._fold(index)
            elif step.op == "or_estimate":
                self._settle(index)
            elif self.sizes[index] == 1 and step.op == "members":
                self._each(self.count, lambda at: self._store(index, at, self._read(index, at, 0, 1)))  # noqa: B023
                self.single[index] = self._load(index, 0, self.width)
            elif self.sizes[index] == 1:
                self.blocks.evaluate(self.structure, [index], self.single, _no_load)

    def _settle(self, index: int) -> None:
        """An estimate for each block spares whole folds, where no block of the bundle is in doubt."""
        exact, estimate, doubt = self.steps[index].args
        if self.sizes[index] > 1:
            return self._prepare([exact])
        result, known = self.code.slot(self.single[estimate].type), (dict(self.single), dict(self.kept))
        self.builder.store(self.single[estimate], result)
        with self.builder.if_then(self.blocks.any(self.single[doubt]), likely=False):
            self._prepare([exact])
            self.builder.store(self.single[exact], result)
        self.single, self.kept = known
        self.single[index] = self.builder.load(result)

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

    def _computer(self, wanted: Sequence[int], size: int, most: int) -> tuple[Computer, int]:
        """A function that gives a run of members of `wanted`, and a run's length."""
        inputs = self._inputs(wanted, size)[0]
        coarser = [index for index in inputs if self.sizes[index] < size and self.steps[index].op != "constant"]
        self._keep(coarser)
        run = math.gcd(most, size, *[size // self.sizes[index] for index in coarser])
        needed = self.structure.needed(wanted, inputs)

        def given(index: int, block: Word, place: WordLike) -> Value:
            if index not in self.kept:
                return self._read(index, block, place, run)
            own = self.sizes[index]
            value = self._load(index, block * own + place // (size // own), run if own == size else 1)
            return resized(self.builder, value, run)

        def compute(blocks: Sequence[Word], place: WordLike) -> State:
            constants = [index for index in inputs if self.steps[index].op == "constant"]
            values = {
                index: joined(self.builder, [given(index, block, place) for block in blocks])
                for index in inputs
                if index not in constants
            }
            self._lowering(run * len(blocks)).evaluate(self.structure, constants + needed, values, _no_load)
            return [values[index] for index in wanted]

        return compute, run

    def _keep(self, wanted: Sequence[int]) -> None:
        """Fill the buffers of `wanted`, and of the steps on their way that others will use."""
        for index in wanted:
            if index in self.single and index not in self.kept:
                self._store(index, 0, self.single[index])
        for size in sorted({self.sizes[index] for index in wanted}):
            if missing := {index for index in wanted if self.sizes[index] == size and index not in self.kept}:
                between = set(self._inputs(missing, size)[1]) if size < max(self.sizes) else set()
                used = {each for at, step in enumerate(self.steps) if at not in between for each in step.args}
                self._fill(sorted(missing | between & used), size)

    def _fill(self, wanted: Sequence[int], size: int) -> None:
        compute, run = self._computer(wanted, size, _PACKED_RUN if size == max(self.sizes) else _LANES)

        def body(turn: Word) -> None:
            values = compute([turn // (size // run)], turn % (size // run) * run)
            self._fetch(turn // (size // run), turn % (size // run) * run, run * (size == max(self.sizes)))
            for index, value in zip(wanted, values, strict=True):
                self._store(index, turn * run, value)

        self._each(self.count * (size // run), body)

    def _fetch(self, block: Word, place: WordLike, count: int) -> None:
        """Those members of a later bundle, if the blocks lie end to end."""
        step = next(each for each in self.steps if each.op == "members")
        size, itemsize = step.attribute[0], step.attribute[1].pointer_lanes[0].itemsize
        ahead = max(self.width * size * itemsize, _LEAST_AHEAD)
        self._address(self.steps[step.args[0]].attribute, block).prefetch(place * itemsize + ahead, count * itemsize)

    def _combined(self, index: int, a: State, b: State) -> State:
        step = self.steps[index]
        lanes, combine = [self.steps[each].lane for each in step.args], step.attribute[0].combine
        lowering = self._lowering(a[0].type.count)
        return lowering.expand_all(lambda *both: combine(both[: len(a)], both[len(a) :]), lanes * 2, [*a, *b])

    def _fold(self, index: int) -> None:
        """Each group of members becomes one vector, and then a register of those becomes one with a lane for each."""
        builder, step, groups = self.builder, self.steps[index], self.sizes[index]
        count, lanes, combine = (
            step.attribute[1],
            [self.steps[each].lane for each in step.args],
            partial(self._combined, index),
        )
        compute, run = self._computer(step.args, groups * count, math.gcd(count, _FOLDED_RUN))
        width, turns = min(run, _LANES), count // run
        buffers = [self._buffer(self.width * groups * width * lane.itemsize) for lane in lanes]
        is_unrolled = turns * len(self._inputs(step.args, groups * count)[1]) <= _MOST_UNROLLED

        def narrowed(state: State) -> State:
            """Integers may meet in any order, and CPUs add neighbouring products of them in one instruction."""
            while (length := state[0].type.count) > width:
                are_products = all(self.steps[each].op == "mul_wide" for each in step.args)
                halves = (
                    (range(0, length, 2), range(1, length, 2))
                    if are_products
                    else (range(length // 2), range(length // 2, length))
                )
                state = combine(*[[shuffle(builder, each, None, half) for each in state] for half in halves])
            return state

        def fold(group: Word) -> None:
            def members(turn: WordLike) -> State:
                state = compute([group // groups], group % groups * count + turn * run)
                return state if any(lane.is_float for lane in lanes) else narrowed(state)

            state = members(0)
            if is_unrolled:
                for turn in range(1, turns):
                    state = combine(state, members(turn))
            else:
                slots = [self.code.slot(each.type) for each in state]
                list(map(builder.store, state, slots))
                with self.code.range(1, turns) as later:
                    list(map(builder.store, combine(list(map(builder.load, slots)), members(later)), slots))
                state = list(map(builder.load, slots))
            for buffer, lane, value in zip(buffers, lanes, narrowed(state), strict=True):
                buffer.store(value, group * (width * lane.itemsize))

        self._each(self.count * groups, fold)
        states = {at: each.attribute for at, each in enumerate(self.steps) if each.args == (index,)}

        def finish(turn: Word) -> None:
            parts: list[State] = [
                [
                    buffer.load(vector_type(lane, _LANES), (turn * width + at) * (_LANES * lane.itemsize))
                    for buffer, lane in zip(buffers, lanes, strict=True)
                ]
                for at in range(width)
            ]
            state = arranging.folded(builder, combine, parts, width)
            for at, place in states.items():
                self._store(at, turn * _LANES, state[place])

        self._each(self.width * groups // _LANES, finish)
        if groups == 1:
            self.single |= {at: self._load(at, 0, self.width) for at in states}

    def _write(self, index: int, pointer: int) -> None:
        """Codes go from registers to their place, where a run of them fills bytes of its own."""
        (size, numbers), values = self.steps[index].attribute, self.steps[index].args
        first, *others = values
        compute, run = self._computer([first], size, _PACKED_RUN) if self.sizes[first] == size else (None, 0)
        bits, is_dense = numbers[0][0].bits, numbers == ((BitField.dense(numbers[0][0].bits),),)
        if not (run == size or (is_dense and run and run * bits % 8 == 0)):
            compute, run = None, size
        self._keep(others if compute else values)

        # Short blocks go several at a time, so that their bytes fill a register. The last one may be written again.
        runs, together = size // run, _PACKED_RUN // run if compute and run == size > 2 else 1

        def body(turn: Word) -> None:
            blocks = (
                [(turn * together + at).min(self.count - 1) for at in range(together)]
                if together > 1
                else [turn // runs]
            )
            computed = pieces(self.builder, compute(blocks, turn % runs * run)[0], run) if compute else [None]
            for block, codes in zip(blocks, computed, strict=True):
                vectors = [
                    self._load(at, block * self.sizes[at], self.sizes[at]) for at in (others if compute else values)
                ]
                if compute:
                    vectors.insert(0, codes)
                    self._fetch(block, turn % runs * run, run)
                for offset, data in arranging.arranged(self.builder, run, numbers, vectors):
                    self._address(pointer, block).store(data, turn % runs * (run * bits // 8) + offset)

        self._each((self.count * runs).divided_up(together), body)


def _no_load(index: int, lane: Lane) -> Value:
    raise AssertionError("a pass that packs reads only members")
