"""Reading a safetensors file, or a Hugging Face folder with its index and configuration."""

import json
import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastk.checkpoints import container, files
from fastk.checkpoints.checkpoint import Checkpoint, MappedFile
from fastk.checkpoints.declarations import declaration
from fastk.checkpoints.split_weights import assembled
from fastk.checkpoints.weights import Weight
from fastk.core.status import ValidationError

CONFIG, MODELOPT_CONFIG = "config.json", "hf_quant_config.json"
INDEX_SUFFIX = ".safetensors.index.json"
_SHARD = re.compile(r".*-\d{5}-of-(\d{5})\.safetensors")


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        self.folder = path if path.is_dir() else path.parent if path.name.endswith(INDEX_SUFFIX) else None
        #: The index, if the folder has one.
        self.index = _index(path) if path.is_dir() else path if self.folder else None
        listed = _weight_map(self.index) if self.index else {}
        paths = sorted(set(listed.values())) if self.index else _shards(path) if self.folder else [path]
        # A file of a model needs its folder's configuration too, which says what its codes mean.
        home = self.folder or (path.parent if path.name.startswith("model") else None)
        self.config = _optional_json(home, CONFIG)
        declared = declaration(self.config or {}, _optional_json(home, MODELOPT_CONFIG))
        self.is_declared_quantized = bool(declared.method)

        #: The file that holds each tensor, or its codes.
        self.shard_of: dict[str, Path] = {}
        mapped = [MappedFile(each) for each in paths]
        arrays: dict[str, Weight] = {}
        weights: dict[str, Weight] = {}
        metadata: dict[str, str] = {}
        for file in mapped:
            stored, header = _contents(file)
            if twice := stored.keys() & self.shard_of.keys():
                name = min(twice)
                raise ValidationError(f"{name} is in both {self.shard_of[name].name} and {file.path.name}")
            self.shard_of |= dict.fromkeys(stored, file.path)
            if files.METADATA_KEY in header:
                own = files.restored({name: np.asarray(each.tensor()) for name, each in stored.items()}, header)
                weights |= {name: Weight.of(tensor) for name, tensor in own.items()}
            else:
                arrays |= stored
            metadata = header | metadata
        if missing := listed.keys() - self.shard_of.keys():
            raise ValidationError(f"its index lists {min(missing)}, which is not in {listed[min(missing)].name}")
        for name, codes_name, weight in assembled(arrays, declared):
            weights[name], self.shard_of[name] = weight, self.shard_of[codes_name]
        metadata.pop(files.METADATA_KEY, None)
        super().__init__(path, mapped, dict(sorted(weights.items(), key=lambda item: _in_order(item[0]))), metadata)


def _in_order(name: str) -> list[Any]:
    """Sorts layer 2 before layer 10."""
    return [(len(part), part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]


def _json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValidationError(f"{path.name} is not JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValidationError(f"{path.name} is not a JSON object")
    return value


def _optional_json(folder: Path | None, name: str) -> dict[str, Any] | None:
    return _json(folder / name) if folder and (folder / name).is_file() else None


def _visible(folder: Path, suffix: str) -> list[Path]:
    """`model` with this suffix if the folder has it, and otherwise all files with the suffix that are not hidden."""
    usual = folder / f"model{suffix}"
    return [usual] if usual.exists() else sorted(folder.glob(f"[!.]*{suffix}"))


def _index(folder: Path) -> Path | None:
    if (folder / "model.safetensors").exists():  # As in transformers, it outranks an index.
        return None
    indexes = _visible(folder, INDEX_SUFFIX)
    if len(indexes) > 1:
        raise ValidationError(f"it has several indexes; name one of {', '.join(each.name for each in indexes)}")
    return indexes[0] if indexes else None


def _shards(folder: Path) -> list[Path]:
    shards = _visible(folder, ".safetensors")
    if not shards:
        hint = "; name the GGUF file itself" if any(folder.glob("*.gguf")) else "; fastk does not read pickles"
        raise ValidationError(f"it has no .safetensors file{hint}")
    if (numbered := _SHARD.fullmatch(shards[0].name)) and len(shards) < int(numbered[1]):
        raise ValidationError(f"it has only {len(shards)} of its {int(numbered[1])} shards")
    return shards


def _weight_map(index: Path) -> dict[str, Path]:
    names = _json(index).get("weight_map")
    if not names or not isinstance(names, dict) or not all(isinstance(each, str) for each in names.values()):
        raise ValidationError(f"{index.name} has no weight_map of file names")
    # Only the name is checked, because in the Hub's cache each file is a link that leads out of the folder.
    for shard in set(names.values()):
        if Path(shard).anchor or ".." in Path(shard).parts or "\0" in shard:
            raise ValidationError(f"{index.name} points outside its folder, to {shard!r}")
    paths = {shard: index.parent / shard for shard in set(names.values())}
    return {name: paths[shard] for name, shard in names.items()}


def _contents(file: MappedFile) -> tuple[dict[str, Weight], dict[str, str]]:
    """A file's arrays and its metadata. safetensors has checked that the arrays lie end to end."""
    try:
        layout, metadata = container.parsed(str(file.path))
    except ValidationError as error:
        raise ValidationError(f"{file.path.name}: {error}") from None
    weights, offset = {}, 8 + int.from_bytes(file.bytes[:8], "little")
    for name, (code, shape) in layout.items():
        dtype = container.ALL_DTYPES[code]
        data = file.array(name, offset, np.uint8, [math.prod(shape) * container.bits_of(dtype) // 8])
        weights[name] = Weight(tuple(shape), dtype, data.size, partial(container.array_of, data, code, shape))
        offset += data.size
    return weights, metadata
