"""`histogram` against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastk as fk
from tests import samples
from tests.layouts import LAYOUTS, assert_same, place


def near_edges(bins, range, dtype):
    edges = np.linspace(*range, bins + 1).astype(dtype)
    return np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf), samples.edges(dtype)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@settings(max_examples=150)
@given(
    st.integers(1, 3000), st.floats(-1e4, 1e4), st.floats(1e-3, 1e5), st.sampled_from([float, np.float32, np.float64])
)
def test_values_at_the_edges(dtype, bins, low, width, number):
    range = number(low), number(low + width)
    x = near_edges(bins, range, dtype)
    try:
        expected = np.histogram(x, bins, range)[0]
    except (ValueError, IndexError):
        expected = np.histogram(x.astype(np.float64), bins, tuple(map(float, range)))[0]
    assert_same(fk.histogram(x, bins, range), expected)


def test_edges_that_the_type_cannot_hold():
    for dtype, end in (np.float16, 40000), (np.float32, 3e38), (np.float64, 1.5e308):
        assert fk.histogram(dtype([-end, -1, 1, end]), 4, (-end, end)).tolist() == [1, 1, 1, 1]
    assert fk.histogram(np.float16([1, 60000, np.inf]), 2, (0, 70000)).tolist() == [1, 1]
    x = np.linspace(-1, 5, 9999).astype(np.float16)
    assert_same(fk.histogram(x, 3000, (0, 4)), np.histogram(x.astype(np.float32), 3000, (0, 4))[0])
    with pytest.raises(fk.ValidationError, match="use fewer"):
        fk.histogram([1.0], 99, (1, 1 + 1e-15))


@pytest.mark.parametrize(
    "dtype", ["uint8", "int16", "int32", "uint64", pytest.param("float16", marks=pytest.mark.full)]
)
def test_other_types(rng, dtype):
    x = samples.values(rng, dtype, 5000)
    for bins, range in (256, (0, 256)), (7, (-3, 100.5)), (3, (2, 2)):
        assert_same(fk.histogram(x, bins, range), np.histogram(x, bins, range)[0])


@pytest.mark.parametrize(
    "dtype",
    ["uint8", "int8", "int16", "uint16", "float16", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4],
)
@pytest.mark.sampled(2)
def test_every_code_in_short_and_long_arrays(dtype):
    """Long arrays are counted by code, and short ones by value."""
    dtype = np.dtype(dtype)
    x = np.arange(16 if dtype == ml_dtypes.int4 else 1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        values = x if dtype.type.__module__ == "numpy" else x.astype(np.int8 if dtype == ml_dtypes.int4 else np.float32)
        repeats = (1 << 19) // x.size
        for number in float, np.float32, np.float64:
            for bins, low, high in (256, 0, 256), (7, -3, 100.5), (30, -0.1, 2.9), (3, 2, 2):
                range = number(low), number(high)
                expected = np.histogram(values, bins, range)[0]
                assert_same(fk.histogram(x, bins, range), expected)
                assert_same(fk.histogram(np.tile(x, repeats), bins, range), expected * repeats)


def test_quantized_values_are_float32_beside_float64_ends():
    t = fk.QTensor(np.uint8([[3], [3]]), fk.QuantizationInfo([0.1, 0.7], axis=0))
    range = tuple(np.asarray(t, np.float64)[:, 0])
    assert fk.histogram(t, 2, range).tolist() == [1, 1]


def test_a_range_beyond_float64_is_refused():
    with pytest.raises(fk.ValidationError, match="finite"):
        fk.histogram([1.0], 2, (0, 10**400))


def test_statistics_do_not_fuse():
    for body in lambda x: fk.histogram(x, 2, (0, 1)), fk.calibrate, fk.Observer().update:
        with pytest.raises(fk.ValidationError, match="does not fuse"):
            fk.fuse(body)(np.ones(3))


def test_coded_tensors_count_the_values_that_users_see(rng):
    x = rng.standard_normal((30, 70), np.float32)
    tensors = [fk.quantize(x, fk.calibrate(x, axis=axis)) for axis in (None, 0)] + [fk.cast(x, fk.posit(16))]
    for t in *tensors, x.astype(ml_dtypes.bfloat16).astype(np.float32):
        assert_same(fk.histogram(t, 20, (-2, 2)), np.histogram(np.asarray(t), 20, (-2, 2))[0])
    assert_same(fk.histogram(x.astype(ml_dtypes.bfloat16), 20, (-2, 2)), fk.histogram(t, 20, (-2, 2)))
    assert fk.histogram(x > 0, 2, (0, 1))[1] == (x > 0).sum()


@pytest.mark.parametrize("shape", [(7, 33), (301, 3, 201)])
def test_layouts_threads_and_chunks(rng, threads, shape):
    threads(2)
    x = rng.standard_normal(shape, np.float32)
    expected = np.histogram(x, 50, (-2, 3))[0]
    for layout in LAYOUTS:
        assert_same(fk.histogram(place(x, layout), 50, (-2, 3)), expected, layout)
    assert_same(fk.histogram(pytest.importorskip("dask.array").from_array(x, 100), 50, (-2, 3)).compute(), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("other", [np.float32, np.float64])
@pytest.mark.parametrize("end", [0.1, 0.7])
def test_one_end_is_a_numpy_float(dtype, other, end):
    x = np.array([0.05, end, np.float32(end), 0.9], dtype)
    limits = other(0), end
    assert fk.histogram(x, 2, limits).tolist() == np.histogram(x, 2, limits)[0].tolist()
    assert fk.histogram(x, 2, (end, other(1))).sum() == (x >= end).sum()  # NumPy itself raises for some of these.


def test_few_elements():
    assert fk.histogram([], 2, (0, 1)).tolist() == [0, 0] and fk.histogram(1.0, 2, (0, 1)).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, (0, 1)), "bins is 0"),
        ((1 << 40, (0, 1)), "bins is"),
        ((2, (1, 0)), "low <= high"),
        ((2, (0, np.inf)), "finite"),
        ((2, None), "range is None"),
        (([0, 1], (0, 1)), "use an integer"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(fk.ValidationError, match=message):
        fk.histogram([0.5], *arguments)
