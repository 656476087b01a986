"""A plan's `Recent` call: its geometry, and a log of its blocks. A call with the same geometry only repeats those.

Each call works on a copy. Another thread may be replacing the original, which the `version` then shows.
"""

from fastk.jit.codegen.code import WORD, Code, View, Word, item, size_of
from fastk.jit.codegen.shuffles import splat
from fastk.jit.native.call_records import Logged, Recent
from fastk.jit.native.layout_records import Context
from fastk.jit.native.plan_records import PassPlan, Pointer, StateCursors

STATE_BYTES_ON_STACK = 4096


def _version(shared: Word) -> tuple[Word, object]:
    """The version of the shared record, and an LLVM pointer to it."""
    builder = shared.code.builder
    pointer = builder.inttoptr(shared.value, WORD.as_pointer())
    return Word(shared.code, builder.load_atomic(pointer, "acquire", 8)), pointer


def recall(shared: Word, copy: View) -> Word:
    """Copy the shared record, and return whether there is one and no thread has changed it meanwhile."""
    code, (version, _) = shared.code, _version(shared)
    code.copy(copy.address, shared, View(shared, Recent).size)
    code.builder.fence("acquire")
    is_even = (version & 1).equal(0)
    return version.equal(_version(shared)[0]) & version.not_equal(0) & is_even


def publish(shared: Word, copy: View) -> None:
    """Replace the shared record. Its version is odd meanwhile, and a second writer gives up."""
    code, (version, pointer) = shared.code, _version(shared)
    exchanged = code.builder.cmpxchg(pointer, (version & -2).value, (version | 1).value, "acq_rel", "monotonic")
    with code.when(code.word(code.builder.extract_value(exchanged, 1))):
        code.copy(shared + 8, copy.address + 8, copy.size - 8)
        code.builder.store_atomic(((version | 1) + 1).value, pointer, "release", 8)


def abandon(call: View) -> None:
    """This call cannot be repeated from a log."""
    with call.address.code.when(call.recent):
        View(call.recent, Recent).log = -1
        call.recent = 0


def log(call: View, pass_: View, pointers: Word, strides: Word, **fields: Word) -> None:
    """Add one call of a block to the log, if this call keeps one and that has room."""
    code, count = call.address.code, pass_.pointers[0]
    with code.when(call.recent):
        recent = View(call.recent, Recent)
        entry, size = View(recent.address + recent.size, Logged), recent.size + size_of(Logged) + 24 * count
        with code.either(size > call.room) as (full, free):
            with full:
                abandon(call)
            with free:
                recent.size = size
                for name, value in {"pass_": pass_.address, **fields}.items():
                    setattr(entry, name, value)
                with code.each(pass_.pointers, Pointer) as (at, pointer):
                    entry.end[at] = pointers[at] - call.bases[pointer.cursor]
                code.copy(entry.end + 8 * count, strides, 16 * count)


def fill_state(state: View, start: Word, rows: Word) -> None:
    """Start a state of so many rows at its identity. This writes whole cache lines."""
    identity = splat(start.code.builder, state.identity.value, 8)
    with start.code.range(0, rows * state.itemsize, 64) as offset:
        start.store(identity, offset)


def replay(code: Code, recent: View, plan: View, call: View, pointers: Word) -> None:
    """Call the logged blocks again, on the arrays of this call."""
    start = code.variable(code.buffer(STATE_BYTES_ON_STACK))
    with code.each(plan.states, StateCursors) as (_, state):
        call.bases[state.whole] = call.bases[state.partial] = start
        fill_state(state, start.get(), recent.state_rows)
        start.set(start + (recent.state_rows + 63 & -64) * state.itemsize)
    place = code.variable(recent.address + recent.log)
    with code.repeat(lambda: (place < recent.address + recent.size) & call.failure.equal(0)):
        entry = View(place, Logged)
        pass_ = View(entry.pass_, PassPlan)
        count = pass_.pointers[0]
        with code.range(0, count) as at:
            pointers[at] = call.bases[item(pass_.pointers, Pointer, at).cursor] + entry.end[at]
        context = code.new(Context, layout=entry.layout, data=pass_.data, values=call.values, call=call.address)
        failure = code.call(entry.block, pointers, entry.end + 8 * count, entry.columns, entry.rows, context.address)
        call.failure = failure.select(failure, call.failure)
        place.set(entry.end + 24 * count)
