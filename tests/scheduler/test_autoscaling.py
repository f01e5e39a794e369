"""What a job asks an autoscaler for. `make autoscaler-check` tries it on a real one."""

import pytest
from ray.util import accelerators

from cinn_ray.backends.cuda.target import cuda_gpu
from cinn_ray.backends.gpu.families import gpu_target
from cinn_ray.scheduler import autoscaling
from cinn_ray.scheduler.autoscaling import NewNodes, for_lost_device, for_missing_hardware
from cinn_ray.scheduler.nodes import NodeSpec
from cinn_ray.scheduler.placement import HardwareRequest, Resources
from cinn_ray.tuning.task import CpuSpec

H200, L4 = cuda_gpu("NVIDIA H200", 9, 0), cuda_gpu("NVIDIA L4", 8, 9)
NOTHING = Resources(cores=[], gpus=[])


def node(name, **resources):
    amounts = {key if key in ("CPU", "GPU") else f"accelerator_type:{key}": n for key, n in resources.items()}
    return NodeSpec(name, 0, False, resources=amounts)


def asked(needs, nodes=(), new_nodes=None):
    """Each request in short: its count of CPUs, its accelerator type, or "GPU" for any."""
    requests = (new_nodes or NewNodes()).unmet(needs, nodes)
    return {amount if name == "CPU" else name.split(":")[-1] for name, amount in (it.resources[-1] for it in requests)}


@pytest.mark.parametrize(
    ("requested", "gpus", "expected"),
    [
        (HardwareRequest(["cuda"]), [], {"GPU"}),
        (HardwareRequest(["cuda"]), [L4], set()),
        (HardwareRequest(["cuda:sm_90"]), [], {"H100", "H200", "H20", "GPU"}),
        (HardwareRequest(["cuda:sm_90", "cuda:sm_89"]), [L4], {"H100", "H200", "H20"}),
        (HardwareRequest(["cuda:sm_90"]), [H200], set()),
        (HardwareRequest(["cuda:sm_90"], gpus=["H200", "L4"]), [L4], {"H200"}),
        (HardwareRequest(["cpu:x86-64-v3"], threads=[4, 16]), [], {4, 16}),
    ],
)
def test_a_job_asks_for_what_its_targets_lack(requested, gpus, expected):
    assert asked(for_missing_hardware(requested, Resources(cores=[], gpus=gpus))) == expected


def test_a_node_that_may_be_the_answer_is_given_time_to_say_so(monkeypatch):
    needs = list(for_missing_hardware(HardwareRequest(["cuda:sm_90", "cpu:x86-64-v3"], threads=[4, 16]), NOTHING))
    nodes, new_nodes, start = [node("a", CPU=8, GPU=1, H200=1)], NewNodes(), autoscaling.time.monotonic()
    assert asked(needs, nodes, new_nodes) == {16}
    monkeypatch.setattr(autoscaling.time, "monotonic", lambda: start + 1000)  # Another job must be holding it.
    assert asked(needs, [*nodes, node("b", CPU=1, GPU=1, L4=1)], new_nodes) == {"H100", "H200", "H20", 4, 16}


@pytest.mark.parametrize(
    ("device", "requested", "expected"),
    [
        (H200, HardwareRequest(["cuda"]), {"H200", "GPU"}),
        (H200, HardwareRequest(["cuda"], gpus=["H200", "L4"]), {"H200"}),
        (CpuSpec("cpu:x86-64-v3", 16), HardwareRequest(["cpu:x86-64-v3"], threads=[4, 16]), {16}),
        (CpuSpec("cpu:x86-64-v3"), HardwareRequest(["cpu:x86-64-v3"]), {1}),
    ],
)
def test_a_lost_device_is_asked_for_again(device, requested, expected):
    assert asked(for_lost_device(device, requested, NOTHING)) == expected


def test_a_measuring_node_is_asked_for_by_its_label_alone():
    requested = HardwareRequest(["cpu:x86-64-v3"], measuring_nodes=["role=timing", "some-host"])
    found = Resources(cores=[], gpus=[], absent_names=requested.measuring_nodes)
    for needs in (for_missing_hardware(requested, found), for_lost_device(CpuSpec("cpu:x86-64-v3"), requested, found)):
        (request,) = NewNodes().unmet(needs, [node("a", CPU=8)])
        assert request.labels == (("role", "timing"),)


def test_the_accelerator_types_are_rays_and_the_targets_ours():
    known = {value for value in vars(accelerators.accelerators).values() if isinstance(value, str)}
    for target, names in autoscaling._ACCELERATOR_TYPES.items():
        assert gpu_target(target).name == target and set(names) <= known
