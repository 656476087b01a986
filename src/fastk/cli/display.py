"""Tables, sizes and the progress bar. Names come from files, so none is read as markup or as a terminal's command."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import filesize


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], object]]:
    """A bar on the terminal, if there is one, and the function that moves it."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    # These take a twentieth of a small model's conversion to import.
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Plain columns that are never cut or wrapped, so that they can be searched. A title's `>` aligns to the right."""
    if not rows:
        return
    lines = [[title.removeprefix(">") for title in titles], *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligners = [str.rjust if title.startswith(">") else str.ljust for title in titles]
    for cells in lines:
        print(
            "  ".join(align(cell, width) for align, cell, width in zip(aligners, cells, widths, strict=True)).rstrip()
        )
    print()


def line(text: str) -> None:
    print(printable(text))


def size(nbytes: int) -> str:
    return str(filesize.decimal(nbytes))


def bits(nbytes: int, count: int) -> str:
    return f"{8 * nbytes / count:.2f}" if count else "-"


def percent(fraction: float) -> str:
    return f"{100 * fraction:#.3g}".rstrip(".") + "%" if fraction else "0%"


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]
