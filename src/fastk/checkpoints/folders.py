"""The files of a Hugging Face folder: which hold the weights, which go with them, and which are outdated."""

import json
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from fastk.core.status import ValidationError

CONFIG, MODELOPT_CONFIG, ADAPTER_CONFIG = "config.json", "hf_quant_config.json", "adapter_config.json"
#: Matches the end of the name of one of several files, and gives their number.
SHARD = re.compile(r"-\d{5}-of-(\d{5})\.")
_INDEX = re.compile(r".*\.safetensors(\.\w+)?\.index(\.\w+)?\.json")
#: The names that transformers, diffusers and PEFT give to weights.
_USUAL = re.compile(r"(model|diffusion_pytorch_model|adapter_model)(-\d{5}-of-\d{5})?\.safetensors")
#: A folder may have its weights again in other forms, as in model.fp16.safetensors. The first that it has is read.
_VARIANTS = "", ".fp32", ".bf16", ".fp16", ".fp8", ".ema", ".non_ema"
_VARIANT = re.compile(f"({'|'.join(map(re.escape, _VARIANTS[1:]))})(?=[.-])")
#: The same weights in other forms, and records of the old quantization. A loader might take them for the new ones.
_OUTDATED = (
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "consolidated*", "model[.-]*safetensors*"),
    *("*.onnx", "*.onnx?data", "*.gguf", "*.tflite", "optimizer.pt", "checkpoint-*", MODELOPT_CONFIG, "recipe.yaml"),
    *("onnx", "openvino", "coreml", "metal", "original", "diffusion_flax_model*"),
)
_MODEL_KEYS = {"model_type", "architectures", "architecture", "_class_name", "torch_dtype", "quantization_config"}
_PICKLES = ".bin", ".pt", ".pth", ".ckpt"
WEIGHT_SUFFIXES = *_PICKLES, ".safetensors", ".gguf", ".onnx", ".h5", ".msgpack", ".npz"


class WeightFiles(NamedTuple):
    shards: list[Path]
    index_file: Path | None = None
    #: The file in which the index says that each tensor is.
    listed: dict[str, Path] | None = None


def is_index(path: Path) -> bool:
    return bool(_INDEX.fullmatch(path.name))


def plain_name(name: str) -> str:
    """A file's name without its variant."""
    return _VARIANT.sub("", name)


def has_usual_name(path: Path) -> bool:
    return bool(_USUAL.fullmatch(plain_name(path.name)))


def weight_files(path: Path) -> WeightFiles:
    """The files that make the model of a folder or of an index."""
    if is_index(path) and not path.is_dir():
        return _indexed(path)
    found = sorted(each for each in path.glob("[!.]*") if each.suffix == ".safetensors" or is_index(each))
    if not found:
        raise ValidationError(_why_no_weights(path))
    found = [each for each in found if _variant(each) == min(map(_variant, found))]
    named = {plain_name(each.name): each for each in found}
    if single := named.get("model.safetensors"):  # As in transformers, it outranks an index.
        return WeightFiles([single])
    usual = named.get("model.safetensors.index.json")
    indexes = [usual] if usual else list(filter(is_index, found))
    if len(indexes) > 1:
        raise ValidationError(f"it has several indexes; name one of {', '.join(each.name for each in indexes)}")
    if indexes:
        return _indexed(indexes[0])
    if (numbered := SHARD.search(found[0].name)) and len(found) < int(numbered[1]):
        raise ValidationError(f"it has only {len(found)} of its {int(numbered[1])} shards")
    return WeightFiles(found)


def _variant(path: Path) -> int:
    return _VARIANTS.index(found[1] if (found := _VARIANT.search(path.name)) else "")


def _why_no_weights(folder: Path) -> str:
    if not any(folder.glob("[!.]*")):
        return "the folder is empty"
    inner = (file.parent for pattern in ("*", "snapshots/*") for file in folder.glob(f"{pattern}/*.safetensors"))
    parts = ", ".join(sorted({each.relative_to(folder).as_posix() for each in inner}))
    if (folder / "model_index.json").exists():
        return (
            f"it is a diffusers pipeline, made of several models; name one of its folders ({parts or 'none is whole'})"
        )
    if any(folder.glob("*.gguf")):
        return "it has no .safetensors file; name the GGUF file itself"
    if any(each.suffix in _PICKLES for each in folder.iterdir()):
        return "it has no .safetensors file, and fastk does not read pickles; `save_pretrained` writes safetensors"
    return "it has no .safetensors file" + (f"; name one of its folders ({parts})" if parts else "")


def _indexed(index: Path) -> WeightFiles:
    names = (read_json(index) or {}).get("weight_map")
    if not names or not isinstance(names, dict) or not all(isinstance(each, str) for each in names.values()):
        raise ValidationError(f"{index.name} has no weight_map of file names")
    # Only the name is checked, because in the Hub's cache each file is a link that leads out of the folder.
    for shard in set(names.values()):
        if Path(shard).anchor or ".." in Path(shard).parts or "\0" in shard:
            raise ValidationError(f"{index.name} points outside its folder, to {shard!r}")
    paths = {shard: index.parent / shard for shard in set(names.values())}
    return WeightFiles(sorted(paths.values()), index, {name: paths[shard] for name, shard in names.items()})


def read_json(path: Path) -> dict[str, Any] | None:
    """The object in a JSON file, if there is such a file."""
    if not path.is_file():
        return None
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValidationError(f"{path.name} is not JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValidationError(f"{path.name} is not a JSON object")
    return value


def has_model_config(folder: Path) -> bool:
    """Whether the folder's config.json describes a model. Many other programs use that name."""
    try:
        config = read_json(folder / CONFIG) or {}
    except ValidationError:
        return False
    return bool(config.keys() & _MODEL_KEYS)


def is_loaded_with_folder(file: Path) -> bool:
    """Whether a loader that is given the file's folder would take this file for weights."""
    is_configured = has_model_config(file.parent)
    try:
        shards, index, _ = weight_files(file.parent)
    except ValidationError:
        shards, index = [], None
    return (is_configured and has_usual_name(file)) or (file in shards and (is_configured or index is not None))


def other_files(folder: Path, weights: WeightFiles) -> tuple[dict[str, Path], list[str]]:
    """The files that go with the weights, by their paths in the folder, and the names of those that are outdated."""
    own, stems = (
        {*weights.shards, weights.index_file},
        {re.split(r"\.|-\d{5}-of", each.name)[0] for each in weights.shards},
    )
    files: dict[str, Path] = {}
    outdated = []
    for entry in sorted(set(folder.glob("[!.]*")) - own):
        is_twin = re.split(r"\.|-\d{5}-of", entry.name)[0] in stems and set(entry.suffixes) & set(WEIGHT_SUFFIXES)
        if is_twin or any(fnmatch(entry.name, pattern) for pattern in _OUTDATED):
            outdated.append(entry.name)
        else:
            files |= {each.relative_to(folder).as_posix(): each for each in _files_in(entry) if each not in own}
    return files, outdated


def _files_in(path: Path) -> Iterator[Path]:
    """The files that are not hidden, following links."""
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise ValidationError(f"cannot copy {path}: it is a broken link or a special file; mend or remove it")
    elif any(path.resolve() in (each.resolve(), *each.resolve().parents) for each in path.parents):
        raise ValidationError(f"cannot copy {path}: it is a link to a folder that holds it; remove it")
    else:
        for entry in sorted(path.glob("[!.]*")):
            yield from _files_in(entry)
