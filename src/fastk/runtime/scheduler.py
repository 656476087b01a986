"""Splitting a window among threads."""

import math
from dataclasses import dataclass
from enum import StrEnum, auto

from fastk.core.policies import member_of
from fastk.core.scalars import as_index
from fastk.core.status import ValidationError
from fastk.runtime import profile, threads
from fastk.runtime.work import Work
from fastk.window.window import Window

_WINDOWS_PER_THREAD, _MAX_WINDOWS = 4, 4096
# Threads that write to one cache line slow each other down.
_ROW_GRANULE = 64


class Strategy(StrEnum):
    """`STATIC` makes a window for each thread. `DYNAMIC` makes more, and threads take them as they finish."""

    STATIC = auto()
    DYNAMIC = auto()


@dataclass(frozen=True)
class Hints:
    """How to split one run. `threshold` is the most windows of the dynamic strategy; 0 is four a thread."""

    split_dimension: int | None = None
    strategy: Strategy = Strategy.STATIC
    threshold: int = 0

    def __post_init__(self) -> None:
        if self.split_dimension is not None:
            Window()[self.split_dimension]
        if not 0 <= as_index(self.threshold, "threshold") <= _MAX_WINDOWS:
            raise ValidationError(f"threshold is {self.threshold}; use 0 to {_MAX_WINDOWS} windows")
        object.__setattr__(self, "strategy", member_of(Strategy, self.strategy, "strategy"))


def minimum_workload(work: Work, dimension: int, thread_count: int) -> int:
    """The fewest iterations of `dimension` that repay a thread."""
    iterations = work.space.window.num_iterations(dimension)
    share = profile.thread_cost(work.family, thread_count) / max(work.cost, 1e-3)
    return max(math.ceil(iterations * share), 1)


def split(work: Work, hints: Hints) -> tuple[list[Window | None], int]:
    """The windows of one run (`None` is the whole), and how many threads its cost justifies."""
    available = threads.get_num_threads()
    if available == 1 or work.cost < 2 * profile.least_thread_cost():
        return [None], 1
    affordable = max(int(work.cost / profile.thread_cost(work.family, available)), 1)
    wanted = available
    if hints.strategy is Strategy.DYNAMIC:
        wanted = hints.threshold or _WINDOWS_PER_THREAD * available
    whole = work.space.window
    dimension = hints.split_dimension
    if dimension is None:
        dimension = work.space.split_dimension(available)
    length = whole.num_iterations(dimension)
    count = min(wanted, affordable, length)
    if count < 2:
        return [None], min(available, affordable)
    granule = _ROW_GRANULE if dimension == Window.DimX and length >= 8 * _ROW_GRANULE * count else 1
    granules = whole.copy().set(dimension, (0, -(-length // granule)))
    parts = [granules.split_window(dimension, index, count)[dimension] for index in range(count)]
    windows: list[Window | None] = [
        whole.copy().set(dimension, (part.start * granule, min(part.end * granule, length))) for part in parts
    ]
    return windows, min(available, affordable)
