"""The options that decide a result's last bit, and how their names are read."""

from enum import Enum, StrEnum, auto
from typing import TypeVar

from fastk.core.status import ValidationError

Member = TypeVar("Member", bound=Enum)


class ConvertPolicy(StrEnum):
    """What happens to an integer result outside its type."""

    WRAP = auto()
    SATURATE = auto()


class RoundingPolicy(StrEnum):
    """How an exact result becomes an integer. `TO_NEAREST_UP` is floor(x + 1/2)."""

    TO_ZERO = auto()
    TO_NEAREST_UP = auto()
    TO_NEAREST_EVEN = auto()
    FLOOR = auto()


class Convention(StrEnum):
    """A runtime whose quantized arithmetic is reproduced bit for bit."""

    LITERT = auto()
    XNNPACK = auto()
    ONNXRUNTIME = auto()
    TORCH = auto()
    ACL = auto()


def member_of(enum: type[Member], value: object, argument: str) -> Member:
    """The member of `enum` that `value` is or names in lower case."""
    if isinstance(value, enum):
        return value
    if isinstance(value, str) and value.upper() in enum.__members__:
        return enum[value.upper()]
    choices = ", ".join(repr(name.lower()) for name in enum.__members__)
    raise ValidationError(f"{argument} is {value!r}; use one of {choices}")
