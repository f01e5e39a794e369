"""The ops between one product and the next, or the output, as nests over a block of the product's rows and columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cinn_ray.fusion.info import Body
from cinn_ray.graph.node import Node, topological
from cinn_ray.graph.ops import OPS, Kind
from cinn_ray.ir.expr import Expr
from cinn_ray.lowering.merging import merge_nests
from cinn_ray.lowering.nests import Program, build_nests
from cinn_ray.lowering.values import to_index
from cinn_ray.symbolic import dims

_ROWS, _COLUMNS = dims.symbol("rows"), dims.symbol("columns")


@dataclass(frozen=True)
class Spine:
    """The program's arguments are the product, then the sides, then the result."""

    program: Program
    sides: Sequence[tuple[Node, bool]]  # What else it reads, and whether that has columns.
    row: Expr
    column: Expr


def lower_spine(product: Node, end: Node, keep: str) -> Spine:
    """Fusion lets in only what keeps the order of the elements, so every value on the way is a matrix or a column."""
    start = Node("input", (), product.dtype, (_ROWS, _COLUMNS), name="product")
    flat, sides = {product: start}, dict[tuple[Node, bool], Node]()

    def operand(node: Node, shape: dims.Shape) -> Node:
        if node in flat:
            return flat[node]
        if node.op == "const":
            return replace(node, shape=shape)
        return sides.setdefault((node, len(shape) == 2), Node("input", (), node.dtype, shape, name=str(len(sides))))

    for node in topological([end]):
        if not (known := [flat[each] for each in node.inputs if each in flat]):
            continue
        if node.op == "reshape":
            flat[node] = known[0]
        elif node.op == "broadcast":
            flat[node] = Node("broadcast", (known[0],), node.dtype, start.shape, (0,))
        elif OPS[node.op].kind is Kind.REDUCTION:
            flat[node] = Node(node.op, (known[0],), node.dtype, (_ROWS,), (1,))
        else:
            shape = known[0].shape
            flat[node] = replace(node, inputs=tuple(operand(each, shape) for each in node.inputs), shape=shape)
    body = Body((start, *sides.values()), (flat[end],), start.shape)
    program = merge_nests(build_nests(body, keep))
    row, column = (next(it for it, extent in program.extents.items() if extent is to_index(dim)) for dim in start.shape)
    return Spine(program, list(sides), row, column)
