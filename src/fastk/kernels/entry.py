"""`Entry`: a native entry, and the Python path for the calls that it cannot serve yet."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastk.core.arrays import VIEWERS, Array, check_aligned, writing
from fastk.core.caching import cached_property
from fastk.core.numbers import is_value
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.tensors import CodedTensor, arrays_in, as_tensor, codes_of, is_packed, lazy_adapter
from fastk.jit.native.call_records import Mode, Part, PartBytes
from fastk.jit.native.plan_records import PLAN_BUCKETS
from fastk.kernels.operation import Operation
from fastk.kernels.options import VARIABLE_OPTIONS
from fastk.runtime.arguments import (
    canonical_option,
    canonical_source,
    canonical_tensor,
    check_writable,
    shares_memory,
    with_codes,
)
from fastk.runtime.scheduler import decoded_part, encoded_part
from fastk.runtime.work import Bound
from fastk.system.float_mode import in_ieee_mode
from fastk.system.loading import LazyModule

if TYPE_CHECKING:
    from fastk.jit.native import entry as native
    from fastk.runtime import layout, plans
    from fastk.runtime.planning import Planned
else:
    native, plans = LazyModule("fastk.jit.native.entry"), LazyModule("fastk.runtime.plans")
    layout = LazyModule("fastk.runtime.layout")

_TENSORS: Any = (np.ndarray, CodedTensor)


class Names(NamedTuple):
    sources: Sequence[str]
    outs: Sequence[str]
    options: Sequence[str] = ()


def _without_part(given: Sequence[Any]) -> tuple[Sequence[Any], Sequence[PartBytes]]:
    """A call's other arguments, and a sequence that holds its encoded `Part` if it has one."""
    if given and type(given[-1]) is PartBytes:
        return given[:-1], given[-1:]
    return given, ()


def _wanted(part: Sequence[PartBytes]) -> Part:
    return decoded_part(part[0])[0] if part else Part()


def description_of(source: Any, argument: str = "an array") -> Any:
    """What an operation learns of a source. A lazy one is not computed, and a packed one stands for its values."""
    if is_value(source) or isinstance(source, TensorInfo):
        return source
    if is_packed(source):
        return source._coding.described(source.shape)
    adapter = lazy_adapter(source)
    return adapter.described(source, argument) if adapter else TensorInfo.of(source, argument)


def _described(arguments: Sequence[Any], names: Names) -> list[Any]:
    """The arguments, with a `TensorInfo` in the place of each tensor."""
    pairs = zip(arguments, (*names.sources, *names.outs), strict=False)
    tensors = [description_of(each, name) if isinstance(each, _TENSORS) else each for each, name in pairs]
    return [*tensors, *arguments[len(tensors) :]]


def _own_view(argument: Any) -> Any:
    is_array = isinstance(argument, _TENSORS) and not is_packed(argument)
    return with_codes(argument, codes_of(argument).view()) if is_array else argument


def _decline(*arguments: object, **keywords: object) -> Any:
    return NotImplemented


