"""Finding the layout of two loops. Their key holds all that it may depend on, and Python chooses one for a new key."""

from fastk.core.thresholds import FITTED
from fastk.jit.codegen.code import Code, View, Word, WordLike, routine
from fastk.jit.native.call_records import Call, Failure
from fastk.jit.native.layout_records import FAR, NO_LIMIT, Geometry, Layout, PointerKey
from fastk.jit.native.plan_records import LAYOUT_BUCKETS, Loops


@routine
def call_python(code: Code, address: Word, function: Word, data: Word, size: Word) -> Word:
    """The positive int that `function(the bytes at data)` returns, or 0 with the exception kept in the call."""
    call, lock, result = View(address, Call), code.api("PyGILState_Ensure"), code.variable(0)
    call.has_waited = 1
    argument = code.api("PyBytes_FromStringAndSize", data, size)
    with code.when(argument):
        returned = code.api("PyObject_CallOneArg", function, argument)
        with code.when(returned):
            result.set(code.api("PyLong_AsLongLong", returned))
        code.api("Py_DecRef", returned)
        code.api("Py_DecRef", argument)
    with code.when(result.equal(0)):
        with code.when(call.error_type.equal(0)):
            code.api("PyErr_Fetch", *[call.field_address(name) for name in ("error_type", "error", "traceback")])
        code.api("PyErr_Clear")
        call.failure = Failure.PYTHON
    code.api("PyGILState_Release", lock)
    return result


#: The `Geometry`, and the least and the most columns, come before the pointers.
_LEADING_WORDS = 3
_LONGEST_ROW_WITH_GAPS = 16 << 10


def as_bytes(record: type[Geometry | PointerKey], **fields: Word) -> Word:
    """A word with a byte for each of these fields."""
    first, *others = [(value & 255) << 8 * record._fields.index(name) for name, value in fields.items()]
    return sum(others, first)


def _in_elements(stride: Word, size: Word, limit: WordLike) -> Word:
    """`FAR` if the stride is no whole number of elements, or more than `limit` of them."""
    code = stride.code
    steps = code.variable(stride.equal(size))
    with code.when(stride.not_equal(size) & stride.not_equal(0)):  # Most need no division.
        steps.set(FAR)
        with code.when(abs(stride) <= size * limit):
            steps.set((stride % size).select(FAR, stride // size))
    return steps.get()


class LayoutKey:
    """`strides` are those that a loop takes. `shape` has its columns and rows, and how often it is repeated."""

    def __init__(self, call: View, pass_: View, strides: Word, shape: tuple[Word, Word, Word], is_along: Word) -> None:
        self.code, self.call, self.pass_, (columns, rows, repeats) = strides.code, call, pass_, shape
        code, count, (few, many, most) = self.code, pass_.pointers.count, FITTED.row_classes
        self.length = _LEADING_WORDS + count
        self.words = words = code.words(self.length)
        row_class = (repeats * rows >= few) + (rows >= many) + (rows >= most)

        # The length of rows matters only where they are many and short. Even then, most share a power of two's class.
        matters = row_class.not_equal(0) & (columns <= FITTED.longest_repeated_row) | pass_.loops.equal(Loops.ALONG)
        power = code.variable(1) << columns.bit_length() - 1
        is_exact = (columns <= FITTED.longest_flat_row) | (columns <= FITTED.longest_spread_row) & (rows >= most)
        is_exact |= power.equal(columns)
        words[1] = matters.select(is_exact.select(columns, power + 1), 1)
        words[2] = matters.select(is_exact.select(columns, 2 * power - 1), NO_LIMIT)

        # Shuffles can join rows of a known length if they are at most about a row apart.
        longest_row_step = (matters & is_exact & (rows >= many)).select((2 * columns).max(4).min(FAR - 1), 1)
        digest, has_far = code.variable(words[2]), code.variable(0)
        with code.range(0, count) as at:
            x, y, size = strides[at], strides[count + at], pass_.pointers[at].itemsize
            near_x, row_bytes = _in_elements(x, size, FITTED.longest_near_step), abs(x) * columns
            has_gaps = (10 * row_bytes < 7 * abs(y)) & (row_bytes < _LONGEST_ROW_WITH_GAPS)
            words[_LEADING_WORDS + at] = word = as_bytes(
                PointerKey,
                x=near_x,
                y=_in_elements(y, size, longest_row_step),
                runs_on=matters & y.equal(x * columns),
                has_gaps=has_gaps
                & (call.flags & pass_.flags & 255).not_equal(0),  # They matter only beyond the nearest caches.
            )
            digest.set(digest * 31 + word)
            has_far.set(has_far | near_x.equal(FAR))
        words[0] = (call.flags & pass_.flags) + as_bytes(
            Geometry,
            is_along=is_along,
            row_class=row_class,
            has_whole_vectors=matters & (columns & pass_.lane_count - 1).equal(0),
            size_class=has_far * (columns * rows >> 16).bit_length().min(5),
        )
        self.digest = (digest + words[0]) * 0x2545F4914F6CDD1D

    def layout(self) -> View:
        """The routine leaves here if Python fails, and in a rehearsal, which always asks Python."""
        code, call, length = self.code, self.call, self.length
        bucket = self.pass_.layouts + 8 * (self.digest >> 32 & LAYOUT_BUCKETS - 1)
        found, candidate = code.variable(0), code.variable(call.is_rehearsal.select(0, bucket[0]))
        with code.repeat(lambda: candidate.not_equal(0) & found.equal(0)):
            known, differs = View(candidate, Layout), code.variable(0)
            with code.range(0, length) as at:
                differs.set(differs | known.key[at] ^ self.words[at])
            found.set(differs.select(0, candidate))
            candidate.set(known.next)
        with code.when(found.equal(0)):
            request = code.words(2 + length)
            request[0], request[1] = bucket, call.is_rehearsal
            code.copy(request + 16, self.words, 8 * length)
            found.set(code.call(call_python(), call.address, self.pass_.choose_layout, request, 8 * (2 + length)))
            code.leave_if(found.equal(0) | call.is_rehearsal, 0)
        return View(found, Layout)
