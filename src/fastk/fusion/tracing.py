"""`Tracer`: runs a fused body on stand-ins, and keeps each `Trace` for the calls that it holds for."""

import inspect
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fastk.core.caching import cached_property
from fastk.core.numbers import is_value
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import CodedTensor
from fastk.fusion.body import Body
from fastk.fusion.captures import Captures
from fastk.fusion.placeholder import Placeholder, WithPlaceholders
from fastk.fusion.prelude import Line, Name
from fastk.fusion.tape import Tape
from fastk.fusion.traced import Traced
from fastk.jit.native.call_records import MAX_RESULTS
from fastk.kernels.entry import description_of
from fastk.kernels.phases import function_of
from fastk.kernels.recipe import Recipe

#: The most traces for one combination of the arguments' types, and the most such combinations.
_MOST_TRACES = 64
_RESULT_OPTIONS = {"dtype", "rounding"}


class Trace:
    """What a body does: a recipe, and a prelude that gives its sources. It holds none of a call's arrays."""

    def __init__(self, tape: Tape, returned: Any, captures: Captures, labels: Sequence[str]) -> None:
        self.returns_tuple, self.recipe = isinstance(returned, tuple | list), _recipe_of(tape, returned)
        self.function = function_of(self.recipe, tuple(map(is_value, tape.sources)))
        self.prelude, self.origins, self.captures = tape.prelude, tape.origins, captures
        #: Why it holds for one call only, or empty.
        self.doubt = tape.doubt
        #: For `explain`: each argument's name, what the body asked for, and the sources' types and descriptions.
        self.labels, self.looked_at = labels, tape.looked_at
        self.shaped = [
            tape.origins[at] for at, asked in tape.asked.items() if "shape" in asked and not is_value(tape.sources[at])
        ]
        self.types = list(map(type, tape.sources))
        self.described = [] if self.doubt else descriptions(self.recipe, tape.sources)

    @cached_property
    def sources(self) -> Callable[..., Any]:
        """Gives the recipe's sources for a call's arguments, or `None` if the trace does not hold for them."""
        return self.prelude.compiled(self.origins)

    @cached_property
    def checked_sources(self) -> Callable[..., Any]:
        """Like `sources`, but it also compares the captured arrays and dictionaries, as native code cannot."""
        checks = [Line(Name(0, frozenset()), check, (value,), True) for check, value in self.captures.checks]
        return self.prelude.compiled(self.origins, first=checks)

    @cached_property
    def places(self) -> dict[int, int]:
        """For each argument that is a source as it is, its place among those."""
        arguments = self.prelude.arguments
        return {each.place: at for at, each in enumerate(self.origins) if type(each) is Name and each in arguments}

    @cached_property
    def extras(self) -> tuple[Any, ...] | None:
        """The sources that follow the arguments, if there is nothing more to the prelude than adding those."""
        count = len(self.prelude.arguments)
        is_plain = len(self.origins) >= count and all(map(operator.is_, self.origins, self.prelude.arguments))
        return tuple(self.origins[count:]) if is_plain and not self.prelude.lines else None


def descriptions(recipe: Recipe, sources: Sequence[Any]) -> list[Any]:
    """What the recipe learns of its sources. It is empty if they are wrong, which the call will then say."""
    with suppress(ValidationError):
        return list(map(description_of, recipe.stand_ins(sources, {}))) if sources else []
    return []


def _recipe_of(tape: Tape, returned: Any) -> Recipe:
    results = returned if isinstance(returned, tuple | list) else (returned,)
    if not all(map(_is_array, results)) or not 1 <= len(results) <= MAX_RESULTS:
        raise ValidationError(
            f"the fused function returned a {type(returned).__name__}; return a value computed from an array "
            f"argument, or a tuple of up to {MAX_RESULTS}"
        )
    outputs = tuple([tape.slot_of(each) for each in results])
    tape.close()
    return Recipe(tuple(tape.values), outputs, frozenset(tape.constants)).without_unused_steps()


def _is_array(value: object) -> bool:
    return isinstance(value, Traced | np.ndarray | CodedTensor) or (isinstance(value, Placeholder) and value.is_array)


def _kind_of(argument: Any) -> object:
    """All that a trace assumes about an argument without a guard."""
    return (argument.data_type, argument.quantization) if type(argument) is TensorInfo else type(argument)


