"""Blocks that sort rows of 8 or 16-bit codes stably, or select their first `k`.

A block's pointers are the codes, the sorted codes and their int64 indices. An item is an element's index and
code in one word.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from fastk.jit.code import BYTE, Code, Value, View, Word, WordLike
from fastk.jit.engine import compiled_once
from fastk.jit.layout_records import Context
from fastk.jit.packing import Elements
from fastk.jit.records import Failure
from fastk.jit.shuffles import filled, shuffle, splat, suffix

#: The longest row that is sorted by comparing every pair.
_LONGEST_RANKED = 32
_LONGEST_EXTRACTED, _BUILT_AT_ONCE = 256, 16
_LONG_ROW, _DIGITS, _HISTOGRAMS, _SCANNED, _SCRATCH_ON_STACK = 4096, 256, 4, 64, 8192


class Data(NamedTuple):
    #: The bits to flip for codes to sort as unsigned numbers, or a table of those.
    keys: int | Elements
    k: int


class Method(NamedTuple):
    """What selects a block's code."""

    itemsize: int
    has_table: bool
    #: Whether the rows are dense.
    is_dense: bool
    #: The bits of a counter, or 0 for comparing every pair, and then the lanes that hold a row.
    counter_bits: int = 0
    lanes: int = 0

    def for_rows_up_to(self, length: int) -> "Method":
        if length <= _LONGEST_RANKED:
            return self._replace(lanes=_lanes_for(length))
        return self._replace(counter_bits=16 if length < _LONG_ROW else 32 if length < 1 << 32 else 64)


def _lanes_for(length: int) -> int:
    return max(1 << (length - 1).bit_length(), 8)


