"""What the writers of all containers share: the request, and the decision about each tensor.

A writer describes its files completely before any tensor is converted, so that threads can fill them in any order.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastk.checkpoints import layers
from fastk.checkpoints.checkpoint import Storage, Weight, block_height
from fastk.checkpoints.disk import TensorFile
from fastk.core.arrays import Array
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor

SKIPPED = "named by --skip"
#: The method that searches as "mse" does, but counts the errors of large weights for more.
SPARING = "sparing"
_FLOAT_NAMES = {"bf16": "bfloat16", "f16": "float16", "fp16": "float16", "f32": "float32", "fp32": "float32"}


@dataclass(frozen=True)
class Request:
    """The options of `fk.convert`."""

    to: str
    method: str | None = None
    skip: Sequence[str] = ()
    block: int | None = None
    zero_points: bool = False
    imatrix: Path | None = None
    types: Mapping[str, str] = field(default_factory=dict)
    pure: bool = False
    force: bool = False
    unchecked: bool = False

    def __post_init__(self) -> None:
        if self.method is not None and type_name(self.method) not in ("minmax", "mse"):
            raise ValidationError(f"method is {self.method!r}; use 'minmax' or 'mse'")
        if not isinstance(self.types, Mapping) or not all(isinstance(each, str) for each in (*self.skip, *self.types)):
            raise ValidationError("skip takes a list of patterns, and types a dict such as {'ffn_down': 'q6_k'}")

    @property
    def target(self) -> str:
        return type_name(self.to)

    def refuse(self, options: Iterable[str], why: str) -> None:
        """Refuse any of these options that was given, so that none is ignored."""
        for option in (option for option in options if getattr(self, option)):
            raise ValidationError(f"--{'type' if option == 'types' else option.replace('_', '-')} {why}")


def type_name(given: object) -> str:
    """The one spelling of a type or a target."""
    return _FLOAT_NAMES.get(name := str(given).lower(), name)


@dataclass(frozen=True)
class Decision:
    """One tensor of the source, and the type or scheme in which it is written."""

    name: str
    weight: Weight
    storage: Storage
    #: Why the tensor is left and does not get the target's storage, if it is.
    reason: str | None = None


class ArraySpec(NamedTuple):
    """The type and shape of one of the arrays that will hold a tensor, such as its codes or its scales."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class Contents:
    """All that will be written, by its path inside the destination. The path of a single file is empty."""

    files: dict[str, TensorFile]
    copies: dict[str, Path] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    #: What the user should know about the result.
    notes: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        copied = sum(path.stat().st_size for path in self.copies.values())
        return copied + sum(file.size for file in self.files.values()) + sum(map(len, self.texts.values()))


class Writer(ABC):
    """A container to write: what its loader takes, and how it stores tensors."""

    #: The type to which a quantized source is decoded before it is quantized again or left.
    float_type: np.dtype[Any] = np.dtype(np.float32)

    def __init__(self, request: Request) -> None:
        self.request = request

    def decide(self, weights: Mapping[str, Weight]) -> list[list[Decision]]:
        """A decision for each tensor. Each of the `groups` is converted or left as a whole."""
        skipped, groups = layers.matching(self.request.skip, list(weights), "--skip"), []
        for names in self.groups(weights):
            group = {name: weights[name] for name in names}
            reasons = {
                name: SKIPPED if name in skipped else self.why_left(name, x) if x.is_real else "not floating point"
                for name, x in group.items()
            }
            if any(reasons.values()):
                why = {name: reason or "fused by servers with a layer that is left" for name, reason in reasons.items()}
                groups.append([Decision(name, x, self.kept(x, why[name]), why[name]) for name, x in group.items()])
            else:
                groups.append([Decision(name, x, self.storage(name, x)) for name, x in group.items()])
        if all(each.reason for group in groups for each in group):
            found = "; ".join(sorted({str(each.reason) for group in groups for each in group})) or "there are none"
            raise ValidationError(f"no tensor can be converted to {self.request.target} ({found})")
        return groups

    def groups(self, weights: Mapping[str, Weight]) -> list[list[str]]:
        """The names, with those together that must be treated alike and share any tensor scale."""
        return [[name] for name in weights]

    @abstractmethod
    def why_left(self, name: str, weight: Weight) -> str | None:
        """The reason why the container's loader cannot take this tensor in the target's storage, if there is one."""

    @abstractmethod
    def storage(self, name: str, weight: Weight) -> Storage:
        """The storage of a tensor that is converted."""

    @abstractmethod
    def kept(self, weight: Weight, reason: str) -> Storage:
        """The storage of a tensor that is left."""

    def default_method(self, storage: Storage) -> str:
        """How scales are chosen unless the request says: "minmax", "mse" or `SPARING`."""
        return "minmax"

    def importance(self, decision: Decision, span: range) -> Array | None:
        """How much the error in each column of a slab counts, if that was measured."""
        return None

    def rows_together(self, storage: Storage) -> int:
        """How many of a tensor's rows make one row of any `stored` array that has fewer."""
        return block_height(storage)

    @abstractmethod
    def stored(self, decision: Decision, rows: QTensor) -> dict[str, Array]:
        """The arrays that hold some rows of a quantized tensor, by their names in the file.

        An array of fewer than two axes, such as a tensor scale, describes the whole tensor and not only these rows.
        """

    @abstractmethod
    def contents(self, decisions: Sequence[Decision], specs: Mapping[str, Mapping[str, ArraySpec]]) -> Contents:
        """The files to write. `specs` has the arrays of each tensor, by the tensor's name and then by their own."""


def why_ragged(weight: Weight, block: int) -> str | None:
    """The reason to leave a weight whose last block would be ragged, or `None` if the block divides its rows."""
    return f"width {weight.shape[-1]} is no multiple of {block}" if weight.shape[-1] % block else None
