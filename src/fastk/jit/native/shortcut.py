"""The way to a native entry for fused functions and lists. Python code there would outlast a small call."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fastk.jit.codegen.code import Code, Word, routine
from fastk.jit.codegen.engine import compiled_once
from fastk.jit.native import internals as py


class Shortcut(NamedTuple):
    """A call such as `f(*arguments, **keywords, out=out)` is `call(*sources, *outs)`, as long as all this holds.

    Any other goes to `otherwise`, just as it came.
    """

    #: The type of each argument, and then of each keyword's value.
    types: tuple[type, ...]
    call: Callable[..., Any]
    otherwise: Callable[..., Any]
    keywords: tuple[str, ...] = ()
    #: Each is a dictionary and a key, or an object and an attribute, and then the value. An absent key gives `missing`.
    reads: tuple[tuple[Any, ...], ...] = ()
    missing: object = None
    #: Each is a list, and its items as a tuple.
    lists: tuple[tuple[list[Any], tuple[Any, ...]], ...] = ()
    #: For each argument `None`, or else the items that it has as a list or tuple, and what takes its place.
    stand_ins: tuple[tuple[tuple[Any, ...], Any] | None, ...] = ()
    #: The sources that follow the arguments. Or a function of the arguments, which gives all sources or else `None`.
    sources: tuple[Any, ...] | Callable[..., Any] = ()
    #: A `None` for each result.
    no_outs: tuple[None, ...] = ()
    out: str = "out"


def _items(container: Word) -> Word:
    """Those of a tuple."""
    return container + py.TUPLE_ITEMS


def _differs(code: Code, items: Word, count: Word, known: Word) -> Word:
    """Whether `count` objects are not those in the tuple `known`."""
    differs = code.variable(count ^ known.at(py.LENGTH))
    with code.range(0, differs.select(0, count)) as at:
        differs.set(differs | items[at] ^ _items(known)[at])
    return differs.get()


@routine
def _shortcut(code: Code, state: Word, objects: Word, given: Word, keywords: Word) -> Word:
    fields = [_items(state)[at] for at in range(len(Shortcut._fields))]
    types, call, otherwise, known_keywords, reads, missing, lists, stand_ins, sources, no_outs, out_name = fields
    none, names = py.address_of(None), keywords.select(keywords, py.address_of(()))
    total = given + names.at(py.LENGTH)

    def give_up_if(condition: Word) -> None:
        with code.when(condition, likely=False):
            code.api("PyErr_Clear")
            code.leave(code.api("PyObject_Vectorcall", otherwise, objects, given, keywords))

    give_up_if(total ^ types.at(py.LENGTH) | _differs(code, _items(names), total - given, known_keywords))
    arguments, count, out, differs = code.words(total), code.variable(0), code.variable(none), code.variable(0)
    with code.range(0, total) as at:
        differs.set(differs | objects[at].at(py.TYPE) ^ _items(types)[at])
        is_out = code.variable(0)
        with code.when(at >= given):
            is_out.set(_items(names)[at - given].equal(out_name))
        arguments[count] = objects[at]
        out.set(is_out.select(objects[at], out))
        count.set(count + 1 - is_out)
    with code.range(0, reads.at(py.LENGTH)) as at, code.when(differs.equal(0)):
        owner, name, value = (_items(_items(reads)[at])[place] for place in range(3))
        with code.either(owner.at(py.TYPE).equal(py.address_of(dict))) as (in_dictionary, as_attribute):
            with in_dictionary:
                found = code.api("PyDict_GetItem", owner, name)
                differs.set(found.select(found, missing) ^ value)
            with as_attribute:
                found = code.api("PyObject_GetAttr", owner, name)
                differs.set(found ^ value)
                code.api("Py_DecRef", found)
    with code.range(0, differs.select(0, stand_ins.at(py.LENGTH))) as at, code.when(_items(stand_ins)[at] ^ none):
        (known, stand_in), listed = (_items(_items(stand_ins)[at])[place] for place in range(2)), objects[at]
        items = code.variable(_items(listed))
        with code.when(listed.at(py.TYPE).equal(py.address_of(list))):
            items.set(listed.at(py.LIST_ITEMS))
        differs.set(differs | _differs(code, items, listed.at(py.LENGTH), known))
        arguments[at] = stand_in
    with code.range(0, lists.at(py.LENGTH)) as at:
        listed, known = (_items(_items(lists)[at])[place] for place in range(2))
        differs.set(differs | _differs(code, listed.at(py.LIST_ITEMS), listed.at(py.LENGTH), known))
    outs, out_count = code.variable(out.equal(none).select(no_outs, out)), no_outs.at(py.LENGTH)
    has_tuple = outs.at(py.TYPE).equal(py.address_of(tuple))
    with code.when(has_tuple):
        differs.set(differs | outs.at(py.LENGTH) ^ out_count)
    give_up_if(differs)

    rest, is_computed = code.variable(sources), sources.at(py.TYPE).not_equal(py.address_of(tuple))
    with code.when(is_computed):
        rest.set(code.api("PyObject_Vectorcall", sources, arguments, count, 0))
        code.leave_if(rest.equal(0), 0)
        with code.when(rest.equal(none)):
            code.api("Py_DecRef", rest)
        give_up_if(rest.equal(none))
        count.set(0)
    source_count = count + rest.at(py.LENGTH)
    operands = code.words(source_count + out_count + 1)
    code.copy(operands, arguments, 8 * count)
    code.copy(operands + 8 * count, _items(rest), 8 * rest.at(py.LENGTH))
    operands[source_count] = out
    with code.range(0, has_tuple.select(out_count, 0)) as at:
        operands[source_count + at] = _items(outs)[at]
    result = code.api("PyObject_Vectorcall", call, operands, source_count + out_count, 0)
    with code.when(is_computed):
        code.api("Py_DecRef", rest)
    return result


@compiled_once
def _maker() -> Callable[[object], Callable[..., Any]]:
    return py.builtin_maker(_shortcut())


def shortcut(state: Shortcut) -> Callable[..., Any]:
    return _maker()(state)
