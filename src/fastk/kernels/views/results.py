"""The results of a recipe with views, as the parts that one loop computes."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from fastk.core.tensor_info import MAX_DIMENSIONS, TensorInfo
from fastk.ir.access import Access, Index, Result
from fastk.ir.lane import storage_lane
from fastk.kernels import results
from fastk.kernels.steps import Slot
from fastk.kernels.views import groups, parameters
from fastk.kernels.views.graph import Graph, is_reduction
from fastk.kernels.views.lowering import Lowering, Part, Plain
from fastk.kernels.views.nodes import Node, Sizes, in_order, values_of
from fastk.kernels.views.paces import Pace
from fastk.runtime.work import Work


class Lowered:
    """The results of a recipe, cut into parts. `plain` gives a recipe without views that has an output for each."""

    def __init__(
        self, graph: Graph, outputs: Sequence[Slot], sources: Sequence[Any], dsts: Sequence[TensorInfo | None]
    ) -> None:
        self._nodes = nodes = [graph.nodes[each.place] for each in outputs]
        self._lowering, self._facts, self._dsts = Lowering(graph, nodes), graph.facts, dsts
        self._tensors = [each for each in sources if isinstance(each, TensorInfo)]
        self._shapes = [self._shape(node, dst) for node, dst in zip(nodes, dsts, strict=True)]
        #: Each part, and the place of its result.
        self.parts = [(part, place) for place, own in enumerate(self._parts(nodes)) for part in own]
        paces = {axis: Pace(frozenset([(axis, Fraction(1))])) for axis in range(-MAX_DIMENSIONS, 0)}
        self.plain = Plain(self._lowering, paces)

    def outputs(self) -> tuple[Slot, ...]:
        """Add each part to `plain`."""
        return tuple([self.plain.slot_of(self._nodes[place], part, is_own=True) for part, place in self.parts])

    def dsts(self) -> list[TensorInfo | None]:
        return [self._dst(part, place) for part, place in self.parts]

    def _shape(self, node: Node, dst: TensorInfo | None) -> Sizes:
        """The shape of a result. Along an axis that only `dst` has, just its description matters."""
        whole = results.broadcast_into([values_of(node.shape)], dst)
        own = (1,) * (len(whole) - len(node.shape)) + node.shape
        return tuple([wanted if extent == 1 else extent for extent, wanted in zip(own, whole, strict=True)])

    def _parts(self, nodes: Sequence[Node]) -> list[list[Part]]:
        """Results of one shape are unrolled alike, so that their parts fit one loop. Rows stay whole for reductions."""
        shapes = list(map(values_of, self._shapes))
        channels = [self._lowering.channels_of(node, shape) for node, shape in zip(nodes, self._shapes, strict=True)]
        if any(map(is_reduction, in_order(nodes))):
            channels = [set() for _ in nodes]
        return [
            self._lowering.parts(
                shape, set().union(*[each for each, its in zip(channels, shapes, strict=True) if its == own])
            )
            for shape, own in zip(self._shapes, shapes, strict=True)
        ]

    def _dst(self, part: Part, place: int) -> TensorInfo | None:
        if (dst := self._dsts[place]) is None or len(part.shape) == dst.ndim:
            return dst
        q = parameters.viewed(dst.quantization, self._shapes[place], part.indices, len(part.shape), self._facts)
        kept = [stride for stride, index in zip(dst.byte_strides, part.indices, strict=True) if index.terms]
        strides = iter(kept)
        own = tuple([0 if extent == 1 else next(strides) for extent in part.shape])
        return TensorInfo.checked(values_of(part.shape), dst.data_type, q, own)

    def _whole(self, place: int, infos: Sequence[TensorInfo]) -> TensorInfo:
        """The description of a result, from those of all parts."""
        own = [(info, part) for info, (part, its) in zip(infos, self.parts, strict=True) if its == place]
        (first, part), dst, shape = own[0], self._dsts[place], self._shapes[place]
        if len(part.shape) == len(shape):
            return first
        parts = [(info.quantization, info.ndim, part.indices) for info, part in own]
        q = dst.quantization if dst and dst.quantization else parameters.assembled(parts, shape)
        return results.result_info(values_of(shape), first.data_type, q, dst)

    def work(self, plain: Work) -> Work:
        """`plain`, which is the work of the plain recipe, in terms of the whole tensors."""
        wholes = [self._whole(place, plain.results) for place in range(len(self._dsts))]
        targets, members = [], {}
        for (part, place), own in zip(self.parts, plain.stores, strict=True):
            indices = [
                own.indices[index.terms[0].axis] if index.terms else Index((), index.offset) for index in part.indices
            ]
            targets.append(target := Access(Result(place), tuple(indices)))
            info = wholes[place]
            if member := groups.member_of(target, storage_lane(info.data_type), info, info.shape):
                members[target] = member
        stores = groups.with_group_stores(groups.with_group_loads(plain.values, self.plain.members), targets, members)
        return plain._replace(
            sources=self._tensors,
            results=wholes,
            values=[*stores.values()],
            targets=[*stores],
            measured=plain.measured or [each for each in self.plain.accesses if each],
            stages=self._lowering.stages,
            facts=self._facts,
        )
