"""Which models transformers loads correctly once their linear layers are quantized.

A checkpoint does not say which of its matrices belong to `torch.nn.Linear`, the only layer that compressed-tensors
decodes, nor how transformers renames and merges them. A wrong guess would load with random or unscaled weights. So each
model type in `model_types.py` has been converted and loaded, and any other must be built just like Llama.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from fastk.checkpoints import layers, model_types
from fastk.checkpoints.compressed_tensors import IN_BLOCK
from fastk.checkpoints.weights import Weight
from fastk.checkpoints.writer import Decision
from fastk.core.status import ValidationError

_CONV1D = {"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp"}
_LIKE_LLAMA = re.compile(r"(model\.)?layers\.\d+\.(self_attn\.([qkvo]|qkv)|mlp\.(gate|up|gate_up|down))_proj\.weight")
_EXPERT = re.compile(r"\bexperts\.\d+\.")
#: transformers decodes experts by code of its own, which misses a tensor scale and blocks of fp8.
_FOR_EXPERTS = "int8", "int4", "fp8", "mxfp4"
_WAY_OUT = "For another loader, --unchecked writes it anyway"


def check_model(model_type: str, weights: Mapping[str, Weight]) -> None:
    if model_type in _CONV1D:
        raise ValidationError(
            f"{model_type} keeps its weights transposed, in Conv1D layers, which compressed-tensors does not load. "
            "It converts to float types"
        )
    if model_type in model_types.LOADED:
        return
    for name, weight in weights.items():
        is_in_block = len(weight.shape) == 2 and name.endswith(".weight") and re.match(IN_BLOCK, layers.layer_of(name))
        if is_in_block and not _LIKE_LLAMA.fullmatch(name) and not layers.role(name, weight.shape):
            raise ValidationError(
                f"transformers is not known to load a quantized model of the type {model_type}, and {name} is not one "
                f"of Llama's layers. {_WAY_OUT}"
            )


def check_experts(decisions: Sequence[Decision], target: str) -> None:
    for decision in (each for each in decisions if _EXPERT.search(each.name)):
        if target not in _FOR_EXPERTS:
            raise ValidationError(
                f"transformers would misread experts in {target}, such as {decision.name}; "
                f"use {', '.join(_FOR_EXPERTS)}. {_WAY_OUT}"
            )
        if decision.reason and len(decision.weight.shape) == 2:
            raise ValidationError(
                f"transformers merges experts and needs all of them quantized, but {decision.name} would be left: "
                f"{decision.reason}. {_WAY_OUT}"
            )


def must_decode_on_load(model_type: str, names: Iterable[str]) -> bool:
    """Whether transformers cannot wait with decoding until the first forward pass, as it otherwise does.

    An encoder is run without such a pass, as by `generate`.
    """
    return model_type in model_types.DECODED_ON_LOAD or any("encoder" in name for name in names)
