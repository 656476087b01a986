"""Other libraries' products of a quantized matrix by float32 vectors. Each gives a call without arguments."""

import ctypes
import functools
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import gguf
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tests import ggml


class _InitParameters(ctypes.Structure):
    _fields_ = ("size", c_size_t), ("buffer", c_void_p), ("no_alloc", ctypes.c_bool)


def _function(library, name, *arguments):
    function = getattr(library, name)
    function.restype, function.argtypes = c_void_p, arguments
    return function


def with_ggml(name, w, repeats, x, threads):
    """`ggml_mul_mat` of `w` repeated, which quantizes `x` in the call. Build ggml for this CPU, with AVX."""
    base = ggml.library()
    cpu = ctypes.CDLL(min(map(str, Path(base._name).parent.glob("libggml-cpu*"))))
    blocks, x = np.tile(ggml.quantized(name, w), (repeats, 1)), x.reshape(-1, w.shape[1])
    context = _function(base, "ggml_init", _InitParameters)(_InitParameters(blocks.nbytes + (64 << 20)))

    def tensor(type, rows, data):
        made = _function(base, "ggml_new_tensor_2d", c_void_p, c_int, c_int64, c_int64)(context, type, w.shape[1], rows)
        ctypes.memmove(_function(base, "ggml_get_data", c_void_p)(made), data.ctypes.data, data.nbytes)
        return made

    operands = tensor(gguf.GGMLQuantizationType[name.upper()], len(blocks), blocks), tensor(0, len(x), x)
    product = _function(base, "ggml_mul_mat", *[c_void_p] * 3)(context, *operands)
    graph = _function(base, "ggml_new_graph", c_void_p)(context)
    _function(base, "ggml_build_forward_expand", c_void_p, c_void_p)(graph, product)

    class Plan(ctypes.Structure):
        _fields_ = ("work_size", c_size_t), ("work", c_void_p), ("others", c_void_p * 8)

    cpu.ggml_graph_plan.restype, cpu.ggml_graph_plan.argtypes = Plan, (c_void_p, c_int, c_void_p)
    plan = cpu.ggml_graph_plan(graph, threads, None)
    work = np.empty(plan.work_size + 1, np.uint8)
    plan.work, plan.held = work.ctypes.data, work
    return functools.partial(_function(cpu, "ggml_graph_compute", c_void_p, c_void_p), graph, ctypes.byref(plan))


def with_onnxruntime(w, x, threads, accuracy_level):
    """`MatMulNBits` of `w` in `Scheme("uint4", 32)`. At `accuracy_level` 4 it quantizes `x`, and at 0 it does not."""
    (rows, width), x = w.shape, x.reshape(-1, w.shape[1])
    codes, scale, *_ = w.packed
    options = {"K": width, "N": rows, "bits": 4, "block_size": 32, "accuracy_level": accuracy_level}
    node = helper.make_node("MatMulNBits", ["x", "codes", "scale"], ["y"], domain="com.microsoft", **options)
    constants = map(numpy_helper.from_array, (codes.reshape(rows, -1, 16), scale), ("codes", "scale"))
    inputs, outputs = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy")
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "product", inputs, outputs, list(constants))
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    binding, y = session.io_binding(), np.empty((len(x), rows), np.float32)
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    return lambda held=y: session.run_with_iobinding(binding)
