"""All that fastk knows of the private parts of CPython and NumPy.

Importing it checks the layouts against real objects, so that a new version gives an error and not a crash.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from fastk.core.numbers import Table
from fastk.core.quantization import QuantizationInfo
from fastk.core.tensors import CodedTensor, QTensor

# These are the byte offsets of objects' fields.

_BODY = object.__basicsize__
TYPE, LENGTH, FLOAT_VALUE = _BODY - 8, _BODY, _BODY
TUPLE_ITEMS, LIST_ITEMS, BYTES_DATA = tuple.__basicsize__, _BODY + 8, bytes.__basicsize__ - 1
DATA, NDIM, SHAPE, STRIDES, _, DTYPE, FLAGS = range(_BODY, _BODY + 56, 8)
C_CONTIGUOUS, WRITEABLE = 0x1, 0x400
#: Whether the clock is `PyTime_PerfCounterRaw(int64 *)`, or else `_PyTime_GetPerfCounter()`. Neither needs the GIL.
HAS_RAW_CLOCK = sys.version_info >= (3, 13)
_NEW_FROM_DESCR, _METH_FASTCALL_WITH_KEYWORDS = 94, 0x82


def _slot(cls: Any, name: str) -> int:
    """The offset of a slot. CPython sorts a class's slots by name."""
    return _BODY + 8 * sorted(each for each in cls.__slots__ if not each.startswith("__")).index(name)


CODING, CODES, ARRAYS = (_slot(CodedTensor, name) for name in ("_coding", "data", "_arrays"))
#: Where a type has its base, after the 29 words from `tp_name` to `tp_getset`.
BASE_TYPE = _BODY + 8 * 30
QUANTIZATION_WORDS, QUANTIZATION_ARRAYS = _slot(QuantizationInfo, "words"), _slot(QuantizationInfo, "arrays")
NUMERATOR, DENOMINATOR = _slot(Fraction, "_numerator"), _slot(Fraction, "_denominator")
TABLE_FORM, TABLE_ENTRIES, TABLE_SERIAL = (_slot(Table, name) for name in ("form", "entries", "serial"))


def _python(name: str, result: Any = ctypes.c_void_p, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


class Symbol(int):
    """An address in this process, with a name by which another process finds its own. Code holds only the name."""

    name: str

    def __new__(cls, address: int, name: str) -> "Symbol":
        symbol = super().__new__(cls, address)
        symbol.name = name
        return symbol


_SINGLETONS = {repr(each): each for each in (None, type(None), NotImplemented, True, False, ())}


def symbol(name: str) -> Symbol:
    """A function of CPython's or NumPy's C API, a singleton or a class. An unknown name raises `LookupError`."""
    kind, _, which = name.partition(" ")
    if kind == "python":
        return Symbol(ctypes.cast(_python(which), ctypes.c_void_p).value or 0, name)
    if kind == "numpy":
        table = _python("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        return Symbol(_word(table(_multiarray_umath._ARRAY_API, None) + 8 * int(which)), name)
    module, _, cls = which.rpartition(".")
    return Symbol(id(_SINGLETONS[which] if kind == "singleton" else vars(sys.modules[module])[cls]), name)


def address_of(value: Any) -> Symbol:
    """`id(value)` for native code. Only singletons and modules' classes have a name; pass other objects as data."""
    is_singleton = repr(value) in _SINGLETONS
    found = symbol(f"singleton {value!r}" if is_singleton else f"class {value.__module__}.{value.__qualname__}")
    assert found == id(value), f"{found.name} is another object than {value!r}"
    return found


NEW_ARRAY = symbol(f"numpy {_NEW_FROM_DESCR}")


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def builtin_maker(address: int) -> Callable[[object], Callable[..., Any]]:
    """Makes built-in functions of the vectorcall function at `address`, each with its own `self`."""
    definition = _MethodDefinition(b"entry", address, _METH_FASTCALL_WITH_KEYWORDS, None)
    _python("Py_IncRef", None, ctypes.py_object)(definition)  # The functions may outlive this module at exit.
    make = _python("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return lambda state: make(ctypes.addressof(definition), state, None)


def _assumptions() -> Iterator[tuple[str, bool]]:
    """The subject of each assumption, and whether it holds. Later ones follow pointers that earlier ones check."""
    yield "64-bit addresses", ctypes.sizeof(ctypes.c_void_p) == 8 and sys.implementation.name == "cpython"
    array = np.zeros((3, 5), np.int16)
    view, at = array.T[::2], id(array)
    view.flags.writeable = False
    yield "an object's type", _word(at + TYPE) == id(np.ndarray)
    pair, text, number = (array, view), b"fastk's bytes", 2.5
    yield "tuples", (_word(id(pair) + LENGTH), _word(id(pair) + TUPLE_ITEMS + 8)) == (2, id(view))
    listed = list(pair)
    yield "lists", _word(id(listed) + LENGTH) == 2 and _word(_word(id(listed) + LIST_ITEMS) + 8) == id(view)
    yield "bytes", ctypes.string_at(id(text) + BYTES_DATA, len(text)) == text
    yield "floats", ctypes.c_double.from_address(id(number) + FLOAT_VALUE).value == number
    for each in array, view:
        at, flags = id(each), C_CONTIGUOUS | WRITEABLE
        found = [_word(at + DATA), _word(at + DTYPE), _word(at + NDIM) & 0xFFFFFFFF, _word(at + FLAGS) & flags]
        yield "arrays", found == [each.ctypes.data, id(each.dtype), 2, flags if each is array else 0]
        found = [_word(_word(at + field) + 8 * axis) for field in (SHAPE, STRIDES) for axis in (0, 1)]
        yield "shapes and strides", found == [*each.shape, *each.strides]
    yield "NumPy's C API", _multiarray_umath._get_ndarray_c_version() >> 24 == 2
    q = QuantizationInfo([1, 2, 3], axis=0)
    tensor = QTensor(array, q)
    slots = (tensor, CODING), (tensor, CODES), (q, QUANTIZATION_WORDS), (q, QUANTIZATION_ARRAYS)
    found = [_word(id(owner) + offset) for owner, offset in slots]
    yield "a type's base", _word(id(QTensor) + BASE_TYPE) == id(CodedTensor)
    yield "slots", found == list(map(id, (q, array, q.words, q.arrays)))
    ratio = Fraction(2, 3)
    yield "fractions", [_word(id(ratio) + each) for each in (NUMERATOR, DENOMINATOR)] == [id(2), id(3)]


def check_assumptions() -> None:
    for subject, holds in _assumptions():
        if not holds:
            raise RuntimeError(
                f"fastk does not support Python {sys.version.split()[0]} with NumPy {np.__version__}: what it "
                f"assumes about {subject} does not hold. Upgrade fastk, or use earlier versions of those."
            )


check_assumptions()
