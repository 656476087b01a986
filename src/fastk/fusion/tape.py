"""`Tape`, which notes what a fused body does with its arguments."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fastk.core.arrays import is_lazy
from fastk.core.caching import cached_property
from fastk.core.data_type import DataType, Kind, element_type
from fastk.core.numbers import is_value
from fastk.core.operators import FUNCTIONS
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import SCALAR_TYPES, as_scalar
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo, broadcast_shape
from fastk.core.tensors import CodedTensor, is_packed
from fastk.formats.registry import UserFormat
from fastk.fusion.captures import is_constant
from fastk.fusion.operators import RESULT, Operator
from fastk.fusion.placeholder import NeedsValuesError, Notes, Placeholder, actual, derived, known
from fastk.fusion.prelude import Name
from fastk.fusion.traced import Traced, TracedList
from fastk.ir.access import LARGEST_PIXEL
from fastk.kernels.elementwise import Elementwise, traced
from fastk.kernels.entry import description_of
from fastk.kernels.function import Function
from fastk.kernels.lookup_tables import as_configured_table, as_table
from fastk.kernels.operation import OPERATIONS, Operation
from fastk.kernels.options import VARIABLE_OPTIONS, Options, read_options
from fastk.kernels.order import checked_axes
from fastk.kernels.phases import inferred
from fastk.kernels.recipe import Recipe
from fastk.kernels.reduction import Reduction
from fastk.kernels.steps import RecipeStep, Slot, View
from fastk.kernels.views.kinds import Stacking, Windowed

MAX_STEPS, MAX_TENSORS = 1024, 64
#: Beyond so many sources, a constant is written into its step. Another value of it then makes another recipe.
_MOST_SOURCES = 256
#: Besides the operators, these functions read a stack of numbers as they read a list.
_TAKE_STACKS = ("add", "sub", "mul", "div", "minimum", "maximum")
_DEFAULTS = Options()
_function_of = functools.lru_cache(maxsize=64)(Function)


class Tape(Notes):
    """The values of a recipe, as a body makes them. Each is the index of a source, or a step.

    Numbers and quantizations become sources as arrays do, so that one recipe serves all their values.
    """

    def __init__(self, count: int, *, doubt: str, has_placeholders: bool) -> None:
        super().__init__(count, doubt=doubt, has_placeholders=has_placeholders)
        #: The arguments, and then what the body captured or worked out.
        self.sources: list[Any] = []
        #: Where a later call finds each source: under a `Name` of the prelude, or else it is this very object.
        self.origins: list[Any] = []
        self.values: list[int | RecipeStep] = []
        #: The places of the sources that are the body's own numbers and quantizations.
        self.constants: list[int] = []
        #: For each source, what the body has asked about the values that follow from it, such as their "shape".
        self.asked: dict[int, set[str]] = defaultdict(set)
        #: Whether an earlier trace failed to hold. Shapes and short lists of numbers may then change.
        self.has_missed = False
        #: For an integer of the prelude, the source and the axis whose extent it is, and what to add to that.
        self.extents: dict[Name, tuple[Slot, int, int]] = {}
        self.is_open = True
        #: The slots of captured arrays, by `id`. Arguments are left out, since the next call may pass others.
        self._captured: dict[int, Slot] = {}
        self._tensor_count = 0

    def argument(self, name: Name, value: Any) -> Any:
        """What the body gets for an argument."""
        if type(value) is list:
            return TracedList(self, name, value)
        if is_tensor(value):
            return Traced(self, self.source(value, name))
        stand_in = self.stand_in(name, value)
        if isinstance(stand_in, Placeholder):  # With the sources in the arguments' order, a call can pass those on.
            self.slot_of(stand_in)
        return stand_in

    def _append(self, value: int | RecipeStep) -> Slot:
        if self._tensor_count > MAX_TENSORS or len(self.values) - len(self.sources) >= MAX_STEPS:
            raise ValidationError(
                f"a fused function has at most {MAX_STEPS} operations on {MAX_TENSORS} arrays; split it in two"
            )
        self.values.append(value)
        return Slot(len(self.values) - 1)

    def source(self, value: object, origin: object = None) -> Slot:
        self.sources.append(value)
        self.origins.append(value if origin is None else origin)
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
            value.slot = self.source(value.value, value.name)
        return value.slot

    def traced(self, value: Any) -> Traced:
        """Any array as a traced value."""
        return Traced(self, self.slot_of(list(known(value)) if type(value) is tuple else value))

    def at(self, slot: Slot) -> Traced:
        return Traced(self, slot)

    def _operand(self, value: Any) -> Any:
        if not is_value(value):
            return self.slot_of(value)
        if len(self.sources) >= _MOST_SOURCES:
            return value
        self.constants.append(len(self.sources))
        return self.source(value)

    def record(self, operation: Operation, sources: Sequence[Any], outs: Sequence[Any], options: dict[str, Any]) -> Any:
        """Add a call as a step, and return its traced result."""
        if not any(isinstance(each, Traced) for each in (*sources, *options.values())):
            if any(out is not None for out in outs):
                raise NeedsValuesError
            return derived(_function_of(operation).call, *sources, *outs, *options.values())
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
        options = {name: self._option(name, value) for name, value in options.items()}
        checked = self._checked(options)
        if len(sources) == 2 and (isinstance(operation, Operator) or operation.name in _TAKE_STACKS):
            sources = [self._spread(each, sources) for each in sources]
        sources = [each if isinstance(each, Placeholder) else known(each) for each in sources]
        values, operands = list(map(actual, sources)), []
        for given, value, stand_in, name in zip(
            sources, values, operation.stand_ins(values, options), operation.sources, strict=True
        ):
            if is_value(value):
                as_scalar(value, name)  # This refuses a quantization, or a number that is too long.
            if stand_in is not value:
                known(given)
            operands.append(self._operand(given if stand_in is value else stand_in))
        return Traced(self, self._append(RecipeStep(operation, tuple(operands), checked)))

    def _spread(self, value: Any, operands: Sequence[Any]) -> Any:
        """A number for each channel, as a stack of numbers if they have been seen to change. Each list needs a plan."""
        items = value.value if isinstance(value, TracedList) else value
        if type(items) not in (list, tuple) or not 1 < len(items) <= LARGEST_PIXEL:
            return value
        arrays = [each for each in operands if type(each) is Traced]
        may_vary = items is not value or any(isinstance(each, Placeholder) for each in items)
        are_real = {int, float}.issuperset([type(actual(each)) for each in items])
        if not (may_vary and are_real and arrays and self.has_placeholders):
            return value
        types = [self.described(each.slot, "dtype").data_type for each in arrays]
        if not all(isinstance(each, DataType) and each.kind in (Kind.INTEGER, Kind.FLOAT) for each in types):
            return value
        if not (self.has_missed and all(map(_is_fraction, map(actual, items)))):
            if items is not value:  # Another list then traces the body again.
                self.answer(list, value.name, known=list(items))
            return value
        numbers = list(value)
        for each in numbers:
            derived(_is_fraction, each)  # The trace then holds only for such numbers.
        return self.view(Stacking(-1), numbers)

    def _option(self, name: str, value: Any) -> Any:
        """An option, which keeps its placeholder only if it may change from call to call."""
        if isinstance(value, Traced) or (name == "table" and isinstance(value, Placeholder)):
            origin, value = self._source_of(value, name)
            if name == "table":
                read = functools.partial(as_configured_table, value) if isinstance(value, TensorInfo) else as_table
                return Placeholder(self, self.prelude.call(read, origin), as_table(value))
            return self.known(origin, value)
        if name == "dtype" and type(value) is str and isinstance(named := element_type(value), UserFormat):
            self.prelude.require(operator.is_, self.prelude.call(element_type, value), named)  # It may be replaced.
        may_vary = name in VARIABLE_OPTIONS and isinstance(value, Placeholder) and not value.is_array
        return value if may_vary else known(value)

    def _source_of(self, value: Traced | Placeholder, argument: str) -> tuple[Any, Any]:
        """The origin and the present value of an array that is needed whole."""
        if isinstance(value, Placeholder | TracedList):
            return value.name, value.value
        if not isinstance(at := self.values[self.slot_of(value).place], int):
            raise ValidationError(f"{argument} is computed from an array argument; compute it before the call")
        return self.origins[at], self.sources[at]

    def _checked(self, given: dict[str, Any]) -> Options:
        """A step's checked options. Those that may change from call to call become sources, and hold their slots."""
        checked = read_options([(name, actual(value)) for name, value in given.items()])
        slots = {}
        for name, value in given.items():
            if name in VARIABLE_OPTIONS and type(read := getattr(checked, name)) is not tuple:
                if isinstance(value, Placeholder):
                    slots[name] = self._operand(value)
                elif read != getattr(_DEFAULTS, name):
                    slots[name] = self._operand(read)
        return checked._replace(**slots)

    def finished(self, value: Any, wanted: dict[str, Any]) -> Traced:
        """`value` with the `dtype` and `rounding` of a fused call. Like `out`, they go to the call that makes it."""
        options = read_options([(name, self._option(name, each)) for name, each in wanted.items()])
        slot = self.slot_of(value)
        step = self.values[slot.place]
        if isinstance(step, int) or not _takes(step, options):
            step = RecipeStep(RESULT, (slot,), _DEFAULTS)
        own = step.options._replace(dtype=options.dtype, rounding=options.rounding)
        return Traced(self, self._append(step._replace(options=own)))

    def view(self, view: View, operands: Sequence[Any]) -> Traced:
        """Add a step that rearranges its operands. Only those of a stack may be numbers."""
        given = [each if isinstance(each, Placeholder) else known(each) for each in operands]
        for each in filter(is_value, map(actual, given)):
            as_scalar(each, "a stacked value")
        slots = [self._operand(list(each) if type(each) is tuple else each) for each in given]
        return Traced(self, self._append(RecipeStep(view, tuple(slots), _DEFAULTS)))

    def described(self, slot: Slot, asked: str = "shape", last: Sequence[RecipeStep] = ()) -> TensorInfo:
        """The description of a value, of which the body may use only what it `asked` for, or of a `last` step after it.

        As in arithmetic, a packed tensor stands for its float32 values.
        """
        slot = Slot(len(self.values)) if last else slot
        recipe, used = Recipe((*self.values, *last), (slot,)).only(slot)
        for at in used:
            self.asked[at].add(asked)
        sources = recipe.stand_ins([self.sources[at] for at in used], {})
        return inferred(recipe, list(map(description_of, sources)))

    def stored(self, slot: Slot, asked: str) -> TensorInfo:
        """Like `described`, but for a packed tensor itself it has the type and the parameters of the codes."""
        info, value = self.described(slot, asked), self.values[slot.place]
        return TensorInfo.of(self.sources[value]) if isinstance(value, int) and is_packed(self.sources[value]) else info

    def parts_of(self, slot: Slot, asked: str) -> list[Any]:
        """A value as arithmetic sees it, with an operand for each of its channels if those are computed apart.

        Later calls are sure to have the same kinds if it `asked` for the "dtype". For "bounds", they also have the same
        bounds, unless a number varies, and for "value" even then.
        """
        if asked != "dtype" and Recipe(tuple(self.values), (slot,)).reductions:  # A sum's bounds follow its length.
            self.described(slot)
        probe = _Probe(sources=("x",))
        self.described(slot, asked, [RecipeStep(probe, (slot,), _DEFAULTS)])
        return probe.seen

    def elements_of(self, array: Any) -> Any:
        """A small NumPy array that is captured or an argument, as nested lists of numbers. `None` for any other."""
        if isinstance(array, Traced) and not isinstance(self.values[array.slot.place], int):
            return None
        origin, value = (None, array) if not isinstance(array, Traced | Placeholder) else self._source_of(array, "")
        if type(value) is not np.ndarray or origin is None:
            return value.tolist() if type(value) is np.ndarray else None
        name = self.prelude.call(np.ndarray.tolist, origin, reads_state=True)
        return TracedList(self, name, value.tolist())

    def count_along(self, value: Traced, axis: Any) -> Any:
        """How many elements a reduction of `value` takes together. If it can, the prelude works that out."""
        recipe, used = Recipe(tuple(self.values), (value.slot,)).only(value.slot)
        tensors = [at for at in used if not is_value(self.sources[at])]
        if recipe.has_views or recipe.reductions or not all(hasattr(self.sources[at], "shape") for at in tensors):
            return _count_in(value.shape, axis)
        count = _count_along(axis, *[tuple(self.sources[at].shape) for at in tensors])
        return self.stand_in(self.prelude.call(_count_along, axis, *map(self.shape_in_prelude, tensors)), count)

    def shape_in_prelude(self, at: int) -> Any:
        """The name under which the prelude has a source's shape, or the shape itself if the source stays the same."""
        origin = self.origins[at]
        return self.prelude.call(_shape_of, origin) if type(origin) is Name else tuple(origin.shape)

    def are_inside_windows(self, slot: Slot, axis: Any) -> bool:
        """Whether these axes of a value are among those that `sliding_window_view` added."""
        slots = [slot] if axis is not None else []
        for step in (self.values[each.place] for each in slots):
            if isinstance(step, int):
                continue
            if isinstance(step.operation, Windowed):
                outer = self.described(step.slots[0], "ndim").ndim
                return all(each >= outer for each in checked_axes(axis, self.described(slot, "ndim").shape))
            slots += [each for each in step.slots if each not in slots]
        return False

    def operations_of(self, slot: Slot) -> set[str]:
        """The names of the operations that go into a value, other than views."""
        steps = [each for each in Recipe(tuple(self.values), (slot,)).only(slot)[0].values if not isinstance(each, int)]
        return {each.operation.name for each in steps if not isinstance(each.operation, View)}

    def has_varying_numbers(self, slot: Slot) -> bool:
        """Whether a number that may change with each call goes into a value."""
        _, used = Recipe(tuple(self.values), (slot,)).only(slot)
        return any(
            type(self.origins[at]) is Name and isinstance(self.sources[at], (*SCALAR_TYPES, list)) for at in used
        )

    def close(self) -> None:
        """Make the trace hold only for sources that would give the body the same answers."""
        self.check_copies()
        for at, asked in self.asked.items() if not self.doubt else ():
            name, source = self.origins[at], self.sources[at]
            if type(name) is not Name:
                continue
            if is_value(source) or (type(source) is list and "value" in asked):
                if ("quantization" if isinstance(source, QuantizationInfo) else "value") in asked:
                    self.known(name, source)
                    self._write_into_steps(at)
                continue
            fields = sorted(asked & {"shape", "ndim"})
            if type(source) is np.ndarray:
                fields.append("dtype")
            elif not isinstance(source, TensorInfo):  # A kernel checks the types itself.
                name, source = self.prelude.call(description_of, name), description_of(source)
                fields += ["data_type", *asked & {"quantization"}]
            if fields:
                self.answer(operator.attrgetter(*fields), name, known=operator.attrgetter(*fields)(source))

    def _write_into_steps(self, at: int) -> None:
        """Put a number that the trace depends on into the recipe, so that no code is compiled for other values."""
        if isinstance(self.sources[at], SCALAR_TYPES):
            slots = [self.sources[at] if value == at else Slot(place) for place, value in enumerate(self.values)]
            self.values = [each if isinstance(each, int) else each.filled(slots) for each in self.values]


