"""The native entries of a configured kernel: `AnyShape` for `run`, and `ExactShape` for windows."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from fastk.core.data_type import DataType
from fastk.core.numbers import is_value
from fastk.core.scalars import SCALAR_TYPES, ValueNeededError, is_readable
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.tensors import CustomTensor, QTensor, codes_of
from fastk.jit.native.call_records import PartBytes
from fastk.kernels.entry import Entry, Names
from fastk.kernels.operation import Described, Operation
from fastk.kernels.options import Options
from fastk.kernels.results import result_info
from fastk.runtime.arguments import spelling
from fastk.runtime.scheduler import decoded_part
from fastk.runtime.work import Bound
from fastk.window.window import Window


def source_names(operation: Operation) -> tuple[str, ...]:
    """Arm Compute's names, where an operation has no more telling ones."""
    return {1: ("src",), 2: ("src1", "src2")}.get(len(operation.sources), operation.sources)


def result_names(count: int) -> list[str]:
    return ["dst"] if count == 1 else [f"dst[{index}]" for index in range(count)]


def readable(value: Any) -> Any:
    """`value` as a type that the native entry reads as a number, if that changes the result of no arithmetic."""
    if isinstance(value, Fraction) and is_readable(value):
        return float(value)
    return int(value) if isinstance(value, bool) else value


def as_configured(info: TensorInfo, configured: TensorInfo, argument: str) -> TensorInfo:
    """Check a tensor against the configured one. A plain array of the right dtype stands for its codes."""
    element, q = configured.data_type, info.quantization
    if isinstance(info.data_type, DataType) and q is None and info.data_type.dtype == element.dtype:
        return TensorInfo.checked(info.shape, element, configured.quantization, info.strides)
    if info.data_type.plain is not element.plain or info.is_quantized != configured.is_quantized:
        raise ValidationError(f"{argument} is {info.data_type}, but the kernel was configured for {element}")
    if q is not None and q.position is not None:
        raise ValueNeededError(q.position)
    if q != configured.quantization:
        raise ValidationError(f"{argument} has {q}, but the kernel was configured for {configured.quantization}")
    return info


def with_shape(dst: TensorInfo, shape: Shape) -> TensorInfo:
    """A new result of the configured type and quantization."""
    return result_info(shape, dst.data_type, dst.quantization, None)


def packed(configured: Sequence[Any], dsts: Sequence[TensorInfo], given: list[Any]) -> tuple[list[Any], list[Any]]:
    """The sources and the results among the operands of a `run`, which must have the configured shapes.

    Results that are left out are made, with zeros.
    """
    has_values = any(map(is_value, given))
    wanted = [each for each in configured if has_values or isinstance(each, TensorInfo)]
    sources, outs = given[: len(wanted)], given[len(wanted) :] or [None] * len(dsts)
    outs = list(outs[0]) if isinstance(outs[0], tuple) else outs
    if (len(sources), len(outs)) != (len(wanted), len(dsts)):
        raise ValidationError(f"the kernel got {len(given)} operands, but it takes {len(wanted)} and then dst")
    outs = [_blank(dst) if out is None else out for out, dst in zip(outs, dsts, strict=True)]
    for at, (tensor, info) in enumerate(zip((*sources, *outs), (*wanted, *dsts), strict=True)):
        if isinstance(info, TensorInfo) and (shape := TensorInfo.of(tensor).shape) != info.shape:
            raise ValidationError(
                f"operand {at} has shape {shape}, but a kernel with its own run_op or window runs only on the "
                f"configured {info.shape}; configure again"
            )
    return sources, outs


def _blank(info: TensorInfo) -> Any:
    codes = np.zeros(info.shape, info.data_type.dtype)
    if info.quantization:
        return QTensor(codes, info.quantization)
    return codes if isinstance(info.data_type, DataType) else CustomTensor(codes, info.data_type)


