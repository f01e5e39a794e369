"""Which checkpoints a plan serves, and how it names their tensors. Deciding that needs no transformers.

A plan is keyed by its model's class. Its conditions on the config and on the tensors are stored among its constants,
each under a name that says how to test it. So it also serves the copies that `save_pretrained` writes, which spell the
config anew, add or drop the base model's prefix, and leave out what the model does not read.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from cinn_ray.dtypes import DType
from cinn_ray.frontends.hub.checkpoint import StoredTensor

# These describe the file, the labels, training or `generate`. The number of labels is in the shape of the head.
_IRRELEVANT = re.compile(
    r"""_name_or_path|_commit_hash|(transformers|unsloth)_version|transformers\.js_config|auto_map|tokenizer_class
    |(torch_)?dtype|_?(attn|experts)_implementation\w*|use_cache|output_(past|attentions|hidden_states)|return_dict
    |id2label|label2id|_num_labels|problem_type|finetuning_task|gradient_checkpointing|initializer_(range|factor)
    |task_specific_params|(begin_)?suppress_tokens|forced_\w+|min_length|num_beams|do_sample|early_stopping
    |transformers_weights|length_penalty|no_repeat_ngram_size""",
    re.VERBOSE,
)
_RATE = re.compile(".*(dropout|pdrop|layerdrop).*")  # As a bool, such a setting may also count outside training.
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_SAMPLING_KEYS = ("bos_token_id", "eos_token_id")  # A classifier may look for these tokens, but no language model does.


class WeightName(NamedTuple):
    """A tensor as a plan names it, and the type that it is read as."""

    prefix: str  # A checkpoint may have this before the name.
    name: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype}:{self.prefix}:{self.name}"

    @classmethod
    def parse(cls, text: str) -> "WeightName":
        dtype, prefix, name = text.split(":", 2)
        return cls(prefix, name, dtype)


def plain_name(name: str, prefix: str) -> str:
    """Return a tensor's name without the variations that transformers accepts for every model."""
    name = name.removeprefix(prefix)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def config_digest(config: Mapping[str, Any]) -> str:
    """Hash all of a config that can change the graph."""
    only_generates = str((config.get("architectures") or [""])[0]).endswith(_LANGUAGE_MODELS)
    return _digest(
        _relevant({key: it for key, it in config.items() if not only_generates or key not in _SAMPLING_KEYS})
    )


def config_condition(configs: Iterable[Mapping[str, Any]]) -> str:
    """Return the condition that a model's config is one of these."""
    return _condition("config", sorted(set(map(config_digest, configs))))


def tensors_condition(tensors: Mapping[str, StoredTensor], prefix: str, unread: Collection[str]) -> str:
    """Return the condition that a checkpoint has tensors of these names and shapes, and others only among `unread`."""
    ignored = sorted({plain_name(name, prefix) for name in unread})
    return _condition("tensors", prefix, ignored, _tensors_digest(tensors, prefix, ignored))


def matrices_condition(dtype: DType) -> str:
    """Return the condition that all of a checkpoint's matrices are stored in a half type."""
    return _condition("matrices", dtype)


def half_type(tensors: Mapping[str, StoredTensor]) -> DType | None:
    """Return the half type that all matrices of floats are stored in, if there is one."""
    found = {tensor.dtype for tensor in tensors.values() if tensor.dtype.is_float and len(tensor.shape) == 2}
    return next((dtype for dtype in found if dtype.is_half and len(found) == 1), None)


def holds(condition: str, config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> bool:
    match json.loads(condition):
        case ["config", digests]:
            return config_digest(config) in digests
        case ["tensors", prefix, ignored, digest]:
            return bool(_tensors_digest(tensors, prefix, set(ignored)) == digest)
        case ["matrices", dtype]:
            return bool(half_type(tensors) == dtype)
    return False


def _condition(*parts: object) -> str:
    return json.dumps(parts)


def _tensors_digest(tensors: Mapping[str, StoredTensor], prefix: str, ignored: Collection[str]) -> str:
    listing = ((plain_name(name, prefix), it.shape, it.dtype.is_float or it.dtype) for name, it in tensors.items())
    return _digest(sorted(json.dumps(entry) for entry in listing if entry[0] not in ignored))


def _relevant(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _relevant(each) for key, each in value.items() if not _is_irrelevant(key, each)}
    return value


def _is_irrelevant(key: str, value: Any) -> bool:
    return bool(_IRRELEVANT.fullmatch(key) or (_RATE.fullmatch(key) and not isinstance(value, bool)))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
