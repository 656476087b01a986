"""From a recipe to its graph of nodes, which decides the values that are shared and the axes that are unrolled."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from fastk.arithmetic.operand import Operand, with_info
from fastk.core.quantization import QuantizationInfo
from fastk.core.tensor_info import TensorInfo
from fastk.ir.access import LARGEST_PIXEL, Index
from fastk.ir.sizes import Facts, Length, Varying, constant_of, value_of, varying
from fastk.kernels.operation import loaded
from fastk.kernels.reduction import Reduction, Rows
from fastk.kernels.steps import RecipeStep, Slot, Unrolled, View, stack_of
from fastk.kernels.views.nodes import (
    Applied,
    Assembled,
    Indices,
    Leaf,
    Mapped,
    Node,
    Stacked,
    along,
    broadcast,
    common_shape,
    identity,
    in_order,
    mapped,
    number,
    substituted,
    values_of,
    with_item,
    without,
)

#: The most elements of a row whose reduction is written out, term by term.
_MOST_UNROLLED = 256
#: A value goes into a buffer if that saves at least so many operations for each element.
_WORTH_A_BUFFER = 5


class Graph:
    """`nodes` has the node of each value of a recipe."""

    def __init__(self, values: Sequence[int | RecipeStep], sources: Sequence[Any], *, unrolls: bool) -> None:
        """With `unrolls`, a reduction over a few elements becomes elementwise steps."""
        self.facts, self.nodes, self._unrolls = Facts(), list[Node](), unrolls
        self._samples: dict[Node, Any] = {}
        tensors = [at for at, each in enumerate(sources) if isinstance(each, TensorInfo)]
        for value in values:
            if not isinstance(value, int):
                self.nodes.append(self._of_step(value))
            elif value in tensors:
                self.nodes.append(self._of_tensor(sources[value], tensors.index(value)))
            else:
                self.nodes.append(number(sources[value]))

    def _of_tensor(self, info: TensorInfo, place: int) -> Leaf:
        """The signature already tells which extents are 1."""
        shape = [
            1 if extent == 1 else self.facts.extent(varying(Length(place, axis), extent))
            for axis, extent in enumerate(info.shape)
        ]
        if shape and info.shape[-1] <= LARGEST_PIXEL:  # The code for pixels depends on their number of channels.
            shape[-1] = self.facts.fixed(shape[-1])
        return Leaf(tuple(shape), value=info, place=place)

    def _of_step(self, step: RecipeStep) -> Node:
        if isinstance(step.operation, View):
            operands = [self.nodes[each.place] if type(each) is Slot else number(each) for each in step.operands]
            return step.operation.node(operands, self.facts)  # type: ignore[no-any-return]
        places = list(dict.fromkeys([each.place for each in step.slots]))
        operands = [self.nodes[place] for place in places]
        step = step.filled({place: Slot(at) for at, place in enumerate(places)})
        if not isinstance(step.operation, Reduction):
            return Applied(common_shape([each.shape for each in operands], self.facts), operands, step=step)
        reduced = [operands[each.place] for each in step.operands if type(each) is Slot]
        rows = step.operation.rows([values_of(each.shape) for each in reduced], step.options)
        whole = common_shape([each.shape for each in reduced], self.facts)
        shape = tuple([1 if axis in rows.axes else whole[axis] for axis in rows.kept])
        lengths = [whole[axis] for axis in rows.axes]
        are_short = all(isinstance(each, int) or each.value <= LARGEST_PIXEL for each in lengths)
        is_few = 0 < math.prod(map(value_of, lengths)) <= _MOST_UNROLLED and len(reduced) == len(step.operands)
        if self._unrolls and are_short and is_few and step.operation.unrolls(list(map(self._sample, reduced))):
            return self._unrolled(step, [mapped(each, whole, identity(whole)) for each in reduced], rows)
        return Applied(shape, operands, step=step)

    def _unrolled(self, step: RecipeStep, operands: Sequence[Mapped], rows: Rows) -> Node:
        """A reduction over a few elements, as elementwise steps. Windows are reduced along one axis at a time."""
        assert isinstance(step.operation, Reduction)
        whole, axes = operands[0].shape, sorted(rows.from_end)
        count = math.prod([self.facts.fixed(whole[axis]) for axis in axes])
        while len(operands) == 1 and len(axes) > 1 and (partial := self._along_window(step, operands[0], axes[0])):
            operands, axes = [partial], axes[1:]
        shape = tuple([1 if axis in rows.axes else whole[axis] for axis in rows.kept])
        kept = dict(zip([axis - len(whole) for axis in rows.kept], identity(shape), strict=True))
        elements = []
        for place in itertools.product(*[range(value_of(whole[axis])) for axis in axes]):
            taken = kept | {axis: Index((), at) for axis, at in zip(axes, place, strict=True)}
            indices = [taken.get(axis, Index()) for axis in range(-len(whole), 0)]
            elements += [mapped(each, shape, indices) for each in operands]
        return Applied(shape, elements, step=Unrolled.step(step, len(elements), count))

    def _along_window(self, step: RecipeStep, windows: Mapped, axis: int) -> Mapped | None:
        """`windows`, reduced along one axis. The windows that overlap along the others then share that value."""
        (x,), length = windows.operands, value_of(windows.shape[axis])
        moving = [at for at in range(-len(x.shape), 0) if any(t.axis == axis for t in windows.indices[at].terms)]
        if len(moving) != 1 or len(windows.indices[own := moving[0]].terms) > 2:
            return None
        terms, offset, _ = windows.indices[own]
        (inside,), others = [t for t in terms if t.axis == axis], [t for t in terms if t.axis != axis]
        count, step_size = (others[0].length or 1, others[0].step) if others else (1, 1)
        shape, rest = with_item(without(x.shape, own), own, count), without(identity(x.shape), own)
        elements = [
            mapped(x, shape, with_item(rest, own, along(own, count, step_size, offset + at * inside.step)))
            for at in range(length)
        ]
        partial = Applied(shape, elements, step=Unrolled.step(step, length, None))
        index = along(others[0].axis, count) if others else Index()
        reduced = with_item(without(windows.shape, axis), axis, 1)
        return mapped(partial, reduced, with_item(without(windows.indices, own), own, index))

    def _sample(self, wanted: Node) -> Any:
        """An operand of the node's type and shape, whose elements mean nothing."""
        for node in in_order([wanted]):
            if node not in self._samples:
                self._samples[node] = self._new_sample(node, [self._samples[each] for each in node.operands])
        return self._samples[wanted]

    def _new_sample(self, node: Node, operands: Sequence[Any]) -> Any:
        if isinstance(node, Leaf):
            return loaded([node.value])[0]
        if isinstance(node, Applied):
            return node.step.traced(operands, None)
        arrays = [_in_shape(each, ()) if isinstance(each, Operand) else each for each in operands]
        chosen = arrays[0] if len(arrays) == 1 else stack_of(len(arrays), 0).traced(arrays, None)
        return _in_shape(chosen, values_of(node.shape))


