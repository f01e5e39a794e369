"""CUDA targets, and the GPUs that run them."""

from importlib.util import find_spec

from cinn_ray.backends.gpu.target import Gpu, GpuTarget
from cinn_ray.backends.target import MAX_BYTE_K, MmaSpec
from cinn_ray.dtypes import DType

WARP = 32
# The multiprocessors of each architecture's best-known model, newest first.
_MULTIPROCESSORS = {121: 48, 120: 170, 103: 148, 100: 148, 90: 132, 89: 128, 87: 16, 86: 80, 80: 108, 75: 40}
# The most shared memory that a block can opt in to.
_SHARED_KIB = {121: 99, 120: 99, 103: 227, 100: 227, 90: 227, 89: 99, 87: 163, 86: 99, 80: 163, 75: 64}
_TEGRA = {87, 88, 101, 110}


def _tensor_cores(version: int) -> tuple[MmaSpec, ...]:
    """Return the matrix instructions that our kernels use on an architecture.

    Triton leaves those of sm_75 unused. Hopper's sums drift half as fast as Ampere's, and TF32's twice as fast.
    """
    if version < 80:
        return ()
    if version == 90:
        name, max_k = "HGMMA", 1024
    elif version // 10 == 10:
        name, max_k = "UTCHMMA", 768
    else:
        name, max_k = "HMMA", 768
    halves = (MmaSpec(name, dtype, DType.F32, max_k) for dtype in (DType.F16, DType.BF16))
    integers = MmaSpec({90: "IGMMA", 100: "UTCIMMA"}.get(version, "IMMA"), DType.I8, DType.I32, MAX_BYTE_K)
    return *halves, MmaSpec(name, DType.F32, DType.F32, max_k // 2, is_tf32=True), integers


def _features(version: int) -> frozenset[str]:
    return frozenset({"async_copy"} if version >= 80 else ())


TARGETS = {
    f"cuda:sm_{version}": GpuTarget(
        name=f"cuda:sm_{version}",
        features=_features(version),
        mma=_tensor_cores(version),
        warp=WARP,
        multiprocessors=count,
        most_shared_bytes=_SHARED_KIB[version] << 10,
    )
    for version, count in _MULTIPROCESSORS.items()
}


def _runs_on(cubin: int, device: int) -> bool:
    """Return whether a cubin for one architecture runs on a device of another.

    A cubin runs on later minor versions of its architecture, but Tegra's GPUs share cubins with no others.
    """
    if cubin in _TEGRA or device in _TEGRA:
        return cubin == device
    return cubin // 10 == device // 10 and cubin <= device


def cuda_gpu(model: str, major: int, minor: int, shared_bytes: int = 0, driver: int = 0) -> Gpu:
    """Describe a GPU from what its driver says, with the targets whose cubins it runs."""
    targets = tuple(f"cuda:sm_{each}" for each in _MULTIPROCESSORS if _runs_on(each, 10 * major + minor))
    return Gpu(
        family="cuda",
        model=model,
        targets=targets,
        architecture=f"sm_{major}{minor}",
        driver=driver,
        shared_bytes=shared_bytes,
    )


def has_bindings() -> bool:
    return bool(find_spec("cuda") and find_spec("cuda.bindings"))
