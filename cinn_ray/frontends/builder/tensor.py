"""The values of a Group. Each operation adds to its graph at once, so a mistake raises where it is made."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

from cinn_ray.errors import ModelError
from cinn_ray.frontends.builder.draft import Axes, Draft, Size, read_axes, read_dtype, unpacked
from cinn_ray.frontends.builder.indexing import index
from cinn_ray.graph import activations, composites, numpy_like
from cinn_ray.graph.builder import normalize_axis
from cinn_ray.graph.node import Node

Operand: TypeAlias = "Tensor | float"
_Rule: TypeAlias = Callable[..., Node]  # It takes the draft and the operands' nodes.
_Operator: TypeAlias = Callable[["Tensor", Operand], "Tensor"]


def node_of(g: Draft, value: object) -> Node:
    """Return the node behind a tensor, or raise unless it is one of this draft's."""
    if not isinstance(value, Tensor):
        raise ModelError(f"it takes a tensor, not a {type(value).__name__}; pass arrays through Group.weight")
    if value._draft is not g:
        raise ModelError("one of its tensors belongs to another Group")
    return value._node


def nodes_of(g: Draft, operands: Sequence[object]) -> list[Node]:
    """Return the nodes of operands of one type, of which at least one is a tensor and the others numbers."""
    types = list(dict.fromkeys(node_of(g, each).dtype for each in operands if isinstance(each, Tensor)))
    if len(types) != 1:
        raise ModelError("its types differ; convert one with astype" if types else "a number alone has no type")
    return [node_of(g, each) if isinstance(each, Tensor) else g.number(each, types[0]) for each in operands]


def _primitive(op: str) -> _Rule:
    """Return the rule that applies one op of the graph's table."""
    return lambda g, *nodes: g.apply(op, *nodes)


def _on_floats(rule: _Rule) -> _Rule:
    """Return the rule for floats alone. Half types go through float32, as they do in a model's composite ops."""

    def widened(g: Draft, x: Node, *rest: Any) -> Node:
        return g.cast(rule(g, composites.widen(g, _require_float(x)), *rest), x.dtype)

    return widened


def _require_float(x: Node) -> Node:
    if not x.dtype.is_float:
        raise ModelError("it takes floats; convert the tensor with astype")
    return x


def _unary(name: str, rule: _Rule | None = None) -> Callable[["Tensor"], "Tensor"]:
    return lambda x: x._derive(name, rule or _primitive(name))


def _binary(name: str, rule: _Rule, is_swapped: bool = False) -> _Operator:
    def operator(x: "Tensor", other: Operand) -> "Tensor":
        g, operands = x._draft, (other, x) if is_swapped else (x, other)
        with g.step(name, *operands):
            return Tensor(g, rule(g, *nodes_of(g, operands)))

    return operator


def _both_ways(name: str, rule: _Rule | None = None) -> tuple[_Operator, _Operator]:
    """Return an operator's method and its reflected one."""
    return _binary(name, rule or _primitive(name)), _binary(name, rule or _primitive(name), is_swapped=True)


