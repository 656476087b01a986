"""Writing safetensors: a single file in fastk's own layout, or a Hugging Face folder that transformers loads."""

import copy
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastk.checkpoints import container, declarations, files, folders, layers
from fastk.checkpoints.checkpoint import FLOATS, Storage, Weight
from fastk.checkpoints.compressed_tensors import BLOCKS, ROWS_IN_WORD, TARGETS, WAY_OUT, Compression
from fastk.checkpoints.safetensors_reader import SafetensorsCheckpoint
from fastk.checkpoints.writer import SPARING, ArraySpec, Contents, Decision, Request, Writer, why_ragged
from fastk.core.arrays import Array
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor
from fastk.quantization.schemes.named import SCHEMES
from fastk.quantization.schemes.scheme import Scheme

#: The plain float types that can be a target. Those of 8 bits are written without scales.
_TYPES = {dtype.name: dtype for code, dtype in container.DTYPES.items() if "float" in dtype.name and code != "F8_E8M0"}
#: Parameters that models keep in float32, because bfloat16 would change which expert or state they select.
_PRECISE = re.compile(r"\b(e_score_correction_bias|expert_bias|A_log|dt_bias|inv_freq)$")


class _SafetensorsWriter(Writer):
    def __init__(self, source: SafetensorsCheckpoint, request: Request, what: str, targets: Sequence[str]) -> None:
        super().__init__(request)
        self._source, to = source, request.target
        if to not in targets:
            raise ValidationError(f"{what} converts to {', '.join(targets)}, but not to {request.to}")
        request.refuse(("imatrix", "types", "pure"), "is for GGUF files")
        if to != "int4":
            request.refuse(["zero_points"], f"is for int4, not for {to}")
        if to not in ("int4", "fp8_block"):
            request.refuse(["block"], f"is for int4 and fp8_block; the block of {to} is fixed")
        if request.block not in (None, *BLOCKS):
            raise ValidationError(f"--block is {request.block!r}; use {', '.join(map(str, BLOCKS))}")
        self._target = _TYPES[to] if to in _TYPES else _scheme(request)
        self._is_narrow = to not in FLOATS
        if self._is_narrow and not request.unchecked and _is_adapter(source):
            raise ValidationError(
                f"{source.path} is an adapter, such as a LoRA, and loaders take those only in floats; convert it to "
                f"bfloat16 or float16, or merge it into its model first. {WAY_OUT}"
            )

    def why_left(self, name: str, weight: Weight) -> str | None:
        return (layers.role(name, weight.shape) if weight.size else layers.NOT_LINEAR) if self._is_narrow else None

    def storage(self, name: str, weight: Weight) -> Storage:
        return self._target

    def kept(self, weight: Weight, reason: str) -> Storage:
        if isinstance(weight.storage, np.dtype) and weight.storage in container.DTYPES.values():
            return weight.storage
        if str(weight.storage) == "complex128":
            raise ValidationError("safetensors has no complex128, so a conversion cannot carry such a tensor")
        return self.float_type if weight.is_real else np.dtype(np.int8)  # The rest are integers of a few bits.

    def _metadata(self) -> dict[str, str]:
        """The source's metadata, without what describes its old type or bytes."""
        was_narrow = any(each.is_real and not each.is_float for each in self._source.weights.values())
        return {
            key: value
            for key, value in self._source.metadata.items()
            if key != "modelspec.hash_sha256"
            if not (was_narrow and (declarations.HEADER_KEY.search(key) or re.fullmatch(r"\S*f(loat|p)8\w*", value)))
        }


