"""`cinn_ray.Group`, a model that is built in Python and not read from a file."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from cinn_ray.dtypes import Array
from cinn_ray.errors import ModelError
from cinn_ray.frontends.builder.draft import Draft, Size, read_axes, read_dtype, whole_number
from cinn_ray.frontends.builder.tensor import Operand, Tensor, node_of, nodes_of
from cinn_ray.frontends.graph_keys import key_of_graph
from cinn_ray.frontends.source import ReadWeight, Source
from cinn_ray.graph.node import Graph, Node


class Group(Source):
    """A computation written by hand, which `load`, `warm` and `KernelDatabase` take like a model."""

    def __init__(self, name: str = "group") -> None:
        self.label = str(name)
        self._draft = Draft()
        self._input_names: set[str] = set()
        self._weights: dict[str, Array] = {}
        self._outputs: dict[str, Node] = {}

    def input(self, name: str, shape: Sequence[Size], dtype: Any = "float32") -> Tensor:
        """Add an input. A name in the shape is a dynamic dim, and axes with one name have one size in every call."""
        with self._draft.step(f"input {name!r}"):
            _check_name(name, self._input_names)
            if not isinstance(shape, list | tuple):
                raise ModelError(f"its shape must be a list such as ['rows', 768], not {shape!r}")
            node = self._draft.input(name, read_dtype(dtype), list(map(_declared_size, shape)))
        self._input_names.add(name)
        return Tensor(self._draft, node)

    def weight(self, values: Array) -> Tensor:
        """Add a copy of an array. It is data, so other values share the same kernels."""
        with self._draft.step("weight"):
            if not isinstance(values, np.ndarray | np.generic):
                raise ModelError(
                    f"it takes a numpy array, whose type is then the tensor's, not a {type(values).__name__}"
                )
            name, dtype = str(len(self._weights)), read_dtype(values.dtype.name)
        self._weights[name] = np.array(values, dtype.numpy, order="C")
        return Tensor(self._draft, self._draft.weight(name, dtype, values.shape))

    def output(self, name: str, tensor: Tensor) -> None:
        """Make a tensor an output of the group, under this name."""
        with self._draft.step(f"output {name!r}"):
            _check_name(name, self._outputs)
            self._outputs[name] = node_of(self._draft, tensor)

    def size(self, dim: Size) -> Tensor:
        """Return a dim's size in the call, as an int64 scalar."""
        with self._draft.step("size"):
            return Tensor(self._draft, self._draft.dim(self._draft.size(dim)))

    def arange(self, stop: Size) -> Tensor:
        """Return the integers from 0 up to, but not including, a size."""
        with self._draft.step("arange"):
            return Tensor(self._draft, self._draft.iota(self._draft.size(stop)))

    def where(self, condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
        g = self._draft
        with g.step("where", condition, if_true, if_false):
            return Tensor(g, g.apply("select", node_of(g, condition), *nodes_of(g, [if_true, if_false])))

    def concat(self, tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
        g = self._draft
        with g.step("concat", tensors):
            if not isinstance(tensors, list | tuple) or not tensors:
                raise ModelError("it takes a list of one or more tensors")
            nodes = [node_of(g, tensor) for tensor in tensors]
            return Tensor(g, g.concat(nodes, *read_axes([axis], nodes[0].rank)))

    @property
    def graph_key(self) -> str:
        """A digest of the graph, with each corrected op spelled by its plain formula as stored keys have it."""
        return key_of_graph(self._finish(self._draft.with_plain_forms(self._outputs)), with_output_names=True)

    def corrected_ops(self) -> list[str]:
        """Return the ops that release 0.1.0 computed by their plain, less stable formulas."""
        return self._draft.corrected_ops

    def read(self, name: str) -> Array:
        return self._weights[name]

    def graph(self, read_weight: ReadWeight) -> Graph:
        return self._finish(self._outputs)

    def _finish(self, outputs: dict[str, Node]) -> Graph:
        if not outputs:
            raise ModelError(f"Group {self.label!r} has no outputs. Name one with group.output(name, tensor).")
        return self._draft.finish(outputs)


def _check_name(name: object, taken: Container[str]) -> None:
    if not isinstance(name, str) or not name:
        raise ModelError("its name comes first, and must be a string")
    if name in taken:
        raise ModelError("the group already has one of that name")


def _declared_size(size: object) -> Size:
    if isinstance(size, str) and size.isidentifier():  # Anything else could be mistaken for a computed size.
        return size
    rule = "a size is a whole number from 0, or a name such as 'rows' for a dynamic dim"
    if (number := whole_number(size, rule)) < 0:
        raise ModelError(f"{rule}, not {number}")
    return number
