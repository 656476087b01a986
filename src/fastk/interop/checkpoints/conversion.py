"""Converting a checkpoint: the plan, the checks before it, and the slabs that carry it out."""

import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from fastk.core.atomic import replacing, replacing_folder
from fastk.core.loading import imported
from fastk.core.status import ValidationError
from fastk.interop.checkpoints import destinations, workers
from fastk.interop.checkpoints.checkpoint import Checkpoint
from fastk.interop.checkpoints.measures import Error
from fastk.interop.checkpoints.output import OpenFile, Output
from fastk.interop.checkpoints.plan import ANY_BLOCK, planned
from fastk.interop.checkpoints.recoding import Recoder, TensorScale
from fastk.interop.checkpoints.weights import Reader

#: The scales of activations and of the key-value cache, which belong to the quantization that is being replaced.
_OLD_SCALE = re.compile(r"(.*)\.(?:(input|output|activation|weight)|[qkv]|kv)_(?:global_)?(?:scale|zero_point)")
_FLOAT_NAMES = {"bf16": "bfloat16", "f16": "float16", "fp16": "float16", "f32": "float32", "fp32": "float32"}


class Conversion:
    """Making one checks the request and plans the result, but writes nothing."""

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
        if block and to not in ANY_BLOCK:
            raise ValidationError(f"--block is for {' and '.join(ANY_BLOCK)}; the block of {to} is fixed")
        self._source, self._destination, self._force = source, destination, force
        output = _output(source, to, block, checked)
        if method and isinstance(output.target, np.dtype):
            raise ValidationError(f"--method chooses scales, and {to} has none")
        self._is_folder = source.folder is not None
        self._check_destination()
        dropped = {name for name in source if source.is_declared_quantized and _is_old_scale(name, source)}
        weights = {name: weight for name, weight in source.weights.items() if name not in dropped}
        groups = planned(weights, output.target, skip, output)
        self._groups = [[Recoder(step, output, method or output.method) for step in group] for group in groups]
        self.steps = [step for group in groups for step in group]
        parts = {recoder.step.name: recoder.parts for group in self._groups for recoder in group}
        if len({key for each in parts.values() for key in each}) < sum(map(len, parts.values())):
            raise ValidationError("a tensor already has the name that the scale of another would get")
        #: The bytes that each tensor will take.
        self.sizes = {name: sum(part.nbytes for part in each.values()) for name, each in parts.items()}
        self._layout = output.layout(self.steps, parts)
        self.notes = self._layout.notes
        if dropped:
            self.notes.append(f"Dropped {len(dropped)} scales of the old quantization, such as {min(dropped)}.")

    def run(self, advance: Callable[[int], object] = lambda elements: None) -> dict[str, Error]:
        """Write the result, and give the error of each tensor that was changed."""
        self._destination.parent.mkdir(parents=True, exist_ok=True)
        # Waiting for the disk takes longer than converting. It is needed where a power cut could cost an old model.
        replace = replacing_folder if self._is_folder else replacing
        with replace(self._destination, durable=self._force and self._destination.exists()) as temporary:
            root = Path(temporary)
            destinations.check_space(root, self._destination, self._layout.size)
            for name in *self._layout.files, *self._layout.copies:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
            errors = self._write_tensors(root, advance)
            for name, original in self._layout.copies.items():
                shutil.copyfile(original, root / name)
            for name, text in self._layout.texts.items():
                (root / name).write_text(text)
            self._check_destination()  # Another program may have made it meanwhile.
        return errors

    def _check_destination(self) -> None:
        destinations.check(self._destination, self._source, is_folder=self._is_folder, force=self._force)

    def _write_tensors(self, root: Path, advance: Callable[[int], object]) -> dict[str, Error]:
        errors: dict[str, Error] = {}
        with ExitStack() as stack:
            file_of: dict[str, OpenFile] = {}
            for name, layout in self._layout.files.items():
                file_of |= dict.fromkeys(layout.offsets, stack.enter_context(OpenFile(root / name, layout)))
            for done in stack.enter_context(closing(workers.results(self._tasks(file_of), [self._source]))):
                if done:
                    name, elements, error = done
                    if error is not None:
                        errors[name] = errors.get(name, Error()).plus(error)
                    advance(elements)
        return errors

    def _tasks(self, file_of: Mapping[str, OpenFile]) -> Iterator[Callable[[], tuple[str, int, Error | None] | None]]:
        def convert(recoder: Recoder, read: Reader, span: range, scale: TensorScale) -> tuple[str, int, Error | None]:
            arrays, error = recoder.recoded(read(span), scale)
            for key, array in arrays.items():
                file_of[key].write(key, recoder.offset(key, span), array)
            return recoder.step.name, len(span), error

        for group in self._groups:
            scale = TensorScale(group)
            yield from scale.tasks()
            for recoder in group:
                read = recoder.step.weight.reader()
                yield from (partial(convert, recoder, read, span, scale) for span in recoder.spans())


def _is_old_scale(name: str, source: Checkpoint) -> bool:
    """A model's own parameter may have such a name too, but not beside a matrix or as one number a head."""
    if not (match := _OLD_SCALE.fullmatch(name)):
        return False
    if match[2]:
        return f"{match[1]}.weight" in source and len(source.weights[f"{match[1]}.weight"].shape) > 1
    return source.weights[name].shape[-1:] in ((), (1,))


def _output(source: Checkpoint, to: str, block: int | None, checked: bool) -> Output:
    """Each writer is imported only for its own container, whose packages are slow to load."""
    if source.is_gguf:
        output: Output = imported(f"{__package__}.gguf_writer").GGUFOutput(source, to)
    elif source.folder:
        output = imported(f"{__package__}.folder_writer").FolderOutput(source, to, block, checked=checked)
    else:
        output = imported(f"{__package__}.file_writer").FileOutput(source, to, block)
    return output
