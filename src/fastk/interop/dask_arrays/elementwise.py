"""Recipes on the chunks of Dask arrays."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import dask.array as da

from fastk.arithmetic.conventions import TORCH_VECTOR
from fastk.core.arrays import Array
from fastk.core.tensor_info import Shape, TensorInfo, broadcast_shape
from fastk.core.tensors import as_tensor, codes_of
from fastk.interop.dask_arrays.chunks import Lazy, local_coding, result_of, with_common_chunks, wrapped
from fastk.ir.passes import Result
from fastk.kernels.channels import Split, has_channels, key_of
from fastk.kernels.options import Options
from fastk.kernels.phases import function_of
from fastk.kernels.recipe import Recipe
from fastk.kernels.steps import RecipeStep, Slot
from fastk.runtime.threads import serial


def without_channels(recipe: Recipe, tensors: Sequence[Lazy]) -> tuple[Recipe, list[Lazy], Sequence[Result]]:
    """The recipe without channels, its sources, and the part of a whole result that each of its results is.

    Dask's own indexing takes the channels of the sources.
    """
    if not has_channels(recipe.values):
        return recipe, list(tensors), list(map(Result, range(recipe.result_count)))
    split = Split(recipe.values, recipe.outputs, [info for _, info in tensors], [None] * recipe.result_count)
    codes = [tensors[place][0][key_of(picks, tensors[place][1].ndim)] for place, picks, _ in split.sources]
    parts = list(zip(codes, split.described()[0], strict=True))
    return Recipe(tuple(split.values), split.outputs), parts, split.targets


def mapped(recipe: Recipe, tensors: Sequence[Lazy]) -> list[Any]:
    """The codes of each result of an elementwise recipe."""
    plain, parts, targets = without_channels(recipe, tensors)
    found = {target: _one_mapped(plain, output, parts) for target, output in zip(targets, plain.outputs, strict=True)}

    def joined(place: int, picks: Any) -> Any:
        """Stack the parts of one result whose picks, each an axis and an index along it, start with `picks`."""
        own = [each.picks for each in found if each.place == place and each.picks[: len(picks)] == picks]
        if own == [picks]:
            return found[Result(place, picks)]
        following = dict.fromkeys(each[len(picks)] for each in own)
        return da.stack([joined(place, (*picks, pick)) for pick in following], own[0][len(picks)][0])

    return [joined(place, ()) for place in range(recipe.result_count)]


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
        values, shape = recipe.all_values(sources, [None], Options()), broadcast_shape([each.shape for each in sources])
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

    def at(self, block_id: Sequence[int], chunks: Sequence[Any]) -> tuple[Recipe, list[Any]]:
        """The recipe and the sources of one task, each with its own share of any scales."""
        location = [(sum(sizes[:at]), sum(sizes[: at + 1])) for sizes, at in zip(self.chunks, block_id, strict=True)]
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
    chunked, arrays = Chunked.of(recipe, [tensors[at] for at in used])
    task, result = partial(on_chunks, chunked), chunked.infos[-1]
    return da.map_blocks(task, *arrays, chunks=chunked.chunks, **result_of(result.ndim, result.data_type.dtype))


def on_chunks(chunked: Chunked, *chunks: Any, block_id: Any = None) -> Array:
    recipe, sources = chunked.at(block_id, chunks)
    with serial():
        return codes_of(function_of(recipe).call(*sources, None))
