"""What every custom operator has: its call, its preconditions, and a place in the registry."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fastk.core.arrays import check_aligned
from fastk.core.data_type import ElementType
from fastk.core.status import Status, ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.fusion.custom.schema import Schema
from fastk.system.loading import imported

#: By an operator's full name: its latest definition, the code that first defined it, and whether PyTorch has it.
_registered: dict[str, "CustomOp"] = {}
_origins: dict[str, str] = {}
_in_torch: set[str] = set()


def one_or_tuple(outs: Sequence[Any]) -> Any:
    """What an operator with these outputs returns."""
    return outs[0] if len(outs) == 1 else tuple(outs)


class KernelContext:
    """Given as a custom operator's first argument, it receives a failure that would otherwise be raised.

    `failure_state` is then the `Status` that describes it.
    """

    def __init__(self) -> None:
        #: The latest failure. A call that succeeds does not clear it.
        self.failure_state = Status()

    def fail(self, status: Status) -> None:
        """Record `status` as the `failure_state`."""
        self.failure_state = status


class CustomOp:
    """The result of `custom_op`."""

    #: Whether each size of a result is that of an input along the same axis, or a constant.
    follows_inputs = True
    gradient: Callable[..., Any] | None = None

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
            return one_or_tuple(outs)

    def bound(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        """The checked value of each input, in the schema's order."""
        schema = self.schema
        given = {argument.name: value for argument, value in zip(schema.inputs, arguments, strict=False)}
        if len(arguments) > schema.positional or not keywords.keys() <= self._keywords - given.keys():
            raise ValidationError(
                f"{schema.full_name} got {len(arguments)} arguments and the keywords {list(keywords)}, but takes "
                f"{schema.signature(with_outputs=True)}"
            )
        given |= keywords
        check_aligned(given.values())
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

    def register_torch(self, gradient: Callable[..., Any] | None = None) -> None:
        """Define the functional, out and fake forms under `torch.ops`. Needs the `torch` extra.

        `gradient(*gradients of the outputs, *inputs)` returns that of each tensor among the inputs, or `None`.
        """
        if gradient is not None and not callable(gradient):
            raise ValidationError(f"gradient is a {type(gradient).__name__}; use a function")
        self.gradient = gradient or self.gradient
        imported("fastk.interop.torch_operators").register(self.schema.full_name)
        _in_torch.add(self.schema.full_name)

    def __repr__(self) -> str:
        return f"<custom op {self.schema.full_name}{self.schema.signature(with_outputs=True)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.__module__, self.schema.full_name)


def _unpickled(module: str, name: str) -> CustomOp:
    __import__(module)
    return get_op(name)


def add_op(op: CustomOp, origin: str) -> None:
    """A definition that is run again, as in a notebook, replaces its earlier self."""
    name = op.schema.full_name
    if _origins.setdefault(name, origin) != origin:
        raise ValidationError(f"the operator {name} is already registered for {_origins[name]}; use another name")
    _registered[name] = op
    if name in _in_torch:
        op.register_torch()


def get_op(name: str) -> CustomOp:
    """The operator that `custom_op` registered under this full name, such as "my_ops::mul4.out"."""
    if not isinstance(name, str) or name not in _registered:
        raise ValidationError(f"the operator {name!r} is not registered (registered: {list(_registered)})")
    return _registered[name]
