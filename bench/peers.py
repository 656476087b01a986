"""Hands a job to other libraries. Each is imported only when a case needs it.

A peer is a library and some code in which `a`, `b` and `c` are the sources, `out` is the output and
`tmp` is scratch space like it, all in that library's own types and prepared outside the timing.
"""

import os
import re
import sys
from functools import cache
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

from bench.timing import Contender
from tests import runtimes


class Peer(NamedTuple):
    library: str
    code: str = ""
    target: float | None = None
    """The ratio to reach over this peer, where it is not the workload's."""


def contenders(job):
    """The peers that can do the job. Those that have no counterpart for its layout are left out."""
    found = [(peer, _ADAPTERS[peer.library](job, peer)) for peer in job.workload.peers]
    return [(peer, contender) for peer, contender in found if contender]


def set_threads(count):
    """Sets the global thread count of the peers that are loaded."""
    for module, setter in ("torch", "set_num_threads"), ("cv2", "setNumThreads"):
        if module in sys.modules:
            getattr(sys.modules[module], setter)(count)
    # numexpr restarts its pool on every call of the setter.
    if (numexpr := sys.modules.get("numexpr")) and numexpr.get_num_threads() != count:
        numexpr.set_num_threads(count)


def _names(job, peer, convert=lambda array: array):
    names = dict(zip("abc", job.sources, strict=False), out=job.out, **job.workload.constants)
    if "tmp" in peer.code:
        names["tmp"] = np.empty(job.out.shape, job.workload.scratch or job.out.dtype)
    for name, element, array in zip(("a", "b"), job.workload.sources, job.sources, strict=False):
        names |= _parameters(name, element, array)
    names |= _parameters("out", job.workload.dst, job.out)
    return {name: convert(x) if isinstance(x, np.ndarray) else x for name, x in names.items()}


def _parameters(name, element, array):
    """`a_scale`, `a_zero` and so on. Parameters along the last axis broadcast as they are."""
    if getattr(element, "scale", None) is None:
        return {}
    return dict(zip((f"{name}_scale", f"{name}_zero"), element.quantization(array.shape), strict=True))


def _numpy(job, peer):
    return Contender(peer.library, "numpy", peer.code, _names(job, peer) | {"np": np, "ml": ml_dtypes})


def _opencv(job, peer):
    import cv2

    names, code = _names(job, peer) | {"cv2": cv2, "np": np}, peer.code
    last = "abc"[len(job.sources) - 1]
    if job.layout == "rgb_vector" and "addWeighted" in code:  # it takes no scalars
        names[last] = names[last][None, None]
    elif job.layout == "rgb_vector":
        names[last] = tuple(map(float, names[last]))
    elif job.layout == "rgb_mask":  # several times faster than OpenCV's own broadcasting
        names["mask"], names[last] = names[last], np.empty(job.out.shape, names[last].dtype)
        code = f"cv2.merge((mask, mask, mask), {last}); {code}"
    elif job.layout == "row":
        names[last] = names[last][None]
    return Contender(peer.library, "opencv", code, names)


def _numexpr(job, peer):
    import numexpr

    names = _names(job, peer)
    # Compiled ahead, since `evaluate` looks its expression up on every call.
    operands = list("abc"[: len(job.sources)])
    program = numexpr.NumExpr(peer.code, [(x, numexpr.necompiler.getType(names[x])) for x in operands])
    code = f"program({', '.join(operands)}, out=out, casting='same_kind', ex_uses_vml=False)"
    return Contender(peer.library, "numexpr", code, names | {"program": program})


def _to_torch(array):
    import torch

    if array.dtype.type.__module__ != "ml_dtypes":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def _from_torch(value):
    import torch

    if isinstance(value, tuple):
        value = value[0]
    if value.is_quantized:
        return value.int_repr().numpy()
    name = str(value.dtype).removeprefix("torch.")
    if hasattr(ml_dtypes, name):
        return value.view(getattr(torch, f"int{8 * value.itemsize}")).numpy().view(name)
    return value.numpy()


def _torch(job, peer):
    import torch

    return Contender(peer.library, "torch", peer.code, _names(job, peer, _to_torch) | {"torch": torch}, _from_torch)


def _torch_quantized(job, peer):
    """As "torch", with `a` a quantized tensor of the same strides."""
    import torch

    contender, codes = _torch(job, peer), job.sources[0]
    extent = 1 + sum((n - 1) * stride for n, stride in zip(codes.shape, codes.strides, strict=True))
    memory = torch.from_numpy(np.lib.stride_tricks.as_strided(codes, (extent,), (1,)))
    names = contender.names
    memory = torch._make_per_tensor_quantized_tensor(memory, names["a_scale"], names["a_zero"])
    names["a"] = memory.as_strided(codes.shape, codes.strides)
    return contender


def _torch_compile(job, peer):
    if job.out.size < 10_000:  # its guards alone take longer than the other peers
        return None
    import torch

    torch.compiler.reset()
    torch.set_num_threads(job.threads)  # fixed in the generated code, like the shapes
    names = _names(job, peer, _to_torch) | {"torch": torch, "__name__": __name__}
    arguments = ", ".join([*"abc"[: len(job.sources)], "out"])
    function = eval(f"lambda {arguments}: out.copy_({peer.code})", names)
    names["compiled"] = torch.compile(function, dynamic=False, fullgraph=True)
    return Contender(peer.library, "torch", f"compiled({arguments})", names, _from_torch)


