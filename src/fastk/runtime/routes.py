"""`SizeTable`: the sizes that a plan works out for each call, and the routes of the cursors that follow from them."""

import math
from collections.abc import Callable
from typing import Any

from fastk.ir.access import Access, Buffer, Counter, Known, Packed, Parameters, Source
from fastk.ir.lane import INDEX, Lane
from fastk.ir.sizes import Atom, Facts, Length, Product, Size, varying
from fastk.jit.native import internals as py
from fastk.jit.native.plan_records import ArrayWord, Move, Route, RouteAxis, SizeBound, Sizes, SizeStep


class SizeTable:
    """Gives each size its place in a table of words. `position` gives a source's position among the arguments."""

    def __init__(self, position: Callable[[int], int]) -> None:
        self._position = position
        self._initial: list[int] = [0]  # Place 0 stands for none.
        self._places: dict[Any, int] = {}
        self._words: list[ArrayWord] = []
        self._steps: list[SizeStep] = []

    def reserved(self, owner: object, count: int = 1) -> int:
        """The first of `count` places that belong to `owner`, which native code fills."""
        if owner not in self._places:
            self._places[owner] = len(self._initial)
            self._initial += [0] * count
        return self._places[owner]

    def place_of(self, size: Size) -> int:
        if isinstance(size, int):
            self._initial[place := self.reserved(size)] = size
            return place
        if not size.constant and [weight for _, weight in size.terms] == [1]:
            return self._of_atom(next(iter(size.terms))[0])
        place = self.place_of(size.constant)
        for atom, weight in size.terms:
            place = self._computed(self._of_atom(atom), self.place_of(weight), place, self.place_of(1))
        return place

    def _of_atom(self, atom: Atom) -> int:
        if isinstance(atom, Length):
            return self._word(Source(atom.place), py.SHAPE, atom.axis)
        if isinstance(atom, Product):
            return self._computed(*map(self.place_of, (atom.left, atom.right, 0, 1)))
        return self._computed(*map(self.place_of, (atom.above, 1, 0, atom.below)))

    def _computed(self, *operands: int) -> int:
        if operands not in self._places:
            self._steps.append(SizeStep(self.reserved(operands), *operands))
        return self._places[operands]

    def _word(self, array: Source | Packed, field: int, axis: int = -1) -> int:
        if (key := (array, field, axis)) not in self._places:
            part = array.part + 1 if isinstance(array, Packed) else 0
            self._words.append(ArrayWord(self.reserved(key), self._position(array.place), part, field, axis))
        return self._places[key]

    def header_of(self, buffer: Buffer) -> int:
        """The place of a buffer's origin, after that of its bytes. Each axis has a stride, a start and a stop."""
        return self.reserved(buffer, 2 + 3 * len(buffer.shape)) + 1

    def route(self, access: Access, lane: Lane, cursor: int, loop_of: Callable[[int], int], shape: Any) -> Route:
        """`loop_of` gives the loop along an axis of the work, which has `shape`."""
        array, axes = access.array, []
        origin, strides = self._origin_and_strides(access, shape)
        for at, (index, width) in enumerate(zip(access.indices, _widths(access, lane), strict=True)):
            moves = []
            for axis, step, length in index.terms:
                if length is None and isinstance(array, Source):
                    length = varying(Length(array.place, at), 0)
                place = 0 if length is None else self.place_of(length)
                moves.append(Move(loop_of(axis), self.place_of(step), place, index.block > 1))
            box = strides[at] + 1 if isinstance(array, Buffer) else 0
            axes.append(RouteAxis(strides[at], self.place_of(index.offset), moves, box, width))
        return Route(cursor, origin, axes)

    def _origin_and_strides(self, access: Access, shape: Any) -> tuple[int, list[int]]:
        array, count = access.array, len(access.indices)
        if isinstance(array, Buffer):
            return (header := self.header_of(array)), [header + 1 + 3 * at for at in range(count)]
        if isinstance(array, Parameters | Known):
            return self.place_of(array.values.ctypes.data), list(map(self.place_of, array.values.strides))
        if array is Counter.POSITION:
            lengths = [shape[index.terms[0].axis] if index.terms else 1 for index in access.indices]
            return self.place_of(0), [self.place_of(math.prod(lengths[at + 1 :])) for at in range(count)]
        assert isinstance(array, Source | Packed)
        return self._word(array, py.DATA), [self._word(array, py.STRIDES, at) for at in range(count)]

    def record(self, facts: Facts | None) -> Sizes | None:
        """`None` if the plan needs no sizes."""
        bounds = [SizeBound(self.place_of(size), *ends) for size, ends in (facts.bounds if facts else {}).items()]
        return Sizes(self._initial, self._words, self._steps, bounds) if self._places else None


def _widths(access: Access, lane: Lane) -> list[int]:
    """How many elements along each axis one load or store takes, which are several for a group in a buffer."""
    widths = [1] * len(access.indices)
    if isinstance(access.array, Buffer) and lane != INDEX and (count := lane.itemsize // access.array.itemsize) > 1:
        pixel = access.array.shape[-1]
        if access.indices[-1].terms or not isinstance(pixel, int):
            widths[-1] = count
        else:
            widths[-2:] = [count // pixel, pixel][-len(widths) :]
    return widths
