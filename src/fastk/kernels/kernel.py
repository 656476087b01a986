"""`Kernel`: Arm Compute's contract between a kernel and the scheduler, for fastk's kernels and for users' own."""

import itertools
from collections.abc import Callable
from typing import Any

from fastk.core.scalars import as_index
from fastk.core.status import Status, ValidationError
from fastk.core.tensor_pack import TensorPack, ThreadInfo
from fastk.runtime import threads
from fastk.runtime.scheduler import Hints
from fastk.system.cpu_info import CPUInfo
from fastk.system.loading import imported
from fastk.window.window import Window


class Kernel:
    """Work that can be done a window at a time, from any number of threads.

    A subclass sets `window` in `configure` and writes `run_op`. `schedule` then splits the window among threads.
    """

    def configure(self, *arguments: Any, **keywords: Any) -> None:
        """Prepare for runs. Here, as in Arm Compute's base class, it takes the window of the whole work."""
        if len(arguments) != 1 or keywords:
            raise ValidationError(f"{self.name()} has no configure of its own; write one that sets self.window")
        self.window = arguments[0]

    @classmethod
    def validate(cls, *arguments: Any, **keywords: Any) -> Status:
        """Whether `configure` would accept these arguments."""
        try:
            cls().configure(*arguments, **keywords)
        except Exception as error:
            return Status.failure(error)
        return Status()

    def name(self) -> str:
        return type(self).__name__

    @property
    def window(self) -> Window:
        """The whole work."""
        own: Window | None = vars(self).get("window")
        return self._default_window() if own is None else own

    @window.setter
    def window(self, window: Window) -> None:
        if not isinstance(window, Window):
            raise ValidationError(f"window is a {type(window).__name__}; use a Window")
        vars(self)["window"] = window

    def _default_window(self) -> Window:
        raise ValidationError(f"this {self.name()} has no window; call configure, and set self.window there")

    def run_op(self, tensors: TensorPack, window: Window, info: ThreadInfo | None = None) -> None:
        """Write exactly the elements of `window`, on this thread."""
        raise ValidationError(f"{self.name()} has no run_op; write run_op(self, tensors, window, info)")

    def is_parallelisable(self) -> bool:
        """Override it to return `False`, and the window is never split."""
        return True

    def get_split_dimension_hint(self) -> int:
        """The dimension of the window along which threads divide the work. Override it to choose another."""
        extents = [each.num_iterations for each in self.window] or [1]
        return Window.DimY if self.window.num_iterations(Window.DimY) > 1 else extents.index(max(extents))

    def get_mws(self, platform: CPUInfo | None = None, thread_count: int | None = None) -> int:
        """The minimum workload size: the fewest iterations of the split dimension that repay a thread.

        Override it to use more or fewer threads.
        """
        return 1

    def _workload(self) -> int:
        """The fewest iterations for a window, as the hooks have it."""
        if not self.is_parallelisable():
            return 1 << 62
        workload = as_index(self.get_mws(CPUInfo.get(), threads.get_num_threads()), "the result of get_mws")
        return min(max(workload, 1), 1 << 62)

    def run(self, *tensors: Any, out: Any = None) -> Any:
        """`schedule` for the sources and then the result, which is returned."""
        *sources, dst = tensors if tensors and out is None else (*tensors, out)
        self.schedule(TensorPack(*sources, dst=dst))
        return dst

    def schedule(self, tensors: TensorPack, hints: Hints | None = None) -> None:
        """Split the window as `hints` say, or else as the hooks do, and call `run_op` for each part."""
        hints, whole, thread_count = self._checked_hints(tensors, hints), self.window, threads.get_num_threads()
        whole.validate()
        if not whole.num_iterations_total():
            return
        dimension = self.get_split_dimension_hint() if hints.split_dimension is None else hints.split_dimension
        count = max(min(hints.window_count(thread_count), whole.num_iterations(dimension) // self._workload()), 1)
        workers = min(thread_count, count)
        unclaimed = itertools.count(workers)

        def work(number: int) -> None:
            """Each thread starts with the window of its own number, and then takes those that are left."""
            info = ThreadInfo(number, workers, CPUInfo.get())
            while number < count:
                self.run_op(tensors, whole.split_window(dimension, number, count), info)
                number = next(unclaimed)

        _on_threads(work, workers)

    def _checked_hints(self, tensors: TensorPack, hints: Hints | None) -> Hints:
        if not isinstance(tensors, TensorPack) or not isinstance(hints, Hints | None):
            raise self._misuse(tensors, hints, "hints", Hints)
        return hints or Hints()

    def _misuse(self, tensors: object, other: object, name: str, wanted: type) -> ValidationError:
        return ValidationError(
            f"{self.name()} got a {type(tensors).__name__} as tensors and a {type(other).__name__} as {name}; "
            f"use a TensorPack and a {wanted.__name__}"
        )


def _on_threads(work: Callable[[int], None], count: int) -> None:
    """Call `work(0)` here, and the others on Python threads. An exception is raised once all have ended."""
    if count == 1:
        return work(0)

    def alone(number: int) -> None:
        with threads.serial():
            work(number)

    # A pool that outlived the call would have to survive `fork`, and a `schedule` inside `run_op`.
    with imported("concurrent.futures.thread").ThreadPoolExecutor(count - 1, "fastk") as pool:
        others = pool.map(alone, range(1, count))
        alone(0)
        list(others)
