"""`Operand`: a tensor as arithmetic sees it."""

from typing import NamedTuple, TypeAlias

from fastk.core.scalars import Scalar
from fastk.core.tensor_info import TensorInfo
from fastk.jit.vec import Vec


class Operand(NamedTuple):
    """A tensor's description, and its elements in their `storage_lane`."""

    info: TensorInfo
    stored: Vec


Source: TypeAlias = Operand | Scalar
