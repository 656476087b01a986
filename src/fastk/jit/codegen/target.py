"""The instruction set that code is generated for: Numba's, so `NUMBA_CPU_NAME` and its relatives apply."""

import re
from dataclasses import dataclass

import llvmlite.binding as llvm

from fastk.core.caching import cached_property
from fastk.jit.codegen import engine
from fastk.jit.numba.settings import target_cpu

_BYTE_PRODUCTS = """xor <16 x i8> %a, %b
    %x = {} <16 x i8> %c to <16 x i32>  %y = sext <16 x i8> %b to <16 x i32>  %z = mul <16 x i32> %x, %y
    %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %z)  store volatile i32 %sum, ptr null"""
#: An x86 feature, an instruction that only it has, and code for which LLVM chooses that instruction.
_PROBES = {
    "ssse3": ("pabsb", "<16 x i8>", "call <16 x i8> @llvm.abs.v16i8(<16 x i8> %a, i1 0)"),
    "sse4.1": ("pmulld", "<4 x i32>", "mul <4 x i32> %a, %b"),
    "avx2": (r"vpaddb.*ymm", "<32 x i8>", "add <32 x i8> %a, %b"),
    "fma": (
        "vfmadd[0-9]",
        "<4 x float>",
        "call <4 x float> @llvm.fma.v4f32(<4 x float> %a, <4 x float> %b, <4 x float> %a)",
    ),
    "f16c": ("vcvtph2ps|vaddsh", "half", "fadd half %a, %b"),
    # Where its gathers are slow, LLVM does not use them.
    "gather": (
        "vpgather",
        "<8 x i32>",
        "call <8 x i32> @llvm.masked.gather.v8i32.v8p0(<8 x ptr> %p, <8 x i1> splat (i1 1), <8 x i32> %b)",
    ),
    "avx512bw": (r"vpaddw.*zmm", "<32 x i16>", "add <32 x i16> %a, %b"),
    "avx512dq": ("vpmullq|vorps.*zmm", "<8 x i64>", "mul <8 x i64> %a, %b"),
    "avx512vl": ("vpmaxsq.*xmm", "<2 x i64>", "call <2 x i64> @llvm.smax.v2i64(<2 x i64> %a, <2 x i64> %b)"),
    "avx512vbmi": ("vpermb", "<64 x i8>", "shufflevector <64 x i8> %a, <64 x i8> %b, <64 x i32> <SCATTERED>"),
    "byte products": ("vpdpbusd", "<16 x i8>", _BYTE_PRODUCTS.format("zext")),
}
_ARM_PROBES = {"byte products": ("sdot", "<16 x i8>", _BYTE_PRODUCTS.format("sext"))}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    @property
    def machine(self) -> engine.Machine:
        return self.triple, self.cpu, self.features

    @cached_property
    def _enabled(self) -> frozenset[str]:
        """A CPU's name implies features that no list shows, so this asks the code generator."""
        probes = _PROBES if self.is_x86 else _ARM_PROBES if self.is_arm else {}
        scattered = ", ".join(f"i32 {lane * lane % 61}" for lane in range(64))
        source = "\n".join(
            f'define {type} @f{at}({type} %a, {type} %b, <8 x ptr> %p) "min-legal-vector-width"="512" '
            f"{{ %c = {code} ret {type} %c }}"
            for at, (_, type, code) in enumerate(probes.values())
        )
        source = source.replace("SCATTERED", scattered)
        assembly = engine.plain_assembly(source, self.machine)
        return frozenset(name for name, (instruction, _, _) in probes.items() if re.search(instruction, assembly))

    def has(self, *features: str) -> bool:
        return self._enabled.issuperset(features)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @cached_property
    def has_masks(self) -> bool:
        """Whether loads and stores of every width can skip lanes."""
        return self.has("avx512bw", "avx512vl", "avx512dq")

    @property
    def rounds_floats(self) -> bool:
        """Whether instructions round floats to whole ones. Some C libraries lack what LLVM would call instead."""
        return self.is_arm or self.has("sse4.1")

    @cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has_masks else 32 if self.has("avx2") else 16

    @property
    def register_count(self) -> int:
        return 32 if self.has_masks or self.is_arm else 16

    @property
    def picks_bytes(self) -> bool:
        """Whether one instruction rearranges 16 bytes by indices that are data."""
        return self.is_arm or self.has("ssse3")

    def planes_suit(self, entries: int, itemsize: int) -> bool:
        """Whether byte shuffles, on one byte of the entries at a time, beat gathering from a table."""
        if self.has_masks and self.has("avx512vbmi"):
            return entries <= 256 and itemsize <= 4
        return entries <= 256 and entries * itemsize <= 512 and self.picks_bytes

    def lookup_weight(self, itemsize: int) -> int:
        """The additions of one byte that take as long as reading one of 256 entries of this size."""
        if not self.planes_suit(256, itemsize):
            return 100
        return (5 if self.has_masks and self.has("avx512vbmi") else 20 if self.is_arm else 50) * itemsize**2


TARGET = Target(llvm.get_process_triple(), *target_cpu())
