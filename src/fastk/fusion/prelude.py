"""`Prelude`: the little Python that is left of a fused body once it has been traced.

It checks that the trace holds for a call's arguments, and works out the recipe's sources from them. For
`x * (1 - gain) if gain > 0 else x` it is much like this:

    def prelude(v0, v1):
        v2 = v1 > 0
        if not v2 is True: return None
        v3 = 1 - v1
        return v0, v1, v3
"""

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fastk.jit.native.call_records import NumberStep as Step

#: Among the arguments on which a value depends, this stands for all else that may change, such as an array's elements.
STATE = -1
#: Operators are written out, since calling them takes three times as long.
_SPELLINGS: dict[object, str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.neg: "-{}",
    operator.eq: "{} == {}",
    operator.is_: "{} is {}",
    operator.getitem: "{}[{}]",
}
_INSTRUCTIONS = {operator.add: "fadd", operator.sub: "fsub", operator.mul: "fmul", operator.truediv: "fdiv"}


class Name(NamedTuple):
    """An argument of a prelude, or the value of one of its lines."""

    place: int
    #: The positions of the arguments from which it follows, and perhaps `STATE`.
    depends_on: frozenset[int]


class Line(NamedTuple):
    name: Name
    function: Callable[..., Any]
    #: Names and constants.
    operands: tuple[Any, ...]
    #: Whether the trace holds only if the value is true.
    is_guard: bool


class Prelude:
    def __init__(self, count: int = 0) -> None:
        self.arguments = [Name(at, frozenset([at])) for at in range(count)]
        self.lines: list[Line] = []

    def call(
        self, function: Callable[..., Any], *operands: Any, is_guard: bool = False, reads_state: bool = False
    ) -> Name:
        """Add a line. One that has only constant operands reads state, or else it would not be needed."""
        names = [each.depends_on for each in operands if type(each) is Name]
        state = [STATE] if reads_state or not names else []
        name = Name(len(self.arguments) + len(self.lines), frozenset(state).union(*names))
        self.lines.append(Line(name, function, operands, is_guard))
        return name

    def require(self, function: Callable[..., Any], *operands: Any) -> None:
        self.call(function, *operands, is_guard=True)

    def less_constants(self, name: Name) -> tuple[Name, int]:
        """An integer as an earlier one and the sum of the constants that were added to that."""
        if name.place >= len(self.arguments):
            _, function, operands, _ = self.lines[name.place - len(self.arguments)]
            if function is operator.add:
                operands = tuple(sorted(operands, key=lambda each: type(each) is int))
            if function in (operator.add, operator.sub) and tuple(map(type, operands)) == (Name, int):
                earlier, offset = self.less_constants(operands[0])
                return earlier, function(offset, operands[1])
        return name, 0

    @property
    def guarded(self) -> frozenset[int]:
        """The arguments that decide whether the trace holds."""
        return frozenset().union(*[line.name.depends_on for line in self.lines if line.is_guard])

    def arithmetic(self, result: Name, numbers: dict[int, tuple[int, bool]], steps: list[Step]) -> int | None:
        """Add to `steps` how `result` follows from some arguments by `+ - * /` alone, and return the place of the last.

        `numbers` has the index under which each such argument is given, and whether it is an int. The result is `None`
        if it takes anything else.
        """
        places = {}
        for at, (index, is_whole) in numbers.items():
            places[at] = _added(steps, Step("given", index, 0, is_whole))
        for name, function, operands, _ in self.lines[: result.place - len(self.arguments) + 1]:
            function, operands = (operator.mul, (*operands, -1)) if function is operator.neg else (function, operands)
            if function not in _INSTRUCTIONS or not name.depends_on <= result.depends_on:
                continue
            a, b = (places.get(each.place) if type(each) is Name else _constant(each, steps) for each in operands)
            if a is not None and b is not None:
                is_whole = steps[a].is_whole and steps[b].is_whole and function is not operator.truediv
                places[name.place] = _added(steps, Step(_INSTRUCTIONS[function], a, b, is_whole))
        return places.get(result.place)

    def compiled(self, results: Sequence[Any], first: Sequence[Line] = ()) -> Callable[..., Any]:
        """A function of the arguments that gives these names and constants as a tuple, or `None` if a guard fails.

        So does an exception, which running the body again will then raise. The user's names and values are passed to
        the function as variables, and never become part of its text.
        """
        constants: dict[str, Any] = {}

        def spelled(operand: Any) -> str:
            if type(operand) is Name:
                return f"v{operand.place}"
            constants[name := f"c{len(constants)}"] = operand
            return name

        text = [f"def prelude({', '.join(map(spelled, self.arguments))}):", " try:"]
        for name, function, operands, is_guard in (*first, *self.lines):
            call = _SPELLINGS.get(function) or f"{spelled(function)}({', '.join(['{}'] * len(operands))})"
            call = call.format(*map(spelled, operands))
            text.append(f"  if not {call}: return None" if is_guard else f"  {spelled(name)} = {call}")
        text += [f"  return ({''.join([f'{spelled(each)}, ' for each in results])})", " except Exception: return None"]
        exec(_code_of("\n".join(text)), constants)
        return constants.pop("prelude")  # type: ignore[no-any-return]


def _added(steps: list[Step], step: Step) -> int:
    if step not in steps:
        steps.append(step)
    return steps.index(step)


def _constant(value: Any, steps: list[Step]) -> int | None:
    if type(value) is not float and not (type(value) in (int, bool) and abs(value) < 1 << 53):
        return None
    (bits,) = struct.unpack("q", struct.pack("d", value))
    return _added(steps, Step("constant", bits, 0, type(value) is not float))


@functools.lru_cache(maxsize=256)
def _code_of(text: str) -> Any:
    return compile(text, "<the prelude of a fused function>", "exec")
