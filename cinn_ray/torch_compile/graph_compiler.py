"""Compiling one graph from Dynamo: from its stored trace, or by AOTAutograd and splitting, which is then stored."""

import json
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from functools import cache, partial
from typing import Any, TypeAlias

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TensorifyScalarRestartAnalysis

from cinn_ray.errors import DatabaseError, TrustError, UsageError
from cinn_ray.errors.quoting import warn
from cinn_ray.formats.precision import key_with_precision, parse_precision
from cinn_ray.formats.records import MODULE_PREFIX, shown_name
from cinn_ray.formats.trace import SplitGraph, Trace
from cinn_ray.formats.versions import SCHEMA_VERSION
from cinn_ray.frontends.torch.decompositions import compile_decompositions
from cinn_ray.frontends.torch.eager import may_have_tangents
from cinn_ray.frontends.torch.norm_gradients import rescale_rms_norms
from cinn_ray.frontends.torch.parameters import classify, find_weights
from cinn_ray.frontends.torch.parts import Part, TracedPart
from cinn_ray.frontends.torch.placement import Role
from cinn_ray.frontends.torch.splitting import RunPart, Splitter
from cinn_ray.frontends.torch.whole_attention import keep_attention_whole
from cinn_ray.storage.connection import Database
from cinn_ray.storage.traces import find_traces, save_trace
from cinn_ray.torch_compile import cuda_api
from cinn_ray.torch_compile.autograd_wrappers import WrapperSpy, rebuild_wrapper
from cinn_ray.torch_compile.floats import erase_floats, finding_constant_floats, float_symbol, guard_floats
from cinn_ray.torch_compile.gpu_running import GpuPartRunner
from cinn_ray.torch_compile.naming import compiled_name, dim_names
from cinn_ray.torch_compile.plain_data import NotStorable
from cinn_ray.torch_compile.running import PartLoader, PartRunner
from cinn_ray.torch_compile.shape_guards import Assumptions
from cinn_ray.torch_compile.stats import stats
from cinn_ray.torch_compile.stored_graphs import decode_split_graph, decode_traced_graph, encode_graph
from cinn_ray.torch_compile.trace_keys import key_of_trace, require_plain_tracing, storage_numbers
from cinn_ray.util.forking import delaying_fork

Boxed: TypeAlias = Callable[[list[Any]], Any]  # AOTAutograd passes a graph its arguments as one list.


