"""`correlate`: a weighted sum of each element's neighbours."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from fastk.arithmetic.polynomials import common_unit
from fastk.core.caching import cached_property
from fastk.core.data_type import ElementType, TypeLike, element_type
from fastk.core.scalars import as_fraction, as_real, is_finite
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape
from fastk.core.tensors import Tensor, as_tensor
from fastk.filters.sums import finished, weighted_sum
from fastk.filters.windows import (
    MOST_TAPS,
    FilterKernel,
    applied,
    axes_for,
    hashable,
    neighbours,
    padded,
    per_axis,
    windows,
)
from fastk.fusion.placeholder import known
from fastk.fusion.traced import Traced
from fastk.ir.access import BORDER_MODES
from fastk.kernels.function import Symbolic
from fastk.kernels.operation import Out, TensorLike
from fastk.ops.sums import sum as exact_sum

#: Weights count as separable only if the factors are whole numbers under this, and so keep the sums narrow.
_LARGEST_FACTOR = 1 << 15
#: From so many products on, a call takes longer than making a plan for its weights.
_WORTH_A_PLAN = 1 << 26
#: Weights that have been used so often are likely to stay.
_USES_WORTH_A_PLAN = 8


class _Window(NamedTuple):
    axes: tuple[int, ...]
    lengths: Shape
    steps: Shape
    mode: str
    dtype: ElementType | None

    def padded(self, x: Any) -> Any:
        widths = [(length // 2, (length - 1) // 2) for length in self.lengths]
        return x if self.mode == "valid" else padded(x, self.axes, widths, self.mode)


def _dense(x: Any, window: _Window, *weights: Any) -> Any:
    taps = neighbours(window.padded(x), window.axes, window.lengths, window.steps)
    return finished(weighted_sum(taps, weights), taps[0], dtype=window.dtype)


def _with_known(x: Any, window: _Window, numbers: tuple[Any, ...], factors: Any) -> Any:
    if factors and sum(window.lengths) <= MOST_TAPS:
        total = model = window.padded(x)
        for axis, step, own in zip(window.axes, window.steps, factors[1], strict=True):
            total = weighted_sum(neighbours(total, [axis], [len(own)], [step]), own if set(own) != {1} else ())
            model = windows(model, [axis], [len(own)], [step])[..., 0]
        scale = factors[0]
        total = total if scale.numerator == 1 else total * scale.numerator
        return finished(total if scale.denominator == 1 else total / scale.denominator, model, dtype=window.dtype)
    if len(numbers) <= MOST_TAPS:
        return _dense(x, window, *numbers)
    # Too many neighbours for one loop are a reduction, which rounds by itself.
    each, inside = windows(window.padded(x), window.axes, window.lengths, window.steps), range(-len(window.axes), 0)
    listed, model = np.array(numbers, object).reshape(window.lengths).tolist(), each[(..., *[0] * len(inside))]
    if x.quantization is None:
        return exact_sum(weighted_sum([each], [listed]), tuple(inside), dtype=window.dtype or x.dtype)
    total = exact_sum(
        weighted_sum([each], [listed]), tuple(inside), dtype=np.int64 if x.dtype.kind in "iu" else np.float32
    )
    return finished(total, model, dtype=window.dtype)


class _Weights:
    """Weights in C order. Equal ones are one object, for as long as they are in use."""

    def __init__(self, numbers: Sequence[Any], lengths: Shape) -> None:
        for each in numbers:
            if type(each) is not int and not is_finite(each if isinstance(each, float) else as_real(each, "a weight")):
                raise ValidationError(f"a weight is {each}; use finite numbers")
        if not numbers or not lengths:
            raise ValidationError(f"weights has the shape {lengths}; give at least one weight along each axis")
        self.numbers, self.lengths, self.uses = tuple(numbers), lengths, 0

    @cached_property
    def body(self) -> Callable[..., Any]:
        """The body for just these weights. As the key of a cache it is quicker to hash than they are."""
        numbers, factors = self.numbers, self.factors
        return lambda x, window: _with_known(x, window, numbers, factors)

    @cached_property
    def factors(self) -> tuple[Fraction, tuple[tuple[int, ...], ...]] | None:
        """If they are constant, or a product of whole numbers for each of several axes: a scale, and those numbers."""
        rough = np.array(self.numbers, float).reshape(self.lengths)
        pivot, ndim = np.unravel_index(np.argmax(abs(rough)), self.lengths), len(self.lengths)
        keys: list[Any] = [(*pivot[:axis], slice(None), *pivot[axis + 1 :]) for axis in range(ndim)]
        outer = reduce(np.multiply.outer, [rough[key] / (rough[pivot] or 1) for key in keys]) * rough[pivot]
        if not rough[pivot] or not np.allclose(outer if ndim > 1 else rough[pivot], rough, 1e-5, 0):
            return None
        exact = np.array(list(map(as_fraction, self.numbers)), object).reshape(self.lengths)
        factors = [exact[key] // common_unit(list(exact[key])) for key in keys]
        whole = reduce(np.multiply.outer, factors)
        scale = exact[pivot] / whole[pivot]
        is_narrow = max([abs(each).max() for each in factors]) < _LARGEST_FACTOR
        return (scale, tuple(map(tuple, factors))) if is_narrow and np.array_equal(whole * scale, exact) else None


@lru_cache(maxsize=256)
def _of_bytes(data: bytes, dtype: np.dtype[Any], shape: Shape) -> _Weights:
    """A float32 stays one, since its precision tells which fraction it stands for."""
    array = np.frombuffer(data, dtype)
    is_narrow = array.dtype.kind not in "biuc" and array.dtype.itemsize < 8
    return _Weights(list(array.astype(np.float32)) if is_narrow else array.tolist(), shape)


@lru_cache(maxsize=256)
def _of_list(numbers: tuple[Any, ...], shape: Shape, types: tuple[type, ...]) -> _Weights:
    return _Weights(numbers, shape)


def _read(weights: Any) -> _Weights:
    if isinstance(weights, Traced):
        weights = weights.tape.known(*weights.tape._source_of(weights, "weights"))
    array = weights if type(weights) is np.ndarray else known(weights)
    array = np.array(array, object) if isinstance(array, (list, tuple)) else array
    if type(array) is not np.ndarray:
        array = np.asarray(as_tensor(array, "weights"))
    if array.dtype.kind != "O":
        return _of_bytes(array.tobytes(), array.dtype, array.shape)
    if any(isinstance(each, list | np.ndarray) for each in array.flat):
        raise ValidationError("weights has rows of different lengths; use a rectangle of numbers")
    return _of_list(numbers := tuple(array.flat), array.shape, tuple(map(type, numbers)))


@lru_cache(maxsize=256)
def _window(axes: Any, lengths: Shape, step: Any, mode: str, dtype: Any) -> tuple[_Window, list[_Weights]]:
    """Also a list that holds the first weights with which the window was used."""
    if mode not in ("valid", "constant", *BORDER_MODES):
        raise ValidationError(f"mode is {mode!r}; use 'reflect', 'symmetric', 'edge', 'wrap', 'constant' or 'valid'")
    element, steps = None if dtype is None else element_type(dtype, "dtype"), per_axis(step, len(lengths), "step")
    return _Window(axes_for(axes, len(lengths), "weights"), lengths, steps, mode, element), []


def correlate(
    x: TensorLike,
    weights: TensorLike,
    *,
    axes: int | Sequence[int] | None = None,
    mode: str = "reflect",
    step: int | Sequence[int] = 1,
    dtype: TypeLike | None = None,
    out: Out = None,
) -> Tensor:
    """The sum of each element's neighbours times `weights`, whose centre is at `length // 2` along each axis.

    The weights lie along `axes` of `x`, by default the first ones. `mode` is one of `np.pad`'s, or "valid" for only the
    windows that lie inside `x`. `step` keeps the first result and every `step`th after it.

    The result has the type of `x`, unless `dtype` or `out` gives another. For integers and codes it is exact, and
    rounded once. Floats are multiplied and added in the order of the weights, or axis by axis if those are separable.

    >>> correlate(np.uint8([0, 0, 100, 0, 255]), [0.25, 0.5, 0.25])
    array([  0,  25,  50,  89, 128], dtype=uint8)
    """
    given = _read(weights)
    window, first = _window(hashable(axes), given.lengths, hashable(step), mode, dtype)  # type: ignore[arg-type]
    first[:] = first or [given]
    given.uses += 1
    # Weights that keep changing are operands of one plan. Integers have the same bits that way, even if the weights
    # are separable.
    if given.uses <= _USES_WORTH_A_PLAN and given is not first[0] and len(given.numbers) <= MOST_TAPS:
        is_brief = type(x) is np.ndarray and x.dtype.kind in "iu" and x.size * len(given.numbers) < _WORTH_A_PLAN
        if not isinstance(x, Symbolic) and (is_brief or not given.factors):
            return applied(_dense, (window,), x, *given.numbers, out=out)  # type: ignore[no-any-return]
    return applied(given.body, (window,), x, out=out)  # type: ignore[no-any-return]


class CpuCorrelateKernel(FilterKernel, function=correlate):
    """The `Kernel` of `correlate`."""
