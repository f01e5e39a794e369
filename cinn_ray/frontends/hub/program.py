"""Converting the exported program of a model of transformers, under the names of its inputs and dims."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind

from cinn_ray.errors import ModelError
from cinn_ray.frontends.hub.converters import CONVERTERS
from cinn_ray.frontends.hub.inputs import EXPORT_IT, Interface
from cinn_ray.frontends.torch.graph_importer import GraphImporter
from cinn_ray.frontends.torch.reader import op_name
from cinn_ray.frontends.torch.sizes import Sizes, expression, traced
from cinn_ray.graph.node import Node, Partition
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim


class ProgramReader(GraphImporter):
    """A builder of a model's graph. `constants` has a weight's name or a value for each argument after the inputs."""

    def __init__(
        self,
        program: Any,
        interface: Interface,
        constants: Sequence[Any],
        output_names: Sequence[str],
        allows_fallback: bool,
    ) -> None:
        self.interface = interface
        specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
        lifted = {node: spec.target for node, spec in specs if spec.kind is not InputKind.USER_INPUT}
        arguments = [node for node in program.graph.find_nodes(op="placeholder") if node not in lifted]
        self._inputs = dict(zip(interface.inputs, arguments, strict=False))
        self._constants = dict(zip(arguments[len(self._inputs) :], constants, strict=True))
        self._constants |= {node: program.constants[name] for node, name in lifted.items()}
        sizes = self._name_dims()
        self._assumed = [*self._take_assertions(program.graph, sizes), *self._guards()]
        super().__init__(program, output_names, sizes, allows_fallback, CONVERTERS)

    def takes_its_ranges(self) -> bool:
        """Return whether all that tracing assumed holds at each end of the ranges of an image's sides."""
        sizes = {dims.symbol(name): size for name, size in self.interface.examples.items()}
        sides = [dims.symbol("height"), dims.symbol("width")]
        flags = [_flag(condition, self._sizes) for condition in self._assumed]
        ends = zip(*(self.interface.ranges[side.name] for side in sides), strict=True)
        return all(
            dims.substitute(flag, sizes | dict(zip(sides, end, strict=True))) == 1 for flag, end in product(flags, ends)
        )

    def _name_dims(self) -> Sizes:
        sizes = Sizes()
        for name, node in self._inputs.items():
            for dim, size in zip(self.interface.inputs[name].shape, traced(node).shape, strict=True):
                if dim == "total":
                    sizes.meanings[size.node._expr] = dims.symbol("past") + dims.symbol("sequence")
                elif isinstance(dim, str):
                    symbol = dims.symbol(dim)
                    is_free = isinstance(size, torch.SymInt) and expression(size).is_Symbol
                    if not is_free or sizes.meanings.get(expression(size), symbol) != symbol:
                        raise ModelError(f"its code works for only one size of {dim} at a time. {EXPORT_IT}")
                    # Tracing may have replaced the axis's own symbol with an equal one, and guards use both.
                    sizes.meanings[expression(size)] = sizes.meanings[size.node._expr] = symbol
        return sizes

    def _take_assertions(self, graph: Any, sizes: Sizes) -> list[Any]:
        """Remove and return the program's assertions on the dims, which the plan checks in its place."""
        taken = []
        for node in list(graph.nodes):
            if op_name(node) == "aten._assert_scalar":
                value = traced(node.args[0]) if isinstance(node.args[0], torch.fx.Node) else node.args[0]
                condition = value.node.expr if isinstance(value, torch.SymBool) else sympy.sympify(value)
                if condition.free_symbols <= sizes.meanings.keys():
                    taken.append(condition)
                    graph.erase_node(node)
        graph.eliminate_dead_code()
        return taken

    def _guards(self) -> Iterator[Any]:
        """Yield the conditions on the dims that decided a branch while the model was traced."""
        environment = traced(next(iter(self._inputs.values()))).fake_mode.shape_env
        for guard in environment.guards:
            # PyTorch asks whether sizes differ only to choose strides, which mean nothing to a plan.
            if not (isinstance(guard.expr, sympy.Ne) and _is_in_pytorch(guard.sloc.framework_loc)):
                yield environment.replace(guard.expr)

    def _add_sources(self) -> None:
        g, values = self._reader.builder, self._reader.values
        for name, node in self._inputs.items():
            g.constraints.origin = f"input {name!r}"
            values[node] = g.input(name, *self.interface.inputs[name])
            if "total" in self.interface.inputs[name].shape:
                g.constraints.unify(dims.symbol("total"), dims.symbol("past") + dims.symbol("sequence"))
                values[node] = g.reshape(values[node], g.shape(values[node]))
        literals: dict[tuple[Any, ...], Node] = {}  # Each layer may have its own copy of a table.
        for node, constant in self._constants.items():
            if not node.users:
                continue
            kind = self._sizes.type_of(traced(node))
            if isinstance(constant, str):
                values[node] = g.weight(constant, *kind)
                continue
            array = constant.detach().contiguous().numpy()
            if (identity := (kind, array.tobytes())) not in literals:
                literals[identity] = g.literal(array)
            values[node] = literals[identity]

    def _add_assumptions(self) -> list[Partition]:
        constraints = self._reader.builder.constraints
        constraints.origin = "The model"
        for condition in self._assumed:
            if relation := _relation(condition, self._sizes):
                constraints.require(*relation)
            else:
                named = condition.xreplace(self._sizes.meanings)
                constraints.require("equal", _flag(condition, self._sizes), 1, f"it was traced for {named}")
        return []


def _is_in_pytorch(frame: Any) -> bool:
    return Path(getattr(frame, "filename", "")).is_relative_to(Path(torch.__file__).parent)


def _relation(condition: Any, sizes: Sizes) -> tuple[str, Dim, Dim] | None:
    """Return a comparison as a plan states it, or None for any other condition."""
    if not condition.is_Relational:
        return None
    if condition.rel_op in ("==", "!="):
        kind = "equal" if condition.rel_op == "==" else "differ"
        return kind, sizes.translate(condition.lhs), sizes.translate(condition.rhs)
    smaller, larger = sizes.translate(condition.lts), sizes.translate(condition.gts)
    is_strict = condition.rel_op in ("<", ">")
    return "at_most", smaller + 1 if is_strict else smaller, larger


def _flag(condition: Any, sizes: Sizes) -> Dim:
    """Return a dim that is 1 where the condition holds, and else 0."""
    if relation := _relation(condition, sizes):
        kind, left, right = relation
        above, below = dims.is_negative_flag(right - left), dims.is_negative_flag(left - right)
        return {"at_most": 1 - above, "equal": 1 - above - below, "differ": above + below}[kind]
    if isinstance(condition, sympy.And | sympy.Or):
        flags = [_flag(each, sizes) for each in condition.args]
        return dims.product(flags) if isinstance(condition, sympy.And) else dims.minimum(dims.total(flags), 1)
    return 1 - _flag(condition.args[0], sizes) if isinstance(condition, sympy.Not) else int(bool(condition))
