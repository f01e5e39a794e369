"""Small models from text, and ways to run them without Ray or a database."""

import os
import socket
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx

from cinn_ray.backends.cpu.backend import CpuBackend
from cinn_ray.backends.cpu.compiler import compile_runner
from cinn_ray.backends.cpu.launcher import load_runner
from cinn_ray.backends.cpu.product_backend import ProductBackend
from cinn_ray.backends.cpu.target import runnable_targets
from cinn_ray.backends.cuda.backend import CudaBackend
from cinn_ray.backends.cuda.driver import find_gpus
from cinn_ray.backends.cuda.target import TARGETS
from cinn_ray.backends.targets import REVISION
from cinn_ray.frontends.onnx.importer import import_model
from cinn_ray.frontends.onnx.outline import Outline
from cinn_ray.frontends.opening import open_model
from cinn_ray.graph import reference
from cinn_ray.graph.node import topological
from cinn_ray.lowering.gpu.schedule import GpuSchedule
from cinn_ray.lowering.product_schedule import ProductSchedule
from cinn_ray.lowering.schedule import Schedule
from cinn_ray.planning.planner import plan_model
from cinn_ray.records import Binary, StoredKernel
from cinn_ray.runtime.cpu.model import CpuModel
from cinn_ray.runtime.cpu.packing import Weights
from cinn_ray.runtime.cuda.model import CudaModel
from cinn_ray.runtime.model import Stats
from cinn_ray.symbolic.buckets import GENERIC
from cinn_ray.symbolic.dims import is_symbol

EXHAUSTIVE = bool(os.environ.get("CINN_RAY_TEST_ALL_CASES"))
HAS_GPU = Path("/dev/nvidiactl").exists()
HOST = runnable_targets()[0]
DEFAULT = Schedule()
# One of each family, with tiles and tasks so small that small tensors cross their edges.
FAMILIES = {
    "default": DEFAULT,
    "tiled-rows": Schedule(keep="all", rows=4, unroll=4, grain=64, tile=32, block=4, stream=True, prefetch="inputs"),
    "across": Schedule(
        vector="across", keep="all", unroll=1, tile=16, block=4, grain=64, order="input", reciprocals=True
    ),
    "split": Schedule(
        fuse_rows=False, split=4, keep="none", grain=64, unroll=1, online=True, prefetch="all", pack_rows=True
    ),
}
# What goes with each, in a group that has a matrix product.
PRODUCT_FAMILIES = {
    FAMILIES["tiled-rows"]: {
        "tile_rows": 2,
        "tile_panels": 1,
        "block_rows": 4,
        "block_columns": 16,
        "depth": 16,
        "keep": "all",
    },
    FAMILIES["split"]: {
        "tile_rows": 3,
        "tile_panels": 2,
        "block_rows": 6,
        "copy_left": True,
        "rows": 2,
        "keep": "none",
        "unroll": 1,
    },
}
GPU_FAMILIES = {
    "gpu-generic": GpuSchedule(),
    "gpu-warp-rows": GpuSchedule(threads=64, team=8, held=16, repeat=2, tile=64),
    "gpu-block-rows": GpuSchedule(threads=96, team=96, held=8, keep="costly", vector_bytes=8, tile=0),
    "gpu-streamed": GpuSchedule(threads=512, team=256, repeat=2, unroll=2, vector_bytes=0),
    "gpu-grid": GpuSchedule(threads=64, team=2, split=64),
}

