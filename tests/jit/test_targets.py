"""The same bits from every instruction set, and vector instructions in the hot loops."""

import hashlib
import json
import platform
import re

import numpy as np
import pytest

from fastk.jit.codegen.target import TARGET, Target
from fastk.kernels.function_kernel import KERNELS
from tests import digest, processes
from tests.catalogue import CALLS, QS8, QU8, Call

#: Changes only with the catalogue, or with a definition in docs/arithmetic.md.
EXPECTED = "78161d71e628e761"
#: A CPU, what the host needs to run its code, and the bytes of its integer vectors.
X86_TARGETS = {
    "skylake-avx512": ("avx512bw", 64),
    "haswell": ("avx2", 32),
    "ivybridge": ("f16c", 16),
    "nehalem": ("ssse3", 16),
    "x86-64": ("ssse3", 16),
}
#: A call, and instructions that its loop must have on x86-64 with AVX2 or later, and on AArch64.
HOT_LOOPS = [
    (Call("add", ("uint8",) * 2), r"vpaddusb\s.*[yz]mm", r"uqadd\s+v\d+\.16b"),
    (Call("sub", ("int16",) * 2), r"vpsubsw\s.*[yz]mm", r"sqsub\s+v\d+\.8h"),
    (Call("mul", ("uint8",) * 2, None, {"scale": 1 / 255}), r"vpmulhuw\s.*[yz]mm", r"um(ull|lal)2?\s+v\d+\.8h"),
    (Call("mul", ("int16",) * 2, None, {"scale": 2**-15}), r"vpmulh(rs)?w\s.*[yz]mm", r"(sqrdmulh|smull2?)\s+v"),
    (Call("mul", (QS8, QS8), QS8), r"vcvtps2dq\s.*[yz]mm", r"(?s)fcvtns\s+v\d+\.4s.*sqxtn2?\s+v"),
    (Call("add", (QU8, QU8), QU8), r"vcvtps2dq\s.*[yz]mm", r"(?s)fcvtns\s+v\d+\.4s.*sqxtun2?\s+v"),
    (Call("mul", ("float16",) * 2), r"vcvtph2ps\s.*[yz]mm", r"fcvtl2?\s+v\d+\.4s"),
    (Call("mul", ("float32",) * 2), r"vmulps\s.*[yz]mm", r"fmul\s+v\d+\.4s"),
    (Call("complex_mul", ("complex64",) * 2), r"vmulps\s.*[yz]mm", r"fmul\s+v\d+\.4s"),
    (Call("clamp", ("uint8",), None, {"min": 1, "max": 9}), r"vpminub\s.*[yz]mm", r"umin\s+v\d+\.16b"),
    (Call("cast", ("int16",), "uint8"), r"(vpackuswb|vpmovuswb)\s.*[yz]mm", r"sqxtun2?\s+v"),
    (Call("quantize", ("float32",), QU8), r"vcvtps2dq\s.*[yz]mm", r"fcvtns\s+v\d+\.4s"),
    (Call("exp", ("float32",)), r"vfmadd\d+ps\s.*[yz]mm", r"fmla\s+v\d+\.4s"),
    (Call("sigmoid", (QU8,), QU8), r"(vperm[it]2b|vpshufb)\s.*[yz]mm", r"tbx\s+v\d+\.16b"),
    (Call("max", ("uint8",)), r"vpmaxub\s.*[yz]mm", r"umax\s+v\d+\.16b"),
]


@pytest.fixture(scope="module")
def native():
    return digest.digests()


def test_the_catalogue_has_every_kernel():
    assert {call.kernel for call in CALLS} == set(KERNELS)


def test_the_digest(native):
    assert hashlib.sha256(json.dumps(native).encode()).hexdigest()[:16] == EXPECTED


def older_cpus(quick=()):
    def marks(name, feature):
        runs = pytest.mark.skipif(platform.machine() != "x86_64" or not TARGET.has(feature), reason=f"needs {feature}")
        return [runs] if name in quick else [runs, pytest.mark.full]

    return pytest.mark.parametrize(
        "cpu", [pytest.param(name, marks=marks(name, each[0])) for name, each in X86_TARGETS.items()]
    )


@older_cpus(quick=("x86-64", *["haswell"] * TARGET.has_masks))
def test_older_cpus_give_the_same_bits(native, cpu):
    assert json.loads(processes.python("-m", "tests.digest", NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="")) == native


@older_cpus(quick=("haswell",))
def test_a_width_changes_inside_an_expansion(cpu):
    """Without AVX-512, the exponent of a float64 passes through 32 bits, here among lanes that are out of order."""
    code = """
        import fastk as fk

        x = np.exp(np.arange(-300, 300) + 0.25)
        rounded_log = fk.fuse(lambda x: fk.cast(fk.cast(fk.log(x), np.int64), np.int32))
        assert rounded_log(x).tolist() == list(range(-300, 300))
    """
    processes.script(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="")


@older_cpus(quick=X86_TARGETS)
def test_a_cpus_name_implies_its_features(cpu):
    target = Target(TARGET.triple, cpu, "")
    assert target.vector_bytes == X86_TARGETS[cpu][1] and not target.has("avx512vbmi")
    assert (target.has("f16c"), target.has("fma")) == (cpu not in ("nehalem", "x86-64"), target.vector_bytes > 16)


@older_cpus()
def test_the_suite_on_older_cpus(cpu):
    tests = (
        "tests/arithmetic",
        "tests/ops/test_order.py",
        "tests/formats/test_formats.py",
        "tests/kernels/test_channels.py",
        "tests/jit/test_memory.py",
        f"{__file__}::test_hot_loops",
    )
    process = processes.start("-m", "pytest", "-qx", *tests, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="")
    assert " passed" in processes.finish(process, 1800)


@pytest.mark.full
@pytest.mark.skipif(TARGET.has_masks or not TARGET.has("avx2"), reason="for CPUs with AVX2 only")
def test_the_loops_for_avx512_in_halves():
    tests = (
        f"{__file__}::test_the_digest",
        "tests/kernels/test_channels.py",
        "tests/ops/test_order.py",
        "tests/jit/test_memory.py",
    )
    assert " passed" in processes.finish(
        processes.start("-m", "pytest", "-qx", "-p", "tests.halved_avx512", *tests), 1800
    )


@pytest.mark.skipif(not (TARGET.is_arm or TARGET.has("avx2")), reason="needs AVX2 or NEON")
@pytest.mark.parametrize(("call", "x86", "arm"), HOT_LOOPS, ids=[str(row[0]) for row in HOT_LOOPS])
def test_hot_loops(rng, call, x86, arm):
    assembly = call.configured(call.tensors(rng, [np.int64([9000])] * len(call.sources))).explain()
    assert re.search(arm if TARGET.is_arm else x86, assembly), assembly
