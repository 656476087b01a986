"""The hardware and software under test, and the switch that holds them to AVX2."""

import os
import platform
import sys
from importlib import metadata

# onnxruntime, XNNPACK and NumKong have no such switch, and keep their AVX-512 code.
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "ATEN_CPU_CAPABILITY": "avx2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENCV_CPU_DISABLE": "AVX512-SKX,AVX512-CLX",
    "OPENCV_IPP": "avx2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
PACKAGES = (
    *("fastk-kernels", "numba", "numpy", "ml_dtypes", "torch", "opencv-python-headless"),
    *("onnxruntime", "ai-edge-litert", "numexpr", "softposit", "jax", "numkong"),
)


def hold_to_avx2():
    if "numpy" in sys.modules:
        raise RuntimeError("--avx2 comes too late: a pytest plugin has already imported NumPy")
    os.environ.update(AVX2)


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def describe():
    from llvmlite import binding as llvm

    import fastk as fk

    return {
        "cpu": f"{fk.CPUInfo.get().model} ({llvm.get_host_cpu_name()})",
        "cores": cores(),
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "versions": {package: metadata.version(package) for package in PACKAGES},
    }
