"""The two sides of a comparison of whole models. Each lives in a worker, and is ready to be timed once it is made."""

import copy
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch._inductor.config
from torch._dynamo.utils import counters

from benchmarks.gpu.device import Device
from benchmarks.gpu.report import OURS
from benchmarks.gpu.serving import Job, Ranges, bind, share_inputs
from benchmarks.gpu.timing import Call, latency_us, relative_error
from benchmarks.gpu.zoo import Case, Point
from cinn_ray.warming.summary import Summary

MODES = ("default", "reduce-overhead")
_SLOWEST_GROUPS = 12


class AsServed(torch.nn.Module):
    """Autocast lies inside the module, so that torch.compile traces it and no call pays for entering it."""

    def __init__(self, module: torch.nn.Module, case: Case, device: Device) -> None:
        super().__init__()
        self.module, self.device_type, self.autocasts = module, device.torch_device, not case.is_bfloat16

    def forward(self, *arguments: object) -> tuple[torch.Tensor, ...]:
        with torch.autocast(self.device_type, torch.bfloat16, enabled=self.autocasts):
            return self.module(*arguments)


def _first_output(outputs: Sequence[torch.Tensor]) -> np.ndarray:
    return outputs[0].double().cpu().numpy()


class Served:
    """Our model, with its default schedules until it is tuned, and the answers in float64."""

    def __init__(self, device: Device, case: Case, folder: Path, ranges: Ranges, builders: int) -> None:
        self._device, points, module = device, case.network.points, case.module()
        folder.mkdir()
        self._path = case.export(module, folder)
        precision = "float32" if case.is_bfloat16 else "bfloat16"
        self._job = Job(folder, [self._path], [case.sizes(point) for point in points], ranges, precision)
        self._summary = self._job.warm(0, builders)
        self._model = self._job.load(self._path)

        eager = AsServed(module.to(device.torch_device), case, device)
        exact = copy.deepcopy(module).double()
        self._feeds, self._references = {}, {}
        for point in points:
            inputs = case.inputs(point, device.torch_device)
            wide = {name: each.double() if each.is_floating_point() else each for name, each in inputs.items()}
            want = _first_output(exact(*case.network.arguments(wide)))
            self._references[point] = want, relative_error(_first_output(eager(*case.network.arguments(inputs))), want)
            self._feeds[point] = share_inputs(device, inputs)

    def summary(self) -> Summary | None:
        return self._summary

    def tune(self, seconds: float) -> Summary | None:
        summary = self._job.warm(self._device.trials, self._device.cores, seconds)
        self._model = self._job.load(self._path)
        return summary

    def reference(self, point: Point) -> tuple[np.ndarray, float]:
        """Return the first output in float64, and eager PyTorch's error."""
        return self._references[point]

    def answers(self, point: Point) -> dict[str, np.ndarray]:
        return {OURS: bind(self._model, self._feeds[point])().numpy()}

    def latencies(self, point: Point) -> dict[str, float]:
        return {OURS: latency_us(self._device, bind(self._model, self._feeds[point]))}

    def profile(self, point: Point) -> dict[str, object]:
        """Say where the time goes, and how many steps run a kernel of each status."""
        steps, times = self._model.profile(self._feeds[point])["steps"], Counter[str]()
        for step in steps:
            times[f"{step['group'][:12]} {step['bucket']} {step['ops']}"] += step["time_us"]
        statuses = Counter(step["kernel"]["status"] for step in steps)
        return {"steps": statuses, "steps_us": times.total(), "slowest_us": dict(times.most_common(_SLOWEST_GROUPS))}


class Compiled:
    """torch.compile in both modes, with the dims dynamic that ours are."""

    def __init__(self, device: Device, case: Case, points: Sequence[Point]) -> None:
        torch._inductor.config.compile_threads = 1  # The other workers take the other cores.
        self._device = device
        module = AsServed(case.module().to(device.torch_device), case, device)
        compiled = {mode: device.compile(module, mode) for mode in MODES}
        self._calls: dict[Point, dict[str, Call]] = {}
        for point in points:
            arguments = marked_arguments(device, case, point)
            self._calls[point] = {mode: partial(each, *arguments) for mode, each in compiled.items()}
            self.latencies(point)  # The first calls compile, tune, and record CUDA graphs.

    def answers(self, point: Point) -> dict[str, np.ndarray]:
        return {mode: _first_output(run()) for mode, run in self._calls[point].items()}

    def latencies(self, point: Point) -> dict[str, float]:
        return {mode: latency_us(self._device, run) for mode, run in self._calls[point].items()}

    def facts(self) -> dict[str, object]:
        return compilation_facts()


def marked_arguments(device: Device, case: Case, point: Point) -> tuple[object, ...]:
    """Return a model's arguments, whose dims torch.compile will take for dynamic."""
    inputs = case.inputs(point, device.torch_device)
    for name, axes in case.network.axes().items():
        for axis in axes:
            if inputs[name].shape[axis] > 1:
                torch._dynamo.maybe_mark_dynamic(inputs[name], axis)
    return case.network.arguments(inputs)


def compilation_facts() -> dict[str, object]:
    """Either count above 0 means that torch.compile is slower than it could be."""
    breaks, skips = sum(counters["graph_break"].values()), counters["inductor"]["cudagraph_skips"]
    return {"graph_breaks": breaks, "cudagraph_skips": skips}
