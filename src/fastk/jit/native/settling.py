"""Settling the sums that are in doubt: each such row is tallied exactly, and its counters are rounded."""

import math
import struct

from llvmlite import ir

from fastk.ir.lane import I64, Lane
from fastk.ir.quotients import scaled_by_power
from fastk.ir.reducer import SPECIAL_COUNTERS
from fastk.ir.vec import Vec
from fastk.jit.codegen.code import INT, Code, Value, View, Word, routine
from fastk.jit.codegen.emitter import TargetLowering
from fastk.jit.codegen.shuffles import splat
from fastk.jit.loops.tally import COUNTER
from fastk.jit.native.call_records import Call
from fastk.jit.native.plan_records import PassPlan
from fastk.jit.native.space import Space

#: The head of a sum is so many of its leading 32-bit digits. Over 75 bits remain after a division by 115 bits.
_HEAD_DIGITS = 8
_HEAD = Lane("i", 32 * _HEAD_DIGITS)
#: How many bits of the rest after the nearest float64 are kept. They suffice to round to a 64-bit integer.
_LOW_BITS = 16
#: Under this, a remainder and the next digit fit a signed word.
_LONG_DIVISOR = 1 << 31
_LEAST_EXPONENT, _DIGITS_OF_COUNTER = -1074, COUNTER.width // 32


def _nearest(size: Vec, exponent: Vec) -> list[Vec]:
    """The float64 nearest to `size * 2**exponent`, and the rest. An odd `size` may stand for a larger, inexact one."""
    length = _HEAD.bits - size.leading_zeros().to(I64)
    dropped = (length - 53).max(_LEAST_EXPONENT - exponent)
    shift = dropped.min(_HEAD.bits - 2).to(_HEAD)
    one = Vec.constant(1, _HEAD)
    kept = size + (one << shift - 1) - 1 + (size >> shift & 1) >> shift  # This rounds ties to even.
    rest = size - (kept << shift)
    leading = rest >> shift - _LOW_BITS
    leading = (leading << shift - _LOW_BITS).equal(rest).select(leading, leading | 1)
    high = scaled_by_power(kept, exponent + dropped)
    low = scaled_by_power(leading, (exponent + dropped - _LOW_BITS).max(_LEAST_EXPONENT))
    return [high, (high < math.inf).select(low, -1)]


def _bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


def _used(counters: Word, count: Word) -> tuple[Word, Word]:
    """The first counter that is not zero, and how many from there on hold the sum. A short row touches few."""
    code = counters.code
    first, last = code.variable(0), code.variable(count - 1)

    def is_zero(at: Word) -> Word:
        return (counters[2 * at] | counters[2 * at + 1]).equal(0)

    with code.repeat(lambda: (last > 0) & is_zero(last)):
        last.set(last - 1)
    with code.repeat(lambda: (first < last) & is_zero(first)):
        first.set(first + 1)
    return first.get(), (last + _DIGITS_OF_COUNTER + 1).min(count) - first  # One more digit holds the sign.


def _carried(counters: Word, count: Word, digits: Word) -> Word:
    """Write the counters' sum as digits in two's complement, clear them, and return -1 if it is negative."""
    code, builder = counters.code, counters.code.builder
    carry = code.slot(COUNTER)
    builder.store(COUNTER(0), carry)
    with code.range(0, count) as at:
        total = builder.add(builder.load(carry), counters.load(COUNTER, 16 * at))
        counters.store(COUNTER(0), 16 * at)
        digits.store(builder.trunc(total, INT), 4 * at)
        builder.store(builder.ashr(total, COUNTER(32)), carry)
    return Word(code, builder.trunc(builder.load(carry), ir.IntType(64)))


