"""Running one pass over a space: order its loops, find the layout of the innermost two, and repeat its loop."""

from fastk.core.thresholds import FITTED
from fastk.jit.codegen.code import Code, MutableWord, View, Word, WordLike, routine
from fastk.jit.native.call_records import Call
from fastk.jit.native.layout_keys import LayoutKey
from fastk.jit.native.layout_records import NO_LIMIT, Context
from fastk.jit.native.plan_records import Loops, PassPlan
from fastk.jit.native.space import Space, block_size


class _Walk:
    """The `box` has just this pass's pointers, and its loops in the order in which they run."""

    def __init__(self, code: Code, call: Word, pass_: Word, space: Word) -> None:
        self.code, self.call, self.pass_, self.whole = code, View(call, Call), View(pass_, PassPlan), Space(space)
        self.count = self.pass_.pointers.count
        self.box = Space.with_room(code, self.whole.count + 3, self.count)
        self.steps, self.counters = code.words(3 * self.count), code.words(self.whole.count + 3)

    def size(self, pointer: WordLike) -> Word:
        return self.pass_.pointers[pointer].itemsize

    def distance(self, loop: View) -> Word:
        return abs(loop.strides[self.pass_.leader])

    def fill_box(self) -> None:
        """Fill the box with the pass's pointers and its loops of several iterations, sorted by the leader's stride."""
        code, box, whole, pass_ = self.code, self.box, self.whole, self.pass_
        leader = pass_.pointers[pass_.leader].cursor
        with code.each(pass_.pointers) as (at, pointer):
            box.addresses[at] = whole.addresses[pointer.cursor]
        with whole.loops() as (_, given):
            extent = (given.is_reduced * pass_.row_length).select(pass_.row_length, given.extent)
            code.leave_if(extent.equal(0), 0)
            with code.when(extent > 1):
                place, stride = code.variable(box.count), given.strides[leader]
                box.append(0)
                with code.repeat(lambda: (place > 0) & (self.distance(box.loop((place - 1).max(0))) > abs(stride))):
                    box.move(box.loop(place), box.loop(place - 1))
                    place.set(place - 1)
                loop, stores = box.loop(place), pass_.loops.equal(Loops.ANY)
                is_reduced = given.is_reduced & stores.equal(0)
                # A fold's states must ascend along its kept loops, or it could not take them as vectors.
                reverses = pass_.may_reverse & (stride < 0) & (stores | is_reduced)
                loop.extent, loop.is_reduced, loop.blocks = extent, is_reduced, 0
                with code.each(pass_.pointers) as (at, pointer):
                    loop.strides[at] = given.strides[pointer.cursor]
                with code.when(reverses):
                    box.narrow(loop, extent - 1, extent, -1)
        box.merge()

    def add_unit_loop(self, is_reduced: WordLike, *, is_dense: bool) -> Word:
        """The index of a new loop of one iteration."""
        loop = self.box.append(1, is_reduced)
        with self.code.range(0, self.count) as at:
            loop.strides[at] = self.size(at) if is_dense else 0
        return self.box.count - 1

    def choose_for_store(self, x: MutableWord, y: MutableWord) -> None:
        """`x` is the innermost loop, and `y` usually the next.

        But a transposed operand is read fastest along its own nearest loop, and a small box gains from the longest.
        """
        code, box = self.code, self.box
        with code.when(box.count.equal(0)):
            self.add_unit_loop(0, is_dense=True)
        with code.when(box.count.equal(1)):
            self.add_unit_loop(0, is_dense=False)
        x.set(0)
        y.set(1)
        with code.when(box.count > 2):
            row, transposed = box.loop(0), code.variable(-1)
            with code.range(0, self.count) as at:
                is_far = abs(row.strides[at]) > FITTED.longest_near_step * self.size(at)
                transposed.set(((transposed < 0) & is_far).select(at, transposed))

            def badness(loop: View) -> Word:
                stride = abs(loop.strides[transposed.max(0)])
                return (transposed < 0).select(-loop.extent, stride.select(stride, NO_LIMIT))

            is_small = row.extent * box.loop(1).extent < FITTED.small_box
            with code.when((transposed >= 0) | is_small), box.loops(2) as (index, loop):
                y.set((badness(loop) < badness(box.loop(y))).select(index, y))

    def nearest_of_each_kind(self) -> tuple[Word, Word]:
        """The reduced loop and the kept one that a fold would take, or -1 for none."""
        code, box = self.code, self.box
        reduced, kept = code.variable(-1), code.variable(-1)
        with box.loops() as (index, loop):
            current = box.loop(reduced.max(0)).extent
            replaces_short = (current < FITTED.shortest_folded_row) & (loop.extent > current) & (kept < 0)
            reduced.set((loop.is_reduced & ((reduced < 0) | replaces_short)).select(index, reduced))
            # Across rows, the states have to lie side by side.
            suits = loop.strides[self.count - 1].equal(self.size(self.count - 1)) | self.pass_.loops.equal(Loops.ALONG)
            kept.set(((kept < 0) & loop.is_reduced.equal(0) & suits).select(index, kept))
        return reduced.get(), kept.get()

    def is_faster_along(self, reduced: Word, kept: Word) -> Word:
        """Whether vectors should lie along the reduced loop, instead of having a lane for each result."""
        box = self.box
        length, results = ((at < 0).select(1, box.loop(at.max(0)).extent) for at in (reduced, kept))
        rows_are_same = (self.distance(box.loop(kept.max(0))) | self.pass_.unpacks).equal(0)
        is_innermost = (reduced >= 0) & ((reduced < kept) | rows_are_same)
        is_long = (length >= FITTED.shortest_folded_row) | (length > results)
        would_leave_lanes_idle = (results < FITTED.fewest_side_by_side) & (length >= 64)
        return (kept < 0) | is_innermost & is_long | would_leave_lanes_idle

    def choose_for_fold(self, x: MutableWord, y: MutableWord, is_along: MutableWord) -> None:
        code, box, kind = self.code, self.box, self.pass_.loops
        reduced, kept = self.nearest_of_each_kind()
        is_along.set(kind.equal(Loops.FOLD).select(self.is_faster_along(reduced, kept), kind.equal(Loops.ALONG)))
        x.set(is_along.select(reduced, kept))
        y.set(is_along.select(kept, reduced))
        with code.when(x < 0):
            x.set(self.add_unit_loop(is_along, is_dense=True))
        with code.when(is_along & kind.equal(Loops.FOLD)):  # Any loop will do, so take the nearest.
            y.set(x.equal(0).select((box.count > 1).select(1, -1), 0))
        with code.when(y < 0):
            y.set(self.add_unit_loop(1 - is_along, is_dense=False))

    def choose_for_dot(self, x: MutableWord, y: MutableWord) -> Word:
        """Each of the three is the longest loop that suits. Returns the number of vectors, whose loop it takes out."""
        code, box = self.code, self.box
        z, unit = code.variable(0), self.add_unit_loop(0, is_dense=False)
        for chosen in x, y, z:
            chosen.set(unit)
        with box.loops() as (index, loop):
            moves_vectors, moves_matrix = code.variable(0), code.variable(0)
            with code.each(self.pass_.pointers) as (at, pointer):
                moves_vectors.set(moves_vectors | pointer.reads_vectors * loop.strides[at])
                moves_matrix.set(moves_matrix | pointer.reads_matrix * loop.strides[at])
            is_kept = loop.is_reduced.equal(0)
            suit = (
                loop.is_reduced,
                is_kept & moves_vectors.equal(0),
                is_kept & moves_matrix.equal(0) & moves_vectors.not_equal(0),
            )
            for chosen, suits in zip((x, y, z), suit, strict=True):
                chosen.set((suits & (loop.extent > box.loop(chosen).extent)).select(index, chosen))
        vectors, loop = box.loop(z).extent, box.loop(z)
        code.copy(self.steps + 16 * self.count, loop.strides, 8 * self.count)
        loop.extent = 1
        return vectors

    def repeat(self, layout: View, columns: Word, rows: Word, vectors: Word) -> None:
        """Run the compiled loop for each iteration of the loops that are left, which count like an odometer."""
        code, box, counters, call = self.code, self.box, self.counters, self.call
        context = code.new(Context, layout=layout.address, data=self.pass_.data, values=call.values, call=call.address)
        context.vectors = vectors
        compiled, is_done = code.variable(layout.loop), code.variable(0)
        with code.when(layout.buffering):
            compiled.set(layout.buffering.routine)
        with code.range(0, box.count) as index:
            counters[index] = 0
        with code.repeat(lambda: is_done.equal(0)):
            failure = code.call(compiled, box.addresses, self.steps, columns, rows, context.address)
            with code.when(failure):
                call.failure = failure
                code.leave(0)
            level = code.variable(0)
            is_done.set(1)
            with code.repeat(lambda: is_done & (level < box.count)):
                loop = box.loop(level)
                with code.when(loop.extent > 1):
                    is_done.set((counters[level] + 1).equal(loop.extent))
                    moved = is_done.select(-counters[level], 1)
                    counters[level] += moved
                    with code.range(0, self.count) as at:
                        box.addresses[at] += moved * loop.strides[at]
                level.set(level + 1)


