"""llama.cpp's own quantizers, from the `libggml-base` that belongs to the programs on the PATH, or `FASTK_GGML`."""

import ctypes
import functools
import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest


@functools.cache
def library():
    program = shutil.which("llama-quantize")
    folders = [Path(program).resolve().parents[1] / name for name in ("lib", "bin")] if program else []
    found = [str(path) for folder in folders for path in folder.glob("libggml-base.*")]
    if not (path := os.environ.get("FASTK_GGML") or min(found, default=None)):
        pytest.skip("needs llama.cpp's programs on the PATH, or the path of its libggml-base in FASTK_GGML")
    return ctypes.CDLL(path)


@functools.cache
def vector_library():
    """ggml's code for this CPU. Build it yourself, since conda-forge's has no AVX."""
    return ctypes.CDLL(min(map(str, Path(library()._name).parent.glob("libggml-cpu*"))))


def vector_quantizer(x):
    """Like `quantizer`, with the vector code by which ggml quantizes activations to q8_0."""
    function, blocks = vector_library().quantize_row_q8_0, np.zeros(x.size // 32 * 34, np.uint8)
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    return functools.partial(function, x.ctypes.data, blocks.ctypes.data, x.size), blocks


def quantizer(name, x, importance=None):
    """A call without arguments that quantizes the float32 matrix `x`, and the array of blocks that it fills."""
    type, function = gguf.GGMLQuantizationType[name.upper()], library().ggml_quantize_chunk
    blocks = np.zeros(gguf.quant_shape_to_byte_shape(x.shape, type), np.uint8)
    function.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    weights = None if importance is None else importance.ctypes
    return functools.partial(function, type, x.ctypes.data, blocks.ctypes.data, 0, *x.shape, weights), blocks


def quantized(name, x, importance=None):
    call, blocks = quantizer(name, x, importance)
    call()
    return blocks


def dequantizer(name, blocks, out):
    function = getattr(library(), f"dequantize_row_{name.replace('_k', '_K')}")
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    return functools.partial(function, blocks.ctypes.data, out.ctypes.data, out.size)
