"""Time models whose convolutions are sent to the fallback, beside onnxruntime alone.

    python fallback.py --work DIR [--models resnet50,mobilenet]

Needs what whole_models.py needs, and shares its folder and its method.
"""

import argparse
from pathlib import Path

import whole_models
from whole_models import Engine, median_seconds, prepare, process


def with_fallback(path: Path, form: str) -> Engine:
    import cinn_ray

    model = cinn_ray.load(path, db=path.with_name("fallback.db"), deny_ops=["Conv"])
    return lambda feeds: model.run(feeds)[model.output_names[0]]


whole_models.ENGINES["with_fallback"] = with_fallback  # Each engine's process imports this file too.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--models", default="resnet50,mobilenet")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    (work := args.work.resolve()).mkdir(parents=True, exist_ok=True)
    for model in args.models.split(","):
        with process() as writer:
            path, _, feeds = writer.submit(prepare, model, "", work).result()
        with process("with_fallback", path, "") as ours, process("onnxruntime", path, "") as alone:
            for point, own in feeds.items():
                rounds = [[it.submit(median_seconds, own).result() for it in (ours, alone)] for _ in range(args.rounds)]
                through_us, without_us = map(min, zip(*rounds, strict=True))
                label = f"{model} {'x'.join(map(str, point))}"
                print(f"{label:22}{1e3 * through_us:7.1f} ms  {through_us / without_us:.2f}x as long", flush=True)


if __name__ == "__main__":
    main()
