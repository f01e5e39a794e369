"""All that we ask of PyTorch about its GPUs. Tests put an emulated GPU in its place."""

from functools import cache
from typing import Any

import torch

from cinn_ray.backends.cuda.driver import LEGACY_STREAM
from cinn_ray.errors import DeviceError
from cinn_ray.errors.quoting import warn
from cinn_ray.runtime.host import find_host


@cache
def is_usable_gpu(device: Any) -> bool:
    """Return whether our kernels can run on a device's tensors. ROCm's devices are called "cuda" too."""
    if device.type != "cuda" or torch.version.hip:
        return False
    try:
        find_host("cuda", ordinal(device), ())
    except DeviceError as error:
        warn(f"cinn_ray cannot use {device}. {error}", stacklevel=1)
        return False
    return True


def ordinal(device: Any) -> int:
    """Return the driver's number for a tensor's device."""
    return int(device.index or 0)


def current_stream(device: Any) -> int:
    """Return this thread's stream on a device. In a backward pass, autograd has set that of the forward op."""
    return int(torch._C._cuda_getCurrentRawStream(device.index)) or LEGACY_STREAM


def allows_tf32() -> bool:
    """Return whether float32 products may use TF32. `allow_tf32` and `set_float32_matmul_precision` set this too."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


# PyTorch's allocator reuses a block only in the order of the current stream, and a capture gets a pool of its own.
empty_strided = torch.empty_strided
full = torch.full
