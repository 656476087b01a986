"""A custom operator under `torch.ops`: its functional, out and fake forms."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch.autograd.forward_ad import unpack_dual
from torch.fx.experimental.symbolic_shapes import optimization_hint

from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.fusion.custom.operator import CustomOp, get_op, one_or_tuple
from fastk.fusion.custom.schema import Schema

#: Full name -> the schema that PyTorch knows, and the library that keeps its definitions alive.
_defined: dict[str, tuple[Schema, torch.library.Library]] = {}


def _symbolic(shape: tuple[int, ...], tensors: list[torch.Tensor]) -> list[Any]:
    """`shape`, in which an extent that a tensor has along the same axis is that tensor's, and so may be symbolic."""
    sizes = {(axis, optimization_hint(size)): size for x in tensors for axis, size in enumerate(x.shape, -x.ndim)}
    return [sizes.get((axis, extent), extent) for axis, extent in enumerate(shape, -len(shape))]


def _fresh_outputs(op: CustomOp, inputs: list[Any]) -> list[torch.Tensor]:
    """New tensors for the results. The inputs may be fake, and symbolic sizes stay so where the results follow them."""
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    device = tensors[0].device if tensors else "cpu"
    size_of = optimization_hint if op.follows_inputs else int  # `int` fixes a symbolic size for the whole graph.

    def described(x: torch.Tensor) -> TensorInfo:
        return TensorInfo(map(size_of, x.shape), str(x.dtype).removeprefix("torch."))

    outputs = []
    for result in op.results([described(each) if isinstance(each, torch.Tensor) else each for each in inputs]):
        shape = _symbolic(result.shape, tensors) if op.follows_inputs else result.shape
        outputs.append(torch.empty(shape, dtype=getattr(torch, result.data_type.dtype.name), device=device))
    return outputs


def _fake(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    op = get_op(name)
    return one_or_tuple(_fresh_outputs(op, op.bound(arguments, keywords)))


def _functional(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    op = get_op(name)
    inputs = op.bound(arguments, keywords)
    return op.run(inputs, _fresh_outputs(op, inputs))


def _into_outputs(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    return get_op(name)(*arguments, **keywords)


class _WithoutGradient(torch.autograd.Function):  # type: ignore[misc]
    """Ties results to their inputs, so that a backward pass fails instead of silently leaving out gradients."""

    @staticmethod
    def forward(context: Any, name: str, call: Callable[[], Any], *tensors: torch.Tensor) -> Any:
        context.operator = name
        return call()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        raise RuntimeError(
            f"{context.operator} has no gradient; give register_torch one, detach its inputs, or use torch.no_grad()"
        )

    jvp = backward


class _WithGradient(torch.autograd.Function):  # type: ignore[misc]
    """Runs the gradient that `register_torch` was given. It takes all of the operator's inputs, in order."""

    @staticmethod
    def forward(context: Any, op: CustomOp, call: Callable[[], Any], *inputs: Any) -> Any:
        context.op, context.others = op, [None if isinstance(each, torch.Tensor) else each for each in inputs]
        context.save_for_backward(*[each if isinstance(each, torch.Tensor) else None for each in inputs])
        return call()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        op, pairs = context.op, zip(context.saved_tensors, context.others, strict=True)
        found = op.gradient(*gradients, *[other if tensor is None else tensor for tensor, other in pairs])
        found = list(found) if isinstance(found, tuple | list) else [found]
        tensors = [each.name for each in op.schema.inputs if each.type == "Tensor"]
        if len(found) != len(tensors) or not all(isinstance(each, torch.Tensor | None) for each in found):
            raise ValidationError(
                f"the gradient of {op.schema.full_name} returned {[type(each).__name__ for each in found]}; return a "
                f"torch tensor or None for each of {', '.join(tensors)}"
            )
        by_name, needs = dict(zip(tensors, found, strict=True)), context.needs_input_grad[2:]
        wanted = [by_name[each.name] if need else None for each, need in zip(op.schema.inputs, needs, strict=True)]
        return None, None, *wanted


def _under_autograd(name: str, form: Any, keys: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """The operator's kernel for autograd, which records the call if any argument needs a gradient."""

    def call() -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return form.redispatch(keys & torch._C._after_autograd_keyset, *arguments, **keywords)

    tracked = [
        each
        for each in (*arguments, *keywords.values())
        if isinstance(each, torch.Tensor)
        and ((each.requires_grad and torch.is_grad_enabled()) or unpack_dual(each).tangent is not None)
    ]
    if tracked and torch.Tag.out in form.tags:
        raise ValidationError(f"{form.name()} has no gradient, but an argument needs one; use torch.no_grad()")
    if not tracked:
        return call()
    if (op := get_op(name)).gradient is None:
        return _WithoutGradient.apply(form.name(), call, *tracked)
    return _WithGradient.apply(op, call, *op.bound(arguments, keywords))


def register(name: str) -> None:
    """Define the operator `name` under `torch.ops`.

    The forms look the operator up on each call, so defining it again needs new ones only if its schema has changed.
    """
    schema = get_op(name).schema
    if not schema.overload:
        raise ValidationError(f"{name} has no overload name, so its two forms would clash; add .out")
    if name in _defined:
        if _defined[name][0] == schema:
            return
        _defined.pop(name)[1]._destroy()
    # As in ATen, the functional form of `.Scalar_out` is `.Scalar`. That of any other overload has no overload name.
    base = schema.overload.removesuffix("out").removesuffix("_")
    overloads = base if base != schema.overload else "", schema.overload
    names = [f"{schema.name}.{overload}".removesuffix(".") for overload in overloads]
    library = torch.library.Library(schema.namespace, "FRAGMENT")
    try:
        library.define(names[0] + schema.signature(with_outputs=False))
        library.define(names[1] + schema.signature(with_outputs=True), tags=(torch.Tag.out,))
    except (RuntimeError, ValueError) as error:
        library._destroy()
        raise ValidationError(f"PyTorch refuses {name}: {error}") from None
    packet = getattr(getattr(torch.ops, schema.namespace), schema.name)
    for overload, kernel in zip(overloads, (_functional, _into_outputs), strict=True):
        form = getattr(packet, overload or "default")
        library.impl(form, partial(kernel, name), "CPU")
        library.impl(form, partial(_under_autograd, name, form), "Autograd", with_keyset=True)
    torch.library.register_fake(f"{schema.namespace}::{names[0]}", partial(_fake, name), lib=library)
    _defined[name] = schema, library
