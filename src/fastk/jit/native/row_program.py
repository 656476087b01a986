"""Running a plan's passes: one after the other, on tiles of rows whose states and elements stay in the cache."""

from fastk.core.thresholds import FITTED
from fastk.ir.dots import MOST_VECTORS
from fastk.jit.codegen.code import Code, View, Word, WordLike, routine
from fastk.jit.codegen.shuffles import splat
from fastk.jit.native.call_records import Failure, Job
from fastk.jit.native.space import Space
from fastk.jit.native.workers import launch, split_dimension

_STATE_BYTES_ON_STACK = 4096


def _fill_state(state: View, start: Word, rows: Word) -> None:
    """Start a state of so many rows at its identity. This writes whole cache lines."""
    identity = splat(start.code.builder, state.identity.value, 8)
    with start.code.range(0, rows * state.itemsize, 64) as offset:
        start.store(identity, offset)


@routine
def run_without_states(code: Code, address: Word, space: Word, _: Word) -> int:
    job = View(address, Job)
    plan = job.call.plan
    with code.each(plan.passes) as (_, pass_):
        code.call(plan.run_pass, job.call, pass_.address, space)
    return 0


def _add_copies(space: Space, plan: View, count: WordLike, apart: Word, is_reduced: int) -> View:
    """A loop over `count` copies of the partial states, `apart` rows from each other, that moves nothing else."""
    code, loop = space.code, space.append(count, is_reduced)
    with code.range(0, space.cursors) as cursor:
        loop.strides[cursor] = 0
    with code.each(plan.states) as (_, state):
        loop.strides[state.partial] = apart * state.itemsize
    return loop


@routine
def _run_share(code: Code, address: Word, given: Word, number: Word) -> int:
    """One thread's share of the reduced loops, with partial states of its own.

    With a `width`, that many short rows at a time count as one long one, each with its own copy of the states.
    """
    job, whole = View(address, Job), Space(given)
    plan, space = job.call.plan, Space.with_room(code, whole.count + 1, whole.cursors)
    with code.each(plan.states) as (_, state):
        whole.addresses[state.partial] += number * job.span * state.itemsize
    with code.when(job.width.equal(1)):
        code.leave(code.call(plan.run_pass, job.call, job.shared_pass, given))
    rows = whole.loop(1)
    groups = rows.extent // job.width  # The whole groups come first, and then the rows that are left over.
    for start, count, width in (0, groups, job.width), (groups * job.width, 1, rows.extent % job.width):
        space.assign(whole)
        space.narrow(space.loop(1), start, count, job.width)
        copies = _add_copies(space, plan, width, whole.loop(0).extent, is_reduced=0)
        with code.range(0, whole.cursors) as cursor:
            copies.strides[cursor] += rows.strides[cursor]
        code.call(plan.run_pass, job.call, job.shared_pass, space.address)
    return 0


def _width(plan: View, space: Space, kept: Word) -> Word:
    """How many steps of the reduced loop to take side by side, where the kept loop is too short to fill a vector.

    Each operand that moves along the reduced loop must step exactly over the kept one.
    """
    code, width = space.code, space.code.variable(1)
    with code.when(kept.equal(1) & (space.count > 1) & plan.tiling.address.equal(0)):
        results, rows = space.loop(0), space.loop(1)
        differs = code.variable(results.blocks.address | rows.blocks)
        with code.range(0, space.cursors) as cursor, code.when(rows.strides[cursor]):
            differs.set(differs | rows.strides[cursor] ^ results.strides[cursor] * results.extent)
        suits = (results.extent <= FITTED.widest_short_row) & (rows.extent >= 4 * FITTED.widening)
        width.set((suits & differs.equal(0)).select(FITTED.widening, 1))
    return width.get()


def lies_across(plan: View, space: Space, kept: Word) -> Word:
    """Whether neighbouring elements of the first operand belong to different rows."""
    is_across, cursor = space.code.variable(0), plan.operands[0].cursor.max(0)
    with space.code.when((kept > 0) & (kept < space.count)):
        is_across.set(abs(space.loop(0).strides[cursor]) < abs(space.loop(kept).strides[cursor]))
    return is_across.get()


def _visits_elements(pass_: View) -> Word:
    """Whether a pass goes over whole rows, and not just over their states or the rows in doubt."""
    return (pass_.row_length | pass_.settling).equal(0)


