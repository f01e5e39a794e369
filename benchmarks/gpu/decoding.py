"""The stage that times greedy decoding: a session beside torch.compile with a static cache."""

import copy
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._inductor.config
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

from benchmarks.gpu.device import Device
from benchmarks.gpu.engines import compilation_facts
from benchmarks.gpu.models import Engines, compare
from benchmarks.gpu.report import OURS
from benchmarks.gpu.serving import Job, Ranges
from benchmarks.gpu.stage import Stage
from benchmarks.gpu.timing import relative_error
from benchmarks.gpu.zoo import NETWORKS, TINY_NETWORKS, Case, Point
from cinn_ray.warming.summary import Summary

Step = Callable[[torch.Tensor], torch.Tensor]  # It takes new tokens, and gives the logits of the last.
_MODE = "reduce-overhead"
# Two logits decide a choice, and each may be off by twice as much as eager PyTorch's worst.
_TIE_FACTOR = 4


@dataclass(frozen=True)
class Generator:
    """A point is the batch and the length of the prompt. `count` tokens follow it."""

    config: dict[str, Any]
    points: tuple[Point, ...] = ((1, 70), (1, 900), (8, 300))
    count: int = 64
    goal = 1.3

    @staticmethod
    def module_type(config: dict[str, Any]) -> torch.nn.Module:
        return LlamaForCausalLM(LlamaConfig(**config, attn_implementation="sdpa"))

    def sizes(self, point: Point) -> dict[str, int]:
        past = point[1] + self.count // 2
        return {"batch": point[0], "sequence": 1, "past": past, "total": past + 1}

    def ranges(self) -> Ranges:
        """Cover the tokens alone. The prompts are not timed, so generic kernels serve them."""
        batches, lengths = zip(*self.points, strict=True)
        first, last = min(lengths), max(lengths) + self.count
        return {"batch": (min(batches), max(batches)), "past": (first, last), "total": (first + 1, last + 1)}

    def inputs(self, point: Point) -> dict[str, torch.Tensor]:
        """The prompt is followed by the tokens that are fed when logits are checked."""
        return {"ids": torch.randint(self.config["vocab_size"], (point[0], point[1] + self.count))}


def _generate(device: Device, step: Step, prompt: torch.Tensor, count: int) -> tuple[float, torch.Tensor]:
    """Return the median microseconds of a token, and the tokens. Each is read on the host, as a chat's is."""
    token = step(prompt).argmax(-1, keepdim=True)
    chosen, times = [token.tolist()], []
    for _ in range(count):
        start = time.perf_counter()
        token = step(token).argmax(-1, keepdim=True)
        chosen.append(token.tolist())
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times[device.warm_ups :]), torch.tensor(chosen, device=prompt.device).squeeze(-1).T


def _follow(step: Step, ids: torch.Tensor, length: int) -> np.ndarray:
    """Return the logits of each token behind the prompt, which is fed whatever they say."""
    step(ids[:, :length].contiguous())
    logits = [step(ids[:, at : at + 1].contiguous()).double().cpu().numpy() for at in range(length, ids.shape[1])]
    return np.stack(logits, axis=1)


