"""`NumbaOp`: a custom operator whose body is ordinary Numba code."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastk.core.arrays import Array, writing
from fastk.core.data_type import ElementType
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import as_tensor, codes_of
from fastk.fusion.body import Body, Copier
from fastk.fusion.captures import Captures
from fastk.fusion.custom.operator import CustomOp, one_or_tuple
from fastk.fusion.custom.schema import Schema
from fastk.runtime.arguments import canonical_tensor, check_writable, shares_memory, spelling
from fastk.system.loading import LazyModule

if TYPE_CHECKING:
    from fastk.jit.numba import checked
else:
    checked = LazyModule("fastk.jit.numba.checked")

_MOST_KNOWN = 256


class _Compiled(NamedTuple):
    function: "checked.CheckedFunction"
    #: By the keys of their arguments, the calls that needed no copies: the version to call, and the outputs to make.
    known: dict[tuple[Any, ...], tuple[Callable[..., Any], Sequence[TensorInfo]]]


class NumbaOp(CustomOp):
    def __init__(
        self,
        schema: Schema,
        body: Callable[..., Any],
        dtypes: Sequence[ElementType] | None,
        result: Callable[..., Any] | None,
    ) -> None:
        super().__init__(schema, body, dtypes)
        self._result, self.follows_inputs = result, result is None
        self._body = Body(body, self._compiled, for_numba=True)

    def _compiled(self, captures: Captures) -> _Compiled:
        copy = Copier(captures, for_numba=True).of(self._body.function)
        return _Compiled(checked.CheckedFunction(copy, f"the body of {self.schema.full_name}"), {})

    def _key_of(self, value: Any) -> object:
        """All that the checks look at in an argument, except an array's address. `object` if there is no telling."""
        if type(value) is np.ndarray:
            return value.dtype, value.shape, value.strides, value.flags.num
        if type(value) is float and self._result is None:
            return float
        return spelling(value) if isinstance(value, int | float | str | tuple | None) else object

    def results(self, inputs: list[Any]) -> Sequence[TensorInfo]:
        if self._result is not None:
            results = self._result(*inputs)
            return [results] if isinstance(results, TensorInfo) else results
        first = next((each for each in inputs if isinstance(each, TensorInfo)), None)
        if first is None:
            raise ValidationError(f"{self.schema.full_name} has no input to model its output on; give it the output")
        return [TensorInfo(first.shape, first.data_type)] * len(self.schema.outputs)

    def _array(self, value: object, argument: str, *, writable: bool = False) -> Any:
        array = canonical_tensor(value, argument, writable=writable)
        if not isinstance(array, np.ndarray):
            raise ValidationError(
                f"{argument} is a {type(array).__name__}, but a Numba body takes arrays; pass its .data"
            )
        self.check_type(TensorInfo.of(array), argument)
        return array

    def run(self, inputs: list[Any], outs: list[Any]) -> Any:
        compiled, key = self._body.current()[1], tuple(map(self._key_of, (*inputs, *outs)))
        if not (known := compiled.known.get(key)) or _may_overlap(inputs, outs):
            return self._run_checked(compiled, key, inputs, outs)
        call, results = known
        for at, result in enumerate(results):
            outs[at] = _blank(result) if outs[at] is None else outs[at]
        call(*inputs, *outs)
        return one_or_tuple(outs)

    def _run_checked(self, compiled: _Compiled, key: tuple[Any, ...], given: list[Any], outs: list[Any]) -> Any:
        """Check a call and run it, through copies where Numba needs them. A call without copies is remembered."""
        inputs = [
            self._array(value, argument.name) if argument.type == "Tensor" and value is not None else value
            for value, argument in zip(given, self.schema.inputs, strict=True)
        ]
        arrays, results = self._outputs(inputs, outs)
        inputs = [_apart_from(each, arrays) if isinstance(each, np.ndarray) else each for each in inputs]
        written = list(map(_aligned, arrays))
        call = compiled.function.version_for((*inputs, *written))
        has_no_copies = all(map(operator.is_, (*inputs, *written), (*given, *outs)))
        if has_no_copies and object not in key:
            if len(compiled.known) >= _MOST_KNOWN:
                compiled.known.clear()
            compiled.known[key] = call, results
        writing(outs, call, *inputs, *written)
        for out, array in zip(outs, written, strict=True):
            if not np.may_share_memory(target := as_tensor(out, "output", writable=True), array):
                codes_of(target)[...] = array
        return one_or_tuple(outs)

    def _outputs(self, inputs: list[Any], outs: list[Any]) -> tuple[list[Any], Sequence[TensorInfo]]:
        """The checked array of each output, and their descriptions if needed. Missing ones are made, also in `outs`."""
        names = [each.name for each in self.schema.outputs]
        arrays: list[Any] = [
            None if out is None else self._array(out, name, writable=True)
            for out, name in zip(outs, names, strict=True)
        ]
        results: list[TensorInfo] = []
        if self._result is not None or any(array is None for array in arrays):
            results += self.results([TensorInfo.of(each) if isinstance(each, np.ndarray) else each for each in inputs])
        for at, result in enumerate(results):
            if arrays[at] is None:
                arrays[at] = outs[at] = _blank(result)
            elif self._result is not None:
                self.check_output(TensorInfo.of(arrays[at]), result, names[at])
        for array, name in zip(arrays, names, strict=True):
            check_writable(array, name)
        return arrays, results


def _blank(info: TensorInfo) -> Any:
    return np.zeros(info.shape, info.data_type.dtype)


def _aligned(array: Array) -> Array:
    """Numba assumes that elements are aligned."""
    return np.require(array, requirements="A")


def _apart_from(array: Array, outputs: Sequence[Array]) -> Array:
    """An input that is aligned, and that writing the outputs cannot change."""
    return array.copy() if any(shares_memory(array, each) for each in outputs) else _aligned(array)


def _may_overlap(inputs: Sequence[Any], outs: Sequence[Any]) -> bool:
    arrays = [each for each in inputs if type(each) is np.ndarray]
    return any(np.may_share_memory(each, out) for out in outs if out is not None for each in arrays)
