"""Where AArch64 has a better instruction than LLVM finds for the portable form."""

from collections.abc import Sequence

from llvmlite import ir

from fastk.ir.lane import I32, U8, Lane
from fastk.ir.program import Step
from fastk.jit.codegen.code import WORD, Value, Word, WordLike
from fastk.jit.codegen.lookups import Portable
from fastk.jit.codegen.shuffles import filled, suffix, vector_type
from fastk.jit.codegen.target import TARGET


class Neon(Portable):
    def _round_to(self, step: Step, source: Lane, value: Value) -> Value:
        if not step.lane.signed or step.lane.bits > source.bits:  # fcvtns keeps the width.
            return super()._round_to(step, source, value)
        whole, lanes = Lane("i", source.bits), 16 // source.itemsize
        result = vector_type(whole, lanes)

        def convert(part: Value) -> Value:
            return self.code.intrinsic(f"aarch64.neon.fcvtns.{suffix(result)}.{suffix(part.type)}", result, part)

        return self._convert(step, whole, self.by_register(lanes, convert, value))

    def _mul_fractions(self, step: Step, source: Lane, a: Value, b: Value) -> Value:
        return self.by_register(
            16 // source.itemsize, lambda x, y: self.overloaded("aarch64.neon.sqrdmulh", x, y), a, b
        )

    def small_byte_products(self, unsigned: Sequence[Value], signed: Sequence[Value], largest: int) -> Value:
        """sdot takes two signed operands, which bytes up to 127 are."""
        if not TARGET.has("byte products") or self.count != 4:
            return super().small_byte_products(unsigned, signed, largest)
        chains = [filled(self.type_of(I32), 0)] * 2  # Each step waits for the one before.
        for at, pair in enumerate(zip(unsigned, signed, strict=True)):
            bytes_ = [self.builder.bitcast(each, vector_type(U8, 16)) for each in pair]
            chains[at % 2] = self.code.intrinsic(
                "aarch64.neon.sdot.v4i32.v16i8", chains[0].type, chains[at % 2], *bytes_
            )
        return self.builder.add(*chains)

    def byte_lookup(self, table: list[Value], index: Value) -> Value:
        return self.by_register(16, lambda part: self._looked_up(table, part), index)

    def _looked_up(self, table: list[Value], index: Value) -> Value:
        """tbl reads up to four registers, and tbx leaves the lanes whose index is beyond its own four."""
        result = self.code.intrinsic(f"aarch64.neon.tbl{len(table[:4])}.v16i8", index.type, *table[:4], index)
        for first in range(4, len(table), 4):
            local = self.builder.sub(index, filled(index.type, 16 * first))
            result = self.code.intrinsic("aarch64.neon.tbx4.v16i8", index.type, result, *table[first:][:4], local)
        return result

    def float_mode(self) -> Word:
        return Word(self.code, self.code.intrinsic("aarch64.get.fpcr", WORD))

    def set_float_mode(self, mode: WordLike) -> None:
        self.code.intrinsic("aarch64.set.fpcr", ir.VoidType(), self.code.raw(mode))