class FileWriter(_SafetensorsWriter):
    """A file in fastk's own layout, which takes any scheme."""

    def __init__(self, source: SafetensorsCheckpoint, request: Request) -> None:
        super().__init__(source, request, "a safetensors file", [*SCHEMES, *_TYPES])
        self._entries: dict[str, files.Entry] = {}
        if isinstance(self._target, Scheme) and not request.unchecked and folders.is_loaded_with_folder(source.path):
            raise ValidationError(
                f"{source.path.name} is one file of a model, and beside its {folders.CONFIG} a loader would take the "
                f"codes for values; convert the folder, {source.path.parent}. {WAY_OUT}"
            )

    def why_left(self, name: str, weight: Weight) -> str | None:
        target = self._target
        if (reason := super().why_left(name, weight)) or not isinstance(target, Scheme):
            return reason
        if len(weight.shape) != 2:
            return layers.NOT_LINEAR
        return why_ragged(weight, int(target.block_shape[-1])) if target.is_interleaved else None

    def stored(self, decision: Decision, rows: QTensor) -> dict[str, Array]:
        arrays, entry = files.stored(decision.name, rows, self._source)
        self._entries.setdefault(decision.name, entry)  # The first call is for the whole tensor, not for a slab.
        return arrays

    def contents(self, decisions: Sequence[Decision], specs: Mapping[str, Mapping[str, ArraySpec]]) -> Contents:
        arrays = {key: spec for each in specs.values() for key, spec in each.items()}
        file = container.described(arrays, files.described(self._entries, self._metadata()))
        notes = ["Only fastk reads this file's schemes. For transformers, convert the model's folder."]
        return Contents({"": file}, notes=notes if self._entries else [])


