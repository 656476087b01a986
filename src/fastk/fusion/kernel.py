"""`FusedKernel`: a fused function with `configure`, `validate` and `run_op`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from fastk.core.numbers import is_value
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensor_pack import TensorPack, ThreadInfo
from fastk.fusion.captures import never
from fastk.fusion.tape import description, is_tensor
from fastk.kernels.compiled_kernel import HOOKS, WORK_HOOKS, CompiledKernel, described_results
from fastk.kernels.configuration import Configuration, Resolved, configuration_of
from fastk.kernels.options import Options
from fastk.kernels.runners import as_configured, with_shape
from fastk.runtime.scheduler import encoded_window
from fastk.window.window import Window

if TYPE_CHECKING:
    from fastk.fusion.fused import Fused, Trace


class _Route(NamedTuple):
    """How the operands of a run become those of a configuration."""

    configuration: Configuration
    #: Takes what a run was given, and returns the configuration's sources and outs.
    operands: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    #: Whether the body's captures are as they were.
    still_holds: Callable[[], bool]
    #: Whether the kernel overrides how its work is split.
    has_hooks: bool
    trace: Trace


class FusedKernel(CompiledKernel):
    """Like the fused function, it always computes with the current values of what the body captured."""

    fused: ClassVar[Fused]
    #: The configured arguments, and the routes that are known for the types of a run's operands.
    _state: tuple[tuple[Any, ...], dict[tuple[Any, ...], _Route]] = ((), {})

    @classmethod
    def _split_off_dst(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], Any]:
        """The body's arguments, and `dst`, which may follow the last one that the body takes."""
        signature = inspect.signature(cls.fused._fused_body)
        dst_by_name = arguments, keywords.get("dst")
        dst_last = arguments[:-1], arguments[-1] if arguments else None
        for given, dst in dst_by_name, dst_last:
            try:
                signature.bind(*given)
            except TypeError:
                continue
            has_arrays = any(is_tensor(each) and not isinstance(each, TensorInfo) for each in given)
            if keywords.keys() <= {"dst"} and not has_arrays:
                return tuple(given), dst
        raise ValidationError(f"the kernel takes a TensorInfo or a number for each of {signature}, and then dst")

    @classmethod
    def _checked(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> Configuration:
        try:
            given, dst = cls._split_off_dst(arguments, keywords)
            trace = cls.fused.traced(given, {})
            dsts = described_results(dst, trace.recipe.result_count)
            return configuration_of(trace.recipe, list(map(description, trace.sources(given))), dsts, Options())
        except ValidationError:
            raise
        except Exception as error:
            raise ValidationError(f"the fused function raised {error!r}") from error

    def configure(self, *arguments: Any, **keywords: Any) -> None:
        """Takes a `TensorInfo` or a number for each of the body's arguments, and then `dst`."""
        configuration = self._checked(arguments, keywords)
        configuration.run  # noqa: B018 (it compiles)
        vars(self).pop("window", None)
        vars(self).update(_configured=configuration, _state=(self._split_off_dst(arguments, keywords)[0], {}))

    def __setattr__(self, name: str, value: object) -> None:
        self._state[1].clear()  # The attribute may override a hook, and routes remember whether any is.
        super().__setattr__(name, value)

    def _route(self, tensors: tuple[Any, ...], *, any_shape: bool) -> _Route:
        """The route for a run's operands, which have either all of the body's arguments or only its arrays."""
        (configured, routes), key = self._state, (any_shape, *map(type, tensors))
        if (route := routes.get(key)) and route.still_holds():
            return route
        self._configuration  # noqa: B018 (it raises unless configured)
        has_values = any(map(is_value, tensors))
        places = [at for at, each in enumerate(configured) if has_values or isinstance(each, TensorInfo)]
        if (count := len(places)) > len(tensors):
            raise ValidationError(f"the kernel got {len(tensors)} operands, but it takes {count} and then dst")
        described = list(configured)
        for at, given in zip(places, tensors, strict=False):
            described[at] = _described(given, configured[at], f"argument {at}", any_shape=any_shape)
        trace: Trace = self.fused.traced(described, {})

        def in_order(given: tuple[Any, ...]) -> tuple[Any, ...]:
            return given[:count] + trace.extras(given) + given[count:]

        def rearranged(given: tuple[Any, ...]) -> tuple[Any, ...]:
            arguments = list(configured)
            for at, value in zip(places, given, strict=False):
                arguments[at] = value
            return trace.sources(arguments) + given[count:]

        route = _Route(
            self._configuration_for(trace, described, any_shape=any_shape),
            in_order if count == len(configured) == len(trace.places) else rearranged,
            trace.captures.are_unchanged if trace.captures else never,
            bool(self._overridden(*HOOKS)),
            trace,
        )
        if set(places) <= set(trace.places):  # Otherwise the trace holds only for the values that were given.
            routes[key] = route
        return route

    def _configuration_for(self, trace: Trace, described: Sequence[Any], *, any_shape: bool) -> Configuration:
        """The kernel's configuration, or a new one if the body now does something else."""
        configured, sources = self._configuration, list(map(description, trace.sources(described)))

        def fixed_part(source: Any) -> object:
            if not isinstance(source, TensorInfo):
                return None  # Any run may give another number.
            return (source.data_type, source.quantization) if any_shape else source

        are_alike = list(map(fixed_part, sources)) == list(map(fixed_part, configured.sources))
        if are_alike and trace.recipe == configured.operation:
            return configured
        dsts = described_results(configured.dsts, trace.recipe.result_count)
        try:
            return configuration_of(trace.recipe, sources, dsts, Options())
        except ValidationError:
            if not any_shape:
                raise
        # The configured results do not fit these sources, so they keep only their types.
        shapes = trace.recipe.result_shapes(sources, configured.dsts[0], Options())
        return configuration_of(trace.recipe, sources, list(map(with_shape, configured.dsts, shapes)), Options())

    def run(self, *tensors: Any, **out: Any) -> Any:
        route = self._state[1].get((True, *map(type, tensors)))
        if not (route and route.still_holds()):
            route = self._route(tensors, any_shape=True)
        configuration, operands, _, has_hooks, _ = route
        if has_hooks and self._overridden(*WORK_HOOKS):
            return self._run_by_windows(tensors, out)
        if has_hooks:
            return self._run(configuration, operands(tensors), out)
        return configuration.run(*operands(tensors), **out)

    @property
    def _arguments(self) -> Sequence[Any]:
        return self._state[0]

    def _resolved(self, arguments: Sequence[Any]) -> Resolved:
        has_values = any(map(is_value, arguments))
        given = tuple([each for each in arguments if has_values or is_tensor(each)])
        configuration, operands, still_holds, _, trace = self._route(given, any_shape=True)
        return Resolved(
            configuration, operands(given), trace.places, trace.derived, still_holds if trace.captures else None
        )

    def _unpacked(self, tensors: TensorPack) -> tuple[Configuration, Sequence[Any]]:
        route = self._route(tensors.tensors, any_shape=False)
        return route.configuration, route.operands(tensors.tensors)

    def run_op(self, tensors: TensorPack, window: Window, info: ThreadInfo | None = None) -> None:
        if not isinstance(tensors, TensorPack) or not isinstance(window, Window):
            raise self._misuse(tensors, window, "window", Window)
        configuration, operands = self._unpacked(tensors)
        if configuration is not self._configured and configuration.rehearsal().window != self._default_window():
            raise ValidationError("the body's captured arrays have changed the window; configure again, or use run")
        configuration.exact_shape.call(*operands, encoded_window(window.dimensions))

    @property
    def _as_configured(self) -> Any:
        return self._arguments, tuple(self._configuration.dsts)

    def _configure_again(self, configured: Any) -> None:
        FusedKernel.configure(self, *configured[0], dst=configured[1])

    def __reduce__(self) -> tuple[Any, ...]:
        # A function's own kernel class has no name by which pickle could find it. A user's subclass has.
        return _new_kernel, (self.fused if "fused" in vars(type(self)) else type(self),), self.__getstate__()


def _described(given: Any, configured: Any, argument: str, *, any_shape: bool) -> Any:
    """One of a run's operands, as the body is traced with it."""
    if not isinstance(configured, TensorInfo):
        if is_tensor(given):
            raise ValidationError(f"{argument} is an array, but the kernel was configured for {configured!r}")
        return given
    # The body may ask for shapes, and what it captured may suit only the given ones.
    return as_configured(TensorInfo.of(given, argument), configured, argument) if any_shape else configured


def _new_kernel(maker: Any) -> Any:
    return object.__new__(maker if isinstance(maker, type) else maker.kernel)
