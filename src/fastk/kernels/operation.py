"""`Operation`: the one definition behind a function and its `Cpu…Kernel`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar, TypeAlias

import numpy as np
import numpy.typing as npt

from fastk.arithmetic.operand import Operand, infos_of
from fastk.core.data_type import Kind
from fastk.core.numbers import Table
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import SCALAR_TYPES, Real, Scalar, as_scalar
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo, broadcast_shape
from fastk.ir.access import Access, Source
from fastk.ir.lane import storage_lane
from fastk.ir.vec import Vec
from fastk.kernels.options import Options
from fastk.quantization.schemes.reading import PackedInfo
from fastk.runtime.work import Work
from fastk.system.loading import Registry

#: What an operation learns of a source. Only a fused function has quantizations among them.
Described: TypeAlias = TensorInfo | Scalar | QuantizationInfo | Table

#: What a function takes as an operand: a number, a list, or a tensor of fastk, NumPy or another library.
TensorLike: TypeAlias = npt.ArrayLike | Fraction | Sequence[Fraction]
#: What a function takes as `out`: any writable tensor.
Out: TypeAlias = npt.ArrayLike | None

#: Every declared operation, by name.
OPERATIONS = Registry["Operation"]()


@dataclass(frozen=True, eq=False, kw_only=True)
class Operation(ABC):
    """Checks a call and says what it computes. `declared` fills in the names from the public function."""

    name: str = ""
    sources: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    result_count: int = 1
    #: The places of the sources that are not expected to change from call to call.
    constants: frozenset[int] = frozenset()
    #: Whether a source may be a quantization, as an argument of a fused function may.
    takes_quantizations: ClassVar[bool] = False
    #: Whether it decodes a packed source as it reads it. Otherwise a call unpacks such a source first.
    takes_packed: ClassVar[bool] = False

    @abstractmethod
    def describe(self, sources: Sequence[Described], dsts: Sequence[TensorInfo | None], options: Options) -> Work:
        """Check a call, raising `ValidationError` if it is wrong, and infer each result whose `dst` is `None`.

        A `dst` that is not quantized may come back quantized, when the options or the operation give it parameters.
        """

    def checked(self, source: Any, argument: str) -> Described:
        is_known = isinstance(source, TensorInfo) or (
            self.takes_quantizations and isinstance(source, QuantizationInfo | Table)
        )
        return source if is_known else as_scalar(source, argument)

    def stand_ins(self, sources: Sequence[Any], options: dict[str, Any]) -> Sequence[Any]:
        """What a function's sources mean, where that is not what NumPy would make of them."""
        if all(isinstance(each, SCALAR_TYPES) for each in sources):
            # NumPy has no type for a fraction or a huge integer.
            return [np.asarray(float(each) if np.asarray(each).dtype == object else each) for each in sources]
        return sources

    def result_shapes(self, sources: Sequence[Described], first: TensorInfo, options: Options) -> list[Shape]:
        """The shapes of the results, of which the first has the type of `first`."""
        options = options._replace(dtype=first.data_type, quantization=first.quantization)
        return [info.shape for info in self.describe(sources, [None] * self.result_count, options).results]

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


def _named(name: str) -> Operation:
    return OPERATIONS[name]


def load(info: TensorInfo, access: Access) -> Operand:
    """The elements of a tensor that `access` reads, which `info` describes."""
    if isinstance(info, PackedInfo):
        return info.unpacked(access)
    return Operand(info, Vec.load(access, storage_lane(info.data_type)))


def accesses_of(sources: Sequence[Described]) -> list[Access | None]:
    """How a work reads each source that is a tensor, when it takes all of it."""
    places = map(Source, range(len(sources)))
    return [Access.whole(next(places), each.shape) if isinstance(each, TensorInfo) else None for each in sources]


def loaded(sources: Sequence[Any]) -> list[Any]:
    """The sources, with each tensor as an `Operand` that loads its elements."""
    return [load(each, access) if access else each for each, access in zip(sources, accesses_of(sources), strict=True)]


def elementwise_work(sources: Sequence[Any], results: Sequence[Operand], ordered: Sequence[tuple[Real, Real]]) -> Work:
    """The work that stores `results` in one loop. One of a smaller shape than the others is written repeatedly."""
    tensors, infos = infos_of(sources), infos_of(results)
    family = Kind.QUANTIZED if any(info.is_quantized for info in (*tensors, *infos)) else infos[-1].data_type.kind
    values = [result.stored for result in results]
    shape = loop_shape([info.shape for info in infos])
    assert shape is not None
    return Work(tensors, infos, shape, values, family, ordered=ordered)


def loop_shape(shapes: Sequence[Shape]) -> Shape | None:
    """The shape of a loop that stores results of all these shapes, if there is one."""
    with suppress(ValidationError):
        empty_axes = {tuple([axis for axis, extent in enumerate(reversed(shape)) if not extent]) for shape in shapes}
        if len(empty_axes) == 1:  # Otherwise an empty loop would skip the results that are not empty.
            return broadcast_shape(shapes)
    return None