class Tensor:
    """A symbolic value of a Group, with numpy's operators and methods."""

    __array_ufunc__ = None  # This makes numpy leave `array + tensor` to us.

    def __init__(self, draft: Draft, node: Node) -> None:
        self._draft, self._node = draft, node

    @property
    def shape(self) -> tuple[Size, ...]:
        return self._draft.spell(self._node)

    @property
    def dtype(self) -> str:
        return self._node.dtype.value

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    def __bool__(self) -> NoReturn:
        raise ModelError(f"A tensor ({self}) has no value until it runs. Use Group.where, and & | ~ for and, or, not.")

    def __iter__(self) -> NoReturn:
        raise ModelError(f"A tensor ({self}) cannot be iterated over or unpacked. Index it.")

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul", lambda g, left, right: g.div_or_mul("mul", left, right))
    __truediv__, __rtruediv__ = _both_ways(
        "div", lambda g, left, right: g.div_or_mul("div", _require_float(left), right)
    )
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide", Draft.floor_divide)
    __mod__, __rmod__ = _both_ways("mod")
    __pow__, __rpow__ = _both_ways("pow", composites.power)
    __matmul__, __rmatmul__ = _both_ways("matmul", composites.matmul)
    __and__, __rand__ = _both_ways("and")
    __or__, __ror__ = _both_ways("or")
    __xor__, __rxor__ = _both_ways("xor")
    __lshift__, __rlshift__ = _both_ways("shift_left")
    __rshift__, __rrshift__ = _both_ways("shift_right")
    __lt__, __gt__ = _both_ways("less")
    __le__, __ge__ = _both_ways("less_equal")
    __eq__ = _binary("equal", _primitive("equal"))  # type: ignore[assignment]
    __ne__ = _binary("not_equal", lambda g, *nodes: g.apply("not", g.apply("equal", *nodes)))  # type: ignore[assignment]
    maximum, minimum = _binary("maximum", _primitive("maximum")), _binary("minimum", _primitive("minimum"))

    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("not")
    floor, ceil, round, sqrt = _unary("floor"), _unary("ceil"), _unary("round", _primitive("rint")), _unary("sqrt")
    exp, expm1, log, log1p, erf = _unary("exp"), _unary("expm1"), _unary("log"), _unary("log1p"), _unary("erf")
    sin, cos, tan = _unary("sin"), _unary("cos"), _unary("tan")
    sinh, cosh, tanh = _unary("sinh"), _unary("cosh"), _unary("tanh")
    asin, acos, atan = _unary("asin"), _unary("acos"), _unary("atan")
    asinh, acosh, atanh = _unary("asinh"), _unary("acosh"), _unary("atanh")
    rsqrt = _unary("rsqrt", _on_floats(composites.rsqrt))
    sigmoid = _unary("sigmoid", _on_floats(activations.sigmoid))

    def astype(self, dtype: Any) -> "Tensor":
        return self._derive("astype", lambda g, x: g.cast(x, read_dtype(dtype)))

    def reshape(self, *shape: Size | Sequence[Size]) -> "Tensor":
        return self._derive("reshape", lambda g, x: numpy_like.reshape(g, x, g.sizes(shape)))

    def broadcast_to(self, *shape: Size | Sequence[Size]) -> "Tensor":
        return self._derive("broadcast_to", lambda g, x: composites.stretch_to(g, x, g.sizes(shape)))

    def transpose(self, *axes: int | Sequence[int]) -> "Tensor":
        def rule(g: Draft, x: Node) -> Node:
            order = read_axes(unpacked(axes), x.rank) or range(x.rank)[::-1]
            return g.transpose(x, [normalize_axis(axis, x.rank) for axis in order])

        return self._derive("transpose", rule)

    def __getitem__(self, key: Any) -> "Tensor":
        items = key if isinstance(key, tuple) else (key,)
        return self._derive(
            "index", lambda g, x: index(g, x, [node_of(g, it) if isinstance(it, Tensor) else it for it in items])
        )

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        return self._reduce("sum", axis, keepdims)

    def prod(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        return self._reduce("prod", axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        return self._reduce("max", axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        return self._reduce("min", axis, keepdims)

    def argmax(self, axis: int, *, keepdims: bool = False) -> "Tensor":
        return self._reduce("argmax", [axis], keepdims)

    def argmin(self, axis: int, *, keepdims: bool = False) -> "Tensor":
        return self._reduce("argmin", [axis], keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        return self._derive(
            "mean", lambda g, x: composites.mean(g, _require_float(x), read_axes(axis, x.rank), keepdims)
        )

    def softmax(self, axis: Axes = -1) -> "Tensor":
        return self._derive("softmax", _on_floats(lambda g, x: composites.softmax(g, x, read_axes(axis, x.rank))))

    def gelu(self, *, approximate: bool = False) -> "Tensor":
        def rule(g: Draft, x: Node) -> Node:
            if not isinstance(approximate, bool):  # PyTorch's "none" would count as true.
                raise ModelError(f"approximate is True or False, not {approximate!r}")
            return activations.gelu_tanh(g, x) if approximate else activations.gelu(g, x)

        return self._derive("gelu", _on_floats(rule))

    def layer_norm(
        self, scale: "Tensor | None" = None, bias: "Tensor | None" = None, *, axis: Axes = -1, epsilon: float = 1e-5
    ) -> "Tensor":
        return self._normalize("layer_norm", lambda *rest: Draft.standardize(*rest)[0], scale, bias, axis, epsilon)

    def rms_norm(self, scale: "Tensor | None" = None, *, axis: Axes = -1, epsilon: float = 1e-5) -> "Tensor":
        return self._normalize("rms_norm", Draft.rms_normalize, scale, None, axis, epsilon)

    def _normalize(
        self, name: str, normalize: _Rule, scale: "Tensor | None", bias: "Tensor | None", axis: Axes, epsilon: float
    ) -> "Tensor":
        def rule(g: Draft, x: Node) -> Node:
            result = normalize(g, x, read_axes(axis, x.rank), g.number(epsilon, x.dtype))
            for op, operand in (("mul", scale), ("add", bias)):
                if operand is not None:
                    result = g.apply(op, result, g.cast(node_of(g, operand), x.dtype))
            return result

        return self._derive(name, _on_floats(rule))

    def _reduce(self, op: str, axis: Axes, keepdims: bool) -> "Tensor":
        return self._derive(op, lambda g, x: g.reduce(op, x, read_axes(axis, x.rank), keepdims))

    def _derive(self, name: str, rule: _Rule) -> "Tensor":
        """Return the tensor that a rule builds from this one. `name` is what errors call the operation."""
        with self._draft.step(name, self):
            return Tensor(self._draft, rule(self._draft, self._node))
