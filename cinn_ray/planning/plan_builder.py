"""Turning one graph into groups, buffers and the steps that a call runs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cinn_ray.formats.formulas import rows_over
from cinn_ray.formats.plan import (
    BoundaryTensor,
    BufferKind,
    BufferSpec,
    InputSpec,
    KernelCall,
    KernelStep,
    PartitionSpec,
    Plan,
    SessionSpec,
    buffers_of,
)
from cinn_ray.fusion.grouping import Border, Group, find_groups
from cinn_ray.fusion.info import Described
from cinn_ray.fusion.leaves import Leaf, Splitter
from cinn_ray.graph.contractions.editing import needs_kernel
from cinn_ray.graph.contractions.pipeline import arrange_contractions
from cinn_ray.graph.decoding import SessionGraph
from cinn_ray.graph.node import Check, Graph, Node, Partition, stored_as, topological
from cinn_ray.graph.ops import GATHERS, OPS, Kind
from cinn_ray.planning.arena import assign_arena_slots
from cinn_ray.planning.context import find_context_steps
from cinn_ray.planning.partitions import cut_subplans
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import FormulaTable


@dataclass(frozen=True)
class PlannedGroup:
    """One step's group: its generic form, the leaves of its broadcast tree, and why it ends where it does."""

    unsplit: Described
    leaves: list[Leaf]  # There are none for a group that runs once, at load, and so is not worth tuning.
    borders: tuple[Border, ...]

    @property
    def forms(self) -> list[Described]:
        """The unsplit form, and then that of each leaf."""
        return [self.unsplit, *(leaf.described for leaf in self.leaves)]


