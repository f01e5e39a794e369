"""Tensors as arrays and arrays as tensors, over the same memory."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from cinn_ray.dtypes import Array, DType

DTYPES = {getattr(torch, dtype.value): dtype for dtype in DType}


def holds_its_values(tensor: Any) -> bool:
    """Return whether a tensor's memory holds its values, rather than their negations or nothing."""
    return not (tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())


def to_array(value: Any) -> Array:
    """Return a tensor as an array. A Python number becomes an array of rank 0."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if not holds_its_values(value):
        value = value.clone()
    value = from_dlpack(to_dlpack(value))  # `numpy` fixes a storage's size for good, so it gets a stand-in.
    is_bfloat = value.dtype is torch.bfloat16
    array: Array = (value.view(torch.int16) if is_bfloat else value).numpy()
    return array.view(DType.BF16.numpy) if is_bfloat else array


def to_tensor(array: Array) -> Any:
    if array.dtype.kind == "V":  # This is numpy's kind for bfloat16.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
