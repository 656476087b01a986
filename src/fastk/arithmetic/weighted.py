"""Integers times known weights, added in the narrowest lanes that hold the total."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from fastk.arithmetic.exact import Exact, lane_for
from fastk.ir.lane import I16, I32, Lane
from fastk.ir.vec import Vec


def weighted_sum(
    terms: Sequence[tuple[Exact, int]], constant: int, low: int, high: int, *, is_for_floats: bool = False
) -> Exact:
    """The total lies in `[low, high]`, though partial sums may wrap. `is_for_floats` favours 32-bit lanes."""
    lane, weights = lane_for(low, high), sorted([weight for _, weight in terms])
    if not constant and weights in ([1], [1, 1], [-1, 1]):
        (total, _), *others = sorted(terms, key=lambda term: -term[1])
        for term, weight in others:  # `Exact` remembers the terms, so that a saturating store is one instruction.
            total = total + term if weight > 0 else total - term
        return Exact(total.vec, low, high, total.terms)
    if len(terms) > 2 and lane.bits == 16 and is_for_floats:
        lane = I32
    # One instruction multiplies and adds two 16-bit terms. An odd one out gets a partner of weight 0.
    short = [term for term in terms if lane.bits == 32 and term[0].fits(I16) and I16.min <= term[1] <= I16.max]
    parts = [_times(*term, lane) for term in terms if not any(term is each for each in short)]
    if len(short) % 2:
        short.append((short[-1][0], 0))
    for (a, p), (b, q) in zip(short[::2], short[1::2], strict=True):
        parts.append(a.vec.to(I16).add_products(b.vec.to(I16), Vec.parameter(q << 16 | p & 0xFFFF, I32)).view(lane))
    if constant or not parts:
        parts.append(Vec.parameter(constant, lane))
    return Exact(reduce(add, parts), low, high)


def _times(term: Exact, weight: int, lane: Lane) -> Vec:
    value = term.vec.to(lane)
    return value if weight == 1 else -value if weight == -1 else value * Vec.parameter(weight, lane)
