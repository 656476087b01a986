"""Noticing that a sum of products is a matrix of codes by shared vectors, and describing both for `ir.dots`."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from fastk.arithmetic.exact import Exact
from fastk.arithmetic.operand import Operand, Unpacked
from fastk.arithmetic.quantized import from_lowest
from fastk.arithmetic.sums.floats import Approximation
from fastk.arithmetic.sums.terms import Term
from fastk.core.data_type import DataType
from fastk.formats.minifloat import Specials
from fastk.ir import dots
from fastk.ir.access import Access, Buffer, Index
from fastk.ir.dots import Plane, Planes, Vectors
from fastk.ir.graph import ordered, rewritten
from fastk.ir.lane import F32, F64, I32, U8, U32
from fastk.ir.packing import unpacked
from fastk.ir.vec import Vec
from fastk.kernels.reduction import Rows
from fastk.kernels.terms import factors_of
from fastk.quantization.schemes.codes import Codes, Floats, Integers, Listed, as_integers
from fastk.quantization.schemes.reading import PackedValues
from fastk.system.loading import imported

#: With more products of a plane by a digit than this, multiplying floats is faster.
_MOST_PRODUCTS = 10
_LARGEST_GROUP, _SMALLEST_GROUP = 32, 16
_ZERO, _ONE = Vec.constant(0, F32), Vec.constant(1, F32)


def estimate(sources: Sequence[Operand], rows: Rows, *, is_fine: bool) -> Approximation | None:
    """The sum of the products of two operands, without their terms' scales. `None` if a fold suits it better.

    `is_fine` says that the result has more bits than a float64 estimate can decide, unless that is exact.
    """
    terms, (axis,) = factors_of(sources, rows), rows.from_end
    reads = list(map(_reads, terms))
    if not all(reads) or not all(_is_plain(read, axis) for own in reads for read in own):
        return None
    first, second = ({each for read in own for each in read.axes} for own in reads)
    # For each operand, the axes along which only it changes. The matrix is the one with the innermost of those.
    own = first - second - {axis}, second - first - {axis}
    if any(term.factors for term in terms):
        if is_fine:
            return None
    elif not all(own) or not imported("fastk.jit.codegen.target").TARGET.has("byte products"):
        return None  # A fold of integers is as fast, unless one instruction serves several vectors.
    for matrix in sorted([at for at in (0, 1) if own[at]], key=lambda at: -max(own[at])):
        if found := _dot(sources[matrix], terms[matrix], sources[1 - matrix], terms[1 - matrix], axis):
            return Approximation(found[0], Vec.constant(0, F64), found[1])
    return None


def _reads(term: Term) -> list[Access]:
    """What the elements of a term read, or nothing if they depend on a reduction."""
    nodes = ordered([*[each.value for each in term.factors], *([term.integer.vec] if term.integer else [])])
    is_simple = all(node.op != "reduce" for node in nodes)
    return [node.attribute for node in nodes if node.op == "load" and is_simple]


def _is_plain(read: Access, axis: int) -> bool:
    """Whether whole rows lie in memory, each at one stride."""
    in_blocks = any(index.block != 1 and term.axis == axis for index in read.indices for term in index.terms)
    return not in_blocks and not isinstance(read.array, Buffer)


def _dot(matrix: Operand, of_matrix: Term, shared: Operand, of_shared: Term, axis: int) -> list[Vec] | None:
    if not isinstance(matrix, PackedValues):
        planes, vectors = _of_bytes(matrix, of_matrix, axis), _as_codes(shared, axis, _LARGEST_GROUP, 0)
        vectors = vectors or _as_digits(of_shared)
        return planes and vectors and dots.dot(planes, vectors, _LARGEST_GROUP)
    if not (group := _group_of(matrix, axis)):
        return None
    if (vectors := _as_codes(shared, axis, group, _column(matrix).offset) or _as_digits(of_shared)) is None:
        return None
    planes = _planes(matrix, needs_reach=vectors.values.lane == F32)
    if planes and len(planes.planes) * vectors.digits <= _MOST_PRODUCTS:
        return dots.dot(planes, vectors, group)
    assert matrix.decoded
    _, steps, scale, offset = matrix.decoded  # A product that would have saturated is infinite, and so in doubt.
    if offset is not None or (of_shared.integer and of_shared.integer.magnitude >> 24):
        return None
    values = of_shared.integer.to_float(F32) if of_shared.integer else of_shared.factors[0].value
    return dots.dot(steps * scale, Vectors(values), group)


def _numbers(value: Vec) -> list[Vec]:
    return [node for node in ordered([value]) if node.op == "unpacked"]


def _column(packed: Unpacked) -> Index:
    """Each element's place in its packed row."""
    index: Index = _numbers(packed.stored)[0].args[1].attribute.indices[0]
    return index


