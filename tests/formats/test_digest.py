"""Each kind of scheme writes and reads the same bits on every instruction set."""

import hashlib

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from fastk.jit.codegen.target import TARGET
from tests import processes
from tests.jit.test_targets import older_cpus
from tests.reference.schemes import weights

pytestmark = pytest.mark.full
#: Changes only with a definition in docs/schemes.md, or with a search.
EXPECTED = "dc75bba84bb8534b"
_PRINT = "from tests.formats.test_digest import digest; print(digest())"
CASES = [
    *[(name, {}) for name in ("fp8", "mxfp6_e3m2", "nf4", "q8_0", "q5_1", "q4_k", "q6_k")],
    *[(name, {"method": "mse"}) for name in ("int8", "int4", "nvfp4", "mxfp8", "q4_0")],
    (fk.Scheme("uint3", 20, np.float16, zero_point=True), {"method": "mse"}),
    ("mxfp4", {"rounding": "stochastic", "seed": 1}),
]


def digest():
    found, types = hashlib.sha256(), (np.float32, np.float16, ml_dtypes.bfloat16)
    for at, (scheme, options) in enumerate(CASES):
        shape = 9, 768 if fk.get_scheme(scheme).is_interleaved else 331
        t = fk.quantize(weights(np.random.default_rng(1), shape, types[at % 3]), scheme, **options)
        for part in *t.packed, fk.dequantize(t), fk.max(t, 1):
            found.update(b"" if part is None else part.tobytes())
    return found.hexdigest()[:16]


def test_the_digest():
    assert digest() == EXPECTED


@older_cpus()
def test_older_cpus(cpu):
    assert processes.python("-c", _PRINT, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="").strip() == EXPECTED


@pytest.mark.skipif(not TARGET.has("avx2") or TARGET.has_masks, reason="needs AVX2 without AVX-512")
def test_the_loops_of_avx512():
    assert processes.python("-c", f"import tests.halved_avx512; {_PRINT}").strip() == EXPECTED
