"""Custom operators in ExecuTorch's out-variant form."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fastk.core.caching import cached_property
from fastk.core.data_type import ElementType, TypeLike, element_type
from fastk.core.loading import LOADING, backend, interop
from fastk.core.status import Status, ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import as_tensor, codes_of
from fastk.kernels.operation import Operation
from fastk.kernels.options import Options
from fastk.ops.function import Function
from fastk.ops.fusion import Fused
from fastk.ops.schema import Schema, parsed
from fastk.runtime.arguments import canonical_tensor, check_writable, shares_memory, with_codes
from fastk.runtime.dispatch import Names
from fastk.runtime.work import Work

_registered: dict[str, "CustomOp"] = {}


class KernelContext:
    """Given as an operator's first argument, it receives a failure that would otherwise be raised."""

    def __init__(self) -> None:
        #: The latest failure. A call that succeeds does not clear it.
        self.failure_state = Status()

    def fail(self, status: Status) -> None:
        self.failure_state = status


class CustomOp:
    """The result of `custom_op`."""

    #: Whether each size of a result is that of an input along the same axis, or a constant.
    follows_inputs = True

    def __init__(self, schema: Schema, body: Callable[..., Any], dtypes: Sequence[ElementType] | None) -> None:
        functools.update_wrapper(self, body, updated=())
        self.schema, self.dtypes = schema, dtypes
        self._keywords = {argument.name for argument in (*schema.inputs, *schema.outputs)}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Takes the schema's arguments, after an optional `KernelContext`. Outputs that are left out are made."""
        outs = [keywords.get(argument.name) for argument in self.schema.outputs]
        if not arguments or not isinstance(arguments[0], KernelContext):
            return self.run(self.bound(arguments, keywords), outs)
        try:
            return self.run(self.bound(arguments[1:], keywords), outs)
        except Exception as error:
            arguments[0].fail(Status.failure(error))
            return outs[0] if len(outs) == 1 else tuple(outs)

    def bound(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        """The value of each input."""
        schema = self.schema
        given = {argument.name: value for argument, value in zip(schema.inputs, arguments, strict=False)}
        if len(arguments) > schema.positional or not keywords.keys() <= self._keywords - given.keys():
            raise ValidationError(
                f"{schema.full_name} got {len(arguments)} arguments and the keywords {list(keywords)}, but takes "
                f"{schema.signature(with_outputs=True)}"
            )
        given |= keywords
        return [argument.checked(given.get(argument.name, argument.default)) for argument in schema.inputs]

    def run(self, inputs: list[Any], outs: list[Any]) -> Any:
        raise NotImplementedError

    def results(self, inputs: list[Any]) -> Sequence[TensorInfo]:
        """What the outputs must be for these inputs, in which tensors are `TensorInfo`s."""
        raise NotImplementedError

    def check_type(self, info: TensorInfo, argument: str) -> None:
        if self.dtypes is not None and not any(each in (info.data_type, info.data_type.plain) for each in self.dtypes):
            allowed = " or ".join(map(str, self.dtypes))
            raise ValidationError(f"{argument} has dtype {info.data_type}, but {self.schema.full_name} takes {allowed}")

    def check_output(self, dst: TensorInfo, result: TensorInfo, argument: str) -> None:
        for what, got, wanted in (
            ("dtype", dst.data_type.plain, result.data_type.plain),
            ("rank", dst.ndim, result.ndim),
            ("element count", dst.size, result.size),
        ):
            if got != wanted:
                raise ValidationError(
                    f"{argument} has {what} {got}, but the result of {self.schema.full_name} has {what} {wanted}; "
                    f"use {result.data_type} of shape {result.shape}"
                )

    def register_torch(self) -> None:
        """Define the functional, out and fake forms under `torch.ops`. Needs the `torch` extra."""
        interop("torch_operators").register(self)

    def __repr__(self) -> str:
        return f"<custom op {self.schema.full_name}{self.schema.signature(with_outputs=True)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.__module__, self.schema.full_name)


def _unpickled(module: str, name: str) -> CustomOp:
    __import__(module)
    return get_op(name)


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
                    raise _NeedsCopyError
                dst = TensorInfo(result.shape, dst.data_type, dst.quantization, dst.strides)
            shaped.append(dst)
        return self.recipe.describe(sources, shaped, Options())


class _NeedsCopyError(Exception):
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
            results = function.call(*sources, *dense)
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

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return backend("scalar").lazily_jitted(self._body, f"the body of {self.schema.full_name}")  # type: ignore[no-any-return]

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
        self._compiled(
            *[np.require(each, requirements="A") if isinstance(each, np.ndarray) else each for each in inputs], *written
        )
        for out, array in zip(outs, written, strict=True):
            if not np.may_share_memory(target := as_tensor(out, "output", writable=True), array):
                codes_of(target)[...] = array
        return outs[0] if len(outs) == 1 else tuple(outs)


def custom_op(
    schema: str,
    dtypes: Iterable[TypeLike] | None = None,
    *,
    elementwise: bool = True,
    result: Callable[..., TensorInfo | Sequence[TensorInfo]] | None = None,
) -> Callable[[Callable[..., Any]], CustomOp]:
    """Register a function as the out-variant operator that `schema` describes, for tensors of `dtypes`.

    The body is fused: it receives the inputs and returns the results. With `elementwise=False` it is Numba
    code that receives the inputs and then the outputs. `result` then describes the outputs, given the inputs
    with tensors as `TensorInfo`s; without it, an output that has to be made is like the first tensor.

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
        with LOADING:
            if _registered.setdefault(checked.full_name, op) is not op:
                raise ValidationError(f"the operator {checked.full_name} is already registered; use another name")
        return op

    return register


def get_op(name: str) -> CustomOp:
    """The operator of this full name, such as "my_ops::mul4.out"."""
    if not isinstance(name, str) or name not in _registered:
        raise ValidationError(f"the operator {name!r} is not registered (registered: {list(_registered)})")
    return _registered[name]
