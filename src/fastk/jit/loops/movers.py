"""Loops that copy elements from pointer 0 to pointer 1, between an awkward layout and a dense buffer.

Their last argument is how many bytes ahead to prefetch.
"""

from collections import defaultdict
from itertools import compress
from typing import Any, NamedTuple

from llvmlite import ir

from fastk.jit.codegen.code import INT, Code, Value, Word, WordLike, machine_code
from fastk.jit.codegen.shuffles import joined, resized, shuffle, suffix
from fastk.jit.codegen.target import TARGET

_COLUMNS_AHEAD = 128


class Side(NamedTuple):
    """Steps in elements along a row and between rows; `None` for one that is only known at run time."""

    x: int | None
    y: int | None


class _Place(NamedTuple):
    """A tile's first element on one side, and that side's byte steps."""

    start: Word
    x_step: WordLike
    y_step: WordLike

    def at(self, column: Word | int, row: Word | int) -> "_Place":
        return self._replace(start=self.start + self.x_step * column + self.y_step * row)


_Element = tuple[int, int]


def _shuffle_bytes(itemsize: int, only_reverses: bool) -> int:
    """The widest vector whose elements of this size can be rearranged quickly."""
    is_free = itemsize >= 4 or (TARGET.has_masks and (itemsize == 2 or TARGET.has("avx512vbmi")))
    return TARGET.vector_bytes if is_free or only_reverses else 16


def _chunks(side: Side, elements: list[_Element], lanes: int) -> list[tuple[_Element, int, list[Any]]]:
    """Vectors that cover a tile and stay inside it: a base element, an offset from it, and each lane's element."""
    runs: dict[_Element, dict[int, list[_Element]]] = defaultdict(lambda: defaultdict(list))
    for column, row in elements:
        base = column if side.x is None else 0, row if side.y is None else 0
        runs[base][column * (side.x or 0) + row * (side.y or 0)].append((column, row))
    chunks = []
    for base, run in runs.items():
        low, stop = min(run), max(run) + 1
        width = min(lanes, 1 << (stop - low).bit_length() - 1)
        for start in range(low, stop, width):
            start = min(start, stop - width)
            chunks.append((base, start, [run.get(start + lane, []) for lane in range(width)]))
    return [chunk for chunk in chunks if any(chunk[2])]


def _shuffle_tile(
    code: Code, size: int, sides: tuple[Side, Side], places: list[_Place], shape: _Element, lanes: int
) -> None:
    builder, element = code.builder, ir.IntType(8 * size)
    elements = [(column, row) for row in range(shape[1]) for column in range(shape[0])]
    vectors: list[Value] = []
    found: dict[_Element, tuple[int, int]] = {}
    for base, start, contents in _chunks(sides[0], elements, lanes):
        for lane, held in enumerate(contents):
            found.update({each: (len(vectors), lane) for each in held if each not in found})
        loaded = places[0].at(*base).start.load(ir.VectorType(element, len(contents)), start * size)
        vectors.append(resized(builder, loaded, lanes))
    for base, start, contents in _chunks(sides[1], elements, lanes):
        wanted = {lane: found[held[0]] for lane, held in enumerate(contents) if held}
        first, *others = sorted({vector for vector, _ in wanted.values()})
        result, picks = vectors[first], {lane: at for lane, (vector, at) in wanted.items() if vector == first}
        for other in others or [first]:
            picks |= {lane: lanes + at for lane, (vector, at) in wanted.items() if vector == other}
            result = shuffle(builder, result, vectors[other], [picks.get(lane, 0) for lane in range(lanes)])
            picks = {lane: lane for lane in picks}
        address = places[1].at(*base).start + start * size
        _store_lanes(address, resized(builder, result, len(contents)), list(map(bool, contents)))


