"""`Reduction`: an operation that gives values for each row, and the rules that all of them share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from fastk.arithmetic.operand import Operand, infos_of
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.ir.graph import ordered, rewritten
from fastk.ir.reads import Parameters
from fastk.ir.vec import Vec
from fastk.kernels.kernel import Dst, Dsts, Kernel, configuring, validating
from fastk.kernels.operation import Described, Operation, loaded
from fastk.kernels.options import Options
from fastk.kernels.order import checked_axes
from fastk.runtime.work import Work

Axes: TypeAlias = int | Sequence[int] | None


class Rows(NamedTuple):
    """A tensor as rows that lie along `axes`."""

    ndim: int
    axes: Sequence[int]
    #: The tensor's axis for each of a result's, and the result's shape.
    kept: Sequence[int]
    shape: Shape

    @staticmethod
    def of(shape: Shape, options: Options) -> "Rows":
        axes = checked_axes(options.axis, shape)
        kept = [axis for axis in range(len(shape)) if options.keepdims or axis not in axes]
        return Rows(len(shape), axes, kept, tuple([1 if axis in axes else shape[axis] for axis in kept]))

    @property
    def from_end(self) -> tuple[int, ...]:
        return tuple([axis - self.ndim for axis in self.axes])

    def aligned(self, values: Sequence[Vec]) -> list[Vec]:
        """Values that were written for the result's axes, with their scales stepping along the tensor's."""
        before = set(ordered([node for node in ordered(values) if node.op == "reduce"]))

        def moved(node: Vec, _: object) -> Vec | None:
            if node in before or not isinstance(read := node.attribute, Parameters):
                return None
            axes = tuple([None if axis is None else self.kept[axis] - self.ndim for axis in read.axes])
            return Vec.load(read._replace(axes=axes), node.lane)

        return rewritten(values, moved)


class Reduction(Operation):
    """It needs at least one element in each row, and seeing an element again changes nothing."""

    @abstractmethod
    def reduced(self, x: Operand, rows: Rows, dsts: Sequence[TensorInfo | None], options: Options) -> list[Operand]:
        """The results, by way of `Vec.reduce`."""

    def describe(self, sources: Sequence[Described], dsts: Sequence[TensorInfo | None], options: Options) -> Work:
        (x,) = loaded(sources)
        shape, rows = x.info.shape, Rows.of(x.info.shape, options)
        if not all(shape[axis] for axis in rows.axes):
            raise ValidationError(f"x has shape {shape}, and an empty axis has no {self.name}; reduce others")
        results = self.reduced(x, rows, dsts, options)
        return Work(
            [x.info],
            infos_of(results),
            shape,
            rows.aligned([result.stored for result in results]),
            "reduction",
            reduced=rows.from_end,
            drops_reduced=not options.keepdims,
            least_extent=1,
            is_idempotent=True,
        )


class ReductionKernel(Kernel):
    @configuring
    def configure(self, src: TensorInfo, dst: Dst | Dsts = None, axis: Axes = None, keepdims: bool = False) -> None: ...

    validate = validating(configure)
