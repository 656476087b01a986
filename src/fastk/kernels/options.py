"""Every operation's options: their defaults, and how what a user passes is read."""

import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from fastk.core.data_type import ElementType, element_type
from fastk.core.float_mode import in_ieee_mode
from fastk.core.policies import Convention, ConvertPolicy, RoundingPolicy, member_of
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import Real, Variable, as_index, as_real, is_finite
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import codes_of
from fastk.runtime.arguments import Constant, canonical_tensor, spelling


class Table(Constant):
    """A copy of the 256 entries of a look-up table."""

    def __init__(self, data_type: ElementType, quantization: QuantizationInfo | None, entries: bytes) -> None:
        self.data_type, self.quantization, self.entries = data_type, quantization, entries


class Options(NamedTuple):
    scale: Real = 1
    overflow: ConvertPolicy = ConvertPolicy.SATURATE
    rounding: RoundingPolicy = RoundingPolicy.TO_NEAREST_EVEN
    convention: Convention | None = None
    saturate: bool | None = None
    min: Real = -math.inf
    max: Real = math.inf
    table: Table | None = None
    axis: int | tuple[int, ...] | None = None
    keepdims: bool = False
    descending: bool = False
    stable: bool = True
    k: int | None = None
    largest: bool = True
    symmetric: bool = False
    #: What a function takes in place of a `dst` description.
    dtype: ElementType | None = None
    quantization: QuantizationInfo | None = None
    #: Whether an inferred result may follow its sources' layout instead of C order.
    keeps_order: bool = False

    @property
    def ordered(self) -> list[tuple[Real, Real]]:
        """See `Work.ordered`."""
        return [(0, self.scale), (self.min, self.max)]

    def spelled(self, operands: Iterable[object]) -> object:
        """What a key needs besides equality to tell the values here and among `operands` apart."""
        numbers = [each for each in operands if not isinstance(each, TensorInfo)]
        return tuple(map(spelling, (self.scale, self.min, self.max, self.quantization, *numbers)))


#: The options whose values may come with each call. The others select a plan.
VARIABLE_OPTIONS = ("scale", "min", "max", "quantization")


def _scale(value: object, argument: str) -> Real:
    scale = as_real(value, argument)
    if not isinstance(scale, Variable) and not (is_finite(scale) and scale > 0):
        raise ValidationError(f"{argument} is {scale}; use a positive, finite number")
    return scale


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
        raise ValidationError(f"{argument} is {value!r}; use a QuantizationInfo")
    return value


_interned_table = lru_cache(maxsize=256)(Table)


@lru_cache(maxsize=256)
def _plain_table(dtype: np.dtype[Any], entries: bytes) -> Table:
    return _checked_table(np.frombuffer(entries, dtype), "table")


def _checked_table(value: object, argument: str) -> Table:
    tensor = canonical_tensor(value, argument)
    info = TensorInfo.of(tensor, argument)
    if info.shape != (256,) or (info.quantization and info.quantization.axis is not None):
        raise ValidationError(
            f"{argument} has shape {info.shape}; use 256 entries, with one scale if they are quantized"
        )
    return _interned_table(info.data_type, info.quantization, codes_of(tensor).tobytes())


def as_table(value: Any, argument: str = "table") -> Table:
    """The one `Table` with these entries, so that changing the array later can never give stale results."""
    if type(value) is np.ndarray and value.shape == (256,) and value.dtype.kind in "iuf":
        return _plain_table(value.dtype, value.tobytes())
    return value if isinstance(value, Table) else _checked_table(value, argument)


_READERS: dict[str, Callable[[Any, str], Any]] = {
    "scale": _scale,
    "overflow": partial(member_of, ConvertPolicy),
    "rounding": partial(member_of, RoundingPolicy),
    "convention": partial(member_of, Convention),
    "min": _bound,
    "max": _bound,
    "table": as_table,
    "axis": _axis,
    "k": as_index,
    "dtype": element_type,
    "quantization": _quantization,
    **dict.fromkeys(("saturate", "keepdims", "descending", "stable", "largest", "symmetric", "keeps_order"), _flag),
}
_MAY_BE_NONE = {"min", "max"} | {name for name, value in Options._field_defaults.items() if value is None}


@in_ieee_mode
def read_options(given: Iterable[tuple[str, Any]], base: Options = Options()) -> Options:  # noqa: B008 (immutable)
    options = base._replace(
        **{name: _READERS[name](value, name) for name, value in given if value is not None or name not in _MAY_BE_NONE}
    )
    if not isinstance(options.min, Variable) and not isinstance(options.max, Variable):
        low, high = (x if isinstance(x, int | Fraction) else float(x) for x in (options.min, options.max))
        if low > high:
            raise ValidationError(f"min is {low} and max is {high}; they need min <= max")
    return options
