"""Which of a checkpoint's tensors become which of a model's parameters, by the rules of `from_pretrained`."""

import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from cinn_ray.errors import ModelError
from cinn_ray.frontends.hub.checkpoint import StoredTensor


class Binding:
    """A model's state as a function of its checkpoint. Making one ties the model's parameters."""

    def __init__(self, model: Any, tensors: Mapping[str, StoredTensor]) -> None:
        self._model, self._expected = model, model.state_dict()
        self._copied: dict[str, str] = {}  # This maps a parameter to the tensor that it is.
        # This maps the first parameter that a converter makes to that converter, and its tensors with their patterns.
        self._converted: dict[str, tuple[Any, list[tuple[str, str]]]] = {}
        self._match(tensors)
        self.used = [*self._copied.values(), *(name for _, some in self._converted.values() for name, _ in some)]
        loaded = self._load({name: torch.empty(tensors[name].shape, device="meta") for name in self.used})
        for name, value in loaded.items():
            if value.shape != self._expected[name].shape:
                raise ModelError(
                    f"its tensor {self._copied.get(name, name)!r} has the shape {list(value.shape)}, but its config "
                    f"gives {list(self._expected[name].shape)}. Use the config that was saved with these weights"
                )
        # Tied parameters that the checkpoint holds twice stay apart, which is right whether or not they are equal.
        model.tie_weights(missing_keys=self._expected.keys() - loaded.keys(), recompute_mapping=False)
        state = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
        owners = {id(state[name]): name for name in loaded}
        self._tied = {name: owners[id(it)] for name, it in state.items() if name not in loaded and id(it) in owners}
        # The rest is what the model has initialized, and what the checkpoint should hold but does not.
        self.rest = {name: it for name, it in state.items() if name not in loaded and name not in self._tied}
        optional = model._keys_to_ignore_on_load_missing or ()
        self.missing = {
            name
            for name, it in self.rest.items()
            if it.is_meta or (name in self._expected and not any(re.search(each, name) for each in optional))
        }

    def state(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Return the parameters and buffers that the `used` tensors give. Tracing this records the conversions."""
        loaded = self._load(tensors)
        return loaded | {name: loaded[owner] for name, owner in self._tied.items()}

    def _match(self, tensors: Mapping[str, StoredTensor]) -> None:
        transforms, prefix = get_model_conversion_mapping(self._model), self._model.base_model_prefix
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for name in sorted(tensors, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, prefix, self._expected)
            if target not in self._expected and name in self._expected:
                target, pattern = rename_source_key(name, [], [], prefix, self._expected)
            if target not in self._expected:
                continue
            if pattern is not None:
                self._converted.setdefault(target, (by_pattern[pattern], []))[1].append((name, pattern))
            elif self._copied.setdefault(target, name) != name:
                raise ModelError(f"it holds {target!r} twice, as {self._copied[target]!r} and {name!r}. Remove one")

    def _load(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        loaded = {target: tensors[name] for target, name in self._copied.items()}
        for target, (shared, sources) in self._converted.items():
            converter = deepcopy(shared)
            for name, pattern in sources:
                converter.add_tensor(target, name, pattern, lambda name=name: tensors[name])
            made = converter.convert(target, model=self._model, config=self._model.config)
            loaded |= {name: it[0] if isinstance(it, list) else it for name, it in made.items()}
        return {
            name: it.to(self._expected[name].dtype) if it.dtype != self._expected[name].dtype else it
            for name, it in loaded.items()
        }
