"""`Layouts`: the ways in which one pass walks its two innermost loops.

Native code sorts each box into a class, and asks here only the first time that it meets one.
"""

import ctypes
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from fastk.jit.codegen.code import Code
from fastk.jit.native.layout_records import Geometry, Layout, PointerKey
from fastk.jit.native.pinning import Pinned
from fastk.jit.native.plan_records import LAYOUT_BUCKETS


class Box(NamedTuple):
    """A class of two-loop boxes that share a layout: `least` to `most` columns, and pointers that step alike."""

    geometry: Geometry
    least: int
    most: int
    pointers: Sequence[PointerKey]


#: A description of a layout, and its code.
Note: TypeAlias = tuple[str, Callable[[], Code] | None]


class _Rehearsed(threading.local):
    #: The layouts that this thread's last rehearsal chose.
    layouts: list[Note]


rehearsed = _Rehearsed()


class Layouts(ABC):
    """The layouts of one pass. They live as long as the process, like its code."""

    def __init__(self) -> None:
        self.buckets, self._known = Pinned((0,) * LAYOUT_BUCKETS), list[Pinned]()

    def choose(self, request: bytes) -> int:
        """Called by `jit.layout_keys` with a bucket, whether it is rehearsing, and the key."""
        bucket, is_rehearsal, *key = memoryview(request).cast("q")
        pointers = [PointerKey(*struct.unpack_from("bb??", request, at)) for at in range(40, len(request), 8)]
        box = Box(Geometry(*request[16 : 16 + len(Geometry._fields)]), key[1], key[2], pointers)
        if is_rehearsal:
            rehearsed.layouts.append(self.rehearse(box))
            return 1
        head = ctypes.c_int64.from_address(bucket)
        layout = Pinned(self.layout(box)._replace(next=head.value, key=key))
        self._known.append(layout)
        head.value = layout.address
        return layout.address

    @abstractmethod
    def layout(self, box: Box) -> Layout:
        """The layout for `box`. If that is frozen, it uses only code that is compiled already."""

    @abstractmethod
    def rehearse(self, box: Box) -> Note:
        """Compile what suits boxes of these steps and any extents, and describe what suits this one."""

    @abstractmethod
    def compile_fallbacks(self) -> None:
        """Compile code that serves any box."""
