"""Telling, without running a body, that it would compute just what it did the last time.

That holds when it reaches only values that cannot change, through names that still have those values.
Any other body is run again on every call.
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
#: Instructions with side effects, or whose names are looked up in ways that are not followed here.
_OPAQUE = {"IMPORT_NAME", "LOAD_BUILD_CLASS", "MATCH_CLASS", "STORE_SLICE"} | {
    f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("GLOBAL", "ATTR", "SUBSCR")
}
#: Prefixes of the attributes that lead from an array or a function to state that is not compared.
_UNCOMPARED = ("_", "base", "ctypes", "flags", "strides")
MISSING = object()


def is_constant(value: object) -> bool:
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
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


class Captures:
    """What a function reaches besides its arguments, as it is now."""

    #: The largest array that is compared.
    _most_bytes = 4096

    def __init__(self, body: Callable[..., Any]) -> None:
        self.names: list[tuple[dict[str, Any], str, object]] = []
        self.attributes: list[tuple[object, str, object]] = []
        self.arrays: list[tuple[np.ndarray[Any, Any], object]] = []
        self._seen: set[object] = set()
        try:
            self._note(body)
            self.are_known = True
        except (_MayChangeError, ValueError):  # An empty closure cell raises ValueError.
            self.are_known = False
        self.are_unchanged = self._checker() if self.are_known else bool

    def _checker(self) -> Callable[[], bool]:
        """One expression, since a loop would take longer than a small call. Only numbers go into its text."""
        checks: list[tuple[str, tuple[Any, ...]]] = [("{}.get({}, missing) is {}", each) for each in self.names]
        checks += [("getattr({}, {}, missing) is {}", each) for each in self.attributes]
        checks += [("{}({}) == {}", (_contents, *each)) for each in self.arrays]
        names = {f"v{at}_{place}": value for at, (_, values) in enumerate(checks) for place, value in enumerate(values)}
        tests = [text.format(*[f"v{at}_{place}" for place in range(3)]) for at, (text, _) in enumerate(checks)]
        return eval(f"lambda: {' and '.join(tests) or True}", names | {"missing": MISSING})  # type: ignore[no-any-return]

    def _give_up(self) -> None:
        raise _MayChangeError

    def _note(self, value: Any) -> None:
        if is_constant(value) or not self._is_new(id(value)):
            return
        array = value.data if type(value) in (QTensor, CustomTensor) else value
        if type(array) is np.ndarray and array.nbytes <= self._most_bytes and not array.dtype.hasobject:
            self.arrays.append((array, _contents(array)))
        elif any(value is function for function in (*FUNCTIONS.values(), *_PURE)):
            return
        elif type(value) is FunctionType and not vars(value):
            self._note_function(value)
        elif hasattr(type(value), "_fused_body"):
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
        value: object = None
        for instruction in _instructions(code):
            operation, name = instruction.opname, instruction.argval
            # Of a module or an object, only an attribute that is taken at once counts.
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
                value = self._name(function.__globals__, name)
                value = self._name(vars(builtins), name) if value is MISSING else value
            elif operation == "LOAD_DEREF" and name in cells:
                value = self._attribute(cells[name], "cell_contents")

    def _name(self, namespace: dict[str, Any], name: str) -> object:
        value = namespace.get(name, MISSING)
        if self._is_new(id(namespace), name):
            self.names.append((namespace, name, value))
        return value

    def _attribute(self, owner: object, name: str) -> Any:
        if type(owner) is ModuleType:  # Quicker to check.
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
    """What Numba takes as constants when it compiles a function. It cannot compile the rest, or reads it in place."""

    _most_bytes = 10**6

    def _give_up(self) -> None:
        pass


def _is_own_attribute(owner: object, name: str) -> bool:
    return (
        not isinstance(owner, type)
        and name in getattr(owner, "__dict__", ())
        and not hasattr(getattr(type(owner), name, None), "__get__")
    )


def _contents(array: np.ndarray[Any, Any]) -> object:
    return array.shape, array.dtype, array.tobytes()
