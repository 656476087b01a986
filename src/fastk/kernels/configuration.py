"""`Configuration`: a kernel's checked description, and the code that it has ready."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fastk.core.caching import cached_property
from fastk.core.float_mode import in_ieee_mode
from fastk.core.tensor_info import TensorInfo
from fastk.ir.program import Program
from fastk.jit.call_records import Mode, Part, Rehearsal
from fastk.kernels.elementwise import is_per_axis
from fastk.kernels.entry import Entry
from fastk.kernels.operation import Described, Operation
from fastk.kernels.options import Options
from fastk.kernels.runners import AnyShape, ExactShape, readable
from fastk.runtime import threads
from fastk.runtime.arguments import array_at, canonical_option
from fastk.runtime.scheduler import packed
from fastk.runtime.work import Work
from fastk.window.window import Window

if TYPE_CHECKING:
    from fastk.runtime.layout import Note

#: A rehearsal reads and writes no elements.
_NOWHERE = 1 << 12
_READY: set[object] = set()


class Rehearsed(NamedTuple):
    """How the configured tensors would be run."""

    cost: int
    dimension: int
    workers: int
    window: Window
    layouts: list[Note]
    stages: Callable[[], list[tuple[str, str]]]


class Resolved(NamedTuple):
    """What a kernel does with one run's arguments: it gives these sources to this configuration."""

    configuration: Configuration
    sources: Sequence[Any]
    #: Which of the arguments the first sources are.
    places: Sequence[int]
    #: Some of the others, by their places after those, and how each is computed from the arguments.
    derived: Sequence[tuple[int, Callable[[Sequence[Any]], Any]]] = ()
    #: Tells whether other arrays would still be treated alike. `None` if that may depend on their shapes.
    still_holds: Callable[[], bool] | None = lambda: True


class Configuration:
    """Immutable, so kernels share it, and a run that has begun is safe from a new `configure`."""

    def __init__(
        self, operation: Operation, sources: Sequence[Described], dsts: Sequence[TensorInfo | None], options: Options
    ) -> None:
        self.operation, self.sources, self.options = operation, sources, options
        self.work: Work = in_ieee_mode(operation.describe)(sources, dsts, options)
        self.dsts = self.work.results

    @cached_property
    def any_shape(self) -> Entry:
        """Configurations that differ only in their extents share it, and so its plans."""
        return AnyShape.shared(self.operation, self.sources, self.dsts, self.options, self.work.shape)

    @cached_property
    def exact_shape(self) -> Entry:
        return ExactShape(
            self.operation, self.sources, self.dsts, self.options, self.work.shape, window=self.rehearsal().window
        )

    def _stand_ins(self) -> list[Any]:
        return [
            array_at(_NOWHERE, each.shape, each.byte_strides, each.data_type.dtype)
            if isinstance(each, TensorInfo)
            else canonical_option(readable(each))
            for each in (*self.sources, *self.dsts)
        ]

    def rehearsed(self, part: Part) -> Rehearsed:
        """Plan a run, and compile all that it needs, and what runs on other extents and numbers need."""
        arguments, entry = self._stand_ins(), self.any_shape
        for plan in reversed(entry.plan(arguments, [packed(part._replace(mode=Mode.REHEARSE))])):
            for each in plan.layouts:
                each.compile_fallbacks()
            report, layouts = entry.rehearse(plan, arguments, part)
        words = memoryview(report).cast("q").tolist()
        cost, dimension, workers = Rehearsal(*words[: len(Rehearsal._fields)])
        extents = words[len(Rehearsal._fields) :]
        return Rehearsed(
            cost, dimension, workers, Window.covering(extents if all(extents) else [0]), layouts, plan.stages
        )

    def rehearsal(self) -> Rehearsed:
        count = threads.get_num_threads()
        return self._rehearsals.get(count) or self._rehearsals.setdefault(count, self.rehearsed(Part()))

    @cached_property
    def _rehearsals(self) -> dict[int, Rehearsed]:
        return {}

    @cached_property
    def run(self) -> Callable[..., Any]:
        """The native entry, with all code ready that the configured layout needs for any extents and numbers."""
        work, operands = self.work, (*self.work.sources, *self.dsts)
        is_one_row = all(
            (info.shape, info.strides, is_per_axis(info)) == (work.shape, None, False) for info in operands
        )
        # Such work is one dense row, whose code follows from its arithmetic alone.
        key = (
            is_one_row
            and not work.reduced
            and (self.operation, tuple(map(type, self.sources)), Program.of(work.values).structure)
        )
        if key not in _READY:
            self.rehearsal()
            _READY.update([key] if key and work.sources[0].size else [])
        if threads.get_num_threads() > 1:
            threads.parallel_driver()
        return self.any_shape.prepared()
