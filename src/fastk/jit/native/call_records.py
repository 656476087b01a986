"""The records of one call: what its caller asks for, and what its threads share."""

from enum import IntEnum, auto
from typing import NamedTuple

from fastk.jit.native.pinning import followed_by
from fastk.jit.native.plan_records import Plan

#: The most arguments and results of one call, and the most words in its signature.
MAX_ARGUMENTS, MAX_RESULTS, MAX_SIGNATURE = 512, 32, 1536


class ValueWords(NamedTuple):
    """What a call gives at one position: a number as float64s, or the two words of a `QuantizationInfo`."""

    value: int
    second: int
    #: The fraction that a number stands for in integer arithmetic, if the plan asks for it.
    numerator: int
    denominator: int


class NumberStep(NamedTuple):
    """A step of the arithmetic that a fused body does on its numbers, such as `1 - alpha`. It gives a float64."""

    #: "given", "constant", or LLVM's instruction.
    kind: str
    #: The index of a given number, a constant's bits, or else two earlier steps.
    left: int
    right: int
    #: Whether Python's result is an `int`.
    is_whole: bool


class Mode(IntEnum):
    """What the caller of a native entry wants."""

    RUN = 0
    TRUST = auto()  # Python has found that the operands do not overlap.
    REHEARSE = auto()  # Choose every layout, run nothing, and return a `Rehearsal`.
    SIGN = auto()  # Run nothing, and return the call's digest, its `ValueWords` and its signature.
    FIND = auto()  # Run nothing, and return the plan that would serve, with the bytes of the `ValueWords` and arrays.


@followed_by("window")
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


@followed_by("extents")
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
    #: Two words for each position: its array, and a tuple of those that come with it, such as its scales.
    arrays: int
    values: int
    part: Part
    #: The hash of the signature and the values.
    digest: int


class Refusal(IntEnum):
    """Why native code leaves a call to Python. Each is also the place of its callback in the entry's state."""

    MISS = 1  # No plan suits the call.
    OVERLAP = 2  # A result may share memory with another operand.
    HOT = 3  # The call is costly enough to need Python's attention, such as a plan for just its values.


class Call(NamedTuple):
    """What all threads of one call share."""

    plan: Plan
    values: int
    #: The table of sizes.
    sizes: int
    #: The `Geometry` flags that hold for the whole call.
    flags: int
    is_rehearsal: bool
    #: The `Team`, its size, and the threads among which each reduced row is shared.
    team: "Team | None"
    threads: int
    sharers: int
    #: Whether a thread has waited for Python, as it does for a new layout. The call's time then says nothing.
    has_waited: bool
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

    call: Call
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
