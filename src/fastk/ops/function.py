"""`Function`: the native entry behind a NumPy-style function."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fastk.core.arrays import adapter_for, is_lazy
from fastk.core.float_mode import is_ieee_mode
from fastk.core.numbers import as_numbers
from fastk.core.scalars import SCALAR_TYPES, as_scalar
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import CodedTensor
from fastk.kernels.operation import Operation
from fastk.kernels.options import Options, read_options
from fastk.kernels.selections import Where
from fastk.ops.traced import Traced
from fastk.runtime.dispatch import MAX_PLANS, Dispatcher, Names
from fastk.runtime.planning import Call


def _with_numbers(sources: Sequence[Any], names: Sequence[str]) -> list[Any] | None:
    """The sources with a list beside an array as `Numbers`, if there is one."""
    is_list = [type(each) in (list, tuple) for each in sources]
    if not any(is_list) or all(is_list) or any(isinstance(each, SCALAR_TYPES) for each in sources):
        return None
    at = is_list.index(True)
    numbers = as_numbers(sources[at], names[at])
    return None if numbers is sources[at] else [*sources[:at], numbers, *sources[at + 1 :]]


class Function(Dispatcher):
    """`call(*sources, *outs, *options)`, where an `out` may be `None` and `options` names the rest."""

    def __init__(self, operation: Operation, *options: str) -> None:
        super().__init__()
        count = operation.result_count
        self.operation = operation
        self.argument_names = Names(
            operation.sources, ["out"] if count == 1 else [f"out[{i}]" for i in range(count)], options
        )

    def names(self, arguments: Sequence[Any]) -> Names:
        return self.argument_names

    def _parts(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Options]:
        first = len(self.argument_names.sources)
        stop = first + len(self.argument_names.outs)
        options = read_options(
            [*zip(self.argument_names.options, arguments[stop:], strict=True), ("keeps_order", True)]
        )
        return arguments[:first], arguments[first:stop], options

    def intercept(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        sources = arguments[: len(self.argument_names.sources)]
        first = int(isinstance(self.operation, Where))  # A condition has no say in the result's type.
        if listed := _with_numbers(sources[first:], self.argument_names.sources[first:]):
            return self.call(*sources[:first], *listed, *arguments[len(sources) :])
        for source in sources:
            if isinstance(source, Traced):
                return source.tape.record(self.operation, *self._parts(arguments))
        for source in sources:
            data: Any = source.data if isinstance(source, CodedTensor) else source
            if is_lazy(data):
                return adapter_for(data).apply(self.operation, *self._parts(arguments))
        if all(isinstance(source, SCALAR_TYPES) for source in sources):
            arrays = [np.asarray(float(each) if np.asarray(each).dtype == object else each) for each in sources]
            count = first or len(sources)
            result = self.call(*arrays[:count], *arguments[count:])
            # A number again, so that it widens nothing later, as in `mul(image, sub(255, alpha))`.
            return result[()] if type(result) is np.ndarray and arguments[len(sources)] is None else result
        return NotImplemented

    def bind(self, arguments: Sequence[Any]) -> Call:
        given, outs, options = self._parts(arguments)
        sources = [
            as_scalar(source, name) if isinstance(source, SCALAR_TYPES) else TensorInfo.of(source, name)
            for source, name in zip(given, self.argument_names.sources, strict=True)
        ]
        dsts = [None if out is None else TensorInfo.of(out, "out") for out in outs]
        positions = [at for at, source in enumerate(sources) if isinstance(source, TensorInfo)]
        work = self.operation.describe(sources, dsts, options)
        return Call(work, positions, range(len(given), len(given) + len(outs)))


class Arithmetic(Function):
    """A function of two operands. A float that is new beside a float array goes as a 0-d array of that type.

    The bits are the same, and a gain that changes with every call then needs no plan of its own.
    """

    def __init__(self, operation: Operation, *options: str) -> None:
        super().__init__(operation, *options)
        self._seen: set[float] = set()
        self._dtype_position = 3 + options.index("dtype")

    def intercept(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        at = int(isinstance(arguments[1], float))
        number, array, out = arguments[at], arguments[1 - at], arguments[2]
        if (
            isinstance(number, float)
            and number not in self._seen
            and abs(number) < 1e38
            and is_ieee_mode()
            and type(array) is np.ndarray
            and array.dtype.char in "fd"
            and (out is None or (type(out) is np.ndarray and out.dtype is array.dtype))
            and arguments[self._dtype_position] is None
        ):
            if len(self._seen) >= MAX_PLANS:
                self._seen.clear()
            self._seen.add(number)
            return self.call(*arguments[:at], np.array(number, array.dtype), *arguments[at + 1 :])
        return super().intercept(arguments, keywords)


function_of = lru_cache(maxsize=256)(Function)
