"""Blocks that sort rows stably, or select their first `k` elements.

A block's pointers are the elements, the sorted elements and their int64 indices. It orders them by unsigned keys, which
a small program computes, so one block's code serves every type and both directions.
"""

from collections.abc import Callable
from typing import NamedTuple

from fastk.jit.codegen.code import Code, machine_code
from fastk.jit.loops.sorting import selections
from fastk.jit.loops.sorting.rows import Method, lanes_for
from fastk.jit.loops.sorting.sorts import whole_sort


class SortBlock(NamedTuple):
    build: Callable[[Method], Code]
    method: Method

    def code(self) -> Code:
        return self.build(self.method)


@machine_code
def compiled(block: SortBlock) -> Code:
    return block.code()


def _selection(method: Method) -> Code:
    return selections.selection(method, compiled(SortBlock(whole_sort, method._replace(is_dense=True))))


def best_block(method: Method, k: int | None, least: int, most: int) -> SortBlock:
    """For rows of `least` to `most` elements, of which all are wanted or the first `k`."""
    if k is None or k == most:
        return SortBlock(whole_sort, method.for_rows_up_to(most))
    if selections.extraction_suits(method, k, least, most):
        return SortBlock(selections.extraction, method._replace(lanes=lanes_for(most)))
    return SortBlock(_selection, method.for_rows_up_to(min(most, selections.most_candidates(method, k))))
