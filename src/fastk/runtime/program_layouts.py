"""Choosing how a pass walks its two innermost loops: its loop, what is buffered, and what is prefetched."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from fastk.core.thresholds import FITTED
from fastk.ir.dots import is_dot
from fastk.ir.lane import INDEX
from fastk.ir.packing import unpacks
from fastk.ir.program import Structure
from fastk.jit.codegen.code import machine_code
from fastk.jit.codegen.target import TARGET
from fastk.jit.loops import movers
from fastk.jit.loops.dots.loop import Dot
from fastk.jit.loops.loop import Loop, compiled
from fastk.jit.loops.neighbours import Neighbours
from fastk.jit.native import buffering
from fastk.jit.native.layout_records import FAR, Buffered, Buffering, Layout, PointerKey
from fastk.runtime.layout import Box, Layouts, Note

#: Steps that are known only at run time, which a mover takes one element at a time.
_ANYWHERE = movers.Side(None, None)
_TRANSPOSED, _CACHE_LINE = movers.Side(None, 1), 64
#: The values of `Geometry.row_class`.
_FEW_ROWS, _MANY_ROWS, _MOST_ROWS = 1, 2, 3


class _Choice(NamedTuple):
    loop: Loop
    #: For each pointer that is buffered, its steps outside the buffer.
    buffered: Sequence[movers.Side | None]
    #: Whether short rows are joined into long ones, and their length if movers are compiled for it.
    joins_rows: bool = False
    period: int = 0


def _near(step: int) -> int | None:
    return None if step == FAR else step


class ProgramLayouts(Layouts):
    """A loop takes rows that are dense or broadcast, and reads those at step 2. Other operands are buffered."""

    def __init__(
        self, structure: Structure, weight: float, neighbours: Neighbours | None, *, only_across: bool
    ) -> None:
        super().__init__()
        self.structure, self.weight, self.loads = structure, weight, structure.load_count
        self.neighbours = neighbours
        self.sizes = [1 if lane == INDEX else lane.itemsize for lane in structure.pointer_lanes]
        self.directions = (False, True) if structure.reducers and not only_across else (False,)
        #: Neither indices nor states are ever buffered.
        self.are_direct = [
            lane == INDEX or (at >= self.loads and bool(structure.reducers))
            for at, lane in enumerate(structure.pointer_lanes)
        ]

    def layout(self, box: Box) -> Layout:
        choice = self._best(box)
        if box.geometry.is_frozen and not self._is_compiled(choice):  # A configured kernel never compiles.
            plain = self._row_by_row(box)
            has_short_rows = choice.joins_rows and box.most <= FITTED.longest_flat_row
            choice = plain if self._is_compiled(plain) and not has_short_rows else self._fallback(box, has_short_rows)
        return self._built(choice, box)

    def rehearse(self, box: Box) -> Note:
        best, tall = self._best(box), box._replace(geometry=box.geometry._replace(row_class=_MOST_ROWS))
        for choice in best, self._row_by_row(box), self._best(tall):
            self._built(choice, box)
        notes = [f"lanes: {best.loop.lane_count}", f"buffered operands: {sum(map(bool, best.buffered))}"]
        notes += ["short rows joined"] * best.joins_rows
        notes += ["along rows" if best.loop.is_along else "across rows"] * bool(self.structure.reducers)
        return ", ".join(notes), best.loop.code

    def compile_fallbacks(self) -> None:
        buffering.buffered()
        for is_along in self.directions:
            compiled(Loop.universal(self.structure, is_along=is_along))
        for size in self.sizes:
            movers.compiled(size, _ANYWHERE, _ANYWHERE, 0)

    def _best(self, box: Box) -> _Choice:
        if not any(self.are_direct) and (joined := self._joined(box)):
            return joined
        choice = self._row_by_row(box)
        if box.geometry.row_class < _FEW_ROWS or box.most > FITTED.longest_repeated_row:
            return choice
        # Many short rows would leave most lanes idle.
        lanes = 1 << (box.least // 2).bit_length()
        if TARGET.has_masks:
            one_register = min(1 << (box.most - 1).bit_length(), 1 << (64 // max(self.sizes)).bit_length() >> 1)
            lanes = max(1 << ((box.least + box.most) // 3).bit_length(), one_register)
        return choice._replace(loop=choice.loop._replace(lane_count=min(choice.loop.lane_count, max(lanes, 4))))

    def _row_by_row(self, box: Box) -> _Choice:
        def side(at: int, key: PointerKey) -> movers.Side | None:
            if self.are_direct[at] or key.x == 1 or (at < self.loads and key.x in (0, 2)):
                return None
            return _TRANSPOSED if (key.x, key.y) == (FAR, 1) else movers.Side(_near(key.x), None)

        buffered = [side(at, key) for at, key in enumerate(box.pointers)]
        return _Choice(self._loop(box, buffered), buffered)

    def _joined(self, box: Box) -> _Choice | None:
        """Short rows as long ones, where that pays. Operands that do not run on from row to row are buffered."""
        geometry, columns = box.geometry, box.most
        if geometry.row_class < _MANY_ROWS or columns > FITTED.longest_repeated_row:
            return None
        apart = [at for at, key in enumerate(box.pointers) if not self._runs_on(at, key)]
        is_exact, has_whole_vectors = box.least == columns, geometry.has_whole_vectors
        if columns <= FITTED.longest_flat_row:
            # Rows that fill whole vectors do well by themselves, and so do all that masks can take one by one.
            are_shuffled = all(self._joined_side(key, columns) != _ANYWHERE for key in box.pointers)
            has_steps = any(key.x not in ((0, 1) if at < self.loads else (1,)) for at, key in enumerate(box.pointers))
            pays = has_steps or (not has_whole_vectors and (are_shuffled or (columns < 4 and not TARGET.has_masks)))
            period = columns
        elif is_exact and geometry.row_class == _MOST_ROWS and self._is_under_a_column(box, apart):
            pays, period = not has_whole_vectors, columns
        else:  # Worth it only for rows that are buffered once for all tiles.
            are_repeated = all(at < self.loads and not box.pointers[at].y for at in apart)
            pays, period = are_repeated and not has_whole_vectors and len(apart) <= FITTED.most_planes, 0
        buffered = [
            None if at not in apart else self._joined_side(key, period) if period else movers.Side(_near(key.x), None)
            for at, key in enumerate(box.pointers)
        ]
        choice = _Choice(self._loop(box, buffered), buffered, True, period)
        return choice if pays and columns <= self._tile_elements(choice) else None

    def _fallback(self, box: Box, joins_rows: bool) -> _Choice:
        """A choice that needs only what `compile_fallbacks` has compiled."""
        buffered = [
            None if self.are_direct[at] or (key.x == 1 and (key.runs_on or not joins_rows)) else _ANYWHERE
            for at, key in enumerate(box.pointers)
        ]
        choice = _Choice(Loop.universal(self.structure, is_along=box.geometry.is_along), buffered, joins_rows)
        return self._fallback(box, False) if joins_rows and box.most > self._tile_elements(choice) else choice

    def _runs_on(self, at: int, key: PointerKey) -> bool:
        return key.runs_on and (key.x == 1 or (key.x == 0 and at < self.loads))

    def _is_under_a_column(self, box: Box, apart: Sequence[int]) -> bool:
        """Whether one narrow source with a value for each row is all that keeps the rows apart."""
        is_column = len(apart) == 1 and box.pointers[apart[0]][:2] == (0, 1) and self.sizes[apart[0]] == min(self.sizes)
        return (
            is_column
            and box.most <= FITTED.longest_spread_row
            and box.most * min(self.sizes) <= FITTED.most_spread_bytes
        )

    def _joined_side(self, key: PointerKey, columns: int) -> movers.Side:
        """The steps of a mover that joins rows of exactly so many columns."""
        # Only pixels move whole. Wider rows come in many lengths, and each would need a mover of its own.
        if (key.x, key.y) == (1, FAR) and columns <= FITTED.most_planes:
            return movers.Side(1, None)
        if key.y == FAR or (key.x == FAR and (columns > FITTED.most_planes or abs(key.y) > 2)):
            return _ANYWHERE
        return movers.Side(_near(key.x), key.y)

    def _loop(self, box: Box, buffered: Sequence[movers.Side | None]) -> Loop:
        steps = [
            1 if buffered[at] else int(key.x != 0) if self.are_direct[at] else key.x
            for at, key in enumerate(box.pointers[: self.loads])
        ]
        loop = Loop.universal(self.structure, is_along=box.geometry.is_along)
        return loop._replace(steps=tuple(steps), neighbours=None if any(buffered) else self.neighbours)

    def _movers(self, choice: _Choice) -> list[tuple[int, movers.Side, movers.Side, int] | None]:
        def mover(at: int, outside: movers.Side) -> tuple[int, movers.Side, movers.Side, int]:
            inside, size = movers.Side(1, choice.period or None), self.sizes[at]
            if outside == _ANYWHERE and not choice.period:
                return size, _ANYWHERE, _ANYWHERE, 0
            return (size, outside, inside, choice.period) if at < self.loads else (size, inside, outside, choice.period)

        return [side and mover(at, side) for at, side in enumerate(choice.buffered)]

    def _is_compiled(self, choice: _Choice) -> bool:
        are_ready = [movers.compiled.is_ready(*mover) for mover in self._movers(choice) if mover]
        return compiled.is_ready(choice.loop) and all(are_ready)

    def _built(self, choice: _Choice, box: Box) -> Layout:
        ahead, ahead_if_split = self._prefetch_distances(box)
        streams = box.geometry.streams and not choice.buffered[-1]
        layout = Layout(0, [], compiled(choice.loop), ahead, ahead_if_split, streams)
        if not choice.joins_rows and not any(choice.buffered):
            return layout
        pointers = [
            Buffered(movers.compiled(*mover) if mover else 0, size)
            for mover, size in zip(self._movers(choice), self.sizes, strict=True)
        ]
        elements = self._tile_elements(choice)
        tile = Buffering(
            buffering.buffered(), pointers, self.loads, choice.joins_rows, elements, 0, False, ahead_if_split
        )
        tile = tile._replace(aligns=not unpacks(self.structure))
        transposed = [size for side, size in zip(choice.buffered, self.sizes, strict=True) if side == _TRANSPOSED]
        if transposed and not choice.joins_rows:
            tile = self._transposing(tile, transposed, box)
        return layout._replace(buffering=tile)

    def _tile_elements(self, choice: _Choice) -> int:
        """The most elements whose buffers, result and gaps in stepped operands fit the first-level cache."""
        sizes = [size for side, size in zip(choice.buffered, self.sizes, strict=True) if side]
        pairs = zip(choice.buffered, choice.loop.steps, self.sizes, strict=False)
        gaps = sum([max(abs(side.x or 0) if side else step, 1) * size - size for side, step, size in pairs])
        per_element = self.sizes[-1] + (sum(sizes) or 1) + 2 * gaps * (not choice.joins_rows)
        return _in_vectors(FITTED.tile_bytes // per_element)

    def _transposing(self, tile: Buffering, transposed: Sequence[int], box: Box) -> Buffering:
        """Tiles that take whole cache lines of a transposed operand. `transposed` has the item sizes of those."""
        sizes = [pointer.itemsize for pointer in tile.pointers if pointer.mover]
        fewest_elements = (1 << box.geometry.size_class >> 1) << 16
        is_large = fewest_elements * sum(transposed) >= FITTED.bytes_worth_bands
        in_bands = is_large and len(self.sizes) <= 8
        capacity = (FITTED.band_bytes if in_bands else FITTED.transposed_tile_bytes) // sum(sizes)
        rows = min(max(_CACHE_LINE * (1 if in_bands else 2) // min(transposed), 16), capacity)
        padding = 2 * _CACHE_LINE * len(sizes) // sum(sizes) + 1 if in_bands else 0
        return tile._replace(
            tile_columns=_in_vectors(capacity // rows - padding),
            tile_rows=rows,
            is_padded=in_bands,
            ahead=tile.ahead or FITTED.ahead_in_cache * is_large,
        )

    def _prefetch_distances(self, box: Box) -> tuple[int, int]:
        """A layout's `ahead` and `ahead_if_split`."""
        distance = box.geometry.distance
        moving = [key for at, key in enumerate(box.pointers[: self.loads]) if key.x and not self.are_direct[at]]
        advancing = sum([key.y != 0 for key in moving]) or len(moving)
        # Past the end of a short row with a long gap after it, nothing is worth fetching.
        if not distance or any(key.has_gaps and key.x != FAR for key in moving):
            return 0, 0
        furthest = FITTED.most_prefetched // max(advancing, 1)
        if distance == 1:  # Prefetching beside a repeated row is slower.
            return (min(FITTED.ahead_in_cache, furthest) * (advancing == len(moving)),) * 2
        # A copy that runs at the speed of memory is faster when left to the CPU's own prefetcher.
        size = sum([size for size, key in zip(self.sizes, box.pointers, strict=True) if key.x])
        pays = bool(self.structure.reducers) or self.weight * FITTED.ns_per_weight >= size * FITTED.ns_per_byte
        ahead = min(FITTED.ahead_in_memory, furthest)
        return ahead * pays, ahead * (pays or distance == 3)


