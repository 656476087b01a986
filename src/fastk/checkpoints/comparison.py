"""The error of each tensor of one checkpoint against another, also across containers."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from fastk.checkpoints import slabs
from fastk.checkpoints.checkpoint import Checkpoint
from fastk.checkpoints.slabs import SlabReader, SquaredError, spans, values
from fastk.core.arrays import Array
from fastk.system.loading import imported

_HEAD_COUNTS = {"attn_q": "head_count", "attn_k": "head_count_kv"}


class Twins(NamedTuple):
    """The names of one tensor in the reference and in the other checkpoint."""

    reference: str
    other: str


class Comparison:
    def __init__(self, reference: Checkpoint, other: Checkpoint) -> None:
        self._checkpoints = reference, other
        ggufs = [each for each in self._checkpoints if each.is_gguf]
        #: The GGUF checkpoint, if only one of the two is GGUF. Names then have to be translated.
        self._gguf = ggufs[0] if len(ggufs) == 1 else None
        named = [Twins(*names) for names in self._same_names()]
        shapes = {pair: (reference.weights[pair.reference].shape, other.weights[pair.other].shape) for pair in named}
        #: The tensors that are measured.
        self.pairs = [pair for pair, (first, second) in shapes.items() if first == second]
        #: The tensors that both checkpoints have, but in different shapes.
        self.misfits = [pair for pair, (first, second) in shapes.items() if first != second]
        paired = {pair.reference for pair in named}, {pair.other for pair in named}
        #: The names in each checkpoint that the other lacks.
        self.unpaired = [
            [n for n in each if n not in names] for each, names in zip((reference, other), paired, strict=True)
        ]

    def _same_names(self) -> Iterator[tuple[str, str]]:
        reference, other = self._checkpoints
        if self._gguf is None:
            yield from ((name, name) for name in reference if name in other)
            return
        renamed = _gguf_names(self._gguf)
        for name in reference if self._gguf is other else other:
            if (twin := name if name in self._gguf else renamed(name)) in self._gguf:
                yield (name, twin) if self._gguf is other else (twin, name)

    def run(self, advance: Callable[[int], object] = lambda elements: None) -> dict[Twins, SquaredError]:
        # Each tensor has an error for each form that `_errors` tries.
        forms: dict[Twins, list[SquaredError]] = {}
        with closing(
            slabs.results(self._tasks(), [file for each in self._checkpoints for file in each.files])
        ) as results:
            for pair, elements, errors in results:
                forms[pair] = list(map(SquaredError.plus, forms[pair], errors)) if pair in forms else errors
                advance(elements)
        return {pair: min(forms.get(pair, [SquaredError()])) for pair in self.pairs}

    def _tasks(self) -> Iterator[Callable[[], tuple[Twins, int, list[SquaredError]]]]:
        for pair in self.pairs:
            weights = [each.weights[name] for each, name in zip(self._checkpoints, pair, strict=True)]
            shape, readers, head = weights[0].shape, [weight.reader() for weight in weights], self._head_size(pair)
            unit = math.lcm(*(weight.unit for weight in weights), head or 1)
            yield from (partial(self._errors, pair, readers, span, head) for span in spans(shape, unit))

    def _head_size(self, pair: Twins) -> int | None:
        """The elements of one attention head, if GGUF may have this tensor's rows in another order."""
        if self._gguf is None:
            return None
        name, metadata = pair[self._gguf is self._checkpoints[1]], self._gguf.metadata
        if not (match := re.search(r"\b(attn_[qk])\.(weight|bias)$", name)):
            return None
        prefix, weight = f"{metadata.get('general.architecture')}.attention", self._gguf.weights[name]
        heads = metadata.get(f"{prefix}.{_HEAD_COUNTS[match[1]]}", metadata.get(f"{prefix}.head_count"))
        is_in_halves = isinstance(heads, int) and heads > 0 and weight.shape and weight.shape[0] % (2 * heads) == 0
        return weight.size // heads if is_in_halves else None

    def _errors(
        self, pair: Twins, readers: list[SlabReader], span: range, head: int | None
    ) -> tuple[Twins, int, list[SquaredError]]:
        both = [read(span) for read in readers]
        errors = [slabs.error(*both)]
        if self._gguf is not None:
            side = self._gguf is self._checkpoints[1]
            width = math.prod(self._gguf.weights[pair[side]].shape[1:])
            for undo in _undoings(pair[side], head, width):
                original = undo(values(both[side], np.dtype(np.float32)))
                errors.append(slabs.error(*((both[0], original) if side else (original, both[1]))))
        return pair, len(span), errors


def _undoings(name: str, head: int | None, width: int) -> Iterator[Callable[[Array], Array]]:
    """Functions that undo what llama.cpp's converter does to such a tensor in some models.

    The file does not say whether it did, so the tensor is measured both ways, and the nearer counts.
    """
    if head:  # For Llama's rotary embedding it interleaves the two halves of each head.
        yield lambda x: x.reshape(-1, head // width // 2, 2, width).swapaxes(1, 2).reshape(-1)
    if name.endswith("norm.weight"):  # Gemma's norms and their kin add 1 to their weights.
        yield lambda x: x - 1
    if name.endswith(".ssm_a"):  # State-space models keep the logarithm of its negative.
        yield lambda x: np.log(np.maximum(-x, np.finfo(np.float32).tiny))


def _gguf_names(checkpoint: Checkpoint) -> Callable[[str], str]:
    """The function from a tensor's name in transformers to its name in this GGUF file."""
    gguf, architecture = imported("gguf"), checkpoint.metadata.get("general.architecture")
    known = [code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    if not known:
        return lambda name: name
    names = gguf.get_tensor_name_map(known[0], len({name.split(".")[1] for name in checkpoint if name[:4] == "blk."}))
    return lambda name: names.get_name(name, try_suffixes=(".weight", ".bias")) or name
