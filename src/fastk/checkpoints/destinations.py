"""The checks that keep a conversion from destroying anything."""

import errno
import os
import shutil
from pathlib import Path

from fastk.checkpoints.checkpoint import Checkpoint
from fastk.core.status import ValidationError


def check(destination: Path, source: Checkpoint, *, is_folder: bool, force: bool) -> None:
    """Refuse a destination that is part of the source, or that exists and is not to be replaced."""
    own = None if is_folder else ".gguf" if source.is_gguf else ".safetensors"
    if destination.suffix in (".safetensors", ".gguf") and destination.suffix != own:
        container = f"a {own} file" if own else "a folder"
        raise ValidationError(f"the result is {container}, like the source; do not name it {destination.name}")
    real = Path(os.path.realpath(destination))
    folder = source.folder
    originals = [source.path, *(file.path for file in source.files), *(folder.iterdir() if folder else ())]
    places = {place for each in originals for place in _with_parents(each)}
    if real.exists() and any(map(real.samefile, places)):
        raise ValidationError(f"{destination} is the source, or holds a part of it; name another destination")
    if folder and any(map(folder.samefile, _with_parents(real))):
        raise ValidationError(f"{destination} is inside the source; name a place outside {folder}")
    if not real.exists():
        return
    if real.is_dir() != is_folder:
        found, needed = ("a file", "a folder") if is_folder else ("a folder", "a file")
        raise ValidationError(f"{destination} is {found}, but the result is {needed}")
    if is_folder and (os.path.ismount(real) or any(map(real.samefile, _with_parents(Path.cwd())))):
        raise ValidationError(f"{destination} is a mount point or holds the working folder; name a new folder in it")
    if is_folder and not any(real.iterdir()):
        return
    if not force:
        raise ValidationError(f"{destination} exists; --force replaces it")
    if is_folder and not any(real.glob("*.safetensors")) and not (real / "config.json").exists():
        raise ValidationError(f"{destination} holds no model, so even --force does not delete it")


def _with_parents(path: Path) -> list[Path]:
    """The real path and its parents, as far as they exist. For a link, also the folders that hold the link itself."""
    ends = Path(os.path.realpath(path)), Path(os.path.realpath(path.parent))
    return [place for end in ends[: 1 + path.is_symlink()] for place in (end, *end.parents) if place.exists()]


def check_space(place: Path, destination: Path, needed: int) -> None:
    if (free := shutil.disk_usage(place).free) < needed:
        raise OSError(errno.ENOSPC, f"No space for {destination}: it needs {needed:,} bytes, and {free:,} are free")
