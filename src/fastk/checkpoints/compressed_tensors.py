"""compressed-tensors' way to store and declare quantized weights."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from fastk.checkpoints import layers
from fastk.checkpoints.weights import Weight
from fastk.checkpoints.writer import BLOCKS, SCHEMES_WITH_ANY_BLOCK, Decision, why_ragged
from fastk.core.arrays import Array
from fastk.core.tensors import QTensor
from fastk.quantization.schemes.scheme import Scheme

#: Matches the name of a layer inside a numbered block, such as model.layers.0.mlp.up_proj.
IN_BLOCK = r"(.*\.)?\d+\."
_PACKED_INTEGERS = "pack-quantized"


class _Target(NamedTuple):
    """The fields of `quantization_config` that describe a scheme."""

    format: str
    type: str
    num_bits: int
    strategy: str
    #: Only scales of one byte are declared. Others take the model's type when they are loaded.
    scale_dtype: str | None = None


TARGETS = {
    "int8": _Target(_PACKED_INTEGERS, "int", 8, "channel"),
    "int4": _Target(_PACKED_INTEGERS, "int", 4, "group"),
    "fp8": _Target("float-quantized", "float", 8, "channel"),
    "fp8_block": _Target("float-quantized", "float", 8, "block"),
    "mxfp4": _Target("mxfp4-pack-quantized", "float", 4, "group", "torch.uint8"),
    "mxfp8": _Target("mxfp8-quantized", "float", 8, "group", "torch.uint8"),
    "nvfp4": _Target("nvfp4-pack-quantized", "float", 4, "tensor_group", "torch.float8_e4m3fn"),
}


class Compression:
    """One target in compressed-tensors' terms. Only weights are quantized, which needs no calibration data."""

    def __init__(self, name: str, scheme: Scheme) -> None:
        self.name, self.scheme, self._target = name, scheme, TARGETS[name]
        if self._target.format == _PACKED_INTEGERS:  # These count from the middle code, as fastk's unsigned ones do.
            self.scheme = scheme.replace(code_type=f"uint{scheme.bits}", name=name)
        self.has_byte_scales = self._target.scale_dtype is not None

    def why_left(self, weight: Weight) -> str | None:
        if isinstance(self.scheme.block_shape, str):
            return why_ragged(weight, 4 if self._target.type == "int" else 1)  # Integers fill 32-bit words.
        fitting = [block for block in BLOCKS if weight.shape[-1] % block == 0 and self.name in SCHEMES_WITH_ANY_BLOCK]
        return why_ragged(weight, self.scheme.block_shape[-1], f" (--block {fitting[0]} would fit)" if fitting else "")

    def stored(self, shape: tuple[int, ...], rows: QTensor) -> dict[str, Array]:
        """The arrays, by the suffix that each adds to the weight's name."""
        codes, scale, _, tensor_scale = rows.packed
        arrays = {"_scale": scale.view(np.uint8) if self._target.scale_dtype == "torch.uint8" else scale}
        if tensor_scale is not None:
            divisor = tensor_scale if rows.scheme.tensor_scale == "divides" else 1 / tensor_scale
            arrays["_global_scale"] = np.asarray(divisor, np.float32).reshape(1)
        if self._target.format == _PACKED_INTEGERS:
            return arrays | {"_packed": codes.view("<i4"), "_shape": np.array(shape, "<i8")}
        if self._target.num_bits == 4:
            return arrays | {"_packed": codes}
        return arrays | {"": codes.view(ml_dtypes.float8_e4m3fn)}

    def config(self, decisions: Sequence[Decision]) -> dict[str, Any]:
        format, type, num_bits, strategy, scale_dtype = self._target
        weights = {"type": type, "num_bits": num_bits, "strategy": strategy, "symmetric": True, "dynamic": False}
        if strategy == "block":
            weights["block_structure"] = list(self.scheme.block_shape)
        elif strategy != "channel":
            weights["group_size"] = self.scheme.block_shape[-1]
        if scale_dtype:
            weights["scale_dtype"] = scale_dtype
        group = {"targets": ["Linear"], "weights": weights, "input_activations": None, "format": format}
        return {
            "quant_method": "compressed-tensors",
            "format": format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": _ignored(decisions),
        }


def _ignored(decisions: Sequence[Decision]) -> list[str]:
    """Patterns for the linear layers that are not quantized. The loader would otherwise leave them uninitialized.

    A tied head or a new classifier is not in the file, so one pattern covers all that is outside the blocks.
    """
    matrices = [each for each in decisions if len(each.weight.shape) == 2 and each.name.endswith(".weight")]
    quantized = [layers.layer_of(each.name) for each in matrices if not each.reason]
    left = [layers.layer_of(each.name) for each in matrices if each.reason not in (None, layers.TOWER)]
    towers = [f"re:{layers.IN_TOWER}"] * any(each.reason == layers.TOWER for each in matrices)
    outside = sorted({"lm_head", *(layer for layer in left if not re.match(IN_BLOCK, layer))})
    inside = [_pattern(layer, quantized) for layer in left if re.match(IN_BLOCK, layer)]
    return [*outside, f"re:(?!{IN_BLOCK})", *towers, *dict.fromkeys(inside)]


def _pattern(layer: str, others: Sequence[str]) -> str:
    """Loaders add, drop and rename prefixes, so match only as much of the name's end as tells it from the others."""
    words = layer.split(".")
    number = next(at for at, word in enumerate(words) if word.isdecimal())
    for start in reversed(range(number)):
        ending = ".".join(words[start:])
        if not any(other.endswith(ending) for other in others):
            return f"re:.*{re.escape(ending)}$"
    return layer
