"""NumPy's views as steps of a recipe. Each checks its operands' shapes, and says which `Node` it stands for."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastk.core.status import ValidationError
from fastk.core.tensor_info import check_shape
from fastk.ir.access import LARGEST_PIXEL, Border, Gather, Index, Term
from fastk.ir.sizes import Facts, Size, value_of
from fastk.kernels.steps import View
from fastk.kernels.views.nodes import (
    Assembled,
    Node,
    Region,
    Sizes,
    Stacked,
    along,
    common_shape,
    from_end,
    identity,
    mapped,
    number,
    substituted,
    values_of,
    with_item,
)


def _with(items: tuple[Any, ...], axis: int, item: Any) -> tuple[Any, ...]:
    return tuple([item if at == axis else items[at] for at in range(-len(items), 0)])


def _checked(shape: Sequence[Size], facts: Facts) -> Sizes:
    check_shape(values_of(tuple(shape)), 1)
    return tuple(map(facts.extent, shape))


def _placed(operand: Node, offsets: Sequence[Size], shape: Sizes | None = None) -> Region:
    """The region of an operand, or of a box of `shape`, that starts at `offsets`."""
    shape = operand.shape if shape is None else shape
    return Region(shape, tuple([own._replace(offset=at) for own, at in zip(identity(shape), offsets, strict=True)]))


@dataclass(frozen=True)
class Indexed(View):
    """Basic indexing. Each item of `key` is an integer, `None`, `...`, or the start, stop and step of a slice."""

    key: tuple[Any, ...]

    def node(self, operands: Sequence[Node], facts: Facts) -> Node:
        (x,), key = operands, self.key if ... in self.key else (*self.key, ...)
        missing = len(x.shape) - sum([item is not None and item is not ... for item in key])
        if missing < 0:
            raise ValidationError(f"the index has too many items for a value of shape {values_of(x.shape)}")
        items: list[Any] = [*key[: key.index(...)], *[(None, None, None)] * missing, *key[key.index(...) + 1 :]]
        ndim = sum([not isinstance(item, int) for item in items])
        shape, indices = list[Size](), list[Index]()
        for item in items:
            if item is None:
                shape.append(1)
            elif isinstance(item, int):
                indices.append(Index((), _position(item, x.shape[len(indices)], facts)))
            else:
                start, count, step = _range(item, x.shape[len(indices)], facts)
                indices.append(along(len(shape) - ndim, count, step, start))
                shape.append(count)
        return mapped(x, _checked(shape, facts), indices)


def _position(index: int, extent: Size, facts: Facts) -> Size:
    if not facts.at_least(extent, max(index + 1, -index)):
        raise ValidationError(f"the index {index} is out of range for an axis of {value_of(extent)}")
    return index if index >= 0 else extent + index


def _range(item: tuple[Any, ...], extent: Size, facts: Facts) -> tuple[Size, Size, int]:
    """The start, the length and the step of a slice."""
    step = item[2] or 1
    low, high = (0, extent) if step > 0 else (-1, extent - 1)
    start, stop = (
        default if end is None else facts.clipped(end if facts.at_least(end, 0) else extent + end, low, high)
        for end, default in zip(item, (low, high) if step > 0 else (high, low), strict=False)
    )
    distance = stop - start if step > 0 else start - stop
    count = facts.extent((distance + abs(step) - 1) // abs(step)) if facts.at_least(distance, 1) else 0
    return start, count, step if count not in (0, 1) else 1


@dataclass(frozen=True)
class Moved(View):
    """`np.moveaxis`. Without `sources` it reverses all axes, and without `destinations` it is `np.transpose`."""

    sources: tuple[int, ...] | None = None
    destinations: tuple[int, ...] | None = None

    def node(self, operands: Sequence[Node], facts: Facts) -> Node:
        (x,), ndim = operands, len(operands[0].shape)
        given = range(ndim)[::-1] if self.sources is None else self.sources
        wanted = range(ndim) if self.destinations is None else self.destinations
        sources, destinations = ([from_end(axis, ndim) for axis in each] for each in (given, wanted))
        if not len(set(sources)) == len(sources) == len(destinations) == len(set(destinations)):
            raise ValidationError(f"the axes {tuple(given)} cannot become {tuple(wanted)}; name each axis once")
        others = iter([axis for axis in range(-ndim, 0) if axis not in sources])
        order = [sources[destinations.index(at)] if at in destinations else next(others) for at in range(-ndim, 0)]
        indices = [along(order.index(axis) - ndim, x.shape[axis]) for axis in range(-ndim, 0)]
        return mapped(x, tuple([x.shape[axis] for axis in order]), indices)


@dataclass(frozen=True)
class Windowed(View):
    """`sliding_window_view`."""

    lengths: tuple[int, ...]
    axes: tuple[int, ...] | None

    def node(self, operands: Sequence[Node], facts: Facts) -> Node:
        (x,), count = operands, len(self.lengths)
        axes = [from_end(axis, len(x.shape)) for axis in (range(len(x.shape)) if self.axes is None else self.axes)]
        if len(axes) != count:
            raise ValidationError(
                f"the window has the shape {self.lengths}; give one length for each of {len(axes)} axes"
            )
        shape, inside = list(x.shape), [list[Term]() for _ in x.shape]
        for at, (axis, length) in enumerate(zip(axes, self.lengths, strict=True), -count):
            if length < 0 or not facts.at_least(shape[axis], length):
                raise ValidationError(
                    f"a window of shape {self.lengths} does not fit a value of shape {values_of(x.shape)}; pad it first"
                )
            shape[axis] -= length - 1
            inside[axis].append(Term(at, 1, length))
        indices = [Index((Term(axis - count, 1, shape[axis]), *inside[axis])) for axis in range(-len(shape), 0)]
        return mapped(x, _checked((*shape, *self.lengths), facts), indices)


@dataclass(frozen=True)
class Reshaped(View):
    """Splitting an axis only changes the indices. Merging axes takes a buffer."""

    shape: Sizes

    def node(self, operands: Sequence[Node], facts: Facts) -> Node:
        (x,), shape = operands, self._resolved(operands[0].shape, facts)
        if 0 in shape:
            return Assembled(shape, [x], regions=[Region(x.shape, (Index(),) * len(shape))])
        olds, news = zip(*_groups(x.shape, shape, facts), strict=True) if math.prod(values_of(shape)) > 1 else ((), ())
        if any(len(axes) > 1 for axes in olds):
            merged = tuple([math.prod([x.shape[axis] for axis in axes]) for axes in olds])
            region = Region(x.shape, tuple([_in_c_order(axes, x.shape) for axes in olds]))
            return mapped(Assembled(merged, [x], regions=[region]), shape, [_in_c_order(each, shape) for each in news])
        indices = {old: _in_c_order(axes, shape) for (old,), axes in zip(olds, news, strict=True)}
        return mapped(x, shape, [indices.get(axis, Index()) for axis in range(-len(x.shape), 0)])

    def _resolved(self, old: Sizes, facts: Facts) -> Sizes:
        given = [each if facts.at_least(each, LARGEST_PIXEL + 1) else facts.fixed(each) for each in self.shape]
        size, known = math.prod(old), math.prod([extent for extent in given if extent != -1])
        shape = [size // (known if value_of(known) > 0 else 1) if extent == -1 else extent for extent in given]
        is_sound = given.count(-1) <= (value_of(known) > 0) and min(map(value_of, given), default=0) >= -1
        if not is_sound or not facts.equal(math.prod(shape), size):
            raise ValidationError(f"a value of shape {values_of(old)} cannot be reshaped to {values_of(self.shape)}")
        return _checked(shape, facts)


def _groups(old: Sizes, new: Sizes, facts: Facts) -> list[tuple[list[int], list[int]]]:
    """The fewest neighbouring axes of either shape that hold the same elements. Axes of one element are left out."""
    olds, news = ([axis for axis in range(-len(shape), 0) if shape[axis] != 1] for shape in (old, new))
    groups = []
    while olds:
        before, after = [olds.pop(0)], [news.pop(0)]
        while not facts.equal(a := math.prod([old[at] for at in before]), b := math.prod([new[at] for at in after])):
            before.append(olds.pop(0)) if value_of(a) < value_of(b) else after.append(news.pop(0))
        groups.append((before, after))
    return groups


def _in_c_order(axes: Sequence[int], shape: Sizes) -> Index:
    steps = [math.prod([shape[later] for later in axes[at + 1 :]]) for at in range(len(axes))]
    return Index(tuple([Term(axis, step, shape[axis]) for axis, step in zip(axes, steps, strict=True)]))


@dataclass(frozen=True)
class Repeated(View):
    count: int
    axis: int

    def node(self, operands: Sequence[Node], facts: Facts) -> Node:
        x, axis = operands[0], from_end(self.axis, len(operands[0].shape))
        if self.count == 1:
            return x
        shape, region = (
            _checked(_with(x.shape, axis, x.shape[axis] * self.count), facts),
            _placed(x, [0] * len(x.shape)),
        )
        if (
            isinstance(x, Assembled) and len(x.regions) == 1 and not x.borders and not x.gather
        ):  # One buffer serves several repeats.
            (region,), (x,) = x.regions, x.operands
        # The region gains a first axis, along which the operand is broadcast.
        copies = Term(-len(region.shape) - 1, 1, self.count)
        (spread,) = substituted((along(-1, 2, self.count),), (region.indices[axis],))
        indices = _with(region.indices, axis, spread._replace(terms=(*spread.terms, copies)))
        return Assembled(shape, [x], regions=[Region((self.count, *region.shape), indices)])


@dataclass(frozen=True)
class Resampled(View):
    """One of the neighbours from which `resize` makes each result. The second operand has the new extent at `axis`."""

    method: str
    #: It counts from the end.
    axis: int
    #: Which of how many neighbours. Near the edges, they all move inside together.
    tap: int
    taps: int
    #: By how much the operand's axis is shorter than the one that is resized, as it is if the operand has windows.
    hidden: int = 0

    @staticmethod
    def line(method: str, old: Any, new: Any) -> tuple[Any, Any, Any]:
        """The step, the offset and the block by which a result's index gives that of its first neighbour."""
        if method == "area":
            return old, 0, new
        return 2 * old, old - new if method == "linear" else old, 2 * new

    def node(self, operands: Sequence[Node], facts: Facts) -> Node:
        x, axis, new = operands[0], self.axis, operands[1].shape[self.axis]
        if x.shape[axis] == 1 and new != 1:
            return Repeated(facts.fixed(new), axis).node([x], facts)
        old = x.shape[axis] + self.hidden
        step, offset, block = self.line(self.method, old, new)
        last, shape = x.shape[axis] - self.taps, _checked(_with(x.shape, axis, new), facts)
        if new == 1:
            first = facts.clipped(offset // block, 0, last)
            return mapped(x, shape, _with(identity(x.shape), axis, Index((), first + self.tap)))
        taken = _with(identity(x.shape), axis, along(axis, x.shape[axis], 1, self.tap))
        gather = Gather(axis, step, offset, block, last)
        return Assembled(shape, [mapped(x, x.shape, taken)], regions=[Region(shape, identity(shape))], gather=gather)


@dataclass(frozen=True)
class Stacking(View):
    """Its operands broadcast, and may be numbers."""

    axis: int

    def node(self, operands: Sequence[Node], facts: Facts) -> Node:
        shape = common_shape([each.shape for each in operands], facts)
        axis = from_end(self.axis, len(shape) + 1)
        return Stacked(_checked(with_item(shape, axis, len(operands)), facts), operands, axis=axis)


@dataclass(frozen=True)
class Concatenated(View):
    axis: int

    def node(self, operands: Sequence[Node], facts: Facts) -> Node:
        first = operands[0].shape
        axis = from_end(self.axis, len(first))
        for each in operands:
            pairs = zip(_with(first, axis, 0), _with(each.shape, axis, 0), strict=False)
            if len(each.shape) != len(first) or not all(itertools.starmap(facts.equal, pairs)):
                raise ValidationError(
                    f"values of the shapes {values_of(first)} and {values_of(each.shape)} cannot be joined along axis "
                    f"{self.axis}; their other extents must be equal"
                )
        *starts, total = itertools.accumulate([each.shape[axis] for each in operands], initial=0)
        regions = [_placed(x, _with((0,) * len(first), axis, at)) for x, at in zip(operands, starts, strict=True)]
        return Assembled(_checked(_with(first, axis, total), facts), operands, regions=regions)


@dataclass(frozen=True)
class Padded(View):
    """`np.pad`. `widths` and `values` each have a pair for every axis, or one pair for all."""

    widths: tuple[tuple[Any, Any], ...]
    mode: str
    values: tuple[tuple[Any, Any], ...] = ((0, 0),)
    #: If set, `widths` belong to these axes, and the others stay as they are.
    axes: tuple[int, ...] | None = None
    #: Tells apart values that are equal, such as 0.0 and -0.0.
    spelled: str = ""

    def node(self, operands: Sequence[Node], facts: Facts) -> Node:
        (x,), ndim = operands, len(operands[0].shape)
        if self.axes is None:
            widths = _for_each_axis(self.widths, "pad_width", ndim)
        else:
            given = dict(zip([from_end(axis, ndim) for axis in self.axes], self.widths, strict=True))
            widths = [given.get(axis, (0, 0)) for axis in range(-ndim, 0)]
        if min([value_of(each) for pair in widths for each in pair], default=0) < 0:
            raise ValidationError(
                f"pad_width is {[*map(values_of, widths)]}; use no negative widths, and slice instead"
            )
        settled = facts.fixed if self.mode == "wrap" else facts.extent
        widths = [(settled(before), settled(after)) for before, after in widths]
        padded = [axis for axis in range(-ndim, 0) if any(widths[axis])]
        if self.mode != "constant" and any(x.shape[axis] == 0 for axis in padded):
            raise ValidationError(f"a value of shape {values_of(x.shape)} has an empty axis, so pad it with a constant")
        if self.mode == "wrap":
            for axis in [each for each in padded if facts.at_least(x.shape[each], max(widths[each]) + 1)]:
                x, widths[axis] = _wrapped(x, axis, widths[axis], facts), (0, 0)
        if not any(map(any, widths)):
            return x
        shape = _checked([extent + sum(pair) for extent, pair in zip(x.shape, widths, strict=True)], facts)
        inside = _placed(x, [before for before, _ in widths])
        if self.mode == "constant":
            numbers, regions = zip(*self._constants(x, widths, shape), strict=True)
            return Assembled(shape, [x, *numbers], regions=[inside, *regions])
        borders = [Border(axis, self.mode, widths[axis][0], x.shape[axis]) for axis in padded if any(widths[axis])]
        return Assembled(shape, [x], regions=[inside], borders=borders)

    def _constants(self, x: Node, widths: Sequence[tuple[int, int]], shape: Sizes) -> list[tuple[Node, Region]]:
        """Each side of each axis. As in NumPy, a corner belongs to the last of its axes."""
        sides: list[tuple[Node, Region]] = []
        for axis, values in enumerate(_for_each_axis(self.values, "constant_values", len(shape))):
            for start, width, value in zip((0, shape[axis] - widths[axis][1]), widths[axis], values, strict=True):
                offsets = [*[0] * axis, start, *[before for before, _ in widths[axis + 1 :]]]
                sides += [(number(value), _placed(x, offsets, (*shape[:axis], width, *x.shape[axis + 1 :])))] * (
                    width != 0
                )
        return sides


def _for_each_axis(pairs: Sequence[Any], name: str, ndim: int) -> list[Any]:
    if len(pairs) not in (1, ndim):
        raise ValidationError(
            f"{name} has {len(pairs)} pairs, but the value has {ndim} axes; give one pair, or one each"
        )
    return list(pairs) * (ndim if len(pairs) == 1 else 1)


def _wrapped(x: Node, axis: int, widths: tuple[int, int], facts: Facts) -> Node:
    """The far ends as regions of their own. As a border, they would need a buffer of the whole axis."""

    def part(start: Size, length: int) -> Node:
        return mapped(x, _with(x.shape, axis, length), _with(identity(x.shape), axis, along(axis, length, 1, start)))

    before, after = widths
    ends = [part(x.shape[axis] - before, before)] * (before > 0), [part(0, after)] * (after > 0)
    return Concatenated(axis).node([*ends[0], x, *ends[1]], facts)
