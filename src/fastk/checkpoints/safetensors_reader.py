"""Reading a safetensors file, or a Hugging Face folder with its index and configuration."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from fastk.checkpoints import container, declarations, files, folders
from fastk.checkpoints.checkpoint import Checkpoint, Weight
from fastk.checkpoints.disk import MappedFile
from fastk.checkpoints.split_weights import assembled, is_old_scale
from fastk.core.status import ValidationError


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        self.folder = path if path.is_dir() else path.parent if folders.is_index(path) else None
        self.weight_files = folders.weight_files(path) if self.folder else folders.WeightFiles([path])
        #: The file that holds each tensor, or its codes.
        self.shard_of: dict[str, Path] = {}
        mapped = [MappedFile(each) for each in self.weight_files.shards]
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
                weights |= {name: Weight.of(tensor) for name, tensor in files.restored(stored, header).items()}
            else:
                arrays |= stored
                declarations.check_comfy(stored, header)
            metadata = header | metadata
        listed = self.weight_files.listed or {}
        if missing := listed.keys() - self.shard_of.keys():
            raise ValidationError(f"its index lists {min(missing)}, which is not in {listed[min(missing)].name}")
        metadata.pop(files.METADATA_KEY, None)

        # A file of a model needs its folder's configuration too, which says what its codes mean.
        is_at_home = self.folder or path.name.startswith("model") or folders.is_loaded_with_folder(path)
        self.config, modelopt_config = (
            folders.read_json((self.folder or path.parent) / name) if is_at_home else None
            for name in (folders.CONFIG, folders.MODELOPT_CONFIG)
        )
        self.declared = declarations.declaration(self.config or {}, modelopt_config, metadata if arrays else {})
        for name, codes_name, weight in assembled(arrays, self.declared):
            weights[name], self.shard_of[name] = weight, self.shard_of[codes_name]
        self.of_old_quantization = {name for name in arrays if is_old_scale(name, weights, self.declared)}
        super().__init__(path, mapped, dict(sorted(weights.items(), key=lambda item: _in_order(item[0]))), metadata)


def _in_order(name: str) -> list[Any]:
    """Sorts layer 2 before layer 10."""
    return [(len(part), part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]


def _contents(file: MappedFile) -> tuple[dict[str, Weight], dict[str, str]]:
    try:
        return container.read(file.path, lambda offset, size: file.array("a tensor", offset, np.uint8, [size]))
    except ValidationError as error:
        raise ValidationError(f"{file.path.name}: {error}") from None
