"""Warm all-MiniLM-L6-v2 from an empty database, then compare it with onnxruntime: start-up, values and speed.

python benchmarks/minilm.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import cinn_ray

FEEDS = "dict.fromkeys(('input_ids', 'attention_mask', 'token_type_ids'), numpy.ones((1, 16), 'int64'))"
STARTS = {
    "cinn-ray": f"import cinn_ray, numpy, sys; cinn_ray.load(*sys.argv[1:], on_miss='error').run({FEEDS})",
    "onnxruntime": f"import onnxruntime, numpy, sys; onnxruntime.InferenceSession(sys.argv[1]).run(None, {FEEDS})",
}


def tree_memory(pid: int) -> int:
    """Bytes held by a process and all that it started, with shared pages counted once."""
    total = 0
    with suppress(OSError, IndexError):
        total += 1024 * int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(tree_memory(int(child)) for child in children.read_text().split())
    return total


def warm(model: str, db: Path, *options: str) -> None:
    command = [sys.executable, "-m", "cinn_ray", "warm", model, f"--db={db}", *options]
    command += ["--dim=batch_size=1..32", "--dim=sequence_length=1..512"]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.returncode is None:
            peak = max(peak, tree_memory(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
    if process.returncode:
        sys.exit(f"Failed: {' '.join(command)}")
    print(f"warm {db.stem:10}{time.perf_counter() - start:6.1f} s, at most {peak / 1e9:.2f} GB in all processes")


def compare_starts(model: str, db: Path) -> None:
    def start(code: str) -> None:
        subprocess.run([sys.executable, "-c", code, model, db], env=os.environ | {"PATH": ""}, check=True)

    rounds = [[timeit.timeit(partial(start, code), number=1) for code in STARTS.values()] for _ in range(9)]
    ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"a new process answers in {ours:.2f} s; onnxruntime in {theirs:.2f} s ({ours / theirs:.2f} times its time)")


def median_milliseconds(call: partial) -> float:
    time.sleep(0.2)  # Until the other engine's threads have stopped spinning.
    return 1e3 * statistics.median(timeit.repeat(call, number=1, repeat=3))


def compare_runs(model: str, db: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    ours, theirs = cinn_ray.load(model, db=db, on_miss="error"), onnxruntime.InferenceSession(model, options)
    random = np.random.default_rng(0)
    print(f"{'shape':>8}{'cinn-ray':>12}{'onnxruntime':>13}{'speed':>8}{'difference':>12}")
    for shape in ((1, 16), (1, 128), (8, 77), (40, 33), (4, 512), (32, 128)):
        mask = np.arange(shape[1]) < random.integers(1, shape[1] + 1, (shape[0], 1))
        feeds = {"input_ids": random.integers(0, 30522, shape), "attention_mask": mask.astype(np.int64)}
        feeds["token_type_ids"] = np.zeros(shape, np.int64)
        difference = np.abs(ours.run(feeds)["last_hidden_state"] - theirs.run(None, feeds)[0]).max()
        calls = partial(ours.run, feeds), partial(theirs.run, None, feeds)
        rounds = [[median_milliseconds(call) for call in calls] for _ in range(5)]
        times = [min(medians) for medians in zip(*rounds, strict=True)]
        print(
            f"{shape[0]:>4}x{shape[1]:<3}{times[0]:9.1f} ms{times[1]:10.1f} ms"
            f"{times[1] / times[0]:7.2f}x{difference:12.1e}"
        )


def main() -> None:
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    with tempfile.TemporaryDirectory() as folder:
        warm(model, Path(folder, "defaults.db"), "--trials=0")
        warm(model, Path(folder, "tuned.db"))
        compare_starts(model, Path(folder, "tuned.db"))
        compare_runs(model, Path(folder, "tuned.db"))


if __name__ == "__main__":
    main()
