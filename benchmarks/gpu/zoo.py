"""MiniLM, BERT-base, SmolLM2-135M and ResNet-50, built from configs with seeded weights, so nothing is downloaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import (
    BertConfig,
    BertModel,
    DynamicCache,
    LlamaConfig,
    LlamaForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
)

if TYPE_CHECKING:
    from benchmarks.gpu.decoding import Generator

Point = tuple[int, ...]
Tensors = dict[str, torch.Tensor]
_LARGEST = {"batch": 32, "length": 512, "past": 1023}


class _Encoder(torch.nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.network = BertModel(BertConfig(**config, attn_implementation="sdpa"), add_pooling_layer=False)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (self.network(ids, attention_mask=mask, token_type_ids=types)[0],)


class _Decoder(torch.nn.Module):
    """Gives the last token's logits, and the cache with the new tokens."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.network = LlamaForCausalLM(LlamaConfig(**config, attn_implementation="sdpa"))

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, past: list[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.network(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1)
        return result[0], *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


class _Classifier(torch.nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.network = ResNetForImageClassification(ResNetConfig(**config))

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (self.network(pixels).logits,)


@dataclass(frozen=True)
class Encoder:
    """A point is the batch and the length."""

    config: dict[str, Any]
    points: tuple[Point, ...] = ((1, 16), (1, 128), (8, 77), (2, 512))
    module_type = _Encoder
    example = (2, 9)
    goal = 1.3

    def sizes(self, point: Point) -> dict[str, int]:
        return dict(zip(("batch", "length"), point, strict=True))

    def arguments(self, inputs: Tensors) -> tuple[object, ...]:
        return tuple(inputs.values())

    def axes(self) -> dict[str, dict[int, str]]:
        return {name: {0: "batch", 1: "length"} for name in ("ids", "mask", "types")}

    def inputs(self, point: Point) -> Tensors:
        """Each row but the first is padded."""
        batch, length = point
        lengths = torch.randint(1, length + 1, (batch, 1))
        lengths[0] = length
        mask = (torch.arange(length) < lengths).long()
        ids = torch.randint(1, self.config["vocab_size"], point)
        return {"ids": ids * mask, "mask": mask, "types": torch.randint(2, point) * mask}


@dataclass(frozen=True)
class Decoder:
    """A point is the batch, the new tokens and the cached ones."""

    config: dict[str, Any]
    points: tuple[Point, ...] = ((1, 1, 64), (1, 1, 900), (4, 1, 300), (1, 256, 0))
    module_type = _Decoder
    example = (2, 7, 5)
    goal = 1.3

    def sizes(self, point: Point) -> dict[str, int]:
        batch, length, past = point
        return {"batch": batch, "length": length, "past": past, "total": past + length}

    def arguments(self, inputs: Tensors) -> tuple[object, ...]:
        ids, mask, positions, *past = inputs.values()
        return ids, mask, positions, past

    def axes(self) -> dict[str, dict[int, str]]:
        tokens = {"ids": {0: "batch", 1: "length"}, "mask": {0: "batch", 1: "total"}}
        return tokens | {"positions": tokens["ids"]} | {name: {0: "batch", 2: "past"} for name in self._cache_names}

    def inputs(self, point: Point) -> Tensors:
        """Seeded weights give keys and values of about unit variance, so a random cache is like the model's own."""
        (batch, length, past), config = point, self.config
        shape = batch, config["num_key_value_heads"], past, config["hidden_size"] // config["num_attention_heads"]
        return {
            "ids": torch.randint(config["vocab_size"], (batch, length)),
            "mask": torch.ones(batch, past + length, dtype=torch.int64),
            "positions": torch.arange(past, past + length).repeat(batch, 1),
        } | {name: torch.randn(shape) for name in self._cache_names}

    @property
    def _cache_names(self) -> list[str]:
        return [f"past_{number}" for number in range(2 * self.config["num_hidden_layers"])]


@dataclass(frozen=True)
class Classifier:
    """A point is the batch, the height and the width."""

    config: dict[str, Any]
    points: tuple[Point, ...] = ((1, 224, 224), (8, 224, 224), (32, 224, 224), (2, 320, 480))
    module_type = _Classifier
    example = (2, 96, 128)
    goal = 1.1

    def sizes(self, point: Point) -> dict[str, int]:
        return dict(zip(("batch", "height", "width"), point, strict=True))

    def arguments(self, inputs: Tensors) -> tuple[object, ...]:
        return tuple(inputs.values())

    def axes(self) -> dict[str, dict[int, str]]:
        return {"pixels": {0: "batch", 2: "height", 3: "width"}}

    def inputs(self, point: Point) -> Tensors:
        return {"pixels": torch.randn(point[0], 3, *point[1:])}


@dataclass(frozen=True)
class Case:
    """A float32 model whose products are in bfloat16, or a model that is in bfloat16 throughout."""

    network: "Encoder | Decoder | Classifier | Generator"
    is_bfloat16: bool

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.is_bfloat16 else torch.float32

    def module(self) -> torch.nn.Module:
        torch.manual_seed(0)
        module = self.network.module_type(self.network.config).eval().requires_grad_(False)
        for parameter in module.parameters():
            if parameter.ndim == 1:  # Biases of 0 and gains of 1 would hide errors, and exporters merge them.
                parameter.add_(0.1 * torch.randn_like(parameter))
        return module.to(self.dtype)

    def inputs(self, point: Point, device: str) -> Tensors:
        torch.manual_seed(sum(point))
        return {
            name: tensor.to(device, self.dtype if tensor.is_floating_point() else None)
            for name, tensor in self.network.inputs(point).items()
        }

    def sizes(self, point: Point) -> dict[str, int]:
        """Give the dims their names in the exported file. A .pt2 file names each after its first use."""
        sizes = self.network.sizes(point)
        if not self.is_bfloat16:
            return sizes
        uses = [(dim, f"{name}.{axis}") for name, axes in self.network.axes().items() for axis, dim in axes.items()]
        return {use: sizes[dim] for dim, use in dict(reversed(uses)).items()}

    def export(self, module: torch.nn.Module, folder: Path) -> Path:
        axes, inputs = self.network.axes(), self.inputs(self.network.example, "cpu")
        example = self.network.arguments(inputs)
        if not self.is_bfloat16:
            options = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": 18, "dynamo": False}
            torch.onnx.export(module, example, path := folder / "model.onnx", **options)
            return path
        dims = {name: torch.export.Dim(name, max=_LARGEST[name]) for name in _LARGEST}
        # PyTorch cannot declare a sum of two dims, nor what it assumes of a picture's sides.
        dims |= dict.fromkeys(("total", "height", "width"), torch.export.Dim.DYNAMIC)
        shapes = torch.export.ShapesCollection()
        for name, tensor in inputs.items():
            shapes[tensor] = {axis: dims[dim] for axis, dim in axes[name].items()}
        torch.export.save(torch.export.export(module, example, dynamic_shapes=shapes), path := folder / "model.pt2")
        return path


def _sizes(vocabulary: int, width: int, inner: int, layers: int, heads: int) -> dict[str, Any]:
    names = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return dict(zip(names, (vocabulary, width, inner, layers, heads), strict=True))


_LLAMA = {
    "num_key_value_heads": 3,
    "initializer_range": 1 / 24,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000.0,
    "tie_word_embeddings": True,
}
NETWORKS = {  # In the order that they are tuned. MiniLM also has a stage to itself.
    "bert": Encoder(_sizes(30522, 768, 3072, 12, 12)),
    "smollm2": Decoder(_sizes(49152, 576, 1536, 30, 9) | _LLAMA),
    "resnet50": Classifier({"num_labels": 1000}),
    "minilm": Encoder(_sizes(30522, 384, 1536, 6, 12)),
}
TINY_NETWORKS = {
    "minilm": Encoder(_sizes(50, 32, 48, 1, 2), ((2, 5), (3, 5))),
    "smollm2": Decoder(_sizes(50, 32, 48, 1, 2) | _LLAMA | {"num_key_value_heads": 1}, ((1, 1, 3), (1, 4, 0))),
    "resnet": Classifier({"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}, ((1, 16, 16), (2, 12, 20))),
}
