"""What fastk adds to a safetensors file: a versioned description of each tensor (docs/files.md)."""

import json
import os
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from fastk.core.arrays import Array, as_array
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensors import CustomTensor, QTensor, Tensor, as_tensor, codes_of
from fastk.formats.registry import get_format
from fastk.interop import container

VERSION = 1
_METADATA_KEY = "fastk"
_RESERVED_NAME = "__metadata__"

#: The types that safetensors lacks, and the types as which their bytes are stored.
_CARRIED: dict[str, tuple[np.dtype[Any], np.dtype[Any]]] = {
    "complex128": (np.dtype("<c16"), np.dtype("<f8")),
    **{
        name: (np.dtype(scalar), np.dtype(np.uint8))
        for name, scalar in vars(ml_dtypes).items()
        if isinstance(scalar, type) and issubclass(scalar, np.generic) and np.dtype(scalar).itemsize == 1
        if np.dtype(scalar) not in container.DTYPES.values()
    },
}

Entry = dict[str, Any]


def _path(path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise ValidationError(f"path is a {type(path).__name__}; use a string or a pathlib.Path")
    return os.fsdecode(path)


def _check_loads_back(tensor: CustomTensor, argument: str) -> None:
    """A file holds only a format's name, which may have been defined again since the tensor was made."""
    current = get_format(tensor.format.name)
    if current is not tensor.format and not (
        current.bits == tensor.format.bits
        and np.array_equal(tensor, CustomTensor(tensor.data, current), equal_nan=True)
    ):
        raise ValidationError(f"{argument} is in an earlier definition of {current}; cast it to the present one")


def save(path: Any, tensors: Any) -> None:
    path = _path(path)
    if not isinstance(tensors, Mapping):
        raise ValidationError(f"tensors is a {type(tensors).__name__}; use a dict such as {{'name': x}}")
    arrays: dict[str, Array] = {}
    entries: dict[str, Entry] = {}
    for name, value in tensors.items():
        if not isinstance(name, str) or name == _RESERVED_NAME or name.encode(errors="ignore").decode() != name:
            raise ValidationError(f"tensors has the key {name!r}; use Unicode text but {_RESERVED_NAME!r}")
        argument = f"tensors[{name!r}]"
        tensor = as_tensor(value, argument)
        arrays[name], entries[name] = _stored(as_array(codes_of(tensor), argument), argument)
        if isinstance(tensor, CustomTensor):
            _check_loads_back(tensor, argument)
            entries[name]["format"] = {"name": tensor.format.name, "bits": tensor.format.bits}
        elif isinstance(tensor, QTensor):
            q = tensor.quantization
            fields = entries[name]["quantization"] = dict[str, Any](axis=q.axis, block_size=q.block_size)
            zero_type = f"<{'i' if tensor.data_type.signed else 'u'}{tensor.data.itemsize}"
            for field, dtype in ("scale", "<f4"), ("zero_point", zero_type):
                key = f"{name}.{field}"
                while key in tensors:
                    key += "_"
                fields[field], arrays[key] = key, np.asarray(getattr(q, field), dtype)
    container.write(path, arrays, {_METADATA_KEY: json.dumps({"version": VERSION, "tensors": entries})})


def _stored(array: Array, argument: str) -> tuple[Array, Entry]:
    name = array.dtype.name
    if name in _CARRIED:
        dtype, carrier = _CARRIED[name]
        parts = (dtype.itemsize // carrier.itemsize,) if dtype.itemsize > carrier.itemsize else ()
        stored = np.ascontiguousarray(array, dtype).view(carrier).reshape(array.shape + parts)
        return stored, {"dtype": name}
    for dtype in container.DTYPES.values():
        if dtype.name == name:
            return np.asarray(array, dtype, order="C"), {}
    raise ValidationError(
        f"{argument} holds {array.dtype}; use bool, an integer, float16/32/64, complex64/128, "
        "bfloat16 or a one-byte ml_dtypes type"
    )


def load(path: Any) -> dict[str, Tensor]:
    path = _path(path)
    try:
        arrays, metadata = container.read(path)
        if _METADATA_KEY not in metadata:
            return dict(arrays)
        tensors = {name: _restored(name, entry, arrays) for name, entry in _entries(metadata).items()}
    except ValidationError as error:
        raise ValidationError(f"cannot load {path}: {error}") from None
    return tensors | arrays  # What is left was added by another program.


def _entries(metadata: Mapping[str, str]) -> Entry:
    try:
        description = json.loads(metadata[_METADATA_KEY])
    except (ValueError, RecursionError) as error:
        raise ValidationError(f"its description is not JSON ({error})") from None
    version = _field(description, "version", int)
    if version != VERSION:
        advice = "a newer fastk wrote it, so upgrade" if version > VERSION else "it is damaged"
        raise ValidationError(f"it has version {version}, but this fastk reads version {VERSION}: {advice}")
    return _field(description, "tensors", dict)  # type: ignore[no-any-return]


def _field(record: object, name: str, *types: type) -> Any:
    if not isinstance(record, dict) or type(record.get(name)) not in types:
        raise ValidationError(f"its description is damaged: no valid {name!r} in {str(record)[:200]}")
    return record.get(name)


def _taken(arrays: dict[str, Array], name: str) -> Array:
    if name not in arrays:
        raise ValidationError(f"its description needs the tensor {name!r}, which is missing or used twice")
    return arrays.pop(name)


def _restored(name: str, entry: Any, arrays: dict[str, Array]) -> Tensor:
    # Skipping a field that is not understood would hand out codes as if they were values.
    if not isinstance(entry, dict) or not any(
        entry.keys() <= known for known in ({"dtype", "quantization"}, {"format"})
    ):
        raise ValidationError(f"its description of {name!r} is damaged: {str(entry)[:200]}")
    array = _taken(arrays, name)
    if "dtype" in entry:
        array = _viewed(array, _field(entry, "dtype", str), name)
    if "format" in entry:
        format = get_format(_field(entry["format"], "name", str))
        if format.bits != (bits := _field(entry["format"], "bits", int)):
            raise ValidationError(f"{name!r} has {bits} bits, but {format} is registered with {format.bits}")
        return CustomTensor(array, format)
    if "quantization" in entry:
        fields = entry["quantization"]
        parameters = (_taken(arrays, _field(fields, field, str)) for field in ("scale", "zero_point"))
        granularity = (_field(fields, field, int, type(None)) for field in ("axis", "block_size"))
        return QTensor(array, QuantizationInfo(*parameters, *granularity))  # type: ignore[arg-type]
    return array


def _viewed(array: Array, dtype_name: str, name: str) -> Array:
    if dtype_name not in _CARRIED:
        raise ValidationError(f"{name!r} has the type {dtype_name!r}, which the installed ml_dtypes lacks")
    dtype, carrier = _CARRIED[dtype_name]
    paired = dtype.itemsize > carrier.itemsize
    if array.dtype != carrier or (paired and array.shape[-1:] != (2,)):
        raise ValidationError(f"{name!r} is {array.dtype} of shape {array.shape}, which is no {dtype_name}")
    return array.view(dtype)[..., 0] if paired else array.view(dtype)
