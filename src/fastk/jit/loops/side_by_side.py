"""The loop of a pass that packs. It takes a `Bundle` of a scheme's short blocks at a time.

Work on the members of a block has its vectors along that block. Work that is done once for a block, such as finding its
scale, has a lane for each block of the bundle. A fold leads from the first kind to the second, in an order that is the
same on every CPU.
"""

import math
from collections.abc import Sequence

from llvmlite import ir

from fastk.ir.lane import I32
from fastk.ir.packing import BitField
from fastk.ir.program import Structure
from fastk.jit.codegen.code import BYTE, INT, Code, Value, Word, WordLike
from fastk.jit.codegen.shuffles import pieces, shuffle, splat, vector_type
from fastk.jit.loops import arranging
from fastk.jit.loops.arranging import State
from fastk.jit.loops.bundle import LANES, LONGEST_RUN, Bundle
from fastk.jit.loops.fold import Slots
from fastk.jit.loops.trials import Trials

#: The most members in one vector of a fold. It decides the order of a sum, so no CPU may change it.
_FOLDED_RUN = 16
_MOST_UNROLLED_STEPS = 100


def build(structure: Structure) -> Code:
    code = Code("pack", 5)
    pointers, strides, columns, rows, context = code.arguments
    count, bundle = len(structure.pointer_lanes), _Packing(structure, code, context)
    starts, steps = [pointers[at] for at in range(count)], [strides[at] for at in range(2 * count)]
    # A bundle goes down the rows if those are too short to fill it.
    goes_down = (columns < 4 * bundle.width) & (columns % bundle.width > 0) & (rows >= bundle.width)
    strides_in_bundle = list(map(goes_down.select, steps[count:], steps[:count]))
    y_step, x_step = goes_down.select(bundle.width, 1), goes_down.select(1, bundle.width)
    with code.range(0, rows, y_step) as y, code.range(0, columns, x_step) as x:
        firsts = [start + x * steps[at] + y * steps[count + at] for at, start in enumerate(starts)]
        bundle.start(firsts, strides_in_bundle, goes_down.select(rows - y, columns - x).min(bundle.width))
        for pointer, result in enumerate(structure.results, structure.load_count):
            bundle.emit(result, pointer)
    code.leave(0)
    return code


