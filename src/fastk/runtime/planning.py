"""From checked work to the plan that the native entry serves calls with."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastk.core.data_type import Format
from fastk.core.scalars import ValueNeededError
from fastk.core.tensors import CustomTensor, QTensor
from fastk.core.thresholds import FITTED
from fastk.ir import dots, tabulation
from fastk.ir.access import Access, Buffer, Known, Packed, Parameters, Result, Source, array_of
from fastk.ir.graph import NOTES, ordered, rewritten, total_weight
from fastk.ir.lane import INDEX, Lane, storage_lane
from fastk.ir.packing import packed_rows, unpacks
from fastk.ir.passes import Pass, Scratch, Settling, State, merger_of, passes_of
from fastk.ir.program import Program, Structure
from fastk.ir.vec import Vec
from fastk.jit.codegen.target import TARGET
from fastk.jit.loops.loop import Loop
from fastk.jit.loops.neighbours import Neighbours
from fastk.jit.loops.sorting.rows import SortData
from fastk.jit.native import fractions, row_program
from fastk.jit.native.layout_records import Geometry
from fastk.jit.native.measuring import in_cost_units
from fastk.jit.native.pinning import Object, Pinned
from fastk.jit.native.plan_records import (
    USAGE_ENTRIES,
    Guard,
    Loops,
    Ordered,
    Output,
    PassPlan,
    Plan,
    Pointer,
    SettlingPlan,
    StateCursors,
    Usage,
    WantedFraction,
)
from fastk.jit.native.settling import settle
from fastk.jit.native.tiling import walk_tiles
from fastk.runtime import settings, sorting, tables
from fastk.runtime.cursors import Cursors, Positions
from fastk.runtime.layout import Layouts
from fastk.runtime.program_layouts import layouts_of
from fastk.runtime.routes import SizeTable
from fastk.runtime.stage_plans import StagePlans, walker
from fastk.runtime.work import Sort, Work

_MOST_FOLDED_CHANNELS = 1 << 16


class Conditions(NamedTuple):
    """The calls that a plan serves, and how."""

    signature: list[int]
    guards: list[Guard]
    ordered: list[Ordered]
    #: Whether a plain `out` that holds codes comes back as a coded tensor.
    wraps: bool
    is_frozen: bool
    #: Whether values that recur should get a plan of their own.
    counts_usage: bool


class Planned(NamedTuple):
    """A plan, with all that it keeps alive."""

    #: The address of `memory`. The native entry reads it here, so it must come first.
    address: bytes
    memory: Pinned
    layouts: list[Layouts]
    #: The bytes of its own tables and arrays.
    size: int
    #: The name of each rewrite, and the steps of the program after it.
    rewrites: Callable[[], list[tuple[str, str]]]
    #: The objects that the signature knows by their identity.
    held: Sequence[object]


def lowered(work: Work, cursors: Cursors) -> tuple[list[tuple[str, Sequence[Vec]]], list[Pass], list[State]]:
    """The way from a work's values to its passes, with the values after each rewrite."""
    values: Sequence[Vec] = _without_notes(work.values)
    rewrites = [("arithmetic", values)]
    rewrites.append(("tables", values := tabulation.tabulated(values, tables.MACHINE)))
    rewrites.append(("channels", values := _with_channels_folded(values, cursors)))
    targets = work.stores if work.tally else work.stores[: len(values)]
    if work.tally:
        return rewrites, [Pass(values, targets, tally=work.tally)], []
    passes, states = passes_of(values, targets, cursors.varies_along_row) if values else ([], [])
    return rewrites, passes, states


def gains_from_values(work: Work) -> bool:
    """Whether work on variables would be faster if their values were known."""
    nodes = ordered(work.all_values)
    could_fold_channels = any(
        isinstance(array_of(node.attribute), Parameters) and len(node.attribute.indices) == 1 for node in nodes
    )
    return could_fold_channels or any(node.op == "general" for node in nodes) or misses_tables(work)


def misses_tables(work: Work) -> bool:
    return tabulation.misses_tables(work.all_values, tables.MACHINE)


def _without_notes(values: Sequence[Vec]) -> list[Vec]:
    return rewritten(values, lambda node, new: new[0] if node.op in NOTES else None)