def jitted(expression, names, threads, out=None):
    """`jax.jit` of an expression. Its arrays are on the device beforehand, and it reuses `out`'s memory."""
    import jax

    device = _jax_device(threads)
    used = {name: value for name, value in names.items() if re.search(rf"\b{name}\b", expression)}
    arrays = {name: jax.device_put(value, device) for name, value in used.items() if isinstance(value, np.ndarray)}
    numbers = tuple([(name, value) for name, value in used.items() if name not in arrays])
    names = arrays | {
        "function": _traced(expression, tuple(arrays), numbers, threads),
        "last": [jax.device_put(out, device)],
    }
    code = f"last[0] = function(last[0], {', '.join(arrays)}).block_until_ready(); last[0]"
    return Contender("jax", "jax", code, names, np.array)


@cache
def _jax_device(threads):
    """XLA sizes a client's pool when it makes it."""
    from jaxlib import xla_client

    with mock.patch.dict(os.environ, PJRT_NPROC=str(threads)):
        return xla_client.make_cpu_client(asynchronous=False).devices()[0]


@cache
def _traced(expression, arrays, numbers, threads):
    """Code is compiled for one size of pool."""
    import jax

    function = eval(f"lambda _, {', '.join(arrays)}: {expression}", {"jax": jax, "jnp": jax.numpy, **dict(numbers)})
    return jax.jit(function, donate_argnums=0, keep_unused=True)


def _is_dense(job):
    return all(x.flags.c_contiguous for x in (*job.sources, job.out) if isinstance(x, np.ndarray))


def _jax(job, peer):
    """It has no strides. At 1K its dispatch alone takes longer than the other peers."""
    if not _is_dense(job) or job.layout == "in_place" or job.sources[0].size < 10_000:
        return None
    return jitted(peer.code, _names(job, peer), job.threads, None if job.out is None else job.out.copy())


def _numkong(job, peer):
    """It does not broadcast, and some of its calls take only vectors."""
    import numkong

    if not _is_dense(job) or len({np.shape(x) for x in job.sources} - {()}) > 1:
        return None
    return Contender(peer.library, "numkong", peer.code, _names(job, peer, np.ravel) | {"nk": numkong})


def _softposit(job, peer):
    """At microseconds an element, a thousand elements tell the time of them all."""
    import softposit

    a, b = (np.broadcast_to(x, job.out.shape).flat[:1000].tolist() for x in job.sources)
    names = {"a": a, "b": b, "posit16": softposit.posit16}
    return Contender(peer.library, "softposit", peer.code, names, np.array, len(a) / job.out.size)


def _runtime(job, peer):
    """One operator of a quantized runtime, built by `tests.runtimes`.

    These take dense tensors only. For other layouts onnxruntime, which reads its inputs in place, runs
    behind the copies that a user would have to make.
    """
    workload, runtime = job.workload, peer.library.removesuffix(" operator")
    dense = [np.ascontiguousarray(source) for source in job.sources]
    names, steps = {"np": np, "sources": job.sources, "dense": dense, "out": job.out}, []
    for index, source in enumerate(job.sources):
        if dense[index] is not source:
            steps.append(f"np.copyto(dense[{index}], sources[{index}])")
    if steps and runtime != "onnxruntime":
        return None

    first, dst = workload.sources[0], workload.dst
    qa, qo = first.quantization(dense[0].shape), dst.quantization(job.out.shape)
    coded = dst if workload.function == "quantize" else first
    keywords = {"threads": job.threads}
    granularity = {"axis": coded.axis, "block_size": coded.block_size}
    if workload.function == "quantize":
        prepared = runtimes.quantize(runtime, dense[0], qo, dst.dtype, **granularity, **keywords)
    elif workload.function == "dequantize":
        prepared = runtimes.dequantize(runtime, dense[0], qa, **granularity, **keywords)
    elif len(dense) == 1:
        output = np.empty_like(dense[0], dst.dtype), qo
        prepared = runtimes._litert(runtime, peer.code, [(dense[0], qa)], [], output, job.threads)
    else:
        qb = workload.sources[1].quantization(dense[1].shape)
        prepared = runtimes.binary(runtime, workload.function, dense[0], qa, dense[1], qb, qo, **keywords)

    steps.append("run()")
    if not job.out.flags.c_contiguous:
        steps.append("np.copyto(out, output())")
    names |= prepared._asdict()
    return Contender(peer.library, runtime, "; ".join(steps), names, lambda _: prepared.output())


_ADAPTERS = {
    "numpy": _numpy,
    "ml_dtypes": _numpy,
    "opencv": _opencv,
    "numexpr": _numexpr,
    "jax": _jax,
    "numkong": _numkong,
    "torch": _torch,
    "torch quantized": _torch_quantized,
    "torch.compile": _torch_compile,
    "softposit": _softposit,
    "torch operator": _runtime,
    "onnxruntime": _runtime,
    "xnnpack": _runtime,
}
