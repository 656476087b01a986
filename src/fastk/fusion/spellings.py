"""NumPy's functions and an array's methods, for traced values. On integers they mean what they mean on `Fraction`s."""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from fastk.arithmetic import computed
from fastk.arithmetic.computed import Computed
from fastk.core.data_type import DataType, ElementType, Kind, element_type
from fastk.core.numbers import is_value
from fastk.core.scalars import as_index
from fastk.core.status import ValidationError
from fastk.fusion.matrices import matmul
from fastk.fusion.operators import OPERATORS, PARTS, TYPED
from fastk.fusion.placeholder import actual, known
from fastk.fusion.views import VIEWS
from fastk.ir.access import LARGEST_PIXEL
from fastk.kernels.function import Symbolic
from fastk.kernels.order import checked_axes
from fastk.ops import comparisons, reductions, sums, unary
from fastk.ops.casts import cast

#: The highest power that is multiplied out. Beyond it, even a byte would outgrow an exact value.
_HIGHEST_POWER = 64
#: The longest row that a reduction adds up term by term, where its terms have no common denominator.
_MOST_TERMS = 64
_SIGNED = DataType.S16, DataType.S32, DataType.S64
#: What to write in the place of some functions that fastk lacks.
_ADVICE = {
    np.log2: "np.log(x) / np.log(2)",
    np.log10: "np.log(x) / np.log(10)",
    np.log1p: "np.log(1 + x)",
    np.exp2: "np.exp(x * np.log(2))",
    np.expm1: "np.exp(x) - 1",
    np.tan: "np.sin(x) / np.cos(x)",
    np.hypot: "np.sqrt(x * x + y * y)",
    np.fmin: "np.minimum",
    np.fmax: "np.maximum",
    np.var: "np.mean((x - np.mean(x)) ** 2)",
    np.std: "np.sqrt(np.mean((x - np.mean(x)) ** 2))",
    np.take: "fastk.lut(indices, table)",
    np.interp: "fastk.lut with a table",
    np.einsum: "@, or np.sum of a product",
    np.tensordot: "@, or np.sum of a product",
    np.zeros_like: "the number 0",
    np.ones_like: "the number 1",
    np.full_like: "the number itself",
    np.roll: 'np.pad(x, ..., mode="wrap") and a slice',
    np.convolve: "fastk.correlate",
    np.correlate: "fastk.correlate",
    np.median: "np.minimum and np.maximum of the neighbours",
}


def advice_for(function: Any) -> str:
    usual = "it with operators and other functions, or with fastk.vectorize; or compute it before the call"
    return f"write {_ADVICE.get(function, usual) if callable(function) else usual}"


def applied(name: str, *operands: Any, **options: Any) -> Any:
    """The step for one of the `OPERATORS`. At least one of its operands is traced."""
    tape = next(each for each in operands if isinstance(each, Symbolic)).tape
    return tape.record(OPERATORS[name], operands, [], options)


def is_exact(x: Any) -> bool:
    """Whether a traced value holds integers or fractions."""
    parts = x.tape.parts_of(x.slot, "dtype")
    return bool(parts) and all(map(computed.is_exact, parts))


def _mask(x: Any) -> Any:
    return np.not_equal(x, 0)


def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None or y is None:
        raise ValidationError("np.where of a traced value needs all three arguments, since it cannot list indices")
    return applied("where", condition, x, y)


def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    a = a if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


def rounded(a: Any, decimals: Any = 0) -> Any:
    """`np.round`, in NumPy's steps."""
    decimals = as_index(known(decimals or 0), "decimals")
    if abs(decimals) > 308:
        raise ValidationError(f"decimals is {decimals}; use -308 to 308")
    factor = 10 ** abs(decimals)
    return np.rint(a * factor) / factor if decimals > 0 else np.rint(a / factor) * factor if decimals else np.rint(a)


def astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    """Toward zero for integers, as in NumPy, but saturating."""
    element = element_type(known(dtype))
    is_integer = element.kind is Kind.INTEGER and element is not DataType.BOOL
    return cast(x, dtype, rounding="to_zero" if is_integer else "to_nearest_even")


def power(base: Any, exponent: Any) -> Any:
    """A whole power of an exact value is exact. Floats take NumPy's shorter ways for 2, 1/2 and -1."""
    if is_value(actual(exponent)):
        if (
            is_exact(base)
            and not isinstance(actual(exponent), complex)
            and exponent % 1 == 0
            and abs(exponent) <= _HIGHEST_POWER
        ):
            return _multiplied_out(base, int(exponent))
        for special, way in (2, np.square), (0.5, np.sqrt), (-1, np.reciprocal), (1, np.positive):
            if exponent == special:
                return way(base)
    return unary.pow(base, exponent)