def _with_channels_folded(values: Sequence[Vec], cursors: Cursors) -> Sequence[Vec]:
    """Known parameters along an axis are combined once, instead of on every call."""
    folded: dict[Vec, Vec] = {}
    for axis in cursors.loops:
        for node in tabulation.per_channel_nodes(values, axis):
            reads = list(dict.fromkeys(each.attribute for each in ordered([node]) if each.op == "load"))
            arrays = [read.array.values for read in reads]
            are_known = all(read.array.quantization.position is None for read in reads)
            if are_known and 0 < arrays[0].size <= _MOST_FOLDED_CHANNELS:
                (value,) = rewritten([node], partial(_numbered, reads))
                folded[node] = Vec.load(Access.along(Known(tables.evaluated(value, *arrays)), [axis]), node.lane)
    return rewritten(values, lambda node, _: folded.get(node)) if folded else values


def _numbered(reads: Sequence[Access], node: Vec, _: object) -> Vec | None:
    """A load of parameters as a load of their place among `reads`, which is what `tables.evaluated` takes."""
    return Vec.load(reads.index(node.attribute), node.lane) if node.op == "load" else None


class _Passes:
    """Turns passes into their plans, and gathers what those need."""

    def __init__(self, cursors: Cursors, layouts: list[Layouts], data: list[Any]) -> None:
        self.cursors, self.work, self.layouts, self.data = cursors, cursors.work, layouts, data

    def planned(self, pass_: Pass, *, is_merger: bool = False) -> PassPlan:
        program, work = Program.of(pass_.values, pass_.reducers, pass_.tally), self.work
        structure = program.structure
        # The passes after a sort convert its results in place, so they load those instead of the source.
        reached = [
            work.stores[0] if work.sort and isinstance(array_of(each), Source) else each for each in program.loads
        ]
        reached += pass_.targets
        neighbours = _neighbours(program.loads, structure, self.cursors)
        layouts = layouts_of(structure, total_weight(pass_.values), neighbours, only_across=is_merger)
        arrays = list(map(array_of, reached))
        self.data += [*program.data, *[each.values for each in arrays if isinstance(each, Known | Parameters)]]
        pointers = self._pointers(reached, structure.pointer_lanes, layouts.sizes)
        # A fold follows its widest-ranging source, and a store its widest-ranging result. Packed rows come
        # before both, because they are fast to read only from left to right.
        loads, stores = range(structure.load_count), range(structure.load_count, len(reached))
        candidates = packed_rows(structure) or (loads if pass_.reducers or pass_.tally else stores[::-1])
        leader = max(candidates, key=lambda at: self._reach(reached[at]), default=0)
        loops = Loops.FOLD if pass_.reducers else Loops.ANY
        buffered = [
            each.cursor
            for each, array in zip(pointers, arrays[: len(loads)], strict=False)
            if isinstance(array, Buffer)
        ]
        if dots.is_dot(structure):
            loops, sides = Loops.DOT, dots.sides(structure)
            pointers = [Pointer(*each[:2], *[at in side for side in sides]) for at, each in enumerate(pointers)]
        sorted_length = (work.sort.k or 0) if work.sort else 0
        return self._plan(
            layouts,
            Loops.ACROSS if is_merger else loops,
            pointers,
            leader=leader,
            unpacks=unpacks(structure),
            routes=self.cursors.routes(buffered),
            flags=_flags(arrays[: len(loads)], arrays[len(loads) :]),
            # The first of equal keys depends on the direction, and so do the groups of a dot.
            may_reverse=not structure.finds_first and loops is not Loops.DOT,
            row_length=1 if pass_.is_per_row else sorted_length,
            lane_count=Loop.universal(structure, is_along=False).lane_count,
            data=tables.data_fields(program, self.cursors.positions.sources),
            merger=self.planned(merger_of(pass_), is_merger=True) if pass_.reducers and not is_merger else None,
            settling=pass_.settling and self._settling(pass_.settling),
        )

    def of_piece(self, cursors: Cursors) -> tuple[PassPlan, Sequence[Vec]]:
        _, (pass_,), _ = lowered(cursors.work, cursors)
        return _Passes(cursors, self.layouts, self.data).planned(pass_), pass_.values

    def _settling(self, settling: Settling) -> SettlingPlan:
        exact, states = settling.exact, settling[1:]
        high, low, doubt = (self.cursors.cursor_of(state, state.lane) for state in states)
        scratch = self.cursors.cursor_of(Scratch(), INDEX)
        return SettlingPlan(*exact[:3], exact.length or 0, high, low, doubt, scratch, settle())

    def sorting(self, sort: Sort) -> PassPlan:
        key, lanes = Program.of([sort.key()]), [storage_lane(each.data_type) for each in self.work.results]
        lanes.insert(0, storage_lane(self.work.sources[0].data_type))
        self.data += key.data
        return self._plan(
            sorting.layouts_of(key.structure, sort.k),
            Loops.ALONG,
            self._pointers(
                [Access.whole(Source(0), self.work.shape), *self._sorted()], lanes, [lane.itemsize for lane in lanes]
            ),
            leader=0,
            may_reverse=False,
            row_length=0,
            lane_count=1,
            data=SortData(tables.data_fields(key), sort.k or 0),
        )

    def _sorted(self) -> list[Access]:
        """The results of a sort follow the source's loops, even along an axis of which they keep one element."""
        return [Access.whole(Result(place), self.work.shape) for place in range(2)]

    def _reach(self, reached: Any) -> tuple[bool, int]:
        """A key by which tensors come before all else, and those that move along more axes first."""
        is_tensor = isinstance(array_of(reached), Source | Result | Packed | Buffer)
        return is_tensor, len(reached.axes) if is_tensor else 0

    def _pointers(self, reached: Sequence[Any], lanes: Sequence[Lane], sizes: Sequence[int]) -> list[Pointer]:
        return list(map(Pointer, map(self.cursors.cursor_of, reached, lanes), sizes))

    def _plan(self, layouts: Layouts, loops: Loops, pointers: list[Pointer], **fields: Any) -> PassPlan:
        self.layouts.append(layouts)
        return PassPlan(loops, pointers, layouts=layouts.buckets, choose_layout=Object(layouts.choose), **fields)


