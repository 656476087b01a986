"""`python -m bench.report` rewrites the measured parts of docs/performance.md, and its chart, from saved results."""

import re
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from bench import results as saved
from bench.operands import SHAPES

DOCS = Path(__file__).parent.parent / "docs"
LISTED_LOSS = 0.9


def table(heading, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [heading, ["---"] * len(heading), *rows])


def figure(ratio):
    return f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"


def grouped(scores, key):
    groups = defaultdict(list)
    for score in scores:
        groups[key(score.record)].append(score)
    return groups


def setup(results):
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"`{results['command']}` on {machine['cpu']}, {machine['cores']} cores, {machine['system']}, with {versions}."
    )


def by_size(scores):
    groups = grouped(scores, lambda record: (record["awkward"], record["threads"], record["size"]))
    rows = [
        [f"{'awkward' if awkward else 'natural'} layouts, {threads} thread{'s' * (threads > 1)}"]
        + [figure(saved.mean_ratio(found)) if (found := groups[awkward, threads, size]) else "" for size in SHAPES]
        for awkward, threads in sorted({key[:2] for key in groups})
    ]
    native = saved.mean_ratio(s for s in scores if s.peer != "softposit")
    caveat = f"Without posits, whose peer is Python, the mean is {native:.2f}."
    summary = f"{saved.headline(scores)} {caveat}\n{saved.limits_headline(scores)}"
    return f"{summary}\n\n{table(['Geometric mean', *SHAPES], rows)}"


def by_interface(scores):
    names = {
        "out": "function with `out=`",
        "function": "function",
        "run": "`run`",
        "run_op": "`run_op`",
        "fused": "fused",
    }
    timed = [s for s in scores if names.keys() <= s.record["fastk"].keys()]
    groups = grouped(timed, lambda record: record["size"])
    rows = [
        [
            label,
            *[figure(saved.mean_ratio(s._replace(ratio=s.ratio_of(name)) for s in groups[size])) for size in SHAPES],
        ]
        for name, label in names.items()
    ]
    return table(["Elementwise, one thread", *SHAPES], rows)


def natural(scores):
    own = [s for s in scores if not s.record["awkward"] and s.record["threads"] == 1]
    groups = grouped(own, lambda record: record["workload"])
    return {name: {s.record["size"]: s for s in groups[name]} for name in sorted(groups)}


def by_workload(scores):
    rows = [
        [name, sizes["64K"].peer, f"{round(sizes['64K'].target, 1):g}"]
        + [figure(sizes[size].ratio) + "*" * (not sizes[size].met) for size in SHAPES]
        + [f"{sizes['16M'].stream:.0%}"]
        for name, sizes in natural(scores).items()
    ]
    return table(["Work", "Fastest peer at 64K", "Target", *SHAPES, "Of the limit at 16M"], rows).replace("*", "†")


def losses(scores):
    groups = grouped(saved.losses(scores), lambda record: record["workload"])
    rows = [
        [name, len(found), figure(found[0].ratio), found[0].id.removeprefix(f"{name}-"), found[0].peer]
        for name, found in groups.items()
        if found[0].ratio < LISTED_LOSS
    ]
    return table(["Work", "Cases lost", "Worst ratio", "Where", "To"], rows)


def costs(results):
    rows = [[what, value + "†" * (not met), target] for what, value, target, met in saved.cost_rows(results)]
    return table(["Cost", "Measured", "Target"], rows)


def changing(results):
    return table(["Work, one thread", "Peer", "Target", "function", "`run`", "fused"], saved.changing_rows(results))


def comparison(rows):
    return table(["Work", "Fastest peer", "Target", *saved.columns(rows)], saved.table_rows(rows))


def chart(scores, path):
    workloads = sorted(natural(scores).items(), key=lambda item: item[1]["64K"].ratio)
    drawing = Figure((13, 5.5), layout="constrained")
    axes = drawing.subplots()
    for size, marker in zip(SHAPES, ".o+x", strict=True):
        axes.plot([sizes[size].ratio for _, sizes in workloads], marker, label=size, markersize=4)
    axes.set(
        yscale="log", ylim=(0.2, 100), ylabel="fastest peer's time / fastk's, one thread", xlim=(-1, len(workloads))
    )
    axes.set_xticks(range(len(workloads)), [name for name, _ in workloads], rotation=90, fontsize=6)
    axes.hlines([1, saved.MEAN_TARGET], -1, len(workloads), "grey", ["solid", "dashed"], linewidth=0.7)
    axes.legend(title="elements")
    drawing.savefig(path, dpi=90)


def main():
    results = saved.load(saved.default_path())
    scores = saved.scores(results)
    parts = {
        "setup": setup(results),
        "sizes": by_size(scores),
        "interfaces": by_interface(scores),
        "losses": losses(scores),
        "changing": changing(results),
        **{name: comparison(rows) for name, rows in results["tables"].items()},
        "costs": costs(results),
        "workloads": by_workload(scores),
    }
    page = DOCS / "performance.md"
    marked = r"(?s)<!-- (\w+) -->.*?<!-- end -->"
    page.write_text(
        re.sub(marked, lambda found: f"<!-- {found[1]} -->\n{parts[found[1]]}\n<!-- end -->", page.read_text())
    )
    chart(scores, DOCS / "performance.png")


if __name__ == "__main__":
    main()