def _in_shape(sample: Operand, shape: tuple[int, ...]) -> Operand:
    q = sample.info.quantization and QuantizationInfo(1)
    return with_info(sample, TensorInfo.checked(shape, sample.info.data_type, q))


def reads_of(node: Node, indices: Indices) -> list[tuple[Node, Indices]]:
    """What the elements of a mapped, stacked or elementwise node at `indices` read of its operands."""
    if isinstance(node, Mapped):
        return [(node.operands[0], substituted(node.indices, indices))]
    if isinstance(node, Stacked):
        indices = without(indices, node.axis)
    return [(each, broadcast(indices, each.shape)) for each in node.operands]


def is_reduction(node: Node) -> bool:
    return isinstance(node, Applied) and isinstance(node.step.operation, Reduction)


def shared_values(outputs: Sequence[Node]) -> set[Node]:
    """The values of which several neighbours read the same elements, and that are worth computing once."""
    nodes, shared = in_order(outputs), set[Node]()
    steps: dict[Node, set[Node]] = {}  # The elementwise steps behind a node, up to the nearest buffers.
    for node in nodes:
        behind = set().union(*[steps[each] for each in node.operands if not isinstance(each, Assembled)])
        steps[node] = behind | {node} if isinstance(node, Applied) else behind
    #: The indices at which each node is read, each with the node in whose loop that happens.
    reads: dict[Node, set[tuple[Node | None, Indices]]] = defaultdict(set)
    for output in outputs:
        reads[output].add((None, identity(output.shape)))
    for node in reversed(nodes):
        own = reads.pop(node, set())
        if isinstance(node, Applied | Stacked) and not any(map(is_reduction, steps[node])):
            operations = sum(map(_operations, steps[node]))
            if operations * (_repeats(own) - 1) >= _WORTH_A_BUFFER or (operations and _is_read_in_groups(node, own)):
                shared.add(node)
                own = {(node, identity(node.shape))}
        if isinstance(node, Assembled) or is_reduction(node):
            for each in node.operands:
                reads[each].add((node if isinstance(node, Assembled) else None, identity(each.shape)))
            continue
        for loop, indices in own:
            for each, its in reads_of(node, indices):
                reads[each].add((loop, its))
    return shared


