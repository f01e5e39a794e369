"""The stage that checks our back end of torch.compile on CUDA tensors, and times it beside Inductor."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch._inductor.config

from benchmarks.gpu.device import Device
from benchmarks.gpu.engines import MODES, AsServed, compilation_facts, marked_arguments
from benchmarks.gpu.models import Engines, compare, pattern_of_sizes
from benchmarks.gpu.pytorch_checks import run_checks
from benchmarks.gpu.report import OURS
from benchmarks.gpu.serving import Ranges, warm_within
from benchmarks.gpu.stage import Stage
from benchmarks.gpu.timing import latency_us, relative_error
from benchmarks.gpu.zoo import NETWORKS, TINY_NETWORKS, Case, Encoder, Point
from cinn_ray.serving.shape_recorder import flush_all
from cinn_ray.torch_backend import refresh, stats
from cinn_ray.warming.summary import Summary

Results = list[torch.Tensor]  # These are the output and then, in training, each parameter's gradient.
_CHECKS = "checks"
# A tensor's error may be this many times eager mode's. Small ones, such as a bias's gradient, scatter widely.
_ERROR_FACTOR = 4
_FLOAT32_ERROR = 1e-5  # Any tensor may have this relative error, since eager mode may happen to be exact.


@dataclass(frozen=True)
class Workload(Encoder):
    """An encoder under bfloat16 autocast. In training, a call is a forward and a backward pass, without dropout."""

    trains: bool = False
    goal = 1.2


def _module(device: Device, case: Case) -> AsServed:
    return AsServed(case.module().to(device.torch_device).requires_grad_(case.network.trains), case, device)


def _bind(module: AsServed, function: Callable[..., Results], case: Case, point: Point) -> Callable[..., Results]:
    """Return a call of `function`, which is the module or its compiled form. It takes the model's arguments."""
    parameters = [each for each in module.parameters() if each.requires_grad]
    shape, generator = (*point, case.network.config["hidden_size"]), torch.Generator().manual_seed(0)
    tangent = torch.randn(shape, generator=generator).to(next(module.parameters()))

    def call(*arguments: object) -> Results:
        with torch.set_grad_enabled(bool(parameters)):
            output = function(*arguments)[0]
        return [output.detach(), *(torch.autograd.grad(output, parameters, tangent) if parameters else ())]

    return call


def _distances(got: Results, want: Results) -> list[float]:
    return [torch.linalg.vector_norm(ours - exact).item() for ours, exact in zip(got, want, strict=True)]


def _output(results: Results) -> np.ndarray:
    return results[0].double().cpu().numpy()


