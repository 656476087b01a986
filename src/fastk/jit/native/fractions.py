"""`core.scalars.as_fraction` in native code, for numbers that come with each call."""

from llvmlite import ir

from fastk.core.scalars import MAX_DENOMINATOR
from fastk.jit.codegen.code import WORD, Code, Value, View, Word, routine
from fastk.jit.native.call_records import ValueWords

_DOUBLE = ir.DoubleType()


@routine
def find_fraction(code: Code, address: Word, is_single: Word) -> int:
    """Fill in the fraction of the `ValueWords` at `address`, by walking its continued fraction.

    Remainders of floats are exact, and so is every term that is needed.
    """
    builder, number = code.builder, View(address, ValueWords)
    value = builder.bitcast(number.value.value, _DOUBLE)
    size = code.intrinsic("fabs.f64", _DOUBLE, value)

    def real(word: Word) -> Value:
        return builder.sitofp(word.value, _DOUBLE)

    def holds(relation: str, a: Value, b: Value) -> Word:
        return code.word(builder.fcmp_ordered(relation, a, b))

    def is_near(term: Word) -> Word:
        """Whether the fraction with this last term rounds to the number."""
        quotient = builder.fdiv(real(p0 + term * p1), real(q0 + term * q1))
        single = builder.fpext(builder.fptrunc(quotient, ir.FloatType()), _DOUBLE)
        return holds("==", builder.select(code.truth(is_single), single, quotient), size)

    # A number that stands for no simple fraction is its own numerator.
    number.numerator, number.denominator = number.value, Word(code, builder.bitcast(_DOUBLE(1), WORD))
    code.leave_if(holds(">=", size, _DOUBLE(2.0**52)), 0)
    whole = Word(code, builder.fptosi(size, WORD))
    # p0/q0 and p1/q1 are the last two convergents, and `earlier` and `later` the remainders of Euclid's algorithm.
    p0, q0, p1, q1 = (code.variable(each) for each in (1, 0, whole, 1))
    earlier, later = code.slot(_DOUBLE), code.slot(_DOUBLE)
    builder.store(_DOUBLE(1), earlier)
    builder.store(builder.fsub(size, real(whole)), later)
    with code.repeat(lambda: holds(">", builder.load(later), _DOUBLE(0))):
        a, b = builder.load(earlier), builder.load(later)
        quotient = code.intrinsic("minnum.f64", _DOUBLE, builder.fdiv(a, b), _DOUBLE(2 * MAX_DENOMINATOR))
        guess = Word(code, builder.fptosi(quotient, WORD))
        rest = code.intrinsic("fma.f64", _DOUBLE, real(-guess), b, a)
        is_over = holds("<", rest, _DOUBLE(0))  # The quotient was rounded up to a whole number.
        term = (guess - is_over).min((MAX_DENOMINATOR - q0) // q1)
        with code.when((term > 0) & is_near(term)):
            low, high = code.variable(0), code.variable(term)
            with code.repeat(lambda: high - low > 1):  # A smaller term may be near enough too.
                middle = low + high >> 1
                suffices = is_near(middle)
                low.set(suffices.select(low, middle))
                high.set(suffices.select(middle, high))
            number.numerator = Word(code, builder.bitcast(real(p0 + high * p1), WORD)) | number.value & -(1 << 63)
            number.denominator = Word(code, builder.bitcast(real(q0 + high * q1), WORD))
            code.leave(0)
        code.leave_if(term < guess - is_over, 0)  # The next denominator would be too large.
        for older, newer in (p0, p1), (q0, q1):
            following = older + term * newer
            older.set(newer)
            newer.set(following)
        builder.store(b, earlier)
        builder.store(builder.select(code.truth(is_over), builder.fadd(rest, b), rest), later)
    return 0
