"""Running arithmetic ahead of a call, to fill tables, and packing the data that a program's code reads."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from fastk.core.arrays import Array
from fastk.ir.access import Field
from fastk.ir.program import Program
from fastk.ir.tabulation import Machine
from fastk.ir.vec import GivenTable, Vec
from fastk.jit.codegen.target import TARGET
from fastk.jit.loops.loop import Loop, compiled
from fastk.jit.native import workers
from fastk.jit.native.call_records import Failure, ValueWords
from fastk.jit.native.layout_records import Context, Layout
from fastk.jit.native.pinning import Elements, Pinned

_RUN_ROW = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)


def data_fields(program: Program, sources: Sequence[int] = ()) -> tuple[Any, ...]:
    """A word for each datum: a parameter that fits, the offset of a variable, or else an address.

    `sources` has the position of each source among a call's arguments.
    """
    return tuple([_field(datum, sources) for datum in program.data])


def _field(datum: Any, sources: Sequence[int]) -> Any:
    if isinstance(datum, bytes):
        return datum if len(datum) > 8 else int.from_bytes(datum.ljust(8, b"\0"), "little", signed=True)
    if isinstance(datum, GivenTable):
        datum = Field(sources[datum.position] if datum.is_of_source else datum.position, "value")
    if isinstance(datum, Field):
        return 8 * (datum.position * len(ValueWords._fields) + ValueWords._fields.index(datum.name))
    if not isinstance(datum, np.ndarray):
        return datum
    if TARGET.planes_suit(len(datum), datum.itemsize):  # Each byte of the entries gets a table of its own.
        return np.resize(datum, max(len(datum), 64)).view(np.uint8).reshape(-1, datum.itemsize).T.tobytes()
    return Elements(np.ascontiguousarray(datum if len(datum) >= 4 else np.resize(datum, 4)))


def raise_failure(data: Sequence[Any], failure: int) -> NoReturn:
    """Raise what stopped a call. `failure` is `Failure.MEMORY`, or the address of a user's function among `data`."""
    if failure != Failure.MEMORY:
        next(each for each in data if getattr(each, "address", 0) == failure).raise_failure()
    raise MemoryError("fastk found no memory for its buffers")


def _mapped(program: Program, arrays: Sequence[Array]) -> tuple[Array, int]:
    """Run a program on dense arrays. Returns the bits of its result, and its failure or 0."""
    structure, sources = program.structure, [np.ascontiguousarray(arrays[at]) for at in program.loads]
    result = np.empty(arrays[0].shape, f"u{structure.pointer_lanes[-1].itemsize}")
    loop = compiled(Loop.universal(structure, is_along=False))
    # The pointers also stand in for the unused strides, of which there are twice as many.
    pointers = Pinned([Elements(each) for each in (*sources, result)] * 2)
    context = Pinned(Context(Layout(0, [], loop), data_fields(program)))
    # The first word of a pinned list is its length.
    return result, _RUN_ROW(workers.run_row())(loop, pointers.address + 8, result.size, context.address)


def evaluated(value: Vec, *arrays: Array) -> Array:
    """The bits of `value`, each of whose loads reads the array with that index. All have one non-empty shape."""
    program = Program.of([value])
    result, failure = _mapped(program, arrays)
    if failure:
        raise_failure(program.data, failure)
    return result


class _Filler:
    """The program that fills a table, as a key that is equal for all that compute the same."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.key = (
            program.structure,
            *[each.tobytes() if isinstance(each, np.ndarray) else each for each in program.data],
        )

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Filler) and self.key == other.key


@lru_cache(maxsize=32)
def _table(filler: _Filler, bits: int) -> Array | None:
    table, failure = _mapped(filler.program, [np.arange(1 << bits, dtype=f"u{bits // 8}")])
    return None if failure else table


MACHINE = Machine(lambda value, bits: _table(_Filler(Program.of([value])), bits), TARGET.lookup_weight)
