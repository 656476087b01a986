"""The checks that keep a conversion from destroying anything."""

import errno
import filecmp
import os
import shutil
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from fastk.checkpoints import disk, folders
from fastk.checkpoints.checkpoint import Checkpoint
from fastk.checkpoints.writer import Contents
from fastk.core.status import ValidationError

#: The files that a model's folder may hold beside its weights and its config.json.
_COMPANIONS = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "*.tiktoken", "merges.txt"),
    *("vocab.json", "vocab.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.j*", "recipe.yaml"),
    *(f"{part}_config.json" for part in ("tokenizer", "generation", "*processor", "adapter", "hf_quant")),
    *("README.md", "LICENSE", "LICENSE.*", ".gitattributes", ".DS_Store"),
)


def check_place(destination: Path, source: Checkpoint, inputs: Sequence[Path]) -> None:
    """Refuse a destination that is of the wrong kind, or that is any part of what is read."""
    folder = source.folder
    own = None if folder else disk.GGUF if source.is_gguf else disk.SAFETENSORS
    if destination.suffix in (disk.SAFETENSORS, disk.GGUF) and destination.suffix != own:
        container = f"a {own} file" if own else "a folder"
        raise ValidationError(f"the result is {container}, like the source; do not name it {destination.name}")
    real = Path(os.path.realpath(destination))
    originals = [source.path, *inputs, *(file.path for file in source.files), *(folder.iterdir() if folder else ())]
    if real.exists() and any(map(real.samefile, {place for each in originals for place in _with_parents(each)})):
        raise ValidationError(f"{destination} is the source, or holds a part of it; name another destination")
    if folder and any(map(folder.samefile, _with_parents(real))):
        raise ValidationError(f"{destination} is inside the source; name a place outside {folder}")
    if real.exists() and real.is_dir() != bool(folder):
        found, needed = ("a file", "a folder") if folder else ("a folder", "a file")
        raise ValidationError(f"{destination} is {found}, but the result is {needed}")
    if real.is_dir() and (os.path.ismount(real) or any(map(real.samefile, _with_parents(Path.cwd())))):
        raise ValidationError(f"{destination} is a mount point or holds the working folder; name a new folder in it")


def check_replaceable(destination: Path, source: Checkpoint, new: Contents, *, force: bool) -> None:
    """Refuse a destination that exists, unless it is one whole model, nothing else, and to be replaced."""
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    why = _why_more_than_a_model(destination, new) if destination.is_dir() else _why_no_model(destination, source)
    if why:
        raise ValidationError(f"{destination} {why}, so even --force does not replace it; name another destination")
    if not force:
        raise ValidationError(f"{destination} exists; --force replaces it")


def _why_no_model(file: Path, source: Checkpoint) -> str | None:
    own = disk.GGUF if source.is_gguf else disk.SAFETENSORS
    if file.is_file() and not file.stat().st_size:
        return None
    if disk.container_of(file) != own:
        return f"is no {own} file"
    for each in file, file.resolve():
        if (numbered := folders.SHARD.search(each.name)) and int(numbered[1]) > 1:
            return "is one of several parts of a model"
        if own == disk.SAFETENSORS and folders.is_loaded_with_folder(each):
            return f"is a part of the model in {each.parent}"
    return None


def _why_more_than_a_model(folder: Path, new: Contents) -> str | None:
    try:
        shards, index, _ = folders.weight_files(folder)
    except ValidationError:
        return f"holds no model that is whole, but {min(each.name for each in folder.iterdir())}"
    if not index and len(shards) > 1:  # Only their names can show that loose files belong together.
        shards = [each for each in shards if folders.has_usual_name(each) and each.name in new.files]
    model = {index, *(each for each in shards if disk.container_of(each) == disk.SAFETENSORS)}
    if folders.has_model_config(folder):
        model.add(folder / folders.CONFIG)
    for file in _entries(folder):
        name = file.relative_to(folder).as_posix()
        is_companion = file.parent == folder and any(fnmatch(name, pattern) for pattern in _COMPANIONS)
        comes_again = name in new.copies and file.is_file() and filecmp.cmp(file, new.copies[name], shallow=False)
        if not (file in model or is_companion or comes_again):
            return f"holds {name}, which is no part of its model"
    return None


def _entries(folder: Path) -> Iterator[Path]:
    """All that removing the folder would remove. A link, and a folder that is hidden or empty, each count as one."""
    for entry in sorted(folder.iterdir()):
        is_opened = (
            entry.is_dir() and not entry.is_symlink() and not entry.name.startswith(".") and any(entry.iterdir())
        )
        yield from _entries(entry) if is_opened else [entry]


def _with_parents(path: Path) -> list[Path]:
    """The real path and its parents, as far as they exist. For a link, also the folders that hold the link itself."""
    ends = Path(os.path.realpath(path)), Path(os.path.realpath(path.parent))
    return [place for end in ends[: 1 + path.is_symlink()] for place in (end, *end.parents) if place.exists()]


def check_space(place: Path, destination: Path, needed: int) -> None:
    if (free := shutil.disk_usage(place).free) < needed:
        raise OSError(errno.ENOSPC, f"No space for {destination}: it needs {needed:,} bytes, and {free:,} are free")
