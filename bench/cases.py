"""Crosses the workloads with sizes, layouts and thread counts."""

import math
import random
from typing import NamedTuple

import numpy as np

from bench import machine, operands
from bench.workloads import REPRESENTATIVE, WORKLOADS, Workload

LONGEST_ROW = 10_000_019


class Job(NamedTuple):
    workload: Workload
    sources: list
    out: np.ndarray | None
    layout: str
    threads: int


class Case(NamedTuple):
    workload: Workload
    size: str
    layout: str
    threads: int
    shape: tuple[int, ...]

    @property
    def id(self):
        return f"{self.workload.name}-{self.size}-{self.layout}-{'serial' if self.threads == 1 else 'parallel'}"

    def job(self):
        sources, out = operands.build(self.workload.sources, self.workload.dst, self.shape, self.layout)
        return Job(self.workload, sources, out, self.layout, self.threads)


def plan(seed, every_layout=False):
    for workload in WORKLOADS.values():
        for layout, sizes in _layouts(workload, seed, every_layout).items():
            for size in sizes:
                for threads in sorted({1, machine.cores()}):
                    yield Case(workload, size, layout, threads, _shape(workload, size, layout, seed))


def _layouts(workload, seed, every_layout):
    """The size classes to run in each layout."""
    sizes, awkward = tuple(operands.SHAPES), workload.awkward_layouts
    if every_layout or workload.name in REPRESENTATIVE:
        return dict.fromkeys((workload.layout, *awkward), sizes)
    # Every further case of a fused chain would cost seconds of torch.compile.
    if not awkward or workload.dst is None or callable(workload.function):
        return {workload.layout: sizes}
    return {workload.layout: sizes, random.Random(f"{seed} {workload.name}").choice(awkward): ("64K", "1M")}


def _shape(workload, size, layout, seed):
    """Fixed in the workload's own layout, so that runs compare; random in the others."""
    shape = operands.SHAPES[size]
    if workload.row == "all":
        return 1, min(math.prod(shape), LONGEST_ROW)
    if workload.row:
        return min(math.prod(shape), LONGEST_ROW) // workload.row, workload.row
    if layout != workload.layout:
        shape = operands.random_shape(size, random.Random(f"{seed} {workload.name} {size} {layout}"))
        if workload.name == "add_torch":  # It broadcasts only to rows of whole vectors.
            shape = shape[0], -(-shape[1] // 64) * 64
    return operands.as_image(shape) if workload.image else shape
