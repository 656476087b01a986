"""`Window` follows Arm Compute, and the parts of a kernel's window hold every element exactly once."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastk as fk
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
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


def increment(source, dst):
    kernel = fk.CpuAddKernel()
    kernel.configure(fk.TensorInfo.of(source), fk.TensorInfo.of(dst), fk.TensorInfo.of(dst))
    return kernel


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
    assert increment(x, x).window == Window.covering(extents)


@given(st.data())
def test_split_windows_pair_the_right_elements_once(data):
    shape = data.draw(st.lists(st.integers(0, 4), min_size=1, max_size=4))

    def operand():
        order = data.draw(st.permutations(range(len(shape))))
        steps = [data.draw(st.sampled_from([1, 1, -1, 2])) for _ in shape]
        memory = np.zeros([shape[axis] * abs(steps[axis]) for axis in order], np.int16).transpose(np.argsort(order))
        return memory[tuple(slice(None, None, step) for step in steps)]

    source, dst = operand(), operand()
    source[...] = np.arange(1, source.size + 1).reshape(shape)
    kernel, total, dimension = increment(source, dst), data.draw(st.integers(1, 5)), data.draw(st.integers(0, 3))
    for part in range(total):
        kernel.run_op(fk.TensorPack(source, dst, dst=dst), kernel.window.split_window(dimension, part, total))
    assert (dst == source).all()


@pytest.mark.parametrize("dimension", range(2))
@pytest.mark.parametrize("total", [1, 2, 3, 7])
def test_a_short_last_block_is_not_overrun(dimension, total):
    q = fk.QuantizationInfo(np.arange(1, 7).reshape(2, 3), axis=1, block_size=4)
    tensor, memory, kernel = (
        fk.QTensor(np.ones((2, 10), np.int8), q),
        np.zeros((2, 12), np.float32),
        fk.CpuDequantizeKernel(),
    )
    kernel.configure(fk.TensorInfo.of(tensor), fk.TensorInfo.of(memory[:, :10]))
    for part in range(total):
        kernel.run_op(fk.TensorPack(tensor, dst=memory[:, :10]), kernel.window.split_window(dimension, part, total))
    assert memory.tolist() == [[1] * 4 + [2] * 4 + [3] * 2 + [0] * 2, [4] * 4 + [5] * 4 + [6] * 2 + [0] * 2]
