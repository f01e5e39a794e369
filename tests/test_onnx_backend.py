import subprocess
import sys

import numpy as np
import onnx
import pytest

from cinn_ray import onnx_backend
from cinn_ray.errors import InputError, MissError, ModelError, UsageError
from tests.helpers import parse

SUB = parse("(float[n] a, float[n] b) => (float[n] y, float[n] z) { y = Sub(a, b)  z = Neg(y) }")
RESHAPE = "(float[n] x, int64[2] shape) => (float[a, b] y) { r = Reshape(x, shape)  y = OP(r) }"
HARDMAX = parse("(float[n] x) => (float[n] y) { y = Hardmax(x) }")
A, B = np.float32([5, 7]), np.float32([1, 2])


def test_inputs_and_outputs_go_by_position_or_by_name(db):
    with pytest.raises(MissError):
        onnx_backend.prepare(SUB, db=db, on_miss="error")
    prepared = onnx_backend.prepare(SUB, "CPU", db=db, rtol=1e-3)
    by_position, by_name = prepared.run([A, B]), onnx_backend.run_model(SUB, {"b": B, "a": A}, db=db, on_miss="error")
    assert by_position[0].tolist() == by_name["y"].tolist() == [4, 5]
    assert by_position.z.tolist() == by_name[1].tolist() == [-4, -5]
    with pytest.raises(InputError, match=r"\['a', 'b'\], so give 2 in that order, not 1"):
        prepared.run(A)


def test_a_node_runs_in_the_opset_that_is_asked_for():
    node = onnx.helper.make_node("Clip", ["x"], ["y"], max=6.0)
    assert onnx_backend.run_node(node, A, opset_version=7).y.tolist() == [5, 6]
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert onnx_backend.run_node(node, [A, np.float32(5.5)])[0].tolist() == [5, 5.5]


def test_nothing_goes_to_onnxruntime():
    with pytest.raises(ModelError, match="does not compile: Hardmax"):
        onnx_backend.prepare(HARDMAX)
    with pytest.raises(UsageError, match="no fallback"):
        onnx_backend.prepare(HARDMAX, fallback=True)


def test_what_is_compatible():
    models = SUB, HARDMAX, parse(RESHAPE.replace("OP", "Neg")), parse(RESHAPE.replace("OP", "Hardmax"))
    assert list(map(onnx_backend.is_compatible, models)) == [True, False, True, False]
    assert list(map(onnx_backend.supports_device, ["CPU", "CUDA", "TPU"])) == [True, False, False]
    with pytest.raises(UsageError, match="not 'TPU'"):
        onnx_backend.prepare(SUB, "TPU")


def test_a_gpu_is_a_device(pycuda):
    assert onnx_backend.supports_device("CUDA:0")
    assert not onnx_backend.supports_device("CUDA:99")
    prepared = onnx_backend.prepare(SUB, "CUDA")
    assert prepared.model.target.startswith("cuda")
    assert prepared.run([A, B]).y.tolist() == [4, 5]


def test_it_is_imported_on_first_use():
    code = "import sys, cinn_ray; assert 'onnx' not in sys.modules; assert cinn_ray.onnx_backend.supports_device('CPU')"
    subprocess.run([sys.executable, "-c", code], check=True)
