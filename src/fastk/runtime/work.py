"""`Work`: what one checked call computes. Making it compiles nothing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fastk.core.scalars import Real
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.ir.access import Access, Border, Buffer, Gather, Result
from fastk.ir.reducer import Tally
from fastk.ir.sizes import Facts, Size
from fastk.ir.vec import Vec


class Sort(NamedTuple):
    """Each row's first `k` elements in order, or all of them, and their indices."""

    k: int | None
    #: Gives the unsigned key by which to sort, from a load of an element's bits. Making it may compile.
    key: Callable[[], Vec]


class Span(NamedTuple):
    """Along one axis of a buffer, a piece fills `length` runs of `step` elements, from `offset` on."""

    #: The piece's axis that goes from run to run, if there are several.
    axis: int | None
    offset: Size
    step: Size
    length: Size


class Piece(NamedTuple):
    """A loop over `shape` that fills a part of a buffer."""

    shape: tuple[Size, ...]
    spans: Sequence[Span]
    values: Sequence[Vec]
    targets: Sequence[Access]
    #: If set, its one value is a load, which is copied.
    gather: Gather | None = None


class Stage(NamedTuple):
    """How to fill any box of a buffer: first by its pieces, and then its borders."""

    buffer: Buffer
    pieces: Sequence[Piece]
    borders: Sequence[Border]
    #: For each axis of the work, how far apart the elements lie that one result reads of this buffer.
    margins: dict[int, int]


class Work(NamedTuple):
    """A row program over `shape`, whose rows lie along the `reduced` axes. Axes count from the end.

    It serves every call of the same signature, so it may depend on which extents are 1, but on others only as its
    `facts` say.
    """

    sources: Sequence[TensorInfo]
    results: Sequence[TensorInfo]
    shape: Shape
    #: What to store in each of `targets`, or else in each result. With a `sort`, they convert the sorted codes.
    values: Sequence[Vec]
    #: The kernel family under which the tuner measures this work.
    family: str
    #: The elements that take the `values`, where those are not simply the results in order.
    targets: Sequence[Access] = ()
    reduced: tuple[int, ...] = ()
    #: If set, the values are added to counters. Each element of the one result is the first counter of its row.
    tally: Tally | None = None
    #: The fewest elements that a reduced axis may have.
    least_extent: int = 0
    #: Whether seeing an element again changes nothing.
    is_idempotent: bool = False
    sort: Sort | None = None
    #: Sources that give the work its shape, whether or not the values read them.
    measured: Sequence[Access] = ()
    #: Pairs of numbers of which the first lies below the second. Later calls' values must keep that order.
    ordered: Sequence[tuple[Real, Real]] = ()
    #: What fills the buffers that the values read. Each stage reads only the buffers of earlier ones.
    stages: Sequence[Stage] = ()
    facts: Facts | None = None

    @property
    def stores(self) -> Sequence[Access]:
        """`targets`, or their default."""
        return self.targets or [Access.whole(Result(place), info.shape) for place, info in enumerate(self.results)]

    @property
    def all_values(self) -> list[Vec]:
        """Its own values, and those of its stages."""
        return [*self.values, *[value for stage in self.stages for piece in stage.pieces for value in piece.values]]


class Bound(NamedTuple):
    """A call's work, and the positions of its sources and its results among the arguments."""

    work: Work
    sources: Sequence[int]
    results: Sequence[int]
    #: Whether a plain `out` that holds codes comes back as a coded tensor.
    wraps: bool = True
    #: Whether only code that exists may be used.
    is_frozen: bool = False
