"""`python -m bench.report` rewrites the measured parts of the README and the manual, from saved results.

A table that was not measured stays as it is.
"""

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
#: The README's jobs. Each is the table, the row and the column of a comparison.
JOBS = {
    "Turn an RGB picture to gray": ("formulas", "RGB to gray", "1M, 1 thread"),
    "Find edges with a Sobel filter": ("filters", "Sobel edges", "1M, 1 thread"),
    "Develop a Bayer mosaic into a sharpened picture": ("filters", "Camera pipeline", "1M, 1 thread"),
    "Resize and letterbox a picture into an int8 model input": ("filters", "Letterboxed model input", "1M, 1 thread"),
    "Quantize weights to `q4_k`": ("schemes", "to `q4_k`", "1M"),
    "Multiply `q4_0` weights by a vector in 8 bits": ("products", "4 bits by 1 vector in 8 bits", "4M, 1 thread"),
    "Multiply them by a vector of floats": ("products", "4 bits by 1 vector in float32", "4M, 1 thread"),
    "Add up float32 values, exactly": ("sums", "sum of float32", "1M, 1 thread"),
}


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


def jobs(tables):
    cells = {job: tables[name][work]["cells"][column] for job, (name, work, column) in JOBS.items()}
    rows = [[job, cell["peer"], figure(cell["ratio"])] for job, cell in cells.items()]
    return table(["Job", "Fastest peer", "Times as fast"], rows)


def by_family(found):
    def row(family):
        where, worst = family.worst
        cells = [family.name, figure(family.mean), figure(worst)]
        cells.append(f"{statistics.median(family.shares):.0%}" if family.shares else "")
        lost = sum(ratio < 1 for ratio in family.ratios.values())
        return [*cells, f"{lost} of {len(family.ratios)}", where]

    heading = ["Family", "Geometric mean", "Worst", "Of the limit", "Cases lost", "Worst case"]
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


def cliffs(results):
    return table(["Variation", "Ordinary call, µs", "Times as long", "At most"], saved.cliff_rows(results))


def changing(results):
    return table(["Work, one thread", "Peer", "Target", "function", "`run`", "fused"], saved.changing_rows(results))


def comparison(rows):
    return table(["Work", "Fastest peer", "Target", *saved.columns(rows)], saved.table_rows(rows))


def of_kernels(results):
    scores, found = saved.scores(results), families.of(results)
    native = [each for each in scores if each.peer != "softposit"]
    families.chart(found, DOCS / "performance.png")
    return {
        "setup": setup(results),
        "families": by_family(found),
        "sizes": by_size(native),
        "interfaces": by_interface(native),
        "losses": losses(scores),
        "workloads": by_workload(scores),
    }


def main():
    results = saved.load(saved.default_path())
    parts = {name: comparison(rows) for name, rows in results["tables"].items()}
    parts |= {part.__name__: part(results) for part in (changing, cliffs, costs) if results[part.__name__]}
    if results["cases"]:
        parts |= of_kernels(results)
    if all(name in results["tables"] for name, _, _ in JOBS.values()):
        parts["jobs"] = jobs(results["tables"])
    for page in DOCS.parent / "README.md", *DOCS.glob("*.md"):
        text = re.sub(
            r"(?s)<!-- (\w+) -->.*?<!-- end -->",
            lambda found: f"<!-- {found[1]} -->\n{parts[found[1]]}\n<!-- end -->" if found[1] in parts else found[0],
            page.read_text("utf-8"),
        )
        page.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
