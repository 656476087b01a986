"""`Traced`: what a fused body computes with, and the `Tape` that notes what it does."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from fastk.core.arrays import adapter_for, is_lazy
from fastk.core.operators import FUNCTIONS, Operators
from fastk.core.scalars import SCALAR_TYPES, as_scalar
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import CodedTensor
from fastk.kernels.elementwise import Elementwise
from fastk.kernels.operation import Operation
from fastk.kernels.options import Options
from fastk.kernels.recipe import MAX_STEPS, MAX_TENSORS, Recipe, Slot, Step
from fastk.ops.captures import is_constant

#: NumPy's operators on an array or a NumPy scalar reach a traced value as these ufuncs.
_OPERATOR_UFUNCS = {"multiply": "mul", "add": "add", "subtract": "sub", "divide": "div"}


class Tape:
    """`tensors` are the arguments that are tensors, and then the arrays that the body captured."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.values: list[int | Step] = []
        #: Whether the body asked about its arguments, so that other arguments might take another course.
        self.was_inspected = False
        self.is_open = True
        #: By identity. An argument is never among them: the next call may pass another array in its place.
        self._captured: dict[int, Slot] = {}

    def _append(self, value: int | Step) -> Traced:
        if len(self.tensors) > MAX_TENSORS or len(self.values) - len(self.tensors) >= MAX_STEPS:
            raise ValidationError(
                f"a fused function has at most {MAX_STEPS} operations on {MAX_TENSORS} arrays; split it in two"
            )
        self.values.append(value)
        return Traced(self, Slot(len(self.values) - 1))

    def input(self, tensor: object) -> Traced:
        self.tensors.append(tensor)
        return self._append(len(self.tensors) - 1)

    def slot_of(self, value: object) -> Slot:
        if not isinstance(value, Traced):
            if id(value) not in self._captured:
                self._captured[id(value)] = self.input(value).slot
            return self._captured[id(value)]
        if value.tape is not self or not self.is_open:
            raise ValidationError("a traced value has left its fused function; return it, or pass it as an argument")
        return value.slot

    def record(self, operation: Operation, sources: Sequence[Any], outs: Sequence[Any], options: Options) -> Any:
        if not isinstance(operation, Elementwise):
            raise ValidationError(
                f"{operation.name} is not elementwise, so it does not fuse; call it outside the fused function "
                "and pass its result in (fastk.minimum and fastk.maximum do fuse)"
            )
        if any(out is not None for out in outs):
            raise ValidationError(
                "out= has no place inside a fused function; return the value, and give out= to the call"
            )
        operands = [
            as_scalar(source, name) if isinstance(source, SCALAR_TYPES) else self.slot_of(source)
            for source, name in zip(sources, operation.sources, strict=True)
        ]
        return self._append(Step(operation, tuple(operands), options))

    def described(self, slot: Slot) -> TensorInfo:
        self.was_inspected = True
        infos = list(map(_description, self.tensors))
        return Recipe(tuple(self.values), (slot,)).traced(infos, [None], Options())[0].info


def _description(tensor: Any) -> TensorInfo:
    codes: Any = tensor.data if isinstance(tensor, CodedTensor) else tensor
    if is_lazy(codes):
        return adapter_for(codes).described(tensor, "an array")  # type: ignore[no-any-return]
    return tensor if isinstance(tensor, TensorInfo) else TensorInfo.of(tensor)


def _refusal(what: str, advice: str) -> Any:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise ValidationError(f"a traced value stands for a whole array, so {what}; {advice}")

    return refuse


_NUMPY_ADVICE = "use fastk's elementwise functions and operators, such as fastk.clamp, fastk.exp or fastk.where"


class Traced(Operators):
    """An array inside a fused function. It has a shape and a type, but its elements are not known yet."""

    __slots__ = ("slot", "tape")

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


def is_tensor(value: Any) -> bool:
    """Whether a body receives `value` as a traced array. It receives anything else as it is."""
    if isinstance(value, np.ndarray | CodedTensor | TensorInfo | list):
        return True
    if is_constant(value) or isinstance(value, type | np.generic):
        return False
    with suppress(TypeError):
        return memoryview(value) is not None
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__") or is_lazy(value)
