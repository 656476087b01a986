"""The operations that reach outside a vector: reading tables, and calling users' functions."""

from llvmlite import ir

from fastk.core.caching import cached_property
from fastk.ir.lane import BOOL, U8, U32, U64, Lane
from fastk.ir.program import Step
from fastk.jit.codegen.code import BYTE, INT, POINTER, WORD, Value, Word
from fastk.jit.codegen.shuffles import filled, shuffle, suffix, vector_type
from fastk.jit.codegen.target import TARGET
from fastk.jit.codegen.unpacking import Unpacking


def _bits_of(vector: Value) -> int:
    return int(vector.type.element.intrinsic_name[1:])


class Portable(Unpacking):
    """The lowering with every operation, for any CPU."""

    def load_table(self, step: Step) -> None:
        """Load what a look-up needs. Inside a loop, LLVM would have to assume that stores change it."""
        (place, entries), size, piece = step.attribute, step.lane.itemsize, self.table_piece
        table, starts = self._table_address(step), range(0, entries, piece)
        if not TARGET.planes_suit(entries, size):
            self.tables[place] = table.pointer()
        elif len(step.args) == 1:  # The plan holds each plane as a table of its own.
            planes = [table + plane * max(entries, 64) for plane in range(size)]
            self.tables[place] = [[plane.load(vector_type(U8, piece), start) for start in starts] for plane in planes]
        else:
            wholes = [table.load(vector_type(U8, piece * size), start * size) for start in starts]
            picks = [range(plane, piece * size, size) for plane in range(size)]
            self.tables[place] = [[shuffle(self.builder, whole, None, own) for whole in wholes] for own in picks]

    def _table_address(self, step: Step) -> Word:
        """A look-up with a second argument reads a `GivenTable`, and its datum tells where the address is."""
        datum = self.context.data[step.attribute[0]]
        return self.context.values.at(datum) if len(step.args) > 1 else datum

    @cached_property
    def table_piece(self) -> int:
        """The bytes of a table that one register of `byte_lookup` holds."""
        return 16

    def byte_lookup(self, table: list[Value], index: Value) -> Value:
        raise NotImplementedError

    def _lookup(self, step: Step, source: Lane, index: Value, *address: Value) -> Value:
        (place, entries), builder, lane = step.attribute, self.builder, step.lane
        by_planes = TARGET.planes_suit(entries, lane.itemsize)
        if by_planes and self.count == 1:
            return self._one_entry(step, builder.and_(index, filled(index.type, entries - 1)))
        is_picked = not by_planes and not TARGET.has("gather")
        index_lane = U8 if by_planes else Lane("u", source.bits if is_picked else max(lane.bits, 32))
        index = self._convert(step._replace(lane=index_lane), Lane("u", source.bits), index)
        index = builder.and_(index, filled(index.type, min(entries - 1, index_lane.max)))
        if is_picked:
            return self.from_memory(self._picked(self.tables[place], self.to_memory(index, index_lane), step), lane)
        if not by_planes:
            return self._gathered(self.tables[place], index, step)
        parts = [self.byte_lookup(plane, index) for plane in self.tables[place]]
        while len(parts) > 1:
            parts = list(map(self.paired, parts[::2], parts[1::2]))
        return builder.bitcast(parts[0], self.type_of(lane))

    def _one_entry(self, step: Step, index: Value) -> Value:
        """For one lane, a load from each plane is far quicker than shuffling the whole table."""
        builder, size, table = self.builder, step.lane.itemsize, self._table_address(step)
        place = self.code.word(builder.extract_element(index, INT(0)))
        if len(step.args) > 1:
            return table.load(self.type_of(step.lane), place * size)
        entry = ir.Constant(vector_type(U8, size), ir.Undefined)
        for plane in range(size):
            entry = builder.insert_element(
                entry, table.load(BYTE, place + plane * max(step.attribute[1], 64)), INT(plane)
            )
        return builder.bitcast(entry, self.type_of(step.lane))

    def _picked(self, table: Value, index: Value, step: Step) -> Value:
        """One load for each entry. The indices go through memory, which is faster than taking them out of a vector."""
        builder, element, indices = self.builder, index.type.element, self.code.buffer(8 * self.count)
        indices.store(index)
        found, start = ir.Constant(self.type_of(step.lane), ir.Undefined), self.code.opaque(indices)
        for lane in range(self.count):
            place = builder.zext(start.load(element, lane * element.width // 8), WORD)
            entry = builder.load(
                builder.gep(table, [place], source_etype=found.type.element), typ=found.type.element, align=1
            )
            found = builder.insert_element(found, entry, INT(lane))
        return found

    def _gathered(self, table: Value, index: Value, step: Step) -> Value:
        """Gathers exist for whole words only, so a narrower entry is shifted out of the word that holds it."""
        builder, lane, shared = self.builder, step.lane, max(4 // step.lane.itemsize, 1)
        word = self.type_of(Lane("u", max(lane.bits, 32)))
        words = builder.udiv(index, filled(index.type, shared))
        addresses = builder.gep(table, [words], source_etype=word.element)
        addresses.type = ir.VectorType(POINTER, self.count)
        arguments = addresses, filled(self.type_of(BOOL), 1), ir.Constant(word, ir.Undefined)
        found = self.code.intrinsic(f"masked.gather.{suffix(word)}.v{self.count}p0", word, *arguments)
        if shared == 1:
            return builder.bitcast(found, self.type_of(lane))
        shift = builder.mul(builder.and_(index, filled(word, shared - 1)), filled(word, lane.bits))
        return self._convert(step, U32, builder.lshr(found, shift))

    def _call(self, step: Step, source: Lane, *arguments: Value) -> Value:
        code, builder, words = self.code, self.builder, self.type_of(U64)
        columns, row, failed = (
            [code.buffer(8 * self.count) for _ in arguments],
            code.buffer(8 * len(arguments)),
            code.buffer(8),
        )
        for memory, value in zip(columns, arguments, strict=True):
            memory.store(builder.zext(builder.bitcast(value, self.type_of(Lane("u", _bits_of(value)))), words))
        first, function = columns[0], self.context.data[step.attribute]
        failed[0] = 0
        with code.range(*self.active) as lane:
            for at, memory in enumerate(columns):
                row[at] = memory[lane]
            first[lane] = code.call(function, row, failed)
            code.leave_if(failed[0], function)
        bits = builder.trunc(first.load(words), self.type_of(Lane("u", step.lane.bits)))
        return builder.bitcast(bits, self.type_of(step.lane))
