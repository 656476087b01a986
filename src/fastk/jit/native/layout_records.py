"""The records of a pass's layout, and of the key by which native code finds it."""

from typing import Any, NamedTuple


class Buffered(NamedTuple):
    """How one pointer reaches the loop: directly, or with a `mover` through a buffer."""

    mover: int
    itemsize: int


class Buffering(NamedTuple):
    routine: int
    pointers: list[Buffered]
    load_count: int
    #: Whether the loop sees each tile as one row.
    joins_rows: bool
    #: A tile's most columns and rows. If `tile_rows` is 0, `tile_columns` is its most elements.
    tile_columns: int
    tile_rows: int
    #: Whether the buffers' rows are padded so that they do not evict each other.
    is_padded: bool
    ahead: int
    #: Whether the first tile may be cut short to align the result. Packed rows are fast only from a block's start.
    aligns: bool = True


class Layout(NamedTuple):
    """How a pass walks the two innermost loops of every box that has this `key`."""

    next: int
    key: list[int]
    loop: int
    #: How many bytes ahead to prefetch, or 0 not to. The second is for rows whose vectors straddle cache lines,
    #: which hides them from the CPU's own prefetcher.
    ahead: int = 0
    ahead_if_split: int = 0
    #: Whether the last result bypasses the cache.
    streams: bool = False
    buffering: Buffering | None = None


class Context(NamedTuple):
    """The last argument of `failure = loop(pointers, strides, columns, rows, context)`.

    `strides` has each pointer's step in bytes along a row, and then each one's step between rows.
    """

    layout: Layout
    data: tuple[Any, ...]
    values: int = 0
    call: int = 0
    #: For a dot, the number of vectors. `strides` then goes on with each pointer's step between those.
    vectors: int = 1


class Geometry(NamedTuple):
    """A layout key's first word, a byte for each field. The least and most columns and the `PointerKey`s follow."""

    #: 0 for operands within the nearest caches, then 1 to 3 as they outgrow the last one.
    distance: int
    streams: bool
    is_frozen: bool
    #: Whether a fold's vectors lie along its rows, or a dot has just one vector.
    is_along: bool
    #: How many of `Thresholds.row_classes` the rows reach.
    row_class: int
    #: Whether the rows are a whole number of vectors.
    has_whole_vectors: bool
    #: The bit length of the elements' count in units of 64K, where an operand may be transposed.
    size_class: int


class PointerKey(NamedTuple):
    """A pointer's word in a layout's key, a byte for each field. Steps count elements, and are `FAR` unless near."""

    x: int
    y: int
    #: Whether each row starts where the one before ends.
    runs_on: bool
    #: Whether rows are short, with a long gap after each.
    has_gaps: bool


FAR = 127
#: More than any count or size.
NO_LIMIT = 1 << 62