def _operations(node: Node) -> float:
    """Choosing between values counts half, since it needs no wider lanes."""
    assert isinstance(node, Applied) and not isinstance(node.step.operation, View)
    operation = node.step.operation
    selects = (operation.reduction if isinstance(operation, Unrolled) else operation).selects
    return max(len(node.operands) - 1, 1) / (1 + selects)


def _is_read_in_groups(node: Node, reads: set[tuple[Node | None, Indices]]) -> bool:
    """Whether several reads take turns along a row, as those of a pool do. A buffer gives them as one group."""
    has_pixels = len(node.shape) > 1 and value_of(node.shape[-1]) <= LARGEST_PIXEL
    along_row = {indices[-1 - has_pixels] for _, indices in reads if indices}
    steps = {value_of(term.step) for index in along_row for term in index.terms}
    return len(along_row) > 1 and min(steps, default=0) > 2 - has_pixels


def _repeats(reads: set[tuple[Node | None, Indices]]) -> int:
    """About how often the same element is read. Two channels, or the even and odd columns, are not the same."""

    def lattice(index: Index) -> object:
        if len(index.terms) != 1 or not isinstance(step := index.terms[0].step, int):
            return index.offset
        far = index.offset.terms if isinstance(index.offset, Varying) else None
        return index.terms[0].axis, step, constant_of(index.offset) % step, far

    def overlap(index: Index) -> int:
        """A window reads each element once for each of its own."""
        by_step = sorted(index.terms, key=lambda term: (abs(value_of(term.step)), value_of(term.length or 1)))
        if len(by_step) < 2:
            return 1
        return max(value_of(by_step[0].length or 1) // max(abs(value_of(by_step[1].step)), 1), 1)

    counts = Counter[object]()
    for _, _, key, times in {
        (loop, tuple([each.offset for each in its]), tuple(map(lattice, its)), math.prod(map(overlap, its)))
        for loop, its in reads
    }:
        counts[key] += times
    return max(counts.values(), default=0)


def channel_axes(outputs: Sequence[Node], shared: set[Node]) -> dict[Node, set[int]]:
    """For each node, the axes along which its elements are best computed one by one: stacks, and parts of pixels."""
    axes: dict[Node, set[int]] = {}
    for node in in_order(outputs):
        inherited = [set() if each in shared else axes[each] for each in node.operands]
        found = set() if isinstance(node, Assembled) or is_reduction(node) else set().union(*inherited)
        if isinstance(node, Stacked):
            found = {axis - (axis <= node.axis) for axis in found} | {node.axis}
        elif isinstance(node, Mapped):
            own = node.operands[0].shape
            takes_channels = own and value_of(own[-1]) <= LARGEST_PIXEL and _is_part(node.indices[-1], own[-1])
            found = {
                term.axis for axis in found | ({-1} if takes_channels else set()) for term in node.indices[axis].terms
            }
            if node.shape[-1:] == (1,) and node.shape[-2:] != (1, 1):  # Such as an alpha channel beside the colours.
                found.add(-1)
        axes[node] = found
    return axes


def _is_part(index: Index, extent: Any) -> bool:
    """Whether it takes elements of the last axis along one axis, other than all of them in order along the last."""
    return len(index.terms) == 1 and index != along(-1, extent)
