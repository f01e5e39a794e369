"""Rewriting a graph from AOTAutograd so that it calls our parts, and runs all else as before."""

import operator
from collections import Counter
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from cinn_ray.errors import ModelError
from cinn_ray.errors.quoting import warn
from cinn_ray.frontends.torch import sorting
from cinn_ray.frontends.torch.eager import as_aten
from cinn_ray.frontends.torch.gpu_rules import device_of, is_contraction, suits_gpu
from cinn_ray.frontends.torch.layouts import find_layout
from cinn_ray.frontends.torch.movement import VIEWS
from cinn_ray.frontends.torch.parts import Part, TracedPart
from cinn_ray.frontends.torch.placement import Placement, Role
from cinn_ray.frontends.torch.pooling import CONVERTERS as POOLS
from cinn_ray.frontends.torch.reader import find_in, is_item, op_name
from cinn_ray.frontends.torch.reductions import MATMULS
from cinn_ray.frontends.torch.resampling import CONVERTERS as RESAMPLINGS
from cinn_ray.frontends.torch.sizes import FxNode, Sizes, expression, tensors_of, traced
from cinn_ray.graph.node import postorder
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

RunPart: TypeAlias = Callable[[Sequence[Any], tuple[int, ...]], Sequence[Any]]
# Eager mode runs these one element at a time. With gradients, we would have to find the maxima's positions too.
_FASTER_POOLS = ("avg_pool2d", "max_pool2d_with_indices")
_CONVOLUTION = torch.ops.aten.convolution.default


