"""`Reduction`: an operation that gives values for each row, and the rules that all of them share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from fastk.arithmetic.operand import Operand, infos_of
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.ir.access import Access, Counter, Result
from fastk.ir.graph import rewritten
from fastk.ir.vec import Vec
from fastk.kernels.elementwise import Elementwise, traced
from fastk.kernels.operation import Described, Operation, loaded
from fastk.kernels.options import Options
from fastk.kernels.order import checked_axes
from fastk.runtime.work import Work

Axes: TypeAlias = int | Sequence[int] | None


class Rows(NamedTuple):
    """A tensor of the shape `whole`, as rows that lie along `axes`."""

    whole: Shape
    axes: Sequence[int]
    #: For each axis of a result, the tensor's axis that it stands for.
    kept: Sequence[int]
    #: The shape of a result.
    shape: Shape

    @staticmethod
    def of(whole: Shape, axis: Any, keepdims: bool) -> "Rows":
        axes = checked_axes(axis, whole)
        kept = [axis for axis in range(len(whole)) if keepdims or axis not in axes]
        return Rows(whole, axes, kept, tuple([1 if axis in axes else whole[axis] for axis in kept]))

    @property
    def from_end(self) -> tuple[int, ...]:
        """The reduced axes as negative numbers."""
        return tuple([axis - len(self.whole) for axis in self.axes])

    @property
    def lacks_reduced(self) -> bool:
        """Whether a result lacks reduced axes in such a way that broadcasting would not line it up with the tensor."""
        return bool(self.kept) and self.kept[0] != len(self.whole) - len(self.kept)

    def whole_axis(self, axis: int) -> int:
        """The axis of the whole tensor for one of a result's. Both count from the end."""
        return self.kept[axis] - len(self.whole) if -axis <= len(self.kept) else axis

    def aligned(self, value: Vec) -> Vec:
        """`value`, with its loads moved from the axes of a result to those of the whole tensor."""

        def moved(node: Vec, arguments: tuple[Vec, ...]) -> Vec | None:
            read = node.attribute
            if node.op == "in_multiples":
                return arguments[0].in_multiples(self.whole_axis(read[0]), read[1])
            if node.op == "load" and read.array is not Counter.SIZE:
                return Vec.load(read.moved(self.whole_axis), node.lane)
            return node if node.op == "reduce" else None  # What it reduces lies along the whole tensor already.

        return rewritten([value], moved)[0]

    def work(self, sources: Sequence[Any], results: Sequence[Operand], lacking: Sequence[bool], **fields: Any) -> Work:
        """The work that stores `results`. `lacking` tells for each whether it lacks the reduced axes."""
        values, targets = [], []
        for place, (result, lacks) in enumerate(zip(results, lacking, strict=True)):
            target = Access.whole(Result(place), result.info.shape)
            values.append(self.aligned(result.stored) if lacks else result.stored)
            targets.append(target.moved(self.whole_axis) if lacks else target)
        return Work(
            infos_of(sources), infos_of(results), self.whole, values, "reduction", targets, self.from_end, **fields
        )


def rounded(value: Operand, dst: TensorInfo | None, options: Options) -> Operand:
    """An exact value in the type of `dst`, or else in the common type of the arrays that it reads."""
    element = None if dst else Elementwise().default_type([value], options)
    return traced("cast", value, dst=dst, dtype=element, keeps_order=options.keeps_order)


class Reduction(Operation):
    #: Whether it selects one of a row's elements, as `max` does. Rows then cannot be empty, and repeats do not matter.
    selects: ClassVar[bool] = True
    takes_packed = True

    @abstractmethod
    def reduced(
        self, sources: Sequence[Operand], rows: Rows, dsts: Sequence[TensorInfo | None], options: Options
    ) -> list[Operand]:
        """The results, by way of `Vec.reduce`."""

    def rows(self, shapes: Sequence[Shape], options: Options) -> Rows:
        return Rows.of(shapes[0], options.axis, options.keepdims)

    def unrolls(self, sources: Sequence[Operand]) -> bool:
        """Whether `of_elements` and `finished` give its bits for such sources, so that a short row needs no loop."""
        return False

    def of_elements(self, elements: Sequence[Operand]) -> Operand:
        """The partial result of some elements of a row, which may be partial results themselves."""
        raise NotImplementedError

    def finished(self, partial: Operand, count: int, dst: TensorInfo | None, options: Options) -> Operand:
        """The result, from the partial one of a whole row of `count` elements."""
        raise NotImplementedError

    def storable(self, source: Operand) -> Operand:
        """`source`, which may be an exact value, in a type that a temporary array can hold."""
        return source

    def _checked(
        self, sources: Sequence[Any], dsts: Sequence[TensorInfo | None], options: Options
    ) -> tuple[Rows, list[Operand]]:
        for source, name in zip(sources, self.sources, strict=True):
            if not isinstance(source, Operand):
                raise ValidationError(f"{name} is a number, but {self.name} takes an array")
            if source.info.is_quantized and source.info.quantization is None:
                raise ValidationError(f"{name} is {source.info.data_type} without parameters; give its quantization")
        rows = self.rows([each.info.shape for each in sources], options)
        if self.selects and not all(rows.whole[axis] for axis in rows.axes):
            raise ValidationError(f"x has shape {rows.whole}, and an empty axis has no {self.name}; reduce others")
        return rows, self.reduced(sources, rows, dsts, options)

    def trace(self, sources: Sequence[Any], dst: TensorInfo | None, options: Options) -> Operand:
        """The one result, as a step of a recipe."""
        return self._checked(sources, [dst], options)[1][0]

    def describe(self, sources: Sequence[Described], dsts: Sequence[TensorInfo | None], options: Options) -> Work:
        rows, results = self._checked(operands := loaded(sources), dsts, options)
        lacking = [rows.lacks_reduced] * len(results)
        return rows.work(operands, results, lacking, least_extent=int(self.selects), is_idempotent=self.selects)
