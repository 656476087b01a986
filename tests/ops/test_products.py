"""Matrices of codes by shared vectors, against exact sums of their values; and `hamming`."""

import itertools
import math
import re

import numpy as np
import pytest

import fastk as fk
from fastk.jit.codegen.target import TARGET, Target
from fastk.jit.loops.dots.loop import Dot
from fastk.runtime import program_layouts
from tests import processes
from tests.layouts import guarded

GGUF = "q4_0", "q4_k", "q6_k", "q8_0", "q5_0", "q4_1", "q5_1", "q5_k", "q3_k", "q2_k", "iq4_nl", "iq4_xs", "gguf_mxfp4"
OTHERS = (
    *("mxfp4", "nvfp4", "int8", "nf4", "fp8", "fp8_block", "mxfp6_e2m3", "mxfp8", "mxint8", "int4"),
    fk.Scheme("uint3", 64, np.float16, zero_point=True),
    fk.Scheme("int2", 16, "bfloat16"),
    fk.Scheme("int8", "tensor", np.float16),
    fk.Scheme("uint8", 32, zero_point=True),
    fk.Scheme([-1, 1], 128, np.float16),
    fk.Scheme("int5", 24, np.float16),
)
HALF_SCALED = fk.Scheme("int8", 32, np.float16)


def values(x):
    """As float64s, which hold each exactly."""
    if not isinstance(x, fk.QTensor) or getattr(x, "scheme", None) or x.quantization.block_size:
        return np.asarray(x).astype(np.float64)
    q = x.quantization
    shape = (-1, *[1] * (x.ndim - 1)) if q.axis is not None else ()
    return (x.data - np.reshape(q.zero_point, shape).astype(np.float64)) * np.float32(q.scale).reshape(shape)


def exact_dot(a, b):
    """Each factor is split so that the products are exact. Rounding to odd first avoids rounding twice."""

    def rounded(terms):
        if not np.isfinite(terms).all():
            return terms.sum()
        total = math.fsum(terms)
        rest = math.fsum([*terms, -total])
        return np.nextafter(total, rest * np.inf) if rest and not np.float64(total).view(np.int64) & 1 else total

    def halves(x):
        high = (x.view(np.int64) & -1 << 27).view(np.float64)
        return high, np.where(np.isfinite(x), x - high, 0)

    with np.errstate(all="ignore"):
        (a, a_low), (b, b_low) = halves(values(a)), halves(values(b))
        lows = [np.nan_to_num(x * y, nan=0) for x, y in ((a, b_low), (a_low, b), (a_low, b_low))]
        return np.apply_along_axis(rounded, -1, np.concatenate([a * b, *lows], -1)).astype(np.float32) + 0


def check(a, b):
    np.testing.assert_array_equal(fk.dot(a, b), exact_dot(a, b), strict=True)


def awkward(rng, shape):
    """Rows of ordinary weights, zeros, a constant, few distinct values, and sizes far apart."""
    x = rng.standard_normal(shape, np.float32)
    rows = x.reshape(-1, shape[-1])
    rows[1::7], rows[2::7], rows[3::7] = 0, -1.5, np.rint(rows[3::7] * 2)
    rows[4::7] *= np.float32(2.0) ** rng.integers(-20, 8, shape[-1])
    rows[5::7] -= 300
    return x


