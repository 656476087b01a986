"""Running one pass over a space: order its loops, find the layout of the innermost two, and repeat the block."""

from fastk.core.thresholds import FITTED
from fastk.jit import replay
from fastk.jit.call_records import Call
from fastk.jit.callbacks import call_python
from fastk.jit.code import Code, MutableWord, View, Word, WordLike, item, routine
from fastk.jit.layout_records import FAR, Context, Geometry, Layout, PointerKey, Staging
from fastk.jit.plan_records import LAYOUT_BUCKETS, Loops, Pair, PassPlan, ScaleBlocks
from fastk.jit.space import Space, block_size

NO_LIMIT = 1 << 62


def as_bytes(record: type[Geometry | PointerKey], **fields: Word) -> Word:
    """A word with a byte for each of these fields."""
    first, *others = [(value & 255) << 8 * record._fields.index(name) for name, value in fields.items()]
    return sum(others, first)


class _Walk:
    def __init__(self, code: Code, call: Word, pass_: Word, space: Word) -> None:
        self.code, self.call, self.pass_, self.whole = code, View(call, Call), View(pass_, PassPlan), Space(space)
        self.count = self.pass_.pointers[0]
        self.box = Space.with_room(code, self.whole.count + 2, self.count)
        self.steps, self.counters = code.words(2 * self.count), code.words(self.whole.count + 2)
        self.key = code.words(3 + self.count)

    def size(self, pointer: WordLike) -> Word:
        return item(self.pass_.pointers, Pair, pointer).second

    def distance(self, loop: View) -> Word:
        return abs(loop.end[self.pass_.leader])

    def fill_box(self) -> None:
        """Fill the box with the pass's pointers and its loops of several iterations, sorted by the leader's stride."""
        code, box, whole, pass_ = self.code, self.box, self.whole, self.pass_
        leader = item(pass_.pointers, Pair, pass_.leader).first
        with code.each(pass_.pointers, Pair) as (at, pointer):
            box.addresses[at] = whole.addresses[pointer.first]
        with whole.loops() as (_, given):
            extent = (given.is_reduced * pass_.row_length).select(pass_.row_length, given.extent)
            code.leave_if(extent.equal(0), 0)
            with code.when(extent > 1):
                place, stride = code.variable(box.count), given.end[leader]
                box.append(0)
                with code.repeat(lambda: (place > 0) & (self.distance(box.loop((place - 1).max(0))) > abs(stride))):
                    box.move(box.loop(place), box.loop(place - 1))
                    place.set(place - 1)
                loop, stores = box.loop(place), pass_.loops.equal(Loops.ANY)
                is_reduced = given.is_reduced & stores.equal(0)
                # A fold's states must ascend along its kept loops, or it could not take them as vectors.
                reverses = pass_.may_reverse & (stride < 0) & (stores | is_reduced)
                loop.extent, loop.is_reduced, loop.blocks = extent, is_reduced, 0
                with code.each(pass_.pointers, Pair) as (at, pointer):
                    loop.end[at] = given.end[pointer.first]
                with code.when(reverses):
                    box.narrow(loop, extent - 1, extent, -1)
        box.merge()

    def add_unit_loop(self, is_reduced: WordLike, *, is_dense: bool) -> Word:
        """The index of a new loop of one iteration."""
        loop = self.box.append(1, is_reduced)
        with self.code.range(0, self.count) as at:
            loop.end[at] = self.size(at) if is_dense else 0
        return self.box.count - 1

    def choose_for_store(self, x: MutableWord, y: MutableWord) -> None:
        """`x` is the innermost loop. `y` is the next, a transposed operand's own, or for a small block the longest."""
        code, box = self.code, self.box
        with code.when(box.count.equal(0)):
            self.add_unit_loop(0, is_dense=True)
        with code.when(box.count.equal(1)):
            self.add_unit_loop(0, is_dense=False)
        x.set(0)
        y.set(1)
        with code.when(box.count > 2):
            row, far = box.loop(0), code.variable(-1)
            with code.range(0, self.count) as at:
                far.set(((far < 0) & (abs(row.end[at]) > FITTED.longest_near_step * self.size(at))).select(at, far))

            def badness(loop: View) -> Word:
                stride = abs(loop.end[far.max(0)])
                return (far < 0).select(-loop.extent, stride.select(stride, NO_LIMIT))

            is_small = row.extent * box.loop(1).extent < FITTED.small_block
            with code.when((far >= 0) | is_small), box.loops(2) as (index, loop):
                y.set((badness(loop) < badness(box.loop(y))).select(index, y))

    def choose_for_fold(self, x: MutableWord, y: MutableWord, is_along: MutableWord) -> None:
        code, box, kind, shortest = self.code, self.box, self.pass_.loops, FITTED.shortest_folded_row
        reduced, kept = code.variable(-1), code.variable(-1)
        with box.loops() as (index, loop):
            current = box.loop(reduced.max(0)).extent
            is_better = (reduced < 0) | (current < shortest) & (loop.extent > current) & (kept < 0)
            reduced.set((loop.is_reduced & is_better).select(index, reduced))
            # Across rows, the states have to lie side by side.
            suits = loop.end[self.count - 1].equal(self.size(self.count - 1)) | kind.equal(Loops.ALONG)
            kept.set(((kept < 0) & loop.is_reduced.equal(0) & suits).select(index, kept))
        length, results = ((at < 0).select(1, box.loop(at.max(0)).extent) for at in (reduced, kept))
        is_repeated = (self.distance(box.loop(kept.max(0))) | self.pass_.unpacks).equal(0)
        is_innermost = (kept < 0) | (reduced >= 0) & ((reduced < kept) | is_repeated)
        is_long = (length >= shortest) | (length > results)
        # Across rows, a handful of results would leave most lanes idle.
        prefers = is_innermost & is_long | (results < FITTED.fewest_side_by_side) & (length >= 64) | (kept < 0)
        is_along.set(kind.equal(Loops.FOLD).select(prefers, kind.equal(Loops.ALONG)))
        x.set(is_along.select(reduced, kept))
        y.set(is_along.select(kept, reduced))
        with code.when(x < 0):
            x.set(self.add_unit_loop(is_along, is_dense=True))
        with code.when(is_along & kind.equal(Loops.FOLD)):  # Any loop will do, so take the nearest.
            y.set(x.equal(0).select((box.count > 1).select(1, -1), 0))
        with code.when(y < 0):
            y.set(self.add_unit_loop(1 - is_along, is_dense=False))

    def fill_key(self, columns: Word, rows: Word, is_along: Word) -> Word:
        """Fill the key with all that a layout may depend on, and return its hash."""
        code, key, (few, many, most) = self.code, self.key, FITTED.row_classes
        row_class = (self.box.size() * rows >= few) + (rows >= many) + (rows >= most)
        is_exact = (columns <= FITTED.longest_flat_row) | (columns <= FITTED.longest_spread_row) & (rows >= most)
        power = code.variable(1) << columns.bit_length() - 1
        is_exact |= power.equal(columns)
        # Where there are few rows or long ones, their length does not matter.
        matters = row_class.not_equal(0) & (columns <= FITTED.longest_repeated_row)
        matters |= self.pass_.loops.equal(Loops.ALONG)
        key[1] = matters.select(is_exact.select(columns, power + 1), 1)
        key[2] = matters.select(is_exact.select(columns, 2 * power - 1), NO_LIMIT)
        digest, has_far = code.variable(key[2]), code.variable(0)
        with code.range(0, self.count) as at:
            x, y, size = self.steps[at], self.steps[self.count + at], self.size(at)
            near_x = self.in_elements(x, size, FITTED.longest_near_step)
            y_limit = (matters & is_exact & (rows >= many)).select((2 * columns).max(4).min(FAR - 1), 1)
            row_bytes = abs(x) * columns
            key[3 + at] = as_bytes(
                PointerKey,
                x=near_x,
                y=self.in_elements(y, size, y_limit),
                runs_on=matters & y.equal(x * columns),
                has_gaps=(self.call.flags & 255).not_equal(0) & (10 * row_bytes < 7 * abs(y)) & (row_bytes < 16 << 10),
            )
            digest.set(digest * 31 + key[3 + at])
            has_far.set(has_far | near_x.equal(FAR))
        key[0] = self.call.flags + as_bytes(
            Geometry,
            is_along=is_along,
            row_class=row_class,
            has_whole_vectors=matters & (columns & self.pass_.lane_count - 1).equal(0),
            size_class=has_far * (columns * rows >> 16).bit_length().min(5),
        )
        return (digest + key[0]) * 0x2545F4914F6CDD1D

    def in_elements(self, stride: Word, size: Word, limit: WordLike) -> Word:
        steps = self.code.variable(stride.equal(size))
        with self.code.when(stride.not_equal(size) & stride.not_equal(0)):  # Most need no division.
            steps.set(FAR)
            with self.code.when(abs(stride) <= size * limit):
                steps.set((stride % size).select(FAR, stride // size))
        return steps.get()

    def layout(self, digest: Word) -> View:
        code, length = self.code, 3 + self.count
        bucket = self.pass_.layouts + 8 * (digest >> 32 & LAYOUT_BUCKETS - 1)
        found, candidate = code.variable(0), code.variable(self.call.is_rehearsal.select(0, bucket[0]))
        with code.repeat(lambda: candidate.not_equal(0) & found.equal(0)):
            known, differs = View(candidate, Layout), code.variable(0)
            with code.range(0, length) as at:
                differs.set(differs | known.key[at + 1] ^ self.key[at])
            found.set(differs.select(0, candidate))
            candidate.set(known.next)
        with code.when(found.equal(0)):
            request = code.words(2 + length)
            request[0], request[1] = bucket, self.call.is_rehearsal
            code.copy(request + 16, self.key, 8 * length)
            found.set(code.call(call_python(), self.call.address, self.pass_.choose_layout, request, 8 * (2 + length)))
            code.leave_if(found.equal(0) | self.call.is_rehearsal, 0)
        return View(found, Layout)

    def repeat(self, layout: View, columns: Word, rows: Word) -> None:
        """Run the block for each iteration of the loops that are left, which count like an odometer."""
        code, box, counters, call = self.code, self.box, self.counters, self.call
        context = code.new(Context, layout=layout.address, data=self.pass_.data, values=call.values, call=call.address)
        block, is_done = code.variable(layout.block), code.variable(0)
        with code.when(layout.staging):
            block.set(View(layout.staging, Staging).routine)
        with code.range(0, box.count) as index:
            counters[index] = 0
        with code.repeat(lambda: is_done.equal(0)):
            shape = {"columns": columns, "rows": rows}
            replay.log(call, self.pass_, box.addresses, self.steps, block=block, layout=layout.address, **shape)
            failure = code.call(block, box.addresses, self.steps, columns, rows, context.address)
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
                        box.addresses[at] += moved * loop.end[at]
                level.set(level + 1)


@routine
def walk(code: Code, call: Word, pass_: Word, space: Word) -> int:
    """Run a pass over a space without `ScaleBlocks`. A failure is noted in the call."""
    self, (x, y, is_along) = _Walk(code, call, pass_, space), [code.variable(0) for _ in range(3)]
    self.fill_box()
    with code.either(self.pass_.loops.equal(Loops.ANY)) as (storing, folding):
        with storing:
            self.choose_for_store(x, y)
        with folding:
            self.choose_for_fold(x, y, is_along)
    inner, outer = self.box.loop(x), self.box.loop(y)
    columns, rows = inner.extent, outer.extent
    inner.extent = outer.extent = 1
    with code.range(0, self.count) as at:
        self.steps[at], self.steps[self.count + at] = inner.end[at], outer.end[at]
    self.repeat(self.layout(self.fill_key(columns, rows, is_along)), columns, rows)
    return 0


@routine
def walk_blocks(code: Code, call: Word, pass_: Word, address: Word) -> int:
    """`walk` for any space. A loop along blocks becomes one inside a block and one from period to period."""
    space, index = Space(address), code.variable(-1)
    with space.loops() as (at, loop):
        is_walked = (loop.is_reduced * View(pass_, PassPlan).row_length).equal(0)
        index.set((loop.blocks.not_equal(0) & is_walked).select(at, index))
    with code.when(index < 0):
        code.leave(code.call(walk(), call, pass_, address))
    loop, box = space.loop(index), Space.with_room(code, space.count + 1, space.cursors)
    blocks, start = View(loop.blocks, ScaleBlocks), code.variable(0)

    def run(start: Word, length: Word, repeats: WordLike) -> None:
        box.assign(space)
        inner, outer = box.loop(index), box.append(repeats, loop.is_reduced)
        box.narrow(inner, start, length)
        with code.range(0, space.cursors) as cursor:
            size, stride = block_size(loop, cursor), loop.end[cursor]
            outer.end[cursor] = stride * size.select(blocks.period * loop.step // size.max(1), blocks.period)
            with code.when(size.equal(blocks.largest)):
                box.addresses[cursor] += inner.first // size * stride
                inner.end[cursor] = 0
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