class AnyShape(Entry):
    """`call(*sources, *dsts)`. A call may leave out all sources that are no tensors, and all results."""

    takes_out = True

    def __init__(
        self,
        operation: Operation,
        sources: Sequence[Described],
        dsts: Sequence[TensorInfo],
        options: Options,
        shape: Shape,
    ) -> None:
        self.operation, self.sources, self.dsts, self.options, self.shape = operation, sources, dsts, options, shape

    @staticmethod
    def shared(
        operation: Operation, sources: Sequence[Described], dsts: Sequence[TensorInfo], options: Options, shape: Shape
    ) -> AnyShape:
        """Configurations that differ only in their extents have one entry, and so share its plans."""
        tensors = [each if isinstance(each, TensorInfo) else None for each in (*sources, *dsts)]
        layouts = [
            each and (each.data_type, each.quantization, each.shape == shape, _inner_step(each)) for each in tensors
        ]
        holder = _holder(operation, options, options.spelled(sources), *layouts)
        if not holder:
            holder.append(AnyShape(operation, sources, dsts, options, shape))
        return holder[0]

    def _given(self, arguments: Sequence[Any]) -> list[int]:
        """The places of the sources that a call gives."""
        has_values = any(map(is_value, arguments[: len(self.sources)]))
        return [at for at, each in enumerate(self.sources) if has_values or isinstance(each, TensorInfo)]

    def names(self, arguments: Sequence[Any]) -> Names:
        sources = [source_names(self.operation)[at] for at in self._given(arguments)]
        dsts = result_names(len(self.dsts))
        if len(arguments) not in (len(sources), len(sources) + len(dsts)):
            raise ValidationError(f"the kernel got {len(arguments)} tensors, but it takes {', '.join(sources + dsts)}")
        return Names(sources, dsts[: len(arguments) - len(sources)])

    def intercept(self, arguments: Sequence[Any], keywords: dict[str, Any], part: Sequence[PartBytes]) -> Any:
        if keywords.keys() - {"out"} and keywords.keys() - {"dst"}:
            raise TypeError(f"run takes the sources by position and the result as out=, not {', '.join(keywords)}")
        given = [*arguments, *keywords.values()]
        if len(self.dsts) > 1 and given and isinstance(given[-1], tuple):
            given[-1:] = given[-1]
        for position, at in enumerate(self._given(given)[: len(given)]):
            if isinstance(value := given[position], SCALAR_TYPES):
                given[position] = np.asarray(value) if isinstance(self.sources[at], TensorInfo) else readable(value)
        is_unchanged = len(given) == len(arguments) and all(a is b for a, b in zip(given, arguments, strict=True))
        return NotImplemented if is_unchanged else self.call(*given, *part)

    def changed(self, described: Sequence[Any]) -> Collection[int]:
        pairs = enumerate(zip(described, [self.sources[at] for at in self._given(described)], strict=False))
        return [position for position, (given, known) in pairs if not _is_same_value(given, known)]

    def _operands(self, described: Sequence[Any]) -> tuple[list[Any], list[Any], list[int]]:
        """The sources, the results that are given, and the positions of the sources that are tensors."""
        names, sources, positions = self.names(described), [readable(each) for each in self.sources], []
        for position, at in enumerate(self._given(described)):
            configured, given, name = sources[at], described[position], names.sources[position]
            if isinstance(configured, TensorInfo) != isinstance(given, TensorInfo):
                wanted = getattr(configured, "data_type", configured)
                raise ValidationError(f"{name} is a {_kind_of(given)}, but the kernel was configured for {wanted}")
            if isinstance(given, TensorInfo):
                sources[at] = as_configured(given, configured, name)
                positions.append(position)
            else:
                sources[at] = self.operation.checked(given, name)
        outs = zip(described[len(names.sources) :], self.dsts, names.outs, strict=False)
        dsts = [None if out is None else as_configured(out, dst, name) for out, dst, name in outs]
        return sources, dsts or [None] * len(self.dsts), positions

    def bind(self, described: Sequence[Any]) -> Bound:
        sources, dsts, positions = self._operands(described)
        self.check_layout(sources, dsts, described)
        if any(dst is None for dst in dsts):
            shapes = self.operation.result_shapes(sources, self.dsts[0], self.options)
            dsts = [dst or with_shape(like, shape) for dst, like, shape in zip(dsts, self.dsts, shapes, strict=True)]
        work, first = self.operation.describe(sources, dsts, self.options), len(self._given(described))
        pairs = zip((*sources, *dsts), (*self.sources, *self.dsts), strict=True)
        # `configure` has compiled all that its layout needs, and promises that a run on that layout compiles nothing.
        is_frozen = all(self._has_layout(*pair, work.shape) for pair in pairs if isinstance(pair[0], TensorInfo))
        return Bound(work, positions, range(first, first + len(dsts)), wraps=False, is_frozen=is_frozen)

    def check_layout(self, sources: Sequence[Any], dsts: Sequence[Any], described: Sequence[Any]) -> None:
        """Any layout will do here."""

    def _has_layout(self, info: TensorInfo, configured: Any, shape: Shape) -> bool:
        """Whether the tensor is laid out as configured, but for its extents and the gaps between its rows."""
        if info.size <= 1:
            return True
        is_newly_broadcast = info.shape != shape and configured.shape == self.shape
        return not is_newly_broadcast and _inner_step(info) in (0, _inner_step(configured))


