"""`FunctionKernel`: the kernel of a declared function, whose `configure` follows from that function's parameters."""

import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any, ClassVar, TypeAlias

from fastk.core.scalars import SCALAR_TYPES, Scalar, as_scalar
from fastk.core.status import Status, ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.kernels.compiled_kernel import CompiledKernel, described_results
from fastk.kernels.configuration import Configuration, configuration_of
from fastk.kernels.operation import OPERATIONS, Operation
from fastk.kernels.options import read_options
from fastk.kernels.runners import source_names
from fastk.system.loading import Registry

Src: TypeAlias = TensorInfo | Scalar
Dst: TypeAlias = TensorInfo | Sequence[TensorInfo | None] | None

#: Operation name -> its kernel. Tests, benchmarks and the tuner go through this.
KERNELS = Registry[type["FunctionKernel"]]()
#: The options that `dst` replaces.
_NOT_FOR_KERNELS = ("dtype", "quantization")


class FunctionKernel(CompiledKernel):
    """`class CpuAddKernel(FunctionKernel, function=add)` is all that a function's kernel needs.

    Its `configure` and `validate` take the sources, `dst`, and then the options: those named in `first`, and the
    others in the function's order. For type checkers, a class may write out the signature of `configure` instead.
    """

    operation: ClassVar[Operation]
    _signature: ClassVar[Signature]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, first: Sequence[str] = ()) -> None:
        if function is None:
            return
        cls.operation, KERNELS[function.__name__] = OPERATIONS[function.__name__], cls
        cls._signature = _signature_of(function, cls.operation, first)
        if written := vars(cls).get("configure"):
            cls._signature = Signature(list(inspect.signature(written).parameters.values())[1:])
        cls.configure = _showing(cls._signature, CompiledKernel.configure, None)  # type: ignore[method-assign]
        validate = vars(CompiledKernel)["validate"].__func__
        cls.validate = classmethod(_showing(cls._signature, validate, Status))  # type: ignore[method-assign,assignment]

    @classmethod
    def _checked(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> Configuration:
        parameters = cls._signature.parameters
        given = dict(zip(parameters, arguments, strict=False))
        if len(arguments) > len(parameters) or any(name in given or name not in parameters for name in keywords):
            raise ValidationError(
                f"got {len(arguments)} arguments and the keywords {list(keywords)}, but the kernel takes "
                f"({', '.join(parameters)})"
            )
        defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        given = defaults | given | keywords
        names = source_names(cls.operation)
        sources = [_described_source(given.pop(name, None), name) for name in names]
        if not any(isinstance(source, TensorInfo) for source in sources):
            raise ValidationError(f"{names[0]} is a number; at least one source must be a TensorInfo")
        dsts = described_results(given.pop("dst", None), cls.operation.result_count)
        return configuration_of(cls.operation, sources, dsts, read_options(given.items()))

    def _configure_again(self, configured: Any) -> None:
        self._adopt(configuration_of(self.operation, *configured))

    @property
    def _as_configured(self) -> Any:
        return self._configuration.sources, self._configuration.dsts, self._configuration.options


def _signature_of(function: Callable[..., Any], operation: Operation, first: Sequence[str]) -> Signature:
    own, kind = inspect.signature(function).parameters, Parameter.POSITIONAL_OR_KEYWORD
    names = [name for name in dict.fromkeys((*first, *operation.options)) if name not in _NOT_FOR_KERNELS]
    options = [own[name].replace(kind=kind) for name in names]
    # A parameter with a default cannot come before one without, such as the `k` of `topk`.
    no_dst = Parameter.empty if any(each.default is each.empty for each in options) else None
    sources = [Parameter(name, kind, annotation=Src) for name in source_names(operation)]
    return Signature([*sources, Parameter("dst", kind, default=no_dst, annotation=Dst), *options])


def _showing(signature: Signature, method: Callable[..., Any], returns: object) -> Any:
    """`method`, with these parameters for `help` and for editors."""

    def shown(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return method(self, *arguments, **keywords)

    parameters = [Parameter("self", Parameter.POSITIONAL_ONLY), *signature.parameters.values()]
    vars(shown)["__signature__"] = Signature(parameters, return_annotation=returns)
    shown.__name__, shown.__qualname__, shown.__doc__ = method.__name__, method.__name__, method.__doc__
    return shown


def _described_source(value: object, argument: str) -> Src:
    if isinstance(value, TensorInfo):
        return value
    if not isinstance(value, SCALAR_TYPES):
        raise ValidationError(f"{argument} is a {type(value).__name__}; use TensorInfo.of({argument}) or a number")
    return as_scalar(value, argument)
