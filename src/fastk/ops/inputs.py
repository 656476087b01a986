"""How functions that cannot be steps of a fused body, such as `sort` and `calibrate`, read their tensor."""

from typing import Any

from fastk.core.status import ValidationError
from fastk.core.tensors import as_tensor, is_packed, lazy_adapter
from fastk.kernels.function import Symbolic
from fastk.ops.conversions import dequantize


def values_if_packed(x: Any) -> Any:
    """The float32 values of a packed tensor, which are lazy if it is. Anything else comes back as it is."""
    return dequantize(x) if is_packed(x) else x


def input_tensor(x: Any, argument: str, function: str) -> Any:
    """`x` as an array or a coded tensor that is not packed. A lazy one stays lazy."""
    if isinstance(x, Symbolic):
        raise ValidationError(f"{function} does not fuse; call it outside the fused function and pass its result in")
    x = values_if_packed(x)
    return x if lazy_adapter(x) else as_tensor(x, argument)
