"""From operands to the `Term`s of a sum, and from a result's type to its `SumRounding`."""

from collections.abc import Sequence
from fractions import Fraction
from functools import reduce

from fastk.arithmetic import strategies
from fastk.arithmetic.computed import exact_value, is_exact, types_of
from fastk.arithmetic.exact import check_width
from fastk.arithmetic.floating import made_odd
from fastk.arithmetic.formulas import Formula
from fastk.arithmetic.operand import Operand, numbers_of
from fastk.arithmetic.quantized import centred, scale_of
from fastk.arithmetic.sums.rounding import SumRounding
from fastk.arithmetic.sums.terms import Factor, Term
from fastk.core.data_type import DataType, ElementType, Kind
from fastk.core.scalars import ValueNeededError
from fastk.formats import codec
from fastk.formats.registry import UserFormat
from fastk.ir.lane import F32, F64, Lane
from fastk.ir.reducer import MOST_DIVISOR_BITS
from fastk.ir.vec import Vec
from fastk.kernels import evaluation
from fastk.kernels.reduction import Rows

_PRECISIONS: dict[ElementType, int] = {DataType.BF16: 8, DataType.F16: 11, DataType.F32: 24, DataType.F64: 53}
#: SumRounding to odd in float64 first changes nothing for a format of up to so many bits.
_WIDEST_ROUNDED_ONCE = 50


def of_floats(value: Vec, precision: int | None = None) -> Term:
    return Term(factors=(Factor(value, precision or value.lane.fraction_bits + 1),))


def _of_formula(formula: Formula, *, is_beside_floats: bool) -> Term:
    """A quotient by an array is first rounded to float64, since an exact sum of those has no bounded size."""
    if formula.denominator or formula.divisor:
        return of_floats(strategies.to_float(formula, F64))
    known, denominator = formula.as_ratio()
    if denominator:  # Only a known number can be divided by exactly.
        raise ValueNeededError(next(each for each in formula.unknowns if each.is_inverted).position)
    below = known.unit.denominator
    if is_beside_floats and below // (below & -below) >> MOST_DIVISOR_BITS:
        return of_floats(strategies.to_float(formula, F64))
    check_width(int(known.magnitude * below))
    return Term(known.in_units(Fraction(1, below)), denominator=below)


def _of_operand(x: Operand, rows: Rows, lane: Lane | None) -> Term:
    """`lane` is the one in which the floats beside it are computed, if there are any."""
    element, q = x.info.data_type, x.info.quantization
    if is_exact(x) and not (lane and numbers_of(x)):
        return _of_formula(exact_value(x), is_beside_floats=lane is not None)
    if numbers_of(x):
        return of_floats(evaluation.float_value(x, lane or F64))
    if q is None:
        precision = 53 if isinstance(element, UserFormat) else _PRECISIONS.get(element, element.bits)
        return of_floats(evaluation.float_value(x, codec.compute_lane(element)), precision)
    scale = scale_of(x.info, F32)
    if element.has_float_codes:
        return Term(factors=(Factor(codec.decode(x.stored, element.plain, F32), element.bits), Factor(scale, 24)))
    # A scale that is constant along a row is applied once, to the sum.
    varies = q.axis is not None and (q.block_size or q.axis - x.info.ndim in rows.from_end)
    return Term(centred(x, 16), (Factor(scale, 24),)) if varies else Term(centred(x, 16), scales=(scale,))


def factors_of(sources: Sequence[Operand], rows: Rows) -> list[Term]:
    """The term of each real operand of a product. A list of numbers means what it would in `mul`."""
    floats = [each for each in types_of(sources) if each.kind is not Kind.INTEGER]
    lane = codec.compute_lane(*floats) if floats else None
    return [_of_operand(each, rows, lane) for each in sources]


def parts_of(sources: Sequence[Operand], rows: Rows) -> list[Term]:
    """The real part, and for a complex operand the imaginary one."""
    if sources[0].info.data_type.kind is Kind.COMPLEX:
        return [of_floats(sources[0].stored.real()), of_floats(sources[0].stored.imag())]
    return [reduce(Term.times, factors_of(sources, rows))]


def rounding_to(element: ElementType) -> SumRounding:
    """A complex type is rounded as its parts are."""
    element = {DataType.C64: DataType.F32, DataType.C128: DataType.F64}.get(element, element)  # type: ignore[arg-type]
    if isinstance(element, DataType) and element.kind is Kind.INTEGER:
        return SumRounding.to_integers(element)
    if element.bits > _WIDEST_ROUNDED_ONCE:
        return SumRounding(lambda high, _: high, True, lambda value: codec.encode(value, element))
    if isinstance(element, UserFormat):  # Its function sees only final values, since it may refuse others.
        return SumRounding(made_odd, True, lambda value: codec.encode(value, element))
    return SumRounding(lambda *parts: codec.encode(made_odd(*parts), element), False)
