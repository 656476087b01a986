"""Loops that sort rows stably, or select their first `k` elements.

A loop's pointers are the elements, the sorted elements and their int64 indices. It orders them by unsigned keys, which
a small program computes, so one loop's code serves every type and both directions.
"""

from collections.abc import Callable
from typing import NamedTuple

from fastk.jit.codegen.code import Code, machine_code
from fastk.jit.loops.sorting import selections
from fastk.jit.loops.sorting.rows import Method, lanes_for
from fastk.jit.loops.sorting.sorts import whole_sort


class SortLoop(NamedTuple):
    build: Callable[[Method], Code]
    method: Method

    def code(self) -> Code:
        return self.build(self.method)


@machine_code
def compiled(loop: SortLoop) -> Code:
    return loop.code()


def _selection(method: Method) -> Code:
    return selections.selection(method, compiled(SortLoop(whole_sort, method._replace(is_dense=True))))


def best_loop(method: Method, k: int | None, least: int, most: int) -> SortLoop:
    """For rows of `least` to `most` elements, of which all are wanted or the first `k`."""
    if k is None or k == most:
        return SortLoop(whole_sort, method.for_rows_up_to(most))
    if selections.extraction_suits(method, k, least, most):
        return SortLoop(selections.extraction, method._replace(lanes=lanes_for(most)))
    return SortLoop(_selection, method.for_rows_up_to(min(most, selections.most_candidates(method, k))))
