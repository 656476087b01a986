"""Telling, without running a body, that it would compute just what it did the last time.

A body's captures are the globals, closure cells, defaults and attributes that it reads. If each is a constant, an
array, a container of those or another such function, comparing them with what they were is enough. Any other body is
run again on every call.
"""

import builtins
import dis
import inspect
import math
import operator
import sys
from collections.abc import Callable, Container, Iterator
from enum import Enum
from fractions import Fraction
from functools import partial
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastk.core.arrays import Array
from fastk.core.caching import cached_property
from fastk.core.data_type import Format
from fastk.core.operators import FUNCTIONS
from fastk.core.quantization import QuantizationInfo
from fastk.core.tensors import CodedTensor
from fastk.formats.posit import posit
from fastk.fusion.prelude import Prelude
from fastk.kernels.lookup_tables import starts_with

#: The largest array whose elements are compared on each call. It holds the longest table.
MOST_COMPARED_BYTES = 1 << 20
_MOST_ITEMS = 1 << 16

_CONSTANT_TYPES = frozenset({type(None), bool, int, float, complex, str, range, Fraction, QuantizationInfo})
_PURE_BUILTINS = """abs all any bool complex dict divmod enumerate filter float int len list map max min pow range
    reversed round slice sorted sum tuple zip ValueError TypeError"""
#: These are plain functions in NumPy. Its other pure functions are known by their types.
_PURE_IN_NUMPY = """arange array asarray bartlett blackman dtype eye finfo fromiter full hamming hanning identity iinfo
    indices kaiser ones tri zeros"""
_PURE = [
    *[getattr(builtins, name) for name in _PURE_BUILTINS.split()],
    *[getattr(np, name) for name in _PURE_IN_NUMPY.split()],
    *[function for name, function in vars(math).items() if callable(function) and not name.startswith("_")],
    *(Fraction, QuantizationInfo, posit),
]
_PURE_IDS = frozenset(map(id, _PURE))
_IMPURE_IN_NUMPY = ("save", "empty", "copyto", "put", "place", "fill_diagonal", "array2string", "array_")
_PURE_PACKAGES = ("fastk.ops.", "fastk.fusion.", "fastk.filters.", "fastk.quantization.")
#: Bytecode instructions that have side effects, or that look up names in ways that are not followed here.
_OPAQUE = {"IMPORT_NAME": "imports a module", "LOAD_BUILD_CLASS": "defines a class", "MATCH_CLASS": "matches a class"}
for _verb in "STORE", "DELETE":
    _OPAQUE |= {f"{_verb}_GLOBAL": "assigns a global", f"{_verb}_ATTR": "assigns an attribute"}
    _OPAQUE |= dict.fromkeys((f"{_verb}_SUBSCR", f"{_verb}_SLICE"), "assigns an item")
#: Prefixes of the attributes that lead from an array or a function to state that is not compared.
_UNCOMPARED = ("_", "base", "ctypes", "flags", "strides")
#: The value of a name that is not defined.
MISSING = object()


def is_constant(value: object) -> bool:
    """Whether `value` is of a type whose instances never change, or is such a type."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    if isinstance(value, np.dtype):
        return value.names is None and value.metadata is None
    cls = value if isinstance(value, type) else type(value)
    if cls in _CONSTANT_TYPES or value is ...:
        return True
    # A user's subclass or enum can hold anything, and a structured scalar can be written.
    is_library = cls.__module__.partition(".")[0] in ("fastk", "numpy", "ml_dtypes")
    return is_library and issubclass(cls, np.generic | Enum | Format) and not issubclass(cls, np.void)


def is_pure(value: Any) -> bool:
    """Whether it is a library's function whose result follows from its arguments alone."""
    if type(value) is type(np.clip):
        return not value.__name__.startswith(_IMPURE_IN_NUMPY)
    if type(value) is np.ufunc:
        return value.types != ["O" * value.nin + "->" + "O" * value.nout]  # That would be a user's, from `frompyfunc`.
    if type(value) is FunctionType:
        is_declared = FUNCTIONS.get(value.__name__) is value
        return is_declared or id(value) in _PURE_IDS or value.__globals__.get("__name__", "").startswith(_PURE_PACKAGES)
    return id(value) in _PURE_IDS


def is_plain_attribute(owner: object, name: str) -> bool:
    """Whether reading the attribute just takes it from a dictionary or a slot, and runs no code."""
    if type(owner) is ModuleType:  # A package may add a name when that is first asked for, as fastk does.
        return hasattr(owner, name) and name in vars(owner)
    found = inspect.getattr_static(owner, name, MISSING)
    if type(found) is MemberDescriptorType:
        return not isinstance(owner, type) and hasattr(owner, name)
    is_own = not isinstance(owner, type) and getattr(owner, "__dict__", {}).get(name, MISSING) is found
    return found is not MISSING and (is_own or not hasattr(type(found), "__get__"))


