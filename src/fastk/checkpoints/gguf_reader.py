"""Reading a GGUF file, or the parts of a split one.

The `gguf` package supplies the types and their sizes. Its reader makes NumPy arrays for each token of the vocabulary,
which takes seconds and hundreds of megabytes, so the header is walked here and a value is decoded when it is asked for.
"""

import math
import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType

from fastk.checkpoints.checkpoint import Checkpoint, Storage, Weight
from fastk.checkpoints.disk import GGUF, MappedFile, container_of, reading
from fastk.core.arrays import Array
from fastk.core.data_type import element_type
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor
from fastk.quantization.schemes.named import get_scheme

_PLAIN = {"F16": "float16", "F32": "float32", "F64": "float64", "BF16": "bfloat16"}
_PLAIN |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_IN_BLOCKS = "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"
_BLOCKS = {name: name.lower() for name in _IN_BLOCKS}
#: fastk's name for each type that it reads.
LABELS = {TensorType[name]: label for name, label in (_PLAIN | _BLOCKS | {"MXFP4": "gguf_mxfp4"}).items()}
_NUMBERS = {code: np.dtype(scalar).newbyteorder("<") for code, scalar in gguf.GGUFReader.gguf_scalar_to_np.items()}
_LENGTH = struct.Struct("<Q")
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class _Cursor:
    """Reads a header's fields in turn. Running off the end raises `struct.error`."""

    def __init__(self, data: Any) -> None:
        self.data, self.position = data, 0

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack("<" + codes, self.take(struct.calcsize("<" + codes)))

    def take(self, size: int) -> bytes:
        start = self.position
        self._advance(size)
        return bytes(self.data[start : self.position])

    def text(self) -> str:
        return self.take(*self.numbers("Q")).decode(errors="surrogateescape")

    def values(self, code: int, count: int) -> list[Any]:
        if code == ValueType.STRING:
            return [self.text() for _ in range(count)]
        if code == ValueType.ARRAY:
            return [self.values(*self.numbers("IQ")) for _ in range(count)]
        return list(np.frombuffer(self.take(count * _NUMBERS[code].itemsize), _NUMBERS[code]).tolist())

    def skip(self, code: int, count: int) -> None:
        if code == ValueType.STRING:
            data, end, length_at = self.data, self.position, _LENGTH.unpack_from
            for _ in range(self.plausible(count)):
                end += 8 + length_at(data, end)[0]
            self._advance(end - self.position)
        elif code == ValueType.ARRAY:
            for _ in range(self.plausible(count)):
                self.skip(*self.numbers("IQ"))
        else:
            self._advance(count * _NUMBERS[code].itemsize)

    def plausible(self, count: int) -> int:
        """`count`, unless the rest of the file is too short for that many records of at least 8 bytes."""
        if self.position + count * _LENGTH.size > len(self.data):
            raise struct.error
        return count

    def _advance(self, size: int) -> None:
        self.position += size
        if self.position > len(self.data):
            raise struct.error


class Metadata(Mapping[str, Any]):
    """A header's values as Python numbers, strings and lists."""

    def __init__(self, encoded: dict[str, bytes]) -> None:
        #: Each value's type and bytes, as they are in the file.
        self.encoded = encoded

    def __getitem__(self, key: str) -> Any:
        cursor = _Cursor(self.encoded[key])
        return cursor.values(cursor.numbers("I")[0], 1)[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self.encoded)

    def __len__(self) -> int:
        return len(self.encoded)

    def __repr__(self) -> str:
        return repr(dict(self))

    @property
    def alignment(self) -> int:
        alignment = self.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise ValidationError(f"its alignment is {alignment!r}, which is no power of two")
        return alignment


class GGUFCheckpoint(Checkpoint):
    is_gguf = True
    metadata: Metadata

    def __init__(self, path: Path) -> None:
        files = [MappedFile(path)]
        metadata, weights = _contents(files[0])
        if (count := metadata.get("split.count", 0)) not in (0, 1):
            if not (part := _PART.fullmatch(path.name)) or int(part[2]) != count:
                raise ValidationError(f"it is one of {count} parts, but not named like model-00001-of-00002.gguf")
            files = [MappedFile(path.with_name(f"{part[1]}-{n + 1:05}-of-{part[2]}.gguf")) for n in range(count)]
            parts = [_contents(file) for file in files]
            metadata, weights = parts[0][0], {name: weight for _, each in parts for name, weight in each.items()}
            if len(weights) != metadata.get("split.tensors.count"):
                raise ValidationError("its parts do not belong together: they hold another number of tensors")
        super().__init__(path, files, weights, metadata)


class ImportanceMatrix:
    """A file of llama-imatrix. For each matrix it has the sums of the squares of its inputs, and their number."""

    def __init__(self, path: Path, weights: Mapping[str, Weight]) -> None:
        path.stat()
        with reading(path):
            if container_of(path) != GGUF:
                raise ValidationError(
                    "it is not in GGUF; `llama-imatrix --in-file OLD -o NEW.gguf` converts an old one"
                )
            file = GGUFCheckpoint(path)
            self.path, self.metadata = path, file.metadata
            #: For each tensor that has any, the importance of its columns: one row, or one for each expert.
            self.columns = {name: _columns(file, name, x) for name, x in weights.items() if f"{name}.in_sum2" in file}
            if not self.columns:
                raise ValidationError("it has no importance for any tensor of this model")


