"""A user's Numba function of arrays, whose indices are checked unless they are proven to be in range.

A check keeps LLVM from vectorizing its loop, so each call goes to a version without the checks that it does not need.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numba
from numba import types

from fastk.jit.codegen import engine
from fastk.jit.numba import internals
from fastk.jit.numba.index_ranges import Indices, indexing
from fastk.jit.numba.scalar import compiled, refusal

#: The most versions for one signature, besides the one with every check.
_MOST_VERSIONS = 4


class _Version(NamedTuple):
    call: Callable[..., Any]
    indices: Indices
    #: The `id` of each statement that it compiled without a check.
    unchecked: frozenset[int]


def _check_flat_index(lowering: Any, statement: Any) -> None:
    """Numba's own bounds checks leave out `array.flat[index]`."""
    flat, index = indexing(statement)  # type: ignore[misc]
    if isinstance(lowering.typeof(flat.name), types.NumpyFlatType):
        context, builder = lowering.context, lowering.builder
        length_of = context.get_function(len, types.intp(lowering.typeof(flat.name)))
        length = length_of(builder, [lowering.loadvar(flat.name)])
        if isinstance(index, int):
            position = context.get_constant(types.intp, index)
        else:
            position = context.cast(builder, lowering.loadvar(index.name), lowering.typeof(index.name), types.intp)
        internals.check_index(context, builder, position, length)


class CheckedFunction:
    def __init__(self, function: Callable[..., Any], argument: str) -> None:
        self._function, self._argument = getattr(function, "py_func", function), argument
        self._versions: dict[tuple[Any, ...], list[_Version]] = {}

    def version_for(self, values: Sequence[Any]) -> Callable[..., Any]:
        """A version that is safe for all arguments with these types, shapes and integers."""
        if internals.is_jit_disabled():
            return self._function
        signature = tuple(map(numba.typeof, values))
        versions, usable = self._versions.setdefault(signature, []), []
        for version in versions:
            if (proven := version.indices.proven(values)) == version.unchecked:
                return version.call
            if proven > version.unchecked:  # It is safe, though it checks more than it has to.
                usable.append(version)
        if usable and len(versions) >= _MOST_VERSIONS:
            return max(usable, key=lambda version: len(version.unchecked)).call
        versions.append(version := engine.compiling(partial(self._built, signature, values, len(versions))))
        return version.call

    def _built(self, signature: tuple[Any, ...], values: Sequence[Any], earlier: int) -> _Version:
        """A version without the checks that `values` do not need, or with all of them after too many `earlier` ones."""
        found: list[Any] = []

        def prepare(function: Any, types_by_name: dict[str, Any]) -> Callable[[Any, Any], bool]:
            indices = Indices(function, types_by_name)
            unchecked = indices.proven(values) if earlier < _MOST_VERSIONS else frozenset()
            found[:] = indices, unchecked
            checked = set(map(id, indices.statements)) - unchecked

            def needs_checks(lowering: Any, statement: Any) -> bool:
                if id(statement) in checked:
                    _check_flat_index(lowering, statement)
                return id(statement) not in unchecked

            return needs_checks

        options = {"nogil": True, "boundscheck": True, "pipeline_class": internals.choosing_checks(prepare)}
        try:
            return _Version(compiled(numba.njit([signature], **options), self._function), *found)
        except Exception as error:  # Numba's errors have no common class.
            raise refusal(self._argument, error) from None
