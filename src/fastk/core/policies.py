"""The options that decide a result's last bit, and how their names are read."""

from enum import Enum, StrEnum, auto
from typing import TypeVar

from fastk.core.status import ValidationError

Member = TypeVar("Member", bound=Enum)


class ConvertPolicy(StrEnum):
    """The `overflow` option: whether an integer result outside its type wraps around or saturates.

    Functions also take a member's name in lower case, such as `"wrap"`.
    """

    WRAP = auto()
    SATURATE = auto()


class RoundingPolicy(StrEnum):
    """The `rounding` option: which of its two neighbours an inexact result becomes.

    `TO_NEAREST_UP` sends ties toward +inf, as floor(x + 1/2) does. Functions also take a member's name in lower
    case, such as `"floor"`.
    """

    TO_ZERO = auto()
    TO_NEAREST_UP = auto()
    TO_NEAREST_EVEN = auto()
    FLOOR = auto()
    TO_NEAREST_AWAY = auto()
    CEIL = auto()

    @property
    def is_nearest(self) -> bool:
        return self.startswith("to_nearest")


class Convention(StrEnum):
    """The `convention` option: a runtime whose quantized arithmetic is reproduced bit for bit.

    Functions also take a member's name in lower case, such as `"litert"`.
    """

    LITERT = auto()
    XNNPACK = auto()
    XNNPACK_ARM64 = auto()
    ONNXRUNTIME = auto()
    ONNXRUNTIME_ARM64 = auto()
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
