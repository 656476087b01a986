"""Operands that are copied from Python: `Table`, and `Numbers`, a list that has a shape but no type of its own."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from fastk.core.data_type import ElementType, Format, element_type
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import SCALAR_TYPES, Scalar, Variable, as_scalar
from fastk.core.status import ValidationError
from fastk.core.tensors import CustomTensor

_PYTHON_TYPES = frozenset({bool, int, float, complex, Fraction})
_MAX_DEPTH = 64
_serials = itertools.count()


@dataclass(frozen=True)
class TableForm:
    """All of a look-up table that selects a plan."""

    data_type: ElementType
    quantization: QuantizationInfo | None
    length: int

    @property
    def padded_length(self) -> int:
        """Look-ups read a power of two of entries, and at least a vector of bytes."""
        return max(1 << (self.length - 1).bit_length(), 64)


class Table:
    """A copy of the entries of a look-up table, padded with zeros. Like a number, it may change with every call.

    The native entry reads its slots directly. With a `position`, it stands for any table of its form there.
    """

    __slots__ = ("entries", "form", "position", "serial")

    def __init__(self, form: TableForm, entries: bytes, position: int | None = None) -> None:
        self.form, self.entries, self.position = form, entries, position
        #: It tells this table from an earlier one whose entries lay at the same address.
        self.serial = next(_serials)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.form, self.entries, self.position)

    def __repr__(self) -> str:
        return f"a table of {self.form.length} {self.form.data_type}"


_VALUE_TYPES = (*SCALAR_TYPES, QuantizationInfo, Table)


@dataclass(frozen=True, eq=False, repr=False)
class Numbers(Format):
    """A format in which the code `i` stands for `values[i]`.

    A list becomes a `CustomTensor` of such codes, so it broadcasts, fuses and splits into chunks like any other
    tensor.
    """

    values: tuple[Scalar, ...]

    def __repr__(self) -> str:
        return f"Numbers{self.values}"


@lru_cache(maxsize=256)
def _numbers(values: tuple[Scalar, ...], spelled: str) -> Numbers:
    """`spelled` is only for the cache, which must tell apart 1, 1.0 and True, and also 0.0 and -0.0."""
    return Numbers("numbers", max(len(values) - 1, 1).bit_length(), values or (0,))


def leaves_of(value: Any, depth: int = 0) -> Iterator[Any]:
    """The items of nested lists and tuples, in C order."""
    for item in value:
        if type(item) in (list, tuple) and depth < _MAX_DEPTH:
            yield from leaves_of(item, depth + 1)
        else:
            yield item


def as_numbers(sequence: Any, argument: str, *, any_type: bool = False) -> Any:
    """A list or tuple as a tensor of `Numbers`.

    It comes back unchanged if it is ragged, or holds anything but Python numbers. `any_type` also admits NumPy's
    numbers and variables.
    """
    leaves = list(leaves_of(sequence))
    if not any_type and not _PYTHON_TYPES.issuperset(map(type, leaves)):
        return sequence
    try:
        shape = np.shape(sequence)
    except ValueError:
        return sequence
    values = tuple([as_scalar(each, argument) for each in leaves])
    numbers = _numbers(values, repr(values))
    return CustomTensor(np.arange(len(values), dtype=numbers.dtype).reshape(shape), numbers)


def is_value(source: object) -> bool:
    """Whether `source` is a number, a quantization or a table. These may change between calls of one plan."""
    return isinstance(source, _VALUE_TYPES)


def with_numbers(operands: Sequence[Any], names: Sequence[str]) -> Sequence[Any]:
    """The operands with each list as `Numbers`, if there is an array beside it."""
    if all(isinstance(each, list | tuple) or is_value(each) for each in operands):
        return operands
    pairs = zip(operands, names, strict=True)
    return [as_numbers(each, name) if type(each) in (list, tuple) else each for each, name in pairs]


def numpy_type(numbers: Sequence[Any]) -> ElementType:
    """NumPy's common type of some numbers, in which Python's numbers adapt to NumPy's.

    A `Fraction` counts as a float. So does an int beyond int64, if there is no NumPy number to adapt to.
    """
    numbers = [each.type() if isinstance(each, Variable) else each for each in numbers]
    are_all_python = not any(isinstance(each, np.generic) for each in numbers)

    def stand_in(number: Any) -> Any:
        if isinstance(number, np.generic):
            return number.dtype
        is_huge = are_all_python and isinstance(number, int) and not -(1 << 63) <= number < 1 << 63
        return 0.0 if is_huge or isinstance(number, Fraction) else type(number)()

    try:
        return element_type(np.result_type(*map(stand_in, numbers)))
    except TypeError:
        raise ValidationError(f"the numbers {numbers} have no common type; give the result's with dtype=") from None
