"""Deciding what becomes of each tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fastk.core.status import ValidationError
from fastk.formats.schemes.named import get_scheme
from fastk.formats.schemes.scheme import Scheme
from fastk.interop.checkpoints import layers
from fastk.interop.checkpoints.weights import Kind, Weight, label

SKIPPED, NOT_FLOAT = "named by --skip", "not floating point"
#: The schemes whose loaders take several sizes of block, and those sizes.
ANY_BLOCK, BLOCKS = ("int4", "fp8_block"), (128, 64, 32)


@dataclass(frozen=True)
class Step:
    """One tensor of the source, and the type or scheme in which it is written."""

    name: str
    weight: Weight
    kind: Kind
    #: Why that is not the target.
    reason: str | None = None

    @property
    def is_copy(self) -> bool:
        return self.weight.has(self.kind)


class Rules(Protocol):
    """What the program that loads a container can take."""

    #: Whether layers that a server fuses must be treated alike.
    fuses: bool

    def why_not(self, name: str, weight: Weight, target: Kind) -> str | None:
        """The reason why this tensor cannot have the target's type or scheme."""

    def kept(self, weight: Weight) -> Kind:
        """The type or scheme of a tensor that is left."""


def planned(weights: Mapping[str, Weight], target: Kind, skip: Sequence[str], rules: Rules) -> list[list[Step]]:
    """The steps, with those together that share a tensor scale."""
    skipped, to_floats = layers.matching(skip, list(weights)), isinstance(target, np.dtype)

    def why_not(name: str) -> str | None:
        weight = weights[name]
        if not weight.is_real:
            return NOT_FLOAT
        role = None if to_floats else layers.role(name, weight.shape) if weight.size else layers.NOT_LINEAR
        return role or (SKIPPED if name in skipped else rules.why_not(name, weight, target))

    def step_for(name: str, reason: str | None) -> Step:
        return Step(name, weights[name], rules.kept(weights[name]) if reason else target, reason)

    groups = []
    for names in layers.fused(weights) if rules.fuses and not to_floats else ([name] for name in weights):
        reasons = [why_not(name) for name in names]
        if any(reasons):
            reasons = [reason or "fused by servers with a layer that is left" for reason in reasons]
        groups.append(list(map(step_for, names, reasons)))
    if all(step.reason for group in groups for step in group):
        why = "; ".join(sorted({str(step.reason) for group in groups for step in group})) or "there are none"
        raise ValidationError(f"no tensor can be converted to {label(target)} ({why})")
    return groups


def undivided(weight: Weight, block: int, remedy: str) -> str | None:
    """The reason to leave a weight whose last block would be ragged."""
    width = weight.shape[-1]
    return f"width {width} is no multiple of {block}{remedy}" if width % block else None


def named_scheme(name: str, block: int | None) -> Scheme:
    scheme = get_scheme(name)
    return scheme.replace(block_shape=(block,) * len(scheme.block_shape), name=name) if block else scheme
