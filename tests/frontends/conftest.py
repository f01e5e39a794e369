"""Fixtures for the tests of PyTorch's two ways in."""

import ctypes
import importlib
import math
import os
from functools import cached_property

import numpy as np
import pytest

from cinn_ray.graph import reference
from cinn_ray.planning.planner import plan_model
from cinn_ray.runtime.feeds import compute_sizes
from cinn_ray.runtime.model import Stats
from cinn_ray.symbolic.dims import is_symbol


@pytest.fixture
def torch():
    """Not imported at the top, which every worker of the suite would pay for."""
    module = importlib.import_module("torch") if os.environ.get("CI") else pytest.importorskip("torch")
    module.set_num_threads(1)
    module.manual_seed(0)
    module.compiler.reset()
    return module


@pytest.fixture
def stats(torch):
    from cinn_ray.torch_backend import stats

    stats.reset()
    return stats


@pytest.fixture(scope="module")
def shared_db(tmp_path_factory):
    return tmp_path_factory.mktemp("torch") / "kernels.db"


@pytest.fixture
def compiled(torch, shared_db):
    return lambda function, dynamic=None, **options: torch.compile(
        function, backend="cinn_ray", dynamic=dynamic, fullgraph=True, options={"db": shared_db, **options}
    )


def by_reference(source, feeds, read_weight=None):
    """The outputs of a model, which needs no compiler."""
    graph = source.graph(source.read)
    nodes = reference.topological([*graph.inputs.values(), *graph.outputs.values()])
    inputs = {node: feeds[node.name] for node in nodes if node.op == "input"}
    pairs = [pair for node, array in inputs.items() for pair in zip(node.shape, array.shape, strict=True)]
    inputs |= {node: read_weight(node.name).reshape(node.shape) for node in nodes if node.op == "weight"}
    bounds = reference.evaluate(list(graph.outputs.values()), inputs, {d: n for d, n in pairs if is_symbol(d)})
    return {
        name: np.array(each.low / 2 + each.high / 2 if node.dtype.is_float else each.low, node.dtype.numpy, order="C")
        for (name, node), each in zip(graph.outputs.items(), bounds, strict=True)
    }


class _ReferenceModel:
    """Stands in for a part's executor. It notes each array that it reads in `fed`."""

    def __init__(self, source, fed, weights=None):
        self.source, self.fed, self.weights, self.stats = source, fed, weights, Stats()
        self.graph = source.graph(source.read)
        self.input_names = tuple(self.graph.inputs)

    @cached_property
    def plan(self):
        return plan_model(self.source).plan

    def refresh(self):
        return 0

    def with_weights(self, weights):
        return _ReferenceModel(self.source, self.fed, weights)

    def program_for(self, shapes):
        compute_sizes(self.plan, shapes)
        return shapes

    def run_at(self, shapes, addresses):
        def array_at(address, shape, dtype):
            memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address or 1)
            return np.ndarray(shape, dtype, memory)

        inputs = zip(self.graph.inputs.items(), addresses, shapes, strict=False)
        feeds = {name: array_at(address, shape, node.dtype.numpy) for (name, node), address, shape in inputs}
        self.fed.extend(feeds.values())
        results = by_reference(self.source, feeds, self.weights.read).values()
        for address, result in zip(addresses[len(shapes) :], results, strict=True):
            array_at(address, result.shape, result.dtype)[...] = result


@pytest.fixture
def without_kernels(torch, monkeypatch):
    """Parts are planned and then evaluated by the reference, which needs no compiler. Gives the arrays they read."""
    fed = []
    monkeypatch.setattr("cinn_ray.torch_compile.running.load", lambda source, **_: _ReferenceModel(source, fed))
    return fed


@pytest.fixture
def export(torch, tmp_path):
    def save(model, *inputs, shapes=None, name="model.pt2"):
        if not isinstance(model, torch.nn.Module):
            model = type("Model", (torch.nn.Module,), {"forward": staticmethod(model)})()
        torch.export.save(torch.export.export(model, inputs, dynamic_shapes=shapes), tmp_path / name)
        return tmp_path / name

    return save
