"""ONNX's own node tests, as far as they are single nodes with ops, types and opsets that the front end takes."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from cinn_ray.frontends.onnx.converters import CONVERTERS, OLDEST_OPSET
from cinn_ray.frontends.onnx.outline import ELEMENT_TYPES
from tests.helpers import build

# The inputs that decide a shape. The cases feed them at run time, where real models hold constants.
_SHAPE_INPUTS = {
    "ConstantOfShape": [0], "Expand": [1], "OneHot": [1], "Pad": [1, 3], "Range": [0, 1, 2], "Reshape": [1],
    "Slice": [1, 2, 3, 4], "Split": [1], "Squeeze": [1], "Tile": [1], "Unsqueeze": [1],
    **{name: [1] for name in CONVERTERS if name.startswith("Reduce")},
}  # fmt: skip

# These ask LogSoftmax for relative accuracy in results within 1e-7 of zero; docs/models.md states the limit.
_NOT_MET = "small_log_probability"


@cache
def supported_cases():
    def is_supported(model):
        types = [value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)]
        (node, *others), opset = model.graph.node, model.opset_import[0].version
        return (
            not (others or node.domain)
            and node.op_type in CONVERTERS
            and all(code in ELEMENT_TYPES for code in types)
            and (opset >= OLDEST_OPSET or onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version <= opset)
        )

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if is_supported(case.model) and _NOT_MET not in case.name]


def check_case(case):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.opset_import[0].version = max(model.opset_import[0].version, OLDEST_OPSET)
    ((inputs, expected),) = ([[_array(value) for value in side] for side in pair] for pair in case.data_sets[:1])
    feeds = {value.name: array for value, array in zip(model.graph.input, inputs, strict=True)}
    for node in model.graph.node:
        for name in (name for slot, name in enumerate(node.input) if slot in _SHAPE_INPUTS.get(node.op_type, ())):
            if name in feeds:
                model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
    for got, want in zip(build(model).run(feeds).values(), expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), case.name
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want, err_msg=case.name)
        else:
            # As ONNX's own runner does, allow bfloat16 two of its steps.
            rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, case.atol, err_msg=case.name)


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
