"""`Scheme`: a code type, a block, and a scale for each block with the rule that finds it."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from fastk.arithmetic.operand import Decoded
from fastk.core.arrays import Array
from fastk.core.caching import cached_property
from fastk.core.data_type import DataType, TypeLike, element_type
from fastk.core.policies import RoundingPolicy
from fastk.core.scalars import as_index, as_real
from fastk.core.status import ValidationError
from fastk.ir.lane import F32, I8, I32
from fastk.ir.packing import BitField, Number
from fastk.ir.vec import Vec
from fastk.quantization.schemes import scales
from fastk.quantization.schemes.block import SourceBlock, reciprocal
from fastk.quantization.schemes.codes import EVEN, Codes, Integers, Listed, as_integers, codes_for
from fastk.quantization.schemes.scales import E8M0
from fastk.quantization.schemes.search import Fit, Storage, searched

_FIELDS = "code_type", "block_shape", "scale_type", "rule", "peak", "zero_point", "tensor_scale"
_LONGEST_BLOCK = 1 << 40


class Location(NamedTuple):
    """Where a number is stored: the name of one of the `PackedArrays`, and its bits in each row of that array."""

    array: str
    number: Number


class ReadNumbers(Protocol):
    def __call__(self, function: Callable[..., Vec], *names: str) -> Vec:
        """`function` of each element's bits of the numbers `names`, which all lie in one array."""


class Encoded(NamedTuple):
    #: The numbers to store, by their names in the scheme's `layout`, in the low bits of integer lanes.
    numbers: dict[str, Vec]
    #: Whether a block has a value that the scheme cannot stand for.
    is_refused: Vec


