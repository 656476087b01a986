"""The loops that sort whole rows: short ones by comparing every pair, and others by counting each byte of the keys."""

from collections.abc import Callable
from typing import TypeAlias

from llvmlite import ir

from fastk.jit.codegen.code import BYTE, WORD, Code, Word, WordLike
from fastk.jit.codegen.shuffles import filled, shuffle
from fastk.jit.loops.sorting.rows import Method, Rows

_DIGITS, _COUNTED_AT_ONCE = 256, 4

#: Gives the key and the index in the row of the element that now stands at a place.
_Reader: TypeAlias = Callable[[Word], tuple[Word, Word]]


def whole_sort(method: Method) -> Code:
    return _RadixSort(method) if method.counter_bits else _ranking(method)


def _ranking(method: Method) -> Code:
    """An element's rank is the number of smaller ones. Those of one rank take the places from there on, in turn.

    Narrow keys have room for the index below them, which makes all ranks differ.
    """
    code, lanes, has_room = Rows("rank", method), method.lanes, method.key_size <= 2
    builder, item = code.builder, ir.IntType(code.key_type.width << has_room)
    vector, next_places = ir.VectorType(item, lanes), code.buffer(lanes)
    items, ranks, smaller = (
        code.buffer(lanes * item.width // 8),
        code.buffer(lanes * item.width // 8),
        code.slot(vector),
    )
    with code.each_row():
        with code.range(0, code.length) as at:
            code.write(item, items, at, code.key_at(at) * lanes | at if has_room else code.key_at(at))
        all_items = items.load(vector)
        builder.store(filled(vector, 0), smaller)
        with code.range(0, code.length) as at:
            one = code.spread(code.read(item, items, at), vector)
            is_above = (builder.icmp_signed if has_room else builder.icmp_unsigned)(">", all_items, one)
            builder.store(builder.sub(builder.load(smaller), builder.sext(is_above, vector)), smaller)
        ranks.store(builder.load(smaller))
        next_places.store(ir.VectorType(BYTE, lanes)(list(range(lanes))))
        with code.range(0, code.length) as at:
            rank = code.read(item, ranks, at)
            code.put(rank if has_room else code.claim(BYTE, next_places, rank), at, code.element_at(at))
    return code


class _RadixSort(Rows):
    """A counting sort by each byte of the key, the lowest first. In between, an item holds a key and its index."""

    def __init__(self, method: Method) -> None:
        super().__init__("sort", method)
        bits = self.key_type.width + method.counter_bits
        self.item = ir.IntType(bits if bits > 64 else 1 << (bits - 1).bit_length())
        self.counter, self.is_long = ir.IntType(method.counter_bits), method.counter_bits > 16
        #: Narrow keys are cheap to compute again. Wide ones, which may come from a user's function, are kept.
        self.keeps_keys = method.key_size > 2
        # Separate histograms keep a run of equal keys from waiting for one counter. Wide keys have enough anyway.
        self.copies = _COUNTED_AT_ONCE if self.is_long and not self.keeps_keys else 1
        self.histogram_size = _DIGITS * method.counter_bits // 8
        self.table_size = self.copies * self.histogram_size
        self.tables = self.buffer(method.key_size * self.table_size)
        buffer_size = self.length * (self.item.width // 8)
        with self.each_row(buffer_size * min(method.key_size - 1, 2)):
            with self.range(0, method.key_size * self.table_size, 64) as offset:
                self.tables.store(filled(ir.VectorType(WORD, 8), 0), offset)
            self.finish(self.wide_keys(buffer_size) if self.keeps_keys else self.narrow_keys())

    def narrow_keys(self) -> _Reader:
        """Sort by all but the highest byte."""
        with self.range(0, self.length & -_COUNTED_AT_ONCE, _COUNTED_AT_ONCE) as at:
            for step in range(_COUNTED_AT_ONCE):
                self.count(self.key_at(at + step), step % self.copies)
        with self.range(self.length & -_COUNTED_AT_ONCE, self.length) as at:
            self.count(self.key_at(at), 0)
        self.sum_counts()
        if self.method.key_size == 1:
            return self.from_row
        self.distribute(self.from_row, 0, self.scratch)
        return self.from_items(self.scratch)

    def wide_keys(self, buffer_size: Word) -> _Reader:
        """Sort by all but the highest byte, skipping those that are the same in all keys."""
        current, other = self.variable(self.scratch), self.variable(self.scratch + buffer_size)
        in_any, in_all = self.variable(0), self.variable(-1)
        with self.range(0, self.length) as at:
            self.count(key := self.key_at(at), 0)
            self.store_item(self.scratch, at, key, at)
            in_any.set(in_any | key)
            in_all.set(in_all & key)
        self.sum_counts()
        with self.range(0, self.method.key_size - 1) as byte, self.when((in_any ^ in_all) >> 8 * byte & 255):
            source, target = current.get(), other.get()
            self.distribute(self.from_items(source), byte, target)
            current.set(target)
            other.set(source)
        return self.from_items(current.get())

    def count(self, key: Word, copy: int) -> None:
        for byte in range(self.method.key_size):
            self.claim(self.counter, self.table(byte) + copy * self.histogram_size, key >> 8 * byte & 255)

    def sum_counts(self) -> None:
        """Replace each count by the sum of those before it, which is where its bucket starts."""
        builder, lanes = self.builder, 512 // self.counter.width
        vector = ir.VectorType(self.counter, lanes)
        zeros, before = filled(vector, 0), self.slot(vector)
        with self.range(0, self.method.key_size) as byte:
            builder.store(zeros, before)
            with self.range(0, self.histogram_size, 64) as offset:
                counts = self.table(byte).load(vector, offset)
                for copy in range(1, self.copies):
                    counts = builder.add(counts, self.table(byte).load(vector, offset + copy * self.histogram_size))
                sums = counts
                for shift in (1 << bit for bit in range(lanes.bit_length() - 1)):
                    sums = builder.add(sums, shuffle(builder, zeros, sums, range(lanes - shift, 2 * lanes - shift)))
                self.table(byte).store(builder.add(builder.load(before), builder.sub(sums, counts)), offset)
                total = shuffle(builder, sums, None, [lanes - 1] * lanes)
                builder.store(builder.add(builder.load(before), total), before)

    def table(self, byte: WordLike) -> Word:
        return self.tables + byte * self.table_size

    def next_place(self, key: Word, byte: WordLike, target: Word, step: WordLike) -> Word:
        place = self.claim(self.counter, self.table(byte), key >> 8 * byte & 255)
        if self.is_long:  # The CPU follows far fewer streams than there are buckets.
            target.prefetch(place * step + 64, 1, writes=True)
        return place

    def from_row(self, at: Word) -> tuple[Word, Word]:
        return self.key_at(at), at

    def from_items(self, items: Word) -> _Reader:
        def read(at: Word) -> tuple[Word, Word]:
            item, builder = items.load(self.item, at * (self.item.width // 8)), self.builder
            index = builder.trunc(builder.lshr(item, self.item(self.key_type.width)), self.counter)
            return self.word(builder.trunc(item, self.key_type)), self.word(index)

        return read

    def store_item(self, items: Word, place: Word, key: Word, index: Word) -> None:
        builder = self.builder
        low = builder.zext(builder.trunc(key.value, self.key_type), self.item)
        high = builder.zext(builder.trunc(index.value, self.counter), self.item)
        item = builder.or_(low, builder.shl(high, self.item(self.key_type.width)))
        items.store(item, place * (self.item.width // 8))

    def distribute(self, read: _Reader, byte: WordLike, items: Word) -> None:
        with self.range(0, self.length) as at:
            key, index = read(at)
            self.store_item(items, self.next_place(key, byte, items, self.item.width // 8), key, index)

    def finish(self, read: _Reader) -> None:
        """Sort by the highest byte, into the results."""
        method = self.method
        fills = method.key_size == 1 and self.is_long and method.is_dense and method.only_flips_bits
        with self.range(0, self.length) as at:
            key, index = read(at)
            element = None if fills else self.key_of(key) if method.only_flips_bits else self.element_at(index)
            self.put(self.next_place(key, method.key_size - 1, self.indices, self.steps[2]), index, element)
        if fills:
            self.fill_buckets()

    def fill_buckets(self) -> None:
        """Each bucket of one-byte keys is a run of one element, and its counter now stands at the run's end."""
        start = self.variable(0)
        with self.range(0, _DIGITS) as key:
            stop, element = self.read(self.counter, self.tables, key), self.builder.trunc(self.key_of(key).value, BYTE)
            run = self.values.pointer(start), element, (stop - start).value, ir.IntType(1)(0)
            self.intrinsic("memset.p0.i64", ir.VoidType(), *run)
            start.set(stop)
