"""The entry for compiled callers, which have no Python objects and may not hold the GIL.

They describe each operand in a `Given`. Python serves the first call of each signature, and leaves a `Binding`: the
plan that it used, with all else that the plan reads. Later calls put their operands into a copy of that for `serve`.
"""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from fastk.jit.codegen.code import WORD, Code, Items, View, Word, WordLike, machine_code, routine, size_of
from fastk.jit.native import internals as py
from fastk.jit.native.call_records import Arguments, Call, NumberStep, Part, Refusal, ValueWords
from fastk.jit.native.entry import fails_guards, is_finite, sign_array
from fastk.jit.native.measuring import Measuring
from fastk.jit.native.pinning import Pinned
from fastk.jit.native.plan_records import Plan
from fastk.jit.native.serving import SERVED, serve, set_exception

_DOUBLE, _WITHOUT_SIGN = ir.DoubleType(), (1 << 63) - 1
_BITS_OF_2_TO_53, _BITS_OF_INFINITY = 1023 + 53 << 52, 2047 << 52


class Given(NamedTuple):
    """An operand of a compiled caller: a number, or an array with its fields in the order in which NumPy has them."""

    data: int
    ndim: int
    shape: int
    strides: int
    #: NumPy's character for a number's type, or 0.
    kind: int
    #: This lies where NumPy has the dtype. Numba's typing has checked that, so the size is enough for a signature.
    itemsize: int
    #: `C_CONTIGUOUS` if the caller knows that it is.
    flags: int
    #: A number as two float64s, and as an integer if it is one.
    value: int
    second: int
    whole: int


class Place(NamedTuple):
    """The index of a `Given`, and the position among a plan's arguments that it fills."""

    origin: int
    position: int


class Binding(NamedTuple):
    """A plan, and the arguments with which Python has run it."""

    #: The address of the binding that was made before this one, or 0.
    next: int
    #: It serves calls whose key starts with these words.
    key: list[int]
    plan: Pinned
    #: The plan's arguments: how many there are, their `ValueWords` and then their arrays.
    size: int
    words: bytes
    #: Where the given operands go.
    places: list[Place]
    #: The routine from `deriving` that works out other numbers from the given ones, or 0.
    derive: int


class Bindings(NamedTuple):
    """A linked list. Python only ever puts a binding in front of the others, so it can be read without a lock."""

    latest: int
    #: Compiled callers find the routines here, so that they hold no address and can be cached.
    run: int
    measure: int


class DeferredCall(NamedTuple):
    """A call that is left to Python."""

    given: int
    size: int
    #: Whether only the results' shapes are wanted, and whether no binding matched.
    is_measuring: bool
    is_unbound: bool
    #: The key holds the signature, the numbers and the extents. The three fields after it tell where each ends.
    key: int
    signature: int
    numbers: int
    extents: int


def _is_exact_float(bits: Word, is_whole: Word) -> Word:
    """Whether a float64 is finite, and if it stands for an integer, small enough to hold that exactly."""
    return bits & _WITHOUT_SIGN < is_whole.select(_BITS_OF_2_TO_53, _BITS_OF_INFINITY)


@machine_code
def deriving(steps: tuple[NumberStep, ...], results: tuple[tuple[int, int], ...]) -> Code:
    """`derive(given, values)` writes each of the `results`, a position among the values and the step that gives it.

    It returns whether all are exact, and so equal to Python's.
    """
    code = Code("derive", 2)
    (given, values), builder, are_exact, words = code.arguments, code.builder, code.constant(1), list[Word]()
    for kind, left, right, is_whole in steps:
        if kind in ("given", "constant"):
            bits = Items(given, Given)[left].value if kind == "given" else code.constant(left)
        else:
            a, b = (builder.bitcast(words[each].value, _DOUBLE) for each in (left, right))
            bits = Word(code, builder.bitcast(getattr(builder, kind)(a, b), WORD))
        words.append((bits & _WITHOUT_SIGN).select(bits, 0) if is_whole else bits)  # An int has no negative zero.
        are_exact &= _is_exact_float(bits, code.constant(int(is_whole)))
    for position, step in results:
        Items(values, ValueWords)[position].value = words[step]
    code.leave(are_exact)
    return code


def _is_contiguous(array: View) -> Word:
    """Whether NumPy would flag it as C-contiguous."""
    code = array.address.code
    step, differs = code.variable(array.itemsize), code.variable(0)
    with code.range(0, array.ndim) as back:
        axis = array.ndim - 1 - back
        differs.set(differs | array.shape[axis].not_equal(1) & array.strides[axis].not_equal(step))
        step.set(step * array.shape[axis])
    return differs.equal(0) | step.equal(0)


def _keyed(code: Code, given: Word, count: Word, **fields: WordLike) -> View:
    """The `DeferredCall` for these operands, of which the first `count` go into its key."""
    room, length = code.variable(1), code.variable(1)

    def each_operand(visit: Callable[[View], None]) -> Word:
        with code.range(0, count) as at:
            visit(Items(given, Given)[at])
        return length.get()

    each_operand(lambda operand: room.set(room + 4 + 2 * operand.ndim))
    key = code.words(room)

    def add(word: WordLike) -> None:
        key[length] = word
        length.set(length + 1)

    def add_signature(operand: View) -> None:
        with code.either(operand.kind) as (number, array):
            with number:
                is_plain = _is_exact_float(operand.value, operand.whole) & is_finite(operand.second)
                add(-2 * operand.kind - is_plain)  # The first word of an array is positive.
            with array:
                with code.when(operand.flags.equal(0)):
                    operand.flags = py.C_CONTIGUOUS * _is_contiguous(operand)
                sign_array(operand.address - py.DATA, add, is_exact_shape=count * 0)

    def add_number(operand: View) -> None:
        with code.when(operand.kind):
            for word in operand.value, operand.second, operand.whole:
                add(word)

    def add_extents(operand: View) -> None:
        with code.range(0, operand.ndim) as axis:
            add(operand.shape[axis])

    key[0] = count
    signature, numbers, extents = map(each_operand, (add_signature, add_number, add_extents))
    return code.new(DeferredCall, given=given, key=key, signature=signature, numbers=numbers, extents=extents, **fields)


