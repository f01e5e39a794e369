"""Shape arithmetic: the contents of small tensors as dim expressions, found while the graph is built."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
import sympy

from cinn_ray.dtypes import Array, DType
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.node import Node, postorder
from cinn_ray.graph.ops import GATHERS, OPS, Kind
from cinn_ray.limits import MAX_DIM
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

_MAX_ELEMENTS = 256
_MAX_COMPARED_ELEMENTS = 2**18  # Each load reads such a weight once more, for its digest.
_MAX_EXACT_FLOAT = 2**24
_MAX_DENOMINATOR = 256  # The denominator of a folded float must divide this.
_GROWING_OPS = ("add", "sub", "mul", "sum", "prod", "cast")
# Folded arithmetic must not wrap for dims up to these. Each call checks that of int32, so a usual size will do there.
_MAX_ASSUMED_DIM = {DType.I32: 2**12, DType.I64: MAX_DIM}


def _less(left: Dim, right: Dim) -> Dim:
    return dims.is_negative_flag(left - right)


def _divide(left: Dim, right: Dim) -> Dim:
    """Divide dims and round towards zero, as integer tensors do."""
    sign = (1 - 2 * _less(left, 0)) * (1 - 2 * _less(right, 0))
    return sign * dims.floor_divide(dims.maximum(left, -left), dims.maximum(right, -right))


def _floor(value: Dim) -> Dim:
    return dims.floor_divide(*sympy.fraction(sympy.together(value)))


def _equal(left: Dim, right: Dim) -> Dim:
    if dims.is_nonnegative(left - right - 1) or dims.is_nonnegative(right - left - 1):
        return 0
    return 1 - _less(left, right) - _less(right, left)


# Truth values are the dims 0 and 1.
_RULES: dict[str, Callable[..., Dim]] = {
    "add": lambda left, right: left + right,
    "sub": lambda left, right: left - right,
    "mul": lambda left, right: left * right,
    "div": _divide,
    "rem": lambda left, right: left - right * _divide(left, right),
    "mod": lambda left, right: left - right * dims.floor_divide(left, right),
    "neg": lambda value: -value,
    "abs": lambda value: dims.maximum(value, -value),
    "maximum": dims.maximum,
    "minimum": dims.minimum,
    "less": _less,
    "less_equal": lambda left, right: 1 - _less(right, left),
    "equal": _equal,
    "select": lambda condition, left, right: condition * left + (1 - condition) * right,
}
_EXACT_FLOAT_RULES: dict[str, Callable[..., Dim]] = {
    **{name: _RULES[name] for name in ("add", "sub", "mul", "neg")},
    "cast": lambda value: value,
    "div": lambda left, right: left / right,
    "floor": _floor,
    "ceil": lambda value: -_floor(-value),
}
_BOOL_RULES: dict[str, Callable[..., Dim]] = {"not": lambda flag: 1 - flag, "and": dims.minimum, "or": dims.maximum}
# Each reduction is a rule above, with its identity.
_REDUCTIONS: dict[str, tuple[str, int | None]] = {
    "sum": ("add", 0), "prod": ("mul", 1), "max": ("maximum", None), "min": ("minimum", None),
}  # fmt: skip


class Folder:
    """Finds the contents of small tensors while the graph is built, so that shapes can depend on them.

    Known contents are ordinary arrays where they are numbers, and object arrays where they hold dims.
    """

    def __init__(
        self, builder: GraphBuilder, read_weight: Callable[[str], Array], max_elements: int = _MAX_ELEMENTS
    ) -> None:
        self._max_elements = max_elements
        self._builder = builder
        self._read_weight = read_weight
        self._known: dict[Node, Array | None] = {}
        self._may_wrap: dict[Node, list[Node]] = {}  # These steps to a node's contents could overflow.

    def contents(self, root: Node) -> Array | None:
        """Return a tensor's contents, or None if it depends on input data or is too large to be a shape.

        Dims do not wrap, so a call in which the model's own arithmetic would is refused.
        """
        if (contents := self._find(root)) is not None:
            for node in self._may_wrap.get(root, ()):
                self._require_to_fit(node, self._known[node])
        return contents

    def folded(self, node: Node) -> Node | None:
        """Return the result of integer shape arithmetic as a plain node, or None if it is not known.

        Arithmetic that could overflow stays as it is, for a kernel to wrap.
        """
        contents = None if node.dtype.is_float else self._find(node)
        if contents is None:
            return None
        return node if self._may_wrap.get(node) else self.tensor(np.asarray(contents), node.dtype)

    def is_all(self, root: Node, number: int) -> bool:
        """Return whether a tensor is known to hold one number everywhere. It may be far larger than a shape."""
        nodes = postorder([root], lambda node: node.inputs if OPS[node.op].kind < Kind.REDUCTION else ())
        if any(node.op == "input" or OPS[node.op].kind >= Kind.REDUCTION for node in nodes):
            return False  # No weight is read in vain, since the plan would then serve only its values.
        contents = Folder(self._builder, self._read_weight, _MAX_COMPARED_ELEMENTS)._find(root)
        return contents is not None and bool(np.all(contents == number))

    def _find(self, root: Node) -> Array | None:
        """Evaluate a node and all that it needs, each only once."""
        for node in postorder([root], lambda node: node.inputs if self._needs_evaluation(node) else ()):
            if node not in self._known:
                self._known[node] = self._evaluate(node) if self._needs_evaluation(node) else None
        return self._known[root]

    def unknown_inputs(self, root: Node, only_shapes: bool = False) -> list[Node]:
        """Return the inputs whose values would make a node's contents known, if they are small and suffice.

        With `only_shapes`, return none if one looks like data: such an input would get a new plan on every call.
        """

        bare = root.inputs[0] if root.op == "cast" else root
        if bare.op == "input":  # It may even be a float, such as a Range's limit, or a shape of unknown length.
            return [bare] if self._is_small(bare) or bare.rank == 1 else []
        nodes = postorder([root], lambda node: node.inputs if self._is_small(node) else ())
        inputs = [node for node in nodes if node.op == "input"]
        varying = set(inputs)
        varying.update(node for node in nodes if not varying.isdisjoint(node.inputs))
        is_data = any(node.rank > 1 and set(node.shape) != {1} for node in inputs)
        is_data |= any(OPS[node.op].kind is Kind.REDUCTION for node in varying)
        if only_shapes and is_data:
            return []
        return inputs if all(map(self._is_small, nodes)) and not any(node.dtype.is_float for node in inputs) else []

    def tensor(self, contents: Array, dtype: DType) -> Node:
        """Return the plainest node with these contents."""
        g = self._builder
        if contents.dtype != object or not contents.size:
            return g.literal(contents.astype(dtype.numpy))
        elements = [g.reshape(g.dim(dim, dtype), [1]) for dim in contents.flat]
        return g.reshape(g.concat(elements, 0), contents.shape)

    def _needs_evaluation(self, node: Node) -> bool:
        return self._is_small(node) and node not in self._known

    def _is_small(self, node: Node) -> bool:
        shape = self._builder.shape(node)
        return all(map(dims.is_static, shape)) and prod(shape) <= self._max_elements

    def _evaluate(self, node: Node) -> Array | None:
        """Return a node's contents from those of its operands, or None if they cannot be found."""
        shape = self._builder.shape(node)
        if node.op == "const":
            return np.full(shape, node.value)
        if node.op == "dim":
            return np.full(shape, node.dims[0], object)
        if node.op == "weight":
            return self._read_weight(node.name)
        if OPS[node.op].kind is Kind.SOURCE:
            return self._builder.literals[node.name] if node.op == "literal" else None
        operands = [contents for operand in node.inputs if (contents := self._known[operand]) is not None]
        if len(operands) < len(node.inputs) or not all(map(dims.is_static, node.dims)):
            return None
        if node.op == "scaled_dot":
            return None  # Its row has no function in numpy.
        self._may_wrap[node] = list(dict.fromkeys(it for each in node.inputs for it in self._may_wrap.get(each, ())))
        if all(operand.dtype != object for operand in operands):
            return _fold_numbers(node, operands, shape)
        has_floats = any(each.dtype.is_float for each in (node, *node.inputs))
        if has_floats and not OPS[node.op].movement:
            return self._through_floats(node, operands)
        result = _fold_dims(node, operands, shape)
        if result is None or has_floats:
            return result
        sizes = [dims.canonical(dim) for dim in np.asarray(result, object).flat]
        if self._could_wrap(node, sizes):
            self._may_wrap[node].append(node)
        is_known = all(map(dims.is_static, sizes)) and not self._may_wrap[node]
        if node.dtype.size < 8 and node.dtype is not DType.BOOL and not self._may_wrap[node]:
            self._require_to_fit(node, sizes)
        return np.array(sizes, node.dtype.numpy if is_known else object).reshape(shape)

    def _could_wrap(self, node: Node, sizes: Sequence[Dim]) -> bool:
        """Return whether the op that gives these dims could overflow its type."""
        largest = _MAX_ASSUMED_DIM.get(node.dtype, 0) if node.op in _GROWING_OPS else 0
        return largest > 0 and any(self._magnitude_bound(size, largest) > node.dtype.limits[1] for size in sizes)

    def _require_to_fit(self, node: Node, sizes: Any) -> None:
        """Have the plan check that these dims lie within the range of the node's type."""
        for size in np.ravel(np.asarray(sizes, object)):
            self._builder.constraints.require("at_most", int(node.dtype.limits[0]), size, f"to fit {node.dtype}")
            self._builder.constraints.require("at_most", size, int(node.dtype.limits[1]), f"to fit {node.dtype}")

    def _magnitude_bound(self, dim: Dim, largest: int) -> int:
        """Return a bound on a dim's magnitude, given that no symbol and no input's size is over `largest`."""

        def of_factor(factor: Dim) -> int:
            if dims.is_symbol(factor):
                return largest
            bounds = [self._magnitude_bound(argument, largest) for argument in factor.args]
            if isinstance(factor, dims.FloorDiv):
                return bounds[0]
            return min(bounds) if isinstance(factor, dims.Min) and dims.is_nonnegative(factor) else max(bounds)

        def of_product(factors: list[Dim]) -> int:
            is_of_one_input = len(factors) > 1 and any(
                Counter(factors) <= Counter(shape) for shape in self._builder.input_shapes
            )
            return largest if is_of_one_input else prod(map(of_factor, factors))

        return sum(abs(number) * of_product(factors) for number, factors in dims.terms(dim))

    def _through_floats(self, node: Node, operands: list[Array]) -> Array | None:
        """Fold float arithmetic on dims where it cannot round.

        Exporters write `int(n / 2)` and `arange(n, dtype=float)` with floats.
        """
        if node.op not in _EXACT_FLOAT_RULES or node.dtype.is_half or node.dtype is DType.BOOL:
            return None
        numbers = [operand for operand in operands if operand.dtype != object]
        if not all(np.isfinite(each).all() and (each.all() or node.op != "div") for each in numbers):
            return None
        results = []
        for arguments in zip(
            *(map(sympy.Rational, each.ravel().tolist()) if each.dtype != object else each.flat for each in operands),
            strict=True,
        ):
            numerator, denominator = sympy.fraction(sympy.together(_EXACT_FLOAT_RULES[node.op](*arguments)))
            if not denominator.is_Integer or _MAX_DENOMINATOR % denominator:
                return None
            magnitude = dims.maximum(numerator, -numerator)
            self._builder.constraints.require("at_most", magnitude, _MAX_EXACT_FLOAT, "to be exact in float32")
            results.append(
                numerator / denominator if node.dtype.is_float else dims.canonical(_divide(numerator, denominator))
            )
        return np.array(results, object).reshape(operands[0].shape)