def array_of(value: object) -> Array | None:
    """The NumPy array that holds a tensor's elements, if it has one whose bytes say all."""
    array = value.data if isinstance(value, CodedTensor) and not hasattr(value, "scheme") else value
    return array if type(array) is np.ndarray and not array.dtype.hasobject else None


def same_contents(array: Array) -> Callable[[Array], bool]:
    """A function that tells whether an array has the shape, type and bytes that this one has now."""
    shape, dtype, contents = array.shape, array.dtype, array.tobytes()
    return lambda given: given.shape == shape and given.dtype == dtype and starts_with(contents, given)


def same_items(items: Any, known: tuple[Any, ...]) -> bool:
    return len(items) == len(known) and all(map(operator.is_, items, known))


class Read(NamedTuple):
    """A name in a dictionary, or an attribute of another `owner`, and what was found there."""

    owner: Any
    name: Any
    value: Any

    @property
    def key(self) -> "ReadKey":
        return id(self.owner), self.name

    def call(self) -> tuple[Any, ...]:
        """A function and its arguments, which read it again."""
        return (self.owner.get if type(self.owner) is dict else getattr, *self._arguments, MISSING)

    @property
    def _arguments(self) -> tuple[Any, ...]:
        return (self.name,) if type(self.owner) is dict else (self.owner, self.name)


ReadKey: TypeAlias = tuple[int, Any]


