"""`custom_op`, and its two kinds of operator: `ElementwiseOp` has a fused body, and `NumbaOp` one of Numba code."""

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastk.core.arrays import Array, writing
from fastk.core.data_type import ElementType, TypeLike, element_type
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import as_tensor, codes_of
from fastk.formats.registry import origin_of
from fastk.fusion.body import Body, Copier
from fastk.fusion.captures import Captures
from fastk.fusion.custom.operator import CustomOp, add_op, one_or_tuple
from fastk.fusion.custom.schema import Schema, parsed
from fastk.fusion.tracing import Trace, Tracer
from fastk.kernels.entry import description_of
from fastk.kernels.function import Function
from fastk.kernels.operation import Described, Operation
from fastk.kernels.options import Options
from fastk.kernels.recipe import Recipe
from fastk.runtime.arguments import canonical_tensor, check_writable, shares_memory, spelling, with_codes
from fastk.runtime.work import Work
from fastk.system.loading import LazyModule

if TYPE_CHECKING:
    from fastk.jit.numba import checked
else:
    checked = LazyModule("fastk.jit.numba.checked")

_MOST_KNOWN = 256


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


def custom_op(
    schema: str,
    dtypes: Iterable[TypeLike] | None = None,
    *,
    elementwise: bool = True,
    result: Callable[..., TensorInfo | Sequence[TensorInfo]] | None = None,
) -> Callable[[Callable[..., Any]], CustomOp]:
    """A decorator that registers a function as the out-variant operator that `schema` describes.

    The operator refuses input tensors of other types than `dtypes`, if those are given. The body is fused: it
    receives the inputs and returns the results. With `elementwise=False` it is Numba code that receives the inputs
    and then the outputs. `result` then describes the outputs, given the inputs with tensors as `TensorInfo`s;
    without it, an output that has to be made is like the first tensor. Running a definition again replaces it.

    >>> @custom_op("demo::double.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)", dtypes=[np.int8])
    ... def double(x):
    ...     return x * 2
    >>> double(np.int8([3, 100]), out=np.empty(2, np.int8))
    array([  6, 127], dtype=int8)
    """
    checked = parsed(schema)
    listed = dtypes if isinstance(dtypes, Iterable) and not isinstance(dtypes, str) else [dtypes]
    types = None if dtypes is None else [element_type(each, "dtypes") for each in listed]
    if elementwise and result is not None:
        raise ValidationError("result= is for elementwise=False; an elementwise body tells its own result")

    def register(body: Callable[..., Any]) -> CustomOp:
        op = ElementwiseOp(checked, body, types) if elementwise else NumbaOp(checked, body, types, result)
        add_op(op, origin_of(sys._getframe(1), body))
        return op

    return register
