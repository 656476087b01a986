"""The `prange` loop that runs a phase's workers. It is the only code that Numba caches on disk."""

from contextlib import suppress
from typing import Any

import numba
from llvmlite import ir
from numba.core import caching, types
from numba.extending import intrinsic


@intrinsic  # type: ignore[untyped-decorator]
def _call(typing_context: Any, function: Any, job: Any, worker: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, *words = arguments
        pointer = ir.FunctionType(address.type, [address.type] * 2).as_pointer()
        return builder.call(builder.inttoptr(address, pointer), words)

    return types.int64(types.int64, types.int64, types.int64), emit


_get_team_size = types.ExternalFunction("get_num_threads", types.intp())  # As Numba declares it.
_set_team_size = types.ExternalFunction("set_num_threads", types.void(types.int32))


def _run_workers(function: int, job: int, workers: int, threads: int) -> int:
    # OpenMP starts or ends threads when a team's size changes, so it does not follow `workers`.
    before = _get_team_size()
    _set_team_size(min(before, threads))
    results = 0  # Without a use of the result, Numba would drop the loop.
    for worker in numba.prange(workers):
        results += _call(function, job, worker)
    _set_team_size(before)
    return results


def compile_driver() -> Any:
    """A cfunc `run(worker_function, job, workers, threads)`. A cache that cannot be used only costs time."""
    signature = types.int64(*[types.int64] * 4)
    try:
        return numba.cfunc(signature, parallel=True, cache=True)(_run_workers)
    except Exception:  # Damaged cache files raise whatever unpickling them does.
        with suppress(Exception):
            caching.FunctionCache(_run_workers).flush()
        return numba.cfunc(signature, parallel=True)(_run_workers)
