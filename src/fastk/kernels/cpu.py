"""The `Cpu…Kernel` of each row of the table. The options are those of the function of the same name."""

from fastk.kernels import reductions, sorting, table
from fastk.kernels.kernel import Kernel


class CpuMulKernel(Kernel):
    """`configure(src1, src2, dst=None, scale=1, overflow, rounding, convention)`"""

    operation = table.MUL


class CpuComplexMulKernel(Kernel):
    """`configure(src1, src2, dst=None, scale=1)`"""

    operation = table.COMPLEX_MUL


class CpuAddKernel(Kernel):
    """`configure(src1, src2, dst=None, overflow, rounding, convention)`"""

    operation = table.ADD


class CpuSubKernel(Kernel):
    """`configure(src1, src2, dst=None, overflow, rounding)`"""

    operation = table.SUB


class CpuDivKernel(Kernel):
    """`configure(src1, src2, dst=None, scale=1, overflow, rounding)`"""

    operation = table.DIV


class CpuMinimumKernel(Kernel):
    """`configure(src1, src2, dst=None)`"""

    operation = table.MINIMUM


class CpuMaximumKernel(Kernel):
    """`configure(src1, src2, dst=None)`"""

    operation = table.MAXIMUM


class CpuClampKernel(Kernel):
    """`configure(src, dst=None, min=None, max=None)`"""

    operation = table.CLAMP


class CpuAbsKernel(Kernel):
    """`configure(src, dst=None)`"""

    operation = table.ABS


class CpuConjKernel(Kernel):
    """`configure(src, dst=None)`"""

    operation = table.CONJ


class CpuSqrtKernel(Kernel):
    """`configure(src, dst=None)`"""

    operation = table.SQRT


class CpuExpKernel(Kernel):
    """`configure(src, dst=None)`"""

    operation = table.EXP


class CpuLogKernel(Kernel):
    """`configure(src, dst=None)`"""

    operation = table.LOG


class CpuSigmoidKernel(Kernel):
    """`configure(src, dst=None)`"""

    operation = table.SIGMOID


class CpuTanhKernel(Kernel):
    """`configure(src, dst=None)`"""

    operation = table.TANH


class CpuCastKernel(Kernel):
    """`configure(src, dst, overflow, rounding, saturate=None)`"""

    operation = table.CAST


class CpuLutKernel(Kernel):
    """`configure(src, dst, table)`"""

    operation = table.LUT


class CpuQuantizeKernel(Kernel):
    """`configure(src, dst, convention=None, rounding)`"""

    operation = table.QUANTIZE


class CpuDequantizeKernel(Kernel):
    """`configure(src, dst=None)`"""

    operation = table.DEQUANTIZE


class CpuRequantizeKernel(Kernel):
    """`configure(src, dst, scale=1, convention=None)`"""

    operation = table.REQUANTIZE


class CpuWhereKernel(Kernel):
    """`configure(condition, x, y, dst=None)`"""

    operation = table.WHERE


class CpuLessKernel(Kernel):
    """`configure(src1, src2, dst=None)`"""

    operation = table.LESS


class CpuLessEqualKernel(Kernel):
    """`configure(src1, src2, dst=None)`"""

    operation = table.LESS_EQUAL


class CpuGreaterKernel(Kernel):
    """`configure(src1, src2, dst=None)`"""

    operation = table.GREATER


class CpuGreaterEqualKernel(Kernel):
    """`configure(src1, src2, dst=None)`"""

    operation = table.GREATER_EQUAL


class CpuEqualKernel(Kernel):
    """`configure(src1, src2, dst=None)`"""

    operation = table.EQUAL


class CpuNotEqualKernel(Kernel):
    """`configure(src1, src2, dst=None)`"""

    operation = table.NOT_EQUAL


class CpuMinKernel(Kernel):
    """`configure(src, dst=None, axis=None, keepdims=False)`"""

    operation = reductions.MIN


class CpuMaxKernel(Kernel):
    """`configure(src, dst=None, axis=None, keepdims=False)`"""

    operation = reductions.MAX


class CpuMinMaxKernel(Kernel):
    """`configure(src, dst=None, axis=None, keepdims=False)`"""

    operation = reductions.MINMAX


class CpuArgMinKernel(Kernel):
    """`configure(src, dst=None, axis=None, keepdims=False)`"""

    operation = reductions.ARGMIN


class CpuArgMaxKernel(Kernel):
    """`configure(src, dst=None, axis=None, keepdims=False)`"""

    operation = reductions.ARGMAX


class CpuSortKernel(Kernel):
    """`configure(src, dst=None, axis=-1, descending=False, stable=True)`; `dst` is (values, indices)."""

    operation = sorting.SORT


class CpuTopKKernel(Kernel):
    """`configure(src, dst, k, axis=-1, largest=True)`; `dst` is (values, indices) or None."""

    operation = sorting.TOPK
