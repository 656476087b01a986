"""The geometry of one call: whether its arrays fit a plan, its merged loops, their overlap and their cost."""

from fastk.core.thresholds import FITTED
from fastk.jit.codegen.code import Code, View, Word, WordLike
from fastk.jit.native import internals as py
from fastk.jit.native.call_records import Arguments, Refusal
from fastk.jit.native.plan_records import ANY_EXTENT, Plan
from fastk.jit.native.routes import array_at, follow, work_out_sizes
from fastk.jit.native.space import Space
from fastk.system.cpu_info import CPUInfo

_CACHE_LINE = 64
#: Counts of elements stop here, so that costs cannot overflow.
_MOST_COUNTED = 1 << 40
#: Short rows are joined, and then cost about as much as rows of this length.
_JOINED_ROW = 128


def in_cost_units(nanoseconds: float) -> int:
    """Native code counts time in 1/1024 ns, and shifts right by 10 to get nanoseconds."""
    return round(nanoseconds * 1024)


class Measuring:
    def __init__(self, code: Code, arguments: Word, plan: Word) -> None:
        self.code, self.arguments, self.plan = code, View(arguments, Arguments), View(plan, Plan)
        self.part, self.arrays, cursors = self.arguments.part, self.arguments.arrays, self.plan.cursor_count
        self.space = Space.with_room(code, self.plan.axes.count, cursors)
        #: The range of each cursor's addresses, and the extent of each of the plan's axes.
        self.lows, self.highs, self.extents = map(code.words, (cursors, cursors, self.plan.axes.count))
        count = code.variable(0)
        with code.when(self.plan.sizes.address):
            count.set(self.plan.sizes.initial.count)
        self.sizes = code.words(count)
        #: It is -1 while the call goes on, and then what it returns, such as a `Refusal`, or 0 for an exception.
        self.outcome = code.variable(-1)

    @property
    def goes_on(self) -> Word:
        return self.outcome < 0

    def stop(self, condition: Word, outcome: WordLike) -> None:
        """End the call with `outcome` if `condition` holds, unless it has ended already."""
        self.outcome.set((condition.not_equal(0) & self.goes_on).select(outcome, self.outcome))

    def array_of(self, operand: View) -> Word:
        array = self.code.variable(operand.constant)
        with self.code.when(operand.position >= 0):
            array.set(array_at(self.arrays, operand.position, operand.part))
        return array.get()

    def measure_routes(self) -> Word:
        """Work out the sizes, which give the loops of routes their extents. The result is not 0 for a misfit."""
        code, differs = self.code, self.code.variable(work_out_sizes(self.plan.sizes, self.arrays, self.sizes))
        with (
            code.each(self.plan.routes) as (_, route),
            code.each(route.axes) as (_, axis),
            code.each(axis.moves) as (_, move),
            code.when(move.length),
        ):
            loop, length = self.space.loop(move.loop), self.sizes[move.length]
            loop.extent = (loop.extent < 0).select(length, loop.extent)
            differs.set(differs | loop.extent ^ length)
        return differs.get()

    def measure(self) -> None:
        """Each loop takes its extent from the first array along it, and all others must agree."""
        code, space, plan, differs = self.code, self.space, self.plan, self.code.variable(0)
        with code.each(plan.outputs) as (_, output), code.when(output.dtype):
            self.arrays[2 * output.position] = 0  # It is yet to be made.
        with code.each(plan.axes) as (_, axis):
            loop = space.append(-1, axis.is_reduced, axis.blocks)
            with code.range(0, space.cursors) as cursor:
                loop.strides[cursor] = 0
        with code.when(plan.sizes.address):
            code.leave_if(self.measure_routes(), Refusal.MISS)
        with code.each(plan.operands) as (_, operand), code.when(array := self.array_of(operand)):
            shape, strides = array.at(py.SHAPE), array.at(py.STRIDES)
            with code.each(operand.axes) as (_, own):
                extent, wanted = (
                    shape[own.axis],
                    code.variable(own.extent.equal(ANY_EXTENT).select(shape[own.axis], own.extent)),
                )
                with code.when(own.extent.equal(-1)):
                    loop = space.loop(own.loop)
                    loop.extent = (loop.extent < 0).select(extent, loop.extent)
                    wanted.set(loop.extent)
                    with code.when(own.block_size > 1):
                        wanted.set(loop.extent.divided_up(own.block_size))
                wrong_stride = own.stride * own.stride.not_equal(strides[own.axis])  # A stride of 0 allows any.
                differs.set(differs | extent ^ wanted | wrong_stride)
        with code.each(plan.axes) as (index, axis):
            self.extents[index] = space.loop(index).extent
            differs.set(differs | (self.extents[index] < axis.least_extent) | self.extents[index] & axis.multiple - 1)
        code.leave_if(differs, Refusal.MISS)

    def fill_cursors(self) -> tuple[Word, Word]:
        """Set each cursor's start, strides and range. An index starts at 0.

        Returns whether a result may overlap itself, and the bytes that pass through the cache.
        """
        code, space, may_overlap_itself, traffic = self.code, self.space, self.code.variable(0), self.code.variable(0)
        with code.each(self.plan.operands) as (_, operand), code.when(operand.cursor >= 0):
            array, cursor, itemsize = self.array_of(operand), operand.cursor, operand.itemsize
            start, low, high = code.variable(0), code.variable(0), code.variable(itemsize)
            with code.either(array) as (in_memory, index):
                with index, code.each(operand.axes) as (_, own):
                    space.loop(own.loop).strides[cursor] = operand.is_count.select(0, high)
                    high.set(high * space.loop(own.loop).extent)
                with in_memory:
                    shape, strides = array.at(py.SHAPE), array.at(py.STRIDES)
                    # The traffic includes the gaps between close elements, but not the repeats of a broadcast.
                    count, pitch = code.variable(1), code.variable(0)
                    with code.each(operand.axes) as (_, own):
                        extent, stride = shape[own.axis], strides[own.axis]
                        may_overlap_itself.set(
                            may_overlap_itself | operand.is_result & (extent > 1) & (abs(stride) < high - low)
                        )
                        reach = stride * (extent - 1)
                        low.set(low + reach.min(0))
                        high.set(high + reach.max(0))
                        start.set(start + stride * own.start)
                        with code.when(own.loop >= 0):
                            space.loop(own.loop).strides[cursor] = stride
                        with code.when((own.loop >= 0) | own.extent.equal(ANY_EXTENT)):
                            count.set(count * stride.select(extent, 1))
                            pitch.set(pitch.select(pitch, abs(stride)))
                    traffic.set(traffic + count.min(_MOST_COUNTED) * pitch.min(_CACHE_LINE).max(itemsize))
                    base = array.at(py.DATA)
                    self.lows[cursor], self.highs[cursor] = base + low, base + high
                    start.set(base + start)
            space.addresses[cursor] = operand.is_count.select(high, start)
        with code.each(self.plan.routes) as (_, route), code.when(route.cursor >= 0):
            follow(route, self.sizes, space)
        return may_overlap_itself.get(), traffic.get()

    def merge_loops(self) -> Word:
        """Merge the loops, narrow them to the call's window, and return whether that has any work."""
        code, space, has_work = self.code, self.space, self.code.variable(1)
        with code.each(self.plan.axes) as (index, axis), code.when(axis.is_skipped):
            space.loop(index).extent = 1
        with code.when(self.plan.tiling.address.equal(0)):  # Tiles go by the position along each axis.
            space.merge()
        with code.when(self.part.window_rank >= 0):
            has_work.set(self.narrow_to_window(space.kept_count()))
        return has_work.get()

    def overlaps(self) -> Word:
        """Whether a result may share memory with another operand, other than by replacing it in place."""
        code, space, found = self.code, self.space, self.code.variable(0)
        with code.each(self.plan.overlaps) as (_, pair):
            a, b = pair.first, pair.second
            with code.when((self.lows[a] < self.highs[b]) & (self.lows[b] < self.highs[a])):
                # Ranges that meet are harmless only if they are equal, and so are all strides.
                ranges = self.lows[a] ^ self.lows[b] | self.highs[a] ^ self.highs[b]
                differs = code.variable(pair.may_be_same ^ 1 | ranges)
                with space.loops() as (_, loop):
                    differs.set(differs | loop.strides[a] ^ loop.strides[b])
                found.set(found | differs)
        return found.not_equal(0)

    def estimated_cost(self, kept: Word, traffic: Word) -> Word:
        """The call's time on one thread, in nanoseconds."""
        code, space, plan = self.code, self.space, self.plan
        elements = space.size().min(_MOST_COUNTED)
        per_byte = [in_cost_units(each) for each in (FITTED.ns_per_byte, FITTED.ns_per_byte_past_l2)]
        memory = traffic * (traffic <= CPUInfo.get().l2_cache_size).select(*per_byte)
        cost = code.variable(memory.max(elements * plan.element_cost) >> 10)
        with code.when(space.count > 1):
            first = space.loop(0)
            length = first.extent.max(space.loop(kept.min(space.count - 1)).extent * (kept < space.count))
            row = (length > FITTED.longest_flat_row).select(length, _JOINED_ROW)
            cost.set(cost + FITTED.ns_per_row * elements // row)
            # An elementwise operand that jumps a cache line with each element is transposed through a buffer.
            with code.each(plan.operands) as (_, operand), code.when((operand.cursor >= 0) & kept.equal(space.count)):
                transposed = (abs(first.strides[operand.cursor]) > _CACHE_LINE) * operand.itemsize * elements
                cost.set(cost + (transposed * in_cost_units(FITTED.ns_per_transposed_byte) >> 10))
        with code.when(plan.row_cost):
            cost.set(cost + (space.size(0, kept).min(_MOST_COUNTED) * plan.row_cost >> 10))
        return cost.get()

    def narrow_to_window(self, kept: Word) -> Word:
        """Keep only the iterations of the given window, and return whether there are any."""
        code, space, part, iterations = self.code, self.space, self.part, self.code.variable(1)
        with code.range(0, kept.max(part.window_rank)) as index:
            bounds, is_given = part.window + 3 * 8 * index, index < part.window_rank
            start, end, step = (code.variable(each) for each in (0, 1, 1))
            with code.when(is_given):
                for at, bound in enumerate((start, end, step)):
                    bound.set(bounds[at])
            iterations.set(iterations & (end > start))
            self.stop((index >= kept) & (end > 1), Refusal.MISS)
            with code.when(index < kept):
                self.stop((end > space.loop(index).extent) & iterations, Refusal.MISS)
                space.narrow(space.loop(index), start, (end - start) // step, step)
        return iterations.get()
