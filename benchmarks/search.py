"""How near the default search comes to an exhaustive one, and a bucket's kernel to one tuned for an exact shape.

    python -m benchmarks.search [--groups a,b] [--shapes N] [--work DIR] [--json FILE]

Each group is tuned over its ranges with the default trials, as `warm` does it. A bucket's kernel is then timed at a
shape that the tuner never timed, in turns with the bucket's default and with two rivals from `search_table.py`:

    exhaustive   the best of the grid at the two shapes that the tuner times this bucket at
    exact        the best of the grid at this one shape

A figure is a time over the rival's, so 1.05 is 5% behind.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.search_table import BACKEND, DEFAULT_GROUPS, RememberingWorkers, Table
from cinn_ray.tuning.search import tune

Times = dict[str, float]  # Microseconds at one shape, by whose kernel it is.
FIGURES = (("bucket", "exhaustive"), ("bucket", "exact"), ("exhaustive", "exact"), ("default", "exhaustive"))


def compare(table: Table, workers: RememberingWorkers, count: int) -> dict[str, Times]:
    tuned = {kernel.bucket: kernel.binary for kernel in tune(table.task, workers).kernels}
    found = {}
    for shape in table.shapes[:count]:
        own, points = tuned[shape.bucket.label], shape.bucket.points
        binaries = {
            "bucket": own,
            "default": table.binaries[next(BACKEND.defaults(BACKEND.measure(table.task.info, points[-1])))],
            "exhaustive": table.best(shape, points, [own]),
            "exact": table.best(shape, [shape.point], [own]),
        }
        times = table.watch.medians(shape.point, binaries.values(), rounds=11)
        found[f"{table.name} {shape.point}"] = {who: times[binary.hash] for who, binary in binaries.items()}
    return found


def report(name: str, shapes: int, figures: Sequence[float]) -> None:
    print(f"{name:20}{shapes:8}" + "".join(f"{figure:22.3f}" for figure in figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--groups", default=DEFAULT_GROUPS, help="any of those in workloads/groups.py")
    parser.add_argument("--shapes", type=int, default=14, help="the most for a group, each in a bucket of its own")
    parser.add_argument("--work", type=Path, help="keep the grid's binaries and times here, and reuse them")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    print(f"{'':20}{'shapes':>8}" + "".join(f"{' / '.join(pair):>22}" for pair in FIGURES))
    everything, figures = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        workers = RememberingWorkers(work := args.work or Path(scratch))
        for name in args.groups.split(","):
            everything |= (found := compare(Table(name, work, workers), workers, args.shapes))
            figures.append([statistics.geometric_mean(row[a] / row[b] for row in found.values()) for a, b in FIGURES])
            report(name, len(found), figures[-1])
    report("mean of the groups", len(everything), list(map(statistics.geometric_mean, zip(*figures, strict=True))))
    if args.json:
        args.json.write_text(json.dumps(everything, indent=1))


if __name__ == "__main__":
    main()
