"""`Plans`: those of one native entry, and the choice between a plan for any values and one for just these."""

import math
import struct
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from fastk.core.data_type import KEYED_BY_NAMES, Kind
from fastk.core.numbers import Table
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import Real, ValueNeededError, Variable, as_float, is_long_integer, is_readable
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.ir import graph
from fastk.jit.native.call_records import Mode, Part, ValueWords
from fastk.jit.native.entry import native_entry
from fastk.jit.native.plan_records import PLAN_BUCKETS, Guard, Ordered, in_order
from fastk.runtime.cursors import Positions
from fastk.runtime.planning import Conditions, Planned, gains_from_values, planned
from fastk.runtime.scheduler import encoded_part
from fastk.runtime.work import Bound, Work

MAX_PLANS, _MAX_BYTES = 256, 4 << 20
_WORDS, _NO_BOUND = len(ValueWords._fields), (1 << 63) - 1


def _refuse_long_call(*arguments: object) -> None:
    raise ValidationError(f"the call has {len(arguments) - 1} arguments of too many dimensions in all; use fewer")


@cache
def _signer() -> Callable[..., bytes]:
    """A native entry without plans, which only serves `Mode.SIGN`."""
    return native_entry([], _refuse_long_call, _refuse_long_call, _refuse_long_call)


def _quantization_of(described: object) -> QuantizationInfo | None:
    found = described.quantization if isinstance(described, TensorInfo) else described
    return found if isinstance(found, QuantizationInfo) else None


class Signed:
    """One call as the native entry sees it."""

    def __init__(self, arguments: Sequence[Any], described: Sequence[Any], part: Part) -> None:
        self.arguments, self.described = arguments, described
        words = memoryview(_signer()(*arguments, encoded_part(Part(Mode.SIGN, part.is_exact_shape)))).cast("q").tolist()
        self.digest, self.signature = words[0], words[1 + _WORDS * len(arguments) :]
        self.quantizations: dict[int, QuantizationInfo] = {}
        #: The two words of each number and quantization.
        self.values: dict[int, tuple[int, int]] = {}
        for at, argument in enumerate(arguments):
            if (q := _quantization_of(getattr(argument, "_coding", argument))) is not None:
                self.quantizations[at] = q
            if q is not None or is_readable(argument) or is_long_integer(argument) or type(argument) is Table:
                self.values[at] = in_order(words[1 + _WORDS * at]), in_order(words[2 + _WORDS * at])

    def leader(self, position: int) -> int:
        """The position of the variable for this value. Equal quantizations share the first of their positions."""
        q = self.quantizations.get(position)
        if q is None:
            return position
        return next(at for at, each in self.quantizations.items() if each.words == q.words)

    def can_vary(self, position: int) -> bool:
        if position in self.quantizations or type(self.arguments[position]) is Table:
            return True
        # Halving keeps the size of a finite complex number from overflowing.
        return position in self.values and math.isfinite(abs(complex(self.arguments[position]) / 2))

    def with_variables(self, positions: Collection[int]) -> tuple[list[Any], dict[int, QuantizationInfo]]:
        """The described arguments with variables at these positions, and the quantizations among them."""
        described, quantizations = list(self.described), dict(self.quantizations)
        for at in (each for each in self.values if self.leader(each) in positions):
            if at not in quantizations:
                known = described[at]
                variable = Variable(at, type(known), is_long_integer(known))
                described[at] = Table(known.form, b"", at) if type(known) is Table else variable
                continue
            info, q = described[at], quantizations[at].as_variable(self.leader(at))
            quantizations[at] = q
            described[at] = (
                TensorInfo.checked(info.shape, info.data_type, q, info.strides) if isinstance(info, TensorInfo) else q
            )
        return described, quantizations

    def guards(self, variables: Collection[int], work: Work) -> tuple[list[Guard], list[Ordered]]:
        """What other calls' values must satisfy to share a plan with this one."""
        fixed = [(at, words) for at, words in self.values.items() if self.leader(at) not in variables]
        guards = [Guard(_WORDS * at + field, word, word) for at, words in fixed for field, word in enumerate(words)]
        pairs = []
        for low, high in work.ordered:
            if isinstance(low, Variable) and isinstance(high, Variable):
                if low.is_long and high.is_long:  # Their floats may be equal, whatever their order.
                    raise ValueNeededError(low.position)
                pairs.append(Ordered(low.position, high.position))
            elif isinstance(low, Variable):
                guards.append(Guard(_WORDS * low.position, -_NO_BOUND, _ordinal(high) - 1))
            elif isinstance(high, Variable):
                guards.append(Guard(_WORDS * high.position, _ordinal(low) + 1, _NO_BOUND))
        nodes = graph.ordered(work.all_values)
        ranges = {node.attribute for node in nodes if node.op == "within"}
        for product in {node.attribute for node in nodes if node.op == "product_within"}:
            ranges.update(self._ranges_within(*product))
        guards += [Guard(_WORDS * at, _ordinal(least), _ordinal(most), of_size) for at, least, most, of_size in ranges]
        self._check(guards, pairs)
        return guards, pairs

    def _ranges_within(self, factors: Sequence[tuple[int, int]], low: float, high: float) -> list[tuple[Any, ...]]:
        """A range around each of this call's scales, within which their product stays between `low` and `high`."""
        scales = {at: float(self.quantizations[at].scale) for at, _ in factors}
        product = math.prod([scales[at] ** power for at, power in factors])
        up, down = ((0.999 * room) ** (1 / len(factors)) for room in (high / product, product / max(low, 1e-300)))
        return [
            (at, scales[at] / (down if power > 0 else up), scales[at] * (up if power > 0 else down), False)
            for at, power in factors
        ]

    def _check(self, guards: Sequence[Guard], pairs: Sequence[Ordered]) -> None:
        """A value of this very call that fails its guard cannot be a variable. This mirrors `entry.fails_guards`."""
        for word, least, most, of_size in guards:
            position, field = divmod(word, _WORDS)
            value = self.values[position][field]
            if of_size:
                value = max(value, ~value)  # In this order of bits, `~` negates a number.
            if not least <= value <= most:
                raise ValueNeededError(position)
        for low, high in pairs:
            if self.values[low] > self.values[high]:
                raise ValueNeededError(low)


