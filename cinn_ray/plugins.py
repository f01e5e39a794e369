"""What a package needs to add a kind of device. It names its `Family` in the entry point group cinn_ray.targets."""

from cinn_ray.backends.gpu.family import Family, Launcher
from cinn_ray.backends.gpu.target import Gpu as Device
from cinn_ray.backends.gpu.target import GpuTarget as Target
from cinn_ray.backends.toolchain import find_program, run_compiler
from cinn_ray.errors import CompileError, DeviceError, OverLimitError

__all__ = [
    "CompileError",
    "Device",
    "DeviceError",
    "Family",
    "Launcher",
    "OverLimitError",
    "Target",
    "find_program",
    "run_compiler",
]