LAYER_NORM = "(float[n, 24] x, float[24] w) => (float[n, 24] y) { y = LayerNormalization(x, w) }"
SOFTMAX = "(float[n, m] x) => (float[n, m] y) { y = Softmax(x) }"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def parse(text, opset=21, **weights):
    """A model from the part of ONNX's text form that follows the graph's name."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> graph {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def save(folder, text, name="model.onnx", **weights):
    onnx.save(parse(text, **weights), folder / name)
    return folder / name


def as_model(model):
    return parse(model) if isinstance(model, str) else model


def graph_of(model):
    outline = Outline(as_model(model))
    return import_model(outline, outline.read)


def planned(model):
    return plan_model(open_model(as_model(model)))


def only_info(model):
    (group,) = planned(model).groups
    return group.unsplit.info


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def backend(target):
    return CudaBackend(target) if target in TARGETS.values() else CpuBackend(target)


@cache
def compile_source(source, target=HOST):
    return Binary(backend(target).compile(source, may_spill=True), source)


class _OneSchedule:
    """A kernel table with the same schedule in every bucket, compiled when first asked for."""

    def __init__(self, groups, schedule, target, has_buckets, disabled):
        self._disabled = disabled
        described = [each for group in groups for each in (group.unsplit, *(leaf.described for leaf in group.leaves))]
        self._infos = {each.info.hash: each.info for each in described}
        self._schedule, self._target, self._has_buckets = schedule, target, has_buckets
        self._binaries = {}

    def __getitem__(self, key):
        name, bucket = key
        if name not in self._binaries:
            info, schedule = self._infos[name], self._schedule
            own = ProductBackend(self._target, info) if info.body.products else backend(self._target)
            if bool(info.body.products) != isinstance(schedule, ProductSchedule):
                schedule = replace(own.generic, **PRODUCT_FAMILIES.get(schedule, {}))
            source = own.generate(info, schedule, self._disabled)
            self._binaries[name] = compile_source(source, self._target)
        origin = {"fusion_hash": name, "target": self._target.name, "revision": REVISION}
        return StoredKernel(bucket, "untuned", asdict(self._schedule), self._binaries[name], **origin)

    def get(self, key):
        return self[key] if self._has_buckets or key[1] == GENERIC else None

    def values(self):
        return ()


def build(model, schedule=DEFAULT, target=HOST, threads=2, has_buckets=True, disabled=()):
    """A GPU schedule needs the `gpu` fixture."""
    outline = open_model(as_model(model))
    is_for_gpu = isinstance(schedule, GpuSchedule)
    plan = plan_model(outline).cut_for(is_for_gpu)
    target = TARGETS[find_gpus()[0].targets[0]] if is_for_gpu else target
    kernels = _OneSchedule(plan.groups, schedule, target, has_buckets, disabled)
    if is_for_gpu:
        return CudaModel(plan.plan, outline.read, kernels, 0, target.name, Stats())
    return CpuModel(
        plan.plan,
        Weights(outline.read, outline.lend),
        kernels,
        load_runner(compile_runner()),
        threads,
        target.name,
        Stats(),
    )


def expected_bounds(model, feeds):
    """The reference's verdict on the whole graph, before any fusion."""
    outline = open_model(as_model(model))
    graph = outline.graph(outline.read)
    inputs = {node: np.asarray(feeds[name]) for name, node in graph.inputs.items()}
    sizes = {dim: size for node, value in inputs.items() for dim, size in zip(node.shape, value.shape, strict=True)}
    for node in topological(graph.outputs.values()):
        if node.op in ("input", "weight", "literal"):
            inputs[node] = {"input": feeds.get, "weight": outline.read, "literal": graph.literals.get}[node.op](
                node.name
            )
    sizes = {dim: size for dim, size in sizes.items() if is_symbol(dim)}
    return dict(zip(graph.outputs, reference.evaluate(list(graph.outputs.values()), inputs, sizes), strict=True))


def assert_within_reference(model, feeds, outputs):
    for name, bounds in expected_bounds(model, feeds).items():
        assert outputs[name].shape == bounds.low.shape, name
        wrong = ~bounds.admits(outputs[name])
        assert not wrong.any(), (
            f"{name}: {outputs[name][wrong][:4]} is not {bounds.low[wrong][:4]} to {bounds.high[wrong][:4]}"
        )
