"""The SYCL family. A binary is a host library that carries SPIR-V, which the device's driver finishes."""

from hashlib import sha256

from cinn_ray.backends.gpu.family import Family
from cinn_ray.backends.gpu.target import GpuTarget
from cinn_ray.backends.headers import read_native
from cinn_ray.backends.sycl.launcher import TARGET, SyclLauncher, find_devices
from cinn_ray.backends.toolchain import find_program, run_compiler, version_of

_NEEDED = "Compiling for SYCL needs oneAPI's icpx 2025, which $SYCLCXX can name."
_FLAGS = (
    "-fsycl -std=c++17 -O2 -shared -fPIC -s -w -fvisibility=hidden -fno-strict-aliasing -fp-model=precise "
    "-ffp-contract=off -fno-sycl-id-queries-fit-in-int"
)


def _find_icpx() -> list[str]:
    return find_program("SYCLCXX", ["icpx"], _NEEDED)


def compile_kernel(source: str, target: GpuTarget, may_spill: bool) -> bytes:
    name = f"-DSUBMIT=submit_{sha256(source.encode()).hexdigest()[:16]}"
    return run_compiler([*_find_icpx(), *_FLAGS.split(), name], source, "cpp", _NEEDED)


FAMILY = Family(
    name="sycl",
    targets=(TARGET,),
    dialect=read_native("sycl/dialect.h"),
    compile=compile_kernel,
    find_devices=find_devices,
    open=SyclLauncher,
    ray_resource="sycl",
    suffixes=("cpp", "so"),
    compiler_version=lambda: version_of(*_find_icpx()),
)
