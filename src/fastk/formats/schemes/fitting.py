"""Fitting a scale to integer codes by least squares, from the codes that a few trial scales give."""

from collections.abc import Callable, Sequence

from fastk.formats.schemes.block import Block, least, reciprocal
from fastk.formats.schemes.codes import Integers
from fastk.ir.lane import F32, I16, I32
from fastk.ir.vec import Vec

Held = Callable[[Vec], Vec]
#: A block's largest magnitude as an integer.
_FULL = 2**14
#: By how many codes the trial scales move a block's far end.
_MOVES = 0, -1, -0.7, -0.35, 0.35, 0.7, 1.1
_AFFINE_MOVES = (0, 0), (0.4, 0.4), (-0.4, 0.4), (0.4, -0.4), (-0.4, -0.4), (0.9, 0), (0, 0.9), (0.9, 0.9)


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


def affine(block: Block, codes: Integers, plain: Vec, low: Vec, held: Held) -> Sequence[Vec]:
    """A scale and the value of the code 0, from `plain` ones that span the block."""
    assert block.size
    unit, share, candidates = reciprocal(plain), 1 / block.size, []
    above = (block.values - low) * unit
    (total,) = block.totals([above])
    for down, up in _AFFINE_MOVES:
        stretch = 1 + (down + up) / codes.highest
        steps = above * stretch - down
        whole = codes.clamped(steps).rint()
        miss = steps - whole
        wholes, squares, products, errors = block.totals([whole, whole * whole, whole * miss, miss * miss])
        misses = total * stretch - down * block.size - wholes
        covariance = products - wholes * misses * share
        growth = covariance * reciprocal(squares - wholes * wholes * share)
        error = errors - misses * misses * share - growth * covariance
        step, start = plain * (1 / stretch), (misses - growth * wholes) * share + down
        candidates.append((error * stretch**-2, held(step * (1 + growth)), held(low + step * start)))
    return least(candidates)[1:]


def best_pair(block: Block, codes: Integers, pairs: Sequence[Sequence[Vec]], units: Sequence[Vec]) -> Sequence[Vec]:
    """Of `pairs` of a scale and a minimum's size, counted in their `units`, the one with the least error."""
    misses = []
    for level, minimum in pairs:
        above, scale = block.values + minimum * units[1], level * units[0]
        misses.append(above - codes.clamped(above * reciprocal(scale)).rint() * scale)
    errors = [each for first in (0, 4) for each in block.totals([miss * miss for miss in misses[first : first + 4]])]
    return least([(error, *pair) for error, pair in zip(errors, pairs, strict=True)])[1:]