def _flags(loads: Sequence[Any], stores: Sequence[Any]) -> int:
    """A mask of the `Geometry` of a call: a buffer is not worth prefetching, and must not bypass the cache."""
    mask = -1
    for name, is_off in ("distance", all), ("streams", any):
        arrays = loads if name == "distance" else stores
        if arrays and is_off(isinstance(each, Buffer) for each in arrays):
            mask &= ~(255 << 8 * Geometry._fields.index(name))
    return mask


def _neighbours(loads: Sequence[Any], structure: Structure, cursors: Cursors) -> Neighbours | None:
    """`None` unless the pass belongs to a filter, and none of its sources can be its result."""
    accesses = [each for each in loads if isinstance(each, Access)]
    is_filter = cursors.work.stages or cursors.is_piece or sum(map(cursors.has_route, accesses)) > 1
    if not is_filter or structure.reducers or structure.tally or unpacks(structure) or len(accesses) < len(loads):
        return None
    if not all(map(cursors.is_apart, accesses)):
        return None
    firsts: dict[Access, tuple[int, int]] = {}
    neighbours = []
    for at, access in enumerate(accesses):
        start, ahead = access.split()
        first, behind = firsts.setdefault(start, (at, ahead))
        neighbours.append((first, ahead - behind))
    return tuple(neighbours)


def _state_cursors(state: State, cursors: Cursors) -> StateCursors:
    whole, partial = (cursors.cursor_of(state._replace(is_partial=each), state.lane) for each in (False, True))
    identity = int.from_bytes((state.lane.pack(state.identity) * 8)[:8], "little", signed=True)
    return StateCursors(whole, partial, state.lane.itemsize, identity)


def _output(cursors: Cursors, place: int, out: object, wraps: bool) -> Output:
    """How the result at `place` is made or found, and returned."""
    info, positions = cursors.work.results[place], cursors.positions
    coding = info.quantization or (info.data_type if isinstance(info.data_type, Format) else None)
    is_wrapped = coding is not None and (out is None or (wraps and type(out) is np.ndarray))
    # The wrapper takes its quantization from an argument if it can. Otherwise the plan must hold a known one.
    position = positions.of(info.quantization, info.ndim) if info.quantization else None
    if is_wrapped and position is None and info.quantization and info.quantization.position is not None:
        raise ValueNeededError(info.quantization.position)
    target = next(each for each in cursors.work.stores if each.array == Result(place))
    return Output(
        positions.results[place],
        Object(info.data_type.dtype) if out is None else None,
        info.data_type.itemsize,
        cursors.own_axes(target),
        Object(QTensor if info.quantization else CustomTensor) if is_wrapped else None,
        Object(coding) if is_wrapped and position is None else None,
        position or 0,
    )


