"""`fuse`: a Python function of elementwise operations as one pass over memory."""

import functools
import inspect
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastk.core.caching import cached_property
from fastk.core.loading import pickled_by_value
from fastk.core.scalars import SCALAR_TYPES
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensor_pack import TensorPack, ThreadInfo
from fastk.core.tensors import CodedTensor
from fastk.kernels.configuration import Configuration
from fastk.kernels.kernel import Kernel, configuration_of, described_results
from fastk.kernels.options import Options
from fastk.kernels.recipe import MAX_RESULTS, Recipe
from fastk.ops.captures import Captures, is_constant
from fastk.ops.function import Function, function_of
from fastk.ops.traced import Tape, Traced
from fastk.runtime.arguments import spelling
from fastk.runtime.scheduler import Hints
from fastk.window.window import Window

_MAX_TRACES = 64


def _is_tensor(value: Any) -> bool:
    """Whether a body receives `value` as a traced array. It receives anything else as it is."""
    if isinstance(value, np.ndarray | CodedTensor | TensorInfo | list):
        return True
    if is_constant(value) or isinstance(value, type):
        return False
    with suppress(TypeError):
        return memoryview(value) is not None
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__")


class Trace(NamedTuple):
    """What a body does for some arguments. Its function takes their tensors, then `captured`, then outs."""

    function: Function
    captured: tuple[Any, ...]
    returns_tuple: bool
    captures: Captures