def _in_vectors(count: int) -> int:
    return count // 64 * 64 or count


class _DotLayouts(Layouts):
    """A dot's loop takes any steps. It has one form for any number of vectors, and a faster one for just one."""

    def __init__(self, structure: Structure) -> None:
        super().__init__()
        self.structure = structure
        self.sizes = [1 if lane == INDEX else lane.itemsize for lane in structure.pointer_lanes]

    def layout(self, box: Box) -> Layout:
        is_allowed = not box.geometry.is_frozen or _dot.is_ready(self.structure, True)
        return Layout(0, [], _dot(self.structure, bool(box.geometry.is_along) and is_allowed))

    def rehearse(self, box: Box) -> Note:
        _dot(self.structure, is_single := bool(box.geometry.is_along))
        return "a lane for each row of the matrix", partial(Dot, self.structure, is_single)

    def compile_fallbacks(self) -> None:
        _dot(self.structure, False)


_dot = machine_code(Dot)


@cache
def layouts_of(
    structure: Structure, weight: float, neighbours: Neighbours | None, *, only_across: bool
) -> ProgramLayouts | _DotLayouts:
    return (
        _DotLayouts(structure)
        if is_dot(structure)
        else ProgramLayouts(structure, weight, neighbours, only_across=only_across)
    )
