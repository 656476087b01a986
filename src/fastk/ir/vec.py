"""`Vec`: the vocabulary in which arithmetic is written.

A `Vec` is a node of an expression over any number of lanes. Building one is plain Python and
compiles nothing. Every result has the same bits on every target.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, TypeAlias

import numpy.typing as npt

from fastk.core.scalars import Variable
from fastk.ir.access import Access, Counter, Field
from fastk.ir.lane import BOOL, F32, F64, I32, I64, INDEX, U16, Lane

_serials = itertools.count()

VecLike: TypeAlias = "Vec | float"


class ScalarFunction(Protocol):
    """Compiled code `uint64 f(uint64 *arguments, int64 *failed)` that works on one element's bits."""

    @property
    def address(self) -> int: ...

    def raise_failure(self) -> NoReturn:
        """Raise the exception that made the function set `*failed`."""


@dataclass(frozen=True)
class GivenTable:
    """A table of `length` entries, whose address is the value that a call has at `position`."""

    position: int
    length: int
    #: Whether `position` counts the sources instead, and the table has the listed values of that packed source.
    is_of_source: bool = False

    def __len__(self) -> int:
        return self.length


class Vec:
    """Lanes of one type. Operands of a binary operation share their lane.

    A Python number in an expression is a constant, which selects code. A `parameter` is fixed for a plan, and a
    `variable` comes with each call; neither selects code. Work on those alone is done outside the loop.
    Integers wrap, and floats are IEEE with no contraction.
    """

    __slots__ = ("args", "attribute", "lane", "op", "serial")

    def __init__(self, op: str, lane: Lane, args: tuple[Vec, ...] = (), attribute: Any = None) -> None:
        self.op, self.lane, self.args, self.attribute = op, lane, args, attribute
        self.serial = next(_serials)

    @staticmethod
    def load(operand: object, lane: Lane) -> Vec:
        """The elements of an `Access`, or of whatever planning has put in its place."""
        return Vec("load", lane, (), operand)

    @staticmethod
    def index(axes: tuple[int, ...]) -> Vec:
        """Each element's index in C order over `axes`, which count from the end."""
        return Vec.load(Access.along(Counter.POSITION, axes), INDEX).view(I64)

    @staticmethod
    def count(axes: tuple[int, ...]) -> Vec:
        """The number of elements along `axes`."""
        return Vec.load(Access.along(Counter.SIZE, axes), INDEX).view(I64)

    @staticmethod
    def constant(value: float, lane: Lane) -> Vec:
        return Vec("constant", lane, (), lane.pack(value))

    @staticmethod
    def parameter(value: float, lane: Lane) -> Vec:
        return Vec("parameter", lane, (), lane.pack(value))

    @staticmethod
    def variable(position: int, field: str = "value") -> Vec:
        return Vec("variable", F64, (), Field(position, field))

    @staticmethod
    def integer(number: Variable) -> Vec:
        """A whole number that comes with each call, as an int64."""
        if number.is_long:
            return Vec.variable(number.position, "second").view(I64)
        return Vec.variable(number.position).to(I64)

    def _like(self, other: VecLike) -> Vec:
        if not isinstance(other, Vec):
            return Vec.constant(other, self.lane)
        assert other.lane == self.lane, f"{self.lane} with {other.lane}"
        return other

    def _apply(self, op: str, *others: VecLike) -> Vec:
        if len(others) == 1:
            return Vec(op, self.lane, (self, self._like(others[0])))
        return Vec(op, self.lane, (self, *map(self._like, others)))

    def _compare(self, relation: str, other: VecLike) -> Vec:
        return Vec("compare", BOOL, (self, self._like(other)), relation)

    def __bool__(self) -> NoReturn:
        raise TypeError("a Vec has many lanes; use select")

    def __add__(self, other: VecLike) -> Vec:
        return self._apply("add", other)

    def __sub__(self, other: VecLike) -> Vec:
        return self._apply("sub", other)

    def __rsub__(self, other: float) -> Vec:
        return self._like(other) - self

    def __mul__(self, other: VecLike) -> Vec:
        return self._apply("mul", other)

    def __truediv__(self, other: VecLike) -> Vec:
        """Float division, or integer division toward zero by a positive divisor.

        Idle lanes are computed too, so an integer divisor must be positive whatever the inputs are.
        """
        return self._apply("div", other)

    def __rtruediv__(self, other: float) -> Vec:
        return self._like(other) / self

    def __and__(self, other: VecLike) -> Vec:
        return self._apply("and", other)

    def __or__(self, other: VecLike) -> Vec:
        return self._apply("or", other)

    def __xor__(self, other: VecLike) -> Vec:
        return self._apply("xor", other)

    __radd__, __rmul__, __rand__ = __add__, __mul__, __and__

    def __lshift__(self, count: VecLike) -> Vec:
        """A count outside the lane's width leaves that lane undefined, here and in `>>`."""
        return self._apply("shift_left", count)

    def __rshift__(self, count: VecLike) -> Vec:
        return self._apply("shift_right", count)

    def __invert__(self) -> Vec:
        return self ^ -1

    def __neg__(self) -> Vec:
        return self._apply("negate")

    def __abs__(self) -> Vec:
        """The most negative integer stays as it is, which is right when viewed as unsigned."""
        return self._apply("abs") if self.lane.signed else self

    def __lt__(self, other: VecLike) -> Vec:
        return self._compare("<", other)

    def __le__(self, other: VecLike) -> Vec:
        return self._compare("<=", other)

    def __gt__(self, other: VecLike) -> Vec:
        return self._compare(">", other)

    def __ge__(self, other: VecLike) -> Vec:
        return self._compare(">=", other)

    def equal(self, other: VecLike) -> Vec:
        return self._compare("==", other)

    def not_equal(self, other: VecLike) -> Vec:
        """The only comparison that is true of NaN."""
        return self._compare("!=", other)

    def is_nan(self) -> Vec:
        return self.not_equal(self)

    def select(self, if_true: VecLike, if_false: VecLike) -> Vec:
        """Choose by this mask. At least one choice is a `Vec`."""
        model = if_true if isinstance(if_true, Vec) else if_false
        assert self.lane == BOOL and isinstance(model, Vec)
        return Vec("select", model.lane, (self, model._like(if_true), model._like(if_false)))

    def min(self, other: VecLike) -> Vec:
        """`self if self < other else other`, so a NaN on either side gives `other`."""
        return self._apply("min", other)

    def max(self, other: VecLike) -> Vec:
        """`self if self > other else other`."""
        return self._apply("max", other)

    def minimum(self, other: VecLike) -> Vec:
        """IEEE 754's minimum of floats: NaN propagates, and -0 is below +0."""
        return self._apply("minimum", other)

    def maximum(self, other: VecLike) -> Vec:
        return self._apply("maximum", other)

    def add_saturated(self, other: VecLike) -> Vec:
        return self._apply("add_saturated", other)

    def sub_saturated(self, other: VecLike) -> Vec:
        return self._apply("sub_saturated", other)

    def mul_high(self, other: VecLike) -> Vec:
        """The upper half of the double-width product."""
        return self._apply("mul_high", other)

    def mul_wide(self, other: VecLike) -> Vec:
        return Vec("mul_wide", Lane(self.lane.kind, 2 * self.lane.bits), (self, self._like(other)))

    def add_products(self, other: Vec, weights: Vec) -> Vec:
        """Signed 16-bit lanes: these times the low halves of 32-bit `weights`, plus `other` times the high ones."""
        return Vec("add_products", I32, (self, self._like(other), weights))

    @staticmethod
    def byte_products(unsigned: Sequence[Vec], signed: Sequence[Vec], largest: int) -> Vec:
        """The sum of the products of all four bytes in pairs of 32-bit lanes. No unsigned byte exceeds `largest`."""
        return Vec("byte_products", I32, (*unsigned, *signed), largest)

    def average(self, other: VecLike) -> Vec:
        """The mean of unsigned integers, rounded up."""
        return self._apply("average", other)

    def mul_fractions(self, other: VecLike) -> Vec:
        """The Q15 or Q31 product, with ties rounded up. One of the two is not the most negative number."""
        return self._apply("mul_fractions", other)

    def join(self, high: VecLike) -> Vec:
        """Unsigned lanes of twice the width, with these as their low halves."""
        return Vec("join", Lane("u", 2 * self.lane.bits), (self, self._like(high)))

    def high_half(self) -> Vec:
        return Vec("high_half", Lane(self.lane.kind, self.lane.bits // 2), (self,))

    def bounded(self, limit: VecLike) -> Vec:
        """Floats within `[-limit, limit]`, with 0 for NaN."""
        return self._apply("bounded", limit)

    def quotient(self, divisor: Vec) -> Vec:
        """`self / divisor` wherever both and the result are far from overflow and underflow.

        It is faster when the divisor does not vary. A tiny result stays tiny, and a huge one may be NaN.
        """
        return self._apply("quotient", divisor, 1 / divisor)

    def mantissa(self) -> Vec:
        """The `m` in [0.75, 1.5) for which this float is `m * 2**e`: 1 for zero and infinity, NaN below zero."""
        return self._apply("mantissa")

    def exponent(self, mantissa: Vec) -> Vec:
        """The `e` of `mantissa`, as a float: -inf for zero, inf for infinity."""
        return self._apply("exponent", mantissa)

    def leading_zeros(self) -> Vec:
        return self._apply("leading_zeros")

    def count_ones(self) -> Vec:
        return self._apply("count_ones")

    def sqrt(self) -> Vec:
        return self._apply("sqrt")

    def fma(self, factor: VecLike, addend: VecLike) -> Vec:
        """`self * factor + addend`, rounded once. A library call for each lane on CPUs without FMA."""
        return self._apply("fma", factor, addend)

    def ldexp(self, exponent: Vec) -> Vec:
        """`self * 2**exponent`, rounded once, for `self` in [1/2, 2].

        `exponent` is a whole float, within twice the lane's range of exponents.
        """
        return self._apply("ldexp", exponent)

    def rint(self) -> Vec:
        """The nearest whole float, ties to even."""
        return self._apply("roundeven")

    def floor(self) -> Vec:
        return self._apply("floor")

    def trunc(self) -> Vec:
        return self._apply("trunc")

    def copysign(self, sign: VecLike) -> Vec:
        return self._apply("copysign", sign)

    def to(self, lane: Lane) -> Vec:
        """C's conversion. A float outside an integer lane's range leaves that lane undefined."""
        return self if lane == self.lane else Vec("convert", lane, (self,))

    def round_to(self, lane: Lane) -> Vec:
        """`rint().to(lane)`, in one instruction where there is one."""
        return Vec("round_to", lane, (self,))

    def saturate_to(self, lane: Lane) -> Vec:
        """The nearest integer that `lane` holds."""
        return self if lane == self.lane else Vec("saturate_to", lane, (self,))

    def view(self, lane: Lane) -> Vec:
        """The same bits in another lane of the same width."""
        assert lane.bits == self.lane.bits
        return self if lane == self.lane else Vec("view", lane, (self,))

    def from_half(self) -> Vec:
        """The float32 value of float16 bits."""
        assert self.lane == U16
        return Vec("from_half", F32, (self,))

    def to_half(self) -> Vec:
        """The bits of the float16 nearest to a float32."""
        assert self.lane == F32
        return Vec("to_half", U16, (self,))

    def real(self) -> Vec:
        """Complex lanes have `+`, `-`, `*` and `/` part by part, `select`, `view` and `to` as well."""
        return Vec("part", Lane("f", self.lane.bits // 2), (self,), 0)

    def imag(self) -> Vec:
        return Vec("part", Lane("f", self.lane.bits // 2), (self,), 1)

    def with_imag(self, imag: VecLike) -> Vec:
        return Vec("complex", Lane("c", 2 * self.lane.bits), (self, self._like(imag)))

    def shuffle_parts(self, real: int, imag: int, other: Vec | None = None) -> Vec:
        """Complex lanes from parts 0 and 1 of this one and 2 and 3 of `other`, without splitting them."""
        return Vec("shuffle_parts", self.lane, (self, self if other is None else other), (real, imag))

    def member(self, place: int) -> Vec:
        """One member of each loaded group."""
        return Vec("member", self.lane._replace(members=1), (self,), place)

    def group(self, *others: Vec) -> Vec:
        """These lanes and `others` side by side, to be stored together."""
        return Vec("group", self.lane._replace(members=1 + len(others)), (self, *map(self._like, others)))

    def general(self) -> Vec:
        """These lanes, with a note that arithmetic for known numbers and scales would be faster."""
        return Vec("general", self.lane, (self,))

    def within(self, position: int, low: float, high: float, *, of_size: bool = False) -> Vec:
        """These lanes, with a note that they hold only for such a number at `position`. `of_size` bounds its size."""
        return Vec("within", self.lane, (self,), (position, low, high, of_size))

    def product_within(self, factors: tuple[tuple[int, int], ...], low: float, high: float) -> Vec:
        """Like `within`, for the product of the positive values at some positions, each to the power 1 or -1."""
        return Vec("product_within", self.lane, (self,), (factors, low, high))

    def in_multiples(self, axis: int, count: int) -> Vec:
        """These lanes, with a note that they hold only where the extent of `axis` is a multiple of `count`."""
        return Vec("in_multiples", self.lane, (self,), (axis, count))

    def lookup(self, table: npt.NDArray[Any], lane: Lane) -> Vec:
        """`table[self]`. The table has the type of `lane` and a power-of-two length; indices wrap."""
        assert table.itemsize == lane.itemsize and len(table).bit_count() == 1
        return Vec("lookup", lane, (self,), table)

    def lookup_given(self, table: GivenTable, lane: Lane) -> Vec:
        """`lookup` in a table that comes with each call."""
        return Vec("lookup", lane, (self, Vec.variable(table.position)), table)

    def or_patched(self, approximation: Vec, source: Vec) -> Vec:
        """These lanes. `approximation` is faster, and equal for nearly all values of the 16-bit `source`."""
        return Vec("or_patched", self.lane, (self, approximation, source))

    def or_estimate(self, estimate: Vec, doubt: Vec, *, by_lane: bool = False) -> Vec:
        """These lanes. `estimate` is equal where there is no `doubt`, so only a vector with some computes them.

        With `by_lane`, only the lanes in doubt do, one by one. That suits long arithmetic that is seldom needed.
        """
        return Vec("or_estimate", self.lane, (self, self._like(estimate), doubt), by_lane)

    def roughly(self, factor: Vec, addend: Vec) -> Vec:
        """`self * factor + addend`, rounded once or twice, for estimates alone: CPUs differ."""
        return self._apply("fmuladd", factor, addend)

    def estimated(self, factor: Vec, addend: Vec) -> Vec:
        """Float32's `self * factor + addend` as a 32-bit integer next to it, for `or_estimate` alone: CPUs differ.

        The product may be rounded first. For NaN and overflow, the lower 16 bits are 0 or 1.
        """
        return Vec("estimated", I32, (self, self._like(factor), self._like(addend)))

    def low_half_below(self, limit: Vec) -> Vec:
        """Where the lower 16 bits are under `limit`, for `or_estimate` alone: other lanes may be set too."""
        return Vec("low_half_below", BOOL, (self, limit.to(self.lane)))

    def call(self, function: ScalarFunction, lane: Lane, *others: Vec) -> Vec:
        """`function` of each lane's bits, zero-extended; the low bits of its result make a `lane`."""
        return Vec("call", lane, (self, *others), function)