def _store_lanes(address: Word, vector: Value, are_stored: list[bool]) -> None:
    """Before AVX-512, a masked store is slower on AMD's CPUs than a store for each lane."""
    code = address.code
    if TARGET.has_masks or all(are_stored):
        mask = ir.Constant(ir.VectorType(ir.IntType(1), len(are_stored)), list(map(int, are_stored)))
        code.intrinsic(f"masked.store.{suffix(vector.type)}.p0", ir.VoidType(), vector, address.pointer(), mask)
        return
    for lane in compress(range(len(are_stored)), are_stored):
        address.store(code.builder.extract_element(vector, INT(lane)), lane * vector.type.element.width // 8)


def _transpose_tile(code: Code, size: int, places: list[_Place], shape: _Element) -> None:
    """Each `side` lanes of the vectors are a square that log2(side) rounds of interleaving transpose."""
    builder, (lanes, side) = code.builder, shape
    piece = ir.VectorType(ir.IntType(8 * size), side)
    vectors = [
        joined(builder, [places[0].at(column, 0).start.load(piece) for column in range(first, lanes, side)])
        for first in range(side)
    ]
    halves = [
        [lane - lane % side + half + lane % side // 2 + lane % 2 * lanes for lane in range(lanes)]
        for half in (0, side // 2)
    ]
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[: side // 2], vectors[side // 2 :], strict=True)
        vectors = [shuffle(builder, a, b, half) for a, b in pairs for half in halves]
    for row, vector in enumerate(vectors):
        places[1].at(0, row).start.store(vector)


def _transpose(
    code: Code, size: int, places: list[_Place], extents: tuple[Word, Word], shape: _Element, prefetches: Word
) -> None:
    """Whole cache lines of the source come first. The last tiles move back to fit."""
    (columns, rows), (lanes, side) = extents, shape
    tiles_in_line = 64 // (side * size)
    share = max(lanes // tiles_in_line, 1)
    with code.range(0, columns, lanes) as x, code.range(0, rows, side) as y:
        with code.when(prefetches):  # The tiles of a line each fetch a share of the later columns.
            later = places[0].at(x + _COLUMNS_AHEAD + (y // side & tiles_in_line - 1) * share, 0)
            for column in range(share):
                later.at(column, 0).start.prefetch(y * size | 63, 1)
        _transpose_tile(code, size, [place.at(x.min(columns - lanes), y.min(rows - side)) for place in places], shape)


def _shuffle(
    code: Code, size: int, sides: tuple[Side, Side], places: list[_Place], extents: tuple[Word, Word], period: int
) -> None:
    """Move everything by shuffles, and leave, unless there is less than one tile."""
    (columns, rows), source, ahead = extents, sides[0], code.arguments[4]
    lanes = _shuffle_bytes(size, {side.x for side in sides} == {1, -1} and not period) // size
    width, height = (period, lanes) if period else (lanes, 1)

    def move_tile(x: Word | int, y: Word) -> None:
        tile = [place.at(x, y) for place in places]
        if source.x is not None and (source.y is not None or not period):
            with code.when(ahead):
                span = source.x * width if source.y is None else source.y * height
                tile[0].start.prefetch(ahead if span > 0 else -ahead, abs(span) * size)
        _shuffle_tile(code, size, sides, tile, (width, height), lanes)

    # The last tiles move back to fit. Copying twice is harmless, since the sides are disjoint.
    with code.when((columns >= width) & (rows >= height)):
        with code.range(0, rows, height) as y:
            if period:
                move_tile(0, y.min(rows - height))
            else:
                with code.range(0, columns, width) as x:
                    move_tile(x.min(columns - width), y)
        code.leave(0)


def _copy(code: Code, size: int, places: list[_Place], extents: tuple[Word, Word], period: int) -> None:
    """Move one element at a time."""
    columns, rows = extents

    def move(x: Word | int, y: Word) -> None:
        places[1].at(x, y).start.store(places[0].at(x, y).start.load(ir.IntType(8 * size)))

    with code.range(0, rows) as y:
        for column in range(period):
            move(column, y)
        if not period:
            with code.range(0, columns & -4, 4) as x:
                for step in range(4):
                    move(x + step, y)
            with code.range(columns & -4, columns) as x:
                move(x, y)


@machine_code
def compiled(size: int, source: Side, target: Side, period: int) -> Code:
    """With a `period`, rows have exactly that many columns. Unknown steps on both axes give a scalar loop."""
    code = Code("move", 5)
    pointers, strides, columns, rows, ahead = code.arguments
    steps = [(strides[side], strides[2 + side]) for side in (0, 1)]
    if not period and (source, target) == (Side(1, None), Side(None, 1)):  # The same transposition, axes swapped.
        source, target, columns, rows, steps = target, source, rows, columns, [each[::-1] for each in steps]
    sides, extents = (source, target), (columns, rows)
    places = [
        _Place(
            pointers[at], *[given if known is None else known * size for known, given in zip(side, own, strict=True)]
        )
        for at, (side, own) in enumerate(zip(sides, steps, strict=True))
    ]

    if period and Side(1, None) in sides:  # Each short row, such as a pixel, moves as one element.
        size, period = size * period, 1
    elif Side(None, None) not in sides and size in (1, 2, 4, 8):
        if period or source.x is not None:
            _shuffle(code, size, sides, places, extents, period)
        else:
            lanes = TARGET.vector_bytes // size
            # Only with AVX-512 do lanes cross 16 bytes in one instruction.
            for side in dict.fromkeys((min(lanes, 16) if TARGET.has_masks else 16 // size, 16 // size)):
                with code.when((columns >= lanes) & (rows >= side)):
                    _transpose(code, size, places, extents, (lanes, side), ahead)
                    code.leave(0)
    _copy(code, size, places, extents, period)
    code.leave(0)
    return code
