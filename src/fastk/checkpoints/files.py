"""What fastk adds to a safetensors file: a versioned description of each tensor (docs/files.md)."""

import json
import math
import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from fastk.checkpoints import container
from fastk.checkpoints.checkpoint import Weight
from fastk.checkpoints.disk import OpenFile, as_path
from fastk.core.arrays import Array, as_array
from fastk.core.data_type import DataType, Format, element_type
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import as_index
from fastk.core.status import ValidationError
from fastk.core.tensor_info import check_shape
from fastk.core.tensors import CustomTensor, QTensor, Tensor, as_tensor, codes_of
from fastk.formats.registry import get_format
from fastk.quantization.packing.tensor import PackedTensor, from_packed
from fastk.quantization.packing.units import pack_bits, unpack_bits
from fastk.quantization.schemes.named import SCHEMES, get_scheme
from fastk.quantization.schemes.reading import PackedArrays
from fastk.quantization.schemes.scheme import Scheme
from fastk.system.atomic import replacing
from fastk.system.float_mode import in_ieee_mode

VERSION = 2
METADATA_KEY = "fastk"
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


class Tensors(dict[str, Tensor]):
    """A file's tensors, with the `metadata` that other programs keep in it."""

    metadata: dict[str, str]


def _format_entry(format: Format, codes: Array, argument: str) -> Entry:
    """The entry for a format. A file holds only its name, so `codes` must mean the same in its present definition."""
    current = get_format(format.name)
    if current is not format and not (
        current.bits == format.bits
        and np.array_equal(CustomTensor(codes, format), CustomTensor(codes, current), equal_nan=True)
    ):
        raise ValidationError(f"{argument} is in an earlier definition of {current}; cast it to the present one")
    return {"name": format.name, "bits": format.bits}


def _is_text(value: object) -> bool:
    """Whether it is a string that UTF-8 can hold, which one with a lone surrogate is not."""
    return isinstance(value, str) and value.encode(errors="ignore").decode() == value


def save(path: Any, tensors: Any, metadata: Any) -> None:
    path = as_path(path)
    if not isinstance(tensors, Mapping):
        raise ValidationError(f"tensors is a {type(tensors).__name__}; use a dict such as {{'name': x}}")
    metadata = (tensors.metadata if isinstance(tensors, Tensors) else {}) if metadata is None else metadata
    if not isinstance(metadata, Mapping) or not all(map(_is_text, (*metadata, *metadata.values()))):
        raise ValidationError(f"metadata is {metadata!r:.200}; use a dict of strings, such as {{'format': 'pt'}}")
    arrays: dict[str, Array] = {}
    entries: dict[str, Entry] = {}
    for name, value in tensors.items():
        if not _is_text(name) or name == _RESERVED_NAME:
            raise ValidationError(f"tensors has the key {name!r}; use Unicode text but {_RESERVED_NAME!r}")
        own, entries[name] = stored(name, value, tensors)
        arrays |= own
    layout = container.described(arrays, described(entries, metadata))
    with replacing(path) as temporary, OpenFile(Path(temporary), layout) as file:
        for key in layout.offsets:
            file.write(key, 0, container.bytes_of(arrays[key]))


