"""Time all-MiniLM-L6-v2 whole on a GPU, in float32, beside torch.compile and eager PyTorch.

    python minilm_on_gpu.py [--trials N] [--work DIR]

The model has MiniLM's architecture and random weights, so that all engines run one module and nothing is downloaded.
on_gpu.py explains the two times.
"""

import argparse
import copy
import tempfile
from functools import partial
from pathlib import Path

import on_gpu
import torch
import torch.nn.functional as F
from torch import nn

import cinn_ray

WIDTH, HEADS, LAYERS, WORDS, POSITIONS = 384, 12, 6, 30522, 512
INPUTS = {"ids": ("batch", "seq"), "mask": ("batch", "seq"), "types": ("batch", "seq")}
SHAPES = ((8, 77), (1, 16), (1, 128), (4, 512), (32, 128))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.first_norm, self.second_norm = (nn.LayerNorm(WIDTH, 1e-12) for _ in range(2))

    def forward(self, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        batch, seq, _ = x.shape
        heads = (part(x).view(batch, seq, HEADS, -1).transpose(1, 2) for part in (self.query, self.key, self.value))
        attended = F.scaled_dot_product_attention(*heads, bias).transpose(1, 2).reshape(batch, seq, WIDTH)
        x = self.first_norm(x + self.mix(attended))
        return self.second_norm(x + self.down(F.gelu(self.up(x))))


class MiniLM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions, self.types = (nn.Embedding(count, WIDTH) for count in (WORDS, POSITIONS, 2))
        self.norm, self.layers = nn.LayerNorm(WIDTH, 1e-12), nn.ModuleList(Layer() for _ in range(LAYERS))

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        x = self.norm(
            self.words(ids) + self.types(types) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        )
        bias = (mask[:, None, None, :].to(x.dtype) - 1) * 1e30
        for layer in self.layers:
            x = layer(x, bias)
        return x


def feeds(batch: int, seq: int, device: str) -> on_gpu.Tensors:
    mask = (torch.arange(seq) < torch.randint(1, seq + 1, (batch, 1))).long()
    return {"ids": torch.randint(WORDS, mask.shape).to(device), "mask": mask.to(device), "types": (0 * mask).to(device)}


def compare(work: Path, trials: int | None) -> on_gpu.Table:
    module, path = MiniLM().eval(), work / "minilm.onnx"
    axes = {name: dict(enumerate(dims)) for name, dims in INPUTS.items()}
    example = tuple(feeds(*SHAPES[0], "cpu").values())
    torch.onnx.export(
        module, example, path, input_names=list(INPUTS), dynamic_axes=axes, opset_version=17, dynamo=False
    )
    summary = cinn_ray.warm(path, {"batch": (1, 32), "seq": (1, POSITIONS)}, "cuda", work / "kernels.db", trials)
    on_gpu.report_job("MiniLM", summary)
    ours = cinn_ray.load(path, work / "kernels.db", "cuda", on_miss="error")
    module.to(on_gpu.DEVICE)
    exact, compiled, table = copy.deepcopy(module).double(), on_gpu.dynamic(module, INPUTS), {}
    for shape in SHAPES:
        tensors = feeds(*shape, on_gpu.DEVICE)
        calls = {
            "cinn-ray": on_gpu.serve(ours, tensors),
            "compile": compiled(tensors),
            "eager": partial(module, **tensors),
        }
        on_gpu.check(calls, exact(**tensors), on_gpu.TOLERANCES["float32"])
        table["MiniLM {}x{}".format(*shape)] = on_gpu.in_turns(calls, moved_bytes=0)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int)
    parser.add_argument("--work", type=Path, help="keep the kernel database here and reuse it")
    args = parser.parse_args()
    on_gpu.start(parser)
    with tempfile.TemporaryDirectory() as scratch:
        (work := Path(args.work or scratch)).mkdir(parents=True, exist_ok=True)
        on_gpu.report(compare(work, args.trials))


if __name__ == "__main__":
    main()
