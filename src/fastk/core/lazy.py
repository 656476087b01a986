"""Dask's collection protocol for a tensor whose codes may be a Dask array. Dask is not imported."""

from collections.abc import Callable
from typing import Any, Self

from fastk.core.arrays import is_lazy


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
        """Other codes with the same meaning."""
        return type(self)(data, self._coding)  # type: ignore[call-arg]

    def __dask_graph__(self) -> Any:
        return self.data.__dask_graph__() if is_lazy(self.data) else None

    def __dask_keys__(self) -> Any:
        return self.data.__dask_keys__()

    def __dask_layers__(self) -> Any:
        return self.data.__dask_layers__()

    def __dask_tokenize__(self) -> Any:
        return type(self).__name__, self.data.name if is_lazy(self.data) else self.data, self._coding

    @property
    def __dask_optimize__(self) -> Any:
        return self.data.__dask_optimize__

    @property
    def __dask_scheduler__(self) -> Any:
        return self.data.__dask_scheduler__

    def __dask_postcompute__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), self._coding, *self.data.__dask_postcompute__())

    def __dask_postpersist__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), self._coding, *self.data.__dask_postpersist__())


def _rebuilt(
    parts: Any, cls: type, coding: object, build: Callable[..., Any], extra: tuple[Any, ...], **options: Any
) -> Any:
    return cls(build(parts, *extra, **options), coding)
