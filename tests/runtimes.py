"""Single operations on the real LiteRT, XNNPACK, onnxruntime and PyTorch, for tests and benchmarks.

Each builder takes a convention's name, and returns a `Prepared` for this machine's build with its inputs bound.
Quantization parameters are `(scale, zero_point)` pairs. A runtime is imported only when it is used.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

RUNTIMES = ("litert", "xnnpack", "onnxruntime", "torch")
_LITERT_OPTIONS = {
    "ADD": "AddOptions",
    "MUL": "MulOptions",
    "CONV_2D": "Conv2DOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "AVERAGE_POOL_2D": "Pool2DOptions",
}


class Prepared(NamedTuple):
    run: Callable[[], object]
    """Runs the operation and nothing else: the thing to time."""
    output: Callable[[], np.ndarray]
    """The codes or floats that the last run produced."""

    def result(self):
        self.run()
        return self.output()


class NotDelegatedError(RuntimeError):
    """XNNPACK declined the operation, so LiteRT would have run a kernel of its own instead."""


def binary(runtime, op, a, qa, b, qb, qo, *, threads=1):
    """`op` is "mul" or "add"; `a` and `b` are codes of one 8-bit type, and broadcast."""
    out = np.empty(np.broadcast_shapes(a.shape, b.shape), a.dtype)
    if runtime == "torch":
        torch = _torch(threads)
        function = getattr(torch.ops.quantized, op)
        operands = _torch_quantized(a, qa), _torch_quantized(b, qb)
        return _torch_prepared(function, *operands, float(np.float32(qo[0])), int(qo[1]))
    if runtime.startswith("onnxruntime"):
        inputs = {"a": a, **_onnx_parameters("a", qa, a.dtype), "b": b, **_onnx_parameters("b", qb, a.dtype)}
        inputs |= _onnx_parameters("out", qo, a.dtype)
        return _onnx(f"QLinear{op.title()}", inputs, ("a", "b"), out, threads, domain="com.microsoft")
    return _litert(runtime, op.upper(), [(a, qa), (b, qb)], [], (out, qo), threads)


def quantize(runtime, x, q, dtype=np.uint8, *, axis=None, block_size=None, threads=1):
    """`axis` needs onnxruntime or torch; `block_size` needs onnxruntime."""
    out = np.empty(x.shape, dtype)
    if runtime.startswith("onnxruntime"):
        inputs = {"x": x, **_onnx_parameters("out", q, dtype)}
        return _onnx("QuantizeLinear", inputs, ("x",), out, threads, axis=axis, block_size=block_size)
    _check_granularity(runtime, axis, block_size)
    if runtime == "torch":
        torch = _torch(threads)
        kind = {"uint8": torch.quint8, "int8": torch.qint8, "int32": torch.qint32}[out.dtype.name]
        function = torch.quantize_per_tensor if axis is None else torch.quantize_per_channel
        return _torch_prepared(function, torch.from_numpy(x), *_torch_parameters(q, axis), kind)
    return _litert(runtime, "QUANTIZE", [(x, None)], [], (out, q), threads)


def dequantize(runtime, codes, q, *, axis=None, block_size=None, threads=1):
    """`axis` needs onnxruntime or torch; `block_size` needs onnxruntime."""
    out = np.empty(codes.shape, np.float32)
    if runtime.startswith("onnxruntime"):
        inputs = {"x": codes, **_onnx_parameters("x", q, codes.dtype)}
        return _onnx("DequantizeLinear", inputs, ("x",), out, threads, axis=axis, block_size=block_size)
    _check_granularity(runtime, axis, block_size)
    if runtime == "torch":
        _torch(threads)
        return _torch_prepared(_torch_quantized(codes, q, axis).dequantize)
    return _litert(runtime, "DEQUANTIZE", [(codes, q)], [], (out, None), threads)


def pointwise_convolution(runtime, x, qx, weights, weight_scales, bias, qo, *, threads=1):
    """LiteRT's per-channel int8 convolution, which requantizes `(x - zx) @ weights.T + bias`.

    `x` is (pixels, inputs), `weights` is (outputs, inputs) and `bias` is int32 (outputs,).
    """
    pixels, channels = len(x), len(weights)
    zeros = np.zeros(channels, np.int64)
    constants = [(weights[:, None, None], (weight_scales, zeros)), (bias, (np.float32(qx[0]) * weight_scales, zeros))]
    out = np.empty((1, 1, pixels, channels), np.int8)
    run, output = _litert(runtime, "CONV_2D", [(x[None, None], qx)], constants, (out, qo), threads)
    return Prepared(run, lambda: output()[0, 0])


def fully_connected(runtime, x, qx, weights, qw, bias, qo, *, threads=1):
    """LiteRT's FULLY_CONNECTED or onnxruntime's QGemm, which requantize `(x - zx) @ (weights - zw).T + bias`.

    `x` is (rows, inputs), `weights` is (outputs, inputs) with one scale or one for each output, and `bias` is int32.
    """
    out = np.empty((len(x), len(weights)), x.dtype)
    if runtime.startswith("onnxruntime"):
        inputs = {"x": x, **_onnx_parameters("x", qx, x.dtype), "w": weights}
        inputs |= {**_onnx_parameters("w", qw, weights.dtype), "bias": bias, **_onnx_parameters("out", qo, x.dtype)}
        return _onnx("QGemm", inputs, ("x",), out, threads, domain="com.microsoft", transB=1)
    scales = np.ravel(np.float32(qw[0]))
    zeros = np.zeros(len(scales), np.int64)
    constants = [(weights, (scales, zeros + qw[1])), (bias, (np.float32(qx[0]) * scales, zeros))]
    return _litert(runtime, "FULLY_CONNECTED", [(x, qx)], constants, (out, qo), threads)


def pool(runtime, kind, x, qx, qo, size, step, padding=0, *, count_padding=False, threads=1):
    """`kind` is "max" or "avg". `x` has the axes height, width and channels. LiteRT's padding must be "same"."""
    out = np.empty((1, *[(n + 2 * padding - size) // step + 1 for n in x.shape[:2]], x.shape[2]), x.dtype)
    if runtime == "litert":
        options = {
            "strideW": step,
            "strideH": step,
            "filterWidth": size,
            "filterHeight": size,
            "padding": int(not padding),
        }
        return _litert(runtime, "AVERAGE_POOL_2D", [(x[None], qx)], [], (out, qo), threads, **options)
    attributes = {"kernel_shape": [size] * 2, "strides": [step] * 2, "pads": [padding] * 4, "domain": "com.microsoft"}
    if kind == "max":
        return _onnx("NhwcMaxPool", {"x": x[None]}, ("x",), out, threads, **attributes)
    inputs = {"x": x[None], **_onnx_parameters("x", qx, x.dtype), **_onnx_parameters("out", qo, x.dtype)}
    attributes |= {"channels_last": 1, "count_include_pad": int(count_padding)}
    return _onnx("QLinearAveragePool", inputs, ("x",), out, threads, **attributes)


def random_layer(rng, dtype, rows, *, per_channel, ties):
    """Operands for `fully_connected`. Weights are small, since without VNNI onnxruntime saturates pairs of products."""
    outputs, middle = 2048 // rows + 19, 128 * (dtype == "uint8")
    x = (rng.integers(-128, 128, (rows, 16)) + middle).astype(dtype)
    weights = (rng.integers(-3, 4, (outputs, 16)) + middle).astype(dtype)
    size = outputs if per_channel else None
    scales = np.float32(rng.choice([0.05, 0.1, 0.15, 0.3], size) if ties else rng.uniform(0.02, 0.1, size))
    qx, qo = ((float(np.float32(scale)), middle + int(rng.integers(-40, 40))) for scale in (0.1, 0.6))
    return x, qx, weights, (scales.tolist(), middle), np.int32(rng.integers(-300, 300, outputs)), qo


def _check_granularity(runtime, axis, block_size):
    if block_size is not None or (axis is not None and runtime != "torch"):
        raise ValueError(f"{runtime} is not built with axis={axis}, block_size={block_size}")


def _litert(runtime, operator, inputs, constants, output, threads, **options):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolver = OpResolverType.BUILTIN_REF if runtime == "litert" else OpResolverType.AUTO
    interpreter = Interpreter(
        model_content=_litert_model(operator, inputs, constants, output, options),
        num_threads=threads,
        experimental_op_resolver_type=resolver,
    )
    interpreter.allocate_tensors()
    if runtime != "litert" and all(op["op_name"] != "DELEGATE" for op in interpreter._get_ops_details()):
        raise NotDelegatedError(operator)
    for index, (array, _) in enumerate(inputs):
        interpreter.set_tensor(index, array)
    return Prepared(interpreter.invoke, lambda: interpreter.get_tensor(len(inputs) + len(constants)))


def _litert_model(operator, inputs, constants, output, fields):
    """The flatbuffer of a one-operator graph. Tensors are `(array, quantization)` pairs."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    buffers, tensors = [schema.BufferT()], []
    for index, (array, q) in enumerate([*inputs, *constants, output]):
        kind = getattr(schema.TensorType, array.dtype.name.upper())
        tensor = schema.TensorT(shape=list(array.shape), type=kind, name=f"t{index}")
        if q is not None:
            tensor.quantization = schema.QuantizationParametersT(
                scale=np.ravel(q[0]).tolist(), zeroPoint=np.ravel(q[1]).tolist()
            )
        if 0 <= index - len(inputs) < len(constants):
            tensor.buffer = len(buffers)
            buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))
        tensors.append(tensor)

    last = len(tensors) - 1
    node = schema.OperatorT(inputs=list(range(last)), outputs=[last])
    if options := _LITERT_OPTIONS.get(operator):
        strides = {"strideW": 1, "strideH": 1} if operator == "CONV_2D" else fields
        node.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        node.builtinOptions = getattr(schema, options + "T")(**strides)
    code = getattr(schema.BuiltinOperator, operator)
    graph = schema.SubGraphT(tensors=tensors, inputs=list(range(len(inputs))), outputs=[last], operators=[node])
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)],
        subgraphs=[graph],
        buffers=buffers,
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _onnx_parameters(name, q, dtype):
    scale = np.asarray(q[0], np.float32)
    return {f"{name}_scale": scale, f"{name}_zero": np.broadcast_to(q[1], scale.shape).astype(dtype)}


def _onnx(operator, inputs, fed, out, threads, **attributes):
    """A one-node session. Inputs named in `fed` and `out` are bound in place; the rest are constants."""
    import onnxruntime
    from onnx import helper, numpy_helper

    def describe(name, array):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    graph = helper.make_graph(
        [helper.make_node(operator, list(inputs), ["out"], **attributes)],
        operator,
        [describe(name, inputs[name]) for name in fed],
        [describe("out", out)],
        [numpy_helper.from_array(array, name) for name, array in inputs.items() if name not in fed],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Workers that spin after a run would steal the cores from whichever contender is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    arrays = {name: np.ascontiguousarray(inputs[name]) for name in fed}
    for name, array in arrays.items():
        binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    binding.bind_output("out", "cpu", 0, out.dtype, out.shape, out.ctypes.data)

    def run(keep_alive=(arrays, out)):  # the binding holds only addresses
        session.run_with_iobinding(binding)

    return Prepared(run, lambda: out)


def _torch(threads):
    """PyTorch's thread count is global: the last builder called decides it."""
    import torch

    torch.set_num_threads(threads)
    warnings.filterwarnings("ignore", message=".*quantize_per_tensor.*deprecated")
    return torch


def _torch_parameters(q, axis):
    import torch

    scale = np.asarray(q[0], np.float32)
    if axis is None:
        return float(scale), int(q[1])
    zero_point = np.broadcast_to(q[1], scale.shape).astype(np.int64)
    return torch.from_numpy(scale.astype(np.float64)), torch.from_numpy(zero_point), axis


def _torch_quantized(codes, q, axis=None):
    import torch

    make = torch._make_per_tensor_quantized_tensor if axis is None else torch._make_per_channel_quantized_tensor
    return make(torch.from_numpy(np.ascontiguousarray(codes)), *_torch_parameters(q, axis))


def _torch_prepared(function, *arguments):
    last = None

    def run():
        nonlocal last
        last = None  # lets the allocator hand the same block back
        last = function(*arguments)

    return Prepared(run, lambda: (last.int_repr() if last.is_quantized else last).numpy())
