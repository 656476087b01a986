"""`fastk convert`, `fastk inspect` and `fastk compare`."""

import re
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from fastk.checkpoints import open_checkpoint, open_to_list
from fastk.checkpoints.checkpoint import Weight
from fastk.checkpoints.comparison import Comparison
from fastk.checkpoints.conversion import Conversion
from fastk.checkpoints.slabs import SquaredError
from fastk.checkpoints.writer import Request
from fastk.cli import display
from fastk.cli.display import bits, percent, size
from fastk.core.status import ValidationError

#: How many of the worst tensors a conversion lists, and how many patterns of names a summary gives.
_WORST, _EXAMPLES = 10, 4


class _Change(NamedTuple):
    name: str
    before: Weight
    type_after: str
    nbytes_after: int
    error: SquaredError


def convert(options: Namespace) -> None:
    started = time.perf_counter()
    options.types = dict(options.types)
    request = Request(**{field.name: getattr(options, field.name) for field in fields(Request)})
    with open_checkpoint(options.model) as source:
        conversion = Conversion(source, options.out, request)
        _show_plan(conversion)
        with display.progress("Converting", sum(each.weight.size for each in conversion.decisions)) as advance:
            report = conversion.run(advance)
        before = sum(len(file.bytes) for file in source.files)
    _show_changes(conversion, report.squared_errors, len(report.errors) if options.all else _WORST)
    display.line(
        f"Wrote {options.out} in {time.perf_counter() - started:.1f} s: {size(before)} became {size(report.size)}, "
        f"{report.bits:.2f} bits for each weight."
    )


def _show_plan(conversion: Conversion) -> None:
    """List what will be left. This comes before the conversion, so that the user can stop a long one in time."""
    left = defaultdict(list)
    for decision in conversion.decisions:
        if decision.reason:
            left[decision.reason].append(decision.name)
    rows = [
        (reason, str(len(names)), size(sum(conversion.sizes[name] for name in names)), _summary(names))
        for reason, names in left.items()
    ]
    display.table(("Left, and why", ">Tensors", ">Size", "Names"), rows)
    for note in conversion.notes:
        display.line(note)


def _show_changes(conversion: Conversion, errors: Mapping[str, SquaredError], most: int) -> None:
    decisions = {decision.name: decision for decision in conversion.decisions}
    changes = [
        _Change(name, decisions[name].weight, str(decisions[name].storage), conversion.sizes[name], error)
        for name, error in errors.items()
    ]
    _show_errors(changes, most)


def _show_errors(changes: Sequence[_Change], most: int) -> None:
    """The worst tensors, and then all together."""
    if not changes:
        return
    rows: list[Sequence[str]] = [
        (name, str(before.storage), type_after, size(before.nbytes), size(nbytes_after), percent(error.relative))
        for name, before, type_after, nbytes_after, error in sorted(changes, key=lambda each: -each.error.relative)
    ]
    if len(rows) > most:
        rows[most:] = [(f"and {len(rows) - most} more, which --all lists", *[""] * 5)]
    totals = sum(each.before.nbytes for each in changes), sum(each.nbytes_after for each in changes)
    overall = reduce(SquaredError.plus, (each.error for each in changes))
    rows.append((f"{len(changes)} in all", "", "", *map(size, totals), percent(overall.relative)))
    display.table(("Tensor", "From", "To", ">Before", ">After", ">Relative RMS error"), rows)


def inspect(options: Namespace) -> None:
    with open_to_list(options.model) as checkpoint:
        weights = checkpoint.weights
        by_storage = defaultdict(list)
        for weight in weights.values():
            by_storage[str(weight.storage)].append(weight)
        rows = [
            (name, str(each.storage), " x ".join(map(str, each.shape)), size(each.nbytes), bits(each.nbytes, each.size))
            for name, each in weights.items()
        ]
        display.table(("Tensor", "Type", ">Shape", ">Size", ">Bits"), rows)
        totals = [_totals(storage, each) for storage, each in [*by_storage.items(), ("all", list(weights.values()))]]
        display.table(("Type", ">Tensors", ">Weights", ">Size", ">Bits"), totals)


def _totals(storage: str, weights: list[Weight]) -> tuple[str, ...]:
    count, nbytes = sum(weight.size for weight in weights), sum(weight.nbytes for weight in weights)
    return storage, str(len(weights)), f"{count:,}", size(nbytes), bits(nbytes, count)


def compare(options: Namespace) -> None:
    with open_checkpoint(options.model) as reference, open_checkpoint(options.other) as other:
        comparison = Comparison(reference, other)
        if not comparison.pairs:
            raise ValidationError(f"{options.model} and {options.other} have no tensor of the same name and shape")
        twins = dict(comparison.pairs)
        with display.progress("Comparing", sum(reference.weights[name].size for name in twins)) as advance:
            errors = {pair.reference: error for pair, error in comparison.run(advance).items()}
        after = {name: other.weights[twin] for name, twin in twins.items()}
        changes = [
            _Change(name, reference.weights[name], str(after[name].storage), after[name].nbytes, error)
            for name, error in errors.items()
        ]
    _show_errors(changes, len(changes))
    for path, names in zip((options.model, options.other), comparison.unpaired, strict=True):
        if names:
            display.line(f"{len(names)} only in {path}: {_summary(names)}")
    if comparison.misfits:
        display.line(f"{len(comparison.misfits)} differ in shape: {_summary(each[0] for each in comparison.misfits)}")
    if options.plot:
        _plot(errors, options.plot)


def _pattern(name: str) -> str:
    """The name with a star for each layer's or expert's number."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", name)


def _summary(names: Iterable[str]) -> str:
    alike = defaultdict(list)
    for name in names:
        alike[_pattern(name)].append(name)
    patterns = [pattern if len(each) > 1 else each[0] for pattern, each in alike.items()]
    return ", ".join(patterns[:_EXAMPLES]) + ", ..." * (len(patterns) > _EXAMPLES)


def _plot(errors: Mapping[str, SquaredError], path: Path) -> None:
    """A row for each kind of tensor, with a dot for each layer."""
    from matplotlib.figure import Figure

    alike = defaultdict(list)
    for name in sorted(errors, key=lambda name: -errors[name].relative):
        alike[_pattern(name)].append(100 * errors[name].relative)
    rows = list(alike.items())[:50]
    figure = Figure((10, 1.2 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for row, (_, dots) in enumerate(rows):
        axes.plot(dots, [row] * len(dots), "o", alpha=0.5, color="C0")
    axes.set_yticks(range(len(rows)), [pattern for pattern, _ in rows], parse_math=False)
    axes.set(title="Relative RMS error of each tensor", xlabel="relative RMS error, %", ylim=(len(rows) - 0.5, -0.5))
    axes.grid(alpha=0.3)
    figure.savefig(path)
    display.line(f"Drew {path}.")
