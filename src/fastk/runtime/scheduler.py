"""How a caller says which part of the work to do, and how to split it among threads."""

from array import array
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import lru_cache
from typing import Any

from fastk.core.policies import member_of
from fastk.core.scalars import as_index
from fastk.core.status import ValidationError
from fastk.jit.native.call_records import Part, PartBytes
from fastk.window.window import Dimension, Window

_WINDOWS_PER_THREAD, _MAX_WINDOWS = 4, 4096


class Strategy(StrEnum):
    """`STATIC` makes a window for each thread. `DYNAMIC` makes more, and threads take them as they finish."""

    STATIC = auto()
    DYNAMIC = auto()


@dataclass(frozen=True)
class Hints:
    """How to split one run. `threshold` is the most windows of the dynamic strategy; 0 is four a thread."""

    split_dimension: int | None = None
    strategy: Strategy = Strategy.STATIC
    threshold: int = 0

    def __post_init__(self) -> None:
        if self.split_dimension is not None:
            Window()[self.split_dimension]  # This raises for a dimension that no window has.
        if not 0 <= as_index(self.threshold, "threshold") <= _MAX_WINDOWS:
            raise ValidationError(f"threshold is {self.threshold}; use 0 to {_MAX_WINDOWS} windows")
        object.__setattr__(self, "strategy", member_of(Strategy, self.strategy, "strategy"))

    def window_count(self, thread_count: int) -> int:
        """The most windows to make."""
        if self.strategy is Strategy.STATIC:
            return thread_count
        return int(self.threshold) or _WINDOWS_PER_THREAD * thread_count

    def applied_to(self, part: Part) -> Part:
        if self.split_dimension is not None:
            part = part._replace(dimension=int(self.split_dimension))
        if self.strategy is Strategy.DYNAMIC:
            part = part._replace(windows=int(self.threshold) or -_WINDOWS_PER_THREAD)
        return part


@lru_cache(maxsize=4096)
def encoded_part(part: Part, window: tuple[Dimension, ...] | None = None) -> PartBytes:
    """The last argument of a native entry."""
    if window is None:
        return PartBytes(array("q", part))
    Window(*window).validate()
    for index, (start, end, step) in enumerate(window):
        if start < 0 or not step or max(end, step) >= 1 << 62:
            raise ValidationError(
                f"window dimension {index} is {(start, end, step)}; it must lie within the kernel's and have a "
                "positive step"
            )
    bounds = [bound for dimension in window for bound in dimension]
    return PartBytes(array("q", [*part._replace(window_rank=len(window)), *bounds]))


@lru_cache(maxsize=4096)
def encoded_window(window: tuple[Dimension, ...]) -> PartBytes:
    return encoded_part(Part(is_exact_shape=True), window)


def decoded_part(argument: PartBytes) -> tuple[Part, tuple[Dimension, ...] | None]:
    words: list[Any] = memoryview(argument).cast("q").tolist()
    part, bounds = Part(*words[: len(Part._fields)]), words[len(Part._fields) :]
    window = tuple([Dimension(*bounds[at : at + 3]) for at in range(0, len(bounds), 3)])
    return part, window if part.window_rank >= 0 else None