class InSession:
    """A float32 checkpoint with `precision="bfloat16"`, loaded from its folder, and the answers in float64."""

    def __init__(self, device: Device, case: Case, folder: Path, ranges: Ranges, builders: int) -> None:
        self._device, self._count, network, module = device, case.network.count, case.network, case.module()
        self._path = folder / "checkpoint"
        module.save_pretrained(self._path)
        self._job = Job(folder, [self._path], list(map(network.sizes, network.points)), ranges, "bfloat16")
        self._summary = self._job.warm(0, builders)
        self._load()
        self._exact = copy.deepcopy(module).to(device.torch_device, torch.float64)
        self._eager = module.to(device.torch_device, torch.bfloat16)
        self._ids = {point: case.inputs(point, device.torch_device)["ids"] for point in network.points}
        self._chosen: dict[Point, torch.Tensor] = {}

    def summary(self) -> Summary | None:
        return self._summary

    def tune(self, seconds: float) -> Summary | None:
        summary = self._job.warm(self._device.trials, self._device.cores, seconds)
        self._load()
        return summary

    def reference(self, point: Point) -> tuple[np.ndarray, float]:
        """Return the logits in float64, and eager PyTorch's error."""
        want, eager = (each.cpu().numpy() for each in self._references(self._ids[point], self._count))
        return want, relative_error(eager, want)

    def latencies(self, point: Point) -> dict[str, float]:
        self._session.reset()
        prompt = self._ids[point][:, : point[1]].contiguous()
        latency, self._chosen[point] = _generate(self._device, self._step, prompt, self._count)
        return {OURS: latency}

    def answers(self, point: Point) -> dict[str, np.ndarray]:
        self._check_tokens(point)
        self._session.reset()
        return {OURS: _follow(self._step, self._ids[point], point[1])}

    def profile(self, point: Point) -> dict[str, object]:
        """Count the timed tokens that are the best in float64, and the calls outside the buckets, as prompts are."""
        shortfalls = self._check_tokens(point)
        counts = {"tokens": shortfalls.numel(), "best_tokens": int((shortfalls == 0).sum())}
        return counts | {"generic_calls": self._model.stats.generic_calls}

    def _check_tokens(self, point: Point) -> torch.Tensor:
        """Return how far each timed token is from the best in float64, or raise if rounding does not explain it."""
        chosen = self._chosen[point]
        ids = torch.hstack([self._ids[point][:, : point[1]], chosen[:, :-1]])
        want, eager = self._references(ids, chosen.shape[1])
        shortfalls = want.amax(-1) - want.gather(-1, chosen[..., None]).squeeze(-1)
        limit = _TIE_FACTOR * (eager - want).abs().max().item()
        if not (worst := shortfalls.max().item()) <= limit:
            raise ValueError(f"A token's logit is {worst:.2g} below the best in float64, and the limit {limit:.2g}.")
        return shortfalls

    def _load(self) -> None:
        self._model = self._job.load(self._path)
        self._session = self._model.session()

    def _step(self, ids: torch.Tensor) -> torch.Tensor:
        return self._device.receive(self._session.run({"input_ids": self._device.share(ids)})["logits"])[:, -1]

    def _references(self, ids: torch.Tensor, count: int) -> list[torch.Tensor]:
        """Return the logits of the last tokens, from the model in float64 and in bfloat16."""
        return [each(ids, use_cache=False, logits_to_keep=count).logits.double() for each in (self._exact, self._eager)]


class WithStaticCache:
    """transformers' model in bfloat16, whose step is compiled for one batch and one size of cache."""

    def __init__(self, device: Device, case: Case, points: Sequence[Point]) -> None:
        torch._inductor.config.compile_threads = 1  # The other workers take the other cores.
        (point,) = points
        self._device, self._count = device, case.network.count
        self._module = case.module().to(device.torch_device, torch.bfloat16)
        self._ids = case.inputs(point, device.torch_device)["ids"]
        self._cache = StaticCache(config=self._module.config, max_cache_len=self._ids.shape[1])
        self._places = torch.arange(self._ids.shape[1], device=device.torch_device)
        self._compiled, self._length = device.compile(self._module, _MODE), 0
        self.latencies(point)  # The first calls compile, tune, and record CUDA graphs.

    def latencies(self, point: Point) -> dict[str, float]:
        self._reset()
        return {_MODE: _generate(self._device, self._step, self._ids[:, : point[1]], self._count)[0]}

    def answers(self, point: Point) -> dict[str, np.ndarray]:
        self._reset()
        return {_MODE: _follow(self._step, self._ids, point[1])}

    def facts(self) -> dict[str, object]:
        return compilation_facts()

    def _reset(self) -> None:
        if self._length:
            self._cache.reset()
        self._length = 0

    def _step(self, ids: torch.Tensor) -> torch.Tensor:
        """The prompt runs eagerly, as in `generate`. Early releases of transformers 5 need `cache_position`."""
        run = partial(self._compiled if self._length else self._module, past_key_values=self._cache, logits_to_keep=1)
        places = self._places[self._length : self._length + ids.shape[1]]
        self._length += ids.shape[1]
        return run(ids, position_ids=places[None], cache_position=places).logits[:, -1]


def compare_decoding(stage: Stage) -> None:
    if stage.device.is_emulated:
        network = Generator(TINY_NETWORKS["smollm2"].config, ((1, 5),), count=4)
    else:
        network = Generator(NETWORKS["smollm2"].config)
    cases = {name: Case(network, is_bfloat16=False) for name in stage.choose(["smollm2 decoding"])}
    compare(stage, cases, network.ranges(), Engines(InSession, WithStaticCache, graph_of=tuple))
