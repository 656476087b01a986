"""Proving from a call's shapes and integers that indices in a Numba function are within their arrays.

A variable is known by the union of all that is ever assigned to it, so the order of statements does not matter. What
cannot be followed is `None`, or for an integer the whole range of its type.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.core import ir


class Range(NamedTuple):
    """The integers from `low` to `high`. There are none in a loop that never runs."""

    low: int
    high: int


class Extents(NamedTuple):
    """An array, or its `flat`."""

    shape: tuple[int, ...]


class Items(NamedTuple):
    """Something to iterate over."""

    item: Any


_EMPTY, _LONGEST_SHIFT, _LARGEST = Range(0, -1), 63, 1 << 62


def _at_corners(function: Callable[[int, int], int], a: Range, b: Range) -> Range:
    corners = [function(x, y) for x in a for y in b]
    return Range(min(corners), max(corners))


def _combined(function: Any, a: Range, b: Range) -> Range | None:
    """The range of `function` over these ranges, if it is known."""
    if _EMPTY in (a, b):
        return _EMPTY
    if function in (operator.add, operator.sub, operator.mul, min, max):
        return _at_corners(function, a, b)
    if function is operator.and_ and max(a.low, b.low) >= 0:
        return Range(0, min([each.high for each in (a, b) if each.low >= 0]))
    if min(a.low, b.low) < 0 or max(a.high, b.high) > _LARGEST:  # The operands' signedness would matter.
        return None
    if function in (operator.lshift, operator.rshift) and b.high <= _LONGEST_SHIFT:
        return _at_corners(function, a, b)
    if function in (operator.or_, operator.xor):
        return Range(0, (1 << max(a.high, b.high).bit_length()) - 1)
    if function in (operator.floordiv, operator.mod) and b.low > 0:
        return _at_corners(function, a, b) if function is operator.floordiv else Range(0, min(a.high, b.high - 1))
    return None


def _counted(*bounds: Range) -> Range | None:
    """What `range` yields."""
    start, stop = (Range(0, 0), bounds[0]) if len(bounds) == 1 else bounds[:2]
    step = bounds[2] if len(bounds) == 3 else Range(1, 1)
    if _EMPTY in bounds:
        return _EMPTY
    if step.low <= 0 <= step.high or max([abs(end) for each in bounds for end in each]) > _LARGEST:
        return None
    low, high = (start.low, stop.high - 1) if step.low > 0 else (stop.low + 1, start.high)
    if start.low == start.high and step.low == step.high > 0:
        high -= (high - low) % step.low
    return Range(low, high) if low <= high else _EMPTY


def _known(value: object) -> Any:
    """What the analysis keeps of a Python value."""
    if isinstance(value, np.ndarray):
        return Extents(value.shape)
    if isinstance(value, int | np.integer):
        return Range(int(value), int(value))
    return tuple(map(_known, value)) if type(value) is tuple else None


def _joined(values: Sequence[Any]) -> Any:
    """What is known of a variable that may have any of these values."""
    if all(type(each) is Range for each in values):
        some = [each for each in values if each != _EMPTY] or [_EMPTY]
        return Range(min([each.low for each in some]), max([each.high for each in some]))
    return values[0] if len(set(map(repr, values))) == 1 else None


def indexing(statement: Any) -> tuple[Any, Any] | None:
    """The variable that a statement indexes, and the index as a variable or a constant."""
    if isinstance(statement, ir.SetItem | ir.StaticSetItem):
        return statement.target, statement.index
    if getattr(value := getattr(statement, "value", None), "op", None) in ("getitem", "static_getitem"):
        return value.value, value.index  # type: ignore[union-attr]
    return None


class Indices:
    """The statements of a typed Numba function that index an array."""

    def __init__(self, function: Any, types_by_name: dict[str, Any]) -> None:
        self.types, self.assigned = types_by_name, defaultdict[str, list[Any]](list)
        self.statements: list[Any] = []
        for statement in (each for block in function.blocks.values() for each in block.body):
            if isinstance(statement, ir.Assign):
                self.assigned[statement.target.name].append(statement.value)
            pair = indexing(statement)
            if pair and isinstance(self.types[pair[0].name], types.Array | types.NumpyFlatType):
                self.statements.append(statement)

    def proven(self, arguments: Sequence[Any]) -> frozenset[int]:
        """The `id` of each statement that cannot leave its array in a call with these arguments."""
        evaluation = _Evaluation(self, arguments)
        return frozenset([id(each) for each in self.statements if evaluation.is_within(each)])


class _Evaluation:
    """Finds what is known of each variable in one call: a `Range`, `Extents`, `Items`, a tuple of those, or `None`."""

    def __init__(self, indices: Indices, arguments: Sequence[Any]) -> None:
        self.types, self.assigned, self.arguments = indices.types, indices.assigned, arguments
        self.values: dict[str, Any] = {}

    def is_within(self, statement: Any) -> bool:
        array, index = indexing(statement)  # type: ignore[misc]
        extents, ranges = self.value(array), self.ranges(index)
        if not isinstance(extents, Extents) or ranges is None:
            return False
        if len(ranges) < len(extents.shape) and not isinstance(statement, ir.Assign):
            return False  # Assigning to a whole row also depends on the shape of what is assigned.
        if _EMPTY in ranges:
            return True
        wraps = isinstance(self.types[array.name], types.Array)  # `flat` takes no negative indices.
        pairs = zip(ranges, extents.shape, strict=False)
        return all((-extent if wraps else 0) <= low and high < extent for (low, high), extent in pairs)

    def ranges(self, index: Any) -> tuple[Range, ...] | None:
        """The range along each axis, or `None` unless the index consists of integers."""
        value = self.value(index) if isinstance(index, ir.Var) else _known(index)
        ranges = value if type(value) is tuple else (value,)
        return ranges if all(type(each) is Range for each in ranges) else None

    def value(self, variable: Any) -> Any:
        name, kind = variable.name, self.types[variable.name]
        if name not in self.values:
            # The type's whole range stands for a variable that depends on itself, or whose arithmetic may wrap.
            whole = self.values[name] = Range(kind.minval, kind.maxval) if isinstance(kind, types.Integer) else None
            found = _joined([self.evaluated(each) for each in self.assigned[name]] or [None])
            if type(found) is Range:
                fits = whole is not None and whole.low <= found.low and found.high <= whole.high
            else:
                fits = whole is None
            self.values[name] = found if fits else whole
        return self.values[name]

    def evaluated(self, source: Any) -> Any:
        if isinstance(source, ir.Var):
            return self.value(source)
        if isinstance(source, ir.Arg):
            return _known(self.arguments[source.index])
        if isinstance(source, ir.Const | ir.Global | ir.FreeVar):
            return _known(source.value)
        match getattr(source, "op", None):
            case "binop" | "inplace_binop":
                a, b = self.value(source.lhs), self.value(source.rhs)
                function = source.fn if source.op == "binop" else source.immutable_fn
                return _combined(function, a, b) if type(a) is type(b) is Range else None
            case "build_tuple":
                return tuple(map(self.value, source.items))
            case "getiter" | "iternext" | "exhaust_iter":
                return value if type(value := self.value(source.value)) in (Items, tuple) else None
            case "pair_first":
                return value.item if type(value := self.value(source.value)) is Items else None
            case "getattr":
                return self.attribute(self.value(source.value), source.attr)
            case "getitem" | "static_getitem":
                return self.item(self.value(source.value), source.index)
            case "call" if not (source.kws or source.vararg):
                return self.result(source.func, [self.value(each) for each in source.args])
        return None

    def attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is not Extents:
            return None
        size = math.prod(owner.shape)
        return {"shape": _known(owner.shape), "size": _known(size), "flat": Extents((size,))}.get(name)

    def item(self, owner: Any, index: Any) -> Any:
        if type(owner) is tuple and type(index) is int:
            return owner[index]
        ranges = self.ranges(index) if type(owner) is Extents else None
        return Extents(owner.shape[len(ranges) :]) if ranges and len(ranges) < len(owner.shape) else None

    def result(self, callee: Any, arguments: list[Any]) -> Any:
        """What is known of the result of a call."""
        source, *others = self.assigned[callee.name]
        if others:
            return None
        if getattr(source, "op", None) == "getattr" and type(owner := self.value(source.value)) is Extents:
            flattens = source.attr in ("ravel", "flatten") or (source.attr, arguments) == ("reshape", [(-1, -1)])
            return self.attribute(owner, "flat") if flattens else None
        function, kinds = getattr(self.types[callee.name], "typing_key", None), list(map(type, arguments))
        if kinds == [Extents] and arguments[0].shape and function in (len, enumerate):
            length = _known(arguments[0].shape[0])
            return length if function is len else Items((_counted(length), None))
        if set(kinds) == {Range} and function in (range, numba.prange):
            return Items(_counted(*arguments))
        return _combined(function, *arguments) if kinds == [Range, Range] and function in (min, max) else None
