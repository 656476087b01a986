"""`Configuration`: a kernel's checked description, and the native entries that run it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fastk.core.caching import cached_property
from fastk.core.scalars import SCALAR_TYPES, Scalar, as_scalar
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.tensors import CodedTensor
from fastk.kernels.operation import Operation
from fastk.kernels.options import Options
from fastk.kernels.recipe import Recipe
from fastk.kernels.results import result_info
from fastk.runtime.arguments import Constant
from fastk.runtime.dispatch import Dispatcher, Names
from fastk.runtime.planning import Call
from fastk.window.window import Dimension, Window


class Part(Constant):
    """A window as it was at one moment."""

    def __init__(self, dimensions: tuple[Dimension, ...]) -> None:
        self.window = Window(*dimensions)


part_of = lru_cache(maxsize=4096)(Part)


def source_names(operation: Operation) -> tuple[str, ...]:
    """Arm Compute's names, where an operation has no more telling ones."""
    return {1: ("src",), 2: ("src1", "src2")}.get(len(operation.sources), operation.sources)


class Configuration:
    """Immutable, so kernels share it, and a run that has begun is safe from a new `configure`."""

    def __init__(
        self,
        operation: Operation,
        sources: Sequence[TensorInfo | Scalar],
        dsts: Sequence[TensorInfo | None],
        options: Options,
    ) -> None:
        self.operation, self.sources, self.options = operation, sources, options
        self.work = operation.describe(sources, dsts, options)
        self.dsts = self.work.results
        self.whole = _Runner(self)
        self._is_compiled = False

    @cached_property
    def part(self) -> Dispatcher:
        return _PartRunner(self)

    def compile(self) -> None:
        if not self._is_compiled:
            self.work.tasks(None)
            self.whole.prepare()
            self._is_compiled = True


def as_configured(tensor: Any, configured: TensorInfo, argument: str) -> TensorInfo:
    """The description of `tensor`, where a plain array stands for the configured type's codes."""
    info = TensorInfo.of(tensor, argument)
    element = configured.data_type
    if isinstance(tensor, np.ndarray) and tensor.dtype == element.dtype:
        return TensorInfo.checked(info.shape, element, configured.quantization, info.strides)
    if info.data_type.plain is not element.plain or info.is_quantized != configured.is_quantized:
        raise ValidationError(f"{argument} is {info.data_type}, but the kernel was configured for {element}")
    if info.quantization != configured.quantization:
        raise ValidationError(
            f"{argument} has {info.quantization}, but the kernel was configured for {configured.quantization}"
        )
    return info


def with_shape(dst: TensorInfo, shape: Shape) -> TensorInfo:
    """A new result of the configured type and quantization."""
    return result_info(shape, dst.data_type, dst.quantization, None)


