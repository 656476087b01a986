"""What each `Vec` operation is in portable LLVM. The instruction sets' subclasses give the same bits."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from llvmlite import ir

from fastk.ir.lane import BOOL, I16, I32, U8, Lane
from fastk.ir.program import Program, Step, Structure
from fastk.ir.vec import Vec
from fastk.jit.codegen import expansions
from fastk.jit.codegen.code import BYTE, INT, WORD, Code, Value, View, Word, WordLike
from fastk.jit.codegen.shuffles import (
    filled,
    interleaved,
    joined,
    pieces,
    reduced,
    resized,
    scalar_type,
    shuffle,
    splat,
    stretched,
    suffix,
    vector_type,
)
from fastk.jit.codegen.target import TARGET
from fastk.jit.native.layout_records import Context

#: Operation -> its form on signed, unsigned and float lanes: a builder method, or "@" and an intrinsic.
_DIRECT = {
    "add": ("add", "add", "fadd"),
    "sub": ("sub", "sub", "fsub"),
    "mul": ("mul", "mul", "fmul"),
    "div": ("sdiv", "udiv", "fdiv"),
    "and": ("and_", "and_", ""),
    "or": ("or_", "or_", ""),
    "xor": ("xor", "xor", ""),
    "shift_left": ("shl", "shl", ""),
    "shift_right": ("ashr", "lshr", ""),
    "add_saturated": ("@sadd.sat", "@uadd.sat", ""),
    "sub_saturated": ("@ssub.sat", "@usub.sat", ""),
    "min": ("@smin", "@umin", ""),
    "max": ("@smax", "@umax", ""),
    "count_ones": ("@ctpop", "@ctpop", ""),
    "abs": ("", "", "@fabs"),
    "negate": ("", "", "fneg"),
    **{
        name: ("", "", f"@{name}")
        for name in ("minimum", "maximum", "sqrt", "fma", "fmuladd", "roundeven", "floor", "trunc", "copysign")
    },
}
_ROUNDINGS = "roundeven", "floor", "trunc"
_FALSE = ir.IntType(1)(0)


class Lowering:
    """Emits steps on `count` lanes. An op is direct, or has a method `_op(step, source_lane, *arguments)`, or
    else a function in `expansions`.
    """

    def __init__(self, code: Code, count: int, context: Word) -> None:
        self.code, self.builder, self.count, self.context = code, code.builder, count, View(context, Context)
        #: The lanes that hold elements. Only `call` needs to know, since it alone can fail.
        self.active: tuple[Word | int, Word | int] = 0, count
        #: Table registers by their place in the data, loaded before the loops.
        self.tables: dict[int, Value] = {}
        #: For each vector of an `INDEX` load, its first lane and its step from lane to lane.
        self.progressions: dict[Value, tuple[Word, Word | int]] = {}

    def emit(self, step: Step, source: Lane, arguments: list[Value]) -> Value:
        """`source` is the lane of the first argument."""
        direct = _DIRECT.get(step.op, ("", "", ""))[2 if step.lane.is_float else step.lane.kind == "u"]
        if step.op in _ROUNDINGS and not TARGET.rounds_floats:
            direct = ""
        if direct.startswith("@"):
            return self.overloaded(direct[1:], *arguments)
        if direct:
            return getattr(self.builder, direct)(*arguments)
        if method := getattr(self, f"_{step.op}", None):
            return method(step, source, *arguments)
        return self.expanded(step, source, *arguments)

    def expanded(self, step: Step, source: Lane, *arguments: Value) -> Value:
        return self.expand(getattr(expansions, step.op), source, *arguments)

    def from_memory(self, value: Value, lane: Lane) -> Value:
        """Loaded lanes in the order in which they are computed."""
        return value

    def to_memory(self, value: Value, lane: Lane) -> Value:
        return value

    def paired(self, low: Value, high: Value) -> Value:
        wide = self.type_of(Lane("u", 2 * low.type.element.width))
        return self.builder.bitcast(interleaved(self.builder, low, high), wide)

    def expand(self, definition: Callable[..., Vec], source: Lane, *inputs: Value) -> Value:
        """Emit an operation that is defined by simpler ones."""
        return self.expand_all(lambda *lanes: [definition(*lanes)], [source] * len(inputs), inputs)[0]

    def expand_all(
        self, definition: Callable[..., Sequence[Vec]], lanes: Sequence[Lane], inputs: Sequence[Value]
    ) -> list[Value]:
        structure, loads, _ = Program.of(definition(*map(Vec.load, range(len(lanes)), lanes)))
        values: dict[int, Value] = {}
        self.evaluate(structure, range(len(structure.steps)), values, lambda index, _: inputs[loads[index]])
        return [values[result] for result in structure.results]

    def evaluate(
        self, structure: Structure, wanted: Sequence[int], values: dict[int, Value], load: Callable[[int, Lane], Value]
    ) -> None:
        """Add the `wanted` steps to `values`, which has their other arguments but for those that only doubt needs."""
        for index in wanted:
            step = structure.steps[index]
            if step.op == "load":
                values[index] = load(step.attribute, step.lane)
            elif step.op == "or_estimate":
                _, estimate, doubt = step.args
                result = self.code.slot(self.type_of(step.lane))
                self.builder.store(values[estimate], result)
                with self.builder.if_then(self.any(values[doubt]), likely=False):
                    self.builder.store(self.resolved(structure, step, dict(values), load), result)
                values[index] = self.builder.load(result)
            else:
                source = structure.steps[step.args[0]].lane if step.args else step.lane
                values[index] = self.emit(step, source, [values[argument] for argument in step.args])

    def resolved(self, structure: Structure, step: Step, values: dict[int, Value], load: Any) -> Value:
        """An `or_estimate` that has a doubt. What vectors cannot compute is done only for the lanes in doubt."""
        code, builder, steps, (exact, estimate, doubt) = self.code, self.builder, structure.steps, step.args
        needed, by_lane = structure.needed([exact], values), set[int]()
        for index in [each for each in needed if steps[each].op not in ("load", "member")]:
            usual = index, *steps[index].args[steps[index].op == "or_estimate" :]
            is_scalar = steps[index].op == "call" or step.attribute
            if is_scalar or any(steps[each].lane.is_wide or each in by_lane for each in usual):
                by_lane.add(index)
        self.evaluate(structure, [index for index in needed if index not in by_lane], values, load)
        if exact not in by_lane:
            return values[exact]
        behind = structure.behind([exact], values)
        self.evaluate(structure, [index for index in behind if steps[index].op in ("load", "member")], values, load)
        one, result = type(self)(code, 1, self.context.address), code.slot(values[estimate].type)
        one.tables = self.tables
        builder.store(values[estimate], result)
        left = code.variable(code.word(builder.bitcast(values[doubt], ir.IntType(self.count))))
        with code.repeat(lambda: left.not_equal(0)):
            lane = left.trailing_zeros().value
            inputs = [at for at in structure.inputs(behind, values) if steps[at].lane.members == 1]
            single = {at: splat(builder, builder.extract_element(values[at], lane), 1) for at in inputs}
            one.evaluate(structure, sorted(by_lane), single, load)
            found = builder.extract_element(single[exact], INT(0))
            builder.store(builder.insert_element(builder.load(result), found, lane), result)
            left.set(left & left - 1)
        return builder.load(result)

    def any(self, mask: Value) -> Value:
        return reduced(self.code, "or", mask)

    def type_of(self, lane: Lane) -> Any:
        return vector_type(lane, self.count)

    def overloaded(self, name: str, first: Value, *others: Value) -> Value:
        return self.code.intrinsic(f"{name}.{suffix(first.type)}", first.type, first, *others)

    def by_register(self, lanes: int, emit: Callable[..., Value], *arguments: Value) -> Value:
        """Apply an instruction that takes exactly `lanes` lanes."""
        parts = zip(*[pieces(self.builder, argument, lanes) for argument in arguments], strict=True)
        result = joined(self.builder, [emit(*part) for part in parts])
        return resized(self.builder, result, arguments[0].type.count)

    def _constant(self, step: Step, source: Lane) -> Value:
        lane, data = step.lane, step.attribute
        if lane.is_float:
            return filled(self.type_of(lane), struct.unpack("<f" if lane.bits == 32 else "<d", data)[0])
        return filled(self.type_of(lane), int.from_bytes(data, "little"))

    def _parameter(self, step: Step, source: Lane) -> Value:
        address = self.context.data + 8 * step.attribute
        value = (address if step.lane.itemsize <= 8 else address[0]).load(scalar_type(step.lane))
        return splat(self.builder, value, self.count)

    def _variable(self, step: Step, source: Lane) -> Value:
        offset = self.context.data[step.attribute]
        return splat(self.builder, self.context.values.load(scalar_type(step.lane), offset), self.count)

    def _entry(self, step: Step, source: Lane, addresses: Value) -> Value:
        address = self.code.word(self.builder.extract_element(addresses, INT(0)))
        return splat(
            self.builder, address.load(scalar_type(step.lane), step.attribute * step.lane.itemsize), self.count
        )

    def _member(self, step: Step, source: Lane, groups: Value) -> Value:
        picks = range(step.attribute, source.members * self.count, source.members)
        return self.from_memory(shuffle(self.builder, groups, None, picks), step.lane)

    def _group(self, step: Step, source: Lane, *members: Value) -> Value:
        return interleaved(self.builder, *[self.to_memory(member, source) for member in members])

    def _negate(self, step: Step, source: Lane, value: Value) -> Value:
        return self.builder.sub(filled(value.type, 0), value)

    def _abs(self, step: Step, source: Lane, value: Value) -> Value:
        return self.overloaded("abs", value, _FALSE)

    def _leading_zeros(self, step: Step, source: Lane, value: Value) -> Value:
        return self.overloaded("ctlz", value, _FALSE)

    def _compare(self, step: Step, source: Lane, a: Value, b: Value) -> Value:
        builder, relation = self.builder, step.attribute
        if source.is_float:
            return (builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered)(relation, a, b)
        return (builder.icmp_signed if source.signed else builder.icmp_unsigned)(relation, a, b)

    def _select(self, step: Step, source: Lane, mask: Value, if_true: Value, if_false: Value) -> Value:
        return self.builder.select(stretched(self.builder, mask, if_true.type.count), if_true, if_false)

    def _min(self, step: Step, source: Lane, a: Value, b: Value) -> Value:
        return self.builder.select(self.builder.fcmp_ordered("<", a, b), a, b)

    def _max(self, step: Step, source: Lane, a: Value, b: Value) -> Value:
        return self.builder.select(self.builder.fcmp_ordered(">", a, b), a, b)

    def _convert(self, step: Step, source: Lane, value: Value) -> Value:
        lane = step.lane
        if source.is_float and lane.is_float:
            method = "fpext" if lane.bits > source.bits else "fptrunc"
        elif source.is_float:
            method = "fptosi" if lane.signed else "fptoui"
        elif lane.is_float:
            method = "sitofp" if source.signed else "uitofp"
        elif lane.bits == source.bits:
            return value
        else:
            method = "trunc" if lane.bits < source.bits else "sext" if source.signed else "zext"
        return getattr(self.builder, method)(value, self.type_of(lane))

    def _view(self, step: Step, source: Lane, value: Value) -> Value:
        return self.builder.bitcast(value, self.type_of(step.lane))

    def _round_to(self, step: Step, source: Lane, value: Value) -> Value:
        return self._convert(step, source, self.expand(Vec.rint, source, value))

    def _estimated(self, step: Step, source: Lane, value: Value, factor: Value, addend: Value) -> Value:
        """Taking 1 off and adding it back wraps the greatest integer around."""
        total = self.overloaded("fmuladd", value, factor, self.builder.fsub(addend, filled(addend.type, 1.0)))
        type = self.type_of(step.lane)
        return self.builder.add(
            self.code.intrinsic(f"fptosi.sat.{suffix(type)}.{suffix(total.type)}", type, total), filled(type, 1)
        )

    def _saturate_to(self, step: Step, source: Lane, value: Value) -> Value:
        if step.lane.min > source.min:
            value = self.overloaded("smax", value, filled(value.type, step.lane.min))
        if step.lane.max < source.max:
            value = self.overloaded("smin" if source.signed else "umin", value, filled(value.type, step.lane.max))
        return self._convert(step, source, value)

    def _from_half(self, step: Step, source: Lane, value: Value) -> Value:
        if not (TARGET.is_arm or TARGET.has("f16c")):
            return self.expanded(step, source, value)
        halves = self.builder.bitcast(value, ir.VectorType(ir.HalfType(), self.count))
        return self.builder.fpext(halves, self.type_of(step.lane))

    def _to_half(self, step: Step, source: Lane, value: Value) -> Value:
        if not (TARGET.is_arm or TARGET.has("f16c")):
            return self.expanded(step, source, value)
        # Without the fence LLVM may round a float64 or do arithmetic in float16, through missing helpers.
        fenced = self.overloaded("arithmetic.fence", value)
        halves = self.builder.fptrunc(fenced, ir.VectorType(ir.HalfType(), self.count))
        return self.builder.bitcast(halves, self.type_of(step.lane))

    def _extended(self, source: Lane, value: Value) -> Value:
        wide = self.type_of(Lane(source.kind, 2 * source.bits))
        return (self.builder.sext if source.signed else self.builder.zext)(value, wide)

    def _mul_wide(self, step: Step, source: Lane, a: Value, b: Value) -> Value:
        return self.builder.mul(self._extended(source, a), self._extended(source, b))

    def _average(self, step: Step, source: Lane, a: Value, b: Value) -> Value:
        total = self.builder.add(self._extended(source, a), self._extended(source, b))
        return self.builder.trunc(
            self.builder.lshr(self.builder.add(total, filled(total.type, 1)), filled(total.type, 1)), a.type
        )

    def _add_products(self, step: Step, source: Lane, a: Value, b: Value, weights: Value) -> Value:
        p, q = (
            self.builder.trunc(each, a.type) for each in (weights, self.builder.lshr(weights, filled(weights.type, 16)))
        )
        return self.builder.add(self._mul_wide(step, source, a, p), self._mul_wide(step, source, b, q))

    def _byte_products(self, step: Step, source: Lane, *words: Value) -> Value:
        """Pairs of products are added in 16 bits for as long as they fit. Large bytes go in two halves."""
        builder, largest, count = self.builder, step.attribute, len(words) // 2
        unsigned, signed = words[:count], words[count:]
        if largest > 127:
            nibbles = filled(words[0].type, 0x0F0F0F0F)
            low, high = (
                self._byte_products(step._replace(attribute=15), source, *halves, *signed)
                for halves in (
                    [builder.and_(each, nibbles) for each in unsigned],
                    [builder.and_(builder.lshr(each, filled(each.type, 4)), nibbles) for each in unsigned],
                )
            )
            return builder.add(low, builder.shl(high, filled(high.type, 4)))
        return self.small_byte_products(unsigned, signed, largest)

    def small_byte_products(self, unsigned: Sequence[Value], signed: Sequence[Value], largest: int) -> Value:
        products, together = list(map(self.byte_pairs, unsigned, signed)), 127 // max(largest, 1)
        sums = [reduce(self.builder.add, products[at : at + together]) for at in range(0, len(products), together)]
        return reduce(self.builder.add, map(self.halves_added, sums))

    def byte_pairs(self, unsigned: Value, signed: Value) -> Value:
        """The products of each two neighbouring bytes, added in 16 bits."""
        builder, type = self.builder, vector_type(I16, 2 * self.count)
        a, b, eight = builder.bitcast(unsigned, type), builder.bitcast(signed, type), filled(type, 8)
        low = builder.mul(builder.and_(a, filled(type, 255)), builder.ashr(builder.shl(b, eight), eight))
        return builder.add(low, builder.mul(builder.lshr(a, eight), builder.ashr(b, eight)))

    def halves_added(self, pairs: Value) -> Value:
        builder, type = self.builder, self.type_of(I32)
        words, sixteen = builder.bitcast(pairs, type), filled(type, 16)
        return builder.add(builder.ashr(builder.shl(words, sixteen), sixteen), builder.ashr(words, sixteen))

    def _mul_high(self, step: Step, source: Lane, a: Value, b: Value) -> Value:
        product = Lowering._mul_wide(self, step, source, a, b)
        return self.builder.trunc(self.builder.lshr(product, filled(product.type, source.bits)), a.type)

    def _mul_fractions(self, step: Step, source: Lane, a: Value, b: Value) -> Value:
        product = Lowering._mul_wide(self, step, source, a, b)
        rounded = self.builder.add(product, filled(product.type, 1 << source.bits - 2))
        return self.builder.trunc(self.builder.lshr(rounded, filled(product.type, source.bits - 1)), a.type)

    def _join(self, step: Step, source: Lane, low: Value, high: Value) -> Value:
        low, high = (self.builder.zext(half, self.type_of(step.lane)) for half in (low, high))
        return self.builder.or_(low, self.builder.shl(high, filled(high.type, source.bits)))

    def _high_half(self, step: Step, source: Lane, value: Value) -> Value:
        return self._convert(step, source, self.builder.lshr(value, filled(value.type, step.lane.bits)))

    def _quotient(self, step: Step, source: Lane, value: Value, divisor: Value, reciprocal: Value) -> Value:
        if TARGET.is_arm or TARGET.has("fma"):
            return self.expanded(step, source, value, divisor, reciprocal)
        return self.builder.fdiv(value, divisor)

    def _part(self, step: Step, source: Lane, value: Value) -> Value:
        return shuffle(self.builder, value, None, range(step.attribute, 2 * self.count, 2))

    def _complex(self, step: Step, source: Lane, real: Value, imag: Value) -> Value:
        return interleaved(self.builder, real, imag)

    def _shuffle_parts(self, step: Step, source: Lane, a: Value, b: Value) -> Value:
        places = [part % 2 + part // 2 * 2 * self.count for part in step.attribute]
        return shuffle(self.builder, a, b, [2 * lane + place for lane in range(self.count) for place in places])

    def masked_load(self, address: Value, mask: Value, lane: Lane) -> Value:
        type = self.type_of(lane)
        mask = stretched(self.builder, mask, type.count)
        return self.code.intrinsic(f"masked.load.{suffix(type)}.p0", type, address, mask, filled(type, 0))

    def masked_store(self, value: Value, address: Value, mask: Value) -> None:
        mask = stretched(self.builder, mask, value.type.count)
        self.code.intrinsic(f"masked.store.{suffix(value.type)}.p0", ir.VoidType(), value, address, mask)

    def lanes_below(self, limit: Word) -> Value:
        """The mask of the first `limit` lanes. With masks, `limit` is under 64."""
        builder = self.builder
        if TARGET.has_masks:
            bits = builder.trunc(((Word(self.code, WORD(1)) << limit) - 1).value, ir.IntType(self.count))
            return builder.bitcast(bits, self.type_of(BOOL))
        lanes = ir.Constant(self.type_of(U8), list(range(self.count)))
        return builder.icmp_signed("<", lanes, splat(builder, builder.trunc(limit.value, BYTE), self.count))

    def finish_streaming(self) -> None:
        """Order non-temporal stores like others, on a CPU that does not by itself."""

    #: The bits of the mode in which floats round to nearest even, and keep their subnormals.
    ieee_mode = 0

    def float_mode(self) -> Word:
        return Word(self.code, WORD(0))

    def set_float_mode(self, mode: WordLike) -> None:
        pass

    @contextmanager
    def in_ieee_mode(self) -> Iterator[None]:
        before = self.float_mode()
        with self.code.when(before.not_equal(self.ieee_mode)):
            self.set_float_mode(self.ieee_mode)
        yield
        with self.code.when(before.not_equal(self.ieee_mode)):
            self.set_float_mode(before)
