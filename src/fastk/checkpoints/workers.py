"""Working through slabs on several threads, in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from fastk.checkpoints.checkpoint import Checkpoint
from fastk.runtime import threads

Result = TypeVar("Result")

#: More threads would only wait for the disk, and each holds a slab in memory.
_MOST_WORKERS = 8
#: The pages of the sources are given back after this many slabs.
_SLABS_RESIDENT = 8


def results(tasks: Iterable[Callable[[], Result]], sources: Sequence[Checkpoint]) -> Generator[Result, None, None]:
    """Run tasks that each read a slab of the sources, and give their results in order.

    Tasks start in order, so one may wait for an earlier one. Closing the iterator finishes the few that are queued.
    """
    count = min(threads.get_num_threads(), _MOST_WORKERS)
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(count, "fastk-checkpoint") as pool:
        for number, task in enumerate(tasks, 1):
            pending.append(pool.submit(_alone, task))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
            if number % _SLABS_RESIDENT == 0:
                for source in sources:
                    source.release_pages()
        while pending:
            yield pending.popleft().result()


def _alone(task: Callable[[], Result]) -> Result:
    """Run a task without fastk's own threads, since the pool already has one for each core."""
    with threads.serial():
        return task()
