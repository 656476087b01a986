"""`custom_op`: from a schema and a body to a registered operator."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fastk.core.data_type import TypeLike, element_type
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.formats.registry import origin_of
from fastk.fusion.custom.fused_body import ElementwiseOp
from fastk.fusion.custom.numba_body import NumbaOp
from fastk.fusion.custom.operator import CustomOp, add_op
from fastk.fusion.custom.schema import parsed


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
