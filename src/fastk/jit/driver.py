"""Native code that runs groups of tasks, alone or as one of several workers."""

import ctypes
from collections.abc import Sequence
from enum import IntEnum

from fastk.core.arrays import Array
from fastk.jit.code import WORD, Code, Word
from fastk.jit.emitter import TargetLowering
from fastk.jit.engine import compiled_once
from fastk.jit.task import MAX_LOOPS, MAX_POINTERS, Task, TaskField, packed_group


class Job(IntEnum):
    """The words that the workers of one phase share."""

    PLAN = 0
    PHASE = 1  # The number of groups, then each one's offset in the plan.
    BASES = 2
    WORKERS = 3
    FAILURE = 4
    NEXT_GROUP = 8  # In a cache line of its own, since workers write it.
    END = 16


def _run_task(code: Code, task: Word, bases: Word) -> Word:
    count, loops = task[TaskField.POINTERS], task[TaskField.LOOPS]
    operands = task + 8 * TaskField.END
    offsets, extents = operands + 8 * count, operands + 16 * count
    strides = extents + 8 * loops
    pointers, counters = code.buffer(8 * MAX_POINTERS), code.buffer(8 * MAX_LOOPS)
    with code.range(0, count) as index:
        pointers[index] = bases[operands[index]] + offsets[index]
    with code.range(2, loops) as loop:
        counters[loop] = 0
    failure, carry = code.variable(0), code.variable(0)
    with code.repeat(lambda: (failure | carry).equal(0)):
        parameters = strides + 8 * loops * count
        failure.set(code.call(task[TaskField.BLOCK], pointers, strides, extents[0], extents[1], parameters))
        level = code.variable(2)
        carry.set(1)
        with code.repeat(lambda: carry & (level < loops)):
            carry.set((counters[level] + 1).equal(extents[level]))
            moved = carry.select(-counters[level], 1)
            counters[level] += moved
            with code.range(0, count) as index:
                pointers[index] += moved * strides[level * count + index]
            level.set(level + 1)
    return failure


@compiled_once
def group_runner() -> int:
    """`failure = run(group, bases)`, in IEEE's float mode whatever the thread's own is."""
    code = Code("run_group", 2)
    group, bases = code.arguments
    target = TargetLowering(code, 1, group)
    mode = target.swap_float_mode(None)
    task, failure = code.variable(group), code.variable(0)
    with code.repeat(lambda: task[TaskField.BLOCK].not_equal(0) & failure.equal(0)):
        failure.set(_run_task(code, task.get(), bases))
        task.set(task + task[TaskField.SIZE])
    target.finish_streaming()
    target.swap_float_mode(mode)
    code.leave(failure)
    return code.compile()


@compiled_once
def worker() -> int:
    """`work(job, id)` runs group `id`, and then those that no worker has claimed yet."""
    runner = group_runner()
    code = Code("worker", 2)
    job, first = code.arguments
    phase, group = job[Job.PHASE], code.variable(first)
    with code.repeat(lambda: group < phase[0]):
        failure = code.call(runner, job[Job.PLAN] + phase[group + 1], job[Job.BASES])
        with code.when(failure):
            job[Job.FAILURE] = failure
        code.leave_if(failure | (phase[0] <= job[Job.WORKERS]), 0)
        counter = code.builder.inttoptr((job + 8 * Job.NEXT_GROUP).value, WORD.as_pointer())
        group.set(Word(code, code.builder.atomic_rmw("add", counter, WORD(1), "monotonic")) + job[Job.WORKERS])
    code.leave(0)
    return code.compile()


_RUNNER = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)


def run_unchecked(tasks: Sequence[Task], arrays: Sequence[Array]) -> int:
    """Run tasks on arrays that the caller made for them, and return the failure."""
    group = packed_group(tasks, [(0, array.ctypes.data) for array in arrays])
    return int(_RUNNER(group_runner())(group, bytes(8)))
