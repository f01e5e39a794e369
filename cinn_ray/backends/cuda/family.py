"""The family of NVIDIA's GPUs."""

from cinn_ray.backends.cuda import compiler
from cinn_ray.backends.cuda.driver import find_gpus
from cinn_ray.backends.cuda.driver_launcher import DriverLauncher
from cinn_ray.backends.cuda.target import TARGETS
from cinn_ray.backends.gpu.family import RAY_GPU, Family
from cinn_ray.backends.headers import read_native

FAMILY = Family(
    name="cuda",
    targets=tuple(TARGETS.values()),
    dialect=read_native("cuda/dialect.h"),
    compile=lambda source, target, may_spill: compiler.compile_kernel(source, target.architecture, may_spill),
    find_devices=find_gpus,
    open=DriverLauncher,
    ray_resource=RAY_GPU,
    suffixes=("cu", "cubin"),
    oldest_driver=compiler.oldest_driver,
    compiler_version=compiler.version,
)
