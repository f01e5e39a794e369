"""Turning the JSON of an exported program into an FX graph of the ops that we convert or leave to PyTorch."""

import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.utils._pytree import tree_structure, treespec_dumps

from cinn_ray.errors import ModelError
from cinn_ray.frontends.torch.decompositions import Rule, decompositions
from cinn_ray.frontends.torch.devices import lacks_cpu_kernel, on_cpu, spell_out_autocast
from cinn_ray.frontends.torch.reader import CONVERTERS, find_in

ASSUMED_MINIMUM = 2  # PyTorch gives this to a dim that has none, and still accepts 0 and 1.


def load_decomposed(saved: Mapping[str, Any], payloads: Mapping[str, Any], input_count: int) -> Any:
    """Return the decomposed ExportedProgram, whose weights are empty tensors.

    Its arguments and results are flat, so that the model's own classes need not be importable.
    """
    program = on_cpu(saved)
    module = program["graph_module"]
    outputs = sum("user_output" in spec for spec in module["signature"]["output_specs"])
    del module["module_call_graph"][1:]
    module["module_call_graph"][0]["signature"] |= {
        "in_spec": treespec_dumps(tree_structure(((0,) * input_count, {}))),
        "out_spec": treespec_dumps(tree_structure((0,) * outputs)),
        "forward_arg_names": None,
    }
    program["guards_code"] = []
    # PyTorch cannot decompose a program that it has read with the range of a derived dim. Its root's says as much.
    program["range_constraints"] = {
        name: it for name, it in program["range_constraints"].items() if name.isidentifier()
    }
    # Nor can it do without a range for each symbol, which the file lacks for the strides of an example that had gaps.
    for symbol in re.findall(r"Symbol\('(s\d+)'", json.dumps(module["graph"]["tensor_values"])):
        program["range_constraints"].setdefault(symbol, {"min_val": ASSUMED_MINIMUM, "max_val": None})
    for node in module["graph"]["nodes"]:
        if node["target"] == "torch.ops.aten.view.default":  # A decomposition may change the strides that it relied on.
            node["target"], node["inputs"][1]["name"] = "torch.ops.aten.reshape.default", "shape"
    weights: dict[str, Any] = {}
    for name, entry in payloads.items():
        if entry["use_pickle"]:
            raise ModelError(f"{name!r} is a pickled object, and only plain tensors are read")
        meta = entry["tensor_meta"]
        shape, strides = ([each["as_int"] for each in meta[field]] for field in ("sizes", "strides"))
        empty = torch.empty_strided(shape, strides, dtype=serialize.deserialize_scalar_type(meta["dtype"]))
        weights[name] = torch.nn.Parameter(empty, meta["requires_grad"]) if entry["is_param"] else empty
    state = {name: it for name, it in weights.items() if "/data/weights/" in payloads[name]["path_name"]}
    constants = {name: it for name, it in weights.items() if name not in state}
    try:
        parsed = serialize._dict_to_dataclass(schema.ExportedProgram, program)
        loaded = serialize.ExportedProgramDeserializer().deserialize(parsed, state, constants)
        spell_out_autocast(loaded.graph_module)
        return decompose(loaded)
    except Exception as error:  # PyTorch's errors have no common base.
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise ModelError(
            f"PyTorch {torch.__version__} cannot read it ({cause}). Import what defines its custom ops, or export it "
            "again with this version"
        ) from error


def decompose(program: Any, rules: Mapping[Any, Rule] | None = None) -> Any:
    """Return an ExportedProgram in the ops that we convert or leave to PyTorch. `rules` add to the usual ones."""
    # The default table has the composite ops, such as linear, and some of a GPU's own, such as cuDNN's batch norm.
    table = {op: rule for op, rule in torch.export.default_decompositions().items() if _must_decompose(op)}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # PyTorch warns about its own code.
        # Tokens only keep ops such as linalg's checks in order, which our partitions do anyway.
        return _remove_effect_tokens(program.run_decompositions(table | decompositions() | dict(rules or {})))


def _must_decompose(op: Any) -> bool:
    return (op._can_decompose() or lacks_cpu_kernel(op)) and not find_in(CONVERTERS, op)
