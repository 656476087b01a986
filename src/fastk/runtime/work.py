"""`Work`: one checked call of a kernel, ready to be split and compiled."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn

from fastk.core.arrays import Array
from fastk.core.tensor_info import TensorInfo
from fastk.jit.task import Phase, Task
from fastk.window.space import Space
from fastk.window.window import Window


class Work(ABC):
    """Making one compiles nothing; asking for its tasks does.

    Tasks number their operands: `sources`, then `results`, then `constants`.
    """

    sources: tuple[TensorInfo, ...]
    results: tuple[TensorInfo, ...]
    #: The loops that `kernel.window` indexes.
    space: Space
    #: The kernel family under which the tuner measures this work.
    family: str
    #: A rough single-thread time in nanoseconds, from which the minimum workload size follows.
    cost: float
    #: Whether a result may be exactly the same memory as a source.
    in_place: bool = False
    #: Whether results may be written past the cache. Fresh memory is in the cache, having just been zeroed.
    may_stream: bool = True
    #: Arrays that the tasks read, looked at after the tasks are made.
    constants: Sequence[Array] = ()
    #: Bytes behind `SCRATCH`, fresh for each run, looked at after the tasks are made.
    scratch_size: int = 0

    @abstractmethod
    def tasks(self, window: Window | None) -> list[Task]:
        """The tasks that write exactly the results of `window`, in order. `None` is the whole window."""

    def phases(self, windows: Sequence[Window | None], threads: int) -> list[Phase]:
        """The whole work, given the scheduler's split of it. A phase ends before the next starts.

        `threads` is how many the cost would justify, even if the window has too few iterations.
        """
        return [[self.tasks(window) for window in windows]]

    @property
    def held(self) -> object:
        """Whatever the tasks point to, looked at after they are made."""
        return self.constants

    @abstractmethod
    def explain(self) -> str:
        """The chosen function, and its assembly where there is any."""

    def raise_failure(self, failure: int) -> NoReturn:
        """Raise the exception behind a block's non-zero return value."""
        raise RuntimeError(f"a kernel failed with status {failure}")


def raise_scalar_failure(held: Sequence[object], failure: int) -> NoReturn:
    """A block that calls scalar functions returns the address of the one that failed."""
    functions: Sequence[Any] = held
    next(each for each in functions if getattr(each, "address", 0) == failure).raise_failure()
    raise AssertionError("raise_failure returned")
