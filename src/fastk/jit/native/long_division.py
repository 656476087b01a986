"""The leading bits of a quotient of two sums of products of floats, in integers as long as they need to be.

This is the last resort of a formula, for the rare element that no estimate decides. It takes about a microsecond.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from fastk.ir.quotients import FLOAT_BITS, LEAST_PLACE, Quotient
from fastk.jit.codegen.code import WORD, Code, View, Word, WordLike, routine

_DOUBLE_WORD = ir.IntType(128)


@routine
def _combine(code: Code, target: Word, length: Word, a: Word, p: Word, b: Word, q: Word) -> Word:
    """`target = a * p + b * q` for integers of `length` words, lowest first. The words `p` and `q` have under 62 bits.

    It gives the sign of the result.
    """
    builder, carry, any_bits = code.builder, code.variable(0), code.variable(0)
    with code.range(0, length) as at:
        total = builder.sext(carry.value, _DOUBLE_WORD)
        for digits, factor in (a, p), (b, q):
            wide = builder.zext(digits[at].value, _DOUBLE_WORD), builder.sext(factor.value, _DOUBLE_WORD)
            total = builder.add(total, builder.mul(*wide))
        target[at] = Word(code, builder.trunc(total, WORD))
        carry.set(Word(code, builder.trunc(builder.lshr(total, _DOUBLE_WORD(64)), WORD)))
        any_bits.set(any_bits | target[at])
    return (target[length - 1] < 0).select(-1, any_bits.not_equal(0))


@contextmanager
def _each_factor(product: View, floats: Word) -> Iterator[tuple[Word, Word]]:
    """Each factor as `odd * 2**exponent`."""
    with floats.code.each(product.factors) as (_, index):
        bits = floats[index]
        biased = bits >> 52 & 0x7FF
        size = bits & (1 << 52) - 1 | biased.not_equal(0) << 52
        zeros = size.select(size.trailing_zeros(), 0)
        yield (bits < 0).select(-(size >> zeros), size >> zeros), size.select(biased.max(1) + zeros - 1075, 0)


def _span(product: View, floats: Word) -> tuple[Word, Word]:
    """The place of the product's last bit, and one above its first."""
    code = floats.code
    last, length = code.variable(product.exponent), code.variable(abs(product.multiple).bit_length())
    with _each_factor(product, floats) as (odd, exponent):
        last.set(last + exponent)
        length.set(length + abs(odd).bit_length())
    return last.get(), last + length


@routine
def divide(code: Code, arguments: Word, failed: Word) -> Word:
    """One word of the answer to a `Quotient`. The arguments are its address, the word's number, and the floats."""
    quotient, floats = View(arguments[0], Quotient), arguments + 16
    lowest, highest = code.variable(1 << 30), code.variable(-1 << 30)
    with code.each(quotient.products) as (_, product):
        last, first = _span(product, floats)
        lowest.set(lowest.min(last))
        highest.set(highest.max(first))
    length = (highest - lowest >> 6) + 2  # The spare word holds carries and the sign.

    def combine(target: Word, a: Word, p: WordLike, b: Word | None = None, q: WordLike = 0) -> Word:
        return code.call(_combine(), target, length, a, p, a if b is None else b, q)

    with code.memory(24 * length, 1024) as above:
        failed[0] = above.equal(0)
        code.leave_if(failed[0], 0)
        below, scratch = above + 8 * length, above + 16 * length
        combine(above, above, 0)
        combine(below, below, 0)
        with code.each(quotient.products) as (_, product):
            place, total = _span(product, floats)[0] - lowest, product.is_below.select(below, above)
            combine(scratch, scratch, 0)
            scratch[place >> 6] = code.constant(1) << (place & 63)
            with _each_factor(product, floats) as (odd, _):
                combine(scratch, scratch, odd)
            combine(total, total, 1, scratch, product.multiple)
        is_negative = combine(above, above, 1) < 0
        rest_sign = code.variable(combine(above, above, is_negative.select(-1, 1)))
        code.leave_if(combine(below, below, 1) <= 0, 0)  # Only a lane that holds no element can have that.

        # Scale the divisor until the quotient is under 1, and then find its bits one by one.
        place, low, high = code.variable(0), code.variable(0), code.variable(0)
        with code.repeat(lambda: combine(scratch, above, 1, below, -1) >= 0):
            combine(below, below, 2)
            place.set(place + 1)

        def append(bit: Word) -> None:
            high.set((high << 1 | low >> 63) & 3 | (high > 1) << 2)
            low.set(low << 1 | bit)
            place.set(place - 1)

        def lacks_bits() -> Word:
            for_float = (low >> FLOAT_BITS - 2).equal(0) & (place > LEAST_PLACE + 1) & (low | rest_sign).not_equal(0)
            return quotient.is_for_float.select(for_float, place > -1)

        with code.repeat(lacks_bits):
            bit = combine(scratch, above, 2, below, -1) >= 0
            rest_sign.set(combine(above, above, 2, below, -bit))
            append(bit)
        append(rest_sign.get())
        answer = arguments[1].select(place << 8 | is_negative << 7 | high, low)
    return answer
