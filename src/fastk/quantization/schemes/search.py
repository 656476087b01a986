"""The search for the scale with the least weighted squared error. It serves every scheme.

A *trial* gives each value its nearest code under some scale. Two or three sums then tell which scale suits those codes
best, and what error that scale has once it is rounded for storage. The first round spreads its trials over all the
scales that could win, and later rounds try the neighbours of the best.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fastk.ir.lane import F32, I32
from fastk.ir.vec import Vec, VecLike
from fastk.quantization.schemes.block import SourceBlock
from fastk.quantization.schemes.codes import Codes, Floats, Integers, Listed
from fastk.quantization.schemes.scales import E4M3, E8M0, binade, exact_reciprocal

Rounder = Callable[[Vec], Vec]
#: Each trial of a round moves the scale by its first number, and any minimum or zero point by its second.
Moves = Sequence[tuple[float, float]]

#: By the bits of the sums: a smaller gain over the plain scale could be their rounding.
_LEAST_GAINS = {32: 2.0**-21, 64: 2.0**-32}
#: So many steps saturate any codes that gain from a search.
_MOST_STEPS = 2.0**64
#: The least weight, as a share of the block's greatest. Among values without importance, all count alike.
_LEAST_WEIGHT = 2.0**-30
#: By the bits of a code: a range of fewer standard deviations to each side than this is never the best.
_LEAST_DEVIATIONS = {1: 0.7, 2: 1.0, 3: 1.6, 4: 2.2, 5: 2.7, 6: 3.1, 7: 3.4, 8: 3.7}
#: By the bits of a code: scales that differ by less than this share give much the same codes.
_RESOLUTIONS = {1: 0.3, 2: 0.2, 3: 0.12, 4: 0.085, 5: 0.07, 6: 0.07}
#: A block with up to so many values may do best with only its inner codes.
_FEW_VALUES = 12
_GOLDEN = (math.sqrt(5) - 1) / 2


class Fit(NamedTuple):
    """A code stands for `(code - zero_point) * scale + minimum`. A scheme has at most one of the last two."""

    scale: Vec
    minimum: Vec | None = None
    zero_point: Vec | None = None


class Storage(NamedTuple):
    """The functions that round a scale and a minimum to the nearest that a scheme can store."""

    scale: Rounder
    minimum: Rounder | None = None
    #: Whether the plain scale has the sign that gives the largest magnitude the lowest code.
    is_signed: bool = False


class _Effort(NamedTuple):
    """The trials of a search. They were fitted to a brute-force search, on normal and on heavy-tailed values."""

    #: The first round has so many `trials`, from `least` to `most` times one that just clips no value.
    least: float
    most: float
    trials: int
    #: The trials in each later round.
    later: tuple[int, ...] = ()
    #: Whether the first round also reaches down to the `_LEAST_DEVIATIONS`, to clip outliers.
    clips: bool = True


def _effort(block: SourceBlock, codes: Codes, plain: Fit, storage: Storage) -> _Effort:
    size, bits = block.size, codes.bits
    is_mx = block.scale_type is E8M0 and bits >= 4 and isinstance(codes, Floats | Integers)
    if is_mx and size and 16 <= size <= 64 and block.importance is None:
        return _Effort(0.75, 1.5, 2, clips=False)  # These are the powers of two on either side.
    if bits > 4 and not isinstance(codes, Integers | Listed):  # A float's error repeats with each octave.
        return _Effort(0.95, 1.85, 8 if size else 6, clips=False)
    is_shifted = plain.minimum is not None or plain.zero_point is not None
    if storage.is_signed or plain.minimum is not None or (bits > 4 and isinstance(codes, Integers)):
        return _narrow_effort(block, codes, is_shifted)
    return _wide_effort(block, codes, is_shifted)


def _narrow_effort(block: SourceBlock, codes: Codes, is_shifted: bool) -> _Effort:
    """For codes that are fine or already fit the block's ends, so that their range must move by about one code."""
    step, is_long = 2.0 ** (1 - codes.bits), not block.size or block.size > 64
    trials = 11 if is_shifted else 4 if codes.bits <= 4 and isinstance(codes, Integers) else 5
    least, most, later = max(1 - step, 0.8), 1 + step, (2,) if is_shifted or is_long else ()
    if block.importance is not None:  # A few heavy values gain much from a scale that happens to hit them.
        most += 0.6 * step
        trials, later = (trials + 5, (2,)) if isinstance(codes, Integers) else (trials + 2, later)
    return _Effort(least, most, trials, later, clips=codes.bits < 4 or is_long)


