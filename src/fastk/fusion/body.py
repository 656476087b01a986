"""`Body`: a user's function and what was compiled from it, for as long as its captures stay the same."""

import builtins
import pickle
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np

from fastk.core.tensors import CodedTensor
from fastk.fusion.captures import MISSING, MOST_COMPARED_BYTES, Captures, Read, ReadKey, array_of, is_jitted, is_pure
from fastk.system.loading import LazyModule

if TYPE_CHECKING:
    from fastk.jit.numba import internals, scalar
else:
    internals, scalar = LazyModule("fastk.jit.numba.internals"), LazyModule("fastk.jit.numba.scalar")

Compiled = TypeVar("Compiled")
#: A traced body gets a placeholder for a larger array, so that its elements need not be compared.
_MOST_BYTES_WHEN_TRACED = 4096
_LIBRARIES = ("fastk", "math", "cmath", "numba", "numpy", "ml_dtypes")


class Body(Generic[Compiled]):
    """`fuse`, `vectorize` and `custom_op` each keep their function in one of these."""

    def __init__(self, function: Any, compile: Callable[[Captures], Compiled], *, for_numba: bool = False) -> None:
        self.function = function.py_func if is_jitted(function) else function
        self.for_numba, self._compile = for_numba, compile
        self.most_bytes = MOST_COMPARED_BYTES if for_numba else _MOST_BYTES_WHEN_TRACED
        #: The reads that have been seen to change. A traced body gets placeholders for them.
        self._varying: set[ReadKey] = set()
        self._latest: tuple[Captures, Compiled] | None = None

    def current(self) -> tuple[Captures, Compiled]:
        """The captures as they are now, and what is compiled for them."""
        latest = self._latest
        if latest and (latest[0].doubt or latest[0].are_unchanged()):
            return latest
        if latest and not self.for_numba:
            self._varying = self._varying | latest[0].changed()
        captures = Captures(self.function, most_bytes=self.most_bytes, varying=self._varying, for_numba=self.for_numba)
        latest = self._latest = captures, self._compile(captures)
        return latest


class HasBody:
    """A callable with a `Body`. It pickles as its function's code and what that has captured by now."""

    _body: Any = None

    def __init__(self, function: Callable[..., Any]) -> None:
        raise NotImplementedError

    def frozen(self, function: Callable[..., Any]) -> Self:
        """The same for `function`, which is a copy of its own that nothing can change."""
        frozen = type(self)(function)
        frozen._body.most_bytes = MOST_COMPARED_BYTES
        return frozen

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self), internals.pickled_by_value(self._body.function))


def _unpickled(cls: type[HasBody], function: bytes) -> HasBody:
    return cls(pickle.loads(function))


class Copier:
    """Copies values, and all that they lead to in some `Captures`, so that a later change does not reach the copies.

    A function's copy has globals and cells of its own. An object of which only attributes are read becomes a namespace
    of those.
    """

    def __init__(self, captures: Captures, *, for_numba: bool = False) -> None:
        self._captures, self._for_numba = captures, for_numba
        self._copies: dict[int, Any] = {}

    def of(self, value: Any) -> Any:
        if id(value) not in self._copies:
            is_value = id(value) in self._captures.values
            self._copies[id(value)] = self._value(value) if is_value else self._namespace(value)
        return self._copies[id(value)]

    def _of_read(self, read: Read) -> Any:
        if read.key in self._captures.open:
            return read.value
        # Numba knows a plain function, such as an overloaded one, by its identity.
        return read.value if self._for_numba and type(read.value) is FunctionType else self.of(read.value)

    def _reads(self, owner: object) -> dict[Any, Any]:
        reads = self._captures.reads.get(id(owner), {})
        return {name: self._of_read(read) for name, read in reads.items() if read.value is not MISSING}

    def _namespace(self, owner: Any) -> Any:
        is_module = type(owner) is ModuleType
        if id(vars(owner) if is_module else owner) not in self._captures.reads or (self._for_numba and not is_module):
            return owner
        if is_module and self._keeps(owner):
            return owner
        namespace = self._copies[id(owner)] = ModuleType("captured attributes")  # Numba reads no other namespace.
        vars(namespace).update(self._reads(vars(owner) if is_module else owner))
        return namespace

    def _keeps(self, module: ModuleType) -> bool:
        return module.__name__.partition(".")[0] in _LIBRARIES

    def _value(self, value: Any) -> Any:
        if type(value) is FunctionType and not is_pure(value) and id(value) in self._captures.reads:
            return self._function(value, lambda function: function)
        if is_jitted(value) and self._for_numba:
            return self._jitted(value)
        if isinstance(value, HasBody):
            return self._with_body(value)
        if type(value) is dict:
            return self._reads(value)
        if type(value) is list:
            items = self._copies[id(value)] = []
            items += map(self.of, value)
            return items
        return tuple(map(self.of, value)) if type(value) is tuple else self._array(value)

    def _array(self, value: Any) -> Any:
        array = array_of(value)
        if array is None or array.nbytes > MOST_COMPARED_BYTES:
            return value
        return value.with_data(np.copy(array)) if isinstance(value, CodedTensor) else np.copy(array)

    def _with_body(self, value: HasBody) -> Any:
        before, self._for_numba = self._for_numba, self._for_numba or value._body.for_numba
        function = self.of(value._body.function)
        self._for_numba = before
        return value.frozen(function)

    def _jitted(self, dispatcher: Any) -> Any:
        """Numba's function keeps the values that it was first compiled with, so one that reads any is made anew."""
        own = Captures(dispatcher.py_func, for_numba=True).values.values()
        if all(callable(each) or type(each) is ModuleType for each in own):
            return dispatcher
        new = self._function(dispatcher.py_func, lambda function: scalar.jitted_like(dispatcher, function), dispatcher)
        scalar.copy_signatures(dispatcher, new)
        return new

    def _function(self, old: FunctionType, wrap: Callable[[Any], Any], known_as: object = None) -> Any:
        cells = tuple([CellType() for _ in old.__closure__ or ()])
        namespace = {"__name__": old.__module__, "__builtins__": builtins}
        new = FunctionType(old.__code__, namespace, old.__name__, None, cells)
        made = self._copies[id(known_as or old)] = wrap(new)  # It may lead back to itself.
        namespace |= self._reads(vars(builtins)) | self._reads(old.__globals__)
        for cell, own in zip(old.__closure__ or (), cells, strict=True):
            own.cell_contents = self._reads(cell).get("cell_contents")
        new.__defaults__, new.__kwdefaults__ = map(self.of, (old.__defaults__, old.__kwdefaults__))
        return made
