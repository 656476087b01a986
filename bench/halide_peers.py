"""Filters in Halide, each with the widths and the schedule that an expert would write by hand."""

import functools

import halide as hl

x, y, strip = map(hl.Var, ("x", "y", "strip"))
_BINOMIAL = list(enumerate((1, 4, 6, 4, 1), -2))


def _stage(value):
    stage = hl.Func()
    stage[x, y] = value
    return stage


def _blurred(source):
    """A 5 x 5 Gaussian times 256, and its first stage."""
    columns = _stage(sum(hl.u16(source[x, y + at]) * weight for at, weight in _BINOMIAL))
    return sum(columns[x + at, y] * weight for at, weight in _BINOMIAL), columns


def _gradient(source):
    wide = _stage(hl.i16(source[x, y]))
    dx = sum((wide[x + 1, y + at] - wide[x - 1, y + at]) * (2 - abs(at)) for at in (-1, 0, 1))
    dy = sum((wide[x + at, y + 1] - wide[x + at, y - 1]) * (2 - abs(at)) for at in (-1, 0, 1))
    return hl.abs(dx) + hl.abs(dy)


def _blur(source):
    total, columns = _blurred(source)
    return hl.u8((total + 128) >> 8), [columns]


def _unsharp(source):
    total, columns = _blurred(source)
    return hl.u8_sat(2 * hl.i16(source[x, y]) - hl.i16((total + 128) >> 8)), [columns]


def _edges(source):
    return hl.u8_sat(_gradient(source)), []


def _outlines(source):
    value, stages = _blur(source)
    return hl.select(_gradient(smooth := _stage(value)) > 60, hl.u8(255), hl.u8(0)), [*stages, smooth]


_FILTERS = {"blur": _blur, "unsharp": _unsharp, "edges": _edges, "outlines": _outlines}


@functools.cache
def compiled(name, is_parallel):
    """A function of a picture and its result. Rows of each stage slide through strips of 32."""
    picture = hl.ImageParam(hl.UInt(8), 2)
    padded = hl.BoundaryConditions.mirror_interior(picture)
    source = _stage(padded[x, y])
    value, stages = _FILTERS[name](source)
    result = _stage(value)
    result.split(y, strip, y, 32).vectorize(x, 32)
    if is_parallel:
        result.parallel(strip)
    for stage in source, *stages:
        stage.store_at(result, strip).compute_at(result, y).vectorize(x, 32)
    return result.compile_to_callable([picture])
