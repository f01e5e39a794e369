"""Time the first answer of `torch.compile(model, dynamic=True)` in a new process, under cinn-ray and under Inductor.

    python torch_start.py [MODEL] [--rounds N] [--work DIR] [--json FILE]

MODEL is a name on the Hugging Face hub or a folder, of a model for texts or for pictures. Needs transformers.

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

BACKENDS = ("cinn_ray", "inductor")


def first_answer(name: str, backend: str, work: Path, spawned_at: float) -> dict[str, Any]:
    """Run the model once in this process, which is new, and return the seconds that it took."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModel.from_pretrained(name).eval()
    if model.main_input_name == "pixel_values":
        feeds = {"pixel_values": torch.randn(2, 3, 224, 224)}
    else:
        ids = torch.randint(model.config.vocab_size, (2, 32))
        feeds = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        feeds |= {"decoder_input_ids": ids[:, :8].clone()} if model.config.is_encoder_decoder else {}
    options = {"db": work / "kernels.db"} if backend == "cinn_ray" else None
    with torch.no_grad():
        started = time.time()
        answer = torch.compile(model, backend=backend, dynamic=True, options=options)(**feeds)[0]
        answered = time.time()
        torch.testing.assert_close(answer, model(**feeds)[0], rtol=1e-3, atol=1e-3)
    result: dict[str, Any] = {"first_answer": answered - started, "process": answered - spawned_at}
    if backend == "cinn_ray":
        from cinn_ray.torch_backend import stats

        result |= {"traced": stats.traced, "restored": stats.restored, "unstored": stats.unstored}
    return result


def in_new_process(name: str, backend: str, work: Path) -> dict[str, Any]:
    command = [sys.executable, __file__, name, "--child", backend, str(time.time()), "--work", str(work)]
    # Inductor keeps its precompiled headers in the temporary folder, whichever cache it is given.
    folders = {"TORCHINDUCTOR_CACHE_DIR": str(work / "inductor"), "TMPDIR": str(work)}
    done = subprocess.run(command, env=os.environ | folders, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{backend} failed:\n{done.stderr}")
    result: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return result


def measure(name: str, rounds: int, work: Path) -> dict[str, dict[str, Any]]:
    import cinn_ray

    compileall.compile_dir(Path(cinn_ray.__file__).parent, quiet=1)  # pip does so, as it has for PyTorch.
    for linked in ("scheduler", "storage"):
        compileall.compile_dir(Path(cinn_ray.__file__).parent / linked, quiet=1)
    cold = {backend: in_new_process(name, backend, work) for backend in BACKENDS}
    turns = [{backend: in_new_process(name, backend, work) for backend in BACKENDS} for _ in range(rounds)]
    warm = {it: min((turn[it] for turn in turns), key=lambda run: run["first_answer"]) for it in BACKENDS}
    return {"cold": cold, "warm": warm}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--rounds", type=int, default=3, help="How many warm starts each back end gets.")
    parser.add_argument("--work", type=Path, help="Where to make the folder of the database and the cache.")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        print(json.dumps(first_answer(given.model, given.child[0], given.work, float(given.child[1]))))
        return
    if given.work:
        given.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=given.work) as folder:
        results = measure(given.model, given.rounds, Path(folder).absolute())
    print("| Start | Clock | cinn-ray, s | Inductor, s | Sooner | Graphs traced, restored |\n|---|---|---|---|---|---|")
    for start, runs in results.items():
        graphs = f"{runs['cinn_ray']['traced']}, {runs['cinn_ray']['restored']}"
        for clock in ("first_answer", "process"):
            ours, theirs = (runs[backend][clock] for backend in BACKENDS)
            cells = start, clock.replace("_", " "), f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}x", graphs
            print(f"| {' | '.join(cells)} |")
    for reason in results["warm"]["cinn_ray"]["unstored"]:
        print(f"A graph is not stored, because of {reason}.")
    if given.json:
        given.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