class _OpaqueError(Exception):
    """Its argument says what the body does that cannot be watched."""


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The bytecode of a function, and then that of the functions and comprehensions that it defines."""
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _prepares_call(instruction: dis.Instruction) -> bool:
    """Whether it loads a function together with the empty slot that a call needs."""
    flagged = ("LOAD_GLOBAL", "LOAD_ATTR") if sys.version_info >= (3, 12) else ("LOAD_GLOBAL",)
    return instruction.opname == "LOAD_METHOD" or (instruction.opname in flagged and bool((instruction.arg or 0) & 1))


class Captures:
    """What some values lead to, as it is now. For a function, that is all that it reads besides its arguments.

    `doubt` says why it cannot all be watched, or is empty. `are_unchanged()` tells whether it is still the same.

    Two kinds of read are left `open`, for a tracer that replaces them by placeholders: the elements of arrays beyond
    `most_bytes`, and whatever the `varying` reads give. Code `for_numba` is never in doubt, since Numba refuses what it
    cannot take as a constant, and reads large arrays in place.
    """

    def __init__(
        self,
        *values: Any,
        most_bytes: int = MOST_COMPARED_BYTES,
        varying: Container[ReadKey] = (),
        for_numba: bool = False,
    ) -> None:
        self._most_bytes, self._varying, self._for_numba = most_bytes, varying, for_numba
        #: Every read, by its owner's `id` and its name, and those of them that must give the same object again.
        self.reads: dict[int, dict[Any, Read]] = {}
        self.watched: dict[ReadKey, Read] = {}
        self.open: set[ReadKey] = set()
        #: The reads whose values are used for more than calling them.
        self.not_just_called: set[ReadKey] = set()
        #: Each list with its items, and the checks of arrays and dictionaries, each with its argument.
        self.lists: list[tuple[list[Any], tuple[Any, ...]]] = []
        self.checks: list[tuple[Callable[[Any], bool], Any]] = []
        #: By `id`, all that was used as a value, and not just for an attribute.
        self.values: dict[int, Any] = {}
        self._seen: set[tuple[int, bool]] = set()
        self.doubt = ""
        try:
            for value in values:
                self._note(value, getattr(value, "__name__", type(value).__name__))
        except _OpaqueError as error:
            self.doubt = str(error)

    @cached_property
    def are_unchanged(self) -> Callable[[], object]:
        if self.doubt:
            return bool
        prelude = Prelude()
        for read in self.watched.values():
            prelude.require(operator.is_, prelude.call(*read.call()), read.value)
        for items, known in self.lists:
            prelude.require(same_items, items, known)
        for check, value in self.checks:
            prelude.require(check, value)
        return prelude.compiled([True])

    def changed(self) -> set[ReadKey]:
        """The reads that give another object now, or a list, dictionary or array with other contents."""
        altered = {id(items) for items, known in self.lists if not same_items(items, known)}
        altered |= {id(value) for check, value in self.checks if not check(value)}
        moved = {key for key, read in self.watched.items() if operator.call(*read.call()) is not read.value}
        return moved | {key for key, read in self.watched.items() if id(read.value) in altered}

    def _give_up(self, reason: str) -> None:
        if not self._for_numba:
            raise _OpaqueError(reason)

    def _note(self, value: Any, label: str) -> None:
        """Watch `value` and all that it leads to. `label` names it for the user."""
        self.values[id(value)] = value
        if is_constant(value) or is_pure(value) or (id(value), self._for_numba) in self._seen:
            return
        self._seen.add((id(value), self._for_numba))
        if (array := array_of(value)) is not None:
            if array.nbytes <= MOST_COMPARED_BYTES:
                self.checks.append((same_contents(array), array))
            else:
                self._give_up(f"it holds `{label}`, which is too large to compare")
        elif type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
            self._note_container(value, label)
        elif type(value) is FunctionType and vars(value).keys() <= {"__wrapped__"}:
            self._note_function(value)
        elif hasattr(type(value), "frozen") and hasattr(type(value), "_body"):  # A fused or vectorized function.
            before, self._for_numba = self._for_numba, self._for_numba or value._body.for_numba
            self._note(value._body.function, label)
            self._for_numba = before
        elif self._for_numba and is_jitted(value):
            self._note(value.py_func, label)
        else:
            kind = "function" if callable(value) else type(value).__name__
            self._give_up(f"it uses the {kind} `{label}`, in which fastk cannot see changes")

    def _note_container(self, container: Any, label: str) -> None:
        if type(container) is dict:
            self.checks.append((partial(same_items, known=tuple(container)), container))
            for key in container:
                self._note(key, label)
                self._note_read(self._read(container, key), f"{label}[{key!r}]")
            return
        if type(container) is list:
            self.lists.append((container, tuple(container)))
        for item in container:
            if type(item) not in _CONSTANT_TYPES:
                self._note(item, f"{label}[...]")

    def _note_function(self, function: FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._watch(self._read(function, "__code__"))
        # Defaults that are added later replace no value that a trace has used.
        for name in filter(lambda name: getattr(function, name), ("__defaults__", "__kwdefaults__")):
            self._note(self._watch(self._read(function, name)), f"the defaults of {function.__name__}")
        read, label, is_called = None, "", False  # What the previous instruction loaded.
        for instruction in _instructions(function.__code__):
            operation, name = instruction.opname, instruction.argval
            # In a chain such as `config.camera.gain`, each link is watched, and only the last value must be constant.
            if operation in ("LOAD_ATTR", "LOAD_METHOD"):
                if read and _has_links(read.value) and is_plain_attribute(read.value, name):
                    read, label = self._read(self._watch(read), name), f"{label}.{name}"
                    is_called |= _prepares_call(instruction)
                    continue
                if name.startswith(_UNCOMPARED):
                    self._give_up(f"it reads the attribute `{name}`")
                label += f".{name}" if read and callable(getattr(type(read.value), name, None)) else ""
            if read:
                # From Python 3.13, the empty slot that a call needs follows the function.
                is_called |= operation == "PUSH_NULL" and sys.version_info >= (3, 13)
                self._note_read(read, label, is_called=is_called)
            read, label, is_called = None, str(name), _prepares_call(instruction)
            if operation in _OPAQUE or (operation == "STORE_DEREF" and name in cells):
                self._give_up(f"it {_OPAQUE.get(operation, 'assigns a variable outside itself')}")
            if operation == "LOAD_GLOBAL":
                read = self._read(function.__globals__, name)
                read = self._read(vars(builtins), name) if self._is_missing(read) else read
            elif operation == "LOAD_DEREF" and name in cells:
                read = self._read(cells[name], "cell_contents")

    def _read(self, owner: Any, name: Any) -> Read:
        owner = vars(owner) if type(owner) is ModuleType else owner  # A name is quicker to check than an attribute.
        try:
            value = owner.get(name, MISSING) if type(owner) is dict else getattr(owner, name)
        except ValueError:
            raise _OpaqueError("it reads a variable that has no value yet") from None
        read = self.reads.setdefault(id(owner), {})[name] = Read(owner, name, value)
        return read

    def _watch(self, read: Read) -> Any:
        self.watched[read.key] = read
        return read.value

    def _is_missing(self, read: Read) -> bool:
        return read.value is MISSING and self._watch(read) is MISSING

    def _note_read(self, read: Read, label: str, *, is_called: bool = False) -> None:
        """The last link of a chain."""
        if not is_called:
            self.not_just_called.add(read.key)
        array = array_of(read.value)
        is_large = array.nbytes > self._most_bytes if array is not None else isinstance(read.value, CodedTensor)
        is_varying = read.key in self._varying and (array is not None or _is_data(read.value))
        if not is_varying or self._for_numba:
            self._watch(read)
        if (is_large or is_varying) and not self._for_numba:
            self.open.add(read.key)
            if read.key not in self.watched:  # Do not keep an array alive that the user has replaced.
                self.reads[id(read.owner)][read.name] = read._replace(value=None)
        else:
            self._note(read.value, label)


def is_jitted(value: object) -> bool:
    """Whether it is a function that Numba compiles. This does not import Numba."""
    return hasattr(type(value), "disable_compile") and hasattr(value, "py_func")


def _has_links(value: object) -> bool:
    """Whether the attributes of `value` are watched one by one, instead of it as a whole."""
    return not (is_constant(value) or is_jitted(value) or isinstance(value, np.ndarray | CodedTensor | list | dict))


def _is_data(value: Any) -> bool:
    """Whether it is a number, a quantization, or a list or tuple of those."""
    if type(value) in (list, tuple):
        return all(map(_is_data, value))
    return isinstance(value, int | float | complex | Fraction | np.number | QuantizationInfo) and is_constant(value)
