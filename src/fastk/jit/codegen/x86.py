"""Where x86-64 has a better instruction than LLVM finds for the portable form."""

from functools import partial, reduce

from llvmlite import ir

from fastk.core.caching import cached_property
from fastk.ir.lane import F64, I16, I32, I64, U8, U16, Lane
from fastk.ir.program import Step
from fastk.jit.codegen import expansions
from fastk.jit.codegen.code import INT, Value, Word, WordLike
from fastk.jit.codegen.lookups import Portable
from fastk.jit.codegen.shuffles import filled, pieces, resized, shuffle, splat, vector_type
from fastk.jit.codegen.target import TARGET

_BYTES = TARGET.vector_bytes
_ROUND = {
    (32, 16): "sse2.cvtps2dq",
    (32, 32): "avx.cvt.ps2dq.256",
    (32, 64): "avx512.mask.cvtps2dq.512",
    (64, 32): "avx.cvt.pd2dq.256",
    (64, 64): "avx512.mask.cvtpd2dq.512",
}
_SHUFFLE_BYTES = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}
MULTIPLY_PAIRS = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}
_MULTIPLY_BYTES = {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}
_MULTIPLY_Q15 = {16: "ssse3.pmul.hr.sw.128", 32: "avx2.pmul.hr.sw", 64: "avx512.pmul.hr.sw.512"}
_MXCSR_FLAGS, _CURRENT_ROUNDING = 0x3F, 4
# Modes of vrange, and of vgetmant.
_LEAST_MAGNITUDE, _LEAST, _GREATEST, _POSITIVE_FROM_THREE_QUARTERS = 2, 4, 5, 0b1111


