"""FusionInfo: the canonical record of a group, whose hash is the group's key.

The record holds all that a kernel depends on and nothing else: no names, no weight values, no order from the
model's file. Equal records are equal computations, and a record alone rebuilds its group.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from cinn_ray.dtypes import DType
from cinn_ray.formats.fusion_record import Entry, FusionRecord, SpelledDim, evaluate_dim
from cinn_ray.fusion.canonical_order import canonical_order
from cinn_ray.fusion.dim_names import DimNames
from cinn_ray.fusion.sums import find_sums
from cinn_ray.graph.node import Node, topological
from cinn_ray.graph.ops import OPAQUES, OPS, Kind
from cinn_ray.graph.rewrites import drop_unit_axes
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

PLUMBING = ("input", "const", "dim", "broadcast", "reshape")  # A summary leaves these out.


@dataclass(frozen=True)
class Body:
    """A group standing alone. A kernel's buffers are its inputs and then its outputs, and its dims are these.

    An input with attrs is a constant matrix, which a kernel reads in the layout that its manifest names.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    symbols: tuple[Dim, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        return topological(self.outputs)

    @cached_property
    def contractions(self) -> list[Node]:
        return [node for node in self.nodes if OPS[node.op].kind is Kind.CONTRACTION]

    @cached_property
    def opaque(self) -> Node | None:
        """The group's opaque op, of which it has at most one."""
        return next((node for node in self.nodes if node.op in OPAQUES), None)

    @property
    def extent_names(self) -> str:
        return "BMNK" if self.contractions else "SR"

    @cached_property
    def extents(self) -> tuple[Dim, ...]:
        """The batch, M, N and K of the first contraction, or else S and R of the largest reduction.

        With neither, S is the largest output. An opaque op's row gives its own S and R.
        """
        if self.contractions:
            dot = self.contractions[0]
            return dims.product(dot.shape[:-2]), *dot.shape[-2:], dot.inputs[0].shape[-1]
        if self.opaque:
            return OPAQUES[self.opaque.op].extents(self.opaque)
        reductions = [node for node in self.nodes if OPS[node.op].kind is Kind.REDUCTION]
        if not reductions:
            return max((dims.product(node.shape) for node in self.outputs), key=dims.typical), 1
        largest = max(reductions, key=lambda node: dims.typical(dims.product(node.inputs[0].shape)))
        return dims.product(largest.shape), dims.product(largest.inputs[0].shape[axis] for axis in largest.attrs)


@dataclass(frozen=True)
class FusionInfo:
    """A group's record as its canonical text, with what is derived from that."""

    text: str

    @cached_property
    def hash(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    @property
    def summary(self) -> str:
        """A line by which a person can tell this group from others."""
        ops = dict.fromkeys(node.op for node in self.body.nodes if node.op not in PLUMBING)
        output = self.body.outputs[0]
        return f"{' '.join(ops) or 'copy'} -> {output.dtype}[{', '.join(map(str, output.shape))}]"

    @cached_property
    def record(self) -> FusionRecord:
        return FusionRecord.parse(self.text)

    @cached_property
    def body(self) -> Body:
        """The group as graph nodes, rebuilt from the record alone."""
        record = self.record
        symbols = tuple(dims.symbol(f"d{position}") for position in range(record.dim_count))

        @cache  # Most nodes have the same few shapes.
        def sizes(spelled: tuple[SpelledDim, ...]) -> dims.Shape:
            return tuple(dims.canonical(evaluate_dim(dim, symbols)) for dim in spelled)

        nodes: list[Node] = []
        for position, entry in enumerate(record.entries):
            operands = tuple(nodes[operand] for operand in entry.operands)
            attrs = tuple(entry.attributes.get(OPS[entry.op].attr, ()))
            name = str(position) if entry.op == "input" else ""
            nodes.append(
                Node(entry.op, operands, DType(entry.dtype), sizes(entry.shape), attrs, sizes(entry.dims), name)
            )
        outputs = tuple(nodes[position] for position in record.outputs)
        return Body(tuple(nodes[: len(record.inputs)]), outputs, symbols)


@dataclass(frozen=True)
class Described:
    """A FusionInfo, and what each of its buffers and dims is in the graph that it was taken from."""

    info: FusionInfo
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    dims: tuple[Dim, ...]


def describe(
    nodes: Sequence[Node], outputs: Sequence[Node], replacements: Mapping[Dim, Dim] | None = None
) -> Described:
    """Return the record of the group made of `nodes`, which are in topological order, with some dims replaced."""
    touched = (each for node in nodes for each in (node, *node.inputs))
    if not replacements and (sums := find_sums(dim for node in touched for dim in (*node.shape, *node.dims))):
        merged = describe(nodes, outputs, {symbol: 0 for symbols in sums for symbol in symbols[1:]})
        meanings = {symbols[0]: dims.total(symbols) for symbols in sums}
        return replace(merged, dims=tuple(dims.substitute(dim, meanings) for dim in merged.dims))
    copies, outside = _isolate(nodes, outputs, replacements or {})
    normal = drop_unit_axes([copies[node] for node in outputs])
    results = {node: normal[copies[node]] for node in outputs}
    order, ordered_outputs, operands = canonical_order(results)
    inputs = [node for node in order if node.op == "input"]
    ops = [node for node in order if node.op != "input"]
    names = DimNames(inputs + ops)
    numbers = {node: position for position, node in enumerate(inputs + ops)}

    def entry(node: Node) -> Entry:
        return Entry(
            op=node.op,
            operands=tuple(numbers[operand] for operand in operands[node]),
            dtype=node.dtype.value,
            shape=tuple(map(names.spell, node.shape)),
            dims=tuple(map(names.spell, node.dims)),
            attributes={OPS[node.op].attr: node.attrs} if node.attrs else {},
        )

    record = FusionRecord(
        dim_count=len(names.meanings),
        inputs=tuple(map(entry, inputs)),
        ops=tuple(map(entry, ops)),
        outputs=tuple(numbers[results[node]] for node in ordered_outputs),
    )
    info = FusionInfo(record.encode())
    return Described(info, tuple(outside[node.name] for node in inputs), tuple(ordered_outputs), tuple(names.meanings))


def _isolate(
    nodes: Sequence[Node], outputs: Sequence[Node], replacements: Mapping[Dim, Dim]
) -> tuple[dict[Node, Node], dict[str, Node]]:
    """Return copies of the nodes that read placeholders, and the outside node behind each placeholder's name."""
    copies: dict[Node, Node] = {}
    outside: dict[str, Node] = {}

    def respell(shape: dims.Shape) -> dims.Shape:
        return tuple(dims.substitute(dim, replacements) for dim in shape)

    def copy(node: Node) -> Node:
        if node not in copies:
            name = str(len(outside))
            outside[name] = node
            packed = node.attrs if OPS[node.op].kind is Kind.SOURCE else ()
            copies[node] = Node("input", (), node.dtype, respell(node.shape), packed, name=name)
        return copies[node]

    for node in nodes:
        inputs = tuple(map(copy, node.inputs))
        # A copy only gives an output memory of its own, which every output of a kernel has.
        respelled = replace(node, inputs=inputs, shape=respell(node.shape), dims=respell(node.dims))
        copies[node] = inputs[0] if node.op == "copy" else respelled
    for node in outputs:
        copy(node)
    return copies, outside
