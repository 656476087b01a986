"""`ElementwiseWork`: expressions evaluated once for each element of their results."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from fastk.arithmetic.operand import Operand
from fastk.core.arrays import Array
from fastk.core.caching import cached_property
from fastk.core.cpu_info import CPUInfo
from fastk.core.data_type import Kind
from fastk.core.loading import backend
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo, broadcast_shape
from fastk.jit.program import LOADS, Program, ordered, weight
from fastk.jit.task import MAX_POINTERS, Task
from fastk.jit.vec import Vec
from fastk.runtime import profile
from fastk.runtime.layout import chosen_layout, elementwise_task
from fastk.runtime.operands import ABSENT, loops_over, with_one_blocking
from fastk.runtime.tabulation import tabulated
from fastk.runtime.work import Work, raise_scalar_failure
from fastk.window.space import Loop, Space
from fastk.window.window import Window

_NS_PER_BYTE, _NS_PER_BYTE_PAST_L2, _NS_PER_WEIGHT, _NS_PER_ROW = 0.010, 0.015, 0.0025, 2.0


def estimated_cost(nodes: Sequence[Vec], space: Space, size: int) -> float:
    """Nanoseconds for `nodes` over `space`, whose operands take `size` bytes."""
    varying: dict[int, float] = {}
    for node in nodes:
        if node.op in LOADS or any(argument.serial in varying for argument in node.args):
            varying[node.serial] = weight(node)
    memory = size * (_NS_PER_BYTE if size <= CPUInfo.get().l2_cache_size else _NS_PER_BYTE_PAST_L2)
    rows = space.size // max(space.loops[0].extent, 32)
    return max(memory, space.size * sum(varying.values()) * _NS_PER_WEIGHT) + rows * _NS_PER_ROW


def _common_shape(results: Sequence[TensorInfo]) -> Shape:
    shapes = [info.shape for info in results]
    with suppress(ValidationError):
        if len({info.size > 0 for info in results}) == 1:
            return broadcast_shape(shapes)
    raise ValidationError(f"results of the shapes {shapes} do not fit one loop; compute them in separate calls")


class ElementwiseWork(Work):
    """`outputs` are in terms of loads of `sources`. One of a smaller shape is written again and again."""

    def __init__(self, sources: Sequence[TensorInfo], outputs: Sequence[Operand]) -> None:
        results, values = zip(*outputs, strict=True)
        self.sources, self.results, self._values = tuple(sources), results, values
        shape = _common_shape(results)
        self.in_place = all(info.shape == shape for info in results)
        is_quantized = any(info.is_quantized for info in (*sources, *results))
        self.family = Kind.QUANTIZED if is_quantized else results[-1].data_type.kind
        nodes = ordered(values)
        spreads = [node.attribute for node in nodes if node.op == "spread"]
        self._spread_operands = {id(spread): at for at, spread in enumerate(spreads, len(sources) + len(results))}
        spreads = with_one_blocking(spreads, shape)
        used = {node.attribute for node in nodes if node.op == "load"}
        operands = [*[info if at in used else ABSENT for at, info in enumerate(sources)], *results, *spreads]
        if len(operands) > MAX_POINTERS:
            raise ValidationError(f"this needs {len(operands)} arrays and parameters; the limit is {MAX_POINTERS}")
        self.constants: Sequence[Array] = [spread.values for spread in spreads]
        loops = loops_over(shape, operands)
        leader = len(sources) + max(reversed(range(len(results))), key=lambda at: results[at].size)
        self.space = Space.merged(loops, len(operands), leader)
        self._bytes = sum([info.size * info.data_type.itemsize for info in (*sources, *results)])

    @cached_property
    def _tabulated(self) -> list[Vec]:
        return tabulated(self._values)

    @cached_property
    def cost(self) -> float:  # type: ignore[override]
        return estimated_cost(ordered(self._tabulated), self.space, self._bytes)

    @cached_property
    def _program(self) -> Program:
        return Program(self._tabulated)

    @cached_property
    def _pointers(self) -> list[int]:
        """The operand behind each of the block's pointers."""
        loads = [at if isinstance(at, int) else self._spread_operands[id(at)] for at in self._program.inputs]
        return [*loads, *range(len(self.sources), len(self.sources) + len(self.results))]

    def _boxes(self, window: Window | None) -> list[Space]:
        return [box.of_operands(self._pointers) for box in self.space.boxes(window)]

    def tasks(self, window: Window | None) -> list[Task]:
        streams = self.may_stream and profile.streams(self.family, self._bytes)
        return [elementwise_task(self._program, self._pointers, box, streams) for box in self._boxes(window)]

    @property
    def held(self) -> object:
        return self._program.held, self.constants

    def explain(self) -> str:
        sizes = tuple([lane.itemsize for lane in self._program.structure.pointer_lanes])
        box = (self._boxes(None) or [Space((Loop(1, sizes),), (0,) * len(sizes))])[0]
        layout, _ = chosen_layout(self._program, box)
        source = backend("block").build(self._program.structure, layout.dense, layout.lanes).source
        steps = " ".join(f"{step.op}:{step.lane}" for step in self._program.structure.steps)
        return (
            f"steps: {steps}\nlanes: {layout.lanes}, staged operands: {sum(layout.awkward)}"
            f"{', short rows joined' if layout.flat else ''}\n{backend('engine').assembly(source)}"
        )

    def raise_failure(self, failure: int) -> NoReturn:
        raise_scalar_failure(self._program.held, failure)
