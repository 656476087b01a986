"""Packed tensors as operands. A call on them becomes a recipe whose first steps decode their arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastk.arithmetic.operand import Operand, OperandLike
from fastk.core.arrays import Array, is_lazy
from fastk.core.data_type import DataType
from fastk.core.operators import FUNCTIONS
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import CodedTensor, as_tensor, codes_of
from fastk.formats import coded
from fastk.formats.schemes.scheme import Scheme
from fastk.formats.schemes.tensor import Packed, PackedTensor
from fastk.ir import packing
from fastk.ir.lane import F32, INDEX, storage_lane
from fastk.ir.vec import Vec
from fastk.kernels import results, stages
from fastk.kernels.channels import has_channels
from fastk.kernels.elementwise import Elementwise, Unpacked
from fastk.kernels.operation import OPERATIONS, Operation
from fastk.kernels.options import VARIABLE_OPTIONS, Options, read_options
from fastk.kernels.recipe import Recipe
from fastk.kernels.reduction import Reduction
from fastk.kernels.steps import Slot, Step


@dataclass(frozen=True, eq=False, kw_only=True)
class _Unpack(Elementwise):
    """The `wanted` "values", "codes" or "scale" of each element. Its sources are those of `_anchors`."""

    scheme: Scheme
    scale_type: DataType
    wanted: str

    def trace(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        parts: dict[str, Any] = dict(zip(self.sources, sources, strict=True))
        layout, shape = self.scheme.layout(self.scale_type), parts["codes"].info.shape
        index = Vec.load((-1,) if shape[-1] != 1 else (), INDEX)

        def read(function: Callable[..., Vec], *names: str) -> Vec:
            if (part := parts.get(layout[names[0]].part)) is None:  # Zero points that are left out are 0.
                return Vec.constant(0, F32)
            row = Vec.load(part.stored.attribute, INDEX)
            return packing.unpacked(row, index, [layout[name].number for name in names], function)

        whole = parts.get("tensor_scale")
        codes, steps, scale, offset = self.scheme.decode(read, self.scale_type, whole and whole.stored)
        if self.wanted == "codes":
            element = self.scheme.codes.element
            return Operand(results.result_info(shape, element, None, dst), codes.view(storage_lane(element)))
        value = steps * scale if offset is None else steps * scale + offset
        if self.scale_type is not DataType.F16 or whole or self.scheme.codes.largest > 2.0**100:
            value = coded.finite(value)
        return Unpacked(results.result_info(shape, DataType.F32, None, dst), scale if self.wanted == "scale" else value)


class _Stored(Elementwise):
    """The float32 values of a packed tensor, where they had to be stored first."""

    def trace(self, sources: Sequence[Any], dst: TensorInfo | None, options: Options) -> Operand:
        return Unpacked(*sources[0])


_STORED: Elementwise = _Stored(name="unpacked", sources=("t",))
OPERATIONS[_STORED.name] = _STORED


@lru_cache(maxsize=256)
def _unpack(scheme: Scheme, scale_type: DataType, has_zero_points: bool, wanted: str) -> _Unpack:
    present = True, not scheme.is_interleaved, has_zero_points, bool(scheme.tensor_scale)
    parts = tuple([name for name, has in zip(Packed._fields, present, strict=True) if has])
    return _Unpack(name="unpack", sources=parts, scheme=scheme, scale_type=scale_type, wanted=wanted)


def _anchors(t: PackedTensor, wanted: str) -> tuple[Elementwise, list[Array]]:
    """The operation that decodes `t`, and views whose elements lie at the starts of its arrays' rows."""
    t = t.by_rows()
    codes, *others = t.packed
    rows = codes[..., :1]
    views = [
        np.broadcast_to(rows, t.shape),
        *[part[..., :1] if part.ndim else part for part in others if part is not None],
    ]
    return _unpack(t.scheme, t.scale_type, others[1] is not None, wanted), views


def unpack(t: PackedTensor, wanted: str) -> Any:
    """For each element its "codes", its "scale" or its "values"."""
    operation, views = _anchors(t, wanted)
    count = len(views)
    step = Step(operation, tuple(map(Slot, range(count))), Options())
    return stages.run(
        Recipe((*range(count), step), (Slot(count),)),
        views,
        [np.empty(t.shape, np.float32) if wanted == "scale" else None],
    )


FUNCTIONS["unpack"] = unpack


