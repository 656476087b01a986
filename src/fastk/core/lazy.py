"""Dask's collection protocol for a tensor whose codes may be a Dask array. Dask is not imported."""

from collections.abc import Callable
from typing import Any, Self

from fastk.core.arrays import is_lazy
from fastk.system.loading import imported


class LazyData:
    """Lets `dask.compute`, `dask.persist` and a `distributed.Client` take a coded tensor."""

    __slots__ = ()
    data: Any
    _coding: Any

    def compute(self, **options: Any) -> Self:
        """This tensor with its codes in memory. The options are those of Dask's `compute`."""
        return self.with_data(self.data.compute(**options)) if is_lazy(self.data) else self

    def persist(self, **options: Any) -> Self:
        """This tensor with its Dask chunks computed and kept."""
        return self.with_data(self.data.persist(**options)) if is_lazy(self.data) else self

    def with_data(self, data: Any) -> Self:
        """A tensor of the codes `data`, with the quantization or the format of this one."""
        return type(self)(data, self._coding)  # type: ignore[call-arg]

    def __dask_graph__(self) -> Any:
        return self.data.__dask_graph__() if is_lazy(self.data) else None

    def __dask_exprs__(self) -> tuple[Any, ...] | None:
        """The expression of the codes, which exists only under `array.query-planning`.

        Without it, Dask would mix up the results when it computes this tensor together with arrays.
        """
        return (self.data.expr,) if is_lazy(self.data) and hasattr(self.data, "expr") else None

    def __dask_rebuild_from_exprs__(self, expressions: Any) -> Self:
        return self.with_data(type(self.data)(*expressions))

    def __dask_keys__(self) -> Any:
        return self.data.__dask_keys__()

    def __dask_layers__(self) -> Any:
        return self.data.__dask_layers__()

    def __dask_tokenize__(self) -> Any:
        # By default Dask would hash the parts' reprs, which leave out elements of long arrays.
        return imported("dask.base").normalize_token((type(self).__name__, self.data, self._coding))

    @property
    def __dask_optimize__(self) -> Any:
        return self.data.__dask_optimize__

    @property
    def __dask_scheduler__(self) -> Any:
        return self.data.__dask_scheduler__

    def __dask_postcompute__(self) -> tuple[Any, ...]:
        build, extra = self.data.__dask_postcompute__()
        rebuild = _rebuilt_from_expression if self.__dask_exprs__() else _rebuilt
        return rebuild, (type(self), self._coding, build, extra)

    def __dask_postpersist__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), self._coding, *self.data.__dask_postpersist__())


def _rebuilt(
    parts: Any, cls: type, coding: object, build: Callable[..., Any], extra: tuple[Any, ...], **options: Any
) -> Any:
    """The tensor around the array that `build` makes of Dask's computed chunks, or of its persisted graph."""
    return cls(build(parts, *extra, **options), coding)


def _rebuilt_from_expression(parts_of_each_expression: Any, *arguments: Any) -> Any:
    return _rebuilt(parts_of_each_expression[0], *arguments)
