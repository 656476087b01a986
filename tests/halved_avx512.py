"""A pytest plugin that runs the loops for AVX-512 on AVX2, with each 512-bit instruction as two halves.

It shows that masks, lane orders and vector counts are right. Instructions that have no such halves are left out.
"""

from llvmlite import ir

from fastk.jit.codegen import cache

cache.folder = lambda: None  # No key tells of the changes below.

from fastk.jit.codegen.target import TARGET  # noqa: E402

vars(TARGET)["_enabled"] = TARGET._enabled - {"byte products"} | {"avx512bw", "avx512vl", "avx512dq", "gather"}

from fastk.jit.codegen import shuffles, x86  # noqa: E402 (they read the target on import)
from fastk.jit.codegen.code import Code  # noqa: E402

HALVES = {
    "pmaddubs.w.512": "avx2.pmadd.ub.sw",
    "pmaddw.d.512": "avx2.pmadd.wd",
    "mask.cvtps2dq.512": "avx.cvt.ps2dq.256",
    "mask.cvtpd2dq.512": "avx.cvt.pd2dq.256",
}
whole = Code.intrinsic


def in_halves(code, name, result, *arguments):
    if (own := name.removeprefix("x86.avx512.")) == name:
        return whole(code, name, result, *arguments)
    half, type = HALVES.get(own, f"avx2.{own.removesuffix('.512')}"), ir.VectorType(result.element, result.count // 2)
    unmasked = arguments[:1] if own.startswith("mask.") else arguments
    parts = zip(*[shuffles.pieces(code.builder, each, each.type.count // 2) for each in unmasked], strict=True)
    return shuffles.joined(code.builder, [whole(code, f"x86.{half}", type, *part) for part in parts])


Code.intrinsic = in_halves
for method in [name for name in vars(x86.X86) if name.endswith("_512")]:
    delattr(x86.X86, method)
assert TARGET.vector_bytes == 64
