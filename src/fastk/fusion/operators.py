"""Python's operators in a fused body: exact on integers and masks, and fastk's functions on everything else."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastk.arithmetic import integer
from fastk.arithmetic.computed import Computed, exact_value, is_exact, is_mask
from fastk.arithmetic.exact import check_width
from fastk.arithmetic.formulas import Formula
from fastk.arithmetic.operand import Operand, OperandLike, infos_of
from fastk.core.data_type import DataType
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.ir.vec import Vec
from fastk.kernels import results
from fastk.kernels.elementwise import Elementwise, traced
from fastk.kernels.operation import OPERATIONS
from fastk.kernels.options import Options


class _Result(Elementwise):
    """`cast`, to the type that a returned value would have anyway unless the call names one."""

    def trace(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        (value,) = sources
        assert isinstance(value, Operand)
        if dst is None and options.dtype is None:
            options = options._replace(dtype=self.default_type(sources, options), quantization=value.info.quantization)
        return traced("cast", value, dst=dst, **options._asdict())


RESULT = OPERATIONS["result"] = _Result(name="result", sources=("x",))


@dataclass(frozen=True, eq=False, kw_only=True)
class Operator(Elementwise):
    """An operator whose result is an exact value, which is not rounded yet, if its operands are integers."""

    exact: Callable[..., Formula]
    #: The name of the function that it means on other types. Without one, it refuses them.
    function: str = ""
    #: The name of the function that it means if all operands are masks.
    of_masks: str = ""

    def trace(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        """The options of a body's last step may have the `dtype` and the `rounding` of the call."""
        value = self._value(sources, dst, options)
        is_last = options.dtype is not None or options.rounding is not Options().rounding
        is_unrounded = isinstance(value, Computed) or value.info.data_type is DataType.BOOL
        return RESULT.trace([value], dst, options) if is_last and is_unrounded else value

    def _value(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        if self.of_masks and all(map(is_mask, sources)):
            masks = [each if isinstance(each, Operand) else int(bool(each)) for each in sources]
            mask = traced(self.of_masks, *masks, dtype=DataType.BOOL, keeps_order=options.keeps_order)
            return traced("cast", mask, dst=dst) if dst else mask
        if not all(map(is_exact, sources)):
            if self.function:
                return traced(self.function, *sources, dst=dst, **options._asdict())
            got = " and ".join([str(each.info.data_type if isinstance(each, Operand) else each) for each in sources])
            raise ValidationError(
                f"{self.name} takes integers, but got {got}; round with fastk.cast(x, dtype, rounding=)"
            )
        formula = self.exact(*map(exact_value, sources))
        check_width(formula.largest_integer)
        return Computed.of(
            formula, sources, results.computed_info(sources, infos_of(sources) if options.keeps_order else ())
        )


def _inverted(value: Any) -> Formula:
    raise ValidationError("~ inverts a mask, but got integers; use fastk.bitwise_not(x), or write 255 - x")


def _operator(symbol: str, exact: Callable[..., Formula], *, count: int = 2, **fields: str) -> Operator:
    made = OPERATIONS[symbol] = Operator(name=symbol, sources=("a", "b")[:count], exact=exact, **fields)  # type: ignore[arg-type]
    return made


#: The operators by the names of their special methods, without the underscores.
OPERATORS = {
    "add": _operator("+", operator.add, function="add"),
    "sub": _operator("-", operator.sub, function="sub"),
    "mul": _operator("*", operator.mul, function="mul"),
    "truediv": _operator("/", operator.truediv, function="div"),
    "floordiv": _operator("//", integer.floor_divide),
    "mod": _operator("%", integer.remainder),
    "lshift": _operator("<<", integer.shift_left),
    "rshift": _operator(">>", integer.shift_right),
    "and": _operator("&", integer.bitwise(Vec.__and__), of_masks="bitwise_and"),
    "or": _operator("|", integer.bitwise(Vec.__or__), of_masks="bitwise_or"),
    "xor": _operator("^", integer.bitwise(Vec.__xor__), of_masks="bitwise_xor"),
    "abs": _operator("abs()", operator.abs, count=1, function="abs"),
    "invert": _operator("~", _inverted, count=1, of_masks="bitwise_not"),
}
