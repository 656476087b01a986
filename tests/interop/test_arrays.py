"""Labelled, masked and DLPack arrays."""

from collections import deque

import numpy as np
import pytest

import fastk as fk
from tests.layouts import assert_same
from tests.ops.test_custom_ops import affine

X = np.arange(9.0).reshape(3, 3)
MASKED = np.ma.masked_array([1, 2], [False, True])
SUMS = [fk.add, fk.fuse(lambda a, b: a + b), lambda a, b: fk.fuse(lambda a: a + b)(a), lambda a, b: affine(a, 1, b)]


@pytest.mark.parametrize("add", SUMS)
def test_xarray(add):
    xr = pytest.importorskip("xarray")
    x = xr.DataArray(X, dims=("y", "x"), coords={"x": [1, 2, 3]})
    for other in x, x[0], X:
        assert_same(add(x, other), (x + other).values)
    for other in x.T, x[:, 0], x[:, ::-1], x.variable.T, [x[0], x[0, ::-1], x[0]]:
        with pytest.raises(fk.ValidationError, match="labels"):
            add(x, other)
    with pytest.raises(fk.ValidationError, match="labels"):
        fk.abs(x, out=x.copy().T)


@pytest.mark.parametrize("add", SUMS)
def test_pandas(add):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X, list("abc"), list("xyz"))
    for other in frame, frame.loc["a"], X:
        assert_same(add(frame, other), (frame + other).to_numpy())
    for other in frame.T, frame[::-1], frame["x"]:
        with pytest.raises(fk.ValidationError, match="labels"):
            add(frame, other)
    missing = pd.Series([1, None, 3], dtype="Int64")
    for other in missing, missing.array, missing.to_frame():
        with pytest.raises(fk.ValidationError, match="mask"):
            add(X, other)


@pytest.mark.parametrize("value", [[MASKED], ([[1, 2]], [MASKED]), [1, np.ma.masked], deque([MASKED])])
def test_a_nested_mask_is_refused(value):
    for function in fk.abs, fk.max, fk.calibrate, lambda x: fk.add(X[0, :2], x):
        with pytest.raises(fk.ValidationError, match="mask"):
            function(value)


class FirstProtocol:
    """What every DLPack object is to NumPy 2.0: one that cannot say whether it is writable."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def test_an_out_of_the_first_dlpack_protocol():
    out = FirstProtocol(np.zeros((3, 6))[::-1, ::2])
    assert fk.add(X, 1, out=out) is out
    out.array.flags.writeable = False
    with pytest.raises(fk.ValidationError):
        fk.add(X, 2, out=out)
    assert_same(out.array, X + 1)
