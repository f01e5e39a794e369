"""Nodes of a graph from `torch.compile` that run in one call, as a model of their own."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple, Self, TypedDict

import torch

from cinn_ray.dtypes import Array, DType
from cinn_ray.formats.formulas import Formula, evaluate
from cinn_ray.frontends.graph_keys import key_of_graph
from cinn_ray.frontends.source import ReadWeight, Source
from cinn_ray.frontends.torch.eager import are_plain, as_aten
from cinn_ray.frontends.torch.layouts import Layout, find_layout
from cinn_ray.frontends.torch.reader import Reader
from cinn_ray.frontends.torch.sizes import FxNode, Sizes, traced
from cinn_ray.graph.node import Graph
from cinn_ray.limits import MAX_COUNT
from cinn_ray.symbolic.dims import FormulaTable

_MAX_BINDINGS = 1024
_MAX_SMALL_BYTES = 1 << 14


def is_small(tensor: Any) -> bool:
    """Return whether a weight is small enough to be compared with its old values on each call."""
    return bool(tensor.numel() * tensor.itemsize <= _MAX_SMALL_BYTES)


class PartInput(TypedDict):
    """An input's type, and the fields of its `Layout`."""

    dtype: str
    order: Sequence[int]
    repeated: Sequence[int]
    widths: Sequence[tuple[int, int]]


class PartSpec(TypedDict):
    """All that it takes to find a part's stored plan and to call it, as JSON."""

    key: str  # This is the digest of its graph, in which all of `weights` are weights.
    corrected_ops: list[str]
    inputs: list[PartInput]
    weights: list[int]  # The inputs at these positions are parameters or buffers that are worth packing.
    hidden_dims: list[int]  # No input shows the dims at these positions, so an empty one brings each.
    outputs: list[tuple[str, int]]  # Each is a type and a rank.
    formulas: list[Formula]
    rows: list[int]  # These give the sizes that its nodes read, and then each output's shape and strides.


class Binding(NamedTuple):
    """What follows from the values of the dims."""

    fits: bool  # Python's integers have no limit, and a kernel's have 64 bits.
    sizes: list[int]  # These are the values of the nodes that compute sizes.
    layouts: list[tuple[tuple[int, ...], tuple[int, ...]]]  # These are each output's traced shape and strides.


class _Converted(NamedTuple):
    graph: Graph
    key: str
    corrected_ops: list[str]
    hidden_dims: list[int]


class TracedPart:
    """A part's FX nodes, which only planning it and running it in PyTorch need."""

    def __init__(
        self, sizes: Sizes, nodes: Sequence[FxNode], inputs: Sequence[FxNode], outputs: Sequence[FxNode]
    ) -> None:
        self._sizes, self._nodes, self._inputs, self._outputs = sizes, nodes, inputs, outputs
        self.dims = list(Reader(sizes).builder.constraints.symbols)
        # A call copies a tensor that no layout describes.
        self._layouts = [
            find_layout(sizes, traced(node)) or Layout(tuple(range(len(sizes.type_of(traced(node)).shape))))
            for node in inputs
        ]
        self._size_nodes = list({it: None for node in nodes for it in node.all_input_nodes if sizes.is_dim(it)})
        self._converted: dict[tuple[int, ...], _Converted] = {}

    def describe(self, weights: Container[FxNode]) -> PartSpec:
        """Return the part as plain data, or raise `ModelError` if it cannot be compiled."""
        positions = [at for at, node in enumerate(self._inputs) if node in weights and self._layouts[at].is_dense]
        converted, formulas, sizes = self.convert(tuple(positions)), FormulaTable(self.dims), self._sizes
        results, wanted = list(map(traced, self._outputs)), list(map(traced, self._size_nodes))
        wanted += (size for tensor in results for size in (*tensor.shape, *tensor.stride()))
        rows = [formulas.row(sizes.dim(size)) for size in wanted]
        return PartSpec(
            key=converted.key,
            corrected_ops=converted.corrected_ops,
            inputs=[
                PartInput(
                    dtype=sizes.type_of(traced(node)).dtype,
                    order=layout.order,
                    repeated=layout.repeated,
                    widths=list(layout.widths.items()),
                )
                for node, layout in zip(self._inputs, self._layouts, strict=True)
            ],
            weights=positions,
            hidden_dims=converted.hidden_dims,
            outputs=[(sizes.type_of(tensor).dtype, tensor.dim()) for tensor in results],
            formulas=formulas.rows,
            rows=rows,
        )

    def convert(self, weights: tuple[int, ...]) -> _Converted:
        """Return our graph, in which the inputs at these positions are weights. Each is named x and its position."""
        if weights not in self._converted:
            self._converted[weights] = self._convert(set(weights))
        return self._converted[weights]

    def call_in_pytorch(self, values: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
        known = dict(zip([*self._inputs, *self._size_nodes], [*values, *sizes], strict=True))
        for node in self._nodes:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda it: known.get(it, traced(it)))
            known[node] = as_aten(node.target)(*args, **kwargs)
        return [known[node] for node in self._outputs]

    def as_module(self, dims: Sequence[Any]) -> Any:
        """Return the part as a graph of its own. It takes these symbolic dims, the inputs, and a binding's sizes."""
        graph, given = torch.fx.Graph(), [*self._inputs, *self._size_nodes]
        placeholders = [graph.placeholder(f"x{at}") for at in range(len(dims) + len(given))]
        for placeholder, value in zip(placeholders, [*dims, *map(traced, given)], strict=True):
            placeholder.meta["val"] = value
        copies = dict(zip(given, placeholders[len(dims) :], strict=True))
        for node in self._nodes:
            copies[node] = graph.node_copy(node, lambda it: copies.get(it, traced(it)))
        graph.output([copies[node] for node in self._outputs])
        return torch.fx.GraphModule({}, graph)

    def _convert(self, weights: Container[int]) -> _Converted:
        reader, results = Reader(self._sizes), {}
        g = reader.builder
        for at, (node, layout) in enumerate(zip(self._inputs, self._layouts, strict=True)):
            reader.values[node] = layout.read(reader, f"x{at}", self._sizes.type_of(traced(node)), at in weights)
        for node in self._nodes:
            reader.convert(node)
        for at, node in enumerate(self._outputs):
            found = find_layout(self._sizes, traced(node))
            assert found, "other ops are PyTorch's"
            results[f"y{at}"] = g.transpose(reader.values[node], found.order)
        shown = {dim for node in g.finish({}).inputs.values() for dim in node.shape}
        hidden = [at for at, dim in enumerate(self.dims) if dim not in shown]
        for at in hidden:
            g.input(self.dims[at].name, DType.U8, [0, self.dims[at].name])
        graph, corrected_ops = reader.finish(results), [*g.corrected_ops, *(check.op for check in g.checks)]
        keyed = g.finish(g.with_plain_forms(results)) if g.corrected_ops else graph
        return _Converted(graph, key_of_graph(keyed, with_output_names=False), corrected_ops, hidden)


