"""Reading a saved program, with the names, ranges and guards that its JSON holds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from cinn_ray.errors import ModelError, UnsupportedError
from cinn_ray.frontends.torch.deserializing import ASSUMED_MINIMUM, load_decomposed
from cinn_ray.frontends.torch.devices import leaving_gpus_alone
from cinn_ray.frontends.torch.graph_importer import GraphImporter
from cinn_ray.frontends.torch.guards import Guard, Term, encode_guards
from cinn_ray.frontends.torch.signature import Signature, as_formula
from cinn_ray.frontends.torch.sizes import Sizes, expression, traced
from cinn_ray.graph.node import Graph, Partition
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

_UNBOUNDED_SPAN = 8  # A dim with a stated minimum and no maximum is tuned up to this many times the minimum.


@leaving_gpus_alone()
def import_program(
    program: Mapping[str, Any], payloads: Mapping[str, Any], label: str, allows_fallback: bool
) -> tuple[Graph, dict[str, tuple[int, int]]]:
    """Return a program's graph, and the ranges that it declares for its dims.

    `program` is its JSON, and `payloads` has the archive's entry for each weight.
    """
    try:
        importer = _ArchiveImporter(program, payloads, allows_fallback)
        return importer.run(), importer.ranges
    except ModelError as error:
        raise ModelError(f"Cannot compile {label}: {error}.") from error
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError, SyntaxError) as error:
        raise ModelError(
            f"Cannot compile {label}: cinn-ray cannot follow its program ({error!r}). If torch.export.load "
            "reads the file, this is a bug in cinn-ray, and otherwise you must export the model again."
        ) from error


class _ArchiveImporter(GraphImporter):
    """The importer of a saved program, whose JSON has its names and its assumptions."""

    def __init__(self, program: Mapping[str, Any], payloads: Mapping[str, Any], allows_fallback: bool) -> None:
        self._program = program
        try:
            self._signature = Signature(program)
            decomposed = load_decomposed(program, payloads, len(self._signature.input_names))
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise ModelError(f"its program is damaged ({error!r}). Export the model again") from error
        graph, specs = decomposed.graph, decomposed.graph_signature
        self._specs = dict(zip(graph.find_nodes(op="placeholder"), specs.input_specs, strict=True))
        arguments = [node for node, spec in self._specs.items() if spec.kind is InputKind.USER_INPUT]
        self._arguments = dict(zip(arguments, self._signature.input_names, strict=True))
        self._sizes = Sizes()
        self.ranges: dict[str, tuple[int, int]] = {}
        self._limits: list[tuple[Dim, Dim]] = []
        self._name_dims()
        output_names = self._signature.output_names(len(specs.output_specs))
        super().__init__(decomposed, output_names, self._sizes, allows_fallback)

    def _name_dims(self) -> None:
        """Name each dim after the first axis that tells it, since the file does not keep the user's names."""
        axes = [
            (f"{name}.{axis}", size)
            for node, name in self._arguments.items()
            if isinstance(traced(node), torch.Tensor)
            for axis, size in enumerate(traced(node).shape)
            if isinstance(size, torch.SymInt)
        ]
        for name, size in sorted(axes, key=lambda each: not expression(each[1]).is_Symbol):
            unknown = expression(size).free_symbols - self._sizes.meanings.keys()
            if len(unknown) == 1:  # A derived dim is factor * symbol + offset.
                (symbol,) = unknown
                offset, term = expression(size).as_coeff_Add()
                factor, root = term.as_coeff_Mul()
                if root == symbol:
                    self._sizes.meanings[symbol] = dims.floor_divide(dims.symbol(name) - offset, factor)
                    self._declare_range(name, symbol, int(factor), int(offset))

    def _declare_range(self, name: str, symbol: Any, factor: int, offset: int) -> None:
        """Record the exported limits of the dim that is factor * symbol + offset."""
        if not (declared := self._program["range_constraints"].get(str(symbol))):
            return
        minimum, maximum = declared["min_val"] or 0, declared["max_val"]
        low, dim = factor * max(minimum, 1) + offset, dims.symbol(name)
        if minimum > ASSUMED_MINIMUM:
            self._limits.append((low, dim))
            self.ranges[name] = low, low * _UNBOUNDED_SPAN
        if maximum is not None:
            self._limits.append((dim, factor * maximum + offset))
            self.ranges[name] = low, factor * maximum + offset

    def _add_sources(self) -> None:
        reader = self._reader
        for node, spec in self._specs.items():
            name = self._arguments.get(node, spec.target)
            if traced(node) is None or isinstance(traced(node), int | float | str):
                continue  # The program is specialised to it.
            try:
                kind = self._sizes.type_of(traced(node))
            except UnsupportedError as error:
                raise ModelError(f"it takes {name!r}, and {error}") from error
            is_input = spec.kind is InputKind.USER_INPUT
            reader.values[node] = reader.add_input(name, kind) if is_input else reader.builder.weight(name, *kind)

    def _add_assumptions(self) -> list[Partition]:
        constraints, values = self._reader.builder.constraints, self._reader.values
        constraints.origin = "The model"
        for low, high in self._limits:
            constraints.require("at_most", low, high, "as it was exported")
        shapes = {name: values[node].shape for node, name in self._arguments.items() if node in values}
        others = list(self._ranges_of_ints())
        for text in self._program.get("guards_code", ()):
            for guard in self._signature.guards(text):
                if (formula := as_formula(guard, shapes)) is None:
                    others.append(guard)
                else:
                    constraints.require("equal", formula, 1, f"it was exported for {guard.text}")
        return [self._guard_partition(others)] if others else []

    def _ranges_of_ints(self) -> Iterator[Guard]:
        """Yield a guard for each declared limit of an int argument."""
        for node, name in self._arguments.items():
            if isinstance(traced(node), torch.SymInt):
                declared = self._program["range_constraints"].get(str(expression(traced(node))), {})
                if (minimum := declared.get("min_val") or 0) > ASSUMED_MINIMUM:
                    yield Guard(f"{name} >= {minimum}", f"value >= {minimum}", {"value": Term(name, None)})
                if (maximum := declared.get("max_val")) is not None:
                    yield Guard(f"{name} <= {maximum}", f"value <= {maximum}", {"value": Term(name, None)})

    def _guard_partition(self, guards: Sequence[Guard]) -> Partition:
        """Return a partition that only checks these guards on each call."""
        if not self._allows_fallback:
            raise ModelError(
                f"it was exported for {guards[0].text}, which only the fallback can check. Allow that, or export the "
                "model with those sizes and numbers fixed"
            )
        read = {term.input for guard in guards for term in guard.terms.values()}
        inputs = {name: self._reader.values[node] for node, name in self._arguments.items() if name in read}
        self._reader.builder.constraints.begin_partition()
        return Partition("Python", encode_guards(guards), {"guard": len(guards)}, inputs, {})
