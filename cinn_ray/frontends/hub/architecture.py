"""Building transformers' model for a config, without its weights."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
import transformers
from transformers import initialization

from cinn_ray.errors import ModelError


def find_class(config: Mapping[str, Any], label: str) -> Any:
    """Return the class of transformers that a config names, which is its base model if it names none."""
    model_type, names = config.get("model_type"), config.get("architectures")
    if config.get("quantization_config"):
        raise ModelError(
            f"{label} is quantized, which is not compiled in this format. Use its unquantized model, or a quantized "
            "ONNX file."
        )
    if model_type in (None, "timm_wrapper") and "pretrained_cfg" in config:
        raise ModelError(
            f"{label} is a model of timm, not of transformers. Create it with timm, and export it to an .onnx or a "
            ".pt2 file, or give it to torch.compile."
        )
    found = None
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[model_type]
        found = (
            getattr(transformers, str(names[0]), None) if names else transformers.MODEL_MAPPING.get(config_class, None)
        )
    if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
        return found
    what = f"the architecture {names[0]!r} of type {model_type!r}" if names else f"the model type {model_type!r}"
    remedy = "Code from a repository is never run, so" if config.get("auto_map") else "Upgrade transformers, or"
    raise ModelError(
        f"{label} has {what}, which transformers {transformers.__version__} does not know. {remedy} export the model "
        "to an .onnx or a .pt2 file."
    )


def build_model(model_class: Any, config: Mapping[str, Any], **options: Any) -> Any:
    """Return the float32 model, with real buffers and with untied trainable parameters on the meta device."""
    parsed = parse_config(model_class, config)
    # The other ways to run a mixture of experts have shapes that depend on the data, or take only bfloat16.
    experts = "batched_mm" if model_class._can_set_experts_implementation() else None
    with torch.device("meta"), initialization.no_tie_weights(), initialization.meta_device_safe_creation_ops():
        # A config could otherwise ask for a kernel from the hub, which is code.
        model = model_class._from_config(
            parsed, dtype=torch.float32, attn_implementation=None, experts_implementation=experts, **options
        )
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad:  # It is a table, such as one of sines, that a checkpoint may leave out.
                setattr(module, name, torch.nn.Parameter(torch.zeros_like(parameter, device="cpu"), False))
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()  # This is how `from_pretrained` fills the buffers that no checkpoint holds.
    return model.eval()


def parse_config(model_class: Any, config: Mapping[str, Any]) -> Any:
    """Return the config as an object, whose model gives nothing but its results."""
    plain = {"output_attentions": False, "output_hidden_states": False, "return_dict": True}
    config_class = model_class.config_class or transformers.CONFIG_MAPPING[config["model_type"]]
    return config_class.from_dict(config_class._decode_special_floats(deepcopy(dict(config))) | plain)
