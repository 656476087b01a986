"""`Form`: what is known of a quantization apart from its values. One plan serves all quantizations of one form."""

import itertools
from functools import cache, lru_cache
from typing import Any, NamedTuple

from fastk.core.data_type import DataType

#: Scales between these two are modest.
LEAST_MODEST_SCALE, MOST_MODEST_SCALE = 2.0**-60, 2.0**60
#: The bits in the magnitude of each type of codes. A zero point's are rounded up to these, so that there are few forms.
_CODE_BITS = 0, 1, 2, 3, 4, 7, 8, 15, 16, 31, 32, 64
_ROUNDED_UP = [next(bits for bits in _CODE_BITS if bits >= length) for length in range(65)]
_numbers = itertools.count(1)


class Form(NamedTuple):
    axis: int | None
    block_size: int | None
    #: The dimensions of the array of scales.
    ndim: int
    code_type: DataType | None
    #: Only with positive scales are codes in the order of their values.
    has_positive_scales: bool
    #: Whether the scales are positive, and far from overflow and underflow.
    has_modest_scales: bool
    has_one_zero_point: bool
    #: The zero points lie in `[-2**negative_bits, 2**positive_bits)`. `negative_bits` is -1 if none is negative.
    negative_bits: int
    positive_bits: int

    @property
    def is_symmetric(self) -> bool:
        """Whether every zero point is 0."""
        return (self.negative_bits, self.positive_bits) == (-1, 0)


@cache
def numbered_form(*fields: Any) -> tuple[int, Form]:
    """The number by which the native entry knows the form with these fields, and that form."""
    return next(_numbers), Form(*fields)


def zero_point_bits(low: int, high: int) -> tuple[int, int]:
    """The `negative_bits` and `positive_bits` of zero points from `low` to `high`."""
    negative_bits = _ROUNDED_UP[(~low).bit_length()] if low < 0 else -1
    positive_bits = _ROUNDED_UP[high.bit_length()] if high > 0 else 0
    return negative_bits, positive_bits


@lru_cache(maxsize=1024)
def per_tensor_form(codes: DataType | None, is_positive: bool, is_modest: bool, zero_point: int) -> tuple[int, Form]:
    return numbered_form(None, None, 0, codes, is_positive, is_modest, True, *zero_point_bits(zero_point, zero_point))
