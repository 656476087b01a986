"""A configured kernel as a value in `@njit` code: its type, and the typing and lowering of its `run`."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.core.typing.templates import AttributeTemplate, bound_function
from numba.extending import NativeValue, box, infer_getattr, lower_builtin, models, register_model, unbox
from numba.np.numpy_support import as_dtype

from fastk.jit.codegen import engine
from fastk.jit.native.detached import Bindings, Given
from fastk.jit.native.internals import C_CONTIGUOUS
from fastk.jit.numba import internals, lost_errors


class Parameter(NamedTuple):
    name: str
    #: The type of an array's elements, as fastk names it and as Numba holds it. A number has neither.
    element: str = ""
    dtype: str = ""
    ndim: int = 0
    #: For a result: whether it gains a dimension when the sources do.
    grows: bool = False


class Interface(NamedTuple):
    """All that compiled code assumes about a kernel. Kernels with equal interfaces share that code."""

    sources: tuple[Parameter, ...] = ()
    results: tuple[Parameter, ...] = ()
    #: Why the kernel cannot run in compiled code, or empty if it can.
    refusal: str = ""


class KernelType(types.Type):  # type: ignore[misc]
    def __init__(self, interface: Interface) -> None:
        self.interface = interface
        sides = [", ".join([each.element or "number" for each in side]) for side in interface[:2]]
        super().__init__(f"{lost_errors.TYPE_NAME}({' -> '.join(sides)})")

    @property
    def key(self) -> Interface:
        return self.interface


@register_model(KernelType)
class _Model(models.StructModel):  # type: ignore[misc]
    """The addresses of the kernel's `Bindings` and of its Python `Visit`, and what keeps both alive."""

    def __init__(self, manager: Any, kernel: KernelType) -> None:
        owner = types.MemInfoPointer(types.voidptr)
        super().__init__(manager, kernel, [("bindings", types.int64), ("visit", types.int64), ("owner", owner)])


@unbox(KernelType)  # type: ignore[untyped-decorator]
def _unbox(kernel: KernelType, source: Any, c: Any) -> Any:
    builder, python, value = c.builder, c.pyapi, cgutils.create_struct_proxy(kernel)(c.context, c.builder)
    visit = python.call_method(source, "_enter_numba")
    with builder.if_then(cgutils.is_not_null(builder, visit)):
        address = python.object_getattr_string(visit, "address")
        value.bindings, value.visit = python.long_as_longlong(address), builder.ptrtoint(visit, cgutils.intp_t)
        value.owner = python.nrt_meminfo_new_from_pyobject(*[builder.bitcast(visit, cgutils.voidptr_t)] * 2)
        python.decref(address)

    def finish() -> None:
        """Numba drops an exception that leaves a `prange` loop, so the visit raises it again here."""
        with python.err_push(keep_new=True):
            python.decref(ended := python.call_method(visit, "end"))
        python.decref(visit)
        if builder.function.function_type.return_type == python.pyobj:
            with builder.if_then(cgutils.is_null(builder, ended), likely=False):
                builder.ret(python.get_null_object())

    return NativeValue(value._getvalue(), is_error=cgutils.is_null(builder, visit), cleanup=finish)


@box(KernelType)  # type: ignore[untyped-decorator]
def _box(kernel: KernelType, native: Any, c: Any) -> Any:
    value = cgutils.create_struct_proxy(kernel)(c.context, c.builder, native)
    boxed = c.pyapi.object_getattr_string(c.builder.inttoptr(value.visit, c.pyapi.pyobj), "kernel")
    c.context.nrt.decref(c.builder, kernel, native)
    return boxed


@lower_constant(KernelType)  # type: ignore[untyped-decorator]
def _constant(context: Any, builder: Any, kernel: KernelType, source: Any) -> Any:
    (visit := source._enter_numba()).check_frozen()
    lost_errors.constants.append(visit)
    visit.end()
    value = cgutils.create_struct_proxy(kernel)(context, builder)
    addresses = [context.add_dynamic_addr(builder, each, info="a kernel") for each in (visit.address, id(visit))]
    value.bindings, value.visit = (builder.ptrtoint(each, cgutils.intp_t) for each in addresses)
    return value._getvalue()


