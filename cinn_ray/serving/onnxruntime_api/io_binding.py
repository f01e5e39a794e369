"""onnxruntime's IOBinding and OrtValue, for arrays in host memory."""

import ctypes
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from cinn_ray.dtypes import Array
from cinn_ray.errors import UsageError
from cinn_ray.frontends.onnx.fields import ELEMENT_TYPES
from cinn_ray.frontends.onnx.sessions import disable_telemetry


def is_ort_value(value: object) -> bool:
    return type(value).__name__ == "OrtValue"


def as_ort_values(arrays: Sequence[Array]) -> list[Any]:
    """Wrap arrays in onnxruntime's own class, which a caller who asks for it has installed."""
    disable_telemetry()
    from onnxruntime import OrtValue

    return list(map(OrtValue.ortvalue_from_numpy, arrays))


class IOBinding:
    """The inputs of a call, the outputs that it wants, and the arrays that some of those go into."""

    def __init__(self) -> None:
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Array | None] = {}
        self.results: list[Any] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.inputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.inputs[name] = _array_at(name, device_type, element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Ask for an output. Without a buffer it comes in host memory, whatever device is named."""
        if buffer_ptr is None:
            self.outputs[name] = None
        elif element_type is None or shape is None:
            raise UsageError(f"The buffer of output {name!r} needs its element_type and its shape.")
        else:
            self.outputs[name] = _array_at(name, device_type, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        place = ortvalue.device_name(), ortvalue.element_type(), ortvalue.shape(), ortvalue.data_ptr()
        self.outputs[name] = _array_at(name, *place, owner=ortvalue)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [each.copy() for each in self._results()]

    def get_outputs(self) -> list[Any]:
        return as_ort_values(self._results())

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()
        self.results = None

    def synchronize_inputs(self) -> None:
        """Do nothing, since no work on host memory is ever pending."""

    synchronize_outputs = synchronize_inputs

    def _results(self) -> list[Any]:
        if self.results is None:
            raise UsageError("This binding has no outputs yet. Call run_with_iobinding first.")
        return self.results


def _array_at(
    name: str, device: str, element_type: Any, shape: Sequence[int], address: int, owner: object = None
) -> Array:
    """Return a view of the caller's memory, which keeps `owner` alive. The type is numpy's, or one of ONNX's codes."""
    if device.lower() != "cpu":
        raise UsageError(
            f"{name!r} is bound to memory on {device}, and a binding takes only host memory. Pass the GPU's arrays "
            "themselves to session.model.run(feeds, out=...), which reads and writes them in place."
        )
    if isinstance(element_type, int) and element_type not in ELEMENT_TYPES:
        raise UsageError(f"{name!r} is bound with ONNX's element type {element_type}, which a binding does not take.")
    dtype = ELEMENT_TYPES[element_type].numpy if isinstance(element_type, int) else np.dtype(element_type)
    size: int = prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or (size and not address):
        raise UsageError(f"{name!r} is bound to no valid buffer: its shape is {list(shape)} and its address {address}.")
    if not size:
        return np.empty(shape, dtype)
    memory: Any = (ctypes.c_byte * size).from_address(address)
    memory.owner = owner
    return np.frombuffer(memory, dtype).reshape(shape)
