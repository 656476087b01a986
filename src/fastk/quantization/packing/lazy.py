"""Dask's collection protocol for a packed tensor, which has several arrays. Dask is not imported."""

from collections.abc import Sequence
from typing import Any

from fastk.core.arrays import is_lazy
from fastk.core.tensors import QTensor, codes_of, lazy_adapter
from fastk.system.loading import imported


class LazyArrays:
    """The part of `PackedTensor` that Dask calls. Each method combines those of the tensor's Dask arrays."""

    __slots__ = ()
    scheme: Any
    shape: Any
    packed: Any

    @property
    def is_lazy(self) -> bool:
        return is_lazy(codes_of(self))

    def compute(self, **options: Any) -> Any:
        return lazy_adapter(self).packed.computed(self, options) if self.is_lazy else self

    def persist(self, **options: Any) -> Any:
        return lazy_adapter(self).packed.persisted(self, options) if self.is_lazy else self

    def _lazy_arrays(self) -> list[Any]:
        return list(filter(is_lazy, self.packed))

    def _rebuilder(self, steps: list[tuple[Any, ...]], *, has_keys: bool) -> tuple[Any, ...]:
        known = [... if is_lazy(part) else part for part in self.packed]
        return _rebuilt, (self.scheme, self.shape, known, steps, has_keys)

    def __dask_graph__(self) -> Any:
        graphs = [part.__dask_graph__() for part in self._lazy_arrays()]
        return imported("dask.highlevelgraph").HighLevelGraph.merge(*graphs) if graphs else None

    def __dask_exprs__(self) -> None:
        return None

    def __dask_keys__(self) -> Any:
        return [part.__dask_keys__() for part in self._lazy_arrays()]

    def __dask_layers__(self) -> Any:
        return tuple([layer for part in self._lazy_arrays() for layer in part.__dask_layers__()])

    @property
    def __dask_optimize__(self) -> Any:
        return self.packed.codes.__dask_optimize__

    @property
    def __dask_scheduler__(self) -> Any:
        return self.packed.codes.__dask_scheduler__

    def __dask_postcompute__(self) -> tuple[Any, ...]:
        return self._rebuilder([part.__dask_postcompute__() for part in self._lazy_arrays()], has_keys=True)

    def __dask_postpersist__(self) -> tuple[Any, ...]:
        return self._rebuilder([part.__dask_postpersist__() for part in self._lazy_arrays()], has_keys=False)

    def __dask_tokenize__(self) -> Any:
        return imported("dask.base").normalize_token((repr(self.scheme), self.shape, *self.packed))


def _rebuilt(
    given: Any, scheme: Any, shape: Any, known: Sequence[Any], steps: Sequence[Any], has_keys: bool, **options: Any
) -> Any:
    """The tensor after Dask has computed or persisted it.

    `known` has its arrays, with `...` for the lazy ones, and `steps` has Dask's way to rebuild each of those. `given`
    has the computed chunks of each if `has_keys`, and otherwise is one graph for them all.
    """
    built = (build(given[at] if has_keys else given, *extra, **options) for at, (build, extra) in enumerate(steps))
    return QTensor.from_packed(scheme, shape, *[next(built) if part is ... else part for part in known])
