"""Matrix products in the form that a CPU's kernels take: one tall matrix where possible, and weights in panels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cinn_ray.dtypes import PANEL, DType
from cinn_ray.graph.node import Node, topological
from cinn_ray.symbolic import dims


def is_own_product(node: Node) -> bool:
    """Any other product stays a library call. An empty one is not worth a kernel."""
    return node.op == "matmul" and node.dtype is DType.F32 and all(0 not in each.shape for each in node.inputs)


@dataclass(frozen=True)
class ConstantMatrix:
    source: Node
    depth: int
    width: int
    is_transposed: bool  # Whether the source holds it column by column.


@dataclass
class Arranged:
    copies: dict[Node, Node] = field(default_factory=dict)
    packed: dict[Node, ConstantMatrix] = field(default_factory=dict)  # The one behind each `packed` node.


def arrange_products(roots: Sequence[Node]) -> Arranged:
    """A copy of each node under the roots. Sources stay themselves."""
    order, result = topological(roots), Arranged()
    copies = result.copies
    # These share only sources with the copies, so that no step of a call can be made to compute one.
    constants: dict[Node, Node] = {}
    panels: dict[Node, Node] = {}
    for node in order:
        is_fixed = node.op != "input" and all(map(dims.is_static, (*node.shape, *node.dims)))
        if is_fixed and all(operand in constants for operand in node.inputs):
            is_source = node.op in ("weight", "literal")
            constants[node] = node if is_source else replace(node, inputs=tuple(constants[it] for it in node.inputs))
        inputs = tuple(copies[operand] for operand in node.inputs)
        if node.op == "reshape":
            copies[node] = _reshape(inputs[0], node.shape)
        elif is_own_product(node) and (matrix := _shared_matrix(node)):
            depth, width = node.inputs[1].shape[-2:]
            height = dims.product(node.shape[:-1])
            if is_packed := matrix in constants and node not in constants:
                if matrix not in panels:
                    panels[matrix] = Node(
                        "packed", (), node.dtype, (-(-width // PANEL), depth, PANEL), name=matrix.name
                    )
                    result.packed[panels[matrix]] = _constant_matrix(constants[matrix], depth, width)
                right = panels[matrix]
            else:
                right = _reshape(copies[matrix], (depth, width))
            operands = _reshape(inputs[0], (height, depth)), right
            tall = replace(node, inputs=operands, shape=(height, width), attrs=(PANEL,) * is_packed)
            copies[node] = _reshape(tall, node.shape)
        else:
            copies[node] = node if inputs == node.inputs else replace(node, inputs=inputs)
    _look_up_in_panels(order, constants, panels, result)
    return result


def _constant_matrix(node: Node, depth: int, width: int) -> ConstantMatrix:
    inner = node.inputs[0] if node.op == "reshape" else node
    is_transposed = inner.op == "transpose" and inner.attrs == (1, 0) and inner.shape == (depth, width)
    return ConstantMatrix(inner.inputs[0] if is_transposed else inner, depth, width, is_transposed)


def _look_up_in_panels(
    order: list[Node], constants: dict[Node, Node], panels: dict[Node, Node], into: Arranged
) -> None:
    """A table that is also a product's weight, as tied embeddings are, is read from the panels and so is held once."""
    tables = {
        matrix.inputs[0]: packed
        for matrix, packed in panels.items()
        if matrix.op == "transpose" and matrix.rank == 2 and matrix.inputs[0].op == "weight"
    }
    lookups = {into.copies[it] for it in order if it.op == "gather" and it.inputs[0] in tables and it not in constants}
    if not lookups:
        return
    changed: dict[Node, Node] = {}
    for node in topological(into.copies.values()):
        inputs = tuple(changed[operand] for operand in node.inputs)
        if node in lookups:
            table, packed = inputs[0], tables[inputs[0]]
            count, depth, _ = packed.shape
            rows = Node("transpose", (packed,), table.dtype, (count, PANEL, depth), (0, 2, 1))
            padded = _reshape(rows, (count * PANEL, depth))
            inputs = Node("slice", (padded,), table.dtype, table.shape, (1, 1), (0, 0)), inputs[1]
        changed[node] = node if inputs == node.inputs else replace(node, inputs=inputs)
    into.copies = {node: changed[copy] for node, copy in into.copies.items()}


def _shared_matrix(product: Node) -> Node | None:
    """The right operand, if it is one matrix for the whole batch."""
    left, right = product.inputs
    sides = right.shape[-2:]
    if (
        right.op == "broadcast"
        and right.inputs[0].shape[-2:] == sides
        and right.attrs[-2:] == (right.rank - 2, right.rank - 1)
    ):
        right = right.inputs[0]
    is_one = all(size == 1 for size in right.shape[:-2])
    return right if is_one and dims.product(left.shape[:-1]) == dims.product(product.shape[:-1]) else None


def _reshape(node: Node, shape: dims.Shape) -> Node:
    source = node.inputs[0] if node.op == "reshape" else node
    return source if source.shape == shape else Node("reshape", (source,), node.dtype, shape, name=node.name)
