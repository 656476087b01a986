"""The thread count and the profile's thresholds, in the records that native code reads."""

from functools import cache

from fastk.jit.native.pinning import Pinned
from fastk.jit.native.plan_records import FamilySettings
from fastk.runtime import profile, threads

_NEVER = 1 << 62


class Family:
    """The `FamilySettings` of one kernel family.

    The record keeps its defaults until a call is large enough to care, so small calls read no profile.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._threads_from: int | None = None
        self.record = Pinned(self._defaults())
        threads.on_change.append(self._forget)

    def _defaults(self) -> FamilySettings:
        return FamilySettings(2 * profile.least_thread_cost(), 1, _NEVER, _NEVER, _NEVER)

    def _write(self, settings: FamilySettings) -> None:
        for place, word in enumerate(settings):
            self.record.words[place] = min(int(word), _NEVER)

    def _forget(self) -> None:
        self._threads_from = None
        self._write(self._defaults())

    def _updated(self) -> int:
        """Brings the record up to date, and returns the least cost for threads."""
        count = threads.get_num_threads()
        thread_cost = int(profile.thread_cost(self._name, count))
        threads_from = self._threads_from = 2 * thread_cost if count > 1 else _NEVER + 1
        streaming_bytes = profile.streaming_bytes(self._name, count)
        self._write(FamilySettings(threads_from, count, thread_cost, streaming_bytes, profile.usable_cache(count)))
        return threads_from

    def team_for(self, cost: int) -> int:
        """The address of the `Team`, or 0 for one thread."""
        if cost < (self._threads_from or self._updated()):
            return 0
        team = threads.team_for(cost)
        # Starting the pool shows its layer, whose threads may need more work.
        return team if cost >= (self._threads_from or self._updated()) else 0


of_family = cache(Family)