def _divided(code: Code, size: Value, first: Word, second: Word) -> Value:
    """`size / (first * second)`, with its last bit set if that is inexact."""
    builder, quotient = code.builder, code.buffer(_HEAD.itemsize)
    quotient.store(size)
    short = first.min(_LONG_DIVISOR) * second.min(_LONG_DIVISOR)
    with code.when((short > 1) & (short < _LONG_DIVISOR)):
        rest = code.variable(0)
        with code.range(0, _HEAD_DIGITS) as at:
            digit = quotient + 4 * (_HEAD_DIGITS - 1 - at)
            dividend = rest << 32 | code.word(digit.load(INT))
            digit.store(builder.trunc((dividend // short).value, INT))
            rest.set(dividend % short)
        quotient[0] |= rest.not_equal(0)
    with code.when(short >= _LONG_DIVISOR):  # LLVM divides such wide integers bit by bit.
        divisor = builder.mul(*[builder.zext(each.value, size.type) for each in (first, second)])
        whole = builder.udiv(size, divisor)
        is_inexact = builder.icmp_unsigned("!=", builder.mul(whole, divisor), size)
        quotient.store(builder.or_(whole, builder.zext(is_inexact, size.type)))
    return quotient.load(size.type)


def _round(plan: View, counters: Word, digits: Word, count: Word, high: Word, low: Word) -> None:
    """Store the sum of the counters at `high` and `low`, and clear them. The words before `digits` must be zero."""
    code, builder, head = counters.code, counters.code.builder, ir.IntType(_HEAD.bits)
    ordinary = counters + 16 * SPECIAL_COUNTERS
    skipped, length = _used(ordinary, plan.counters - SPECIAL_COUNTERS)
    sign = _carried(ordinary + 16 * skipped, length, digits)

    def digit(at: Word) -> Word:
        return code.word(digits.load(INT, 4 * at))

    # The head's top digit holds only the sign, and its last bit tells whether any digits below it are set.
    top, below = code.variable(length - 1), code.variable(0)
    with code.repeat(lambda: (top > 0) & digit(top - 1).equal(sign & 0xFFFFFFFF)):
        top.set(top - 1)
    top.set(top.max(1))
    first = top + 1 - _HEAD_DIGITS
    with code.range(0, first) as at:
        below.set(below | digit(at))
    value = builder.or_(digits.load(head, 4 * first), builder.zext(code.truth(below), head))
    high[0], low[0] = 0, 0
    with builder.if_then(builder.icmp_unsigned("!=", value, head(0))):
        size = _divided(code, builder.select(code.truth(sign), builder.neg(value), value), count, plan.denominator)
        inputs = [splat(builder, each, 1) for each in (size, (plan.lowest + 32 * (skipped + first)).value)]
        parts = TargetLowering(code, 1, high).expand_all(_nearest, [_HEAD, I64], inputs)
        for place, part in zip((high, low), parts, strict=True):
            place.store(part)
            place[0] ^= sign << 63
    # The special counters count infinities of each sign, and NaNs.
    above, under, invalid = (counters[2 * at].not_equal(0) for at in range(SPECIAL_COUNTERS))
    with code.when(above | under | invalid):
        infinity = above.select(_bits(math.inf), _bits(-math.inf))
        high[0], low[0] = (invalid | above & under).select(_bits(math.nan), infinity), 0
        for special in range(SPECIAL_COUNTERS):
            counters[2 * special] = 0


@routine
def settle(code: Code, address: Word, pass_: Word, given: Word) -> int:
    """Tally and round each row in doubt. A rehearsal takes the first row, so that the pass's layout is chosen."""
    call, tile, plan = View(address, Call), Space(given), View(pass_, PassPlan).settling
    kept, doubts, any_doubt = tile.kept_count(), tile.addresses[plan.doubt], code.variable(call.is_rehearsal)
    rows = call.is_rehearsal.select(1, tile.size(0, kept))
    with code.range(0, rows, 2) as row:  # A word holds two flags. States are padded with their identity.
        any_doubt.set(any_doubt | doubts.at(4 * row))
    code.leave_if(any_doubt.equal(0), 0)

    single, words = Space.with_room(code, tile.count, tile.cursors), 3 * plan.counters + _HEAD_DIGITS
    counters = code.words(words)
    with code.range(0, words) as at:
        counters[at] = 0
    digits = counters + 16 * plan.counters + 4 * _HEAD_DIGITS
    with code.range(0, rows) as row, code.when(call.is_rehearsal | code.word(doubts.load(INT, 4 * row))):
        single.assign(tile)
        rest = code.variable(row)
        with single.loops(0, kept) as (_, loop):
            extent = loop.extent
            single.narrow(loop, rest % extent, 1)
            rest.set(rest // extent)
        single.addresses[plan.scratch] = counters
        code.call(call.plan.run_pass, address, pass_, single.address)
        code.leave_if(call.failure, 0)
        count = plan.length.select(plan.length, tile.size(kept))
        _round(plan, counters, digits, count, single.addresses[plan.high], single.addresses[plan.low])
    return 0
