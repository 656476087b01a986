"""`Tape`, which notes what a fused body does with its arguments."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fastk.core.arrays import is_lazy
from fastk.core.data_type import DataType
from fastk.core.numbers import is_value, leaves_of
from fastk.core.scalars import as_scalar
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import CodedTensor, is_packed, lazy_adapter
from fastk.fusion.captures import is_constant
from fastk.fusion.placeholder import Placeholder
from fastk.fusion.traced import Traced
from fastk.kernels.elementwise import Elementwise
from fastk.kernels.operation import OPERATIONS, Described, Operation
from fastk.kernels.options import VARIABLE_OPTIONS, Options, read_options
from fastk.kernels.phases import inferred
from fastk.kernels.recipe import Recipe
from fastk.kernels.reduction import Reduction
from fastk.kernels.steps import CHANNEL, RecipeStep, Slot
from fastk.quantization.packing.unpacking import with_stored_values

MAX_STEPS, MAX_TENSORS = 256, 64
#: Beyond so many sources, a constant is written into its step. Another value of it then makes another recipe.
_MOST_SOURCES = 256
_DEFAULTS = Options()


class Tape:
    """The values of a recipe, as a body makes them. Each is the index of a source, or a step.

    Numbers and quantizations become sources as arrays do, so that one recipe serves all their values.
    """

    def __init__(self) -> None:
        #: The arguments, and then what the body captured or worked out.
        self.sources: list[Any] = []
        self.values: list[int | RecipeStep] = []
        #: The place of each source that follows from the arguments, and how.
        self.derived: list[tuple[int, Callable[[Sequence[Any]], Any]]] = []
        #: The places of the sources that are the body's own numbers and quantizations.
        self.constants: list[int] = []
        #: The positions of the arguments whose values the body has asked for.
        self.demanded: set[int] = set()
        #: Whether the body asked for a shape or a type. It might then do something else for other arrays.
        self.was_inspected = False
        self.is_open = True
        #: The slots of captured arrays, by `id`. Arguments are left out, since the next call may pass others.
        self._captured: dict[int, Slot] = {}
        self._tensor_count = 0

    def _append(self, value: int | RecipeStep) -> Slot:
        if self._tensor_count > MAX_TENSORS or len(self.values) - len(self.sources) >= MAX_STEPS:
            raise ValidationError(
                f"a fused function has at most {MAX_STEPS} operations on {MAX_TENSORS} arrays; split it in two"
            )
        self.values.append(value)
        return Slot(len(self.values) - 1)

    def source(self, value: object) -> Slot:
        self.sources.append(value)
        self._tensor_count += not is_value(value)
        return self._append(len(self.sources) - 1)

    def slot_of(self, value: object) -> Slot:
        """The slot of a traced value, a placeholder or a captured array. The last two become sources on first use."""
        if not isinstance(value, Traced | Placeholder):
            if id(value) not in self._captured:
                self._captured[id(value)] = self.source(value)
            return self._captured[id(value)]
        if value.tape is not self or not self.is_open:
            raise ValidationError("a traced value has left its fused function; return it, or pass it as an argument")
        if value.slot is None:
            assert isinstance(value, Placeholder)
            self.derived.append((len(self.sources), value.derive))
            value.slot = self.source(value.value)
        return value.slot

    def _operand(self, value: Any) -> Any:
        if not is_value(value):
            return self.slot_of(value)
        if len(self.sources) >= _MOST_SOURCES:
            return value
        self.constants.append(len(self.sources))
        return self.source(value)

    def record(self, operation: Operation, sources: Sequence[Any], outs: Sequence[Any], options: dict[str, Any]) -> Any:
        """Add a call as a step, and return its traced result."""
        _demand_needed_values(operation, sources, options)
        if not isinstance(operation, Elementwise | Reduction):
            raise ValidationError(
                f"{operation.name} does not fuse; call it outside the fused function and pass its result in"
            )
        if any(out is not None for out in outs):
            raise ValidationError(
                "out= has no place inside a fused function; return the value, and give out= to the call"
            )
        if operation.name == "minmax":  # A step has one result.
            return tuple([self.record(OPERATIONS[name], sources, [], options) for name in ("min", "max")])
        checked = self._options(options)
        actual = [_actual(each) for each in sources]
        operands = []
        for given, value, stand_in, name in zip(
            sources, actual, operation.stand_ins(actual, options), operation.sources, strict=True
        ):
            if is_value(value):
                as_scalar(value, name)  # This refuses a quantization, or a number that is too long.
            operands.append(self._operand(given if stand_in is value else stand_in))
        return Traced(self, self._append(RecipeStep(operation, tuple(operands), checked)))

    def _options(self, given: dict[str, Any]) -> Options:
        """A step's checked options. Those that may change from call to call become sources, and hold their slots."""
        checked = read_options([(name, _actual(value)) for name, value in given.items()])
        slots = {}
        for name, value in given.items():
            if name in VARIABLE_OPTIONS and type(read := getattr(checked, name)) is not tuple:
                if isinstance(value, Placeholder):
                    slots[name] = self._operand(value)
                elif read != getattr(_DEFAULTS, name):
                    slots[name] = self._operand(read)
        return checked._replace(**slots)

    def channel(self, value: Traced, key: Any) -> Traced:
        """`key` is an index into the last axis, or the start, stop and step of a slice."""
        return Traced(self, self._append(RecipeStep(CHANNEL, (self.slot_of(value),), Options(axis=key))))

    def described(self, slot: Slot) -> TensorInfo:
        """The description of a value. As in arithmetic, a packed tensor stands for its float32 values."""
        self.was_inspected = True
        recipe, used = Recipe(tuple(self.values), (slot,)).only(slot)
        sources = [self.sources[at] for at in used]
        infos = [TensorInfo(each.shape, DataType.F32) if is_packed(each) else description(each) for each in sources]
        return inferred(with_stored_values(recipe, list(map(is_packed, sources))), infos)

    def stored(self, slot: Slot) -> TensorInfo:
        """Like `described`, but for a packed tensor itself it has the type and the parameters of the codes."""
        value = self.values[slot.place]
        if isinstance(value, int) and is_packed(self.sources[value]):
            self.was_inspected = True
            return TensorInfo.of(self.sources[value])
        return self.described(slot)


