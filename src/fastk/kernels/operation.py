"""`Operation`: the one definition behind a function and its `Cpu…Kernel`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from fastk.core.scalars import Scalar
from fastk.core.tensor_info import TensorInfo
from fastk.kernels.options import Options
from fastk.runtime.work import Work


class Operation(ABC):
    """A kernel is configured with `(*sources, dst, *options)`."""

    name: str
    #: Argument names, as the function and its errors spell them.
    sources: tuple[str, ...]
    #: Option names, in the order that `configure` takes them.
    options: tuple[str, ...] = ()
    result_count: int = 1

    @abstractmethod
    def describe(
        self, sources: Sequence[TensorInfo | Scalar], dsts: Sequence[TensorInfo | None], options: Options
    ) -> Work:
        """Check a call, raising only `ValidationError`, and infer each result whose `dst` is `None`.

        A `dst` that is not quantized may come back quantized, when the options or the operation give it
        parameters.
        """

    def __post_init__(self) -> None:
        _OPERATIONS[self.name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


_OPERATIONS: dict[str, Operation] = {}


def _named(name: str) -> Operation:
    return _OPERATIONS[name]
