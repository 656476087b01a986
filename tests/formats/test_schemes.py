"""Quantizing to schemes, against a reference that takes one block at a time, and against the gguf package."""

import pickle

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastk as fk
from fastk.quantization.schemes.named import SCHEMES
from tests import processes
from tests.layouts import LAYOUTS, assert_same, place
from tests.reference import schemes as reference
from tests.reference.schemes import decibels, weights

E8M0, E4M3, BF16 = ml_dtypes.float8_e8m0fnu, ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
LARGEST = np.finfo(np.float32).max


def some_quick(cases, *quick):
    """Each scheme takes a tenth of a second to compile, so the others wait for the full suite."""
    return [pytest.param(each, id=str(each), marks=() if str(each) in quick else pytest.mark.full) for each in cases]


GGUF = [name for name, scheme in SCHEMES.items() if scheme.is_interleaved]
OWN = [
    fk.Scheme("uint3", 20, np.float16, zero_point=True, name="uint3 with zero points"),
    fk.Scheme("int8", 64, BF16, zero_point=True),
    fk.Scheme("int2", 7),
    fk.Scheme("uint2", 1, rule="up"),
    fk.Scheme("uint4", 48, BF16, rule="up"),
    fk.Scheme("int5", 3, np.float16),
    fk.Scheme("uint6", "row", np.float16, zero_point=True),
    fk.Scheme("int7", 300),
    fk.Scheme("int4", "tensor"),
    fk.Scheme("int4", (4, 24), BF16, zero_point=True),
    fk.Scheme("int4", 32, E8M0),
    fk.Scheme("int4", 16, E4M3, tensor_scale="multiplies"),
    fk.Scheme(E4M3, (4, 128), E8M0, rule="up"),
    fk.Scheme(ml_dtypes.float8_e4m3fnuz, 16),
    fk.get_scheme("nvfp4").replace(tensor_scale="divides"),
    fk.Scheme(fk.posit(6, 1), 32, np.float16, name="posits"),
    fk.Scheme(fk.posit(11), 8),
    fk.Scheme([-1, -0.125, 0.25, 1, 3], 40),
]


@pytest.mark.parametrize(
    "scheme",
    some_quick(
        [*[name for name in SCHEMES if name not in GGUF], *OWN],
        *("int8", "fp8_block", "int4", "mxfp4", "mxfp6_e2m3", "mxfp8", "mxint8", "nvfp4", "nf4"),
        "uint3 with zero points",
    ),
)
def test_against_the_reference(rng, scheme):
    x = weights(rng, (2, 9, 333), BF16 if scheme == "int4" else np.float32)
    t, (scales, values) = fk.quantize(x, scheme), reference.quantized(x, scheme)
    assert_same(t.packed.scale, scales)
    assert np.array_equal(fk.dequantize(t), values)
    assert_same(t.packed.codes, reference.packed(t.data, t.scheme.bits))
    assert (t.shape, t.dtype, t.scheme) == (x.shape, t.data.dtype, fk.get_scheme(scheme))


def test_rows_that_are_shorter_than_a_block(rng):
    x = weights(rng, (9, 96))
    assert np.array_equal(fk.quantize(x, "int4"), reference.quantized(x, "int4")[1])


@pytest.mark.full
@settings(max_examples=40)
@given(
    st.sampled_from([f"{sign}int{bits}" for sign in ("", "u") for bits in range(2, 9)]),
    st.integers(1, 300) | st.tuples(st.integers(1, 5), st.integers(1, 70)),
    st.sampled_from([np.float32, np.float16, BF16]),
    st.booleans(),
    st.tuples(st.integers(1, 7), st.integers(1, 400)),
)
def test_any_integer_scheme(code_type, block, scale_type, zero_point, shape):
    x, scheme = weights(np.random.default_rng(0), shape), fk.Scheme(code_type, block, scale_type, zero_point=zero_point)
    assert np.array_equal(fk.quantize(x, scheme), reference.quantized(x, scheme)[1])


def ggml_type(name):
    return gguf.GGMLQuantizationType[name.removeprefix("gguf_").upper()]