class _Rows(Code):
    def __init__(self, name: str, method: Method) -> None:
        super().__init__(name, 5)
        self.method, self.code_type, self.bits = method, ir.IntType(8 * method.itemsize), 8 * method.itemsize
        _, strides, self.length, _, self.context = self.arguments
        data = View(View(self.context, Context).data, Data)
        self.keys, self.k, dense = data.keys, data.k, (method.itemsize, method.itemsize, 8)
        self.steps: list[WordLike] = [dense[at] if method.is_dense else strides[at] for at in range(3)]

    @contextmanager
    def each_row(self, scratch_size: WordLike = 0) -> Iterator[None]:
        pointers, strides, _, rows, _ = self.arguments
        places = [(pointers[at], strides[3 + at]) for at in range(3)]
        with self.memory(self.variable(scratch_size), _SCRATCH_ON_STACK) as self.scratch:
            self.leave_if(self.scratch.equal(0), Failure.MEMORY)
            with self.range(0, rows) as y:
                self.codes, self.values, self.indices = (start + y * step for start, step in places)
                yield
        self.leave(0)

    def read(self, type: Value, array: Word, index: WordLike) -> Word:
        return self.word(array.load(type, index * (type.width // 8)))

    def write(self, type: Value, array: Word, index: WordLike, value: Word) -> None:
        array.store(self.builder.trunc(value.value, type), index * (type.width // 8))

    def code_at(self, index: Word) -> Word:
        return self.word(self.codes.load(self.code_type, index * self.steps[0]))

    def key_of(self, code: Word) -> Word:
        return self.read(self.code_type, self.keys, code) if self.method.has_table else code ^ self.keys

    def put(self, place: Word, index: Word, code: Word | None) -> None:
        self.indices.store(index.value, place * self.steps[2])
        if code is not None:
            self.values.store(self.builder.trunc(code.value, self.code_type), place * self.steps[1])


class _Sort(_Rows):
    def __init__(self, method: Method) -> None:
        super().__init__("sort", method)
        item_size = (4 if method.counter_bits == 16 else 8) * (method.itemsize == 2 and method.counter_bits > 0)
        with self.each_row(self.length * item_size):
            self.count() if method.counter_bits else self.rank(method.lanes)

    def rank(self, lanes: int) -> None:
        """An element's place is the number of smaller ones, once indices have made all keys distinct."""
        builder, element = self.builder, ir.IntType(2 * self.bits)
        vector = ir.VectorType(element, lanes)
        items, ranks, places = self.buffer(4 * lanes), self.slot(vector), self.buffer(4 * lanes)
        with self.range(0, self.length) as at:
            self.write(element, items, at, self.key_of(self.code_at(at)) << 5 | at)
        everything = items.load(vector)
        builder.store(filled(vector, 0), ranks)
        with self.range(0, self.length) as at:
            one = splat(builder, items.load(element, at * (element.width // 8)), lanes)
            builder.store(
                builder.sub(builder.load(ranks), builder.sext(builder.icmp_signed(">", everything, one), vector)), ranks
            )
        places.store(builder.load(ranks))
        with self.range(0, self.length) as at:
            self.put(self.read(element, places, at), at, self.code_at(at))

    def count(self) -> None:
        """A counting sort by each byte of the key, the low one first."""
        method = self.method
        self.counter = ir.IntType(method.counter_bits)
        starts = self.bucket_starts()
        if method.itemsize == 2:
            item = ir.IntType(32 if method.counter_bits == 16 else 64)
            with self.range(0, self.length) as at:
                code = self.code_at(at)
                place = self.claim(starts[0], self.key_of(code) & 255, self.scratch, item.width // 8)
                self.write(item, self.scratch, place, at << 16 | code)
            with self.range(0, self.length) as at:
                packed = self.read(item, self.scratch, at)
                place = self.claim(starts[1], self.key_of(packed & 0xFFFF) >> 8, self.indices, self.steps[2])
                self.put(place, packed >> 16, packed)
            return
        fills = method.counter_bits > 16 and method.is_dense and not method.has_table
        with self.range(0, self.length) as at:
            code = self.code_at(at)
            self.put(self.claim(starts[0], self.key_of(code), self.indices, self.steps[2]), at, None if fills else code)
        if fills:
            start = self.variable(0)
            with self.range(0, _DIGITS) as key:
                stop, code = (
                    self.read(self.counter, starts[0], key),
                    self.builder.trunc((key ^ self.keys).value, BYTE),
                )
                run = self.values.pointer(start), code, (stop - start).value, ir.IntType(1)(0)
                self.intrinsic("memset.p0.i64", ir.VoidType(), *run)
                start.set(stop)

    def claim(self, starts: Word, digit: Word, target: Word, step: WordLike) -> Word:
        place = self.read(self.counter, starts, digit)
        self.write(self.counter, starts, digit, place + 1)
        if self.method.counter_bits > 16:  # The CPU follows far fewer streams than there are buckets.
            target.prefetch(place * step + 64, 1, writes=True)
        return place

    def bucket_starts(self) -> list[Word]:
        """For each byte of the key, where each of its values starts in the sorted row."""
        builder, counter = self.builder, self.counter
        # Separate histograms keep a run of equal codes from waiting for one counter.
        copies = _HISTOGRAMS if counter.width > 16 else 1
        size, lanes = _DIGITS * counter.width // 8, 512 // counter.width
        vector, tables = (
            ir.VectorType(counter, lanes),
            [self.buffer(copies * size) for _ in range(self.method.itemsize)],
        )
        for table in tables:
            with self.range(0, copies * size, 64) as offset:
                table.store(filled(vector, 0), offset)

        def tally(at: Word, copy: int) -> None:
            key = self.key_of(self.code_at(at))
            for byte, table in enumerate(tables):
                digit = (key >> 8 * byte & 255) + copy * _DIGITS
                self.write(counter, table, digit, self.read(counter, table, digit) + 1)

        with self.range(0, self.length & -_HISTOGRAMS, _HISTOGRAMS) as at:
            for step in range(_HISTOGRAMS):
                tally(at + step, step % copies)
        with self.range(self.length & -_HISTOGRAMS, self.length) as at:
            tally(at, 0)
        zeros, carry = filled(vector, 0), self.slot(vector)
        for table in tables:
            builder.store(zeros, carry)
            with self.range(0, size, 64) as offset:
                counts = table.load(vector, offset)
                for copy in range(1, copies):
                    counts = builder.add(counts, table.load(vector, offset + copy * size))
                sums = counts
                for shift in (1 << bit for bit in range(lanes.bit_length() - 1)):
                    sums = builder.add(sums, shuffle(builder, zeros, sums, range(lanes - shift, 2 * lanes - shift)))
                table.store(builder.add(builder.load(carry), builder.sub(sums, counts)), offset)
                builder.store(
                    builder.add(builder.load(carry), shuffle(builder, sums, None, [lanes - 1] * lanes)), carry
                )
        return tables


def _extraction(method: Method) -> Code:
    """Takes the least of all keys `k` times. Subtracting one more than it wraps it around to the top."""
    code, lanes = _Rows("extract", method), method.lanes
    builder, element = code.builder, ir.IntType(2 * code.bits)
    vector = ir.VectorType(element, lanes)
    items, left = code.buffer(4 * lanes), code.slot(vector)
    items.store(filled(vector, -1))
    with code.each_row():
        whole = code.length & -_BUILT_AT_ONCE if method.is_dense and not method.has_table else 0
        if lanes >= _BUILT_AT_ONCE and not isinstance(whole, int):
            piece = ir.VectorType(element, _BUILT_AT_ONCE)
            flips = splat(builder, builder.trunc((code.keys << 8).value, element), _BUILT_AT_ONCE)
            with code.range(0, whole, _BUILT_AT_ONCE) as at:
                codes = builder.zext(
                    code.codes.load(ir.VectorType(code.code_type, _BUILT_AT_ONCE), at * method.itemsize), piece
                )
                places = builder.or_(
                    splat(builder, builder.trunc(at.value, element), _BUILT_AT_ONCE), piece(list(range(_BUILT_AT_ONCE)))
                )
                items.store(
                    builder.or_(builder.xor(builder.shl(codes, filled(piece, 8)), flips), places),
                    at * (element.width // 8),
                )
        with code.range(whole, code.length) as at:
            code.write(element, items, at, code.key_of(code.code_at(at)) << 8 | at)
        builder.store(items.load(vector), left)
        taken = code.variable(0)
        with code.range(0, code.k) as place:
            least = code.word(code.intrinsic(f"vector.reduce.umin.{suffix(vector)}", element, builder.load(left))) + 1
            builder.store(
                builder.sub(builder.load(left), splat(builder, builder.trunc(least.value, element), lanes)), left
            )
            taken.set(taken + least)
            code.put(place, taken - 1 & 255, code.code_at(taken - 1 & 255))
    return code


def _capacity(k: int) -> int:
    return max(3 * k, 64)


def _selection(method: Method) -> Code:
    """Collects the elements that beat the k-th best so far, and sorts them out when they fill up."""
    sort, code = compiled(_Sort, method._replace(is_dense=True)), _Rows("select", method)
    element, length, k = code.code_type, code.length, code.k
    capacity, pointers, still = (3 * k).max(_capacity(0)).min(length), code.buffer(24), code.buffer(64)
    still.store(filled(ir.VectorType(ir.IntType(64), 8), 0))
    room = capacity + _SCANNED
    with code.each_row(20 * room):
        origins, order, codes, best = (code.scratch + room * offset for offset in (0, 8, 16, 18))
        pointers[0], pointers[1], pointers[2] = codes, best, order
        x, held, limit = code.variable(0), code.variable(0), code.variable(0)

        def collect(at: Word) -> None:
            code.write(element, codes, held, code.code_at(at))
            origins[held] = at
            held.set(held + 1)

        with code.range(0, capacity) as at:
            collect(at)
        x.set(capacity)
        is_done = code.variable(0)
        with code.repeat(lambda: is_done.equal(0)):
            failure = code.call(sort, pointers, still, held, 1, code.context)
            code.leave_if(failure, failure)
            with code.range(0, k) as at:
                order[at] = origins[order[at]]
            with code.range(0, k) as at:
                origins[at] = order[at]
                code.write(element, codes, at, code.read(element, best, at))
            held.set(k)
            limit.set(code.key_of(code.read(element, codes, k - 1)))
            if method.is_dense and not method.has_table:
                _collect_by_vectors(code, x, lambda: held < capacity, limit, collect)
            with code.repeat(lambda: (x < length) & (held < capacity)):
                with code.when(code.key_of(code.code_at(x)) < limit):
                    collect(x.get())
                x.set(x + 1)
            is_done.set((x >= length) & held.equal(k))
        with code.range(0, k) as at:
            code.put(at, origins[at], code.read(element, codes, at))
    return code


def _collect_by_vectors(
    code: _Rows, x: Value, has_room: Callable[[], Word], limit: Word, collect: Callable[[Word], None]
) -> None:
    builder = code.builder
    flips, limits = (splat(builder, builder.trunc(word.value, code.code_type), _SCANNED) for word in (code.keys, limit))
    with code.repeat(lambda: (x + _SCANNED <= code.length) & has_room()):
        keys = builder.xor(code.codes.load(flips.type, x * code.method.itemsize), flips)
        better = code.variable(
            Word(code, builder.bitcast(builder.icmp_unsigned("<", keys, limits), ir.IntType(_SCANNED)))
        )
        with code.repeat(lambda: better):
            collect(x + better.trailing_zeros())
            better.set(better & better - 1)
        x.set(x + _SCANNED)


Block = tuple[Callable[[Method], Code], Method]


@compiled_once
def compiled(build: Callable[[Method], Code], method: Method) -> int:
    return build(method).compile()


def best_block(method: Method, k: int | None, least: int, most: int) -> Block:
    """For rows of `least` to `most` elements, of which all are wanted or the first `k`."""
    if k is None or k == most:
        return _Sort, method.for_rows_up_to(most)
    if most <= _LONGEST_EXTRACTED and k <= 4 + least // 8:
        return _extraction, method._replace(lanes=_lanes_for(most))
    return _selection, method.for_rows_up_to(min(most, _capacity(k) + _SCANNED))
