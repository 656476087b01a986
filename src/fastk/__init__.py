"""Saturating, fixed-point, quantized and low-precision SIMD kernels for NumPy arrays."""

from fastk.checkpoints import convert, load, open_checkpoint, save
from fastk.core.data_type import DataType, Format
from fastk.core.policies import Convention, ConvertPolicy, RoundingPolicy
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ErrorCode, Status, ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensor_pack import TensorPack, ThreadInfo
from fastk.core.tensors import CustomTensor, QTensor
from fastk.formats.posit import posit
from fastk.formats.registry import get_format, register_format
from fastk.fusion.custom.decorator import custom_op
from fastk.fusion.custom.operator import KernelContext, get_op
from fastk.fusion.fused import fuse
from fastk.fusion.stacking import stack
from fastk.fusion.vectorized import vectorize
from fastk.interop import from_torch, to_torch
from fastk.kernels.kernel import Kernel
from fastk.ops.arithmetic import (
    CpuAbsDiffKernel,
    CpuAddKernel,
    CpuClampKernel,
    CpuComplexMulKernel,
    CpuDivKernel,
    CpuMaximumKernel,
    CpuMinimumKernel,
    CpuMulKernel,
    CpuSubKernel,
    absdiff,
    add,
    clamp,
    div,
    maximum,
    minimum,
    mul,
    sub,
)
from fastk.ops.bitwise import (
    CpuBitwiseAndKernel,
    CpuBitwiseNotKernel,
    CpuBitwiseOrKernel,
    CpuBitwiseXorKernel,
    CpuShiftLeftKernel,
    CpuShiftRightKernel,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    shift_left,
    shift_right,
)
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
from fastk.ops.conversions import CpuDequantizeKernel, CpuQuantizeKernel, dequantize
from fastk.ops.distances import hamming
from fastk.ops.histogram import histogram
from fastk.ops.normalization import layer_norm, rms_norm, softmax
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
from fastk.ops.requantization import CpuRequantizeKernel, requantize
from fastk.ops.selections import CpuLutKernel, CpuWhereKernel, lut, where
from fastk.ops.sorting import CpuSortKernel, CpuTopKKernel, sort, topk
from fastk.ops.sums import CpuDotKernel, CpuMeanKernel, CpuSumKernel, dot, mean, sum
from fastk.ops.unary import (
    CpuAbsKernel,
    CpuConjKernel,
    CpuExpKernel,
    CpuLogKernel,
    CpuNegKernel,
    CpuSigmoidKernel,
    CpuSqrtKernel,
    CpuTanhKernel,
    abs,
    conj,
    exp,
    log,
    neg,
    sigmoid,
    sqrt,
    tanh,
)
from fastk.quantization.calibration.function import Observer, calibrate
from fastk.quantization.fake import fake_quantize
from fastk.quantization.packing.quantizing import quantize
from fastk.quantization.schemes.named import get_scheme
from fastk.quantization.schemes.scheme import Scheme
from fastk.runtime.scheduler import Hints, Strategy
from fastk.runtime.threads import get_num_threads, set_num_threads
from fastk.system.cpu_info import CPUInfo
from fastk.window.window import Dimension, Window

__version__ = "0.1.0"

__all__ = [
    "CPUInfo",
    "Convention",
    "ConvertPolicy",
    "CpuAbsDiffKernel",
    "CpuAbsKernel",
    "CpuAddKernel",
    "CpuArgMaxKernel",
    "CpuArgMinKernel",
    "CpuBitwiseAndKernel",
    "CpuBitwiseNotKernel",
    "CpuBitwiseOrKernel",
    "CpuBitwiseXorKernel",
    "CpuCastKernel",
    "CpuClampKernel",
    "CpuComplexMulKernel",
    "CpuConjKernel",
    "CpuDequantizeKernel",
    "CpuDivKernel",
    "CpuDotKernel",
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
    "CpuMeanKernel",
    "CpuMinKernel",
    "CpuMinMaxKernel",
    "CpuMinimumKernel",
    "CpuMulKernel",
    "CpuNegKernel",
    "CpuNotEqualKernel",
    "CpuQuantizeKernel",
    "CpuRequantizeKernel",
    "CpuShiftLeftKernel",
    "CpuShiftRightKernel",
    "CpuSigmoidKernel",
    "CpuSortKernel",
    "CpuSqrtKernel",
    "CpuSubKernel",
    "CpuSumKernel",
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
    "Observer",
    "QTensor",
    "QuantizationInfo",
    "RoundingPolicy",
    "Scheme",
    "Status",
    "Strategy",
    "TensorInfo",
    "TensorPack",
    "ThreadInfo",
    "ValidationError",
    "Window",
    "abs",
    "absdiff",
    "add",
    "argmax",
    "argmin",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "calibrate",
    "cast",
    "clamp",
    "conj",
    "convert",
    "custom_op",
    "dequantize",
    "div",
    "dot",
    "equal",
    "exp",
    "fake_quantize",
    "from_torch",
    "fuse",
    "get_format",
    "get_num_threads",
    "get_op",
    "get_scheme",
    "greater",
    "greater_equal",
    "hamming",
    "histogram",
    "layer_norm",
    "less",
    "less_equal",
    "load",
    "log",
    "lut",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "minmax",
    "mul",
    "neg",
    "not_equal",
    "open_checkpoint",
    "posit",
    "quantize",
    "register_format",
    "requantize",
    "rms_norm",
    "save",
    "set_num_threads",
    "shift_left",
    "shift_right",
    "sigmoid",
    "softmax",
    "sort",
    "sqrt",
    "stack",
    "sub",
    "sum",
    "tanh",
    "to_torch",
    "topk",
    "vectorize",
    "where",
]
