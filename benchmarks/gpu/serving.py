"""Our side of a comparison: a job on Ray, and then calls of a model that comes from its database."""

import json
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import cinn_ray
from benchmarks.gpu.device import Device
from benchmarks.gpu.timing import Call
from cinn_ray.runtime.model import Model
from cinn_ray.warming.summary import Summary

Ranges = Mapping[str, tuple[int, int]]
OVERRUN_SECONDS = 15  # For a job to finish what it has started.
_DEFAULT_STREAM = 0  # PyTorch's current one. Given a stream, `run` returns without waiting, as PyTorch does.


@dataclass(frozen=True)
class Job:
    folder: Path
    models: Sequence[Path]
    shapes: Sequence[Mapping[str, int]]  # Their buckets are built, and are tuned first.
    ranges: Ranges = field(default_factory=dict)  # For building other buckets too.
    precision: str = "float32"

    def warm(self, trials: int, workers: int, seconds: float | None = None) -> Summary | None:
        pinned = {name: size for shape in self.shapes for name, size in shape.items()}
        lines = [f"models = {json.dumps(list(map(str, self.models)))}", f"dims = {_table(pinned | self.ranges)}"]
        lines += (f"[[shapes]]\ndims = {_table(shape)}" for shape in self.shapes)
        (file := self.folder / "job.toml").write_text("\n".join(lines))  # Only a job file can name shapes.
        options = {"precision": self.precision, "workers": workers, "fallback": False}
        return warm_within(seconds, model=file, targets="cuda", db=self._db, trials=trials, **options)

    def load(self, model: Path) -> Model:
        return cinn_ray.load(model, self._db, "cuda", on_miss="error", fallback=False, precision=self.precision)

    @property
    def _db(self) -> Path:
        return self.folder / "kernels.db"


def warm_within(seconds: float | None, **options: Any) -> Summary | None:
    """Return None if the job overran its seconds and was interrupted. What it had finished is then stored."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(round(seconds + OVERRUN_SECONDS) if seconds else 0)
    try:
        return cinn_ray.warm(time_budget=seconds, **options)
    except KeyboardInterrupt:
        return None
    finally:
        signal.alarm(0)


def share_inputs(device: Device, tensors: Mapping[str, torch.Tensor]) -> dict[str, object]:
    return {name: device.share(tensor) for name, tensor in tensors.items()}


def bind(model: Model, feeds: Mapping[str, object]) -> Call:
    """Return a call that gives the model's first output."""
    first = model.output_names[0]
    return lambda: model.run(feeds, stream=_DEFAULT_STREAM)[first]


def _table(entries: Mapping[str, object]) -> str:
    return "{" + ", ".join(f"{json.dumps(name)} = {json.dumps(value)}" for name, value in entries.items()) + "}"
