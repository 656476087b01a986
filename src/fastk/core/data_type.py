"""Element types: the built-in `DataType`s, and `Format` for numbers kept as raw bits."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from functools import lru_cache
from typing import Any, TypeAlias
from weakref import WeakSet

import numpy as np
import numpy.typing as npt

from fastk.core.caching import cached_property
from fastk.core.status import ValidationError
from fastk.system.loading import imported


class Kind(StrEnum):
    """The family of arithmetic that a type takes: the key of every function table."""

    INTEGER = auto()
    FLOAT = auto()
    COMPLEX = auto()
    QUANTIZED = auto()


class DataType(Enum):
    """An element type, by Arm Compute's name. Functions also take its NumPy or PyTorch dtype, or its name.

    The types whose names start with Q are quantized: their elements are codes, which need a `QuantizationInfo`.
    A type of under 8 bits takes a byte for each element.
    """

    # Each value has the arguments of `__init__`. A symmetric type allows no zero point but 0.
    BOOL = "bool", Kind.INTEGER, 1, False
    U2 = "uint2", Kind.INTEGER, 2, False
    S2 = "int2", Kind.INTEGER, 2
    U4 = "uint4", Kind.INTEGER, 4, False
    S4 = "int4", Kind.INTEGER, 4
    U8 = "uint8", Kind.INTEGER, 8, False
    S8 = "int8", Kind.INTEGER, 8
    U16 = "uint16", Kind.INTEGER, 16, False
    S16 = "int16", Kind.INTEGER, 16
    U32 = "uint32", Kind.INTEGER, 32, False
    S32 = "int32", Kind.INTEGER, 32
    U64 = "uint64", Kind.INTEGER, 64, False
    S64 = "int64", Kind.INTEGER, 64
    F4_E2M1FN = "float4_e2m1fn", Kind.FLOAT, 4
    F6_E2M3FN = "float6_e2m3fn", Kind.FLOAT, 6
    F6_E3M2FN = "float6_e3m2fn", Kind.FLOAT, 6
    F8_E3M4 = "float8_e3m4", Kind.FLOAT, 8
    F8_E4M3 = "float8_e4m3", Kind.FLOAT, 8
    F8_E4M3B11FNUZ = "float8_e4m3b11fnuz", Kind.FLOAT, 8
    F8_E4M3FN = "float8_e4m3fn", Kind.FLOAT, 8
    F8_E4M3FNUZ = "float8_e4m3fnuz", Kind.FLOAT, 8
    F8_E5M2 = "float8_e5m2", Kind.FLOAT, 8
    F8_E5M2FNUZ = "float8_e5m2fnuz", Kind.FLOAT, 8
    F8_E8M0FNU = "float8_e8m0fnu", Kind.FLOAT, 8, False
    BF16 = "bfloat16", Kind.FLOAT, 16
    F16 = "float16", Kind.FLOAT, 16
    F32 = "float32", Kind.FLOAT, 32
    F64 = "float64", Kind.FLOAT, 64
    C64 = "complex64", Kind.COMPLEX, 64
    C128 = "complex128", Kind.COMPLEX, 128
    QASYMM2 = "uint2", Kind.QUANTIZED, 2, False
    QASYMM2_SIGNED = "int2", Kind.QUANTIZED, 2
    QASYMM4 = "uint4", Kind.QUANTIZED, 4, False
    QASYMM4_SIGNED = "int4", Kind.QUANTIZED, 4
    QASYMM8 = "uint8", Kind.QUANTIZED, 8, False
    QASYMM8_SIGNED = "int8", Kind.QUANTIZED, 8
    QASYMM16 = "uint16", Kind.QUANTIZED, 16, False
    QASYMM16_SIGNED = "int16", Kind.QUANTIZED, 16
    QSYMM16 = "int16", Kind.QUANTIZED, 16, True, True
    QASYMM32 = "uint32", Kind.QUANTIZED, 32, False
    QASYMM32_SIGNED = "int32", Kind.QUANTIZED, 32
    QF4_E2M1FN = "float4_e2m1fn", Kind.QUANTIZED, 4, False, True
    QF6_E2M3FN = "float6_e2m3fn", Kind.QUANTIZED, 6, False, True
    QF6_E3M2FN = "float6_e3m2fn", Kind.QUANTIZED, 6, False, True
    QF8_E3M4 = "float8_e3m4", Kind.QUANTIZED, 8, False, True
    QF8_E4M3 = "float8_e4m3", Kind.QUANTIZED, 8, False, True
    QF8_E4M3B11FNUZ = "float8_e4m3b11fnuz", Kind.QUANTIZED, 8, False, True
    QF8_E4M3FN = "float8_e4m3fn", Kind.QUANTIZED, 8, False, True
    QF8_E4M3FNUZ = "float8_e4m3fnuz", Kind.QUANTIZED, 8, False, True
    QF8_E5M2 = "float8_e5m2", Kind.QUANTIZED, 8, False, True
    QF8_E5M2FNUZ = "float8_e5m2fnuz", Kind.QUANTIZED, 8, False, True

    __hash__ = object.__hash__  # Enum's own hash is a slow Python call, and types are in the key of every cache.

    def __init__(self, dtype_name: str, kind: Kind, bits: int, signed: bool = True, symmetric: bool = False):
        self.dtype_name = dtype_name
        self.kind = kind
        self.bits = bits
        self.signed = signed
        self.symmetric = symmetric
        self.has_float_codes = kind is Kind.QUANTIZED and dtype_name.startswith("float")
        self.itemsize = (bits + 7) // 8

    def __repr__(self) -> str:
        return f"DataType.{self.name}"

    def __str__(self) -> str:
        return f"quantized {self.dtype_name}" if self.kind is Kind.QUANTIZED else self.dtype_name

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of the stored elements."""
        # ml_dtypes takes 0.4 s to import, so only its own types pay for it.
        home = np if hasattr(np, self.dtype_name) else imported("ml_dtypes")
        dtype: np.dtype[Any] = np.dtype(getattr(home, self.dtype_name))
        return dtype

    @cached_property
    def min(self) -> Any:
        """The least finite value, as an int or a float. It bounds quantized codes, and the parts of complex values."""
        if self.plain.kind is Kind.INTEGER:
            return -(1 << self.bits - 1) if self.signed else 0
        return float(self._float_limits.min)

    @cached_property
    def max(self) -> Any:
        """The greatest finite value, like `min`."""
        if self.plain.kind is Kind.INTEGER:
            return self.min + (1 << self.bits) - 1
        return float(self._float_limits.max)

    @property
    def _float_limits(self) -> Any:
        return (np if hasattr(np, self.dtype_name) else imported("ml_dtypes")).finfo(self.dtype)

    @property
    def min_value(self) -> float:
        """`min`, under the name that a `Format` has for it."""
        return self.min  # type: ignore[no-any-return]

    @cached_property
    def plain(self) -> DataType:
        """For a quantized type, the type of its codes. Any other type gives itself."""
        return _PLAIN[self.dtype_name]


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """A real number format whose values are stored as unsigned integers of `bits` bits, in a `CustomTensor`.

    `posit` and `register_format` make formats. One is accepted wherever a `DataType` is.
    """

    name: str
    bits: int

    kind = Kind.FLOAT
    has_float_codes = False

    def __str__(self) -> str:
        return self.name

    @property
    def min_value(self) -> float:
        """The most negative finite value."""
        raise NotImplementedError

    @property
    def itemsize(self) -> int:
        """The bytes of one element: 1, 2, 4 or 8."""
        return next(size for size in (1, 2, 4, 8) if self.bits <= 8 * size)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of the raw bits."""
        return np.dtype(f"u{self.itemsize}")

    @property
    def plain(self) -> Format:
        return self


ElementType: TypeAlias = DataType | Format
TypeLike: TypeAlias = ElementType | npt.DTypeLike

_PLAIN = {member.dtype_name: member for member in DataType if member.kind is not Kind.QUANTIZED}
_QUANTIZED = {m.plain: m for m in DataType if m.kind is Kind.QUANTIZED and m is not DataType.QSYMM16}
_NAMED = _PLAIN | {member.name.lower(): member for member in DataType}
#: NumPy counts bytes in these names, and Arm Compute counts bits.
_AMBIGUOUS = {"u2": "uint16", "u4": "uint32", "u8": "uint64", "f16": "longdouble"}
_TORCH = {f"torch.{name}": member for name, member in _PLAIN.items()} | {
    "torch.quint8": DataType.QASYMM8,
    "torch.qint8": DataType.QASYMM8_SIGNED,
    "torch.qint32": DataType.QASYMM32_SIGNED,
}
#: Functions that give the format of a name, or `None`. Formats are defined above this module, and add theirs.
FORMAT_FINDERS: list[Callable[[str], Format | None]] = []
#: The plans of each entry, which know a name by its text. They `forget()` when a name gets another format.
KEYED_BY_NAMES: WeakSet[Any] = WeakSet()


def is_torch_dtype(value: object) -> bool:
    """Whether `value` is a `torch.dtype`. It goes by the name of its class, so that PyTorch is not imported."""
    return type(value).__name__ == "dtype" and type(value).__module__ == "torch"


@lru_cache(maxsize=256)
def _type_of_dtype(dtype: np.dtype[Any]) -> DataType | None:
    return _PLAIN.get(dtype.name)


def element_type(value: object, argument: str = "dtype") -> ElementType:
    """The type that `value` is, names, or is the NumPy or PyTorch dtype of."""
    if isinstance(value, DataType | Format):
        return value
    if isinstance(value, str) and value in _AMBIGUOUS:
        raise ValidationError(
            f"{argument} is {value!r}, which is {_AMBIGUOUS[value]!r} in NumPy but {_NAMED[value].dtype_name!r} in "
            f"Arm Compute; write one of those, or {value.upper()!r} for Arm's"
        )
    if isinstance(value, str) and value.lower() in _NAMED:
        return _NAMED[value.lower()]
    if is_torch_dtype(value) and str(value) in _TORCH:
        return _TORCH[str(value)]
    try:
        found = None if value is None else _type_of_dtype(np.dtype(value))  # type: ignore[call-overload]
    except (TypeError, ValueError, SyntaxError):
        found = None
    for find in FORMAT_FINDERS if found is None and isinstance(value, str) else ():
        if named := find(value):  # type: ignore[arg-type]
            return named
    if found is None and isinstance(value, str) and re.fullmatch("u?int[3567]", value):
        raise ValidationError(
            f"{argument} is {value!r}, but no array has integers of {value[-1]} bits; only a scheme packs them, "
            f"as in quantize(x, Scheme({value!r}, 'row'))"
        )
    if found is None:
        raise ValidationError(
            f"{argument} has the unsupported type {value!r}; use bool, an integer of up to 64 bits, "
            "float16/32/64, complex64/128, bfloat16, a float8/6/4 type, or a format such as fastk.posit(8)"
        )
    return found


def quantized_type(codes: ElementType, argument: str) -> DataType:
    """The quantized type whose codes have the type `codes`."""
    if isinstance(codes, DataType) and codes.plain in _QUANTIZED:
        return codes if codes.kind is Kind.QUANTIZED else _QUANTIZED[codes]
    raise ValidationError(
        f"{argument} is {codes}, but codes are 2, 4, 8, 16 or 32-bit integers, or signed floats of up to 8 bits"
    )
