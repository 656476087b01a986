"""`Expression`: values in terms of loads, with all that follows from them whatever the shapes."""

from collections.abc import Sequence

from fastk.core.caching import cached_property
from fastk.core.cpu_info import CPUInfo
from fastk.jit.program import LOADS, Program, Structure, ordered, weight
from fastk.jit.task import AHEAD_IN_CACHE, AHEAD_IN_MEMORY, Traffic
from fastk.jit.vec import Vec
from fastk.runtime import profile
from fastk.runtime.tabulation import tabulated
from fastk.window.space import Space

_NS_PER_BYTE, _NS_PER_BYTE_PAST_L2, _NS_PER_WEIGHT, _NS_PER_ROW = 0.010, 0.015, 0.0025, 2.0
#: The weight of each structure that needs no further table, so that new values skip that search.
_WEIGHTS: dict[Structure, float] = {}


def _weight(values: Sequence[Vec]) -> float:
    varying: dict[int, float] = {}
    for node in ordered(values, usual=True):
        if node.op in LOADS or any(argument.serial in varying for argument in node.args):
            varying[node.serial] = weight(node)
    return sum(varying.values())


class Expression:
    """Making one compiles nothing; its `program` and its cost may, to fill tables."""

    def __init__(self, values: Sequence[Vec]) -> None:
        self._values = values
        nodes = self._nodes = ordered(values)
        self.spreads = [node.attribute for node in nodes if node.op == "spread"]
        self.loads = {node.attribute for node in nodes if node.op == "load"}

    @cached_property
    def _weighed(self) -> tuple[Program, float]:
        program = Program(self._values, self._nodes)
        if (known := _WEIGHTS.get(program.structure)) is not None:
            return program, known
        values = tabulated(self._values)
        program = Program(values)
        if program.structure not in _WEIGHTS:
            _WEIGHTS[program.structure] = _weight(values)
        return program, _WEIGHTS[program.structure]

    @property
    def program(self) -> Program:
        return self._weighed[0]

    def estimated_cost(self, space: Space, size: int) -> float:
        """Nanoseconds over `space`, whose operands take `size` bytes."""
        memory = size * (_NS_PER_BYTE if size <= CPUInfo.get().l2_cache_size else _NS_PER_BYTE_PAST_L2)
        length = space.loops[0].extent
        rows = space.size // (length if length > 16 else 128)  # Shorter ones are joined.
        return max(memory, space.size * self._weighed[1] * _NS_PER_WEIGHT) + rows * _NS_PER_ROW

    def traffic(
        self, elements: int, size: int, threads: int, *, streams: bool = False, only_reads: bool = False
    ) -> Traffic:
        """How to prefetch operands of `size` bytes in all, which `threads` share."""
        cpu = CPUInfo.get()
        if size <= 1.5 * cpu.l2_cache_size * threads:
            return Traffic(0, 0, streams)
        if size <= 0.4 * cpu.last_level_cache_size:
            return Traffic(AHEAD_IN_CACHE, AHEAD_IN_CACHE, streams)
        # A copy that runs at the speed of memory is faster when left to the CPU's own prefetcher.
        pays = only_reads or elements * self._weighed[1] * _NS_PER_WEIGHT >= size * _NS_PER_BYTE
        return Traffic(
            AHEAD_IN_MEMORY * pays, AHEAD_IN_MEMORY * (pays or size > profile.usable_cache(threads)), streams
        )
