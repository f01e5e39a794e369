"""Weights in panels: their layout, and that a model holds nothing else of them."""

import tracemalloc

import numpy as np
import onnx
import pytest

import cinn_ray
from cinn_ray.dtypes import DType, round_to_tf32
from cinn_ray.frontends.opening import open_model
from cinn_ray.runtime import preparing
from cinn_ray.runtime.packing import Layout, finish_panels, pack_columns
from tests.helpers import assert_within_reference, build, parse, random, save
from tests.storage.samples import execute


def in_panels(matrix, panel):
    padded = np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % panel)])
    return np.stack(np.hsplit(padded, padded.shape[1] // panel))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("panel", [1, 8, 16])
@pytest.mark.parametrize("counts", [[2], [16], [35], [3, 2, 40, 16], [300, 1]], ids=str)
@pytest.mark.parametrize(
    ("source", "dtype"),
    [(DType.F32, DType.F32), (DType.F32, DType.BF16), (DType.F16, DType.F16), (DType.F64, DType.F64)],
)
def test_each_element_goes_to_its_panel_and_the_rest_is_zero(counts, panel, is_transposed, source, dtype):
    matrix = random(259, sum(counts), dtype=source.numpy)
    layout = Layout(*matrix.shape, dtype, panel)
    panels, start = layout.view(np.full(layout.bytes, 0xFF, np.uint8)), 0
    for part in np.hsplit(matrix, np.cumsum(counts)[:-1]):
        lying = part.T if is_transposed else part
        unaligned = np.frombuffer(b"." + lying.tobytes(), source.numpy, offset=1).reshape(lying.shape)
        pack_columns(unaligned.T if is_transposed else unaligned, start, panels)
        start += part.shape[1]
    finish_panels(panels, start)
    assert panels.tobytes() == in_panels(matrix.astype(dtype.numpy), panel).tobytes()


@pytest.mark.filterwarnings("error")
def test_narrowing_goes_to_the_even_neighbour_and_overflows_to_infinity():
    panels = np.empty((1, 1, 4), np.float16)
    pack_columns(np.array([[2049, 2051, -1e6, np.nan]], np.float32), 0, panels)
    np.testing.assert_array_equal(panels.ravel(), [2048, 2052, -np.inf, np.nan])


def test_tf32_is_rounded_throughout():
    matrix = random(300, 301)
    panels = in_panels(matrix, 16)
    finish_panels(panels, 301, "tf32")
    np.testing.assert_array_equal(panels, in_panels(round_to_tf32(matrix), 16))


def test_a_table_that_is_also_a_weight_is_held_once_and_still_checks_its_indices():
    model = parse(
        "(int64[n] ids) => (y) { e = Gather(table, ids)  y = Gemm<transB = 1>(e, table) }", table=random(53, 37)
    )
    loaded = build(model)
    assert [array.nbytes for array in loaded._constants.values()] == [64 * 37 * 4]
    with pytest.raises(cinn_ray.CinnRayError, match="out of bounds"):
        loaded.run({"ids": [53]})  # The last panel has room for it.


def test_a_loaded_model_needs_its_files_no_more(tmp_path, db):
    model = parse("(float[n, 512] x) => (y) { y = MatMul(x, w) }", w=random(512, 512))
    feeds, path = {"x": random(3, 512)}, tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(model.SerializeToString()), path, save_as_external_data=True, location="weights")
    loaded = cinn_ray.load(path, db)
    with (tmp_path / "weights").open("r+b") as file:
        file.write(bytes(1 << 20))
    assert_within_reference(model, feeds, loaded.run(feeds))


def test_one_stored_plan_serves_a_cpu_and_a_gpu_with_the_same_groups(emulator, without_ray, tmp_path, db):
    path = save(tmp_path, "(float[n, 5] x) => (y) { p = MatMul(x, w)  y = Neg(p) }", w=random(5, 3))
    cinn_ray.warm(path, {"n": 2}, "cpu", db, trials=0)
    summary = cinn_ray.warm(path, {"n": 2}, ["cpu", "cuda:sm_90"], db, trials=0)
    made = {(group.target[:3], group.ops.partition(" ->")[0]): group.compiled for group in summary.details}
    assert (made, summary.library_ops) == ({("cpu", "dot neg"): 0, ("cud", "dot neg"): 2}, {})
    assert execute(db, "SELECT format FROM plans") == [(4,)]
    for target, panel in (("cpu", (16, 1)), ("cuda", (1, 1))):
        model, feeds = cinn_ray.load(path, db, target, on_miss="error"), {"x": random(2, 5)}
        assert_within_reference(path, feeds, model.run(feeds))
        assert [layout for _, layout in model._constants] == [panel]


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", id="gpu-cuda")])
def test_the_stages_and_the_specialised_plans_of_a_model_share_a_packed_weight(target, request, db, monkeypatch):
    if target == "cuda":
        request.getfixturevalue("gpu")
    text = """(float[n, 6] x, bool[n] keep, int64[2] shape) => (y) {
        p = MatMul(x, w)  c = Compress<axis = 0>(p, keep)  q = MatMul(c, w)  r = Reshape(q, shape)
        y = Squeeze(r) }"""
    w, x, packed = random(6, 6), random(4, 6), []
    monkeypatch.setattr(preparing, "finish_panels", lambda *given: packed.append(finish_panels(*given)))
    model = cinn_ray.load(parse(text, w=w), db, target)
    for shape in ([-1, 2], [-1, 3]):
        got = model.run({"x": x, "keep": np.arange(4) > 0, "shape": shape})["y"]
        np.testing.assert_allclose(got, (x[1:] @ w @ w).reshape(shape), 1e-5, 1e-5)
    assert len(packed) == 1


def test_a_weight_is_packed_from_its_file_a_block_at_a_time(tmp_path):
    w, row = random(4096, 512), 0
    outline = open_model(save(tmp_path, "(float[n, 4096] x) => (y) { y = MatMul(x, w) }", w=w))
    tracemalloc.start()
    for block in outline.lend("w", len(w)):
        assert (block == w[row : row + len(block)]).all()
        row += len(block)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row == len(w)
    assert peak < w.nbytes / 4
