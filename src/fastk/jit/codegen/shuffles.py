"""Vector types, constants, and rearranging and combining lanes."""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import Any

from llvmlite import ir

from fastk.ir.lane import Lane
from fastk.jit.codegen.code import INT, Code, Value
from fastk.jit.codegen.target import TARGET


@cache
def scalar_type(lane: Lane) -> Any:
    """Complex lanes are pairs of this."""
    if not lane.is_float:
        return ir.IntType(lane.bits)
    return ir.FloatType() if lane.bits == (32 if lane.kind == "f" else 64) else ir.DoubleType()


@cache
def vector_type(lane: Lane, count: int) -> Any:
    return ir.VectorType(scalar_type(lane), count * (2 if lane.kind == "c" else lane.members))


def suffix(type: Any) -> str:
    """How an overloaded intrinsic's name spells a vector type."""
    return f"v{type.count}{type.element.intrinsic_name}"


def reduced(code: Code, operation: str, vector: Value) -> Value:
    """All lanes combined into a scalar, by an integer `operation` of `llvm.vector.reduce`."""
    return code.intrinsic(f"vector.reduce.{operation}.{suffix(vector.type)}", vector.type.element, vector)


def filled(type: Any, value: float) -> Value:
    constant = ir.FormattedConstant(type.element, f"splat ({type.element(value)})")
    constant.type = type  # Given at once, llvmlite would spell out every lane.
    return constant


@lru_cache(maxsize=4096)
def _indices(indices: tuple[int, ...]) -> Value:
    return ir.Constant(ir.VectorType(INT, len(indices)), indices)


def shuffle(builder: Any, first: Value, second: Value | None, indices: Iterable[int]) -> Value:
    other = ir.Constant(first.type, ir.Undefined) if second is None else second
    return builder.shuffle_vector(first, other, _indices(tuple(indices)))


def resized(builder: Any, vector: Value, count: int, start: int = 0) -> Value:
    """`count` lanes from `start` on, starting again at the end."""
    if count == vector.type.count and not start:
        return vector
    return shuffle(builder, vector, None, [(start + index) % vector.type.count for index in range(count)])


def splat(builder: Any, scalar: Value, count: int) -> Value:
    one = ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined)
    return resized(builder, builder.insert_element(one, scalar, INT(0)), count)


def pieces(builder: Any, vector: Value, count: int) -> list[Value]:
    return [resized(builder, vector, count, start) for start in range(0, vector.type.count, count)]


def joined(builder: Any, vectors: Sequence[Value]) -> Value:
    """A power of two of vectors, end to end."""
    while len(vectors) > 1:
        lanes = range(2 * vectors[0].type.count)
        vectors = [shuffle(builder, a, b, lanes) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def interleaved(builder: Any, *vectors: Value) -> Value:
    """The first lane of each vector, then the second of each, and so on."""
    count, padded = vectors[0].type.count, vectors * 2
    half = 1 << (len(vectors) - 1).bit_length() - 1
    picks = [lane + vector * count for lane in range(count) for vector in range(len(vectors))]
    return shuffle(builder, joined(builder, padded[:half]), joined(builder, padded[half : 2 * half]), picks)


def stretched(builder: Any, mask: Value, count: int) -> Value:
    """`mask` for lanes of several parts, `count` in all."""
    parts = count // mask.type.count
    return mask if parts == 1 else shuffle(builder, mask, None, [lane // parts for lane in range(count)])


def picked_bytes(code: Code, data: Value, indices: Value) -> Value:
    """The bytes of `data` at 16 `indices`, on a target that `picks_bytes`."""
    return code.intrinsic(
        "aarch64.neon.tbl1.v16i8" if TARGET.is_arm else "x86.ssse3.pshuf.b.128", data.type, data, indices
    )
