"""A decoder's graph in the form that a session runs, which keeps the key-value cache in place.

A cache is stored with its tokens outermost. The past, the new rows and the present are then all dense, and all lie in
one buffer, so no kernel needs to know of strides or of a capacity.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NamedTuple

from cinn_ray.dtypes import DType
from cinn_ray.errors import ModelError
from cinn_ray.formats.plan import CacheSize
from cinn_ray.formats.records import CALL_SEED
from cinn_ray.graph.node import Append, Graph, Node, postorder, topological
from cinn_ray.graph.rewrites import NodePool, with_dims
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.constraints import Constraints
from cinn_ray.symbolic.dims import Dim

_MIN_CACHE_RANK = 3  # An input with fewer axes that an output extends is a list of tokens, or a mask.


@dataclass(frozen=True)
class Decoder:
    """The part that each of a decoder's inputs plays. Any that is not named here is fed like an ordinary input."""

    caches: dict[Node, Append]  # The keys are the presents.
    tokens: str
    mask: str  # It covers the past and the new tokens, and is empty if the model has none.
    positions: list[str]


class SessionGraph(NamedTuple):
    """A decoder's graph without the inputs and outputs of its cache."""

    graph: Graph
    decoder: Decoder
    unread: list[Node]  # No output needs these appends, but later calls read what they store.
    sizes: dict[str, CacheSize]  # Each of these empty inputs brings one dim that the cache's inputs had.
    growing: set[Dim]  # These dims change from one token to the next.


def find_decoder(graph: Graph) -> Decoder | None:
    """Return the graph's pairs of past and present, and the inputs around them, or None if it is no decoder."""
    found = {node: graph.appends.get(node) or _as_append(node) for node in graph.outputs.values()}
    caches = {node: each for node, each in found.items() if each and _is_cache(each, graph)}
    names = {each.past.name for each in caches.values()}
    if not caches or len(names) < len(caches):
        return None
    resolve, first = graph.constraints.resolve, next(iter(caches.values()))
    new = first.rows.shape[first.axis]
    others = {name: node for name, node in graph.inputs.items() if name not in names and node.rank}
    positions = [
        name
        for name, node in others.items()
        if "pos" in name.lower() and node.dtype.is_integer and node.rank <= 2 and _can_be(node.shape[-1], new, graph)
    ]
    tokens = [
        name
        for name, node in others.items()
        if node.rank > 1 and resolve(node.shape[1]) == new and name not in positions and "mask" not in name.lower()
    ]
    if not tokens:
        return None
    fed = min(tokens, key=lambda name: "decoder" not in name)
    masks = (name for name in others if _is_whole_mask(name, fed, others, graph.constraints))
    return Decoder(caches, fed, next(masks, ""), positions)


def keep_cache_in_place(graph: Graph) -> SessionGraph:
    """Turn each pair of past and present into an `append`, or raise ModelError with the reason why that cannot be."""
    if not (decoder := find_decoder(graph)):
        raise ModelError("no output of it is an input with rows added along a dynamic axis, as a cache's present is")
    if graph.partitions:
        ops = sorted({op for partition in graph.partitions for op in partition.ops})
        raise ModelError(f"{', '.join(ops)} would run in the fallback, which cannot share the cache")
    if CALL_SEED in graph.inputs:
        raise ModelError("it draws random numbers")
    if scalars := list(filter(graph.constraints.describe_elements, graph.inputs)):
        raise ModelError(f"the value of its input {scalars[0]!r} decides a shape")
    constraints = deepcopy(graph.constraints)
    constraints.origin = "A session"
    sizes = _tie_dims(graph, decoder, constraints)
    outputs = {name: node for name, node in graph.outputs.items() if node not in decoder.caches}
    if not outputs:
        raise ModelError("it has no output but its cache")
    checks = list(dict.fromkeys([*graph.checks, *(each.check for each in decoder.caches.values() if each.check)]))
    roots = [*outputs.values(), *(check.failed for check in checks)]
    copies, appends = _rewrite(roots, decoder, constraints)
    unread = _unread_appends([copies[root] for root in roots], appends)
    pasts = {each.past.name for each in decoder.caches.values()}
    inputs = {name: node for name, node in graph.inputs.items() if name not in pasts}
    inputs |= {f"cache.{dim}": Node("input", (), DType.BOOL, (dim, 0), name=f"cache.{dim}") for dim in sizes}
    changed = replace(
        graph,
        inputs=inputs,
        outputs={name: copies[node] for name, node in outputs.items()},
        constraints=constraints,
        checks=list({copies[each.failed]: replace(each, failed=copies[each.failed]) for each in checks}.values()),
        appends={},
    )
    lengths = {dim for dim, size in sizes.items() if size == "length"}
    growing = _growing_dims(constraints, lengths, set(graph.inputs[decoder.tokens].shape))
    return SessionGraph(changed, decoder, unread, {f"cache.{dim}": size for dim, size in sizes.items()}, growing)


def _unread_appends(roots: Sequence[Node], appends: Sequence[Node]) -> list[Node]:
    """Return the appends that must run although no root needs them, since their past is read."""
    readers = Counter(operand for node in topological([*roots, *appends]) for operand in node.inputs)
    unread = [node for node in appends if not readers[node] and readers[node.inputs[0]] > 1]
    while True:  # An append's only readers may be the rows of another, which nothing needs.
        needed = set(topological([*roots, *unread]))
        missing = [node for node in appends if node not in needed and node.inputs[0] in needed]
        if not missing:
            return unread
        unread += missing


def _as_append(node: Node) -> Append | None:
    if node.op != "concat" or len(node.inputs) != 2:
        return None
    return Append(node.inputs[0], node.inputs[1], node.attrs[0])


def _is_cache(append: Append, graph: Graph) -> bool:
    past = append.past
    is_input = past.op == "input" and past.name in graph.inputs
    return is_input and past.rank >= _MIN_CACHE_RANK and not dims.is_static(past.shape[append.axis])


def _can_be(dim: Dim, wanted: Dim, graph: Graph) -> bool:
    """Return whether an input's dim is the wanted one, or broadcasts with it."""
    pair = {graph.constraints.resolve(dim), wanted}
    required = ({each.left, each.right} for each in graph.constraints.requirements if each.relation == "broadcast")
    return len(pair) == 1 or pair in required


def _is_whole_mask(name: str, tokens: str, inputs: Mapping[str, Node], constraints: Constraints) -> bool:
    """Return whether an input masks the past and the new tokens together, so that no other input has its length.

    The dims alone cannot tell, since a model that gathers from its mask demands nothing of them.
    """
    is_encoders = "encoder" in name or ("decoder" in tokens and "decoder" not in name)
    if "mask" not in name.lower() or is_encoders or inputs[name].rank != 2:
        return False
    length = constraints.resolve(inputs[name].shape[1])
    taken = {constraints.resolve(dim) for other, node in inputs.items() if other != name for dim in node.shape}
    return not dims.is_static(length) and length not in taken


def _growing_dims(constraints: Constraints, lengths: set[Dim], fixed: set[Dim]) -> set[Dim]:
    """Return the lengths of the cache, and the dims that must match something which depends on them."""
    matched = (each for each in constraints.requirements if each.relation in ("equal", "broadcast"))
    linked = (dims.free_symbols(each.left) | dims.free_symbols(each.right) for each in matched)
    return lengths.union(*(symbols - fixed for symbols in linked if symbols & lengths))


def _tie_dims(graph: Graph, decoder: Decoder, constraints: Constraints) -> dict[Dim, CacheSize]:
    """Unify the dims that a session always makes equal, and return what it gives for those of the cache's inputs."""
    batch, new = graph.inputs[decoder.tokens].shape[:2]
    pasts = {each.past.name: each.axis for each in decoder.caches.values()}
    fed = {dim for name, node in graph.inputs.items() if name not in pasts for dim in node.shape}
    length = next(graph.inputs[name].shape[axis] for name, axis in pasts.items())
    sizes: dict[Dim, CacheSize] = {}
    for name, own_axis in pasts.items():
        for axis, dim in enumerate(graph.inputs[name].shape):
            if axis == own_axis:
                constraints.unify(dim, length)
                sizes[dim] = "length"
            elif dim in fed or dims.is_static(dim):
                continue
            elif dims.is_static(size := constraints.resolve(dim)):
                sizes[dim] = size
            elif axis == 0 or size == constraints.resolve(batch):
                constraints.unify(dim, batch)
                sizes[dim] = "batch"
            else:
                raise ModelError(f"nothing but the cache's input {name!r} tells the size of {dim}")
    for each in decoder.caches.values():
        constraints.unify(each.rows.shape[each.axis], new)
    wanted = dict.fromkeys(decoder.positions, (batch, new)) | {decoder.mask: (batch, length + new)}
    for name in filter(None, wanted):
        for dim, size in zip(reversed(graph.inputs[name].shape), reversed(wanted[name]), strict=False):
            constraints.unify(dim, size)
    return sizes


def _rewrite(roots: Sequence[Node], decoder: Decoder, constraints: Constraints) -> tuple[dict[Node, Node], list[Node]]:
    """Return a copy of each node with its dims respelled, in which pasts and presents are views, and the appends."""
    pool, copies, appends = NodePool(), dict[Node, Node](), []
    axes = {each.past: each.axis for each in decoder.caches.values()}

    def moved(node: Node, source: int, target: int) -> Node:
        order = [axis for axis in range(node.rank) if axis != source]
        order.insert(target, source)
        shape = tuple(node.shape[axis] for axis in order)
        return pool.add(Node("transpose", (node,), node.dtype, shape, tuple(order), name=node.name))

    def stored(past: Node) -> Node:
        shape = list(constraints.resolve_shape(past.shape))
        return pool.add(replace(past, shape=(shape.pop(axes[past]), *shape)))

    def operands(node: Node) -> Sequence[Node]:
        return (decoder.caches[node].rows,) if node in decoder.caches else node.inputs

    for node in postorder([*roots, *decoder.caches], operands):
        if node in axes:
            copies[node] = moved(stored(node), 0, axes[node])
        elif cache := decoder.caches.get(node):
            past, rows = stored(cache.past), moved(copies[cache.rows], cache.axis, 0)
            shape = constraints.resolve(past.shape[0] + rows.shape[0]), *past.shape[1:]
            appends.append(pool.add(Node("append", (past, rows), node.dtype, shape, name=node.name)))
            present = moved(appends[-1], 0, cache.axis)
            copies[node] = pool.reshape(present, constraints.resolve_shape(node.shape))
        else:
            copies[node] = pool.add(with_dims(node, [copies[operand] for operand in node.inputs], constraints.resolve))
    return copies, appends
