"""The ways to ask fastk for a job, each as a contender."""

import numpy as np

import fastk as fk
from bench.results import ONE_THREAD
from bench.timing import Contender
from fastk.runtime import threads


def contenders(job, wanted):
    """The first is the one that the ratio quotes: the function, with `out=` if it is elementwise."""
    workload = job.workload
    sources = [_wrap(element, x) for element, x in zip(workload.sources, job.sources, strict=True)]
    labels = "abc"[: len(sources)]
    names = dict(zip(labels, sources, strict=True), **workload.options)
    arguments = ", ".join(labels)
    options = "".join(f", {name}={name}" for name in workload.options)
    chain = callable(workload.function)
    names["function"] = fk.fuse(workload.function) if chain else getattr(fk, workload.function)

    if workload.dst is None:
        code = {"function": f"function({arguments}{options})"}
    else:
        names["out"] = sources[0] if job.out is job.sources[0] else _wrap(workload.dst, job.out)
        names |= {"dtype": workload.dst.dtype, "q": getattr(names["out"], "quantization", None)}
        required, inferred = _result_arguments(workload)
        allocating = f"function({arguments}{required}{inferred}{options})"
        code = {"out": f"function({arguments}{required}{options}, out=out)"}
        if "function" in wanted:
            code["function"] = allocating
        if "fused" in wanted and not chain:
            tensors = [x for x in labels if not np.isscalar(names[x])]
            names["fused"] = fk.fuse(eval(f"lambda {', '.join(tensors)}: {allocating}", names))
            code["fused"] = f"fused({', '.join(tensors)}, out=out)"
    if {"run", "run_op"} & set(wanted) and not chain and workload.function != "calibrate":
        code |= {name: text for name, text in _kernel_calls(job, sources, names).items() if name in wanted}
    found = [Contender(name, "fastk", text, names, _codes) for name, text in code.items()]
    if job.threads > 1:
        found.append(Contender(ONE_THREAD, "fastk", found[0].code, names, _codes, around=threads.serial))
    return found


def _result_arguments(workload):
    """The arguments that describe the result: those always needed, and those that `out=` replaces."""
    function, dst = workload.function, workload.dst
    if function in ("quantize", "requantize"):
        return ", q, dtype", ""
    if function == "cast":
        return ", dtype", ""
    if callable(function) or function == "clamp":
        return "", ""
    if dst.scale is not None:
        return "", ", quantization=q"
    widens = function == "mul" and dst != workload.sources[0]
    return "", ", dtype=dtype" if widens else ""


def _kernel_calls(job, sources, names):
    from fastk.kernels.function_kernel import KERNELS

    kernel = KERNELS[job.workload.kernel]()
    infos = [x if np.isscalar(x) else fk.TensorInfo.of(x) for x in sources]
    out = names.get("out")
    kernel.configure(*infos, None if out is None else fk.TensorInfo.of(out), **job.workload.options)
    if out is None:
        results = kernel.dst if type(kernel.dst) is tuple else (kernel.dst,)
        outputs = [np.empty(info.shape, info.data_type.dtype) for info in results]
    else:
        outputs = [out]

    tensors = [x for x in sources if not np.isscalar(x)]
    operands = {f"x{index}": x for index, x in enumerate((*tensors, *outputs))}
    names |= operands | {"kernel": kernel}
    code = {"run": f"kernel.run({', '.join(operands)}); x{len(tensors)}"}
    if job.threads == 1:
        pack = fk.TensorPack(*tensors, dst=outputs[0] if len(outputs) == 1 else tuple(outputs))
        names |= {"pack": pack, "window": kernel.window, "thread": fk.ThreadInfo()}
        code["run_op"] = f"kernel.run_op(pack, window, thread); x{len(tensors)}"
    return code


def _wrap(element, array):
    if np.isscalar(array):
        return array
    if element.posit:
        return fk.CustomTensor(array, fk.posit(16, es=1))  # SoftPosit's posit16
    if element.scale is None:
        return array
    parameters = element.quantization(array.shape)
    return fk.QTensor(array, fk.QuantizationInfo(*parameters, element.axis, element.block_size))


def _codes(value):
    if isinstance(value, fk.QuantizationInfo):
        return np.float32(value.scale)
    if isinstance(value, tuple):
        return tuple(map(_codes, value))
    return value if isinstance(value, np.ndarray | np.generic) else value.data
