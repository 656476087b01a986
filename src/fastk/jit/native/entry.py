"""The native entry: a built-in function that finds the plan for its arguments, and has it serve them.

It sorts each argument into the call's *signature*, which selects a plan, and its *values*, which do not:

| Argument | Signature | Value |
| an array | its type, its rank, which extents are 1, and the order and signs of its strides | |
| a packed tensor | the identity of its `Packing`, its rank, and which extents are 1 | where any listed values lie |
| a finite number | its type | the number |
| a `QuantizationInfo`, also a tensor's | its form, and the first argument with an equal one | its two words |
| a `Table` | its form | the address of its entries, and its serial number |
| a tuple | its items' identities | |
| anything else | its identity | |
"""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from llvmlite import ir

from fastk.core.numbers import Table
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import MAX_DENOMINATOR, MAX_NUMERATOR, VARIABLE_TYPES
from fastk.core.tensors import CustomTensor, QTensor
from fastk.jit.codegen.code import INT, WORD, Code, Items, View, Word, WordLike, routine, size_of
from fastk.jit.codegen.emitter import TargetLowering
from fastk.jit.codegen.engine import compiled_once
from fastk.jit.native import internals as py
from fastk.jit.native.call_records import (
    MAX_ARGUMENTS,
    MAX_RESULTS,
    MAX_SIGNATURE,
    Arguments,
    Mode,
    Part,
    PartBytes,
    Refusal,
    ValueWords,
)
from fastk.jit.native.plan_records import PLAN_BUCKETS, Plan, in_order
from fastk.jit.native.serving import SERVED, serve

#: The items of an entry's state, beside the callbacks.
_PLANS, _TAKES_OUT = 0, 4
#: The most items of a tuple that is known by them, and the most words that one argument adds to a signature.
_LONGEST_TUPLE, _LONGEST_ARGUMENT = 64, 3 * 64 + 8
#: An identity is a multiple of 8. Each other kind of word has its own low bits, so that it cannot be taken for one.
_CODED_TYPE, _VALUE_TYPE, _DTYPE, _NOT_FINITE, _FORM, _LONG_INTEGER, _TUPLE_LENGTH = range(1, 8)
_DOUBLE, _EXPONENT = ir.DoubleType(), 0x7FF << 52


def _is_any(kind: Word, *classes: object) -> Word:
    return sum((kind.equal(py.address_of(cls)) for cls in classes[1:]), kind.equal(py.address_of(classes[0])))


def _added(digest: Word, word: WordLike) -> Word:
    """A quick step of a hash, which only has to spread plans over buckets."""
    return (digest << 7 | digest >> 57) + word


def _mixed(digest: Word) -> Word:
    """The final step of a hash. It leaves the lowest bit clear for `is_exact_shape`."""
    return (digest ^ digest >> 32) * 0x2545F4914F6CDD1D >> 24 << 1


def sign_array(array: Word, add: Callable[[WordLike], None], is_exact_shape: Word) -> None:
    """`add` the words of an array's signature. With `is_exact_shape`, those include every extent and stride."""
    code, shape, strides = array.code, array.at(py.SHAPE), array.at(py.STRIDES)
    ndim, flags = code.word(array.load(INT, py.NDIM)), code.word(array.load(INT, py.FLAGS))
    ones = code.variable(0)  # A bit for each axis, which is set if its extent is 1.
    with code.range(0, ndim) as axis:
        ones.set(2 * ones + shape[axis].equal(1))
    add(array.at(py.DTYPE) + _DTYPE)
    add(ones << 24 | ndim << 16 | flags & (py.C_CONTIGUOUS | py.WRITEABLE))
    with code.when(ndim > 40):  # The shift has lost some of those bits.
        add(ones)
    # Unless the array is in C order, each axis adds the rank of its stride by size, and its sign.
    is_plain = flags & py.C_CONTIGUOUS & is_exact_shape.equal(0)
    with code.range(0, is_plain.select(0, ndim)) as axis, code.when(shape[axis].not_equal(1)):
        stride, rank = strides[axis], code.variable(0)
        with code.range(0, ndim) as other:
            rank.set(rank + (shape[other].not_equal(1) & (abs(strides[other]) < abs(stride))))
        add(4 * rank + 2 * (stride > 0) + (stride < 0))
        with code.when(is_exact_shape):
            add(shape[axis])
            add(stride)