def _costs(work: Work, loops: Sequence[tuple[Sequence[Vec], float]], buffered: float) -> tuple[float, float]:
    """The nanoseconds for each element and each row.

    `loops` has values with their number for each element, which also takes `buffered` bytes of buffers.
    """
    if work.sort:
        return sorting.costs(work.sources[0].data_type.itemsize, work.sort.k)
    weight = sum([total_weight(values, TARGET.lookup_weight) * share for values, share in loops])
    weight += buffered * FITTED.weight_of_buffered_byte
    computing = weight * FITTED.ns_per_weight * 64 / TARGET.vector_bytes
    return computing + (FITTED.ns_per_tally if work.tally else 0), FITTED.ns_per_result if work.reduced else 0


def _fractions(values: Sequence[Vec], arguments: Sequence[Any]) -> list[WantedFraction]:
    fields = [node.attribute for node in ordered(values) if node.op == "variable"]
    positions = {field.position for field in fields if field.name == "numerator"}
    return [WantedFraction(position, isinstance(arguments[position], np.float32)) for position in positions]


def _reads_results(passes: Sequence[Pass]) -> bool:
    return any(isinstance(array_of(node.attribute), Result) for pass_ in passes for node in ordered(pass_.values))


def planned(work: Work, positions: Positions, arguments: Sequence[Any], conditions: Conditions) -> Planned:
    """The plan for `work`, which serves every call with arguments like these that meets the `conditions`."""
    cursors = Cursors(work, positions, SizeTable(positions.sources.__getitem__))
    rewrites, passes, states = lowered(work, cursors)
    _, values = rewrites[-1]
    # Planning the passes and states gives out the cursors, so it comes before all that counts those.
    builder = _Passes(cursors, [], [])
    plans = [builder.sorting(work.sort)] if work.sort else []
    plans += map(builder.planned, passes)
    state_cursors = [_state_cursors(state, cursors) for state in states]
    staged = StagePlans(cursors, builder.of_piece)
    tiling = staged.tiling() if work.stages else None
    cursors.add_ranges()
    outs = [arguments[position] if position < len(arguments) else None for position in positions.results]
    given, axes = [out is not None for out in outs], cursors.axes()
    element_cost, row_cost = _costs(work, [(values, 1), *staged.computed], staged.bytes_per_element)
    values = [*values, *[value for own, _ in staged.computed for value in own]]
    wanted_fractions, family = _fractions(values, arguments), settings.of_family(work.family)
    operands, routes = cursors.operands(), cursors.routes()
    memory = Pinned(
        Plan(
            signature=conditions.signature,
            guards=conditions.guards,
            ordered=conditions.ordered,
            fractions=wanted_fractions,
            axes=axes,
            operands=operands,
            sizes=cursors.sizes.record(work.facts),
            routes=routes,
            tiling=tiling,
            cursor_count=len(cursors),
            outputs=[_output(cursors, place, out, conditions.wraps) for place, out in enumerate(outs)],
            overlaps=cursors.overlaps(given),
            states=state_cursors,
            passes=[] if work.sort and work.sort.k == 0 else plans,
            run=(row_program.run_passes if states else row_program.run_without_states)(),
            run_pass=walk_tiles() if tiling else walker(axes),
            find_fraction=fractions.find_fraction() if wanted_fractions else 0,
            element_cost=in_cost_units(element_cost),
            row_cost=in_cost_units(row_cost),
            settings=family.record,
            get_team=Object(family.team_for),
            raise_failure=Object(partial(tables.raise_failure, builder.data)),
            # A new result was just zeroed, so it is in the cache. One that a later pass reads should stay there.
            may_stream=all(given) and not _reads_results(passes),
            is_frozen=conditions.is_frozen,
            usage=Pinned(Usage(0, 0) * USAGE_ENTRIES) if conditions.counts_usage else None,
            has_dots=any(each.loops is Loops.DOT for each in plans),
            misses_tables=conditions.counts_usage and misses_tables(work),
        )
    )
    size = sum([each.nbytes for each in builder.data if isinstance(each, np.ndarray)])
    size += sum([array.nbytes for q in positions.quantizations.values() for array in q.arrays])
    held = [getattr(each, "_coding", each) for each in arguments if type(each) is not np.ndarray]
    explain = partial(_explained, work, positions)
    return Planned(memory.address.to_bytes(8, "little"), memory, builder.layouts, size, explain, held)


def _explained(work: Work, positions: Positions) -> list[tuple[str, str]]:
    rewrites, passes, _ = lowered(work, Cursors(work, positions, SizeTable(int)))
    rewrites = [(f"after {name}", values) for name, values in rewrites] + [("steps", each.values) for each in passes]
    return [(name, str(Program.of(values).structure)) for name, values in rewrites]
