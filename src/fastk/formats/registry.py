"""Formats by name, and the registration of a user's own."""

import pickle
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from fastk.core.data_type import DataType, Format, Kind
from fastk.core.loading import LOADING, backend, pickled_by_value
from fastk.core.scalars import as_float, as_index, as_real, is_finite
from fastk.core.status import ValidationError
from fastk.formats.posit import posit
from fastk.formats.user import UserFormat

#: The operations that a format may override, and how many operands each has.
OVERRIDABLE = {
    **dict.fromkeys(("add", "sub", "mul", "div", "minimum", "maximum"), 2),
    **dict.fromkeys(("abs", "sqrt", "exp", "log", "sigmoid", "tanh"), 1),
}
_FLOAT_TYPES = {element.dtype_name: element for element in DataType if element.kind is Kind.FLOAT}
_registered: dict[str, Format] = {}


def get_format(name: str) -> Any:
    """A registered format, a posit such as "posit16_es2", or the `DataType` of a float such as "bfloat16"."""
    if isinstance(name, str):
        if found := _registered.get(name) or _FLOAT_TYPES.get(name):
            return found
        if numbers := re.fullmatch(r"posit([1-9][0-9]?)_es([0-9])", name):
            return posit(int(numbers[1]), int(numbers[2]))
    raise ValidationError(
        f"the format {name!r} is not registered; call fastk.register_format first (registered: {list(_registered)})"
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
    bits. The functions must be pure, since their results may be tabulated.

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
    with LOADING:
        if _is_taken(name):
            raise ValidationError(f"the format name {name!r} is already registered; use another")
        compiled = backend("scalar").CompiledScalar
        _registered[name] = UserFormat(
            name,
            bits,
            compiled(to_float, "to_float", 1, bits, False, True),
            compiled(from_float, "from_float", 1, bits, True, False),
            {
                key: compiled(each, f"ops[{key!r}]", OVERRIDABLE[key], bits, False, False)
                for key, each in overrides.items()
            },
            None if min_value is None else as_float(min_value),
            partial(_reduced, name, bits, to_float, from_float, min_value, dict(overrides)),
        )
        return _registered[name]


def _is_taken(name: str) -> bool:
    with suppress(ValidationError):
        return bool(get_format(name))
    return False


def _reduced(name: str, bits: int, *definition: Any) -> tuple[Any, ...]:
    return _unpickled, (name, bits, pickled_by_value(definition))


def _unpickled(name: str, bits: int, definition: bytes) -> Any:
    """A process that lacks the format registers it."""
    functions = () if name in _registered else pickle.loads(definition)  # An import in here may register it.
    with LOADING:
        format = _registered.get(name) or register_format(name, bits, *functions)
    if format.bits != bits:
        raise ValidationError(f"the format {name!r} has {bits} bits, but is registered here with {format.bits}")
    return format