@routine
def walk(code: Code, call: Word, pass_: Word, space: Word) -> int:
    """Run a pass over a space without `ScaleBlocks`. A failure is noted in the call."""
    self, (x, y, is_along) = _Walk(code, call, pass_, space), [code.variable(0) for _ in range(3)]
    vectors = code.variable(1)
    self.fill_box()
    with code.either(self.pass_.loops.equal(Loops.ANY)) as (storing, folding):
        with storing:
            self.choose_for_store(x, y)
        with folding, code.either(self.pass_.loops.equal(Loops.DOT)) as (multiplying, other):
            with multiplying:
                vectors.set(self.choose_for_dot(x, y))
                is_along.set(vectors.equal(1))
            with other:
                self.choose_for_fold(x, y, is_along)
    inner, outer = self.box.loop(x), self.box.loop(y)
    columns, rows = inner.extent, outer.extent
    inner.extent = outer.extent = 1
    with code.range(0, self.count) as at:
        self.steps[at], self.steps[self.count + at] = inner.strides[at], outer.strides[at]
    key = LayoutKey(self.call, self.pass_, self.steps, (columns, rows, self.box.size()), is_along)
    self.repeat(key.layout(), columns, rows, vectors)
    return 0


@routine
def walk_blocks(code: Code, call: Word, pass_: Word, address: Word) -> int:
    """`walk` for any space. A loop along blocks becomes one inside a block and one from period to period."""
    space, index = Space(address), code.variable(-1)
    with space.loops() as (at, loop):
        is_walked = (loop.is_reduced * View(pass_, PassPlan).row_length).equal(0)
        index.set((loop.blocks.address.not_equal(0) & is_walked).select(at, index))
    with code.when(index < 0):
        code.leave(code.call(walk(), call, pass_, address))
    loop, box = space.loop(index), Space.with_room(code, space.count + 1, space.cursors)
    blocks, start = loop.blocks, code.variable(0)

    def run(start: Word, length: Word, repeats: WordLike) -> None:
        box.assign(space)
        inner, outer = box.loop(index), box.append(repeats, loop.is_reduced)
        box.narrow(inner, start, length)
        with code.range(0, space.cursors) as cursor:
            size, stride = block_size(loop, cursor), loop.strides[cursor]
            outer.strides[cursor] = stride * size.select(blocks.period * loop.step // size.max(1), blocks.period)
            with code.when(size.equal(blocks.largest)):
                box.addresses[cursor] += inner.first // size * stride
                inner.strides[cursor] = 0
        inner.blocks = blocks.smaller
        code.recurse(call, pass_, box.address)

    # Each turn takes the iterations up to the end of one of the largest blocks, in every period.
    period = blocks.period.min(loop.extent)
    with code.repeat(lambda: start < period):
        left = blocks.largest - (loop.first + start * loop.step) % blocks.largest
        length = left.divided_up(loop.step).min(period - start)
        repeats = (loop.extent - start - length) // period + 1
        run(start.get(), length, repeats)
        with code.when(start + repeats * period < loop.extent):
            run(start + repeats * period, loop.extent - start - repeats * period, 1)
        start.set(start + length)
    return 0
