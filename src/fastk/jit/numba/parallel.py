"""The `prange` loop that runs a job's workers. It is the only code that Numba caches on disk."""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastk.jit.codegen.engine import compiled_once
from fastk.jit.numba.internals import drop_cached, get_team_size, set_team_size


@intrinsic  # type: ignore[untyped-decorator]
def _call(typing_context: Any, function: Any, job: Any, worker: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, *words = arguments
        pointer = ir.FunctionType(address.type, [address.type] * 2).as_pointer()
        return builder.call(builder.inttoptr(address, pointer), words)

    return types.int64(types.int64, types.int64, types.int64), emit


def _run_workers(function: int, job: int, workers: int, threads: int) -> int:
    # OpenMP starts or ends threads when a team's size changes, so it does not follow `workers`.
    before = get_team_size()
    set_team_size(min(before, threads))
    results = 0  # Without a use of the result, Numba would drop the loop.
    for worker in numba.prange(workers):
        results += _call(function, job, worker)
    set_team_size(before)
    return results


@compiled_once
def driver() -> Any:
    """A cfunc `run(worker_function, job, workers, threads)`. A cache that cannot be used only costs time."""
    signature = types.int64(*[types.int64] * 4)
    try:
        return numba.cfunc(signature, parallel=True, cache=True)(_run_workers)
    except Exception:  # Damaged cache files raise whatever unpickling them does.
        drop_cached(_run_workers)
        return numba.cfunc(signature, parallel=True)(_run_workers)
