"""Turning a module of LLVM IR into machine code."""

from collections.abc import Callable, Hashable
from functools import cache, wraps
from typing import Any, TypeVar

import llvmlite.binding as llvm
from numba import config
from numba.core.compiler_lock import global_compiler_lock

from fastk.core.loading import FORK_HOOKS, LOADING
from fastk.jit.target import TARGET

Result = TypeVar("Result")

with LOADING:  # A user's own Numba code takes only Numba's lock.
    FORK_HOOKS.append((global_compiler_lock.acquire, global_compiler_lock.release, global_compiler_lock.release))

_compilations = 0


def compilation_count() -> int:
    return _compilations


def compiled_once(build: Callable[..., Result]) -> Callable[..., Result]:
    """Memoize `build`, and run it under the compiler's locks. Code lives as long as the process."""
    known: dict[Hashable, Result] = {}

    @wraps(build)
    def lookup(*key: Hashable) -> Result:
        try:
            return known[key]
        except KeyError:
            pass
        with LOADING, global_compiler_lock:
            if key not in known:
                known[key] = build(*key)
            return known[key]

    return lookup


@cache
def _engine() -> tuple[Any, Any]:
    machine = TARGET.machine()
    empty = llvm.parse_assembly("")
    return llvm.create_mcjit_compiler(empty, machine, use_lmm=config.USE_LLVMLITE_MEMORY_MANAGER), machine


def _optimized(source: str) -> Any:
    """The code is already vectorized and hoisted, so a short pipeline does as well as -O3, and sooner."""
    machine = _engine()[1]
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = TARGET.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return module


def load(source: str, name: str) -> int:
    """The address of the function `name`. Call it from a `compiled_once` function."""
    global _compilations
    _compilations += 1
    engine = _engine()[0]
    engine.add_module(_optimized(source))
    engine.finalize_object()
    return int(engine.get_function_address(name))


def assembly(source: str) -> str:
    with LOADING, global_compiler_lock:
        return str(TARGET.machine().emit_assembly(_optimized(source)))