def _multiplied_out(x: Any, count: int) -> Any:
    if count < 0:
        return 1 / _multiplied_out(x, -count)
    if count < 2:
        return x * 1 if count else x * 0 + 1
    half = _multiplied_out(x, count // 2)
    return half * half * x if count % 2 else half * half


def _reduced(name: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    """`sum`, `mean`, `min` or `max`. Of an exact value it is exact.

    It has the default type of fastk's function. But over a window it is a filter, which keeps the type as slices do.
    """
    is_sum, axis = name in ("sum", "mean"), known(tuple(axis) if isinstance(axis, list) else axis)
    plain = partial(getattr(sums if is_sum else reductions, name), axis=axis, keepdims=known(keepdims))
    if dtype is not None and not is_sum:
        raise ValidationError(f"{name} takes no dtype; use astype on its result")
    if dtype is not None or not is_exact(a):
        return plain(a, dtype=dtype) if is_sum else plain(a[...])
    parts = a.tape.parts_of(a.slot, "bounds")
    scaling = None if a.tape.has_varying_numbers(a.slot) else _as_integers(parts)
    is_rounded = not any(isinstance(each, Computed) for each in parts)
    is_filter = is_sum and a.dtype != bool and a.tape.are_inside_windows(a.slot, axis)
    element = element_type(a.dtype)
    if is_sum and not is_filter and element is not DataType.F64:  # What follows from a mean stays float64.
        element = DataType.S64 if name == "sum" else DataType.F64
    if name != "mean" and (is_rounded or (name == "sum" and scaling and scaling[0] == 1)):
        total = plain(a[...])  # Beside a view, a short row is reduced term by term, in narrow integers.
        return typed(total, element) if is_filter else total
    if not (count := a.tape.count_along(a, axis)):
        return plain(a)
    # Term by term, numbers may change freely. But many such terms take seconds to compile.
    operations = a.tape.operations_of(a.slot)
    is_light, follows_reduction = is_filter and operations <= {"+", "-", "*", "/"}, TYPED.name in operations
    if not scaling and count > (_MOST_TERMS if is_light else 1 if follows_reduction else LARGEST_PIXEL):
        scaling = _as_integers(a.tape.parts_of(a.slot, "value"))
    denominator, size = scaling or (1, DataType.S64.max + 1)
    if (count if is_sum else 1) <= DataType.S64.max // max(size, 1):
        whole = (a if denominator == 1 else a * denominator)[...]
        whole = whole if is_sum else cast(whole, next(each for each in _SIGNED if size <= each.max))
        total = sums.sum(whole, axis, dtype=DataType.S64, keepdims=known(keepdims)) if is_sum else plain(whole)
        total = total if denominator == 1 else total / denominator
    elif count <= _MOST_TERMS:
        count = known(count)
        total = reduce(operator.add if is_sum else getattr(np, f"{name}imum"), _terms(a, axis, known(keepdims)))
    elif name == "mean" or (scaling and denominator == 1):
        return plain(a)
    else:
        total = _as_exact(plain(a, dtype=DataType.F64) if is_sum else plain(cast(a, DataType.F64)))
    return typed(total / count if name == "mean" else total, element)


def _as_exact(x: Any) -> Any:
    """A float64 as an exact value, to 52 bits after the point. So the result's type does not depend on the way."""
    whole = cast(x, DataType.S64)
    return whole + cast((x - whole) * 2.0**52, DataType.S64) / 2**52


def _as_integers(parts: Sequence[Any]) -> tuple[int, int] | None:
    """The common denominator of a value's parts, and the largest size of their numerators over that."""
    totals = [each.formula.known if isinstance(each, Computed) else None for each in parts]
    if not parts or any(total is None for total, part in zip(totals, parts, strict=True) if isinstance(part, Computed)):
        return None
    denominator = math.lcm(*[each.unit.denominator for each in totals if each])
    sizes = [
        total.magnitude if total else max(-part.info.data_type.min, part.info.data_type.max)
        for total, part in zip(totals, parts, strict=True)
    ]
    return denominator, int(max(sizes) * denominator)


def _terms(a: Any, axis: Any, keepdims: bool) -> list[Any]:
    """The elements of each row, as views."""
    shape, terms = a.shape, []
    axes = checked_axes(axis, shape)
    for place in np.ndindex(*[shape[axis] for axis in axes]):
        taken = {axis: slice(at, at + 1) if keepdims else at for axis, at in zip(axes, place, strict=True)}
        terms.append(a[tuple([taken.get(axis, slice(None)) for axis in range(len(shape))])])
    return terms


def typed(x: Any, element: ElementType) -> Any:
    """An exact value that counts as being of this type."""
    return x.tape.record(TYPED, [x], [], {"dtype": element})


def _vecdot(a: Any, b: Any, *, axis: Any = -1, keepdims: Any = False) -> Any:
    if all(not isinstance(each, Symbolic) or is_exact(each) for each in (a, b)) and known(axis) < 0:
        return _reduced("sum", a * b, axis, keepdims=keepdims)
    return sums.dot(a, b, axis, keepdims=keepdims)


def _part(name: str, val: Any) -> Any:
    if val.dtype.kind == "c":
        return val.tape.record(PARTS[name], [val], [], {})
    return val if name == "real" else val * 0 if is_exact(val) else cast(val < val, val.dtype)


def _logical(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(_mask(a), _mask(b))


#: The ufunc for each of Python's operators, by the name of its special method.
OF_OPERATORS: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide}
OF_OPERATORS |= {"floordiv": np.floor_divide, "mod": np.mod, "divmod": np.divmod, "pow": np.power, "matmul": np.matmul}
OF_OPERATORS |= {"lshift": np.left_shift, "rshift": np.right_shift, "abs": np.abs, "invert": np.invert}
OF_OPERATORS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}

#: What each of NumPy's functions does with a traced value.
SPELLINGS: dict[Any, Callable[..., Any]] = {
    **{OF_OPERATORS.get(name) or getattr(np, name): partial(applied, name) for name in OPERATORS},
    **{getattr(np, name): getattr(comparisons, name) for name in ("equal", "not_equal", "less", "less_equal")},
    **{getattr(np, name): getattr(comparisons, name) for name in ("greater", "greater_equal")},
    **{getattr(np, name): getattr(unary, name) for name in ("sqrt", "exp", "log", "tanh", "sin", "cos")},
    np.arctan2: unary.atan2,
    **{getattr(np, name): partial(_reduced, name) for name in ("sum", "mean", "min", "max")},
    **{getattr(np, f"a{name}"): partial(_reduced, name) for name in ("min", "max")},
    **{getattr(np, f"logical_{name}"): _logical(getattr(operator, f"__{name}__")) for name in ("and", "or", "xor")},
    np.real: partial(_part, "real"),
    np.imag: partial(_part, "imag"),
    np.logical_not: lambda x: x == 0,
    np.negative: operator.neg,
    np.positive: operator.pos,
    np.fabs: operator.abs,
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.conj: lambda x: x if is_exact(x) else unary.conj(x),
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: abs(x) == math.inf,
    np.isfinite: lambda x: abs(x) < math.inf,
    np.divmod: lambda a, b: (applied("floordiv", a, b), applied("mod", a, b)),
    np.power: power,
    np.matmul: matmul,
    np.dot: matmul,
    np.vecdot: _vecdot,
    np.where: where,
    np.clip: clip,
    np.round: rounded,
    np.around: rounded,
    np.fix: np.trunc,
    np.astype: astype,
    np.argmin: lambda a, axis=None, *, keepdims=False: reductions.argmin(a, axis, keepdims=keepdims),
    np.argmax: lambda a, axis=None, *, keepdims=False: reductions.argmax(a, axis, keepdims=keepdims),
    np.any: lambda a, axis=None, *, keepdims=False: reductions.max(a != 0, axis, keepdims=keepdims),
    np.all: lambda a, axis=None, *, keepdims=False: reductions.min(a != 0, axis, keepdims=keepdims),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.copy: lambda a: a,
    **VIEWS,
}
#: The function that the `reduce` method of a ufunc stands for.
_REDUCTIONS = {np.add: np.sum, np.minimum: np.min, np.maximum: np.max, np.logical_and: np.all, np.logical_or: np.any}


def called(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """NumPy's `function` of arguments among which is a traced value."""
    if (spelling := SPELLINGS.get(function)) is None:
        raise ValidationError(f"np.{function.__name__} does not fuse; {advice_for(function)}")
    if keywords.pop("out", None) is not None:
        raise ValidationError("out= has no place inside a fused function; return the value, and give out= to the call")
    try:
        return spelling(*arguments, **keywords)
    except TypeError:
        _check_arguments(function, spelling, arguments, keywords)
        raise


def _check_arguments(function: Any, spelling: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
    try:
        inspect.signature(spelling).bind(*arguments, **keywords)
    except TypeError as error:
        raise ValidationError(f"np.{function.__name__} of a traced value {error}; leave that out") from None


def ufunc_called(ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
    if method == "reduce" and ufunc in _REDUCTIONS:
        given = {name: value for name, value in keywords.items() if (name, value) != ("dtype", None)}
        return called(_REDUCTIONS[ufunc], *inputs, **{"axis": 0} | given)
    if method != "__call__":
        raise ValidationError(f"np.{ufunc.__name__}.{method} does not fuse; {advice_for(None)}")
    if "out" in keywords:
        raise ValidationError(
            "a traced value cannot be written into an array; write total = total + x, without += or out="
        )
    if keywords and ufunc is not np.vecdot:
        raise ValidationError(
            f"np.{ufunc.__name__} of a traced value takes no {', '.join(keywords)}; use astype or np.where instead"
        )
    return called(ufunc, *inputs, **keywords)
