"""The native entry: a built-in function that finds the plan for its arguments, checks them, and runs it.

A plan is found by a key that describes every argument: an array by its dtype, writability, shape and strides,
a number by its value, a tuple by its items, and anything else by its identity. So whatever held when the plan
was made holds again, and only the distances between the arrays remain to be checked.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from fastk.core.tensor_info import MAX_DIMENSIONS
from fastk.core.tensors import CodedTensor, CustomTensor, QTensor
from fastk.jit import driver
from fastk.jit.code import INT, Code, Word, WordLike
from fastk.jit.driver import Job
from fastk.jit.engine import compiled_once
from fastk.jit.plan import ABSOLUTE, MAX_ARGUMENTS, MAX_RESULTS, SCRATCH_BASE, Overlap, Plan, PlanField, ResultField

_BODY = object.__basicsize__
_TYPE, _TUPLE_ITEMS, _BYTES_DATA = _BODY - 8, tuple.__basicsize__, bytes.__basicsize__ - 1
_LIST_ITEMS = _BODY + 8
# PyArrayObject's fields, which are part of NumPy's ABI, and CodedTensor's slots, which are sorted by name.
_DATA, _NDIM, _SHAPE, _STRIDES, _, _DTYPE, _FLAGS = range(_BODY, _BODY + 56, 8)
_CODING, _CODES = (_BODY + 8 * sorted(CodedTensor.__slots__).index(name) for name in ("_coding", "data"))
_WRITEABLE, _NEW_FROM_DESCR, _METH_FASTCALL_WITH_KEYWORDS = 0x400, 94, 0x82
_KEY_WORDS, _LONGEST_ARGUMENT = 8192, 2 * MAX_DIMENSIONS + 3


class _State(IntEnum):
    """The items of the tuple that an entry has as its `self`."""

    PLANS = 0
    ON_MISS = 1
    ON_OVERLAP = 2
    PARALLEL_DRIVER = 3
    LATEST = 4


def _python(name: str, result: Any = ctypes.c_void_p, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _new_array_address() -> int:
    get_pointer = _python("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = get_pointer(_multiarray_umath._ARRAY_API, None)
    return ctypes.c_int64.from_address(table + 8 * _NEW_FROM_DESCR).value


def _field(base: Word, offset: int) -> Word:
    return (base + offset)[0]


class _Entry(Code):
    def __init__(self) -> None:
        super().__init__("entry", 4)
        state, self.args, self.count, self.keywords = self.arguments
        self.state = state + _TUPLE_ITEMS
        self.latest = _field(self.state[_State.LATEST], _LIST_ITEMS)
        self.bases, self.key = self.buffer(8 * (MAX_ARGUMENTS + 2)), self.buffer(8 * _KEY_WORDS)
        self.results, self.made = self.buffer(8 * MAX_RESULTS), self.variable(0)

        self.hand_over(self.keywords, _State.ON_MISS)
        plan = self.find_plan(self.describe_arguments())
        self.words = (plan + _TUPLE_ITEMS)[Plan._fields.index("words")] + _BYTES_DATA
        self.check_overlaps()
        self.api("Py_IncRef", plan)  # Another thread may evict it from here on.
        before = self.latest[0]
        with self.when(before.not_equal(plan)):
            self.api("Py_IncRef", plan)
            self.latest[0] = plan
        succeeded = self.variable(self.make_results())
        with self.when(succeeded):
            succeeded.set(self.run((plan + _TUPLE_ITEMS)[Plan._fields.index("raise_failure")]))
        self.api("Py_DecRef", plan)
        with self.when(before.not_equal(plan)):  # Only now, since dropping a plan may run any code.
            self.api("Py_DecRef", before)
        self.leave_if(succeeded & self.made.equal(1), self.results[0])
        returned = self.variable(0)
        with self.when(succeeded):
            returned.set(self.api("PyTuple_New", self.made))
        with self.range(0, self.made) as index, self.either(returned) as (keep, drop):
            with keep:
                (returned + _TUPLE_ITEMS)[index] = self.results[index]
            with drop:
                self.api("Py_DecRef", self.results[index])
        self.leave(returned)

    def api(self, name: str, *arguments: WordLike) -> Word:
        return self.call(ctypes.cast(_python(name), ctypes.c_void_p).value or 0, *arguments)

    def new_array(self, dtype: WordLike, ndim: WordLike, shape: Word, strides: WordLike) -> Word:
        self.api("Py_IncRef", dtype)  # NumPy takes this reference.
        return self.call(_new_array_address(), id(np.ndarray), dtype, ndim, shape, strides, 0, 0, 0)

    def hand_over(self, condition: Word, callback: _State) -> None:
        with self.when(condition):
            self.leave(self.api("PyObject_Vectorcall", self.state[callback], self.args, self.count, self.keywords))

    @contextmanager
    def records(self, field: PlanField, size: int) -> Iterator[Word]:
        start = self.words + self.words[field + 1]
        with self.range(start, start + self.words[field] * (8 * size), 8 * size) as record:
            yield record

    def describe_arguments(self) -> Word:
        """Fill the key, but for its hash, and the arrays' base addresses. Returns the key's length in words."""
        length = self.variable(1)

        def add(word: WordLike) -> None:
            self.key[length] = word
            length.set(length + 1)

        def is_any(kind: Word, *classes: object) -> Word:
            return sum((kind.equal(id(cls)) for cls in classes[1:]), kind.equal(id(classes[0])))

        with self.range(0, self.count) as position:
            self.hand_over((length > _KEY_WORDS - _LONGEST_ARGUMENT) | (position >= MAX_ARGUMENTS), _State.ON_MISS)
            value = self.variable(self.args[position])
            with self.when(is_any(_field(value, _TYPE), QTensor, CustomTensor)):
                add(_field(value, _CODING) + 1)  # Odd, so unlike any object passed by itself.
                value.set(_field(value, _CODES).select(_field(value, _CODES), value))
            type = _field(value, _TYPE)
            with self.either(type.equal(id(np.ndarray))) as (array, other):
                with array:
                    ndim = self.word(value.load(INT, _NDIM))
                    self.bases[position] = _field(value, _DATA)
                    add(ndim | self.word(value.load(INT, _FLAGS)) & _WRITEABLE)
                    add(_field(value, _DTYPE))
                    with self.range(0, ndim) as axis:
                        add(_field(value, _SHAPE)[axis])
                        add(_field(value, _STRIDES)[axis])
                with other:
                    identity, overflow = self.variable(value), self.buffer(8)
                    with self.when(is_any(type, float, np.float64, np.int64)):
                        add(type + 2)
                        identity.set(_field(value, _BODY))
                    with self.when(type.equal(id(np.float32))):
                        add(type + 2)
                        identity.set(self.word(value.load(INT, _BODY)))
                    with self.when(type.equal(id(int))):
                        number = self.api("PyLong_AsLongLongAndOverflow", value, overflow)
                        with self.when(self.word(overflow.load(INT)).equal(0)):
                            add(type + 2)
                            identity.set(number)
                    with self.when(type.equal(id(tuple))), self.when(_field(value, _BODY) <= MAX_DIMENSIONS):
                        add(type + 2)
                        add(_field(value, _BODY))
                        with self.range(0, _field(value, _BODY)) as index:
                            add((value + _TUPLE_ITEMS)[index])
                        identity.set(0)
                    add(identity)
        return length.get()

    def is_for_other_arguments(self, plan: Word, length: Word) -> Word:
        known = (plan + _TUPLE_ITEMS)[Plan._fields.index("key")]
        differs = self.variable(_field(known, _BODY) ^ length * 8)
        with self.range(1, differs.select(0, length)) as index:
            differs.set(differs | (known + _BYTES_DATA)[index] ^ self.key[index])
        return differs.get()

    def find_plan(self, length: Word) -> Word:
        plan = self.variable(self.latest[0])
        with self.when(self.is_for_other_arguments(plan, length)):
            digest = self.variable(0)
            with self.range(1, length) as index:
                digest.set((digest ^ digest >> 32) * 0x2545F4914F6CDD1D + self.key[index])
            self.key[0] = digest >> 4
            with self.when(self.state[_State.PLANS].equal(id(None))):
                self.leave(self.api("PyBytes_FromStringAndSize", self.key, length * 8))
            number = self.api("PyLong_FromLongLong", self.key[0])
            self.leave_if(number.equal(0), 0)
            plan.set(self.api("PyDict_GetItem", self.state[_State.PLANS], number))
            self.api("Py_DecRef", number)
            self.hand_over(plan.equal(0), _State.ON_MISS)
            self.hand_over(self.is_for_other_arguments(plan, length), _State.ON_MISS)
        return plan.get()

    def check_overlaps(self) -> None:
        found = self.variable(0)
        with self.records(PlanField.OVERLAPS, len(Overlap._fields)) as record:
            first, second, low, high, may_be_same = (record[index] for index in range(len(Overlap._fields)))
            distance = self.bases[first] - self.bases[second]
            found.set(found | (distance > low) & (distance < high) & (may_be_same & distance.equal(0) ^ 1))
        self.hand_over(found & self.state[_State.ON_OVERLAP].not_equal(id(None)), _State.ON_OVERLAP)

    def make_results(self) -> Word:
        succeeded = self.variable(1)
        with self.records(PlanField.RESULTS, ResultField.END) as record, self.when(succeeded):
            position, dtype, wrapper, coding, ndim, shape = (record[field] for field in range(ResultField.END))
            result = self.variable(0)
            with self.either(dtype) as (allocated, given):
                with allocated:
                    result.set(self.new_array(dtype, ndim, self.words + shape, self.words + shape + 8 * ndim))
                    with self.when(result):
                        self.bases[position] = _field(result, _DATA)
                with given:
                    result.set(self.args[position])
                    self.api("Py_IncRef", result)
            with self.when(result.select(wrapper, 0)):
                tensor = self.api("PyType_GenericAlloc", wrapper, 0)
                with self.either(tensor) as (made, failed):
                    with made:
                        self.api("Py_IncRef", coding)
                        (tensor + _CODING)[0], (tensor + _CODES)[0] = coding, result
                    with failed:
                        self.api("Py_DecRef", result)
                result.set(tensor)
            self.results[self.made] = result
            succeeded.set(result.not_equal(0))
            self.made.set(self.made + succeeded)
        return succeeded

    def run(self, raise_failure: Word) -> Word:
        """Returns 0 with an exception set, or 1."""
        words, job, work = self.words, self.buffer(8 * Job.END), driver.worker()
        parallel, thread, succeeded = self.variable(0), self.variable(0), self.variable(1)
        with self.when(words[PlanField.WORKERS] > 1):
            address = self.api("PyObject_CallNoArgs", self.state[_State.PARALLEL_DRIVER])
            succeeded.set(address.not_equal(0))
            with self.when(address):
                parallel.set(self.api("PyLong_AsLongLong", address))
                self.api("Py_DecRef", address)
        self.bases[ABSOLUTE] = self.bases[SCRATCH_BASE] = 0
        scratch = self.variable(0)
        with self.when(succeeded.select(words[PlanField.SCRATCH_SIZE], 0)):  # From NumPy, which asks for huge pages.
            scratch.set(self.new_array(id(np.dtype(np.uint8)), 1, words + 8 * PlanField.SCRATCH_SIZE, 0))
            succeeded.set(scratch.not_equal(0))
            with self.when(scratch):
                self.bases[SCRATCH_BASE] = _field(scratch, _DATA)
        with self.when(succeeded):
            job[Job.PLAN], job[Job.BASES], job[Job.FAILURE] = words, self.bases, 0
            with self.records(PlanField.PHASES, 1) as record, self.when(job[Job.FAILURE].equal(0)):
                phase = words + record[0]
                workers = parallel.select(phase[0].min(words[PlanField.WORKERS]), 1)
                job[Job.PHASE], job[Job.WORKERS], job[Job.NEXT_GROUP] = phase, workers, 0
                with self.either(workers > 1) as (together, alone):
                    with together:  # Numba releases the GIL.
                        self.call(parallel, work, job, workers, words[PlanField.THREADS])
                    with alone:
                        with self.when(words[PlanField.RELEASES_GIL]):
                            thread.set(self.api("PyEval_SaveThread"))
                        self.call(work, job, 0)
                        with self.when(thread):
                            self.api("PyEval_RestoreThread", thread)
            with self.when(scratch):
                self.api("Py_DecRef", scratch)
            with self.when(job[Job.FAILURE]):
                failure = self.api("PyLong_FromLongLong", job[Job.FAILURE])
                with self.when(failure):
                    self.api("PyObject_CallOneArg", raise_failure, failure)
                    self.api("Py_DecRef", failure)
                succeeded.set(0)
        return succeeded


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@compiled_once
def _definition() -> _MethodDefinition:
    definition = _MethodDefinition(b"entry", _Entry().compile(), _METH_FASTCALL_WITH_KEYWORDS, None)
    _python("Py_IncRef", None, ctypes.py_object)(definition)  # Entries may outlive this module at exit.
    return definition


_new_function = _python("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


def entry(
    plans: dict[int, Plan] | None,
    on_miss: Callable[..., Any],
    on_overlap: Callable[..., Any] | None,
    parallel_driver: Callable[[], int] | None,
    latest: list[Plan],
) -> Callable[..., Any]:
    """A function that runs one of `plans`, or passes its arguments on to a callback.

    Without `on_overlap` it trusts its arguments not to overlap. Without `plans` it returns their key.
    `parallel_driver` gives the address of the `prange` loop, or 0 when threads are not safe to use.
    The one item of `latest` is the plan that is tried first.
    """
    state = plans, on_miss, on_overlap, parallel_driver, latest
    return _new_function(ctypes.addressof(_definition()), state, None)  # type: ignore[no-any-return]
