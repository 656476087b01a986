"""Telling, without running a body, that it would compute just what it did the last time.

That holds when it reaches only values that cannot change, through names that still have those values.
Any other body is run again on every call.
"""

import builtins
import dis
import math
from collections.abc import Callable, Iterator
from enum import Enum, EnumType
from fractions import Fraction
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fastk.core.data_type import Format
from fastk.core.operators import FUNCTIONS
from fastk.core.quantization import QuantizationInfo
from fastk.core.tensors import CodedTensor
from fastk.formats.posit import posit

_CONSTANT_TYPES = frozenset({type(None), bool, int, float, complex, str, range, Fraction, QuantizationInfo})
_PURE_BUILTINS = "abs bool complex enumerate float int len list max min pow range reversed round sum tuple zip"
_PURE = [
    *[getattr(builtins, name) for name in _PURE_BUILTINS.split()],
    *[function for name, function in vars(math).items() if callable(function) and not name.startswith("_")],
    *(Fraction, QuantizationInfo, posit, np.array, np.asarray, np.dtype),
]
_SIDE_EFFECTS = ("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "IMPORT_NAME")
_LARGEST_COMPARED_ARRAY = 4096
_MISSING = object()


def is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_constant, value))
    if isinstance(value, type):
        return issubclass(value, np.generic) or value in (bool, int, float, complex)
    return type(value) in _CONSTANT_TYPES or isinstance(value, np.generic | np.dtype | Enum | Format)


class _MayChangeError(Exception):
    pass


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


class Captures:
    """What a function reaches besides its arguments, as it is now."""

    def __init__(self, body: Callable[..., Any]) -> None:
        self._names: list[tuple[dict[str, Any], str, object]] = []
        self._attributes: list[tuple[object, str, object]] = []
        self._arrays: list[tuple[np.ndarray[Any, Any], object]] = []
        self._seen: set[object] = set()
        try:
            self._note(body)
            self.are_known = True
        except (_MayChangeError, ValueError):  # The second is an empty cell.
            self.are_known = False

    def are_unchanged(self) -> bool:
        for namespace, name, value in self._names:
            if namespace.get(name, _MISSING) is not value:
                return False
        for owner, name, value in self._attributes:
            if getattr(owner, name, _MISSING) is not value:
                return False
        for array, contents in self._arrays:  # noqa: SIM110 (a generator costs more than the comparisons)
            if _contents(array) != contents:
                return False
        return True

    def _note(self, value: Any) -> None:
        if is_constant(value) or isinstance(value, EnumType) or not self._is_new(id(value)):
            return
        array = value.data if isinstance(value, CodedTensor) else value
        if type(array) is np.ndarray and array.nbytes <= _LARGEST_COMPARED_ARRAY and not array.dtype.hasobject:
            self._arrays.append((array, _contents(array)))
        elif any(value is function for function in (*FUNCTIONS.values(), *_PURE)):
            return
        elif type(value) is FunctionType and not vars(value):
            self._note_function(value)
        elif hasattr(type(value), "_fused_body"):
            self._note(value._fused_body)
        else:
            raise _MayChangeError

    def _note_function(self, function: FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._note(default)
        value: object = None
        for instruction in _instructions(function.__code__):
            operation, name = instruction.opname, instruction.argval
            # Of a module or an object, only an attribute that is taken at once counts.
            if operation in ("LOAD_ATTR", "LOAD_METHOD") and _is_own_attribute(value, name):
                value = self._attribute(value, name)
                continue
            self._note(value)
            value = None
            if operation in _SIDE_EFFECTS or (operation == "STORE_DEREF" and name in cells):
                raise _MayChangeError
            if operation == "LOAD_GLOBAL":
                value = function.__globals__.get(name, _MISSING)
                if self._is_new(id(function.__globals__), name):
                    self._names.append((function.__globals__, name, value))
                value = vars(builtins).get(name, _MISSING) if value is _MISSING else value
            elif operation == "LOAD_DEREF" and name in cells:
                value = self._attribute(cells[name], "cell_contents")

    def _attribute(self, owner: object, name: str) -> object:
        value = getattr(owner, name)
        is_library = isinstance(owner, ModuleType) and owner.__name__ in ("fastk", "numpy", "math")
        if not is_library and self._is_new(id(owner), name):
            self._attributes.append((owner, name, value))
        return value

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def _is_own_attribute(owner: object, name: str) -> bool:
    return (
        not isinstance(owner, type)
        and name in getattr(owner, "__dict__", ())
        and not hasattr(getattr(type(owner), name, None), "__get__")
    )


def _contents(array: np.ndarray[Any, Any]) -> object:
    return array.shape, array.dtype, array.tobytes()