class Part:
    """A run of our ops. Its plan's inputs are its own that are no weights, and then its hidden dims."""

    label = "torch.compile"
    dim_names: Mapping[str, str] = {}
    gpu: Any = None  # This is PyTorch's device, unless the part runs on the CPU.
    # A part on a GPU that has products or attention can give the `Splitter` that leaves those to PyTorch.
    split_around_products: Callable[[], Any] | None = None

    def __init__(self, spec: PartSpec, trace: Callable[[], TracedPart]) -> None:
        """`trace` is called only when the part's nodes are needed."""
        self.spec, self._trace = spec, trace
        self.layouts = [Layout(tuple(it["order"]), tuple(it["repeated"]), dict(it["widths"])) for it in spec["inputs"]]
        self.binding = lru_cache(_MAX_BINDINGS)(self._bind)

    @classmethod
    def of(cls, nodes: TracedPart, weights: Container[FxNode]) -> Self:
        return cls(nodes.describe(weights), lambda: nodes)

    @cached_property
    def traced(self) -> TracedPart:
        return self._trace()

    def source(self, weights: Sequence[int]) -> Source:
        """Return the part as a model whose weights are the inputs at these positions."""
        return _PartSource(self, tuple(weights))

    def takes(self, values: Sequence[Any], dims: tuple[int, ...]) -> bool:
        """Return whether kernels can run it on these inputs, with these values of its dims."""
        return self.binding(dims).fits and are_plain(values)

    def call_in_pytorch(self, values: Sequence[Any], dims: tuple[int, ...]) -> list[Any]:
        """Run its FX nodes in PyTorch instead."""
        return self.traced.call_in_pytorch(values, self.binding(dims).sizes)

    def _bind(self, dims: tuple[int, ...]) -> Binding:
        values = evaluate(self.spec["formulas"], list(map(abs, dims)))  # A negative argument is a dim's negation.
        rows, ranks = self.spec["rows"], [rank for _, rank in self.spec["outputs"]]
        wanted = (values[row] for row in rows)
        sizes = list(islice(wanted, len(rows) - 2 * sum(ranks)))
        layouts = [(tuple(islice(wanted, rank)), tuple(islice(wanted, rank))) for rank in ranks]
        return Binding(max(map(abs, values), default=0) <= MAX_COUNT, sizes, layouts)


class _PartSource(Source):
    """A part as `load` takes it. The weights come later, since one graph may serve several modules."""

    is_inside_pytorch = True

    def __init__(self, part: Part, weights: tuple[int, ...]) -> None:
        self.label, self.dim_names, self._part, self._weights = part.label, part.dim_names, part, weights

    @cached_property
    def graph_key(self) -> str:
        """The digest of our own graph, in which nothing is named by PyTorch."""
        spec = self._part.spec
        return spec["key"] if list(self._weights) == spec["weights"] else self._part.traced.convert(self._weights).key

    def corrected_ops(self) -> list[str]:
        return self._part.spec["corrected_ops"]

    def read(self, name: str) -> Array:
        raise KeyError(name)

    def graph(self, read_weight: ReadWeight) -> Graph:
        return self._part.traced.convert(self._weights).graph
