"""Python's operators and their kin in a fused body: exact on integers and masks, else fastk's functions."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastk.arithmetic import integer
from fastk.arithmetic.computed import Computed, exact_value, is_exact, is_mask
from fastk.arithmetic.exact import check_width
from fastk.arithmetic.formulas import Formula
from fastk.arithmetic.operand import Operand, OperandLike, infos_of
from fastk.arithmetic.strategies import stored
from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.ir.vec import Vec
from fastk.kernels import results
from fastk.kernels.elementwise import FLOAT, Elementwise, traced
from fastk.kernels.operation import OPERATIONS
from fastk.kernels.options import Options
from fastk.ops.casts import is_nonzero


class _Result(Elementwise):
    """`cast`, to the type that a returned value would have anyway unless the call names one."""

    def trace(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        (value,) = sources
        assert isinstance(value, Operand)
        if dst is None and options.dtype is None:
            options = options._replace(dtype=self.default_type(sources, options), quantization=value.info.quantization)
        return traced("cast", value, dst=dst, **options._asdict())


class _Typed(Elementwise):
    """An exact value, which from here on counts as an array of the type `dtype`."""

    def trace(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        (value,) = sources
        assert isinstance(value, Operand) and options.dtype
        model = Operand(TensorInfo.checked(value.info.shape, options.dtype), None)  # type: ignore[arg-type]
        return Computed.of(exact_value(value), [model], results.computed_info([model], ()))


class _Part(Elementwise):
    """The real or imaginary part of complex values, as its name says."""

    def trace(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        (value,) = sources
        assert isinstance(value, Operand)
        element = DataType.F32 if value.info.data_type is DataType.C64 else DataType.F64
        part = Operand(TensorInfo.checked(value.info.shape, element), getattr(value.stored, self.name)())
        return RESULT.trace([part], dst, options)


RESULT, TYPED = _Result(name="result", sources=("x",)), _Typed(name="typed", sources=("x",))
PARTS = {name: _Part(name=name, sources=("x",)) for name in ("real", "imag")}


@dataclass(frozen=True, eq=False, kw_only=True)
class Operator(Elementwise):
    """An operator whose result is an exact value, which is not rounded yet, if its operands are integers."""

    exact: Callable[..., Formula]
    #: The name of the function that it means on other types. Without one, or `functions`, it refuses them.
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
            if self.functions:
                return Elementwise.trace(self, sources, dst, options)
            got = " and ".join([str(each.info.data_type if isinstance(each, Operand) else each) for each in sources])
            raise ValidationError(
                f"{self.name} takes integers, but got {got}; round with fastk.cast(x, dtype, rounding=)"
            )
        formula = self.exact(*map(exact_value, sources))
        check_width(formula.largest_integer)
        return Computed.of(
            formula, sources, results.computed_info(sources, infos_of(sources) if options.keeps_order else ())
        )


class _Where(Operator):
    """The condition may be of any type, and counts as a mask."""

    def _value(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        condition, x, y = sources
        if not (is_exact(x) and is_exact(y)) or (is_mask(x) and is_mask(y)):
            return traced("where", *sources, dst=dst, **options._asdict())
        masks = [traced("cast", condition, dtype=DataType.BOOL)] if isinstance(condition, Operand) else []
        mask, a, b, typing = is_nonzero(condition), exact_value(x), exact_value(y), [*masks, x, y]
        formula = integer.by_parts(a.where(mask, b), lambda result: mask.select(stored(a, result), stored(b, result)))
        return Computed.of(formula, typing, results.computed_info(typing, infos_of(sources) * options.keeps_order))


def _operator(symbol: str, exact: Callable[..., Formula], *, count: int = 2, **fields: Any) -> Operator:
    return Operator(name=symbol, sources=("a", "b")[:count], exact=exact, **fields)


def _rounding(name: str, policy: RoundingPolicy, of_floats: Callable[[Vec], Vec]) -> Operator:
    exact = partial(integer.rounded, rounding=policy)
    return _operator(name, exact, count=1, functions={FLOAT: of_floats}, keeps_quantization=True)


def _sign(x: Vec) -> Vec:
    return (x > 0).select(1, (x < 0).select(-1, x + 0))


#: The operators by the names of their special methods, without the underscores, or else of NumPy's functions.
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
    "abs": _operator("abs()", integer.absolute, count=1, function="abs"),
    "invert": _operator(
        "~", lambda x: integer.bitwise(Vec.__xor__)(x, Formula.of(-1)), count=1, of_masks="bitwise_not"
    ),
    "minimum": _operator("np.minimum", partial(integer.extreme, "min"), function="minimum", of_masks="bitwise_and"),
    "maximum": _operator("np.maximum", partial(integer.extreme, "max"), function="maximum", of_masks="bitwise_or"),
    "where": _Where(name="np.where", sources=("condition", "x", "y"), exact=Formula.where),
    "rint": _rounding("np.rint", RoundingPolicy.TO_NEAREST_EVEN, Vec.rint),
    "floor": _rounding("np.floor", RoundingPolicy.FLOOR, Vec.floor),
    "ceil": _rounding("np.ceil", RoundingPolicy.CEIL, lambda x: -(-x).floor()),
    "trunc": _rounding("np.trunc", RoundingPolicy.TO_ZERO, Vec.trunc),
    "sign": _operator("np.sign", lambda x: Formula.of(x.sign()), count=1, functions={FLOAT: _sign}),
}
# A recipe pickles its operations by their names.
OPERATIONS.update({each.name: each for each in (RESULT, TYPED, *PARTS.values(), *OPERATORS.values())})
