"""`CompiledKernel`: a `Kernel` whose work is an operation, which native code splits and runs."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from fastk.core.scalars import as_index
from fastk.core.status import Status, ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensor_pack import TensorPack, ThreadInfo
from fastk.jit.native.call_records import Part
from fastk.kernels.configuration import Configuration, Resolved
from fastk.kernels.kernel import Kernel
from fastk.kernels.runners import packed
from fastk.runtime import profile, threads
from fastk.runtime.scheduler import Hints, encoded_part, encoded_window
from fastk.system.cpu_info import CPUInfo
from fastk.system.loading import LazyModule
from fastk.window.window import Window

if TYPE_CHECKING:
    from fastk.kernels import jitted
else:
    jitted = LazyModule("fastk.kernels.jitted")

#: What a user may override to choose how threads split the work. Native code then takes the answers from Python.
_WORKLOAD_HOOKS = ("get_mws", "is_parallelisable", "estimated_cost")
_SPLIT_HOOKS = ("get_split_dimension_hint", *_WORKLOAD_HOOKS)
#: What a user may override to change the work itself. Python then splits the window, and calls `run_op`.
WORK_HOOKS = ("run_op", "window")
HOOKS = (*_SPLIT_HOOKS, *WORK_HOOKS)
#: The attributes that `configure` makes again after unpickling.
_COMPILED = ("_configured", "_jitted", "_state")
_ANY_SHAPE, _EXACT_SHAPE = Part(), Part(is_exact_shape=True)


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


def _is_replaced(cls: type, name: str) -> bool:
    """Whether a class has this member from a user's class, and not from one of fastk's."""
    return not next(each for each in cls.__mro__ if name in vars(each)).__module__.startswith("fastk.")


class CompiledKernel(Kernel):
    """Configure once, then run many times, from any number of threads. A kernel holds no buffers."""

    _configured: Configuration | None = None
    _jitted: "jitted.JittedKernel | None" = None

    @classmethod
    def _checked(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> Configuration:
        """The configuration for the arguments of `configure`."""
        raise NotImplementedError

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
        run, own = configuration.run, vars(self)
        own["_configured"] = configuration
        own.pop("window", None)
        if not self._overridden("run", *HOOKS):  # The native entry stands in for the method, which saves a frame.
            own["run"] = own["_native_run"] = run

    def _overridden(self, *names: str) -> list[str]:
        """Those of these members that a user's subclass or the instance replaces. The native `run` does not count."""
        own, native = vars(self), vars(self).get("_native_run")
        return [name for name in names if own.get(name, native) is not native or _is_replaced(type(self), name)]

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
        overridden = self._overridden(*_SPLIT_HOOKS)
        if "get_split_dimension_hint" in overridden:
            part = Hints(self.get_split_dimension_hint()).applied_to(part)
        return part._replace(workload=self._workload()) if set(overridden) & set(_WORKLOAD_HOOKS) else part

    def run(self, *tensors: Any, **out: Any) -> Any:
        """`run(*sources, out)` on any shape and layout of the configured types, on as many threads as pay.

        Returns `out`, or a new result if that is left out.
        """
        if self._overridden(*WORK_HOOKS):
            return self._run_by_windows(tensors, out)
        return self._run(self._configuration, tensors, out)

    def _run(self, configuration: Configuration, tensors: Sequence[Any], out: dict[str, Any]) -> Any:
        if out.keys() - {"out"} and out.keys() - {"dst"}:  # The entry raises the error for other keywords.
            return configuration.run(*tensors, **out)
        return configuration.run(*tensors, *out.values(), encoded_part(self._split(_ANY_SHAPE)))

    def _run_by_windows(self, tensors: Sequence[Any], out: dict[str, Any]) -> Any:
        """`run` by way of a user's own `run_op` or window. Those hold for the configured shapes alone."""
        sources, dsts = packed(self._arguments, self._configuration.dsts, [*tensors, *out.values()])
        dst = dsts[0] if len(dsts) == 1 else tuple(dsts)
        self.schedule(TensorPack(*sources, dst=dst))
        return dst

    def run_op(self, tensors: TensorPack, window: Window, info: ThreadInfo | None = None) -> None:
        """Write exactly the elements of `window`, on this thread. The tensors must be as configured."""
        try:
            call, operands, dimensions = self._configured.exact_shape.call, tensors.tensors, window.dimensions  # type: ignore[union-attr]
        except AttributeError:
            self._configuration  # noqa: B018 (it raises unless configured)
            raise self._misuse(tensors, window, "window", Window) from None
        call(*(operands + (encoded_window(dimensions),)))  # noqa: RUF005 (this is faster)

    def schedule(self, tensors: TensorPack, hints: Hints | None = None) -> None:
        """Run the whole window, split as `hints` say, or else as the hooks do. The tensors must be as configured."""
        if self._overridden(*WORK_HOOKS):
            return super().schedule(tensors, hints)
        hints = self._checked_hints(tensors, hints)
        configuration, operands = self._unpacked(tensors)
        configuration.exact_shape.call(*operands, encoded_part(hints.applied_to(self._split(_EXACT_SHAPE))))

    def _unpacked(self, tensors: TensorPack) -> tuple[Configuration, Sequence[Any]]:
        """The configuration that runs a pack, and its operands. A fused kernel overrides this and the next three."""
        return self._configuration, tensors.tensors

    @property
    def _arguments(self) -> Sequence[Any]:
        """What `configure` was given before `dst`."""
        return self._configuration.sources

    def _resolved(self, arguments: Sequence[Any], given: Sequence[int]) -> Resolved:
        """`given` has the positions of the arguments that come from compiled code. The others are as configured."""
        return Resolved(self._configuration, arguments, {at: at for at in range(len(arguments))})

    def _frozen(self) -> tuple["CompiledKernel", Callable[[], object] | str]:
        """A copy that no later change reaches, and a function that tells whether it still does what this one does.

        If there can be no such copy, the reason takes the function's place.
        """
        frozen = object.__new__(type(self))
        vars(frozen).update(vars(self), _jitted=None)
        return frozen, lambda: True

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

    def _default_window(self) -> Window:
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
        if self._overridden("window"):
            return super().get_split_dimension_hint()
        return self._configuration.rehearsal().dimension

    def get_mws(self, platform: CPUInfo | None = None, thread_count: int | None = None) -> int:
        count = threads.get_num_threads() if thread_count is None else as_index(thread_count, "thread_count")
        if count < 1:
            raise ValidationError(f"thread_count is {count}; use 1 or more")
        if self._overridden("run_op") and not self._overridden("estimated_cost"):  # What that costs is not known.
            return 1
        share = profile.thread_cost(self._configuration.work.family, count) / max(self.estimated_cost, 1e-3)
        return max(math.ceil(self._default_window().num_iterations(self.get_split_dimension_hint()) * share), 1)

    def explain(self) -> str:
        """The window, the threads, the program after each stage, and each pass's layout and assembly, as text."""
        rehearsed = self._configuration.rehearsed(self._split(_ANY_SHAPE))
        lines = [
            repr(self),
            f"window: {rehearsed.window}, split over dimension {rehearsed.dimension}",
            f"threads: {rehearsed.workers} of {threads.get_num_threads()}",
            *[f"{rewrite}: {steps}" for rewrite, steps in rehearsed.rewrites()],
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
        """What it was configured with, and the attributes that a user has set."""
        native = vars(self).get("_native_run", self)
        own = {name: value for name, value in vars(self).items() if name not in _COMPILED and value is not native}
        return self._configured and self._as_configured, own

    def __setstate__(self, state: Any) -> None:
        configured, own = state
        if configured:
            self._configure_again(configured)
        for name, value in own.items():
            setattr(self, name, value)

    @property
    def _as_configured(self) -> Any:
        """What `_configure_again` takes."""
        raise NotImplementedError

    def _configure_again(self, configured: Any) -> None:
        raise NotImplementedError
