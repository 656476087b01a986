"""From checked work to the plan that the native entry repeats."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastk.core.data_type import Format
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import CustomTensor, QTensor
from fastk.jit.plan import ABSOLUTE, SCRATCH_BASE, Overlap, Plan, Result, packed_plan
from fastk.runtime import scheduler, threads
from fastk.runtime.scheduler import Hints
from fastk.runtime.work import Work
from fastk.window.window import Window

# Taking the GIL back can cost a whole switch interval, so brief work keeps it.
_NS_WORTH_RELEASING_GIL = 1_000


class Call(NamedTuple):
    """Work, and the argument at which each of its sources and results is found.

    A result whose argument is `None`, or beyond the last, is allocated.
    """

    work: Work
    sources: Sequence[int]
    results: Sequence[int]
    #: A window to run on the calling thread, or how to schedule the whole.
    part: Window | Hints = Hints()
    #: Whether a plain `out` that holds quantized codes comes back as a `QTensor`.
    wraps: bool = True


def _byte_range(info: TensorInfo) -> tuple[int, int]:
    if info.strides is None:
        return 0, info.size * info.data_type.itemsize
    reaches = [step * (extent - 1) for step, extent in zip(info.strides, info.shape, strict=True)]
    return sum([min(r, 0) for r in reaches]), sum([max(r, 0) for r in reaches]) + info.data_type.itemsize


def same_layout(source: TensorInfo, result: TensorInfo) -> bool:
    """Whether, at one address, each element of `source` would be the element of `result` that it gives."""
    return (
        source.data_type.itemsize == result.data_type.itemsize
        and source.size == result.size
        and source.ndim <= result.ndim
        and source.broadcast_strides(result.ndim) == result.broadcast_strides(result.ndim)
    )


def _overlaps(call: Call, given: Sequence[bool]) -> list[Overlap]:
    work, overlaps = call.work, []
    others = [(at, info, work.in_place) for at, info in zip(call.sources, work.sources, strict=True)]
    for position, result, is_given in zip(call.results, work.results, given, strict=True):
        if not is_given or not result.size:
            continue
        low, high = _byte_range(result)
        for other, info, in_place in others:
            start, stop = _byte_range(info)
            overlaps.append(Overlap(position, other, start - high, stop - low, in_place and same_layout(info, result)))
        others.append((position, result, False))
    return overlaps


def _result(info: TensorInfo, position: int, argument: object, wraps: bool) -> Result:
    wrapper: type | None = None
    coding: object = None
    if argument is None or (wraps and type(argument) is np.ndarray):
        if info.quantization is not None:
            wrapper, coding = QTensor, info.quantization
        elif isinstance(info.data_type, Format):
            wrapper, coding = CustomTensor, info.data_type
    dtype = info.data_type.dtype if argument is None else None
    return Result(position, dtype, info.shape, info.byte_strides, wrapper, coding)


def planned(call: Call, arguments: Sequence[Any], key: bytes, held: object) -> Plan:
    work = call.work
    outs = [arguments[position] if position < len(arguments) else None for position in call.results]
    work.may_stream = all(out is not None for out in outs)
    if isinstance(call.part, Window):
        phases, workers = [[work.tasks(call.part)]], 1
    else:
        windows, workers = scheduler.split(work, call.part)
        phases = work.phases(windows, workers)  # type: ignore[assignment]
    places = [(position, 0) for position in (*call.sources, *call.results)]
    places += [*[(ABSOLUTE, array.ctypes.data) for array in work.constants], (ABSOLUTE, 0), (SCRATCH_BASE, 0)]
    results = [_result(*each, call.wraps) for each in zip(work.results, call.results, outs, strict=True)]
    words = packed_plan(
        phases,
        places,
        _overlaps(call, [out is not None for out in outs]),
        results,
        releases_gil=work.cost >= _NS_WORTH_RELEASING_GIL,
        workers=min(workers, max(map(len, phases), default=1)),
        threads=threads.get_num_threads(),
        scratch_size=work.scratch_size,
    )
    return Plan(words, key, work.raise_failure, (held, results, work.held))