def _columns(file: GGUFCheckpoint, name: str, weight: Weight) -> Array:
    sums, counts = np.asarray(file[f"{name}.in_sum2"], np.float32), np.ravel(file.get(f"{name}.counts", []))
    if not weight.shape or sums.size != math.prod(weight.shape[:-2]) * weight.shape[-1]:
        raise ValidationError(
            f"it is for another model: it has {sums.size} numbers for {name}, of shape {weight.shape}"
        )
    sums = sums.reshape(-1, weight.shape[-1])
    if counts.size not in (1, len(sums)) or not (np.isfinite(sums).all() and (sums >= 0).all()):
        raise ValidationError(f"its entry for {name} is damaged, or is negative or not finite")
    # An expert that no token reached has no data, so all of its columns count alike.
    means: Array = np.where(counts[:, None] > 0, sums / np.maximum(counts[:, None], 1), 1).astype(np.float32)
    return means


def _contents(file: MappedFile) -> tuple[Metadata, dict[str, Weight]]:
    cursor, encoded, records = _Cursor(file.bytes), {}, {}
    try:
        magic, version, tensor_count, value_count = cursor.numbers("IIQQ")
        if magic != gguf.GGUF_MAGIC:
            raise ValidationError(f"{file.path.name} is not a GGUF file")
        if version not in gguf.READER_SUPPORTED_VERSIONS:
            which = f"version {version}" if version & 0xFFFF else "big-endian"
            raise ValidationError(f"it is {which} GGUF; fastk reads little-endian versions 2 and 3")
        for _ in range(cursor.plausible(value_count)):
            key, start = cursor.text(), cursor.position
            cursor.skip(cursor.numbers("I")[0], 1)
            if key in encoded:
                raise ValidationError(f"its header is damaged: it has the key {key!r} twice")
            encoded[key] = file.bytes[start : cursor.position]
        for _ in range(cursor.plausible(tensor_count)):
            name, (rank,) = cursor.text(), cursor.numbers("I")
            if name in records or rank > 4:
                raise ValidationError(f"its header is damaged at the tensor {name!r}")
            *extents, code, offset = cursor.numbers(f"{rank}QIQ")
            # An empty tensor sorts before the one with which it shares its offset.
            records[name] = offset, all(extents), name, tuple(reversed(extents)), code
    except (struct.error, KeyError, OverflowError, RecursionError):
        raise ValidationError(f"the header of {file.path.name} is truncated or damaged") from None
    metadata = Metadata(encoded)
    end = start = cursor.position + -cursor.position % metadata.alignment
    weights, ordered = {}, sorted(records.values(), key=lambda record: record[:2])
    limits = [*(start + record[0] for record in ordered[1:]), len(file.bytes)]
    for (offset, _, name, shape, code), limit in zip(ordered, limits, strict=False):
        if start + offset < end or offset % metadata.alignment:
            raise ValidationError(f"its header is damaged: {name} is misaligned or overlaps another tensor")
        if code in LABELS:
            weights[name] = _weight(file, name, shape, code, start + offset)
        else:
            weights[name] = _unreadable(name, shape, code, max(limit - start - offset, 0))
        end = start + offset + weights[name].nbytes
    return metadata, weights


def _unreadable(name: str, shape: tuple[int, ...], code: int, room: int) -> Weight:
    """A tensor that can only be listed. If even the gguf package lacks its type, it is taken to fill its `room`."""
    label = {each.value: each.name for each in TensorType}.get(code, f"number {code}")

    def refuse() -> NoReturn:
        raise ValidationError(f"{name} has the GGUF type {label}; fastk reads {', '.join(x.name for x in LABELS)}")

    if code in gguf.GGML_QUANT_SIZES:
        block, block_bytes = gguf.GGML_QUANT_SIZES[code]
        room = math.prod(shape) // block * block_bytes
    return Weight(shape, label.lower(), room, refuse)


def _weight(file: MappedFile, name: str, shape: tuple[int, ...], code: int, offset: int) -> Weight:
    if isinstance(storage := storage_of(code), np.dtype):
        return Weight.of(file.array(name, offset, storage, shape))
    block, block_bytes = gguf.GGML_QUANT_SIZES[code]
    if not shape or shape[-1] % block:
        raise ValidationError(f"its header is damaged: {name} has the shape {shape}, but blocks of {block}")
    blocks = file.array(name, offset, np.uint8, (*shape[:-1], shape[-1] // block * block_bytes))
    return Weight.of(QTensor.from_packed(storage, shape, blocks))


def storage_of(code: int) -> Storage:
    return element_type(LABELS[code]).dtype if TensorType(code).name in _PLAIN else get_scheme(LABELS[code])
