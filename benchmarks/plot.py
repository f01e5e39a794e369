"""The plot of docs/reference/performance.md, from what side_by_side.py and models.py wrote with --json.

python benchmarks/plot.py GROUPS.json MODELS.json PLOT.png
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

PEERS = ("eager", "inductor", "onnxruntime")
SIZES = ("tiny", "cache-sized", "odd", "memory-sized")
Speeds = dict[str, dict[str, float]]  # By series, and then by row.


def draw(axes: Axes, title: str, speeds: Speeds) -> None:
    for (series, row), marker in zip(speeds.items(), "os^D", strict=False):
        axes.scatter(list(row.values()), list(row), label=series, marker=marker, zorder=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(title=title, xlabel="our speed against the fastest peer")
    axes.set_xscale("log", base=2)
    low, high = axes.get_xlim()
    axes.set_xticks([tick for tick in (0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 8, 16) if low <= tick <= high])
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    axes.grid(color="0.9")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=4, frameon=False, columnspacing=0.6)


def main() -> None:
    groups, models = (json.loads(Path(path).read_text()) for path in sys.argv[1:3])
    by_size: Speeds = defaultdict(dict)
    for position, (label, seconds) in enumerate(groups.items()):
        by_size[SIZES[position % len(SIZES)]][label.split()[0]] = min(map(seconds.get, PEERS)) / seconds["cinn_ray"]
    by_model: Speeds = defaultdict(dict)
    for row in models["rows"]:
        by_model[row["model"]][row["shape"]] = row["speed"]
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw(left, "Twelve fusion groups", by_size)
    draw(right, "Whole models, at batch x sequence", by_model)
    figure.savefig(sys.argv[3], dpi=90)


if __name__ == "__main__":
    main()