@lru_cache(maxsize=256)
def _holder(*key: object) -> list[AnyShape]:
    """The list that holds the shared entry for this key, once there is one."""
    return []


def _inner_step(info: TensorInfo) -> int:
    """The step in elements along the last axis that has several. All steps from 3 on share their code."""
    steps = [step for step, extent in zip(info.byte_strides, info.shape, strict=True) if extent > 1]
    return min(abs(steps[-1]) // info.data_type.itemsize, 3) if steps else 1


def _is_same_value(given: Any, known: Any) -> bool:
    if isinstance(given, TensorInfo):
        return True
    if is_readable(given) and given:  # Only a zero can equal a number that means something else.
        return bool(given == readable(known))
    return spelling(given) == spelling(readable(known))


def _kind_of(described: object) -> str:
    return "tensor" if isinstance(described, TensorInfo) else "number"


class ExactShape(AnyShape):
    """Takes tensors that are exactly as configured, and then a `Part`."""

    copies_on_overlap = False

    def __init__(self, *configured: Any, window: Window) -> None:
        super().__init__(*configured)
        self._window = window

    def intercept(self, arguments: Sequence[Any], keywords: dict[str, Any], part: Sequence[PartBytes]) -> Any:
        for tensor in arguments:
            codes = codes_of(tensor)
            # A byte-swapped tensor would be copied whole, though other windows may be writing to it.
            if isinstance(codes, np.ndarray) and not codes.dtype.isnative:
                raise ValidationError("a tensor of the pack is byte-swapped; use native byte order, or run")
        if (window := decoded_part(part[0])[1]) is not None:
            self._check_window(Window(*window))
        return super().intercept(arguments, keywords, part)

    def _check_window(self, window: Window) -> None:
        for index in range(max(len(window.dimensions), len(self._window.dimensions))):
            # A dimension that an empty window leaves out counts as (0, 1), which an empty kernel must accept.
            matters = index < len(window.dimensions) or window.num_iterations_total()
            if matters and window[index].end > self._window[index].end:
                raise ValidationError(
                    f"window dimension {index} is {tuple(window[index])}; it must lie within the kernel's "
                    f"{tuple(self._window[index])}"
                )

    def check_layout(self, sources: Sequence[Any], dsts: Sequence[Any], described: Sequence[Any]) -> None:
        if any(dst is None for dst in dsts):
            raise ValidationError("the pack has no dst; use TensorPack(*sources, dst=out)")
        names = [*source_names(self.operation), *self.names(described).outs]
        for info, wanted, name in zip((*sources, *dsts), (*self.sources, *self.dsts), names, strict=True):
            if isinstance(wanted, TensorInfo) and not _is_exactly(info, wanted):
                raise ValidationError(
                    f"{name} has shape {info.shape} and strides {info.byte_strides}, but the window is for "
                    f"shape {wanted.shape} and strides {wanted.byte_strides}; configure again, or use run"
                )


def _is_exactly(info: TensorInfo, wanted: TensorInfo) -> bool:
    if info.shape != wanted.shape:
        return False
    return not info.size or info.broadcast_strides(info.ndim) == wanted.broadcast_strides(info.ndim)
