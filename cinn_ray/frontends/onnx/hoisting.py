"""Turning the weights of inner graphs and inlined functions into weights of the main graph."""

from collections.abc import Container

import onnx

from cinn_ray.frontends.onnx.fields import marked_name
from cinn_ray.frontends.onnx.topology import graphs_of, op_name, rename


def hoist_weights(graph: onnx.GraphProto, weights: Container[str], is_deep: bool = False) -> None:
    """Remove each marked initializer and Constant, and let its readers take its weight from outside.

    Subgraphs keep theirs unless `is_deep` is set, since some of onnxruntime's optimizers fail on outer weights.
    """
    inputs, names = {value.name for value in graph.input}, {}
    for at, tensor in reversed(list(enumerate(graph.initializer))):
        if (weight := marked_name(tensor.doc_string)) and weight in weights and tensor.name not in inputs:
            names[tensor.name] = weight
            del graph.initializer[at]
    for at, node in reversed(list(enumerate(graph.node))):
        if is_deep:
            for inner in graphs_of(node):
                hoist_weights(inner, weights, is_deep)
        is_constant = op_name(node) == "Constant" and len(node.attribute) == len(node.output) == 1
        if is_constant and (weight := marked_name(node.attribute[0].t.doc_string)) and weight in weights:
            names[node.output[0]] = weight
            del graph.node[at]
    if not names:
        return
    for node in graph.node:
        rename(node, names)
    outputs = dict.fromkeys(value.name for value in graph.output if value.name in names)
    graph.node.extend(onnx.helper.make_node("Identity", [names[name]], [name]) for name in outputs)
