"""Writing a single safetensors file in fastk's own layout, which takes any scheme."""

from collections.abc import Mapping, Sequence

from fastk.checkpoints import container, files, layers
from fastk.checkpoints.safetensors_reader import SafetensorsCheckpoint
from fastk.checkpoints.weights import FLOATS, Weight
from fastk.checkpoints.writer import ArraySpec, Contents, Decision, TensorFile, Writer, named_scheme, why_ragged
from fastk.core.arrays import Array
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor
from fastk.quantization.schemes.named import SCHEMES
from fastk.quantization.schemes.scheme import Scheme

#: The plain float types that can be a target. Those of 8 bits are written without scales.
_TYPES = {dtype.name: dtype for code, dtype in container.DTYPES.items() if "float" in dtype.name and code != "F8_E8M0"}


class FileWriter(Writer):
    def __init__(self, source: SafetensorsCheckpoint, to: str, block: int | None) -> None:
        self._source, self._entries = source, dict[str, files.Entry]()
        if to not in _TYPES and to not in SCHEMES:
            raise ValidationError(f"a safetensors file converts to {', '.join([*SCHEMES, *_TYPES])}, but not to {to}")
        self.target = _TYPES[to] if to in _TYPES else named_scheme(to, block)

    def why_left(self, name: str, weight: Weight) -> str | None:
        target = self.target
        if not isinstance(target, Scheme):  # A float8 type is too coarse for anything but the linear layers.
            return None if str(target) in FLOATS else layers.role(name, weight.shape)
        if len(weight.shape) != 2:
            return layers.NOT_LINEAR
        return why_ragged(weight, int(target.block_shape[-1])) if target.is_interleaved else None

    def stored(self, decision: Decision, rows: QTensor) -> dict[str, Array]:
        arrays, entry = files.stored(decision.name, rows, self._source)
        self._entries.setdefault(decision.name, entry)  # The first call is for the whole tensor, not for a slab.
        return arrays

    def contents(self, decisions: Sequence[Decision], specs: Mapping[str, Mapping[str, ArraySpec]]) -> Contents:
        metadata = files.described(self._entries, self._source.metadata)
        arrays = {key: spec for each in specs.values() for key, spec in each.items()}
        file = TensorFile(*container.header(arrays, metadata))
        notes = ["Only fastk reads this file's schemes. For transformers, convert the model's folder."]
        return Contents({"": file}, notes=notes if self._entries else [])
