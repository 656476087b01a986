"""Telling, without running a body, that it would compute just what it did the last time.

A body's captures are the globals, closure cells, defaults and attributes that it reads. If each is a constant, a
small array or another such function, comparing them with what they were is enough. Any other body is run again on
every call.
"""

import builtins
import dis
import math
from collections.abc import Callable, Iterator
from enum import Enum
from fractions import Fraction
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fastk.core.data_type import Format
from fastk.core.operators import FUNCTIONS
from fastk.core.quantization import QuantizationInfo
from fastk.core.tensors import CustomTensor, QTensor
from fastk.formats.posit import posit

_CONSTANT_TYPES = frozenset({type(None), bool, int, float, complex, str, range, Fraction, QuantizationInfo})
_PURE_BUILTINS = "abs bool complex enumerate float int len list max min pow range reversed round sum tuple zip"
_PURE = [
    *[getattr(builtins, name) for name in _PURE_BUILTINS.split()],
    *[function for name, function in vars(math).items() if callable(function) and not name.startswith("_")],
    *(Fraction, QuantizationInfo, posit, np.array, np.asarray, np.dtype),
]
#: Bytecode instructions that have side effects, or that look up names in ways that are not followed here.
_OPAQUE = {"IMPORT_NAME", "LOAD_BUILD_CLASS", "MATCH_CLASS", "STORE_SLICE"} | {
    f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("GLOBAL", "ATTR", "SUBSCR")
}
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
    if cls in _CONSTANT_TYPES:
        return True
    # A user's subclass or enum can hold anything, and a structured scalar can be written.
    is_library = cls.__module__.partition(".")[0] in ("fastk", "numpy", "ml_dtypes")
    return is_library and issubclass(cls, np.generic | Enum | Format) and not issubclass(cls, np.void)


class _MayChangeError(Exception):
    pass


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The bytecode of a function, and then that of the functions and comprehensions that it defines."""
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def never() -> bool:
    """The `are_unchanged` of a body that must run on every call."""
    return False


class Captures:
    """What a function reads besides its arguments, as it is now.

    `are_known` tells whether all of it can be watched. `are_unchanged()` tells whether it is known and still the
    same.
    """

    #: The largest array that is compared.
    _most_bytes = 4096

    def __init__(self, body: Callable[..., Any]) -> None:
        #: Each entry says where to look, and ends with what was found there.
        self.names: list[tuple[dict[str, Any], str, object]] = []
        self.attributes: list[tuple[object, str, object]] = []
        self.arrays: list[tuple[np.ndarray[Any, Any], object]] = []
        self._seen: set[object] = set()
        try:
            self._note(body)
            self.are_known = True
        except (_MayChangeError, ValueError):  # An empty closure cell raises ValueError.
            self.are_known = False
        self.are_unchanged = self._checker() if self.are_known else never

    def _checker(self) -> Callable[[], bool]:
        """All comparisons as one compiled expression, since a loop over them would take longer than a small call.

        The user's names and values are passed to it as variables, and never become part of its text.
        """
        checks: list[tuple[str, tuple[Any, ...]]] = [("{}.get({}, missing) is {}", each) for each in self.names]
        checks += [("getattr({}, {}, missing) is {}", each) for each in self.attributes]
        checks += [("{}({}) == {}", (_contents, *each)) for each in self.arrays]
        names = {f"v{at}_{place}": value for at, (_, values) in enumerate(checks) for place, value in enumerate(values)}
        tests = [text.format(*[f"v{at}_{place}" for place in range(3)]) for at, (text, _) in enumerate(checks)]
        return eval(f"lambda: {' and '.join(tests) or True}", names | {"missing": MISSING})  # type: ignore[no-any-return]

    def _give_up(self) -> None:
        raise _MayChangeError

    def _note(self, value: Any) -> None:
        """Watch `value` and all that it leads to."""
        if is_constant(value) or not self._is_new(id(value)):
            return
        array = value.data if type(value) in (QTensor, CustomTensor) else value
        if type(array) is np.ndarray and array.nbytes <= self._most_bytes and not array.dtype.hasobject:
            self.arrays.append((array, _contents(array)))
        elif any(value is function for function in (*FUNCTIONS.values(), *_PURE)):
            return
        elif type(value) is FunctionType and not vars(value):
            self._note_function(value)
        elif hasattr(type(value), "_fused_body"):  # A fused or vectorized function.
            self._note(self._attribute(value, "_fused_body"))
        else:
            self._give_up()

    def _note_function(self, function: FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        code = self._attribute(function, "__code__")
        # Defaults that are added later replace no value that a trace has used.
        for default in self._attribute(function, "__defaults__") if function.__defaults__ else ():
            self._note(default)
        for name in self._attribute(function, "__kwdefaults__") if function.__kwdefaults__ else ():
            self._note(self._name(function.__kwdefaults__ or {}, name))
        self._note_loads(code, function.__globals__, cells)

    def _note_loads(self, code: CodeType, namespace: dict[str, Any], cells: dict[str, Any]) -> None:
        value: object = None  # What the previous instruction loaded.
        for instruction in _instructions(code):
            operation, name = instruction.opname, instruction.argval
            # In a chain such as `config.camera.gain`, each link is watched, and only the last value must be constant.
            if operation in ("LOAD_ATTR", "LOAD_METHOD"):
                if _is_own_attribute(value, name):
                    value = self._attribute(value, name)
                    continue
                if name.startswith(_UNCOMPARED):
                    self._give_up()
            self._note(value)
            value = None
            if operation in _OPAQUE or (operation == "STORE_DEREF" and name in cells):
                self._give_up()
            if operation == "LOAD_GLOBAL":
                value = self._name(namespace, name)
                value = self._name(vars(builtins), name) if value is MISSING else value
            elif operation == "LOAD_DEREF" and name in cells:
                value = self._attribute(cells[name], "cell_contents")

    def _name(self, namespace: dict[str, Any], name: str) -> object:
        value = namespace.get(name, MISSING)
        if self._is_new(id(namespace), name):
            self.names.append((namespace, name, value))
        return value

    def _attribute(self, owner: object, name: str) -> Any:
        if type(owner) is ModuleType:  # A name in its dictionary is quicker to check than an attribute.
            return self._name(vars(owner), name)
        value = getattr(owner, name)
        if self._is_new(id(owner), name):
            self.attributes.append((owner, name, value))
        return value

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


class FrozenByNumba(Captures):
    """The captures that Numba takes as constants when it compiles a function.

    Others need no watching: Numba either refuses them, or reads them in place as it does large arrays.
    """

    _most_bytes = 10**6

    def _give_up(self) -> None:
        pass


def _is_own_attribute(owner: object, name: str) -> bool:
    """Whether reading the attribute just takes it from the object's dictionary, and runs no code."""
    return (
        not isinstance(owner, type)
        and name in getattr(owner, "__dict__", ())
        and not hasattr(getattr(type(owner), name, None), "__get__")
    )


def _contents(array: np.ndarray[Any, Any]) -> object:
    return array.shape, array.dtype, array.tobytes()
