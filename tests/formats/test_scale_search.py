"""`method="mse"` and `importance`, against trying a few hundred scales for each block."""

import hashlib
import platform

import numpy as np
import pytest

import fastk as fk
from fastk.quantization.schemes.named import SCHEMES
from tests import processes
from tests.formats.test_schemes import OWN, some_quick
from tests.layouts import assert_same
from tests.reference.schemes import decibels, least_error, weights

E2M1 = [-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6]
NF4, UNEVEN = fk.get_scheme("nf4").code_type, [-1, -0.125, 0.25, 1, 3]
#: Each type of codes, and their values.
CODES = {
    "binary": ([-1, 1], [-1, 1]),
    "ternary": ([-1, 0, 1], [-1, 0, 1]),
    "int2": ("int2", range(-2, 2)),
    "uint3": ("uint3", range(-4, 4)),
    "int4": ("int4", range(-8, 8)),
    "e2m1": ("float4_e2m1fn", E2M1),
    "nf4": (NF4, NF4),
    "uneven": (UNEVEN, UNEVEN),
}
GAINS = {"nvfp4": 1.3, "int4": 0.8, "q4_0": 0.45, "mxfp4": 0.25}


def errors(x, t, importance=1):
    return importance * (np.asarray(t) - x.astype(float)) ** 2


@pytest.mark.parametrize("scheme", some_quick([*SCHEMES, *OWN], *GAINS))
def test_the_search_lowers_the_error(rng, scheme):
    x = rng.standard_normal((256, 512), np.float32)
    plain, searched = (fk.quantize(x, scheme, method=method) for method in ("minmax", "mse"))
    assert searched.nbytes == plain.nbytes
    assert decibels(x, searched) >= decibels(x, plain) + GAINS.get(scheme, 0)


@pytest.mark.parametrize("scheme", some_quick([*SCHEMES, *OWN], "int4", "nvfp4"))
def test_no_row_is_worse_than_without_the_search(rng, scheme):
    x = weights(rng, (64, 256))
    x[2::8] = np.asarray(fk.quantize(x, scheme))[2::8]  # The plain scales suit these rows exactly.
    plain, searched = (errors(x, fk.quantize(x, scheme, method=method)) for method in ("minmax", "mse"))
    axis = None if fk.get_scheme(scheme).block_shape == "tensor" or fk.get_scheme(scheme).block_extents[1:] else 1
    assert (searched.sum(axis) <= plain.sum(axis)).all()


@pytest.mark.parametrize("size", some_quick([2, 7, 16, 32, 128, 4096], "128"))
@pytest.mark.parametrize("name", some_quick(CODES, "binary", "ternary"))
def test_the_error_is_near_the_least(rng, name, size):
    (code_type, values), shape = CODES[name], (max(4096 // size, 2), size)
    normal, heavy, importance = np.float32(
        [rng.normal(size=shape), rng.standard_t(3, shape), rng.lognormal(size=shape)]
    )
    for x, given in [(normal, None), (heavy, None), (normal, importance)][: 1 if name == "binary" else 3]:
        t = fk.quantize(x, fk.Scheme(code_type, size), method="mse", importance=given)
        own = 1 if given is None else given
        assert errors(x, t, own).sum() < 1.02 * least_error(x, values, own).sum()


def test_blocks_in_which_few_values_matter(rng):
    pruned = rng.normal(size=(32, 128)) * (rng.random((32, 128)) < 0.05)
    for x in np.float32([pruned, rng.standard_cauchy((32, 128))]):
        assert errors(x, fk.quantize(x, "int4", method="mse")).sum() < 1.02 * least_error(x, range(-8, 8)).sum()


@pytest.mark.parametrize("bits", some_quick([2, 4]))
def test_zero_points_are_searched_too(rng, bits):
    x = np.float32(rng.normal(0.5, 1, (32, 128)))
    least = np.min([least_error(x, np.arange(2**bits) - zero) for zero in range(2**bits)], 0).sum()
    assert errors(x, fk.quantize(x, fk.Scheme(f"uint{bits}", 128, zero_point=True), method="mse")).sum() < 1.02 * least


@pytest.mark.parametrize("block", some_quick([32, "row"], "32"))
def test_a_ragged_block_fits_only_its_own_values(block):
    x = np.float32([3, -3, 2, -4])
    assert np.asarray(fk.quantize(x, fk.Scheme([-1, 1], block), method="mse")).tolist() == [3, -3, 3, -3]


@pytest.mark.parametrize("scheme", some_quick([*SCHEMES, *OWN], "iq4_nl"))
def test_importance_lowers_the_weighted_error(rng, scheme):
    x, importance = rng.standard_normal((64, 512), np.float32), rng.lognormal(0, 2, 512)
    weighted, equal = fk.quantize(x, scheme, importance=importance), fk.quantize(x, scheme, method="mse")
    gain = 0.97 if scheme in ("iq4_nl", "q4_k", "int4", "nvfp4") else 1.005  # Some schemes have little choice.
    assert errors(x, weighted, importance).sum() <= gain * errors(x, equal, importance).sum()
    for same in importance * 2.0**-200, np.tile(importance, (64, 1)), np.float32(importance).repeat(2)[::2]:
        assert errors(x, fk.quantize(x, scheme, importance=same), importance).sum() == pytest.approx(
            errors(x, weighted, importance).sum(), 1e-4
        )
    for uniform in np.zeros(512), 3, np.ones((64, 1)):
        assert errors(x, fk.quantize(x, scheme, importance=uniform)).sum() <= 1.01 * errors(x, equal).sum()


@pytest.mark.parametrize("scheme", some_quick(["int4", "int8", "fp8_block"], "int4"))
def test_importance_follows_chunks_and_slabs(rng, scheme):
    x, importance = np.float32([rng.normal(size=(130, 300)), rng.lognormal(size=(130, 300))])
    lazy = pytest.importorskip("dask.array").from_array
    for given in importance, importance[0]:
        expected = np.asarray(fk.quantize(x, scheme, importance=given))
        assert_same(np.asarray(fk.quantize(np.asfortranarray(x), scheme, importance=given)), expected)
        assert_same(np.asarray(fk.quantize(lazy(x, 129), scheme, importance=given)), expected)
        assert_same(np.asarray(fk.quantize(lazy(x, 129), scheme, importance=lazy(given, 70))), expected)
        assert_same(np.asarray(fk.quantize(x, importance=given, out=fk.quantize(x, scheme))), expected)
        assert_same(fk.fake_quantize(x, scheme, importance=given), expected)


def digest():
    rng, whole = np.random.default_rng(0), hashlib.sha256()
    x, importance = np.float32(rng.integers(-999, 999, (40, 512)) ** 3 / 7), np.float32(rng.integers(0, 99, 512))
    for scheme in "q8_0", "q4_k", "q6_k", "iq4_nl", "nvfp4", "mxfp4", "int8", OWN[0]:
        for given in None, importance:
            t = fk.quantize(x, scheme, method="mse", importance=given)
            whole.update(np.asarray(t).tobytes())
    return whole.hexdigest()[:16]


@pytest.mark.full
def test_every_cpu_finds_the_same_scales():
    assert digest() == "1f3f39691682f57c"
    if platform.machine() == "x86_64":
        code = "from tests.formats.test_scale_search import digest; print(digest())"
        assert processes.python("-c", code, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="").strip() == digest()
