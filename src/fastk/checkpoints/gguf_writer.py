"""Writing a GGUF file that llama.cpp runs, with the source's metadata byte for byte."""

import re
import struct
from collections.abc import Mapping, Sequence

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import LlamaFileType as FileType

from fastk.checkpoints import layers
from fastk.checkpoints.gguf_reader import LABELS, GGUFCheckpoint, storage_of
from fastk.checkpoints.weights import Storage, Weight
from fastk.checkpoints.writer import ArraySpec, Contents, Decision, TensorFile, Writer, why_ragged
from fastk.core.arrays import Array
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor

#: Target -> its tensors' type, and what llama.cpp calls a file that has mostly those.
_TARGETS = {
    "q8_0": (TensorType.Q8_0, FileType.MOSTLY_Q8_0),
    "q4_0": (TensorType.Q4_0, FileType.MOSTLY_Q4_0),
    "q4_1": (TensorType.Q4_1, FileType.MOSTLY_Q4_1),
    "q5_0": (TensorType.Q5_0, FileType.MOSTLY_Q5_0),
    "q5_1": (TensorType.Q5_1, FileType.MOSTLY_Q5_1),
    "q2_k": (TensorType.Q2_K, FileType.MOSTLY_Q2_K),
    "q3_k": (TensorType.Q3_K, FileType.MOSTLY_Q3_K_S),
    "q4_k": (TensorType.Q4_K, FileType.MOSTLY_Q4_K_S),
    "q5_k": (TensorType.Q5_K, FileType.MOSTLY_Q5_K_S),
    "q6_k": (TensorType.Q6_K, FileType.MOSTLY_Q6_K),
    "mxfp4": (TensorType.MXFP4, FileType.MOSTLY_MXFP4_MOE),
    "float16": (TensorType.F16, FileType.MOSTLY_F16),
    "bfloat16": (TensorType.BF16, FileType.MOSTLY_BF16),
    "float32": (TensorType.F32, FileType.ALL_F32),
}
#: Matrices that ggml adds, scales by or convolves with, which it can do in their own type only.
_NOT_MULTIPLIED = re.compile(
    r"conv|altup|laurel|lerp|pos(ition)?_emb|patch_embd|token_types|rel_b|rel_pos|per_layer_model_proj"
    r"|time_mix_(?!(key|value|receptance|gate|output)\.)"
)
_TYPES = {name: code for code, name in LABELS.items()}


class GGUFWriter(Writer):
    def __init__(self, source: GGUFCheckpoint, to: str) -> None:
        to = to.removeprefix("gguf_")
        if to not in _TARGETS:
            raise ValidationError(f"GGUF converts to {', '.join(_TARGETS)}, but not to {to}")
        self._type, self._file_type = _TARGETS[to]
        self._metadata, self.target = source.metadata, storage_of(self._type)

    def why_left(self, name: str, weight: Weight) -> str | None:
        role = layers.role(name, weight.shape)
        if role not in (None, layers.EMBEDDING, layers.HEAD):
            return role
        if not name.endswith("weight") or _NOT_MULTIPLIED.search(name):
            return layers.NOT_LINEAR
        remedy = "" if weight.shape[-1] % 32 else " (q4_0 and q8_0 would fit)"
        return why_ragged(weight, gguf.GGML_QUANT_SIZES[self._type][0], remedy)

    def kept(self, weight: Weight) -> Storage:
        return weight.storage

    def stored(self, decision: Decision, rows: QTensor) -> dict[str, Array]:
        return {decision.name: rows.packed.codes}

    def contents(self, decisions: Sequence[Decision], specs: Mapping[str, Mapping[str, ArraySpec]]) -> Contents:
        values = {key: value for key, value in self._metadata.encoded.items() if not key.startswith("split.")}
        values["general.file_type"] = struct.pack("<II", gguf.GGUFValueType.UINT32, self._file_type)
        if not isinstance(self.target, np.dtype):
            version = struct.pack("<II", gguf.GGUFValueType.UINT32, gguf.GGML_QUANT_VERSION)
            values = {key: value for key, value in values.items() if not key.startswith("quantize.imatrix.")}
            values["general.quantization_version"] = version
        fields = [struct.pack("<IIQQ", gguf.GGUF_MAGIC, gguf.GGUF_VERSION, len(decisions), len(values))]
        fields += [_text(key) + value for key, value in values.items()]
        starts, end, alignment = {}, 0, self._metadata.alignment
        for decision in decisions:
            shape, code = decision.weight.shape[::-1], _TYPES[str(decision.storage)]
            fields += [_text(decision.name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, code, end)]
            starts[decision.name] = end
            end += gguf.GGUFWriter.ggml_pad(specs[decision.name][decision.name].nbytes, alignment)
        header = b"".join(fields)
        first = gguf.GGUFWriter.ggml_pad(len(header), alignment)
        return Contents({"": TensorFile(header, {name: first + start for name, start in starts.items()}, first + end)})


def _text(text: str) -> bytes:
    encoded = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(encoded)) + encoded
