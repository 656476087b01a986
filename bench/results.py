"""Saved measurements, and the ratios and verdicts that follow from them."""

import json
import statistics
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent.parent / ".benchmarks"
MEAN_TARGET = 3
CALL_TARGET = 0.67
"""At 1K elements the call is all there is to time."""
STREAM_TARGET = 0.9
ONE_THREAD = "one thread"
"""In a case with several threads, the same call on the same data without them."""
NOISE = 1.1


def default_path(avx2=False):
    return FOLDER / ("results-avx2.json" if avx2 else "results.json")


def load(path):
    return json.loads(Path(path).read_text())


def save(path, results):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(results, indent=1))


class Score(NamedTuple):
    id: str
    record: dict
    seconds: float
    peer: str
    ratio: float
    target: float
    stream: float
    """The share of the streaming limit."""
    met: bool

    def ratio_of(self, interface):
        return self.record["peers"][self.peer] / self.record["fastk"][interface]


def score(case_id, record):
    seconds, peers = next(iter(record["fastk"].values())), record["peers"]
    peer = min(peers, key=peers.get)
    ratio, stream = peers[peer] / seconds, record["stream"] / seconds
    if record["size"] == "1K":
        target, met = CALL_TARGET, ratio >= CALL_TARGET
    elif record["size"] == "16M":
        target, met = 1, ratio >= 1 and (stream >= STREAM_TARGET or not record["light"])
    else:
        # Peers can have targets of their own; the strictest is stated against the fastest peer.
        target = peers[peer] / min(peers[name] / record["targets"][name] for name in peers)
        beyond_the_limit = peers[peer] / record["stream"] * STREAM_TARGET < target
        met = ratio >= target or (beyond_the_limit and ratio >= 1 and stream >= STREAM_TARGET)
    return Score(case_id, record, seconds, peer, ratio, target, stream, met)


def scores(results):
    """Worst first: those that miss their target, then by how far they are from it."""
    found = (score(case_id, record) for case_id, record in results["cases"].items())
    return sorted(found, key=lambda s: (s.met, s.ratio / s.target))


def mean_ratio(scores):
    return statistics.geometric_mean(s.ratio for s in scores)


def headline(scores):
    return (
        f"Of {len(scores)} cases, {sum(not s.met for s in scores)} miss their target, and "
        f"{len(losses(scores))} above 1K elements are slower than a peer."
    )


def limits_headline(scores):
    light = [s for s in scores if s.record["size"] == "16M" and s.record["light"] and not s.record["awkward"]]
    threaded = [s.seconds / s.record["fastk"][ONE_THREAD] for s in scores if ONE_THREAD in s.record["fastk"]]
    sentences = []
    if light:
        sentences.append(
            f"Of {len(light)} light 16M cases in natural layouts, {sum(s.stream >= STREAM_TARGET for s in light)} "
            f"reach {STREAM_TARGET:.0%} of the limit; the median is {statistics.median(s.stream for s in light):.0%}."
        )
    if threaded:
        sentences.append(
            f"In {sum(ratio > NOISE for ratio in threaded)} of {len(threaded)} cases, all threads take over "
            f"{NOISE - 1:.0%} longer than one."
        )
    return " ".join(sentences)


def losses(scores):
    return sorted((s for s in scores if s.ratio < 1 and s.record["size"] != "1K"), key=lambda s: s.ratio)


def cost_rows(results):
    """`(description, measured, target, met)` for each cost."""
    for description, cost in results["costs"].items():
        value, unit, relation, target = cost["value"], cost["unit"], cost["relation"], cost["target"]
        met = value <= target if relation == "at most" else value >= target
        yield description, f"{value:.3g} {unit}", f"{relation} {target} {unit}", met


def changing_rows(results):
    """The description, peer and target of each call that changes, and its ratio through each interface."""
    for description, row in results["changing"].items():
        peer = min(row["peers"], key=row["peers"].get)
        ratios = [
            row["peers"][peer] / row["fastk"][name] if name in row["fastk"] else None
            for name in ("function", "run", "fused")
        ]
        yield description, peer, row["target"], *[f"{x:.2f}" + "†" * (x < row["target"]) if x else "" for x in ratios]


def cliff_rows(results):
    """For each variation: the ordinary call's microseconds, how many times as long it takes, and the target."""
    for description, row in results.get("cliffs", {}).items():
        times, target = row["varied"] / row["ordinary"], row["target"]
        yield description, figure(row["ordinary"] * 1e6), figure(times) + "†" * (times > target), target


def figure(ratio):
    return f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"


def columns(table):
    return list(dict.fromkeys(name for row in table.values() for name in row["cells"]))


def table_rows(table):
    """The description, the fastest peers and the target of each row, and its ratios."""
    for description, row in table.items():
        cells, target = [row["cells"].get(name) for name in columns(table)], row["target"]
        ratios = [figure(each["ratio"]) + "†" * (each["ratio"] < target) if each else "" for each in cells]
        yield description, ", ".join(dict.fromkeys(each["peer"] for each in cells if each)), target, *ratios


def merged(earlier, later):
    """Results with what a later run has measured again."""
    tables = earlier.get("tables", {})
    tables = tables | {name: tables.get(name, {}) | rows for name, rows in later["tables"].items()}
    return {part: earlier.get(part, {}) | later[part] for part in later} | {"tables": tables}