def _demand_needed_values(operation: Operation, sources: Sequence[Any], options: dict[str, Any]) -> None:
    """A step takes a placeholder only beside a traced array, and only as a source or an option that may vary."""
    is_traced = any(isinstance(each, Traced) for each in sources)
    for name, value in (*zip(operation.sources, sources, strict=True), *options.items()):
        if isinstance(value, Placeholder) and not (is_traced and name in (*operation.sources, *VARIABLE_OPTIONS)):
            value.demand()
    for each in leaves_of([source for source in sources if type(source) in (list, tuple)]):
        if isinstance(each, Placeholder):
            each.demand()


def _actual(value: Any) -> Any:
    return value.value if isinstance(value, Placeholder) else value


def description(source: Any) -> Described:
    """What an operation learns of a source. A lazy one is not computed."""
    if is_value(source) or isinstance(source, TensorInfo):
        return source  # type: ignore[no-any-return]
    adapter = lazy_adapter(source)
    return adapter.described(source, "an array") if adapter else TensorInfo.of(source)


def is_tensor(value: Any) -> bool:
    """Whether a body receives `value` as a traced array. It receives anything else as it is."""
    if isinstance(value, np.ndarray | CodedTensor | TensorInfo | list):
        return True
    if is_constant(value) or isinstance(value, type | np.generic):
        return False
    with suppress(TypeError):
        return memoryview(value) is not None
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__") or is_lazy(value)
