"""Small functions under our back end beside eager mode, in the ways that only a real GPU can get wrong."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

from benchmarks.gpu.device import Device
from benchmarks.gpu.stage import Stage
from benchmarks.gpu.workers import Worker, reporting
from cinn_ray.torch_backend import stats

Tensors = Sequence[torch.Tensor]
_SHAPE = (24, 32)
_HEAD_START_US = 50_000  # A kernel on a wrong stream has run by then.
_SHARE_OF_TIME = 0.3
_TOLERANCES = {"rtol": 1e-4, "atol": 1e-4}


def _norm(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return functional.gelu(functional.layer_norm(x + y, _SHAPE[1:], y[0], y[1])).log_softmax(-1)


def _lookup(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return functional.embedding(x[:, : _SHAPE[0]].argmax(-1), y) * x


FUNCTIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "norm and softmax": _norm,
    "RMS norm": lambda x, y: functional.rms_norm(x, _SHAPE[1:], y[0]),
    "product": lambda x, y: (x @ y.t()).div(8).tanh(),
    "lookup": _lookup,
    "dropout": lambda x, y: functional.dropout(x * y, 0.3).sin(),
}


def _with_gradients(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Tensors:
    leaves = [each.detach().requires_grad_() for each in inputs]
    with torch.enable_grad():
        output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, output.detach().cos())]


class Checker:
    """Lives in a worker, since a fault leaves a process's GPU unusable."""

    def __init__(self, device: Device, db: Path) -> None:
        device.admit_tensors()
        self._device, self._db = device, db

    def check(self, name: str) -> None:
        """Raise unless a function has eager mode's output and gradients in each way of calling it."""
        stats.reset()
        device, options = self._device, {"db": self._db, "on_miss": "record"}
        compiled = torch.compile(FUNCTIONS[name], backend="cinn_ray", fullgraph=True, options=options)
        ours, eager = (partial(_with_gradients, each) for each in (compiled, FUNCTIONS[name]))

        def compare(way: str, run: Callable[..., Tensors], *inputs: torch.Tensor) -> None:
            torch.manual_seed(0)
            got = run(*inputs)
            torch.manual_seed(0)
            torch.testing.assert_close(got, eager(*inputs), **_TOLERANCES, msg=lambda text: f"{way}: {text}")

        def on_a_busy_stream(*inputs: torch.Tensor) -> Tensors:
            with device.on_another_stream():
                late = [each.mul(0) for each in inputs]
                device.keep_busy(_HEAD_START_US)
                return ours(*map(torch.Tensor.copy_, late, inputs))

        def new_inputs() -> Tensors:
            return [torch.randn(_SHAPE, generator=generator).to(device.torch_device) for _ in range(2)]

        generator = torch.Generator().manual_seed(1)
        compare("The first call", ours, *new_inputs())
        compare("On a busy stream, without a wait", on_a_busy_stream, *new_inputs())
        replay = device.capture(ours, new_inputs())
        for _ in range(2):
            compare("Replayed with new inputs", replay, *new_inputs())
        x, y = new_inputs()
        compare("With strided views", ours, x.t().contiguous().t(), y.repeat(1, 2)[:, 1 : 1 + _SHAPE[1]])
        if stats.eager_calls or stats.too_slow or not stats.compiled:
            raise ValueError(f"PyTorch ran what our kernels should have: {stats}")


def run_checks(stage: Stage) -> None:
    stage.device.install()
    deadline = stage.deadline - (1 - _SHARE_OF_TIME) * stage.seconds_left
    with Worker(stage, Checker, stage.device, stage.work / "checks.db") as worker, reporting(stage, "checks"):
        worker.receive(deadline)
        for name in FUNCTIONS:
            with reporting(stage, case := f"check of {name}"):
                worker.ask(deadline, "check", name)
                stage.report.add("test", f"{case}: passed", case=case, outcome="passed")
