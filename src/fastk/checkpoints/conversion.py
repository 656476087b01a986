"""Converting a checkpoint: check the request, decide about each tensor, and write the result a slab at a time."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastk.checkpoints import destinations, folders, slabs
from fastk.checkpoints.checkpoint import Checkpoint
from fastk.checkpoints.disk import OpenFile
from fastk.checkpoints.recoding import Recoder, TensorScale, recoders
from fastk.checkpoints.slabs import SlabReader, SquaredError
from fastk.checkpoints.writer import Request, Writer
from fastk.core.status import ValidationError
from fastk.system import atomic
from fastk.system.loading import imported


@dataclass(frozen=True)
class Report:
    """What a conversion wrote."""

    #: The bytes of the file, or of all files in the folder.
    size: int
    #: The mean bits for each weight, with scales and with the tensors that were left.
    bits: float
    #: The reason why each tensor was left that was.
    left: dict[str, str] = field(repr=False)
    notes: list[str] = field(repr=False)
    squared_errors: dict[str, SquaredError] = field(repr=False)

    @property
    def errors(self) -> dict[str, float]:
        """The relative RMS error of each tensor that was changed, estimated from a part of it."""
        return {name: error.relative for name, error in self.squared_errors.items()}


class _Written(NamedTuple):
    """A slab of the tensor `name` that is in its file. It has no error if it was copied."""

    name: str
    elements: int
    error: SquaredError | None


class Conversion:
    """The constructor checks the request and describes the result. Only `run` writes anything."""

    def __init__(self, source: Checkpoint, destination: Path, request: Request) -> None:
        self._source, self._destination, self._force = source, destination, request.force
        atomic.recover(destination)  # A model that a killed run was replacing comes back before it is looked for.
        destinations.check_place(destination, source, [request.imatrix] if request.imatrix else [])
        writer, dropped = _writer(source, request), source.of_old_quantization
        groups = writer.decide({name: weight for name, weight in source.weights.items() if name not in dropped})
        self.decisions = [decision for group in groups for decision in group]
        if all(isinstance(each.storage, np.dtype) for each in self.decisions if not each.reason):
            request.refuse(("method", "imatrix"), f"chooses scales, and {request.target} has none")
        elif not (source.folder or source.is_gguf or request.unchecked) and folders.is_loaded_with_folder(destination):
            raise ValidationError(
                f"a loader would take the codes in {destination} for values; convert a folder instead"
            )
        self._groups = [recoders(group, writer) for group in groups]
        specs = {recoder.decision.name: recoder.specs for group in self._groups for recoder in group}
        if len({key for each in specs.values() for key in each}) < sum(map(len, specs.values())):
            raise ValidationError("a tensor already has the name that the scale of another would get")
        #: The bytes that each tensor will take.
        self.sizes = {name: sum(spec.nbytes for spec in each.values()) for name, each in specs.items()}
        self._contents = writer.contents(self.decisions, specs)
        self._check_destination()
        self.notes = self._contents.notes
        if dropped:
            self.notes.append(f"Dropped {len(dropped)} tensors of the old quantization, such as {min(dropped)}.")

    def run(self, advance: Callable[[int], object] = lambda elements: None) -> Report:
        self._destination.parent.mkdir(parents=True, exist_ok=True)
        # Waiting for the disk takes longer than converting. It is needed where a power cut could cost an old model.
        replace = atomic.replacing_folder if self._source.folder else atomic.replacing
        with replace(self._destination, durable=self._force and self._destination.exists()) as temporary:
            root = Path(temporary)
            destinations.check_space(root, self._destination, self._contents.size)
            for name in *self._contents.files, *self._contents.copies:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
            errors = self._write_tensors(root, advance)
            for name, original in self._contents.copies.items():
                shutil.copyfile(original, root / name)
            for name, text in self._contents.texts.items():
                (root / name).write_bytes(text.encode())
            self._check_destination()  # Another program may have made it meanwhile.
        count = sum(each.weight.size for each in self.decisions)
        left = {each.name: each.reason for each in self.decisions if each.reason}
        return Report(self._contents.size, 8 * sum(self.sizes.values()) / max(count, 1), left, self.notes, errors)

    def _check_destination(self) -> None:
        destinations.check_replaceable(self._destination, self._source, self._contents, force=self._force)

    def _write_tensors(self, root: Path, advance: Callable[[int], object]) -> dict[str, SquaredError]:
        errors: dict[str, SquaredError] = {}
        with ExitStack() as stack:
            file_of: dict[str, OpenFile] = {}
            for name, file in self._contents.files.items():
                file_of |= dict.fromkeys(file.offsets, stack.enter_context(OpenFile(root / name, file)))
            for done in stack.enter_context(closing(slabs.results(self._tasks(file_of), self._source.files))):
                if done is None:  # The task only measured a slab for a tensor scale.
                    continue
                if done.error is not None:
                    errors[done.name] = errors.get(done.name, SquaredError()).plus(done.error)
                advance(done.elements)
        return errors

    def _tasks(self, file_of: Mapping[str, OpenFile]) -> Iterator[Callable[[], _Written | None]]:
        def convert(recoder: Recoder, read: SlabReader, span: range, scale: TensorScale) -> _Written:
            arrays, error = recoder.recoded(read(span), span, scale)
            for key, array in arrays.items():
                file_of[key].write(key, recoder.offset(key, span), array)
            return _Written(recoder.decision.name, len(span), error)

        for group in self._groups:
            scale = TensorScale(group)
            yield from scale.tasks()
            for recoder in group:
                read = recoder.decision.weight.reader()
                yield from (partial(convert, recoder, read, span, scale) for span in recoder.spans())


def _writer(source: Checkpoint, request: Request) -> Writer:
    """Each writer is imported only for its own container, whose packages are slow to load."""
    if source.is_gguf:
        kind: Callable[..., Writer] = imported(f"{__package__}.gguf_writer").GGUFWriter
    else:
        module = imported(f"{__package__}.safetensors_writer")
        kind = module.FolderWriter if source.folder else module.FileWriter
    return kind(source, request)
