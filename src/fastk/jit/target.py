"""The instruction set that code is generated for: Numba's, so `NUMBA_CPU_NAME` and its relatives apply."""

from dataclasses import dataclass

import llvmlite.binding as llvm
from numba import config
from numba.core.codegen import get_host_cpu_features

from fastk.core.caching import cached_property


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    @cached_property
    def _enabled(self) -> frozenset[str]:
        return frozenset(name[1:] for name in self.features.split(",") if name.startswith("+"))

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

    @cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has_masks else 32 if self.has("avx2") else 16

    @property
    def register_count(self) -> int:
        return 32 if self.has_masks or self.is_arm else 16

    def planes_suit(self, entries: int, itemsize: int) -> bool:
        """Whether byte shuffles, on one byte of the entries at a time, beat gathering from a table."""
        if self.has_masks and self.has("avx512vbmi"):
            return entries <= 256 and itemsize <= 4
        return entries <= 256 and entries * itemsize <= 512 and (self.is_arm or self.has("ssse3"))

    def lookup_weight(self, itemsize: int) -> int:
        """The additions of one byte that take as long as reading one of 256 entries of this size."""
        if not self.planes_suit(256, itemsize):
            return 100
        return (5 if self.has_masks and self.has("avx512vbmi") else 20 if self.is_arm else 50) * itemsize**2


TARGET = Target(
    llvm.get_process_triple(),
    llvm.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME,
    get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES,
)