class Fused:
    """The result of `fuse`."""

    _fused_body: Any = None

    def __init__(self, body: Callable[..., Any]) -> None:
        if not callable(body):
            raise ValidationError(f"fuse got a {type(body).__name__}; use it on a function")
        functools.update_wrapper(self, body, updated=())
        self._fused_body = body
        self._traces: dict[object, Trace] = {}
        self._captures: Captures | None = None

    def __call__(self, *arguments: Any, out: Any = None, **keywords: Any) -> Any:
        trace = None if keywords else self._traces.get(tuple(map(type, arguments)))
        tensors: Sequence[Any] = arguments
        if trace is None or not trace.captures.are_unchanged():
            if any(isinstance(each, Traced) for each in (*arguments, *keywords.values())) and out is None:
                return self._fused_body(*arguments, **keywords)
            trace, tensors = self.traced(arguments, keywords)
        function, captured, returns_tuple, _ = trace
        if not returns_tuple and type(out) is not tuple:
            return function.call(*tensors, *captured, out)
        count = function.operation.result_count
        outs = (None,) * count if out is None else out if isinstance(out, tuple | list) else (out,)
        if len(outs) != count:
            raise ValidationError(
                f"out has {len(outs)} arrays, but the function has {count} results; use a tuple of {count}"
            )
        results = function.call(*tensors, *captured, *outs)
        return (results,) if returns_tuple and count == 1 else results

    def traced(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[Trace, list[Any]]:
        """The trace for these arguments, and the tensors among them."""
        values = [*arguments, *keywords.values()]
        are_tensors = [_is_tensor(value) for value in values]
        tensors = [value for value, is_tensor in zip(values, are_tensors, strict=True) if is_tensor]
        key = None
        if all(
            is_tensor or (is_constant(v) and type(v) is not tuple)
            for v, is_tensor in zip(values, are_tensors, strict=True)
        ):
            key = (
                *[type(v) if is_tensor else spelling(v) for v, is_tensor in zip(values, are_tensors, strict=True)],
                *keywords,
            )
        trace = self._traces.get(key)
        if trace is not None and trace.captures.are_unchanged():
            return trace, tensors
        captures = self._captures
        if captures is None or (captures.are_known and not captures.are_unchanged()):
            captures = self._captures = Captures(self._fused_body)
        tape = Tape()
        given = [
            tape.input(value) if is_tensor else value for value, is_tensor in zip(values, are_tensors, strict=True)
        ]
        try:
            returned = self._fused_body(
                *given[: len(arguments)], **dict(zip(keywords, given[len(arguments) :], strict=True))
            )
            recipe = _recipe_of(tape, returned)
        finally:
            tape.is_open = False
        trace = Trace(
            function_of(recipe), tuple(tape.tensors[len(tensors) :]), isinstance(returned, tuple | list), captures
        )
        if key is not None and captures.are_known and not tape.was_inspected:
            if len(self._traces) >= _MAX_TRACES:
                self._traces.clear()
            self._traces[key] = trace
        return trace, tensors

    @cached_property
    def kernel(self) -> type["FusedKernel"]:
        """This function as a kernel class, with `configure(*arguments, dst=None)`."""
        return type("FusedKernel", (FusedKernel,), {"fused": self})

    def __repr__(self) -> str:
        return f"<fused function {getattr(self, '__qualname__', self._fused_body)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (pickled_by_value(self._fused_body),)


def _unpickled(body: bytes) -> Fused:
    return Fused(pickle.loads(body))


def _recipe_of(tape: Tape, returned: Any) -> Recipe:
    results = returned if isinstance(returned, tuple | list) else (returned,)
    if not 1 <= len(results) <= MAX_RESULTS or not all(
        isinstance(each, Traced | np.ndarray | CodedTensor) for each in results
    ):
        raise ValidationError(
            f"the fused function returned a {type(returned).__name__}; return a value computed from an array "
            f"argument, or a tuple of up to {MAX_RESULTS}"
        )
    outputs = tuple([tape.slot_of(each) for each in results])
    return Recipe(tuple(tape.values), outputs)


def fuse(body: Callable[..., Any]) -> Fused:
    """Turn a function of fastk's elementwise functions and operators into one pass with no temporaries.

    The result has the bits of the unfused calls. It takes `out=`, which is the `out` of the last call,
    or a tuple of them for several results.

    >>> @fuse
    ... def brighten(image, gain):
    ...     return image * gain + 10
    >>> brighten(np.array([10, 200], np.uint8), 1.5)
    array([ 25, 255], dtype=uint8)
    """
    return Fused(body)


class FusedKernel(Kernel):
    """Like the fused function, it always computes with the current values of what the body captured."""

    fused: ClassVar[Fused]
    _arguments: tuple[Any, ...] = ()

    @classmethod
    def _split(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], Any]:
        """The body's arguments, and `dst`, which may follow the last one that the body takes."""
        signature = inspect.signature(cls.fused._fused_body)
        for given, dst in ((arguments, keywords.get("dst")), (arguments[:-1], [None, *arguments][-1])):
            try:
                signature.bind(*given)
            except TypeError:
                continue
            if keywords.keys() <= {"dst"} and not any(
                _is_tensor(each) and not isinstance(each, TensorInfo) for each in given
            ):
                return tuple(given), dst
        raise ValidationError(f"the kernel takes a TensorInfo or a number for each of {signature}, and then dst")

    @classmethod
    def _configuration_for(cls, arguments: Sequence[Any], dst: Any) -> tuple[Configuration, Trace]:
        trace, infos = cls.fused.traced(arguments, {})
        recipe = trace.function.operation
        sources = [*infos, *map(TensorInfo.of, trace.captured)]
        return configuration_of(recipe, sources, described_results(dst, recipe.result_count), Options()), trace

    @classmethod
    def _checked(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> Configuration:
        try:
            return cls._configuration_for(*cls._split(arguments, keywords))[0]
        except ValidationError:
            raise
        except Exception as error:
            raise ValidationError(f"the fused function raised {error!r}") from error

    def configure(self, *arguments: Any, **keywords: Any) -> None:
        configuration = self._checked(arguments, keywords)
        configuration.compile()
        vars(self).update(_configured=configuration, _arguments=self._split(arguments, keywords)[0], _latest=(None,))

    def _prepared(self, tensors: Sequence[Any]) -> tuple[Configuration, list[Any]]:
        """The configuration for now, and its operands. Numbers may be given in their places, or left out."""
        state = vars(self).copy()
        dsts, arguments = self._configuration.dsts, list(state["_arguments"])
        has_numbers = any(isinstance(each, SCALAR_TYPES) for each in tensors)
        places = [at for at, each in enumerate(arguments) if has_numbers or isinstance(each, TensorInfo)]
        sources = []
        for at, given in zip(places, tensors, strict=False):
            if isinstance(arguments[at], TensorInfo):
                sources.append(given)
            else:
                arguments[at] = given
        trace, latest = self.fused.traced(arguments, {})[0], state["_latest"]
        if latest[0] is not trace or latest[1] is not dsts:
            configuration, trace = self._configuration_for(arguments, dsts)
            latest = self._latest = trace, dsts, configuration
        return latest[2], [*sources, *trace.captured, *tensors[len(places) :]]

    def run(self, *tensors: Any, **out: Any) -> Any:
        configuration, operands = self._prepared(tensors)
        return configuration.whole.call(*operands, **out)

    def _as_plain(self, tensors: TensorPack) -> tuple[Kernel, TensorPack]:
        kernel, pack = Kernel(), tensors
        kernel._configured = self._configuration
        if isinstance(tensors, TensorPack):
            kernel._configured, operands = self._prepared(tensors.tensors)
            pack = TensorPack(dst=tuple(operands))
        return kernel, pack

    def run_op(self, tensors: TensorPack, window: Window, info: ThreadInfo | None = None) -> None:
        kernel, pack = self._as_plain(tensors)
        kernel.run_op(pack, window, info)

    def schedule(self, tensors: TensorPack, hints: Hints | None = None) -> None:
        kernel, pack = self._as_plain(tensors)
        kernel.schedule(pack, hints)

    def __reduce__(self) -> tuple[Any, ...]:
        return _kernel_of, (self.fused, self._arguments, self._configured and self._configured.dsts)


def _kernel_of(fused: Fused, arguments: Sequence[Any], dsts: Any) -> FusedKernel:
    kernel = fused.kernel()
    if dsts:
        kernel.configure(*arguments, dst=dsts)
    return kernel
