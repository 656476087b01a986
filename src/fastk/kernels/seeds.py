"""The seed of stochastic rounding, as an option of a call."""

import os
from typing import Any

import numpy as np

from fastk.core.scalars import Variable, as_index
from fastk.core.status import ValidationError


def as_seed(value: Any, argument: str) -> Any:
    if isinstance(value, Variable) and issubclass(value.type, int | np.integer):
        return value
    if not 0 <= (seed := as_index(value, argument)) < 1 << 64:
        raise ValidationError(f"{argument} is {seed}; use an integer from 0 to 2**64 - 1")
    return seed


def is_stochastic(rounding: object) -> bool:
    return isinstance(rounding, str) and rounding.lower() == "stochastic"


def check_seed(rounding: object, seed: object) -> None:
    """Stochastic rounding needs a seed, and no other rounding takes one."""
    if is_stochastic(rounding) and seed is None:
        raise ValidationError(
            "rounding is 'stochastic', which only cast and quantize take, and their kernels with a seed"
        )
    if seed is not None and not is_stochastic(rounding):
        raise ValidationError(f"seed is {seed}, but only rounding='stochastic' takes one; leave it out")


def fresh_seed() -> int:
    """A seed from the system, so that forked processes differ. Its 52 bits let it be one of a call's values."""
    return int.from_bytes(os.urandom(8)) >> 12


def read_seed(options: dict[str, Any]) -> int | None:
    """The seed of a call's stochastic rounding, which is fresh unless it is given."""
    seed = fresh_seed() if options["seed"] is None and is_stochastic(options["rounding"]) else options["seed"]
    check_seed(options["rounding"], seed)
    return None if seed is None else as_seed(seed, "seed")
