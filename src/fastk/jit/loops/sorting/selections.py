"""The loops that find the first `k` elements of each row without sorting all of it."""

from llvmlite import ir

from fastk.jit.codegen.code import WORD, Code, Word
from fastk.jit.codegen.shuffles import filled, reduced
from fastk.jit.loops.sorting.rows import Method, Rows

#: By the bytes of a key. An extraction keeps each index in the 8 bits below its key, in lanes twice as wide.
_LONGEST_EXTRACTED = {1: 256, 2: 256, 4: 0, 8: 0}
_BUILT_AT_ONCE = 16
#: A selection sorts its candidates when it has so many for each one wanted, and at least a vector of them.
_CANDIDATES_FOR_EACH = 3


def extraction_suits(method: Method, k: int, least: int, most: int) -> bool:
    return most <= _LONGEST_EXTRACTED[method.key_size] and k <= 4 + least // 8


def extraction(method: Method) -> Code:
    """Takes the least of all keys `k` times. Subtracting one more than it wraps it around to the top."""
    code, item = Rows("extract", method), ir.IntType(16 * method.key_size)
    builder, vector, piece = code.builder, ir.VectorType(item, method.lanes), ir.VectorType(item, _BUILT_AT_ONCE)
    items, left = code.buffer(method.lanes * item.width // 8), code.slot(vector)
    items.store(filled(vector, -1))
    keys_of = code.key_function(_BUILT_AT_ONCE) if method.is_dense and method.lanes >= _BUILT_AT_ONCE else None
    with code.each_row():
        in_pieces = code.length & -_BUILT_AT_ONCE if keys_of else 0
        if keys_of:
            with code.range(0, in_pieces, _BUILT_AT_ONCE) as at:
                keys = builder.zext(keys_of(code.elements_at(at, _BUILT_AT_ONCE)), piece)
                indices = builder.or_(code.spread(at, piece), piece(list(range(_BUILT_AT_ONCE))))
                items.store(builder.or_(builder.shl(keys, filled(piece, 8)), indices), at * (item.width // 8))
        with code.range(in_pieces, code.length) as at:
            code.write(item, items, at, code.key_at(at) << 8 | at)
        builder.store(items.load(vector), left)
        subtracted = code.variable(0)
        with code.range(0, code.k) as place:
            step = code.word(reduced(code, "umin", builder.load(left))) + 1
            builder.store(builder.sub(builder.load(left), code.spread(step, vector)), left)
            subtracted.set(subtracted + step)
            index = subtracted - 1 & 255
            code.put(place, index, code.element_at(index))
    return code


def _scanned_at_once(method: Method) -> int:
    return min(64, 128 // method.key_size)


def most_candidates(method: Method, k: int) -> int:
    """The last vector that a selection scans may take it past its capacity."""
    return max(_CANDIDATES_FOR_EACH * k, _scanned_at_once(method)) + _scanned_at_once(method)


class _Selection(Rows):
    """Collects the elements that beat the k-th best so far, and sorts out the best `k` whenever they fill up."""

    def __init__(self, method: Method, sort: int) -> None:
        super().__init__("select", method)
        self.lanes = _scanned_at_once(method)
        self.capacity = (_CANDIDATES_FOR_EACH * self.k).max(self.lanes).min(self.length)
        self.keys_of = self.key_function(self.lanes) if method.is_dense else None
        room = self.capacity + self.lanes
        with self.each_row(2 * (8 + self.itemsize) * room):
            # The candidates and their indices in the row, and then the results of sorting them.
            self.origins, self.order = self.scratch, self.scratch + 8 * room
            self.candidates, self.sorted = self.scratch + 16 * room, self.scratch + (16 + self.itemsize) * room
            self.held, x, is_done = self.variable(0), self.variable(self.capacity), self.variable(0)
            with self.range(0, self.capacity) as at:
                self.collect(at)
            with self.repeat(lambda: is_done.equal(0)):
                self.keep_best(sort)
                x.set(self.scanned(x, self.key_of(self.read(self.element_type, self.candidates, self.k - 1))))
                is_done.set((x >= self.length) & self.held.equal(self.k))
            with self.range(0, self.k) as at:
                self.put(at, self.origins[at], self.read(self.element_type, self.candidates, at))

    def collect(self, at: Word) -> None:
        self.write(self.element_type, self.candidates, self.held, self.element_at(at))
        self.origins[self.held] = at
        self.held.set(self.held + 1)

    def keep_best(self, sort: int) -> None:
        pointers, no_strides = self.buffer(24), self.buffer(64)
        pointers[0], pointers[1], pointers[2] = self.candidates, self.sorted, self.order
        no_strides.store(filled(ir.VectorType(WORD, 8), 0))
        failure = self.call(sort, pointers, no_strides, self.held, 1, self.context)
        self.leave_if(failure, failure)
        with self.range(0, self.k) as at:
            self.order[at] = self.origins[self.order[at]]
        with self.range(0, self.k) as at:
            self.origins[at] = self.order[at]
            self.write(self.element_type, self.candidates, at, self.read(self.element_type, self.sorted, at))
        self.held.set(self.k)

    def scanned(self, start: Word, limit: Word) -> Word:
        """Collect the elements whose keys are below `limit`, while there is room. Returns where it stopped."""
        builder, x = self.builder, self.variable(start)
        if self.keys_of:
            limits = self.spread(limit, ir.VectorType(self.key_type, self.lanes))
            with self.repeat(lambda: (x + self.lanes <= self.length) & (self.held < self.capacity)):
                are_below = builder.icmp_unsigned("<", self.keys_of(self.elements_at(x, self.lanes)), limits)
                left = self.variable(self.word(builder.bitcast(are_below, ir.IntType(self.lanes))))
                with self.repeat(lambda: left):
                    self.collect(x + left.trailing_zeros())
                    left.set(left & left - 1)
                x.set(x + self.lanes)
        with self.repeat(lambda: (x < self.length) & (self.held < self.capacity)):
            with builder.if_then(builder.icmp_unsigned("<", self.key_at(x).value, limit.value)):
                self.collect(x.get())
            x.set(x + 1)
        return x.get()


def selection(method: Method, sort: int) -> Code:
    """`sort` is the address of the loop that sorts the candidates."""
    return _Selection(method, sort)