def _wide_effort(block: SourceBlock, codes: Codes, is_shifted: bool) -> _Effort:
    """For few codes. The fewer values a block has, the more it gains from leaving the outer codes unused."""
    size, is_weighted = block.size, block.importance is not None
    most = 1.2 + 0.2 * is_weighted if isinstance(codes, Integers) else 1.6 if isinstance(codes, Floats) else 2
    if not size:
        return _Effort(0.85, most, 8, (4, 2)) if is_shifted else _Effort(0.85, most, 6, (3, 2))
    most = 8 if size <= 4 else 3 if size <= _FEW_VALUES else most
    trials = math.ceil(math.log(most / 0.85) / _RESOLUTIONS[codes.bits]) + 1
    trials = (
        trials * (2 if size <= _FEW_VALUES else 1) + 2 * (size > 32) + 2 * (is_weighted or block.scale_type is E8M0)
    )
    if is_shifted:
        return _Effort(0.85, most, trials * (2 if is_weighted or codes.bits < 4 else 1), (8 if is_weighted else 4,))
    return _Effort(0.85, most, trials, () if block.scale_type is E4M3 and codes.bits == 4 else (2,))


def searched(block: SourceBlock, codes: Codes, largest: Vec, plain: Fit, storage: Storage) -> Fit:
    """The best fit that the search finds, or `plain` if that is as good. The block has this `largest` magnitude."""
    search, effort = _Search(block, codes, largest, plain, storage), _effort(block, codes, plain, storage)
    spacing = search.spread(effort, plain.scale)
    if storage.is_signed and isinstance(codes, Listed):  # The mirror image of a list gives other codes.
        search.spread(effort._replace(least=1, most=effort.most * 1.1), -plain.scale)
    for count in effort.later:
        moves = [((2 * at + 1 - count) / (count + 1), shift) for at, shift in enumerate(_shifts(count + 1)[1:])]
        scale = search.best.scale
        search.around(moves, scale * spacing.min(0.5), scale * (1 if plain.minimum is None else 0.3))
        spacing = spacing * (2 / (count + 1))
    return search.result()


def improved(
    block: SourceBlock, codes: Codes, largest: Vec, near: Fit, storage: Storage, moves: Moves, *units: Vec
) -> Fit:
    """The best fit among `near` and its neighbours. `moves` count in the `units` of the scale and of any minimum."""
    search = _Search(block, codes, largest, near, storage)
    search.around(moves, units[0], units[-1], is_coarse=True)
    return search.result()


def _shifts(count: int) -> list[float]:
    """Numbers between -1 and 1, of which any few in a row are evenly spread."""
    return [(at * _GOLDEN + 0.5) % 1 * 2 - 1 for at in range(count)]


class _Sums(NamedTuple):
    """The weighted sums of a trial: of each code times its value, of the squared codes, and for a minimum the codes."""

    products: Vec
    squares: Vec
    codes: Vec | None = None