@pytest.mark.sampled(2)
@pytest.mark.parametrize("scheme", [*GGUF, *OTHERS], ids=str)
def test_schemes_by_floats_and_by_codes(rng, scheme):
    width = 512 if scheme in GGUF else 275
    w, x = fk.quantize(awkward(rng, (21, width)), scheme), awkward(rng, (35, 1, width))
    check(w, x)
    check(w, fk.quantize(x[0, 0], "q8_0" if scheme in GGUF else HALF_SCALED))


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["q4_0", "nvfp4", "nf4"])
def test_other_vectors_and_layouts(rng, scheme):
    w, x = fk.quantize(awkward(rng, (3, 19, 512)), scheme), awkward(rng, (7, 1024))
    whole = np.clip(x[:, :512] * 50, -128, 127)
    for vectors in (
        x[:, ::2],
        x[:, :511:-1],
        x.astype(np.float16)[:, 1:513],
        whole.astype(np.int8),
        (whole * 200).astype(np.int16),
        fk.quantize(whole, fk.QuantizationInfo(0.3, 100), dtype=np.uint8),
        fk.quantize(x[:, :512], "int8"),
        fk.quantize(x[:, :512], "q6_k"),
    ):
        check(w[1, ::-2], vectors[:, None])
        check(vectors[:3, None], w)
        check(w[:, :, None], vectors)
    for start, stop in (5, 300), (64, 500):
        check(w[0, :, start:stop], x[:2, None, start:stop])
        check(w[0, :, start:stop], fk.quantize(x[:2, None, :512], "q8_0")[..., start:stop])
        check(w[0, :, start:stop], fk.quantize(x[:2, None, : stop - start], HALF_SCALED))
    check(w[0, :, ::2], x[0, :256])
    np.testing.assert_array_equal(fk.dot(w[0].T, x[0, :512, None], 0), exact_dot(w[0], x[0, :512]))
    gated = fk.fuse(lambda w, a, b: fk.maximum(fk.dot(w, a * b), 0))
    np.testing.assert_array_equal(gated(w, *x[:2, :512]), np.maximum(exact_dot(w, x[0, :512] * x[1, :512]), 0))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int4"])
@pytest.mark.parametrize("axis", [None, 0])
def test_ordinary_quantized_tensors(rng, dtype, axis):
    x = awkward(rng, (19, 201))
    w = fk.quantize(x, fk.calibrate(x, dtype, axis=axis))
    for matrix, width in (w, 201), (w[:, ::2], 101), (w[:, :5], 5):
        check(matrix, x[:3, None, :width])
    check(w, w[0][None, None][[0, 0, 0]])


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["q8_0", "q4_1", "q2_k", "mxfp4", "mxint8", "nvfp4", "fp8", "int8"])
def test_any_bytes_and_any_floats(rng, scheme):
    """Random bits have scales that are tiny, huge, infinite and NaN, and the lowest code of all."""
    model = fk.quantize(np.ones((400, 256), np.float32), scheme)
    parts = [
        each
        if each is None or not each.ndim
        else rng.integers(0, 256, each.view(np.uint8).shape, np.uint8).view(each.dtype)
        for each in model.packed
    ]
    w, x = fk.QTensor.from_packed(scheme, model.shape, *parts), awkward(rng, (8, 1, 256))
    x[6, 0, 9], x[7] = np.inf, x[7] * 1e-41
    codes = fk.quantize(x[:2], "q8_0").packed.codes.copy()
    codes[1].reshape(-1, 34)[:, 2:] = 128
    for vectors in x, x * 1e30, fk.QTensor.from_packed("q8_0", (2, 1, 256), codes):
        check(w, vectors)


@pytest.mark.full
@pytest.mark.parametrize("shape", [(3, 40_000), (6000, 64)])
def test_long_rows_many_rows_and_threads(rng, threads, shape):
    w, x = fk.quantize(awkward(rng, shape), "q4_0"), awkward(rng, (6, 1, shape[1]))
    for count in 1, 2:
        threads(count)
        check(w, x)
        check(w, x[0])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("scheme", ["q4_0", "q6_k", "nvfp4", "mxfp6_e2m3", "int8", OTHERS[-6]], ids=str)
def test_no_byte_beyond_the_operands_is_read(rng, scheme):
    for width, side in itertools.product([256] if scheme in GGUF else [3, 33, 64, 77], ("start", "end")):
        w, x = fk.quantize(awkward(rng, (9, width)), scheme), awkward(rng, (1, width))[0]
        parts = [each if each is None or not each.ndim else guarded(each, side) for each in w.packed]
        check(fk.QTensor.from_packed(scheme, w.shape, *parts), guarded(x, side))


