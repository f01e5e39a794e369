"""Time the first answer of `torch.compile(model, dynamic=True)` in a new process, under cinn-ray and under Inductor.

    python torch_start.py [--models distilbert,gpt2,...] [--rounds N] [--work DIR] [--json FILE]

The models are those of torch_compile.py, which can go on with the folders that this leaves in --work.

The clock of "first answer" starts just before `torch.compile`, with torch and transformers imported and the model
loaded, and stops when the first call returns. So it covers Dynamo, importing the back end, and all that it does,
including packing the weights. "Process" also covers starting Python, those imports and `from_pretrained`.

A cold start has an empty database or cache folder, and a warm one has what the cold one left. Warm starts take turns,
and each figure is the least of its rounds. Every answer is compared with eager mode's.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch_compile import MODELS, as_engine, load_module, make_feeds, use_folder

import cinn_ray

BACKENDS = ("cinn_ray", "inductor")


def first_answer(model: str, backend: str, work: Path, spawned_at: float) -> dict[str, Any]:
    """Run the model once in this process, which is new, and return the seconds that it took."""
    db, feeds = use_folder(work, model), make_feeds(model, MODELS[model].points[2])
    module = load_module(model, "")
    started = time.time()
    (got,) = as_engine(module, "", backend, **({"db": db} if backend == "cinn_ray" else {}))(feeds)
    answered = time.time()
    torch.testing.assert_close(got, as_engine(module, "", "eager")(feeds)[0], rtol=1e-3, atol=1e-3)
    result: dict[str, Any] = {"first_answer": answered - started, "process": answered - spawned_at}
    if backend == "cinn_ray":
        from cinn_ray.torch_backend import stats

        result |= {"traced": stats.traced, "restored": stats.restored, "unstored": stats.unstored}
    return result


def in_new_process(model: str, backend: str, work: Path) -> dict[str, Any]:
    command = [sys.executable, __file__, "--models", model, "--child", backend, str(time.time()), "--work", str(work)]
    # Inductor keeps its precompiled headers in the temporary folder, whichever cache it is given.
    done = subprocess.run(command, env=os.environ | {"TMPDIR": str(work / model)}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{backend} failed:\n{done.stderr}")
    result: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return result


def measure(model: str, rounds: int, work: Path) -> dict[str, dict[str, Any]]:
    if (work / model).exists():
        sys.exit(f"{work / model} exists, so no start would be cold. Remove it, or give another --work.")
    (work / model).mkdir(parents=True)
    compileall.compile_dir(Path(cinn_ray.__file__).parent, quiet=1)  # pip does so, as it has for PyTorch.
    for linked in ("scheduler", "storage"):
        compileall.compile_dir(Path(cinn_ray.__file__).parent / linked, quiet=1)
    cold = {backend: in_new_process(model, backend, work) for backend in BACKENDS}
    turns = [{backend: in_new_process(model, backend, work) for backend in BACKENDS} for _ in range(rounds)]
    warm = {it: min((turn[it] for turn in turns), key=lambda run: run["first_answer"]) for it in BACKENDS}
    return {"cold": cold, "warm": warm}


def report(model: str, results: dict[str, dict[str, Any]]) -> None:
    for start, runs in results.items():
        graphs = f"{runs['cinn_ray']['traced']}, {runs['cinn_ray']['restored']}"
        for clock in ("first_answer", "process"):
            ours, theirs = (runs[backend][clock] for backend in BACKENDS)
            cells = model, start, clock.replace("_", " "), f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}x"
            print(f"| {' | '.join(cells)} | {graphs} |", flush=True)
    for reason in results["warm"]["cinn_ray"]["unstored"]:
        print(f"A graph is not stored, because of {reason}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--rounds", type=int, default=3, help="How many warm starts each back end gets.")
    parser.add_argument("--work", type=Path, help="Keep each model's database and Inductor's cache here.")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        print(json.dumps(first_answer(given.models, given.child[0], given.work, float(given.child[1]))))
        return
    print("| Model | Start | Clock | cinn-ray, s | Inductor, s | Sooner | Graphs traced, restored |")
    print("|---" * 7 + "|")
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for model in given.models.split(","):
            results[model] = measure(model, given.rounds, (given.work or Path(scratch)).resolve())
            report(model, results[model])
    if given.json:
        given.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
