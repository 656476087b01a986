"""Tables of bytes whose entries lie on a line, as those of a gain or a new scale do.

A product in 16 bits takes one instruction, where a look-up without AVX-512 takes 16 shuffles, and the definition takes
floats. The line is searched for, and used only if it gives every entry.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastk.core.arrays import Array
from fastk.ir.lane import I16, U8, U16
from fastk.ir.vec import Vec

#: The weight of arithmetic, or of a look-up, above which a line is clearly faster.
LINE_PAYS = 28
_CODES = np.arange(256)
#: The factors that are tried on either side of the best fit.
_NEARBY = np.arange(-16, 17)


class _Line(NamedTuple):
    """`(code * factor >> 8) + offset`, plus `nudge` where its whole part is odd, with `shift` fraction bits."""

    factor: int
    offset: int
    shift: int
    #: It sends ties to even.
    nudge: int

    def at(self, code: Vec) -> Vec:
        value = Vec.constant(0, U8).join(code).mul_high(Vec.parameter(self.factor, U16))
        offset = Vec.parameter(abs(self.offset), U16)
        value = value.add_saturated(offset) if self.offset > 0 else value.sub_saturated(offset)
        if self.nudge:
            value = value.add_saturated((value >> self.shift & 1) * Vec.parameter(self.nudge, U16))
        return (value >> self.shift).view(I16).saturate_to(U8)


def _fitted(entries: Array) -> _Line | None:
    """The line through ascending entries, of which those at either end may have been clamped.

    For each factor near the least-squares slope, the entries bound the offset from both sides.
    """
    above, below = entries > entries[0], entries < entries[-1]
    if len(inner := np.flatnonzero(above & below)) < 2:
        return None
    centred = inner - inner.mean()
    slope = (centred * entries[inner]).sum() / (centred * centred).sum()
    shift = 8 - int(slope).bit_length()
    if shift < 1 or np.ptp(entries[inner] - slope * inner) > 2:
        return None
    factors = (round(slope * 2 ** (8 + shift)) + _NEARBY * -(-256 // len(inner))).clip(0, U16.max)
    products = _CODES * factors[:, None] >> 8
    for nudge in 0, 1, 2, 4:
        first, after = ((each << shift) - nudge * (1 - each % 2) for each in (entries, entries + 1))
        least, most = (first - products)[:, above].max(1), (after - 1 - products)[:, below].min(1)
        for at in np.flatnonzero((least <= most) & (abs(least) <= U16.max) & (nudge < 1 << shift))[:1]:
            return _Line(int(factors[at]), int(least[at]), shift, nudge)
    return None


def line_of(table: Array) -> Callable[[Vec], Vec] | None:
    """A function for `table[code]`, on unsigned bytes. Signed ones are in order once their top bits are flipped."""
    for flip_codes, flip_entries in itertools.product((0, 0x80, 0xFF, 0x7F), (0, 0x80)):
        entries = table[_CODES ^ flip_codes].astype(np.int64) ^ flip_entries
        if (np.diff(entries) >= 0).all() and (line := _fitted(entries)):
            low, high = (Vec.parameter(int(each), U8) for each in entries[[0, -1]])
            return partial(_clamped, line, flip_codes, flip_entries, low, high)
    return None


def _clamped(line: _Line, flip_codes: int, flip_entries: int, low: Vec, high: Vec, code: Vec) -> Vec:
    return line.at(code ^ flip_codes).max(low).min(high) ^ flip_entries
