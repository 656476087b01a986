"""`Window` and `Dimension`: a box of iterations, with Arm Compute's operations."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastk.core.scalars import as_index
from fastk.core.status import ValidationError
from fastk.core.tensor_info import MAX_DIMENSIONS, TensorInfo


class Dimension(NamedTuple):
    """One loop of a `Window`: the indices from `start` up to but without `end`, in steps of `step`."""

    start: int = 0
    end: int = 1
    step: int = 1

    @property
    def num_iterations(self) -> int:
        return (self.end - self.start) // self.step if self.step else 0


_SINGLE = Dimension()


class Window:
    """A box of a kernel's iterations, with a `Dimension` for each loop, innermost first.

    Dimensions that are not given are `Dimension(0, 1, 1)`. `DimX`, `DimY` and so on are their indices. `set`,
    `set_dimension_step`, `shift` and `adjust` change the window in place and return it.

    >>> Window(Dimension(0, 8), Dimension(0, 10)).split_window(Window.DimY, 1, 4).y
    Dimension(start=3, end=6, step=1)
    """

    DimX, DimY, DimZ, DimW, DimV = range(5)

    __slots__ = ("dimensions",)
    dimensions: tuple[Dimension, ...]

    def __init__(self, *dimensions: Sequence[int]) -> None:
        self._assign([_as_dimension(dimension) for dimension in dimensions])

    @classmethod
    def _of(cls, dimensions: Sequence[Dimension]) -> Window:
        return object.__new__(cls)._assign(list(dimensions))

    @classmethod
    def covering(cls, extents: Sequence[int]) -> Window:
        """The window over all of `extents`, innermost first."""
        return cls._of([Dimension(0, extent, 1) for extent in extents])

    def _assign(self, dimensions: list[Dimension]) -> Window:
        while dimensions and dimensions[-1] == _SINGLE:
            dimensions.pop()
        self.dimensions = tuple(dimensions)
        return self

    def __getitem__(self, dimension: int) -> Dimension:
        _check_index(dimension)
        return self.dimensions[dimension] if dimension < len(self.dimensions) else _SINGLE

    def __iter__(self) -> Iterator[Dimension]:
        return iter(self.dimensions)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Window) and self.dimensions == other.dimensions

    def __repr__(self) -> str:
        return f"Window({', '.join(str(tuple(dimension)) for dimension in self.dimensions)})"

    @property
    def x(self) -> Dimension:
        return self[0]

    @property
    def y(self) -> Dimension:
        return self[1]

    @property
    def z(self) -> Dimension:
        return self[2]

    def copy(self) -> Window:
        return self._of(self.dimensions)

    def set(self, dimension: int, value: Sequence[int]) -> Window:
        """Replace one dimension by `value`, a `Dimension` or a tuple of its fields."""
        _check_index(dimension)
        dimensions = [*self.dimensions, *[_SINGLE] * (dimension + 1 - len(self.dimensions))]
        dimensions[dimension] = _as_dimension(value)
        return self._assign(dimensions)

    def set_dimension_step(self, dimension: int, step: int) -> Window:
        """Replace the step of one dimension."""
        return self.set(dimension, self[dimension]._replace(step=step))

    def shift(self, dimension: int, amount: int) -> Window:
        """Add `amount` to both the start and the end of one dimension."""
        return self.adjust(dimension, amount, True).adjust(dimension, amount, False)

    def adjust(self, dimension: int, amount: int, is_at_start: bool) -> Window:
        """Add `amount` to the start of one dimension, or else to its end."""
        start, end, step = self[dimension]
        return self.set(dimension, (start + amount, end, step) if is_at_start else (start, end + amount, step))

    def validate(self) -> None:
        """Raise a `ValidationError` unless each dimension goes forward by a whole number of steps."""
        for index, (start, end, step) in enumerate(self.dimensions):
            if end < start or step < 0 or (step and (end - start) % step):
                raise ValidationError(
                    f"window dimension {index} is {(start, end, step)}; it needs end >= start and a span "
                    "that is a multiple of its step"
                )

    def num_iterations(self, dimension: int) -> int:
        """The number of steps along one dimension."""
        return self[dimension].num_iterations

    def num_iterations_total(self) -> int:
        """The product of the numbers of steps along all dimensions."""
        return math.prod(dimension.num_iterations for dimension in self.dimensions)

    def split_window(self, dimension: int, id: int, total: int) -> Window:
        """A new window for part `id` of `total` along `dimension`. The first parts take any remainder."""
        if not 0 <= as_index(id, "id") < as_index(total, "total"):
            raise ValidationError(f"id is {id} and total is {total}; they need 0 <= id < total")
        start, _, step = self[dimension]
        share, remainder = divmod(self.num_iterations(dimension), total)
        start += (id * share + min(id, remainder)) * step
        return self.copy().set(dimension, (start, start + (share + (id < remainder)) * step, step))

    def collapse_if_possible(self, full_window: Window, first: int, last: int | None = None) -> Window:
        """`collapse`, or a copy of this window where that would be refused."""
        return self._collapsed(full_window, first, last) or self.copy()

    def collapse(self, full_window: Window, first: int, last: int | None = None) -> Window:
        """A new window in which the dimensions from `first` up to but without `last` are merged into `first`.

        They must cover those of `full_window`, or the merged iterations would not be one interval.
        """
        collapsed = self._collapsed(full_window, first, last)
        if collapsed is None:
            raise ValidationError(f"{self} cannot collapse: the dimensions must span {full_window} in steps of 1")
        return collapsed

    def _collapsed(self, full_window: Window, first: int, last: int | None) -> Window | None:
        rank = max(len(self.dimensions), len(full_window.dimensions))
        later = range(first + 1, rank if last is None else min(last, rank))
        factor = math.prod(self[index].end for index in later)
        # A partial first dimension is no longer one interval once others are multiplied into it.
        for index in later if factor == 1 else (first, *later):
            start, end, step = self[index]
            is_whole = start == full_window[index].start == 0 and end == full_window[index].end
            if not is_whole or (step > 1 and index > first):
                return None
        collapsed = self.copy().set(first, self[first]._replace(end=self[first].end * factor))
        for index in later:
            collapsed.set(index, _SINGLE)
        return collapsed

    def broadcast_if_dimension_le_one(self, shape: Sequence[int] | TensorInfo) -> Window:
        """The window with `(0, 0, 0)` wherever `shape`, in NumPy's order, has at most one element."""
        extents = list(reversed(shape.shape if isinstance(shape, TensorInfo) else shape))
        extents += [1] * (len(self.dimensions) - len(extents))
        return self._of([self[index] if n > 1 else Dimension(0, 0, 0) for index, n in enumerate(extents)])


Window.Dimension = Dimension  # type: ignore[attr-defined]


def _as_dimension(value: Sequence[int]) -> Dimension:
    if not isinstance(value, tuple | list) or len(value) > 3:
        raise ValidationError(f"a window dimension is {value!r}; use Dimension(start, end, step)")
    return Dimension(*[as_index(bound, "a window bound") for bound in value])


def _check_index(dimension: int) -> None:
    if not 0 <= as_index(dimension, "dimension") < MAX_DIMENSIONS:
        raise ValidationError(f"dimension is {dimension}; use 0 (DimX) to {MAX_DIMENSIONS - 1}")