class PlanBuilder:
    """Collects the buffers, formulas and steps of one graph's plan."""

    def __init__(self, graph: Graph, precision: str) -> None:
        self.groups: list[PlannedGroup] = []
        self.library_ops: Counter[str] = Counter()
        self._graph, self._precision, self._splitter = graph, precision, Splitter()
        self._formulas = FormulaTable(graph.constraints.symbols)
        self._buffers: list[BufferSpec] = []
        self._buffer_numbers: dict[Node, int] = {}
        self._preparation: list[KernelStep] = []
        self._steps: list[KernelStep] = []

    def run(self) -> Plan:
        """Plan a graph that has no partitions."""
        outputs, _ = self._add_graph()
        return self._plan(outputs)

    def run_for_session(self, session: SessionGraph) -> Plan:
        """Plan a graph with appends. Its caches, and what its context gives, follow its outputs."""
        outputs, caches = self._add_graph(session.unread)
        decoder, symbols, inputs = session.decoder, self._graph.constraints.symbols, self._graph.inputs
        tokens = inputs[decoder.tokens].shape
        changing = session.growing | dims.free_symbols(tokens[1])
        context = [
            name
            for name, node in inputs.items()
            if node.rank > 1 and name not in session.sizes and changing.isdisjoint(node.shape) and node.shape != tokens
        ]
        fixed = {dim for name in context for dim in inputs[name].shape}
        changing_rows = rows_over(self._formulas.rows, [at for at, dim in enumerate(symbols) if dim not in fixed])
        context_steps, kept = self._run_first(find_context_steps(self._steps, self._buffers, context, changing_rows))
        plan = self._plan([*outputs, *caches, *kept])
        plan["session"] = SessionSpec(
            tokens=decoder.tokens,
            mask=decoder.mask,
            positions=decoder.positions,
            sizes=session.sizes,
            growing=[at for at, dim in enumerate(symbols) if dim in session.growing],
            results=len(outputs),
            caches=len(caches),
            context=context if context_steps else [],
            context_steps=context_steps,
        )
        return plan

    def _add_graph(self, unread: Sequence[Node] = ()) -> tuple[list[int], list[int]]:
        """Add the steps of all outputs and checks, and return the buffers of the outputs and of the caches."""
        results = self._results()
        roots = [*results.values(), *(check.failed for check in self._graph.checks), *unread]
        copies = self._arrange(roots)
        outputs = [self._declare(stored_as(copies[node]), "output", name, node.shape) for name, node in results.items()]
        caches = [self._declare_cache(node) for node in topological(copies.values()) if node.op == "append"]
        self._add_steps([copies[node] for node in dict.fromkeys(roots)])
        for check in self._graph.checks:
            self._add_check(check, copies[check.failed])
        return outputs, caches

    def _declare_cache(self, append: Node) -> int:
        """Add the buffer of a present, and the past and the new rows as its two parts."""
        past, rows = append.inputs
        cache = self._declare(append, "output", past.name, append.shape)
        first, second = (self._buffers[self._declare(stored_as(it), "alias", "", it.shape)] for it in (past, rows))
        first["within"], second["within"] = (cache, self._formulas.row(0)), (cache, first["bytes"])
        return cache

    def _run_first(self, positions: Sequence[int]) -> tuple[int, list[int]]:
        """Move some steps to the front. Return their count, and the buffers in which they leave their results."""
        early = [self._steps[position] for position in positions]
        late = [self._steps[position] for position in sorted(set(range(len(self._steps))) - set(positions))]
        self._steps = early + late
        shared = set[int]().union(*map(buffers_of, early)) & set[int]().union(*map(buffers_of, late))
        kept = [number for number in sorted(shared) if self._buffers[number]["kind"] == "arena"]
        for number in kept:
            self._buffers[number].update({"kind": "output", "key": f"context.{number}"})
        return len(early), kept

    def run_partitioned(self) -> Plan:
        """Plan the subplan before each partition and the one after the last, as one list of steps."""
        graph, results, specs = self._graph, self._results(), []
        wanted = [*({name: node for name, node in it.inputs.items() if node} for it in graph.partitions), results]
        dim_counts = [*graph.constraints.partition_starts[1:], len(graph.constraints.symbols)]
        all_roots = [list(each.values()) for each in wanted]
        all_roots[-1] += (check.failed for check in graph.checks)
        subplans = cut_subplans(all_roots)
        for number, (subplan, names) in enumerate(zip(subplans, wanted, strict=True)):
            roots = [*subplan.roots, *subplan.saved.values()]
            copies = self._arrange(roots)
            stored = [stored_as(copies[node]) for node in roots]
            stored = [node for node in dict.fromkeys(stored) if OPS[node.op].kind is not Kind.SOURCE]
            for node in stored:
                self._declare(node, "passed", "", node.shape)
            self._add_steps(stored)
            self._buffer_numbers |= {
                placeholder: self._buffer_number(stored_as(copies[node])) for placeholder, node in subplan.saved.items()
            }
            boundary: dict[str, BoundaryTensor] = {
                name: (name, self._buffer_number(stored_as(copies[node])), self._formula_rows(node.shape))
                for name, node in zip(names, subplan.roots, strict=False)
            }
            if number < len(graph.partitions):
                specs.append(self._partition(graph.partitions[number], boundary, dim_counts[number]))
        for check, flag in zip(graph.checks, subplans[-1].roots[len(results) :], strict=True):
            self._add_check(check, copies[flag])
        plan = self._plan([])
        plan["pieces"], plan["results"] = specs, [boundary.get(name, (name, None, [])) for name in graph.output_names]
        return plan

    def _partition(self, partition: Partition, boundary: Mapping[str, BoundaryTensor], dim_count: int) -> PartitionSpec:
        """Declare a partition's outputs, and return its entry in the plan."""
        self.library_ops.update(partition.ops)
        outputs: list[BoundaryTensor] = [
            (name, self._declare(node, "passed", "", node.shape), self._formula_rows(partition.stated_shapes[name]))
            if node
            else (name, None, [])
            for name, node in partition.outputs.items()
        ]
        return PartitionSpec(
            library=partition.library,
            code=partition.code,
            ops=dict(partition.ops),
            inputs=[boundary.get(name, (name, None, [])) for name in partition.inputs],
            outputs=outputs,
            steps=len(self._steps),
            dims=dim_count,
        )

    def _arrange(self, roots: Sequence[Node]) -> Mapping[Node, Node]:
        """Return what to compute in place of each root, and declare the constant matrices which that reads."""
        copies, matrices = arrange_contractions(roots, self._precision, self._graph.adds_masks)
        sources = dict.fromkeys(stored_as(part.source) for matrix in matrices.values() for part in matrix.parts)
        self._add_steps([node for node in sources if OPS[node.op].kind is not Kind.SOURCE])
        for node, matrix in matrices.items():
            parts = [(self._buffer_number(stored_as(it.source)), it.columns, it.is_transposed) for it in matrix.parts]
            spec = self._buffers[self._declare(node, "matrix", "", node.shape)]
            spec["parts"] = parts
            if matrix.is_tf32:
                spec["rounding"] = "tf32"
        return copies

    def _add_steps(self, results: Sequence[Node]) -> None:
        """Add a step for each group that the results need, either to those of a call or to those run at load."""
        for group in find_groups(results):
            if group.outputs[0].op == "append":
                continue
            is_prepared = self._runs_once(group)
            for node in group.outputs:
                if node not in self._buffer_numbers:
                    self._declare(node, "prepared" if is_prepared else "arena", "", node.shape)
            (self._preparation if is_prepared else self._steps).append(self._kernel_step(group, is_prepared))

    def _add_check(self, check: Check, flag: Node) -> None:
        """Add a step that fails where the flag is 1.

        Every target reports an index out of bounds, so the step takes the flag as an index into one element.
        """
        stored = Node("input", (), flag.dtype, (1,))
        self._buffer_numbers[stored] = self._buffer_number(stored_as(flag))
        (group,) = find_groups([Node("gather", (stored, stored), flag.dtype, (1,), (0,), name=check.op)])
        self._declare(group.outputs[0], "arena", "", (1,))
        self._steps.append(self._kernel_step(group, is_prepared=False))
        if check.message:
            self._steps[-1]["failure"] = check.message

    def _plan(self, outputs: list[int]) -> Plan:
        """Put the finished plan together. `outputs` are numbers of buffers."""
        assign_arena_slots(self._steps, self._buffers)
        row, constraints = self._formulas.row, self._graph.constraints
        return Plan(
            dims=[symbol.name for symbol in constraints.symbols],
            inputs=[
                InputSpec(
                    name=name, dtype=node.dtype, shape=[dim if dims.is_static(dim) else dim.name for dim in node.shape]
                )
                | constraints.describe_elements(name)
                for name, node in self._graph.inputs.items()
            ],
            outputs=outputs,
            requirements=[
                (each.relation, row(each.left), row(each.right), each.message) for each in constraints.requirements
            ],
            buffers=self._buffers,
            preparation=self._preparation,
            steps=self._steps,
            formulas=self._formulas.rows,
        )

    def _results(self) -> dict[str, Node]:
        """Return the outputs, each with memory of its own even if it repeats a source, a cache or another output."""
        results: dict[str, Node] = {}
        taken = set()
        for name, node in self._graph.outputs.items():
            home = stored_as(node)
            if home in taken or not needs_kernel(home):
                node = Node("copy", (node,), node.dtype, node.shape)
            taken.add(stored_as(node))
            results[name] = node
        return results

    def _runs_once(self, group: Group) -> bool:
        """Return whether a group reads only constants, so that it can run at load."""
        operands = [operand for node in group.nodes for operand in node.inputs if operand not in group.nodes]
        kinds = [self._buffers[self._buffer_number(operand)]["kind"] for operand in operands]
        return (
            set(kinds) <= {"weight", "literal", "prepared"}
            and all(dims.is_static(dim) for node in group.nodes for dim in (*node.shape, *node.dims))
            and not any(node in self._buffer_numbers for node in group.outputs)
        )

    def _declare(self, node: Node, kind: BufferKind, key: str, shape: dims.Shape) -> int:
        """Add a buffer for a node, and return its number."""
        size = self._formulas.row(dims.product([*shape, node.dtype.size]))
        self._buffer_numbers[node] = len(self._buffers)
        self._buffers.append(
            BufferSpec(kind=kind, key=key, dtype=node.dtype, shape=self._formula_rows(shape), bytes=size)
        )
        return self._buffer_numbers[node]

    def _buffer_number(self, node: Node) -> int:
        """Return the number of a node's buffer. That of a source is declared on its first use."""
        if node in self._buffer_numbers:
            return self._buffer_numbers[node]
        if node.op == "literal":
            return self._declare(node, "literal", self._graph.literals[node.name].tobytes().hex(), node.shape)
        assert node.op in ("input", "weight"), "a group runs after those that it reads"
        return self._declare(node, "input" if node.op == "input" else "weight", node.name, node.shape)

    def _formula_rows(self, sizes: dims.Shape) -> list[int]:
        """Return the row of the plan's formulas for each size."""
        return [self._formulas.row(dim) for dim in sizes]

    def _kernel_step(self, group: Group, is_prepared: bool) -> KernelStep:
        """Split a group into its leaves, and return the step that runs it."""
        unsplit, leaves = self._splitter.split(group)
        self.groups.append(PlannedGroup(unsplit, [] if is_prepared else leaves, group.borders))
        return KernelStep(
            kind="kernel",
            gathers=list(dict.fromkeys(node.name for node in group.nodes if node.op in (*GATHERS, "scatter"))),
            generic=self._kernel_call(Leaf((), unsplit)),
            leaves=[self._kernel_call(leaf) for leaf in self.groups[-1].leaves],
        )

    def _kernel_call(self, leaf: Leaf) -> KernelCall:
        """Return how a step calls a group or a leaf: its hash, conditions, dims, buffers and extents."""
        row, described = self._formulas.row, leaf.described
        body = described.info.body
        meanings = dict(zip(body.symbols, described.dims, strict=True))
        return KernelCall(
            fusion_hash=described.info.hash,
            conditions=[(row(left), row(right)) for left, right in leaf.conditions],
            dims=self._formula_rows(described.dims),
            buffers=[self._buffer_number(node) for node in (*described.inputs, *described.outputs)],
            extents=[
                (name, row(dims.substitute(extent, meanings)), dims.is_static(extent))
                for name, extent in zip(body.extent_names, body.extents, strict=True)
            ],
        )
