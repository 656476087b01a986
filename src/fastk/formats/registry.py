"""Formats by name, and `UserFormat`, a user's own format that scalar Python functions define."""

import hashlib
import math
import pickle
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastk.core.caching import cached_property
from fastk.core.data_type import FORMAT_FINDERS, KEYED_BY_NAMES, DataType, Format, Kind
from fastk.core.scalars import as_float, as_index, as_real, is_finite
from fastk.core.status import ValidationError
from fastk.formats.base import Arithmetic, CodedFormat
from fastk.formats.posit import posit
from fastk.ir.lane import F64, Lane, storage_lane
from fastk.ir.vec import Vec
from fastk.system.loading import LazyModule, sheltered

_WIDEST_ENUMERATED = 16


@dataclass(frozen=True, eq=False, repr=False)
class UserFormat(CodedFormat):
    """`to_float`, `from_float` and the `overrides` are `CompiledScalar`s. `reduced` gives the value of `__reduce__`."""

    to_float: Any
    from_float: Any
    overrides: Mapping[str, Any]
    given_min_value: float | None
    reduced: Callable[[], tuple[Any, ...]]

    def __repr__(self) -> str:
        return f"get_format({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced()

    def _masked(self, stored: Vec) -> Vec:
        return stored if self.bits == stored.lane.bits else stored & (1 << self.bits) - 1

    def decode(self, stored: Vec, lane: Lane) -> Vec:
        return self._masked(stored).call(self.to_float, F64).to(lane)

    def encode(self, value: Vec, saturate: bool | None) -> Vec:
        if saturate is not None:
            raise ValidationError(f"saturate is {saturate}, but from_float decides how {self} overflows; leave it out")
        return self._masked(value.to(F64).call(self.from_float, storage_lane(self)))

    def own_arithmetic(self, name: str) -> Arithmetic | None:
        return partial(self._overridden, self.overrides[name]) if name in self.overrides else None

    def _overridden(self, function: Any, *stored: Vec) -> Vec:
        first, *second = map(self._masked, stored)
        return self._masked(first.call(function, first.lane, *second))

    def _value_of(self, code: int) -> float | None:
        with suppress(Exception):
            return float(self.to_float.call(np.uint64(code) if self.bits == 64 else code))
        return None

    @cached_property
    def _values(self) -> list[float | None]:
        return [self._value_of(code) for code in range(1 << self.bits)]

    @cached_property
    def decodes_every_code(self) -> bool:  # type: ignore[override]
        return self.bits <= _WIDEST_ENUMERATED and None not in self._values

    @cached_property
    def min_value(self) -> float:
        """The most negative finite value. Unless given, it is searched for."""
        if self.given_min_value is not None:
            return self.given_min_value
        values = self._values if self.bits <= _WIDEST_ENUMERATED else self._probed()
        return min((value for value in values if value is not None and math.isfinite(value)), default=math.nan)

    @property
    def max_value(self) -> float:
        """The largest finite value of a format of up to 16 bits."""
        return max((value for value in self._values if value is not None and math.isfinite(value)), default=math.nan)

    def _probed(self) -> list[float | None]:
        """Candidates for `min_value`, for a format that has too many codes to list.

        They are what each negative power of two rounds to, and then the steps of a bisection beyond the last power
        that the format keeps within a factor of two.
        """

        def rounded(value: float) -> float | None:
            with suppress(Exception):
                return self._value_of(int(self.from_float.call(value)) & (1 << self.bits) - 1)
            return None

        def is_kept(value: float) -> bool:
            return 2 * value < (rounded(value) or 0) < value / 2

        probes = [0.0, *[-(2.0**exponent) for exponent in range(-1074, 1024)]]
        inside = min(filter(is_kept, probes), default=0.0)
        outside = max(2 * inside, -np.finfo(float).max)
        for _ in range(64):
            probes.append(middle := inside / 2 + outside / 2)
            inside, outside = (middle, outside) if is_kept(middle) else (inside, middle)
        return [rounded(probe) for probe in (*probes, outside)]


if TYPE_CHECKING:
    from fastk.jit.numba import internals, scalar
else:
    internals, scalar = LazyModule("fastk.jit.numba.internals"), LazyModule("fastk.jit.numba.scalar")

#: The operations that a format may override, and how many operands each has.
OVERRIDABLE = {
    **dict.fromkeys(("add", "sub", "mul", "div", "minimum", "maximum"), 2),
    **dict.fromkeys(("abs", "sqrt", "exp", "log", "sigmoid", "tanh"), 1),
}
_FLOAT_TYPES = {element.dtype_name: element for element in DataType if element.kind is Kind.FLOAT}


class _Definition(NamedTuple):
    format: Format
    #: Where it was registered (see `origin_of`), or `None` if it came in a pickle.
    origin: str | None
    #: A hash that tells it from earlier definitions of its name, also in another process. It is empty for the first.
    edition: str


_registered: dict[str, _Definition] = {}
#: Every definition by name and edition, so that the tensors of a replaced format keep their meaning through a pickle.
_editions: dict[tuple[str, str], Format] = {}


