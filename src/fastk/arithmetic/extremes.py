"""The two ends of the order. NaN is beyond both, so that it propagates."""

import math

from fastk.jit.vec import Extreme, Vec


def _or_first_nan(is_better: Vec, new: Vec, old: Vec) -> Vec:
    return is_better | new.is_nan() & ~old.is_nan() if new.lane.is_float else is_better


LEAST = Extreme(
    of=lambda a, b: a.minimum(b) if a.lane.is_float else a.min(b),
    beats=lambda new, old: _or_first_nan(new < old, new, old),
    identity=lambda lane: math.inf if lane.is_float else lane.max,
)
GREATEST = Extreme(
    of=lambda a, b: a.maximum(b) if a.lane.is_float else a.max(b),
    beats=lambda new, old: _or_first_nan(new > old, new, old),
    identity=lambda lane: -math.inf if lane.is_float else lane.min,
)
