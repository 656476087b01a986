"""The arguments of `run_op`: which tensors, and on which thread."""

from dataclasses import dataclass
from typing import Any

from fastk.system.cpu_info import CPUInfo


class TensorPack:
    """The tensors of one `run_op` or `schedule`: the sources in order, and `dst`, a tuple for several results."""

    __slots__ = ("dst", "sources", "tensors")

    def __init__(self, *sources: Any, dst: Any) -> None:
        self.sources, self.dst = sources, dst
        #: The sources and then the results.
        self.tensors = (*sources, *dst) if isinstance(dst, tuple) else (*sources, dst)


@dataclass(frozen=True)
class ThreadInfo:
    """Which of how many threads is calling `run_op`. It is part of Arm Compute's interface, and changes no result."""

    thread_id: int = 0
    num_threads: int = 1
    cpu_info: CPUInfo | None = None
