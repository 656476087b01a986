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
from types import CellType, CodeType, FunctionType, ModuleType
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
        self._names: dict[tuple[int, str], tuple[dict[str, Any], str, object]] = {}
        self._cells: dict[int, tuple[CellType, object]] = {}
        self._arrays: list[tuple[np.ndarray[Any, Any], object]] = []
        self._seen: set[int] = set()
        try:
            self._note(body)
            self.are_known = True
        except (_MayChangeError, ValueError):  # The second is an empty cell.
            self.are_known = False

    def are_unchanged(self) -> bool:
        for namespace, name, value in self._names.values():
            if namespace.get(name, _MISSING) is not value:
                return False
        for cell, value in self._cells.values():
            if cell.cell_contents is not value:
                return False
        return not self._arrays or all(_contents(array) == contents for array, contents in self._arrays)

    def _note(self, value: Any) -> None:
        if id(value) in self._seen or is_constant(value) or isinstance(value, EnumType):
            return
        self._seen.add(id(value))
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
        module = None
        for instruction in _instructions(function.__code__):
            operation, name = instruction.opname, instruction.argval
            if module is not None:  # Of a module, only the attribute that is taken at once counts.
                if operation not in ("LOAD_ATTR", "LOAD_METHOD"):
                    raise _MayChangeError
                value = self._noted_name(vars(module), name)
            elif operation in _SIDE_EFFECTS or (operation == "STORE_DEREF" and name in cells):
                raise _MayChangeError
            elif operation == "LOAD_GLOBAL":
                value = self._noted_name(function.__globals__, name)
                value = vars(builtins).get(name, _MISSING) if value is _MISSING else value
            elif operation == "LOAD_DEREF" and name in cells:
                value = cells[name].cell_contents
                self._cells[id(cells[name])] = cells[name], value
            else:
                continue
            module = value if isinstance(value, ModuleType) else None
            if module is None:
                self._note(value)

    def _noted_name(self, namespace: dict[str, Any], name: str) -> object:
        value = namespace.get(name, _MISSING)
        self._names[id(namespace), name] = namespace, name, value
        return value


def _contents(array: np.ndarray[Any, Any]) -> object:
    return array.shape, array.dtype, array.tobytes()