@routine
def _with_binding(code: Code, address: Word, given: Word, action: Word, context: Word) -> Word:
    """`action(arguments, plan, context)` on the binding's arguments, with the given ones in their places."""
    binding = View(address, Binding)
    words = len(ValueWords._fields) + 2  # Each argument has its values, and two words for its arrays.
    values = code.words(words * binding.size + 2 * View(binding.plan, Plan).outputs.count)
    arrays = values + binding.size * size_of(ValueWords)
    code.copy(values, binding.words, 8 * words * binding.size)
    with code.each(binding.places) as (_, place):
        operand = Items(given, Given)[place.origin]
        value = Items(values, ValueWords)[place.position]
        is_long = operand.whole * _is_exact_float(operand.value, operand.whole).equal(0)
        value.value, value.second = operand.value, is_long.select(operand.whole, operand.second)
        arrays[2 * place.position] = operand.address - py.DATA  # As if the `Given` lay inside an array object.
    with code.when(binding.derive):
        code.leave_if(code.call(binding.derive, given, values).equal(0), Refusal.MISS)
    code.leave_if(fails_guards(View(binding.plan, Plan), values), Refusal.MISS)
    arguments = code.new(Arguments, arrays=arrays, values=values, part=code.new(Part, **Part()._asdict()).address)
    return code.call(action, arguments.address, binding.plan, context)


@routine
def _write_shapes(code: Code, arguments: Word, plan: Word, results: Word) -> int:
    """Write each result's shape into its `Given`. Python has checked the ranks."""
    measuring = Measuring(code, arguments, plan)
    measuring.measure()
    with code.each(measuring.plan.outputs) as (at, output), code.each(output.axes) as (_, own):
        extent = (own.extent < 0).select(measuring.extents[own.loop.max(0)], own.extent)
        Items(results, Given)[at].shape[own.axis] = extent
    return SERVED


def _bound(code: Code, bindings: Word, deferred: View, action: int, context: Word) -> Word:
    """The outcome of `action` with the first binding that suits, or else `Refusal.MISS`."""
    outcome, candidate = code.variable(Refusal.MISS), code.variable(View(bindings, Bindings).latest)
    code.builder.fence("acquire")
    with code.repeat(lambda: outcome.equal(Refusal.MISS) & candidate.not_equal(0)):
        binding = View(candidate, Binding)
        differs = code.variable(binding.key.count > deferred.extents)
        with code.range(0, binding.key.count.min(deferred.extents)) as at:
            differs.set(differs | binding.key[at] ^ deferred.key[at])
        with code.when(differs.equal(0)):
            outcome.set(code.call(_with_binding(), binding.address, deferred.given, action, context))
        candidate.set(binding.next)
    deferred.is_unbound = outcome.equal(Refusal.MISS)
    return outcome.get()


@routine
def _leave_to_python(code: Code, visit: Word, deferred: Word, failed: Word) -> Word:
    """Calls `visit` with the deferred call's address, unless a call has `failed`, and then with any exception.

    The exception stays set. Returns whether there is one.
    """
    lock, error = code.api("PyGILState_Ensure"), code.buffer(24)
    with code.when(code.api("PyErr_Occurred").equal(0)), code.either(failed) as (raising, serving):
        with raising:
            set_exception(View(failed, Call))
        with serving, code.when(address := code.api("PyLong_FromLongLong", deferred)):
            code.api("Py_DecRef", code.api("PyObject_CallOneArg", visit, address))
            code.api("Py_DecRef", address)
    with code.when(has_failed := code.api("PyErr_Occurred")):
        code.api("PyErr_Fetch", error, error + 8, error + 16)
        code.api("PyErr_NormalizeException", error, error + 8, error + 16)
        code.api("Py_DecRef", code.api("PyObject_CallOneArg", visit, error[1]))
        code.api("PyErr_Restore", error[0], error[1], error[2])
    code.api("PyGILState_Release", lock)
    return has_failed


@routine
def run(code: Code, bindings: Word, visit: Word, given: Word, sources: Word, count: Word) -> Word:
    """Runs on `count` operands, of which the first are `sources`. Returns 0, or else a Python exception is set."""
    deferred, failed = _keyed(code, given, count, size=count), code.buffer(size_of(Call))
    outcome = _bound(code, bindings, deferred, serve(), failed)
    code.leave_if(outcome.equal(SERVED), 0)
    return code.call(_leave_to_python(), visit, deferred.address, outcome.select(0, failed))


@routine
def measure(code: Code, bindings: Word, visit: Word, given: Word, sources: Word, count: Word) -> Word:
    """Like `run`, but it only writes the shapes that the results need."""
    deferred = _keyed(code, given, sources, size=count, is_measuring=1)
    outcome = _bound(code, bindings, deferred, _write_shapes(), given + sources * size_of(Given))
    code.leave_if(outcome.equal(SERVED), 0)
    return code.call(_leave_to_python(), visit, deferred.address, 0)
