"""A custom operator under `torch.ops`: its functional, out and fake forms."""

from functools import cache
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.ops.custom.operator import CustomOp


def _symbolic(shape: tuple[int, ...], tensors: list[torch.Tensor]) -> list[Any]:
    """`shape` with the sizes of the tensors that broadcast to it."""
    sizes = {(axis, optimization_hint(size)): size for x in tensors for axis, size in enumerate(x.shape, -x.ndim)}
    return [sizes.get(place, place[1]) for place in enumerate(shape, -len(shape))]


def _fresh_outputs(op: CustomOp, inputs: list[Any]) -> list[torch.Tensor]:
    """Also for fake tensors, whose symbolic sizes stay symbolic where the results follow them."""
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    size_of = optimization_hint if op.follows_inputs else int  # int makes a symbolic size a fixed one.
    results = op.results(
        [
            TensorInfo(map(size_of, x.shape), str(x.dtype).removeprefix("torch.")) if isinstance(x, torch.Tensor) else x
            for x in inputs
        ]
    )
    shapes = [_symbolic(result.shape, tensors) if op.follows_inputs else result.shape for result in results]
    return [
        torch.empty(
            shape, dtype=getattr(torch, result.data_type.dtype.name), device=tensors[0].device if tensors else "cpu"
        )
        for shape, result in zip(shapes, results, strict=True)
    ]


@cache
def register(op: CustomOp) -> torch.library.Library:
    """The library is returned to keep it, and so its definitions, alive."""
    schema = op.schema
    if not schema.overload:
        raise ValidationError(f"{schema.full_name} has no overload name, so its two forms would clash; add .out")
    base = schema.overload.removesuffix("out").removesuffix("_")
    names = (
        f"{schema.name}.{base}" if base not in ("", schema.overload) else schema.name,
        f"{schema.name}.{schema.overload}",
    )

    def fake(*arguments: Any, **keywords: Any) -> Any:
        outs = _fresh_outputs(op, op.bound(arguments, keywords))
        return outs[0] if len(outs) == 1 else tuple(outs)

    def functional(*arguments: Any, **keywords: Any) -> Any:
        inputs = op.bound(arguments, keywords)
        return op.run(inputs, _fresh_outputs(op, inputs))

    library = torch.library.Library(schema.namespace, "FRAGMENT")
    try:
        library.define(names[0] + schema.signature(with_outputs=False))
        library.define(names[1] + schema.signature(with_outputs=True), tags=(torch.Tag.out,))
    except (RuntimeError, ValueError) as error:
        library._destroy()
        raise ValidationError(f"PyTorch refuses {schema.full_name}: {error}") from None
    library.impl(names[0], functional, "CPU")
    library.impl(names[1], op, "CPU")
    torch.library.register_fake(f"{schema.namespace}::{names[0]}", fake, lib=library)
    return library
