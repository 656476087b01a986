"""`Placeholder`: a number or a quantization as a fused body sees it, as long as the body does not look at it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from fastk.core.scalars import SCALAR_TYPES
from fastk.kernels.function import Symbolic
from fastk.kernels.steps import Slot

_ARITHMETIC = "add sub mul truediv floordiv mod pow lshift rshift and or xor"
_NEEDING_VALUE = (
    "bool int float complex index round trunc floor ceil hash format repr str len iter getitem array divmod rdivmod"
)


class Placeholder(Symbolic):
    """Stands for an argument's value, so that one trace serves all values.

    It can be passed to fastk's functions, and arithmetic on it gives another placeholder. Any other use demands the
    value, and the body is traced again with that.
    """

    __slots__ = ("derive", "positions", "slot", "value")

    def __init__(
        self,
        tape: Any,
        value: Any,
        derive: Callable[[Sequence[Any]], Any],
        positions: set[int],
        slot: Slot | None = None,
    ) -> None:
        """`derive` gives the `value` from the body's arguments, of which it reads those at `positions`."""
        self.tape, self.value, self.derive, self.positions, self.slot = tape, value, derive, positions, slot

    @staticmethod
    def of_argument(tape: Any, position: int, value: Any, slot: Slot) -> Placeholder:
        return Placeholder(tape, value, operator.itemgetter(position), {position}, slot)

    def demand(self, *arguments: object, **keywords: object) -> NoReturn:
        self.tape.demanded.update(self.positions)
        raise TypeError("this value is not known yet")

    __getattr__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = demand

    def _derived(self, function: Callable[..., Any], other: Any) -> Any:
        """The placeholder for `function(self, other)`."""
        first = self.derive
        if isinstance(other, Placeholder):
            second, value = other.derive, function(self.value, other.value)
            return Placeholder(
                self.tape, value, lambda given: function(first(given), second(given)), self.positions | other.positions
            )
        if isinstance(other, SCALAR_TYPES):
            return Placeholder(
                self.tape, function(self.value, other), lambda given: function(first(given), other), self.positions
            )
        return NotImplemented if isinstance(other, Symbolic) else self.demand()


def _add_operators() -> None:
    def method(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
        """A unary operator is called without `other`, and ignores the default."""
        return lambda self, other=0: self._derived(function, other)

    def reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda a, b: function(b, a)

    def unary(function: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda a, _: function(a)

    for name in _ARITHMETIC.split():
        function = getattr(operator, f"__{name}__")
        setattr(Placeholder, f"__{name}__", method(function))
        setattr(Placeholder, f"__r{name}__", method(reflected(function)))
    for name in "neg", "pos", "abs", "invert":
        setattr(Placeholder, f"__{name}__", method(unary(getattr(operator, name))))
    for name in _NEEDING_VALUE.split():
        setattr(Placeholder, f"__{name}__", Placeholder.demand)
    Placeholder.__array_ufunc__ = None  # type: ignore[attr-defined]  # NumPy's scalars then leave operators to it.


_add_operators()