def origin_of(caller: FrameType, *functions: object) -> str:
    """The names of `functions` and their caller. They stay the same when a cell or module is edited and run again."""
    names = [getattr(function, "__qualname__", type(function).__qualname__) for function in functions]
    return f"{' and '.join(names)} in {caller.f_globals.get('__name__')}.{caller.f_code.co_qualname}"


def _format_named(name: str) -> Format | None:
    if name in _registered:
        return _registered[name].format
    numbers = re.fullmatch(r"posit([1-9][0-9]?)_es([0-9])", name)
    return posit(int(numbers[1]), int(numbers[2])) if numbers else None


FORMAT_FINDERS.append(_format_named)


def get_format(name: str) -> DataType | Format:
    """A registered format, a posit such as "posit16_es2", or the `DataType` of a float such as "bfloat16"."""
    if isinstance(name, str) and (found := _format_named(name) or _FLOAT_TYPES.get(name)):
        return found
    raise ValidationError(
        f"the format {name!r} is not registered; call fastk.register_format first (registered: {list(_registered)}), "
        'or name a posit in full, as in "posit8_es2"'
    )


def register_format(
    name: str,
    bits: int,
    to_float: Callable[[int], float],
    from_float: Callable[[float], int],
    min_value: float | None = None,
    ops: Mapping[str, Callable[..., int]] | None = None,
) -> Format:
    """Define a number format of 1 to 64 bits by two scalar functions that Numba can compile.

    Every operation is then `from_float(op(to_float(...)))` in float64, unless `ops` has a version on raw
    bits. The functions must be pure, since their results may be tabulated. Running a definition again replaces it.

    >>> halves = register_format("halves", 8, lambda bits: bits / 2, lambda x: int(min(max(2 * x, 0), 255)))
    >>> cast([1.5, 999], halves).data
    array([  3, 255], dtype=uint8)
    """
    bits, overrides = as_index(bits, "bits"), {} if ops is None else ops
    if not isinstance(name, str) or not name:
        raise ValidationError(f"name is {name!r}; use a non-empty string")
    if not 1 <= bits <= 64:
        raise ValidationError(f"bits is {bits}; use 1 to 64")
    if not isinstance(overrides, Mapping) or not overrides.keys() <= OVERRIDABLE.keys():
        raise ValidationError(f"ops is {ops!r}; use a dict with any of the keys {', '.join(OVERRIDABLE)}")
    if min_value is not None and not is_finite(as_real(min_value, "min_value")):
        raise ValidationError(f"min_value is {min_value}; use the most negative finite value, or None")
    parts = to_float, from_float, min_value, dict(overrides)
    origin = origin_of(sys._getframe(1), to_float, from_float)

    def register() -> Format:
        earlier = _registered.get(name)
        if _is_taken(name) and (earlier is None or earlier.origin not in (origin, None)):
            raise ValidationError(f"the format name {name!r} is already registered; use another")
        pickled = None
        # Numba freezes the functions' globals now, so the pickle must too. A failure matters only if it is ever used.
        with suppress(Exception):
            pickled = internals.pickled_by_value(parts)
        edition = hashlib.sha256(repr((earlier.edition, bits, pickled)).encode()).hexdigest() if earlier else ""
        _registered[name] = _Definition(_defined(name, bits, edition, parts, pickled), origin, edition)
        for each in list(KEYED_BY_NAMES) if earlier else ():
            each.forget()
        return _registered[name].format

    return sheltered(register)


def _defined(name: str, bits: int, edition: str, parts: tuple[Any, ...], pickled: bytes | None) -> Format:
    to_float, from_float, min_value, overrides = parts
    compiled, code = scalar.CompiledScalar, "u" if bits == 64 else "i"
    format = _editions[name, edition] = UserFormat(
        name,
        bits,
        compiled(to_float, "to_float", code, True),
        compiled(from_float, "from_float", "f", False),
        {key: compiled(each, f"ops[{key!r}]", code * OVERRIDABLE[key], False) for key, each in overrides.items()},
        None if min_value is None else as_float(min_value),
        lambda: (_unpickled, (name, bits, pickled or internals.pickled_by_value(parts), edition)),
    )
    return format


def _is_taken(name: str) -> bool:
    with suppress(ValidationError):
        return bool(get_format(name))
    return False


def _unpickled(name: str, bits: int, pickled: bytes, edition: str = "") -> Any:
    """The format that a pickle names. A process that lacks it registers it from the pickled functions."""
    parts = () if (name, edition) in _editions else pickle.loads(pickled)  # An import in here may register it.

    def register() -> Format:
        if (name, edition) not in _editions:
            _registered.setdefault(name, _Definition(_defined(name, bits, edition, parts, pickled), None, edition))
        return _editions[name, edition]

    format = sheltered(register)
    if format.bits != bits:
        raise ValidationError(f"the format {name!r} has {bits} bits, but is registered here with {format.bits}")
    return format