class FolderWriter(_SafetensorsWriter):
    """A folder in plain floats, or in the layout of compressed-tensors."""

    def __init__(self, source: SafetensorsCheckpoint, request: Request) -> None:
        super().__init__(source, request, "a folder", [*TARGETS, *FLOATS])
        self._compression = None
        sizes = (
            each.size for name, each in source.weights.items() if layers.role(name, each.shape) == layers.EMBEDDING
        )
        self._largest_embedding = max(sizes, default=0)
        if isinstance(self._target, np.dtype):
            self.float_type = self._target
            if source.declared.moe_sparsity:
                raise ValidationError(
                    "its moe_sparsity_config says which experts were pruned, and only a quantized model can declare "
                    f"that; convert it to {', '.join(TARGETS)}"
                )
            return
        if source.config is None:
            raise ValidationError(f"{source.path} has no {folders.CONFIG} in which to declare {self._target}")
        self.float_type, model_type = _float_type(source), str(source.config.get("model_type"))
        self._compression = Compression(self._target, model_type, source.weights, self.float_type.name)
        if not request.unchecked:
            self._compression.check_model()

    def decide(self, weights: Mapping[str, Weight]) -> list[list[Decision]]:
        groups = super().decide(weights)
        if self._compression and self._compression.has_one_block:
            used = {each.storage for group in groups for each in group if not each.reason}
            smallest = next(each for each in reversed(self._compression.schemes) if each in used)
            groups = [[each if each.reason else replace(each, storage=smallest) for each in group] for group in groups]
        if self._compression and not self.request.unchecked:
            self._compression.check_experts([each for group in groups for each in group])
        return groups

    def groups(self, weights: Mapping[str, Weight]) -> list[list[str]]:
        return layers.fused(weights) if self._compression else super().groups(weights)

    def why_left(self, name: str, weight: Weight) -> str | None:
        if self._compression:
            return super().why_left(name, weight) or self._compression.why_left(name, weight)
        is_precise = weight.has(np.dtype(np.float32)) and _PRECISE.search(name) and self.float_type.itemsize < 4
        return "kept in float32 by its model" if is_precise else None

    def storage(self, name: str, weight: Weight) -> Storage:
        return self._compression.scheme_for(weight) if self._compression else self._target

    def kept(self, weight: Weight, reason: str) -> Storage:
        storage = super().kept(weight, reason)
        # In float32 these can outweigh all the rest. Loaders widen them again, to the type in the configuration.
        is_vocabulary = reason in (layers.EMBEDDING, layers.HEAD) and weight.size >= self._largest_embedding
        has_4_bits = isinstance(self._target, Scheme) and self._target.bits == 4
        return _TYPES["bfloat16"] if has_4_bits and is_vocabulary and str(storage) == "float32" else storage

    def default_method(self, storage: Storage) -> str:
        # These follow the KL divergence of a real model, which gains most from a search where scales are coarse.
        if str(storage) in ("mxfp4", "mxfp8", "nvfp4"):
            return "mse"
        return SPARING if self.request.zero_points else "minmax"

    def rows_together(self, storage: Storage) -> int:
        return ROWS_IN_WORD if getattr(storage, "zero_point", False) else super().rows_together(storage)

    def stored(self, decision: Decision, rows: QTensor) -> dict[str, Array]:
        assert self._compression
        arrays = self._compression.stored(decision.weight.shape, rows)
        return {decision.name + suffix: array for suffix, array in arrays.items()}

    def contents(self, decisions: Sequence[Decision], specs: Mapping[str, Mapping[str, ArraySpec]]) -> Contents:
        source, index_file = self._source, self._source.weight_files.index_file
        assert source.folder
        shards: dict[str, dict[str, ArraySpec]] = {}
        for decision in decisions:
            shard = folders.plain_name(source.shard_of[decision.name].relative_to(source.folder).as_posix())
            shards.setdefault(shard, {}).update(specs[decision.name])
        metadata = {"format": "pt", **self._metadata()}
        contents = Contents({shard: container.described(each, metadata) for shard, each in shards.items()})
        if index_file or len(shards) > 1:
            index = {
                "metadata": {"total_size": sum(spec.nbytes for each in shards.values() for spec in each.values())},
                "weight_map": {key: shard for shard, each in shards.items() for key in each},
            }
            name = folders.plain_name(index_file.name) if index_file else "model.safetensors.index.json"
            contents.texts[name] = _as_json(index)
        if source.config is not None:
            contents.texts[folders.CONFIG] = _as_json(self._new_config(source.config, decisions, contents.notes))

        others, outdated = folders.other_files(source.folder, source.weight_files)
        contents.copies = {name: file for name, file in others.items() if name not in contents.texts}
        if outdated:
            contents.notes.append(f"Not copied, since they hold or describe the old weights: {', '.join(outdated)}.")
        if unconverted := [name for name in contents.copies if name.endswith(folders.WEIGHT_SUFFIXES)]:
            contents.notes.append(f"Copied without converting any weights in them: {', '.join(unconverted)}.")
        return contents

    def _new_config(self, old: dict[str, Any], decisions: Sequence[Decision], notes: list[str]) -> dict[str, Any]:
        config, type_name = copy.deepcopy(old), self.float_type.name
        for place in _configurations(config):
            for key in declarations.KEYS:
                if isinstance(place.get(key), dict):
                    del place[key]
        if not (config.get("dtype") or config.get("torch_dtype")):
            config |= {"dtype": type_name, "torch_dtype": type_name}  # The new name, and that of transformers 4.
        if self._compression:
            config["quantization_config"] = self._compression.config(decisions, notes)
            if moe_sparsity := self._source.declared.moe_sparsity:
                config["quantization_config"]["moe_sparsity_config"] = moe_sparsity
            return config
        for place in _configurations(config):
            place |= {key: type_name for key in ("dtype", "torch_dtype") if key in place}
        return config


def _scheme(request: Request) -> Scheme:
    """The target, with what --block and --zero-points ask for."""
    scheme = SCHEMES[request.target]
    if request.block:
        scheme = scheme.replace(block_shape=(request.block,) * len(scheme.block_shape), name=request.target)
    if request.zero_points:
        scheme = scheme.replace(code_type="uint4", zero_point=True, peak=None, name=request.target)
    return scheme


def _is_adapter(source: SafetensorsCheckpoint) -> bool:
    """Whether most matrices are an adapter's. A whole model may have a few such layers of its own."""
    matrices = [name for name, weight in source.weights.items() if len(weight.shape) > 1]
    is_named = all(file.path.name.startswith("adapter_model") for file in source.files)
    return is_named or 2 * sum(bool(re.search(layers.IN_ADAPTER, name)) for name in matrices) > len(matrices)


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
