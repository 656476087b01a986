"""Fitting a scale to integer codes by least squares, from the codes that a few trial scales give."""

from collections.abc import Callable, Sequence

from fastk.formats.schemes.block import Block, least, reciprocal
from fastk.formats.schemes.codes import Integers
from fastk.ir.vec import Vec

Held = Callable[[Vec], Vec]
#: By how many codes the trial scales move a block's far end.
_MOVES = 0, -1, -0.7, -0.35, 0.35, 0.7, 1.1
_AFFINE_MOVES = (0, 0), (0.4, 0.4), (-0.4, 0.4), (0.4, -0.4), (-0.4, -0.4), (0.9, 0), (0, 0.9), (0.9, 0.9)


def symmetric(block: Block, codes: Integers, plain: Vec, held: Held) -> Vec:
    """A scale whose error is at most that of the `plain` one. `held` rounds it to its type."""
    unit, candidates = reciprocal(plain), []
    for move in _MOVES:
        stretch = 1 + move / (codes.largest + 1)
        steps = block.values * (unit * stretch)
        whole = codes.clamped(steps).rint()
        miss = steps - whole
        squares, products, errors = block.totals([whole * whole, whole * miss, miss * miss])
        scale = held(plain * (1 + products * reciprocal(squares)) * (1 / stretch))
        growth = scale * (unit * stretch) - 1
        candidates.append(((errors + growth * (growth * squares - 2 * products)) * stretch**-2, scale))
    return least(candidates)[1]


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
