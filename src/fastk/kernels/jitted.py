"""`JittedKernel`: what Python does for a kernel that runs in `@njit` code."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from fastk.core.scalars import SCALAR_TYPES, is_readable
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.jit.native import detached
from fastk.jit.native.call_records import Mode, Part
from fastk.jit.native.detached import Binding, Bindings, DeferredCall, Given, Place
from fastk.jit.native.pinning import Pinned
from fastk.jit.numba import lost_errors
from fastk.jit.numba.kernel_type import Interface, Parameter, type_of
from fastk.kernels.configuration import Configuration, Holds, Resolved
from fastk.kernels.runners import readable, result_names, source_names
from fastk.runtime import threads
from fastk.runtime.arguments import array_at, canonical_source
from fastk.runtime.scheduler import encoded_part

#: A `CompiledKernel`, whose module imports this one.
Kernel: TypeAlias = Any

MAX_BINDINGS = 256
#: Numba holds Python's numbers in these types.
_PYTHON_TYPES = np.dtype(np.int64), np.dtype(np.float64), np.dtype(np.complex128), np.dtype(bool)


def _words(address: int, count: int) -> Any:
    return (ctypes.c_int64 * count).from_address(address)


def _parameter(name: str, described: Any, *, grows: bool = False) -> Parameter:
    """Numba lacks the narrow floats and integers, so it takes their bits as unsigned integers."""
    if not isinstance(described, TensorInfo):
        return Parameter(name)
    dtype = described.data_type.dtype
    is_known = dtype.type.__module__ == "numpy" and dtype != np.float16
    held = dtype.name if is_known else f"uint{8 * dtype.itemsize}"
    return Parameter(name, str(described.data_type), held, described.ndim, grows)


def _growing(configuration: Configuration) -> list[bool]:
    """Whether each result gains a leading axis when the sources do."""
    sources = [
        TensorInfo.checked((1, *each.shape), each.data_type, each.quantization, None)
        if isinstance(each, TensorInfo)
        else each
        for each in configuration.sources
    ]
    with suppress(ValidationError):
        shapes = configuration.operation.result_shapes(sources, configuration.dsts[0], configuration.options)
        return [len(shape) > dst.ndim for shape, dst in zip(shapes, configuration.dsts, strict=True)]
    return [True] * len(configuration.dsts)


def _interface(kernel: Kernel) -> Interface:
    if (configuration := kernel._configured) is None:
        return Interface(refusal=f"this {kernel.name()} is not configured; call configure first")
    if own := kernel._overridden("run", "run_op", "window"):
        return Interface(refusal=f"this {kernel.name()} has a {own[0]} of its own, which compiled code cannot use")
    arguments, names = kernel._arguments, source_names(configuration.operation)
    if arguments is not configuration.sources:  # A fused body's arguments are not its recipe's sources.
        names = tuple([f"argument {at}" for at in range(len(arguments))])
    sources = [_parameter(*pair) for pair in zip(names, arguments, strict=True) if _is_operand(pair[1])]
    results = zip(result_names(len(configuration.dsts)), configuration.dsts, _growing(configuration), strict=True)
    return Interface(tuple(sources), tuple([_parameter(name, dst, grows=grows) for name, dst, grows in results]))


def _is_operand(argument: object) -> bool:
    """Whether compiled code can pass it. Any other argument, such as a quantization, stays as it was configured."""
    return isinstance(argument, (TensorInfo, *SCALAR_TYPES))


def _array(given: Given, info: TensorInfo) -> Any:
    shape, strides = (tuple(_words(address, given.ndim)) for address in (given.shape, given.strides))
    dtype = info.data_type.dtype
    return array_at(given.data, shape, strides, dtype) if all(shape) else np.empty(shape, dtype)


def _number(given: Given) -> Any:
    dtype = np.dtype(chr(given.kind))
    real, imaginary = struct.unpack("2d", struct.pack("2q", given.value, given.second))
    value = {"c": complex(real, imaginary), "f": real}.get(dtype.kind, given.whole)
    number = np.array(value).astype(dtype)
    return number.item() if dtype in _PYTHON_TYPES else number[()]


class JittedKernel:
    """A kernel as it is configured now, with the bindings through which compiled code runs it."""

    def __init__(self, kernel: Kernel, earlier: JittedKernel | None) -> None:
        self._kernel, check = kernel._frozen()
        #: Why the body of a fused kernel cannot be frozen, if so. It is then good for one call of a compiled function.
        self.doubt: str = check if isinstance(check, str) else ""
        self._is_unchanged: Callable[[], object] = bool if self.doubt else check
        self._configured, self._arguments = kernel._configured, kernel._configured and kernel._arguments
        self.type: Any = earlier.type if earlier and earlier.stands_for(kernel) else type_of(_interface(kernel))
        self.record = Pinned(Bindings(0, detached.run(), detached.measure()))
        #: Each binding, with the objects that it points to.
        self._held: list[object] = []

    def stands_for(self, kernel: Kernel) -> bool:
        """Whether `kernel` is still configured as it was when this was made."""
        return kernel._configured is self._configured and (not self._configured or kernel._arguments is self._arguments)

    def is_current(self) -> bool:
        """Whether the kernel's captures are as they were, and there is room for more bindings."""
        return bool(self._is_unchanged()) and len(self._held) < MAX_BINDINGS

    def visit(self, kernel: Kernel) -> Visit:
        return Visit(kernel, self)

    def serve(self, deferred: DeferredCall) -> None:
        """Do what native code could not, and bind the call so that it can next time."""
        size, configured, dsts = len(Given._fields), self._kernel._arguments, self._kernel._configuration.dsts
        given = [Given(*_words(deferred.given + 8 * size * at, size)) for at in range(deferred.size)]
        sources, results = given[: -len(dsts)], given[-len(dsts) :]
        has_numbers = any(each.kind for each in sources)  # A call gives all of the kernel's numbers, or none.
        places = [
            at
            for at, each in enumerate(configured)
            if isinstance(each, TensorInfo) or (has_numbers and _is_operand(each))
        ]
        arguments = list(configured)
        for at, each in zip(places, sources, strict=True):
            arguments[at] = _number(each) if each.kind else _array(each, configured[at])
        outs = [] if deferred.is_measuring else list(map(_array, results, dsts))
        resolved = self._kernel._resolved(arguments, places)
        with threads.serial():
            made = resolved.configuration.run(*resolved.sources, *outs)
        if deferred.is_measuring:
            _give_shapes(made if len(dsts) > 1 else [made], results)
        if deferred.is_unbound and resolved.holds != Holds.NEVER and len(self._held) < MAX_BINDINGS:
            self._bind(deferred, resolved, {at: arguments[at] for at in places}, outs)

    def _bind(self, deferred: DeferredCall, resolved: Resolved, given: dict[int, Any], outs: Sequence[Any]) -> None:
        """Add a binding for calls like this one, if native code can serve them.

        `given` has the operands that came from compiled code, by their places among the kernel's arguments.
        """
        operands = [*[canonical_source(readable(each), "an operand") for each in resolved.sources], *outs]
        found = resolved.configuration.any_shape.call_if_planned(*operands, encoded_part(Part(Mode.FIND)))
        if found is NotImplemented:
            return
        planned, words = found
        places = [Place(index, resolved.places[at]) for index, at in enumerate(given) if at in resolved.places]
        places += [Place(len(given) + at, len(resolved.sources) + at) for at in range(len(outs))]
        # The binding holds for other numbers if native code does all that is done with them.
        numbers = [at for at, each in given.items() if not isinstance(each, np.ndarray)]
        are_read = all(at in resolved.places and is_readable(readable(given[at])) for at in numbers)
        are_read &= all(is_readable(resolved.sources[place]) for place in resolved.derived)
        holds = max(resolved.holds, Holds.ALWAYS if are_read else Holds.FOR_NUMBERS)
        lengths = {Holds.ALWAYS: deferred.signature, Holds.FOR_NUMBERS: deferred.numbers}
        key = list(_words(deferred.key, lengths.get(holds, deferred.extents)))
        is_derived = holds == Holds.ALWAYS and resolved.derived
        derive = detached.deriving(tuple(resolved.steps), tuple(resolved.derived.items())) if is_derived else 0
        binding = Pinned(Binding(self.record.words[0], key, planned.memory, len(operands), words, places, derive))
        used = {place.position for place in places}
        self._held.append((binding, planned, [each for at, each in enumerate(operands) if at not in used]))
        self.record.words[0] = binding.address


