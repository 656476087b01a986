"""The layouts and the cost of the pass that sorts rows."""

from functools import cache

from fastk.core.thresholds import FITTED
from fastk.ir.program import Structure
from fastk.jit.loops import sorting
from fastk.jit.loops.sorting.rows import Method
from fastk.jit.native.layout_records import NO_LIMIT, Layout
from fastk.runtime.layout import Box, Layouts, Note


class _SortLayouts(Layouts):
    """`key` is the program of the keys. All elements of each row are wanted, or the first `k`."""

    def __init__(self, key: Structure, k: int | None) -> None:
        super().__init__()
        self._key, self._k = key, k
        self._fallback = sorting.best_loop(Method(key, is_dense=False), k, 1, NO_LIMIT)

    def _best(self, box: Box) -> sorting.SortLoop:
        method = Method(self._key, is_dense=all(pointer.x == 1 for pointer in box.pointers))
        return sorting.best_loop(method, self._k, box.least, box.most)

    def layout(self, box: Box) -> Layout:
        loop = self._best(box)
        is_allowed = not box.geometry.is_frozen or sorting.compiled.is_ready(loop)
        return Layout(0, [], sorting.compiled(loop if is_allowed else self._fallback))

    def rehearse(self, box: Box) -> Note:
        sorting.compiled(loop := self._best(box))
        return "counting" if loop.method.counter_bits else "comparing in vectors", loop.code

    def compile_fallbacks(self) -> None:
        sorting.compiled(self._fallback)


layouts_of = cache(_SortLayouts)


def costs(itemsize: int, k: int | None) -> tuple[float, float]:
    """The nanoseconds for each element and each row."""
    if k is None:
        return itemsize * FITTED.ns_per_sorted, itemsize * FITTED.sort_ns_per_row
    return itemsize * FITTED.ns_per_scanned, itemsize * (FITTED.sort_ns_per_row + FITTED.ns_per_sorted * 8 * k)
