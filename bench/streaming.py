"""The streaming limit: a loop that only moves a case's bytes. It shares no code with fastk."""

import functools

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from bench.timing import Contender

_LINE = 64
_UNROLL = 4
_CACHED = 1 << 20
"""Bytes below which non-temporal stores cannot win."""

_I64 = ir.IntType(64)
_VECTOR = ir.VectorType(_I64, _LINE // 8)
_LOOP = ir.FunctionType(_I64, [_I64.as_pointer(), _I64, _I64])


def contenders(sources, outputs, threads):
    """Every way to stream that might be the fastest. They leave garbage in `outputs`."""
    if outputs and outputs[0] is sources[0]:  # the other contenders still need their input
        outputs = [sources[0].copy()]
        sources = [outputs[0], *sources[1:]]
    # Small broadcast operands and reduced outputs stay in the cache.
    floor = max(map(_span, sources)) // 12
    sources, outputs = ([a for a in arrays if _span(a) > floor] for arrays in (sources, outputs))
    spans = [_span(array) for array in (*sources, *outputs)]
    lines = tuple(_UNROLL * round(span / min(spans)) for span in spans)
    steps = min((span - _LINE) // (count * _LINE) for span, count in zip(spans, lines, strict=True))
    addresses = np.array([-(-a.ctypes.data // _LINE) * _LINE for a in (*sources, *outputs)], np.int64)

    drivers = {"one thread": _serial}
    if threads > 1 and sum(spans) > _CACHED // 16:
        drivers["all threads"] = _parallel
    stores = ("plain", "non-temporal") if outputs and sum(spans) > _CACHED else ("plain",)
    found = []
    for store in stores:
        loop = _compile(lines, len(sources), store == "non-temporal").get_function_address("stream")
        for label, driver in drivers.items():
            names = {"driver": driver, "addresses": addresses, "keep_alive": (sources, outputs)}
            code = f"driver({loop}, addresses, {steps}, {threads})"
            found.append(Contender(f"{store}, {label}", "stream", code, names))
    return found


def _span(array):
    """The bytes that reach the cache: the gaps of a stepped slice do, row padding does not."""
    step = min((s for s, n in zip(array.strides, array.shape, strict=True) if n > 1), default=array.itemsize)
    return (array.size - 1) * step + array.itemsize


@functools.cache
def _compile(lines, source_count, non_temporal):
    """`stream(addresses, begin, end)`: each step moves `lines[i]` aligned cache lines of stream i."""
    module = ir.Module()
    function = ir.Function(module, _LOOP, "stream")
    addresses, begin, end = function.args
    entry, body, done = map(function.append_basic_block, ("entry", "body", "done"))
    b = ir.IRBuilder(entry)
    bases = [b.inttoptr(b.load(b.gep(addresses, [_I64(i)])), _VECTOR.as_pointer()) for i in range(len(lines))]
    b.branch(body)

    b.position_at_end(body)
    step, digest = b.phi(_I64), b.phi(_VECTOR)
    values = []
    for part in range(_UNROLL):
        pointers = [
            [
                b.gep(base, [b.add(b.mul(step, _I64(count)), _I64(line))])
                for line in range(part * count // _UNROLL, (part + 1) * count // _UNROLL)
            ]
            for base, count in zip(bases, lines, strict=True)
        ]
        loads = [b.load(pointer, align=_LINE) for stream in pointers[:source_count] for pointer in stream]
        values.append(b.not_(functools.reduce(b.add, loads)))
        for pointer in (pointer for stream in pointers[source_count:] for pointer in stream):
            store = b.store(values[-1], pointer, align=_LINE)
            if non_temporal:
                store.set_metadata("nontemporal", module.add_metadata([ir.IntType(32)(1)]))
    # Returning a digest keeps the loads of a reduction alive.
    new_digest = functools.reduce(b.add, [*values, digest]) if source_count == len(lines) else digest
    new_step = b.add(step, _I64(1))
    for phi, first, following in (step, begin, new_step), (digest, _VECTOR(None), new_digest):
        phi.add_incoming(first, entry)
        phi.add_incoming(following, body)
    b.cbranch(b.icmp_signed("<", new_step, end), body, done)

    b.position_at_end(done)
    if non_temporal:
        b.fence("seq_cst")
    b.ret(functools.reduce(b.add, (b.extract_element(new_digest, _I64(i)) for i in range(_VECTOR.count))))

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = numba.config.CPU_FEATURES
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=numba.config.CPU_NAME or llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten() if features is None else features,
    )
    return llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)


@intrinsic
def _call(context, loop, addresses, begin, end):
    def generate(context, builder, signature, arguments):
        loop, addresses, begin, end = arguments
        loop = builder.inttoptr(loop, _LOOP.as_pointer())
        return builder.call(loop, [builder.inttoptr(addresses, _LOOP.args[0]), begin, end])

    return numba.int64(numba.int64, numba.int64, numba.int64, numba.int64), generate


@numba.njit(cache=True)
def _serial(loop, addresses, steps, threads):
    if steps > 0:
        _call(loop, np.int64(addresses.ctypes.data), 0, steps)


@numba.njit(cache=True, parallel=True)
def _parallel(loop, addresses, steps, threads):
    for thread in numba.prange(threads):
        begin, end = steps * np.int64(thread) // threads, steps * (np.int64(thread) + 1) // threads
        if begin < end:
            _call(loop, np.int64(addresses.ctypes.data), begin, end)
