"""`Configuration`: a kernel's checked description, and the code that it has ready."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from fastk.core.caching import cached_property
from fastk.core.tensor_info import TensorInfo
from fastk.ir.program import Program
from fastk.jit.native.call_records import Mode, NumberStep, Part, Rehearsal
from fastk.kernels.elementwise import is_per_axis
from fastk.kernels.entry import Entry
from fastk.kernels.operation import Described, Operation
from fastk.kernels.options import Options
from fastk.kernels.runners import AnyShape, ExactShape, readable
from fastk.runtime import threads
from fastk.runtime.arguments import array_at, canonical_option
from fastk.runtime.scheduler import encoded_part
from fastk.runtime.work import Work
from fastk.system.float_mode import in_ieee_mode
from fastk.window.window import Window

if TYPE_CHECKING:
    from fastk.runtime.layout import Note

#: The address of the arrays in a rehearsal, which reads and writes no elements.
_NOWHERE = 1 << 12
#: The `_dense_row_key` of each configuration whose code has been compiled.
_READY: set[object] = set()


class Rehearsed(NamedTuple):
    """How the configured tensors would be run."""

    cost: int
    dimension: int
    workers: int
    window: Window
    layouts: list[Note]
    rewrites: Callable[[], list[tuple[str, str]]]


class Holds(IntEnum):
    """For which other runs of the same types and layouts a kernel would do just the same."""

    ALWAYS = auto()
    FOR_NUMBERS = auto()  # Those with the same numbers.
    FOR_EXTENTS = auto()  # Those with the same numbers and extents.
    NEVER = auto()


class Resolved(NamedTuple):
    """What a kernel does with one run's arguments: it gives these sources to this configuration."""

    configuration: Configuration
    sources: Sequence[Any]
    #: For each argument that is a source, its place among those.
    places: Mapping[int, int]
    holds: Holds = Holds.ALWAYS
    #: The arithmetic on the given numbers, and for each source that comes from it, the step that gives it.
    steps: Sequence[NumberStep] = ()
    derived: Mapping[int, int] = {}


class Configuration:
    """A checked description never changes, so kernels share it, and a new `configure` cannot disturb a run."""

    def __init__(
        self, operation: Operation, sources: Sequence[Described], dsts: Sequence[TensorInfo | None], options: Options
    ) -> None:
        self.operation, self.sources, self.options = operation, sources, options
        self.work: Work = in_ieee_mode(operation.describe)(sources, dsts, options)
        self.dsts = self.work.results
        self._rehearsals: dict[int, Rehearsed] = {}

    @cached_property
    def any_shape(self) -> Entry:
        """The entry for `run`."""
        return AnyShape.shared(self.operation, self.sources, self.dsts, self.options, self.work.shape)

    @cached_property
    def exact_shape(self) -> Entry:
        """The entry for `run_op` and `schedule`."""
        return ExactShape(
            self.operation, self.sources, self.dsts, self.options, self.work.shape, window=self.rehearsal().window
        )

    def _stand_ins(self) -> list[Any]:
        """Arguments that are just as configured, but have no memory behind them."""
        return [
            array_at(_NOWHERE, each.shape, each.byte_strides, each.data_type.dtype)
            if isinstance(each, TensorInfo)
            else canonical_option(readable(each))
            for each in (*self.sources, *self.dsts)
        ]

    def rehearsed(self, part: Part) -> Rehearsed:
        """Plan a run, and compile all that it needs, and what runs on other extents and numbers need."""
        arguments, entry = self._stand_ins(), self.any_shape
        # The best plan is the first, and comes last here so that its report is the one that remains.
        for plan in reversed(entry.plan(arguments, [encoded_part(part._replace(mode=Mode.REHEARSE))])):
            for each in plan.layouts:
                each.compile_fallbacks()
            report, layouts = entry.rehearse(plan, arguments, part)
        words = memoryview(report).cast("q").tolist()
        cost, dimension, workers = Rehearsal(*words[: len(Rehearsal._fields)])
        extents = words[len(Rehearsal._fields) :]
        window = Window.covering(extents if all(extents) else [0])
        return Rehearsed(cost, dimension, workers, window, layouts, plan.rewrites)

    def rehearsal(self) -> Rehearsed:
        """How the whole work runs by default, with the current number of threads."""
        count = threads.get_num_threads()
        if count not in self._rehearsals:
            self._rehearsals[count] = self.rehearsed(Part())
        return self._rehearsals[count]

    def _dense_row_key(self) -> object:
        """What selects the code of work that is one dense row, whatever its length. `None` for any other work."""
        work = self.work
        operands = (*work.sources, *self.dsts)
        if work.reduced or any(info.shape != work.shape or info.strides or is_per_axis(info) for info in operands):
            return None
        return self.operation, tuple(map(type, self.sources)), Program.of(work.values).structure

    @cached_property
    def run(self) -> Callable[..., Any]:
        """The native entry, with all code ready that the configured layout needs for any extents and numbers."""
        key = self._dense_row_key()
        if key not in _READY:
            self.rehearsal()
            if key is not None and self.work.sources[0].size:  # Rehearsing on no elements compiles nothing.
                _READY.add(key)
        if threads.get_num_threads() > 1:
            threads.team_for(0)  # This starts them, if they were asked for.
        return self.any_shape.prepared()


@functools.lru_cache(maxsize=256)
def _configuration(
    operation: Operation, sources: tuple[Any, ...], dsts: tuple[Any, ...], options: Options, spelled: object
) -> Configuration:
    """`spelled` only keys the cache, which would otherwise confuse equal numbers such as 0.0 and -0.0."""
    return Configuration(operation, sources, dsts, options)


def configuration_of(
    operation: Operation, sources: Sequence[Described], dsts: Sequence[TensorInfo | None], options: Options
) -> Configuration:
    return _configuration(operation, tuple(sources), tuple(dsts), options, options.spelled(sources))
