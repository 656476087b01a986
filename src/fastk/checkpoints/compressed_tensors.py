"""compressed-tensors' way to store and declare quantized weights, and what transformers and vLLM load of it.

A checkpoint does not say which of its matrices belong to `torch.nn.Linear`, the only layer that compressed-tensors
decodes, nor how transformers renames and merges them. A wrong guess would load with random or unscaled weights. So each
model type in `model_types.py` has been converted and loaded, and any other must be built just like Llama.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from fastk.checkpoints import layers, model_types
from fastk.checkpoints.checkpoint import Weight, block_height
from fastk.checkpoints.writer import Decision, why_ragged
from fastk.core.arrays import Array
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor
from fastk.quantization.schemes.named import get_scheme
from fastk.quantization.schemes.scheme import Scheme

#: The sizes of block that loaders take for int4.
BLOCKS = 128, 64, 32
#: The zero points of so many rows share a 32-bit word.
ROWS_IN_WORD = 8
WAY_OUT = "For another loader, --unchecked writes it anyway"

#: Matches the name of a layer inside a numbered block, such as model.layers.0.mlp.up_proj.
_IN_BLOCK = r"(.*\.)?\d+\."
_EXPERT = re.compile(r"\bexperts\.\d+\.")
_STACKED = "experts in one tensor, which is no linear layer"
_CONV1D = {"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp"}
_LIKE_LLAMA = re.compile(r"(model\.)?layers\.\d+\.(self_attn\.([qkvo]|qkv)|mlp\.(gate|up|gate_up|down))_proj\.weight")
#: transformers decodes experts by code of its own, which misses zero points, a tensor scale and blocks of fp8.
_FOR_EXPERTS = "int8", "int4", "fp8", "mxfp4"
#: Layers that vLLM builds without looking at the quantization, and the model types in which the encoder is one.
_PLAIN_IN_VLLM = r"\b(eh_proj|weights_proj|hc_fn|compressor\.w(kv|gate))\.weight$"
_WITH_PLAIN_ENCODER = "granite_speech", "granite_speech_plus", "cohere_asr"
_PACKED_INTEGERS = "pack-quantized"
#: Activations that are scaled for each token at run time, which needs no calibration.
_DYNAMIC_FP8 = {"type": "float", "num_bits": 8, "strategy": "token", "symmetric": True, "dynamic": True}


class _Target(NamedTuple):
    """The fields of `quantization_config` that describe a scheme, apart from its block."""

    format: str
    type: str
    #: Only scales of one byte are declared. Others take the model's type when they are loaded.
    scale_dtype: str | None = None


TARGETS = {
    "int8": _Target(_PACKED_INTEGERS, "int"),
    "int4": _Target(_PACKED_INTEGERS, "int"),
    "fp8": _Target("float-quantized", "float"),
    "fp8_block": _Target("float-quantized", "float"),
    "mxfp4": _Target("mxfp4-pack-quantized", "float", "torch.uint8"),
    "mxfp8": _Target("mxfp8-quantized", "float", "torch.uint8"),
    "nvfp4": _Target("nvfp4-pack-quantized", "float", "torch.float8_e4m3fn"),
}


class Compression:
    """One model in one target, in compressed-tensors' terms."""

    def __init__(self, scheme: Scheme, model_type: str, weights: Mapping[str, Weight], float_type: str) -> None:
        self.name, self._model_type, self._weights = str(scheme), model_type, weights
        self._target = TARGETS[self.name]
        if self._target.format == _PACKED_INTEGERS:  # These count from the middle code, as fastk's unsigned ones do.
            scheme = scheme.replace(code_type=f"uint{scheme.bits}", name=self.name)
        self._is_language_model = any(name.endswith("embed_tokens.weight") for name in weights)
        self._has_stacked_experts = any(_is_stacked(name, weight) for name, weight in weights.items())
        # transformers decodes in the first forward pass, unless it is told to do so while loading. But `generate` runs
        # an encoder without such a pass, and that pass makes bfloat16 of byte scales, whatever the model's type.
        self._is_decoded_on_load = (
            model_type in model_types.DECODED_ON_LOAD
            or any("encoder" in name for name in weights)
            or bool(self._target.scale_dtype and float_type != "bfloat16")
        )
        #: Whether all layers must have one block. That is all that decoding while loading, or merging experts, allows.
        self.has_one_block = self._is_decoded_on_load or any(map(_EXPERT.search, weights))
        #: The schemes to choose from. A layer gets the first whose block divides its width.
        self.schemes = [scheme]
        if self.name == "int4":
            smaller = (block for block in BLOCKS if (block,) < tuple(scheme.block_shape))
            self.schemes += [scheme.replace(block_shape=block, name=self.name) for block in smaller]
        elif self.name == "fp8_block" and not self.has_one_block:  # vLLM takes any block of fp8 to be 128 by 128.
            self.schemes.append(get_scheme("fp8"))
        self._before_others = {name for names in layers.fused(weights) for name in names[:-1]}

    def scheme_for(self, weight: Weight) -> Scheme:
        return next((each for each in self.schemes if not why_ragged(weight, _width(each))), self.schemes[-1])

    def why_left(self, name: str, weight: Weight) -> str | None:
        if _is_stacked(name, weight) or (self._has_stacked_experts and _EXPERT.search(name)):
            return _STACKED
        if len(weight.shape) != 2 or not name.endswith(".weight"):
            return layers.NOT_LINEAR
        if not re.match(_IN_BLOCK, layers.layer_of(name)):
            return "outside the model's repeated blocks"
        if self._is_language_model and re.match(layers.IN_TOWER, name):
            return layers.TOWER
        if re.search(_PLAIN_IN_VLLM, name) or (self._model_type in _WITH_PLAIN_ENCODER and "encoder." in name):
            return "loaded by vLLM only in floats"
        scheme = self.scheme_for(weight)
        is_joined = name in self._before_others or re.search(r"(in_proj|qkv|gate_up)\w*\.weight$", name)
        if is_joined and weight.shape[0] % (height := block_height(scheme)):
            return f"fused by servers, so its rows must be a multiple of {height}"
        return why_ragged(weight, _width(scheme))

    def check_model(self) -> None:
        if self._model_type in _CONV1D:
            raise ValidationError(
                f"{self._model_type} keeps its weights transposed, in Conv1D layers, which compressed-tensors does not "
                "load. It converts to float types"
            )
        for name, weight in {} if self._model_type in model_types.LOADED else self._weights.items():
            is_in_block = _is_matrix(name, weight) and re.match(_IN_BLOCK, layers.layer_of(name))
            if is_in_block and not _LIKE_LLAMA.fullmatch(name) and not layers.role(name, weight.shape):
                raise ValidationError(
                    f"transformers is not known to load a quantized model of the type {self._model_type}, and {name} "
                    f"is not one of Llama's layers. {WAY_OUT}"
                )

    def check_experts(self, decisions: Sequence[Decision]) -> None:
        for decision in decisions:
            # Beside stacked experts, a layer that predicts further tokens may have single ones, which it does not load.
            if not _EXPERT.search(decision.name) or (decision.reason and decision.name.startswith("mtp.")):
                continue
            if self.name not in _FOR_EXPERTS or self.schemes[0].zero_point:
                target = self.name + " with zero points" * self.schemes[0].zero_point
                raise ValidationError(
                    f"transformers would misread experts in {target}, such as {decision.name}; "
                    f"use plain {', '.join(_FOR_EXPERTS)}. {WAY_OUT}"
                )
            if decision.reason and len(decision.weight.shape) == 2:
                raise ValidationError(
                    f"transformers merges experts and needs all of them quantized, but {decision.name} would be left: "
                    f"{decision.reason}. {WAY_OUT}"
                )

    def stored(self, shape: tuple[int, ...], rows: QTensor) -> dict[str, Array]:
        """The arrays, by the suffix that each adds to the weight's name."""
        codes, scale, zero_point, tensor_scale = rows.packed
        arrays = {"_scale": scale.view(np.uint8) if self._target.scale_dtype == "torch.uint8" else scale}
        if zero_point is not None:
            arrays["_zero_point"] = _packed_down_columns(zero_point)
        if tensor_scale is not None:
            divisor = tensor_scale if rows.scheme.tensor_scale == "divides" else 1 / tensor_scale
            arrays["_global_scale"] = np.asarray(divisor, np.float32).reshape(1)
        if self._target.format == _PACKED_INTEGERS:
            return arrays | {"_packed": codes.view("<i4"), "_shape": np.array(shape, "<i8")}
        if rows.scheme.bits == 4:
            return arrays | {"_packed": codes}
        return arrays | {"": codes.view(ml_dtypes.float8_e4m3fn)}

    def config(self, decisions: Sequence[Decision], notes: list[str]) -> dict[str, Any]:
        """The `quantization_config`. What the user should know about it is added to `notes`."""
        converted = {layers.layer_of(each.name): each.storage for each in decisions if not each.reason}
        quantized = list(converted)
        has_fp8_experts = self.name == "fp8" and any(map(_EXPERT.search, quantized))
        if has_fp8_experts:
            notes.append(
                "Activations are declared as fp8 too, scaled at run time, since vLLM has no other fp8 experts."
            )
        groups: dict[str, Any] = {}
        # The first group takes all linear layers. Loaders prefer a match of the name to one of the class.
        for scheme in (each for each in self.schemes if each in converted.values()):
            names = [layer for layer in converted if converted[layer] == scheme]
            groups[f"group_{len(groups)}"] = {
                "targets": _patterns(names, sorted({*quantized} - {*names})) if groups else ["Linear"],
                "weights": self._weights_config(scheme),
                "input_activations": _DYNAMIC_FP8 if has_fp8_experts else None,
                "format": self._target.format,
            }
            if scheme != self.schemes[0]:
                block = "a scale for each row" if scheme.block_shape == "row" else f"blocks of {_width(scheme)}"
                notes.append(f"{len(names)} tensors get {block}, since not all widths allow larger blocks.")
            if block_height(scheme) not in (1, 128):
                notes.append("vLLM reads fp8_block only with the default block of 128.")
        if len(groups) > 1:
            notes.append("To load it with dequantize=True, convert it with a --block that divides every width.")
        return {
            "quant_method": "compressed-tensors",
            "format": self._target.format,
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": _ignored(decisions, quantized),
        } | ({"dequantize": True} if self._is_decoded_on_load else {})

    def _weights_config(self, scheme: Scheme) -> dict[str, Any]:
        fields = {"type": self._target.type, "num_bits": scheme.bits, "symmetric": not scheme.zero_point}
        fields |= {"dynamic": False} | ({"scale_dtype": self._target.scale_dtype} if self._target.scale_dtype else {})
        if scheme.block_shape == "row":
            return fields | {"strategy": "channel"}
        if block_height(scheme) > 1:
            return fields | {"strategy": "block", "block_structure": list(scheme.block_shape)}
        return fields | {"strategy": "tensor_group" if scheme.tensor_scale else "group", "group_size": _width(scheme)}


