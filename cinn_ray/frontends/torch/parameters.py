"""Finding the inputs of a graph without gradients that are a module's parameters and buffers."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, PlainAOTInput

from cinn_ray.frontends.torch.parts import is_small
from cinn_ray.frontends.torch.sizes import FxNode, traced

InputKind: TypeAlias = Literal["parameter", "buffer", "other"]


def classify(example: Any) -> InputKind:
    """Say what an input of Dynamo's graph is. Dynamo tags the tensors that it finds in modules."""
    if isinstance(example, torch.nn.Parameter):
        return "parameter"
    return "buffer" if hasattr(example, "_dynamo_static_input_type") else "other"


def find_weights(module: Any, kinds: Sequence[InputKind]) -> set[FxNode]:
    """Return the inputs of AOTAutograd's graph that are worth packing. `kinds` are of the inputs of Dynamo's."""
    results = module.graph.output_node().meta["desc"]
    changed = [each.mutated_input for each in results if isinstance(each, InputMutationAOTOutput)]
    return {
        node
        for node in module.graph.find_nodes(op="placeholder")
        if isinstance(origin := node.meta["desc"], PlainAOTInput)
        and origin not in changed
        and _is_weight(node, kinds[origin.idx])
    }


def _is_weight(node: FxNode, kind: InputKind) -> bool:
    if kind == "other" or not _is_static(traced(node)):
        return False
    # A large buffer is a cache or a table, which programs resize, and a table gains nothing by packing.
    is_table = all(user.target is torch.ops.aten.embedding.default for user in node.users)
    return is_small(traced(node)) or (kind == "parameter" and not is_table)


def _is_static(tensor: Any) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return all(type(size) is int for size in (*tensor.shape, *tensor.stride())) and tensor.numel() > 0
