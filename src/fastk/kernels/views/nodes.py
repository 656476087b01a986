"""A recipe as a graph of `Node`s, whose shapes are known in terms of its sources' extents.

Every view is one of three kinds of node. A `Mapped` one reads its operand at other indices. A `Stacked` one chooses an
operand by an index. An `Assembled` one is put together in a buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from fastk.core.caching import cached_property
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, broadcast_shape
from fastk.ir.access import Border, Gather, Index, Term
from fastk.ir.sizes import Facts, Size, value_of
from fastk.kernels.operation import OPERATIONS
from fastk.kernels.options import Options
from fastk.kernels.steps import RecipeStep, Slot

Sizes: TypeAlias = tuple[Size, ...]
#: One index for each axis of a node.
Indices: TypeAlias = tuple[Index, ...]


@dataclass(frozen=True, eq=False)
class Node:
    shape: Sizes
    operands: Sequence[Node] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Leaf(Node):
    """A tensor among the sources, as a `TensorInfo` and its place, or else a number or a quantization."""

    value: Any
    place: int | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Applied(Node):
    """The slots of `step` are places among `operands`."""

    step: RecipeStep


@dataclass(frozen=True, eq=False, kw_only=True)
class Mapped(Node):
    #: The indices of the one operand, in terms of this node's axes.
    indices: Indices


class Region(NamedTuple):
    """Where an operand goes. It is broadcast to `shape`, and `indices` are in terms of those axes."""

    shape: Sizes
    indices: Indices


@dataclass(frozen=True, eq=False, kw_only=True)
class Assembled(Node):
    """Each operand fills its region, and the borders fill the rest."""

    regions: Sequence[Region]
    borders: Sequence[Border] = field(default=())
    #: If set, the one operand is copied, and this says which of its elements along one axis.
    gather: Gather | None = None
    #: If set, only the elements that this operand fills will be used.
    only: int | None = None

    @cached_property
    def distributed(self) -> Node:
        """The same exact value, with the last operator applied after assembling its operands.

        This is for values that no buffer can hold, such as a product with a gain that is not known yet.
        """
        count = len(self.operands)
        if count == 1 or self.only is not None:
            at = self.only or 0
            return _pushed(self.operands[at], lambda operand: self._alone(at, operand), self.shape)
        terms = [
            applied("*", self.shape, self._alone(at, operand), self._alone(at, number(1)))
            for at, operand in enumerate(self.operands)
        ]
        while len(terms) > 1:
            terms.append(applied("+", self.shape, terms.pop(), terms.pop()))
        return terms[0]

    def _alone(self, at: int, operand: Node) -> Assembled:
        """This node with `operand` in one region, and zeros in the others."""
        operands = [operand if place == at else number(0) for place in range(len(self.operands))]
        return replace(self, operands=operands, only=at)


@dataclass(frozen=True, eq=False, kw_only=True)
class Stacked(Node):
    #: It counts from the end. The operands broadcast to the other axes.
    axis: int

    @cached_property
    def assembled(self) -> Assembled:
        """The same value, for a loop that runs along `axis`."""
        shape = without(self.shape, self.axis)
        regions = [
            Region(shape, with_item(identity(shape), self.axis, Index((), at))) for at in range(len(self.operands))
        ]
        return Assembled(self.shape, self.operands, regions=regions)


def _pushed(node: Node, assemble: Callable[[Node], Node], shape: Sizes) -> Node:
    """`assemble(node)`, as an operator on assembled operands. `node` is a number, an operator, or a view."""
    if is_value(node):  # A number that is not known yet.
        return applied("*", shape, node, assemble(number(1)))
    if isinstance(node, Applied):
        operands = [each if is_value(each) else assemble(each) for each in node.operands]
        return Applied(shape, operands, step=node.step)
    if isinstance(node, Mapped):
        return _pushed(node.operands[0], lambda each: assemble(mapped(each, node.shape, node.indices)), shape)
    assembled = node.assembled if isinstance(node, Stacked) else node
    assert isinstance(assembled, Assembled)
    return _pushed(assembled.distributed, assemble, shape)


def number(value: Any) -> Leaf:
    return Leaf((), value=value)


def is_value(node: Node) -> bool:
    """Whether it is a number or a quantization."""
    return isinstance(node, Leaf) and node.place is None


def applied(name: str, shape: Sizes, *operands: Node) -> Applied:
    step = RecipeStep(OPERATIONS[name], tuple(map(Slot, range(len(operands)))), Options())  # type: ignore[arg-type]
    return Applied(shape, operands, step=step)


def mapped(operand: Node, shape: Sizes, indices: Sequence[Index]) -> Mapped:
    """The view of `shape` whose elements are those of `operand` at `indices`, against which that may be broadcast."""
    own = substituted(broadcast(tuple(indices), operand.shape), identity(shape))
    if isinstance(operand, Mapped):
        return Mapped(shape, operand.operands, indices=substituted(operand.indices, own))
    return Mapped(shape, [operand], indices=own)


def identity(shape: Sizes) -> Indices:
    """The indices that take every element."""
    return tuple([along(axis, shape[axis]) for axis in range(-len(shape), 0)])


def along(axis: int, length: Size, step: Size = 1, offset: Size = 0) -> Index:
    return Index(() if length == 1 else (Term(axis, step, length),), offset)


def substituted(inner: Indices, outer: Indices) -> Indices:
    """`inner`, with `outer[axis]` for the position along each axis."""
    indices = []
    for index in inner:
        offset, terms = index.offset, dict[int, Term]()
        for axis, step, _ in index.terms:
            offset += step * outer[axis].offset
            for term in outer[axis].terms:
                before = terms[term.axis].step if term.axis in terms else 0
                terms[term.axis] = term._replace(step=before + step * term.step)
        indices.append(Index(tuple([terms[axis] for axis in sorted(terms)]), offset))
    return tuple(indices)


def broadcast(indices: Indices, shape: Sizes) -> Indices:
    """The indices into an operand of `shape` that is broadcast against the node that `indices` belong to."""
    return tuple([Index() if shape[axis] == 1 else indices[axis] for axis in range(-len(shape), 0)])


def common_shape(shapes: Sequence[Sizes], facts: Facts) -> Sizes:
    """The shape to which these broadcast."""
    common: list[Size] = [1] * len(broadcast_shape(list(map(values_of, shapes))))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if common[axis] == 1 or (shape[axis] != 1 and facts.equal(common[axis], shape[axis])):
                common[axis] = common[axis] if common[axis] != 1 and isinstance(common[axis], int) else shape[axis]
    return tuple(common)


def values_of(shape: Sizes) -> Shape:
    return tuple(map(value_of, shape))


def from_end(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValidationError(f"axis is {axis}, but the value has {ndim} axes; use {-ndim} to {ndim - 1}")
    return axis % ndim - ndim


def without(items: tuple[Any, ...], axis: int) -> tuple[Any, ...]:
    """`axis` counts from the end, here and in `with_item`."""
    return items[:axis] + items[len(items) + axis + 1 :]


def with_item(items: tuple[Any, ...], axis: int, item: Any) -> tuple[Any, ...]:
    return *items[: len(items) + axis + 1], item, *items[len(items) + axis + 1 :]


def in_order(outputs: Sequence[Node]) -> list[Node]:
    """All nodes behind `outputs`, each after its operands."""
    done: dict[Node, None] = {}
    pending = list(outputs)
    while pending:
        if missing := [each for each in pending[-1].operands if each not in done]:
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)
