"""Python's operators as fastk's functions, for coded tensors and for the values of a fused body."""

from collections.abc import Callable
from typing import Any

from fastk.system.loading import Registry

#: fastk's functions by name, for the layers below them, which cannot import them. `declared` fills this in.
FUNCTIONS = Registry[Callable[..., Any]]()

Operator = Callable[[Any, Any], Any]


def _binary(name: str, *, reflected: bool = False) -> Operator:
    def operator(self: Any, other: Any) -> Any:
        if other is None or isinstance(other, str):  # So that `tensor == None` is plain False.
            return NotImplemented
        return FUNCTIONS[name](other, self) if reflected else FUNCTIONS[name](self, other)

    return operator


def in_place(name: str) -> Operator:
    """The method for an operator such as `+=`, which writes the result of the function `name` to its left operand."""
    return lambda self, other: FUNCTIONS[name](self, other, out=self)


class Operators:
    """`a + b` is `fastk.add(a, b)` with its default options, and so on."""

    __slots__ = ()
    __array_priority__ = 100.0  # Makes `array + self` and `np.float32(2) * self` come here too.

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return FUNCTIONS["mul"](self, -1)  # Unlike 0 - x, this turns 0.0 into -0.0.

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return FUNCTIONS["abs"](self)