class Entry(ABC):
    """`call(*sources, *outs, *options)`, and perhaps an encoded `Part`, runs natively once it has a plan."""

    #: Whether a source that overlaps a result is copied first. Otherwise the call is refused.
    copies_on_overlap = True
    #: Whether the last argument may be given as `out=`.
    takes_out = False
    #: Whether plans read a packed source as it is. Otherwise it is unpacked into an ordinary tensor.
    takes_packed = False
    operation: Operation

    @abstractmethod
    def names(self, arguments: Sequence[Any]) -> Names:
        """The name of each argument."""

    @abstractmethod
    def bind(self, described: Sequence[Any]) -> Bound:
        """Check a call, and say what it does. Tensors come as `TensorInfo`s, and some values as variables."""

    @abstractmethod
    def intercept(self, arguments: Sequence[Any], keywords: dict[str, Any], part: Sequence[PartBytes]) -> Any:
        """The result of a call that has to take another way, or else `NotImplemented`."""

    def changed(self, described: Sequence[Any]) -> Collection[int] | None:
        """The positions of the values that get no plan of their own, or `None` to let earlier calls decide."""
        return None

    @cached_property
    def _plans(self) -> plans.Plans:
        return plans.Plans()

    def _native(self, buckets: list[Any], on_miss: Callable[..., Any]) -> Callable[..., Any]:
        return native.native_entry(buckets, on_miss, self._on_overlap, self._on_hot, takes_out=self.takes_out)

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        """The first call puts the native entry in this method's place."""
        return self.prepared()(*arguments, **keywords)

    def prepared(self) -> Callable[..., Any]:
        """The native entry, which from now on is also `call`."""
        call: Callable[..., Any] = vars(self).setdefault("call", self._native(self._plans.buckets, self._on_miss))
        return call

    @cached_property
    def call_if_planned(self) -> Callable[..., Any]:
        """Like `call` where there is a plan. Otherwise it does nothing and returns `NotImplemented`."""
        return self._native(self._plans.buckets, _decline)

    def _on_miss(self, *given: Any, **keywords: Any) -> Any:
        """No plan suits the call. Make one, or call again with arguments in forms that the native entry knows."""
        given, part = _without_part(given)  # type: ignore[assignment]
        if not keywords and not VIEWERS.keys().isdisjoint(map(type, given)):
            result = self._through_views(given, part)
            if result is not NotImplemented:
                return result
        check_aligned(given)
        intercepted = self.intercept(given, keywords, part)
        if intercepted is not NotImplemented:
            return intercepted
        names = self.names(given)
        arguments = self._canonical(given, names)
        if all(map(operator.is_, arguments, given)):
            best, *others = self.plan(given, part)
            for plan in others:  # Compile these now, so that a call with other values does not have to wait.
                self.rehearse(plan, given, _wanted(part))
            return self.serving(best)(*given, *part)
        outs = slice(len(names.sources), len(names.sources) + len(names.outs))
        results = writing(given[outs], self.call, *arguments, *part)
        return _with_given_outs(results, given[outs], arguments[outs])

    def _on_hot(self, *given: Any, **keywords: Any) -> Any:
        """These values have taken so much time that a plan of their own will pay."""
        given, part = _without_part((*given, *keywords.values()))  # type: ignore[assignment]
        return self.serving(self.plan(given, part, is_hot=True)[0])(*given, *part)

    def serving(self, plan: Planned) -> Callable[..., Any]:
        """An entry with this plan alone, which other threads cannot take away."""
        return self._native([(plan,)] * PLAN_BUCKETS, self._on_misfit)

    def rehearse(self, plan: Planned, arguments: Sequence[Any], part: Part) -> tuple[bytes, list[layout.Note]]:
        """Compile what a call needs, and run nothing. Returns a `Rehearsal`, and the layouts that it chose."""
        notes = layout.rehearsed.layouts = []
        return self.serving(plan)(*arguments, encoded_part(part._replace(mode=Mode.REHEARSE, window_rank=-1))), notes

    def _on_misfit(self, *given: Any) -> Any:
        """The plan that was just made for a call does not suit it."""
        raise ValidationError(
            "an array changed its shape or type during the call; do not change it from another thread"
        )

    def _canonical(self, given: Sequence[Any], names: Names) -> list[Any]:
        """The arguments in forms that the native entry knows. One that has such a form stays the same object."""
        arguments = [
            source if self.takes_packed and is_packed(source) else canonical_source(source, name)
            for source, name in zip(given, names.sources, strict=False)
        ]
        for out, name in zip(given[len(arguments) :], names.outs, strict=False):
            arguments.append(None if out is None else canonical_tensor(out, name, writable=True))
        for value, name in zip(given[len(arguments) :], names.options, strict=True):
            try:
                arguments.append(canonical_option(value))
            except TypeError:  # Binding raises a more telling error, if the option has one.
                self.bind(_described([*arguments, *given[len(arguments) :]], names))
                raise ValidationError(f"{name} is a {type(value).__name__}; use a number or a name") from None
        return arguments

    def _through_views(self, given: Sequence[Any], part: Sequence[PartBytes]) -> Any:
        """Call again with NumPy's views of other libraries' tensors, or else return `NotImplemented`.

        Such tensors never have a plan of their own, so each of their calls comes here, and this is the shortest way.
        """
        (sources, outs, _), arguments, viewed = self.names(given), list(given), None
        for at, name in enumerate((*sources, *outs)):
            if view := VIEWERS.get(type(given[at])):
                viewed = arguments[at] = view(given[at], name, writable=at >= len(sources))
        if viewed is None or len(outs) > 1:
            return NotImplemented
        if not outs or (out := given[len(sources)]) is (stand_in := arguments[len(sources)]):
            return self.call(*arguments, *part)
        result = writing((out,), self.call, *arguments, *part)
        return out if result is stand_in else result

    @in_ieee_mode
    def plan(self, arguments: Sequence[Any], part: Sequence[PartBytes], *, is_hot: bool = False) -> list[Planned]:
        """Check a call, and make and file its plans. The first is the best for it."""
        # The signature and the plan come from views, which no other thread can reshape in between.
        views = list(map(_own_view, arguments))
        names, wanted = self.names(views), _wanted(part)
        for out, name in zip(views[len(names.sources) :], names.outs, strict=False):
            if out is not None and wanted.mode != Mode.REHEARSE:
                check_writable(codes_of(out), name)
        described, tensors = _described(views, names), len(names.sources) + len(names.outs)
        # A scale of 1 is never a variable, since it takes less arithmetic than any other.
        options = [
            at
            for at, name in enumerate(names.options, tensors)
            if name in VARIABLE_OPTIONS and (name, views[at]) != ("scale", 1)
        ]
        may_vary = [] if is_hot else [*range(tensors), *options]
        call = plans.Signed(views, described, wanted)
        return self._plans.make(call, self.bind, may_vary, self.operation.constants, self.changed(described))

    def _on_overlap(self, *given: Any, **keywords: Any) -> Any:
        """Some operands' ranges of addresses meet. Copy the sources whose elements do, and run without the check."""
        given, part = _without_part((*given, *keywords.values()))  # type: ignore[assignment]
        sources, outs, _ = names = self.names(given)
        arguments, labels = list(given), [*sources, *outs]
        tensors = [at for at in range(len(labels)) if isinstance(given[at], _TENSORS)]
        for out in (at for at in tensors if at >= len(sources)):
            result = codes_of(given[out])
            check_writable(result, labels[out])
            for other in (at for at in tensors if at < out):
                codes, is_source = codes_of(arguments[other]), other < len(sources)
                if not any(shares_memory(each, result) for each in arrays_in(arguments[other])):
                    continue
                if is_packed(given[other]):
                    arguments[other] = given[other].copy()
                    continue
                if is_source and _are_same_elements(codes, result) and self._runs_in_place(given, names, result.shape):
                    continue
                if not is_source or not self.copies_on_overlap:
                    raise ValidationError(f"{labels[out]} overlaps {labels[other]}; use separate memory")
                arguments[other] = with_codes(given[other], _copied(codes))
        wanted, window = decoded_part(part[0]) if part else (Part(), None)
        return self.call(*arguments, encoded_part(wanted._replace(mode=Mode.TRUST), window))

    def _runs_in_place(self, given: Sequence[Any], names: Names, shape: Shape) -> bool:
        """Whether a result of `shape` may replace a source, since each element is written only after its last read."""
        work = self.bind(_described(given, names)).work
        return shape == work.shape and not work.sort and work.facts is None


