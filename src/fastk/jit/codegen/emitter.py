"""`Emitter`: places each step of a program in the outermost loop that it can live in."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from itertools import compress

from fastk.ir.lane import INDEX, Lane
from fastk.ir.packing import packs, unpacks
from fastk.ir.program import Structure
from fastk.jit.codegen import interleaving
from fastk.jit.codegen.code import Code, Value, Word
from fastk.jit.codegen.lookups import Portable
from fastk.jit.codegen.neon import Neon
from fastk.jit.codegen.shuffles import resized, splat
from fastk.jit.codegen.target import TARGET
from fastk.jit.codegen.x86 import X86

TargetLowering = X86 if TARGET.is_x86 else Neon if TARGET.is_arm else Portable
_MOST_LANES = 64


class Level(IntEnum):
    """How often a value changes."""

    NEVER = 0
    EACH_ROW = 1
    EACH_ELEMENT = 2


@cache
def lane_count(structure: Structure) -> int:
    """Enough lanes to fill a register with the narrowest operand, within a few registers of the widest step."""
    if packs(structure):
        return 1  # Its loop chooses for itself, whatever the rows' length.
    if unpacks(structure):
        return TARGET.vector_bytes
    lanes = _usual_lanes(structure)
    if any(lane.is_wide for lane in lanes):
        return 2  # These are scalar code anyway, and slow to compile.
    in_register = TARGET.vector_bytes // max([lane.itemsize // lane.members for lane in lanes], default=1)
    fewest, most = _registers(len(lanes))
    filling = TARGET.vector_bytes // _narrowest_operand(structure)
    return min(max(min(filling, most * in_register), fewest * in_register, 2), _MOST_LANES)


def _usual_lanes(structure: Structure) -> list[Lane]:
    """The lanes of the steps that every vector computes. A search does not compute its elements' indices."""
    dense = [lane != INDEX or not structure.finds_first for lane in structure.pointer_lanes]
    steps = enumerate(zip(structure.steps, _levels(structure, dense), strict=True))
    return [step.lane for at, (step, level) in steps if level == Level.EACH_ELEMENT and at not in structure.fallbacks]


def _narrowest_operand(structure: Structure) -> int:
    """In bytes. A pixel counts as its channels, also where it is stored as one word."""
    stored = [structure.steps[result] for result in structure.results]
    for step in stored:
        stored += [structure.steps[argument] for argument in step.args if step.op == "join"]
    return min(lane.itemsize // lane.members for lane in (*structure.pointer_lanes, *[each.lane for each in stored]))


def _registers(step_count: int) -> tuple[int, int]:
    """The fewest and the most registers for the widest step.

    Several hide the loop's overhead in a short program, and the latency in a longer one. A long one has enough
    independent steps of its own, and would only spill.
    """
    if step_count <= 10:
        return 4 if TARGET.vector_bytes < 64 else 2, 4
    if step_count <= 40:
        return 4 if TARGET.register_count > 16 else 2, 4
    return 1, 4 if step_count < 150 else 2


def _levels(structure: Structure, dense: Sequence[int]) -> list[Level]:
    levels: list[Level] = []
    for step in structure.steps:
        if step.op == "load":
            levels.append(Level.EACH_ELEMENT if dense[step.attribute] else Level.EACH_ROW)
        else:
            levels.append(max([levels[index] for index in step.args], default=Level.NEVER))
    return levels


class Emitter:
    """Steps that do not vary along a row are computed on one lane, and spread where they are used.

    Making an emitter emits the steps that never change. `dense` tells for each load whether it advances along a row.
    """

    def __init__(
        self,
        code: Code,
        structure: Structure,
        dense: Sequence[int],
        count: int,
        context: Word,
        *,
        keeps_order: bool = False,
    ):
        self.structure, self.levels = structure, _levels(structure, dense)
        self.vectors, self._scalars = (TargetLowering(code, lanes, context) for lanes in (count, 1))
        varies = [level == Level.EACH_ELEMENT for level in self.levels]
        if not keeps_order and (widths := interleaving.widths_of(structure, varies, count)):
            usual = compress(enumerate(structure.pointer_lanes), structure.are_usual)
            in_memory = [lane for at, lane in usual if at >= len(dense) or dense[at]]
            natural_bits = max(lane.bits for lane in in_memory)
            self.vectors = interleaving.Interleaved(code, count, context, natural_bits, widths)
        self._scalars.tables = self.vectors.tables
        #: The value of each step so far, in one lane and in all.
        self._narrow: dict[int, Value] = {}
        self._wide: dict[int, Value] = {}
        #: The steps that vectors use.
        self._spread = set(structure.results).union(*[step.args for step in compress(structure.steps, varies)])
        for step in structure.steps:
            if step.op == "lookup":
                self.vectors.load_table(step)
        self._emit(Level.NEVER, lambda index, lane: None)

    def start_row(self, pointers: Sequence[Word]) -> None:
        def load(index: int, lane: Lane) -> Value:
            if lane == INDEX:
                return splat(self._scalars.builder, pointers[index].value, 1)
            return pointers[index].load(self._scalars.type_of(lane))

        self._emit(Level.EACH_ROW, load)

    def results(self, load: Callable[[int], Value]) -> list[Value]:
        """One vector of each result, given a way to load a vector from a pointer."""
        vectors, steps = self.vectors, self.structure.steps
        self._emit(Level.EACH_ELEMENT, lambda index, lane: vectors.from_memory(load(index), lane))
        return [
            vectors.to_memory(self._wide[at], steps[at].lane)
            if self.levels[at] == Level.EACH_ELEMENT
            else self._wide[at]
            for at in self.structure.results
        ]

    def _emit(self, level: Level, load: Callable[[int, Lane], Value]) -> None:
        wanted = [index for index, each in enumerate(self.levels) if each == level]
        if level == Level.EACH_ELEMENT:
            wanted = [index for index in wanted if index not in self.structure.fallbacks]
            return self.vectors.evaluate(self.structure, wanted, self._wide, load)
        # What only a doubt at this same level needs waits for that doubt.
        later = [step.args for step, each in zip(self.structure.steps, self.levels, strict=True) if each > level]
        used = set(self.structure.results).union(*later)
        needed = self.structure.needed([index for index in wanted if index in used], ())
        wanted = [index for index in needed if self.levels[index] == level]
        self._scalars.evaluate(self.structure, wanted, self._narrow, load)
        for index in filter(self._spread.__contains__, wanted):
            step = self.structure.steps[index]
            if step.op == "constant":
                self._wide[index] = self.vectors.emit(step, step.lane, [])
            else:
                count = self.vectors.type_of(step.lane).count
                self._wide[index] = resized(self.vectors.builder, self._narrow[index], count)
