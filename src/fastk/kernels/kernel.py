"""`Kernel`: Arm Compute's interface to any operation."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from fastk.core.scalars import SCALAR_TYPES, Scalar, as_index, as_scalar
from fastk.core.status import Status, ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensor_pack import TensorPack, ThreadInfo
from fastk.jit.native.call_records import Part
from fastk.kernels.configuration import Configuration, Resolved
from fastk.kernels.operation import OPERATIONS, Described, Operation
from fastk.kernels.options import Options, read_options
from fastk.kernels.runners import source_names
from fastk.runtime import profile, threads
from fastk.runtime.scheduler import Hints, encoded_part, encoded_window
from fastk.system.cpu_info import CPUInfo
from fastk.system.loading import LazyModule
from fastk.window.window import Window

if TYPE_CHECKING:
    from fastk.kernels import jitted
else:
    jitted = LazyModule("fastk.kernels.jitted")

#: Operation name -> its kernel. Tests, benchmarks and the tuner go through this.
KERNELS: dict[str, type["Kernel"]] = {}
#: The methods that a user may override to choose how threads split the work.
HOOKS = ("get_split_dimension_hint", "get_mws")
_ANY_SHAPE, _EXACT_SHAPE = Part(), Part(is_exact_shape=True)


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


def _described_source(value: object, argument: str) -> TensorInfo | Scalar:
    if isinstance(value, TensorInfo):
        return value
    if not isinstance(value, SCALAR_TYPES):
        raise ValidationError(f"{argument} is a {type(value).__name__}; use TensorInfo.of({argument}) or a number")
    return as_scalar(value, argument)


def described_results(dst: object, count: int) -> tuple[TensorInfo | None, ...]:
    """The `dst` of `configure`, checked, with an item for each of `count` results."""
    if dst is None:
        return (None,) * count
    dsts: Any = dst if isinstance(dst, tuple | list) else (dst,)
    if len(dsts) != count or not all(each is None or isinstance(each, TensorInfo) for each in dsts):
        wanted = "a TensorInfo" if count == 1 else f"a tuple of {count} TensorInfos"
        raise ValidationError(f"dst is a {type(dst).__name__}; use {wanted}, or None to infer it")
    for info in [each for each in dsts if each and each.strides]:
        steps = zip(info.byte_strides, info.shape, strict=True)
        if info.size and any(abs(step) < info.data_type.itemsize and extent > 1 for step, extent in steps):
            raise ValidationError(f"dst has strides {info.strides}, so its elements share memory; use others")
    return tuple(dsts)


class Kernel:
    """Configure once, then run many times, from any number of threads. A kernel holds no buffers."""

    operation: ClassVar[Operation]
    _parameter_names: ClassVar[Sequence[str]] = ()
    _defaults: ClassVar[dict[str, Any]] = {}
    _configured: Configuration | None = None
    _jitted: "jitted.JittedKernel | None" = None

    def __init_subclass__(cls, function: Callable[..., Any] | None = None) -> None:
        """A kernel names the declared `function` whose operation it runs."""
        cls._parameter_names = getattr(vars(cls).get("configure"), "parameter_names", cls._parameter_names)
        if function is not None:
            cls.operation, KERNELS[function.__name__] = OPERATIONS[function.__name__], cls
            # `configure` has the defaults of `Options`, except where the function has others.
            defaults = (function.__kwdefaults__ or {}).items()
            cls._defaults = {
                name: value for name, value in defaults if value != Options._field_defaults.get(name, value)
            }

    @classmethod
    def _checked(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> Configuration:
        names, given = cls._parameter_names, dict(zip(cls._parameter_names, arguments, strict=False))
        if len(arguments) > len(names) or any(name in given or name not in names for name in keywords):
            raise ValidationError(
                f"got {len(arguments)} arguments and the keywords {list(keywords)}, but the kernel takes "
                f"({', '.join(names)})"
            )
        given = cls._defaults | given | keywords
        sources = [_described_source(given.pop(name, None), name) for name in source_names(cls.operation)]
        if not any(isinstance(source, TensorInfo) for source in sources):
            raise ValidationError(f"{names[0]} is a number; at least one source must be a TensorInfo")
        dsts = described_results(given.pop("dst", None), cls.operation.result_count)
        return configuration_of(cls.operation, sources, dsts, read_options(given.items()))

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

        A source is a `TensorInfo` or a number, and `dst=None` infers the result. The options are the function's.
        """
        self._adopt(self._checked(arguments, keywords))

    def _adopt(self, configuration: Configuration) -> None:
        run = configuration.run
        vars(self)["_configured"] = configuration
        if not self._overridden("run", *HOOKS):  # The native entry stands in for the method, which saves a frame.
            vars(self)["run"] = vars(self)["_native_run"] = run

    def _overridden(self, *names: str) -> list[str]:
        """Those of these methods that a subclass or the instance replaces. The native `run` does not count."""
        own = {name: value for name, value in vars(self).items() if value is not vars(self).get("_native_run")}
        return [name for name in names if name in own or getattr(type(self), name) is not getattr(Kernel, name)]

    def __setattr__(self, name: str, value: object) -> None:
        if name in HOOKS and not self._overridden("run"):  # The native entry would not ask the new hook.
            vars(self).pop("run", None)
        super().__setattr__(name, value)

    @property
    def _configuration(self) -> Configuration:
        if self._configured is None:
            raise ValidationError(f"this {self.name()} is not configured; call configure first")
        return self._configured

    def _split(self, part: Part) -> Part:
        """`part` with what overridden hooks ask for. Native code applies their default rules itself."""
        overridden = self._overridden(*HOOKS)
        if "get_split_dimension_hint" in overridden:
            part = Hints(self.get_split_dimension_hint()).applied_to(part)
        if "get_mws" in overridden:
            workload = as_index(self.get_mws(CPUInfo.get(), threads.get_num_threads()), "the result of get_mws")
            part = part._replace(workload=min(max(workload, 1), 1 << 62))
        return part

    def run(self, *tensors: Any, **out: Any) -> Any:
        """`run(*sources, out)` on any shape and layout of the configured types, on as many threads as pay.

        Returns `out`, or a new result if that is left out.
        """
        return self._run(self._configuration, tensors, out)

    def _run(self, configuration: Configuration, tensors: Sequence[Any], out: dict[str, Any]) -> Any:
        if out.keys() - {"out"} and out.keys() - {"dst"}:  # The entry raises the error for other keywords.
            return configuration.run(*tensors, **out)
        return configuration.run(*tensors, *out.values(), encoded_part(self._split(_ANY_SHAPE)))

    def run_op(self, tensors: TensorPack, window: Window, info: ThreadInfo | None = None) -> None:
        """Write exactly the elements of `window`, on this thread. The tensors must be as configured."""
        try:
            call, operands, dimensions = self._configured.exact_shape.call, tensors.tensors, window.dimensions  # type: ignore[union-attr]
        except AttributeError:
            raise self._misuse(tensors, window, "window", Window) from None
        call(*(operands + (encoded_window(dimensions),)))  # noqa: RUF005 (this is faster)

    def schedule(self, tensors: TensorPack, hints: Hints | None = None) -> None:
        """Run the whole window, split as `hints` say, or else as the hooks do. The tensors must be as configured."""
        hints = Hints() if hints is None else hints
        if not isinstance(tensors, TensorPack) or not isinstance(hints, Hints):
            raise self._misuse(tensors, hints, "hints", Hints)
        configuration, operands = self._unpacked(tensors)
        configuration.exact_shape.call(*operands, encoded_part(hints.applied_to(self._split(_EXACT_SHAPE))))

    def _unpacked(self, tensors: TensorPack) -> tuple[Configuration, Sequence[Any]]:
        """The configuration that runs a pack, and its operands. A fused kernel overrides this and the next two."""
        return self._configuration, tensors.tensors

    @property
    def _arguments(self) -> Sequence[Any]:
        """What `configure` was given before `dst`."""
        return self._configuration.sources

    def _resolved(self, arguments: Sequence[Any]) -> Resolved:
        return Resolved(self._configuration, arguments, range(len(arguments)))

    @property
    def _numba_type_(self) -> Any:
        """Numba asks any object for its type through this attribute."""
        known = self._jitted
        if not (known and known.stands_for(self)):
            known = self._new_jitted()
        return known.type

    def _enter_numba(self) -> Any:
        """Called whenever the kernel is passed to a compiled function."""
        known = self._jitted
        if not (known and known.stands_for(self) and known.is_current()):
            known = self._new_jitted()
        return known.visit(self)

    def _new_jitted(self) -> "jitted.JittedKernel":
        new = vars(self)["_jitted"] = jitted.JittedKernel(self, self._jitted)
        return new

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
        return self._configuration.rehearsal().window.copy()

    @property
    def dst(self) -> Any:
        """The result's `TensorInfo`, or a tuple of them."""
        dsts = self._configuration.dsts
        return dsts[0] if len(dsts) == 1 else tuple(dsts)

    @property
    def estimated_cost(self) -> float:
        """The rough nanoseconds of a run on one thread, from which the minimum workload size follows."""
        return self._configuration.rehearsal().cost

    def get_split_dimension_hint(self) -> int:
        """The dimension of the window along which threads divide the work. Override it to choose another."""
        return self._configuration.rehearsal().dimension

    def get_mws(self, platform: CPUInfo | None = None, thread_count: int | None = None) -> int:
        """The minimum workload size: the fewest iterations of the split dimension that repay a thread.

        Override it to use more or fewer threads.
        """
        count = threads.get_num_threads() if thread_count is None else as_index(thread_count, "thread_count")
        if count < 1:
            raise ValidationError(f"thread_count is {count}; use 1 or more")
        share = profile.thread_cost(self._configuration.work.family, count) / max(self.estimated_cost, 1e-3)
        return max(math.ceil(self.window.num_iterations(self.get_split_dimension_hint()) * share), 1)

    def explain(self) -> str:
        """The window, the threads, the program after each stage, and each pass's layout and assembly, as text."""
        rehearsed = self._configuration.rehearsed(self._split(_ANY_SHAPE))
        lines = [
            repr(self),
            f"window: {rehearsed.window}, split over dimension {rehearsed.dimension}",
            f"threads: {rehearsed.workers} of {threads.get_num_threads()}",
            *[f"{stage}: {steps}" for stage, steps in rehearsed.stages()],
        ]
        for note, code in dict(rehearsed.layouts).items():
            lines += [note, code().assembly()] if code else [note]
        return "\n".join(lines)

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
