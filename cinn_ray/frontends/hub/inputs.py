"""The inputs that a model of transformers is exported with, and the names and ranges of their dims."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from cinn_ray.dtypes import DType
from cinn_ray.errors import ModelError

EXPORT_IT = "Export the model yourself, to an .onnx or a .pt2 file"

_DEFAULTS = {"attention_mask": 1, "token_type_ids": 0}
_USUAL_IMAGE_SIZE = 224
_SAMPLE_RATE = 16_000
# Kernels are tuned for these sizes unless a job names others. Any other size that the model takes works too.
_MAX_BATCH, _MAX_DECODER_BATCH = 16, 4
_MAX_SEQUENCE, _MAX_PROMPT, _MAX_PAST = 512, 256, 4096
# Tracing takes each dim at a size of its own, so that it finds no two equal by chance.
_EXAMPLES = {"batch": 3, "images": 2, "sequence": 7, "past": 5, "total": 12, "encoder_sequence": 11, "frames": 100}
_EXAMPLES["samples"] = _SAMPLE_RATE


class Input(NamedTuple):
    dtype: DType
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Interface:
    """How a model is called. The cache's inputs are added once a trial has shown its shapes."""

    inputs: Mapping[str, Input]
    ranges: Mapping[str, tuple[int, int]]
    has_cache: bool
    optional: Mapping[str, tuple[str, int] | None]  # These are as a plan has them.
    examples: Mapping[str, int] = field(default_factory=lambda: _EXAMPLES)

    def example_shape(self, name: str) -> list[int]:
        return [self.examples[size] if isinstance(size, str) else size for size in self.inputs[name].shape]


def interfaces(model: Any) -> Iterator[Interface]:
    """Yield the ways to call a model, the most general first: images may be of any size, or only of the config's."""
    interface = _interface(model)
    # Where attention is cut into windows, the formulas for their padding take PyTorch many minutes.
    if (image := interface.inputs.get("pixel_values")) and "window_size" not in model.config.to_json_string():
        batch, channels, height, width = image.shape
        assert isinstance(height, int) and isinstance(width, int)
        sizes = {"height": height, "width": width}
        usual = min(height, width, _USUAL_IMAGE_SIZE)
        yield replace(
            interface,
            inputs={**interface.inputs, "pixel_values": Input(image.dtype, (batch, channels, *sizes))},
            ranges={**interface.ranges, **{name: (usual, size) for name, size in sizes.items()}},
            examples={**_EXAMPLES, "height": 2 * height, "width": 3 * width},
        )
    yield interface


def _interface(model: Any) -> Interface:
    config, takes = model.config, inspect.signature(model.forward).parameters
    has_cache = model.can_generate() and "cache" in takes
    # A classifier on an encoder and a decoder makes the decoder's tokens itself.
    has_decoder = "decoder_input_ids" in takes and (has_cache or model.base_model is model)
    main = model.main_input_name
    inputs = _first_inputs(model, main, "encoder_sequence" if has_decoder else "sequence")
    tokens = Input(DType.I64, ("batch", "sequence"))
    if has_decoder:
        inputs["decoder_input_ids"] = tokens
    elif has_cache and main == "input_ids":
        inputs["attention_mask"] = Input(DType.I64, ("batch", "total"))
        if "position_ids" in takes:
            inputs["position_ids"] = tokens
    elif has_cache:
        raise ModelError(f"it generates from {main} without an encoder, which is not supported. {EXPORT_IT}")
    elif main == "input_ids" and "token_type_ids" in takes and getattr(config, "type_vocab_size", 0):
        inputs["token_type_ids"] = tokens
    if main == "input_ids" and "pixel_values" in takes and not has_cache and hasattr(config, "vision_config"):
        inputs["pixel_values"] = _image(config.vision_config, "images")
    optional: dict[str, tuple[str, int] | None] = {}
    for name, fill in _DEFAULTS.items():
        if name in inputs and "total" not in inputs[name].shape:
            optional[name] = main, fill
        elif name not in inputs and (name not in takes or main == "input_features"):
            optional[name] = None  # Tokenizers give it anyway, and Whisper reads its mask only in training.
    if getattr(config, "type_vocab_size", None) == 0:
        optional["token_type_ids"] = None  # DeBERTa's tokenizer gives them, and its model has no table for them.
    return Interface(inputs, _ranges(config, has_cache), has_cache, optional)


def _first_inputs(model: Any, main: str, length: str) -> dict[str, Input]:
    """Return the model's main input, and its mask if it takes one."""
    config = getattr(model.config, "encoder", None) or model.config
    shape: tuple[int | str, ...]
    if main == "pixel_values":
        return {main: _image(getattr(config, "vision_config", None) or config, "batch")}
    if main == "input_ids":
        shape = "batch", length
    elif main == "input_values" and hasattr(config, "num_mel_bins"):  # This is a spectrogram.
        return {main: Input(DType.F32, ("batch", config.max_length, config.num_mel_bins))}
    elif main == "input_values":
        shape = "batch", "samples"
    elif main == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return {main: Input(DType.F32, ("batch", config.num_mel_bins, 2 * config.max_source_positions))}
    elif main == "input_features" and (
        size := _first_of(config, "feature_projection_input_dim", "input_feat_per_channel")
    ):
        shape = "batch", "frames", size
    else:
        raise ModelError(f"the shape of its input {main!r} does not follow from its config. {EXPORT_IT}")
    inputs = {main: Input(DType.I64 if main == "input_ids" else DType.F32, shape)}
    if "attention_mask" in inspect.signature(model.forward).parameters:
        inputs["attention_mask"] = Input(DType.I64, shape[:2])
    return inputs


def _image(config: Any, batch: str) -> Input:
    size = getattr(config, "image_size", None) or _USUAL_IMAGE_SIZE
    height, width = (size, size) if isinstance(size, int) else size
    return Input(DType.F32, (batch, getattr(config, "num_channels", 3), height, width))


def _ranges(config: Any, has_cache: bool) -> dict[str, tuple[int, int]]:
    positions = _first_of(config.get_text_config(decoder=True), "max_target_positions", "max_position_embeddings")
    longest = positions if positions > 0 else _MAX_SEQUENCE
    batches = 1, _MAX_DECODER_BATCH if has_cache else _MAX_BATCH
    return {
        "batch": batches,
        "images": batches,
        "sequence": (1, min(longest, _MAX_PROMPT if has_cache else _MAX_SEQUENCE)),
        "encoder_sequence": (1, min(longest, _MAX_SEQUENCE)),
        "past": (0, min(longest, _MAX_PAST) - 1),
        "total": (1, min(longest, _MAX_PAST)),
        "samples": (_SAMPLE_RATE, 30 * _SAMPLE_RATE),
        "frames": (50, 1500),
    }


def _first_of(config: Any, *names: str) -> int:
    """Return the first of these settings that the config has, or 0."""
    return next((value for name in names if (value := getattr(config, name, None))), 0)
