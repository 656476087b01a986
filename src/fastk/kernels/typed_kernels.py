"""Kernels whose `configure` and `validate` spell out their parameters, and the lists that several of them share."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeAlias

from fastk.core.policies import Convention, ConvertPolicy, RoundingPolicy
from fastk.core.scalars import Scalar
from fastk.core.status import Status
from fastk.core.tensor_info import TensorInfo
from fastk.kernels.kernel import Kernel

Arguments = ParamSpec("Arguments")
Src: TypeAlias = TensorInfo | Scalar
Dst: TypeAlias = TensorInfo | None
Dsts: TypeAlias = Sequence[TensorInfo | None] | None


def configuring(signature: Callable[Concatenate[Any, Arguments], None]) -> Callable[Concatenate[Any, Arguments], None]:
    """Give a kernel's `configure`, which has only a signature, its body. It takes sources, `dst` and then options."""

    @functools.wraps(signature)
    def configure(self: Kernel, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> None:
        self._adopt(self._checked(arguments, keywords))

    configure.__doc__ = signature.__doc__ or Kernel.configure.__doc__
    vars(configure)["parameter_names"] = list(inspect.signature(signature).parameters)[1:]
    return configure


class validating(Generic[Arguments]):
    """Makes the class method `validate` with the parameters of this `configure`, in a way that type checkers follow."""

    def __init__(self, configure: Callable[Concatenate[Any, Arguments], None]) -> None:
        def validate(cls: type, /, *arguments: Any, **keywords: Any) -> Status:
            return vars(Kernel)["validate"].__func__(cls, *arguments, **keywords)  # type: ignore[no-any-return]

        vars(validate)["__signature__"] = inspect.signature(configure).replace(return_annotation=Status)
        validate.__doc__ = Kernel.validate.__doc__
        self._method: Any = classmethod(validate)

    def __get__(self, instance: object, owner: type) -> Callable[Arguments, Status]:
        return self._method.__get__(instance, owner)  # type: ignore[no-any-return]


class UnaryKernel(Kernel):
    @configuring
    def configure(self, src: TensorInfo, dst: Dst = None) -> None: ...

    validate = validating(configure)


class BinaryKernel(Kernel):
    @configuring
    def configure(self, src1: Src, src2: Src, dst: Dst = None) -> None: ...

    validate = validating(configure)


class PolicyKernel(Kernel):
    @configuring
    def configure(
        self,
        src1: Src,
        src2: Src,
        dst: Dst = None,
        overflow: ConvertPolicy | str = "saturate",
        rounding: RoundingPolicy | str = "to_nearest_even",
    ) -> None: ...

    validate = validating(configure)


class ConventionKernel(Kernel):
    @configuring
    def configure(
        self,
        src1: Src,
        src2: Src,
        dst: Dst = None,
        overflow: ConvertPolicy | str = "saturate",
        rounding: RoundingPolicy | str = "to_nearest_even",
        convention: Convention | str | None = None,
    ) -> None: ...

    validate = validating(configure)
