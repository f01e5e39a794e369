"""The pool's turns between builders and runners, with slots that start no actor."""

from cinn_ray.backends.gpu.target import Gpu
from cinn_ray.scheduler.messages import Setup
from cinn_ray.scheduler.placement import HardwareRequest
from cinn_ray.scheduler.pool import ActorPool
from cinn_ray.scheduler.slots import State, WorkerSlot

NODE = {"Alive": True, "NodeID": "a", "NodeManagerHostname": "a", "NodeManagerAddress": "a", "Labels": {}}


def test_a_device_on_the_hosts_cores_times_once_the_builders_beside_it_have_finished(monkeypatch):
    device = Gpu(family="cuda", model="on the cores", targets=("cuda:sm_90",), uses_cores=True)

    def start(slot):
        slot.capabilities = None if slot.is_builder else device
        slot.enter(State.IDLE)

    def perform(slot, calls, seconds):
        slot.calls = calls
        slot.enter(State.BUSY)

    monkeypatch.setattr("ray.nodes", lambda: [NODE | {"Resources": {"CPU": 1, "GPU": 1}}])
    monkeypatch.setattr(WorkerSlot, "start", start)
    monkeypatch.setattr(WorkerSlot, "perform", perform)
    pool = ActorPool(Setup(HardwareRequest(["cuda:sm_90"]), {}))
    builder, runner = pool._slots
    builder.enter(State.BUSY)
    pool.time_each(device, print, [("group",)], float("inf"))
    pool._events.get_nowait()()
    pool._assign_runners()
    assert runner.state is State.DRAINING and builder.node.is_paused
    builder.enter(State.IDLE)
    pool._assign_runners()
    assert runner.is_timing and builder.node.is_paused
