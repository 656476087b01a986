"""Converting a checkpoint: check the request, decide about each tensor, and write the result a slab at a time."""

import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastk.checkpoints import destinations, workers
from fastk.checkpoints.checkpoint import Checkpoint
from fastk.checkpoints.decisions import decide
from fastk.checkpoints.measures import SquaredError
from fastk.checkpoints.recoding import Recoder, TensorScale
from fastk.checkpoints.weights import SlabReader
from fastk.checkpoints.writer import SCHEMES_WITH_ANY_BLOCK, OpenFile, Writer
from fastk.core.status import ValidationError
from fastk.system.atomic import replacing, replacing_folder
from fastk.system.loading import imported

#: The scales of activations and of the key-value cache, which belong to the quantization that is being replaced.
_OLD_SCALE = re.compile(r"(.*)\.(?:(input|output|activation|weight)|[qkv]|kv)_(?:global_)?(?:scale|zero_point)")
_FLOAT_NAMES = {"bf16": "bfloat16", "f16": "float16", "fp16": "float16", "f32": "float32", "fp32": "float32"}


class _Written(NamedTuple):
    """A slab of the tensor `name` that is in its file. It has no error if it was copied."""

    name: str
    elements: int
    error: SquaredError | None


class Conversion:
    """The constructor checks the request and describes the result. Only `run` writes anything."""

    def __init__(
        self,
        source: Checkpoint,
        destination: Path,
        to: str,
        *,
        method: str | None = None,
        skip: Sequence[str] = (),
        block: int | None = None,
        force: bool = False,
        checked: bool = True,
    ) -> None:
        to = _FLOAT_NAMES.get(to, to)
        if block and to not in SCHEMES_WITH_ANY_BLOCK:
            raise ValidationError(f"--block is for {' and '.join(SCHEMES_WITH_ANY_BLOCK)}; the block of {to} is fixed")
        self._source, self._destination, self._force = source, destination, force
        writer = _writer(source, to, block, checked)
        if method and isinstance(writer.target, np.dtype):
            raise ValidationError(f"--method chooses scales, and {to} has none")
        self._is_folder = source.folder is not None
        self._check_destination()
        dropped = {name for name in source if source.is_declared_quantized and _is_old_scale(name, source)}
        weights = {name: weight for name, weight in source.weights.items() if name not in dropped}
        groups = decide(weights, writer, skip)
        self._groups = [[Recoder(decision, writer, method or writer.method) for decision in group] for group in groups]
        self.decisions = [decision for group in groups for decision in group]
        specs = {recoder.decision.name: recoder.specs for group in self._groups for recoder in group}
        if len({key for each in specs.values() for key in each}) < sum(map(len, specs.values())):
            raise ValidationError("a tensor already has the name that the scale of another would get")
        #: The bytes that each tensor will take.
        self.sizes = {name: sum(spec.nbytes for spec in each.values()) for name, each in specs.items()}
        self._contents = writer.contents(self.decisions, specs)
        self.notes = self._contents.notes
        if dropped:
            self.notes.append(f"Dropped {len(dropped)} scales of the old quantization, such as {min(dropped)}.")

    def run(self, advance: Callable[[int], object] = lambda elements: None) -> dict[str, SquaredError]:
        """Write the result, and give the error of each tensor that was changed."""
        self._destination.parent.mkdir(parents=True, exist_ok=True)
        # Waiting for the disk takes longer than converting. It is needed where a power cut could cost an old model.
        replace = replacing_folder if self._is_folder else replacing
        with replace(self._destination, durable=self._force and self._destination.exists()) as temporary:
            root = Path(temporary)
            destinations.check_space(root, self._destination, self._contents.size)
            for name in *self._contents.files, *self._contents.copies:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
            errors = self._write_tensors(root, advance)
            for name, original in self._contents.copies.items():
                shutil.copyfile(original, root / name)
            for name, text in self._contents.texts.items():
                (root / name).write_text(text)
            self._check_destination()  # Another program may have made it meanwhile.
        return errors

    def _check_destination(self) -> None:
        destinations.check(self._destination, self._source, is_folder=self._is_folder, force=self._force)

    def _write_tensors(self, root: Path, advance: Callable[[int], object]) -> dict[str, SquaredError]:
        errors: dict[str, SquaredError] = {}
        with ExitStack() as stack:
            file_of: dict[str, OpenFile] = {}
            for name, file in self._contents.files.items():
                file_of |= dict.fromkeys(file.offsets, stack.enter_context(OpenFile(root / name, file)))
            for done in stack.enter_context(closing(workers.results(self._tasks(file_of), [self._source]))):
                if done is None:  # The task only measured a slab for a tensor scale.
                    continue
                if done.error is not None:
                    errors[done.name] = errors.get(done.name, SquaredError()).plus(done.error)
                advance(done.elements)
        return errors

    def _tasks(self, file_of: Mapping[str, OpenFile]) -> Iterator[Callable[[], _Written | None]]:
        def convert(recoder: Recoder, read: SlabReader, span: range, scale: TensorScale) -> _Written:
            arrays, error = recoder.recoded(read(span), scale)
            for key, array in arrays.items():
                file_of[key].write(key, recoder.offset(key, span), array)
            return _Written(recoder.decision.name, len(span), error)

        for group in self._groups:
            scale = TensorScale(group)
            yield from scale.tasks()
            for recoder in group:
                read = recoder.decision.weight.reader()
                yield from (partial(convert, recoder, read, span, scale) for span in recoder.spans())


def _is_old_scale(name: str, source: Checkpoint) -> bool:
    """Whether a tensor is one of the `_OLD_SCALE`s.

    A model's own parameter may have such a name too. So the scale of a layer's input, output or weight counts only
    beside that layer's matrix, and the scale of a cache only if its last axis has one element.
    """
    if not (match := _OLD_SCALE.fullmatch(name)):
        return False
    if match[2]:
        return f"{match[1]}.weight" in source and len(source.weights[f"{match[1]}.weight"].shape) > 1
    return source.weights[name].shape[-1:] in ((), (1,))


def _writer(source: Checkpoint, to: str, block: int | None, checked: bool) -> Writer:
    """Each writer is imported only for its own container, whose packages are slow to load."""
    if source.is_gguf:
        writer: Writer = imported(f"{__package__}.gguf_writer").GGUFWriter(source, to)
    elif source.folder:
        writer = imported(f"{__package__}.folder_writer").FolderWriter(source, to, block, checked=checked)
    else:
        writer = imported(f"{__package__}.file_writer").FileWriter(source, to, block)
    return writer
