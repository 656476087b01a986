"""The geometry of one call: whether its arrays fit a plan, its merged loops, their overlap and their cost."""

from fastk.core.thresholds import FITTED
from fastk.jit.codegen.code import Code, View, Word, WordLike
from fastk.jit.native import internals as py
from fastk.jit.native import replay
from fastk.jit.native.call_records import RECENT_WINDOW_RANK, Arguments, Mode, Part, Recent, Refusal
from fastk.jit.native.plan_records import Axis, OperandAxis, OperandPlan, Output, Overlap, Plan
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
    """Measures one call, and writes what it finds into `recent`."""

    def __init__(self, code: Code, arguments: Word, plan: Word) -> None:
        self.code, self.arguments, self.plan = code, View(arguments, Arguments), View(plan, Plan)
        self.part, self.arrays = View(self.arguments.part, Part), self.arguments.arrays
        self.recent, cursors = View(code.words(self.plan.recent_bytes >> 3), Recent), self.plan.cursor_count
        # These follow the record, in the order that `Recent` gives.
        self.key = self.recent.end
        self.lows = self.key + 8 * self.plan.key_length
        self.highs, self.extents = self.lows + 8 * cursors, self.lows + 16 * cursors
        self.space = Space(self.extents + 8 * self.plan.axes[0], cursors)
        self.bases, self.starts, self.pointers = map(code.words, (cursors, cursors, self.plan.pointer_count))
        #: It is -1 while the call goes on, and then what it returns, such as a `Refusal`, or 0 for an exception.
        self.outcome = code.variable(-1)

    @property
    def goes_on(self) -> Word:
        return self.outcome < 0

    def stop(self, condition: Word, outcome: WordLike) -> None:
        """End the call with `outcome` if `condition` holds, unless it has ended already."""
        self.outcome.set((condition.not_equal(0) & self.goes_on).select(outcome, self.outcome))

    def array_of(self, operand: View) -> Word:
        return (operand.source < 0).select(operand.constant, self.arrays[operand.source.max(0)])

    def recall(self) -> Word:
        """Write this call's key, and return whether the plan's recent call had the same one."""
        code, part, place = self.code, self.part, self.code.variable(self.key)
        differs = code.variable(replay.recall(self.plan.recent, self.recent) ^ 1)

        def note(word: Word) -> None:
            differs.set(differs | place[0] ^ word)
            place[0] = word
            place.set(place + 8)

        with code.each(self.plan.outputs, Output) as (_, output), code.when(output.dtype):
            self.arrays[3 * output.position] = 0
        with code.each(self.plan.operands, OperandPlan) as (_, operand), code.when(array := self.array_of(operand)):
            shape, strides = array.at(py.SHAPE), array.at(py.STRIDES)
            with code.each(operand.axes, OperandAxis) as (_, own):
                note(shape[own.axis])
                note(strides[own.axis])
        note(part.window_rank)
        with code.range(0, 3 * part.window_rank.min(RECENT_WINDOW_RANK)) as at:
            note(part.end[at])
        return differs.equal(0) & (part.window_rank <= RECENT_WINDOW_RANK) & part.mode.not_equal(Mode.REHEARSE)

    def measure(self) -> None:
        """Each loop takes its extent from the first array along it, and all others must agree."""
        code, space, plan, differs = self.code, self.space, self.plan, self.code.variable(0)
        space.clear()
        with code.each(plan.axes, Axis) as (_, axis):
            loop = space.append(-1, axis.is_reduced, axis.blocks)
            with code.range(0, space.cursors) as cursor:
                loop.end[cursor] = 0
        with code.each(plan.operands, OperandPlan) as (_, operand), code.when(self.array_of(operand)):
            shape, strides = (self.array_of(operand).at(field) for field in (py.SHAPE, py.STRIDES))
            with code.each(operand.axes, OperandAxis) as (_, own):
                extent, wanted = shape[own.axis], code.variable(own.extent)
                with code.when(own.extent < 0):
                    loop = space.loop(own.loop)
                    loop.extent = (loop.extent < 0).select(extent, loop.extent)
                    wanted.set(loop.extent)
                    with code.when(own.block_size > 1):
                        wanted.set(loop.extent.divided_up(own.block_size))
                wrong_stride = own.stride * own.stride.not_equal(strides[own.axis])  # A stride of 0 allows any.
                differs.set(differs | extent ^ wanted | wrong_stride)
        with code.each(plan.axes, Axis) as (index, axis):
            self.extents[index] = space.loop(index).extent
            differs.set(differs | (self.extents[index] < axis.least_extent) | self.extents[index] & axis.multiple - 1)
        code.leave_if(differs, Refusal.MISS)

    def find_bases(self) -> None:
        """Note where each cursor's array starts. An index starts at 0."""
        code = self.code
        with code.each(self.plan.operands, OperandPlan) as (_, operand), code.when(operand.cursor >= 0):
            self.bases[operand.cursor] = 0
            with code.when(array := self.array_of(operand)):
                self.bases[operand.cursor] = array.at(py.DATA)

    def fill_cursors(self) -> None:
        """Set each cursor's strides, and its start and address range as offsets from its base."""
        code, space, may_overlap_itself, traffic = self.code, self.space, self.code.variable(0), self.code.variable(0)
        with code.each(self.plan.operands, OperandPlan) as (_, operand), code.when(operand.cursor >= 0):
            array, cursor, itemsize = self.array_of(operand), operand.cursor, operand.itemsize
            start, low, high = code.variable(0), code.variable(0), code.variable(itemsize)
            with code.either(array) as (in_memory, index):
                with index, code.each(operand.axes, OperandAxis) as (_, own):
                    space.loop(own.loop).end[cursor] = operand.is_count.select(0, high)
                    high.set(high * space.loop(own.loop).extent)
                with in_memory:
                    shape, strides = array.at(py.SHAPE), array.at(py.STRIDES)
                    # The traffic includes the gaps between close elements, but not the repeats of a broadcast.
                    count, pitch = code.variable(1), code.variable(0)
                    with code.each(operand.axes, OperandAxis) as (_, own):
                        extent, stride = shape[own.axis], strides[own.axis]
                        may_overlap_itself.set(
                            may_overlap_itself | operand.is_result & (extent > 1) & (abs(stride) < high - low)
                        )
                        reach = stride * (extent - 1)
                        low.set(low + reach.min(0))
                        high.set(high + reach.max(0))
                        start.set(start + stride * own.start)
                        with code.when(own.loop >= 0):
                            space.loop(own.loop).end[cursor] = stride
                            count.set(count * stride.select(extent, 1))
                            pitch.set(pitch.select(pitch, abs(stride)))
                    traffic.set(traffic + count.min(_MOST_COUNTED) * pitch.min(_CACHE_LINE).max(itemsize))
                    self.lows[cursor], self.highs[cursor] = low, high
            space.addresses[cursor] = operand.is_count.select(high, start)
        self.recent.may_overlap_itself, self.recent.traffic = may_overlap_itself, traffic

    def work_out_geometry(self) -> None:
        """Fill in `recent` for a call that has been measured."""
        code, space, recent = self.code, self.space, self.recent
        self.fill_cursors()
        recent.is_empty, recent.has_work = space.size().equal(0), 1
        with code.each(self.plan.axes, Axis) as (index, axis), code.when(axis.is_skipped):
            space.loop(index).extent = 1
        space.merge()
        with code.when(self.part.window_rank >= 0):
            recent.has_work = self.narrow_to_window(space.kept_count())
        recent.cost, recent.log = self.estimated_cost(space.kept_count()), 0
        recent.size = space.loop(space.count).address - recent.address

    def overlaps(self) -> Word:
        """Whether a result may share memory with another operand, other than by replacing it in place."""
        code, space, found = self.code, self.space, self.code.variable(0)
        with code.each(self.plan.overlaps, Overlap) as (_, pair):
            a, b = pair.first, pair.second
            apart = self.bases[a] - self.bases[b]
            with code.when((apart + self.lows[a] < self.highs[b]) & (self.lows[b] < apart + self.highs[a])):
                # Ranges that meet are harmless only if they are equal, and so are all strides.
                ranges = apart + self.lows[a] ^ self.lows[b] | apart + self.highs[a] ^ self.highs[b]
                differs = code.variable(pair.may_be_same ^ 1 | ranges)
                with space.loops() as (_, loop):
                    differs.set(differs | loop.end[a] ^ loop.end[b])
                found.set(found | differs)
        return found.not_equal(0)

    def estimated_cost(self, kept: Word) -> Word:
        """The call's time on one thread, in nanoseconds."""
        code, space, plan = self.code, self.space, self.plan
        elements, size = space.size().min(_MOST_COUNTED), self.recent.traffic
        per_byte = [in_cost_units(each) for each in (FITTED.ns_per_byte, FITTED.ns_per_byte_past_l2)]
        memory = size * (size <= CPUInfo.get().l2_cache_size).select(*per_byte)
        cost = code.variable(memory.max(elements * plan.element_cost) >> 10)
        with code.when(space.count > 1):
            first = space.loop(0)
            length = first.extent.max(space.loop(kept.min(space.count - 1)).extent * (kept < space.count))
            row = (length > FITTED.longest_flat_row).select(length, _JOINED_ROW)
            cost.set(cost + FITTED.ns_per_row * elements // row)
            # An elementwise operand that jumps a cache line with each element is transposed through a buffer.
            with (
                code.each(plan.operands, OperandPlan) as (_, operand),
                code.when((operand.cursor >= 0) & kept.equal(space.count)),
            ):
                transposed = (abs(first.end[operand.cursor]) > _CACHE_LINE) * operand.itemsize * elements
                cost.set(cost + (transposed * in_cost_units(FITTED.ns_per_transposed_byte) >> 10))
        with code.when(plan.row_cost):
            cost.set(cost + (space.size(0, kept).min(_MOST_COUNTED) * plan.row_cost >> 10))
        return cost.get()

    def narrow_to_window(self, kept: Word) -> Word:
        """Keep only the iterations of the given window, and return whether there are any."""
        code, space, part, iterations = self.code, self.space, self.part, self.code.variable(1)
        with code.range(0, kept.max(part.window_rank)) as index:
            bounds, is_given = part.end + 3 * 8 * index, index < part.window_rank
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
