"""What the parts of a dot's loop share: its pointers, and a way to compute on `Vec`s in the middle of native code."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fastk.ir.lane import Lane
from fastk.ir.program import Structure
from fastk.ir.vec import Vec
from fastk.jit.codegen.code import INT, Value, Word
from fastk.jit.codegen.emitter import TargetLowering
from fastk.jit.codegen.shuffles import reduced, scalar_type, splat, vector_type


class Pointer(NamedTuple):
    """An operand's first element, and its bytes to the next element, the next row and the next vector."""

    start: Word
    x: Word
    y: Word
    z: Word


class Lanes:
    """Emits arithmetic on `count` lanes. Its leaves are values that exist already, or steps of `structure`."""

    def __init__(self, structure: Structure, count: int, context: Word) -> None:
        self.structure, self.count, self.code, self.builder = structure, count, context.code, context.code.builder
        self.lowering = TargetLowering(self.code, count, context)
        self._inputs: list[Value] = []
        for step in structure.steps:
            if step.op == "lookup":
                self.lowering.load_table(step)

    def of(self, value: Value, lane: Lane) -> Vec:
        self._inputs.append(value)
        return Vec.load(len(self._inputs) - 1, lane)

    def at(self, address: Word, lane: Lane) -> Vec:
        return self.of(address.load(vector_type(lane, self.count)), lane)

    def repeated(self, address: Word, lane: Lane) -> Vec:
        """The number at `address` in every lane."""
        return self.of(splat(self.builder, address.load(scalar_type(lane)), self.count), lane)

    def folded(self, operation: str, value: Vec) -> Vec:
        """All integer lanes combined, in every lane."""
        return self.of(splat(self.builder, reduced(self.code, operation, *self.emitted(value)), self.count), value.lane)

    def steps(self, wanted: Sequence[int], known: dict[int, Value], load: Callable[[int, Lane], Value]) -> list[Vec]:
        self.lowering.evaluate(self.structure, self.structure.needed(wanted, known), known, load)
        return [self.of(known[at], self.structure.steps[at].lane) for at in wanted]

    def emitted(self, *results: Vec) -> list[Value]:
        return self.lowering.expand_all(lambda: results, [], self._inputs)

    def fixed(self, *results: Vec) -> list[Vec]:
        """`results`, computed here and not again where they are used."""
        return list(map(self.of, self.emitted(*results), [each.lane for each in results]))

    def store(self, addresses: Sequence[Word], results: Sequence[Vec]) -> None:
        for address, value in zip(addresses, self.emitted(*results), strict=True):
            address.store(value)

    def store_first(self, address: Word, result: Vec) -> None:
        address.store(self.builder.extract_element(*self.emitted(result), INT(0)))
