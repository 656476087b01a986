"""Python and NumPy numbers as operands and options: what exact value each stands for."""

import math
import operator
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any, NoReturn, TypeAlias

import numpy as np

from fastk.core.data_type import Kind, element_type
from fastk.core.status import ValidationError


class ValueNeededError(Exception):
    """Arithmetic has asked for the value of the `Variable` at `position`.

    The planner catches this, and makes a plan for that one value instead.
    """

    def __init__(self, position: int) -> None:
        self.position = position


@dataclass(frozen=True)
class Variable:
    """Stands for whatever finite number of this type a call has at `position`."""

    position: int
    type: type
    #: Whether it is an int64 that float64 does not hold. Its bits are then the value's second word.
    is_long: bool = False

    def __float__(self) -> NoReturn:
        raise ValueNeededError(self.position)

    __bool__ = __float__


Real: TypeAlias = int | float | Fraction | np.floating[Any] | Variable
Scalar: TypeAlias = Real | complex

SCALAR_TYPES = (int, float, complex, Fraction, np.generic, Variable)
#: The types of number whose value the native entry can read, as long as float64 holds it exactly.
VARIABLE_TYPES: tuple[type, ...] = (float, int, complex, Fraction, np.float64, np.float32, np.complex128)
VARIABLE_TYPES += (np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64)
MAX_DENOMINATOR = 1 << 20
#: With a numerator under this too, a fraction's nearest float64 stands for it, and rounds to float32 as it does.
MAX_NUMERATOR = 1 << 24
_MAX_BITS = 4096


def as_scalar(value: Any, argument: str) -> Scalar:
    """Check that `value` is a number, or a 0-d array of one, and return the number.

    It keeps its type, which may decide a result's. Arithmetic takes its `plain` form.
    """
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, np.generic):
        element_type(value.dtype, argument)
        return value  # type: ignore[return-value]
    if isinstance(value, float | complex | Variable):
        return value
    if isinstance(value, int | Fraction):
        if max(value.numerator.bit_length(), value.denominator.bit_length()) > _MAX_BITS:
            raise ValidationError(f"{argument} has over {_MAX_BITS} bits; use a shorter number")
        return value
    raise ValidationError(f"{argument} is a {type(value).__name__}; use an int, a float or a Fraction")


def plain(number: Any) -> Scalar:
    """`number` as a Python number. float16 and float32 stay, since `as_fraction` depends on their precision."""
    if isinstance(number, np.generic) and not isinstance(number, np.float16 | np.float32):
        kind = element_type(number.dtype).kind
        return {Kind.INTEGER: int, Kind.FLOAT: float, Kind.COMPLEX: complex}[kind](number)  # type: ignore[no-any-return]
    return int(number) if isinstance(number, int) else number


def as_real(value: object, argument: str) -> Real:
    number = plain(as_scalar(value, argument))
    if is_complex(number):
        raise ValidationError(f"{argument} is {number}; use a real number")
    return number  # type: ignore[return-value]


def as_index(value: Any, argument: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ValidationError(f"{argument} is {value!r}; use an integer") from None


def is_complex(number: object) -> bool:
    return issubclass(number.type if isinstance(number, Variable) else type(number), complex)


def is_readable(value: Any) -> bool:
    """Whether the native entry reads this number as float64s. It recognises most others by their identity."""
    if type(value) is Fraction:
        return abs(value.numerator) < MAX_NUMERATOR and value.denominator <= MAX_DENOMINATOR
    return type(value) in VARIABLE_TYPES and (not isinstance(value, int | np.integer) or abs(int(value)) < 1 << 53)


def is_long_integer(value: Any) -> bool:
    """Whether the native entry reads this number as an int64, since no float64 holds it."""
    is_integer = type(value) in VARIABLE_TYPES and isinstance(value, int | np.integer)
    return is_integer and not is_readable(value) and -(1 << 63) <= int(value) < 1 << 63


def is_finite(number: Real) -> bool:
    return isinstance(number, int | Fraction | Variable) or math.isfinite(number)


@lru_cache(maxsize=1024, typed=True)
def as_fraction(number: Any) -> Fraction:
    """What `number` means in integer arithmetic.

    A float is the simplest fraction with a denominator up to 2**20 that rounds to it, or else
    its exact value.
    """
    if isinstance(number, int | Fraction):
        return Fraction(number)
    if not math.isfinite(number):
        raise ValidationError(f"the scalar {number} has no integer result; use a finite one or a float dtype")
    size: Any = abs(number)
    numerator, denominator = size.as_integer_ratio()
    if denominator > 1:
        # The reals that round to a float lie between its midpoints with its two neighbours.
        low, high = (_midpoint(size, np.nextafter(size, type(number)(end))) for end in (0, math.inf))
        numerator, denominator = _simplest_between(*low, *high) or (numerator, denominator)
    return Fraction(-numerator if number < 0 else numerator, denominator)


def _midpoint(a: Any, b: Any) -> tuple[int, int]:
    """The numerator and denominator of the mean of two floats. `Fraction` would take longer, to reduce them."""
    (a_n, a_d), (b_n, b_d) = a.as_integer_ratio(), b.as_integer_ratio()
    return a_n * b_d + b_n * a_d, 2 * a_d * b_d


def _simplest_between(low_n: int, low_d: int, high_n: int, high_d: int) -> tuple[int, int] | None:
    """The fraction `n / d` of least denominator in an open interval, or `None` if `d` would be too large.

    Its continued fraction has the terms that those of the two ends share, and then the least term that lies between
    theirs.
    """
    previous_n, previous_d, n, d = 0, 1, 1, 0
    while d <= MAX_DENOMINATOR:
        whole = low_n // low_d
        is_last = (whole + 1) * high_d < high_n
        term = whole + is_last
        previous_n, previous_d, n, d = n, d, term * n + previous_n, term * d + previous_d
        if is_last and d <= MAX_DENOMINATOR:
            return n, d
        low_n, low_d, high_n, high_d = high_d, high_n - whole * high_d, low_d, low_n - whole * low_d
    return None


def as_float(number: Any, bits: int = 64) -> float:
    """`number` rounded once to a float of 32 or 64 bits; an overflow gives infinity."""
    try:
        nearest = float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf
    if bits == 64:
        return nearest
    is_inexact = isinstance(number, int | Fraction) and nearest != number
    if is_inexact and not np.float64(nearest).view(np.int64) & 1:
        # Round to odd, so that the rounding to float32 cannot see a tie that the rounding to float64 made.
        nearest = math.nextafter(nearest, math.inf if number > nearest else -math.inf)
    overflows = abs(nearest) >= 2.0**128 - 2.0**103  # Half a last place above the largest float32.
    return math.copysign(math.inf, nearest) if overflows else float(np.float32(nearest))
