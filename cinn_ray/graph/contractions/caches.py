"""The passes that decide what a session's cache holds. No caller sees it, so it may hold what attention reads."""

from collections.abc import Sequence
from dataclasses import replace

from cinn_ray.graph.contractions.editing import Editor, is_elementwise, needs_kernel, variables
from cinn_ray.graph.node import Node, stored_as
from cinn_ray.graph.ops import VIEWS


def apply_before_appending(roots: Sequence[Node]) -> dict[Node, Node]:
    """Scale and round only the new rows, where the model would do so to the whole cache for each token."""
    editor = Editor(roots)
    private: set[Node] = set()  # Each of these is all that is read of its cache.

    def to_rows(op: Node, append: Node) -> Node:
        past, rows = append.inputs
        operands = tuple(editor.add(replace(it, shape=rows.shape)) if it.op == "const" else rows for it in op.inputs)
        changed = editor.add(replace(op, inputs=operands, shape=rows.shape))
        return editor.add(replace(append, inputs=(replace(past, dtype=op.dtype), changed), dtype=op.dtype))

    def change(old: Node, node: Node) -> Node:
        operands = variables(old)
        if old.op == "append" and editor.is_private(old.inputs[0]):
            private.add(old)
        elif len(operands) == 1 and operands[0] in private and editor.is_private(operands[0]):
            if old.op in VIEWS:
                private.add(old)
            elif is_elementwise(old) and old.dtype.is_float and old.dtype.size <= operands[0].dtype.size:
                private.add(old)
                return editor.beneath_views(editor.copies[operands[0]], lambda append: to_rows(node, append))
        return node

    return editor.run(change)


def separate_new_rows(roots: Sequence[Node]) -> dict[Node, Node]:
    """Copy the new rows of an append if they have a place already, since their kernel must store them in the cache."""
    editor = Editor(roots)
    placed = set(map(stored_as, roots))

    def change(old: Node, node: Node) -> Node:
        if old.op != "append":
            return node
        (past, rows), home = node.inputs, stored_as(old.inputs[1])
        if home in placed or not needs_kernel(home):
            return replace(node, inputs=(past, Node("copy", (rows,), rows.dtype, rows.shape, name=rows.name)))
        placed.add(home)
        return node

    return editor.run(change)
