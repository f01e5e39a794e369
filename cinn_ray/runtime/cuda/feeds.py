"""Reading a caller's arrays and stream, whichever library they come from."""

import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from cinn_ray.backends.cuda.driver import LEGACY_STREAM, bindings, call
from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import InputError, UsageError
from cinn_ray.formats.gpu_manifest import MAX_ACCESS_BYTES
from cinn_ray.formats.plan import InputSpec, Plan
from cinn_ray.runtime.cuda.arrays import Stream, download, order_streams
from cinn_ray.runtime.cuda.dlpack import ON_GPU, ON_HOST, View, host_array, read_capsule
from cinn_ray.runtime.feeds import input_names, order_feeds, typed_array

_PER_THREAD_STREAM = 2
_SIZES = {dtype.value: dtype.size for dtype in DType}


def read_stream(stream: Any) -> Stream:
    """Return the `stream` argument of `run` as a handle together with its owner."""
    if stream is None:
        return Stream(LEGACY_STREAM, None)
    handle = getattr(stream, "cuda_stream", None)  # PyTorch's streams have this.
    if handle is None:
        handle = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else stream
        handle = getattr(handle, "ptr", getattr(handle, "handle", handle))  # CuPy's and PyCUDA's have these.
    if type(handle) is not int or handle < 0:
        raise UsageError(f"stream must be a CUDA stream or its handle as an integer, not {stream!r}.")
    if handle == _PER_THREAD_STREAM:
        raise UsageError(
            "The per-thread default stream would mean another stream to whoever reads the outputs. Create one."
        )
    return Stream(handle or LEGACY_STREAM, stream)


def read_device_feeds(plan: Plan, feeds: Mapping[str, object], ordinal: int, stream: int) -> list[Array | View]:
    """Return each input as it lies: an array on the host, or a view on the GPU that is ready for work on the stream."""
    values = order_feeds(input_names(plan), feeds)
    labels = [f"Input {spec['name']!r}" for spec in plan["inputs"]]
    inputs: list[Array | View] = []
    for spec, shared in zip(plan["inputs"], share_arrays(labels, values, ordinal, stream), strict=True):
        inputs.append(check_dtype(spec, shared) if isinstance(shared, View) else typed_array(spec, shared))
    return inputs


def check_dtype(spec: InputSpec, view: View) -> View:
    if view.dtype != spec["dtype"]:
        raise InputError(f"Input {spec['name']!r} must be {spec['dtype']}, but is {view.dtype}. Convert it first.")
    return view


def share_arrays(labels: Sequence[str], values: Iterable[object], ordinal: int, stream: int) -> list[object]:
    """Return a View of each value that is on the GPU, ordered before the stream, and else something for numpy to read.

    An error about a value starts with its label.
    """
    found = []
    torch, is_from_torch = sys.modules.get("torch"), False
    for label, value in zip(labels, values, strict=True):
        shared: object
        try:
            if torch and _is_plain_tensor(torch, value):
                shared, is_from_torch = _tensor_view(value), True
            else:
                shared = _share(value, stream)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{label} cannot be shared: {error}") from error
        if isinstance(shared, View) and shared.device not in (None, ordinal):
            raise InputError(f"{label} is on GPU {shared.device}, and the model on GPU {ordinal}. Move it there.")
        found.append(shared)
    if is_from_torch:
        follow_pytorch(ordinal, stream)
    return found


def peek_at_tensors(names: Sequence[str], feeds: Mapping[str, Any]) -> tuple[Hashable, list[int]]:
    """Return a key of all that checking the feeds depends on, and their addresses.

    The key is None unless all feeds are PyTorch's plain tensors.
    """
    torch, traits, addresses = sys.modules.get("torch"), [], []
    if not torch or type(feeds) is not dict or len(feeds) != len(names):
        return None, []
    for name in names:
        tensor: Any = feeds.get(name)
        if not _is_plain_tensor(torch, tensor):
            return None, []
        address = tensor.data_ptr()
        addresses.append(address)
        traits.append((tensor.shape, tensor.dtype, tensor.get_device(), address % MAX_ACCESS_BYTES))
    return tuple(traits) or None, addresses


def follow_pytorch(ordinal: int, stream: int) -> None:
    """Have the stream wait for PyTorch's current one. Asking for that in public takes as long as a small kernel."""
    order_streams(sys.modules["torch"]._C._cuda_getCurrentRawStream(ordinal) or LEGACY_STREAM, stream)


def _is_plain_tensor(torch: Any, value: Any) -> bool:
    """Return whether a tensor can be read directly. PyTorch's __dlpack__ takes longer than a small kernel runs."""
    return (
        type(value) is torch.Tensor
        and value.is_cuda
        and value.is_contiguous()
        and not (value.requires_grad or value.is_neg())
    )


def _tensor_view(tensor: Any) -> View:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return View(tensor.data_ptr(), tuple(tensor.shape), None, dtype, tensor, tensor.get_device())


def _share(value: Any, stream: int) -> object:
    """Return a view of what is on a GPU, and else something for numpy to read."""
    if type(value) is np.ndarray:
        return value
    if hasattr(value, "is_neg") and value.is_neg():  # PyTorch would export the tensor's memory without its sign.
        raise ValueError("it is a negated view. Give tensor.resolve_neg().")
    if hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray):
        kind, device = value.__dlpack_device__()
        if kind in ON_GPU:
            return read_capsule(value.__dlpack__(stream=stream), device)
        if kind not in ON_HOST:
            raise ValueError("it is neither on an NVIDIA GPU nor on the host.")
        return host_array(read_capsule(value.__dlpack__()))
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        return value
    if interface.get("mask") is not None:
        raise ValueError("it has a mask.")
    (address, is_read_only), shape = interface["data"], tuple(interface["shape"])
    order_streams(interface.get("stream") or stream, stream)
    attribute = bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    device = call("cuPointerGetAttribute", attribute, address) if all(shape) else None
    return View(
        address, shape, interface.get("strides"), _dtype_name(interface["typestr"]), value, device, not is_read_only
    )


def _dtype_name(typestr: str) -> str:
    dtype = np.dtype(typestr)
    if dtype == "V2":  # The protocol has no spelling for bfloat16, which goes as two raw bytes.
        return DType.BF16
    return dtype.name if dtype.isnative else dtype.str


def is_dense(view: View) -> bool:
    """Return whether a view is contiguous and aligned to its elements, as kernels need it."""
    return not all(view.shape) or (view.address % _SIZES[view.dtype] == 0 and is_contiguous(view))


def is_contiguous(view: View) -> bool:
    if not view.strides or not all(view.shape):
        return True
    step = _SIZES[view.dtype]
    for size, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if size != 1 and stride != step:
            return False
        step *= size
    return True


def address_range(view: View) -> tuple[int, int]:
    """Return the address of the first byte of a view that is not empty, and the address after its last."""
    element_bytes = _SIZES[view.dtype]
    if not view.strides:
        return view.address, view.address + prod(view.shape) * element_bytes
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    start = view.address + sum(min(reach, 0) for reach in reaches)
    return start, start + sum(map(abs, reaches)) + element_bytes


def gather_on_host(view: View, stream: int) -> Array:
    """Return a contiguous copy on the host of a view, which may be strided or misaligned."""
    if not all(view.shape):
        return np.empty(view.shape, DType(view.dtype).numpy)
    start, end = address_range(view)
    raw = np.empty(end - start, np.uint8)
    download(start, raw, stream)
    call("cuStreamSynchronize", stream)
    return np.ndarray(view.shape, DType(view.dtype).numpy, raw, view.address - start, view.strides or None).copy()
