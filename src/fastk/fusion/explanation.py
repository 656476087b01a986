"""A fused function's `explain`: when its Python body runs, and what makes a call slow."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fastk.core.status import ValidationError
from fastk.core.tensors import CodedTensor
from fastk.fusion.body import Body
from fastk.fusion.prelude import Name
from fastk.fusion.tracing import Trace, descriptions
from fastk.ir.graph import ordered
from fastk.kernels.options import Options


def explanation(body: Body[Any], trace: Trace | str, sources: Sequence[Any] = ()) -> str:
    """`trace` may also be a doubt, or empty before the first call. The `sources` default to those it was made for."""
    if doubt := trace.doubt if isinstance(trace, Trace) else trace or body.current()[0].doubt:
        return (
            f"The Python body runs on every call, because {doubt}. That costs about 10 µs for each operation in it. "
            "To avoid it, work out such values before the call, and pass them as arguments."
        )
    if not isinstance(trace, Trace):
        return "Nothing that the body captures makes it run on every call. For more, give explain a call's arguments."
    reruns, slow = (
        list(_reruns(trace)),
        list(_slow_routes(trace, descriptions(trace.recipe, sources) or trace.described)),
    )
    reruns = reruns or ["The Python body ran once. Later calls with such arguments skip it."]
    return "\n".join([*reruns, *(slow or ["The work is one pass of compiled code."])])


def _labels(trace: Trace, names: list[Any]) -> str:
    positions = sorted({at for name in names if type(name) is Name for at in name.depends_on})
    return " or ".join([f"`{trace.labels[at]}`" if at >= 0 else "what it captured" for at in positions])


def _reruns(trace: Trace) -> Iterator[str]:
    if labels := _labels(trace, trace.looked_at):
        yield (
            f"The Python body runs again for each new value of {labels}, because it needs the value itself, as "
            "`range(...)` or an axis does. The latest 64 are remembered."
        )
    if labels := _labels(trace, trace.shaped):
        yield f"The Python body runs again for each new shape of {labels}. The latest 64 are remembered."


def _slow_routes(trace: Trace, sources: Sequence[Any]) -> Iterator[str]:
    for origin, cls, described in zip(trace.origins, trace.types, sources, strict=False):
        is_native = cls is type(described) or issubclass(cls, np.ndarray | CodedTensor)
        if not is_native and (label := _labels(trace, [origin])):
            if cls is list:
                yield f"A long list for {label} takes a millisecond to plan whenever it changes. An array does not."
            else:
                yield f"{label} is a {cls.__name__}, which each call converts in Python. A NumPy array is not."
    with suppress(ValidationError):
        yield from _slow_work(trace, sources)


def _slow_work(trace: Trace, sources: Sequence[Any]) -> Iterator[str]:
    dsts = [None] * trace.recipe.result_count
    if reason := trace.recipe.obstacle(sources, dsts):
        yield f"The work takes several passes over memory, because {reason}."
        return
    work = trace.recipe.describe(sources, dsts, Options())
    nodes = ordered(work.all_values, usual=True)
    if sum([node.lane.bits for node in nodes if node.op == "load"]) > 16:  # Fewer bits are looked up in a table.
        if any(node.op == "call" for node in nodes):
            yield "A scalar function of `vectorize` or of a format may be called for each element, without SIMD."
        if (bits := max([node.lane.bits for node in nodes if node.lane.kind in "iu"], default=0)) > 64:
            yield f"An exact value needs {bits}-bit integers, which have no SIMD. Round a part of it with fastk.cast."
