"""A server that starts on generic kernels beside a watcher, and comes to serve tuned ones without a restart.

This process is the server. Two threads call the model and check every answer against float64, and a third refreshes it.
The traffic moves to new shapes whenever it runs tuned. It exits with 1 if an answer is wrong, if tuning takes too long,
if memory grows, or if the watcher holds a process while it is idle or does not stop cleanly.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import onnx

import cinn_ray
from cinn_ray.runtime.model import Model
from examples.transformer_block import evaluate_in_float64, make_feeds, make_model

PHASES = ([(1, 12), (1, 16)], [(2, 48)], [(8, 100)])  # Each has the batches and lengths that its traffic comes in.
SHAPES = [shape for phase in PHASES for shape in phase]
TOLERANCE = 1e-5
MAX_GROWTH_MB = 16
SETTLED_REFRESHES = 300


class Traffic:
    """Calls at the shapes of the current phase, from any number of threads."""

    def __init__(self, model: Model) -> None:
        self._model, self.is_over = model, Event()
        self._cases = {shape: (feeds := make_feeds(*shape), evaluate_in_float64(feeds)) for shape in SHAPES}
        self.shapes = PHASES[0]

    def call(self, shape: tuple[int, int]) -> float:
        """Return the largest error of one answer."""
        feeds, expected = self._cases[shape]
        error = float(np.abs(self._model.run(feeds)["y"] - expected).max())
        require(error <= TOLERANCE, f"An answer at {shape} was off by {error}.")
        return error

    def serve(self) -> list[float]:
        """Return the error of each answer. It pauses between calls, which leaves the cores to the watcher's timings."""
        errors: list[float] = []
        while not self.is_over.wait(0.2):
            errors += map(self.call, self.shapes)
        return errors

    def runs_tuned(self) -> bool:
        before = self._model.stats.untuned_calls
        for shape in self.shapes:
            self.call(shape)
        return self._model.stats.untuned_calls == before


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise SystemExit(problem)


def resident_mb(pid: int | str = "self") -> float:
    (line,) = (line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmRSS"))
    return int(line.split()[1]) / 1000


def children(pid: int) -> list[str]:
    return [child for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


def await_tuning(model: Model, traffic: Traffic, watcher: subprocess.Popen[bytes], limit: float) -> float:
    """Refresh every second until the traffic runs tuned, and return how long that took."""
    start = time.monotonic()
    require(not traffic.runs_tuned(), f"{traffic.shapes} ran tuned from the start, which shows nothing.")
    while not (model.refresh() and traffic.runs_tuned()):
        require(watcher.poll() is None, "The watcher has ended.")
        require(time.monotonic() - start < limit, f"{traffic.shapes} still ran untuned after {limit:g} s.")
        time.sleep(1)
    return time.monotonic() - start


def run_phases(model: Model, traffic: Traffic, watcher: subprocess.Popen[bytes], db: Path, limit: float) -> None:
    for shape in SHAPES:  # The largest call's working memory is no leak.
        model.profile(make_feeds(*shape))
    memory = []
    for shapes in PHASES:
        traffic.shapes = shapes
        seconds, database = await_tuning(model, traffic, watcher, limit), cinn_ray.KernelDatabase(db)
        while any(job["kind"] == "round" and job["status"] == "running" for job in database.jobs()):
            time.sleep(1)
        require(not children(watcher.pid), "The idle watcher has child processes.")
        memory.append((resident_mb(), resident_mb(watcher.pid)))
        print(f"{traffic.shapes}: tuned after {seconds:.0f} s. Server {memory[-1][0]:.1f} MB, ", end="")
        print(f"watcher {memory[-1][1]:.1f} MB, {model.stats.refreshed_kernels} kernels taken so far.", flush=True)
    start = time.perf_counter()
    require(not any(model.refresh() for _ in range(SETTLED_REFRESHES)), "A refresh found kernels that no job made.")
    milliseconds = 1000 * (time.perf_counter() - start) / SETTLED_REFRESHES
    memory.append((resident_mb(), resident_mb(watcher.pid)))
    print(f"{SETTLED_REFRESHES} more refreshes took {milliseconds:.2f} ms each. Server {memory[-1][0]:.1f} MB.")
    for name, first, last in zip(("server", "watcher"), memory[0], memory[-1], strict=True):
        require(last - first < MAX_GROWTH_MB, f"The {name} grew by {last - first:.1f} MB after the first round.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4)
    parser.add_argument("--limit", type=float, default=600, help="The most seconds that a phase may take.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file, db = Path(folder, "block.onnx"), Path(folder, "kernels.db")
        onnx.save(make_model(), file)
        command = ["warm", "--misses", "--watch", "--trials", str(options.trials), "--db", str(db)]
        with subprocess.Popen([sys.executable, "-m", "cinn_ray", *command], stdout=subprocess.DEVNULL) as watcher:
            try:
                model = cinn_ray.load(file, db, on_miss="record")
                traffic = Traffic(model)
                with ThreadPoolExecutor() as pool:
                    threads = [pool.submit(traffic.serve) for _ in range(2)]
                    try:
                        run_phases(model, traffic, watcher, db, options.limit)
                    finally:
                        traffic.is_over.set()
                errors = [error for thread in threads for error in thread.result()]
            finally:
                watcher.send_signal(signal.SIGTERM)
        require(watcher.returncode == 0, f"The watcher ended with {watcher.returncode}.")
        print(f"All {len(errors)} answers were within {max(errors):.1e} of float64.", flush=True)
        subprocess.run([sys.executable, "-m", "cinn_ray", "jobs", "ls", "--db", db], check=True)


if __name__ == "__main__":
    main()