_shape_of = operator.attrgetter("shape")


@functools.lru_cache(maxsize=64)
def _count_along(axis: Any, *shapes: Shape) -> Any:
    return _count_in(shapes[0] if len(shapes) == 1 else broadcast_shape(shapes), axis)


def _count_in(shape: Sequence[Any], axis: Any) -> Any:
    """The extents may be placeholders."""
    return math.prod([shape[each] for each in checked_axes(axis, tuple(map(actual, shape)))])


class _Probe(Elementwise):
    """A step that notes its operand."""

    @cached_property
    def seen(self) -> list[Any]:
        return []

    def trace(self, sources: Sequence[Any], dst: TensorInfo | None, options: Options) -> Any:
        self.seen.append(sources[0])
        return traced("not_equal", sources[0], 0)


def _is_fraction(number: Any) -> bool:
    """Whether a stack, which reads it as a fraction, takes it for just what a list does."""
    is_negative_zero = not number and math.copysign(1, number) < 0
    return type(number) is int or (math.isfinite(number) and not is_negative_zero)


def _takes(step: RecipeStep, wanted: Options) -> bool:
    """Whether a step can give a result of this type and rounding by itself."""
    operation, own = step.operation, step.options
    if isinstance(operation, View) or own.dtype or own.rounding is not _DEFAULTS.rounding:
        return False
    if wanted.rounding is not _DEFAULTS.rounding:  # Only `cast` rounds to floats in other ways, and no sum does.
        is_to_float = wanted.dtype is not None and wanted.dtype.kind is not Kind.INTEGER
        if is_to_float or isinstance(operation, Reduction):
            return False
    if isinstance(operation, Reduction):
        return "dtype" in operation.options
    return isinstance(operation, Operator) or operation.name in FUNCTIONS or "dtype" in operation.options


def is_tensor(value: Any) -> bool:
    """Whether a body receives `value` as a traced array. It receives anything else as it is."""
    if isinstance(value, np.ndarray | CodedTensor | TensorInfo | list):
        return True
    if is_constant(value) or isinstance(value, type | np.generic):
        return False
    with suppress(TypeError):
        return memoryview(value) is not None
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__") or is_lazy(value)
