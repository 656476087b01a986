"""`Dispatcher`: a native entry, the plans that it knows, and the Python path that makes them."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, NoReturn
from weakref import WeakSet

import numpy as np

from fastk.core.arrays import VIEWERS, check_aligned, writing
from fastk.core.caching import cached_property
from fastk.core.loading import LOADING, backend
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import CodedTensor, as_tensor, codes_of
from fastk.jit.plan import NO_PLAN, Plan
from fastk.runtime import threads
from fastk.runtime.arguments import (
    canonical_option,
    canonical_source,
    canonical_tensor,
    check_writable,
    shares_memory,
    with_codes,
)
from fastk.runtime.planning import Call, planned, same_layout

MAX_PLANS, _MAX_HELD_BYTES = 256, 32 << 20
_TENSORS: Any = (np.ndarray, CodedTensor)
_LIVE: WeakSet["Dispatcher"] = WeakSet()


def _forget_plans() -> None:
    with LOADING:
        for dispatcher in _LIVE:
            dispatcher.plans.clear()
            dispatcher.latest[0] = NO_PLAN


threads.on_change.append(_forget_plans)


def _refuse_long_call(*arguments: object) -> NoReturn:
    raise ValidationError(f"the call has {len(arguments)} arguments of too many dimensions in all; use fewer")


def _decline(*arguments: object) -> Any:
    return NotImplemented


@cache
def _key_maker() -> Callable[..., bytes]:
    return backend("entry").entry(None, _refuse_long_call, None, None, [NO_PLAN])  # type: ignore[no-any-return]


class Names(NamedTuple):
    sources: Sequence[str]
    outs: Sequence[str]
    options: Sequence[str]


class Dispatcher(ABC):
    """`call(*sources, *outs, *options)` runs natively when it has seen such arguments before."""

    #: Whether a source that overlaps a result is copied first. Otherwise the call is refused.
    copies_on_overlap = True

    def __init__(self) -> None:
        self.plans: dict[int, Plan] = {}
        self.latest = [NO_PLAN]
        self._held_bytes = 0
        self.call: Callable[..., Any] = self._first_call

    @abstractmethod
    def names(self, arguments: Sequence[Any]) -> Names:
        """The name of each argument."""

    @abstractmethod
    def bind(self, arguments: Sequence[Any]) -> Call:
        """Check a call whose tensors are exact arrays or coded tensors, and say what it does."""

    @abstractmethod
    def intercept(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """The result of a call that has to take another way, or else `NotImplemented`."""

    def prepare(self) -> None:
        """Replace `call` by the native entry."""
        with LOADING:
            self.call = self._entry(self._on_miss, self._on_overlap)
            _LIVE.add(self)

    def _entry(self, on_miss: Callable[..., Any], on_overlap: Callable[..., Any] | None) -> Any:
        return backend("entry").entry(self.plans, on_miss, on_overlap, threads.parallel_driver, self.latest)

    @cached_property
    def call_if_planned(self) -> Any:
        """Like `call` where that needs no Python. Otherwise it does nothing and returns `NotImplemented`."""
        return self._entry(_decline, _decline)

    @cached_property
    def _call_trusted(self) -> Any:
        return self._entry(self._plan_trusted, None)

    def _first_call(self, *arguments: Any, **keywords: Any) -> Any:
        self.prepare()
        return self.call(*arguments, **keywords)

    def _on_miss(self, *given: Any, **keywords: Any) -> Any:
        if not (keywords or VIEWERS.keys().isdisjoint(map(type, given))) and (viewed := self._through_views(given)):
            return viewed[0]
        check_aligned(given)
        intercepted = self.intercept(given, keywords)
        if intercepted is not NotImplemented:
            return intercepted
        sources, outs, options = self.names(given)
        first, stop = len(sources), len(sources) + len(outs)
        arguments = [canonical_source(*pair) for pair in zip(given, sources, strict=False)]
        arguments += [
            None if out is None else canonical_tensor(out, name, writable=True)
            for out, name in zip(given[first:], outs, strict=False)
        ]
        for value, name in zip(given[stop:], options, strict=True):
            try:
                arguments.append(canonical_option(value))
            except TypeError:
                self.bind([*arguments, *given[len(arguments) :]])
                raise ValidationError(f"{name} is a {type(value).__name__}; use a number or a name") from None
        if all(map(operator.is_, arguments, given)):
            self._plan(arguments)
        results = writing(given[first:stop], self.call, *arguments)
        return self._with_given_outs(results, given[first:stop], arguments[first:stop])

    def _through_views(self, given: Sequence[Any]) -> tuple[Any] | None:
        """A short way for other libraries' tensors, which can never have a plan of their own."""
        (sources, outs, _), arguments, viewed = self.names(given), list(given), None
        for at, name in enumerate((*sources, *outs)):
            if view := VIEWERS.get(type(given[at])):
                viewed = arguments[at] = view(given[at], name, writable=at >= len(sources))
        if viewed is None or len(outs) > 1:
            return None
        if not outs or (out := given[len(sources)]) is (stand_in := arguments[len(sources)]):
            return (self.call(*arguments),)
        result = writing((out,), self.call, *arguments)
        return (out if result is stand_in else result,)

    def _plan(self, arguments: Sequence[Any]) -> None:
        # The key and the plan come from views, which no other thread can reshape in between.
        views = [with_codes(each, codes_of(each).view()) if isinstance(each, _TENSORS) else each for each in arguments]
        key = _key_maker()(*views)
        sources, outs, _ = self.names(views)
        for out, name in zip(views[len(sources) :], outs, strict=False):
            if out is not None:
                check_writable(codes_of(out), name)
        held = [(codes_of(v).dtype, getattr(v, "_coding", None)) if isinstance(v, _TENSORS) else v for v in views]
        call = self.bind(views)
        plan = planned(call, views, key, held)
        self._held_bytes += sum([array.nbytes for array in call.work.constants])
        if self._held_bytes > _MAX_HELD_BYTES:
            self.plans.clear()
            self._held_bytes = 0
        if len(self.plans) >= MAX_PLANS:
            for oldest in list(self.plans)[: MAX_PLANS // 4]:
                self.plans.pop(oldest, None)
        self.plans[int.from_bytes(key[:8], "little")] = plan

    def _plan_trusted(self, *arguments: Any) -> Any:
        self._plan(arguments)
        return self._call_trusted(*arguments)

    def _with_given_outs(self, results: Any, given: Sequence[Any], used: Sequence[Any]) -> Any:
        """`results` with the caller's own objects where stand-ins were written."""
        returned = list(results) if isinstance(results, tuple) else [results]
        for index, (out, stand_in) in enumerate(zip(given, used, strict=True)):
            if out is stand_in:
                continue
            if isinstance(out, _TENSORS) and not (codes := codes_of(as_tensor(out, "out"))).dtype.isnative:
                codes[...] = codes_of(stand_in)
                returned[index] = with_codes(returned[index], codes)
            if type(returned[index]) is type(stand_in):
                returned[index] = out
        return tuple(returned) if isinstance(results, tuple) else returned[0]

    def _on_overlap(self, *given: Any) -> Any:
        """Some operands' ranges of addresses meet, though their elements may not."""
        sources, outs, _ = self.names(given)
        arguments, names, stop = list(given), [*sources, *outs], len(sources) + len(outs)
        tensors = [at for at in range(stop) if isinstance(given[at], _TENSORS)]
        for out in (at for at in tensors if at >= len(sources)):
            for other in (at for at in tensors if at < out):
                source, result = codes_of(arguments[other]), codes_of(given[out])
                if not shares_memory(source, result):
                    continue
                if other < len(sources) and _are_same_elements(source, result) and self.bind(given).work.in_place:
                    continue
                if other >= len(sources) or not self.copies_on_overlap:
                    raise ValidationError(f"{names[out]} overlaps {names[other]}; use separate memory")
                # A broadcast source is copied once, not once for each repeat.
                once = source[tuple([slice(None if step else 1) for step in source.strides]) or ...].copy("K")
                arguments[other] = with_codes(given[other], np.broadcast_to(once, source.shape))
        if not all(map(operator.is_, arguments, given)):
            return self.call(*arguments)
        return self._call_trusted(*given)


def _are_same_elements(source: Any, result: Any) -> bool:
    return source.ctypes.data == result.ctypes.data and same_layout(TensorInfo.of(source), TensorInfo.of(result))
