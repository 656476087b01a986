"""`ElementwiseWork`: expressions evaluated once for each element of their results."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from fastk.core.arrays import Array
from fastk.core.caching import cached_property
from fastk.core.data_type import Kind
from fastk.core.loading import backend
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo, broadcast_shape
from fastk.jit.program import Program
from fastk.jit.task import MAX_POINTERS, SCRATCH, Phase, Task
from fastk.jit.vec import Spread
from fastk.runtime import profile
from fastk.runtime.expression import Expression
from fastk.runtime.layout import chosen_layout
from fastk.runtime.operands import ABSENT, CACHE_LINE, cached_bytes, loops_over, with_one_blocking
from fastk.runtime.tiling import BAND_BYTES, elementwise_task
from fastk.runtime.work import Work, raise_scalar_failure
from fastk.window.space import Loop, Space
from fastk.window.window import Window

_NS_PER_TRANSPOSED_BYTE = 0.04


def _common_shape(results: Sequence[TensorInfo]) -> Shape:
    shapes = [info.shape for info in results]
    if len(shapes) == 1:
        return shapes[0]
    with suppress(ValidationError):
        if len({info.size > 0 for info in results}) == 1:
            return broadcast_shape(shapes)
    raise ValidationError(f"results of the shapes {shapes} do not fit one loop; compute them in separate calls")


class ElementwiseWork(Work):
    """`expression` gives the elements of `results`. One of a smaller shape is written again and again."""

    def __init__(self, sources: Sequence[TensorInfo], results: Sequence[TensorInfo], expression: Expression) -> None:
        self.sources, self.results, self._expression = tuple(sources), tuple(results), expression
        shape = _common_shape(results)
        self.in_place = all(info.shape == shape for info in results)
        is_quantized = any(info.is_quantized for info in (*sources, *results))
        self.family = Kind.QUANTIZED if is_quantized else results[-1].data_type.kind
        spreads, used = expression.spreads, expression.loads
        self._spread_operands = {id(spread): at for at, spread in enumerate(spreads, len(sources) + len(results))}
        spreads = spreads and with_one_blocking(spreads, shape)
        operands: list[TensorInfo | Spread] = [
            *[info if at in used else ABSENT for at, info in enumerate(sources)],
            *results,
            *spreads,
        ]
        if len(operands) > MAX_POINTERS:
            raise ValidationError(f"this needs {len(operands)} arrays and parameters; the limit is {MAX_POINTERS}")
        self.constants: Sequence[Array] = [spread.values for spread in spreads]
        loops = loops_over(shape, operands)
        leader = len(sources) + max(reversed(range(len(results))), key=lambda at: results[at].size)
        self.space = Space.merged(loops, len(operands), leader)
        self._bytes = sum(map(cached_bytes, (*sources, *results)))

    @cached_property
    def cost(self) -> float:  # type: ignore[override]
        steps = zip(self.sources, self.space.loops[0].strides, strict=False)
        transposed = sum([info.data_type.itemsize for info, step in steps if abs(step) > CACHE_LINE])
        return (
            self._expression.estimated_cost(self.space, self._bytes)
            + self.space.size * transposed * _NS_PER_TRANSPOSED_BYTE
        )

    @property
    def _program(self) -> Program:
        return self._expression.program

    @cached_property
    def _pointers(self) -> list[int]:
        """The operand behind each of the block's pointers."""
        loads = [at if isinstance(at, int) else self._spread_operands[id(at)] for at in self._program.inputs]
        return [*loads, *range(len(self.sources), len(self.sources) + len(self.results))]

    def _boxes(self, window: Window | None) -> list[Space]:
        return [box.of_operands(self._pointers) for box in self.space.boxes(window)]

    def phases(self, windows: Sequence[Window | None], threads: int) -> list[Phase]:
        has_bands = len(windows) <= threads
        return [
            [self.tasks(window, threads, at * BAND_BYTES if has_bands else None) for at, window in enumerate(windows)]
        ]

    def tasks(self, window: Window | None, threads: int = 1, band: int | None = 0) -> list[Task]:
        streams = self.may_stream and profile.streams(self.family, self._bytes)
        traffic = self._expression.traffic(self.space.size, self._bytes, threads, streams=streams)
        tasks = [
            elementwise_task(self._program, self._pointers, box, traffic, band=band) for box in self._boxes(window)
        ]
        if any(task.operands[-1] == SCRATCH for task in tasks):
            self.scratch_size = max(self.scratch_size, (band or 0) + BAND_BYTES)
        return tasks

    @property
    def held(self) -> object:
        return self._program.held, self.constants

    def explain(self) -> str:
        sizes = tuple([lane.itemsize for lane in self._program.structure.pointer_lanes])
        box = (self._boxes(None) or [Space((Loop(1, sizes),), (0,) * len(sizes))])[0]
        layout, _ = chosen_layout(self._program.structure, box)
        source = backend("block").build(self._program.structure, layout.load_steps, layout.lanes).source
        steps = " ".join(f"{step.op}:{step.lane}" for step in self._program.structure.steps)
        return (
            f"steps: {steps}\nlanes: {layout.lanes}, staged operands: {sum(layout.awkward)}"
            f"{', short rows joined' if layout.flat else ''}\n{backend('engine').assembly(source)}"
        )

    def raise_failure(self, failure: int) -> NoReturn:
        raise_scalar_failure(self._program.held, failure)
