"""Walking, rewriting and weighing the graph of `Vec`s behind some results."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from fastk.ir.access import Counter, array_of
from fastk.ir.reducer import ESTIMATE_LENGTH, ExactSum
from fastk.ir.vec import Vec

#: Operations that only tell the planner something about their argument.
NOTES = "general", "within", "product_within", "in_multiples"
#: Rough time of an operation on one byte of lanes, relative to an addition.
_WEIGHTS = {
    **dict.fromkeys(("constant", "parameter", "variable", "view", "load", "or_estimate", "state", *NOTES), 0),
    **dict.fromkeys(("minimum", "maximum", "saturate_to"), 3),
    "div": 8,
    "sqrt": 10,
    "ldexp": 12,
    "call": 400,
}
_LOOKUP_WEIGHT, _GATHER_WEIGHT, _INTEGER_DIVISION_WEIGHT, _SCALARIZED_WEIGHT = 5, 100, 60, 8


def ordered(results: Iterable[Vec], *, usual: bool = False) -> list[Vec]:
    """Every node behind `results`, in the order of creation. `usual` leaves out what only a doubt needs."""
    pending = list(results)
    found = set(pending)
    for node in pending:
        for argument in _usual_arguments(node) if usual else node.args:
            if argument not in found:
                found.add(argument)
                pending.append(argument)
    return sorted(found, key=attrgetter("serial"))


def _usual_arguments(node: Vec) -> tuple[Vec, ...]:
    if isinstance(node.attribute, ExactSum):
        return node.args[:ESTIMATE_LENGTH]
    if node.op == "dot":  # It computes its arguments for whole groups, and its own weight includes that.
        return ()
    return node.args[node.op == "or_estimate" :]


def rewritten(results: Sequence[Vec], replace: Callable[[Vec, tuple[Vec, ...]], Vec | None]) -> list[Vec]:
    """`results` with `replace(node, its new arguments)` in the place of each node, unless that is `None`."""
    new: dict[Vec, Vec] = {}
    for node in ordered(results):
        arguments = tuple([new[argument] for argument in node.args])
        other = replace(node, arguments)
        new[node] = with_arguments(node, arguments) if other is None else other
    return [new[result] for result in results]


def with_arguments(node: Vec, arguments: tuple[Vec, ...]) -> Vec:
    return node if arguments == node.args else Vec(node.op, node.lane, arguments, node.attribute)


def _fastest_lookup(itemsize: int) -> int:
    return min(_LOOKUP_WEIGHT * itemsize**2, _GATHER_WEIGHT)


def weight(node: Vec, lookup_weight: Callable[[int], int] = _fastest_lookup) -> float:
    """The rough time of one lane of `node`, in additions of one byte. A look-up's depends most on the CPU."""
    if node.op == "lookup":
        return _GATHER_WEIGHT if len(node.attribute) > 256 else lookup_weight(node.lane.itemsize)
    if node.op == "dot":
        return float(node.attribute.weight)
    if node.op == "reduce" and node.args[0].op == "dot":
        return 0
    if node.op == "reduce":
        return (3 if getattr(node.attribute, "batch", None) else 1) * sum([each.lane.itemsize for each in node.args])
    if node.op == "in_turn":  # Each member goes through about ten trials of seven operations.
        return 70 * node.lane.itemsize * int(node.attribute)
    size = max(node.lane.itemsize, node.args[0].lane.itemsize if node.args else 0)
    if node.op == "div" and not node.lane.is_float:
        return _INTEGER_DIVISION_WEIGHT * size * (size if size > 8 else 1)
    return _WEIGHTS.get(node.op, 1) * size * (_SCALARIZED_WEIGHT if node.lane.is_wide else 1)


def total_weight(results: Sequence[Vec], lookup_weight: Callable[[int], int] = _fastest_lookup) -> float:
    """The weight of all that is usually computed for each element."""
    varying: dict[Vec, float] = {}
    for node in ordered(results, usual=True):
        is_source = node.op == "load" and array_of(node.attribute) is not Counter.SIZE
        if is_source or node.op == "dot" or (node.op != "state" and not varying.keys().isdisjoint(node.args)):
            varying[node] = weight(node, lookup_weight)
    return sum(varying.values())
