"""Plain arrays in and out of a safetensors file."""

import math
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, TensorSpec, safe_open, serialize_file

from fastk.core.arrays import Array
from fastk.core.atomic import replacing
from fastk.core.status import ValidationError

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
_LENGTH_BYTES = 8  # A file starts with the length of its header.


def write(path: str, arrays: Mapping[str, Array], metadata: dict[str, str]) -> None:
    """Replace `path` with C-ordered, little-endian `arrays` of the `DTYPES`."""
    specs = {
        name: TensorSpec(dtype=a.dtype.name, shape=a.shape, data_ptr=a.ctypes.data, data_len=a.nbytes)
        for name, a in arrays.items()
    }
    with replacing(path) as temporary:
        try:
            serialize_file(specs, temporary, metadata)
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from None


def read(path: str) -> tuple[dict[str, Array], dict[str, str]]:
    """A file's arrays and its metadata.

    The library checks and parses the header. Its NumPy reader lacks float8, so the elements, which
    it has found to lie end to end, are read here.
    """
    while True:
        with open(path, "rb") as file:
            try:
                with safe_open(path, "np", backend="pread") as header:
                    views = {name: header.get_slice(name) for name in header.offset_keys()}
                    layout = {name: (view.get_dtype(), view.get_shape()) for name, view in views.items()}
                    metadata = header.metadata() or {}
            except SafetensorError as error:
                raise ValidationError(f"it is truncated, damaged or not safetensors ({error})") from None
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):  # Else it was replaced meanwhile.
                file.seek(_LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little"))
                return {name: _next_array(file, name, *entry) for name, entry in layout.items()}, metadata


def _next_array(file: BinaryIO, name: str, code: str, shape: list[int]) -> Array:
    if code not in DTYPES and code != "F4":
        raise ValidationError(f"tensor {name!r} has the type {code}; fastk reads F4, {', '.join(DTYPES)}")
    try:
        if code in DTYPES:
            return np.fromfile(file, DTYPES[code], math.prod(shape)).reshape(shape)
        pairs = np.fromfile(file, np.uint8, math.prod(shape) // 2)
        return np.asarray(np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(shape).view(ml_dtypes.float4_e2m1fn))
    except ValueError as error:
        raise ValidationError(f"tensor {name!r} does not make an array of shape {shape} ({error})") from None
