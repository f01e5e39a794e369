"""Time tuned kernels against default schedules, at random shapes that the tuner never measured.

    python tuned_against_default.py [--work DIR] [--shapes N]

`default` is what `warm --trials 0` stores, and `generic` is the one kernel that serves any shape. All three are
vectorized and threaded, and are timed in turns through `run`.
"""

import argparse
import statistics
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from groups import GROUPS, Group

import cinn_ray
from cinn_ray.storage.connection import Database
from cinn_ray.storage.queries import list_kernels

HERE = Path(__file__).parent
MOST_INPUT_BYTES = 256 << 20


def unmeasured_points(group: Group, measured: set[tuple[int, ...]], count: int) -> list[dict[str, int]]:
    random = np.random.default_rng(0)
    points: list[dict[str, int]] = []
    while len(points) < count:
        point = {
            dim: round(np.exp(random.uniform(np.log(low), np.log(high)))) for dim, (low, high) in group.ranges.items()
        }
        size = sum(4 * np.prod([point.get(dim, dim) for dim in shape]) for shape in group.inputs.values())
        if size <= MOST_INPUT_BYTES and tuple(sorted(point.values())) not in measured and point not in points:
            points.append(point)
    return points


def median_seconds_in_turns(calls: list[partial]) -> list[float]:
    number = max(1, int(2e-3 / min(timeit.repeat(calls[0], number=1, repeat=2))))
    rounds = [[min(timeit.repeat(call, number=number, repeat=2)) for call in calls] for _ in range(7)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def gains(name: str, work: Path, scratch: Path, count: int) -> list[tuple[float, float]]:
    group, path = GROUPS[name], HERE / f"{name}.onnx"
    hashes = {each.fusion_hash for each in cinn_ray.warm(path, group.ranges, db=work / "kernels.db").details}
    cinn_ray.warm(path, group.ranges, db=scratch / "default.db", trials=0)
    rows = [row for row in list_kernels(Database(work / "kernels.db")) if row["fusion_hash"] in hashes]
    measured = {tuple(sorted(point)) for row in rows for point in row["points"] or ()}
    models = [
        cinn_ray.load(path, db=db) for db in (work / "kernels.db", scratch / "default.db", scratch / "generic.db")
    ]
    found = []
    for point in unmeasured_points(group, measured, count):
        feeds = group.feeds(point)
        tuned, default, generic = median_seconds_in_turns([partial(model.run, feeds) for model in models])
        found.append((default / tuned, generic / tuned))
    return found


def report(name: str, found: list[tuple[float, float]]) -> None:
    default, generic = zip(*found, strict=True)
    figures = statistics.geometric_mean(default), min(default), max(default), statistics.geometric_mean(generic)
    print(f"{name:20}" + "".join(f"{figure:11.2f}x" for figure in figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, help="keep the tuned database here, or reuse side_by_side.py's")
    parser.add_argument("--groups", default=",".join(GROUPS))
    parser.add_argument("--shapes", type=int, default=20)
    args = parser.parse_args()
    print(f"{'tuned against':20}{'default':>12}{'worst':>12}{'best':>12}{'generic':>12}")
    everything = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.groups.split(","):
            found = gains(name, args.work or Path(scratch), Path(scratch), args.shapes)
            report(name, found)
            everything += found
    report("all", everything)


if __name__ == "__main__":
    main()
