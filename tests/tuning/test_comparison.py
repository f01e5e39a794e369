from types import SimpleNamespace

import numpy as np
import pytest

from cinn_ray.dtypes import DType
from cinn_ray.tuning.benches.base import BAD_INDEX, STRAY_WRITE
from cinn_ray.tuning.benches.cuda import CudaBench, open_with_pycuda
from cinn_ray.tuning.benches.gpu import GpuDevice
from cinn_ray.tuning.comparison import agree
from cinn_ray.tuning.runner import Runner
from tests.helpers import planned

SIZE = 5001
CHANGES = [  # The last element of a trusted result, that of another, and whether they agree as floats.
    (3, 3, True),
    (3, 4, False),
    (0, 1e-6, True),
    (np.nan, np.nan, True),
    (np.inf, np.inf, True),
    (np.inf, -np.inf, False),
    (np.inf, 3, False),
    (3, np.inf, False),
    (np.nan, 3, False),
    (3, np.nan, False),
]


def on_gpu(got, trusted, operand_error):
    device = GpuDevice(open_with_pycuda(0), CudaBench)
    with device.active():
        first = device.bench((), [], [(got.shape, DType(got.dtype.name))])
        second = first.twin()
        for bench, values in ((first, got), (second, trusted)):
            device._open.upload(bench._results[0].address, values)
        return first.agrees_with(second, operand_error)


@pytest.fixture(params=["host", "gpu-kernel"])
def compare(request, monkeypatch):
    if request.param == "host":
        return agree
    request.getfixturevalue("pycuda")
    monkeypatch.setattr("cinn_ray.tuning.benches.cuda.FETCHED_BYTES", 0)
    return on_gpu


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16, DType.F32, DType.F64, DType.I64])
def test_one_element_decides_whether_results_agree(compare, dtype):
    trusted = np.random.default_rng(0).uniform(-4, 4, SIZE).astype(dtype.numpy)
    for want, have, is_close in CHANGES if dtype.is_float else CHANGES[:2]:
        got = trusted.copy()
        trusted[-1], got[-1] = want, have
        assert compare(got, trusted, 0) == (is_close and (dtype is not DType.F64 or have != 1e-6)), (want, have)


def test_rounded_weights_of_attention_may_differ_by_their_rounding_and_no_more(compare):
    trusted = np.random.default_rng(0).uniform(-1, 1, SIZE).astype(np.float32)
    assert [compare(trusted + 2.0**-8, trusted, error) for error in (0, 2.0**-11, 2.0**-8)] == [False, False, True]


@pytest.mark.parametrize(
    ("trusted_fault", "has_reference", "rejected"),
    [("", True, ["wrong"]), ("", False, ["wrong"]), (STRAY_WRITE, True, ["wrong"]), (BAD_INDEX, False, [])],
)
def test_only_a_bad_index_in_the_trusted_kernel_spares_a_candidate_that_differs(
    monkeypatch, trusted_fault, has_reference, rejected
):
    body, ones = planned("(float[4] x) => (float[4] y) { y = Neg(x) }").groups[0].unsplit.info.body, np.ones(4, "f")
    if not has_reference:  # The reference refuses even a bad index whose element no kernel uses.
        monkeypatch.setattr("cinn_ray.tuning.runner.expected_bounds", lambda *_: None)
    bench = SimpleNamespace(
        inputs=[ones],
        outputs=[ones],
        twin=lambda: SimpleNamespace(run_fenced=lambda kernel, may_fail: trusted_fault),
        run_fenced=lambda kernel, may_fail: "",
        agrees_with=lambda trusted, operand_error: False,
    )
    runner = Runner(SimpleNamespace(load=lambda code: code))
    assert list(runner._disagreements(body, (), bench, b"generic", {"wrong": b"wrong"})) == rejected
