"""`Plan`: everything that the native entry needs to repeat a call, packed into words."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fastk.jit.task import Phase, packed_group, words

#: The most arguments of one call. Results that the entry allocates count too.
MAX_ARGUMENTS = 1024
MAX_RESULTS = 32
#: Indices of two base addresses after the arguments': zero, for absolute addresses, and the scratch memory.
ABSOLUTE, SCRATCH_BASE = MAX_ARGUMENTS, MAX_ARGUMENTS + 1


class Plan(NamedTuple):
    """The native entry reads the first three items. It finds a plan by the first word of `key`."""

    words: bytes
    key: bytes
    raise_failure: Callable[[int], NoReturn] | None
    #: Whatever the words and the key point to.
    held: Any


NO_PLAN = Plan(b"", b"", None, None)


class PlanField(IntEnum):
    """The first words. Each list is a count, then the offset at which its records start."""

    RELEASES_GIL = 0
    WORKERS = 1
    THREADS = 2
    SCRATCH_SIZE = 3
    OVERLAPS = 4
    RESULTS = 6
    PHASES = 8
    END = 10


class Overlap(NamedTuple):
    """Two arguments may share bytes when `low < first's address - second's < high`."""

    first: int
    second: int
    low: int
    high: int
    may_be_same: bool


class Result(NamedTuple):
    """An argument to return. With a `dtype` the entry allocates it, and with a `wrapper` it wraps it."""

    position: int
    dtype: np.dtype[Any] | None
    shape: Sequence[int]
    strides: Sequence[int]
    wrapper: type | None
    coding: object


class ResultField(IntEnum):
    POSITION = 0
    DTYPE = 1
    WRAPPER = 2
    CODING = 3
    NDIM = 4
    SHAPE = 5  # The offset of the shape, which the strides follow.
    END = 6


def packed_plan(
    phases: Sequence[Phase],
    places: Sequence[tuple[int, int]],
    overlaps: Sequence[Overlap],
    results: Sequence[Result],
    *,
    releases_gil: bool,
    workers: int,
    threads: int,
    scratch_size: int,
) -> bytes:
    data = bytearray(8 * PlanField.END)

    def append(part: bytes) -> int:
        data.extend(part)
        return len(data) - len(part)

    records: list[int] = []
    for position, dtype, shape, strides, wrapper, coding in results:
        addresses = [0 if item is None else id(item) for item in (dtype, wrapper, coding)]
        records += [position, *addresses, len(shape), append(words([*shape, *strides]))]
    starts = [
        append(words([len(groups), *[append(packed_group(tasks, places)) for tasks in groups]])) for groups in phases
    ]
    header = [int(releases_gil), workers, threads, scratch_size]
    header += [len(overlaps), append(words([field for overlap in overlaps for field in overlap]))]
    header += [len(results), append(words(records)), len(starts), append(words(starts))]
    data[: 8 * PlanField.END] = words(header)
    return bytes(data)