class GraphCompiler:
    """The compiler of one graph. It lives on with the graph, for a backward pass that is needed only later."""

    def __init__(self, module: Any, inputs: Sequence[Any], options: Mapping[str, Any]) -> None:
        options = dict(options)
        self._module = self._eager = module
        self._name = MODULE_PREFIX + (options.pop("name", None) or compiled_name())
        self._precision = parse_precision(options.get("precision"))
        self._loader = PartLoader(options | {"precision": self._precision})
        self._db, self._may_store = options.get("db"), options.get("on_miss") != "error"
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        self._has_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        self._has_our_devices = all(each.is_cpu or cuda_api.is_usable_gpu(each.device) for each in tensors)
        context = torch._guards.TracingContext.try_get()
        self._environment = context and context.fake_mode and context.fake_mode.shape_env
        self._dim_names = dim_names(self._environment) if self._environment else {}
        self._kinds = list(map(classify, inputs))
        self._kept = list(range(len(inputs)))  # The inputs at other positions were floats, and are now constants.
        self._key = ""  # It is empty if the graph cannot be stored.
        self._trace = Trace(
            guards={"conditions": [], "ranges": []},
            floats=[],
            wrapper=None,
            weights=[],
            traced={},
            split={},
            part_keys=[],
        )
        self._is_unsaved = False

    def compile(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Return a function that runs the graph."""
        with self._unless_unstorable():
            if not self._environment:
                raise NotStorable("a graph that is not Dynamo's")
            require_plain_tracing(self._module)
            assumptions = Assumptions(self._environment)
            known = self._name, self._kinds, assumptions.describe()
            self._key = key_with_precision(key_of_trace(self._module, inputs, *known), self._precision)
        compiled = self._restore(assumptions) if self._key else None
        if not compiled:
            compiled, spy = self._run_aot_autograd(inputs)
            if self._key:
                with self._unless_unstorable():
                    self._complete_trace(inputs, assumptions, spy)
        kept = self._kept

        def run_graph(*arguments: Any) -> Any:
            # Dynamo leaves out the floats that we erased, unless something between us gave us a copy of its graph.
            given = arguments if len(arguments) == len(kept) else [arguments[at] for at in kept]
            if not may_have_tangents():
                return compiled(*given)
            stats.eager_calls += 1
            return self._eager.forward(*given)

        return run_graph

    def _restore(self, assumptions: Assumptions) -> Callable[..., Any] | None:
        """Return the function of a stored trace whose guards the inputs pass, if there is one."""
        traces = []
        # The first call raises the errors of a database or of its keys, where Dynamo does not wrap them.
        with suppress(DatabaseError, TrustError, UsageError), self._database() as database:
            traces = find_traces(database, self._key)
        if not (trace := next((each for each in traces if assumptions.allow(each["guards"])), None)):
            return None
        blank, self._trace = self._trace, trace
        backward = cache(partial(self._restore_graph, "backward"))
        try:
            compiled = rebuild_wrapper(
                trace["wrapper"],
                self._restore_graph("forward"),
                _boxed(lambda arguments: backward()(arguments)),
                partial(self._traced_graph, "backward"),
            )
        except NotStorable as fault:
            warn(f"The stored trace of {shown_name(self._name)} cannot be read, since it has {fault}.", stacklevel=1)
            self._trace = blank
            return None
        assumptions.install(trace["guards"])
        self._erase_floats(trace["floats"])
        stats.restored += 1
        return compiled

    def _restore_graph(self, direction: str) -> Boxed:
        if not (split := self._trace["split"].get(direction)):
            return self._split(direction, self._traced_graph(direction))

        @cache
        def split_again() -> list[Part]:
            parts: dict[Part, RunPart] = {}
            self._splitter(direction, self._traced_graph(direction)).rewrite(lambda it: parts.setdefault(it, _unused))
            if json.loads(json.dumps([part.spec for part in parts])) != split["parts"]:
                raise DatabaseError(
                    f"The stored trace of {shown_name(self._name)} is from another build. Use a new database."
                )
            return list(parts)

        def traced_part(at: int) -> TracedPart:
            return split_again()[at].traced

        parts = [Part(spec, partial(traced_part, at)) for at, spec in enumerate(split["parts"])]
        module = decode_split_graph(split["graph"], [self._runner(part, split["symbols"]) for part in parts])
        stats.compiled.update(split["compiled"])
        stats.left.update(split["left"])
        return self._runnable(module)

    def _traced_graph(self, direction: str) -> Any:
        return decode_traced_graph(self._trace["traced"][direction], self._environment)

    def _run_aot_autograd(self, inputs: Sequence[Any]) -> tuple[Callable[..., Any], WrapperSpy]:
        self._eager = torch.fx.GraphModule(self._module, deepcopy(self._module.graph))
        keep_attention_whole(self._module)
        rescale_rms_norms(self._module)
        rules, spy = compile_decompositions(self._has_our_devices, self._has_gradients), WrapperSpy()
        stats.traced += 1
        with finding_constant_floats() as names, spy.watching():
            while True:
                trace = aot_autograd(
                    fw_compiler=self._compile_forward,
                    bw_compiler=lambda module, _: self._split("backward", module),
                    decompositions=rules,
                )
                try:
                    return trace(self._module, [inputs[at] for at in self._kept]), spy
                except TensorifyScalarRestartAnalysis:
                    self._trace["floats"] += self._erase_floats(names)

    def _erase_floats(self, names: Container[str]) -> list[str]:
        """Turn these floats into constants, and return the names of those that were inputs."""
        before = list(map(float_symbol, self._module.graph.find_nodes(op="placeholder")))
        if values := guard_floats(self._module, names):
            for module in {self._module, self._eager}:
                erase_floats(module, values)
            self._kept = [each for at, each in enumerate(self._kept) if at not in values]
        return [before[at] for at in values]

    def _compile_forward(self, module: Any, _: Sequence[Any]) -> Boxed:
        weights = set() if self._has_gradients else find_weights(module, [self._kinds[at] for at in self._kept])
        placeholders = module.graph.find_nodes(op="placeholder")
        self._trace["weights"] = [at for at, node in enumerate(placeholders) if node in weights]
        if self._key:
            with self._unless_unstorable():
                if len(placeholders) != len(self._kept):
                    raise NotStorable("inputs that AOTAutograd adds or merges")
                self._trace["traced"]["forward"] = encode_graph(module)
        return self._split("forward", module)

    def _complete_trace(self, inputs: Sequence[Any], assumptions: Assumptions, spy: WrapperSpy) -> None:
        storages = storage_numbers(inputs)
        self._trace["wrapper"] = spy.describe(inputs_share_memory=len(set(storages)) < len(storages))
        self._trace["guards"] = assumptions.added()
        if spy.backward_graph:
            self._trace["traced"]["backward"] = encode_graph(spy.backward_graph)

    def _splitter(self, direction: str, module: Any) -> Splitter:
        placeholders = module.graph.find_nodes(op="placeholder")
        weights = {placeholders[at] for at in self._trace["weights"]} if direction == "forward" else set()
        return Splitter(module, self._has_gradients, weights, cuda_api.is_usable_gpu)

    def _split(self, direction: str, module: Any) -> Boxed:
        splitter, runners = self._splitter(direction, module), dict[Part, RunPart]()
        rewritten = splitter.rewrite(lambda part: runners.setdefault(part, self._runner(part, splitter.symbols)))
        compiled, left = splitter.count(Role.COMPILED), splitter.count(Role.FALLBACK)
        stats.compiled += compiled
        stats.left += left
        if self._key:
            with self._unless_unstorable():
                graph, specs = encode_graph(rewritten, list(runners.values())), [part.spec for part in runners]
                self._trace["split"][direction] = SplitGraph(
                    graph=graph, parts=specs, symbols=splitter.symbols, compiled=compiled, left=left
                )
                self._trace["part_keys"] += (key_with_precision(spec["key"], self._precision) for spec in specs)
                self._is_unsaved = self._may_store and bool(self._trace["part_keys"])
        return self._runnable(rewritten)

    def _runner(self, part: Part, symbols: Mapping[str, str]) -> RunPart:
        part.dim_names = {dim: self._dim_names.get(symbol, dim) for dim, symbol in symbols.items()}
        part.label = self._name
        return (GpuPartRunner if part.gpu else PartRunner)(part, self._loader)

    def _runnable(self, module: Any) -> Boxed:
        """Return the function of a split graph. A new trace is stored once it has run, after its parts' plans."""
        forward = module.forward

        def run(arguments: list[Any]) -> Any:
            results = forward(*arguments)
            if self._is_unsaved:
                self._save()
            return results

        return _boxed(run)

    def _save(self) -> None:
        self._is_unsaved = False
        loaded = (key_with_precision(key, self._precision) for key in self._loader.graph_keys())
        self._trace["part_keys"] = list(dict.fromkeys([*self._trace["part_keys"], *loaded]))
        try:
            with self._database() as database, self._unless_unstorable():
                if database.trusted_keys is not None:
                    raise NotStorable("trusted keys, under which only a signed trace is read")
                if database.exists() and database.version() != SCHEMA_VERSION:
                    raise NotStorable("an old schema")  # Writing would upgrade it, and older servers could not read it.
                save_trace(database, self._name, self._key, self._trace)
        except DatabaseError as error:
            warn(f"{error} The next process will trace {shown_name(self._name)} again.", stacklevel=1)

    @contextmanager
    def _database(self) -> Iterator[Database]:
        with delaying_fork(), closing(Database(self._db)) as database:
            yield database

    @contextmanager
    def _unless_unstorable(self) -> Iterator[None]:
        """Give up storing the graph, and count the reason, if the block meets something that cannot be stored."""
        try:
            yield
        except NotStorable as obstacle:
            self._key, self._is_unsaved = "", False
            stats.unstored[str(obstacle)] += 1


def _boxed(function: Any) -> Boxed:
    function._boxed_call = True
    return function  # type: ignore[no-any-return]


def _unused(*_: Any) -> list[Any]:
    raise AssertionError("A graph that is split again only gives its parts' nodes.")
