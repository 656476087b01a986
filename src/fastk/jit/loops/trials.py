"""The part of a pass that packs in which scales are tried. It has a lane for each group of members that share one.

The members are transposed once. After that a sum over a group needs no shuffles, and trials are a loop, so their number
does not add to the code.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from llvmlite import ir

from fastk.ir.lane import F32
from fastk.jit.codegen.code import Value, Word, WordLike
from fastk.jit.codegen.shuffles import filled, shuffle, splat, vector_type
from fastk.jit.loops.bundle import LANES, LONGEST_RUN, Bundle
from fastk.jit.loops.fold import Slots

#: Up to this size, two registers of groups hide each other's latency, and still fit the first-level cache.
_LONGEST_PAIRED = 64
_UNROLLED_STEPS = 64

Values = dict[int, Value]


class Trials:
    """Emits the step `index`, which is "settled", into the buffers of its states."""

    def __init__(self, bundle: Bundle, index: int) -> None:
        self.bundle, self.steps, self.builder, self.index = bundle, bundle.steps, bundle.builder, index
        outside = {at for at in range(index) if at not in bundle.scopes and at not in bundle.uniform}
        inside = bundle.structure.needed(self.steps[index].args, outside)
        self.members = [at for at in inside if self.steps[at].op == "in_turn"]
        arguments = {each for at in inside if at not in self.members for each in self.steps[at].args}
        #: The steps outside that have a value for each group, or for several together.
        self.shared = sorted(arguments & outside)
        self.size, self.groups = self.steps[self.members[0]].attribute, bundle.sizes[index]
        self.width = 2 * LANES if self.size <= _LONGEST_PAIRED and bundle.width * self.groups > LANES else LANES
        self.lowering = bundle.lowering(self.width)
        size = 4 * (self.size + 1) * self.width  # The spare row takes what lies beyond the last member.
        self.transposed = {at: bundle.scratch(place, size) for place, at in enumerate(self.members, 1)}

    def emit(self) -> None:
        bundle, results = self.bundle, self.steps[self.index].args
        bundle.keep(self.shared)
        computes = [self._transposer(at) for at in self.members]

        def of_lanes(turn: Word) -> None:
            for transpose in computes:
                bundle.each(self.width // LANES, lambda half: transpose(turn * self.width, half))  # noqa: B023
            known = {at: self._shared(at, turn * self.width) for at in self.shared}
            found = self._evaluated(results, known, frozenset())
            for at, place in bundle.states_of(self.index):
                bundle.store(at, turn * self.width, found[place])

        bundle.each((bundle.count * self.groups).divided_up(self.width), of_lanes)

    def _transposer(self, index: int) -> Callable[[Word, Word], None]:
        """A function that puts the members of `LANES` groups into their half of the step's buffer."""
        bundle, size, groups = self.bundle, self.size, self.groups
        compute, run, _ = bundle.members(self.steps[index].args, groups * size, math.gcd(size, LONGEST_RUN))
        rows = bundle.scratch(0, 4 * LANES * (size + 1))  # The last square may reach past the last group.

        def transpose(first: Word, half: Word) -> None:
            def put(turn: Word) -> None:
                group, place = first + half * LANES + turn // (size // run), turn % (size // run) * run
                rows.store(compute([group // groups], group % groups * size + place)[0], turn * (4 * run))

            def square(turn: Word) -> None:
                type, start = vector_type(F32, LANES), turn * LANES
                columns = _turned(self.builder, [rows.load(type, (start + at * size) * 4) for at in range(LANES)])
                for at, column in enumerate(columns[:size]):
                    place = (start + at).min(size) if size % LANES else start + at
                    self.transposed[index].store(column, (place * self.width + half * LANES) * 4)

            bundle.each((bundle.count * groups - first - half * LANES).min(LANES) * (size // run), put)
            bundle.each(-(-size // LANES), square)

        return transpose

    def _shared(self, index: int, first: Word) -> Value:
        """A lane for each group from `first` on."""
        repeats = self.groups // self.bundle.sizes[index]
        if self.width % repeats and repeats % self.width:
            raise AssertionError("groups that share a value must not straddle registers")
        value = self.bundle.load(index, first // repeats, -(-self.width // repeats))
        return shuffle(self.builder, value, None, [lane // repeats for lane in range(self.width)])

    def _evaluated(self, wanted: Sequence[int], known: Values, scope: frozenset[int]) -> list[Value]:
        """Emit the steps behind `wanted` that vary only with the loops of `scope`, and add them to `known`."""
        bundle = self.bundle
        for index in bundle.structure.needed(wanted, {*known, *self.members}):
            op = self.steps[index].op
            if index in known or not bundle.scopes.get(index, scope) <= scope:
                continue
            if op in ("summed", "repeated"):
                states = (self._summed if op == "summed" else self._repeated)(index, known, scope)
                known |= {at: states[place] for at, place in bundle.states_of(index)} | {index: states[0]}
            else:
                self.lowering.evaluate(bundle.structure, [index], known, bundle.loader(self.width))
        return [known[index] for index in wanted]

    def _summed(self, index: int, known: Values, scope: frozenset[int]) -> list[Value]:
        terms, type = self.steps[index].args, vector_type(F32, self.width)
        steps = len(self.bundle.structure.needed(terms, {*known, *self.members}))
        unrolled = math.gcd(self.size, 1 << max(_UNROLLED_STEPS // max(steps, 16), 1).bit_length() - 1)
        totals = Slots(self.bundle.code, [[filled(type, 0.0)] * (count := len(terms) // 2)])

        def add(member: WordLike) -> None:
            own = {at: buffer.load(type, member * (4 * self.width)) for at, buffer in self.transposed.items()}
            found = self._evaluated(terms, known | own, scope.union(self.members))
            totals.set(
                [list(map(partial(self.lowering.overloaded, "fma"), found[:count], found[count:], *totals.get()))]
            )

        with self.bundle.code.range(0, self.size, unrolled) as first:
            for at in range(unrolled):
                add(first + at)
        return list(totals.get()[0])

    def _repeated(self, index: int, known: Values, scope: frozenset[int]) -> list[Value]:
        code, arguments = self.bundle.code, self.steps[index].args
        carried, following = arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]
        columns = [at for at, step in enumerate(self.steps) if step.op == "column" and step.args[0] in carried]
        tables = {at: code.buffer(4 * len(self.steps[at].attribute)) for at in columns}
        with self.builder.goto_block(self.bundle.entry):
            for at, table in tables.items():
                numbers = self.steps[at].attribute
                table.store(ir.Constant(vector_type(F32, len(numbers)), numbers))
        state = Slots(code, [[known[self.steps[at].args[0]] for at in carried]])
        with code.range(0, self.steps[index].attribute) as trial:
            own = dict(zip(carried, state.get()[0], strict=True))
            for at, table in tables.items():
                own[at] = splat(self.builder, table.load(ir.FloatType(), trial * 4), self.width)
            state.set([self._evaluated(following, known | own, scope.union(carried))])
        return list(state.get()[0])


def _turned(builder: ir.IRBuilder, rows: Sequence[Value]) -> Sequence[Value]:
    """The columns of a square of vectors. Each round swaps one bit of the row's number with that bit of the lane's."""
    count, rows = len(rows), list(rows)
    for bit in (1 << place for place in range(count.bit_length() - 1)):
        lower = [(lane & ~bit) + count * bool(lane & bit) for lane in range(count)]
        for at in (at for at in range(count) if not at & bit):
            pair = rows[at], rows[at + bit]
            rows[at], rows[at + bit] = (shuffle(builder, *pair, [lane + side for lane in lower]) for side in (0, bit))
    return rows