def _split(interface: Interface, operands: Sequence[Any]) -> tuple[list[Parameter], list[Any]]:
    """The sources that a call gives, and the types of its results if it gives those."""
    has_numbers = any(isinstance(each, types.Number | types.Boolean) for each in operands)
    sources = [each for each in interface.sources if each.dtype or has_numbers]
    outs = list(operands[len(sources) :])
    outs = list(outs[0]) if len(outs) == 1 and isinstance(outs[0], types.BaseTuple) else outs
    if len(operands) < len(sources) or len(outs) not in (0, len(interface.results)):
        names = ", ".join([each.name for each in (*sources, *interface.results)])
        raise TypingError(f"the kernel got {len(operands)} operands, but it takes {names}")
    return sources, outs


def _check(given: Any, wanted: Parameter, *, is_written: bool) -> None:
    if not wanted.dtype:
        if not isinstance(given, types.Number | types.Boolean):
            raise TypingError(f"{wanted.name} is {given}, but the kernel was configured for a number")
    elif not isinstance(given, types.Array) or given.dtype != from_dtype(np.dtype(wanted.dtype)):
        raise TypingError(
            f"{wanted.name} is {given}, but the kernel was configured for a tensor of {wanted.element}; "
            f"use an array of {wanted.dtype}"
        )
    elif is_written and not given.mutable:
        raise TypingError(f"{wanted.name} is read-only; use a writable array, or leave it out")


def _new_results(interface: Interface, operands: Sequence[Any]) -> list[Any]:
    """The types of the results that a call leaves out. Their ranks follow those of the sources."""
    more = max(getattr(each, "ndim", 0) for each in operands) - max(each.ndim for each in interface.sources)
    return [
        types.Array(from_dtype(np.dtype(each.dtype)), max(each.ndim + (more if each.grows else 0), 0), "C")
        for each in interface.results
    ]


@infer_getattr
class _Methods(AttributeTemplate):  # type: ignore[misc]
    key = KernelType

    @bound_function("fastk.run")  # type: ignore[untyped-decorator]
    def resolve_run(self, kernel: KernelType, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if kernel.interface.refusal:
            raise TypingError(kernel.interface.refusal)
        if keywords.keys() - {"out"} and keywords.keys() - {"dst"}:
            raise TypingError(f"run takes the sources by position and the result as out=, not {', '.join(keywords)}")
        operands = [types.unliteral(each) for each in (*arguments, *keywords.values())]
        sources, outs = _split(kernel.interface, operands)
        for given, wanted in zip(operands, sources, strict=False):
            _check(given, wanted, is_written=False)
        for given, wanted in zip(outs, kernel.interface.results, strict=False):
            _check(given, wanted, is_written=True)
        results = outs or _new_results(kernel.interface, operands)
        names = [*[f"operand{at}" for at in range(len(arguments))], *keywords]
        # Numba needs a Python signature to turn the keywords into positional arguments.
        folding = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        )
        returned = results[0] if len(results) == 1 else types.Tuple(results)
        return returned(*operands).replace(pysig=folding)


