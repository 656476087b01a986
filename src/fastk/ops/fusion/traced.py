"""`Traced`: an array as a fused body sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fastk.core.operators import FUNCTIONS, Operators
from fastk.core.status import ValidationError
from fastk.kernels.function import Symbolic
from fastk.kernels.recipe import Slot

if TYPE_CHECKING:
    from fastk.ops.fusion.tape import Tape

#: NumPy's operators on an array or a NumPy scalar reach a traced value as these ufuncs.
_OPERATOR_UFUNCS = {"multiply": "mul", "add": "add", "subtract": "sub", "divide": "div"}


def _refusal(what: str, advice: str) -> Any:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise ValidationError(f"a traced value stands for a whole array, so {what}; {advice}")

    return refuse


_NUMPY_ADVICE = "use fastk's elementwise functions and operators, such as fastk.clamp, fastk.exp or fastk.where"


class Traced(Symbolic, Operators):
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
        return self.tape.described(self.slot).data_type.dtype

    @property
    def quantization(self) -> Any:
        return self.tape.described(self.slot).quantization

    def _logical(self, name: str, other: object) -> Any:
        if not all(getattr(each, "dtype", type(each)) == np.dtype(bool) for each in (self, other)):
            raise ValidationError("&, | and ~ combine the results of comparisons; use them on bool values only")
        return FUNCTIONS[name](self, other)

    def __and__(self, other: object) -> Any:
        return self._logical("minimum", other)

    def __or__(self, other: object) -> Any:
        return self._logical("maximum", other)

    def __invert__(self) -> Any:
        return self._logical("equal", False)

    __rand__, __ror__ = __and__, __or__

    __bool__ = _refusal(
        "if, while, and, or, min() and max() cannot test it",
        "use fastk.where(condition, x, y), & and |, or fastk.minimum and fastk.maximum",
    )
    __float__ = __int__ = __index__ = __complex__ = _refusal("it is no Python number", _NUMPY_ADVICE)
    __array__ = __array_function__ = _refusal("NumPy cannot compute with it", _NUMPY_ADVICE)
    __getitem__ = __iter__ = __len__ = _refusal("it cannot be indexed", "slice the array first and pass that in")
    __pow__ = __rpow__ = _refusal("** is not defined", "use x * x, fastk.sqrt, fastk.exp and fastk.log")
    __floordiv__ = __rfloordiv__ = __mod__ = __rshift__ = __lshift__ = _refusal(
        "//, %, >> and << are not defined", "use fastk.div or fastk.mul with scale= and rounding='floor'"
    )
    astype = _refusal("it has no astype", "use fastk.cast(x, dtype)")
    clip = _refusal("it has no clip", "use fastk.clamp(x, min, max)")
    min = max = sum = mean = argmin = argmax = any = all = _refusal(
        "it cannot be reduced", "reduce the array outside the fused function and pass the result in"
    )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        name = _OPERATOR_UFUNCS.get(ufunc.__name__, ufunc.__name__)
        is_reflected = isinstance(inputs[0], np.ndarray | np.generic) and len(inputs) == 2
        if method != "__call__" or keywords or not is_reflected or name not in _REFLECTED:
            self.__array__()
        return FUNCTIONS[name](*inputs)


_REFLECTED = {*_OPERATOR_UFUNCS.values(), "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
