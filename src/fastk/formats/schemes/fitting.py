"""Fitting a scale to integer codes by least squares, from the codes that a few trial scales give."""

import math
from collections.abc import Callable, Sequence

from fastk.formats.schemes.block import AT_A_TIME, Block, least, reciprocal
from fastk.formats.schemes.codes import Integers
from fastk.ir.lane import F32, I16, I32
from fastk.ir.vec import Vec

Held = Callable[[Vec], Vec]
#: A block's largest magnitude as an integer.
_FULL = 2**14
#: By how many codes the trial scales move a block's far end.
_MOVES = 0, -1, -0.65, -0.3, 0.3, 0.6, 0.95
_AFFINE_MOVES = (0, 0), (0.4, 0.4), (-0.4, 0.4), (0.4, -0.4), (-0.4, -0.4), (0.9, 0), (0, 0.9), (0.9, 0.9), (0, -0.8)


def symmetric(block: Block, codes: Integers, plain: Vec, largest: Vec, held: Held) -> Vec:
    """A better scale than the `plain` one, unless that has saturated. `held` rounds a scale to its type.

    The values are cut to 15 bits, so that a vector holds twice as many and all sums are exact.
    """
    unit = (largest * (1 / _FULL)).copysign(plain)
    values = (block.values * reciprocal(unit)).round_to(I32).saturate_to(I16)
    end, terms = codes.largest + (not codes.signed), []
    for move in _MOVES:
        factor, held_values = round((end + move) * 2**15 / _FULL), values
        # Bounding the values, and not their codes, lets LLVM see 16-bit products in both sums.
        if (most := int((codes.largest + 0.49) * 2**15 / factor)) < _FULL:
            held_values = held_values.min(most)
        if (most := int((codes.largest + 1.49) * 2**15 / factor)) < _FULL:
            held_values = held_values.max(-most)
        whole = held_values.mul_fractions(factor)
        terms += [values.mul_wide(whole), whole.mul_wide(whole)]
    sums, candidates = [each.to(F32) for each in block.totals(terms)], []
    for products, squares in zip(sums[::2], sums[1::2], strict=True):
        step = products / squares.max(1)
        candidates.append((-step * products, step))
    return held((abs(plain) * end < largest * 0.99).select(plain, least(candidates)[1] * unit))


def affine(block: Block, codes: Integers, plain: Vec, low: Vec, held: Held, highest: float = math.inf) -> Sequence[Vec]:
    """A scale and the value of the code 0, which is at most `highest`, from `plain` ones that span the block."""
    assert block.size
    unit, size, candidates = reciprocal(plain), block.size, []
    above = (block.values - low) * unit
    (total,) = block.totals([above])
    for down, up in _AFFINE_MOVES:
        stretch = 1 + (down + up) / codes.highest
        steps = above * stretch - down
        whole = codes.clamped(steps).rint()
        miss = steps - whole
        wholes, squares, products, errors = block.totals([whole, whole * whole, whole * miss, miss * miss])
        misses = total * stretch - down * size - wholes
        # The line `growth * whole + shift` is fitted to the misses.
        shift = (misses * squares - wholes * products) * reciprocal(squares * size - wholes * wholes)
        if highest < math.inf:
            shift = shift.min((highest - low) * (unit * stretch) - down)
        left = products - shift * wholes
        growth = left * reciprocal(squares)
        error, step = errors + shift * (shift * size - 2 * misses) - growth * left, plain * (1 / stretch)
        candidates.append((error * stretch**-2, held(step * (1 + growth)), held(low + step * (shift + down))))
    return least(candidates)[1:]


def best_levels(block: Block, codes: Integers, tried: Sequence[Sequence[Vec]], units: Sequence[Vec]) -> Sequence[Vec]:
    """Each of `tried` has a scale and perhaps a minimum's size, counted in `units`. The one with the least error."""
    squares = []
    for level, *minimum in tried:
        above, scale = block.values + minimum[0] * units[1] if minimum else block.values, level * units[0]
        miss = above - codes.clamped(above * reciprocal(scale)).rint() * scale
        squares.append(miss * miss)
    errors = [each for first in range(0, len(tried), AT_A_TIME) for each in block.totals(squares[first:][:AT_A_TIME])]
    return least([(error, *levels) for error, levels in zip(errors, tried, strict=True)])[1:]
