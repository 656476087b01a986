"""`vectorize`: a function of numbers that Numba compiles, as an elementwise operation."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from fastk.arithmetic import integer
from fastk.arithmetic.computed import exact_value, types_of
from fastk.arithmetic.exact import Exact
from fastk.arithmetic.operand import Operand, OperandLike, numbers_of
from fastk.core.data_type import DataType, ElementType, Kind, TypeLike
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import Variable, plain
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.fusion.body import Body, Copier, HasBody
from fastk.fusion.captures import Captures
from fastk.ir.lane import F64, I64, U8, U64
from fastk.ir.vec import Vec
from fastk.kernels import evaluation, results
from fastk.kernels.elementwise import Elementwise, converted
from fastk.kernels.evaluation import Request
from fastk.kernels.function import Function
from fastk.kernels.operation import Out, TensorLike
from fastk.kernels.options import Options
from fastk.system.loading import LazyModule

if TYPE_CHECKING:
    from fastk.jit.numba import internals, scalar
else:
    internals, scalar = LazyModule("fastk.jit.numba.internals"), LazyModule("fastk.jit.numba.scalar")

_MOST_ARGUMENTS = 16
_RESULTS = {"f": (F64, DataType.F64), "i": (I64, DataType.S64), "u": (U64, DataType.U64), "b": (U8, DataType.BOOL)}


def _argument(source: OperandLike) -> Vec:
    """What the function receives: a 64-bit integer for a whole number that fits, and a float64 for all else."""
    source = source if isinstance(source, Operand) else plain(source)
    if isinstance(source, Variable) and source.type.__name__.startswith(("int", "uint")):
        return Vec.integer(source)
    if _has_integer_type(source):
        formula = exact_value(source)
        if formula.is_whole:
            value: Exact = integer.whole(formula, Options().rounding)
            for lane in I64, U64:
                if value.fits(lane):
                    return value.vec.to(lane)
    real = evaluation.float_value(source, F64)
    if real.lane.kind == "c":
        raise ValidationError("a vectorized function takes real values; pass the .real and .imag parts")
    return real


def _has_integer_type(source: OperandLike) -> bool:
    if numbers := numbers_of(source):
        return all((each.type if isinstance(each, Variable) else type(plain(each))) is int for each in numbers)
    return isinstance(source, Operand) and source.info.data_type.kind is Kind.INTEGER


class _Call(Elementwise):
    """A call of a scalar function with `count` arguments. It is compiled once for each combination of their kinds."""

    def __init__(self, function: Callable[..., Any], count: int) -> None:
        sources = tuple([f"argument {at}" for at in range(count)])
        super().__init__(
            name=getattr(function, "__name__", "the function"), sources=sources, options=("dtype", "quantization")
        )
        self.function, self._compiled = function, dict[str, Any]()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled_call, (internals.pickled_by_value(self.function), len(self.sources))

    def _called(self, sources: Sequence[OperandLike]) -> Operand:
        arguments = list(map(_argument, sources))
        takes = "".join([each.lane.kind for each in arguments])
        if takes not in self._compiled:
            self._compiled[takes] = scalar.CompiledScalar(self.function, self.name, takes, None)
        lane, element = _RESULTS[self._compiled[takes].gives]
        return Operand(TensorInfo.checked((), element), arguments[0].call(self._compiled[takes], lane, *arguments[1:]))

    def default_type(self, sources: Sequence[OperandLike], options: Options) -> ElementType:
        returned, types = self._called(sources).info.data_type, types_of(sources)
        common = results.common_type(*types)
        if returned is DataType.BOOL or (common is DataType.BOOL and returned.kind is Kind.INTEGER):
            return returned
        if options.quantization is not None:
            return common
        # The type of a quantized tensor's codes says nothing about the range of its values.
        is_quantized = all(each.kind is Kind.QUANTIZED for each in types)
        is_real = returned.kind is Kind.FLOAT and common.kind is Kind.INTEGER
        return DataType.F32 if is_real or is_quantized else common

    def evaluate(self, request: Request) -> Vec:
        found = self._called(request.sources)
        if request.result.is_quantized:
            return evaluation.stored_value(evaluation.float_value(found, F64), request)
        return converted(found, request)


@functools.lru_cache(maxsize=64)
def _unpickled_call(function: bytes, count: int) -> _Call:
    return _Call(pickle.loads(function), count)


class Vectorized(HasBody):
    """The result of `vectorize`. It compiles again when a value that the function captured has changed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise ValidationError(f"vectorize got a {type(function).__name__}; use it on a function of numbers")
        functools.update_wrapper(self, function, updated=())
        self._body = Body(function, self._functions, for_numba=True)

    def _functions(self, captures: Captures) -> list[Function]:
        """The function for each number of arguments. Each compiles when it is first called."""
        copy = Copier(captures, for_numba=True).of(self._body.function)
        return [Function(_Call(copy, count)) for count in range(_MOST_ARGUMENTS + 1)]

    def frozen(self, function: Callable[..., Any]) -> "Vectorized":
        """It shares what is compiled for the present captures."""
        frozen, compiled = Vectorized(function), self._body.current()[1]
        frozen._body = Body(function, lambda captures: compiled, for_numba=True)
        return frozen

    def __call__(
        self,
        *arguments: TensorLike,
        dtype: TypeLike | None = None,
        quantization: QuantizationInfo | None = None,
        out: Out = None,
    ) -> Any:
        if not 1 <= len(arguments) <= _MOST_ARGUMENTS:
            raise ValidationError(f"a vectorized function got {len(arguments)} arguments; use 1 to {_MOST_ARGUMENTS}")
        return self._body.current()[1][len(arguments)].call(*arguments, out, dtype, quantization)


def vectorize(scalar_function: Callable[..., Any]) -> Vectorized:
    """Turn a function of numbers that Numba can compile into an elementwise function of arrays, which also fuses.

    `scalar_function` receives int64s for integers and float64s for the rest. Its result is rounded once: to the
    `out`, `dtype` or `quantization` of the call, or else to the arrays' common type. A float from integers, and any
    number from quantized tensors, is float32. A truth value is bool. A function of at most 16 bits becomes a table.

    >>> gamma = vectorize(lambda x: 255 * (x / 255) ** 0.5)
    >>> gamma(np.uint8([0, 64, 255]), dtype=np.uint8)
    array([  0, 128, 255], dtype=uint8)
    """
    return Vectorized(scalar_function)