class WithOurBackEnd:
    """Our back end, both called as it is and replayed from `torch.cuda.graph`, and the answers in float64."""

    def __init__(self, device: Device, case: Case, folder: Path, ranges: Ranges, builders: int) -> None:
        device.admit_tensors()
        folder.mkdir()
        self._device, self._case, self._db = device, case, folder / "kernels.db"
        self._module = _module(device, case)
        self._exact = copy.deepcopy(self._module).double()  # Autocast leaves float64 alone.
        self._compiled = torch.compile(self._module, backend="cinn_ray", options={"db": self._db, "on_miss": "record"})
        self._arguments = {point: marked_arguments(device, case, point) for point in case.network.points}
        self._times: dict[Point, dict[str, float]] = {}
        self._prepare_calls()

    def tune(self, seconds: float) -> Summary | None:
        flush_all()
        options = {"trials": self._device.trials, "workers": self._device.cores}
        summary = warm_within(seconds, misses=True, db=self._db, **options)
        refresh()
        self._prepare_calls()  # A captured graph keeps its old kernels.
        return summary

    def reference(self, point: Point) -> tuple[np.ndarray, float]:
        """Return the output in float64, and eager PyTorch's error."""
        want, eager = map(_output, self._references(point))
        return want, relative_error(eager, want)

    def latencies(self, point: Point) -> dict[str, float]:
        """Return the time of our faster way, as Inductor gets that of its faster mode."""
        self._times[point] = {way: latency_us(self._device, run) for way, run in self._calls[point].items()}
        return {OURS: min(self._times[point].values())}

    def answers(self, point: Point) -> dict[str, np.ndarray]:
        """Return the output, or raise if it or any gradient is wrong in either way of calling."""
        names = ["output", *(f"gradient of {name}" for name, _ in self._module.named_parameters())]
        want, eager = self._references(point)
        floors = (_FLOAT32_ERROR * torch.linalg.vector_norm(each).item() for each in want)
        limits = [_ERROR_FACTOR * error + floor for error, floor in zip(_distances(eager, want), floors, strict=True)]
        for way, run in self._calls[point].items():
            results = run()
            for name, error, limit in zip(names, _distances(results, want), limits, strict=False):
                if not error <= limit:
                    raise ValueError(
                        f"In a {way}, the {name} is {error:.2g} from float64's, and the limit {limit:.2g}."
                    )
        return {OURS: _output(results)}

    def profile(self, point: Point) -> dict[str, object]:
        """Give the time of each way, the ops of PyTorch's, and the slow kernels that one call avoids."""
        stats.too_slow.clear()
        self._calls[point]["call"]()
        if not stats.parts:
            raise ValueError("PyTorch ran the whole model. The log has the warning that says why.")
        return {"us": self._times[point], "parts": stats.parts, "left": stats.left, "too_slow": stats.too_slow}

    def _prepare_calls(self) -> None:
        self._calls: dict[Point, dict[str, Callable[[], Results]]] = {}
        for point, arguments in self._arguments.items():
            call = _bind(self._module, self._compiled, self._case, point)
            call(*arguments)  # This compiles.
            replay = self._device.capture(call, arguments)
            self._calls[point] = {"call": partial(call, *arguments), "replay": partial(replay, *arguments)}

    def _references(self, point: Point) -> list[Results]:
        """Return eager mode's results in float64 and under autocast."""
        return [_bind(each, each, self._case, point)(*self._arguments[point]) for each in (self._exact, self._module)]


class WithInductor:
    """Inductor in both modes, with the dims dynamic that ours are."""

    def __init__(self, device: Device, case: Case, points: Sequence[Point]) -> None:
        torch._inductor.config.compile_threads = 1  # The other workers take the other cores.
        self._device, module = device, _module(device, case)
        compiled = {mode: device.compile(module, mode) for mode in MODES}
        self._calls: dict[Point, dict[str, Callable[[], Results]]] = {}
        for point in points:
            arguments = marked_arguments(device, case, point)
            self._calls[point] = {
                mode: partial(_bind(module, each, case, point), *arguments) for mode, each in compiled.items()
            }
            self.latencies(point)  # The first calls compile, tune, and record CUDA graphs.

    def answers(self, point: Point) -> dict[str, np.ndarray]:
        return {mode: _output(run()) for mode, run in self._calls[point].items()}

    def latencies(self, point: Point) -> dict[str, float]:
        return {mode: latency_us(self._device, run) for mode, run in self._calls[point].items()}

    def facts(self) -> dict[str, object]:
        return compilation_facts()


def compare_back_ends(stage: Stage) -> None:
    if stage.device.is_emulated:
        encoders = {"minilm": Encoder(TINY_NETWORKS["minilm"].config, ((2, 5),))}
    else:
        encoders = {name: Encoder(NETWORKS[name].config, ((8, 77), (2, 512), (32, 128))) for name in ("minilm", "bert")}
    cases = {
        f"{name} {use}": Case(Workload(**asdict(encoder), trains=use == "training"), is_bfloat16=False)
        for name, encoder in encoders.items()
        for use in ("inference", "training")
    }
    chosen = stage.choose([_CHECKS, *cases])
    if _CHECKS in chosen:
        run_checks(stage)
    if cases := {name: case for name, case in cases.items() if name in chosen}:
        compare(stage, cases, {}, Engines(WithOurBackEnd, WithInductor, pattern_of_sizes, starts_with_a_job=False))
