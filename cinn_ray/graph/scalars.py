"""Scalar inputs: the elements of small integer inputs as dims, so that one plan serves all their values."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache
from math import prod

import numpy as np

from cinn_ray.dtypes import Array, DType
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.folding import Folder
from cinn_ray.graph.node import Node
from cinn_ray.limits import MAX_SCALAR_ELEMENTS
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

_MAX_FORMULA_NODES = 4000  # A size's formula grows tenfold with each Reshape that an input decides.


class ScalarFolder(Folder):
    """A folder that also knows the contents of scalar inputs.

    Only what decides a shape asks it. Kernels that compute with such an input read it as the tensor that it is.
    """

    def __init__(self, builder: GraphBuilder, read_weight: Callable[[str], Array], fixed: Collection[str]) -> None:
        """The inputs named in `fixed` never become dims, since the plan is wanted for one of their values."""
        super().__init__(builder, read_weight)
        self._fixed = fixed

    def contents_given(
        self, node: Node, inputs: Sequence[Node], as_dims: bool, ask: Callable[[str, bool], Exception]
    ) -> Array:
        """Return the contents of a tensor that follows from these inputs, with their values as dims.

        Where that cannot be, raise what `ask` gives for an input's name, and for whether its length would do.
        """
        for each in inputs:
            if not (as_dims and self._can_take(each)):
                raise ask(each.name, False)
            if not all(map(dims.is_static, self._builder.shape(each))):
                raise ask(each.name, True)
            self.take(each)
        if (contents := self.contents(node)) is None:
            raise ask(inputs[0].name, False)
        return contents

    def _can_take(self, node: Node) -> bool:
        """Return whether an input's elements can be dims, at least once its length is known."""
        count = dims.product(self._builder.shape(node))
        is_few = count <= MAX_SCALAR_ELEMENTS if dims.is_static(count) else node.rank == 1
        return is_few and node.dtype.is_integer and node.dtype is not DType.U64 and node.name not in self._fixed

    def take(self, node: Node) -> None:
        """Declare a dim for each element of an input."""
        shape = self._builder.shape(node)
        symbols = self._builder.constraints.declare_elements(node.name, prod(shape))
        self._known[node] = np.array(symbols, object).reshape(shape)

    def input_behind(self, sizes: Iterable[Dim]) -> str | None:
        """Return the name of the first scalar input that one of these sizes depends on."""
        used = {symbol for size in sizes for symbol in dims.signed_symbols(size)}
        elements = self._builder.constraints.elements
        return next((name for name, symbols in elements.items() if not used.isdisjoint(symbols)), None)

    def overgrown_input(self, nodes: Iterable[Node]) -> str | None:
        """Return a scalar input that has made one of these nodes' sizes too long a formula to plan with."""
        if not self._builder.constraints.elements:
            return None
        sizes = (size for node in nodes for size in node.shape)
        return self.input_behind(size for size in sizes if _count_nodes(size) > _MAX_FORMULA_NODES)

    def _could_wrap(self, node: Node, sizes: Sequence[Dim]) -> bool:
        """Return whether an op could overflow. A scalar input may hold any value, so even negating it can."""
        is_arithmetic = node.op in ("add", "sub", "mul", "sum", "prod", "cast", "neg", "abs", "div")
        if is_arithmetic and node.dtype.is_integer and any(map(dims.signed_symbols, sizes)):
            return True
        return super()._could_wrap(node, sizes)


@lru_cache(maxsize=1 << 14)
def _count_nodes(dim: Dim) -> int:
    """Count the nodes of a formula as a tree, without walking a shared part twice."""
    return 1 if dims.is_static(dim) else 1 + sum(map(_count_nodes, dim.args))
