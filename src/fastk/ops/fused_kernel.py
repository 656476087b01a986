"""`FusedKernel`: a fused function with `configure`, `validate` and `run_op`."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from fastk.core.scalars import SCALAR_TYPES
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensor_pack import TensorPack, ThreadInfo
from fastk.kernels.configuration import Configuration, as_configured, with_shape
from fastk.kernels.kernel import Kernel, configuration_of, described_results
from fastk.kernels.options import Options
from fastk.kernels.recipe import Recipe
from fastk.ops.traced import is_tensor
from fastk.runtime.scheduler import Hints
from fastk.window.window import Window

if TYPE_CHECKING:
    from fastk.ops.fusion import Fused, Trace


class FusedKernel(Kernel):
    """Like the fused function, it always computes with the current values of what the body captured."""

    fused: ClassVar[Fused]
    _arguments: tuple[Any, ...] = ()

    @classmethod
    def _split(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], Any]:
        """The body's arguments, and `dst`, which may follow the last one that the body takes."""
        signature = inspect.signature(cls.fused._fused_body)
        for given, dst in ((arguments, keywords.get("dst")), (arguments[:-1], [None, *arguments][-1])):
            try:
                signature.bind(*given)
            except TypeError:
                continue
            if keywords.keys() <= {"dst"} and not any(
                is_tensor(each) and not isinstance(each, TensorInfo) for each in given
            ):
                return tuple(given), dst
        raise ValidationError(f"the kernel takes a TensorInfo or a number for each of {signature}, and then dst")

    @classmethod
    def _configuration_for(
        cls, arguments: Sequence[Any], dst: Any, *, reshapes: bool = False
    ) -> tuple[Configuration, Trace]:
        """With `reshapes`, a `dst` that the operands do not fit gives only its type."""
        trace, infos = cls.fused.traced(arguments, {})
        recipe = trace.function.operation
        assert isinstance(recipe, Recipe)
        sources = [*infos, *map(TensorInfo.of, trace.captured)]
        try:
            return configuration_of(recipe, sources, described_results(dst, recipe.result_count), Options()), trace
        except ValidationError:
            if not reshapes or len(dst) != recipe.result_count:
                raise
        dsts = list(map(with_shape, dst, recipe.result_shapes(sources)))
        return configuration_of(recipe, sources, dsts, Options()), trace

    @classmethod
    def _checked(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> Configuration:
        try:
            return cls._configuration_for(*cls._split(arguments, keywords))[0]
        except ValidationError:
            raise
        except Exception as error:
            raise ValidationError(f"the fused function raised {error!r}") from error

    def configure(self, *arguments: Any, **keywords: Any) -> None:
        configuration = self._checked(arguments, keywords)
        configuration.compile()
        vars(self).update(_configured=configuration, _arguments=self._split(arguments, keywords)[0], _latest=(None,))

    def _prepared(self, tensors: Sequence[Any], *, any_shape: bool) -> tuple[Configuration, list[Any]]:
        """The configuration for now, and its operands. Numbers may be given in their places, or left out."""
        state = vars(self).copy()
        dsts, arguments = self._configuration.dsts, list(state["_arguments"])
        has_numbers = any(isinstance(each, SCALAR_TYPES) for each in tensors)
        places = [at for at, each in enumerate(arguments) if has_numbers or isinstance(each, TensorInfo)]
        if len(tensors) < len(places):
            raise ValidationError(f"the kernel got {len(tensors)} operands, but it takes {len(places)} and then dst")
        sources = {}
        for at, given in zip(places, tensors, strict=False):
            if isinstance(arguments[at], TensorInfo):
                sources[at] = given
            elif type(given) not in (int, float) and is_tensor(given):
                raise ValidationError(f"argument {at} is an array, but the kernel was configured for {arguments[at]!r}")
            else:
                arguments[at] = given
        trace, latest = self.fused.kept_trace(arguments), state["_latest"]
        if trace is None or latest[0] is not trace or latest[1] is not dsts or latest[2] is not any_shape:
            if any_shape:  # The body may ask for shapes, and what it captured may suit only the given ones.
                for at, given in sources.items():
                    arguments[at] = as_configured(given, arguments[at], f"argument {at}")
            configuration, trace = self._configuration_for(arguments, dsts, reshapes=any_shape)
            latest = self._latest = trace, dsts, any_shape, configuration
        return latest[3], [*sources.values(), *trace.captured, *tensors[len(places) :]]

    def run(self, *tensors: Any, **out: Any) -> Any:
        configuration, operands = self._prepared(tensors, any_shape=True)
        return configuration.whole.call(*operands, **out)

    def _as_plain(self, tensors: TensorPack) -> tuple[Kernel, TensorPack]:
        kernel, pack = Kernel(), tensors
        kernel._configured = self._configuration
        if isinstance(tensors, TensorPack):
            kernel._configured, operands = self._prepared(tensors.tensors, any_shape=False)
            pack = TensorPack(dst=tuple(operands))
        return kernel, pack

    def run_op(self, tensors: TensorPack, window: Window, info: ThreadInfo | None = None) -> None:
        kernel, pack = self._as_plain(tensors)
        if kernel._configured is not self._configured and kernel.window != self.window:
            raise ValidationError("the body's captured arrays have changed the window; configure again, or use run")
        kernel.run_op(pack, window, info)

    def schedule(self, tensors: TensorPack, hints: Hints | None = None) -> None:
        kernel, pack = self._as_plain(tensors)
        kernel.schedule(pack, hints)

    def __reduce__(self) -> tuple[Any, ...]:
        return _kernel_of, (self.fused, self._arguments, self._configured and self._configured.dsts)


def _kernel_of(fused: Fused, arguments: Sequence[Any], dsts: Any) -> FusedKernel:
    kernel = fused.kernel()
    if dsts:
        kernel.configure(*arguments, dst=dsts)
    return kernel
