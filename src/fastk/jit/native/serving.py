"""Serving one call with a plan: measure its arrays, make its results, decide on threads, and run."""

import numpy as np

from fastk.core.quantization import QuantizationInfo
from fastk.core.thresholds import FITTED
from fastk.jit.codegen.code import Code, Items, View, Word, routine, size_of
from fastk.jit.codegen.emitter import TargetLowering
from fastk.jit.native import internals as py
from fastk.jit.native.call_records import MAX_RESULTS, Call, Failure, Job, Mode, Refusal, Rehearsal, ValueWords
from fastk.jit.native.layout_keys import as_bytes
from fastk.jit.native.layout_records import NO_LIMIT, Geometry
from fastk.jit.native.measuring import Measuring
from fastk.jit.native.plan_records import USAGE_ENTRIES, Usage
from fastk.jit.native.row_program import lies_across
from fastk.jit.native.workers import launch, split_dimension
from fastk.system.cpu_info import CPUInfo

#: What `serve` returns where it has no Python object to give.
SERVED = -1
#: The fewest elements of a row for threads to share rows that lie across memory.
_SHORTEST_SHARED_ROW = 256


def set_exception(call: View) -> None:
    """For a call that has failed. It needs the GIL."""
    code = call.address.code
    with code.either(call.failure.equal(Failure.PYTHON)) as (in_python, elsewhere):
        with in_python:
            code.api("PyErr_Restore", call.error_type, call.error, call.traceback)
        with elsewhere:
            failure = code.api("PyLong_FromLongLong", call.failure)
            code.api("PyObject_CallOneArg", call.plan.raise_failure, failure)
            code.api("Py_DecRef", failure)


