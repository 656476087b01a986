"""Numba drops an exception that leaves the body of a `prange` loop. A kernel's is raised when the function returns.

A kernel that is an argument does that itself (see `kernel_type._unbox`). A global or stored one cannot tell which call
it is part of. So each parallel function that may run a kernel gets a check before it returns.
"""

from types import FunctionType
from typing import Any

from numba import types
from numba.core import cgutils, ir, rewrites
from numba.extending import intrinsic

#: How the name of a kernel's Numba type starts. Those of tuples, lists and jitclasses that hold one contain it.
TYPE_NAME = "fastk kernel"
#: The visits of kernels that compiled code holds as constants. That code is never freed, so neither are they.
constants: list[object] = []
#: How many exceptions Numba's own threads have dropped, and the last of them.
_lost: tuple[int, BaseException | None] = (0, None)


def note(error: BaseException) -> None:
    """Called for an exception on one of Numba's own threads."""
    global _lost
    _lost = _lost[0] + 1, error


def count_lost(before: int) -> int:
    """How many were lost so far. If that is more than `before`, which may be -1 for any number, it raises the last."""
    count, error = _lost
    if error and 0 <= before < count:
        raise error
    return count


@intrinsic  # type: ignore[untyped-decorator]
def _check(typing_context: Any, before: Any) -> Any:
    """`count_lost` in compiled code. It also raises an exception that the calling thread's own rows have left set."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        python, count = context.get_python_api(builder), cgutils.alloca_once_value(builder, cgutils.intp_t(-1))
        lock = python.gil_ensure()
        with builder.if_then(cgutils.is_null(builder, python.err_occurred())):
            function = python.unserialize(python.serialize_object(count_lost))  # By name, so that code can be cached.
            with builder.if_then(cgutils.is_not_null(builder, function)):
                number = python.long_from_longlong(arguments[0])
                result = python.call_function_objargs(function, [number])
                with builder.if_then(cgutils.is_not_null(builder, result)):
                    builder.store(python.long_as_longlong(result), count)
                for each in function, number, result:
                    python.decref(each)
        python.gil_release(lock)
        with builder.if_then(cgutils.is_neg_int(builder, builder.load(count)), likely=False):
            context.call_conv.return_exc(builder)
        return builder.load(count)

    return types.int64(types.int64), emit


def _may_run_kernel(type: Any) -> bool:
    """Whether a value holds a kernel, or has code of a user's that might run a global one."""
    function = getattr(type, "typing_key", None)
    is_users = isinstance(function, FunctionType) and not function.__module__.startswith(("numpy", "numba"))
    has_code = is_users or isinstance(type, types.Dispatcher | types.ClassInstanceType)
    return TYPE_NAME in str(type) or (has_code and bool(constants))


@rewrites.register_rewrite("after-inference")
class _CheckAtReturn(rewrites.Rewrite):  # type: ignore[misc]
    """Numba makes one of these for each function, and offers it the blocks until it takes none."""

    def __init__(self, state: Any) -> None:
        self.state = state
        self.is_due = state.flags.auto_parallel.enabled and any(map(_may_run_kernel, state.typemap.values()))

    def match(self, function: Any, block: Any, typemap: Any, calltypes: Any) -> bool:
        self.block = block
        return bool(self.is_due)

    def apply(self) -> Any:
        self.is_due, blocks = False, self.state.func_ir.blocks
        first = blocks[min(blocks)]
        start = [self._assigned(first, ir.Const(-1, first.loc), types.int64)]
        start += self._call(first, start[0].target)
        first.body[:0] = start
        for block in blocks.values():
            if isinstance(block.terminator, ir.Return):
                block.body[-1:-1] = self._call(block, start[-1].target)
        return self.block

    def _assigned(self, block: Any, value: Any, type: Any) -> Any:
        variable = block.scope.redefine("$fastk_check", block.loc)
        self.state.typemap[variable.name] = type
        return ir.Assign(value, variable, block.loc)

    def _call(self, block: Any, before: Any) -> list[Any]:
        typing = self.state.typingctx
        type = typing.resolve_value_type(_check)
        function = self._assigned(block, ir.Global("_check", _check, block.loc), type)
        call = ir.Expr.call(function.target, [before], (), block.loc)
        self.state.calltypes[call] = typing.resolve_function_type(type, [types.int64], {})
        return [function, self._assigned(block, call, types.int64)]
