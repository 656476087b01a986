"""`Traced`: an array as a fused body sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fastk.core.operators import FUNCTIONS, Operators
from fastk.core.status import ValidationError
from fastk.fusion.operators import OPERATORS
from fastk.fusion.views import VIEWS, Views
from fastk.kernels.function import Symbolic
from fastk.kernels.operation import Operation
from fastk.kernels.steps import Slot

if TYPE_CHECKING:
    from fastk.fusion.tape import Tape

#: For `array + traced` and the like, NumPy calls a ufunc. These are the traced value's methods for those ufuncs.
_REFLECTED = {"add": "radd", "subtract": "rsub", "multiply": "rmul", "divide": "rtruediv", "floor_divide": "rfloordiv"}
_REFLECTED |= {"remainder": "rmod", "left_shift": "rlshift", "right_shift": "rrshift"}
_REFLECTED |= {"bitwise_and": "rand", "bitwise_or": "ror", "bitwise_xor": "rxor", "equal": "eq", "not_equal": "ne"}
_REFLECTED |= {"less": "gt", "less_equal": "ge", "greater": "lt", "greater_equal": "le"}


class _MissingError(ValidationError, AttributeError):
    """As an `AttributeError` too, it lets `hasattr` work on a traced value."""


def _refusal(what: str, advice: str) -> Any:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise ValidationError(f"a traced value stands for a whole array, so {what}; {advice}")

    return refuse


_NUMPY_ADVICE = "use fastk's functions and operators, such as fastk.clamp, fastk.exp, fastk.where or fastk.vectorize"


class Traced(Symbolic, Operators, Views):
    """An array inside a fused function. It has a shape and a type, but its elements are not known yet."""

    __slots__ = ("slot",)
    tape: Tape

    def __init__(self, tape: Tape, slot: Slot) -> None:
        self.tape, self.slot = tape, slot

    def __repr__(self) -> str:
        return f"<traced value {self.slot.place}>"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tape.described(self.slot).shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.tape.stored(self.slot).data_type.dtype

    @property
    def quantization(self) -> Any:
        return self.tape.stored(self.slot).quantization

    def __neg__(self) -> Any:
        return self * -1  # Unlike 0 - x, this turns 0.0 into -0.0.

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _MissingError(f"a traced value has a shape, a dtype and a quantization, but no {name}; {_NUMPY_ADVICE}")

    __bool__ = _refusal(
        "if, while, and, or, min() and max() cannot test it",
        "use fastk.where(condition, x, y), & and |, or fastk.minimum and fastk.maximum",
    )
    __float__ = __int__ = __index__ = __complex__ = _refusal("it is no Python number", _NUMPY_ADVICE)
    __array__ = _refusal("NumPy cannot compute with it", _NUMPY_ADVICE)
    __iter__ = __len__ = __reversed__ = __contains__ = _refusal(
        "it cannot be unpacked or searched", "index it, as in x[..., 0]"
    )
    __setitem__ = __delitem__ = _refusal("it cannot be written to", "build the result with fastk.where or fastk.stack")
    __pow__ = __rpow__ = _refusal("** is not defined", "use x * x, fastk.sqrt, fastk.exp, fastk.log or fastk.vectorize")
    __matmul__ = __rmatmul__ = _refusal(
        "@ is not defined", "use fastk.dot, or add up the channels times their weights and fastk.stack the sums"
    )
    __divmod__ = __rdivmod__ = _refusal("divmod is not defined", "use // and %")
    __round__ = __floor__ = __ceil__ = __trunc__ = _refusal(
        "Python cannot round it", "use // 1, or fastk.cast(x, dtype, rounding=)"
    )
    __call__ = _refusal("it cannot be called", "write * for a product")
    astype = _refusal("it has no astype", "use fastk.cast(x, dtype)")
    clip = _refusal("it has no clip", "use fastk.clamp(x, min, max)")
    any = all = _refusal("it has no any or all", "use fastk.max or fastk.min of a mask")

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return VIEWS.get(function, self.__array__)(*arguments, **keywords)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        is_reflected = isinstance(inputs[0], np.ndarray | np.generic) and len(inputs) == 2
        if method != "__call__" or keywords or not is_reflected or ufunc.__name__ not in _REFLECTED:
            self.__array__()  # This raises the error for NumPy's functions.
        return getattr(self, f"__{_REFLECTED[ufunc.__name__]}__")(inputs[0])


def _add_operators() -> None:
    def method(operation: Operation) -> Any:
        return lambda *operands: operands[0].tape.record(operation, operands, [], {})

    def reflected(operation: Operation) -> Any:
        return lambda self, other: self.tape.record(operation, (other, self), [], {})

    def reduction(name: str) -> Any:
        return lambda *arguments, **options: FUNCTIONS[name](*arguments, **options)

    for name in "sum", "mean", "min", "max", "argmin", "argmax":
        setattr(Traced, name, reduction(name))
    for name, operation in OPERATORS.items():
        setattr(Traced, f"__{name}__", method(operation))
        if len(operation.sources) == 2:
            setattr(Traced, f"__r{name}__", reflected(operation))


_add_operators()
