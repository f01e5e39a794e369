"""onnxruntime as a second opinion on what a graph means. The reference is built by our own reader of ONNX."""

from unittest import mock

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as state

from cinn_ray.graph import contraction_bounds, reference
from cinn_ray.graph.bounds import Bounds, with_rounding_error
from cinn_ray.graph.node import topological
from tests.helpers import expected_bounds

_op_bounds = reference._op_bounds


def assert_onnxruntime_agrees(model, feeds):
    """False where it cannot say: it lacks a kernel, or meets a value for which ONNX defines nothing."""
    if any(array.dtype.name in ("float16", "bfloat16") for array in feeds.values()):
        return False
    undefined = []
    # It adds the terms of a sum one after the other, so its error grows with their number.
    rough = {"with_rounding_error": _roughly_rounded, "MAX_SUM_ULPS": np.inf}
    with (
        mock.patch.multiple(reference, _op_bounds=_watching(undefined), **rough),
        mock.patch.multiple(contraction_bounds, **rough),
    ):
        expected = expected_bounds(model, feeds)
    if undefined:
        return False
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")  # Or sums of bytes saturate on AVX2.
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except (state.NotImplemented, state.InvalidGraph):
        return False
    try:
        outputs = session.run(list(expected), feeds)
    except state.Fail as error:
        # It takes no zero point for each row, no block that is a whole vector, and no grid of one axis.
        if any(it in str(error) for it in ("running MatMulInteger", "uantizeLinear node", "Only 4-D or 5-D")):
            return False
        raise
    for (name, bounds), theirs in zip(expected.items(), outputs, strict=True):
        assert theirs.shape == bounds.low.shape, f"onnxruntime gives {name} the shape {theirs.shape}"
        wrong = ~bounds.admits(theirs)
        assert not wrong.any(), (
            f"onnxruntime's {name}: {theirs[wrong][:4]} is not {bounds.low[wrong][:4]} to {bounds.high[wrong][:4]}"
        )
    return True


def _roughly_rounded(bounds, ulps, dtype):
    """Its functions have small absolute errors, and its formulas differ from ours."""
    exact = with_rounding_error(bounds, max(ulps, 1) * 8, dtype)
    return Bounds(exact.low - 1e-6, exact.high + 1e-6)


def _watching(undefined):
    def apply(node, operands, *sizes):
        result = _op_bounds(node, operands, *sizes)
        if not _is_defined(node, operands, result):
            undefined.append(node)
        return result

    return apply


def _is_defined(node, operands, result):
    """onnxruntime drops NaN in some ops, dies of an integer division by 0, and takes some integers through floats."""
    if node.dtype.is_half:  # It leaves out roundings, even those of a Cast.
        return False
    if node.dtype.is_float:
        return np.isfinite(result.low).all() and np.isfinite(result.high).all()
    if node.op in ("div", "rem", "mod"):
        return not operands[1].holds_zero.any()
    if node.op in ("sum", "prod"):
        magnitude = getattr(np.abs(operands[0].high.astype(float)).clip(1), node.op)(node.attrs)
        return (magnitude < min(node.dtype.limits[1], 2**53)).all()
    if node.op == "cast" and node.inputs[0].dtype.is_float and node.dtype.is_integer:
        low, high = node.dtype.limits
        return _is_quantization(node) or ((operands[0].low >= low) & (operands[0].high < high)).all()
    if node.op in ("shift_left", "shift_right"):
        return (operands[1].high < 8).all()
    return node.op != "pow"


def _is_quantization(cast):
    """The sum of rounded steps and a zero point, whose cast saturates."""
    (total,) = cast.inputs
    if total.op != "add" or total.inputs[0].op != "rint":
        return False
    return any(node.dtype is cast.dtype for node in topological(total.inputs[1:]))
