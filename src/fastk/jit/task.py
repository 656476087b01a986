"""`Task`: a box of iterations for one compiled block, as the drivers receive it."""

from collections.abc import Sequence
from typing import NamedTuple

#: The operand index of a run's scratch memory, which is not initialised.
SCRATCH = -1


class Task(NamedTuple):
    """Calls of `int64 block(char **pointers, int64 *strides, int64 columns, int64 rows, char *parameters)`.

    The block covers the two innermost loops and the driver repeats it over the others. In
    `strides` it finds every pointer's byte step along a row, and then every pointer's step
    between rows. It returns 0, or a failure that stops the run.

    Pointer `i` starts `offsets[i]` bytes into operand `operands[i]` of the run.
    """

    block: int
    parameters: bytes
    operands: Sequence[int]
    offsets: Sequence[int]
    extents: Sequence[int]
    strides: Sequence[Sequence[int]]


#: Groups of tasks that may run at the same time; one thread runs a group's tasks in order.
Phase = Sequence[Sequence[Task]]
