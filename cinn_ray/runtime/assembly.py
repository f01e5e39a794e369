"""Choosing the executor that runs a plan on a host, and giving it the means to load kernels."""

from cinn_ray.backends.cpu.launcher import CpuKernel, NativeKernel, load_launcher
from cinn_ray.backends.gpu.families import gpu_target
from cinn_ray.backends.targets import CUDA, family_name
from cinn_ray.compat.library_calls import (
    MAX_OPENBLAS_POOL,
    CublasCall,
    OpenBlasCall,
    StoredMatmulCall,
    limit_openblas_callers,
)
from cinn_ray.compat.plans import MATMUL, calls_library
from cinn_ray.formats.plan import Plan
from cinn_ray.formats.records import StoredKernel
from cinn_ray.runtime.cpu.model import CpuModel
from cinn_ray.runtime.dispatch import KernelTable
from cinn_ray.runtime.executor import AnyExecutor
from cinn_ray.runtime.gpu.programs import GpuKernel, LoadedBinary
from cinn_ray.runtime.host import Host
from cinn_ray.runtime.model import Stats
from cinn_ray.runtime.packing import Weights


def native_model(
    plan: Plan, weights: Weights, kernels: KernelTable, launcher: bytes, host: Host, stats: Stats
) -> AnyExecutor:
    """Return the host's executor for a plan without partitions. `launcher` is the binary that runs a CPU's programs."""
    if not host.is_gpu:
        return _cpu_model(plan, weights, kernels, launcher, host, stats)
    if family_name(host.targets[0]) == CUDA:
        return _cuda_model(plan, weights, kernels, host, stats)
    return _gpu_model(plan, weights, kernels, host, stats)


def _cpu_model(
    plan: Plan, weights: Weights, kernels: KernelTable, code: bytes, host: Host, stats: Stats
) -> AnyExecutor:
    launcher = load_launcher(code)

    def load(kernel: StoredKernel) -> CpuKernel:
        return OpenBlasCall(launcher) if kernel.fusion_hash == MATMUL else NativeKernel(kernel.binary.code)

    execute, threads = launcher.run_with_openmp if host.uses_openmp else launcher.run, host.threads
    if calls_library(plan):
        execute, threads = limit_openblas_callers(execute), min(threads, MAX_OPENBLAS_POOL)
    return CpuModel(plan, weights, kernels, execute, launcher.rest, load, threads, host.stored_names[0], stats)


def _cuda_model(plan: Plan, weights: Weights, kernels: KernelTable, host: Host, stats: Stats) -> AnyExecutor:
    from cinn_ray.backends.cuda.cublaslt import cublaslt_in
    from cinn_ray.backends.cuda.driver import Module, primary_context
    from cinn_ray.runtime.cuda.model import CudaModel

    context, target = primary_context(host.ordinal), host.stored_names[0]
    with context:  # A missing cuBLAS shows now, and not at the first request.
        library = CublasCall(context) if calls_library(plan) else None

    def load(kernel: StoredKernel) -> GpuKernel:
        if library and kernel.fusion_hash == MATMUL:
            return library
        return LoadedBinary(Module(context, kernel.binary.code), cublaslt_in(context))

    return CudaModel(plan, weights, kernels, context, load, target, stats)


def _gpu_model(plan: Plan, weights: Weights, kernels: KernelTable, host: Host, stats: Stats) -> AnyExecutor:
    from cinn_ray.backends.gpu.device import open_gpu
    from cinn_ray.runtime.gpu.model import GpuModel

    gpu = open_gpu(family_name(host.targets[0]), host.ordinal)

    def load(kernel: StoredKernel) -> GpuKernel:
        if kernel.fusion_hash == MATMUL:
            return StoredMatmulCall(gpu.load(kernel.binary.code), gpu_target(kernel.target))
        return LoadedBinary(gpu.load(kernel.binary.code))

    return GpuModel(plan, weights, kernels, gpu, load, host.stored_names[0], stats)