@pytest.mark.parametrize("name", some_quick(GGUF, "q8_0", "q4_0", "q4_k"))
def test_gguf_blocks(rng, name):
    x, size = weights(rng, (37, 512)), gguf.GGML_QUANT_SIZES[ggml_type(name)][1]
    t = fk.quantize(x, name)
    assert np.array_equal(t, gguf.dequantize(t.packed.codes, ggml_type(name)))
    if name == "gguf_mxfp4":
        assert np.array_equal(t, fk.quantize(x, "mxfp4"))
    elif name.endswith("_k") or name.startswith("iq"):
        assert decibels(x, t) > 6 * t.scheme.bits - 3
    else:
        assert_same(t.packed.codes, gguf.quantize(x + 0, ggml_type(name)))
    noise = rng.integers(0, 256, (*x.shape[:1], 512 // t.scheme.block_extents[0] * size), np.uint8)
    noise[:, ::size] %= 255  # As a scale of E8M0 that byte is NaN, though not for ggml.
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(noise, ggml_type(name))
    is_usual = abs(expected) < 1e37
    assert np.array_equal(np.asarray(fk.QTensor.from_packed(name, x.shape, noise))[is_usual], expected[is_usual])


def padded(values, length=32):
    return np.float32([*values, *[0] * (length - len(values))])


@pytest.mark.parametrize(
    ("scheme", "values", "byte", "expected"),
    [
        ("mxfp8", [1900, 3], 129, [1792, 3]),
        (fk.get_scheme("mxfp8").replace(rule="up"), [1900, 3], 130, [1920, 3]),
        ("mxfp8_e5m2", [np.nextafter(np.float32(64), 0), 1], 117, [56, 1]),
        ("mxfp4", [2.0**-126], 0, [2.0**-126]),
    ],
)
def test_reported_mx_scales(scheme, values, byte, expected):
    t = fk.quantize(padded(values), scheme)
    assert t.packed.scale.view(np.uint8) == byte
    assert_same(fk.dequantize(t), padded(expected))


def test_reported_layouts():
    assert fk.quantize(np.float32([1, -2, 3]), fk.Scheme("int4", 4, peak=3)).packed.codes.tolist() == [0xE1, 0x03]
    subnormal = fk.QTensor.from_packed("nvfp4", 1, np.uint8([6]), np.uint8([3]), tensor_scale=1)
    assert float(subnormal) == 12 * 2**-9
    negative = fk.QTensor.from_packed(fk.Scheme("int4", 2), 4, np.uint8([0x28, 0x48]), np.float32([-0.5, 0.25]))
    assert np.asarray(negative).tolist() == [4, -1, -2, 1]
    t = fk.quantize(padded([4, -2, 1]), "q4_0")
    assert (t.packed.codes[:2].view(np.float16).item(), t.data[:3].tolist()) == (-0.5, [0, 12, 6])


@pytest.mark.parametrize("method", ["minmax", pytest.param("mse", marks=pytest.mark.full)])
@pytest.mark.parametrize("scheme", some_quick([*SCHEMES, *OWN], "int8", "mxfp4", "nvfp4", "q8_0", "q4_0"))
def test_extreme_blocks(rng, scheme, method):
    shape = rng.uniform(-1, 1, (4, 512))
    assert not np.asarray(fk.quantize(np.zeros((4, 512), np.float32), scheme, method=method)).any()
    for size in 2.0**-149, 1e-39, 1e-30, 1e-7, 1e7, 1e20, LARGEST:
        x = np.float32(shape / abs(shape).max() * size)
        y = fk.dequantize(fk.quantize(x, scheme, method=method)).astype(float)
        assert np.isfinite(y).all()
        assert abs(y - x).sum() <= max(
            abs(x.astype(float)).sum(), x.size * 2.0**-22
        )  # Or a few of float16's last places.
    for odd in np.nan, np.inf, -np.inf:
        x = np.float32(shape)
        x[2, 300] = odd
        if fk.get_scheme(scheme).scale_type is fk.DataType.F8_E8M0FNU and scheme != "gguf_mxfp4":
            t = fk.quantize(x, scheme, method=method)
            assert np.isnan(t)[2, 300] and np.isnan(t).sum() == np.prod(t.scheme.block_extents)
        else:
            with pytest.raises(fk.ValidationError, match="NaN or infinity"):
                fk.quantize(x, scheme, method=method)


@pytest.mark.parametrize("method", ["minmax", pytest.param("mse", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("scheme", "values", "expected"),
    [
        (fk.Scheme("int8", 32, "float16"), [1e16, 1e6], [127 * 65504, 15 * 65504]),
        ("q8_0", [1e16, 1e6], [127 * 65504, 15 * 65504]),
        ("q4_0", [1e30, -2e5], [8 * 65504, -3 * 65504]),
        pytest.param("q4_1", [1e30, 2e5], [15 * 65504, 3 * 65504], marks=pytest.mark.full),
        pytest.param(fk.Scheme("int8", "row", E4M3), [-1e30, 900], [-128 * 448, 2 * 448], marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_saturated_scale_keeps_the_other_values(scheme, values, expected, method):
    assert np.array_equal(fk.quantize(padded(values), scheme, method=method), padded(expected))


@pytest.mark.parametrize("method", ["minmax", "mse"])
def test_a_small_tensor_scale_saturates_at_the_largest_value(method):
    t = fk.quantize(np.full(16, 3e7, np.float32), "nvfp4", tensor_scale=2**-10, method=method)
    assert np.asarray(t).tolist() == [2.625] * 16


@pytest.mark.parametrize("scheme", some_quick(["mxfp4", "int8", "q4_0", "fp8_block", OWN[0]], "mxfp4"))
def test_layouts_types_and_threads(rng, threads, scheme):
    x = weights(rng, (3, 70, 1312), np.float16)
    expected = fk.quantize(x.astype(np.float32), scheme).packed
    threads(2)
    others = x.astype(np.float64), x.astype(np.float64).tolist()
    for given_x in *[place(x, layout) for layout in LAYOUTS], *others:
        for part, wanted in zip(fk.quantize(given_x, scheme).packed, expected, strict=True):
            assert part is wanted is None or part.tobytes() == wanted.tobytes()
    assert np.isfinite(fk.quantize(np.full((1, 32), 1e300), scheme)).all()


def test_slabs_of_wide_ragged_rows_keep_their_random_bits(rng):
    x = weights(rng, (70, 5003))
    dense, turned = (fk.quantize(each, "mxfp4", rounding="stochastic", seed=1) for each in (x, np.asfortranarray(x)))
    assert_same(turned.packed.codes, dense.packed.codes)


@pytest.mark.parametrize("scheme", ["q4_0", "int8"])
def test_float64_beyond_float32_saturates_and_its_infinity_is_refused(rng, scheme):
    x = rng.standard_normal((2, 64))
    x[0, 3], x[1, 40] = 1e300, -1e39
    expected = fk.quantize(np.float32(x.clip(-LARGEST, LARGEST)), scheme)
    assert_same(np.asarray(fk.quantize(x, scheme)), np.asarray(expected))
    for x[0, 3] in np.inf, -np.inf, np.nan:
        with pytest.raises(fk.ValidationError, match="NaN or infinity"):
            fk.quantize(x, scheme)


@pytest.mark.parametrize("scheme", ["int8", "int4", "nvfp4", "q4_0"])
@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0,)])
def test_empty_tensors(scheme, shape):
    t = fk.quantize(np.zeros(shape, np.float32), scheme)
    assert fk.dequantize(t).shape == t.data.shape == shape


def test_a_given_tensor_scale_lets_slabs_agree(rng):
    x = weights(rng, (8, 64))
    whole = fk.quantize(x, "nvfp4")
    assert_same(
        fk.dequantize(fk.quantize(x[5:], "nvfp4", tensor_scale=whole.packed.tensor_scale)), np.asarray(whole[5:])
    )


@pytest.mark.parametrize("scheme", ["nvfp4", "q8_0"])
def test_out(rng, scheme):
    x = weights(rng, (8, 64))
    out = fk.quantize(np.ones_like(x), scheme)
    assert fk.quantize(x, out=out) is out
    before = np.asarray(out)
    assert_same(before, np.asarray(fk.quantize(x, scheme)))
    for bad in np.where(x == x[-1, -1], np.nan, 1), x[1:]:
        with pytest.raises(fk.ValidationError):
            fk.quantize(bad, scheme, out=out)
    assert_same(np.asarray(out), before)


def test_a_view_as_out_leaves_the_other_rows_alone(rng):
    x = weights(rng, (8, 64))
    for scheme in "nvfp4", "int8":
        t = fk.quantize(x, scheme)
        before = np.asarray(t)
        fk.quantize(x[5:] / 2, out=t[5:])
        assert_same(np.asarray(t[:5]), before[:5])
        assert decibels(x[5:] / 2, t[5:]) > 10
    t = fk.quantize(np.ones_like(x), "nvfp4")
    with pytest.raises(fk.ValidationError, match="holds at most 1;"):
        fk.quantize(np.full((2, 64), 100, np.float32), out=t[:2])
    assert (np.asarray(fk.quantize(np.ones((2, 64), np.float32), out=t[:2])) == np.asarray(t[2:4])).all()
    for scheme, key in (
        ("int8", np.s_[:, :32]),
        ("fp8_block", np.s_[:5]),
        ("fp8_block", np.s_[3:]),
        ("int4", np.s_[:, :32]),
    ):
        with pytest.raises(fk.ValidationError, match="shares"):
            fk.quantize(x[key], out=fk.quantize(x, scheme)[key])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fk.quantize(x, "mxfp5"), "unknown"),
        (lambda x: fk.quantize(x[:, :40], "q4_0"), "multiple of 32"),
        (lambda x: fk.quantize(x[0], "fp8_block"), "too few axes"),
        (lambda x: fk.quantize(1.0, "int8"), "too few axes"),
        (lambda x: fk.quantize(x, "int4", np.int8), "dtype"),
        (lambda x: fk.quantize(x, "int4", convention="torch"), "convention"),
        (lambda x: fk.quantize(x, "int4", method="best"), "method"),
        (lambda x: fk.quantize(x, "int4", tensor_scale=2), "has none"),
        (lambda x: fk.quantize(x, "nvfp4", tensor_scale=0), "positive"),
        (lambda x: fk.quantize(x, "int4", seed=1), "stochastic"),
        (lambda x: fk.quantize(x, "nf4", rounding="floor"), "listed values"),
        (lambda x: fk.quantize(x * 1j, "int4"), "complex"),
        (lambda x: fk.quantize(x, "int4", out=x), "out is a ndarray"),
        (lambda x: fk.quantize(x, fk.QuantizationInfo(1), method="mse"), "only a scheme"),
        (lambda x: fk.fuse(lambda y: fk.quantize(y, "int4"))(x), "outside fused"),
        (lambda x: fk.quantize(x, fk.QuantizationInfo(1), importance=x), "only a scheme"),
        (lambda x: fk.quantize(x, "int4", importance=x[:, :2]), "does not broadcast"),
        (lambda x: fk.quantize(x, "int4", importance=-x), "not negative"),
        (lambda x: fk.quantize(x, "int4", importance=x * np.nan), "finite"),
        (lambda x: fk.calibrate(x, "int3"), r"only a scheme packs them.*Scheme\('int3'"),
        (lambda x: fk.Scheme("int9", 32), "code_type"),
        (lambda x: fk.Scheme([1, 0], 32), "ascending"),
        (lambda x: fk.Scheme("int4", 0), "block_shape"),
        (lambda x: fk.Scheme("int4", 32, np.int8), "scale_type"),
        (lambda x: fk.Scheme("int4", 32, rule="mx"), "rule"),
        (lambda x: fk.Scheme(E4M3, 32, zero_point=True), "integer codes"),
        (lambda x: fk.Scheme("int4", 32, peak=-1), "peak"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(fk.ValidationError, match=message):
        call(np.ones((2, 64), np.float32))


def test_a_scheme_is_its_fields():
    assert fk.Scheme(ml_dtypes.float4_e2m1fn, 32, E8M0) == fk.get_scheme("MXFP4") != fk.get_scheme("gguf_mxfp4")
    twins = fk.get_scheme("mxfp4").replace(), fk.get_scheme("mxfp4")
    assert [fk.quantize(np.ones(32, np.float32), each).scheme.name for each in twins] == [None, "mxfp4"]
    for scheme in *SCHEMES.values(), *OWN:
        for copy in pickle.loads(pickle.dumps(scheme)), eval(repr(scheme), vars(fk)):
            assert (copy, hash(copy), copy.name) == (scheme, hash(scheme), scheme.name)


@pytest.mark.parametrize("rounding", ["floor", "to_zero"])
@pytest.mark.parametrize("scheme", some_quick(["int4", "mxfp4", "q8_0"], "mxfp4"))
def test_directed_rounding(rng, scheme, rounding):
    x = np.float32(rng.uniform(-1, 1, (4, 128)))
    x[:, ::32] = 1.5  # So that nothing saturates downward.
    y = np.asarray(fk.quantize(x, scheme, rounding=rounding))
    assert (y <= x if rounding == "floor" else abs(y) <= abs(x)).all()
    assert abs(y - x)[:, 1:32].max() < 0.26


@pytest.mark.full
def test_a_small_stack():
    code = """if 1:
        import threading, numpy as np, fastk as fk
        from fastk.quantization.schemes.named import SCHEMES
        threading.stack_size(128 << 10)
        x = np.ones((64, 512), np.float32)
        work = lambda: print(all(np.asarray(fk.quantize(x, name, method="mse")).all() for name in SCHEMES))
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    """
    assert processes.python("-c", code).strip() == "True"
