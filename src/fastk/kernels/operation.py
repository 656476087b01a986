"""`Operation`: the one definition behind a function and its `Cpu…Kernel`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from fastk.core.scalars import Scalar
from fastk.core.tensor_info import TensorInfo
from fastk.runtime.work import Work

Options: TypeAlias = Mapping[str, Any]


class Operation(ABC):
    """A kernel is configured with `(*sources, dst, *options)`; a function also has `result_options`."""

    name: str
    #: Argument names, as the function and its errors spell them.
    sources: tuple[str, ...]
    #: Names and defaults, in the order that `configure` takes them.
    options: Options
    #: What a function takes in place of a `dst` description, such as `dtype` and `quantization`.
    result_options: Options
    result_count: int = 1

    @abstractmethod
    def describe(
        self,
        sources: Sequence[TensorInfo | Scalar],
        dsts: Sequence[TensorInfo | None],
        options: Options,
        keep_order: bool,
    ) -> Work:
        """Check a call, raising only `ValidationError`, and infer each result whose `dst` is `None`.

        `options` are as the caller gave them, with defaults for the rest. An inferred result is in C
        order, but with `keep_order` it may follow its sources' layout. A `dst` that is not quantized
        may come back quantized, when the options or the operation give it parameters.
        """
