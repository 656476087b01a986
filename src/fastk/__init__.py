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
from fastk.kernels.cpu import *
from fastk.kernels.kernel import Kernel
from fastk.ops.arithmetic import add, clamp, div, maximum, minimum, mul, sub
from fastk.ops.calibration import calibrate
from fastk.ops.conversions import cast, dequantize, quantize, requantize
from fastk.ops.custom import KernelContext, custom_op, get_op
from fastk.ops.fusion import fuse
from fastk.ops.order import argmax, argmin, max, min, minmax, sort, topk
from fastk.ops.selections import equal, greater, greater_equal, less, less_equal, lut, not_equal, where
from fastk.ops.unary import abs, conj, exp, log, sigmoid, sqrt, tanh
from fastk.runtime.scheduler import Hints, Strategy
from fastk.runtime.threads import get_num_threads, set_num_threads
from fastk.window.window import Dimension, Window
