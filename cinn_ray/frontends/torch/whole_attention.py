"""Keeping attention whole through AOTAutograd, which spells it out wherever PyTorch has no fused kernel for it."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.functional import scaled_dot_product_attention

from cinn_ray.frontends.torch.sizes import FxNode, expression

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


@torch.library.custom_op("cinn_ray::scaled_dot_product_attention", mutates_args=())  # type: ignore[untyped-decorator]
def _whole_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    return _run(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


@_whole_attention.register_fake  # type: ignore[untyped-decorator]
def _run(*arguments: Any, **keywords: Any) -> Any:
    return scaled_dot_product_attention(**dict(zip(_PARAMETERS, arguments, strict=False)), **keywords).contiguous()


def keep_attention_whole(module: Any) -> None:
    """Put an opaque op in place of each attention in Dynamo's graph that has no fused kernel and needs no gradient."""
    if any(getattr(node.target, "__name__", "") == "_enter_dual_level" for node in module.graph.nodes):
        return  # Forward-mode gradients pass through tensors that require none.
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        arguments = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        operands = [_example(arguments[name]) for name in _PARAMETERS[:4] if arguments.get(name) is not None]
        is_ours = arguments.get("dropout_p", 0) == 0 and _is_plain_inference(_example(node), operands)
        if is_ours and not _is_fused(operands, bool(arguments.get("enable_gqa"))):
            node.target = torch.ops.cinn_ray.scaled_dot_product_attention.default
    module.recompile()


def _example(node: FxNode) -> Any:
    return node.meta.get("example_value")


def _is_plain_inference(result: Any, operands: list[Any]) -> bool:
    """Return whether a call needs no gradients, `vmap`, autocast or subclasses, for which our op has no rules."""
    return (
        all(type(each) is FakeTensor and each.is_cpu and not each.is_nested for each in (result, *operands))
        and not result.requires_grad
        and all(each.dtype is result.dtype for each in operands[:3])
    )


def _is_fused(operands: list[Any], has_groups: bool) -> bool:
    """Return whether PyTorch's kernel for CPUs takes this query, key, value and optional mask."""
    tensors, masks = operands[:3], operands[3:]
    return (
        all(each.dim() == 4 and expression(each.stride(-1)) == 1 for each in tensors)
        and all(each.dim() in (2, 4) for each in masks)
        and all(_agree(tensors, axis) for axis in (0, -1))
        and _agree(tensors[1:] if has_groups else tensors, axis=1)
    )


def _agree(tensors: list[Any], axis: int) -> bool:
    return len({expression(each.shape[axis]) for each in tensors}) == 1
