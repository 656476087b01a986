"""`UserFormat`: a number format that is defined by scalar Python functions."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fastk.core.caching import cached_property
from fastk.core.status import ValidationError
from fastk.formats.base import Arithmetic, CodedFormat
from fastk.ir.lane import F64, Lane, storage_lane
from fastk.ir.vec import Vec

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
