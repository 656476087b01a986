"""Saturating, fixed-point, quantized and low-precision SIMD kernels for NumPy arrays."""

from typing import TYPE_CHECKING

from fastk.system.loading import imported

__version__ = "0.1.0"

#: The public names in each module. A module is imported when one of its names is first used.
_EXPORTS = {
    "checkpoints": "convert load open_checkpoint save",
    "core.data_type": "DataType Format",
    "core.policies": "Convention ConvertPolicy RoundingPolicy",
    "core.quantization": "QuantizationInfo",
    "core.status": "ErrorCode Status ValidationError",
    "core.tensor_info": "TensorInfo",
    "core.tensor_pack": "TensorPack ThreadInfo",
    "core.tensors": "CustomTensor QTensor",
    "filters.correlation": "CpuCorrelateKernel correlate",
    "filters.pools": "CpuAvgPoolKernel CpuMaxPoolKernel avg_pool max_pool",
    "filters.resizing": "CpuResizeKernel resize",
    "formats.posit": "posit",
    "formats.registry": "get_format register_format",
    "fusion.custom.bodies": "custom_op",
    "fusion.custom.operator": "KernelContext get_op",
    "fusion.fused": "fuse",
    "fusion.stacking": "stack",
    "fusion.vectorized": "vectorize",
    "interop": "from_torch to_torch",
    "kernels.kernel": "Kernel",
    "ops.arithmetic": (
        "CpuAbsDiffKernel CpuAddKernel CpuClampKernel CpuComplexMulKernel CpuDivKernel CpuMaximumKernel "
        "CpuMinimumKernel CpuMulKernel CpuSubKernel absdiff add clamp div maximum minimum mul sub"
    ),
    "ops.bitwise": (
        "CpuBitwiseAndKernel CpuBitwiseNotKernel CpuBitwiseOrKernel CpuBitwiseXorKernel CpuShiftLeftKernel "
        "CpuShiftRightKernel bitwise_and bitwise_not bitwise_or bitwise_xor shift_left shift_right"
    ),
    "ops.casts": "CpuCastKernel cast",
    "ops.comparisons": (
        "CpuEqualKernel CpuGreaterEqualKernel CpuGreaterKernel CpuLessEqualKernel CpuLessKernel "
        "CpuNotEqualKernel equal greater greater_equal less less_equal not_equal"
    ),
    "ops.conversions": "CpuDequantizeKernel CpuQuantizeKernel dequantize",
    "ops.distances": "hamming",
    "ops.histogram": "histogram",
    "ops.normalization": "layer_norm rms_norm softmax",
    "ops.reductions": (
        "CpuArgMaxKernel CpuArgMinKernel CpuMaxKernel CpuMinKernel CpuMinMaxKernel argmax argmin max min minmax"
    ),
    "ops.requantization": "CpuRequantizeKernel requantize",
    "ops.selections": "CpuLutKernel CpuWhereKernel lut where",
    "ops.sorting": "CpuSortKernel CpuTopKKernel sort topk",
    "ops.sums": "CpuDotKernel CpuMeanKernel CpuSumKernel dot mean sum",
    "ops.unary": (
        "CpuAbsKernel CpuAtan2Kernel CpuConjKernel CpuCosKernel CpuExpKernel CpuLogKernel CpuNegKernel "
        "CpuPowKernel CpuSigmoidKernel CpuSinKernel CpuSqrtKernel CpuTanhKernel abs atan2 conj cos exp log "
        "neg pow sigmoid sin sqrt tanh"
    ),
    "quantization.calibration.function": "Observer calibrate",
    "quantization.fake": "fake_quantize",
    "quantization.packing.quantizing": "quantize",
    "quantization.schemes.named": "get_scheme",
    "quantization.schemes.scheme": "Scheme",
    "runtime.scheduler": "Hints Strategy",
    "runtime.threads": "get_num_threads set_num_threads",
    "system.cpu_info": "CPUInfo",
    "window.window": "Dimension Window",
}
_HOMES = {name: f"{__name__}.{module}" for module, names in _EXPORTS.items() for name in names.split()}

