"""`declared`, which makes a typed function the public face of an operation, and the `Function` behind it."""

import dataclasses
import functools
import inspect
import marshal
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fastk.core.data_type import DataType
from fastk.core.operators import FUNCTIONS
from fastk.core.scalars import SCALAR_TYPES
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import CustomTensor, lazy_adapter
from fastk.jit.native.call_records import PartBytes
from fastk.kernels.elementwise import Detour, Elementwise
from fastk.kernels.entry import Entry, Names
from fastk.kernels.operation import OPERATIONS, Operation
from fastk.kernels.options import Options, read_options
from fastk.kernels.recipe import reduction_work
from fastk.kernels.reduction import Reduction
from fastk.runtime.work import Bound
from fastk.system.loading import LazyModule

if TYPE_CHECKING:
    from fastk.jit.native import shortcut as native
else:
    native = LazyModule("fastk.jit.native.shortcut")  # It needs LLVM.

Declared = TypeVar("Declared", bound=Callable[..., Any])

#: The other name that a function may have for an option.
_ALIASES = {"quantization": "q", "dtype": "dtype_or_format"}


class Symbolic:
    """Stands for an argument while a fused body runs. Its tape records each call that it is given to."""

    __slots__ = ("tape",)
    tape: Any


_MOST_DETOURS, _MOST_SHORTCUTS, _LONGEST_REMEMBERED = 64, 8, 4096
_KEEPING_ORDER = Options(keeps_order=True)


def _spelled_numbers(items: list[Any] | tuple[Any, ...]) -> bytes | None:
    """Unlike `==`, these bytes tell 1 from 1.0, and 0.0 from -0.0."""
    is_plain = len(items) <= _LONGEST_REMEMBERED and {int, float}.issuperset(map(type, items))
    return marshal.dumps(items, 2) if is_plain else None


def _inner_lists(items: Sequence[Any]) -> Iterator[tuple[list[Any], tuple[Any, ...]]]:
    """The lists inside a list or tuple, each with its items."""
    for each in items if items and type(items[0]) in (list, tuple) else ():
        yield from [(each, tuple(each))] * (type(each) is list)
        yield from _inner_lists(each)


#: For each type of argument, a function that gives all that the choice of a detour may depend on. A call with an
#: argument of another type, or for which the function gives `None`, is not remembered.
DETOUR_KEYS: dict[type, Callable[[Any], object]] = {
    **dict.fromkeys((type(None), str, int, type, DataType), lambda value: (value,)),
    np.ndarray: attrgetter("dtype", "ndim"),
    float: float.hex,
    **dict.fromkeys((list, tuple), _spelled_numbers),
}


