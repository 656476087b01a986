"""How fastk says no: `ValidationError` when raising, `Status` when asked."""

from dataclasses import dataclass
from enum import IntEnum


class ValidationError(ValueError):
    """An argument was refused. Nothing has been written."""


class ErrorCode(IntEnum):
    OK = 0
    RUNTIME_ERROR = 1


@dataclass(frozen=True)
class Status:
    """The outcome of a check; truthy when it passed."""

    code: ErrorCode = ErrorCode.OK
    description: str = ""

    @classmethod
    def failure(cls, error: Exception) -> "Status":
        return cls(ErrorCode.RUNTIME_ERROR, str(error))

    def __bool__(self) -> bool:
        return self.code == ErrorCode.OK

    def raise_if_error(self) -> None:
        if not self:
            raise ValidationError(self.description)
