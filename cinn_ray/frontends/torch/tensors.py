"""Tensors as arrays and arrays as tensors, over the same memory."""

from typing import Any

import numpy as np
import torch

from cinn_ray.dtypes import Array, DType

DTYPES = {getattr(torch, dtype.value): dtype for dtype in DType}


def to_array(value: Any) -> Array:
    """A Python number becomes an array of rank 0."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if value.dtype is torch.bfloat16:
        return to_array(value.detach().view(torch.int16)).view(DType.BF16.numpy)
    array: Array = value.numpy(force=True)
    return array


def to_tensor(array: Array) -> Any:
    if array.dtype.kind == "V":  # numpy's kind for bfloat16.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