def _fold_numbers(node: Node, operands: list[Array], shape: tuple[int, ...]) -> Array:
    """Evaluate an op on operands that hold only numbers."""
    spec = OPS[node.op]
    with np.errstate(all="ignore"):
        if node.op == "cast":
            result = spec.reference(operands[0], node.dtype)
        elif spec.kind is Kind.ELEMENTWISE:
            result = spec.reference(*operands)
        elif spec.kind is Kind.REDUCTION:
            result = spec.reference(operands[0], node.attrs)
        elif spec.kind is Kind.CONTRACTION:  # numpy would accumulate in the operands' type, such as int16 for bytes.
            result = spec.reference([operand.astype(node.dtype.numpy) for operand in operands])
        else:
            result = spec.reference(operands, shape, node.attrs, node.dims)
    return np.asarray(result).astype(node.dtype.numpy)


def _fold_dims(node: Node, operands: list[Array], shape: tuple[int, ...]) -> Array | None:
    """Evaluate an op on operands that hold dims, or return None if it has no rule for those."""
    spec = OPS[node.op]
    if node.op in GATHERS:
        return None if operands[1].dtype == object else spec.reference(operands, shape, node.attrs, node.dims)
    operands = [np.asarray(each.astype(np.int64) if each.dtype == bool else each, object) for each in operands]
    if spec.movement:
        return np.asarray(spec.reference(operands, shape, node.attrs, node.dims), object)
    if node.op in _REDUCTIONS:
        name, identity = _REDUCTIONS[node.op]
        return np.asarray(np.frompyfunc(_RULES[name], 2, 1, identity=identity).reduce(operands[0], node.attrs), object)
    if node.op == "cast":
        if node.dtype is DType.BOOL:
            return np.asarray(np.frompyfunc(lambda dim: 1 - _equal(dim, 0), 1, 1)(operands[0]), object)
        return operands[0] if node.dtype in (DType.I32, DType.I64) else None
    rule = _RULES.get(node.op) or (_BOOL_RULES.get(node.op) if node.dtype is DType.BOOL else None)
    return None if rule is None else np.asarray(np.frompyfunc(rule, len(operands), 1)(*operands), object)
