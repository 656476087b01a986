"""All that fastk uses of the private parts of Numba.

Each is imported by its name, so that a version without it fails here, where `imported` says what to install.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numba
from numba import cloudpickle
from numba.core import cgutils, compiler_machinery, config, types
from numba.core.caching import FunctionCache
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.lowering import Lower
from numba.core.registry import cpu_target
from numba.core.typed_passes import NativeLowering
from numba.np.arrayobj import _empty_nd_impl
from numba.np.ufunc.parallel import _launch_threads

from fastk.system.loading import imported

#: The size of this thread's team, inside compiled code.
get_team_size = types.ExternalFunction("get_num_threads", types.intp())
set_team_size = types.ExternalFunction("set_num_threads", types.void(types.int32))
_OPENMP_LAYER = "numba.np.ufunc.omppool"


def is_jit_disabled() -> bool:
    return bool(config.DISABLE_JIT)


@contextmanager
def jit_enabled() -> Iterator[None]:
    before, config.DISABLE_JIT = config.DISABLE_JIT, False
    try:
        yield
    finally:
        config.DISABLE_JIT = before


def can_compile(dispatcher: Any) -> bool:
    return bool(dispatcher._can_compile)


def drop_cached(function: Callable[..., Any]) -> None:
    with suppress(Exception):
        FunctionCache(function).flush()


def pickled_by_value(value: object) -> bytes:
    """A pickle that holds functions' code, so that those of a script or a notebook reach other processes."""
    return bytes(cloudpickle.dumps(value))


def start_pool() -> str:
    """Start Numba's threads, and name their layer."""
    _launch_threads()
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
    return _empty_nd_impl(context, builder, array_type, extents)._getvalue()


#: `check_index(context, builder, index, extent)` emits what raises an `IndexError`.
check_index = cgutils.do_boundscheck


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _ChoosingLowering(NativeLowering):  # type: ignore[misc]
    """Numba's lowering, with bounds checks switched on or off for each statement."""

    _name = "fastk_lowering"

    def run_pass(self, state: Any) -> Any:
        self.needs_checks = state.prepare_checks(state.func_ir, state.typemap)
        return super().run_pass(state)

    @property
    def lowering_class(self) -> type:
        needs_checks = self.needs_checks

        class Choosing(Lower):  # type: ignore[misc]
            def lower_inst(self, statement: Any) -> None:
                self.context.enable_boundscheck = needs_checks(self, statement)
                super().lower_inst(statement)

        return Choosing


def choosing_checks(prepare: Callable[[Any, dict[str, Any]], Callable[[Any, Any], bool]]) -> type:
    """A `pipeline_class` that checks the indices of only some statements.

    `prepare(function's IR, variables' types)` returns `needs_checks(lowering, statement)`, which picks them.
    """

    class Pipeline(CompilerBase):  # type: ignore[misc]
        def define_pipelines(self) -> list[Any]:
            self.state.prepare_checks = prepare
            manager = DefaultPassBuilder.define_nopython_pipeline(self.state)
            place = [step for step, _ in manager.passes].index(NativeLowering)
            manager.passes[place] = _ChoosingLowering, "lowering"
            manager.finalize()
            return [manager]

    return Pipeline
