"""A call's table of sizes, and the cursors whose addresses and strides follow from it."""

from fastk.jit.codegen.code import View, Word
from fastk.jit.native import internals as py
from fastk.jit.native.space import Space


def array_at(arrays: Word, position: Word, part: Word) -> Word:
    """An argument's own array for part 0, and otherwise one of those that come with it, such as its scales."""
    array = arrays.code.variable(arrays[2 * position])
    with arrays.code.when(part):
        array.set((arrays[2 * position + 1] + py.TUPLE_ITEMS)[part - 1])
    return array.get()


def work_out_sizes(sizes: View, arrays: Word, table: Word) -> Word:
    """Fill the table. The result is not 0 if the call's extents do not suit the plan."""
    code, differs = table.code, table.code.variable(0)
    code.copy(table, sizes.initial.start, 8 * sizes.initial.count)
    with code.each(sizes.words) as (_, word):
        table[word.place] = array_at(arrays, word.position, word.part).at(word.field)
        with code.when(word.axis >= 0):
            table[word.place] = table[word.place][word.axis]
    with code.each(sizes.steps) as (_, step):
        table[step.place] = table[step.left] * table[step.right] + table[step.addend]
        with code.when(table[step.divisor] > 1):
            table[step.place] = floored(table[step.place], table[step.divisor])
    with code.each(sizes.bounds) as (_, bound):
        differs.set(differs | (table[bound.place] < bound.low) | (table[bound.place] > bound.high))
    return differs.get()


def floored(above: Word, below: Word) -> Word:
    """The quotient by a positive divisor, rounded down."""
    return (above - (above < 0) * (below - 1)) // below


def follow(route: View, table: Word, space: Space) -> None:
    """Set the route's cursor for the iterations that `space` has."""
    code, cursor, address = table.code, route.cursor, table.code.variable(table[route.origin])
    with space.loops() as (_, loop):
        loop.strides[cursor] = 0
    with code.each(route.axes) as (_, axis):
        address.set(address + table[axis.offset] * table[axis.stride])
        with code.each(axis.moves) as (_, move):
            loop, stride = space.loop(move.loop), table[move.step] * table[axis.stride]
            # The walk itself finds the block that an iteration lies in.
            address.set(address + move.is_in_blocks.select(0, loop.first) * stride)
            loop.strides[cursor] += move.is_in_blocks.select(1, loop.step) * stride
    space.addresses[cursor] = address