class _Operands:
    """The `Given` records of one call, on the caller's stack."""

    def __init__(self, context: Any, builder: Any, count: int) -> None:
        self.context, self.builder, self.count = context, builder, count
        self.records = cgutils.alloca_once(builder, cgutils.intp_t, count * len(Given._fields))

    def write(self, at: int, **fields: Any) -> None:
        for place, name in enumerate(Given._fields, at * len(Given._fields)):
            word = fields.get(name, 0)
            word = cgutils.intp_t(word) if isinstance(word, int) else word
            self.builder.store(word, cgutils.gep_inbounds(self.builder, self.records, place))

    def address(self, pointer: Any) -> Any:
        return self.builder.ptrtoint(pointer, cgutils.intp_t)

    def put(self, at: int, type: Any, value: Any) -> None:
        """Write the `Given` of an array or a number."""
        context, builder = self.context, self.builder
        if isinstance(type, types.Array):
            array = context.make_array(type)(context, builder, value)
            shape, strides = (cgutils.alloca_once_value(builder, each) for each in (array.shape, array.strides))
            places = {"data": array.data, "shape": shape, "strides": strides}
            addresses = {name: self.address(place) for name, place in places.items()}
            flags = C_CONTIGUOUS if type.layout == "C" else 0
            return self.write(at, flags=flags, ndim=type.ndim, itemsize=as_dtype(type.dtype).itemsize, **addresses)
        is_whole = isinstance(type, types.Integer | types.Boolean)
        real = context.cast(builder, value, type, types.float64) if is_whole else value
        wide = context.cast(builder, real, types.float64 if is_whole else type, types.complex128)
        number = context.make_complex(builder, types.complex128, wide)
        return self.write(
            at,
            kind=ord(as_dtype(type).char),
            value=builder.bitcast(number.real, cgutils.intp_t),
            second=builder.bitcast(number.imag, cgutils.intp_t),
            whole=context.cast(builder, value, type, types.int64) if is_whole else 0,
        )

    def call(self, routine: str, kernel: Any, sources: int) -> None:
        """Call one of the routines in `Bindings`, and leave the function if it has set an exception."""
        builder, word = self.builder, cgutils.intp_t
        bindings = builder.inttoptr(kernel.bindings, word.as_pointer())
        address = builder.load(cgutils.gep_inbounds(builder, bindings, Bindings._fields.index(routine)))
        function = builder.inttoptr(address, cgutils.ir.FunctionType(word, [word] * 5).as_pointer())
        arguments = kernel.bindings, kernel.visit, self.address(self.records), word(sources), word(self.count)
        with builder.if_then(cgutils.is_not_null(builder, builder.call(function, arguments)), likely=False):
            self.context.call_conv.return_exc(builder)

    def new_results(self, kernel: Any, results: Sequence[Any]) -> list[Any]:
        """Ask the kernel for the shapes of the results, and allocate them."""
        context, builder, first = self.context, self.builder, self.count - len(results)
        shapes = [types.UniTuple(types.intp, each.ndim) for each in results]
        slots = [cgutils.alloca_once(builder, context.get_value_type(each)) for each in shapes]
        for at, (result, slot) in enumerate(zip(results, slots, strict=True), first):
            self.write(at, ndim=result.ndim, shape=self.address(slot))
        self.call("measure", kernel, first)
        return [
            internals.empty_array(context, builder, result, cgutils.unpack_tuple(builder, builder.load(slot)))
            for result, slot in zip(results, slots, strict=True)
        ]


@lower_builtin("fastk.run", KernelType, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _run(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
    (type, *given), returned = signature.args, signature.return_type
    kernel = cgutils.create_struct_proxy(type)(context, builder, arguments[0])
    count = len(_split(type.interface, given)[0])
    results = [returned] if isinstance(returned, types.Array) else returned
    operands, outs = _Operands(context, builder, count + len(results)), arguments[1 + count :]
    for at in range(count):
        operands.put(at, given[at], arguments[1 + at])
    if outs and isinstance(given[-1], types.BaseTuple):
        outs = cgutils.unpack_tuple(builder, outs[0])
    for result, out in zip(results, outs, strict=False):  # The caller gets a new reference to each given result.
        context.nrt.incref(builder, result, out)
    outs = outs or operands.new_results(kernel, list(results))
    for at, pair in enumerate(zip(results, outs, strict=True), count):
        operands.put(at, *pair)
    operands.call("run", kernel, count)
    return outs[0] if len(outs) == 1 else context.make_tuple(builder, returned, outs)


@engine.compiled_once
def type_of(interface: Interface) -> KernelType:
    internals.refresh_registries()
    return KernelType(interface)