class _Packing(Bundle):
    def emit(self, result: int, pointer: int) -> None:
        """Compute and store one result, which is "packed" or "flag"."""
        step = self.steps[result]
        self._prepare(step.args)
        if step.op == "packed":
            return self._write(result, pointer)
        with self.builder.if_then(self._in_any_block(step.args[0]), likely=False):
            self.address(pointer, 0).store(BYTE(1))

    def _in_any_block(self, mask: int) -> Value:
        lanes = ir.Constant(vector_type(I32, self.width), list(range(self.width)))
        count = splat(self.builder, self.builder.trunc(self.count.value, INT), self.width)
        return self.blocks.any(self.builder.and_(self.single[mask], self.builder.icmp_signed("<", lanes, count)))

    def _prepare(self, wanted: Sequence[int]) -> None:
        """Emit the folds behind `wanted`, and the steps that have one member."""
        for index in self.structure.needed(wanted, self.single.keys() | self.kept.keys()):
            op = self.steps[index].op
            is_address = op == "load" and index not in self.uniform
            if index in self.single or index in self.kept or index in self.scopes or is_address:
                continue
            if op == "folded":
                self._fold(index)
                self._load_states(index)
            elif op == "settled":
                Trials(self, index).emit()
                self._load_states(index)
            elif op == "or_estimate":
                self._settle(index)
            elif self.sizes[index] == 1 and op == "members":
                self._gather(index)
            elif self.sizes[index] == 1:
                self.blocks.evaluate(self.structure, [index], self.single, self.loader(self.width))

    def _load_states(self, index: int) -> None:
        """Results that have one member for each block go from their buffers into vectors."""
        if self.sizes[index] == 1:
            self.single |= {at: self.load(at, 0, self.width) for at, _ in self.states_of(index)}

    def _gather(self, index: int) -> None:
        """Read an operand that has one element for each block."""
        self.each(self.count, lambda block: self.store(index, block, self.read(index, block, 0, 1)))
        self.single[index] = self.load(index, 0, self.width)

    def _settle(self, index: int) -> None:
        """Emit an `or_estimate`. The folds behind its exact value run only if a block of the bundle is in doubt."""
        exact, estimate, doubt = self.steps[index].args
        if self.sizes[index] > 1:
            return self._prepare([exact])
        result, known = Slots(self.code, [[self.single[estimate]]]), (dict(self.single), dict(self.kept))
        with self.builder.if_then(self._in_any_block(doubt), likely=False):
            self._prepare([exact])
            result.set([[self.single[exact]]])
        self.single, self.kept = known
        ((self.single[index],),) = result.get()

    def _fold(self, index: int) -> None:
        """Fold twice: each group of members to one vector, and then `LANES` of those to a lane for each."""
        step, groups, (reducer, size) = self.steps[index], self.sizes[index], self.steps[index].attribute
        lanes = [self.steps[each].lane for each in step.args]
        assert all(lane.bits == 32 for lane in lanes)
        compute, run, steps = self.members(step.args, groups * size, math.gcd(size, _FOLDED_RUN))
        width, turns = min(run, LANES), size // run
        buffers = [self.scratch(-1 - at, 4 * LANES * LANES) for at in range(len(lanes))]

        def combine(a: State, b: State) -> State:
            lowering = self.lowering(a[0].type.count)
            return lowering.expand_all(lambda *two: reducer.combine(two[: len(a)], two[len(a) :]), lanes * 2, [*a, *b])

        def narrowed(state: State) -> State:
            """Fold vectors in half until they fit a register."""
            while (length := state[0].type.count) > width:
                halves = range(length // 2), range(length // 2, length)
                state = combine(*[[shuffle(self.builder, each, None, half) for each in state] for half in halves])
            return state

        def of_group(group: Word) -> State:
            def of_run(turn: WordLike) -> State:
                state = compute([group // groups], group % groups * size + turn * run)
                return state if any(lane.is_float for lane in lanes) else narrowed(state)

            total = Slots(self.code, [of_run(0)])

            def add(turn: WordLike) -> None:
                total.set([combine(total.get()[0], of_run(turn))])

            if turns * steps <= _MOST_UNROLLED_STEPS:
                list(map(add, range(1, turns)))
            elif turns > 1:
                self.each(turns - 1, lambda turn: add(turn + 1))
            return narrowed(*total.get())

        def of_register(turn: Word) -> None:
            def put(at: Word) -> None:
                for buffer, value in zip(buffers, of_group(turn * LANES + at), strict=True):
                    buffer.store(value, at * (4 * width))

            self.each((self.count * groups - turn * LANES).min(LANES), put)
            types = [(buffer, vector_type(lane, LANES)) for buffer, lane in zip(buffers, lanes, strict=True)]
            parts: list[State] = [[buffer.load(type, 4 * LANES * at) for buffer, type in types] for at in range(width)]
            state = arranging.folded(self.builder, combine, parts, width)
            for at, place in self.states_of(index):
                self.store(at, turn * LANES, state[place])

        self.each((self.count * groups).divided_up(LANES), of_register)

    def _write(self, index: int, pointer: int) -> None:
        """Emit a "packed" result.

        If a run of codes is a whole block, or fills bytes of its own, it goes straight from its register to memory.
        Otherwise all the codes are kept in a buffer first, and each block is written from there.
        """
        (size, numbers), (codes, *others) = self.steps[index].attribute, self.steps[index].args
        bits = numbers[0][0].bits
        if self.sizes[codes] == size:
            compute, run, _ = self.members([codes], size, LONGEST_RUN)
        if self.sizes[codes] < size or (run < size and (numbers != ((BitField.dense(bits),),) or run * bits % 8)):
            self.keep([codes, *others])
            return self.each(self.count, lambda block: self._put(index, pointer, block, 0, size, []))
        self.keep(others)
        # Short blocks go several at a time, so that their bytes fill a register. The last one may be written again.
        runs, together = size // run, 1 << (LONGEST_RUN // run).bit_length() - 1 if run == size > 2 else 1

        def body(turn: Word) -> None:
            blocks = [turn // runs * together + at for at in range(together)]
            blocks, place = [blocks[0], *[each.min(self.count - 1) for each in blocks[1:]]], turn % runs * run
            for block, own in zip(blocks, pieces(self.builder, compute(blocks, place)[0], run), strict=True):
                self.prefetch(block, place, run)
                self._put(index, pointer, block, turn % runs * (run * bits // 8), run, [own])

        self.each((self.count * runs).divided_up(together), body)

    def _put(self, index: int, pointer: int, block: Word, start: WordLike, size: int, known: Sequence[Value]) -> None:
        """Write `size` elements of a block from the byte `start` on. Values after the `known` ones are in buffers."""
        step = self.steps[index]
        kept = [self.load(at, block * self.sizes[at], self.sizes[at]) for at in step.args[len(known) :]]
        for offset, data in arranging.arranged(self.builder, size, step.attribute[1], [*known, *kept]):
            self.address(pointer, block).store(data, start + offset)