def _width(scheme: Scheme) -> int:
    """What must divide a layer's width. Even where a block is a row, integers must fill 32-bit words."""
    if isinstance(scheme.block_shape, str):
        return 4 if scheme.name == "int8" else 1
    return scheme.block_shape[-1]


def _is_matrix(name: str, weight: Weight) -> bool:
    return len(weight.shape) == 2 and name.endswith(".weight")


def _is_stacked(name: str, weight: Weight) -> bool:
    """Whether the tensor holds a matrix for each expert."""
    return len(weight.shape) == 3 and bool(re.search(r"expert|moe\b", name)) and not _EXPERT.search(name)


def _packed_down_columns(zero_points: Array) -> Array:
    padded = np.pad(zero_points, ((0, -len(zero_points) % ROWS_IN_WORD), (0, 0))).astype(np.uint32)
    shifts = np.arange(0, 32, 4, dtype=np.uint32)[:, None]
    words: Array = np.bitwise_or.reduce(padded.reshape(-1, ROWS_IN_WORD, padded.shape[1]) << shifts, axis=1)
    return words.view("<i4")


def _ignored(decisions: Sequence[Decision], quantized: Sequence[str]) -> list[str]:
    """Patterns for the linear layers that are not quantized. The loader would otherwise leave them uninitialized.

    A tied head or a new classifier is not in the file, so one pattern covers all that is outside the blocks.
    """
    matrices = [each for each in decisions if _is_matrix(each.name, each.weight)]
    left = [layers.layer_of(each.name) for each in matrices if each.reason not in (None, layers.TOWER, _STACKED)]
    outside = sorted({"lm_head", *(layer for layer in left if not re.match(_IN_BLOCK, layer))})
    # Loaders have names of their own for these, and vLLM treats stacked experts as if they were linear layers.
    kinds = {
        layers.IN_TOWER: any(each.reason == layers.TOWER for each in matrices),
        r".*\.experts\.": any(each.reason and re.search(r"expert|moe\b", each.name) for each in decisions),
        r".*\.(gate|router)$": any(layers.role(each.name, each.weight.shape) == layers.ROUTER for each in matrices),
    }
    whole = [f"re:{kind}" for kind in kinds if kinds[kind] and not any(re.match(kind, each) for each in quantized)]
    inside = [_pattern(layer, quantized) for layer in left if re.match(_IN_BLOCK, layer)]
    return [*outside, f"re:(?!{_IN_BLOCK})", *whole, *dict.fromkeys(inside)]


def _patterns(names: Sequence[str], others: Sequence[str]) -> list[str]:
    """Patterns for these layers and not the others. Usually a layer's own name tells, whatever block it is in."""
    taken = {other.rpartition(".")[2] for other in others}
    own = {name: name.rpartition(".")[2] for name in names}
    found = (_pattern(name, others) if own[name] in taken else rf"re:.*\.{re.escape(own[name])}$" for name in names)
    return list(dict.fromkeys(found))


def _pattern(layer: str, others: Sequence[str]) -> str:
    """Loaders add, drop and rename prefixes, so match only as much of the name's end as tells it from the others."""
    words = layer.split(".")
    number = next(at for at, word in enumerate(words) if word.isdecimal())
    for start in reversed(range(number)):
        ending = ".".join(words[start:])
        if not any(other.endswith(ending) for other in others):
            return f"re:.*{re.escape(ending)}$"
    return layer
