"""Pretrained models as ONNX files, in the precisions that people serve them in.

A case is named MODEL or MODEL:FORM. `bf16` is the float32 file with its matrix work in bfloat16. `int8` and
`int4` are files from onnxruntime's own quantizers.
"""

import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Or onnxruntime reports to its maker.

Feeds = dict[str, np.ndarray]


@dataclass(frozen=True)
class Model:
    export: Callable[[Path], object]  # writes the float32 file
    feeds: Callable[..., Feeds]  # from the sizes of a point
    ranges: dict[str, tuple[int, int]]  # what to warm
    points: list[tuple[int, ...]]  # where to time
    forms: tuple[str, ...] = ()
    has_cache: bool = False

    def real_feeds(self, path: Path, point: tuple[int, ...]) -> Feeds:
        """A decoder's cache is the model's own: on a random one, any rounding changes the logits wholly."""
        feeds = self.feeds(*point)
        if self.has_cache and point[2]:
            import onnxruntime

            _, *cache = onnxruntime.InferenceSession(path).run(None, self.feeds(point[0], point[2], 0))
            feeds |= {f"past{number}": values for number, values in enumerate(cache)}
        return feeds


def export(path: Path, network, forward: Callable, feeds: Feeds, axes: dict[str, dict[int, str]]) -> None:
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, *inputs):
            return forward(self.network, *inputs)

    inputs = tuple(map(torch.from_numpy, feeds.values()))
    with torch.no_grad():
        torch.onnx.export(
            Wrapper().eval(), inputs, path, input_names=list(feeds), dynamic_axes=axes, dynamo=False, opset_version=18
        )


def pretrained(repo: str, kind: str = "AutoModel"):
    import torch
    import transformers

    return getattr(transformers, kind).from_pretrained(repo, dtype=torch.float32).eval()


def mobilenet():
    """MobileNetV2 with random weights. Its norms take their statistics from one batch, so that no signal dies out."""
    import torch
    import transformers

    torch.manual_seed(0)
    network = transformers.MobileNetV2Model(transformers.MobileNetV2Config(tf_padding=False)).train()
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        network(torch.randn(2, 3, 224, 224))
    return network.eval()


def tokens(batch: int, length: int) -> Feeds:
    ids = np.random.default_rng(length).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


_TEXT = {"batch_size": (1, 32), "sequence_length": (1, 512)}
_SENTENCES = [(1, 16), (1, 128), (8, 77), (2, 512)]


def encoder(repo: str, *forms: str) -> Model:
    def write(path: Path) -> None:
        axes = {name: {0: "batch_size", 1: "sequence_length"} for name in tokens(1, 1)}
        export(path, pretrained(repo), lambda net, ids, mask: net(ids, attention_mask=mask)[0], tokens(2, 9), axes)

    return Model(write, tokens, _TEXT, _SENTENCES, forms)


def minilm(*forms: str) -> Model:
    def write(path: Path) -> None:
        from huggingface_hub import hf_hub_download

        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)

    def feeds(batch: int, length: int) -> Feeds:
        return tokens(batch, length) | {"token_type_ids": np.zeros((batch, length), np.int64)}

    return Model(write, feeds, _TEXT, _SENTENCES, forms)


def signal(network: Callable, shape: tuple, ranges: dict, points: list, *forms: str) -> Model:
    """A model of one float tensor, such as pictures or sound. `shape` names its dynamic axes."""

    def feeds(*sizes: int) -> Feeds:
        named = dict(zip(ranges, sizes, strict=True))
        return {"x": np.random.default_rng(0).standard_normal([named.get(size, size) for size in shape], np.float32)}

    def write(path: Path) -> None:
        axes = {"x": {axis: size for axis, size in enumerate(shape) if size in ranges}}
        export(path, network(), lambda net, x: net(x)[0], feeds(*points[1]), axes)

    return Model(write, feeds, ranges, points, forms)


def decoder(repo: str, layers: int, heads: int, head_size: int, *forms: str) -> Model:
    """A point is the batch, the new tokens and the cached ones."""

    def feeds(batch: int, length: int, past: int) -> Feeds:
        cache = np.zeros((2 * layers, batch, heads, past, head_size), np.float32)
        return tokens(batch, length) | {
            "attention_mask": np.ones((batch, past + length), np.int64),
            "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
            **{f"past{number}": values for number, values in enumerate(cache)},
        }

    def forward(network, ids, mask, positions, *past):
        import transformers

        cache = transformers.DynamicCache()
        for layer in range(layers):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = network(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1)[0]
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    def write(path: Path) -> None:
        sample = feeds(2, 3, 5)
        axes = {name: {0: "batch", 2: "past"} if "past" in name else {0: "batch", 1: "length"} for name in sample}
        axes["attention_mask"][1] = "total"
        export(path, pretrained(repo, "AutoModelForCausalLM"), forward, sample, axes)

    ranges = {"batch": (1, 4), "length": (1, 512), "past": (0, 1023), "total": (1, 1024)}
    return Model(write, feeds, ranges, [(1, 1, 64), (1, 1, 900), (4, 1, 300), (1, 256, 0)], forms, has_cache=True)


def quantize(source: Path, form: str, path: Path) -> None:
    logging.disable(logging.WARNING)
    if form == "int8":
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(source, path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
    else:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(str(source), block_size=32, is_symmetric=True, accuracy_level=4)
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))


PICTURES = ("batch", 3, "height", "width"), {"batch": (1, 16), "height": (64, 512), "width": (64, 512)}
MODELS = {
    "minilm": minilm("bf16", "int8"),
    "bert": encoder("google-bert/bert-base-uncased", "bf16", "int8"),
    "resnet50": signal(
        lambda: pretrained("microsoft/resnet-50"), *PICTURES, [(1, 224, 224), (8, 224, 224), (1, 333, 500)], "bf16"
    ),
    "mobilenet": signal(mobilenet, *PICTURES, [(1, 224, 224), (8, 224, 224), (1, 333, 500)]),
    "vit": signal(
        lambda: pretrained("google/vit-base-patch16-224"),
        ("batch", 3, 224, 224),
        {"batch": (1, 16)},
        [(1,), (4,)],
        "bf16",
    ),
    "whisper": signal(
        lambda: pretrained("openai/whisper-tiny").encoder, ("batch", 80, 3000), {"batch": (1, 4)}, [(1,), (2,)], "bf16"
    ),
    "smollm2": decoder("HuggingFaceTB/SmolLM2-135M-Instruct", 30, 3, 64, "bf16", "int4"),
}
