"""How what lies along an axis follows a view: per-axis and blocked quantizations, and bounds for each channel."""

from collections.abc import Sequence

import numpy as np

from fastk.core import quantized_views
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.ir.access import Index
from fastk.ir.sizes import Facts
from fastk.kernels.elementwise import for_channels
from fastk.kernels.steps import RecipeStep
from fastk.kernels.views.nodes import Indices, Sizes, identity, values_of


def shape_of(indices: Indices, ndim: int) -> Sizes:
    """The shape of the elements at `indices`, in a loop of `ndim` axes."""
    lengths = {term.axis: term.length for index in indices for term in index.terms}
    return tuple([1 if (length := lengths.get(axis)) is None else length for axis in range(-ndim, 0)])


def as_whole(index: Index, extent: int | object, facts: Facts) -> Index:
    """`index`, marked as taking a whole axis of `extent` if it does."""
    if len(index.terms) == 1 and (index.terms[0].step, index.offset) == (1, 0):
        length = index.terms[0].length
        if values_of((length,)) == values_of((extent,)) and facts.equal(length, extent):  # type: ignore[arg-type]
            return Index.whole(index.terms[0].axis)
    return index


def is_identity(indices: Indices, shape: Sizes, facts: Facts) -> bool:
    """Whether they take every element, each at its own place in the loop."""
    pairs = zip(indices, identity(shape), shape, strict=True)
    return all(as_whole(given, extent, facts) == as_whole(own, extent, facts) for given, own, extent in pairs)


def taken(index: Index, facts: Facts) -> int | slice:
    """An index of at most one term, as NumPy writes it."""
    start = facts.fixed(index.offset)
    if not index.terms:
        return start
    step, length = facts.fixed(index.terms[0].step), facts.fixed(index.terms[0].length or 0)
    return slice(start, start + step * length if start + step * length >= 0 else None, step)


def viewed(
    q: QuantizationInfo | None, shape: Sizes, indices: Indices, ndim: int, facts: Facts
) -> QuantizationInfo | None:
    """The quantization of the elements at `indices`, in a loop of `ndim` axes. `q` is that of a value of `shape`."""
    if q is None or q.axis is None:
        return q
    q = q.for_shape(values_of(shape))
    assert q.axis is not None
    own = as_whole(indices[q.axis], shape[q.axis], facts)
    if own.is_whole and (not q.block_size or (ndim == len(shape) and is_identity(indices, shape, facts))):
        return q.along(ndim + own.terms[0].axis)
    if any(len(index.terms) > 1 for index in (indices if q.block_size else [own])):
        raise _refusal("windows along their axis")
    for extent in shape if q.block_size else [shape[q.axis]]:  # Other calls must have as many parameters.
        facts.fixed(extent)
    if not q.block_size:
        picked = quantized_views.indexed(
            q.along(0), values_of(shape[q.axis : q.axis + 1]), taken(indices[q.axis], facts)
        )
        return picked.along(ndim + own.terms[0].axis) if own.terms else picked
    axes, view = [term.axis for index in indices for term in index.terms], values_of(shape_of(indices, ndim))
    picked = quantized_views.indexed(q, values_of(shape), tuple([taken(index, facts) for index in indices]))
    if picked.axis is None:
        return picked
    picked = quantized_views.transposed(picked, (), tuple(np.argsort(axes).tolist()))
    spread = tuple([slice(None) if axis in axes else None for axis in range(-ndim, 0)])
    return quantized_views.indexed(picked, tuple([view[axis] for axis in sorted(axes)]), spread)


def assembled(parts: Sequence[tuple[QuantizationInfo | None, int, Indices]], shape: Sizes) -> QuantizationInfo | None:
    """The quantization of a value of `shape`. Each part has its own, its rank, and the indices that it fills.

    Its axis counts from the end.
    """
    found = {q and _placed(q, ndim, indices, shape) for q, ndim, indices in parts}
    if len(found) < 2:
        return found.pop() if found else None
    # Stacked channels that each have one scale give a scale for each channel.
    for axis in range(-len(shape), 0):
        channels = {indices[axis]: q for q, _, indices in parts if q and q.axis is None}
        wanted = [Index((), at) for at in range(len(parts))]
        if shape[axis] == len(parts) and set(channels) == set(wanted):
            scales, zero_points = zip(*[(channels[at].scale, channels[at].zero_point) for at in wanted], strict=True)
            return QuantizationInfo(scales, zero_points, axis, dtype=channels[wanted[0]].code_type)
    raise ValidationError("values that are stacked or joined need one scale each; give the result's with out=")


def _placed(q: QuantizationInfo, ndim: int, indices: Indices, shape: Sizes) -> QuantizationInfo:
    if q.axis is None:
        return q
    for axis in range(-len(shape), 0):
        terms = [(term.axis, term.step, values_of((term.length or 0,))) for term in indices[axis].terms]
        if terms == [(q.axis - ndim, 1, values_of((shape[axis],)))] and not q.block_size:
            return q.along(axis)
    raise _refusal("padding, joining or repeating along their axis, or in blocks")


def _refusal(what: str) -> ValidationError:
    return ValidationError(f"scales that differ between elements do not allow {what}; use fastk.dequantize first")


def step_at(step: RecipeStep, shape: Sizes, indices: Indices, ndim: int, facts: Facts) -> RecipeStep | None:
    """An elementwise step of `shape`, for its elements at `indices`. `None` if it can only be computed in place."""
    options = step.options
    if options.seed is not None and not is_identity(indices, shape, facts):  # The noise follows each element's place.
        return None
    for name in "min", "max":
        if type(bounds := getattr(options, name)) is tuple:
            bounds = for_channels(bounds, name, values_of(shape))
            facts.fixed(shape[-1])
            if [term.axis for term in indices[-1].terms] not in ([], [-1]):
                return None
            options = options._replace(**{name: bounds[taken(indices[-1], facts)]})  # type: ignore[arg-type]
    if isinstance(options.quantization, QuantizationInfo):
        options = options._replace(quantization=viewed(options.quantization, shape, indices, ndim, facts))
    return step._replace(options=options)
