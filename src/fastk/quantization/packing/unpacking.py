"""Packed tensors as operands. A call on them becomes a recipe whose first steps decode their arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from fastk.arithmetic.operand import Operand, OperandLike
from fastk.core.data_type import DataType
from fastk.core.numbers import is_value
from fastk.core.operators import FUNCTIONS
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import as_tensor, codes_of, lazy_adapter
from fastk.formats import coded
from fastk.ir import packing
from fastk.ir.lane import F32, INDEX, storage_lane
from fastk.ir.vec import Vec
from fastk.kernels import phases, results
from fastk.kernels.channels import has_channels
from fastk.kernels.elementwise import Detour, Elementwise, Unpacked
from fastk.kernels.operation import OPERATIONS, Operation
from fastk.kernels.options import VARIABLE_OPTIONS, Options, read_options
from fastk.kernels.recipe import Recipe
from fastk.kernels.reduction import Reduction
from fastk.kernels.steps import RecipeStep, Slot
from fastk.quantization.schemes.scheme import Scheme
from fastk.quantization.schemes.tensor import PackedArrays, PackedTensor


@dataclass(frozen=True, eq=False, kw_only=True)
class _Unpack(Elementwise):
    """Gives each element's "values", "codes" or "scale", as `wanted` says. Its sources are a tensor's `anchors`."""

    scheme: Scheme
    scale_type: DataType
    wanted: str

    def trace(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        parts: dict[str, Any] = dict(zip(self.sources, sources, strict=True))
        layout, shape = self.scheme.layout(self.scale_type), parts["codes"].info.shape

        def read(function: Callable[..., Vec], *names: str) -> Vec:
            if (part := parts.get(layout[names[0]].array)) is None:  # Zero points that are left out are 0.
                return Vec.constant(0, F32)
            row = Vec.load(part.stored.attribute, INDEX)
            index = Vec.load((-1,) if shape[-1] != 1 else (), INDEX)  # The element's index along the last axis.
            return packing.unpacked(row, index, [layout[name].number for name in names], function)

        tensor_scale = parts["tensor_scale"].stored if "tensor_scale" in parts else None
        codes, steps, scale, offset = self.scheme.decode(read, self.scale_type, tensor_scale)
        if self.wanted == "codes":
            element = self.scheme.codes.element
            return Operand(results.result_info(shape, element, None, dst), codes.view(storage_lane(element)))
        value = steps * scale if offset is None else steps * scale + offset
        # A float16 scale times a code of ordinary size cannot overflow, and needs no saturation.
        if self.scale_type is not DataType.F16 or tensor_scale is not None or self.scheme.codes.largest > 2.0**100:
            value = coded.finite(value)
        return Unpacked(results.result_info(shape, DataType.F32, None, dst), scale if self.wanted == "scale" else value)


class _Stored(Elementwise):
    """Marks an array as the values of a packed tensor, for recipes that cannot decode one as they read it."""

    def trace(self, sources: Sequence[Any], dst: TensorInfo | None, options: Options) -> Operand:
        return Unpacked(*sources[0])


_STORED: Elementwise = _Stored(name="unpacked", sources=("t",))
OPERATIONS[_STORED.name] = _STORED


@lru_cache(maxsize=256)
def _decoder(scheme: Scheme, scale_type: DataType, has_zero_points: bool, wanted: str) -> Elementwise:
    present = True, not scheme.is_interleaved, has_zero_points, bool(scheme.tensor_scale)
    parts = tuple([name for name, has in zip(PackedArrays._fields, present, strict=True) if has])
    scheme = scheme.by_rows if scheme.block_extents[1:] else scheme
    return _Unpack(name="unpack", sources=parts, scheme=scheme, scale_type=scale_type, wanted=wanted)


def _decoder_of(t: PackedTensor, wanted: str) -> Elementwise:
    return _decoder(t.scheme, t.scale_type, t.packed.zero_point is not None, wanted)


def unpack(t: PackedTensor, wanted: str) -> Any:
    """An array of the tensor's shape with each element's "codes", "scale" or "values"."""
    if t.is_lazy:
        return t.lazily.unpacked(t, wanted)
    count = len(views := t.anchors())
    step = RecipeStep(_decoder_of(t, wanted), tuple(map(Slot, range(count))), Options())
    # The scales do not read the codes, which are the only source with the whole shape, so `out` has to give it.
    out = np.empty(t.shape, np.float32) if wanted == "scale" else None
    return phases.run(Recipe((*range(count), step), (Slot(count),)), views, [out])


FUNCTIONS["unpack"] = unpack


def _as_recipe(operation: Operation, options: dict[str, Any]) -> tuple[Recipe, list[Any]]:
    """A function's call as a recipe. Numeric options become extra sources of the recipe, and are returned too."""
    checked, count = read_options(options.items()), len(operation.sources)
    lifted = [
        name
        for name in VARIABLE_OPTIONS
        if type(value := getattr(checked, name)) is not tuple and value != Options._field_defaults[name]
    ]
    slots: dict[str, Any] = {name: Slot(at) for at, name in enumerate(lifted, count)}
    operations: Any = [OPERATIONS["min"], OPERATIONS["max"]] if operation.name == "minmax" else [operation]
    steps = [RecipeStep(each, tuple(map(Slot, range(count))), checked._replace(**slots)) for each in operations]
    first = count + len(lifted)
    outputs = tuple(map(Slot, range(first, first + len(steps))))
    return Recipe((*range(first), *steps), outputs), [getattr(checked, name) for name in lifted]


