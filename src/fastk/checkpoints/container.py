"""The safetensors format: its types, and the one reader and one writer of its plain arrays."""

import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from fastk.checkpoints.checkpoint import Weight
from fastk.checkpoints.disk import TensorFile
from fastk.core.arrays import Array
from fastk.core.data_type import element_type
from fastk.core.status import ValidationError
from fastk.quantization.packing.units import pack_bits, unpack_bits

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


def described(parts: Mapping[str, Any], metadata: Mapping[str, str]) -> TensorFile:
    """The file for `parts`, which need only a `dtype` and a `shape`.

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
    return TensorFile(text, {name: len(text) + start for name, start in starts.items()}, len(text) + end)


def bytes_of(array: Array) -> Array:
    """An array's bytes as a file holds them."""
    flat = np.ascontiguousarray(array).reshape(-1)
    return pack_bits(flat, bits) if (bits := bits_of(array.dtype)) < 8 else flat.view(np.uint8)


def read(path: Path, take: Callable[[int, int], Array]) -> tuple[dict[str, Weight], dict[str, str]]:
    """A file's arrays and its metadata. `take(offset, size)` gives bytes of the file, as a view or as a copy.

    The library checks and parses the header. Its NumPy reader lacks float8, so the elements, which it has found to lie
    end to end, are read here.
    """
    try:
        with safe_open(path, "np", backend="pread") as file:
            views = {name: file.get_slice(name) for name in file.offset_keys()}
            layout = {name: (view.get_dtype(), tuple(view.get_shape())) for name, view in views.items()}
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise ValidationError(f"it is truncated, damaged or not safetensors ({error})") from None
    weights, offset = {}, _LENGTH_BYTES + int.from_bytes(take(0, _LENGTH_BYTES).tobytes(), "little")
    for name, (code, shape) in layout.items():
        if code not in ALL_DTYPES:
            raise ValidationError(f"tensor {name!r} has the type {code}; fastk reads {', '.join(ALL_DTYPES)}")
        dtype = ALL_DTYPES[code]
        data = take(offset, math.prod(shape) * bits_of(dtype) // 8)
        weights[name] = Weight(shape, dtype, data.size, partial(_array, name, data, dtype, shape))
        offset += data.size
    return weights, metadata


def _array(name: str, data: Array, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """The reverse of `bytes_of`. It is a view unless the type is packed."""
    try:
        elements = unpack_bits(data, bits, math.prod(shape)) if (bits := bits_of(dtype)) < 8 else data
        return elements.view(dtype).reshape(shape)
    except ValueError as error:
        raise ValidationError(f"tensor {name!r} does not make an array of shape {shape} ({error})") from None
