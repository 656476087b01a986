"""Saturating, fixed-point, quantized and low-precision SIMD kernels for NumPy arrays."""

from fastk.core.cpu_info import CPUInfo
from fastk.core.data_type import DataType, Format
from fastk.core.policies import Convention, ConvertPolicy, RoundingPolicy
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ErrorCode, Status, ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensor_pack import TensorPack, ThreadInfo
from fastk.core.tensors import CustomTensor, QTensor
from fastk.formats.posit import posit
from fastk.formats.registry import get_format, register_format
from fastk.interop import from_torch, load, save, to_torch
from fastk.kernels.kernel import Kernel
from fastk.ops.arithmetic import (
    CpuAddKernel,
    CpuClampKernel,
    CpuComplexMulKernel,
    CpuDivKernel,
    CpuMaximumKernel,
    CpuMinimumKernel,
    CpuMulKernel,
    CpuSubKernel,
    add,
    clamp,
    div,
    maximum,
    minimum,
    mul,
    sub,
)
from fastk.ops.calibration import calibrate
from fastk.ops.casts import CpuCastKernel, cast
from fastk.ops.comparisons import (
    CpuEqualKernel,
    CpuGreaterEqualKernel,
    CpuGreaterKernel,
    CpuLessEqualKernel,
    CpuLessKernel,
    CpuNotEqualKernel,
    equal,
    greater,
    greater_equal,
    less,
    less_equal,
    not_equal,
)
from fastk.ops.conversions import (
    CpuDequantizeKernel,
    CpuQuantizeKernel,
    CpuRequantizeKernel,
    dequantize,
    quantize,
    requantize,
)
from fastk.ops.custom.decorator import custom_op
from fastk.ops.custom.operator import KernelContext, get_op
from fastk.ops.fusion.fused import fuse
from fastk.ops.reductions import (
    CpuArgMaxKernel,
    CpuArgMinKernel,
    CpuMaxKernel,
    CpuMinKernel,
    CpuMinMaxKernel,
    argmax,
    argmin,
    max,
    min,
    minmax,
)
from fastk.ops.selections import CpuLutKernel, CpuWhereKernel, lut, where
from fastk.ops.sorting import CpuSortKernel, CpuTopKKernel, sort, topk
from fastk.ops.unary import (
    CpuAbsKernel,
    CpuConjKernel,
    CpuExpKernel,
    CpuLogKernel,
    CpuSigmoidKernel,
    CpuSqrtKernel,
    CpuTanhKernel,
    abs,
    conj,
    exp,
    log,
    sigmoid,
    sqrt,
    tanh,
)
from fastk.runtime.scheduler import Hints, Strategy
from fastk.runtime.threads import get_num_threads, set_num_threads
from fastk.window.window import Dimension, Window

__version__ = "0.1.0"

__all__ = [
    "CPUInfo",
    "Convention",
    "ConvertPolicy",
    "CpuAbsKernel",
    "CpuAddKernel",
    "CpuArgMaxKernel",
    "CpuArgMinKernel",
    "CpuCastKernel",
    "CpuClampKernel",
    "CpuComplexMulKernel",
    "CpuConjKernel",
    "CpuDequantizeKernel",
    "CpuDivKernel",
    "CpuEqualKernel",
    "CpuExpKernel",
    "CpuGreaterEqualKernel",
    "CpuGreaterKernel",
    "CpuLessEqualKernel",
    "CpuLessKernel",
    "CpuLogKernel",
    "CpuLutKernel",
    "CpuMaxKernel",
    "CpuMaximumKernel",
    "CpuMinKernel",
    "CpuMinMaxKernel",
    "CpuMinimumKernel",
    "CpuMulKernel",
    "CpuNotEqualKernel",
    "CpuQuantizeKernel",
    "CpuRequantizeKernel",
    "CpuSigmoidKernel",
    "CpuSortKernel",
    "CpuSqrtKernel",
    "CpuSubKernel",
    "CpuTanhKernel",
    "CpuTopKKernel",
    "CpuWhereKernel",
    "CustomTensor",
    "DataType",
    "Dimension",
    "ErrorCode",
    "Format",
    "Hints",
    "Kernel",
    "KernelContext",
    "QTensor",
    "QuantizationInfo",
    "RoundingPolicy",
    "Status",
    "Strategy",
    "TensorInfo",
    "TensorPack",
    "ThreadInfo",
    "ValidationError",
    "Window",
    "abs",
    "add",
    "argmax",
    "argmin",
    "calibrate",
    "cast",
    "clamp",
    "conj",
    "custom_op",
    "dequantize",
    "div",
    "equal",
    "exp",
    "from_torch",
    "fuse",
    "get_format",
    "get_num_threads",
    "get_op",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "load",
    "log",
    "lut",
    "max",
    "maximum",
    "min",
    "minimum",
    "minmax",
    "mul",
    "not_equal",
    "posit",
    "quantize",
    "register_format",
    "requantize",
    "save",
    "set_num_threads",
    "sigmoid",
    "sort",
    "sqrt",
    "sub",
    "tanh",
    "to_torch",
    "topk",
    "where",
]
