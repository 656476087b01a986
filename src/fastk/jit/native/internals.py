"""All that fastk knows of the private parts of CPython, NumPy and Numba.

Importing it checks the layouts against real objects, so that a new version gives an error and not a crash.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numba
import numpy as np
from numba import cloudpickle
from numba.core import caching, cgutils, compiler, compiler_machinery, config, lowering, typed_passes, types
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.np import arrayobj
from numba.np.ufunc import parallel
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from fastk.core.quantization import QuantizationInfo
from fastk.core.tensors import CodedTensor, QTensor
from fastk.system.loading import FORK_HOOKS, imported, loading

# CPython and NumPy. These are the byte offsets of objects' fields.

_BODY = object.__basicsize__
TYPE, LENGTH, FLOAT_VALUE = _BODY - 8, _BODY, _BODY
TUPLE_ITEMS, LIST_ITEMS, BYTES_DATA = tuple.__basicsize__, _BODY + 8, bytes.__basicsize__ - 1
DATA, NDIM, SHAPE, STRIDES, _, DTYPE, FLAGS = range(_BODY, _BODY + 56, 8)
C_CONTIGUOUS, WRITEABLE = 0x1, 0x400
_NEW_FROM_DESCR, _METH_FASTCALL_WITH_KEYWORDS = 94, 0x82


def _slot(cls: Any, name: str) -> int:
    """The offset of a slot. CPython sorts a class's slots by name."""
    return _BODY + 8 * sorted(each for each in cls.__slots__ if not each.startswith("__")).index(name)


CODING, CODES = _slot(CodedTensor, "_coding"), _slot(CodedTensor, "data")
QUANTIZATION_WORDS, QUANTIZATION_ARRAYS = _slot(QuantizationInfo, "words"), _slot(QuantizationInfo, "arrays")


def _python(name: str, result: Any = ctypes.c_void_p, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def api_address(name: str) -> int:
    """The address of a function of CPython's C API."""
    return ctypes.cast(_python(name), ctypes.c_void_p).value or 0


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


_numpy_api = _python("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
ARRAY_TYPE = id(np.ndarray)
NEW_ARRAY = _word(_numpy_api(_multiarray_umath._ARRAY_API, None) + 8 * _NEW_FROM_DESCR)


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
    yield "slots", found == list(map(id, (q, array, q.words, q.arrays)))


def check_assumptions() -> None:
    for subject, holds in _assumptions():
        if not holds:
            raise RuntimeError(
                f"fastk does not support Python {sys.version.split()[0]} with NumPy {np.__version__}: what it "
                f"assumes about {subject} does not hold. Upgrade fastk, or use earlier versions of those."
            )


check_assumptions()

# Numba.

COMPILER_LOCK: Any = global_compiler_lock
#: The size of this thread's team, inside compiled code.
get_team_size = types.ExternalFunction("get_num_threads", types.intp())
set_team_size = types.ExternalFunction("set_num_threads", types.void(types.int32))
_OPENMP_LAYER = "numba.np.ufunc.omppool"

with loading():  # A user's own Numba code takes only Numba's lock.
    FORK_HOOKS.append((COMPILER_LOCK.acquire, COMPILER_LOCK.release, COMPILER_LOCK.release))


def target_cpu() -> tuple[str | None, str]:
    """The name that Numba was given for the CPU, if any, and its features."""
    return config.CPU_NAME, get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def is_jit_disabled() -> bool:
    return bool(config.DISABLE_JIT)


@contextmanager
def jit_enabled() -> Iterator[None]:
    before, config.DISABLE_JIT = config.DISABLE_JIT, False
    try:
        yield
    finally:
        config.DISABLE_JIT = before


def drop_cached(function: Callable[..., Any]) -> None:
    with suppress(Exception):
        caching.FunctionCache(function).flush()


def pickled_by_value(value: object) -> bytes:
    """A pickle that holds functions' code, so that those of a script or a notebook reach other processes."""
    return bytes(cloudpickle.dumps(value))


def start_pool() -> str:
    """Start Numba's threads, and name their layer."""
    parallel._launch_threads()
    return str(numba.threading_layer())


def openmp_library() -> str | None:
    with suppress(ImportError):
        return str(imported(_OPENMP_LAYER).__file__)
    return None


def adopt_openmp_pool() -> None:
    """Numba kills a process that uses an OpenMP layer which another started. Make this process its owner."""
    ctypes.CFUNCTYPE(None, ctypes.c_int)(imported(_OPENMP_LAYER).launch_threads)(0)


def refresh_registries() -> None:
    """A compilation that has begun would not see the types and methods that were registered since."""
    cpu_target.typing_context.refresh()
    cpu_target.target_context.refresh()


def empty_array(context: Any, builder: Any, array_type: Any, extents: Any) -> Any:
    """Emits `np.empty`."""
    return arrayobj._empty_nd_impl(context, builder, array_type, extents)._getvalue()


#: `check_index(context, builder, index, extent)` emits what raises an `IndexError`.
check_index = cgutils.do_boundscheck


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _ChoosingLowering(typed_passes.NativeLowering):  # type: ignore[misc]
    """Numba's lowering, with bounds checks switched on or off for each statement."""

    _name = "fastk_lowering"

    def run_pass(self, state: Any) -> Any:
        self.needs_checks = state.prepare_checks(state.func_ir, state.typemap)
        return super().run_pass(state)

    @property
    def lowering_class(self) -> type:
        needs_checks = self.needs_checks

        class Lower(lowering.Lower):  # type: ignore[misc]
            def lower_inst(self, statement: Any) -> None:
                self.context.enable_boundscheck = needs_checks(self, statement)
                super().lower_inst(statement)

        return Lower


def choosing_checks(prepare: Callable[[Any, dict[str, Any]], Callable[[Any, Any], bool]]) -> type:
    """A `pipeline_class` that checks the indices of only some statements.

    `prepare(function's IR, variables' types)` returns `needs_checks(lowering, statement)`, which picks them.
    """

    class Pipeline(compiler.CompilerBase):  # type: ignore[misc]
        def define_pipelines(self) -> list[Any]:
            self.state.prepare_checks = prepare
            manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
            place = [step for step, _ in manager.passes].index(typed_passes.NativeLowering)
            manager.passes[place] = _ChoosingLowering, "lowering"
            manager.finalize()
            return [manager]

    return Pipeline
