"""The records of a plan, which Python makes and native code reads.

Each is a `NamedTuple`, which `Pinned` writes and a `View` reads.
"""

from enum import IntEnum, auto
from typing import Annotated, Any, NamedTuple

from fastk.jit.native.pinning import Object, Pinned

PLAN_BUCKETS, LAYOUT_BUCKETS, USAGE_ENTRIES = 64, 16, 64
ANY_EXTENT = -2


class Guard(NamedTuple):
    """A word among the call's `ValueWords` must lie in `[low, high]`, as `in_order` gives them."""

    word: int
    low: int
    high: int
    #: Whether the bounds apply to the number's absolute value instead.
    of_size: bool = False


def in_order(bits: Any) -> Any:
    """The signed bits of a float64 as an integer that compares as the float does, with -0 below +0."""
    return bits ^ (bits < 0) * ((1 << 63) - 1)


class Ordered(NamedTuple):
    """The positions of two numbers, of which the first must not exceed the second."""

    low: int
    high: int


class WantedFraction(NamedTuple):
    """The position of a number whose fraction the arithmetic needs, and whether that number is a float32."""

    position: int
    is_single: bool


class Usage(NamedTuple):
    """The estimated nanoseconds that calls with one set of values have taken. `digest` is the hash of those."""

    digest: int
    spent: int


class Pointer(NamedTuple):
    """One of a compiled loop's pointers."""

    cursor: int
    itemsize: int
    #: Whether a dot reads its vectors through it, and whether its matrix.
    reads_vectors: bool = False
    reads_matrix: bool = False


class ScaleBlocks(NamedTuple):
    """Along this loop, some scales and zero points each serve a block of iterations."""

    #: The largest block, and the length after which all blocks start together again.
    largest: int
    period: int
    #: Each cursor's block size, or 0.
    sizes: list[int]
    #: The `ScaleBlocks` that remain without the largest.
    smaller: "ScaleBlocks | None"


class Axis(NamedTuple):
    """One of a plan's loops."""

    least_extent: int
    #: A power of two of which the extent must be a multiple.
    multiple: int
    is_reduced: bool
    #: Whether one iteration will do, since all see the same elements.
    is_skipped: bool
    blocks: ScaleBlocks | None


class OperandAxis(NamedTuple):
    """An axis of an operand's own, and the loop that steps along it, or -1."""

    axis: int
    loop: int
    #: The extent that it must have, or `ANY_EXTENT`, or -1 for the loop's, divided by `block_size`.
    extent: int = -1
    block_size: int = 1
    #: The stride that it must have, or 0 for any.
    stride: int = 0
    #: The index at which the operand starts.
    start: int = 0


class OperandPlan(NamedTuple):
    """An array that a plan checks, and steps through if it has a `cursor`. Its axes ascend by stride.

    Without an array it is an index, which steps as if through gapless bytes from address 0.
    """

    cursor: int
    #: The argument's position, or -1. Part 0 is its own array, and the others those that come with it.
    position: int
    part: int
    #: The array, where it is the plan's own.
    constant: Object | None
    itemsize: int
    axes: list[OperandAxis]
    is_result: bool = False
    #: Whether it does not step, but holds the number of elements along its axes.
    is_count: bool = False


class ArrayWord(NamedTuple):
    """A place in the table of sizes that holds a field of an argument's array, or that field's item `axis`."""

    place: int
    position: int
    part: int
    field: int
    axis: int


class SizeStep(NamedTuple):
    """`place` gets `(left * right + addend) // divisor`, which are all places too."""

    place: int
    left: int
    right: int
    addend: int
    divisor: int


class SizeBound(NamedTuple):
    place: int
    low: int
    high: int


class Sizes(NamedTuple):
    """How a call fills its table of sizes, and the bounds within which the plan suits it."""

    initial: list[int]
    words: list[ArrayWord]
    steps: list[SizeStep]
    bounds: list[SizeBound]


class Move(NamedTuple):
    """A `Term`. Its step and length are places in the table of sizes, as all sizes in the next records are."""

    loop: int
    step: int
    length: int
    is_in_blocks: bool


class RouteAxis(NamedTuple):
    """An `Index`."""

    stride: int
    offset: int
    moves: list[Move]
    #: In a buffer: the place of the box along this axis, and the number of elements that a load takes.
    box: int
    width: int


class Route(NamedTuple):
    """An `Access`, as a cursor follows it. Without a cursor it only tells the extents of its loops."""

    cursor: int
    origin: int
    axes: list[RouteAxis]


class Output(NamedTuple):
    """What a call returns: the argument at `position`, or with a `dtype` a new array, perhaps in a `wrapper`."""

    position: int
    dtype: Object | None
    itemsize: int
    axes: list[OperandAxis]
    wrapper: Object | None
    #: The wrapper's quantization or format, or else the position of the argument that has it.
    coding: Object | None
    coding_position: int


class Overlap(NamedTuple):
    """Two cursors that must not share memory, unless they `may_be_same` and are the very same elements."""

    first: int
    second: int
    may_be_same: bool


