"""Arrays in awkward places, and the checks that go with them."""

import ctypes
import mmap
import sys

import numpy as np
from numpy.lib.array_utils import byte_bounds

FILL = 0xA5


def blank(shape, dtype, offset=0):
    """A C-ordered array of `FILL` bytes, inside a larger buffer of them."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, np.full(size + 256, FILL, np.uint8), 128 + offset)


def _wider(shape, dtype, columns):
    return blank((*shape[:-1], columns), dtype)


def _record_field(shape, dtype):
    """Strides that are no multiple of the item size."""
    return blank(shape, [("tag", np.uint8), ("value", dtype)])["value"]


# Each gives a blank, writable array of the requested shape and type.
LAYOUTS = {
    "dense": blank,
    "padded": lambda shape, dtype: _wider(shape, dtype, shape[-1] + 5)[..., 2:-3],
    "rgba": lambda shape, dtype: _wider(shape, dtype, shape[-1] + 1)[..., :-1],
    "transposed": lambda shape, dtype: blank(shape[::-1], dtype).T,
    "planar": lambda shape, dtype: np.moveaxis(blank((shape[-1], *shape[:-1]), dtype), 0, -1),
    "step2": lambda shape, dtype: _wider(shape, dtype, 2 * shape[-1])[..., ::2],
    "step3": lambda shape, dtype: _wider(shape, dtype, 3 * shape[-1])[..., 1::3],
    "alternate_rows": lambda shape, dtype: blank((2 * shape[0], *shape[1:]), dtype)[::2],
    "reversed": lambda shape, dtype: np.flip(blank(shape, dtype)),
    "mirrored": lambda shape, dtype: blank(shape, dtype)[..., ::-1],
    "upside_down": lambda shape, dtype: blank(shape, dtype)[::-1],
    "unaligned": lambda shape, dtype: blank(shape, dtype, offset=1),
    "record_field": _record_field,
    "byte_swapped": lambda shape, dtype: blank(shape, np.dtype(dtype).newbyteorder()),
}


def place(values, layout):
    """A copy of `values` in the named layout."""
    array = LAYOUTS[layout](values.shape, values.dtype)
    array[...] = values
    return array


def _forbid(address, size):
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, ctypes.byref(before))
    else:
        assert not ctypes.CDLL(None).mprotect(address, size, 0)


def guarded(array, edge):
    """A copy of `array`, strides included, whose "start" or "end" touches an inaccessible page."""
    low, high = byte_bounds(array)
    page = mmap.PAGESIZE
    room = -(-(high - low) // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, page + room):
        _forbid(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page))
    usable = np.frombuffer(memory.base, np.uint8, room, page)
    usable[:] = FILL
    offset = array.ctypes.data - low + {"start": 0, "end": room - (high - low)}[edge]
    copy = np.ndarray(array.shape, array.dtype, usable, offset, array.strides)
    copy[...] = array
    return copy


def assert_padding_untouched(array):
    """Every byte of the buffer behind `array`, outside its elements, still holds `FILL`."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    memory = root.copy()
    offset = array.ctypes.data - root.ctypes.data
    np.ndarray((*array.shape, array.itemsize), np.uint8, memory, offset, (*array.strides, 1))[...] = FILL
    assert (memory == FILL).all(), f"bytes {np.flatnonzero(memory != FILL)[:8]} of the buffer were written"


def _differs(actual, expected):
    if expected.dtype.kind == "c":
        return _differs(actual.real, expected.real) | _differs(actual.imag, expected.imag)
    if expected.dtype.kind in "iub":
        return actual != expected
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return (actual.view(np.uint64) != expected.view(np.uint64)) & ~(np.isnan(actual) & np.isnan(expected))


def assert_same(actual, expected, note=""):
    """Same type, shape and bits. The sign of zero counts; NaN payloads and byte order do not."""
    __tracebackhide__ = True
    assert isinstance(actual, np.ndarray), f"got a {type(actual).__name__} {note}"
    assert actual.dtype.name == expected.dtype.name, f"got {actual.dtype}, not {expected.dtype} {note}"
    assert actual.shape == expected.shape, f"got shape {actual.shape}, not {expected.shape} {note}"
    wrong = _differs(actual, expected)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} differ, first at {np.argwhere(wrong)[:4].tolist()}: "
        f"got {actual[wrong][:4].tolist()}, not {expected[wrong][:4].tolist()} {note}"
    )
