"""`ElementwiseOp`: a custom operator whose body is fused."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fastk.core.arrays import writing
from fastk.core.data_type import ElementType
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import as_tensor, codes_of
from fastk.kernels.operation import Operation
from fastk.kernels.options import Options
from fastk.ops.custom.operator import CustomOp
from fastk.ops.custom.schema import Schema
from fastk.ops.function import Function
from fastk.ops.fusion import Fused
from fastk.runtime.arguments import with_codes
from fastk.runtime.dispatch import Names
from fastk.runtime.work import Work


class _Checked(Operation):
    """A recipe behind an operator's preconditions. Its first sources are the operator's tensors."""

    def __init__(self, op: CustomOp, recipe: Operation, names: tuple[str, ...]) -> None:
        self.op, self.recipe, self.names = op, recipe, names
        self.name, self.result_count = op.schema.full_name, recipe.result_count
        self.sources = (*names, *recipe.sources[len(names) :])
        if recipe.result_count != len(op.schema.outputs):
            raise ValidationError(
                f"the body of {self.name} returns {recipe.result_count} values for {len(op.schema.outputs)} outputs"
            )

    def results(self, sources: Sequence[Any]) -> Sequence[TensorInfo]:
        for info, name in zip(sources, self.names, strict=False):
            self.op.check_type(info, name)
        return self.recipe.describe(sources, [None] * self.result_count, Options()).results

    def describe(self, sources: Sequence[Any], dsts: Sequence[TensorInfo | None], options: Options) -> Work:
        shaped: list[TensorInfo | None] = []
        for dst, result, argument in zip(dsts, self.results(sources), self.op.schema.outputs, strict=True):
            if dst is not None:
                self.op.check_output(dst, result, argument.name)
                if dst.shape != result.shape and dst.strides is not None:
                    raise _NeedsCopyError(f"{argument.name} needs a copy")
                dst = TensorInfo(result.shape, dst.data_type, dst.quantization, dst.strides)
            shaped.append(dst)
        return self.recipe.describe(sources, shaped, Options())


class _NeedsCopyError(ValidationError):
    """An output has another shape than its result, and no strides can pair them."""


@functools.lru_cache(maxsize=256)
def _checked_function(op: CustomOp, recipe: Operation, names: tuple[str, ...]) -> Function:
    function = Function(_Checked(op, recipe, names))
    function.argument_names = Names(function.operation.sources, [each.name for each in op.schema.outputs], ())
    return function


class ElementwiseOp(CustomOp):
    def __init__(self, schema: Schema, body: Callable[..., Any], dtypes: Sequence[ElementType] | None) -> None:
        super().__init__(schema, body, dtypes)
        self._fused = Fused(body)

    def prepared(self, inputs: list[Any]) -> tuple[Function, list[Any]]:
        """The function for these inputs, and its sources."""
        names = []
        for at, argument in enumerate(self.schema.inputs):
            if argument.type == "Tensor" and inputs[at] is not None:
                names.append(argument.name)
                inputs[at] = inputs[at] if isinstance(inputs[at], TensorInfo) else as_tensor(inputs[at], argument.name)
        trace, tensors = self._fused.traced(inputs, {})
        return _checked_function(self, trace.function.operation, tuple(names)), [*tensors, *trace.captured]

    def run(self, inputs: list[Any], outs: list[Any]) -> Any:
        function, sources = self.prepared(inputs)
        try:
            return function.call(*sources, *outs)
        except _NeedsCopyError:
            given = [None if out is None else as_tensor(out, "output", writable=True) for out in outs]
            dense = [None if out is None else with_codes(out, codes_of(out).copy()) for out in given]
            results = writing(outs, function.call, *sources, *dense)
            for out, copy in zip(given, dense, strict=True):
                if out is not None and copy is not None:
                    codes_of(out)[...] = codes_of(copy)
            return (
                outs[0]
                if len(outs) == 1
                else tuple([new if out is None else out for new, out in zip(results, outs, strict=True)])
            )

    def results(self, inputs: list[Any]) -> Sequence[TensorInfo]:
        function, sources = self.prepared(inputs)
        assert isinstance(function.operation, _Checked)
        return function.operation.results(
            [each if isinstance(each, TensorInfo) else TensorInfo.of(each) for each in sources]
        )