class _Runner(Dispatcher):
    """Takes the sources, with or without those configured as scalars, and then any of the results."""

    option_names: tuple[str, ...] = ()

    def __init__(self, configuration: Configuration) -> None:
        super().__init__()
        self.operation, self.options = configuration.operation, configuration.options
        self.sources, self.dsts = configuration.sources, configuration.dsts

    def _given_sources(self, arguments: Sequence[Any]) -> list[int]:
        has_scalars = any(isinstance(each, SCALAR_TYPES) for each in arguments[: len(self.sources)])
        return [at for at, each in enumerate(self.sources) if has_scalars or isinstance(each, TensorInfo)]

    def names(self, arguments: Sequence[Any]) -> Names:
        sources = [source_names(self.operation)[at] for at in self._given_sources(arguments)]
        dsts = ["dst"] if len(self.dsts) == 1 else [f"dst[{index}]" for index in range(len(self.dsts))]
        count = len(arguments) - len(self.option_names)
        if count not in (len(sources), len(sources) + len(dsts)):
            raise ValidationError(f"the kernel got {count} tensors, but it takes {', '.join(sources + dsts)}")
        return Names(sources, dsts[: count - len(sources)], self.option_names)

    def intercept(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if keywords.keys() - {"out"} and keywords.keys() - {"dst"}:
            raise TypeError(f"run takes the sources by position and the result as out=, not {', '.join(keywords)}")
        given = [*arguments, *keywords.values()]
        if len(self.dsts) > 1 and given and isinstance(given[-1], tuple):
            given[-1:] = given[-1]
        for position, at in enumerate(self._given_sources(given)[: len(given)]):
            if isinstance(self.sources[at], TensorInfo) and isinstance(given[position], SCALAR_TYPES):
                given[position] = np.asarray(given[position])
        is_unchanged = len(given) == len(arguments) and all(a is b for a, b in zip(given, arguments, strict=True))
        return NotImplemented if is_unchanged else self.call(*given)

    def described(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Any], list[int]]:
        """The sources, the results that are given, and the positions of the sources that are tensors."""
        names, sources, positions = self.names(arguments), list(self.sources), []
        for position, at in enumerate(self._given_sources(arguments)):
            configured, name = sources[at], names.sources[position]
            if isinstance(configured, TensorInfo):
                sources[at] = as_configured(arguments[position], configured, name)
                positions.append(position)
            else:
                sources[at] = as_scalar(arguments[position], name)
        outs = zip(arguments[len(names.sources) :], self.dsts, names.outs, strict=False)
        dsts = [None if out is None else as_configured(out, dst, name) for out, dst, name in outs]
        return sources, dsts or [None] * len(self.dsts), positions

    def _results(self, arguments: Sequence[Any]) -> range:
        first = len(self._given_sources(arguments))
        return range(first, first + len(self.dsts))

    def bind(self, arguments: Sequence[Any]) -> Call:
        sources, dsts, positions = self.described(arguments)
        if any(dst is None for dst in dsts):
            places = zip(dsts, self.dsts, self._result_shapes(sources), strict=True)
            dsts = [dst or with_shape(configured, shape) for dst, configured, shape in places]
        work = self.operation.describe(sources, dsts, self.options)
        return Call(work, positions, self._results(arguments), wraps=False)

    def _result_shapes(self, sources: Sequence[Any]) -> list[Shape]:
        if isinstance(self.operation, Recipe):
            return self.operation.result_shapes(sources)
        first = self.dsts[0]  # Some operations infer no type.
        options = self.options._replace(dtype=first.data_type, quantization=first.quantization)
        return [info.shape for info in self.operation.describe(sources, [None] * len(self.dsts), options).results]


class _PartRunner(_Runner):
    """Takes tensors that are exactly as configured, and then a `Part` or `Hints`."""

    option_names = ("window",)
    copies_on_overlap = False

    def intercept(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        for tensor in arguments:  # It would go through a whole copy, which other windows may be writing.
            codes = tensor.data if isinstance(tensor, CodedTensor) else tensor
            if isinstance(codes, np.ndarray) and not codes.dtype.isnative:
                raise ValidationError("a tensor of the pack is byte-swapped; use native byte order, or run")
        return super().intercept(arguments, keywords)

    def bind(self, arguments: Sequence[Any]) -> Call:
        sources, dsts, positions = self.described(arguments)
        if any(dst is None for dst in dsts):
            raise ValidationError("the pack has no dst; use TensorPack(*sources, dst=out)")
        names = [*source_names(self.operation), *self.names(arguments).outs]
        for info, wanted, name in zip((*sources, *dsts), (*self.sources, *self.dsts), names, strict=True):
            if isinstance(wanted, TensorInfo) and not _has_layout(info, wanted):
                raise ValidationError(
                    f"{name} has shape {info.shape} and strides {info.byte_strides}, but the window is for "
                    f"shape {wanted.shape} and strides {wanted.byte_strides}; configure again, or use run"
                )
        work, part = self.operation.describe(sources, dsts, self.options), arguments[-1]
        if isinstance(part, Part):
            part = part.window
            work.space.check(part)
        return Call(work, positions, self._results(arguments), part, wraps=False)


def _has_layout(info: TensorInfo, wanted: TensorInfo) -> bool:
    if info.shape != wanted.shape:
        return False
    return not info.size or info.broadcast_strides(info.ndim) == wanted.broadcast_strides(info.ndim)
