"""A fused function's way to its native entry without a Python frame, which would cost more than a small call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fastk.jit.codegen.code import Code, Word, routine
from fastk.jit.codegen.engine import compiled_once
from fastk.jit.native import internals as py

#: The items of the state that `shortcut` makes.
_NAMES, _ATTRIBUTES, _MISSING, _EXTRAS, _CALL, _OTHERWISE, _OUT = range(7)


@routine
def _shortcut(code: Code, state: Word, objects: Word, given: Word, keywords: Word) -> Word:
    state, differs, out = state + py.TUPLE_ITEMS, code.variable(0), code.variable(py.address_of(None))

    def give_up_if(condition: Word) -> None:
        with code.when(condition):
            code.api("PyErr_Clear")
            code.leave(code.api("PyObject_Vectorcall", state[_OTHERWISE], objects, given, keywords))

    with code.when(keywords):  # The only keyword may be `out`.
        differs.set(keywords.at(py.LENGTH) ^ 1 | keywords.at(py.TUPLE_ITEMS) ^ state[_OUT])
        out.set(objects[given])

    @contextmanager
    def each_assumption(place: int) -> Iterator[list[Word]]:
        """The owner, the name and the value of each, until one differs."""
        with code.range(0, state[place].at(py.LENGTH)) as at, code.when(differs.equal(0)):
            items = (state[place] + py.TUPLE_ITEMS)[at] + py.TUPLE_ITEMS
            yield [items[0], items[1], items[2]]

    with each_assumption(_NAMES) as (namespace, name, value):
        found = code.api("PyDict_GetItem", namespace, name)
        differs.set(found.select(found, state[_MISSING]) ^ value)
    with each_assumption(_ATTRIBUTES) as (owner, name, value):
        found = code.api("PyObject_GetAttr", owner, name)
        differs.set(found ^ value)
        code.api("Py_DecRef", found)
    give_up_if(differs)

    extras, is_derived = code.variable(state[_EXTRAS]), state[_EXTRAS].at(py.TYPE).not_equal(py.address_of(tuple))
    with code.when(is_derived):
        extras.set(code.api("PyObject_Vectorcall", extras, objects, given, 0))
        give_up_if(extras.equal(0))
    count = given + extras.at(py.LENGTH)
    arguments = code.words(count + 1)
    code.copy(arguments, objects, 8 * given)
    code.copy(arguments + 8 * given, extras + py.TUPLE_ITEMS, 8 * (count - given))
    arguments[count] = out
    result = code.api("PyObject_Vectorcall", state[_CALL], arguments, count + 1, 0)
    with code.when(is_derived):
        code.api("Py_DecRef", extras)
    with code.when(result.equal(py.address_of(NotImplemented))):
        code.api("Py_DecRef", result)
    give_up_if(result.equal(py.address_of(NotImplemented)))
    return result


@compiled_once
def _maker() -> Callable[[object], Callable[..., Any]]:
    return py.builtin_maker(_shortcut())


def shortcut(
    names: Sequence[tuple[dict[str, Any], str, object]],
    attributes: Sequence[tuple[object, str, object]],
    missing: object,
    extras: tuple[Any, ...] | Callable[..., tuple[Any, ...]],
    call: Callable[..., Any],
    otherwise: Callable[..., Any],
) -> Callable[..., Any]:
    """`f(*arguments, out=None)` is `call(*arguments, *extras, out)` while each name and attribute has its value.

    `extras` may be a function of the arguments. If that raises, if something has changed, or if `call` returns
    `NotImplemented`, it is `otherwise(*arguments, out=out)`.
    """
    return _maker()((tuple(names), tuple(attributes), missing, extras, call, otherwise, "out"))
