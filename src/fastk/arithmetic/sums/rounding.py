"""A row's exact sum, or its mean, rounded once."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from fastk.arithmetic.exact import Exact
from fastk.arithmetic.floating import made_odd, two_sum
from fastk.arithmetic.rounding import IntegerResult, from_float
from fastk.arithmetic.sums import floats, integers
from fastk.arithmetic.sums.floats import ROUNDING, Approximation
from fastk.arithmetic.sums.terms import Term, amounts_of, float_digits
from fastk.core.data_type import DataType
from fastk.ir.lane import BOOL, F64, U64, Lane
from fastk.ir.reducer import ExactSum, row_state
from fastk.ir.vec import Vec

#: Under this size, a product or a quotient may have lost what it lacks to underflow.
_LEAST_SAFE_SUM = 2.0**-800


class SumRounding(NamedTuple):
    """How a value becomes a result, given the nearest float64 and what that lacks."""

    #: Two values have the same result if their keys have the same bits.
    key: Callable[..., Vec]
    #: Whether the estimate needs two float64s. If not, `key` can also be called with the first alone.
    is_fine: bool
    #: The result for a key.
    stored: Callable[[Vec], Vec] = lambda key: key
    integer_type: DataType | None = None

    @staticmethod
    def to_integers(element: DataType) -> "SumRounding":
        if element.bits > 32:
            return SumRounding(lambda high, low: _whole(high, low).stored(element), True, integer_type=element)
        result = IntegerResult(element)
        return SumRounding(lambda *parts: from_float(made_odd(*parts), result), False, integer_type=element)


def _whole(high: Vec, low: Vec) -> Exact:
    """`high + low` rounded to nearest even. Where `low` reaches 1/2, `high` is an even integer already."""
    high, bound = high.bounded(Vec.constant(2.0**65, F64)), 1 << 65
    nearest, step = high.rint(), Vec.constant(0.5, F64).copysign(low)
    nearest = ((high - nearest).equal(step) & low.not_equal(0)).select(high + step, nearest)
    rest = low.bounded(Vec.constant(2.0**13, F64)).rint()
    return Exact.of_float(nearest, bound) + Exact.of_float(rest, 1 << 13)


def _is_undecided(value: Approximation, rounding: SumRounding) -> Vec:
    """Whether the two ends of the error interval round to different results."""
    high, low, error = value
    if rounding.is_fine:
        margin = error + abs(low) * ROUNDING
        ends = [rounding.key(*two_sum(high, each)) for each in (low - margin, low + margin)]
    else:
        margin = error + abs(high) * (2 * ROUNDING)
        ends = [rounding.key(each) for each in (high - margin, high + margin)]
    lane = Lane("u", ends[0].lane.bits)
    return error.not_equal(0) & ends[0].view(lane).not_equal(ends[1].view(lane)) | ~(abs(high) + error < math.inf)


def _of_digits(digits: Sequence[Vec]) -> Approximation:
    *lower, top = digits
    parts = float_digits([*lower, top & 0xFFFFFFFF, top >> 32], 32)
    return Approximation.of_sum(parts[::-1]).in_multiples(Vec.constant(1, F64))


class _Estimated(NamedTuple):
    """Unless there is a `doubt`, `high` and what it lacks round as the exact value does."""

    high: Vec
    low: Vec
    doubt: Vec


def _short_quotient(digits: Sequence[Vec], count: Vec) -> _Estimated:
    """For two digits. While a float64 holds the sum, one division rounds correctly and its remainder is exact."""
    lower, top = digits
    whole = (top << 32 | lower).to(F64)
    high = whole / count
    low = (count > 0).select((-high).fma(count, whole) * (1 / count), 0)
    return _Estimated(high, low, (top + (1 << 20)).view(U64) >= 1 << 21)


def _scaled(estimate: Approximation, term: Term, count: Vec | None, rounding: SumRounding) -> _Estimated:
    """The estimate of a sum, times the term's scales, and over its denominator and the `count`."""
    value, plain = estimate.normalized(), estimate.high
    if term.scales:
        scale = reduce(operator.mul, [each.to(F64) for each in term.scales])
        value, plain = value.times(scale), plain * scale
    divisors = [Vec.parameter(term.denominator, F64)] * (term.denominator > 1) + ([] if count is None else [count])
    value = reduce(Approximation.over, divisors, value)
    doubt, has_float64 = _is_undecided(value, rounding), any(each.value.lane == F64 for each in term.factors)
    if (term.scales or divisors) and has_float64:
        size = abs(estimate.high + estimate.low)
        doubt |= (size > 0) & (size.min(abs(value.high)) < _LEAST_SAFE_SUM)

    if not has_float64:  # Float64 holds any sum of narrower floats, so an estimate that is not finite is the result.
        is_special = ~(abs(plain) < math.inf)
    elif len(term.factors) + bool(term.integer) <= 2:  # With a third, the NaN could be an overflow times zero.
        is_special = estimate.error.is_nan()
    else:
        is_special = Vec.constant(0, BOOL)
    if count is not None:
        is_special, plain = is_special | count.equal(0), plain / count
    return _Estimated(is_special.select(plain, value.high), is_special.select(0, value.low), doubt & ~is_special)


def total(term: Term, count: Vec | None, rounding: SumRounding, estimate: Approximation | None = None) -> Vec:
    """The stored sum of each row, divided by its `count` of elements if there is one.

    `estimate` may give the sum without the term's scales. Where that is not finite, the row is in doubt.
    """
    if estimate:
        is_known = abs(estimate.high) + estimate.error < math.inf
        high, low, doubt = _scaled(estimate, term, count, rounding)
        estimated = _Estimated(high, low, doubt | ~is_known)
    elif term.factors:
        estimated = _scaled(floats.total(term, 1 + rounding.is_fine), term, count, rounding)
    else:
        assert term.integer
        digits, is_plain = integers.total(term.integer), not term.scales and term.denominator == 1
        if is_plain and count is None and rounding.integer_type:
            return integers.stored(digits, rounding.integer_type)
        if is_plain and term.integer.magnitude <= 1 << 16:
            estimated = _short_quotient(digits, Vec.constant(1, F64) if count is None else count)
        else:
            estimated = _scaled(_of_digits(digits), term, count, rounding)
    amounts, exact = amounts_of(term)
    return settled(*estimated, amounts, exact._replace(length=1 if count is None else None), rounding)


def settled(high: Vec, low: Vec, doubt: Vec, amounts: Sequence[Vec], exact: ExactSum, rounding: SumRounding) -> Vec:
    """The stored result: from the estimate, or for rows in `doubt` from the exact sum of the `amounts`."""
    return rounding.stored(rounding.key(*row_state(exact, high, low, doubt, *amounts)))