def _copied(source: Array) -> Array:
    """A copy in the same order. What is broadcast is copied once, not once for each repeat."""
    once = source[(*[slice(None) if step else slice(1) for step in source.strides], ...)].copy("K")
    return np.broadcast_to(once, source.shape)


def _are_same_elements(source: Array, result: Array) -> bool:
    if (source.ctypes.data, source.shape, source.itemsize) != (result.ctypes.data, result.shape, result.itemsize):
        return False
    return TensorInfo.of(source).broadcast_strides(source.ndim) == TensorInfo.of(result).broadcast_strides(result.ndim)


def _with_given_outs(results: Any, given: Sequence[Any], used: Sequence[Any]) -> Any:
    """`results` with the caller's own objects where stand-ins were written."""
    returned = list(results) if isinstance(results, tuple) else [results]
    for index, (out, stand_in) in enumerate(zip(given, used, strict=True)):
        if out is stand_in:
            continue
        if isinstance(out, _TENSORS) and not (codes := codes_of(as_tensor(out, "out"))).dtype.isnative:
            # A byte-swapped `out` was stood in for by a copy, and not by a view.
            codes[...] = codes_of(stand_in)
            returned[index] = with_codes(returned[index], codes)
        if type(returned[index]) is type(stand_in):
            returned[index] = out
    return tuple(returned) if isinstance(results, tuple) else returned[0]
