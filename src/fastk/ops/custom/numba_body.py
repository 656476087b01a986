"""`NumbaOp`: a custom operator whose body is ordinary Numba code."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastk.core.arrays import writing
from fastk.core.data_type import ElementType
from fastk.core.loading import LazyModule
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import as_tensor, codes_of
from fastk.ops.custom.operator import CustomOp
from fastk.ops.custom.schema import Schema
from fastk.ops.fusion.captures import FrozenByNumba
from fastk.runtime.arguments import canonical_tensor, check_writable, shares_memory

if TYPE_CHECKING:
    from fastk.jit import scalar
else:
    scalar = LazyModule("fastk.jit.scalar")


class NumbaOp(CustomOp):
    def __init__(
        self,
        schema: Schema,
        body: Callable[..., Any],
        dtypes: Sequence[ElementType] | None,
        result: Callable[..., Any] | None,
    ) -> None:
        super().__init__(schema, body, dtypes)
        self._body, self._result, self.follows_inputs = body, result, result is None
        self._latest: tuple[FrozenByNumba, Callable[..., Any]] | None = None

    @property
    def _compiled(self) -> Callable[..., Any]:
        latest = self._latest
        if latest is None or not latest[0].are_unchanged():
            frozen = FrozenByNumba(getattr(self._body, "py_func", self._body))
            jitted = scalar.lazily_jitted(self._body, f"the body of {self.schema.full_name}")
            latest = self._latest = frozen, jitted
        return latest[1]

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
        schema = self.schema
        inputs = [
            self._array(value, argument.name) if argument.type == "Tensor" and value is not None else value
            for value, argument in zip(inputs, schema.inputs, strict=True)
        ]
        arrays: list[Any] = [
            None if out is None else self._array(out, each.name, writable=True)
            for out, each in zip(outs, schema.outputs, strict=True)
        ]
        if self._result is not None or any(array is None for array in arrays):
            results = self.results([TensorInfo.of(each) if isinstance(each, np.ndarray) else each for each in inputs])
            for at, result in enumerate(results):
                if arrays[at] is None:
                    arrays[at] = outs[at] = np.zeros(result.shape, result.data_type.dtype)
                elif self._result is not None:
                    self.check_output(TensorInfo.of(arrays[at]), result, schema.outputs[at].name)
        for array, argument in zip(arrays, schema.outputs, strict=True):
            check_writable(array, argument.name)
            inputs = [
                each.copy() if isinstance(each, np.ndarray) and shares_memory(each, array) else each for each in inputs
            ]
        # Numba assumes aligned elements.
        written = [np.require(array, requirements="A") for array in arrays]
        inputs = [np.require(each, requirements="A") if isinstance(each, np.ndarray) else each for each in inputs]
        writing(outs, self._compiled, *inputs, *written)
        for out, array in zip(outs, written, strict=True):
            if not np.may_share_memory(target := as_tensor(out, "output", writable=True), array):
                codes_of(target)[...] = array
        return outs[0] if len(outs) == 1 else tuple(outs)
