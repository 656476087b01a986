"""Replacing costly arithmetic on few bits by one look-up, in a table that the same arithmetic fills."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastk.core.arrays import Array
from fastk.core.loading import backend
from fastk.jit.lane import BOOL, U8, U16, Lane
from fastk.jit.program import LOADS, Program, ordered, rewritten, weight
from fastk.jit.vec import Vec
from fastk.runtime.tiling import elementwise_task
from fastk.runtime.work import raise_scalar_failure
from fastk.window.space import Loop, Space

#: The weight of the arithmetic from which a gather from 65,536 entries is faster.
_GATHER_PAYS = 400
_MOST_PATCHES = 24


class _Dependence(NamedTuple):
    """The narrow nodes that alone decide a node's value, and the weight of what lies between, by serial."""

    roots: tuple[Vec, ...]
    weights: dict[int, float]


def _is_narrow(lane: Lane) -> bool:
    return lane.bits in (8, 16)


def _dependences(nodes: Sequence[Vec]) -> dict[int, _Dependence | None]:
    found: dict[int, _Dependence | None] = {}
    for node in nodes:
        parts = [found[argument.serial] for argument in node.args]
        known = [part for part in parts if part is not None]
        roots = tuple({root.serial: root for part in known for root in part.roots}.values())
        if node.op in LOADS or len(known) < len(parts) or sum([root.lane.bits for root in roots]) > 16:
            found[node.serial] = _Dependence((node,), {}) if node.lane.bits == 8 or _is_source(node) else None
            continue
        weights = {node.serial: weight(node)} if roots else {}
        for part in known:
            weights |= part.weights
        found[node.serial] = _Dependence(roots, weights)
    return found


def _is_source(node: Vec) -> bool:
    return node.op == "load" and _is_narrow(node.lane)


def _pays(node: Vec, dependence: _Dependence | None) -> bool:
    if not dependence or not dependence.weights or node.lane.kind == "c" or node.lane.bits not in (8, 16, 32, 64):
        return False
    total = sum(dependence.weights.values())
    if sum([root.lane.bits for root in dependence.roots]) > 8:
        return total > _GATHER_PAYS
    return bool(total > backend("target").TARGET.lookup_weight(node.lane.itemsize))


class _Keyed:
    """A program that compares by what it computes."""

    def __init__(self, program: Program) -> None:
        self.program, self.key = program, (program.structure, program.parameters)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Keyed) and self.key == other.key


def _mapped(program: Program, codes: Array) -> tuple[Array, int]:
    """The bits of the program's result for each of the dense `codes`, and the failure if any."""
    result = np.empty(codes.shape, f"u{program.structure.pointer_lanes[-1].itemsize}")
    space = Space((Loop(codes.size, (codes.itemsize, result.itemsize)),), (0, 0))
    task = elementwise_task(program, (0, 1), space)
    return result, backend("driver").run_unchecked([task], (codes, result))


def evaluated(value: Vec, codes: Array) -> Array:
    """The bits of `value` for each of the non-empty `codes`, which are its only load."""
    program = Program([value])
    result, failure = _mapped(program, np.ascontiguousarray(codes))
    if failure:
        raise_scalar_failure(program.held, failure)
    return result


@lru_cache(maxsize=128)
def _table(keyed: _Keyed, bits: int) -> Array | None:
    """The program's result for each input, or `None` if a user's function fails for one of them."""
    table, failure = _mapped(keyed.program, np.arange(1 << bits, dtype=f"u{bits // 8}"))
    return None if failure else table


def _looked_up(node: Vec, roots: tuple[Vec, ...]) -> tuple[Array, Lane] | None:
    lane = Lane("u", sum([root.lane.bits for root in roots]))
    code = Vec.load(0, lane)
    fields = [code] if len(roots) == 1 else [code.to(U8), (code >> 8).to(U8)]
    inputs = {root.serial: field.view(root.lane) for root, field in zip(roots, fields, strict=True)}
    table = _table(_Keyed(Program(rewritten([node], lambda each, _: inputs.get(each.serial)))), lane.bits)
    return None if table is None else (table, lane)


def _patched(exact: Vec, approximation: Vec, source: Vec) -> Vec:
    right, near = (_looked_up(each, (source,)) for each in (exact, approximation))
    wrong = np.flatnonzero(right[0] != near[0]).tolist() if right and near else None
    if not right or wrong is None or len(wrong) > _MOST_PATCHES:
        return exact
    for code in wrong:
        approximation = source.equal(code).select(int(right[0][code]), approximation)
    return approximation


def tabulated(results: Sequence[Vec]) -> list[Vec]:
    """`results` with the same bits, and look-ups wherever those are faster."""
    nodes = ordered(results)
    if not any(_is_narrow(node.lane) for node in nodes):
        return list(results)
    if any(node.op == "or_patched" for node in nodes):
        return tabulated(rewritten(results, lambda node, new: _patched(*new) if node.op == "or_patched" else None))
    dependences, needed = _dependences(nodes), {result.serial for result in results}
    lookups: dict[int, tuple[tuple[Vec, ...], Array]] = {}
    for node in reversed(nodes):
        if node.serial not in needed:
            continue
        dependence, inputs = dependences[node.serial], node.args
        is_lookup = node.op == "lookup" and dependence and len(dependence.weights) == 1
        if dependence and not is_lookup and node.lane != BOOL and _pays(node, dependence):
            found = _looked_up(node, dependence.roots)
            if found:
                lookups[node.serial], inputs = (dependence.roots, found[0]), dependence.roots
        needed.update([argument.serial for argument in inputs])
    new_roots: dict[int, Vec] = {}

    def looked_up(node: Vec, arguments: tuple[Vec, ...]) -> Vec:
        new = Vec(node.op, node.lane, arguments, node.attribute)
        if node.serial in lookups:
            roots, table = lookups[node.serial]
            low, *high = [new_roots[root.serial].view(Lane("u", root.lane.bits)) for root in roots]
            new = (low.to(U16) | high[0].to(U16) << 8 if high else low).lookup(table, node.lane)
        return new_roots.setdefault(node.serial, new)

    return rewritten(results, looked_up) if lookups else list(results)
