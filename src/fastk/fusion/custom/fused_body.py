"""`ElementwiseOp`: a custom operator whose body is fused."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastk.core.arrays import writing
from fastk.core.data_type import ElementType
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import as_tensor, codes_of
from fastk.fusion.custom.operator import CustomOp
from fastk.fusion.custom.schema import Schema
from fastk.fusion.tracing import Trace, Tracer
from fastk.kernels.entry import description_of
from fastk.kernels.function import Function
from fastk.kernels.operation import Described, Operation
from fastk.kernels.options import Options
from fastk.kernels.recipe import Recipe
from fastk.runtime.arguments import with_codes
from fastk.runtime.work import Work


class _Checked(Operation):
    """A recipe behind an operator's preconditions. Its first sources are the operator's inputs."""

    takes_quantizations = True

    def __init__(self, op: CustomOp, recipe: Recipe, names: tuple[str, ...]) -> None:
        sources, count = (*names, *recipe.sources[len(names) :]), recipe.result_count
        super().__init__(name=op.schema.full_name, sources=sources, result_count=count, constants=recipe.constants)
        self.op, self.recipe, self.names = op, recipe, names
        if count != len(op.schema.outputs):
            raise ValidationError(
                f"the body of {self.name} returns {count} values for {len(op.schema.outputs)} outputs"
            )

    def stand_ins(self, sources: Sequence[Any], options: dict[str, Any]) -> Sequence[Any]:
        return self.recipe.stand_ins(sources, options)

    def results(self, sources: Sequence[Described]) -> Sequence[TensorInfo]:
        for info, name in zip(sources, self.names, strict=False):
            if isinstance(info, TensorInfo):
                self.op.check_type(info, name)
        return self.recipe.describe(sources, [None] * self.result_count, Options()).results

    def describe(self, sources: Sequence[Described], dsts: Sequence[TensorInfo | None], options: Options) -> Work:
        results = self.results(sources)
        for dst, result, argument in zip(dsts, results, self.op.schema.outputs, strict=True):
            if dst is not None:
                self.op.check_output(dst, result, argument.name)
        if any(dst and dst.shape != result.shape for dst, result in zip(dsts, results, strict=True)):
            raise _OtherShapeError("an output has another shape than its result")
        return self.recipe.describe(sources, dsts, Options())


class _OtherShapeError(ValidationError):
    """An output has the rank and the element count of its result, but another shape. `ElementwiseOp` handles that."""


@functools.lru_cache(maxsize=256)
def _checked_function(op: CustomOp, recipe: Recipe, names: tuple[str, ...]) -> Function:
    return Function(_Checked(op, recipe, names), [each.name for each in op.schema.outputs])


class ElementwiseOp(CustomOp):
    def __init__(self, schema: Schema, body: Callable[..., Any], dtypes: Sequence[ElementType] | None) -> None:
        super().__init__(schema, body, dtypes)
        self._tracer, self._outputs, self._is_kept = Tracer(body), [each.name for each in schema.outputs], False
        #: For the types and keywords of a call that needs no checks but those of its plan: its trace, the defaults
        #: that follow its arguments, and its function.
        self._known: dict[tuple[Any, ...], tuple[Trace, list[Any], Function]] = {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if known := self._known.get(key := (*map(type, arguments), *keywords, *map(type, keywords.values()))):
            trace, defaults, function = known
            if trace.captures.are_unchanged() and (sources := trace.sources(*arguments, *defaults)) is not None:
                try:
                    return function.call(*sources, *map(keywords.get, self._outputs))
                except _OtherShapeError:
                    pass
        result = super().__call__(*arguments, **keywords)
        if keywords.keys() <= set(self._outputs) and {np.ndarray, int, float, bool}.issuperset(map(type, arguments)):
            inputs = self.bound(arguments, keywords)
            if self._is_kept and all(map(operator.is_, arguments, inputs)):
                trace, _ = self._tracer.traced(inputs, {})
                self._known[key] = trace, inputs[len(arguments) :], self._function_of(trace)
        return result

    def _function_of(self, trace: Trace) -> Function:
        return _checked_function(self, trace.recipe, tuple([self.schema.inputs[at].name for at in trace.places]))

    def prepared(self, inputs: list[Any]) -> tuple[Function, Sequence[Any]]:
        """The function for these inputs, and its sources."""
        for at, argument in enumerate(self.schema.inputs):
            if argument.type == "Tensor" and not isinstance(inputs[at], TensorInfo | None):
                inputs[at] = as_tensor(inputs[at], argument.name)
        trace, sources = self._tracer.traced(inputs, {})
        self._is_kept = not trace.doubt
        return self._function_of(trace), sources

    def run(self, inputs: list[Any], outs: list[Any]) -> Any:
        function, sources = self.prepared(inputs)
        try:
            return function.call(*sources, *outs)
        except _OtherShapeError:
            pass
        return self._run_reshaped(function, sources, self.results(inputs), outs)

    def _run_reshaped(
        self, function: Function, sources: Sequence[Any], results: Sequence[TensorInfo], outs: list[Any]
    ) -> Any:
        """Pair the elements in C order. An output that has no view of its result's shape is written through a copy."""
        given = [out if out is None else as_tensor(out, "output", writable=True) for out in outs]
        shaped = [
            out if out is None else with_codes(out, codes_of(out).reshape(result.shape))
            for out, result in zip(given, results, strict=True)
        ]
        made = writing(outs, function.call, *sources, *shaped)
        for out, written in zip(given, shaped, strict=True):
            if out is not None and written is not None and not np.may_share_memory(codes_of(out), codes_of(written)):
                codes_of(out)[...] = codes_of(written).reshape(out.shape)
        if len(outs) == 1:
            return outs[0]
        return tuple([new if out is None else out for new, out in zip(made, outs, strict=True)])

    def results(self, inputs: list[Any]) -> Sequence[TensorInfo]:
        function, sources = self.prepared(inputs)
        assert isinstance(function.operation, _Checked)
        return function.operation.results(list(map(description_of, sources)))