def fails_guards(plan: View, values: Word) -> Word:
    code, fails = values.code, values.code.variable(0)
    with code.each(plan.guards) as (_, guard):
        bits = values[guard.word]
        size = bits & (1 << 63) - 1
        word = guard.of_size.select(size, in_order(bits))
        fails.set(fails | (word < guard.low) | (word > guard.high))
    with code.each(plan.ordered) as (_, pair):
        low, high = (in_order(Items(values, ValueWords)[at].value) for at in (pair.low, pair.high))
        fails.set(fails | (low > high))
    return fails.get()


def is_finite(bits: Word) -> Word:
    return (bits & _EXPONENT).not_equal(_EXPONENT)


class _Signing:
    """Sorts a call's arguments into its signature, whose first word is its hash, and its values."""

    def __init__(self, code: Code, objects: Word, count: Word, part: View) -> None:
        self.code, self.objects, self.part = code, objects, part
        self.signature, self.length = code.buffer(8 * MAX_SIGNATURE), code.variable(1)
        self.arrays, self.values = code.words(2 * (count + MAX_RESULTS)), code.words(len(ValueWords._fields) * count)
        #: The form of each argument's quantization, or 0.
        self.forms = code.words(count)
        #: The running hashes of the signature and of the values.
        self.digest, self.of_values = code.variable(0), code.variable(0)

    def add(self, word: WordLike) -> None:
        self.signature[self.length] = word
        self.digest.set(_added(self.digest, word))
        self.length.set(self.length + 1)

    def value(self, position: Word) -> View:
        return Items(self.values, ValueWords)[position]

    def add_value(self, position: Word, value: WordLike, second: WordLike = 0) -> None:
        self.value(position).value, self.value(position).second = value, second
        self.of_values.set(_added(self.of_values, value + second))

    def add_argument(self, position: Word) -> None:
        code, argument = self.code, self.code.variable(self.objects[position])
        kind, coding = argument.at(py.TYPE), code.variable(0)
        self.forms[position] = 0
        with (
            code.when(kind.not_equal(py.address_of(np.ndarray))),
            code.either(_is_any(kind, type(None), str)) as (plain, other),
        ):
            with plain:
                self.add(argument)
            with other:
                is_coded = _is_any(kind, QTensor, CustomTensor) | _is_any(kind.at(py.BASE_TYPE), QTensor)
                with code.when(is_coded), code.when(argument.at(py.CODES)):
                    self.arrays[2 * position + 1] = argument.at(py.ARRAYS)
                    self.add(kind + _CODED_TYPE)
                    coding.set(argument.at(py.CODING))
                    argument.set(argument.at(py.CODES))
                    self.value(position).value = argument.at(py.DATA)
                with code.when(argument.at(py.TYPE).not_equal(py.address_of(np.ndarray))):
                    coding.set(argument)
                with code.either(coding.at(py.TYPE).equal(py.address_of(QuantizationInfo))) as (quantization, another):
                    with quantization:
                        self.add_quantization(position, coding.get())
                    with another:
                        self.add_other(position, coding.get())
        with code.when(argument.at(py.TYPE).equal(py.address_of(np.ndarray))):
            self.arrays[2 * position] = argument
            sign_array(argument.get(), self.add, self.part.is_exact_shape)

    def add_quantization(self, position: Word, quantization: Word) -> None:
        code, words = self.code, quantization.at(py.QUANTIZATION_WORDS) + py.BYTES_DATA
        self.forms[position], first = words[0], code.variable(position)
        self.add_value(position, words[1], words[2])
        with code.range(0, position) as at, code.when(self.forms[at].equal(words[0])):
            is_equal = self.value(at).value.equal(words[1]) & self.value(at).second.equal(words[2])
            first.set(is_equal.select(at.min(first), first))
        self.add(words[0] << 12 | first << 3 | _FORM)
        self.arrays[2 * position + 1] = quantization.at(py.QUANTIZATION_ARRAYS)

    def add_other(self, position: Word, argument: Word) -> None:
        """A number is a value, unless neither a float64 nor an int64 holds it.

        A short tuple counts by its items, and the rest by identity.
        """
        code, identity, kind = self.code, self.code.variable(argument), argument.at(py.TYPE)
        with code.when(_is_any(kind, *VARIABLE_TYPES)):
            value, second, is_exact, long = self.read_number(argument, kind)
            with code.when(is_exact):
                identity.set(kind + _VALUE_TYPE)
                self.add_value(position, value, second)
                with code.when((is_finite(value) & is_finite(second)).equal(0)):
                    for word in kind + _NOT_FINITE, value, second:
                        self.add(word)
            with code.when(long):
                identity.set(kind + _LONG_INTEGER)
                self.add_value(position, value, long)
        with code.when(kind.equal(py.address_of(Table))):
            identity.set(argument.at(py.TABLE_FORM))
            serial = code.api("PyLong_AsLongLong", argument.at(py.TABLE_SERIAL))
            self.add_value(position, argument.at(py.TABLE_ENTRIES) + py.BYTES_DATA, serial << 32)
        with code.when(kind.equal(py.address_of(tuple))), code.when(argument.at(py.LENGTH) <= _LONGEST_TUPLE):
            identity.set(8 * argument.at(py.LENGTH) + _TUPLE_LENGTH)
            self.add(kind + _VALUE_TYPE)
            with code.range(0, argument.at(py.LENGTH)) as index:
                self.add((argument + py.TUPLE_ITEMS)[index])
        self.add(identity)

    def read_number(self, number: Word, kind: Word) -> tuple[Word, Word, Word, Word]:
        """The bits of a number's two parts as float64s, whether those stand for it, and else its int64 or 0."""
        code, builder = self.code, self.code.builder
        value, second, is_exact, long = (code.variable(each) for each in (0, 0, 1, 0))

        def as_double(name: str) -> Word:
            function = builder.inttoptr(
                code.raw(py.symbol(f"python {name}")), ir.FunctionType(_DOUBLE, [WORD]).as_pointer()
            )
            return Word(code, builder.bitcast(builder.call(function, [number.value]), WORD))

        def as_integer(integer: Word) -> tuple[Word, Word]:
            overflow = code.buffer(8)
            return code.api("PyLong_AsLongLongAndOverflow", integer, overflow), code.word(overflow.load(INT)).equal(0)

        with code.when(_is_any(kind, float, np.float64)):
            value.set(number.at(py.FLOAT_VALUE))
        with code.when(kind.equal(py.address_of(np.float32))):
            target = TargetLowering(code, 1, number)
            with target.in_ieee_mode():  # The caller's could take a subnormal for zero.
                value.set(as_double("PyFloat_AsDouble"))
        with code.when(_is_any(kind, complex, np.complex128)):
            value.set(as_double("PyComplex_RealAsDouble"))
            second.set(as_double("PyComplex_ImagAsDouble"))
        with code.when(_is_any(kind, *[each for each in VARIABLE_TYPES if issubclass(each, int | np.integer)])):
            whole, fits = as_integer(number)
            is_exact.set(fits & (whole > -(1 << 53)) & (whole < 1 << 53))
            long.set((fits > is_exact).select(whole, 0))
            value.set(Word(code, builder.bitcast(builder.sitofp(whole.value, _DOUBLE), WORD)))
        with code.when(kind.equal(py.address_of(Fraction))):
            (n, n_fits), (d, d_fits) = (as_integer(number.at(each)) for each in (py.NUMERATOR, py.DENOMINATOR))
            is_exact.set(n_fits & d_fits & (n > -MAX_NUMERATOR) & (n < MAX_NUMERATOR) & (d <= MAX_DENOMINATOR))
            with TargetLowering(code, 1, number).in_ieee_mode():
                terms = [builder.sitofp(code.opaque(each, stays=True).value, _DOUBLE) for each in (n, d)]
                value.set(code.opaque(Word(code, builder.bitcast(builder.fdiv(*terms), WORD)), stays=True))
        return value.get(), second.get(), is_exact.get(), long.get()

    def finish(self) -> Word:
        """Put the signature's hash into its first word, and return the hash of the signature and the values."""
        self.signature[0] = _mixed(self.digest) + self.part.is_exact_shape
        return self.signature[0] + _mixed(self.of_values)

    def suits(self, plan: View) -> Word:
        code, known = self.code, plan.signature
        differs = code.variable(known.count ^ self.length | known[0] ^ self.signature[0])
        with code.when(differs.equal(0)):
            with code.range(1, self.length) as index:
                differs.set(differs | known[index] ^ self.signature[index])
            differs.set(differs | fails_guards(plan, self.values))
        return differs.equal(0)

    def signed(self, digest: Word, count: Word) -> Word:
        """What `Mode.SIGN` returns."""
        code, size = self.code, count * size_of(ValueWords)
        result = code.api("PyBytes_FromStringAndSize", 0, 8 + size + 8 * self.length)
        with code.when(result):
            (result + py.BYTES_DATA)[0] = digest
            code.copy(result + py.BYTES_DATA + 8, self.values, size)
            code.copy(result + py.BYTES_DATA + 8 + size, self.signature, 8 * self.length)
        return result

    def found(self, planned: Word, count: Word) -> Word:
        """What `Mode.FIND` returns."""
        code, size = self.code, count * size_of(ValueWords)
        words, pair = code.api("PyBytes_FromStringAndSize", 0, size + 16 * count), code.variable(0)
        with code.when(words):
            code.copy(words + py.BYTES_DATA, self.values, size)
            code.copy(words + py.BYTES_DATA + size, self.arrays, 16 * count)
            pair.set(code.api("PyTuple_New", 2))
        with code.when(pair), code.range(0, 2) as at:
            (pair + py.TUPLE_ITEMS)[at] = at.select(words, planned)
            code.api("Py_IncRef", at.select(words, planned))
        code.api("Py_DecRef", words)
        return pair.get()


