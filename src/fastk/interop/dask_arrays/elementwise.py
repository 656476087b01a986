"""Recipes on the chunks of Dask arrays."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import dask.array as da

from fastk.arithmetic.conventions import TORCH_VECTOR
from fastk.core.arrays import Array
from fastk.core.tensor_info import Shape, TensorInfo, broadcast_shape
from fastk.core.tensors import as_tensor, codes_of
from fastk.interop.dask_arrays.chunks import Lazy, local_coding, location_of, result_of, with_common_chunks, wrapped
from fastk.interop.dask_arrays.views import with_views
from fastk.kernels.operation import loaded
from fastk.kernels.options import Options
from fastk.kernels.phases import function_of
from fastk.kernels.recipe import Recipe
from fastk.kernels.steps import RecipeStep, Slot
from fastk.runtime.threads import serial


def mapped(recipe: Recipe, tensors: Sequence[Lazy]) -> list[Any]:
    """The codes of each result of a recipe without reductions over long rows."""
    return [_one_mapped(recipe, output, tensors) for output in recipe.outputs]


class Chunked(NamedTuple):
    """A plain recipe with one result, whose sources are cut alike."""

    recipe: Recipe
    #: The description of each of its values.
    infos: Sequence[TensorInfo]
    #: The sizes of the chunks along each axis of the shape that the sources broadcast to.
    chunks: Sequence[Shape]

    @staticmethod
    def of(recipe: Recipe, tensors: Sequence[Lazy]) -> tuple["Chunked", list[Any]]:
        """Also returns the sources' codes, in those chunks."""
        codes, sources = zip(*tensors, strict=True)
        values, shape = (
            recipe.all_values(loaded(sources), [None], Options()),
            broadcast_shape([each.shape for each in sources]),
        )
        infos = [value.info for value in (*values[:-1], *recipe.results(values, [None], Options()))]
        options = [step.options for step in recipe.values if isinstance(step, RecipeStep)]
        # A convention's formula may depend on which operand is broadcast, and on the rows' length.
        arrays = with_common_chunks(codes, shape, TORCH_VECTOR if any(each.convention for each in options) else 1)
        if any(tuple in (type(each.min), type(each.max)) for each in options):
            # There is a bound for each channel, so every chunk needs all channels.
            arrays = [each.rechunk({each.ndim - 1: -1}) if each.ndim else each for each in arrays]
        chunks = [
            next(x.chunks[axis] for x in arrays if -axis <= x.ndim and x.shape[axis] == extent)
            for axis, extent in enumerate(shape, -len(shape))
        ]
        return Chunked(recipe, infos, chunks), arrays

    def at(self, location: Sequence[tuple[int, int]], chunks: Sequence[Any]) -> tuple[Recipe, list[Any]]:
        """The recipe and the sources of one task, each with its own share of any scales."""
        values, sources = [], []
        for value, info in zip(self.recipe.values, self.infos, strict=True):
            if isinstance(value, int):
                sources.append(wrapped(as_tensor(chunks[value], "a chunk"), local_coding(info, location)))
            elif info.quantization is not None:
                value = value._replace(options=value.options._replace(quantization=local_coding(info, location)))
            # Stochastic rounding depends on each element's index in the whole tensor.
            if isinstance(value, RecipeStep) and value.options.seed is not None:
                spans = zip(info.shape, location[len(location) - info.ndim :], strict=True)
                origin = tuple([start * (extent > 1) for extent, (start, _) in spans]), info.shape
                value = value._replace(options=value.options._replace(origin=origin))
            values.append(value)
        return Recipe(tuple(values), self.recipe.outputs), sources


def _one_mapped(recipe: Recipe, output: Slot, tensors: Sequence[Lazy]) -> Any:
    recipe, used = recipe.only(output)
    if recipe.has_views:
        return with_views(recipe, [tensors[at] for at in used])
    chunked, arrays = Chunked.of(recipe, [tensors[at] for at in used])
    task, result = partial(on_chunks, chunked), chunked.infos[-1]
    return da.map_blocks(task, *arrays, chunks=chunked.chunks, **result_of(result.ndim, result.data_type.dtype))


def on_chunks(chunked: Chunked, *chunks: Any, block_id: Any = None) -> Array:
    recipe, sources = chunked.at(location_of(chunked.chunks, block_id), chunks)
    with serial():
        return codes_of(function_of(recipe).call(*sources, None))
