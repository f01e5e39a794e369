"""Reading a model of transformers: building it, binding its checkpoint, exporting it and converting the program."""

import inspect
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from cinn_ray.dtypes import DType
from cinn_ray.errors import CinnRayError, ModelError
from cinn_ray.frontends.hub import matching
from cinn_ray.frontends.hub.architecture import build_model, find_class, parse_config
from cinn_ray.frontends.hub.binding import Binding
from cinn_ray.frontends.hub.checkpoint import Checkpoint, StoredTensor
from cinn_ray.frontends.hub.exporting import Exporter
from cinn_ray.frontends.hub.inputs import EXPORT_IT, Interface, interfaces
from cinn_ray.frontends.hub.program import ProgramReader
from cinn_ray.frontends.torch.devices import leaving_gpus_alone
from cinn_ray.graph.contractions.editing import Editor
from cinn_ray.graph.node import Graph, Node, topological

_MAX_NAMES_SHOWN = 3
_LOGGERS = ("transformers", "torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes")


@dataclass(frozen=True)
class ImportedModel:
    graph: Graph  # It reads each tensor of floats as float32.
    interface: Interface
    conditions: list[str]  # These hold for each checkpoint that the graph is right for.

    def with_matrices_in(self, dtype: DType) -> Graph:
        """Return the graph that reads matrices in this half type. It widens them in its kernels, which is exact."""
        graph = self.graph
        editor, widened = Editor(_roots(graph)), set[Node]()

        def widen(node: Node) -> Node:
            widened.add(wide := Node("cast", (node,), DType.F32, node.shape, name=node.name))
            return wide

        def change(_: Node, node: Node) -> Node:
            if node.op == "weight" and node.rank == 2 and node.dtype is DType.F32:
                name = matching.WeightName.parse(node.name)._replace(dtype=dtype)
                return widen(replace(node, dtype=dtype, name=str(name)))
            if node.op == "gather" and node.inputs[0] in widened:  # Only the rows that a call takes are widened.
                return widen(replace(node, inputs=(node.inputs[0].inputs[0], node.inputs[1]), dtype=dtype))
            return node

        copies = editor.run(change)
        return replace(
            graph,
            outputs={name: copies[node] for name, node in graph.outputs.items()},
            checks=[replace(check, failed=copies[check.failed]) for check in graph.checks],
            partitions=[
                replace(each, inputs={name: node and copies[node] for name, node in each.inputs.items()})
                for each in graph.partitions
            ],
        )


def import_model(
    config: Mapping[str, Any], open_checkpoint: Callable[[], Checkpoint], label: str, allows_fallback: bool
) -> ImportedModel:
    with leaving_gpus_alone(), _quietly():
        model_class = find_class(config, label)
    tensors = open_checkpoint().tensors
    with leaving_gpus_alone(), _quietly():
        try:
            return _import(model_class, config, tensors, allows_fallback)
        except ModelError as error:
            raise ModelError(f"Cannot compile {label}: {error}.") from error
        except (CinnRayError, MemoryError):
            raise
        except Exception as error:  # The errors of PyTorch and of transformers have no common base.
            cause = " ".join(str(error).strip().partition("\n\n")[0].split())[:300].rstrip(".")
            if isinstance(error, ImportError):  # transformers names the library, and how to install it.
                raise ModelError(f"Cannot compile {label}: {cause}.") from error
            raise ModelError(
                f"Cannot compile {label}: transformers {transformers.__version__} cannot build its "
                f"{model_class.__name__}, or torch.export cannot trace that for inputs of any size "
                f"({type(error).__name__}: {cause}). Check its config. {EXPORT_IT}."
            ) from error


def _import(
    model_class: Any, config: Mapping[str, Any], tensors: Mapping[str, StoredTensor], allows_fallback: bool
) -> ImportedModel:
    model = build_model(model_class, config)
    binding = Binding(model, tensors)
    lacks_pooler = any("pooler" in name for name in binding.missing) and not any("pooler" in name for name in tensors)
    if lacks_pooler and "add_pooling_layer" in inspect.signature(model_class).parameters:
        model = build_model(model_class, config, add_pooling_layer=False)  # Models for embeddings do without one.
        binding = Binding(model, tensors)
    prefix = f"{model.base_model_prefix}."
    if len({matching.plain_name(name, prefix) for name in tensors}) < len(tensors):
        prefix = ""
    dtypes = {name: DType.F32 if tensors[name].dtype.is_float else tensors[name].dtype for name in binding.used}
    weights = {name: torch.empty(tensors[name].shape, dtype=getattr(torch, dtype)) for name, dtype in dtypes.items()}
    names = [str(matching.WeightName(prefix, matching.plain_name(name, prefix), it)) for name, it in dtypes.items()]
    # A missing tensor is a weight under its own name, so that it shows if the graph needs it.
    rest = [name if name in binding.missing else value for name, value in binding.rest.items()]

    def read(exporter: Exporter) -> ProgramReader:
        program = exporter.export()
        return ProgramReader(program, exporter.interface, [*names, *rest], exporter.output_names, allows_fallback)

    *general, last = (Exporter(model, binding, weights, interface) for interface in interfaces(model))
    reader = next(filter(None, (_if_general(read, exporter) for exporter in general)), None) or read(last)
    graph = reader.run()
    if missing := sorted(binding.missing & {node.name for node in topological(_roots(graph)) if node.op == "weight"}):
        more = f" and {len(missing) - _MAX_NAMES_SHOWN} more" if len(missing) > _MAX_NAMES_SHOWN else ""
        raise ModelError(
            f"its checkpoint lacks {', '.join(map(repr, missing[:_MAX_NAMES_SHOWN]))}{more}, which a "
            f"{model_class.__name__} needs. Check `architectures` in its config, or save the model again"
        )
    saved = json.loads(parse_config(model_class, config).to_json_string())
    conditions = [
        matching.config_condition([config, saved]),
        matching.tensors_condition(tensors, prefix, tensors.keys() - set(binding.used)),
    ]
    return ImportedModel(graph, reader.interface, conditions)


def _if_general(read: Callable[[Exporter], ProgramReader], exporter: Exporter) -> ProgramReader | None:
    """Return the reader of a program that takes images of other sizes than its config's, if the model does."""
    try:
        reader = read(exporter)
    except Exception:  # Any fault but that of the size comes again with the next interface.
        return None
    return reader if reader.takes_its_ranges() else None


def _roots(graph: Graph) -> list[Node]:
    boundary = [node for partition in graph.partitions for node in partition.inputs.values() if node]
    return [*graph.outputs.values(), *(check.failed for check in graph.checks), *boundary]


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the libraries' advice on code that the user did not write."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield
