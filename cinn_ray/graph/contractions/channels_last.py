"""The pass that keeps chains of convolutions and pools with their channels last.

Each of them ends by transposing its result back. That transposition sinks through the ops behind it, until it meets
its inverse at the next one, or an op that needs the model's own order.
"""

from collections.abc import Sequence
from dataclasses import replace

from cinn_ray.graph.contractions.editing import Editor, is_elementwise
from cinn_ray.graph.node import Node, topological
from cinn_ray.graph.op_spec import Ints
from cinn_ray.graph.ops import OPS, Kind
from cinn_ray.symbolic import dims


def sink_transpositions(roots: Sequence[Node]) -> dict[Node, Node]:
    """Move the transpositions that follow windows as far down as they go. Other graphs stay as they are."""
    editor = Editor(roots)
    sinker, after_window = _Sinker(editor), set[Node]()
    # A model's own transpositions to channels first sink too, as the one behind a norm over the channels does.
    before_window = set(topological([node for node in topological(roots) if node.op == "window" and node.rank > 4]))

    def change(old: Node, node: Node) -> Node:
        follows = not after_window.isdisjoint(old.inputs)
        puts_channels_first = old.op == "transpose" and old.attrs[:2] == (0, old.rank - 1)
        if puts_channels_first and (follows or (old.rank > 3 and old in before_window)):
            return sinker.start(node)
        if follows or old.op == "window":
            after_window.add(old)
        if old.op == "window":
            return _without_window(node, editor)
        return sinker.through(node)

    return editor.run(change)


def _without_window(window: Node, editor: Editor) -> Node:
    """Return a window of one element that skips nothing as the reshape that it is, and any other unchanged."""
    (source,) = window.inputs
    is_plain = window.shape == (*source.shape[:-1], *[1] * (source.rank - 2), source.shape[-1])
    return editor.reshape(source, window.shape) if is_plain and set(window.attrs) == {1} else window


class _Sinker:
    """Rewrites op(transpose(x)) as transpose(op(x)), for the transpositions that it is given or makes."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._sinking: dict[Node, tuple[Node, Ints]] = {}  # Each is the transposition of this source by these axes.

    def start(self, transpose: Node) -> Node:
        (source,) = transpose.inputs
        return self.through(transpose) if source in self._sinking else self._transposed(source, transpose.attrs)

    def through(self, node: Node) -> Node:
        """Return the same value, with any sinking transposition of its operands moved behind it."""
        operands = node.inputs[:1] if node.op == "gather" else node.inputs  # A gather's indices have other axes.
        sinking = [self._sinking[it] for it in operands if it in self._sinking]
        if not sinking:
            return node
        source, perm = sinking[0]
        if node.op == "transpose":
            return self._transposed(source, tuple(perm[axis] for axis in node.attrs))
        if node.op == "reshape":
            return self._reshape(node, source, perm)
        if OPS[node.op].kind is Kind.REDUCTION:
            return self._reduction(node, source, perm)
        if node.op == "broadcast" and node.rank == source.rank:
            moved = replace(node, inputs=(source,))
        elif is_elementwise(node) or node.op == "concat":
            attrs = (perm[node.attrs[0]],) if node.op == "concat" else node.attrs
            moved = replace(node, inputs=tuple(self._undone(it, perm) for it in node.inputs), attrs=attrs)
        elif node.op == "slice":
            moved = replace(
                node, inputs=(source,), attrs=_scattered(node.attrs, perm), dims=_scattered(node.dims, perm)
            )
        elif node.op == "gather" and node.rank == source.rank:
            moved = replace(node, inputs=(source, node.inputs[1]), attrs=(perm[node.attrs[0]],))
        else:
            return node
        return self._transposed(self._editor.add(replace(moved, shape=_scattered(node.shape, perm))), perm)

    def _transposed(self, source: Node, perm: Ints) -> Node:
        result = self._view(source, perm)
        if result is not source:
            self._sinking[result] = source, perm
        return result

    def _view(self, source: Node, perm: Ints) -> Node:
        """Return a transposition, or a reshape if it moves only axes of size 1."""
        shape, moved = tuple(source.shape[axis] for axis in perm), [axis for axis in perm if source.shape[axis] != 1]
        if moved == sorted(moved):
            return self._editor.reshape(source, shape)
        return self._editor.add(Node("transpose", (source,), source.dtype, shape, perm, name=source.name))

    def _undone(self, node: Node, perm: Ints) -> Node:
        """Return the tensor whose transposition by `perm` is this one."""
        inverse = _scattered(range(len(perm)), perm)
        if node in self._sinking:
            source, own = self._sinking[node]
            return self._view(source, tuple(own[axis] for axis in inverse))
        if node.op == "broadcast":  # What it repeats is put in order, so that an epilogue reads it as it lies.
            (small,) = node.inputs
            kept = [axis for axis, size in enumerate(small.shape) if size != 1]
            places = [perm[node.attrs[axis]] for axis in kept]
            squeezed = self._editor.reshape(small, tuple(small.shape[axis] for axis in kept))
            ordered = self._view(squeezed, tuple(sorted(range(len(kept)), key=places.__getitem__)))
            shape = _scattered(node.shape, perm)
            return self._editor.add(replace(node, inputs=(ordered,), shape=shape, attrs=tuple(sorted(places))))
        return self._view(node, inverse)

    def _reduction(self, node: Node, source: Node, perm: Ints) -> Node:
        """Reduce the source instead, and transpose the axes that are kept."""
        axes = sorted(perm[axis] for axis in node.attrs)
        kept = [axis for axis in range(source.rank) if axis not in axes]
        shape = tuple(source.shape[axis] for axis in kept)
        reduced = self._editor.add(replace(node, inputs=(source,), shape=shape, attrs=tuple(axes)))
        return self._transposed(reduced, tuple(kept.index(axis) for axis in perm if axis in kept))

    def _reshape(self, node: Node, source: Node, perm: Ints) -> Node:
        """Reshape the source instead, if each run of axes that the reshape joins or splits lies together there too."""
        order = [axis for axis in range(source.rank) if source.shape[axis] != 1]
        old = [order.index(axis) for axis in perm if axis in order]  # Where each of the operand's axes lies there.
        sizes = [source.shape[order[place]] for place in old]
        # A run ends where the old axes so far and the new ones so far have the same number of elements.
        ends = {dims.product(node.shape[:end]): end for end in range(1, node.rank + 1)}
        places, first = [-1] * node.rank, 0  # Each new axis goes where its run starts in the source.
        for last in range(len(old)):
            if (end := ends.get(dims.product(sizes[: last + 1]))) is not None:
                if old[first : last + 1] != list(range(old[first], old[first] + last + 1 - first)):
                    return node
                places = [old[first] if place < 0 and axis < end else place for axis, place in enumerate(places)]
                first = last + 1
        if first < len(old) or 0 in sizes:
            return node
        axes = sorted(range(node.rank), key=places.__getitem__)
        reshaped = self._editor.reshape(source, tuple(node.shape[axis] for axis in axes))
        return self._transposed(reshaped, _scattered(range(node.rank), tuple(axes)))


def _scattered(values: Sequence[dims.Dim], perm: Ints) -> dims.Shape:
    """Return the values in the order of the axes that a transposition by `perm` takes them from."""
    return tuple(values[perm.index(axis)] for axis in range(len(perm)))
