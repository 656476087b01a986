"""The codes, the scales or the values of a packed tensor, as an array of its shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastk.arithmetic.operand import Operand
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import QTensor, lazy_adapter
from fastk.ir.lane import storage_lane
from fastk.kernels.elementwise import Elementwise
from fastk.kernels.function import Function
from fastk.kernels.options import Options


@dataclass(frozen=True, eq=False, kw_only=True)
class _Unpack(Elementwise):
    wanted: str

    def trace(self, sources: Sequence[Any], dst: TensorInfo | None, options: Options) -> Operand:
        assert dst is not None
        value = sources[0].stored if self.wanted == "values" else getattr(sources[0].decoded, self.wanted)
        return Operand(dst, value.view(storage_lane(dst.data_type)))


_FUNCTIONS = {
    wanted: Function(_Unpack(name="unpack", sources=("t",), wanted=wanted)) for wanted in ("codes", "scale", "values")
}


def unpack(t: QTensor, wanted: str) -> Any:
    """Each element's "codes", "scale" or "values"."""
    if adapter := lazy_adapter(t):
        return adapter.packed.unpacked(t, wanted)
    return _FUNCTIONS[wanted].call(t, np.empty(t.shape, t.dtype if wanted == "codes" else np.float32))
