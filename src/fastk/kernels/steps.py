"""The steps of a recipe, and the operations that only a recipe can have."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from fastk.arithmetic.computed import Computed, exact_value, is_exact, is_mask, types_of
from fastk.arithmetic.operand import Operand, OperandLike
from fastk.core.scalars import Scalar
from fastk.core.tensor_info import TensorInfo
from fastk.ir.sizes import Facts
from fastk.ir.vec import Vec
from fastk.kernels import results
from fastk.kernels.elementwise import Elementwise, converted
from fastk.kernels.evaluation import Request
from fastk.kernels.options import VARIABLE_OPTIONS, Options, read_options
from fastk.kernels.reduction import Reduction


class Slot(NamedTuple):
    """An earlier value of a recipe."""

    place: int


class View(ABC):
    """A step that only rearranges elements. Equal views compare equal. `kernels/views` has each kind."""

    @abstractmethod
    def node(self, operands: Sequence[Any], facts: Facts) -> Any:
        """The `Node` of its value, given those of its operands."""


class RecipeStep(NamedTuple):
    """One call in a recipe. Its operands, and the `VARIABLE_OPTIONS` among its options, may be slots."""

    operation: Elementwise | Reduction | View
    operands: tuple[Slot | Scalar, ...]
    options: Options

    @property
    def key(self) -> Hashable:
        return self.operation, self.options, self.options.spelled(self.operands)

    @property
    def slots(self) -> list[Slot]:
        return [each for each in (*self.operands, *self.options) if type(each) is Slot]

    def filled(self, values: Any) -> "RecipeStep":
        """This step with `values[place]` in the place of each slot."""
        operands = tuple([values[each.place] if type(each) is Slot else each for each in self.operands])
        slots = [(name, getattr(self.options, name)) for name in VARIABLE_OPTIONS]
        given = {name: values[each.place] for name, each in slots if type(each) is Slot}
        if not given or any(type(each) is Slot for each in given.values()):  # There is nothing to check yet.
            return RecipeStep(self.operation, operands, self.options._replace(**given))
        return RecipeStep(self.operation, operands, read_options(given.items(), self.options))

    def traced(self, values: Any, dst: TensorInfo | None, keeps_order: bool = False) -> Operand:
        """Its result, given the traced value at each place."""
        operation, operands, options = self.filled(values)
        assert not isinstance(operation, View)
        return operation.trace(operands, dst, options._replace(keeps_order=keeps_order))  # type: ignore[arg-type]


class Stack(Elementwise):
    """One value of a stack: source `k`, in the common type of them all."""

    def trace(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        is_plain = all(type(each) is Operand for each in sources) and len(set(types_of(sources))) == 1
        if is_plain or all(map(is_mask, sources)) or not all(map(is_exact, sources)):
            return super().trace(sources, dst, options)
        # Exact values stay exact, so that the result is rounded only once.
        chosen = sources[options.k or 0]
        formula = exact_value(chosen)
        return Computed.of(formula, sources, results.computed_info(sources, ()))

    def evaluate(self, request: Request) -> Vec:
        self.check_not_mixed(request.types)
        return converted(request.sources[request.options.k or 0], request)


@cache
def stack_of(count: int, chosen: int) -> RecipeStep:
    """The step that takes one of the first `count` values."""
    stack = Stack(keeps_quantization=True, name="stack", sources=tuple([f"value {at}" for at in range(count)]))
    return RecipeStep(stack, tuple(map(Slot, range(count))), Options(k=chosen))


@dataclass(frozen=True, eq=False, kw_only=True)
class Unrolled(Elementwise):
    """A reduction whose sources are the elements of its row. For a product of two operands, they alternate."""

    reduction: Reduction
    #: The length of the whole row, or `None` if this reduces only a part of it.
    count: int | None

    @staticmethod
    def step(reducing: RecipeStep, sources: int, count: int | None) -> RecipeStep:
        assert isinstance(reducing.operation, Reduction)
        operation = Unrolled(name=reducing.operation.name, reduction=reducing.operation, count=count)
        return RecipeStep(operation, tuple(map(Slot, range(sources))), Options(dtype=reducing.options.dtype))

    def trace(self, sources: Sequence[Any], dst: TensorInfo | None, options: Options) -> Operand:
        partial = self.reduction.of_elements(sources)
        return partial if self.count is None else self.reduction.finished(partial, self.count, dst, options)
