"""Ratios by family of work. No mean mixes families, so a peer that is written in Python cannot lift another's."""

import statistics
from collections import defaultdict
from typing import NamedTuple

from matplotlib.figure import Figure

from bench import results as saved

#: The tables of `bench.comparisons` that count as families.
TITLES = {
    "formulas": "Pixel and sample formulas",
    "filters": "Filters, pools and resizing",
    "sums": "Float sums, norms, calibration",
    "schemes": "Block-scaled schemes",
    "gradients": "Fake quantization in PyTorch",
}
_MOST_DRAWN = 64


class Family(NamedTuple):
    name: str
    #: Of the cases of 64K elements or more, by their descriptions.
    ratios: dict
    #: The shares of the streaming limit, where that was timed.
    shares: list

    @property
    def mean(self):
        return statistics.geometric_mean(self.ratios.values())

    @property
    def worst(self):
        return min(self.ratios.items(), key=lambda item: item[1])


def of(results):
    """Best first."""
    groups = defaultdict(list)
    for score in saved.scores(results):
        if score.record["size"] != "1K":
            groups[score.record["family"]].append(score)
    found = [Family(name, {s.id: s.ratio for s in own}, [s.stream for s in own]) for name, own in groups.items()]
    for name in TITLES.keys() & results["tables"].keys():
        rows = results["tables"][name].items()
        ratios = {f"{work}, {column}": cell["ratio"] for work, row in rows for column, cell in row["cells"].items()}
        found.append(Family(TITLES[name], ratios, []))
    return sorted(found, key=lambda family: -family.mean)


def chart(families, path):
    drawing = Figure((8, 0.32 * len(families) + 0.9), layout="constrained")
    axes = drawing.subplots()
    for row, family in enumerate(families):
        ratios = [min(ratio, _MOST_DRAWN) for ratio in family.ratios.values()]
        colours = ["tab:red" if ratio < 1 else "tab:blue" for ratio in ratios]
        axes.scatter(ratios, [row] * len(ratios), 60, colours, marker="|", alpha=0.35, linewidths=1)
        axes.plot(min(family.mean, _MOST_DRAWN), row, "ko")
        axes.annotate(saved.figure(family.mean), (1.01, row), xycoords=("axes fraction", "data"), va="center")
    axes.set(xscale="log", xlim=(0.25, 1.15 * _MOST_DRAWN), ylim=(len(families) - 0.5, -0.5))
    axes.set_xlabel("times as fast as the fastest peer: a mark for each case, and a dot for their mean")
    axes.set_yticks(range(len(families)), [family.name for family in families])
    axes.set_xticks([0.5, 1, 3, 10, 30, _MOST_DRAWN], ["0.5", "1", "3", "10", "30", "more"])
    axes.minorticks_off()
    axes.vlines([1, saved.MEAN_TARGET], -1, len(families), "grey", ["solid", "dashed"], linewidth=0.7)
    drawing.savefig(path, dpi=100)
