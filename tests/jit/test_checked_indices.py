"""Numba bodies lose their index checks only where those cannot fail."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastk as fk
from fastk.jit.numba import index_ranges
from fastk.jit.numba.checked import CheckedFunction
from fastk.jit.numba.index_ranges import Range
from tests.layouts import assert_same

TABLE = np.arange(16, dtype=np.uint8)[::-1].copy()


def nibbles(x, shift, out):
    for at in range(len(out)):
        out[at] = TABLE[x[2 * at + shift] & 15] | x[2 * at + 1] << 4 & 255


def bits(x, shift, out):
    for at, byte in enumerate(out):
        for bit in range(7, shift - 1, -1):
            out[at] = byte = byte ^ x[8 * at + bit] & 1


def flipped(x, shift, out):
    rows, columns = x.shape
    for row in range(rows):
        line = out[row]
        for column in range(columns):
            line[column + shift] = x[-1 - row, column] ^ x.flat[row]


def counting(x, shift, out):
    at = 0
    for value in x:
        out[at] = x[value >> 6]
        at += 1 + shift


#: The shapes that fit, the checks that then remain, and shapes that do not fit.
BODIES = {
    nibbles: ((64,), (32,), 0, [((63,), (32,)), ((0,), (1,))]),
    bits: ((64,), (8,), 0, [((63,), (8,))]),
    flipped: ((4, 9), (4, 9), 0, [((4, 9), (3, 9)), ((4, 9), (4, 8))]),
    counting: ((64,), (64,), 1, [((64,), (63,))]),
}


@pytest.mark.parametrize("body", BODIES)
def test_checks_go_only_while_they_cannot_fail(rng, body):
    shape, out_shape, remaining, misfits = BODIES[body]
    function, x = CheckedFunction(body, "body"), rng.integers(0, 256, shape, np.uint8)

    def result(x, shift, out):
        function.version_for((x, shift, out))(x, shift, out)
        return out

    body(x.astype(int), 0, expected := np.zeros(out_shape, int))
    assert_same(result(x, 0, np.zeros(out_shape, np.uint8)), expected.astype(np.uint8))
    ((version,),) = function._versions.values()
    assert len(version.indices.statements) - len(version.unchecked) == remaining
    for shapes in misfits:
        with pytest.raises(IndexError):
            result(np.zeros(shapes[0], np.uint8), 0, np.zeros(shapes[1], np.uint8))
    with pytest.raises(IndexError):
        result(x, -100 if body is bits else 2, np.zeros(out_shape, np.uint8))


def test_an_operator_checks_each_new_shape_and_overlap():
    @fk.custom_op("tests::reverse.out(Tensor x, int start, *, Tensor(a!) out) -> Tensor(a!)", elementwise=False)
    def reverse(x, start, out):
        for at in range(x.size):
            out.flat[start + at] = x[-1 - at]

    x = np.arange(5)
    for _ in range(2):
        assert_same(reverse(x, 0), x[::-1])
        assert_same(reverse(x, 0, out=x.copy()), x[::-1])
        assert_same(reverse(y := x.copy(), 0, out=y), x[::-1])
        for start, size in (1, 5), (-1, 5), (0, 4):
            with pytest.raises(IndexError):
                reverse(x, start, out=np.zeros(size, int))


RANGES = st.lists(st.integers(-9, 20), min_size=2, max_size=2).map(lambda ends: Range(*sorted(ends)))
FUNCTIONS = [
    min,
    max,
    *operator.attrgetter(*["add", "sub", "mul", "and_", "or_", "xor", "lshift", "rshift", "floordiv", "mod"])(operator),
]


def members(each):
    return range(each.low, each.high + 1)


@given(RANGES, RANGES)
def test_arithmetic_on_ranges_holds_every_result(a, b):
    for function in FUNCTIONS:
        if found := index_ranges._combined(function, a, b):
            assert all(found.low <= function(x, y) <= found.high for x in members(a) for y in members(b)), function


@given(st.lists(RANGES | st.integers(-9, 20).map(lambda end: Range(end, end)), min_size=1, max_size=3))
def test_a_loops_range_holds_every_index(bounds):
    if found := index_ranges._counted(*bounds):
        for chosen in itertools.product(*map(members, bounds)):
            assert all(found.low <= index <= found.high for index in range(*chosen))
