"""`Kernel`: Arm Compute's interface to any operation."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, ClassVar

from fastk.core.cpu_info import CPUInfo
from fastk.core.scalars import SCALAR_TYPES, Scalar, as_index, as_scalar
from fastk.core.status import Status, ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensor_pack import TensorPack, ThreadInfo
from fastk.kernels.configuration import Configuration, part_of, source_names
from fastk.kernels.operation import Operation
from fastk.kernels.options import Options, read_options
from fastk.runtime import scheduler, threads
from fastk.runtime.scheduler import Hints
from fastk.window.window import Window


@lru_cache(maxsize=256)
def _configuration(
    operation: Operation, sources: tuple[Any, ...], dsts: tuple[Any, ...], options: Options, spelled: object
) -> Configuration:
    return Configuration(operation, sources, dsts, options)


def configuration_of(
    operation: Operation, sources: Sequence[TensorInfo | Scalar], dsts: Sequence[TensorInfo | None], options: Options
) -> Configuration:
    return _configuration(operation, tuple(sources), tuple(dsts), options, options.spelled(sources))


def described_source(value: object, argument: str) -> TensorInfo | Scalar:
    if isinstance(value, TensorInfo):
        return value
    if not isinstance(value, SCALAR_TYPES):
        raise ValidationError(f"{argument} is a {type(value).__name__}; use TensorInfo.of({argument}) or a number")
    return as_scalar(value, argument)


def described_results(dst: object, count: int) -> tuple[TensorInfo | None, ...]:
    dsts: Any = tuple(dst) if isinstance(dst, tuple | list) else (None,) * count if dst is None else (dst,)
    if len(dsts) != count or not all(each is None or isinstance(each, TensorInfo) for each in dsts):
        wanted = "a TensorInfo" if count == 1 else f"a tuple of {count} TensorInfos"
        raise ValidationError(f"dst is a {type(dst).__name__}; use {wanted}, or None to infer it")
    for info in [each for each in dsts if each and each.strides]:
        steps = zip(info.byte_strides, info.shape, strict=True)
        if info.size and any(abs(step) < info.data_type.itemsize and extent > 1 for step, extent in steps):
            raise ValidationError(f"dst has strides {info.strides}, so its elements share memory; use others")
    return tuple(dsts)


def named_arguments(names: Sequence[str], arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    given = dict(zip(names, arguments, strict=False))
    if len(arguments) > len(names) or any(name in given or name not in names for name in keywords):
        raise ValidationError(
            f"got {len(arguments)} arguments and the keywords {list(keywords)}, but the kernel takes "
            f"({', '.join(names)})"
        )
    return given | keywords


class Kernel:
    """Configure once, then run many times, from any number of threads. A kernel holds no buffers."""

    operation: ClassVar[Operation]
    _configured: Configuration | None = None

    @classmethod
    def _checked(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> Configuration:
        operation, names = cls.operation, source_names(cls.operation)
        given = named_arguments((*names, "dst", *operation.options), arguments, keywords)
        sources = [described_source(given.pop(name, None), name) for name in names]
        if not any(isinstance(source, TensorInfo) for source in sources):
            raise ValidationError(f"{names[0]} is a number; at least one source must be a TensorInfo")
        dsts = described_results(given.pop("dst", None), operation.result_count)
        return configuration_of(operation, sources, dsts, read_options(given.items()))

    @classmethod
    def validate(cls, *arguments: Any, **keywords: Any) -> Status:
        """Whether `configure` would accept these arguments. It never raises and never compiles."""
        try:
            cls._checked(arguments, keywords)
        except ValidationError as error:
            return Status.failure(error)
        return Status()

    def configure(self, *arguments: Any, **keywords: Any) -> None:
        """Fix the types, quantization and options, and compile for the described layout.

        The arguments are the sources (`TensorInfo`s or numbers), `dst` (`None` infers it) and the options.
        """
        self._adopt(self._checked(arguments, keywords))

    def _adopt(self, configuration: Configuration) -> None:
        configuration.compile()
        # The native entry itself stands in for the method, which saves a Python frame on every run.
        vars(self).update(_configured=configuration, run=configuration.whole.call)

    @property
    def _configuration(self) -> Configuration:
        if self._configured is None:
            raise ValidationError(f"this {self.name()} is not configured; call configure first")
        return self._configured

    def run(self, *tensors: Any, **out: Any) -> Any:
        """`run(*sources, out)` on any shape and layout of the configured types, on as many threads as pay.

        Returns `out`, or a new result if that is left out.
        """
        return self._configuration.whole.call(*tensors, **out)

    def run_op(self, tensors: TensorPack, window: Window, info: ThreadInfo | None = None) -> None:
        """Write exactly the elements of `window`, on this thread. The tensors must be as configured."""
        try:
            call, operands, part = self._configured.part.call, tensors.tensors, part_of(window.dimensions)  # type: ignore[union-attr]
        except AttributeError:
            raise self._misuse(tensors, window, "window", Window) from None
        call(*operands, part)

    def schedule(self, tensors: TensorPack, hints: Hints | None = None) -> None:
        """Run the whole window, split as `hints` say. The tensors must be as configured."""
        hints = Hints() if hints is None else hints
        if not isinstance(tensors, TensorPack) or not isinstance(hints, Hints):
            raise self._misuse(tensors, hints, "hints", Hints)
        self._configuration.part.call(*tensors.tensors, hints)

    def _misuse(self, tensors: object, other: object, name: str, wanted: type) -> ValidationError:
        return ValidationError(
            f"the {self._configuration.operation.name} kernel got a {type(tensors).__name__} as tensors and a "
            f"{type(other).__name__} as {name}; use a TensorPack and a {wanted.__name__}"
        )

    def name(self) -> str:
        return type(self).__name__

    @property
    def window(self) -> Window:
        """The whole work, in merged and reordered dimensions."""
        return self._configuration.work.space.window

    @property
    def dst(self) -> Any:
        """The result's `TensorInfo`, or a tuple of them."""
        dsts = self._configuration.dsts
        return dsts[0] if len(dsts) == 1 else dsts

    @property
    def estimated_cost(self) -> float:
        """The rough nanoseconds of a run on one thread, from which the minimum workload size follows."""
        return self._configuration.work.cost

    def get_split_dimension_hint(self) -> int:
        return self._configuration.work.space.split_dimension(threads.get_num_threads())

    def get_mws(self, platform: CPUInfo | None = None, thread_count: int | None = None) -> int:
        """The minimum workload size: the fewest iterations of the split dimension that repay a thread."""
        count = threads.get_num_threads() if thread_count is None else as_index(thread_count, "thread_count")
        if count < 1:
            raise ValidationError(f"thread_count is {count}; use 1 or more")
        return scheduler.minimum_workload(self._configuration.work, self.get_split_dimension_hint(), count)

    def explain(self) -> str:
        """The chosen function, window, threads and assembly, as text."""
        work = self._configuration.work
        windows, workers = scheduler.split(work, Hints())
        return (
            f"{self!r}\nwindow: {self.window}, split over dimension {self.get_split_dimension_hint()}\n"
            f"threads: {min(workers, len(windows))} of {threads.get_num_threads()}\n{work.explain()}"
        )

    def __repr__(self) -> str:
        if self._configured is None:
            return f"<{self.name()}, not configured>"
        sources = [str(getattr(each, "data_type", each)) for each in self._configured.sources]
        results = [f"{info.data_type}{list(info.shape)}" for info in self._configured.dsts]
        return f"<{self.name()}: {', '.join(sources)} -> {', '.join(results)}>"

    def __getstate__(self) -> Any:
        configured = self._configured
        return configured and (configured.sources, configured.dsts, configured.options)

    def __setstate__(self, state: Any) -> None:
        self._adopt(configuration_of(self.operation, *state))
