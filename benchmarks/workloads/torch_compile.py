"""Time `torch.compile(backend="cinn_ray", dynamic=True)` on the CPU, beside eager mode and Inductor.

    python torch_compile.py [--cases minilm,gpt2:bf16,distilbert:train] [--work DIR] [--trials N | --no-warm]

Needs transformers, and downloads the pretrained models. Each case runs once with on_miss="record", is tuned by
`warm --misses`, and takes the new kernels by `refresh`. Each engine has its own copy of the model, as `from_pretrained`
gives it. They take turns, and a cell is the best median of any round. A training step is a forward and a backward pass
with dropout, and no optimizer.

An error is the distance of the output, or of all gradients, from eager mode's in float32, relative to its length.
Ours may be 1.5 times the worst peer's, or the floor of its form.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import cinn_ray

Point = tuple[int, int]  # This is the batch, and the length of a text or the side of a picture.
Feeds = dict[str, torch.Tensor]
Engine = Callable[[Feeds], list[torch.Tensor]]
ERROR_FLOORS = {"": 1e-4, "bf16": 3e-2, "train": 1e-3}


class Model(NamedTuple):
    name: str
    kind: Any
    points: list[Point]
    small_points: list[Point]  # These are for training, and for bfloat16, which many CPUs emulate slowly.


_TEXTS, _SHORT_TEXTS = [(1, 16), (1, 128), (4, 48), (8, 128)], [(2, 24), (4, 64)]
MODELS = {
    "minilm": Model("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, _TEXTS, _SHORT_TEXTS),
    "distilbert": Model("distilbert/distilbert-base-uncased", transformers.AutoModel, _TEXTS, _SHORT_TEXTS),
    "gpt2": Model("openai-community/gpt2", transformers.AutoModelForCausalLM, [*_TEXTS[:3], (2, 256)], _SHORT_TEXTS),
    "resnet50": Model(
        "microsoft/resnet-50",
        transformers.AutoModelForImageClassification,
        [(1, 160), (1, 224), (2, 288), (8, 224)],
        [(2, 96), (3, 128)],
    ),
}


def make_feeds(model: str, point: Point) -> Feeds:
    (batch, size), generator = point, torch.Generator().manual_seed(0)
    if model == "resnet50":
        return {"pixel_values": torch.randn(batch, 3, size, size, generator=generator)}
    mask = torch.arange(size) < size - torch.arange(batch)[:, None]  # Each text is one token shorter than the last.
    return {"input_ids": torch.randint(1000, 20000, point, generator=generator), "attention_mask": mask.long()}


def use_folder(work: Path, model: str) -> Path:
    """Keep Inductor's cache in the model's own folder, and return the path of our database there."""
    (folder := work / model).mkdir(parents=True, exist_ok=True)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    return folder / "kernels.db"


def load_module(model: str, form: str) -> Any:
    return MODELS[model].kind.from_pretrained(MODELS[model].name).train(form == "train")


def open_engine(model: str, form: str, backend: str, **options: Any) -> Engine:
    return as_engine(load_module(model, form), form, backend, **options)


def as_engine(module: Any, form: str, backend: str, **options: Any) -> Engine:
    run = module if backend == "eager" else torch.compile(module, backend=backend, dynamic=True, options=options)

    def infer(feeds: Feeds) -> list[torch.Tensor]:
        with torch.no_grad(), torch.autocast("cpu", enabled=form == "bf16"):
            return [run(**feeds)[0]]

    def train(feeds: Feeds) -> list[torch.Tensor]:
        module.zero_grad()
        output = run(**feeds)[0]
        output.backward(torch.arange(output.shape[-1]).cos().expand_as(output).contiguous())
        # An unused parameter's gradient is None in eager mode, and zeros once it is compiled.
        return [torch.zeros(()).expand_as(it) if it.grad is None else it.grad for it in module.parameters()]

    return train if form == "train" else infer


def answer(engine: Engine, feeds: Feeds) -> torch.Tensor:
    torch.manual_seed(0)
    return torch.cat([each.flatten().float() for each in engine(feeds)])


def median_seconds(call: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 2 or sum(times) < 0.3:
        times.append(timeit.timeit(call, number=1))
    return statistics.median(times)


def best_seconds(engines: dict[str, Engine], feeds: Feeds, rounds: int) -> dict[str, float]:
    turns = [{name: median_seconds(partial(engine, feeds)) for name, engine in engines.items()} for _ in range(rounds)]
    return {name: min(turn[name] for turn in turns) for name in engines}


def tune(engine: Engine, feeds: list[Feeds], db: Path, trials: int | None) -> None:
    for each in feeds:
        engine(each)
    summary = cinn_ray.warm(db=db, misses=True, trials=trials)
    if summary.failures:
        sys.exit("\n".join(summary.failures))
    print(f"  warmed {cinn_ray.torch_backend.refresh()} kernels in {summary.seconds:.0f} s", flush=True)


def measure(case: str, work: Path, args: argparse.Namespace) -> list[dict]:
    from cinn_ray.torch_backend import stats  # torch_start.py imports this file, and times the back end's import.

    model, _, form = case.partition(":")
    points = MODELS[model].small_points if form else MODELS[model].points
    feeds, db = {point: make_feeds(model, point) for point in points}, use_folder(work, model)
    print(case, flush=True)
    torch.compiler.reset()
    stats.reset()
    engines = {"cinn_ray": open_engine(model, form, "cinn_ray", db=db, on_miss="record")}
    if not args.no_warm:
        tune(engines["cinn_ray"], list(feeds.values()), db, args.trials)
    engines |= {name: open_engine(model, form, name) for name in args.peers.split(",")}
    oracle, rows = open_engine(model, form.replace("bf16", ""), "eager"), []
    for point, own in feeds.items():
        want = answer(oracle, own)
        errors = {name: float((answer(engine, own) - want).norm() / want.norm()) for name, engine in engines.items()}
        seconds = best_seconds(engines, own, args.rounds)
        # Inductor draws its own random numbers, so its gradients say nothing of rounding.
        allowed = 0 if form == "train" else 1.5 * max(list(errors.values())[1:])
        is_right = errors["cinn_ray"] <= max(ERROR_FLOORS[form], allowed)
        rows.append({"case": case, "point": point, "seconds": seconds, "errors": errors, "is_right": is_right})
        cells = "".join(f"  {name} {1e3 * seconds[name]:7.1f} ms ({errors[name]:.0e})" for name in engines)
        print(f"  {'x'.join(map(str, point)):>6}{cells}{'' if is_right else ' WRONG'}", flush=True)
    print(f"  {stats.parts} parts; left to PyTorch: {dict(stats.left)}")
    print(f"  {stats.packs} packs; unpacked: {dict(stats.unpacked)}; copies: {dict(stats.copies)}")
    for peer in args.peers.split(","):
        speeds = [row["seconds"][peer] / row["seconds"]["cinn_ray"] for row in rows]
        print(f"  against {peer}: {statistics.geometric_mean(speeds):.2f}x, worst {min(speeds):.2f}x", flush=True)
    return rows


def main() -> None:
    cases = [*MODELS, *(f"{name}:bf16" for name in MODELS), "minilm:train", "distilbert:train"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", default=",".join(cases))
    parser.add_argument("--peers", default="eager,inductor")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trials", type=int, help="as for `warm`: 0 builds each bucket's default schedule")
    parser.add_argument(
        "--no-warm", action="store_true", help="time the kernels that the database has, or generic ones"
    )
    parser.add_argument(
        "--work", type=Path, help="keep each model's database and Inductor's cache here, and reuse them"
    )
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        work = (args.work or Path(scratch)).resolve()
        rows = [row for case in args.cases.split(",") for row in measure(case, work, args)]
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))
    if wrong := sum(not row["is_right"] for row in rows):
        sys.exit(f"{wrong} rows are wrong.")


if __name__ == "__main__":
    main()
