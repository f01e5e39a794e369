"""The ops of an exported model that PyTorch runs, as JSON that a plan can hold."""

import json
import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from typing import Any

import numpy as np
import torch

from cinn_ray.errors import InputError, ModelError, UnsupportedError
from cinn_ray.frontends.source import RunPartition
from cinn_ray.frontends.torch.tensors import to_array, to_tensor
from cinn_ray.util.forking import delaying_fork, is_forked_thread

_MODULES = {"operator": operator, "math": math, "torch": torch}


def value_name(node: Any) -> str:
    """Return the name of a node's value, which differs from that of any input or output."""
    return f"%{node.name}"


def encode_partition(nodes: Sequence[Any], numbers: Sequence[str], outputs: Sequence[Any]) -> str:
    """Return the nodes as JSON. `numbers` names the inputs that PyTorch takes as Python numbers, not tensors."""
    steps = [
        [
            value_name(node),
            _encode_target(node.target),
            _encode(node.args),
            {k: _encode(v) for k, v in node.kwargs.items()},
        ]
        for node in nodes
    ]
    return json.dumps({"steps": steps, "numbers": numbers, "outputs": list(map(value_name, outputs))})


def _encode_target(target: Any) -> str:
    if target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
        return "torch.ops.aten.reshape.default"  # What we pass in is contiguous, and the traced strides may not be.
    if isinstance(target, torch._ops.OpOverload):
        return f"torch.ops.{target}"
    name = getattr(target, "__name__", "")
    for label, module in _MODULES.items():
        if not isinstance(target, torch._ops.OperatorBase) and vars(module).get(name) is target:
            return f"{label}.{name}"
    raise UnsupportedError(f"{name or target} is no plain op, and only those can be left to PyTorch")


def _encode(value: Any) -> Any:
    if isinstance(value, torch.fx.Node):
        return {"value": value_name(value)}
    if isinstance(value, tuple | list):
        return list(map(_encode, value))
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"name": str(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    return "cpu" if isinstance(value, torch.device) else value


def _decode(value: Any, values: Mapping[str, Any]) -> Any:
    match value:
        case {"value": name}:
            return values[name]
        case {"name": name}:
            return _resolve_name(name)
        case {"complex": parts}:
            return complex(*parts)
        case list():
            return [_decode(each, values) for each in value]
    return value


def _resolve_name(name: str) -> Any:
    module, *path = name.split(".")
    return reduce(getattr, path, _MODULES[module])


def _names_in(value: Any) -> list[str]:
    """Return the names of the values that an encoded argument reads."""
    if isinstance(value, list):
        return [name for each in value for name in _names_in(each)]
    return [value["value"]] if isinstance(value, dict) and "value" in value else []


def _find_dead_values(partition: Mapping[str, Any]) -> list[list[str]]:
    """Return for each step the results that nothing after it reads, so that their memory can be used again."""
    steps, last_use = partition["steps"], dict[str, int]()
    for number, (name, _, args, kwargs) in enumerate(steps):
        last_use |= dict.fromkeys([name, *_names_in([args, *kwargs.values()])], number)
    dead_after: list[list[str]] = [[] for _ in steps]
    for name, *_ in steps:
        if name not in partition["outputs"]:
            dead_after[last_use[name]].append(name)
    return dead_after


def open_partition(code: str, label: str) -> RunPartition:
    """Return a function that runs an encoded partition, op by op. `label` names the model in errors."""
    partition = json.loads(code)
    targets: dict[str, Callable[..., Any]] = {}
    for _, target, _, _ in partition["steps"]:
        try:
            targets[target] = _resolve_name(target)
        except AttributeError as error:
            raise ModelError(f"{label} uses {target}. Import the module that defines it before loading.") from error
    dead_after = _find_dead_values(partition)

    @delaying_fork()
    def run(feeds: Mapping[str, Any]) -> list[Any]:
        values = {name: _to_torch(array, name in partition["numbers"]) for name, array in feeds.items()}
        borrowed = {it.untyped_storage().data_ptr() for it in values.values() if isinstance(it, torch.Tensor)}
        for (name, target, args, kwargs), dead in zip(partition["steps"], dead_after, strict=True):
            try:
                keywords = {key: _decode(each, values) for key, each in kwargs.items()}
                with torch._C._DisableAutocast():  # The caller's would change the program's types.
                    values[name] = targets[target](*_decode(args, values), **keywords)
            except (RuntimeError, IndexError, ValueError, ArithmeticError) as error:
                raise InputError(f"PyTorch cannot run {target} of {label} on these inputs: {error}") from error
            for each in dead:
                del values[each]
        results = []
        for value in map(values.__getitem__, partition["outputs"]):
            if isinstance(value, torch.Tensor):  # Each result is the caller's own.
                value = value.contiguous()
                value = value.clone() if value.untyped_storage().data_ptr() in borrowed else value
                borrowed.add(value.untyped_storage().data_ptr())
            results.append(to_array(value))
        return results

    return lambda feeds: _with_live_threads(run, feeds)


def _to_torch(array: Any, is_number: bool) -> Any:
    return array.item() if is_number else to_tensor(np.require(array, requirements=["C", "W"]))


def _with_live_threads(run: RunPartition, feeds: Mapping[str, Any]) -> list[Any]:
    """Run a partition, in a new thread if this one came through a fork.

    GNU OpenMP gives each thread a team, and the thread that forked would wait for its team for ever in the child.
    """
    return _fresh_thread(os.getpid()).submit(run, feeds).result() if is_forked_thread() else run(feeds)


@cache
def _fresh_thread(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "cinn-ray PyTorch")