class Tracer:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.body = Body(function, lambda captures: dict[object, list[Trace]]())
        #: The kinds of call for which the body cannot take placeholders, each with its doubt if it has one.
        self._without_placeholders: dict[object, str] = {}
        #: Whether a trace has failed to hold for a later call of its kind.
        self._has_missed = False

    @cached_property
    def parameters(self) -> Sequence[inspect.Parameter]:
        try:
            return list(inspect.signature(self.body.function).parameters.values())
        except ValueError:
            return []

    def traced(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[Trace, Sequence[Any]]:
        """The trace for these arguments, and its sources. The body runs unless an earlier trace holds."""
        values = [*arguments, *keywords.values()]
        key = *map(_kind_of, values), *keywords
        if doubt := self._without_placeholders.get(key):
            return self._new(arguments, keywords, Captures(), doubt)
        captures, traces = self.body.current()
        if captures.doubt:
            return self._new(arguments, keywords, captures, captures.doubt)
        for trace in traces.get(key, ()):
            is_current = trace.captures is captures or trace.captures.are_unchanged()
            if is_current and (sources := trace.sources(*values)) is not None:
                return trace, sources
        self._has_missed |= key in traces
        trace, sources = self._best(key, arguments, keywords, captures)
        if not trace.doubt:
            if len(traces) >= _MOST_TRACES:
                traces.clear()
            traces[key] = [trace, *traces.get(key, ())][:_MOST_TRACES]
        return trace, sources

    def _best(
        self, key: object, arguments: Sequence[Any], keywords: dict[str, Any], captures: Captures
    ) -> tuple[Trace, Sequence[Any]]:
        """A body whose captures are known has no effects, so it can be tried with placeholders first."""
        doubts: list[str] = []
        if key not in self._without_placeholders:
            with suppress(Exception):  # If the placeholders are not the cause, it is raised again below.
                return self._new(arguments, keywords, captures, doubts=doubts)
        captures = Captures(self.body.function)
        doubt = "".join(doubts) or (
            "it computes with a captured array that is too large to compare" * bool(captures.open)
        )
        trace, sources = self._new(arguments, keywords, captures, doubt)
        kept = self._without_placeholders if len(self._without_placeholders) < _MOST_TRACES else {}
        self._without_placeholders = kept | {key: "".join(doubts)}
        return trace, sources

    def _new(
        self,
        arguments: Sequence[Any],
        keywords: dict[str, Any],
        captures: Captures,
        doubt: str = "",
        *,
        doubts: list[str] | None = None,
    ) -> tuple[Trace, Sequence[Any]]:
        """Run the body: with placeholders if there is a list for `doubts`, which gets any that it then raises."""
        values, function = [*arguments, *keywords.values()], self.body.function
        tape = Tape(len(values), doubt=doubt, has_placeholders=doubts is not None)
        tape.has_missed = self._has_missed
        names = [each.name for each in self.parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][: len(arguments)]
        labels = [*names, *[f"argument {at}" for at in range(len(names), len(arguments))], *keywords]
        try:
            values = list(map(tape.argument, tape.prelude.arguments, values))
            function = WithPlaceholders(captures, tape).of(function) if tape.has_placeholders else function
            named = dict(zip(keywords, values[len(arguments) :], strict=True))
            return Trace(
                tape, self.run(function, tape, values[: len(arguments)], named), captures, labels
            ), tape.sources
        finally:
            tape.is_open = False
            if doubts is not None:
                doubts.append(tape.doubt)

    def run(self, function: Callable[..., Any], tape: Tape, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """What the body returns, with the call's `dtype` and `rounding` unless those are the body's own parameters."""
        takes_any = any(each.kind is each.VAR_KEYWORD for each in self.parameters)
        names = [] if takes_any else keywords.keys() & _RESULT_OPTIONS - {each.name for each in self.parameters}
        returned = function(*arguments, **{name: each for name, each in keywords.items() if name not in names})
        if not (wanted := {name: keywords[name] for name in names if keywords[name] is not None}):
            return returned
        if isinstance(returned, tuple | list):
            return tuple([tape.finished(each, wanted) if _is_array(each) else each for each in returned])
        return tape.finished(returned, wanted) if _is_array(returned) else returned