class StateCursors(NamedTuple):
    """A value that each row keeps between passes: its cursor, that of one thread's partial value, and its start.

    `identity` is repeated to fill eight bytes.
    """

    whole: int
    partial: int
    itemsize: int
    identity: int


class Loops(IntEnum):
    """Which loops a pass puts innermost."""

    ANY = auto()
    FOLD = auto()  # A reduced loop and a kept one, in whichever order suits the strides.
    ALONG = auto()  # A reduced loop, and then a kept one.
    ACROSS = auto()  # A kept loop, and then a reduced one.
    DOT = auto()  # The reduced loop, a kept one that moves no vector, and one that does not move the matrix.


class SettlingPlan(NamedTuple):
    """The fields of an `ExactSum`, whose `length` is 0 for the row's own, and the cursors that it works on."""

    counters: int
    lowest: int
    denominator: int
    length: int
    high: int
    low: int
    doubt: int
    scratch: int
    #: `routine(call, pass, tile)` runs in the place of the pass.
    routine: int


class PassPlan(NamedTuple):
    loops: Loops
    pointers: list[Pointer]
    #: The pointer whose strides order the loops, and whether the loops may be reversed to make it ascend.
    leader: int
    may_reverse: bool
    #: The extent to use for each reduced loop, or 0 for the loop's own.
    row_length: int
    lane_count: int
    #: A word for each of the program's parameters, variables and tables.
    data: tuple[Any, ...]
    #: The buckets of known `Layout`s, and the Python function that adds one.
    layouts: Pinned
    choose_layout: Object
    #: For a fold: the pass that merges the partial states of several threads.
    merger: "PassPlan | None" = None
    settling: SettlingPlan | None = None
    #: Whether it reads a packed tensor. Its cursor then stays at the start of a row, though the elements change.
    unpacks: bool = False
    #: The routes through buffers, which each tile sets anew.
    routes: list[Route] = []  # noqa: RUF012
    #: The call's flags that apply to this pass. Buffers are in the cache, and should stay there.
    flags: int = -1


class PieceLoop(NamedTuple):
    length: int
    blocks: ScaleBlocks | None


class PieceSpan(NamedTuple):
    """A `Span`, whose loop is -1 if it has none."""

    loop: int
    offset: int
    step: int
    length: int


class GatherPlan(NamedTuple):
    """A `Gather`, and the routine that copies by it."""

    loop: int
    step: int
    offset: int
    block: int
    last: int
    routine: int


class PiecePlan(NamedTuple):
    loops: list[PieceLoop]
    spans: list[PieceSpan]
    routes: list[Route]
    cursor_count: int
    #: It has one of these two.
    pass_: PassPlan | None
    gather: GatherPlan | None
    #: The place of each loop's first iteration and extent in a tile. The place before tells whether it runs at all.
    ranges: int


class BorderPlan(NamedTuple):
    axis: int
    mode: int
    start: int
    length: int


class StagePlan(NamedTuple):
    header: int
    ndim: int
    itemsize: int
    #: The extent of the last axis if that is always in memory whole, or else 0.
    channels: int
    pieces: list[PiecePlan]
    borders: list[BorderPlan]


class TileLoop(NamedTuple):
    loop: int
    #: The fewest iterations in a tile, which keep the share of its margins small.
    least: int


class Tiling(NamedTuple):
    stages: list[StagePlan]
    #: All loops, innermost in memory first, and the iterations for which the buffers of a tile stay in the cache.
    loops: list[TileLoop]
    elements: int
    #: The routine that runs a pass on one tile, and the words of the largest space of a piece.
    walk: int
    space_words: int


class FamilySettings(NamedTuple):
    """The thresholds of one kernel family. They change in place."""

    #: From this cost on, the entry asks Python for the `Team`. Python then also updates these fields.
    ask_from: int
    threads: int
    thread_cost: int
    streaming_bytes: int
    usable_cache: int


class Plan(NamedTuple):
    """How to serve every call of one signature whose values pass the guards."""

    signature: list[int]
    guards: list[Guard]
    ordered: list[Ordered]
    fractions: list[WantedFraction]
    #: Kept loops and then reduced ones, each innermost first.
    axes: list[Axis]
    #: Those with blocks come last, since their extents follow from the others'.
    operands: list[OperandPlan]
    sizes: Sizes | None
    routes: list[Route]
    tiling: Tiling | None
    cursor_count: int
    outputs: list[Output]
    overlaps: list[Overlap]
    states: list[StateCursors]
    passes: list[PassPlan]
    #: The routines `run(job, space, window)`, `run_pass(call, pass, space)` and `find_fraction(value, is_single)`.
    #: Each is compiled only for a plan that needs it.
    run: int
    run_pass: int
    find_fraction: int
    #: The estimated time for each element and each row, in 1/1024 ns.
    element_cost: int
    row_cost: int
    settings: Annotated[Pinned, FamilySettings]
    get_team: Object
    raise_failure: Object
    #: Whether large results may bypass the cache.
    may_stream: bool
    #: Whether only code that exists may be used.
    is_frozen: bool
    #: A hash table of `Usage`, if a plan for one set of values would be faster than this one.
    usage: Pinned | None
    #: Whether such a plan is so much faster that it may pay within one call.
    misses_tables: bool
    has_dots: bool