def _ordinal(number: Real) -> int:
    """The integer by which a guard compares this number."""
    return in_order(struct.unpack("q", struct.pack("d", as_float(number)))[0])  # type: ignore[no-any-return]


class _Draft(NamedTuple):
    """A bound call that has not been planned yet. `variables` has the positions of the values that may differ."""

    bound: Bound
    variables: set[int]
    quantizations: dict[int, QuantizationInfo]
    guards: tuple[list[Guard], list[Ordered]]
    #: Whether it would be faster with the values of its variables.
    gains: bool


class Plans:
    """The plans of one entry. Threads change `buckets` without a lock, since a race only loses a plan for a while."""

    def __init__(self) -> None:
        self.buckets: list[tuple[Any, ...]] = [()] * PLAN_BUCKETS
        self._filed: deque[tuple[int, Planned]] = deque()
        self._bytes = 0
        #: For each signature, the values of its first plan, and the positions at which later calls differed.
        self._history: dict[int, tuple[dict[int, tuple[int, int]], set[int]]] = {}
        KEYED_BY_NAMES.add(self)

    def forget(self) -> None:
        self.buckets[:] = [()] * PLAN_BUCKETS

    def make(
        self,
        call: Signed,
        bind: Callable[[Sequence[Any]], Bound],
        may_vary: Collection[int],
        constants: Collection[int],
        changed: Collection[int] | None,
    ) -> list[Planned]:
        """File a plan for any values at the positions that `may_vary`, and before it one for just these if that gains.

        `constants` vary only where that costs nothing, or once they have `changed`. By default, those are the positions
        at which calls of this signature have differed. If any has changed, no plan for just these values is made.
        """
        candidates = {call.leader(at) for at in may_vary if call.can_vary(at)}
        changed = candidates & set(map(call.leader, self._changes(call) if changed is None else changed))
        likely = candidates - set(constants) | changed
        # Integer arithmetic always gains from knowing a constant, so no time is spent on finding that out.
        if any(isinstance(each, TensorInfo) and each.data_type.kind is Kind.INTEGER for each in call.described):
            candidates = likely
        draft = _drafted(call, bind, candidates)
        # If that costs speed or a variable, keep only those that are likely to vary, and then only those that have.
        if (draft.gains or draft.variables != candidates) and likely != candidates:
            draft = _drafted(call, bind, likely)
        if not changed <= draft.variables:
            draft = _drafted(call, bind, changed)
        drafts = [_drafted(call, bind, set()), draft] if draft.gains and not changed else [draft]
        try:
            return [self._filed_plan(call, each) for each in drafts]
        except ValueNeededError:
            return [self._filed_plan(call, _drafted(call, bind, set()))]

    def _changes(self, call: Signed) -> set[int]:
        """Note this call, and return the positions at which calls of its signature have differed so far."""
        if len(self._history) > MAX_PLANS:
            self._history.clear()
        first, changed = self._history.setdefault(call.signature[0], (call.values, set()))
        changed.update([at for at, words in call.values.items() if first.get(at) != words])
        return set(changed)

    def _filed_plan(self, call: Signed, draft: _Draft) -> Planned:
        work, sources, results, wraps, is_frozen = draft.bound
        conditions = Conditions(call.signature, *draft.guards, wraps, is_frozen, draft.gains and not is_frozen)
        plan = planned(work, Positions(sources, results, draft.quantizations), call.arguments, conditions)
        self._make_room()
        # The entry looks under the hash of the values first, and then under that of the signature alone.
        at = (call.signature[0] if draft.variables else call.digest) >> 1 & PLAN_BUCKETS - 1
        self.buckets[at] = (*self.buckets[at], plan) if draft.variables else (plan, *self.buckets[at])
        self._filed.append((at, plan))
        self._bytes += plan.size
        return plan

    def _make_room(self) -> None:
        """Drop the oldest plans."""
        with suppress(IndexError):  # Another thread may have taken the last one.
            while len(self._filed) >= MAX_PLANS or self._bytes > _MAX_BYTES:
                at, oldest = self._filed.popleft()
                self.buckets[at] = tuple([each for each in self.buckets[at] if each is not oldest])
                self._bytes = self._bytes - oldest.size if self._filed else 0


def _drafted(call: Signed, bind: Callable[[Sequence[Any]], Bound], variables: set[int]) -> _Draft:
    """A draft with as many of `variables` as the arithmetic allows."""
    while True:
        try:
            described, quantizations = call.with_variables(variables)
            bound = bind(described)
            guards, gains = call.guards(variables, bound.work), bool(variables) and gains_from_values(bound.work)
            return _Draft(bound, variables, quantizations, guards, gains)
        except ValueNeededError as needed:
            assert needed.position in variables
            variables = variables - {needed.position}
        except ValidationError:  # Raise it again without variables, so that its message can name the values.
            if not variables:
                raise
            variables = set()
