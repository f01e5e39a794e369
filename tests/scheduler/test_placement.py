import pytest

from cinn_ray.backends.cuda.target import cuda_gpu
from cinn_ray.errors import CinnRayError
from cinn_ray.scheduler.placement import Resources, Wants, place_targets
from cinn_ray.tuning.task import Cores

V2, V3, V4 = (f"cpu:x86-64-v{level}" for level in (2, 3, 4))
GPUS = [cuda_gpu("NVIDIA A100-SXM4-80GB", 8, 0), cuda_gpu("NVIDIA A10", 8, 6), cuda_gpu("Tesla V100", 7, 0)]
FOUND = Resources([Cores((V3, V2), 4), Cores((V2,), 16)], GPUS)


@pytest.mark.parametrize(
    ("wants", "expected"),
    [
        (Wants([V3, V4]), [(V3, True), (V4, False)]),
        (Wants([V2], threads=[4, 16]), [(f"{V2} on 4 threads", True), (f"{V2} on 16 threads", True)]),
        (Wants(["cuda"]), [("cuda:sm_80 on NVIDIA A100-SXM4-80GB", True), ("cuda:sm_86 on NVIDIA A10", True)]),
        (Wants(["cuda", "cuda:sm_86"], gpus=["a10"]), [("cuda:sm_86 on NVIDIA A10", True)]),
        (Wants(["cuda:sm_90"]), [("cuda:sm_90", False)]),
    ],
)
def test_targets_go_where_they_can_run(wants, expected):
    assert [(str(each), bool(each.place)) for each in place_targets(wants, FOUND)] == expected


@pytest.mark.parametrize(
    ("wants", "message"),
    [
        (Wants([V3], threads=[16]), r"16 threads, and no node for cpu:x86-64-v3 has over 4\. To wait"),
        (Wants(["cuda"], gpus=["H100"], wait=60), r"names the GPU H100\. The GPUs are NVIDIA A100.*None came in 60 s"),
    ],
)
def test_hardware_that_the_job_names_must_be_there(wants, message):
    with pytest.raises(CinnRayError, match=message):
        place_targets(wants, FOUND)


def test_runners_that_cannot_start_are_an_error_and_not_a_target_that_cannot_run():
    with pytest.raises(CinnRayError, match="could not start"):
        place_targets(Wants([V3]), Resources([], [], "", trouble="A worker could not start."))
