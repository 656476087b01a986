"""Options, the list of cases and the summary. NumPy must not load before `--avx2` has had its say."""

import os
import shlex
from pathlib import Path

import pytest

from bench import machine
from bench import results as saved

INTERFACES = "function,run,run_op,fused"
RESULTS = pytest.StashKey[dict]()


def pytest_addoption(parser):
    add = parser.getgroup("fastk benchmarks").addoption
    add("--seed", type=int, default=0, help="draws the random shapes and layouts")
    add("--every-layout", action="store_true", help="cross every workload with every layout and size")
    add("--interfaces", default=INTERFACES, help="what to time beside the main call (default: %(default)s)")
    add("--rounds", type=int, help="samples for each contender (default: 3 to 7, by their length)")
    add("--avx2", action="store_true", help="hold fastk, and the peers that allow it, to AVX2")
    add("--worst", type=int, default=60, help="rows in the summary (default: %(default)s)")
    add("--results", type=Path, help="the JSON file to write (default: .benchmarks/results[-avx2].json)")
    add("--append", action="store_true", help="add to the JSON file instead of replacing it")


def pytest_configure(config):
    if config.option.avx2:
        machine.hold_to_avx2()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Start-up is timed as for an installed package, with bytecode.
    config.stash[RESULTS] = {"cases": {}, "costs": {}, "changing": {}, "cliffs": {}, "tables": {}}
    for peer in "torch", "numba":
        config.addinivalue_line("filterwarnings", f"ignore:::{peer}")
    config.addinivalue_line("filterwarnings", "ignore:.*quantize_per_tensor.*deprecated")


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        from bench import cases

        option = metafunc.config.option
        metafunc.parametrize("case", list(cases.plan(option.seed, option.every_layout)), ids=lambda c: c.id)


@pytest.fixture
def results(pytestconfig):
    return pytestconfig.stash[RESULTS]


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_group_stats():
    """Silences pytest-benchmark's table, which would rank unrelated cases by absolute time."""
    return []


def pytest_terminal_summary(terminalreporter, config):
    results, option, write = config.stash[RESULTS], config.option, terminalreporter.write_line
    if scores := saved.scores(results):
        terminalreporter.section("the fastest peer's time / fastk's, worst first")
        others = [name for name in INTERFACES.split(",") if name in option.interfaces.split(",")]
        heading = f"{'case':46}{'fastk us':>10}{'ratio':>8}{'target':>7}{'stream':>7}  {'peer':16}"
        write(heading + "".join(f"{name:>9}" for name in others))
        for s in scores[: option.worst]:
            row = f"{s.id:46}{s.seconds * 1e6:10.2f}{s.ratio:8.2f}{s.target:7.3g}{s.stream:7.0%}  {s.peer:16}"
            row += "".join(f"{s.ratio_of(x):9.2f}" if x in s.record["fastk"] else " " * 9 for x in others)
            write(row + ("" if s.met else "  MISS"), red=not s.met)
        write(saved.headline(scores), bold=True)
        write(saved.limits_headline(scores))
    if results["costs"]:
        terminalreporter.section("costs")
        for description, measured, target, met in saved.cost_rows(results):
            write(f"{description:66}{measured:>12}   {target}{'' if met else '  MISS'}", red=not met)
    for title, rows in (
        ("calls that change: peer, target, function, run, fused", saved.changing_rows(results)),
        ("cliffs: the ordinary call in us, times as long, target", saved.cliff_rows(results)),
        *[
            (f"{name}: {' | '.join(saved.columns(rows))}", saved.table_rows(rows))
            for name, rows in results["tables"].items()
        ],
    ):
        for at, (description, *cells) in enumerate(rows):
            if not at:
                terminalreporter.section(title)
            write(f"{description:66}" + "".join(f" {cell:>8}" for cell in cells))
    if any(results.values()):
        path = option.results or saved.default_path(option.avx2)
        if option.append and path.exists():
            earlier = saved.load(path)
            results = saved.merged(earlier, results)
        command = shlex.join(["pytest", *map(str, config.invocation_params.args)])
        saved.save(path, {**results, "command": command, "machine": machine.describe()})
        write(f"Saved in {path}")