def _give_shapes(made: Sequence[Any], results: Sequence[Given]) -> None:
    """Tell compiled code the shapes of the results that it has to make."""
    for array, result in zip(made, results, strict=True):
        if array.ndim != result.ndim:
            raise ValidationError(
                f"the result has {array.ndim} dimensions, but the code was compiled for {result.ndim}; "
                "give the result as out, or configure the kernel with the sources' dimensions"
            )
        _words(result.shape, result.ndim)[:] = array.shape


class Visit:
    """A kernel during one call of a compiled function. Native code passes it each deferred call and exception."""

    __slots__ = ("_error", "_has_ended", "_jitted", "address", "kernel")

    def __init__(self, kernel: Kernel, jitted: JittedKernel) -> None:
        self.kernel, self._jitted, self.address = kernel, jitted, jitted.record.address
        self._error: BaseException | None = None
        self._has_ended = False

    def __call__(self, event: int | BaseException) -> None:
        if isinstance(event, int):
            if self._has_ended:
                self.check_frozen()
            self._jitted.serve(DeferredCall(*_words(event, len(DeferredCall._fields))))
        elif not self._has_ended:
            self._error = self._error or event
        elif sys._getframe().f_back is None:  # One of Numba's own threads, from which no exception gets out.
            lost_errors.note(event)

    def check_frozen(self) -> None:
        """A kernel that outlives the call must keep the values that its body has captured."""
        if self._jitted.doubt:
            raise ValidationError(
                f"this fused kernel cannot be a global or be stored in compiled code, because {self._jitted.doubt}; "
                "pass the kernel as an argument"
            )

    def end(self) -> None:
        """Raise the first exception of the call, which Numba drops if it comes from a `prange` loop."""
        self._has_ended, error, self._error = True, self._error, None
        if error:
            raise error
