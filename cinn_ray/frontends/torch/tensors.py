"""Tensors as arrays and arrays as tensors, over the same memory."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from cinn_ray.dtypes import Array, DType

DTYPES = {getattr(torch, dtype.value): dtype for dtype in DType}


def to_array(value: Any) -> Array:
    """A Python number becomes an array of rank 0."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if value.is_neg() or value.is_conj() or value._is_zerotensor():  # Its memory does not hold its values.
        value = value.clone()
    elif not value.requires_grad and value.untyped_storage().resizable():
        # `numpy` fixes a storage's size for good, so it gets a stand-in. Parameters refuse `resize_` in any case.
        value = from_dlpack(to_dlpack(value))
    is_bfloat = value.dtype is torch.bfloat16
    array: Array = (value.detach().view(torch.int16) if is_bfloat else value).numpy(force=True)
    return array.view(DType.BF16.numpy) if is_bfloat else array


def to_tensor(array: Array) -> Any:
    if array.dtype.kind == "V":  # numpy's kind for bfloat16.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
