"""Work that is no single kernel, timed beside its peers and recorded in a named table of ratios."""

import pytest

import fastk as fk
from bench import machine, peers, timing

ROUNDS = 9
#: Like those of the workloads, they are not round.
SHAPES = {"64K": (251, 263), "1M": (1021, 1031)}

each_size = pytest.mark.parametrize("size", SHAPES)
each_thread_count = pytest.mark.parametrize("threads", sorted({1, machine.cores()}))


def column(size, threads):
    return f"{size}, {threads} thread{'s' * (threads > 1)}"


def record(results, table, description, column, ours, rivals, target, threads=1, rounds=ROUNDS):
    """Time the `Contender`s in turn. `make report` prints the table where a page has `<!-- table -->`."""
    fk.set_num_threads(threads)
    peers.set_threads(threads)
    for contender in ours, *rivals:
        contender.result()
    for _ in range(rounds):
        timing.run_round([ours, *rivals])
        rivals = timing.in_the_running(rivals)
    best = min(rivals, key=lambda rival: rival.seconds)
    row = results["tables"].setdefault(table, {}).setdefault(description, {"target": target, "cells": {}})
    row["cells"][column] = {"peer": best.name, "ratio": best.seconds / ours.seconds, "seconds": ours.seconds}
