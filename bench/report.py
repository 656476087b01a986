"""`python -m bench.report` rewrites the measured parts of the README and the manual, from saved results."""

import re
import statistics
from collections import defaultdict
from pathlib import Path

from bench import families
from bench import results as saved
from bench.operands import SHAPES
from bench.results import figure

DOCS = Path(__file__).parent.parent / "docs"
LISTED_LOSS = 0.9


def table(heading, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [heading, ["---"] * len(heading), *rows])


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


def by_family(found, *, with_cases):
    def row(family):
        where, worst = family.worst
        cells = [family.name, figure(family.mean), figure(worst)]
        cells.append(f"{statistics.median(family.shares):.0%}" if family.shares else "")
        lost = sum(ratio < 1 for ratio in family.ratios.values())
        return cells + [f"{lost} of {len(family.ratios)}", where] * with_cases

    heading = ["Family", "Geometric mean", "Worst", "Of the limit"] + ["Cases lost", "Worst case"] * with_cases
    return table(heading, map(row, found))


def by_size(scores):
    groups = grouped(scores, lambda record: (record["awkward"], record["threads"], record["size"]))
    rows = [
        [f"{'awkward' if awkward else 'natural'} layouts, {threads} thread{'s' * (threads > 1)}"]
        + [figure(saved.mean_ratio(found)) if (found := groups[awkward, threads, size]) else "" for size in SHAPES]
        for awkward, threads in sorted({key[:2] for key in groups})
    ]
    return f"{table(['Geometric mean', *SHAPES], rows)}\n\n{saved.headline(scores)}\n{saved.limits_headline(scores)}"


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


def main():
    results = saved.load(saved.default_path())
    scores, found = saved.scores(results), families.of(results)
    native = [each for each in scores if each.peer != "softposit"]
    parts = {
        "setup": setup(results),
        "headline": by_family(found, with_cases=False),
        "families": by_family(found, with_cases=True),
        "sizes": by_size(native),
        "interfaces": by_interface(native),
        "losses": losses(scores),
        "changing": changing(results),
        "cliffs": table(["Variation", "Ordinary call, µs", "Times as long", "At most"], saved.cliff_rows(results)),
        **{name: comparison(rows) for name, rows in results["tables"].items()},
        "costs": costs(results),
        "workloads": by_workload(scores),
    }
    for page in DOCS.parent / "README.md", *DOCS.glob("*.md"):
        text = re.sub(
            r"(?s)<!-- (\w+) -->.*?<!-- end -->",
            lambda found: f"<!-- {found[1]} -->\n{parts[found[1]]}\n<!-- end -->" if found[1] in parts else found[0],
            page.read_text("utf-8"),
        )
        page.write_text(text, "utf-8")
    families.chart(found, DOCS / "performance.png")


if __name__ == "__main__":
    main()