class X86(Portable):
    def _convert(self, step: Step, source: Lane, value: Value) -> Value:
        if (source, step.lane) == (I64, F64) and self.count > 1 and not TARGET.has_masks:
            return self.expand(expansions.int64_to_float64, source, value)
        return super()._convert(step, source, value)

    def _round_to(self, step: Step, source: Lane, value: Value) -> Value:
        size = min(max(self.count * source.itemsize, 16), _BYTES)
        if step.lane != I32 or (source.bits, size) not in _ROUND:
            return super()._round_to(step, source, value)
        lanes = size // source.itemsize
        result = vector_type(I32, lanes)
        unmasked = (filled(result, 0), ir.IntType(lanes)(-1), INT(_CURRENT_ROUNDING)) if size == 64 else ()
        name = f"x86.{_ROUND[source.bits, size]}"
        return self.by_register(lanes, lambda part: self.code.intrinsic(name, result, part, *unmasked), value)

    def _saturate_to(self, step: Step, source: Lane, value: Value) -> Value:
        """AVX2 packs within each half of a register. LLVM would restore the order after each of the three packs."""
        if (source, step.lane.bits, _BYTES) != (I32, 8, 32) or self.count % 32:
            return super()._saturate_to(step, source, value)
        builder, bytes_type = self.builder, vector_type(step.lane, 32)

        def narrowed(part: Value) -> Value:
            a, b, c, d = pieces(builder, part, 8)
            halves = [
                self.code.intrinsic("x86.avx2.packssdw", vector_type(I16, 16), *pair) for pair in ((a, b), (c, d))
            ]
            packed = self.code.intrinsic(f"x86.avx2.pack{'ss' if step.lane.signed else 'us'}wb", bytes_type, *halves)
            return builder.bitcast(
                shuffle(builder, builder.bitcast(packed, a.type), None, (0, 4, 1, 5, 2, 6, 3, 7)), bytes_type
            )

        return self.by_register(32, narrowed, value)

    def _estimated(self, step: Step, source: Lane, value: Value, factor: Value, addend: Value) -> Value:
        return self._round_to(step, source, self.overloaded("fmuladd", value, factor, addend))

    def _low_half_below(self, step: Step, source: Lane, value: Value, limit: Value) -> Value:
        """One comparison serves all registers: that of their least 16-bit halves. Upper halves meet a limit of 0."""
        builder, lanes = self.builder, min(self.count, _BYTES // 4)
        halves = vector_type(U16, 2 * lanes)
        registers = [builder.bitcast(each, halves) for each in pieces(builder, value, lanes)]
        limits = [builder.bitcast(each, halves) for each in pieces(builder, limit, lanes)]
        least, most = (
            reduce(partial(self.overloaded, "umin"), registers),
            reduce(partial(self.overloaded, "umax"), limits),
        )
        lacking = builder.bitcast(self.overloaded("usub.sat", most, least), vector_type(I32, lanes))
        return splat(builder, self.any(builder.icmp_signed("!=", lacking, filled(lacking.type, 0))), self.count)

    def emit(self, step: Step, source: Lane, arguments: list[Value]) -> Value:
        with_masks = TARGET.has_masks and getattr(self, f"_{step.op}_512", None)
        if with_masks:
            return self.by_register(64 // source.itemsize, with_masks, *arguments)
        return super().emit(step, source, arguments)

    def _masked(self, name: str, *arguments: Value, unless_nan: tuple[Value, Value, Value] | None = None) -> Value:
        """An AVX-512 float instruction. Where one of the first two of `unless_nan` is NaN, it gives the third."""
        type = arguments[0].type
        otherwise, mask = arguments[0], ir.IntType(type.count)(-1)
        if unless_nan:
            otherwise, mask = (
                unless_nan[2],
                self.builder.bitcast(self.builder.fcmp_ordered("ord", *unless_nan[:2]), mask.type),
            )
        name = f"x86.avx512.mask.{name}.{'ps' if type.count == 16 else 'pd'}.512"
        return self.code.intrinsic(name, type, *arguments, otherwise, mask, INT(_CURRENT_ROUNDING))

    def _minimum_512(self, a: Value, b: Value) -> Value:
        """vrange orders the zeros, but prefers a number to a NaN, so the sum stands in for those lanes."""
        return self._masked("range", a, b, INT(_LEAST), unless_nan=(a, b, self.builder.fadd(a, b)))

    def _maximum_512(self, a: Value, b: Value) -> Value:
        return self._masked("range", a, b, INT(_GREATEST), unless_nan=(a, b, self.builder.fadd(a, b)))

    def _bounded_512(self, value: Value, limit: Value) -> Value:
        return self._masked(
            "range", value, limit, INT(_LEAST_MAGNITUDE), unless_nan=(value, value, filled(value.type, 0.0))
        )

    def _ldexp_512(self, value: Value, exponent: Value) -> Value:
        return self._masked("scalef", value, exponent)

    def _mantissa_512(self, value: Value) -> Value:
        return self._masked("getmant", value, INT(_POSITIVE_FROM_THREE_QUARTERS))

    def _exponent_512(self, value: Value, mantissa: Value) -> Value:
        return self.builder.fsub(self._masked("getexp", value), self._masked("getexp", mantissa))

    def _add_products(self, step: Step, source: Lane, a: Value, b: Value, weights: Value) -> Value:
        def multiply(*pairs: Value) -> Value:
            halves = [self.builder.bitcast(each, vector_type(source, _BYTES // 2)) for each in pairs]
            return self.code.intrinsic(f"x86.{MULTIPLY_PAIRS[_BYTES]}", pairs[0].type, *halves)

        return self.by_register(_BYTES // 4, multiply, self.paired(a, b), weights)

    def _byte_products(self, step: Step, source: Lane, *words: Value) -> Value:
        if not TARGET.has("byte products") or self.count != _BYTES // 4:
            return super()._byte_products(step, source, *words)
        name, count = f"x86.avx512.vpdpbusd.{8 * _BYTES}", len(words) // 2
        bytes_ = [self.builder.bitcast(each, vector_type(U8, _BYTES)) for each in words]
        chains = [filled(words[0].type, 0)] * 2  # Each step waits for the one before.
        for at, pair in enumerate(zip(bytes_[:count], bytes_[count:], strict=True)):
            chains[at % 2] = self.code.intrinsic(name, words[0].type, chains[at % 2], *pair)
        return self.builder.add(*chains)

    def byte_pairs(self, unsigned: Value, signed: Value) -> Value:
        if not TARGET.has("ssse3") or self.count != _BYTES // 4:
            return super().byte_pairs(unsigned, signed)
        bytes_ = [self.builder.bitcast(each, vector_type(U8, _BYTES)) for each in (unsigned, signed)]
        return self.code.intrinsic(f"x86.{_MULTIPLY_BYTES[_BYTES]}", vector_type(I16, _BYTES // 2), *bytes_)

    def halves_added(self, pairs: Value) -> Value:
        if self.count != _BYTES // 4:
            return super().halves_added(pairs)
        return self.code.intrinsic(f"x86.{MULTIPLY_PAIRS[_BYTES]}", self.type_of(I32), pairs, filled(pairs.type, 1))

    def _mul_fractions(self, step: Step, source: Lane, a: Value, b: Value) -> Value:
        """pmuldq multiplies the even lanes, so the odd ones take their turn instead of all being widened."""
        if source.bits == 16 and TARGET.has("ssse3"):
            name = f"x86.{_MULTIPLY_Q15[_BYTES]}"
            return self.by_register(_BYTES // 2, lambda x, y: self.code.intrinsic(name, x.type, x, y), a, b)
        if self.count < 2 or source.bits == 16:
            return super()._mul_fractions(step, source, a, b)
        builder, words = self.builder, vector_type(I64, self.count // 2)

        def product(first: int) -> Value:
            x, y = (
                builder.ashr(
                    builder.shl(builder.bitcast(each, words), filled(words, 32 - 32 * first)), filled(words, 32)
                )
                for each in (a, b)
            )
            return builder.add(builder.mul(x, y), filled(words, 1 << 30))

        halves = builder.lshr(product(0), filled(words, 31)), builder.shl(product(1), filled(words, 1))
        even, odd = (builder.bitcast(half, a.type) for half in halves)
        return shuffle(builder, even, odd, [lane + lane % 2 * self.count for lane in range(self.count)])

    @cached_property
    def table_piece(self) -> int:
        return 64 if TARGET.has_masks and TARGET.has("avx512vbmi") else 16

    def byte_lookup(self, table: list[Value], index: Value) -> Value:
        lookup = self._permuted if self.table_piece == 64 else self._shuffled
        return self.by_register(_BYTES, lambda part: lookup(table, part), index)

    def _permuted(self, table: list[Value], index: Value) -> Value:
        if len(table) == 1:
            return self.code.intrinsic("x86.avx512.permvar.qi.512", index.type, table[0], index)
        low, *high = (
            self.code.intrinsic("x86.avx512.vpermi2var.qi.512", index.type, first, index, second)
            for first, second in zip(table[::2], table[1::2], strict=True)
        )
        upper_half = self.builder.icmp_signed("<", index, filled(index.type, 0))
        return self.builder.select(upper_half, high[0], low) if high else low

    def _shuffled(self, table: list[Value], index: Value) -> Value:
        """pshufb gives 0 for a negative index. Stepping the index down by 16 keeps the pieces up to its own,
        so with each piece stored as its difference from the one before, their XOR is the entry."""
        builder, halves = self.builder, [filled(index.type, 0)] * 2
        local = builder.and_(index, filled(index.type, 127))
        for step in range(min(len(table), 8)):
            for half, piece in enumerate(table[step::8]):
                found = self.code.intrinsic(f"x86.{_SHUFFLE_BYTES[_BYTES]}", index.type, piece, local)
                halves[half] = builder.xor(halves[half], found)
            local = self.overloaded("ssub.sat", local, filled(index.type, 16))
        upper_half = builder.icmp_signed("<", index, filled(index.type, 0))
        return builder.select(upper_half, halves[1], halves[0]) if len(table) > 8 else halves[0]

    def load_table(self, step: Step) -> None:
        super().load_table(step)
        place, entries = step.attribute
        if self.table_piece == 16 and TARGET.planes_suit(entries, step.lane.itemsize):
            self.tables[place] = [
                [
                    resized(self.builder, self.builder.xor(piece, plane[at - 1]) if at % 8 else piece, _BYTES)
                    for at, piece in enumerate(plane)
                ]
                for plane in self.tables[place]
            ]

    def finish_streaming(self) -> None:
        self.code.intrinsic("x86.sse.sfence", ir.VoidType())

    ieee_mode = 0x1F80

    def float_mode(self) -> Word:
        register = self.code.buffer(4)
        self.code.intrinsic("x86.sse.stmxcsr", ir.VoidType(), register.pointer())
        return self.code.word(register.load(INT)) & ~_MXCSR_FLAGS

    def set_float_mode(self, mode: WordLike) -> None:
        register = self.code.buffer(8)
        register[0] = mode
        self.code.intrinsic("x86.sse.ldmxcsr", ir.VoidType(), register.pointer())
