"""Writing a Hugging Face folder that transformers loads: plain, or through compressed-tensors."""

import copy
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np

from fastk.checkpoints import architectures, container, declarations, layers
from fastk.checkpoints.compressed_tensors import IN_BLOCK, TARGETS, Compression
from fastk.checkpoints.safetensors_reader import CONFIG, INDEX_SUFFIX, MODELOPT_CONFIG, SafetensorsCheckpoint
from fastk.checkpoints.weights import FLOATS, Weight
from fastk.checkpoints.writer import ArraySpec, Contents, Decision, TensorFile, Writer, named_scheme
from fastk.core.arrays import Array
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor

#: The same weights in other forms, and records of the old quantization. A loader might take them for the new ones.
_OUTDATED = (
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "consolidated*", "model[.-]*safetensors*"),
    *("*.onnx", "*.onnx?data", "*.gguf", "*.tflite", "optimizer.pt", "checkpoint-*", MODELOPT_CONFIG, "recipe.yaml"),
    *("onnx", "openvino", "coreml", "metal", "original"),
)
#: Parameters that models keep in float32, because bfloat16 would change which expert or state they select.
_PRECISE = re.compile(r"\b(e_score_correction_bias|expert_bias|A_log|dt_bias|inv_freq)$")


class FolderWriter(Writer):
    minds_fusion = True

    def __init__(self, source: SafetensorsCheckpoint, to: str, block: int | None, *, checked: bool) -> None:
        """If it is `checked`, a model that transformers may load wrongly is refused."""
        self._source, self._config, self._checked = source, source.config or {}, checked
        self._model_type, self._compression = str(self._config.get("model_type")), None
        self._is_language_model = any(name.endswith("embed_tokens.weight") for name in source)
        if to in FLOATS:
            self.target = self.float_type = FLOATS[to].dtype
            return
        if to not in TARGETS:
            raise ValidationError(f"a folder converts to {', '.join([*TARGETS, *FLOATS])}, but not to {to}")
        if source.config is None:
            raise ValidationError(f"{source.path} has no {CONFIG} in which to declare {to}; convert its files singly")
        if checked:
            architectures.check_model(self._model_type, source.weights)
        self._compression = Compression(to, named_scheme(to, block))
        self.target, self.float_type = self._compression.scheme, _float_type(source)
        if to in ("mxfp4", "mxfp8"):  # The OCP rule clips large weights, which compressed-tensors' own rounding avoids.
            self.method = "mse"

    def why_left(self, name: str, weight: Weight) -> str | None:
        if self._compression is None:
            is_precise = weight.has(np.dtype(np.float32)) and _PRECISE.search(name) and self.float_type.itemsize < 4
            return "kept in float32 by its model" if is_precise else None
        if len(weight.shape) != 2 or not name.endswith(".weight"):
            return "experts in one tensor, which is no linear layer" if "expert" in name else layers.NOT_LINEAR
        if not re.match(IN_BLOCK, layers.layer_of(name)):
            return "outside the model's repeated blocks"
        if self._is_language_model and re.match(layers.IN_TOWER, name):
            return layers.TOWER
        return self._compression.why_left(weight)

    def stored(self, decision: Decision, rows: QTensor) -> dict[str, Array]:
        assert self._compression
        arrays = self._compression.stored(decision.weight.shape, rows)
        return {decision.name + suffix: array for suffix, array in arrays.items()}

    def contents(self, decisions: Sequence[Decision], specs: Mapping[str, Mapping[str, ArraySpec]]) -> Contents:
        source = self._source
        assert source.folder
        if self._compression and self._checked:
            architectures.check_experts(decisions, self._compression.name)
        shards: dict[str, dict[str, ArraySpec]] = {}
        for decision in decisions:
            shard = source.shard_of[decision.name].relative_to(source.folder).as_posix()
            shards.setdefault(shard, {}).update(specs[decision.name])
        metadata = {"format": "pt", **source.metadata}
        contents = Contents({shard: TensorFile(*container.header(each, metadata)) for shard, each in shards.items()})
        if source.index or len(shards) > 1:
            index = {
                "metadata": {"total_size": sum(spec.nbytes for each in shards.values() for spec in each.values())},
                "weight_map": {key: shard for shard, each in shards.items() for key in each},
            }
            contents.texts[source.index.name if source.index else f"model{INDEX_SUFFIX}"] = _as_json(index)
        if source.config is not None:
            contents.texts[CONFIG] = _as_json(self._new_config(decisions))
        self._add_other_files(source.folder, contents)
        return contents

    def _new_config(self, decisions: Sequence[Decision]) -> dict[str, Any]:
        config, type_name = copy.deepcopy(self._config), self.float_type.name
        for place in _configurations(config):
            for key in declarations.KEYS:
                if isinstance(place.get(key), dict):
                    del place[key]
        if self._compression:
            declared = self._compression.config(decisions)
            # When it decodes later, compressed-tensors makes bfloat16 of these schemes, whatever the model's type.
            is_other_type = self._compression.has_byte_scales and type_name != "bfloat16"
            if is_other_type or architectures.must_decode_on_load(self._model_type, self._source):
                declared["dequantize"] = True
            return config | {"quantization_config": declared}
        if not config.keys() & {"dtype", "torch_dtype"}:
            config |= {"dtype": type_name, "torch_dtype": type_name}  # The new name, and that of transformers 4.
        for place in _configurations(config):
            place |= {key: type_name for key in ("dtype", "torch_dtype") if key in place}
        return config

    def _add_other_files(self, folder: Path, contents: Contents) -> None:
        written = {*contents.files, *contents.texts, *(file.path.name for file in self._source.files)}
        outdated = []
        for entry in sorted(folder.glob("[!.]*")):
            if entry.name in written:
                continue
            if any(fnmatch(entry.name, pattern) for pattern in _OUTDATED):
                outdated.append(entry.name)
                continue
            for file in filter(Path.is_file, [entry, *entry.rglob("*")]):
                if (name := file.relative_to(folder).as_posix()) not in written:
                    contents.copies[name] = file
        if outdated:
            contents.notes.append(f"Not copied, since they hold or describe the old weights: {', '.join(outdated)}.")


def _float_type(source: SafetensorsCheckpoint) -> np.dtype[Any]:
    """The float type in which the model computes: as its configuration says, or else as most of its tensors are."""
    named = [place.get(key) for place in _configurations(source.config or {}) for key in ("dtype", "torch_dtype")]
    found = Counter(weight.storage.name for weight in source.weights.values() if isinstance(weight.storage, np.dtype))
    names = [*map(str, named), *(name for name, _ in found.most_common()), "bfloat16"]
    return next(FLOATS[name].dtype for name in names if name in FLOATS)


def _configurations(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A configuration, and those of its parts, such as a vision tower."""
    yield config
    for key, value in list(config.items()):
        if isinstance(value, dict) and key not in declarations.KEYS:
            yield from _configurations(value)


def _as_json(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"
