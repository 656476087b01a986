"""A packed tensor is an operand like any other, and stands for its float32 values."""

import copy
import pickle

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from fastk.jit.codegen.engine import compilation_count
from tests.formats.test_schemes import OWN, SCHEMES, some_quick
from tests.layouts import LAYOUTS, assert_same, guarded
from tests.reference import schemes as reference
from tests.reference.schemes import weights

EVERY = [*SCHEMES, *OWN]


def sample(rng, scheme, shape=(6, 512)):
    t = fk.quantize(weights(rng, shape), scheme)
    return t, fk.dequantize(t)


@fk.fuse
def error(t, x):
    return fk.sum((fk.dequantize(t) - x) * (t - x), -1)


CALLS = {
    "add": lambda t, x: t + x,
    "a number": lambda t, x: fk.mul(t, t, scale=0.3),
    "broadcast": lambda t, x: t[2] * x[:, :1, None],
    "codes": lambda t, x: fk.quantize(t, fk.QuantizationInfo(0.1), np.int8).data,
    "comparison": lambda t, x: t > 0.5,
    "narrow": lambda t, x: fk.cast(t, ml_dtypes.bfloat16),
    "dot": lambda t, x: fk.dot(t, x[0]),
    "dot across": lambda t, x: fk.dot(t, x, axis=0),
    "ends": lambda t, x: np.stack(fk.minmax(t, 1)),
    "places": lambda t, x: np.append(fk.argmax(t, 0), fk.argmin(t)),
    "softmax": lambda t, x: fk.softmax(t),
    "channels": lambda t, x: fk.fuse(lambda p: p[..., 1] - p[..., 40])(t),
    "again": lambda t, x: np.asarray(fk.quantize(t, "q4_0")),
    "calibration": lambda t, x: fk.calibrate(t, axis=0).scale,
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("scheme", some_quick(["q4_0", "nvfp4", "q4_k", "fp8_block", "nf4", OWN[0]], "q4_0"))
def test_operations(rng, scheme, call):
    (t, values), x = sample(rng, scheme), rng.standard_normal((6, 512), np.float32)
    assert_same(CALLS[call](t, x), CALLS[call](values, x))


def test_fused_and_beside_ordinary_tensors(rng):
    (t, values), x = sample(rng, "q4_0"), rng.standard_normal((6, 512), np.float32)
    assert_same(error(t, x), fk.sum((values - x) * (values - x), -1))
    other = fk.quantize(x, q := fk.QuantizationInfo(0.05, 128))
    assert_same(t + other, values + np.asarray(other))
    assert_same(fk.add(t, other, dtype=np.uint8, quantization=q).data, fk.quantize(t + other, q).data)
    with pytest.raises(fk.ValidationError, match="out is packed"):
        t += 1


@pytest.mark.parametrize("scheme", some_quick(EVERY, "mxfp6_e2m3"))
def test_any_out_and_no_byte_too_many(rng, scheme):
    for length in 256, 1, 31, 77, 290:
        if length == 256 or not fk.get_scheme(scheme).is_interleaved:
            t, values = sample(rng, scheme, (5, length))
            parts = [None if part is None or not part.ndim else guarded(part, "end") for part in t.packed[:3]]
            parts = [own if part is None else part for part, own in zip(parts, t.packed, strict=False)]
            fenced = fk.QTensor.from_packed(scheme, t.shape, *parts, t.packed.tensor_scale)
            for layout in LAYOUTS.values():
                assert_same(fk.dequantize(fenced, out=layout(t.shape, np.float32)).astype(np.float32), values)
            assert_same(fk.sum(fenced, 1), fk.sum(values, 1))


def test_an_out_that_overlaps_the_codes(rng):
    t, values = sample(rng, "q8_0")
    out = np.zeros(t.shape, np.float32)
    codes = out.view(np.uint8)[:, 700 : 700 + t.packed.codes.shape[1]]
    codes[...] = t.packed.codes
    assert_same(fk.dequantize(fk.QTensor.from_packed("q8_0", t.shape, codes), out=out), values)


KEYS = [np.s_[1:], np.s_[1, 2:], np.s_[:, ::-2], np.s_[[1, 0]], np.s_[None, ..., 256:], np.s_[..., :256], np.s_[:, 4:8]]
KEYS += [
    np.s_[..., 3:70:2],
    np.s_[..., 32:77],
    np.s_[1, 2, 3],
    np.s_[..., 5],
    np.s_[..., None],
    np.s_[:, :0],
    np.s_[..., 9:3],
    np.s_[1, [3, 2]],
    np.s_[[1, 0], :, 3],
    np.s_[[1, 0], [2, 8], [5, 300]],
    np.s_[..., [[1, 40], [7, 500]]],
    np.eye(2, 9, dtype=bool),
    np.arange(2 * 9 * 512).reshape(2, 9, 512) % 77 == 0,
    True,
]


@pytest.mark.parametrize("scheme", some_quick(EVERY, "nvfp4", "fp8_block"))
def test_views(rng, scheme):
    t, values = sample(rng, scheme, (2, 9, 512))
    for key in KEYS:
        assert np.array_equal(fk.dequantize(t[key]), values[key]), key
    for change in (lambda x: x.T, lambda x: x.transpose(1, 0, 2)):
        assert np.array_equal(change(t), change(values))
    for shape in (18, 512), (-1,), (-1, 9):
        assert np.array_equal(t.reshape(shape), values.reshape(shape))
    tokens = np.array([[8, 0, 3], [3, 3, 1]])
    assert t[1][tokens].packed.codes.ndim == 3 and np.array_equal(t[1][tokens], values[1][tokens])
    assert t[:, 3:].scheme is not None and np.shares_memory(t[:, 3:].packed.codes, t.packed.codes)
    for other in pickle.loads(pickle.dumps(t[1])), copy.deepcopy(t[1]), t[1].copy():
        assert other.nbytes == t[1].nbytes and np.array_equal(other, values[1])


def test_wrapping_copies_nothing(rng, tmp_path):
    t, values = sample(rng, "mxfp4")
    for name in "codes", "scale":
        getattr(t.packed, name).tofile(tmp_path / name)
    codes, scale = (np.memmap(tmp_path / name, np.uint8, "r").reshape(6, -1) for name in ("codes", "scale"))
    wrapped = fk.QTensor.from_packed("mxfp4", t.shape, codes, scale)
    assert np.shares_memory(wrapped.packed.codes, codes) and np.shares_memory(wrapped.packed.scale, scale)
    assert_same(np.asarray(wrapped), values)
    assert wrapped.nbytes == 6 * 512 * 17 // 32
    assert_same(np.asarray(fk.QTensor(t.data, t.quantization)), values)
    for bad in (
        (codes[:, 1:], scale),
        (codes, scale.T),
        (codes, None),
        (codes, np.float32(scale)),
        (codes, scale, scale),
    ):
        with pytest.raises(fk.ValidationError):
            fk.QTensor.from_packed("mxfp4", t.shape, *bad)


@pytest.mark.parametrize("scheme", some_quick(EVERY, "nvfp4"))
def test_dask(rng, scheme):
    x = weights(rng, (9, 768 if fk.get_scheme(scheme).is_interleaved else 701))
    t, lazy = (fk.quantize(each, scheme) for each in (x, da.from_array(x, (5, 300))))
    for computed in lazy.compute(), dask.compute(lazy)[0], dask.persist(lazy)[0].compute():
        for part, wanted in zip(computed.packed, t.packed, strict=True):
            assert part is wanted is None or part.tobytes() == wanted.tobytes()
    assert isinstance(fk.dequantize(lazy), da.Array)
    assert_same(np.asarray(lazy[4:]), np.asarray(t[4:]))
    assert_same(lazy.data.compute(), t.data)
    assert_same(fk.dot(lazy, x[0]).compute(), fk.dot(t, x[0]))
    assert_same(fk.add(t, da.from_array(x, 100)).compute(), t + x)


def test_new_lists_and_peaks_are_data(rng):
    x, product = rng.standard_normal((3, 64), np.float32), fk.fuse(lambda gain, a, b: gain * a - b)

    def results(length):
        lists = [fk.Scheme(np.sort(rng.normal(size=length)), 32, peak=rng.uniform(1, 2)) for _ in range(2)]
        a, b = (fk.quantize(x, scheme) for scheme in lists)
        own_a, own_b = (reference.quantized(x, scheme)[1] for scheme in lists)
        assert_same(product(2.0, a, b), 2 * own_a - own_b)
        assert_same(np.asarray(a[:, 1::2]), own_a[:, 1::2])
        assert_same(fk.dot(a, x[0]), fk.dot(own_a, x[0]))
        scheme = fk.Scheme("int4", 32, peak=rng.uniform(5, 9))
        assert np.array_equal(fk.quantize(x, scheme), reference.quantized(x, scheme)[1])

    results(16)
    before = compilation_count()
    for length in 16, 9, 13:
        results(length)
    assert compilation_count() == before
