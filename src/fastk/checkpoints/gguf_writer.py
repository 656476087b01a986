"""Writing a GGUF file that llama.cpp runs, with the source's metadata byte for byte."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence

import gguf
import numpy as np
from gguf import GGUFValueType as ValueType
from gguf import LlamaFileType as FileType

from fastk.checkpoints import gguf_presets, layers
from fastk.checkpoints.checkpoint import FLOATS, Storage, Weight
from fastk.checkpoints.disk import TensorFile
from fastk.checkpoints.gguf_presets import ALIASES, FALLBACKS, PRESETS
from fastk.checkpoints.gguf_reader import LABELS, GGUFCheckpoint, ImportanceMatrix, storage_of
from fastk.checkpoints.writer import SPARING, ArraySpec, Contents, Decision, Request, Writer, type_name, why_ragged
from fastk.core.arrays import Array
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor

#: Target -> what llama.cpp calls such a file. Those that are no preset give all matrices one type.
_FILE_TYPES = {preset: FileType[f"MOSTLY_{preset.upper()}"] for preset in PRESETS} | {
    "mxfp4": FileType.MOSTLY_MXFP4_MOE,
    "float16": FileType.MOSTLY_F16,
    "bfloat16": FileType.MOSTLY_BF16,
    "float32": FileType.ALL_F32,
}
_CODES = {label.removeprefix("gguf_"): code for code, label in LABELS.items()}
_MATRIX_TYPES = [name for name in _CODES if not name.startswith("int") and name != "float64"]
#: The types whose scales are always searched for.
_SEARCHED = *FALLBACKS, "iq4_nl"
#: The shortest block of any quantized type.
_BLOCK = 32


class GGUFWriter(Writer):
    def __init__(self, source: GGUFCheckpoint, request: Request) -> None:
        super().__init__(request)
        request.refuse(("block", "zero_points"), "is for safetensors; each of GGUF's types has its own")
        target = request.target.removeprefix("gguf_")
        self._target = target = ALIASES.get(target, target)
        if target not in _FILE_TYPES:
            raise ValidationError(f"GGUF converts to {', '.join(_FILE_TYPES)}, but not to {request.to}")
        self._metadata, self._architecture = source.metadata, str(source.metadata.get("general.architecture"))
        if request.imatrix and type_name(request.method) == "minmax":
            raise ValidationError("--imatrix guides a search for scales, which --method minmax does not make")
        self._imatrix = ImportanceMatrix(request.imatrix, source.weights) if request.imatrix else None
        #: The type that each matrix is to have, if its width allows.
        self._types = dict.fromkeys(source, PRESETS.get(target, target))
        if target in PRESETS and not request.pure:
            self._types |= gguf_presets.types_of(
                target, source.weights, source.metadata, has_imatrix=bool(self._imatrix)
            )
        self._overridden: set[str] = set()
        for pattern, given in request.types.items():
            self._override(source, pattern, type_name(given).removeprefix("gguf_"))

    def _override(self, source: GGUFCheckpoint, pattern: str, to: str) -> None:
        if to not in _MATRIX_TYPES:
            raise ValidationError(f"--type {pattern}={to} names no type of a tensor; use {', '.join(_MATRIX_TYPES)}")
        names = layers.matching([pattern], list(source), "--type")
        reasons = [gguf_presets.why_protected(name, source.weights[name], self._architecture) for name in sorted(names)]
        if all(reasons):
            raise ValidationError(f"--type {pattern} matches only tensors that must keep their type ({reasons[0]})")
        self._types |= dict.fromkeys(names - self._overridden, to)  # The first pattern wins, as in llama-quantize.
        self._overridden |= names

    def why_left(self, name: str, weight: Weight) -> str | None:
        is_decoded = self._types[name] in FLOATS and not weight.is_float  # What ggml took as codes it takes as floats.
        if not is_decoded and (reason := gguf_presets.why_protected(name, weight, self._architecture)):
            return reason
        if self._target == "mxfp4" and not self.request.pure and name not in self._overridden:
            kind = gguf_presets.kind_of(name)
            return {"embedding": layers.EMBEDDING, "head": layers.HEAD}.get(kind or "") or why_ragged(weight, _BLOCK)
        return None

    def storage(self, name: str, weight: Weight) -> Storage:
        wanted = self._types[name]
        choices = (_CODES[each] for each in (wanted, FALLBACKS.get(wanted, wanted), "float16"))
        return storage_of(next(code for code in choices if weight.shape[-1] % gguf.GGML_QUANT_SIZES[code][0] == 0))

    def kept(self, weight: Weight, reason: str) -> Storage:
        return weight.storage

    def default_method(self, storage: Storage) -> str:
        # The other presets need no search, and without one they have exactly the bytes that llama-quantize writes.
        is_searched = PRESETS.get(self._target) in _SEARCHED and str(storage) != "q8_0"
        return SPARING if is_searched or str(storage) in _SEARCHED else "minmax"

    def importance(self, decision: Decision, span: range) -> Array | None:
        columns = self._imatrix.columns.get(decision.name) if self._imatrix else None
        return None if columns is None else columns[span.start // math.prod(decision.weight.shape[-2:])]

    def stored(self, decision: Decision, rows: QTensor) -> dict[str, Array]:
        return {decision.name: rows.packed.codes}

    def contents(self, decisions: Sequence[Decision], specs: Mapping[str, Mapping[str, ArraySpec]]) -> Contents:
        values = {key: value for key, value in self._metadata.encoded.items() if not key.startswith("split.")}
        values["general.file_type"] = _number(_FILE_TYPES[self._target])
        if any(not isinstance(each.storage, np.dtype) and not each.reason for each in decisions):
            values = {key: value for key, value in values.items() if not key.startswith("quantize.imatrix.")}
            values["general.quantization_version"] = _number(gguf.GGML_QUANT_VERSION)
        if self._imatrix:
            values["quantize.imatrix.file"] = struct.pack("<I", ValueType.STRING) + _text(self._imatrix.path.name)
            values["quantize.imatrix.entries_count"] = _number(len(self._imatrix.columns))
            if chunks := self._imatrix.metadata.encoded.get("imatrix.chunk_count"):
                values["quantize.imatrix.chunks_count"] = chunks
        fields = [struct.pack("<IIQQ", gguf.GGUF_MAGIC, gguf.GGUF_VERSION, len(decisions), len(values))]
        fields += [_text(key) + value for key, value in values.items()]
        starts, end, alignment = {}, 0, self._metadata.alignment
        for decision in decisions:
            shape, code = decision.weight.shape[::-1], _CODES[_label(decision)]
            fields += [_text(decision.name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, code, end)]
            starts[decision.name] = end
            end += gguf.GGUFWriter.ggml_pad(specs[decision.name][decision.name].nbytes, alignment)
        header = b"".join(fields)
        first = gguf.GGUFWriter.ggml_pad(len(header), alignment)
        file = TensorFile(header, {name: first + start for name, start in starts.items()}, first + end)
        return Contents({"": file}, notes=list(self._notes(decisions)))

    def _notes(self, decisions: Sequence[Decision]) -> Iterator[str]:
        converted = [each for each in decisions if not each.reason]
        if others := [each for each in converted if _label(each) != self._types[each.name]]:
            widths = ", ".join(map(str, sorted({each.weight.shape[-1] for each in others})))
            types = ", ".join(sorted(set(map(_label, others))))
            yield f"{len(others)} tensors fall back to {types}, since their type's block does not divide {widths}."
        # llama-imatrix measures the embedding never, and the head only if it is asked to.
        inner = [each.name for each in converted if gguf_presets.kind_of(each.name) not in ("embedding", "head")]
        if self._imatrix and (missing := [name for name in inner if name not in self._imatrix.columns]):
            yield f"{self._imatrix.path.name} has no importance for {len(missing)} tensors, such as {missing[0]}."


def _label(decision: Decision) -> str:
    return str(decision.storage).removeprefix("gguf_")


def _number(number: int) -> bytes:
    return struct.pack("<II", ValueType.UINT32, number)


def _text(text: str) -> bytes:
    encoded = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(encoded)) + encoded
