"""The records of one call: what its caller asks for, what its threads share, and what its plan remembers of it."""

from enum import IntEnum, auto
from typing import NamedTuple

#: The most arguments and results of one call, and the most words in its signature.
MAX_ARGUMENTS, MAX_RESULTS, MAX_SIGNATURE = 512, 32, 1536
#: The most dimensions of a window that a `Recent` holds.
RECENT_WINDOW_RANK = 3


class ValueWords(NamedTuple):
    """What a call gives at one position: a number as float64s, or the two words of a `QuantizationInfo`."""

    value: int
    second: int
    #: The fraction that a number stands for in integer arithmetic, if the plan asks for it.
    numerator: int
    denominator: int


class Recent(NamedTuple):
    """What follows from the extents and strides of a call's arrays, and from its window.

    It is followed by those inputs as a key, each cursor's lowest and highest offset, each loop's extent, the merged
    `Space`, and a `Logged` for each call of a block.
    """

    #: 0 until there is a record, and odd while one is being written.
    version: int
    #: The bytes of it all, and the offset of the log: 0 for none yet, and -1 if there can be none.
    size: int
    log: int
    #: The estimated nanoseconds, and the bytes that pass through the cache.
    cost: int
    traffic: int
    has_work: bool
    is_empty: bool
    may_overlap_itself: bool
    #: The number of rows for which each state has a value.
    state_rows: int


class Logged(NamedTuple):
    """One call of a block. Each pointer's offset from its cursor's base follows, and then the block's strides."""

    pass_: int
    block: int
    layout: int
    columns: int
    rows: int


class Mode(IntEnum):
    """What the caller of a native entry wants."""

    RUN = 0
    TRUST = auto()  # Python has found that the operands do not overlap.
    REHEARSE = auto()  # Choose every layout, run nothing, and return a `Rehearsal`.
    SIGN = auto()  # Run nothing, and return the call's digest, its `ValueWords` and its signature.
    FIND = auto()  # Run nothing, and return the plan that would serve, with the bytes of the `ValueWords` and arrays.


class Part(NamedTuple):
    """An optional last argument: which part of the work to do, and how to split it."""

    mode: Mode = Mode.RUN
    #: Whether the signature includes every extent and stride.
    is_exact_shape: bool = False
    #: The dimension to split, or -1 for the default.
    dimension: int = -1
    #: The fewest iterations of that dimension for a window, or 0 to go by the cost.
    workload: int = 0
    #: How many windows to make. With -n, it is n for each thread.
    windows: int = -1
    #: The number of (start, end, step) that follow, for a window that the calling thread runs alone. -1 is all work.
    window_rank: int = -1


class Rehearsal(NamedTuple):
    """How a call would be run. The extents of the kept loops follow it."""

    cost: int
    dimension: int
    workers: int


class PartBytes(bytes):
    """A packed `Part`, which the entry knows by this type."""

    __slots__ = ()


class Arguments(NamedTuple):
    """A call's arguments, as the entry has sorted them."""

    objects: int
    #: Three words for each position: its array, its scales and its zero points.
    arrays: int
    values: int
    part: int
    #: The hash of the signature and the values.
    digest: int


class Refusal(IntEnum):
    """Why native code leaves a call to Python. Each is also the place of its callback in the entry's state."""

    MISS = 1  # No plan suits the call.
    OVERLAP = 2  # A result may share memory with another operand.
    HOT = 3  # The call is costly enough to need Python's attention, such as a plan for just its values.


class Call(NamedTuple):
    """What all threads of one call share."""

    plan: int
    values: int
    #: The `Geometry` flags that hold for the whole call.
    flags: int
    is_rehearsal: bool
    #: The `Team`, its size, and the threads among which each reduced row is shared.
    team: int
    threads: int
    sharers: int
    #: The address of each cursor's array or state, and the `Recent` to log into with the bytes that it may take, or 0.
    bases: int
    recent: int
    room: int
    #: What stopped the call: the address of a user's function that failed, or a `Failure`.
    failure: int
    #: The exception behind `Failure.PYTHON`, as `PyErr_Fetch` gives it.
    error_type: int
    error: int
    traceback: int


class Team(NamedTuple):
    """The process's threads."""

    #: The address of the `prange` loop.
    driver: int
    #: The nanoseconds that threads have saved of late. Each job adds its own, which are negative for a loss.
    credit: int


class Failure(IntEnum):
    PYTHON = auto()
    MEMORY = auto()


class Job(NamedTuple):
    """A space that is split into windows, for each of which a worker calls `run(job, its space, its number)`."""

    call: int
    run: int
    space: int
    loop: int
    windows: int
    workers: int
    #: The pass whose rows the threads share, if any.
    shared_pass: int
    #: The distance, in rows, from one window's copy of the partial states to the next.
    span: int
    #: How many short rows are reduced as one.
    width: int
    #: How many windows the workers have taken so far.
    claimed: int
    #: The nanoseconds that one thread would take for the whole job, at the pace of the fastest window.
    alone: int
