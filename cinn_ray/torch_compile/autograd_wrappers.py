"""What AOTAutograd puts around its graphs, as JSON, and back: it writes inputs, remakes views and saves tensors.

PyTorch pastes some of this into Python source, so the JSON holds only integers and names from fixed tables.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._functorch._aot_autograd import descriptors, runtime_wrappers, schemas
from torch._functorch.aot_autograd import AOT_COUNTER
from torch._subclasses.functional_tensor import FunctionalTensor

from cinn_ray.torch_compile.plain_data import NotStorable

_SCHEMAS = "InputAliasInfo MemoryFormatMeta OutputAliasInfo PlainTensorMeta ViewAndMutationMeta"
_DESCRIPTORS = "InputMutationAOTOutput IntermediateBaseAOTOutput PlainAOTInput PlainAOTOutput TangentAOTInput"
_CLASSES = {name: getattr(schemas, name) for name in _SCHEMAS.split()}
_CLASSES |= {name: getattr(descriptors, name) for name in _DESCRIPTORS.split()}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, torch.Size)}
_TYPES = (torch.Tensor, FunctionalTensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool, type(None))
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_CONSTANTS = {str(it): it for it in (*schemas.OutputType, *schemas.MutationType, *_TYPES, *_FORMATS)}
_LEFT_OUT: dict[str, Any] = {
    "compile_id_str": None,  # These two only add to an error's message.
    "tangent_source_stack_traces": None,
    "view_meta_sequence": None,  # PyTorch then remakes a view from its strides, as it does for symbolic ones.
    "bw_donated_idxs": [],  # We never write over a saved tensor, so `retain_graph` may come at any time.
}


class WrapperSpy:
    """Notes the arguments with which AOTAutograd builds its wrappers, which it offers in no other way."""

    def __init__(self) -> None:
        self._runtime: Any = None
        self._autograd: Any = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the arguments for the graph that is traced inside the block. Dynamo's lock keeps other threads out."""
        runtime, autograd = runtime_wrappers.RuntimeWrapper, runtime_wrappers.AOTDispatchAutograd
        with (
            patch.object(runtime, "post_compile", autospec=True, side_effect=runtime.post_compile) as runtime_calls,
            patch.object(autograd, "post_compile", wraps=autograd.post_compile) as autograd_calls,
        ):
            yield
        self._runtime, self._autograd = runtime_calls.call_args, autograd_calls.call_args

    @property
    def backward_graph(self) -> Any:
        return self._autograd and self._autograd.args[0].lazy_backward_info.bw_module

    def describe(self, inputs_share_memory: bool) -> Any:
        wrapper, _, config = self._runtime.args
        metadata = self._runtime.kwargs["runtime_metadata"]
        if metadata.is_rng_op_functionalized or metadata.tokens or metadata.num_backward_tokens:
            raise NotStorable("an op with a side effect")
        if any(it.mutates_metadata or it.mutation_inductor_storage_resize for it in metadata.input_info):
            raise NotStorable("an input whose shape or strides change")
        if inputs_share_memory and any(it.mutates_data for it in metadata.input_info):
            raise NotStorable("a change to one of several inputs that share memory")  # That has guards of its own.
        saved_sizes = self._autograd and self._autograd.args[0].num_symints_saved_for_bw
        detached, keeps_mutations = wrapper.indices_of_inps_to_detach, config.keep_inference_input_mutations
        return _encode([metadata, detached, wrapper.disable_amp, keeps_mutations, saved_sizes])


def rebuild_wrapper(
    stored: Any, forward: Callable[..., Any], backward: Callable[..., Any], backward_graph: Callable[[], Any]
) -> Callable[..., Any]:
    """Wrap a forward and a backward function as AOTAutograd would. Only compiled autograd calls `backward_graph`."""
    metadata, detached, disable_amp, keeps_mutations, saved_sizes = _decode(stored)
    config = schemas.CacheableAOTConfig(0, next(AOT_COUNTER), keeps_mutations)
    if saved_sizes is None:
        wrapper = runtime_wrappers.RuntimeWrapper(detached, trace_joint=False, disable_amp=disable_amp)
        boxed = wrapper.post_compile(forward, config, runtime_metadata=metadata)
    else:
        spec = runtime_wrappers.AOTDispatchAutogradCompileSpec(
            compiled_fw_func=forward,
            compiled_bw_func=torch._dynamo.disable(backward),
            maybe_subclass_meta=None,
            num_symints_saved_for_bw=saved_sizes,
            backward_state_indices=[],
            disable_amp=disable_amp,
            indices_of_inps_to_detach=detached,
            lazy_backward_info=runtime_wrappers.CachedAutogradLazyBackwardCompileInfo(backward_graph),
            bw_compiler=None,
            aot_config=config,
            fw_metadata=metadata,
            try_save_cache_entry=None,
        )
        boxed = runtime_wrappers.AOTDispatchAutograd.post_compile(spec)
    return lambda *arguments: boxed(list(arguments))


def _encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int):
        return value
    if kind in _COLLECTIONS.values():
        return [kind.__name__, list(map(_encode, value))]
    if kind is dict:
        return ["dict", list(map(_encode, value.items()))]
    if kind in _CLASSES.values():
        return [kind.__name__, {name: _encode(_LEFT_OUT.get(name, it)) for name, it in vars(value).items()}]
    if not isinstance(value, torch.Tensor) and _CONSTANTS.get(str(value)) is value:
        return ["constant", str(value)]
    raise NotStorable(f"a {kind.__name__} among what AOTAutograd handles")


def _decode(data: Any) -> Any:
    if data is None or isinstance(data, int):
        return data
    if not isinstance(data, list):
        raise NotStorable("a text among what AOTAutograd handles")
    kind, content = data
    if kind == "constant":
        return _CONSTANTS[content]
    if kind in _CLASSES:
        value = object.__new__(_CLASSES[kind])
        vars(value).update({name: _decode(each) for name, each in content.items()})
        return value
    return (dict if kind == "dict" else _COLLECTIONS[kind])(map(_decode, content))
