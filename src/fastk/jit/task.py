"""`Task`: a box of iterations for one compiled block, and the words in which the drivers receive it."""

from array import array
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

#: The operand indices of address zero, and of a run's scratch memory, which is not initialised.
ORIGIN, SCRATCH = -2, -1
MAX_POINTERS = 256
MAX_LOOPS = 2 * 64 + 2  # Blocks can split each of NumPy's 64 axes in two.

#: The bytes to prefetch ahead in the last-level cache, and beyond it.
AHEAD_IN_CACHE, AHEAD_IN_MEMORY = 1024, 8192


class Traffic(NamedTuple):
    """How a block treats operands that are too large for the nearest caches."""

    #: How many bytes ahead to prefetch, or 0 not to.
    ahead: int = 0
    #: The same for a row whose vectors straddle cache lines, which hides it from the CPU's own prefetcher.
    ahead_if_split: int = 0
    #: Whether the last result bypasses the cache.
    streams: bool = False


IN_CACHE, TRAFFIC_BYTES = Traffic(), 8 * len(Traffic._fields)


class Task(NamedTuple):
    """Calls of `int64 block(char **pointers, int64 *strides, int64 columns, int64 rows, char *parameters)`.

    The block covers the two innermost loops and the driver repeats it over the others. In
    `strides` it finds every pointer's byte step along a row, and then every pointer's step
    between rows. It returns 0, or a failure that stops the run.

    Pointer `i` starts `offsets[i]` bytes into operand `operands[i]` of the run. There are at
    least two loops, innermost first, and none is empty.
    """

    block: int
    parameters: bytes
    operands: Sequence[int]
    offsets: Sequence[int]
    extents: Sequence[int]
    strides: Sequence[Sequence[int]]


class TaskField(IntEnum):
    """The words of a task. Its operands, offsets, extents, strides and parameters follow."""

    BLOCK = 0
    SIZE = 1
    POINTERS = 2
    LOOPS = 3
    END = 4


#: Groups of tasks that may run at the same time; one thread runs a group's tasks in order.
Phase = Sequence[Sequence[Task]]


def words(values: Sequence[int]) -> bytes:
    return array("q", values).tobytes()


def packed_group(tasks: Sequence[Task], places: Sequence[tuple[int, int]]) -> bytes:
    """Tasks, ended by a zero. `places[operand]` is the index of its base address, and an offset from that."""
    parts = []
    for block, parameters, operands, offsets, extents, strides in tasks:
        fields = [block, 0, len(operands), len(extents)]
        fields += [places[operand][0] for operand in operands]
        fields += [places[operand][1] + offset for operand, offset in zip(operands, offsets, strict=True)]
        fields += extents
        for steps in strides:
            fields += steps
        padding = bytes(-len(parameters) % 8)
        fields[TaskField.SIZE] = 8 * len(fields) + len(parameters) + len(padding)
        parts += [words(fields), parameters, padding]
    return b"".join([*parts, bytes(8)])
