"""Operations, their validation and their function tables, and the `Cpu…Kernel` of each."""

from fastk.kernels import cpu
from fastk.kernels.kernel import Kernel

#: Operation name -> its kernel. Tests, benchmarks and the tuner go through this.
KERNELS: dict[str, type[Kernel]] = {
    kernel.operation.name: kernel for name, kernel in vars(cpu).items() if name.startswith("Cpu")
}
