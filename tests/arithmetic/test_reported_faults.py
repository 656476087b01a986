"""Faults that have been reported against other libraries, at every length, in place and strided."""

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from tests.layouts import assert_padding_untouched, assert_same, blank, guarded, place

Info, T, F8 = fk.QuantizationInfo, 1 + 2.0**-12, ml_dtypes.float8_e4m3fn
u8, s8, u16, s16, s32, f32, c64 = np.uint8, np.int8, np.uint16, np.int16, np.int32, np.float32, np.complex64


def codes(function, q, *source_parameters):
    """`function` on codes, to codes."""
    return lambda *x, out: function(
        *map(fk.QTensor, x, source_parameters), *x[len(source_parameters) :], out=fk.QTensor(out, q)
    )


def with_options(function, *arguments, **options):
    return lambda *x, out: function(*x, *arguments, **options, out=out)


SQUARES, WIDE = ([u16([50000, 47000, 255, 256, 0])] * 2, [s32([70000, -70000, 4097]), s32([40000, 40000, 4097])])
ODD = [u8([1, 3, 5, 7, 9]), u8([3] * 5)]
CASES = {
    "tail saturates": (fk.mul, SQUARES, u16([65535, 65535, 65025, 65535, 0])),
    "tail wraps": (with_options(fk.mul, overflow="wrap"), SQUARES, u16([63744, 43584, 65025, 0, 0])),
    "int32 overflow": (fk.mul, WIDE, s32([2147483647, -2147483648, 16785409])),
    "int32 halved": (with_options(fk.mul, scale=0.5), WIDE, s32([1400000000, -1400000000, 8392704])),
    "ties to even": (with_options(fk.mul, scale=0.5), ODD, u8([2, 4, 8, 10, 14])),
    "ties up": (with_options(fk.mul, scale=0.5, rounding="to_nearest_up"), ODD, u8([2, 5, 8, 11, 14])),
    "ties to zero": (with_options(fk.mul, scale=0.5, rounding="to_zero"), ODD, u8([1, 4, 7, 10, 13])),
    "negative product": (with_options(fk.mul, scale=1 / 255), [s16([-255]), s16([1])], s16([-1])),
    "large ratio": (
        codes(fk.mul, Info(0.125, 100), Info(0.5, 128), Info(0.5, 10)),
        [u8([130, 125, 200]), u8([13] * 3)],
        u8([112, 82, 255]),
    ),
    "unfused complex": (fk.mul, [c64([T + T * 1j])] * 2, c64([2j * f32(T * T)])),
    "equal bounds": (with_options(fk.clamp, 200, 200), [u8([0, 77, 255])], u8([200] * 3)),
    "NaN in clamp": (with_options(fk.clamp, -1, 2), [f32([np.nan, -4, 9])], f32([np.nan, -1, 2])),
    "clamp before cast": (
        codes(fk.quantize, Info(0.25, 7)),
        [f32([np.inf, -np.inf, 5e9, -5e9, 1])],
        u8([255, 0, 255, 0, 11]),
    ),
    "true division": (codes(fk.quantize, Info(15)), [f32([37.5])], u8([2])),
    "zero point last": (codes(fk.quantize, Info(1, 3)), [f32([0.5, 1.5])], u8([3, 5])),
    "wide difference": (
        lambda x, out: fk.dequantize(fk.QTensor(x, Info(0.5, -100)), out=out),
        [s8([120, -128])],
        f32([110, -14]),
    ),
    "one rounding": (fk.cast, [np.array([2 + 2**-7 + 2**-30])], u16([0x4001]).view(ml_dtypes.bfloat16)),
    "float8 saturates": (fk.cast, [f32([440, 460, 470, -9000])], u8([0x7E, 0x7E, 0x7E, 0xFE]).view(F8)),
    "float8 overflows": (
        with_options(fk.cast, saturate=False),
        [f32([440, 460, 470, -9000])],
        u8([0x7E, 0x7E, 0x7F, 0xFF]).view(F8),
    ),
    "posit extremes": (
        lambda x, out: fk.cast(x, out=fk.CustomTensor(out, fk.posit(8))),
        [np.array([5e8, 1e-12, 2**22, 1.25 * 2**22])],
        u8([0x7F, 0x01, 0x7E, 0x7F]),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("layout", ["dense", "step2"])
@pytest.mark.sampled(14)
def test_at_every_length(name, layout):
    function, sources, results = CASES[name]
    for length in range(1, 131):
        operands, expected = ([place(np.resize(x, length), layout) for x in sources], np.resize(results, length))
        for out in [place(np.zeros_like(expected), layout), *operands[: operands[0].dtype == expected.dtype]]:
            function(*operands, out=out)
            assert_same(out, expected, f"at length {length}")
            assert_padding_untouched(out)


def test_the_shape_comes_from_both_operands():
    assert_same(fk.mul([[1, 2, 3]], [[2], [5]]), np.array([[2, 4, 6], [5, 10, 15]]))
    assert fk.mul(np.ones(3), np.ones((1, 1, 3))).shape == (1, 1, 3)
    assert_same(fk.mul(c64([1 + 2j] * 2), c64([3 + 4j])), c64([-5 + 10j] * 2))


def test_overlapping_output():
    x = s16([2, 3, 4, 5])
    fk.mul(x[:-1], x[:-1], out=x[1:])
    assert_same(x, s16([2, 4, 9, 16]))


def test_rows_that_end_at_a_protected_page():
    rows = blank((2, 8), u8)[:, :5]
    rows[...] = np.arange(10).reshape(2, 5)
    rows = guarded(rows, "end")
    assert_same(fk.clamp(rows, 2, 7, out=rows), u8([[2, 2, 2, 3, 4], [5, 6, 7, 7, 7]]))
    assert_padding_untouched(rows)


def test_each_channel_has_its_scale():
    assert_same(fk.dequantize(fk.QTensor(s8([4, 4, 4]), Info([0.5, 1, 2], axis=0))), f32([2, 4, 8]))
    t = fk.QTensor(s8([[100, 90], [3, -1]]), Info([0.01, 2], axis=0))
    assert_same(fk.max(t), np.array(6, f32))
    assert fk.argmax(t) == 2


def test_the_first_of_equals_wins():
    for repeats in range(1, 28):
        x = np.tile(u8([4, 9, 9, 1, 1]), repeats)
        assert (fk.argmax(x), fk.argmin(x)) == (1, 3)
    assert fk.sort(x[:5], descending=True)[1].tolist() == [1, 2, 0, 3, 4]


@pytest.mark.full
def test_more_elements_than_32_bits_count():
    size = 2**31 + 5
    result = fk.quantize(np.broadcast_to(f32(1.5), size), Info(0.5)).data
    assert result.min() == result.max() == 3
    result[-2] = 9
    assert fk.argmax(result) == size - 2
    assert fk.add(result, result, out=result)[-3:].tolist() == [6, 18, 6] and result.min() == 6
