"""`FusedKernel`: a fused function with `configure`, `validate` and `run_op`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fastk.core.numbers import Table, is_value, leaves_of
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensor_pack import TensorPack, ThreadInfo
from fastk.core.tensors import is_packed
from fastk.fusion.body import Copier
from fastk.fusion.captures import Captures
from fastk.fusion.explanation import explanation
from fastk.fusion.prelude import STATE, Name
from fastk.fusion.tape import is_tensor
from fastk.fusion.tracing import Trace
from fastk.jit.native.call_records import NumberStep
from fastk.kernels.compiled_kernel import HOOKS, WORK_HOOKS, CompiledKernel, described_results
from fastk.kernels.configuration import Configuration, Holds, Resolved, configuration_of
from fastk.kernels.entry import description_of
from fastk.kernels.options import Options
from fastk.kernels.runners import as_configured, with_shape
from fastk.runtime.scheduler import encoded_window
from fastk.window.window import Window

_MOST_ROUTES = 8


class _Route(NamedTuple):
    """How the operands of a run become those of a configuration."""

    configuration: Configuration
    #: Takes what a run was given. Returns the configuration's sources and outs, or `None` if the route does not hold.
    operands: Callable[[tuple[Any, ...]], Any]
    #: Whether the kernel overrides how its work is split.
    has_hooks: bool
    trace: Trace


class FusedKernel(CompiledKernel):
    """Like the fused function, it always computes with the current values of what the body captured."""

    #: The fused function.
    fused: Any
    #: The configured arguments, and the routes that are known for the types of a run's operands.
    _state: tuple[tuple[Any, ...], dict[tuple[Any, ...], list[_Route]]] = ((), {})

    @classmethod
    def _split_off_dst(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], Any]:
        """The body's arguments, and `dst`, which may follow the last one that the body takes."""
        signature = inspect.signature(cls.fused._body.function)
        dst_by_name = arguments, keywords.get("dst")
        dst_last = arguments[:-1], arguments[-1] if arguments else None
        for given, dst in dst_by_name, dst_last:
            try:
                signature.bind(*given)
            except TypeError:
                continue
            has_arrays = any(is_tensor(each) and not isinstance(each, TensorInfo | list) for each in given)
            if keywords.keys() <= {"dst"} and not has_arrays:
                return tuple(given), dst
        raise ValidationError(f"the kernel takes a TensorInfo or a number for each of {signature}, and then dst")

    @classmethod
    def _checked(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> Configuration:
        try:
            given, dst = cls._split_off_dst(arguments, keywords)
            trace, sources = cls.fused._tracer.traced(given, {})
            dsts = described_results(dst, trace.recipe.result_count)
            return configuration_of(trace.recipe, _descriptions(trace, sources), dsts, Options())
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

    def _route(
        self, tensors: tuple[Any, ...], *, any_shape: bool, has_all: bool = False
    ) -> tuple[_Route, Sequence[Any]]:
        """The route for a run's operands, and what it makes of them."""
        (configured, routes), key = self._state, (any_shape + 2 * has_all, *map(type, tensors))
        for route in routes.get(key, ()):
            if (operands := route.operands(tensors)) is not None:
                return route, operands
        self._configuration  # noqa: B018 (it raises unless configured)
        # A run has either all of the body's arguments or only its arrays.
        pairs = zip(tensors, configured, strict=False)
        has_all = has_all or any(_is_no_array(given) for given, each in pairs if not isinstance(each, TensorInfo))
        places = [at for at, each in enumerate(configured) if has_all or isinstance(each, TensorInfo)]
        if len(places) > len(tensors):
            raise ValidationError(f"the kernel got {len(tensors)} operands, but it takes {len(places)} and then dst")
        described, arguments = list(configured), list(configured)
        for at, given in zip(places, tensors, strict=False):
            described[at] = _described(given, configured[at], f"argument {at}", any_shape=any_shape)
            arguments[at] = given
        trace, sources = self.fused._tracer.traced(described, {})
        configuration = self._configuration_for(trace, _descriptions(trace, sources), any_shape=any_shape)
        route = _Route(configuration, _arranging(trace, configured, places), bool(self._overridden(*HOOKS)), trace)
        if not trace.doubt:
            routes[key] = [route, *routes.get(key, ())][:_MOST_ROUTES]
        if (sources := trace.sources(*arguments)) is None:
            raise ValidationError("the pack's tensors are not as configured; configure again, or use run")
        return route, (*sources, *tensors[len(places) :])

    def _configuration_for(self, trace: Trace, sources: Sequence[Any], *, any_shape: bool) -> Configuration:
        """The kernel's configuration, or a new one if the body now does something else."""
        configured = self._configuration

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
        for route in self._state[1].get((True, *map(type, tensors)), ()):
            if not route.has_hooks and (operands := route.operands(tensors)) is not None:
                return route.configuration.run(*operands, **out)
        if self._overridden(*WORK_HOOKS):
            return self._run_by_windows(tensors, out)
        route, operands = self._route(tensors, any_shape=True)
        return self._run(route.configuration, operands, out)

    def explain(self) -> str:
        self._configuration  # noqa: B018 (it raises unless configured)
        trace, _ = self.fused._tracer.traced(self._arguments, {})
        return f"{explanation(self.fused._body, trace)}\n{super().explain()}"

    @property
    def _arguments(self) -> Sequence[Any]:
        return self._state[0]

    def _frozen(self) -> tuple[CompiledKernel, Callable[[], object] | str]:
        frozen, _ = super()._frozen()
        others = [each for each in self._arguments if not isinstance(each, TensorInfo)]
        captures = Captures(self.fused, *others)
        if captures.doubt:
            return frozen, captures.doubt
        copier = Copier(captures)
        arguments = tuple([each if isinstance(each, TensorInfo) else copier.of(each) for each in self._arguments])
        vars(frozen).update(fused=copier.of(self.fused), _state=(arguments, {}))
        return frozen, captures.are_unchanged

    def _resolved(self, arguments: Sequence[Any], given: Sequence[int]) -> Resolved:
        (configuration, _, _, trace), sources = self._route(tuple(arguments), any_shape=True, has_all=True)
        numbers = {at for at in given if is_value(arguments[at])}
        tensors, guarded = set(given) - numbers, trace.prelude.guarded
        plain = {
            at: (given.index(at), type(arguments[at]) is int) for at in numbers if type(arguments[at]) in (int, float)
        }
        holds = Holds.FOR_NUMBERS if guarded & numbers else Holds.ALWAYS
        holds = Holds.FOR_EXTENTS if trace.doubt or guarded & tensors else holds
        steps, derived = list[NumberStep](), dict[int, int]()
        for place, origin in enumerate(trace.origins):
            if type(origin) is not Name or origin.place in trace.places:
                continue
            if STATE in origin.depends_on or (origin.depends_on & tensors and isinstance(sources[place], Table)):
                holds = Holds.NEVER  # It is a fresh seed, or a copy of an array's elements.
            elif origin.depends_on & tensors:
                holds = max(holds, Holds.FOR_EXTENTS)
            elif origin.depends_on & numbers:
                step = trace.prelude.arithmetic(origin, plain, steps)
                holds = max(holds, Holds.FOR_NUMBERS if step is None else Holds.ALWAYS)
                derived[place] = step or 0
        holds = Holds.NEVER if STATE in guarded else holds
        return Resolved(configuration, sources, trace.places, holds, steps, derived)

    def _unpacked(self, tensors: TensorPack) -> tuple[Configuration, Sequence[Any]]:
        route, operands = self._route(tensors.tensors, any_shape=False)
        return route.configuration, operands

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


def _arranging(trace: Trace, configured: Sequence[Any], places: Sequence[int]) -> Callable[[tuple[Any, ...]], Any]:
    """`_Route.operands`, for runs that give the arguments at `places`."""
    count, are_unchanged, extras, sources_of = len(places), trace.captures.are_unchanged, trace.extras, trace.sources
    if count == len(configured) and extras is not None:
        return lambda given: given[:count] + extras + given[count:] if are_unchanged() else None

    def operands(given: tuple[Any, ...]) -> Any:
        arguments: Any = given[:count]
        if count < len(configured):
            arguments = list(configured)
            for at, value in zip(places, given, strict=False):
                arguments[at] = value
        return (are_unchanged() and (sources := sources_of(*arguments)) and sources + given[count:]) or None

    return operands


def _is_no_array(operand: Any) -> bool:
    """Whether it is a number, a quantization, a name, or a list or tuple of those."""
    first = next(leaves_of(operand), None) if type(operand) is tuple else operand
    return (
        is_value(first) or isinstance(first, str) or (type(operand) is list and is_value(next(leaves_of(operand), 0)))
    )


def _descriptions(trace: Trace, sources: Sequence[Any]) -> list[Any]:
    """A kernel takes a packed tensor as its codes."""
    return [
        TensorInfo.of(each) if is_packed(each) else description_of(each) for each in trace.recipe.stand_ins(sources, {})
    ]


def _described(given: Any, configured: Any, argument: str, *, any_shape: bool) -> Any:
    """One of a run's operands, as the body is traced with it."""
    if not isinstance(configured, TensorInfo):
        if is_tensor(given) and type(given) is not type(configured):
            raise ValidationError(f"{argument} is an array, but the kernel was configured for {configured!r}")
        return given
    # The body may ask for shapes, and what it captured may suit only the given ones.
    return as_configured(TensorInfo.of(given, argument), configured, argument) if any_shape else configured


def _new_kernel(maker: Any) -> Any:
    return object.__new__(maker if isinstance(maker, type) else maker.kernel)
