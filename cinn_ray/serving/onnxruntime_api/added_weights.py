"""Noticing the weights that `SessionOptions.add_initializer` replaces, which onnxruntime lets no one read back."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from cinn_ray.errors import UsageError
from cinn_ray.frontends.onnx import fields
from cinn_ray.frontends.opening import open_model
from cinn_ray.frontends.protobuf_wire import encode_field, encode_number
from cinn_ray.frontends.source import ModelSource

_IR_VERSION, _MODEL_OPSET, _OPSET_VERSION, _OPSET = 8, 8, 2, 15
_EMPTY = (0, 7)  # No real weight has this shape.
_QUIET = {"optimized_model_filepath": "", "enable_profiling": False, "log_severity_level": 4, "intra_op_num_threads": 1}


def refuse_added_weights(model: ModelSource, options: Any) -> None:
    """Raise if the options replace a weight. onnxruntime is asked to run a model that only gives weights so named."""
    library = sys.modules.get("onnxruntime")
    if not library or not isinstance(options, library.SessionOptions):
        return
    source = open_model(model)
    if not (names := source.weight_names):
        return
    before = {name: getattr(options, name) for name in _QUIET}
    try:
        for name, value in _QUIET.items():
            setattr(options, name, value)
        probe = library.InferenceSession(_encode_probe(names), options, ["CPUExecutionProvider"], enable_fallback=0)
        added = {name: it for name, it in zip(names, probe.run(None, {}), strict=True) if it.shape != _EMPTY}
    except Exception as error:  # onnxruntime has a class for each status, and they share no other base.
        is_replaced = "initializer" in str(error)
    else:  # Sessions that only share a weight are given the model's own.
        is_replaced = not all(np.array_equal(values, source.read(name)) for name, values in added.items())
    finally:
        for name, value in before.items():
            setattr(options, name, value)
    if is_replaced:
        raise UsageError(
            "sess_options replaces a weight of the model through add_initializer or add_external_initializers, which "
            "cinn-ray cannot read. Save the model with that weight, or make it an input and feed it."
        )


def _encode_probe(names: Iterable[str]) -> bytes:
    """Encode a model whose outputs are empty initializers with these names."""
    empty = b"".join(encode_number(fields.TENSOR_DIMS, size) for size in _EMPTY)
    empty += encode_number(fields.TENSOR_TYPE, fields.FLOAT)
    graph = b"".join(
        encode_field(fields.GRAPH_INITIALIZER, empty + encode_field(fields.TENSOR_NAME, name.encode()))
        + encode_field(fields.GRAPH_OUTPUT, encode_field(fields.VALUE_NAME, name.encode()))
        for name in names
    )
    opset = encode_field(_MODEL_OPSET, encode_number(_OPSET_VERSION, _OPSET))
    return encode_number(fields.MODEL_IR_VERSION, _IR_VERSION) + opset + encode_field(fields.MODEL_GRAPH, graph)
