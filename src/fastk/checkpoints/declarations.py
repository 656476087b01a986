"""What a configuration or a header declares about quantization. A method that fastk does not know is refused here."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastk.checkpoints.checkpoint import Weight
from fastk.core.status import ValidationError

#: The keys of a configuration that describe quantization. The last is MLX's.
KEYS = "quantization_config", "compression_config", "quantization"
#: Matches the keys of a safetensors header that do so.
HEADER_KEY = re.compile(r"quant.*(config|metadata|map|format|method|type|scheme|algo)|^_?quant(ization)?$", re.I)
#: ComfyUI describes each quantized layer in a tensor of this name, or all of them under this key of the header.
COMFY_TENSOR, _COMFY_KEY = "comfy_quant", "_quantization_metadata"
#: Its formats whose codes and scales are in the usual order, and its options that do not change their values.
_COMFY_FORMATS = "float8_e4m3fn", "float8_e5m2", "int8_tensorwise"
_COMFY_OPTIONS = "format", "full_precision_matrix_mult", "convrot_groupsize", "orig_dtype", "per_row"
_READABLE = "fastk reads compressed-tensors, fp8, mxfp4, and ModelOpt's NVFP4 and FP8"
_FORMATS = {"dense", "fakequant", "mixed-precision"} | {
    f"{name}-quantized" for name in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")
}
_MODELOPT_ALGORITHMS = {None, "NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN"}


@dataclass(frozen=True)
class Declaration:
    #: The program or convention that quantized the model, if any.
    method: str | None = None
    #: The rows and columns that may share a scale. Shapes alone cannot tell where the last block is ragged.
    blocks: tuple[tuple[int, int], ...] = ()
    #: The widths that integer codes may have.
    bits: tuple[int, ...] = ()
    #: The key of a header that describes a quantization in a way that fastk does not know.
    unknown_key: str | None = None
    #: How many experts each layer has kept, if some were pruned.
    moe_sparsity: Any = None


def declaration(
    config: Mapping[str, Any], modelopt_config: Mapping[str, Any] | None, header: Mapping[str, str]
) -> Declaration:
    try:
        if modelopt_config:
            return _modelopt(modelopt_config.get("quantization", modelopt_config))
        places = config, config.get("text_config") or {}
        for key, record in ((key, place[key]) for place in places for key in KEYS if place.get(key)):
            if key != "quantization" or isinstance(record, dict):
                return _declared(record)
        if "quant_method" in (text := header.get("quantization_config", "")) or "quant_algo" in text:
            return _declared(json.loads(text))
        return Declaration(unknown_key=next(filter(HEADER_KEY.search, sorted(header.keys() - {_COMFY_KEY})), None))
    except ValidationError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise ValidationError(f"its quantization_config is damaged ({error})") from None


def check_comfy(arrays: Mapping[str, Weight], header: Mapping[str, str]) -> None:
    """ComfyUI has ModelOpt's names for its arrays, but tiles scales, swaps nibbles and rotates weights."""
    try:
        layers = dict(json.loads(header[_COMFY_KEY])["layers"]) if _COMFY_KEY in header else {}
        for key in (key for key in arrays if key.endswith(COMFY_TENSOR)):
            layers[key] = json.loads(np.asarray(arrays[key].tensor()).tobytes())
        records = {key: {"format": each} if isinstance(each, str) else dict(each) for key, each in layers.items()}
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValidationError(f"its {COMFY_TENSOR} or {_COMFY_KEY}, as ComfyUI writes, is damaged ({error})") from None
    for key, record in records.items():
        options = "".join(f" with {name}" for name, value in record.items() if value and name not in _COMFY_OPTIONS)
        if options or record.get("format") not in _COMFY_FORMATS:
            raise ValidationError(
                f"{key} is in ComfyUI's layout of {record.get('format')}{options}, which fastk does not read"
            )


def _declared(record: Mapping[str, Any]) -> Declaration:
    method = str(record.get("quant_method", "")).lower()
    if method in ("compressed-tensors", "compressed_tensors", "sparseml"):
        return _compressed_tensors(record)
    if method.startswith("modelopt") or "quant_algo" in record:
        return _modelopt(record)
    if method in ("fp8", "mxfp8", "mxfp4"):
        block = record.get("weight_block_size")
        return Declaration(method, (_block(block),) if block else ())
    if not method:
        method = "bitsandbytes" if "load_in_4bit" in record else "MLX" if "bits" in record else "an unnamed method"
    raise ValidationError(
        f"it is quantized with {method.upper() if method in ('gptq', 'awq') else method}; {_READABLE}"
    )


def _block(sizes: Any) -> tuple[int, int]:
    height, width = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
    if min(height, width) < 1:
        raise ValueError(f"a block of {sizes}")
    return height, width


def _modelopt(record: Mapping[str, Any]) -> Declaration:
    layers = (record.get("quantized_layers") or {}).values()
    for algorithm in {each.get("quant_algo") for each in layers or [record]} - _MODELOPT_ALGORITHMS:
        raise ValidationError(f"it is quantized with ModelOpt's {algorithm}; {_READABLE}")
    return Declaration("modelopt")


def _compressed_tensors(record: Mapping[str, Any]) -> Declaration:
    groups = [group for group in (record.get("config_groups") or {}).values() if isinstance(group, dict)]
    for part in record, record.get("sparsity_config") or {}, *groups:
        if (format := part.get("format") or "dense") not in _FORMATS:
            raise ValidationError(f"it has compressed-tensors' format {format}, which fastk does not read")
    if record.get("transform_config"):
        raise ValidationError("it has a transform_config, so its weights may need rotations at run time")
    blocks, bits = [], []
    for weights in (group.get("weights") or {} for group in groups):
        if weights.get("type") == "int":
            bits.append(int(weights.get("num_bits", 8)))
        if weights.get("block_structure"):
            blocks.append(_block(weights["block_structure"]))
        elif (weights.get("group_size") or 0) > 0:
            blocks.append(_block((1, weights["group_size"])))
    return Declaration("compressed-tensors", tuple(blocks), tuple(bits), None, record.get("moe_sparsity_config"))