class _Serving(Measuring):
    def __init__(self, code: Code, arguments: Word, plan: Word, detached: Word) -> None:
        super().__init__(code, arguments, plan)
        self.detached, self.has_gil = detached, detached.equal(0)
        self.results, self.made = code.buffer(8 * MAX_RESULTS), code.variable(0)

    def extent_of(self, own: View) -> Word:
        extent = self.code.variable(own.extent)
        with self.code.when(extent < 0):
            extent.set(self.extents[own.loop])
        return extent.get()

    def make_results(self) -> None:
        """Allocate each result that is not given, and take a reference to each."""
        code, shape, strides = self.code, self.code.buffer(8 * 64), self.code.buffer(8 * 64)
        with code.each(self.plan.outputs) as (_, output), code.when(self.goes_on):
            result = code.variable(0)
            with code.either(output.dtype) as (new, given):
                with given:
                    result.set(self.arguments.objects[output.position])
                    code.api("Py_IncRef", result)
                with new:
                    stride = code.variable(output.itemsize)
                    with code.each(output.axes) as (_, own):
                        shape[own.axis], strides[own.axis] = self.extent_of(own), stride
                        stride.set(stride * shape[own.axis].max(1))
                    code.api("Py_IncRef", output.dtype)  # NumPy takes this reference.
                    result.set(
                        code.call(
                            py.NEW_ARRAY,
                            py.address_of(np.ndarray),
                            output.dtype,
                            output.axes.count,
                            shape,
                            strides,
                            0,
                            0,
                            0,
                        )
                    )
                    self.arrays[2 * output.position] = result
            with code.when(result.select(output.wrapper, 0)):
                result.set(self.wrapped(result.get(), output))
            self.stop(result.equal(0), 0)
            self.results[self.made] = result
            self.made.set(self.made + result.not_equal(0))

    def wrapped(self, codes: Word, output: View) -> Word:
        """A new coded tensor, which takes over the reference to `codes`, or 0 for want of memory."""
        code, coding = self.code, self.code.variable(output.coding)
        with code.when(coding.equal(0)):
            coding.set(self.arguments.objects[output.coding_position])
            with code.when(coding.at(py.TYPE).not_equal(py.address_of(QuantizationInfo))):
                coding.set(coding.at(py.CODING))
        tensor = code.api("PyType_GenericAlloc", output.wrapper, 0)
        with code.either(tensor) as (made, failed):
            with made:
                code.api("Py_IncRef", coding)
                (tensor + py.CODING)[0], (tensor + py.CODES)[0] = coding, codes
            with failed:
                code.api("Py_DecRef", codes)
        return tensor

    def note_usage(self, cost: Word) -> None:
        """Add the call's cost to the time that its values have taken, and stop it if they deserve their own plan."""
        digest = self.arguments.digest
        entry = Items(self.plan.usage, Usage)[digest >> 16 & USAGE_ENTRIES - 1]
        spent = entry.digest.equal(digest).select(entry.spent, 0)
        is_hot = spent + self.plan.misses_tables * cost >= FITTED.ns_worth_planning
        entry.digest, entry.spent = digest, is_hot.select(0, spent + cost)
        self.stop(is_hot & self.part.mode.equal(Mode.RUN), Refusal.HOT)

    def ask_for_team(self, call: View, cost: Word) -> None:
        """Python gives the `Team` if a call of this cost may use threads, and updates the plan's settings."""
        code = self.code
        asked = code.api("PyLong_FromLongLong", call.is_rehearsal.select(0, self.part.workload.select(NO_LIMIT, cost)))
        team = code.api("PyObject_CallOneArg", self.plan.get_team, asked)
        code.api("Py_DecRef", asked)
        self.stop(team.equal(0), 0)
        with code.when(team):
            call.team = code.api("PyLong_AsLongLong", team)
            call.threads = self.plan.settings.threads
            code.api("Py_DecRef", team)

    def split(self, job: View, call: View, kept: Word, cost: Word) -> None:
        """Split the job among as many threads as the cost, or the given workload, justifies."""
        code, space, part, settings = self.code, self.space, self.part, self.plan.settings
        self.ask_for_team(call, cost)
        job.loop = (part.dimension < 0).select(split_dimension(space, 0, kept, call.threads), part.dimension)
        with code.when(call.is_rehearsal | call.team):
            length = code.variable(1)
            with code.when(job.loop < kept):
                length.set(space.loop(job.loop).extent)
            affordable = part.workload.select(length // part.workload.max(1), cost // settings.thread_cost).max(1)
            wanted = (part.windows < 0).select(-part.windows * call.threads, part.windows)
            job.windows, available = wanted.min(affordable).min(length).max(1), call.threads.min(affordable)
            # A reduction with few results shares each row among the threads, if it cannot keep them busy otherwise.
            reduces = (self.plan.states.count > 0) & (kept < space.count)
            with code.when(reduces & (space.size(0, kept) <= FITTED.few_results)):
                is_across = lies_across(self.plan, space, kept)
                with code.when((job.windows < available) | is_across & (space.size(kept) >= _SHORTEST_SHARED_ROW)):
                    call.sharers, job.windows = available, 1
            job.workers = job.windows.min(available)

    def flags(self, threads: Word, traffic: Word) -> Word:
        """The `Geometry` of the whole call: how far from the core its operands lie, and whether results stream."""
        plan, cpu, settings = self.plan, CPUInfo.get(), self.plan.settings
        beyond_l2 = traffic > int(FITTED.share_of_l2 * cpu.l2_cache_size) * threads
        near_last_level = traffic > int(FITTED.share_of_last_level * cpu.last_level_cache_size)
        further = near_last_level + (traffic > settings.usable_cache)
        return as_bytes(
            Geometry,
            distance=beyond_l2 * (1 + further),
            streams=plan.may_stream & (traffic >= settings.streaming_bytes),
            is_frozen=plan.is_frozen,
        )

    def run(self, job: View, call: View, cost: Word, traffic: Word) -> None:
        code, plan, threads = self.code, self.plan, job.workers.max(call.sharers)
        call.flags = self.flags(threads, traffic)
        target, thread = TargetLowering(code, 1, cost), code.variable(0)
        with target.in_ieee_mode():
            with code.each(plan.fractions) as (_, number):
                words = self.arguments.values + number.position * size_of(ValueWords)
                code.call(plan.find_fraction, words, number.is_single)
            with code.when(self.has_gil & threads.equal(1) & (cost >= FITTED.ns_worth_releasing_gil)):
                thread.set(code.api("PyEval_SaveThread"))
            launch(job)
            with code.when(call.flags):
                target.finish_streaming()
        with code.when(thread):
            code.api("PyEval_RestoreThread", thread)
        with code.when(call.failure):
            self.outcome.set(0)
            with code.either(self.has_gil) as (now, later):
                with now:
                    set_exception(call)
                with later:
                    code.copy(self.detached, call.address, size_of(Call))

    def rehearsal(self, job: View, call: View, kept: Word, cost: Word) -> tuple[Word, Word]:
        """Write a `Rehearsal`, and return its address and size. The run that follows stays on this thread."""
        code, size = self.code, size_of(Rehearsal) + 8 * kept
        report = View(code.words(size // 8), Rehearsal)
        report.cost, report.dimension, report.workers = cost, job.loop, job.workers.max(call.sharers)
        with self.space.loops(0, kept) as (index, loop):
            report.extents[index] = loop.extent
        job.workers = call.sharers = 1
        return report.address, size

    def returned(self) -> Word:
        """The one result or a tuple of them. If the call was stopped, this drops them and gives its outcome."""
        code, together = self.code, self.code.variable(0)
        code.leave_if(self.detached, self.outcome)
        code.leave_if(self.goes_on & self.made.equal(1), self.results[0])
        with code.when(self.goes_on):
            together.set(code.api("PyTuple_New", self.made))
            self.outcome.set(together)
        with code.range(0, self.made) as index, code.either(together) as (keep, drop):
            with keep:
                (together + py.TUPLE_ITEMS)[index] = self.results[index]
            with drop:
                code.api("Py_DecRef", self.results[index])
        return self.outcome.get()


@routine
def serve(code: Code, arguments: Word, plan: Word, detached: Word) -> Word:
    """The call's result, a `Refusal` with nothing written, or 0 with an exception set.

    A caller without the GIL supplies all results, and passes as `detached` a buffer that receives a failed `Call`.
    Its work stays on its thread, and success returns `SERVED`.
    """
    self = _Serving(code, arguments, plan, detached)
    part = self.part
    self.measure()
    code.leave_if(part.mode.equal(Mode.FIND), SERVED)
    with code.when(self.has_gil):
        self.make_results()
    with code.when(self.goes_on):
        may_overlap_itself, traffic = self.fill_cursors()
        is_empty, has_work = self.space.size().equal(0), self.merge_loops()
        with code.when(part.mode.equal(Mode.RUN) & is_empty.equal(0)):
            self.stop(may_overlap_itself | self.overlaps(), Refusal.OVERLAP)
        kept, is_rehearsal = self.space.kept_count(), part.mode.equal(Mode.REHEARSE)
        cost = self.estimated_cost(kept, traffic)
        with code.when(self.plan.usage * self.has_gil * (cost >= FITTED.ns_worth_a_pause)):
            self.note_usage(cost)
        shared = {"plan": plan, "values": self.arguments.values, "sizes": self.sizes}
        call = code.new(Call, **shared, is_rehearsal=is_rehearsal, threads=1, sharers=1)
        job = code.new(Job, call=call.address, run=self.plan.run, space=self.space.address, windows=1, workers=1)
        settings = self.plan.settings
        may_pay = (cost >= settings.ask_from) | part.workload.not_equal(0) | is_rehearsal
        # Only Python can read the profile, which a call of this size needs.
        self.stop(detached * (may_pay & settings.thread_cost.equal(NO_LIMIT)), Refusal.HOT)
        with code.when(self.goes_on & (part.window_rank < 0) & may_pay & self.has_gil):
            self.split(job, call, kept, cost)
        report, size = code.variable(0), code.variable(0)
        with code.when(is_rehearsal):
            address, length = self.rehearsal(job, call, kept, cost)
            report.set(address)
            size.set(length)
        with code.when(self.goes_on & has_work):
            self.run(job, call, cost, traffic)
        with code.when(self.goes_on & is_rehearsal):
            self.outcome.set(code.api("PyBytes_FromStringAndSize", report, size))
    return self.returned()
