"""Writing a single safetensors file in fastk's own layout, which takes any scheme."""

from collections.abc import Mapping, Sequence

from fastk.core.arrays import Array
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor
from fastk.formats.schemes.named import SCHEMES
from fastk.formats.schemes.scheme import Scheme
from fastk.interop import container, files
from fastk.interop.checkpoints import layers
from fastk.interop.checkpoints.output import FileLayout, Layout, Output, Part
from fastk.interop.checkpoints.plan import Step, named_scheme, undivided
from fastk.interop.checkpoints.safetensors_reader import SafetensorsCheckpoint
from fastk.interop.checkpoints.weights import FLOATS, Kind, Weight, label

#: The float types, with those of 8 bits, which get no scales.
_TYPES = {dtype.name: dtype for code, dtype in container.DTYPES.items() if "float" in dtype.name and code != "F8_E8M0"}


class FileOutput(Output):
    def __init__(self, source: SafetensorsCheckpoint, to: str, block: int | None) -> None:
        self._source, self._entries = source, dict[str, files.Entry]()
        if to not in _TYPES and to not in SCHEMES:
            raise ValidationError(f"a safetensors file converts to {', '.join([*SCHEMES, *_TYPES])}, but not to {to}")
        self.target = _TYPES[to] if to in _TYPES else named_scheme(to, block)

    def why_not(self, name: str, weight: Weight, target: Kind) -> str | None:
        if not isinstance(target, Scheme):
            return None if label(target) in FLOATS else layers.role(name, weight.shape)
        if len(weight.shape) != 2:
            return layers.NOT_LINEAR
        return undivided(weight, int(target.block_shape[-1]), "") if target.is_interleaved else None

    def stored(self, step: Step, rows: QTensor) -> dict[str, Array]:
        arrays, entry = files.stored(step.name, rows, self._source)
        self._entries.setdefault(step.name, entry)  # The first is that of the whole tensor.
        return arrays

    def layout(self, steps: Sequence[Step], parts: Mapping[str, Mapping[str, Part]]) -> Layout:
        metadata = files.described(self._entries, self._source.metadata)
        file = FileLayout(
            *container.header({key: part for each in parts.values() for key, part in each.items()}, metadata)
        )
        notes = ["Only fastk reads this file's schemes. For transformers, convert the model's folder."]
        return Layout({"": file}, notes=notes if self._entries else [])
