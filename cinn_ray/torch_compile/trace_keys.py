"""The key of a trace: a digest of all that can change what AOTAutograd and splitting make of a graph from Dynamo.

Whatever is not known to be covered makes the graph `NotStorable`, and it is then traced in every process.
"""

import hashlib
import json
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.fx.experimental._config
from torch._dynamo import compiled_autograd

import cinn_ray.frontends.torch
from cinn_ray.formats.versions import REVISION
from cinn_ray.torch_compile.floats import float_symbol
from cinn_ray.torch_compile.plain_data import NotStorable, encode_argument, encode_expression
from cinn_ray.torch_compile.stored_graphs import NAMESPACES, describe_tensor

# Stored traces rebuild AOTAutograd's private wrappers, which differ from one release of PyTorch to the next.
TORCH_RELEASES = ("2.13",)
_TORCH_FOLDER = str(Path(torch.__file__).parent)
# What the functions of these modules do follows from their arguments and from `_global_state`.
_MODULES = """
    _operator builtins math torch torch._C torch._C._fft torch._C._functorch torch._C._linalg torch._C._nn
    torch._C._special torch._functorch.predispatch torch._tensor torch.amp.autocast_mode torch.autograd.grad_mode
    torch.functional torch.nn.functional
"""


def key_of_trace(module: Any, inputs: Sequence[Any], *others: Any) -> str:
    """Return the key of a graph with these example inputs. `others` is more JSON that it is to cover."""
    placeholders = module.graph.find_nodes(op="placeholder")
    record = [
        [REVISION, _digest_of_our_code(), torch.__version__, torch.version.git_version],
        _global_state(),
        _describe_graph(module.graph),
        [_describe_input(node, example) for node, example in zip(placeholders, inputs, strict=True)],
        storage_numbers(inputs),
        others,
    ]
    return hashlib.sha256(json.dumps(record, sort_keys=True, default=_describe_setting).encode()).hexdigest()


def storage_numbers(inputs: Sequence[Any]) -> list[int]:
    """Number the tensors' storages, so that those that share one have the same number."""
    storages = [each.untyped_storage()._cdata for each in inputs if isinstance(each, torch.Tensor)]
    numbers: dict[int, int] = {}
    return [numbers.setdefault(storage, len(numbers)) for storage in storages]


def require_plain_tracing(module: Any) -> None:
    """Raise if more than a key covers may have a part in tracing this graph."""
    if ".".join(torch.__version__.split(".")[:2]) not in TORCH_RELEASES:
        raise NotStorable("this release of PyTorch")
    context = torch._guards.TracingContext.get()
    obstacles = {
        "force_disable_caches": torch.compiler.config.force_disable_caches,
        "a subgraph, or hooks on saved tensors": next(module.children(), None) is not None,
        "DistributedDataParallel": context.fakify_first_call or context.ddp_optimizer_ctx is not None,
        "compiled autograd": torch._dynamo.config.compiled_autograd or compiled_autograd.in_compiled_autograd_region,
        "a transform of torch.func": torch._C._functorch.peek_interpreter_stack() is not None,
        "forward-mode gradients": torch.autograd.forward_ad._current_level >= 0,
        "a mode of __torch_function__ or __torch_dispatch__": (
            torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()
        ),
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            raise NotStorable(obstacle)


@cache
def _digest_of_our_code() -> str:
    """Return a digest of the code that traces and splits, which a revision covers only from release to release."""
    folders = Path(cinn_ray.frontends.torch.__file__).parent, Path(__file__).parent
    files = (file for folder in folders for file in sorted(folder.glob("*.py")))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _global_state() -> dict[str, Any]:
    cuda, devices = torch.backends.cuda, torch._C._autocast_supported_devices()
    return {
        "gradients": [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()],
        "autocast": {it: str(torch.get_autocast_dtype(it)) for it in devices if torch.is_autocast_enabled(it)},
        "autocast cache": torch.is_autocast_cache_enabled(),
        "determinism": [torch.get_deterministic_debug_mode(), torch._C._get_deterministic_fill_uninitialized_memory()],
        "default type": str(torch.get_default_dtype()),
        "__torch_function__": torch._C._is_torch_function_enabled(),
        # Despite their names, these choose the CPU's attention too.
        "attention": [
            cuda.flash_sdp_enabled(),
            cuda.math_sdp_enabled(),
            cuda.fp16_bf16_reduction_math_sdp_allowed(),
            torch._C._get_sdp_priority_order(),
        ],
        # These choose among the kernels of convolutions and recurrent layers, and so their ops and strides.
        "kernels": [
            torch.backends.mkldnn.enabled,
            torch._C._get_nnpack_enabled(),
            torch.backends.cpu.get_cpu_capability(),
            torch.get_num_threads() > 1,
        ],
        "einsum": [torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy],
        "functorch": torch._functorch.config.save_config_portable(),
        "shapes": torch.fx.experimental._config.save_config_portable(),
    }


def _describe_setting(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    raise NotStorable(f"a setting of type {type(value).__name__}")


def _describe_graph(graph: Any) -> list[Any]:
    """Return all that a graph computes. Its names are left out, since they follow the program's variables."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    return [
        [node.op, _describe_target(node), encode_argument([node.args, *node.kwargs.items()], numbers)]
        for node in graph.nodes
    ]


def _describe_target(node: Any) -> str:
    if node.op == "call_function":
        return _function_name(node.target)
    if node.op == "call_method":
        method = getattr(torch.Tensor, node.target, None)
        if isinstance(method, FunctionType) and not _is_torchs(method):
            raise NotStorable(f"a replacement of Tensor.{node.target}")
        return str(node.target)
    if node.op not in ("placeholder", "output"):
        raise NotStorable("a tensor or module that is no input")
    return ""


def _function_name(function: Any) -> str:
    """Return a name that stands for this one function in every process."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        if str(function).partition(".")[0] in NAMESPACES:
            return f"torch.ops.{function}"
        raise NotStorable(f"the custom op {function}")
    home, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    is_own = _is_torchs(function) if isinstance(function, FunctionType) else isinstance(function, BuiltinFunctionType)
    if (is_own or function is torch.Size) and home in _MODULES.split():
        for owner in (sys.modules[str(home)], torch._C._VariableFunctions):
            if getattr(owner, name, None) is function:
                return f"{owner.__name__}.{name}"
    raise NotStorable(f"a call of {name or type(function).__name__}")


def _is_torchs(function: FunctionType) -> bool:
    return Path(function.__code__.co_filename).is_relative_to(_TORCH_FOLDER)


def _describe_input(node: Any, example: Any) -> Any:
    if isinstance(example, torch.SymInt):
        return encode_expression(example.node.expr)
    fake = node.meta.get("example_value")
    if type(example) not in (torch.Tensor, torch.nn.Parameter) or not isinstance(fake, torch.Tensor):
        raise NotStorable(f"an input of type {type(example).__name__}")
    if torch._C._functorch.is_functorch_wrapped_tensor(example) or not torch._C._has_storage(example):
        raise NotStorable("an input without memory of its own")
    symbolic = describe_tensor(fake)
    # Dynamo's fake tensor has the symbols, but it is as the graph left it.
    if _hinted_layout(fake) != _hinted_layout(example):
        raise NotStorable("an input whose shape or strides change")
    flags = [example.requires_grad, example.is_leaf, example.is_inference(), example.is_conj(), example.is_neg()]
    return [symbolic, flags, float_symbol(node)]


def _hinted_layout(tensor: Any) -> list[Any]:
    sizes = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return [tensor.dtype, *(size if isinstance(size, int) else size.node.hint for size in sizes)]