@lru_cache(maxsize=256)
def _with_decoders(recipe: Recipe, decoders: tuple[Elementwise | None, ...]) -> Recipe:
    """`recipe`, with each source that has a decoder replaced by the decoder's sources and a step that runs it."""
    firsts = np.cumsum([0, *[len(each.sources) if each else 1 for each in decoders]]).tolist()
    values: list[int | RecipeStep] = []
    slots: dict[int, Slot] = {}
    for place, value in enumerate(recipe.values):
        if isinstance(value, RecipeStep):
            values.append(value.filled(slots))
        else:
            start = len(values)
            values += range(firsts[value], firsts[value + 1])
            if decoder := decoders[value]:
                values.append(RecipeStep(decoder, tuple(map(Slot, range(start, len(values)))), Options()))
        slots[place] = Slot(len(values) - 1)
    outputs = [slots[each.place] for each in recipe.outputs]
    for at, each in enumerate(recipe.outputs):  # A packed source that is returned as it is gives its values.
        if isinstance(source := recipe.values[each.place], int) and decoders[source]:
            values.append(RecipeStep(OPERATIONS["dequantize"], (outputs[at],), Options()))  # type: ignore[arg-type]
            outputs[at] = Slot(len(values) - 1)
    return Recipe(tuple(values), tuple(outputs), frozenset([firsts[at] for at in recipe.constants]))


def with_stored_values(recipe: Recipe, are_packed: Sequence[bool]) -> Recipe:
    """`recipe` for a call in which a float32 array of its values stands in for each packed source."""
    return _with_decoders(recipe, tuple([_STORED if each else None for each in are_packed]))


def _apart(t: PackedTensor, outs: Sequence[Any]) -> PackedTensor:
    """`t`, or a copy if it overlaps a result. The native entry cannot tell that, since it sees only the anchors."""
    for out in outs:
        if out is not None:
            written = out if type(out) is np.ndarray else codes_of(as_tensor(out, "out", writable=True))
            for part in t.packed:
                if part is not None and np.may_share_memory(part, written):
                    return t.copy()
    return t


def detour(operation: Operation, sources: Sequence[Any], outs: Sequence[Any], options: dict[str, Any]) -> Detour | None:
    """The way to run a call with packed arguments. Given `None`, the caller unpacks them into ordinary tensors."""
    if PackedTensor in map(type, outs):
        return None
    if isinstance(operation, Recipe):
        recipe, lifted = operation, list[Any]()
    elif isinstance(operation, Elementwise) or (isinstance(operation, Reduction) and operation in OPERATIONS.values()):
        recipe, lifted = _as_recipe(operation, options)
    else:
        return None
    # Dask and channels cannot work on anchors, so for them the values are stored first.
    stores_first = any(map(lazy_adapter, sources)) or has_channels(recipe.values)
    decoders: list[Elementwise | None] = []
    are_values: list[bool] = []
    for source in (*sources, *lifted):
        decoder = None
        if type(source) is PackedTensor:
            decoder = _STORED if stores_first else _decoder_of(source, "values")
        decoders.append(decoder)
        are_values += [False] * len(decoder.sources) if decoder else [is_value(source)]
    function = phases.function_of(_with_decoders(recipe, tuple(decoders)), tuple(are_values))

    def run(sources: Sequence[Any], outs: Sequence[Any]) -> Any:
        arrays: list[Any] = []
        for each in sources:
            if type(each) is not PackedTensor:
                arrays.append(each)
            else:
                arrays += [unpack(each, "values")] if stores_first else _apart(each, outs).anchors()
        return function.call(*arrays, *lifted, *outs)

    return run
