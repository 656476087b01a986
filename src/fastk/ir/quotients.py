"""`Quotient`: the question that a long division answers, as a record that native code reads."""

from typing import NamedTuple

from fastk.ir.lane import F64, I64
from fastk.ir.vec import Vec

#: The bits of an answer for a float64: those that it keeps, and two to round by.
FLOAT_BITS = 55
#: The place of the last of those in a subnormal.
LEAST_PLACE = -1076


class Product(NamedTuple):
    """`multiple * 2**exponent`, times the floats with these indices."""

    is_below: bool
    multiple: int
    exponent: int
    factors: list[int]


class Quotient(NamedTuple):
    """The sum of the products that are not below, over the positive sum of those that are.

    The answer is its size in units of `2**place`, rounded to odd. For an integer the place is -2. Word 0 has the low 64
    bits. Word 1 has the next two, then one that tells whether any others are set, the sign at bit 7, and the place.
    """

    is_for_float: bool
    products: list[Product]


def scaled_by_power(whole: Vec, exponent: Vec) -> Vec:
    """`whole * 2**exponent` as a float64, in two products, since the power alone may lie outside that type."""
    exponent = exponent.min(1100)
    halves = exponent >> 1, exponent - (exponent >> 1)
    first, second = ((each + 1023 << 52).view(F64) for each in halves)
    return whole.to(I64).to(F64) * first * second
