"""How fastk refuses a call: functions raise a `ValidationError`, and `validate` returns a `Status`."""

from dataclasses import dataclass
from enum import IntEnum


class ValidationError(ValueError):
    """An argument was refused. Nothing has been written."""


class ErrorCode(IntEnum):
    """The `code` of a `Status`."""

    OK = 0
    RUNTIME_ERROR = 1


@dataclass(frozen=True)
class Status:
    """The outcome of a check. It is true if the check passed, and otherwise `description` says what is wrong."""

    code: ErrorCode = ErrorCode.OK
    description: str = ""

    @classmethod
    def failure(cls, error: Exception) -> "Status":
        """The status that describes `error`."""
        return cls(ErrorCode.RUNTIME_ERROR, str(error))

    def __bool__(self) -> bool:
        return self.code == ErrorCode.OK

    def raise_if_error(self) -> None:
        """Raise a `ValidationError` with the description, unless the check passed."""
        if not self:
            raise ValidationError(self.description)
