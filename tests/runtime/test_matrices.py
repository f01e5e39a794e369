"""Constant matrices on each executor. A kernel that adds a buffer to zeros shows how that buffer lies."""

import weakref

import numpy as np
import pytest

from cinn_ray.backends.gpu.device import open_gpu
from cinn_ray.backends.registry import backend_for, build_launcher
from cinn_ray.dtypes import DType, round_to_tf32
from cinn_ray.errors import BuildError
from cinn_ray.formats.manifest import as_last_line, read_manifest, without_manifest
from cinn_ray.formats.records import Binary, StoredKernel
from cinn_ray.formats.versions import REVISION
from cinn_ray.frontends.opening import open_model
from cinn_ray.runtime.assembly import native_model
from cinn_ray.runtime.host import find_host
from cinn_ray.runtime.model import Stats
from cinn_ray.runtime.packing import Weights
from cinn_ray.runtime.partitioned.subplans import split_plan
from cinn_ray.tuning.benches.cpu import CpuDevice
from cinn_ray.tuning.benches.gpu import GpuBench, GpuDevice
from tests.helpers import HOST, only_info, parse, planned, random
from tests.runtime.test_packing import in_panels

K, N = 4, 8  # Each panel width that is used divides N, so the packed matrix is as large as the buffer that it replaces.
WEIGHTS = {"w": random(K * N), "a": random(K, 3), "b": random(2, K), "c": random(K, 3, seed=1)}
LITERAL = random(K, 5, dtype=np.float64)
MODEL = f"(float[n, {K * N}] x) => (y, minus_c) {{ y = Add(x, w)  minus_c = Neg(c) }}"


@pytest.fixture(params=["cpu", "gpu-cuda", "gpu-hip"])
def host(request):
    family = request.param.removeprefix("gpu-")
    if family != "cpu":
        request.getfixturevalue("gpu" if family == "cuda" else "emulated_hip")
    return find_host(family, 0, ())


def compiled(info, host, layouts=()):
    backend = backend_for(host.targets[0], info)
    code = backend.compile(backend.generate(info, backend.generic), may_spill=True)
    if not layouts:
        return code
    return without_manifest(code) + as_last_line(read_manifest(code) | {"layouts": layouts}).encode()


class Case:
    """The plan of a model that adds `w` to `x`, with a matrix of some parts in the place of `w`.

    Its second output becomes a buffer that is prepared at load.
    """

    def __init__(self, host, parts, panels, **fields):
        """`panels` has the layout that the kernel of each bucket asks for."""
        self.host, model = host, parse(MODEL, **WEIGHTS)
        self.source, whole = open_model(model), planned(model)
        self.plan, self.weights = whole.plan, Weights(self.source.read, self.source.lend)
        buffers = self.plan["buffers"]
        prepared = self.plan["outputs"].pop()
        buffers[prepared]["kind"] = "prepared"
        (matrix,) = (number for number, spec in enumerate(buffers) if spec["key"] == "w")
        numbers = {"minus_c": prepared} | {name: self._add(name) for name in ("a", "b", "literal")}
        shape = [self._row(K), self._row(N)]
        own = [[numbers[name], count, is_transposed] for name, count, is_transposed in parts]
        buffers[matrix] |= {"kind": "matrix", "key": "", "shape": shape, "parts": own, **fields}
        step, negation = self.plan["steps"]
        self.plan["steps"], self.plan["preparation"] = [step], [negation]
        slot, self.kernels = step["generic"]["buffers"].index(matrix), {}
        for info in (group.unsplit.info for group in whole.groups):
            is_reader = info.hash == step["generic"]["fusion_hash"]
            for bucket, panel in panels.items() if is_reader else [("generic", None)]:
                binary = Binary(compiled(info, host, [[slot, panel]] if panel else ()))
                row = StoredKernel(bucket, "untuned", {}, binary, fusion_hash=info.hash, target="", revision=REVISION)
                self.kernels[info.hash, bucket] = row

    def _row(self, number):
        self.plan["formulas"].append(("int", number, 0))
        return len(self.plan["formulas"]) - 1

    def _add(self, name):
        kind, key = ("literal", LITERAL.tobytes().hex()) if name == "literal" else ("weight", name)
        dtype = "float64" if name == "literal" else "float32"
        self.plan["buffers"].append({"kind": kind, "key": key, "dtype": dtype, "shape": [], "bytes": 0})
        return len(self.plan["buffers"]) - 1

    def load(self):
        launcher = b"" if self.host.is_gpu else build_launcher(HOST.name)
        return native_model(self.plan, self.weights, self.kernels, launcher, self.host, Stats())