def described(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> dict[str, str]:
    """`metadata` with the description of the tensors. A file of only plain tensors gets none."""
    others = {key: value for key, value in metadata.items() if key != METADATA_KEY}
    if not any(entries.values()):
        return others
    return others | {METADATA_KEY: json.dumps({"version": VERSION, "tensors": entries})}


def stored(name: str, value: Any, taken: Container[str]) -> tuple[dict[str, Array], Entry]:
    """The arrays that hold a tensor, and its entry. The codes get `name`, and the others names that are not `taken`."""
    argument, parts = f"tensors[{name!r}]", {}
    if type(value) is PackedTensor:
        codes, *others = value.compute().packed
        parts, fields = dict(zip(PackedArrays._fields[1:], others, strict=True)), dict[str, Any](shape=value.shape)
        entry = {"scheme": _scheme_entry(value, argument), "packed": fields}
    else:
        tensor = as_tensor(value, argument)
        codes, entry = _stored_array(as_array(codes_of(tensor), argument), argument)
        if isinstance(tensor, CustomTensor):
            entry["format"] = _format_entry(tensor.format, codes, argument)
        elif isinstance(tensor, QTensor):
            q = tensor.quantization
            fields = entry["quantization"] = {"axis": q.axis, "block_size": q.block_size}
            zero_points = q.values[1] if q.form.has_one_zero_point else q.zero_point
            zero_type = f"<{'i' if tensor.data_type.signed else 'u'}{tensor.data.itemsize}"
            parts = {
                "scale": _narrowest(np.asarray(q.scale, np.float32)),
                "zero_point": np.asarray(zero_points, zero_type) if np.any(zero_points) else None,
            }
    arrays = {name: codes}
    for field, part in parts.items():
        if part is not None:
            key = f"{name}.{field}"
            while key in taken:
                key += "_"
            fields[field], arrays[key] = key, part
    return arrays, entry


@in_ieee_mode
def _narrowest(scales: Array) -> Array:
    """Float32 scales as float16 or bfloat16, if either holds them all exactly."""
    with np.errstate(all="ignore"):
        narrow = [scales.astype(dtype) for dtype in (np.float16, ml_dtypes.bfloat16)]
    return next((each for each in narrow if np.array_equal(each.astype(np.float32), scales)), scales)


def _scheme_entry(t: PackedTensor, argument: str) -> str | Entry:
    scheme = t.scheme
    if scheme.name in SCHEMES and SCHEMES[scheme.name] == scheme:
        return scheme.name
    fields = {name: str(value) if isinstance(value, DataType) else value for name, value in scheme.fields.items()}
    if isinstance(format := scheme.code_type, Format):
        fields["code_type"] = _format_entry(format, np.arange(1 << format.bits, dtype=format.dtype), argument)
    return fields


def _bits(dtype_name: str) -> int:
    """The bits of a type that files pack, or 0 for any other type."""
    return next((each.bits for each in DataType if each.dtype_name == dtype_name and 1 < each.bits < 8), 0)


def _stored_array(array: Array, argument: str) -> tuple[Array, Entry]:
    name = array.dtype.name
    if array.dtype in container.PACKED_DTYPES.values() and array.size * _bits(name) % 8 == 0:
        return array, {}
    if bits := _bits(name):
        return pack_bits(array.reshape(-1), bits), {"dtype": name, "shape": array.shape}
    if name in _CARRIED:
        dtype, carrier = _CARRIED[name]
        parts = (dtype.itemsize // carrier.itemsize,) if dtype.itemsize > carrier.itemsize else ()
        return np.ascontiguousarray(array, dtype).view(carrier).reshape(array.shape + parts), {"dtype": name}
    for dtype in container.DTYPES.values():
        if dtype.name == name:
            return np.asarray(array, dtype), {}
    raise ValidationError(
        f"{argument} holds {array.dtype}; use bool, an integer, float16/32/64, complex64/128, "
        "bfloat16 or a one-byte ml_dtypes type"
    )


def load(path: Any) -> Tensors:
    path = as_path(path)
    try:
        stored, metadata = _read(path)
        tensors = Tensors(restored(stored, metadata))
    except ValidationError as error:
        raise ValidationError(f"cannot load {path}: {error}") from None
    tensors.metadata = {key: value for key, value in metadata.items() if key != METADATA_KEY}
    return tensors


def _read(path: Path) -> tuple[dict[str, Weight], dict[str, str]]:
    """The file's arrays, each in memory of its own."""

    def take(offset: int, size: int) -> Array:
        file.seek(offset)
        return np.fromfile(file, np.uint8, size)

    while True:
        with path.open("rb") as file:
            contents = container.read(path, take)
            # The library opens the path again, and `save` may have replaced the file in between.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return contents


def restored(stored: Mapping[str, Weight], metadata: Mapping[str, str]) -> dict[str, Tensor]:
    """The tensors that a file's arrays and description make. A scheme's arrays are neither copied nor read."""
    left = {name: np.asarray(weight.tensor()) for name, weight in stored.items()}
    entries = _entries(metadata[METADATA_KEY]) if METADATA_KEY in metadata else {}
    tensors = {name: _restored(name, entry, left) for name, entry in entries.items()}
    return tensors | left  # What is left was added by another program.


def _entries(text: str) -> Entry:
    try:
        description = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValidationError(f"its description is not JSON ({error})") from None
    version = _field(description, "version", int)
    if not 1 <= version <= VERSION:
        advice = "a newer fastk wrote it, so upgrade" if version > VERSION else "it is damaged"
        raise ValidationError(f"it has version {version}, but this fastk reads up to version {VERSION}: {advice}")
    return _field(description, "tensors", dict)  # type: ignore[no-any-return]


def _field(record: object, name: str, *types: type) -> Any:
    if not isinstance(record, dict) or type(record.get(name)) not in types:
        raise ValidationError(f"its description is damaged: no valid {name!r} in {str(record)[:200]}")
    return record.get(name)


def _taken(arrays: dict[str, Array], name: str) -> Array:
    if name not in arrays:
        raise ValidationError(f"its description needs the tensor {name!r}, which is missing or used twice")
    return arrays.pop(name)


def _parts(fields: Any, arrays: dict[str, Array]) -> dict[str, Array]:
    return {name: _taken(arrays, _field(fields, name, str)) for name in PackedArrays._fields[1:] if name in fields}


def _format(fields: Any, name: str) -> Any:
    format = get_format(_field(fields, "name", str))
    if format.bits != (bits := _field(fields, "bits", int)):
        raise ValidationError(f"{name!r} has {bits} bits, but {format} is registered with {format.bits}")
    return format


def _scheme(fields: Any, name: str) -> Scheme:
    if isinstance(fields, str):
        return get_scheme(fields)
    if fields.keys() != SCHEMES["int8"].fields.keys():
        raise ValidationError(f"its description of {name!r} is damaged: {str(fields)[:200]}")
    code_type = _field(fields, "code_type", str, list, dict)
    return Scheme(**fields | {"code_type": _format(code_type, name) if isinstance(code_type, dict) else code_type})


def _restored(name: str, entry: Any, arrays: dict[str, Array]) -> Tensor:
    # Skipping a field that is not understood would hand out codes as if they were values.
    if not isinstance(entry, dict) or not any(
        entry.keys() <= known for known in ({"dtype", "shape", "quantization"}, {"format"}, {"scheme", "packed"})
    ):
        raise ValidationError(f"its description of {name!r} is damaged: {str(entry)[:200]}")
    array = _taken(arrays, name)
    if entry.keys() & {"scheme", "packed"}:
        scheme, fields = _scheme(_field(entry, "scheme", str, dict), name), _field(entry, "packed", dict)
        return from_packed(scheme, _field(fields, "shape", list), array, **_parts(fields, arrays))
    if "shape" in entry:
        array = _unpacked(array, _field(entry, "dtype", str), _field(entry, "shape", list), name)
    elif "dtype" in entry:
        array = _viewed(array, _field(entry, "dtype", str), name)
    if "format" in entry:
        return CustomTensor(array, _format(entry["format"], name))
    if "quantization" in entry:
        fields = _field(entry, "quantization", dict)
        scale, zero_point = _taken(arrays, _field(fields, "scale", str)), 0
        if "zero_point" in fields:
            zero_point = _taken(arrays, _field(fields, "zero_point", str))  # type: ignore[assignment]
        axis, block_size = (_field(fields, field, int, type(None)) for field in ("axis", "block_size"))
        return QTensor(array, QuantizationInfo(scale, zero_point, axis, block_size))
    return array


def _unpacked(array: Array, dtype_name: str, extents: list[Any], name: str) -> Array:
    shape, bits = tuple([as_index(each, "an extent") for each in extents]), _bits(dtype_name)
    check_shape(shape, 1)
    if not bits or array.dtype != np.uint8 or array.shape != (-(-math.prod(shape) * bits // 8),):
        raise ValidationError(f"{name!r} is {array.dtype} of shape {array.shape}, which is no {dtype_name} of {shape}")
    return unpack_bits(array, bits, math.prod(shape)).view(element_type(dtype_name).dtype).reshape(shape)


def _viewed(array: Array, dtype_name: str, name: str) -> Array:
    if dtype_name not in _CARRIED:
        raise ValidationError(f"{name!r} has the type {dtype_name!r}, which the installed ml_dtypes lacks")
    dtype, carrier = _CARRIED[dtype_name]
    paired = dtype.itemsize > carrier.itemsize
    if array.dtype != carrier or (paired and array.shape[-1:] != (2,)):
        raise ValidationError(f"{name!r} is {array.dtype} of shape {array.shape}, which is no {dtype_name}")
    return array.view(dtype)[..., 0] if paired else array.view(dtype)
