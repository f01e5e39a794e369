"""Corrected ops in the models whose key is a digest of their graph.

Stored keys spell a norm or a floor division by its plain formula, and a model whose key changed would not find its
stored plans. So each is built twice: in its stable form, to be computed, and plainly, to be keyed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cinn_ray.frontends.spelled_out_norms import find_layer_norm
from cinn_ray.graph import norms, numpy_like
from cinn_ray.graph.builder import GraphBuilder, Operand
from cinn_ray.graph.composites import inverse_root, mean, square
from cinn_ray.graph.node import Node, postorder


class KeyedBuilder(GraphBuilder):
    """A builder whose formulas are the stable ones, and which remembers the plain form of each."""

    def __init__(self) -> None:
        super().__init__()
        self.corrected_ops: list[str] = []  # These name the model's ops that have two forms.
        self._plain_forms: dict[Node, Node] = {}
        # A node is named after the op that first made it, and names are in the key. So the forms share no pool.
        self._stable = GraphBuilder()
        self._stable.constraints = self.constraints

    def standardize(self, x: Node, axes: Sequence[int], epsilon: Operand) -> Sequence[Node]:
        average, deviation, variance = self._plain_moments(x, axes)
        factor = inverse_root(self, variance, epsilon)
        plain = self.apply("mul", deviation, factor), average, factor
        return self._keyed_as(norms.standardize(self._stable, x, axes, epsilon), plain)

    def rms_normalize(self, x: Node, axes: Sequence[int], epsilon: Operand) -> Node:
        plain = self.apply("mul", x, inverse_root(self, mean(self, square(self, x), axes), epsilon))
        return self._keyed_as([norms.rms_normalize(self._stable, x, axes, epsilon)], [plain])[0]

    def l2_norm(self, x: Node, axes: Sequence[int], plain: Node) -> Node:
        """Return the stable norm for a square root of a sum of squares, which is built already as `plain`."""
        norm = self._stable.reshape(norms.l2_norm(self._stable, x, axes, keepdims=True), plain.shape)
        return self._keyed_as([norm], [plain])[0]

    def div_or_mul(self, op: str, left: Node, right: Node) -> Node:
        """Apply the op, or return the stable layer norm that it completes."""
        plain = self.apply(op, left, right)
        norm = find_layer_norm(self, op, left, right)
        return self._keyed_as(norms.standardize(self._stable, *norm)[:1], [plain])[0] if norm else plain

    def biased_variance_and_mean(self, x: Node, axes: Sequence[int]) -> Sequence[Node]:
        average, _, variance = self._plain_moments(x, axes)
        moments = norms.moments(self._stable, x, axes)
        return self._keyed_as([moments.variance(self._stable), moments.mean], [variance, average])

    def floor_divide(self, left: Node, right: Node) -> Node:
        if not left.dtype.is_float:
            return numpy_like.floor_divide(self, left, right)
        quotient, multiple = self.apply("div", left, right), self.apply("sub", left, self.apply("mod", left, right))
        whole = self.apply("rint", self.apply("div", multiple, right))
        plain = self.apply("select", self.apply("equal", right, 0), quotient, whole)
        return self._keyed_as([numpy_like.floor_divide(self._stable, left, right)], [plain])[0]

    def with_plain_forms(self, outputs: Mapping[str, Node]) -> dict[str, Node]:
        """Return a copy of the outputs in which each corrected op has its plain form, for the key."""

        def operands(node: Node) -> Sequence[Node]:
            return [self._plain_forms[node]] if node in self._plain_forms else node.inputs

        copies: dict[Node, Node] = {}
        for node in postorder(outputs.values(), operands):
            inputs = tuple(copies[operand] for operand in operands(node))
            if node in self._plain_forms:
                copies[node] = inputs[0]
            else:
                copies[node] = node if inputs == node.inputs else replace(node, inputs=inputs)
        return {name: copies[node] for name, node in outputs.items()}

    def _plain_moments(self, x: Node, axes: Sequence[int]) -> tuple[Node, Node, Node]:
        """Return the mean, the deviations and the variance by their plain formulas."""
        average = mean(self, x, axes)
        deviation = self.apply("sub", x, average)
        return average, deviation, mean(self, square(self, deviation), axes)

    def _keyed_as(self, results: Sequence[Node], plain: Sequence[Node]) -> Sequence[Node]:
        """Record the plain form of each of an op's results, and return the results."""
        self._plain_forms.update(zip(results, plain, strict=True))
        self.corrected_ops.append(self.constraints.origin)
        return results
