"""A fused function's way to its native entry without a Python frame, which would cost more than a small call."""

from collections.abc import Callable, Sequence
from typing import Any

from fastk.jit import internals as py
from fastk.jit.code import Code, Word, routine
from fastk.jit.engine import compiled_once

_NAMES, _ATTRIBUTES, _MISSING, _EXTRAS, _CALL, _OTHERWISE, _OUT = range(7)


@routine
def _shortcut(code: Code, state: Word, objects: Word, given: Word, keywords: Word) -> Word:
    state, differs, out = state + py.TUPLE_ITEMS, code.variable(0), code.variable(id(None))

    def give_up_if(condition: Word) -> None:
        with code.when(condition):
            code.api("PyErr_Clear")
            code.leave(code.api("PyObject_Vectorcall", state[_OTHERWISE], objects, given, keywords))

    with code.when(keywords):
        differs.set(keywords.at(py.LENGTH) ^ 1 | keywords.at(py.TUPLE_ITEMS) ^ state[_OUT])
        out.set(objects[given])
    for place, find in (_NAMES, "PyDict_GetItem"), (_ATTRIBUTES, "PyObject_GetAttr"):
        with code.range(0, state[place].at(py.LENGTH)) as at, code.when(differs.equal(0)):
            owner, name, value = (((state[place] + py.TUPLE_ITEMS)[at] + py.TUPLE_ITEMS)[item] for item in range(3))
            found = code.api(find, owner, name)
            differs.set((found.select(found, state[_MISSING]) if place == _NAMES else found) ^ value)
            if place == _ATTRIBUTES:
                code.api("Py_DecRef", found)
    give_up_if(differs)

    extras, is_derived = code.variable(state[_EXTRAS]), state[_EXTRAS].at(py.TYPE).not_equal(id(tuple))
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
    with code.when(result.equal(id(NotImplemented))):
        code.api("Py_DecRef", result)
    give_up_if(result.equal(id(NotImplemented)))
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
