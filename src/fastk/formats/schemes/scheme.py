"""`Scheme`: a code type, a block, and a scale for each block with the rule that finds it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from fastk.core.caching import cached_property
from fastk.core.data_type import DataType, TypeLike, element_type
from fastk.core.policies import RoundingPolicy
from fastk.core.scalars import as_index, as_real
from fastk.core.status import ValidationError
from fastk.formats.schemes import scales
from fastk.formats.schemes.block import Block, modest, reciprocal
from fastk.formats.schemes.codes import EVEN, MODEST_STEPS, Codes, Integers, Listed, codes_for
from fastk.formats.schemes.scales import E8M0
from fastk.ir.lane import F32, I8, I32
from fastk.ir.packing import BitField, Number
from fastk.ir.vec import Vec

_FIELDS = "code_type", "block_shape", "scale_type", "rule", "peak", "zero_point", "tensor_scale"
_LONGEST_BLOCK = 1 << 40


class Stored(NamedTuple):
    """A number's place: its array among those of `Packed`, and its bits in each row of that."""

    part: str
    number: Number


class Reader(Protocol):
    def __call__(self, function: Callable[..., Vec], *names: str) -> Vec:
        """For each element, `function` of the bits of these numbers, which lie in one array."""


class Decoded(NamedTuple):
    """Each element is `steps * scale + offset`, in float32."""

    codes: Vec
    steps: Vec
    scale: Vec
    offset: Vec | None = None


