"""Working out ahead what depends on few values: arithmetic on at most 16 bits, and on a channel's parameters.

The same arithmetic fills each table, so the bits stay the same.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fastk.core.arrays import Array
from fastk.ir.access import Index, Parameters, array_of
from fastk.ir.graph import ordered, rewritten, total_weight, weight, with_arguments
from fastk.ir.lane import BOOL, U8, U16, Lane
from fastk.ir.lines import LINE_PAYS, line_of
from fastk.ir.vec import Vec

#: The weight of the arithmetic from which a gather from 65,536 entries is faster.
_GATHER_PAYS = 400
#: Up to these weights, work is quick: making one byte of two, and going on from a look-up that others need too.
_QUICK, _QUICK_FROM_TABLE = 8, 24
_MOST_PATCHES = 24
_STORABLE_BITS = 8, 16, 32, 64


class Machine(NamedTuple):
    """What tabulation needs of the compiler."""

    #: `table_of(value, bits)` evaluates `value` for every code of its one load. `None` if a user's function fails.
    table_of: Callable[[Vec, int], Array | None]
    #: The weight of reading one of 256 entries of this size.
    lookup_weight: Callable[[int], int]


class _Dependence(NamedTuple):
    """The narrow nodes that alone decide a node's value, and the weight of each node between."""

    roots: tuple[Vec, ...]
    weights: dict[Vec, float]

    @property
    def bits(self) -> int:
        return sum([root.lane.bits for root in self.roots])


def _dependences(nodes: Sequence[Vec], *, with_variables: bool) -> dict[Vec, _Dependence | None]:
    """`None` for a node that depends on over 16 bits. `with_variables` takes those as known."""
    found: dict[Vec, _Dependence | None] = {}
    unknown = {"load", "member", "reduce", "state", "group"} | (set() if with_variables else {"variable"})
    for node in nodes:
        known = [part for argument in node.args if (part := found[argument])]
        roots = tuple(dict.fromkeys(root for part in known for root in part.roots))
        dependence = _Dependence(roots, {node: weight(node)} if roots else {})
        if node.op in unknown or len(known) < len(node.args) or dependence.bits > 16:
            widths = (8, 16) if node.op in ("load", "member") else (8,)
            is_root = node.lane.bits in widths and node.lane.members == 1 and node.op != "reduce"
            found[node] = _Dependence((node,), {}) if is_root else None
            continue
        for part in known:
            dependence.weights.update(part.weights)
        # A byte that is quickly made of two needs a far smaller table than they do.
        is_new_root = node.lane.bits == 8 and dependence.bits > 8 and sum(dependence.weights.values()) <= _QUICK
        found[node] = _Dependence((node,), {}) if is_new_root else dependence
    return found


def _pays(node: Vec, dependence: _Dependence | None, machine: Machine) -> bool:
    """Whether a table would be faster than computing `node`."""
    if not dependence or not dependence.weights or node.lane.kind == "c" or node.lane.bits not in _STORABLE_BITS:
        return False
    if node.op == "lookup" and len(dependence.weights) == 1:
        return False
    if dependence.bits <= 8:
        return sum(dependence.weights.values()) > machine.lookup_weight(node.lane.itemsize)
    if sum(dependence.weights.values()) <= _GATHER_PAYS:
        return False
    return sum([dependence.weights.get(each, 0) for each in ordered([node], usual=True)]) > _GATHER_PAYS


def _table(node: Vec, roots: Sequence[Vec], machine: Machine) -> Array | None:
    """`node` for every value of its roots, of which the first gives the low bits of the index."""
    lane = Lane("u", sum([root.lane.bits for root in roots]))
    code = Vec.load(0, lane)
    fields = [code] if len(roots) == 1 else [code.to(U8), (code >> 8).to(U8)]
    inputs = {root: field.view(root.lane) for root, field in zip(roots, fields, strict=True)}
    (value,) = rewritten([node], lambda each, _: inputs.get(each))
    return None if any(each.op == "variable" for each in ordered([value])) else machine.table_of(value, lane.bits)