def _detour_key(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([key_of(each) if (key_of := DETOUR_KEYS.get(type(each))) else None for each in arguments])


class Function(Entry):
    """`call(*sources, *outs, *options)`, where an `out` may be `None`."""

    def __init__(self, operation: Operation, outs: Sequence[str] = ()) -> None:
        count = operation.result_count
        outs = outs or (["out"] if count == 1 else [f"out[{at}]" for at in range(count)])
        self.operation, self._names = operation, Names(operation.sources, outs, operation.options)
        self.takes_packed = operation.takes_packed
        self._detours: dict[object, Detour] = {}
        #: Where a call without a plan goes: a chain of so many shortcuts for lists, which ends in `_in_python`.
        self._missed: Callable[..., Any] = self._in_python
        self._shortcut_count = 0

    def names(self, arguments: Sequence[Any]) -> Names:
        return self._names

    def _sorted_out(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], dict[str, Any]]:
        """The sources, the outs, and the options by name."""
        first = len(self._names.sources)
        stop = first + len(self._names.outs)
        return arguments[:first], arguments[first:stop], dict(zip(self._names.options, arguments[stop:], strict=True))

    def _on_miss(self, *given: Any, **keywords: Any) -> Any:
        return self._missed(*given, **keywords)

    def _in_python(self, *given: Any, **keywords: Any) -> Any:
        if self._detours and not keywords and (detour := self._detours.get(_detour_key(given))):
            first = len(self._names.sources)
            return detour(given[:first], given[first : first + len(self._names.outs)])
        return super()._on_miss(*given, **keywords)

    def _taking(self, detour: Detour, arguments: Sequence[Any]) -> Any:
        """Take `detour`, and remember it so that later calls with such arguments skip the checks that led to it."""
        result = detour(*self._sorted_out(arguments)[:2])
        if None not in (key := _detour_key(arguments)):
            kept = self._detours if len(self._detours) < _MOST_DETOURS else {}
            self._detours = kept | {key: detour}  # A new dictionary, since other threads may be reading this one.
        return result

    def _with_stand_ins(
        self, stand_ins: dict[int, Any], options: Sequence[Any], sources: Sequence[Any], outs: Sequence[Any]
    ) -> Any:
        return self.call(*[stand_ins.get(at, each) for at, each in enumerate(sources)], *outs, *options)

    def _add_shortcut(self, arguments: Sequence[Any], stand_ins: dict[int, Any]) -> None:
        """Let native code put these tensors of `Numbers` in the place of lists that have the very same items."""
        count = self._shortcut_count = self._shortcut_count % _MOST_SHORTCUTS + 1
        pairs = [(tuple(each), stand_ins[at]) if at in stand_ins else None for at, each in enumerate(arguments)]
        self._missed = native.shortcut(
            native.Shortcut(
                types=tuple(map(type, arguments)),
                call=self.call,
                otherwise=self._missed if count > 1 else self._in_python,
                lists=tuple([inner for at in stand_ins for inner in _inner_lists(arguments[at])]),
                stand_ins=tuple(pairs),
            )
        )

    def intercept(self, arguments: Sequence[Any], keywords: dict[str, Any], part: Sequence[PartBytes]) -> Any:
        given, outs, options = self._sorted_out(arguments)
        if isinstance(self.operation, Elementwise) and (detour := self.operation.detour(given, outs, options)):
            return self._taking(detour, arguments)
        for each in arguments:
            if isinstance(each, Symbolic):
                return each.tape.record(self.operation, given, outs, options)
        sources = self.operation.stand_ins(given, options)
        stand_ins = {at: new for at, (old, new) in enumerate(zip(given, sources, strict=True)) if new is not old}
        if stand_ins and all(type(given[at]) in (list, tuple) for at in stand_ins):  # Reading lists again is slow.
            result = self._taking(
                functools.partial(self._with_stand_ins, stand_ins, tuple(options.values())), arguments
            )
            if all(type(new) is CustomTensor and new.shape == np.shape(given[at]) for at, new in stand_ins.items()):
                self._add_shortcut(arguments, stand_ins)
            return result
        if stand_ins:
            result = self.call(*sources, *arguments[len(given) :])
            # Numbers give a number again, so that it widens nothing later, as in `mul(image, sub(255, alpha))`.
            are_numbers = all(isinstance(each, SCALAR_TYPES) for each in given) and outs[0] is None
            return result[()] if are_numbers and type(result) is np.ndarray else result
        for adapter in map(lazy_adapter, sources):
            if adapter:
                return adapter.apply(self.operation, sources, outs, read_options(options.items()))
        return NotImplemented

    def bind(self, described: Sequence[Any]) -> Bound:
        given, dsts, options = self._sorted_out(described)
        sources = list(map(self.operation.checked, given, self._names.sources))
        operation, checked = self.operation, read_options(options.items(), _KEEPING_ORDER)
        if isinstance(operation, Reduction):
            work = reduction_work(operation, sources, dsts, checked)
        else:
            work = operation.describe(sources, dsts, checked)
        positions = [at for at, source in enumerate(sources) if isinstance(source, TensorInfo)]
        return Bound(work, positions, range(len(sources), len(sources) + len(dsts)))


def outs_of(out: Any, count: int) -> Sequence[Any]:
    if out is None:
        return (None,) * count
    if not isinstance(out, tuple | list) or len(out) != count:
        raise ValidationError(f"out is a {type(out).__name__}; use a tuple of {count} arrays")
    return out


def aliased(own: Any, other: Any, option: str) -> Any:
    """The value that a call gives under an option's other name."""
    if own is not None:
        raise ValidationError(f"{option} and {_ALIASES[option]} are two names of one argument; give only {option}")
    return other


def declared(operation: Operation, **readers: Callable[[Any], Any]) -> Callable[[Declared], Declared]:
    """Give a function that has only a signature and a docstring the body that runs `operation`.

    Its parameters are `out`, options by their names in `Options`, and otherwise sources. Each of `readers` turns
    an argument that may change in place into one that cannot.
    """

    def declare(function: Declared) -> Declared:
        signature, name, count = inspect.signature(function), function.__name__, operation.result_count
        options = [each for each in signature.parameters if each in Options._fields]
        sources = [each for each in signature.parameters if each not in (*options, *_ALIASES.values(), "out")]
        OPERATIONS[name] = dataclasses.replace(operation, name=name, sources=tuple(sources), options=tuple(options))
        if "out" not in signature.parameters:
            outs = ["None"] * count
        else:
            outs = ["out" if count == 1 else f"*outs_of(out, {count})"]
        passed = [f"read_{each}({each})" if each in readers else each for each in (*sources, *outs, *options)]
        for option, alias in _ALIASES.items():
            if alias in signature.parameters:
                either = f"{option} if {alias} is None else aliased({option}, {alias}, {option!r})"
                passed[passed.index(option)] = either
        bare = [inspect.Parameter(each.name, each.kind) for each in signature.parameters.values()]
        # The body is generated from text, as in `dataclasses`, since binding `*arguments` would outlast a small call.
        namespace: dict[str, Any] = {f"read_{each}": reader for each, reader in readers.items()}
        namespace |= {"entry": Function(OPERATIONS[name]), "outs_of": outs_of, "aliased": aliased}
        exec(f"def {name}{inspect.Signature(bare)}: return entry.call({', '.join(passed)})", namespace)
        body = FUNCTIONS[name] = namespace[name]
        functools.update_wrapper(body, function)
        body.__defaults__, body.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return body  # type: ignore[no-any-return]

    return declare