@pytest.mark.full
def test_lazy_operands(rng):
    da = pytest.importorskip("dask.array")
    w, x = awkward(rng, (40, 512)), awkward(rng, (3, 1, 512))
    lazy, expected = fk.quantize(da.from_array(w, (16, 256)), "q4_0"), exact_dot(fk.quantize(w, "q4_0"), x)
    np.testing.assert_array_equal(fk.dot(lazy, x).compute(), expected)
    bits = np.packbits(w > 0, axis=-1)
    np.testing.assert_array_equal(fk.hamming(da.from_array(bits, 20), bits[0]).compute(), fk.hamming(bits, bits[0]))


def test_a_product_that_cancels_or_ties():
    w = fk.quantize(np.float32([[1] * 64, [1] * 32 + [-1] * 32]), "q4_0")
    x = np.zeros(64, np.float32)
    x[[0, 1, 32]] = 2.0**24, 1, 2.0**24
    assert fk.dot(w, x).tolist() == [2.0**25, 1]
    x[[1, 2]] = 2, 2.0**-40  # No digit holds this, but it breaks a tie.
    assert fk.dot(w, x).tolist() == [2.0**25 + 4, 2]


def test_zero_points_on_both_sides():
    a = fk.QTensor(np.uint8([[250, 240]] * 2), fk.QuantizationInfo(1, 10))
    b = fk.QTensor(np.int8([[[120, 110]]] * 2), fk.QuantizationInfo(1, -20))
    assert (fk.dot(a, b) == 63500).all()


def test_packed_products_take_the_loop_for_them(monkeypatch):
    made, compiled = [], program_layouts._dot
    monkeypatch.setattr(program_layouts, "_dot", lambda *key: made.append(key) or compiled(*key))
    program_layouts.layouts_of.cache_clear()
    fk.dot(fk.quantize(np.ones((2, 3, 1, 32), np.float32), "q4_0"), np.ones(32, np.float32))
    arm = "sdot" if TARGET.has("byte products") else r"m(ul|la)\s+v"
    assert re.search(arm if TARGET.is_arm else "pmadd|vpdpbusd", Dot(*made[0]).assembly())


@pytest.mark.full
@pytest.mark.skipif(not TARGET.is_x86, reason="names x86 CPUs")
@pytest.mark.parametrize(("cpu", "register"), [("alderlake", "ymm"), ("cascadelake", "zmm")])
def test_cpus_with_vnni_get_it(cpu, register):
    assert Target(TARGET.triple, cpu, "").has("byte products")
    code = f"""
        import re
        from fastk.ir import dots, program
        from fastk.ir.lane import F32, I32, U8
        from fastk.ir.vec import Vec
        from fastk.jit.loops.dots.loop import Dot

        one = Vec.constant(1, F32)
        matrix = dots.Planes([dots.Plane(Vec.load(0, U8), 255, Vec.constant(0, I32), one)], None, one, one)
        (fold,) = dots.dot(matrix, dots.Vectors(Vec.load(1, F32)), 32)[0].args
        assembly = Dot(program.Program.of(fold.args, [(fold.attribute, 2)]).structure, False).assembly()
        assert len(re.findall("vpdpbusd.*{register}", assembly)) == 40
    """
    processes.script(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="")


def test_hamming(rng):
    a, b = rng.integers(0, 256, (40, 150), np.uint8), rng.integers(-128, 128, (3, 1, 150), np.int8)
    bits = np.unpackbits((a ^ b.view(np.uint8))[..., None], axis=-1).sum(-1, dtype=np.int64)
    np.testing.assert_array_equal(fk.hamming(a, b), bits.sum(-1), strict=True)
    np.testing.assert_array_equal(
        fk.hamming(a.T, b[0, 0], 0, dtype=np.uint16), bits[0].sum(-1).astype("u2"), strict=True
    )


@pytest.mark.parametrize(
    ("b", "axis", "message"),
    [(np.ones(4), -1, "takes bytes"), (np.uint8([1]), -1, "differ along"), (np.uint8([1] * 4), None, "use one axis")],
)
def test_hamming_refuses(b, axis, message):
    with pytest.raises(fk.ValidationError, match=message):
        fk.hamming(np.uint8([1] * 4), b, axis)
