"""Plain arrays in and out of a safetensors file."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from fastk.core.arrays import Array
from fastk.core.data_type import element_type
from fastk.core.status import ValidationError
from fastk.quantization.packing.units import pack_bits, unpack_bits
from fastk.system.atomic import replacing

#: The types that safetensors stores as NumPy does, by its names for them.
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "UI" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "C64": np.dtype("<c8"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
#: The types that it packs, lowest bits first and without padding between rows. Such a tensor must fill whole bytes.
PACKED_DTYPES: dict[str, np.dtype[Any]] = {
    "F4": np.dtype(ml_dtypes.float4_e2m1fn),
    "F6_E2M3": np.dtype(ml_dtypes.float6_e2m3fn),
    "F6_E3M2": np.dtype(ml_dtypes.float6_e3m2fn),
}
ALL_DTYPES = DTYPES | PACKED_DTYPES
_CODES = {dtype: code for code, dtype in ALL_DTYPES.items()}
_LENGTH_BYTES = 8  # A file starts with the length of its header.


def bits_of(dtype: np.dtype[Any]) -> int:
    """The bits that an element takes in a file."""
    return element_type(dtype).bits if dtype in PACKED_DTYPES.values() else 8 * dtype.itemsize


def header(parts: Mapping[str, Any], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int], int]:
    """A file's header, the first byte of each of its arrays, and its size. `parts` need only a `dtype` and a `shape`.

    The library's own writer lacks F6, and takes only arrays that are whole in memory.
    """
    fields: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    starts, end = {}, 0
    for name, part in sorted(parts.items(), key=lambda item: -item[1].dtype.itemsize):  # This order aligns them.
        starts[name], end = end, end + math.prod(part.shape) * bits_of(part.dtype) // 8
        fields[name] = {"dtype": _CODES[part.dtype], "shape": part.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    text = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return text, {name: len(text) + start for name, start in starts.items()}, len(text) + end


def bytes_of(array: Array) -> Array:
    """An array's bytes as a file holds them."""
    flat = np.ascontiguousarray(array).reshape(-1)
    return pack_bits(flat, bits) if (bits := bits_of(array.dtype)) < 8 else flat.view(np.uint8)


def array_of(data: Array, code: str, shape: list[int]) -> Array:
    """The reverse of `bytes_of`. It is a view unless the type is packed."""
    if code in DTYPES:
        return data.view(DTYPES[code]).reshape(shape)
    dtype = PACKED_DTYPES[code]
    return unpack_bits(data, bits_of(dtype), math.prod(shape)).view(dtype).reshape(shape)


def write(path: str, arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """Replace `path` with little-endian `arrays` of the types above."""
    text, starts, _ = header(arrays, metadata)
    with replacing(path) as temporary, open(temporary, "wb") as file:
        file.write(text)
        for name in starts:
            file.write(bytes_of(arrays[name]).data)


def parsed(path: str) -> tuple[dict[str, tuple[str, list[int]]], dict[str, str]]:
    """Each array's type and shape in the file's order, and the metadata."""
    try:
        with safe_open(path, "np", backend="pread") as file:
            views = {name: file.get_slice(name) for name in file.offset_keys()}
            layout = {name: (view.get_dtype(), view.get_shape()) for name, view in views.items()}
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise ValidationError(f"it is truncated, damaged or not safetensors ({error})") from None
    for name, (code, _) in layout.items():
        if code not in ALL_DTYPES:
            raise ValidationError(f"tensor {name!r} has the type {code}; fastk reads {', '.join(ALL_DTYPES)}")
    return layout, metadata


def read(path: str) -> tuple[dict[str, Array], dict[str, str]]:
    """A file's arrays and its metadata.

    The library checks and parses the header. Its NumPy reader lacks float8, so the elements, which
    it has found to lie end to end, are read here.
    """
    while True:
        with open(path, "rb") as file:
            layout, metadata = parsed(path)
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):  # Otherwise it was replaced while opening.
                file.seek(_LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little"))
                return {name: _next_array(file, name, *entry) for name, entry in layout.items()}, metadata


def _next_array(file: BinaryIO, name: str, code: str, shape: list[int]) -> Array:
    try:
        return array_of(np.fromfile(file, np.uint8, math.prod(shape) * bits_of(ALL_DTYPES[code]) // 8), code, shape)
    except ValueError as error:
        raise ValidationError(f"tensor {name!r} does not make an array of shape {shape} ({error})") from None
