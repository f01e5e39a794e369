"""Exporting a model of transformers as a function of plain tensors: its inputs, its cache and its weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from cinn_ray.dtypes import DType
from cinn_ray.errors import ModelError
from cinn_ray.frontends.hub.binding import Binding
from cinn_ray.frontends.hub.converters import DECOMPOSITIONS
from cinn_ray.frontends.hub.inputs import EXPORT_IT, Input, Interface
from cinn_ray.frontends.torch.deserializing import decompose

_PAST, _PRESENT = "past_key_values.", "present."


class _Layer(DynamicLayer):  # type: ignore[misc]
    """A layer's cache that starts from given tensors, and never asks whether they are empty."""

    def __init__(self, keys: Any, values: Any) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.keys, self.values = keys, values

    def get_seq_length(self) -> Any:
        return self.keys.shape[-2]


class _ForAnyImage(torch.nn.Module):  # type: ignore[misc]
    """A model without its shortcuts for images of the size that it was trained on, which it drops for TorchScript."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Any) -> Any:
        with patch("torch.jit.is_tracing", lambda: True):
            return self.model(**inputs)


class Exporter:
    """A tracer of one model. `weights` has a tensor, whose values are not read, for each of the binding's."""

    def __init__(self, model: Any, binding: Binding, weights: Mapping[str, Any], interface: Interface) -> None:
        self._model, self._binding, self._weights, self.interface = model, binding, weights, interface
        self.output_names: list[str] = []

    def export(self) -> Any:
        """Return the decomposed program, whose arguments are the inputs, the weights and the binding's rest."""
        with torch.no_grad():
            if self.interface.has_cache:
                self._add_cache()
            arguments = self._arguments()
            dynamic = [
                {axis: torch.export.Dim.AUTO for axis, size in enumerate(each.shape) if isinstance(size, str)}
                for each in self.interface.inputs.values()
            ]
            dynamic += [{}] * (len(arguments) - len(dynamic))
            call = self._call

            class Function(torch.nn.Module):  # type: ignore[misc]
                def forward(self, tensors: list[Any]) -> tuple[Any, ...]:
                    return call(tensors)

            program = torch.export.export(Function(), (arguments,), dynamic_shapes=(dynamic,), strict=False)
            for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
                node.target = torch.ops.aten.reshape.default  # A decomposition may change the strides.
            program.graph_module.recompile()
            return decompose(program, DECOMPOSITIONS)

    def _arguments(self) -> list[Any]:
        inputs = [
            torch.zeros(self.interface.example_shape(name), dtype=getattr(torch, each.dtype))
            for name, each in self.interface.inputs.items()
        ]
        rest = [torch.empty_like(each, device="cpu", requires_grad=False) for each in self._binding.rest.values()]
        return [*inputs, *self._weights.values(), *rest]

    def _add_cache(self) -> None:
        """Run the model once without data or a past, and add an input for each tensor that it has cached."""
        for layer in DynamicCache(config=self._model.config).layers:
            if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
                raise ModelError(f"its layers keep more than keys and values, in a {type(layer).__name__}. {EXPORT_IT}")
        whole, cache = self.interface, DynamicCache()
        self.interface = replace(whole, examples={**whole.examples, "total": whole.examples["sequence"]})
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
            self._run(self._arguments(), cache)
        inputs, batch, tokens = dict(whole.inputs), whole.examples["batch"], whole.examples["sequence"]
        for number, layer in enumerate(cache.layers):
            for kind, tensor in (("key", layer.keys), ("value", layer.values)):
                if tensor is None or tensor.dim() != 4 or (tensor.shape[0], tensor.shape[2]) != (batch, tokens):
                    raise ModelError(f"its layer {number} does not cache a {kind} for each token. {EXPORT_IT}")
                _, heads, _, head_size = tensor.shape
                inputs[f"{_PAST}{number}.{kind}"] = Input(DType.F32, ("batch", heads, "past", head_size))
        if not cache.layers:
            raise ModelError(f"it caches no keys and values, although it generates. {EXPORT_IT}")
        self.interface = replace(whole, inputs=inputs)

    def _call(self, tensors: list[Any]) -> tuple[Any, ...]:
        inputs = dict(zip(self.interface.inputs, tensors, strict=False))
        self._relate_sizes(inputs)
        pasts = {name: tensor for name, tensor in inputs.items() if name.startswith(_PAST)}
        # A layer with a sliding window keeps all its past too, and its mask applies the window.
        cache, flat = DynamicCache(), list(pasts.values())
        cache.layers += map(_Layer, flat[::2], flat[1::2])
        results = self._run(tensors, cache)
        if pasts:
            presents = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
            names = [name.replace(_PAST, _PRESENT) for name in pasts]
            results = {"logits": results["logits"], **dict(zip(names, presents, strict=True))}
        outputs = {name: value for name, value in results.items() if isinstance(value, torch.Tensor)}
        self.output_names = list(outputs)
        return tuple(outputs.values())

    def _relate_sizes(self, inputs: Mapping[str, Any]) -> None:
        """Tell PyTorch which axes share a dim."""
        sizes: dict[str, Any] = {}
        for name, tensor in inputs.items():
            for dim, size in zip(self.interface.inputs[name].shape, tensor.shape, strict=True):
                if isinstance(dim, str):
                    torch._check(size == sizes.setdefault(dim, size))
        if "total" in sizes:
            torch._check(sizes["total"] == sizes["past"] + sizes["sequence"])

    def _run(self, tensors: list[Any], cache: Any) -> Any:
        remaining = iter(tensors)
        inputs, weights, rest = (
            dict(zip(names, remaining, strict=False))
            for names in (self.interface.inputs, self._weights, self._binding.rest)
        )
        options = {name: tensor for name, tensor in inputs.items() if not name.startswith(_PAST)}
        if self.interface.has_cache:
            is_pair = "decoder_input_ids" in inputs
            options["cache"] = EncoderDecoderCache(cache, DynamicCache()) if is_pair else cache
        if self.interface.has_cache or hasattr(self._model.config, "use_cache"):
            options["use_cache"] = self.interface.has_cache
        state, model = self._binding.state(weights) | rest, self._model
        if "height" in self.interface.ranges:
            state, model = {f"model.{name}": tensor for name, tensor in state.items()}, _ForAnyImage(model)
        return torch.func.functional_call(model, state, kwargs=options, tie_weights=False)