class Splitter:
    """A rewriter of one graph, which replaces each run of our ops with one call.

    A part gives only tensors with memory of their own. PyTorch makes the views of them that it needs, so that
    outputs alias each other and the inputs just as they would without us.
    """

    def __init__(
        self,
        module: Any,
        has_gradients: bool,
        weights: Container[FxNode],
        is_usable_gpu: Callable[[Any], bool] = lambda _: False,
        takes_products: bool = True,
    ) -> None:
        """`weights` are the inputs that are expected to keep their values from call to call."""
        self._module, self._has_gradients, self._weights, self._sizes = module, has_gradients, weights, Sizes()
        self._gpus = set(filter(is_usable_gpu, {each.device for each in tensors_of(module.graph.nodes)}))
        self._takes_products = takes_products
        self._origins: dict[Dim, tuple[FxNode, int | None]] = {}  # This has the input and axis that tell each dim.
        for node in module.graph.find_nodes(op="placeholder"):
            self._name_dims(node)
        self._has_convolutions = bool(module.graph.find_nodes(op="call_function", target=_CONVOLUTION))
        # Ops may be moved past each other only if none of them writes its arguments.
        is_pure = not any(_is_op(node) and node.target._schema.is_mutable for node in module.graph.nodes)
        self._placement = Placement(module.graph, self._sizes, lambda node: is_pure and self._suits(node))
        self._graph = torch.fx.Graph()
        self._copies: dict[FxNode, FxNode] = {}
        self._dims: dict[Dim, FxNode] = {}

    @property
    def symbols(self) -> dict[str, str]:
        """The name of PyTorch's symbol for each dim, by the dim's name."""
        return {dim.name: symbol.name for dim, symbol in zip(self._origins, self._sizes.meanings, strict=True)}

    def count(self, role: Role) -> Counter[str]:
        """Count the ops of one role that touch data, by name."""
        nodes = (node for node, own in self._placement.roles.items() if own is role and not is_item(node))
        return Counter(
            op_name(node) for node in nodes if tensors_of([node]) and not (_is_op(node) and node.target.is_view)
        )

    def rewrite(self, open_part: Callable[[Part], RunPart]) -> Any:
        """Return the new module. `open_part` gives the function that it calls for each part."""
        for node, role in self._placement.roles.items():
            if role is Role.INPUT:
                self._copy(node)
        for dim, (node, axis) in self._origins.items():
            given = self._copies[node]
            self._dims[dim] = given if axis is None else self._graph.call_method("size", (given, axis))
        phases = self._placement.phases()
        (output,) = self._module.graph.find_nodes(op="output")
        # This finds the last phase that reads each node, directly or through views and sizes.
        last_use = {each: at for at, (role, nodes) in enumerate(phases) for each in self._reads(nodes, role)}
        last_use |= dict.fromkeys(self._reads([output], Role.FALLBACK), len(phases))
        for at, (role, nodes) in enumerate(phases):
            if role is Role.FALLBACK:
                for node in nodes:
                    self._copy(node)
                continue
            # Whatever crosses devices is PyTorch's, so the ops of one phase on different devices are independent.
            for device in dict.fromkeys(map(device_of, nodes)):
                own = [node for node in nodes if device_of(node) == device]
                if outputs := [node for node in own if last_use.get(node, at) > at]:
                    self._call_part(own, outputs, open_part)
        self._copy(output)
        return torch.fx.GraphModule(self._module, self._graph)

    def _reads(self, nodes: Sequence[FxNode], role: Role) -> list[FxNode]:
        """Return the nodes, and what they read directly or through the views and sizes that they make again."""
        remade, own = (Role.VIEW,) if role is Role.COMPILED else (Role.VIEW, Role.SIZE), set(nodes)
        return postorder(
            nodes, lambda it: it.all_input_nodes if it in own or self._placement.roles[it] in remade else ()
        )

    def _copy(self, root: FxNode) -> FxNode:
        """Return a node's copy in the new graph, and copy first whatever it still needs."""
        for node in postorder([root], lambda node: () if node in self._copies else node.all_input_nodes):
            if node not in self._copies:
                self._copies[node] = self._graph.node_copy(node, self._copies.__getitem__)
                self._copies[node].target = as_aten(node.target)
        return self._copies[root]

    def _call_part(
        self, nodes: Sequence[FxNode], outputs: Sequence[FxNode], open_part: Callable[[Part], RunPart]
    ) -> None:
        """Add a call that computes the outputs of a run of our ops, or leave the run to PyTorch."""
        inside = dict.fromkeys(self._placement.with_views(nodes))
        operands = dict.fromkeys(operand for node in inside for operand in node.all_input_nodes)
        inputs = [
            node
            for node in operands
            if node not in inside and not self._sizes.is_dim(node) and not isinstance(traced(node), int | float)
        ]
        gains_by_packing = any(find_in(MATMULS, node.target) or node.target is _CONVOLUTION for node in nodes)
        traced_part, device = TracedPart(self._sizes, list(inside), inputs, outputs), device_of(nodes[0])
        try:
            part = Part.of(traced_part, self._weights if gains_by_packing and device not in self._gpus else ())
        except ModelError as error:
            # Each op passed alone, but together they break a limit, or a constant index is too large.
            warn(f"cinn_ray leaves a part of the graph to PyTorch, since it cannot be compiled: {error}", stacklevel=1)
            for node in nodes:
                self._placement.roles[node] = Role.FALLBACK
                self._copy(node)
            return
        if device in self._gpus:
            part.gpu = device
            if any(map(is_contraction, nodes)):
                part.split_around_products = partial(self._split_around_products, traced_part)
        sizes = tuple(map(self._dims.__getitem__, traced_part.dims))
        results = self._graph.call_function(open_part(part), (list(map(self._copy, inputs)), sizes))
        for at, node in enumerate(outputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (results, at))

    def _split_around_products(self, part: TracedPart) -> "Splitter":
        origins = map(self._origins.__getitem__, part.dims)
        module = part.as_module([traced(node) if axis is None else traced(node).shape[axis] for node, axis in origins])
        return Splitter(module, self._has_gradients, (), self._gpus.__contains__, takes_products=False)

    def _suits_its_device(self, node: FxNode, results: Sequence[Any]) -> bool:
        if results and results[0].device in self._gpus:
            return suits_gpu(node) and (self._takes_products or not is_contraction(node))
        others = {each.device for each in [*results, *tensors_of(node.all_input_nodes)] if not each.is_cpu}
        if unusable := {device.type for device in others - self._gpus}:
            warn(
                f"cinn_ray compiles ops on CPUs and NVIDIA's GPUs, and leaves those on {min(unusable)} to PyTorch.",
                stacklevel=1,
            )
        # An op on a GPU may read a scalar from the host, which must be ready before its part is called.
        return not others and not (self._gpus and any(not each.dim() for each in results))

    def _name_dims(self, node: FxNode) -> None:
        """Name an input's dims by their order, since Dynamo names its symbols after the caller's variables."""
        value = traced(node)
        is_tensor = isinstance(value, torch.Tensor) and not value.is_nested
        found: Any = enumerate(value.shape) if is_tensor else [(None, value)]
        for axis, size in found:
            # The length of a jagged axis is no number.
            if not isinstance(size, torch.SymInt) or size.node.is_nested_int() or not expression(size).is_Symbol:
                continue
            symbol = expression(size)
            environment = size.node.shape_env
            # No dim is negative. An int argument of a known sign is a dim or its negation; any other is mere data.
            bounds = environment.bound_sympy(symbol)
            if is_tensor or bounds.lower >= 0:
                sign = 1
            elif bounds.upper <= 0:
                sign = -1
            else:
                continue
            if not environment.is_unbacked_symint(symbol) and symbol not in self._sizes.meanings:
                dim = dims.symbol(f"d{len(self._origins)}")
                self._sizes.meanings[symbol], self._origins[dim] = sign * dim, (node, axis)

    def _suits(self, node: FxNode) -> bool:
        """Return whether to compile a node that has a converter. Some are faster or only exact in PyTorch."""
        results = tensors_of([node])
        if not self._suits_its_device(node, results):
            return False
        if find_in(MATMULS, node.target) and results[0].dtype.itemsize < 4 and not results[0].is_floating_point():
            return False  # Such a product would be an ordinary reduction.
        if node.target is _CONVOLUTION and self._has_gradients:
            return False  # Its gradients are PyTorch's, which want the channels first.
        if node.kwargs.get("alpha", 1) != 1 and results[0].dtype in (torch.float16, torch.bfloat16):
            return False  # Whether eager mode rounds the scaled operand depends on the element's place in a vector.
        if find_in(POOLS, node.target) or find_in(RESAMPLINGS, node.target):
            # On images with their channels first, most of PyTorch's kernels are as fast as ours.
            is_faster = self._has_convolutions or find_in(_FASTER_POOLS, node.target)
            if self._has_gradients or not is_faster:
                return False
        if _is_sort_or_scatter(node):
            return False  # It would fuse with nothing, and eager mode orders the ties of a sort in its own way.
        if find_in(VIEWS, node.target):
            return True
        layouts = (expression(each.storage_offset()) == 0 and find_layout(self._sizes, each) for each in results)
        return bool(results) and all(layout and layout.is_dense for layout in layouts)


def _is_sort_or_scatter(node: FxNode) -> bool:
    """Return whether a node would become an opaque op. A number that goes to one index in each row does not."""
    if node.target is torch.ops.aten.scatter.value:
        indices = traced(node.args[2])
        return not indices.dim() or expression(indices.shape[node.args[1]]) != 1
    return bool(find_in(sorting.CONVERTERS, node.target))


def _is_op(node: FxNode) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)