class Scheme:
    """How values become codes. Immutable, and equal to a scheme with the same fields and another name.

    - `code_type`: an integer type from "int2" or "uint2" to 8 bits, a narrow float, a format, or a list of values.
    - `block_shape`: a length along the last axis, a pair for the last two, "row" or "tensor".
    - `scale_type`: float32, float16, bfloat16, float8_e4m3fn or float8_e8m0fnu. `None` is the values' own type.
    - `rule`: the scale is the largest magnitude over `peak`, rounded to "nearest" or "up". "mx" is the OCP rule.
    - `zero_point`: whether integer codes span each block's own range.
    - `tensor_scale`: "multiplies" or "divides", for a float32 that does so to all scales.

    >>> Scheme("uint3", 64, np.float16, zero_point=True).bits_per_value
    3.375
    """

    name: str | None
    code_type: Any
    block_shape: tuple[int, ...] | str
    scale_type: DataType | None
    rule: str
    peak: float
    zero_point: bool
    tensor_scale: str | None
    codes: Codes
    #: Whether the scales are stored in the array of codes, as in GGUF. Rows then hold only whole blocks.
    is_interleaved = False
    #: Whether a value is `code * scale + offset`, which no zero point can express.
    has_offsets = False
    #: Where a scale is a small integer times a float that several blocks share, the largest size of that integer.
    largest_level = 1
    #: The name in `layout` of the number that is stored once for each distinct scale.
    scale_name = "scale"

    def __init__(
        self,
        code_type: Any,
        block_shape: int | tuple[int, ...] | str,
        scale_type: TypeLike | None = np.float32,
        *,
        rule: str | None = None,
        peak: float | None = None,
        zero_point: bool = False,
        tensor_scale: str | None = None,
        name: str | None = None,
    ) -> None:
        codes = codes_for(code_type)
        scale = None if scale_type is None else element_type(scale_type, "scale_type")
        if scale is not None and scale not in scales.LEAST_SCALES:
            raise ValidationError(f"scale_type is {scale}; use {', '.join(map(str, scales.LEAST_SCALES))} or None")
        rules = ("mx", "up") if scale is E8M0 else ("nearest", "up")
        if rule not in (None, *rules):
            raise ValidationError(f"rule is {rule!r}; with this scale_type use {rules[0]!r} or 'up'")
        if not isinstance(zero_point, bool | np.bool_):
            raise ValidationError(f"zero_point is {zero_point!r}; use True or False")
        if zero_point and (not isinstance(codes, Integers) or scale is E8M0 or peak not in (None, codes.peak)):
            raise ValidationError("zero points need integer codes, scales other than float8_e8m0fnu, and no peak")
        if tensor_scale not in (None, "multiplies", "divides") or (tensor_scale and scale is E8M0):
            raise ValidationError(
                f"tensor_scale is {tensor_scale!r}; use None or, except with E8M0, 'multiplies' or 'divides'"
            )
        if peak is not None and not 2.0**-60 <= as_real(peak, "peak") <= 2.0**60:  # type: ignore[operator]
            raise ValidationError(f"peak is {peak}; use a positive number between 2**-60 and 2**60")
        if name is not None and not isinstance(name, str):
            raise ValidationError(f"name is {name!r}; use a string")
        peak = float(np.float32(min(codes.peak, 2.0**60) if peak is None else float(peak)))
        block_shape = _block_shape(block_shape)
        fields = codes.code_type, block_shape, scale, rule or rules[0], peak, bool(zero_point), tensor_scale
        vars(self).update(zip(_FIELDS, fields, strict=True), name=name, codes=codes)
        vars(self).update(_key=(type(self), *fields), _hash=hash(fields))

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("a Scheme is immutable; use its replace method")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scheme) and vars(self)["_key"] == vars(other)["_key"]

    def __hash__(self) -> int:
        return vars(self)["_hash"]  # type: ignore[no-any-return]

    @property
    def fields(self) -> dict[str, Any]:
        """The arguments that make this scheme."""
        return {field: getattr(self, field) for field in (*_FIELDS, "name")}

    def _given_fields(self) -> dict[str, Any]:
        """The first three fields, and those of the others that differ from their defaults."""
        plain = Scheme(self.code_type, self.block_shape, self.scale_type)
        return {name: each for name, each in self.fields.items() if name in _FIELDS[:3] or each != getattr(plain, name)}

    def replace(self, **fields: Any) -> "Scheme":
        """A copy without a name, with these fields changed. A default rule or peak becomes the new scheme's default."""
        return _from_fields(self._given_fields() | {"name": None} | fields)

    @cached_property
    def by_rows(self) -> "Scheme":
        """For two-dimensional blocks, the scheme whose blocks are their rows."""
        return self.replace(block_shape=self.block_shape[-1])

    @cached_property
    def generic(self) -> "Scheme":
        """The scheme that stands for all which differ only in their `numbers`. They share its machine code."""
        # Its list has a huge value, so that no code is built on the size of the values or on their being integers.
        code_type = (*range((1 << self.bits) - 1), 2.0**127) if isinstance(self.codes, Listed) else self.code_type
        return _generic(code_type, self.block_shape, self.scale_type, self.rule, self.zero_point, self.tensor_scale)

    @cached_property
    def as_read(self) -> "Scheme":
        """The scheme that stands for all whose tensors are read by the same plans."""
        return self if isinstance(self.codes, Listed) and as_integers(self.code_type) else self.generic

    @cached_property
    def table(self) -> Array | None:
        """The listed values, if plans must read them from the tensor. It has the 64 entries that a look-up may load."""
        if not isinstance(self.codes, Listed) or self.as_read is not self.generic or self.is_interleaved:
            return None
        return np.array(self.code_type + self.code_type[-1:] * (64 - len(self.code_type)), np.float32)

    @cached_property
    def numbers(self) -> Array:
        """The first element of a float32 array that has the peak, and then the `numbers` of the codes."""
        return np.array([self.peak, *self.codes.numbers], np.float32)[0, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_fields, (self.fields,)

    def __repr__(self) -> str:
        given = {name: str(each) if isinstance(each, DataType) else each for name, each in self._given_fields().items()}
        shown = [repr(value) if name in _FIELDS[:3] else f"{name}={value!r}" for name, value in given.items()]
        return f"Scheme({', '.join(shown)})"

    def __str__(self) -> str:
        return self.name or repr(self)

    @property
    def block_extents(self) -> tuple[int, ...]:
        """`block_shape` as a tuple, which is empty if the block is a row or the tensor."""
        return () if isinstance(self.block_shape, str) else self.block_shape

    @property
    def bits(self) -> int:
        """The bits of one code."""
        return self.codes.bits

    @property
    def bits_per_value(self) -> float:
        """The bits of a code, plus its share of a scale and a zero point. A `scale_type` of `None` counts as 16."""
        shared = (self.scale_type.bits if self.scale_type else 16) + 8 * self.zero_point
        return self.bits + (shared / math.prod(self.block_extents) if self.block_extents else 0)

    def row_bytes(self, length: int) -> int:
        """The bytes of `codes` for a row of `length` values."""
        return -(-length * self.bits // 8)

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the scales of a tensor of `shape`. A shape that the scheme cannot take is refused."""
        block = self.block_shape
        if len(shape) < (1 if isinstance(block, str) else len(block)):
            raise ValidationError(f"the shape {shape} has too few axes for the blocks of {self}; reshape the tensor")
        if isinstance(block, str):
            return (*shape[:-1], 1) if block == "row" else ()
        return *shape[: -len(block)], *[-(-n // size) for n, size in zip(shape[-len(block) :], block, strict=True)]

    def layout(self, scale_type: DataType) -> dict[str, Location]:
        """Where each kind of number is stored, starting with the codes."""

        def shared(bits: int) -> Number:
            if isinstance(self.block_shape, str):
                return (BitField(0, bits, ((_LONGEST_BLOCK, 0),), 0),)
            return (BitField.dense(bits, self.block_shape[-1]),)

        numbers = {"codes": (BitField.dense(self.bits),), "scale": shared(scale_type.bits)}
        if self.zero_point:
            numbers["zero_point"] = shared(8)
        return {name: Location(name, number) for name, number in numbers.items()}

    @property
    def _unit(self) -> float:
        """The value of the code 1 under a scale of 1. As in MX, integers beside E8M0 scales have one whole bit."""
        return 2.0 ** (2 - self.bits) if isinstance(self.codes, Integers) and self.scale_type is E8M0 else 1

    def _effective(self, scale: Vec, tensor_scale: Vec | None) -> Vec:
        """A block's scale, combined with the tensor's."""
        if tensor_scale is None:
            return scale
        return scale / tensor_scale if self.tensor_scale == "divides" else scale * tensor_scale

    def decode(self, read: ReadNumbers, scale_type: DataType, tensor_scale: Vec | None) -> Decoded:
        """What the stored numbers mean for each element."""
        codes, stored = self.codes, read(lambda bits: bits, "codes")
        if isinstance(codes, Integers) and self.zero_point:
            signed = codes.signed
            codes = codes.with_zero(
                read(lambda bits: (bits.view(I8) if signed else bits).to(I32).to(F32), "zero_point")
            )
        scale = read(lambda bits: scales.scale_of(bits, scale_type) * self._unit, "scale")
        return Decoded(codes.unpacked(stored), codes.decode(stored), self._effective(scale, tensor_scale))

    def encode(self, block: SourceBlock) -> Encoded:
        """The numbers to store for a block."""
        if block.scale_type is E8M0:
            return self._encode_mx(block)
        codes, largest, tensor_scale = self.codes.reading(block.number), block.largest(), block.tensor_scale
        zero, numbers = None, {}
        if isinstance(codes, Integers) and self.zero_point:
            low, high = block.ends_with_zero()
            half_range = high * 0.5 - low * 0.5  # The whole range could overflow.
            scale = self._plain_scale(block, half_range / ((codes.highest - codes.lowest) / 2), largest)
            zero = ((-low / self._effective(scale, tensor_scale)).rint().max(0) + codes.lowest).min(codes.highest)
        else:
            scale = self._plain_scale(block, largest / block.number(0), largest)
        if block.searches:
            plain = Fit(self._effective(scale, tensor_scale), None, zero)
            storage = Storage(lambda ideal: self._effective(self._stored_scale(block, ideal), tensor_scale))
            best, _, zero = searched(block, codes, largest, plain, storage)
            scale = best.equal(plain.scale).select(scale, self._stored_scale(block, best))
        if isinstance(codes, Integers) and zero is not None:
            codes, numbers["zero_point"] = codes.with_zero(zero), zero.to(I32)
        steps, most = (self._steps(each, scale, tensor_scale) for each in (block.values, largest))
        numbers["codes"] = codes.encode_within(steps, block.rounding, most)
        numbers["scale"] = scales.bits_of(scale, block.scale_type)
        return Encoded(numbers, ~(largest < math.inf))

    def _stored_scale(self, block: SourceBlock, ideal: Vec, rounding: RoundingPolicy = EVEN) -> Vec:
        """The scale of the scheme's type whose effective value is near `ideal`."""
        if (tensor_scale := block.tensor_scale) is not None:
            ideal = ideal * tensor_scale if self.tensor_scale == "divides" else ideal / tensor_scale
        return scales.rounded(ideal, block.scale_type, rounding)

    def _plain_scale(self, block: SourceBlock, ideal: Vec, largest: Vec) -> Vec:
        """The scale by the scheme's rule."""
        scale = self._stored_scale(block, ideal, RoundingPolicy.CEIL if self.rule == "up" else EVEN)
        if isinstance(self.codes, Listed):  # The list may lack a zero, so a block of zeros needs a scale of zero.
            return largest.equal(0).select(0, scale)
        return largest.equal(0).select(1, scale) if block.tensor_scale is None else scale

    def _steps(self, values: Vec, scale: Vec, tensor_scale: Vec | None) -> Vec:
        """The values over their scale. NVFP4 and NF4 multiply by a reciprocal, because their makers do."""
        if tensor_scale is not None and self.tensor_scale == "multiplies":
            return values * (reciprocal(tensor_scale) / scale).min(2.0**127)
        divisor = self._effective(scale, tensor_scale)
        if isinstance(self.codes, Listed):
            return values * reciprocal(divisor)
        return values / divisor.max(2.0**-149)

    def _encode_mx(self, block: SourceBlock) -> Encoded:
        """The scale is a power of two. No block is refused, because E8M0's NaN marks one that is not finite."""
        largest, unit, kind = block.largest(), self._unit, self.codes.reading(block.number)
        scale = scales.shared_exponent(largest, block.number(0) * unit, rounds_up=self.rule == "up")
        if block.searches:
            storage = Storage(lambda ideal: scales.rounded(ideal * (1 / unit), E8M0) * unit)
            scale = searched(block, kind, largest, Fit(scale * unit), storage).scale * (1 / unit)
        steps, most = (each * scales.exact_reciprocal(scale) for each in (block.values, largest))
        codes = kind.encode_within(steps if unit == 1 else steps * (1 / unit), block.rounding, most * (1 / unit))
        byte = (~(largest < math.inf)).select(scales.E8M0_NAN, scales.bits_of(scale, E8M0))
        never = largest < 0
        return Encoded({"codes": codes, "scale": byte}, never)


@lru_cache(maxsize=256)
def _generic(code_type: Any, block: Any, scale_type: Any, rule: str, zero_point: bool, tensor_scale: Any) -> Scheme:
    return Scheme(code_type, block, scale_type, rule=rule, zero_point=zero_point, tensor_scale=tensor_scale)


def _from_fields(fields: dict[str, Any]) -> Scheme:
    """Pickles refer to this function by name."""
    return Scheme(**fields)


def _block_shape(given: Any) -> tuple[int, ...] | str:
    if isinstance(given, str) and given in ("row", "tensor"):
        return given
    sizes = () if isinstance(given, str) else given if isinstance(given, tuple | list) else (given,)
    shape = tuple([as_index(size, "block_shape") for size in sizes])
    if not 1 <= len(shape) <= 2 or not all(1 <= size <= _LONGEST_BLOCK for size in shape):
        raise ValidationError(f"block_shape is {given!r}; use a positive length, a pair of them, 'row' or 'tensor'")
    return shape[1:] if shape[:-1] == (1,) else shape
