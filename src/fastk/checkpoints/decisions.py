"""Deciding what becomes of each tensor: it gets the target's type or scheme, or is left for a reason."""

from collections.abc import Mapping, Sequence

import numpy as np

from fastk.checkpoints import layers
from fastk.checkpoints.weights import Weight
from fastk.checkpoints.writer import Decision, Writer
from fastk.core.status import ValidationError


def decide(weights: Mapping[str, Weight], writer: Writer, skip: Sequence[str]) -> list[list[Decision]]:
    """A decision for each tensor. Layers that a server fuses form a group, which is converted or left as a whole."""
    skipped, quantizes = layers.matching(skip, list(weights)), not isinstance(writer.target, np.dtype)

    def why_left(name: str) -> str | None:
        weight = weights[name]
        if not weight.is_real:
            return "not floating point"
        if quantizes and (role := layers.role(name, weight.shape) if weight.size else layers.NOT_LINEAR):
            return role
        return "named by --skip" if name in skipped else writer.why_left(name, weight)

    def decided(name: str, reason: str | None) -> Decision:
        return Decision(name, weights[name], writer.kept(weights[name]) if reason else writer.target, reason)

    groups = []
    for names in layers.fused(weights) if writer.minds_fusion and quantizes else ([name] for name in weights):
        reasons = list(map(why_left, names))
        if any(reasons):
            reasons = [reason or "fused by servers with a layer that is left" for reason in reasons]
        groups.append(list(map(decided, names, reasons)))
    if all(each.reason for group in groups for each in group):
        why = "; ".join(sorted({str(each.reason) for group in groups for each in group})) or "there are none"
        raise ValidationError(f"no tensor can be converted to {writer.target} ({why})")
    return groups
