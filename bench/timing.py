"""Times contenders in turn, so that a noisy machine disturbs them all alike."""

import os
import random
import statistics
import threading
import time
import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

BATCH = 1e-3
"""Seconds of back-to-back calls in one sample."""
WARM = 20e-3
"""A call longer than this gains nothing from warm caches and an awake pool, so it gets no warm-up."""
WAKING = 1e-3
"""Seconds after which a pool that slept is at its full speed."""
OUTCLASSED = 3
"""A rival this many times slower than another on its first sample is not sampled again."""

_ORDER = random.Random(0)


@dataclass
class Contender:
    """Statements to time, separated by "; ". Unlike a callable, they add no call of their own."""

    name: str
    library: str
    code: str
    names: dict
    output: Callable[[object], object] = lambda value: value
    """Turns the value of the last statement into an array, or into a tuple that starts with one."""
    work: float = 1
    """The share of the job that one call does."""
    around: Callable[[], AbstractContextManager] = nullcontext
    """What each sample is taken within."""
    samples: list[float] = field(default_factory=list)

    def __post_init__(self):
        self._timer = timeit.Timer(self.code, globals=self.names)
        self._calls = 1
        self._latest = 0

    def result(self):
        *steps, last = self.code.split("; ")
        start = time.perf_counter()
        exec("; ".join(steps), self.names)
        value = eval(last, self.names)
        self._latest = time.perf_counter() - start
        return self.output(value)

    def sample(self, waking=0):
        with self.around():
            if self._latest < WARM:
                awake = time.perf_counter() + waking
                while time.perf_counter() + self._latest < awake:
                    self._timer.timeit(1)
                self._latest = self._timer.timeit(max(2, self._calls // 2)) / max(2, self._calls // 2)
                self._calls = max(1, round(BATCH / self._latest))
            self._latest = self._timer.timeit(self._calls) / self._calls
        self.samples.append(self._latest / self.work)

    @property
    def seconds(self):
        return statistics.median(self.samples)

    @property
    def is_steady(self):
        """A virtual machine can take seconds to back memory that is touched for the first time."""
        return max(self.samples) < 2 * min(self.samples)


def run_round(contenders):
    """Samples each contender and returns the seconds taken. Those of one library share its threads.

    The order is drawn anew, since whoever follows another library finds the caches colder for some milliseconds.
    """
    start, libraries = time.perf_counter(), sorted({contender.library for contender in contenders})
    for library in _ORDER.sample(libraries, len(libraries)):
        own = [contender for contender in contenders if contender.library == library]
        _wait_for_idle_threads()
        for at, contender in enumerate(_ORDER.sample(own, len(own))):
            contender.sample(0 if at else WAKING)
    return time.perf_counter() - start


def in_the_running(rivals, margin=OUTCLASSED):
    best = min(rival.seconds for rival in rivals)
    return [rival for rival in rivals if rival.seconds <= margin * best]


def _wait_for_idle_threads(limit=0.05):
    """Thread pools spin for milliseconds after use, on the cores that the next contender needs."""
    if not os.path.isdir("/proc/self/task"):
        time.sleep(limit / 5)
        return
    deadline = time.perf_counter() + limit
    while time.perf_counter() < deadline and any(map(_is_other_running, os.listdir("/proc/self/task"))):
        pass


def _is_other_running(task):
    if int(task) == threading.get_native_id():
        return False
    try:
        with open(f"/proc/self/task/{task}/stat", "rb", buffering=0) as stat:
            return stat.read(128).rpartition(b") ")[2].startswith(b"R")
    except OSError:  # the thread has just ended
        return False