def _served(signing: _Signing, state: Word, arguments: View, digest: Word, count: Word) -> Word:
    """What `serve` gives with the first plan that suits the call, or else `Refusal.MISS`.

    A plan for just these values is filed under their `digest`. After those come the plans under the signature's hash.
    """
    code = signing.code
    outcome, attempt = code.variable(Refusal.MISS), code.variable(0)
    with code.repeat(lambda: outcome.equal(Refusal.MISS) & (attempt < 2)):
        place = attempt.select(signing.signature[0], digest) >> 1 & PLAN_BUCKETS - 1
        bucket, at = code.variable(state[_PLANS].at(py.LIST_ITEMS)[place]), code.variable(0)
        # Other threads may replace the bucket meanwhile.
        with code.when(is_held := bucket.not_equal(py.address_of(()))):
            bucket.set(code.api("PySequence_GetItem", state[_PLANS], place))
        with code.repeat(lambda: outcome.equal(Refusal.MISS) & (at < bucket.at(py.LENGTH))):
            planned = (bucket + py.TUPLE_ITEMS)[at]
            plan = View(planned.at(py.TUPLE_ITEMS).at(py.BYTES_DATA), Plan)
            with code.when(signing.suits(plan)):
                outcome.set(code.call(serve(), arguments.address, plan.address, 0))
                with code.when(outcome.equal(SERVED)):  # With the GIL, only `Mode.FIND` gives this.
                    outcome.set(signing.found(planned, count))
            at.set(at + 1)
        with code.when(is_held):
            code.api("Py_DecRef", bucket)
        attempt.set(attempt + 1)
    return outcome


