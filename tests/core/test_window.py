"""`Window` follows Arm Compute, and `Space` visits every element exactly once."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.window.space import Loop, Space
from fastk.window.window import Dimension, Window


def test_dimensions_not_given_have_one_iteration():
    window = Window(Dimension(0, 8, 2), Dimension(3, 6))
    assert (window.x, window.y, window.z) == ((0, 8, 2), (3, 6, 1), (0, 1, 1))
    assert [window.num_iterations(d) for d in (Window.DimX, Window.DimY, Window.DimV)] == [4, 3, 1]
    assert window.num_iterations_total() == 12
    assert window == Window((0, 8, 2), (3, 6), (0, 1)) == pickle.loads(pickle.dumps(window))


def test_mutators_leave_copies_alone():
    window = Window((0, 8))
    copy = window.copy()
    window.set(Window.DimZ, Dimension(2, 5))
    window.shift(Window.DimX, 2)
    window.adjust(Window.DimZ, -1, is_at_start=True)
    window.set_dimension_step(Window.DimX, 4)
    assert window == Window((2, 10, 4), (0, 1), (1, 5))
    assert copy == Window((0, 8))


def test_the_first_parts_take_the_remainder():
    parts = [Window((0, 7), (0, 10)).split_window(Window.DimY, part, 4) for part in range(4)]
    assert parts == [Window((0, 7), span) for span in [(0, 3), (3, 6), (6, 8), (8, 10)]]


@given(st.integers(0, 9), st.integers(0, 40), st.integers(1, 4), st.integers(1, 50))
def test_parts_hold_each_index_once(start, count, step, total):
    window = Window((0, 3), (start, start + count * step, step))
    parts = [window.split_window(Window.DimY, part, total) for part in range(total)]
    assert [index for part in parts for index in range(*part.y)] == list(range(*window.y))
    sizes = [part.num_iterations(Window.DimY) for part in parts]
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] - sizes[-1] <= 1


def test_collapse():
    full = Window((0, 5), (0, 4), (0, 3), (0, 2))
    assert full.collapse(full, Window.DimX) == Window((0, 120))
    assert full.collapse(full, Window.DimY) == Window((0, 5), (0, 24))
    assert full.collapse(full, Window.DimY, Window.DimW) == Window((0, 5), (0, 12), (0, 1), (0, 2))


@pytest.mark.parametrize("dimension", [Window.DimY, Window.DimZ])
@pytest.mark.parametrize("span", [(1, 4), (0, 2), (0, 4, 2)])
def test_collapse_never_changes_the_elements_covered(dimension, span):
    full = Window((0, 5), (0, 4), (0, 4))
    part = full.copy().set(dimension, span)
    collapsed = part.collapse_if_possible(full, Window.DimY)
    assert {y + 4 * z for y in range(*collapsed.y) for z in range(*collapsed.z)} == {
        y + 4 * z for y in range(*part.y) for z in range(*part.z)
    }


def test_collapse_refuses_a_partial_dimension():
    with pytest.raises(ValidationError, match="collapse"):
        Window((0, 5), (1, 4)).collapse(Window((0, 5), (0, 4)), Window.DimX)


def test_broadcast_dimensions_stand_still():
    window, expected = Window((0, 5), (0, 4), (0, 3)), Window((0, 0, 0), (0, 4), (0, 0, 0))
    assert window.broadcast_if_dimension_le_one((4, 1)) == expected
    assert window.broadcast_if_dimension_le_one(TensorInfo((1, 4, 1), np.uint8)) == expected


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: Window((4, 2)).validate(),
        lambda: Window((0, 5, 2)).validate(),
        lambda: Window((0, 4, -1)).validate(),
        lambda: Window((0, 1.5)),
        lambda: Window(4),
        lambda: Window()[-1],
        lambda: Window((0, 4)).split_window(0, 2, 2),
        lambda: Window((0, 4)).split_window(0, 0, 0),
        lambda: Window((0, 4)).split_window("x", 0, 1),
    ],
)
def test_misuse_is_refused(misuse):
    with pytest.raises(ValidationError):
        misuse()


def space_of(*arrays):
    loops = [Loop(n, tuple(a.strides[axis] for a in arrays)) for axis, n in enumerate(arrays[0].shape)]
    return Space.merged(loops[::-1], len(arrays))


def visited(boxes):
    """Each operand's byte offset at every iteration."""
    return sorted(
        tuple(
            start + sum(i * loop.strides[operand] for i, loop in zip(index, box.loops, strict=True))
            for operand, start in enumerate(box.offsets)
        )
        for box in boxes
        for index in itertools.product(*(range(loop.extent) for loop in box.loops))
    )


@pytest.mark.parametrize(
    ("view", "extents"),
    [
        (lambda x: x, [120]),
        (lambda x: x.T, [120]),
        (lambda x: np.flip(x), [120]),
        (lambda x: x[..., :3], [3, 24]),
        (lambda x: x[:, :2], [40, 2]),
        (lambda x: x[:1, :1, :1, :1], [1]),
        (lambda x: x[:, :0], [0]),
    ],
)
def test_contiguous_runs_merge(view, extents):
    x = view(np.empty((2, 3, 4, 5), np.int16))
    assert [loop.extent for loop in space_of(x, x).loops] == extents


@given(st.data())
def test_split_spaces_pair_the_right_elements_once(data):
    shape = data.draw(st.lists(st.integers(0, 4), min_size=1, max_size=4))

    def operand():
        order = data.draw(st.permutations(range(len(shape))))
        steps = [data.draw(st.sampled_from([1, 1, -1, 2])) for _ in shape]
        memory = np.empty([shape[axis] * abs(steps[axis]) for axis in order]).transpose(np.argsort(order))
        return memory[tuple(slice(None, None, step) for step in steps)]

    arrays = operand(), operand()
    space, total = space_of(*arrays), data.draw(st.integers(1, 5))
    dimension = data.draw(st.integers(0, len(space.loops) - 1))
    parts = [space.window.split_window(dimension, part, total) for part in range(total)]
    for part in parts:
        space.check(part)
    expected = sorted(tuple(int(np.dot(i, a.strides)) for a in arrays) for i in np.ndindex(*shape))
    assert visited(space.boxes()) == expected
    assert visited(box for part in parts for box in space.boxes(part)) == expected


@pytest.mark.parametrize("dimension", range(3))
@pytest.mark.parametrize("total", [1, 2, 3, 7])
def test_a_short_last_block_is_not_overrun(dimension, total):
    # Two rows of 10 bytes in blocks of 4; the second operand has a value for each block.
    space = Space.merged([Loop(4, (1, 0), in_block=True), Loop(3, (4, 1), 2), Loop(2, (10, 3))], 2, 0)
    parts = [space.window.split_window(dimension, part, total) for part in range(total)]
    expected = [(10 * row + column, 3 * row + column // 4) for row in range(2) for column in range(10)]
    assert visited(box for part in parts for box in space.boxes(part)) == expected