class _Tiles:
    """Cuts the kept loops of a space into tiles. A tile takes whole loops while they fit, and a part of the next."""

    def __init__(self, call: View, plan: View, whole: Space, kept: Word) -> None:
        code, self.plan, self.whole, self.kept = whole.code, plan, whole, kept
        #: The bytes of all states of one row.
        self.row_bytes, visits = code.variable(0), code.variable(0)
        with code.each(plan.states) as (_, state):
            self.row_bytes.set(self.row_bytes + state.itemsize)
        with code.each(plan.passes) as (_, pass_):
            visits.set(visits + _visits_elements(pass_))
        state_bytes = plan.has_dots.select(FITTED.dot_state_bytes, FITTED.state_bytes)
        room = code.variable((state_bytes // self.row_bytes & -64).max(64))
        with code.when((visits > 1) & call.sharers.equal(1)):  # The elements must stay in the cache too.
            fewest = lies_across(plan, whole, kept).select(FITTED.narrowest_tile, 1)
            room.set(room.min((FITTED.tile_elements // whole.size(kept).max(1)).max(fewest)))
        #: A tile's extent along each kept loop, its number of rows, and the number of tiles.
        self.extents, self.rows, self.count = code.words(kept), code.variable(1), code.variable(1)
        with whole.loops(0, kept) as (index, loop):
            self.extents[index] = loop.extent.min(room)
            with code.when(index.equal(0) & (kept > 1)):
                self.extents[index] = self.extents[index].min(self._rows_to_share(plan, room))
            room.set(room // self.extents[index])
            self.rows.set(self.rows * self.extents[index])
            self.count.set(self.count * loop.extent.divided_up(self.extents[index]))

    def _rows_to_share(self, plan: View, room: Word) -> Word:
        """The most rows of a tile's first loop. If the second repeats them, as vectors do, they are read only once."""
        code, whole = self.whole.code, self.whole
        most, vectors = code.variable(room), whole.size(1, self.kept).min(MOST_VECTORS)
        with code.range(0, whole.cursors) as cursor:
            step, repeat = (whole.loop(at).strides[cursor] for at in (0, 1))
            with code.when(repeat.equal(0) & (abs(step) >= whole.size(self.kept).max(FITTED.shortest_folded_row))):
                most.set(most.min((FITTED.shared_row_bytes // abs(step)).min(room // vectors)))
        return (plan.has_dots.select(room // vectors, most) & -16).max(16)

    def cut(self, tile: Space, number: Word) -> None:
        """Make `tile` the one with this number."""
        code = tile.code
        tile.assign(self.whole)
        rest = code.variable(number)
        with code.when(self.count > 1), tile.loops(0, self.kept) as (index, loop):
            count = loop.extent.divided_up(self.extents[index])
            first = rest % count * self.extents[index]
            tile.narrow(loop, first, self.extents[index].min(loop.extent - first))
            rest.set(rest // count)
        rows = code.variable(1)
        with tile.loops(0, self.kept) as (_, loop):  # Its states lie without gaps.
            with code.each(self.plan.states) as (_, state):
                loop.strides[state.whole] = loop.strides[state.partial] = rows * state.itemsize
            rows.set(rows * loop.extent)


def _sharing_job(call: View, plan: View, tiles: _Tiles, tile: Space) -> View:
    """The job that runs a pass on `tile` where threads share its rows, or short rows are reduced side by side."""
    code, whole = tile.code, tiles.whole
    job = code.new(Job, call=call.address, run=_run_share(), space=tile.address, windows=1, width=1)
    with code.when(tiles.count.equal(1)):
        job.width = plan.has_dots.select(1, _width(plan, whole, tiles.kept))
    with code.when(call.sharers > 1):
        job.loop = split_dimension(whole, tiles.kept, whole.count, call.sharers)
        job.windows = job.workers = call.sharers.min(whole.loop(job.loop).extent)
    job.span = tiles.rows * job.width + 63 & -64
    return job


def _run_shared(job: View, pass_: View, tiles: _Tiles, tile: Space, merged: Space) -> None:
    """Run a pass into the partial states, and then merge those into the whole ones."""
    code, plan = tile.code, job.call.plan
    job.shared_pass = pass_.address
    launch(job)
    with code.when(pass_.merger):
        merged.assign(tile)
        merged.keep(tiles.kept)
        _add_copies(merged, plan, job.width, tiles.rows, is_reduced=1)
        _add_copies(merged, plan, job.windows, job.span, is_reduced=1)
        code.call(plan.run_pass, job.call, pass_.merger, merged.address)


@routine
def run_passes(code: Code, address: Word, given: Word, _: Word) -> int:
    outer, whole = View(address, Job), Space(given)
    call, plan, kept = outer.call, outer.call.plan, whole.kept_count()
    tile, merged = (Space.with_room(code, whole.count + extra, whole.cursors) for extra in (0, 2))
    code.leave_if(whole.size(0, kept).equal(0), 0)
    tiles = _Tiles(call, plan, whole, kept)
    job = _sharing_job(call, plan, tiles, tile)

    # Where rows are shared or widened, each state has partial copies after the whole one.
    has_copies = job.windows * job.width > 1
    length = job.span * (1 + has_copies * job.windows)

    def start_states(memory: Word) -> None:
        start = code.variable(memory)
        with code.each(plan.states) as (_, state):
            tile.addresses[state.whole] = start
            tile.addresses[state.partial] = start + has_copies * job.span * state.itemsize
            _fill_state(state, start.get(), has_copies.select(length, tiles.rows))
            start.set(start + length * state.itemsize)

    def run(pass_: View) -> None:
        with code.either(has_copies & _visits_elements(pass_)) as (shared, alone):
            with alone:
                runner = code.variable(plan.run_pass)
                with code.when(pass_.settling):
                    runner.set(pass_.settling.routine)
                code.call(runner, call.address, pass_.address, tile.address)
            with shared:
                _run_shared(job, pass_, tiles, tile, merged)

    with code.memory(length * tiles.row_bytes, _STATE_BYTES_ON_STACK) as memory:
        with code.when(memory.equal(0)):
            call.failure = Failure.MEMORY
        with code.range(0, call.is_rehearsal.select(1, tiles.count)) as number, code.when(call.failure.equal(0)):
            tiles.cut(tile, number)
            start_states(memory)
            with code.each(plan.passes) as (_, pass_), code.when(call.failure.equal(0)):
                run(pass_)
    return 0
