"""The family of GPUs that HIP programs."""

from cinn_ray.backends.gpu.family import RAY_GPU, Family
from cinn_ray.backends.headers import read_native
from cinn_ray.backends.hip import compiler
from cinn_ray.backends.hip.launcher import TARGETS, HipLauncher, find_gpus

FAMILY = Family(
    name="hip",
    targets=tuple(TARGETS.values()),
    dialect=read_native("hip/dialect.h"),
    compile=lambda source, target, may_spill: compiler.compile_kernel(source, target.architecture, may_spill),
    find_devices=find_gpus,
    open=HipLauncher,
    ray_resource=RAY_GPU,
    suffixes=("hip", "hsaco"),
    compiler_version=compiler.version,
)