if TYPE_CHECKING:  # The same names, for editors and type checkers.
    # isort: off
    from fastk.checkpoints import convert as convert, load as load, open_checkpoint as open_checkpoint, save as save
    from fastk.core.data_type import DataType as DataType, Format as Format
    from fastk.core.policies import (
        Convention as Convention,
        ConvertPolicy as ConvertPolicy,
        RoundingPolicy as RoundingPolicy,
    )
    from fastk.core.quantization import QuantizationInfo as QuantizationInfo
    from fastk.core.status import ErrorCode as ErrorCode, Status as Status, ValidationError as ValidationError
    from fastk.core.tensor_info import TensorInfo as TensorInfo
    from fastk.core.tensor_pack import TensorPack as TensorPack, ThreadInfo as ThreadInfo
    from fastk.core.tensors import CustomTensor as CustomTensor, QTensor as QTensor
    from fastk.filters.correlation import CpuCorrelateKernel as CpuCorrelateKernel, correlate as correlate
    from fastk.filters.pools import (
        CpuAvgPoolKernel as CpuAvgPoolKernel,
        CpuMaxPoolKernel as CpuMaxPoolKernel,
        avg_pool as avg_pool,
        max_pool as max_pool,
    )
    from fastk.filters.resizing import CpuResizeKernel as CpuResizeKernel, resize as resize
    from fastk.formats.posit import posit as posit
    from fastk.formats.registry import get_format as get_format, register_format as register_format
    from fastk.fusion.custom.bodies import custom_op as custom_op
    from fastk.fusion.custom.operator import KernelContext as KernelContext, get_op as get_op
    from fastk.fusion.fused import fuse as fuse
    from fastk.fusion.stacking import stack as stack
    from fastk.fusion.vectorized import vectorize as vectorize
    from fastk.interop import from_torch as from_torch, to_torch as to_torch
    from fastk.kernels.kernel import Kernel as Kernel
    from fastk.ops.arithmetic import (
        CpuAbsDiffKernel as CpuAbsDiffKernel,
        CpuAddKernel as CpuAddKernel,
        CpuClampKernel as CpuClampKernel,
        CpuComplexMulKernel as CpuComplexMulKernel,
        CpuDivKernel as CpuDivKernel,
        CpuMaximumKernel as CpuMaximumKernel,
        CpuMinimumKernel as CpuMinimumKernel,
        CpuMulKernel as CpuMulKernel,
        CpuSubKernel as CpuSubKernel,
        absdiff as absdiff,
        add as add,
        clamp as clamp,
        div as div,
        maximum as maximum,
        minimum as minimum,
        mul as mul,
        sub as sub,
    )
    from fastk.ops.bitwise import (
        CpuBitwiseAndKernel as CpuBitwiseAndKernel,
        CpuBitwiseNotKernel as CpuBitwiseNotKernel,
        CpuBitwiseOrKernel as CpuBitwiseOrKernel,
        CpuBitwiseXorKernel as CpuBitwiseXorKernel,
        CpuShiftLeftKernel as CpuShiftLeftKernel,
        CpuShiftRightKernel as CpuShiftRightKernel,
        bitwise_and as bitwise_and,
        bitwise_not as bitwise_not,
        bitwise_or as bitwise_or,
        bitwise_xor as bitwise_xor,
        shift_left as shift_left,
        shift_right as shift_right,
    )
    from fastk.ops.casts import CpuCastKernel as CpuCastKernel, cast as cast
    from fastk.ops.comparisons import (
        CpuEqualKernel as CpuEqualKernel,
        CpuGreaterEqualKernel as CpuGreaterEqualKernel,
        CpuGreaterKernel as CpuGreaterKernel,
        CpuLessEqualKernel as CpuLessEqualKernel,
        CpuLessKernel as CpuLessKernel,
        CpuNotEqualKernel as CpuNotEqualKernel,
        equal as equal,
        greater as greater,
        greater_equal as greater_equal,
        less as less,
        less_equal as less_equal,
        not_equal as not_equal,
    )
    from fastk.ops.conversions import (
        CpuDequantizeKernel as CpuDequantizeKernel,
        CpuQuantizeKernel as CpuQuantizeKernel,
        dequantize as dequantize,
    )
    from fastk.ops.distances import hamming as hamming
    from fastk.ops.histogram import histogram as histogram
    from fastk.ops.normalization import layer_norm as layer_norm, rms_norm as rms_norm, softmax as softmax
    from fastk.ops.reductions import (
        CpuArgMaxKernel as CpuArgMaxKernel,
        CpuArgMinKernel as CpuArgMinKernel,
        CpuMaxKernel as CpuMaxKernel,
        CpuMinKernel as CpuMinKernel,
        CpuMinMaxKernel as CpuMinMaxKernel,
        argmax as argmax,
        argmin as argmin,
        max as max,
        min as min,
        minmax as minmax,
    )
    from fastk.ops.requantization import CpuRequantizeKernel as CpuRequantizeKernel, requantize as requantize
    from fastk.ops.selections import (
        CpuLutKernel as CpuLutKernel,
        CpuWhereKernel as CpuWhereKernel,
        lut as lut,
        where as where,
    )
    from fastk.ops.sorting import (
        CpuSortKernel as CpuSortKernel,
        CpuTopKKernel as CpuTopKKernel,
        sort as sort,
        topk as topk,
    )
    from fastk.ops.sums import (
        CpuDotKernel as CpuDotKernel,
        CpuMeanKernel as CpuMeanKernel,
        CpuSumKernel as CpuSumKernel,
        dot as dot,
        mean as mean,
        sum as sum,
    )
    from fastk.ops.unary import (
        CpuAbsKernel as CpuAbsKernel,
        CpuAtan2Kernel as CpuAtan2Kernel,
        CpuConjKernel as CpuConjKernel,
        CpuCosKernel as CpuCosKernel,
        CpuExpKernel as CpuExpKernel,
        CpuLogKernel as CpuLogKernel,
        CpuNegKernel as CpuNegKernel,
        CpuPowKernel as CpuPowKernel,
        CpuSigmoidKernel as CpuSigmoidKernel,
        CpuSinKernel as CpuSinKernel,
        CpuSqrtKernel as CpuSqrtKernel,
        CpuTanhKernel as CpuTanhKernel,
        abs as abs,
        atan2 as atan2,
        conj as conj,
        cos as cos,
        exp as exp,
        log as log,
        neg as neg,
        pow as pow,
        sigmoid as sigmoid,
        sin as sin,
        sqrt as sqrt,
        tanh as tanh,
    )
    from fastk.quantization.calibration.function import Observer as Observer, calibrate as calibrate
    from fastk.quantization.fake import fake_quantize as fake_quantize
    from fastk.quantization.packing.quantizing import quantize as quantize
    from fastk.quantization.schemes.named import get_scheme as get_scheme
    from fastk.quantization.schemes.scheme import Scheme as Scheme
    from fastk.runtime.scheduler import Hints as Hints, Strategy as Strategy
    from fastk.runtime.threads import get_num_threads as get_num_threads, set_num_threads as set_num_threads
    from fastk.system.cpu_info import CPUInfo as CPUInfo
    from fastk.window.window import Dimension as Dimension, Window as Window

else:
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = imported(_HOMES[name])
        globals().update({each: getattr(module, each) for each, home in _HOMES.items() if home == module.__name__})
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__} - {"TYPE_CHECKING", "imported"})
