"""Every operation's options: their defaults, and how what a user passes is read."""

import itertools
import math
import os
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastk.core.data_type import ElementType, element_type
from fastk.core.numbers import Table
from fastk.core.policies import Convention, ConvertPolicy, RoundingPolicy, member_of
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import Real, Variable, as_index, as_real, is_finite
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.tensors import as_tensor
from fastk.kernels.lookup_tables import as_table
from fastk.quantization.schemes.scheme import Scheme
from fastk.runtime.arguments import LONGEST_VECTOR, spelling
from fastk.system.float_mode import in_ieee_mode


class Options(NamedTuple):
    scale: Real = 1
    overflow: ConvertPolicy = ConvertPolicy.SATURATE
    rounding: RoundingPolicy = RoundingPolicy.TO_NEAREST_EVEN
    convention: Convention | None = None
    saturate: bool | None = None
    #: A number, or a tuple with one for each channel.
    min: Any = -math.inf
    max: Any = math.inf
    table: Table | None = None
    axis: int | tuple[int, ...] | None = None
    keepdims: bool = False
    descending: bool = False
    stable: bool = True
    k: int | None = None
    largest: bool = True
    symmetric: bool = False
    #: The seed of stochastic rounding.
    seed: Any = None
    #: For stochastic rounding of a chunk: its first index in the whole tensor, and the shape of that.
    origin: tuple[Shape, Shape] | None = None
    #: What a function takes in place of a `dst` description.
    dtype: ElementType | None = None
    quantization: QuantizationInfo | None = None
    #: Whether an inferred result may follow its sources' layout instead of C order.
    keeps_order: bool = False

    @property
    def ordered(self) -> list[tuple[Real, Real]]:
        """The pairs for `Work.ordered`: 0 with the scale, and then each lower bound with its upper one."""
        lows, highs = (each if type(each) is tuple else (each,) for each in (self.min, self.max))
        pairs = zip(lows, highs, strict=False) if len(lows) == len(highs) else itertools.product(lows, highs)
        return [(0, self.scale), *pairs]

    def spelled(self, operands: Iterable[object]) -> object:
        """A key for the numbers here and among `operands`, which tells apart equal ones such as 0.0 and -0.0."""
        numbers = [each for each in operands if not isinstance(each, TensorInfo)]
        return tuple(map(spelling, (self.scale, self.min, self.max, self.quantization, *numbers)))


#: The options whose values may come with each call. The others select a plan.
VARIABLE_OPTIONS = ("scale", "min", "max", "quantization", "seed", "table")


def _scale(value: object, argument: str) -> Real:
    scale = as_real(value, argument)
    if not isinstance(scale, Variable) and not (is_finite(scale) and scale > 0):
        raise ValidationError(f"{argument} is {scale}; use a positive, finite number")
    return scale


def _bounds(value: Any, argument: str) -> Real | tuple[Real, ...]:
    if getattr(value, "ndim", 0):
        if value.ndim > 1 or len(value) > LONGEST_VECTOR:
            raise ValidationError(
                f"{argument} has shape {tuple(value.shape)}; use a number, or one for each of up to {LONGEST_VECTOR} "
                "channels. For a bound on each element, use fastk.maximum and fastk.minimum"
            )
        value = list(np.asarray(as_tensor(value, argument)))
    if isinstance(value, tuple | list):
        return tuple([_bound(each, argument) for each in value])
    return _bound(value, argument)


def _bound(value: object, argument: str) -> Real:
    bound = as_real(value, argument)
    if bound != bound:
        raise ValidationError(f"{argument} is NaN; use a number, or None for no bound")
    return bound


def _flag(value: object, argument: str) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer):
        raise ValidationError(f"{argument} is {value!r}; use True or False")
    return bool(value)


def _axis(value: object, argument: str) -> int | tuple[int, ...]:
    if isinstance(value, tuple | list | range):
        return tuple([as_index(each, argument) for each in value])
    return as_index(value, argument)


def _quantization(value: object, argument: str) -> QuantizationInfo:
    if not isinstance(value, QuantizationInfo):
        hint = ". Only quantize takes a scheme, outside fused functions" if isinstance(value, str | Scheme) else ""
        raise ValidationError(f"{argument} is {value!r}; use a QuantizationInfo{hint}")
    return value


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


def _rounding(value: object, argument: str) -> object:
    return "stochastic" if is_stochastic(value) else member_of(RoundingPolicy, value, argument)


_READERS: dict[str, Callable[[Any, str], Any]] = {
    "scale": _scale,
    "overflow": partial(member_of, ConvertPolicy),
    "rounding": _rounding,
    "convention": partial(member_of, Convention),
    "min": _bounds,
    "max": _bounds,
    "table": as_table,
    "axis": _axis,
    "k": as_index,
    "dtype": element_type,
    "seed": as_seed,
    "quantization": _quantization,
    **dict.fromkeys(("saturate", "keepdims", "descending", "stable", "largest", "symmetric", "keeps_order"), _flag),
}
_MAY_BE_NONE = {"min", "max"} | {name for name, value in Options._field_defaults.items() if value is None}


@in_ieee_mode
def read_options(given: Iterable[tuple[str, Any]], base: Options = Options()) -> Options:  # noqa: B008 (immutable)
    """`base` with the given options, each checked and in its one internal form."""
    options = base._replace(
        **{name: _READERS[name](value, name) for name, value in given if value is not None or name not in _MAY_BE_NONE}
    )
    check_seed(options.rounding, options.seed)
    for pair in options.ordered[1:]:  # The first pair is for the scale.
        if not any(isinstance(each, Variable) for each in pair):
            low, high = (x if isinstance(x, int | Fraction) else float(x) for x in pair)
            if low > high:
                raise ValidationError(f"min is {low} and max is {high}; they need min <= max")
    return options
