"""Writing records into memory that native code reads.

A field takes one word. A record, a list or bytes in it becomes its address, and a list starts with its length.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

Record = TypeVar("Record", bound=type)
#: For each record that an array of words follows in memory, the name of that array.
TAILS: dict[type, str] = {}


def followed_by(name: str) -> Callable[[Record], Record]:
    def noted(record: Record) -> Record:
        TAILS[record] = name
        return record

    return noted


class Pinned:
    """A record in memory, which keeps all that it points to alive."""

    __slots__ = ("_held", "address", "words")

    def __init__(self, record: Sequence[Any]) -> None:
        words: list[int] = []
        links: list[int] = []
        self._held = pending = [(record, -1)]
        for value, link in pending:
            if link >= 0:
                words[link] = 8 * len(words)
                links.append(link)
            if type(value) is list:
                words.append(len(value))
                value = [field for item in value for field in item] if value and isinstance(value[0], tuple) else value
            elif type(value) is bytes:
                value = array("q", value + bytes(-len(value) % 8))
                words += value
                continue
            for field in value:
                if isinstance(field, list | tuple | bytes):
                    pending.append((field, len(words)))
                    words.append(0)
                else:
                    words.append(field if isinstance(field, int) else 0 if field is None else field.address)
        self.words = array("q", words)
        self.address = self.words.buffer_info()[0]
        for link in links:
            self.words[link] += self.address


class Object:
    """A field that holds the address of a Python object."""

    __slots__ = ("address", "value")

    def __init__(self, value: object) -> None:
        self.value, self.address = value, id(value)


class Elements:
    """A field that holds the address of an array's first element."""

    def __init__(self, values: np.ndarray[Any, Any]) -> None:
        self.values, self.address = values, values.ctypes.data
