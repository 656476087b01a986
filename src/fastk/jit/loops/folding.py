"""`Folding`: one reducer's arithmetic on vectors of any length."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fastk.ir.lane import I16, I32, U8, Lane
from fastk.ir.reducer import Combine, Reducer
from fastk.ir.vec import Vec
from fastk.jit.codegen.code import Code, Value, Word
from fastk.jit.codegen.emitter import TargetLowering
from fastk.jit.codegen.shuffles import filled, joined, pieces, vector_type
from fastk.jit.codegen.target import TARGET
from fastk.jit.codegen.x86 import MULTIPLY_PAIRS

#: A vector for each member of a state.
Vectors: TypeAlias = Sequence[Value]

_SUM_BYTES = {16: "sse2.psad.bw", 32: "avx2.psad.bw", 64: "avx512.psad.bw.512"}


class Folding:
    """Elements are `started` into running states, which are `combined`, and at last `merged` into a row's."""

    def __init__(self, code: Code, context: Word, reducer: Reducer, lanes: Sequence[Lane]) -> None:
        self.code, self.context, self.reducer, self.element_lanes = code, context, reducer, lanes
        self._running = reducer.batch or reducer
        self._is_short = bool(reducer.batch and reducer.batch.adds_short_integers)
        self.lanes = [I32] if self._is_short else lanes
        self.row_lanes = reducer.state_lanes(lanes)

    def _applied(
        self, function: Callable[[Sequence[Vec]], Sequence[Vec]], lanes: Sequence[Lane], values: Vectors
    ) -> Vectors:
        lowering = TargetLowering(self.code, values[0].type.count, self.context)
        return lowering.expand_all(lambda *members: function(members), lanes, values)

    def _paired(self, combine: Combine, lanes: Sequence[Lane], a: Vectors, b: Vectors) -> Vectors:
        return self._applied(lambda both: combine(both[: len(a)], both[len(a) :]), [*lanes, *lanes], [*a, *b])

    def idle(self, count: int) -> Vectors:
        """Elements that change nothing."""
        lanes = self.element_lanes
        return list(map(filled, [vector_type(lane, count) for lane in lanes], self._running.identity(lanes)))

    def started(self, elements: Vectors, *, are_one_row: bool = False) -> Vectors:
        """Elements of one row may come back in fewer lanes."""
        if not self._is_short:
            return elements
        if are_one_row and (sums := self._neighbours_added(elements)):
            return [sums]
        return self._applied(lambda x: [x[0].mul_wide(x[1]) if x[1:] else x[0].to(I32)], self.element_lanes, elements)

    def _neighbours_added(self, elements: Vectors) -> Value:
        builder, lane, (first, *others) = self.code.builder, self.element_lanes[0], elements
        size = min(first.type.count * (1 if lane == U8 else 2), TARGET.vector_bytes)
        if not TARGET.is_x86 or size < 16:
            return None
        words = vector_type(I32, size // 4)
        if lane == U8:
            name, wide = f"x86.{_SUM_BYTES[size]}", vector_type(Lane("u", 64), size // 8)
            parts = [
                self.code.intrinsic(name, wide, each, filled(each.type, 0)) for each in pieces(builder, first, size)
            ]
            return joined(builder, [builder.bitcast(each, words) for each in parts])
        if not lane.signed:
            pairs = builder.bitcast(first, vector_type(I32, first.type.count // 2))
            return builder.add(
                builder.and_(pairs, filled(pairs.type, 0xFFFF)), builder.lshr(pairs, filled(pairs.type, 16))
            )
        first = builder.sext(first, vector_type(I16, first.type.count))
        factors = [pieces(builder, each, size // 2) for each in (first, *(others or [filled(first.type, 1)]))]
        name = f"x86.{MULTIPLY_PAIRS[size]}"
        return joined(builder, [self.code.intrinsic(name, words, *pair) for pair in zip(*factors, strict=True)])

    def combined(self, a: Vectors, b: Vectors) -> Vectors:
        return self._paired(self._running.combine, self.lanes, a, b)

    def of_all(self, states: Sequence[Vectors]) -> Vectors:
        """A power of two of states, combined in pairs so that no step waits long for another."""
        while len(states) > 1:
            states = list(map(self.combined, states[::2], states[1::2]))
        return states[0]

    def in_one_lane(self, state: Vectors) -> Vectors:
        while half := state[0].type.count // 2:
            state = self.combined(*zip(*[pieces(self.code.builder, each, half) for each in state], strict=True))
        return state

    def merged(self, row_state: Vectors, state: Vectors) -> Vectors:
        if self.reducer.batch:
            state = self._applied(self.reducer.batch.widen, self.lanes, state)
        return self._paired(self.reducer.combine, self.row_lanes, row_state, state)
