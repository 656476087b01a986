"""Sums in rational arithmetic. A value that is not finite stays a Python float."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

import fastk as fk
from tests.reference import minifloat
from tests.reference.integer import limits


@np.errstate(invalid="ignore")
def _each(function, *arrays):
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _exact(value):
    return Fraction(value) if isinstance(value, int) or math.isfinite(value) else value


def real_values(x):
    if isinstance(x, fk.QTensor):
        q = x.quantization
        steps = x.data.astype(np.int64) - q.expanded(q.zero_point, x.shape)
        return real_values(steps) * real_values(np.float32(q.expanded(q.scale, x.shape)))
    x = np.asarray(x)
    with np.errstate(invalid="ignore"):
        return _each(
            _exact, x.astype(np.float64) if "float" in x.dtype.name else x if x.itemsize == 8 else x.astype(int)
        )


def _product(a, b):
    if isinstance(a, float) or isinstance(b, float):
        return math.prod([each if isinstance(each, float) else (each > 0) - (each < 0) for each in (a, b)])
    return a * b


def _total(row, is_mean):
    if specials := [each for each in row if isinstance(each, float)]:
        return sum(specials)
    return sum(row, Fraction(0)) if not is_mean else sum(row) / len(row) if len(row) else math.nan


def rounded(value, element):
    """To nearest even. A posit comes as its code."""
    if isinstance(element, fk.Format):
        return minifloat.posit_code(None if isinstance(value, float) else value, element.bits, element.es)
    if "int" in np.dtype(element).name:
        low, high = limits(element)
        return 0 if value != value else round(min(max(value, low), high))
    info = ml_dtypes.finfo(element)
    if isinstance(value, float) or not value:
        size = abs(value)
    else:
        exponent = abs(value.numerator).bit_length() - value.denominator.bit_length()
        exponent -= abs(value) < Fraction(2) ** exponent
        place = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
        size = round(abs(value) / place) * place
    if size > Fraction(float(info.max)):
        size = math.inf if np.isinf(np.float32(np.inf).astype(element)) else float(info.max)
    return -float(size) if value < 0 else float(size)


def reduced(values, axis, element, *, is_mean=False):
    axes = tuple(range(values.ndim)) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, values.ndim)
    rows = np.moveaxis(values, axes, range(-len(axes), 0))
    shape = rows.shape[: values.ndim - len(axes)]
    results = [rounded(_total(list(np.ravel(rows[at])), is_mean), element) for at in np.ndindex(shape)]
    return np.array(results, element.dtype if isinstance(element, fk.Format) else element).reshape(shape)


def total(x, axis, element, *, is_mean=False):
    return reduced(real_values(x), axis, element, is_mean=is_mean)


def dot(a, b, axis, element):
    return reduced(_each(_product, real_values(a), real_values(b)), axis, element)
