"""Reductions of rows that come in pieces: the partial result of a piece, how those merge, and the finish.

A partial result is a record of a structured type. The records of a piece keep the reduced axes.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fastk.core.arrays import Array
from fastk.core.data_type import DataType, ElementType, Kind
from fastk.core.tensor_info import Shape
from fastk.core.tensors import CustomTensor, codes_of
from fastk.ops import reductions
from fastk.ops.casts import cast
from fastk.ops.sorting import topk

#: Where a piece starts and stops along each axis of the whole.
Location: TypeAlias = Sequence[tuple[int, int]]


class Partials(ABC):
    @property
    @abstractmethod
    def record(self) -> np.dtype[Any]:
        """The type of a partial result."""

    def kept(self, length: int) -> int:
        """How many records remain of so many elements or records along a reduced axis."""
        return 1

    @abstractmethod
    def of_piece(self, pieces: Sequence[Any], location: Location, axes: Shape) -> Array:
        """The records for a piece of the codes of each source."""

    @abstractmethod
    def merged(self, records: Array, axis: int) -> Array:
        """The records of neighbouring pieces, which lie side by side along `axis`, as those of one piece."""

    @abstractmethod
    def finished(self, records: Array, place: int) -> Array:
        """The codes of one of the results, from the records of whole rows."""


@dataclass(frozen=True)
class _OfCodes(Partials):
    """For reductions that choose elements. Quantized codes are in the order of their values, so they count as plain."""

    element: ElementType

    def _tensor(self, codes: Array) -> Any:
        codes = codes.view(self.element.dtype)
        return codes if isinstance(self.element, DataType) else CustomTensor(codes, self.element)

    @property
    def _bits(self) -> np.dtype[Any]:
        """Records hold codes as plain bytes, since not every type can be a field."""
        return np.dtype(f"V{self.element.itemsize}")

    def _records(self, **fields: Any) -> Array:
        records = np.empty(next(iter(fields.values())).shape, self.record)
        for name, values in fields.items():
            records[name] = codes_of(values).view(self.record[name])
        return records


@dataclass(frozen=True)
class PartialExtremes(_OfCodes):
    #: "min", "max" or both.
    names: tuple[str, ...]

    @property
    def record(self) -> np.dtype[Any]:
        return np.dtype([(name, self._bits) for name in self.names])

    def _of(self, name: str, codes: Array, axes: Shape) -> Any:
        return getattr(reductions, name)(self._tensor(codes), axes, keepdims=True)

    def of_piece(self, pieces: Sequence[Any], location: Location, axes: Shape) -> Array:
        return self._records(**{name: self._of(name, pieces[0], axes) for name in self.names})

    def merged(self, records: Array, axis: int) -> Array:
        return self._records(**{name: self._of(name, records[name], (axis,)) for name in self.names})

    def finished(self, records: Array, place: int) -> Array:
        return np.array(records[self.names[place]].view(self.element.dtype))


@dataclass(frozen=True)
class PartialPosition(_OfCodes):
    """A record has a piece's extreme, and the index of its first occurrence in the whole row."""

    #: "min" or "max", and the shape of the whole.
    name: str
    shape: Shape

    @property
    def record(self) -> np.dtype[Any]:
        is_float = self.element.kind is Kind.FLOAT
        return np.dtype([("value", np.float64 if is_float else self.element.dtype), ("index", np.int64)])

    def of_piece(self, pieces: Sequence[Any], location: Location, axes: Shape) -> Array:
        x = self._tensor(pieces[0])
        local = getattr(reductions, f"arg{self.name}")(x, axes, keepdims=True)
        records = np.zeros(local.shape, self.record)
        cast(getattr(reductions, self.name)(x, axes, keepdims=True), out=records["value"])
        # Turn the flat index within the piece into one within the whole, an axis at a time.
        step = 1
        for axis in reversed(axes):
            local, coordinate = np.divmod(local, x.shape[axis])
            records["index"] += (coordinate + location[axis][0]) * step
            step *= self.shape[axis]
        return records

    def merged(self, records: Array, axis: int) -> Array:
        values = records["value"]
        best = getattr(reductions, self.name)(values, axis, keepdims=True)
        is_best = (values == best) | (values != values)  # If any value is NaN, so is the best.
        indices = np.where(is_best, records["index"], DataType.S64.max)
        return self._records(value=best, index=indices.min(axis, keepdims=True))

    def finished(self, records: Array, place: int) -> Array:
        return np.array(records["index"])


@dataclass(frozen=True)
class PartialTop(_OfCodes):
    """The candidates of `topk`. Equal ones stay in the order of their indices, so the first still wins."""

    k: int
    largest: bool

    @property
    def record(self) -> np.dtype[Any]:
        return np.dtype([("code", self._bits), ("index", np.int64)])

    def kept(self, length: int) -> int:
        return min(length, self.k)

    def _best(self, codes: Array, axis: int) -> tuple[Any, Array]:
        return topk(self._tensor(codes), self.kept(codes.shape[axis]), axis, largest=self.largest)

    def of_piece(self, pieces: Sequence[Any], location: Location, axes: Shape) -> Array:
        values, places = self._best(pieces[0], axes[0])
        return self._records(code=values, index=places + location[axes[0]][0])

    def merged(self, records: Array, axis: int) -> Array:
        values, places = self._best(records["code"], axis)
        return self._records(code=values, index=np.take_along_axis(records["index"], places, axis))

    def finished(self, records: Array, place: int) -> Array:
        return np.array(records["index"] if place else records["code"].view(self.element.dtype))