def _patched(arguments: Sequence[Vec], machine: Machine) -> Vec:
    """The approximation of an `or_patched`, corrected for the few codes that it gets wrong."""
    exact, approximation, source = arguments
    right, near = (_table(each, [source], machine) for each in (exact, approximation))
    if right is None or near is None or len(wrong := np.flatnonzero(right != near).tolist()) > _MOST_PATCHES:
        return exact
    for code in wrong:
        approximation = source.equal(code).select(int(right[code]), approximation)
    return approximation


def _replacement(node: Vec, own: _Dependence, pays: bool, machine: Machine) -> Callable[..., Vec] | None:
    """A faster way to `node` from its roots, as unsigned lanes."""
    cost = machine.lookup_weight(1) if pays else sum(own.weights.values())
    may_be_line = own.bits == node.lane.bits == 8 and cost > LINE_PAYS
    if not (pays or may_be_line) or (table := _table(node, own.roots, machine)) is None:
        return None
    if may_be_line and (line := line_of(table)):
        return lambda code: line(code).view(node.lane)
    if not pays:
        return None
    return lambda low, *high: (low.to(U16) | high[0].to(U16) << 8 if high else low).lookup(table, node.lane)


def tabulated(results: Sequence[Vec], machine: Machine) -> list[Vec]:
    """`results` with the same bits, and look-ups or lines wherever those are faster."""
    results = rewritten(results, lambda node, new: _patched(new, machine) if node.op == "or_patched" else None)
    nodes = ordered(results)
    dependences, needed = _dependences(nodes, with_variables=False), set(results)

    def follows_from_shared(own: _Dependence) -> bool:
        """Whether it is quickly computed from a table that others read too."""
        inputs = {each for node in nodes if node not in own.weights for each in node.args if each in own.weights}
        parts = [(each, dependences[each]) for each in inputs]
        shared = [part for each, part in parts if part and part is not own and _pays(each, part, machine)]
        return any(sum(own.weights.values()) - sum(part.weights.values()) <= _QUICK_FROM_TABLE for part in shared)

    replaced: dict[Vec, tuple[tuple[Vec, ...], Callable[..., Vec]]] = {}
    for node in filter(needed.__contains__, reversed(ordered(results, usual=True))):
        if own := dependences[node]:
            pays = _pays(node, own, machine) and not follows_from_shared(own)
            if faster := _replacement(node, own, pays, machine):
                replaced[node] = own.roots, faster
        needed.update(replaced[node][0] if node in replaced else node.args)
    new: dict[Vec, Vec] = {}

    def rebuilt(node: Vec, arguments: tuple[Vec, ...]) -> Vec:
        if node not in replaced:
            return new.setdefault(node, with_arguments(node, arguments))
        roots, faster = replaced[node]
        return new.setdefault(node, faster(*[new[root].view(Lane("u", root.lane.bits)) for root in roots]))

    return rewritten(results, rebuilt) if replaced else list(results)


def misses_tables(results: Sequence[Vec], machine: Machine) -> bool:
    """Whether tabulated `results` would have more tables if their variables were known."""
    nodes = ordered(results)
    hoped, actual = (_dependences(nodes, with_variables=each) for each in (True, False))
    return any(_pays(node, hoped[node], machine) and not _pays(node, actual[node], machine) for node in nodes)


def per_channel_nodes(results: Sequence[Vec], axis: int) -> list[Vec]:
    """The largest costly parts of `results` that depend on nothing but per-axis parameters along `axis`."""
    nodes, fixed, loading = ordered(results, usual=True), set[Vec](), set[Vec]()
    for node in ordered(results):
        read = node.attribute
        if node.op == "load":
            if isinstance(array_of(read), Parameters) and read.indices == (Index.whole(axis),):
                fixed.add(node)
                loading.add(node)
        elif node.op not in ("variable", "reduce", "call") and fixed.issuperset(node.args):
            fixed.add(node)
            if not loading.isdisjoint(node.args):
                loading.add(node)
    used = dict.fromkeys(argument for node in nodes if node not in fixed for argument in node.args)
    return [node for node in used if node in loading and node.lane != BOOL and total_weight([node]) > 0]
