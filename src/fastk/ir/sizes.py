"""`Size`: an extent or an offset in terms of the operands' extents, so that one plan serves many shapes.

A `Varying` size also has its value in the call that is being planned. Python decides by that value, through `Facts`,
which notes what later calls must have in common with this one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

NO_BOUND = 1 << 62


@dataclass(frozen=True)
class Length:
    """The extent of one axis of the source at `place`."""

    place: int
    axis: int


@dataclass(frozen=True)
class Product:
    left: Size
    right: Size


@dataclass(frozen=True)
class Quotient:
    """It is rounded down."""

    above: Size
    below: Size


Atom: TypeAlias = Length | Product | Quotient


@dataclass(frozen=True)
class Varying:
    """A sum of atoms times whole weights, plus a constant. `==` asks whether two are the same expression."""

    terms: frozenset[tuple[Atom, int]]
    constant: int
    value: int = field(compare=False)

    def __add__(self, other: Size) -> Size:
        if isinstance(other, int):
            return Varying(self.terms, self.constant + other, self.value + other)
        weights = dict(self.terms)
        for atom, weight in other.terms:
            weights[atom] = weights.get(atom, 0) + weight
        terms = frozenset([term for term in weights.items() if term[1]])
        constant = self.constant + other.constant
        return Varying(terms, constant, self.value + other.value) if terms else constant

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Varying):
            return varying(Product(self, other), self.value * other.value)
        terms = frozenset([(atom, weight * other) for atom, weight in self.terms])
        return Varying(terms, self.constant * other, self.value * other) if other else 0

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        """The divisor is positive."""
        if isinstance(other, Varying):
            return varying(Quotient(self, other), self.value // other.value)
        if all(weight % other == 0 for _, weight in self.terms):
            terms = frozenset([(atom, weight // other) for atom, weight in self.terms])
            return Varying(terms, self.constant // other, self.value // other)
        whole = self.constant // other
        return varying(Quotient(self - whole * other, other), self.value // other - whole) + whole

    def __rfloordiv__(self, other: int) -> Size:
        return varying(Quotient(other, self), other // self.value)


Size: TypeAlias = int | Varying


def varying(atom: Atom, value: int) -> Varying:
    return Varying(frozenset([(atom, 1)]), 0, value)


def value_of(size: Size) -> int:
    """Its value in the call that is being planned. Whatever is decided by that has to go through `Facts`."""
    return size if isinstance(size, int) else size.value


def evaluated(size: Size | Atom, shapes: Sequence[Sequence[int]]) -> int:
    """Its value for sources of these shapes."""
    match size:
        case Varying(terms, constant):
            return sum([evaluated(atom, shapes) * weight for atom, weight in terms], constant)
        case Length(place, axis):
            return shapes[place][axis]
        case Product(left, right):
            return evaluated(left, shapes) * evaluated(right, shapes)
        case Quotient(above, below):
            return evaluated(above, shapes) // evaluated(below, shapes)
    return size


def constant_of(size: Size) -> int:
    return size if isinstance(size, int) else size.constant


class Facts:
    """Answers questions about sizes, and keeps the bounds within which the answers hold."""

    def __init__(self) -> None:
        self.bounds: dict[Varying, tuple[int, int]] = {}

    def _note(self, size: Size, low: int, high: int) -> None:
        if isinstance(size, Varying):
            key = Varying(size.terms, 0, size.value - size.constant)
            least, most = self.bounds.get(key, (-NO_BOUND, NO_BOUND))
            self.bounds[key] = max(least, low - size.constant), min(most, high - size.constant)

    def hold_for(self, shapes: Sequence[Sequence[int]]) -> bool:
        return all(low <= evaluated(size, shapes) <= high for size, (low, high) in self.bounds.items())

    def at_least(self, size: Size, bound: Size) -> bool:
        holds = value_of(size) >= value_of(bound)
        self._note(size - bound, *((0, NO_BOUND) if holds else (-NO_BOUND, -1)))
        return holds

    def equal(self, a: Size, b: Size) -> bool:
        return self.at_least(a, b) and self.at_least(b, a)

    def fixed(self, size: Size) -> int:
        """Its value, which every call of the plan must then have."""
        self._note(size, value := value_of(size), value)
        return value

    def clipped(self, size: Size, low: Size, high: Size) -> Size:
        return low if not self.at_least(size, low) else size if self.at_least(high, size) else high

    def extent(self, size: Size) -> Size:
        """`size`, as a plain number if it is 0 or 1. Loops and broadcasting depend on which extents are those."""
        return size if self.at_least(size, 2) else self.fixed(size)
