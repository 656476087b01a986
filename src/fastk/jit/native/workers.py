"""Splitting a space into windows along one loop, and running them on the threads of `prange`."""

from fastk.core.thresholds import FITTED
from fastk.jit.codegen.code import WORD, Code, View, Word, WordLike, routine
from fastk.jit.codegen.emitter import TargetLowering
from fastk.jit.native.call_records import Job
from fastk.jit.native.internals import HAS_RAW_CLOCK
from fastk.jit.native.layout_records import NO_LIMIT
from fastk.jit.native.space import Space


def split_dimension(space: Space, start: WordLike, stop: Word, threads: Word) -> Word:
    """The loop in `range(start, stop)` to split: the second (DimY), unless another divides the work better."""
    code, enough = space.code, FITTED.rows_per_thread * threads
    chosen = code.variable(start)
    with code.when(stop - start > 1):
        x, y, outermost = (space.loop(at).extent for at in (start, start + 1, stop - 1))
        chosen.set(start + 1)
        with code.when(y < enough):
            with space.loops(start + 2, stop) as (index, loop):
                chosen.set((loop.extent > space.loop(chosen).extent).select(index, chosen))
            chosen.set(((space.loop(chosen).extent < enough) & (x > FITTED.long_row)).select(start, chosen))
        has_small_planes = (stop - start > 2) & (outermost >= enough) & (x * y < FITTED.large_plane)
        chosen.set(has_small_planes.select(stop - 1, chosen))
    return chosen.get()


def _nanoseconds(code: Code) -> Word:
    if not HAS_RAW_CLOCK:
        return code.api("_PyTime_GetPerfCounter")
    code.api("PyTime_PerfCounterRaw", now := code.buffer(8))
    return now[0]


def _atomically(operation: str, address: Word, operand: WordLike) -> Word:
    """Update the word at `address`, and return its old value."""
    code = address.code
    pointer = code.builder.inttoptr(address.value, WORD.as_pointer())
    return Word(code, code.builder.atomic_rmw(operation, pointer, code.raw(operand), "monotonic"))


@routine
def _worker(code: Code, address: Word, first: Word) -> int:
    """Runs window `first`, and then those that no worker has claimed, in IEEE's float mode."""
    job = View(address, Job)
    call, whole, number = job.call, Space(job.space), code.variable(first)
    space, target = Space.with_room(code, whole.count, whole.cursors), TargetLowering(code, 1, address)
    length = whole.loop(job.loop).extent
    is_row = job.loop.equal(0) | whole.loop(job.loop).is_reduced
    granule = (is_row & (length >= 8 * FITTED.row_granule * job.windows)).select(FITTED.row_granule, 1)
    granules = length.divided_up(granule)

    def start_of(number: Word) -> Word:
        """As in `Window.split_window`, the first windows take one more each."""
        return ((number * (granules // job.windows) + number.min(granules % job.windows)) * granule).min(length)

    with target.in_ieee_mode(), code.repeat(lambda: (number < job.windows) & call.failure.equal(0)):
        space.assign(whole)
        share, began = start_of(number + 1) - start_of(number), _nanoseconds(code)
        space.narrow(space.loop(job.loop), start_of(number), share)
        code.call(job.run, address, space.address, number)
        with code.when(share):
            _atomically("min", job.field_address("alone"), (_nanoseconds(code) - began) * ((length << 8) // share) >> 8)
        number.set(job.windows)
        with code.when(job.windows > job.workers):
            number.set(_atomically("add", job.field_address("claimed"), 1) + job.workers)
    target.finish_streaming()
    return 0


def launch(job: View) -> None:
    """With several workers the caller holds the GIL, which Numba releases."""
    code, call = job.address.code, job.call
    with code.either(job.workers > 1) as (together, alone):
        with together:
            team, began, job.alone = call.team, _nanoseconds(code), NO_LIMIT
            code.call(team.driver, _worker(), job.address, job.workers, call.threads)
            team.credit += (call.has_waited | call.failure).select(0, job.alone - (_nanoseconds(code) - began))
        with alone:
            code.call(job.run, job.address, job.space, 0)


@routine
def run_row(code: Code, loop: Word, pointers: Word, columns: Word, context: Word) -> Word:
    """One dense row outside any call, in IEEE's float mode. The pointers also stand in for the unused strides."""
    target = TargetLowering(code, 1, context)
    with target.in_ieee_mode():
        failure = code.call(loop, pointers, pointers, columns, 1, context)
    return failure
