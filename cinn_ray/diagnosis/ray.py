"""Checking that Ray starts, or that a cluster can be joined, as a job would do it."""

import platform
from importlib.metadata import version

from cinn_ray.backends.cpu.compiler import compile_launcher
from cinn_ray.backends.cpu.target import runnable_targets
from cinn_ray.diagnosis.finding import Finding
from cinn_ray.errors import BuildError
from cinn_ray.scheduler.client import RayJob
from cinn_ray.scheduler.messages import Setup
from cinn_ray.scheduler.placement import HardwareRequest


def check_ray(address: str | None) -> Finding:
    """Start a job with one worker, and report what its runners offer."""
    reached = f"Ray {version('ray')} " + (f"joined the cluster at {address}" if address else "started")
    try:
        launchers = {platform.machine(): compile_launcher()}
    except (BuildError, OSError):  # The compiler's check says why.
        launchers = {}
    # Any node's runner will do, so the target is the one that most can run.
    with RayJob(
        Setup(HardwareRequest([target.name for target in runnable_targets()[-1:]]), launchers, address, workers=1)
    ) as job:
        resources = job.start()
    if resources.cores is None:
        return Finding("warning", f"{reached}, but no runner could be built to ask.", "Mend the compiler first.")
    if not resources.cores:
        raise BuildError(f"{reached}, but no runner answered. {resources.last_error or 'No node has a CPU.'}".strip())
    offers = " and ".join(f"{cores.targets[0]} on {cores.threads} threads" for cores in resources.cores)
    return Finding("ok", f"{reached}, and a runner answered with {offers}.")