class _Call(NamedTuple):
    """A function's call as a recipe, whose last sources are the options that are `lifted`."""

    recipe: Recipe
    lifted: list[str]


def _as_recipe(operation: Operation, options: dict[str, Any]) -> _Call:
    checked, count = read_options(options.items()), len(operation.sources)
    lifted = [
        name
        for name in VARIABLE_OPTIONS
        if type(value := getattr(checked, name)) is not tuple and value != Options._field_defaults[name]
    ]
    slots: dict[str, Any] = {name: Slot(at) for at, name in enumerate(lifted, count)}
    operations: Any = [OPERATIONS["min"], OPERATIONS["max"]] if operation.name == "minmax" else [operation]
    steps, first = (
        [Step(each, tuple(map(Slot, range(count))), checked._replace(**slots)) for each in operations],
        count + len(lifted),
    )
    return _Call(Recipe((*range(first), *steps), tuple(map(Slot, range(first, first + len(steps))))), lifted)


@lru_cache(maxsize=256, typed=True)
def _known_recipe(operation: Operation, *options: Any) -> _Call:
    return _as_recipe(operation, dict(zip(operation.options, options, strict=True)))


@lru_cache(maxsize=256)
def _with_decoders(recipe: Recipe, decoders: tuple[Elementwise | None, ...]) -> Recipe:
    """`recipe` with each source that has a decoder replaced by that, and by the decoder's own sources."""
    firsts = np.cumsum([0, *[len(each.sources) if each else 1 for each in decoders]]).tolist()
    values: list[int | Step] = []
    slots: dict[int, Slot] = {}
    for place, value in enumerate(recipe.values):
        if isinstance(value, Step):
            values.append(value.filled(slots))
        else:
            start = len(values)
            values += range(firsts[value], firsts[value + 1])
            if decoder := decoders[value]:
                values.append(Step(decoder, tuple(map(Slot, range(start, len(values)))), Options()))
        slots[place] = Slot(len(values) - 1)
    outputs = [slots[each.place] for each in recipe.outputs]
    for at, each in enumerate(recipe.outputs):
        if isinstance(source := recipe.values[each.place], int) and decoders[source]:
            values.append(Step(OPERATIONS["dequantize"], (outputs[at],), Options()))  # type: ignore[arg-type]
            outputs[at] = Slot(len(values) - 1)
    return Recipe(tuple(values), tuple(outputs), frozenset([firsts[at] for at in recipe.constants]))


def _is_lazy(source: Any) -> bool:
    if type(source) is PackedTensor:
        return source.is_lazy
    return is_lazy(source.data if isinstance(source, CodedTensor) else source)


def _apart(t: PackedTensor, outs: Sequence[Any]) -> PackedTensor:
    """The views of `_anchors` do not show all the memory that is read, so overlap is settled here."""
    for out in outs:
        if out is not None:
            written = codes_of(as_tensor(out, "out", writable=True))
            if any(np.may_share_memory(part, written) for part in t.packed if part is not None):
                return t.copy()
    return t


def apply(operation: Operation, sources: Sequence[Any], outs: Sequence[Any], options: dict[str, Any]) -> Any:
    """A call that has packed tensors among its arguments."""
    if PackedTensor in map(type, outs):
        raise ValidationError(f"out is packed, which only quantize can write; quantize the result of {operation.name}")
    if isinstance(operation, Recipe):
        recipe = operation
    elif isinstance(operation, Elementwise) or (isinstance(operation, Reduction) and operation.name in OPERATIONS):
        is_plain = all(each is None or isinstance(each, str | int | type | DataType) for each in options.values())
        recipe, lifted = _known_recipe(operation, *options.values()) if is_plain else _as_recipe(operation, options)
        sources = [*sources, *[options[name] for name in lifted]]
    else:
        return NotImplemented
    stores_first = any(map(_is_lazy, sources)) or has_channels(recipe.values)
    decoders: list[Elementwise | None] = []
    arrays: list[Any] = []
    for source in sources:
        if type(source) is not PackedTensor:
            decoder, parts = None, [source]
        elif stores_first:
            decoder, parts = _STORED, [unpack(source, "values")]
        else:
            decoder, parts = _anchors(_apart(source, outs), "values")
        decoders.append(decoder)
        arrays += parts
    return stages.run(_with_decoders(recipe, tuple(decoders)), arrays, outs)
