"""NumPy's ways to rearrange an array, for traced values. Each reads its arguments, and records a `View`."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastk.core.scalars import as_index, as_scalar
from fastk.core.status import ValidationError
from fastk.fusion.extents import ViewNumbers
from fastk.fusion.placeholder import actual, known
from fastk.ir.access import BORDER_MODES
from fastk.kernels.function import Symbolic
from fastk.kernels.steps import View
from fastk.kernels.views.kinds import Concatenated, Indexed, Moved, Padded, Repeated, Reshaped, Stacking, Windowed


def recorded(view: View, *operands: Any) -> Any:
    """The traced value of `view`. At least one of its operands is traced."""
    return next(each for each in operands if isinstance(each, Symbolic)).tape.view(view, operands)


def integers(given: Any, argument: str) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    given = known(given)
    return tuple([as_index(known(each), argument) for each in (given if np.iterable(given) else [given])])


def indexed(x: Any, key: Any) -> Any:
    numbers = ViewNumbers(x)
    items = tuple([_item(item, numbers) for item in (key if type(key) is tuple else (key,))])
    if sum([item is ... for item in items]) > 1:
        raise ValidationError("the index has several ellipses; use one")
    return numbers.recorded(Indexed(items))


def _item(item: Any, numbers: ViewNumbers) -> Any:
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        ends = [
            each if each is None else numbers.read(each, "a slice")
            for each in (item.start, item.stop, known(item.step))
        ]
        if ends[2] == 0:
            raise ValidationError("the step of a slice is 0; use any other")
        return tuple(ends)
    item = known(item)
    if isinstance(item, bool | np.bool_ | Symbolic) or not hasattr(item, "__index__") or np.ndim(item):
        raise ValidationError(
            "a traced value takes integers, slices, None and ... as its index, but no arrays or lists; use "
            "fastk.lut for a table, np.where for a mask, or np.stack to reorder channels"
        )
    return operator.index(item)


def transpose(a: Any, *axes: Any) -> Any:
    given = axes[0] if len(axes) == 1 else axes or None
    return recorded(Moved(None if given is None else integers(given, "axes")), a)


def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    return recorded(Moved(integers(source, "source"), integers(destination, "destination")), a)


def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    return a if axis1 == axis2 else moveaxis(a, (axis1, axis2), (axis2, axis1))


def reshape(a: Any, *shape: Any, order: str = "C") -> Any:
    if order != "C":
        raise ValidationError(f"order is {order!r}; use 'C', after a transpose")
    given, numbers = shape[0] if len(shape) == 1 else shape, ViewNumbers(a)
    extents = given if type(given) in (tuple, list) else [given] if _is_number(given) else integers(given, "shape")
    return numbers.recorded(Reshaped(tuple([numbers.read(each, "shape") for each in extents])))


def flip(m: Any, axis: Any = None) -> Any:
    for each in range(m.ndim) if axis is None else integers(axis, "axis"):
        m = indexed_along(m, each, slice(None, None, -1))
    return m


def expand_dims(a: Any, axis: int) -> Any:
    return indexed_along(a, as_index(known(axis), "axis"), None)


def indexed_along(x: Any, axis: int, item: Any) -> Any:
    return indexed(x, (*[slice(None)] * axis, item) if axis >= 0 else (..., item, *[slice(None)] * (-axis - 1)))


def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0, **others: Any) -> Any:
    if mode not in ("constant", *BORDER_MODES) or others not in ({}, {"reflect_type": "even"}):
        raise ValidationError(
            f"np.pad of a traced value got the mode {mode!r} and the options {others}; use 'constant', 'edge', "
            "'reflect', 'symmetric' or 'wrap', and no option but constant_values"
        )
    numbers = ViewNumbers(array)
    axes = integers(list(pad_width), "an axis of pad_width") if isinstance(pad_width, dict) else None
    given = [pad_width] if axes is None else pad_width.values()
    widths = [pair for each in given for pair in _pairs(each, "pad_width", numbers.read)]
    values = _pairs(known(constant_values), "constant_values", as_scalar)
    return numbers.recorded(Padded(tuple(widths), mode, values, axes, repr(values)))


def _is_number(given: Any) -> bool:
    return type(actual(given)) is int


def _items(given: Any) -> Any:
    """Nested lists with each integer in a box, since NumPy would ask a placeholder for its value."""
    return (
        list(map(_items, given))
        if type(given) in (tuple, list)
        else _Boxed(given)
        if _is_number(given)
        else known(given)
    )


@dataclass
class _Boxed:
    number: Any


def _pairs(given: Any, argument: str, read: Callable[[Any, str], Any]) -> tuple[Any, ...]:
    """A number, a pair, or a pair for each axis, as `np.pad` takes them."""
    try:
        items = np.atleast_2d(np.array(_items(given), object))
        pairs = np.broadcast_to(items, (len(items), 2))
        return tuple([tuple([read(getattr(each, "number", each), argument) for each in pair]) for pair in pairs])
    except ValueError as error:
        if isinstance(error, ValidationError):
            raise
        raise ValidationError(
            f"{argument} is {known(given)!r}; use a number, a pair, or a pair for each axis"
        ) from None


def repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    counts = integers(repeats, "repeats")
    if len(counts) != 1 or counts[0] < 0:
        raise ValidationError(f"repeats is {repeats}; use one count that is not negative")
    if axis is None:
        a, axis = reshape(a, -1), 0
    axis = as_index(known(axis), "axis")
    return recorded(Repeated(counts[0], axis), a) if counts[0] else indexed_along(a, axis, slice(0))


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return recorded(Stacking(as_index(known(axis), "axis")), *arrays)


def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Any:
    if axis is None:
        arrays, axis = [np.reshape(each, -1) for each in arrays], 0
    return recorded(Concatenated(as_index(known(axis), "axis")), *arrays)


def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    axes = None if axis is None else integers(axis, "axis")
    return recorded(Windowed(integers(window_shape, "window_shape"), axes), x)


#: What each of NumPy's functions does with a traced value.
VIEWS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.transpose: lambda a, axes=None: transpose(a, axes),
    np.reshape: lambda a, shape, order="C": reshape(a, shape, order=order),
    np.ravel: lambda a: reshape(a, -1),
    np.moveaxis: moveaxis,
    np.swapaxes: swapaxes,
    np.flip: flip,
    np.flipud: lambda m: flip(m, 0),
    np.fliplr: lambda m: flip(m, 1),
    np.expand_dims: expand_dims,
    np.pad: pad,
    np.repeat: repeat,
    np.stack: stack,
    np.concatenate: concatenate,
    np.lib.stride_tricks.sliding_window_view: sliding_window_view,
}


class Views:
    """The methods of an array that rearrange it."""

    __slots__ = ()
    __getitem__, transpose, swapaxes, reshape, repeat = indexed, transpose, swapaxes, reshape, repeat
    ravel = flatten = VIEWS[np.ravel]
    T = property(transpose)
