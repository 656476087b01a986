"""Fitting a scale to integer codes by least squares, from the codes that a few trial scales give."""

import math
from collections.abc import Callable, Sequence

from fastk.ir.lane import F32, I16, I32
from fastk.ir.vec import Vec
from fastk.quantization.schemes.block import SourceBlock, least_error, reciprocal
from fastk.quantization.schemes.codes import Integers

#: Rounds a scale to the type in which it is stored.
Rounder = Callable[[Vec], Vec]
#: The integer that stands for a block's largest magnitude in `symmetric`.
_FULL = 2**14
#: Each trial of `symmetric` maps the largest magnitude this many codes beyond the last code.
_MOVES = 0, -1, -0.65, -0.3, 0.3, 0.6, 0.95
#: Each trial of `affine` maps the minimum this many codes below the first code, and the maximum above the last.
_AFFINE_MOVES = (0, 0), (0.4, 0.4), (-0.4, 0.4), (0.4, -0.4), (-0.4, -0.4), (0.9, 0), (0, 0.9), (0.9, 0.9), (0, -0.8)


def symmetric(block: SourceBlock, codes: Integers, plain: Vec, largest: Vec, rounded: Rounder) -> Vec:
    """The best scale for codes around zero. A `plain` scale that has saturated is kept.

    The values are cut to 15 bits, so that a vector holds twice as many and all sums are exact.
    """
    unit = (largest * (1 / _FULL)).copysign(plain)
    values = (block.values * reciprocal(unit)).round_to(I32).saturate_to(I16)
    end, terms = codes.largest + (not codes.signed), []
    for move in _MOVES:
        factor, clamped = round((end + move) * 2**15 / _FULL), values
        # Clamping the values, and not their codes, lets LLVM see 16-bit products in both sums.
        if (most := int((codes.largest + 0.49) * 2**15 / factor)) < _FULL:
            clamped = clamped.min(most)
        if (most := int((codes.largest + 1.49) * 2**15 / factor)) < _FULL:
            clamped = clamped.max(-most)
        trial = clamped.mul_fractions(factor)
        terms += [values.mul_wide(trial), trial.mul_wide(trial)]
    sums, candidates = [each.to(F32) for each in block.totals(terms)], []
    for products, squares in zip(sums[::2], sums[1::2], strict=True):
        # The error lacks the sum of the squared values, which is the same for all trials.
        step = products / squares.max(1)
        candidates.append((-step * products, step))
    return rounded((abs(plain) * end < largest * 0.99).select(plain, least_error(candidates)[1] * unit))


def affine(
    block: SourceBlock, codes: Integers, plain: Vec, low: Vec, rounded: Rounder, highest: float = math.inf
) -> Sequence[Vec]:
    """The best scale, and the best value for the code 0, which is at most `highest`.

    The trials start from the scale `plain` and the value `low`, with which the codes just span the block.
    """
    assert block.size
    unit, size, candidates = reciprocal(plain), block.size, []
    above = (block.values - low) * unit
    (total,) = block.totals([above])
    for down, up in _AFFINE_MOVES:
        stretch = 1 + (down + up) / codes.highest
        steps = above * stretch - down
        trial = codes.clamped(steps).rint()
        residual = steps - trial
        trials, squares, products, errors = block.totals([trial, trial * trial, trial * residual, residual * residual])
        residuals = total * stretch - down * size - trials
        # The line `growth * trial + shift` is fitted to the residuals.
        shift = (residuals * squares - trials * products) * reciprocal(squares * size - trials * trials)
        if highest < math.inf:
            shift = shift.min((highest - low) * (unit * stretch) - down)
        left = products - shift * trials
        growth = left * reciprocal(squares)
        error, step = errors + shift * (shift * size - 2 * residuals) - growth * left, plain * (1 / stretch)
        candidates.append((error * stretch**-2, rounded(step * (1 + growth)), rounded(low + step * (shift + down))))
    return least_error(candidates)[1:]


def best_levels(
    block: SourceBlock, codes: Integers, tried: Sequence[Sequence[Vec]], units: Sequence[Vec]
) -> Sequence[Vec]:
    """The item of `tried` with the least error. Each is a scale and perhaps a negated minimum, counted in `units`."""
    residuals = []
    for level, *minimum in tried:
        above = block.values + minimum[0] * units[1] if minimum else block.values
        scale = level * units[0]
        residuals.append(above - codes.clamped(above * reciprocal(scale)).rint() * scale)
    errors = block.squared_errors(residuals)
    return least_error([(error, *levels) for error, levels in zip(errors, tried, strict=True)])[1:]
