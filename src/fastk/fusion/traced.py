"""`Traced`: an array as a fused body sees it."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from fastk.core.operators import Operators
from fastk.core.status import ValidationError
from fastk.fusion import spellings
from fastk.fusion.extents import shape_of
from fastk.fusion.placeholder import known
from fastk.fusion.prelude import Name
from fastk.fusion.views import Views
from fastk.kernels.function import Symbolic
from fastk.kernels.steps import Slot

#: The most rows into which a value may be unpacked.
_MOST_ROWS = 64


class _MissingError(ValidationError, AttributeError):
    """As an `AttributeError` too, it lets `hasattr` work on a traced value."""


def _refusal(what: str, advice: str) -> Any:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise ValidationError(f"a traced value stands for a whole array, so {what}; {advice}")

    return refuse


_ADVICE = "use operators, functions such as np.clip and fastk.exp, or fastk.vectorize"


class Traced(Symbolic, Operators, Views):
    """An array inside a fused function. It has a shape and a type, but its elements are not known yet."""

    __slots__ = ("slot",)

    def __init__(self, tape: Any, slot: Slot) -> None:
        self.tape, self.slot = tape, slot

    def __repr__(self) -> str:
        return f"<traced value {self.slot.place}>"

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.tape, self.slot)

    @property
    def ndim(self) -> int:
        return self.tape.described(self.slot, "ndim").ndim  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.tape.stored(self.slot, "dtype").data_type.dtype  # type: ignore[no-any-return]

    @property
    def quantization(self) -> Any:
        return self.tape.stored(self.slot, "quantization").quantization

    def __neg__(self) -> Any:
        return self * -1  # Unlike 0 - x, this turns 0.0 into -0.0.

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a value without axes has no length")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Traced]:
        if len(self) > _MOST_ROWS:
            raise ValidationError(
                f"a traced value of {len(self)} rows cannot be unpacked; use x[..., 0] or np.sum(x, 0)"
            )
        return iter([self[at] for at in range(len(self))])

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _MissingError(f"a traced value has no {name}; {spellings.advice_for(getattr(np, name, None))}")

    __bool__ = _refusal(
        "if, while, and, or, min() and max() cannot test it",
        "use fastk.where or np.where, & and |, or fastk.maximum or np.maximum",
    )
    __float__ = __int__ = __index__ = __complex__ = _refusal("it is no Python number", _ADVICE)
    __array__ = _refusal("it cannot become a NumPy array", "use it as it is, x.astype(dtype), or np.stack for a list")
    __contains__ = _refusal("it cannot be searched", "use np.any(x == value)")
    __setitem__ = __delitem__ = _refusal("it cannot be written to", "build the result with fastk.where or np.stack")
    __call__ = _refusal("it cannot be called", "write * for a product")

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return spellings.called(function, *arguments, **keywords)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return spellings.ufunc_called(ufunc, method, *inputs, **keywords)


class TracedList(Traced):
    """A list among the arguments. It is an array, whose rows and numbers can also be taken one by one."""

    __slots__ = ("_slot", "name", "value")
    is_list = True

    def __init__(self, tape: Any, name: Name, value: list[Any]) -> None:
        self.tape, self.name, self.value = tape, name, value
        self._slot: Slot | None = None

    @property
    def slot(self) -> Slot:  # type: ignore[override]
        """It becomes a source only if it is used whole."""
        self._slot = self._slot or self.tape.source(self.value, self.name)
        return self._slot

    def __len__(self) -> int:
        return self.tape.answer(len, self.name, known=len(self.value))  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        return iter([self[at] for at in range(len(self))])

    def __getitem__(self, key: Any) -> Any:
        if type(key := known(key)) is not int:
            return super().__getitem__(key)
        name, item = self.tape.prelude.call(operator.getitem, self.name, key), self.value[key]
        return TracedList(self.tape, name, item) if type(item) is list else self.tape.typed(name, item)


def _add_methods() -> None:
    """Operators and methods are other spellings of NumPy's functions."""

    def method(function: Any) -> Any:
        return lambda *arguments, **keywords: spellings.called(function, *arguments, **keywords)

    def reflected(function: Any) -> Any:
        return lambda self, other: spellings.called(function, other, self)

    for name, function in spellings.OF_OPERATORS.items():
        setattr(Traced, f"__{name}__", method(function))
        if function.nin == 2:
            setattr(Traced, f"__r{name}__", reflected(function))
    for name in "floor", "ceil", "trunc", "round":
        setattr(Traced, f"__{name}__", method(getattr(np, name)))
    for name in "sum mean min max argmin argmax any all clip round astype conj conjugate dot copy".split():  # noqa: SIM905
        setattr(Traced, name, method(getattr(np, name)))
    for name in "real", "imag":
        setattr(Traced, name, property(method(getattr(np, name))))


_add_methods()