@routine
def _entry(code: Code, state: Word, objects: Word, given: Word, keywords: Word) -> Word:
    """A vectorcall function. `state` is the tuple that `native_entry` made."""
    state, count = state + py.TUPLE_ITEMS, code.variable(given)
    part = code.variable(code.new(Part, **Part()._asdict()).address)

    def hand_over(condition: Word, refusal: WordLike) -> None:
        with code.when(condition):
            code.leave(code.api("PyObject_Vectorcall", state[refusal], objects, given, keywords))

    with code.when(keywords):  # The value of `out=` follows the others, just where a kernel takes its result.
        is_out = keywords.at(py.LENGTH).equal(1) & keywords.at(py.TUPLE_ITEMS).equal(state[_TAKES_OUT])
        hand_over(is_out.equal(0), Refusal.MISS)
        count.set(given + 1)
    with code.when(count), code.when(objects[count - 1].at(py.TYPE).equal(py.address_of(PartBytes))):
        count.set(count - 1)
        part.set(objects[count] + py.BYTES_DATA)
    hand_over(count > MAX_ARGUMENTS, Refusal.MISS)

    signing = _Signing(code, objects, count.get(), View(part, Part))
    with code.range(0, count) as position:
        hand_over(signing.length > MAX_SIGNATURE - _LONGEST_ARGUMENT, Refusal.MISS)
        signing.add_argument(position)
    digest = signing.finish()
    with code.when(signing.part.mode.equal(Mode.SIGN)):
        code.leave(signing.signed(digest, count.get()))
    arguments = code.new(
        Arguments, objects=objects, arrays=signing.arrays, values=signing.values, part=part, digest=digest
    )
    outcome = _served(signing, state, arguments, digest, count)
    hand_over((outcome >= Refusal.MISS) & (outcome <= Refusal.HOT), outcome)
    return outcome


@compiled_once
def _maker() -> Callable[[object], Callable[..., Any]]:
    return py.builtin_maker(_entry())


def native_entry(
    plans: list[tuple[Any, ...]],
    on_miss: Callable[..., Any],
    on_overlap: Callable[..., Any],
    on_hot: Callable[..., Any],
    *,
    takes_out: bool = False,
) -> Callable[..., Any]:
    """A function that runs one of `plans`, or passes its arguments on to a callback.

    `plans` has `PLAN_BUCKETS` tuples, whose items start with a plan's address as bytes. With `takes_out`, the last
    argument may be given as `out=`.
    """
    return _maker()((plans, on_miss, on_overlap, on_hot, "out" if takes_out else None))