def _group_of(packed: Unpacked, axis: int) -> int:
    """How many neighbours along `axis` share their scales, up to 32. It is 0 for what the loop cannot read."""
    nodes = _numbers(packed.stored)
    if [term[:2] for term in _column(packed).terms] != [(axis, 1)]:
        return 0
    if any(axis in node.args[0].attribute.axes for node in nodes):
        return 0
    sizes = {field.shared_by for node in nodes for number in node.attribute[0] for field in number} - {1}
    if sizes and all(size % _LARGEST_GROUP == 0 for size in sizes):
        return _LARGEST_GROUP
    return _SMALLEST_GROUP * (_SMALLEST_GROUP in sizes)


# The vectors.


def _digits_of(integer: Exact) -> int:
    """The fewest signed bytes that hold it as digits."""
    ones = enumerate((256**count // 255 for count in itertools.count(1)), 1)
    return next(count for count, each in ones if -128 * each <= integer.low <= integer.high <= 127 * each)


def _as_digits(term: Term) -> Vectors | None:
    if term.integer and not term.factors:
        digits = _digits_of(term.integer)
        return Vectors(term.integer.vec.to(I32), digits) if digits <= 4 else None
    is_float32 = not term.integer and len(term.factors) == 1 and term.factors[0].value.lane == F32
    return Vectors(term.factors[0].value) if is_float32 else None


def _as_codes(shared: Operand, axis: int, group: int, start: object) -> Vectors | None:
    """Packed values that are exactly signed bytes times a float16, whose groups begin where the matrix's do."""
    if not isinstance(shared, PackedValues) or _group_of(shared, axis) < group or _column(shared).offset != start:
        return None
    scheme = shared.packing.scheme
    is_half = shared.packing.scale_type is DataType.F16 and not scheme.tensor_scale and not scheme.has_offsets
    if not is_half or not isinstance(scheme.codes, Integers) or scheme.zero_point:
        return None
    assert shared.decoded
    return Vectors(shared.decoded.steps.to(I32), 1, shared.decoded.scale)


# The matrix.


def _of_bytes(matrix: Operand, term: Term, axis: int) -> Planes | None:
    """An ordinary tensor of integers or codes, whose rows are dense and have one scale each."""
    element, stored = matrix.info.data_type.plain, matrix.stored
    if not isinstance(element, DataType) or not 1 < element.bits <= 8 or not term.integer or term.factors:
        return None
    if stored.op != "load" or [each[:2] for each in stored.attribute.indices[-1].terms] != [(axis, 1)]:
        return None
    if (strides := matrix.info.strides) and abs(strides[-1]) > min(filter(None, map(abs, strides)), default=0):
        return None
    largest, zero = element.max - element.min, -_with(term.integer.vec, stored, element.min).to(I32)
    return Planes([Plane(from_lowest(matrix), largest, zero, _ONE)], None, _ONE * largest, _ONE)


def _with(value: Vec, node: Vec, number: int) -> Vec:
    """`value` where `node` is that number."""
    return rewritten([value], lambda each, _: Vec.constant(number, node.lane) if each is node else None)[0]


def _planes(packed: PackedValues, *, needs_reach: bool) -> Planes | None:
    """The values as sums of bytes times scales, if that is exact for ordinary scales."""
    assert packed.decoded
    scheme, scale_type, (_, steps, scale, offset) = packed.packing.scheme, packed.packing.scale_type, packed.decoded
    codes, stored = scheme.codes, next(node for node in _numbers(steps) if node.attribute[0][0][0].shared_by == 1)
    # A short scale leaves room in a float32 for its product by a byte.
    is_short = scale_type is not DataType.F32 and not scheme.tensor_scale
    if isinstance(codes, Integers) and is_short:
        largest, sign, unit = codes.highest - codes.lowest, -codes.lowest, 1.0
        plane = Plane(stored ^ sign if sign else stored, largest, -_with(steps, stored, sign).to(I32), scale)
        top = 255 if scheme.zero_point else largest if offset is not None else largest // 2 + 1
    elif scheme.zero_point or offset is not None or not (table := as_integers(_values_of(codes))):
        return None
    elif is_short:
        whole, unit = table
        plane, top = _looked_up(stored, whole, scale * unit), max(map(abs, whole))
    else:
        return _by_odd_factors(stored, *table, scale)
    if scale_type is not DataType.F16:
        reach = abs(plane.scale) * top + _if_under(plane.scale, scale, 2.0**-141)
        return Planes([plane], None, reach, dots.grain_of(plane.scale))
    # The scale and the offset are whole multiples of float16s, which several groups may share.
    halves = [_float16_in(each) for each in (scale, offset) if each is not None]
    grain = _least([(each.view(U32) & 0xFF << 23).view(F32) * (unit * 2.0**-10) for each in halves])
    reach = abs(halves[0]) * (top * unit * scheme.largest_level)
    if offset is not None:
        reach += abs(halves[1]) * scheme.largest_level
        return Planes([plane], offset, (reach <= grain.max(2.0**-24) * 2.0**24).select(reach, math.nan), grain)
    assert top * scheme.largest_level <= 1 << 13
    return Planes([plane], None, reach if needs_reach else _ZERO, grain)


def _float16_in(value: Vec) -> Vec:
    ((row, index), (numbers, _)) = next((node.args, node.attribute) for node in _numbers(value))
    return unpacked(row, index, numbers[:1], Vec.from_half)


def _values_of(codes: Codes) -> Sequence[float]:
    """The value of each code, if those are listed or are floats without infinities and NaNs."""
    if isinstance(codes, Listed):
        return codes.code_type + codes.code_type[-1:] * ((1 << codes.bits) - len(codes.code_type))
    if not isinstance(codes, Floats) or codes.format.specials is not Specials.NONE:
        return ()
    return [sign * codes.format.magnitude(code) for sign in (1, -1) for code in range(codes.format.sign_bit)]


def _looked_up(stored: Vec, table: Sequence[int], scale: Vec) -> Plane:
    lowest = min(table)
    unsigned = stored.lookup(np.array([each - lowest for each in table], np.uint8), U8)
    return Plane(unsigned, max(table) - lowest, Vec.constant(-lowest, I32), scale)


def _by_odd_factors(stored: Vec, whole: Sequence[int], unit: float, scale: Vec) -> Planes:
    """Rounding commutes with powers of two. So the codes that share an odd factor also share a rounded product."""
    odd = [abs(each // (each & -each)) if each else 0 for each in whole]
    planes = []
    for factor in sorted(set(odd) - {0}):
        powers = [each // factor * (own == factor) for each, own in zip(whole, odd, strict=True)]
        planes.append(_looked_up(stored, powers, scale * (factor * unit)))
    reach = abs(scale) * (unit * max(map(abs, whole))) + _if_under(scale * unit, scale, 2.0**-126)
    return Planes(planes, None, reach, _least([dots.grain_of(each.scale) for each in planes]))


def _least(grains: Sequence[Vec]) -> Vec:
    """The least that is not 0."""
    return (functools.reduce(Vec.min, [each.view(U32) - 1 for each in grains]) + 1).view(F32)


def _if_under(least: Vec, scale: Vec, limit: float) -> Vec:
    """NaN where the `least` product of a scale may have lost bits to underflow, and otherwise 0."""
    return (scale.not_equal(0) & (abs(least) < limit)).select(math.nan, _ZERO)
