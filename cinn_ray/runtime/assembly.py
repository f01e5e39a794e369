"""The kind of model that runs a plan on a host."""

from cinn_ray.backends.cpu.launcher import load_runner
from cinn_ray.backends.targets import CUDA, family_name
from cinn_ray.runtime.cpu.model import CpuModel
from cinn_ray.runtime.cpu.packing import Weights
from cinn_ray.runtime.dispatch import KernelTable
from cinn_ray.runtime.host import Host
from cinn_ray.runtime.model import NativeModel, Stats
from cinn_ray.runtime.plan import Plan


def native_model(
    plan: Plan, weights: Weights, kernels: KernelTable, runner: tuple[str, bytes], host: Host, stats: Stats
) -> NativeModel:
    """`runner` is a binary after the target that it was built for."""
    target = host.stored_names[0]
    if not host.is_gpu:
        return CpuModel(plan, weights, kernels, load_runner(runner[1]), host.threads, target, stats)
    if family_name(target) == CUDA:
        from cinn_ray.runtime.cuda.model import CudaModel

        return CudaModel(plan, weights.read, kernels, host.ordinal, target, stats)
    from cinn_ray.backends.gpu.device import open_gpu
    from cinn_ray.runtime.gpu.model import GpuModel

    return GpuModel(plan, weights.read, kernels, open_gpu(family_name(target), host.ordinal), runner, target, stats)