class Encoded(NamedTuple):
    #: By name, in the low bits of integer lanes.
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
    #: Whether the scales lie among the codes, in whole blocks.
    is_interleaved = False
    #: Whether values have a term beside that of their code, and the number that changes with each scale.
    has_offsets, scale_name = False, "scale"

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
        codes, scale = codes_for(code_type), None if scale_type is None else element_type(scale_type, "scale_type")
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
        fields = (
            codes.code_type,
            _block_shape(block_shape),
            scale,
            rule or rules[0],
            peak,
            bool(zero_point),
            tensor_scale,
        )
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

    def replace(self, **fields: Any) -> "Scheme":
        """A scheme without a name that differs in these fields. A rule and a peak that were defaults follow them."""
        plain = Scheme(self.code_type, self.block_shape, self.scale_type)
        own = {
            name: value for name, value in self.fields.items() if name in _FIELDS[:3] or value != getattr(plain, name)
        }
        return _from_fields(own | {"name": None} | fields)

    @cached_property
    def by_rows(self) -> "Scheme":
        """For two-dimensional blocks, the scheme whose blocks are their rows."""
        return self.replace(block_shape=self.block_shape[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_fields, (self.fields,)

    def __repr__(self) -> str:
        def shown(value: object) -> str:
            return repr(str(value) if isinstance(value, DataType) else value)

        plain = Scheme(self.code_type, self.block_shape, self.scale_type)
        others = [f"{name}={value!r}" for name, value in self.fields.items() if value != getattr(plain, name)]
        return f"Scheme({', '.join([*[shown(getattr(self, name)) for name in _FIELDS[:3]], *others])})"

    def __str__(self) -> str:
        return self.name or repr(self)

    @property
    def sizes(self) -> tuple[int, ...]:
        """A block's extents, or none if it is a row or the tensor."""
        return () if isinstance(self.block_shape, str) else self.block_shape

    @property
    def bits(self) -> int:
        """Those of one code."""
        return self.codes.bits

    @property
    def bits_per_value(self) -> float:
        """With the scales and zero points of whole blocks. A scale of the values' own type counts as 16 bits."""
        shared = (self.scale_type.bits if self.scale_type else 16) + 8 * self.zero_point
        return self.bits + (shared / math.prod(self.sizes) if self.sizes else 0)

    def row_bytes(self, length: int) -> int:
        """The bytes of `codes` for a row of `length` values."""
        return -(-length * self.bits // 8)

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """That of the scales of a tensor of `shape`, which is checked."""
        block = self.block_shape
        if len(shape) < (1 if isinstance(block, str) else len(block)):
            raise ValidationError(f"the shape {shape} has too few axes for the blocks of {self}; reshape the tensor")
        if isinstance(block, str):
            return (*shape[:-1], 1) if block == "row" else ()
        return *shape[: -len(block)], *[-(-n // size) for n, size in zip(shape[-len(block) :], block, strict=True)]

    def layout(self, scale_type: DataType) -> dict[str, Stored]:
        """Where each number lies, starting with the codes."""

        def shared(bits: int) -> Number:
            if isinstance(self.block_shape, str):
                return (BitField(0, bits, ((_LONGEST_BLOCK, 0),), 0),)
            return (BitField.dense(bits, self.block_shape[-1]),)

        numbers = {"codes": (BitField.dense(self.bits),), "scale": shared(scale_type.bits), "zero_point": shared(8)}
        return {name: Stored(name, numbers[name]) for name in list(numbers)[: 2 + self.zero_point]}

    @property
    def step(self) -> float:
        """The value of the code 1 under a scale of 1. As in MX, integers beside E8M0 scales have one whole bit."""
        return 2.0 ** (2 - self.bits) if isinstance(self.codes, Integers) and self.scale_type is E8M0 else 1

    def _real(self, scale: Vec, tensor_scale: Vec | None) -> Vec:
        if tensor_scale is None:
            return scale
        return scale / tensor_scale if self.tensor_scale == "divides" else scale * tensor_scale

    def decode(self, read: Reader, scale_type: DataType, tensor_scale: Vec | None) -> Decoded:
        codes, stored = self.codes, read(lambda bits: bits, "codes")
        if isinstance(codes, Integers) and self.zero_point:
            signed = codes.signed
            codes = codes.around(read(lambda bits: (bits.view(I8) if signed else bits).to(I32).to(F32), "zero_point"))
        scale = read(lambda bits: scales.scale_of(bits, scale_type) * self.step, "scale")
        return Decoded(codes.unpacked(stored), codes.decode(stored), self._real(scale, tensor_scale))

    def encode(self, block: Block) -> Encoded:
        largest, element = block.largest(), block.scale_type
        is_unusual = ~(largest < math.inf)
        if element is E8M0:
            scale, steps = self._by_exponent(block, largest)
            byte = is_unusual.select(255, scales.bits_of(scale, E8M0))
            return Encoded({"codes": self.codes.encode(steps, block.rounding), "scale": byte}, largest < 0)
        codes, numbers, ideal = self.codes, {}, largest / self.peak
        if isinstance(codes, Integers) and self.zero_point:
            high, below = block.greatest(block.values, -block.values)
            ideal = (high * 0.5 + below * 0.5) / ((codes.highest - codes.lowest) / 2)
        if (whole := block.tensor_scale) is not None:
            ideal = ideal * whole if self.tensor_scale == "divides" else ideal / whole
        scale = scales.held(ideal, element, RoundingPolicy.CEIL if self.rule == "up" else EVEN)
        if isinstance(codes, Listed):  # They may lack a zero.
            scale = largest.equal(0).select(0, scale)
        elif whole is None:
            scale = largest.equal(0).select(1, scale)
        if isinstance(codes, Integers) and self.zero_point:
            zero = ((below / self._real(scale, whole)).rint().max(0) + codes.lowest).min(codes.highest)
            codes, numbers["zero_point"] = codes.around(zero), zero.to(I32)
        if block.searches:
            others = scales.neighbours(scale, codes, element)
            scale = scales.searched(block, codes, [scale, *others], lambda each: self._real(each, whole))
        steps = self._steps(block, scale, largest)
        numbers |= {"codes": codes.encode_modest(steps, block.rounding), "scale": scales.bits_of(scale, element)}
        return Encoded(numbers, is_unusual)

    def _steps(self, block: Block, scale: Vec, largest: Vec) -> Vec:
        """NVFP4 and NF4, as their makers compute them, multiply by a reciprocal. The others divide."""
        whole = block.tensor_scale
        if whole is not None and self.tensor_scale == "multiplies":
            factor = (reciprocal(whole) / scale).min(2.0**127)
            return block.values * (modest(factor, largest) if isinstance(self.codes, Integers) else factor)
        if isinstance(self.codes, Listed):
            return block.values * reciprocal(self._real(scale, whole))
        least = largest * (1 / MODEST_STEPS) if isinstance(self.codes, Integers) else 0
        return block.values / self._real(scale, whole).max(2.0**-149).max(least)

    def _by_exponent(self, block: Block, largest: Vec) -> tuple[Vec, Vec]:
        """A scale that is a power of two, and the values' steps."""
        scale = scales.shared_exponent(largest, self.peak * self.step, rounds_up=self.rule == "up")
        if block.searches:
            others = scales.neighbours(scale, self.codes, E8M0)
            scale = scales.searched(block, self.codes, [scale, *others], lambda each: each * self.step)
        steps = block.values * scales.exact_reciprocal(scale)
        return scale, steps if self.step == 1 else steps * (1 / self.step)


def _from_fields(fields: dict[str, Any]) -> Scheme:
    return Scheme(**fields)


def _block_shape(given: Any) -> tuple[int, ...] | str:
    if isinstance(given, str) and given in ("row", "tensor"):
        return given
    sizes = () if isinstance(given, str) else given if isinstance(given, tuple | list) else (given,)
    shape = tuple([as_index(size, "block_shape") for size in sizes])
    if not 1 <= len(shape) <= 2 or not all(1 <= size <= _LONGEST_BLOCK for size in shape):
        raise ValidationError(f"block_shape is {given!r}; use a positive length, a pair of them, 'row' or 'tensor'")
    return shape[1:] if shape[:-1] == (1,) else shape