class _Search:
    """Keeps the `best` fit, which has the greatest *gain*: the weighted sum of the squared values, less its error.

    Values count in `_unit`, a power of two near the largest magnitude, so that no square leaves float32. With a minimum
    they count from `_origin`, the middle of their range, so that the sums do not cancel.
    """

    def __init__(self, block: SourceBlock, codes: Codes, largest: Vec, plain: Fit, storage: Storage) -> None:
        self._block, self._codes, self._storage = block, codes, storage
        self._unit, self._origin = binade(largest), Vec.constant(0, F32)
        self._inverse = exact_reciprocal(self._unit)
        self._largest, values = largest * self._inverse, block.values * self._inverse
        #: Half the steps from the lowest integer code to the highest.
        self._half = ((1 << codes.bits) - 1) / 2
        if plain.minimum is not None:
            low, high = block.ends()
            self._origin = (low * self._inverse + high * self._inverse) * 0.5
            values -= self._origin
        values = values if block.size else values.bounded(2)  # The sums of a long block must not meet NaN.
        self._values, self._weights = block.in_turn(abs(values) if isinstance(codes, Floats) else values), None
        self._weight, one = block.count.to(F32), Vec.constant(1, F32)
        if block.importance is not None:
            greatest = block.largest(block.importance)
            shares = block.importance * exact_reciprocal(binade(greatest)) * 0.5
            self._weights = block.in_turn(shares.max(greatest.equal(0).select(1, Vec.constant(_LEAST_WEIGHT, F32))))
            self._weight = block.dots([(self._weights, one)], 2)[0].to(F32)
        weighted = self._weighted(self._values)
        (total,), (energy,) = (block.dots([(weighted, each)], 8) for each in (one, self._values))
        self._mean, self._mean_square = (each.to(F32) / self._weight for each in (total, energy))
        gain = self._gain_of(plain, self._measured(plain))
        self._gain, self.best = gain + abs(gain) * _LEAST_GAINS[gain.lane.bits], plain
        self._try(plain)

    def _weighted(self, terms: Vec) -> Vec:
        return terms if self._weights is None else terms * self._weights

    def _measured(self, fit: Fit) -> _Sums:
        codes, factor = self._codes, (self._unit / fit.scale).min(_MOST_STEPS).max(-_MOST_STEPS)
        if isinstance(codes, Integers) and fit.zero_point is not None:
            codes = codes.with_zero(fit.zero_point)
        if fit.minimum is None or not isinstance(codes, Integers):
            nearest = codes.nearest(self._values, factor)
        else:  # The codes count from the middle one too.
            centre = self._centre(fit.scale, fit.minimum)
            nearest = codes.nearest(self._values.fma(factor, -centre * factor))
        weighted, reach = self._weighted(nearest), codes.magnitude + 2
        others = [self._values, nearest, Vec.constant(1, F32)][: 2 + (fit.minimum is not None)]
        return _Sums(*self._block.dots([(weighted, each) for each in others], reach * reach * 2))

    def _centre(self, scale: Vec, minimum: Vec) -> Vec:
        """The value of the middle code, as the values count."""
        return minimum * self._inverse - self._origin + scale * self._inverse * (self._half + 0.5)

    def _gain_of(self, fit: Fit, sums: _Sums) -> Vec:
        """The gain of a trial's codes under `fit`. The nearest codes under `fit` can only have more."""
        scale = (fit.scale * self._inverse).to(sums.products.lane)
        gain = scale * (sums.products * 2 - scale * sums.squares)
        if fit.minimum is None or sums.codes is None:
            return gain
        centre = self._centre(fit.scale, fit.minimum)
        return gain + centre * ((self._mean * 2 - centre) * self._weight - scale * sums.codes * 2)

    def _fitted(self, tried: Fit, sums: _Sums) -> Fit:
        """The least squares fit to a trial's codes, rounded for storage."""
        products, squares, codes = sums
        if self._storage.minimum is None or codes is None:
            return tried._replace(scale=self._storage.scale((products / squares).to(F32) * self._unit))
        mean_code = codes * (1 / self._weight)
        products, squares = products - codes * self._mean, squares - codes * mean_code
        mean, mean_code = self._mean + self._origin, mean_code + (self._half + 0.5)
        minimum = self._storage.minimum((mean - products / squares * mean_code) * self._unit)
        # The scale makes up for the rounding of the minimum.
        codes = mean_code * self._weight
        scale = (products + codes * (mean - minimum * self._inverse)) / (squares + codes * mean_code)
        return Fit(self._storage.scale(scale * self._unit), minimum)

    def _try(self, tried: Fit) -> None:
        sums = self._measured(tried)
        gain = self._gain_of(fit := self._fitted(tried, sums), sums)
        wins = gain > self._gain  # NaN displaces nothing.
        self._state = [wins.select(new, old) for new, old in zip(_flat(gain, fit), self._state, strict=True)]

    @property
    def _state(self) -> list[Vec]:
        return _flat(self._gain, self.best)

    @_state.setter
    def _state(self, state: Sequence[Vec]) -> None:
        self._gain, scale, *numbers = state
        self.best = Fit(scale, *[None if each is None else numbers.pop(0) for each in self.best[1:]])

    def _round(self, moves: Moves, placed: Callable[[Vec, Vec], tuple[Vec, Vec]], is_coarse: bool = False) -> None:
        """Run a trial for each move. `placed` gives its scale, and the value halfway along the codes.

        Where stored scales lie far apart, a trial takes one of those, so that its codes are the ones that it would get.
        """
        codes, storage, is_coarse = self._codes, self._storage, is_coarse or self._block.scale_type in (E4M3, E8M0)

        def trial(state: Sequence[Vec], move: Vec, shift: Vec) -> Sequence[Vec]:
            self._state = list(state)
            scale, middle = placed(move, shift)
            scale = storage.scale(scale) if is_coarse else scale
            if storage.minimum:
                self._try(Fit(scale, storage.minimum(middle - scale * self._half)))
            elif isinstance(codes, Integers) and self.best.zero_point is not None:
                zero_point = ((codes.lowest + self._half) - middle / scale).rint()
                self._try(Fit(scale, None, zero_point.max(codes.lowest).min(codes.highest)))
            else:
                self._try(Fit(scale))
            return self._state

        self._state = self._block.repeated(moves, self._state, trial)

    def spread(self, effort: _Effort, sign: Vec) -> Vec:
        """The first round, with scales of this `sign`. Returns the relative distance between neighbouring scales."""
        block, codes, variance = self._block, self._codes, self._mean_square
        end: VecLike = codes.magnitude
        if is_shifted := self.best.minimum is not None or self.best.zero_point is not None:
            ends = block.ends() if self.best.minimum is not None else block.ends_with_zero()
            low, high = (each * self._inverse for each in ends)
            end, variance = self._half, (variance - self._mean * self._mean).max(0)
            least = most = (high - low) * (0.5 / end)
        else:
            least = most = self._largest / end
            for reach in () if self._storage.is_signed else codes.reaches:  # The codes may be shorter on one side.
                most = most.max((self._largest / reach).min(least * 4))
        whole, least, most = least, least * effort.least, most * effort.most
        if effort.clips:
            clipping = (variance.sqrt() * _LEAST_DEVIATIONS[codes.bits] / end).max(whole * 2.0**-12)
            if self._weights is None:  # What the largest value alone loses must not exceed the error so far.
                error = (self._mean_square * self._weight - self._gain.to(F32)).max(0)
                clipping = clipping.max(whole - error.sqrt() / end)
                if isinstance(codes, Integers) and codes.bits == 4 and (block.size or math.inf) > _FEW_VALUES:
                    # A block of mostly zeros is like a very short one. Each other value adds about 1/12 step squared.
                    most *= 1 + (_FEW_VALUES - error * 12 / (whole * whole)).max(0) * 0.12
            least = least.min(clipping)
        # The bits of floats are nearly their logarithms.
        first, span = least.view(I32), (most.view(I32) - least.view(I32)).to(F32)

        def placed(move: Vec, shift: Vec) -> tuple[Vec, Vec]:
            scale = (first + (span * move).round_to(I32)).view(F32)
            if not is_shifted:
                return scale * (self._unit.copysign(sign) if self._storage.is_signed else self._unit), shift
            # A range that must clip lies as near to the mean as it can without wasting codes.
            lowest, highest = low + scale * self._half, high - scale * self._half
            middle = (
                (self._mean + self._origin).max(lowest.min((low + high) * 0.5)).min(highest.max((low + high) * 0.5))
            )
            return scale * self._unit, (middle + scale * shift * 0.5) * self._unit

        places = [at / (effort.trials - 1) for at in range(effort.trials)]
        self._round(list(zip(places, _shifts(effort.trials), strict=True)), placed)
        return span * float(math.log(2) * 2.0**-23 / (effort.trials - 1))

    def around(self, moves: Moves, scale_unit: Vec, shift_unit: Vec, *, is_coarse: bool = False) -> None:
        """A round of trials beside the best fit so far."""
        scale, minimum, zero_point = self.best
        middle = scale if minimum is None else minimum + scale * self._half
        if isinstance(self._codes, Integers) and zero_point is not None:
            middle = (self._codes.lowest + self._half - zero_point) * scale
        self._round(moves, lambda move, shift: (scale + scale_unit * move, middle + shift_unit * shift), is_coarse)

    def result(self) -> Fit:
        self._state = [self._gain, *self._block.settled(self._state[1:])]
        return self.best


def _flat(gain: Vec, fit: Fit) -> list[Vec]:
    return [gain, *[each for each in fit if each is not None]]
