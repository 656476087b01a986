"""The steps of a recipe, and the two operations that only a recipe can have: taking and stacking channels."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from fastk.arithmetic.computed import Computed, is_exact, is_mask, types_of
from fastk.arithmetic.formulas import Formula
from fastk.arithmetic.operand import Operand, OperandLike
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import Scalar, plain
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.ir.reads import Picks
from fastk.ir.vec import Vec
from fastk.kernels import evaluation, results
from fastk.kernels.elementwise import Elementwise, converted, for_channels
from fastk.kernels.evaluation import Request
from fastk.kernels.operation import OPERATIONS
from fastk.kernels.options import VARIABLE_OPTIONS, Options, read_options
from fastk.kernels.reduction import Reduction

MAX_CHANNELS = 16


class NeedsPhasesError(ValidationError):
    """A recipe fits no single row program. A function then runs it in phases, so only a kernel's user sees this."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        super().__init__(f"the body is no single kernel, since {reason}; call the fused function, or split the body")


class Slot(NamedTuple):
    """An earlier value of a recipe."""

    place: int


class RecipeStep(NamedTuple):
    """One call in a recipe. Its operands, and the `VARIABLE_OPTIONS` among its options, may be slots."""

    operation: Elementwise | Reduction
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

    def picked(self, shape: Shape, picks: Picks, of_quantization: Callable[..., Any]) -> "RecipeStep":
        """This step for a part of its result, which has `shape`."""
        options, index = self.options, dict(picks)
        if picks and options.seed is not None:
            raise ValidationError("stochastic rounding counts a whole value's elements; round before or after the call")
        if isinstance(self.operation, Stack):
            options = options._replace(k=index[-len(shape) if options.axis == 0 else -1])
        for name in "min", "max":
            if -1 in index and type(bounds := getattr(options, name)) is tuple:
                own: dict[str, Any] = {name: for_channels(bounds, name, shape)[index[-1]]}
                options = options._replace(**own)
        if isinstance(options.quantization, QuantizationInfo):
            options = options._replace(quantization=of_quantization(options.quantization, shape, picks))
        return self._replace(options=options)


class Stack(Elementwise):
    """Stacks its sources along `axis`. Each part of the result is source `k`, in the common type of them all."""

    def trace(self, sources: Sequence[OperandLike], dst: TensorInfo | None, options: Options) -> Operand:
        is_plain = all(type(each) is Operand for each in sources) and len(set(types_of(sources))) == 1
        if is_plain or all(map(is_mask, sources)) or not all(map(is_exact, sources)):
            return super().trace(sources, dst, options)
        # Exact values stay exact, so that the result is rounded only once.
        chosen = sources[options.k or 0]
        formula = Formula.of(evaluation.exact_value(chosen if isinstance(chosen, Operand) else plain(chosen)))
        return Computed.of(formula, sources, results.computed_info(sources, ()))

    def evaluate(self, request: Request) -> Vec:
        self.check_not_mixed(request.types)
        return converted(request.sources[request.options.k or 0], request)


#: The operation that stacks so many values.
STACKS = {
    count: Stack(
        keeps_quantization=True, name=f"stack of {count}", sources=tuple([f"value {at}" for at in range(count)])
    )
    for count in range(1, MAX_CHANNELS + 1)
}
#: The operation that takes channels. Its `axis` is an index into the last axis, or the start, stop and step of a slice.
CHANNEL = Elementwise(name="channel", sources=("x",))
OPERATIONS.update({each.name: each for each in (CHANNEL, *STACKS.values())})
