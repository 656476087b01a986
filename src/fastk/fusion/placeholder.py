"""What a fused body gets in the place of values that may change from call to call, and notes in its `Prelude`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np

from fastk.core.numbers import leaves_of
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import VARIABLE_TYPES
from fastk.core.tensors import CodedTensor
from fastk.fusion.body import Copier, HasBody
from fastk.fusion.captures import (
    MOST_COMPARED_BYTES,
    Captures,
    Read,
    array_of,
    is_constant,
    is_plain_attribute,
    same_contents,
)
from fastk.fusion.prelude import Name, Prelude
from fastk.kernels.function import Symbolic
from fastk.kernels.steps import Slot
from fastk.runtime.arguments import spelling

_NUMBER_TYPES = frozenset(VARIABLE_TYPES)
#: A longer tuple or list is compared whole, and its numbers get no placeholders.
_MOST_LEAVES = 32
_WRITING_METHODS = ("byteswap", "fill", "flat", "partition", "put", "resize", "setfield", "setflags", "sort")
_ARITHMETIC = "add sub mul truediv floordiv mod pow lshift rshift and or xor"
#: Python takes only a real answer from these, so the trace holds for the values that give the same one.
_QUESTIONS: dict[str, Any] = {
    "bool": bool,
    "int": int,
    "float": float,
    "complex": complex,
    "index": operator.index,
    "len": len,
}
_QUESTIONS |= {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_QUESTIONS |= {"hash": hash, "format": format, "repr": repr, "str": str}
_FUNCTIONS: dict[str, Any] = {
    "round": round,
    "divmod": divmod,
    "trunc": math.trunc,
    "floor": math.floor,
    "ceil": math.ceil,
}
_FUNCTIONS |= {name: getattr(operator, name) for name in ("neg", "pos", "abs", "invert")}


class NeedsValuesError(Exception):
    """The body has to be traced again without placeholders."""


class Notes:
    """What one run of a body has learnt of its arguments and captures, other than as arrays to compute with."""

    def __init__(self, count: int, *, doubt: str, has_placeholders: bool) -> None:
        self.prelude, self.has_placeholders = Prelude(count), has_placeholders
        #: Why the trace holds for this call only, or empty.
        self.doubt = doubt
        #: The lines that ask for all of a value, so that the body runs again for each new one.
        self.looked_at: list[Any] = []
        #: Each list or dictionary that the body got as a copy, with its items.
        self._copies: list[tuple[Any, Any]] = []
        self._objects: list[tuple[Name, object, Any]] = []

    def stand_in(self, name: Name, value: Any) -> Any:
        """What the body gets for `value`, which the prelude knows by `name`, and whose type is guarded."""
        cls = type(value)
        if self.doubt or value is None:
            return value
        is_array = cls is np.ndarray or isinstance(value, CodedTensor)
        if self.has_placeholders and (is_array or cls in _NUMBER_TYPES or cls is QuantizationInfo):
            return Placeholder(self, name, value)
        if cls is dict or (cls in (tuple, list) and self.has_placeholders and _is_short(value)):
            return self._container(name, value)
        if self.has_placeholders and cls is MethodType:
            function, owner = (self.item(name, getattr, value, each) for each in ("__func__", "__self__"))
            return partial(function, owner)
        if self.has_placeholders and not (is_constant(value) or callable(value) or cls in (tuple, list)):
            return self._watched(name, value)
        return self.known(name, value)

    def _watched(self, name: Name, value: object) -> Any:
        """The same object gets the same stand-in, since `is` cannot be overridden."""
        for earlier, other, stand_in in self._objects:
            if self.answer(operator.is_, name, earlier, known=value is other):
                return stand_in
        self._objects.append((name, value, _Watched(self, name, value)))
        return self._objects[-1][2]

    def item(self, name: Name, read: Callable[[Any, Any], Any], value: Any, key: Any) -> Any:
        """The stand-in for an item or an attribute of `value`."""
        return self.typed(self.prelude.call(read, name, key), read(value, key))

    def typed(self, name: Name, value: Any) -> Any:
        self.prelude.require(operator.is_, self.prelude.call(type, name), type(value))
        return self.stand_in(name, value)

    def _container(self, name: Name, value: Any) -> Any:
        keys = list(value) if type(value) is dict else range(len(value))
        self.answer(list if type(value) is dict else len, name, known=keys if type(value) is dict else len(value))
        items = [self.item(name, operator.getitem, value, key) for key in keys]
        if type(value) is tuple:
            return tuple(items)
        return self.lent(dict(zip(keys, items, strict=True)) if type(value) is dict else items)

    def answer(self, function: Callable[..., Any], *operands: Any, known: Any) -> Any:
        """Require that `function` gives an equal result again."""
        self.prelude.require(operator.eq, self.prelude.call(function, *operands), known)
        return known

    def known(self, name: Name, value: Any) -> Any:
        """`value` itself, after requiring that later calls have the same."""
        array = array_of(value)
        if array is not None or type(value) in (*_NUMBER_TYPES, QuantizationInfo, list):
            self.looked_at.append(name)
        if self.doubt:
            return value
        if is_constant(value) or (type(value) is list and all(map(is_constant, leaves_of(value)))):
            self.prelude.require(_is_same, name, _copied(value))
        elif array is not None and array.nbytes <= MOST_COMPARED_BYTES and array is value:
            self.prelude.require(same_contents(array), name)
        elif doubt := (captures := Captures(value)).doubt:
            self.give_up(
                "it computes with a captured array that is too large to compare" * (array is not None) or doubt
            )
        else:
            self.prelude.require(operator.is_, name, value)
            self.prelude.require(lambda _: captures.are_unchanged(), name)
        return value

    def give_up(self, reason: str) -> None:
        """The body may have effects from here on, which must not see placeholders."""
        self.doubt = self.doubt or reason
        if self.has_placeholders:
            raise NeedsValuesError

    def lent(self, copy: Any) -> Any:
        self._copies.append((copy, copy.copy()))
        return copy

    def check_copies(self) -> None:
        """What the body did to a copy it meant to do to the original."""
        for copy, before in self._copies:
            pairs = [(copy, before), (copy.values(), before.values())] if type(copy) is dict else [(copy, before)]
            if len(copy) != len(before) or not all(all(map(operator.is_, *pair)) for pair in pairs):
                self.give_up(f"it changes a {type(copy).__name__} outside itself")


def _is_short(items: Any) -> bool:
    return len(items) <= _MOST_LEAVES and sum(1 for _ in leaves_of(items)) <= _MOST_LEAVES


def _copied(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy("K")
    return list(map(_copied, value)) if type(value) is list else value


def _is_same(given: Any, known: Any) -> bool:
    if given is known or type(given) is not type(known):
        return given is known
    if type(known) in (list, tuple):
        return len(given) == len(known) and all(map(_is_same, given, known))
    return is_constant(known) and spelling(given) == spelling(known)


def known(value: Any) -> Any:
    """`value` with real values in the place of placeholders, also inside lists, tuples and slices."""
    if isinstance(value, Placeholder):
        return value.tape.known(value.name, value.value)
    if type(value) is slice:
        return slice(*map(known, (value.start, value.stop, value.step)))
    return type(value)(map(known, value)) if type(value) in (list, tuple) else value


def actual(value: Any) -> Any:
    """The value in this call, for a check that holds for any other too."""
    return value.value if isinstance(value, Placeholder) else value


def derived(function: Callable[..., Any], /, *operands: Any, **keywords: Any) -> Any:
    """Call a pure function. Given values that vary, it gives a placeholder, and the prelude calls it too."""
    if keywords.get("out") is not None:
        raise NeedsValuesError
    varying = [each for each in operands if isinstance(each, Placeholder) and type(each.name) is Name]
    are_plain = all(isinstance(each, Placeholder | np.ndarray) or is_constant(each) for each in operands)
    if keywords and all(map(is_constant, keywords.values())):
        function, keywords = partial(function, **keywords), {}
    if keywords or not varying or not are_plain:
        return function(*known(operands), **{name: known(each) for name, each in keywords.items()})
    # The body may go on to change an array of its own.
    names = [each.name if isinstance(each, Placeholder) else _copied(each) for each in operands]
    notes, value = varying[0].tape, function(*map(actual, operands))
    name = notes.prelude.call(function, *names)
    if type(value) is bool:
        notes.prelude.require(operator.is_, name, value)
        return value
    return notes.stand_in(name, value) if type(value) in _NUMBER_TYPES else notes.typed(name, value)


class Placeholder(Symbolic):
    """Stands for a number, a quantization or a captured array, so that one trace serves all their values.

    fastk's functions take it as a source, and arithmetic on it gives another placeholder. Any other use gets the real
    answer, and the trace then holds only for values that give the same.
    """

    __slots__ = ("name", "slot", "value")

    def __init__(self, tape: Notes, name: Any, value: Any) -> None:
        """`name` is what the prelude knows the value by. For a captured array, that is the array itself."""
        self.tape, self.name, self.value = tape, name, value
        self.slot: Slot | None = None

    @property
    def is_array(self) -> bool:
        return isinstance(self.value, np.ndarray | CodedTensor)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self.is_array and name in ("shape", "ndim", "dtype", "size"):
            return self.tape.answer(getattr, self.name, name, known=getattr(self.value, name))
        if name in _WRITING_METHODS:
            raise NeedsValuesError
        if name in ("T", "real", "imag"):
            return self.tape.item(self.name, getattr, self.value, name)
        return getattr(known(self), name)

    def __getitem__(self, key: Any) -> Any:
        parts = known(key if type(key) is tuple else (key,))
        if all(each is None or each is ... or type(each) in (int, slice) for each in parts):
            return self.tape.item(self.name, operator.getitem, self.value, parts)
        return known(self)[known(key)]

    def __iter__(self) -> Any:
        return iter(known(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(known(self), dtype, copy=True if copy else None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if _has_traced(inputs):
            return NotImplemented
        return derived(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        if any(issubclass(each, Symbolic) and each is not Placeholder for each in types):
            return NotImplemented
        return derived(function, *arguments, **keywords)


def _has_traced(operands: Any) -> bool:
    return any(isinstance(each, Symbolic) and not isinstance(each, Placeholder) for each in operands)


def _add_operators() -> None:
    def method(function: Callable[..., Any], *, is_reflected: bool = False) -> Callable[..., Any]:
        def apply(*operands: Any) -> Any:
            return NotImplemented if _has_traced(operands) else derived(function, *operands[:: 1 - 2 * is_reflected])

        return apply

    def in_place(self: Placeholder, other: Any) -> Any:
        if self.is_array:
            raise NeedsValuesError
        return NotImplemented

    def question(function: Callable[..., Any]) -> Callable[..., Any]:
        def ask(self: Placeholder, *others: Any) -> Any:
            if function is len and self.is_array:
                return self.shape[0]
            answer = method(function)(self, *others)
            return known(answer) if isinstance(answer, Placeholder) else answer

        return ask

    for name in (*_ARITHMETIC.split(), "matmul"):
        setattr(Placeholder, f"__{name}__", method(getattr(operator, f"__{name}__")))
        setattr(Placeholder, f"__r{name}__", method(getattr(operator, f"__{name}__"), is_reflected=True))
        setattr(Placeholder, f"__i{name}__", in_place)
    for name, function in _FUNCTIONS.items():
        setattr(Placeholder, f"__{name}__", method(function))
    for name, function in _QUESTIONS.items():
        setattr(Placeholder, f"__{name}__", question(function))
    Placeholder.__rdivmod__ = method(divmod, is_reflected=True)  # type: ignore[attr-defined]


_add_operators()


class _Watched:
    """Stands for an object among the arguments, such as `self`. Each attribute that the body reads is a stand-in."""

    __slots__ = ("__parts",)

    def __init__(self, notes: Notes, name: Name, value: object) -> None:
        self.__parts = notes, name, value

    def __getattr__(self, attribute: str) -> Any:
        notes, name, value = self.__parts
        is_method = type(getattr(type(value), attribute, None)) is type(known)
        if not (is_method or is_plain_attribute(value, attribute)):
            notes.give_up(f"it reads `{attribute}` of a {type(value).__name__}, which may run any code")
        return notes.item(name, getattr, value, attribute)

    def __bool__(self, *others: object) -> NoReturn:
        raise NeedsValuesError

    __eq__ = __ne__ = __hash__ = __format__ = __repr__ = __bool__


class WithPlaceholders(Copier):
    """Copies a body for one run, with placeholders for the captures that are left open.

    Functions such as `math.cos`, `max` and `float` are wrapped, so that they give placeholders too.
    """

    def __init__(self, captures: Captures, notes: Notes) -> None:
        super().__init__(captures)
        self._notes, self._stand_ins = notes, dict[object, Any]()

    def _of_read(self, read: Read) -> Any:
        if read.key not in self._captures.open:
            return partial(_passing, read.value) if self._is_wrapped(read) else self.of(read.value)
        if read.key not in self._stand_ins:
            if read.key in self._captures.watched:
                self._stand_ins[read.key] = Placeholder(self._notes, read.value, read.value)
            else:
                name = self._notes.prelude.call(*read.call())
                self._stand_ins[read.key] = self._notes.typed(name, operator.call(*read.call()))
        return self._stand_ins[read.key]

    def _is_wrapped(self, read: Read) -> bool:
        if any(
            read.value is each for each in (float, int, np.float32, np.float64)
        ):  # These may also stand for a `dtype`.
            return read.key not in self._captures.not_just_called
        is_math = type(read.value) is BuiltinFunctionType and read.value.__module__ == "math"
        return is_math or any(read.value is each for each in (min, max, QuantizationInfo))

    def _keeps(self, module: ModuleType) -> bool:
        return module.__name__ not in ("math", "fastk", "numpy") and super()._keeps(module)

    def _value(self, value: Any) -> Any:
        copy = super()._value(value)
        return self._notes.lent(copy) if type(value) in (list, dict) else copy

    def _array(self, value: Any) -> Any:
        return value

    def _with_body(self, value: HasBody) -> Any:
        return value if value._body.for_numba else super()._with_body(value)


def _passing(function: Callable[..., Any], *operands: Any, **keywords: Any) -> Any:
    is_direct = all(isinstance(each, Placeholder) or is_constant(each) for each in (*operands, *keywords.values()))
    return derived(function, *operands, **keywords) if is_direct else function(*operands, **keywords)