def seen_by(model, rows=1):
    return model.run({"x": np.zeros((rows, K * N), np.float32)})["y"][-1]


def test_parts_of_every_kind_lie_side_by_side_and_nothing_else_is_kept(host):
    case = Case(host, [("a", 3, False), ("b", 2, True), ("minus_c", 3, False)], {"generic": 4})
    model = case.load()
    matrix = np.hstack([WEIGHTS["a"], WEIGHTS["b"].T, -WEIGHTS["c"]])
    np.testing.assert_array_equal(seen_by(model), in_panels(matrix, 4).ravel())
    assert len(model._constants) == 1


def test_each_bucket_reads_its_own_layout_and_plans_share_them(host):
    parts = [("literal", 5, False), ("a", 3, False)]
    case = Case(host, parts, {"generic": 1, "S=65..256,R=1": 2, "S=257..1024,R=1": 1}, rounding="tf32")
    first, second = case.load(), case.load()
    matrix = round_to_tf32(np.hstack([LITERAL.astype(np.float32), WEIGHTS["a"]]))
    for rows, panel in ((1, 1), (3, 2), (9, 1)):
        np.testing.assert_array_equal(seen_by(second, rows), in_panels(matrix, panel).ravel())
    assert len(first._constants) == len(case.weights.packed) == 2
    assert all(held is second._constants[key] for key, held in first._constants.items())


def test_other_kernels_get_their_layouts_from_the_packed_copy_and_unused_ones_are_freed(host):
    parts, bucket = [("a", 3, False), ("b", 2, True), ("minus_c", 3, False)], "S=65..256,R=1"
    case = Case(host, parts, {"generic": 4, bucket: 2})
    every, case.kernels = case.kernels, {cell: row for cell, row in case.kernels.items() if bucket not in cell}
    model, matrix = case.load(), np.hstack([WEIGHTS["a"], WEIGHTS["b"].T, -WEIGHTS["c"]])
    model.take_kernels(every, {})
    for rows, panel in ((1, 4), (3, 2)):
        np.testing.assert_array_equal(seen_by(model, rows), in_panels(matrix, panel).ravel())
    (added,) = (weakref.ref(held) for (_, packing), held in model.constants.items() if packing.panel == 2)
    program = model.program_for(((3, K * N),))
    model.take_kernels(case.kernels, {})
    assert added() is not None
    del program
    assert added() is None


def test_a_binary_that_names_no_layout_is_refused():
    case = Case(find_host("cpu", 0, ()), [("literal", 5, False), ("a", 3, False)], {"generic": None})
    with pytest.raises(BuildError, match="names no layout for its constant matrix"):
        case.load()


def test_a_stage_gets_the_preparation_that_its_matrices_need():
    case = Case(find_host("cpu", 0, ()), [("literal", 5, False), ("minus_c", 3, False)], {"generic": 4})
    partition = {"steps": 0, "outputs": []}
    before, after = split_plan(case.plan | {"pieces": [partition]})
    assert before is None
    assert after.plan["preparation"] == case.plan["preparation"] != []


def test_a_bench_packs_an_input_as_each_kernel_asks(host):
    info = only_info(f"(float[{K}, {N}] x) => (y) {{ y = Neg(x) }}")
    device = (
        GpuDevice(open_gpu(host.targets[0].partition(":")[0], 0), GpuBench)
        if host.is_gpu
        else CpuDevice(build_launcher(HOST.name))
    )
    matrix = random(K, N)
    with device.active():
        bench = device.bench((), [matrix], [((K, N), DType.F32)])
        for each, panel in ((bench, 1), (bench.twin(), 4), (bench, N)):
            kernel = device.load(compiled(info, host, [[0, panel]] if panel < N else ()))
            assert each.run_fenced(kernel, may_fail=False) == ""
            np.testing.assert_array_equal(each.outputs[0].ravel(), -in_panels(matrix, panel).ravel())
            assert each.timer(kernel)() > 0
    assert bench.inputs[0] is matrix
