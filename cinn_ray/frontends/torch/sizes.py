"""PyTorch's symbolic sizes as our dims, and the types of its traced values."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils._pytree import tree_leaves

from cinn_ray.dtypes import DType
from cinn_ray.errors import UnsupportedError
from cinn_ray.frontends.torch.tensors import DTYPES
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim, Shape

FxNode: TypeAlias = Any

NUMBERS = {torch.SymInt: DType.I64, torch.SymFloat: DType.F64, torch.SymBool: DType.BOOL}


def modulo(left: Dim, right: Dim) -> Dim:
    return left - right * dims.floor_divide(left, right)


def _floor_divide(left: Dim, right: Dim) -> Dim:
    """Divide, and take a negative constant out of the dividend.

    PyTorch spells a strided size as (n - 1) // 2 + 1. Kernels would have to allow for a floor below 0 in that.
    """
    left = dims.canonical(left)
    if dims.is_static(left) or not dims.is_static(right) or right < 1:
        return dims.floor_divide(left, right)
    whole = min(int(left.as_coeff_Add()[0]) // right, 0)
    return dims.floor_divide(left - whole * right, right) + whole


_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Add": lambda left, right: left + right,
    "Mul": lambda left, right: left * right,
    "FloorDiv": _floor_divide,
    "CleanDiv": dims.floor_divide,
    "Mod": modulo,
    "PythonMod": modulo,
    "Max": dims.maximum,
    "Min": dims.minimum,
}


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape


def traced(node: FxNode) -> Any:
    """Return what the node gave while it was traced: a fake tensor, a symbolic number, or several."""
    return node.meta.get("val")


def tensors_of(nodes: Iterable[FxNode]) -> list[Any]:
    """Return the tensors that some nodes gave while they were traced."""
    return [each for each in tree_leaves(list(map(traced, nodes))) if isinstance(each, torch.Tensor)]


def expression(size: Any) -> Any:
    """Return a size's sympy expression. Comparing the size itself would make PyTorch guard on the answer."""
    return size.node.expr if isinstance(size, torch.SymInt) else size


class Sizes:
    """A translator of PyTorch's symbolic sizes into our dims."""

    def __init__(self) -> None:
        self.meanings: dict[Any, Dim] = {}  # This maps PyTorch's symbols to dims, except those that data decide.

    def dim(self, size: Any) -> Dim:
        return self.translate(expression(size))

    def translate(self, term: Any) -> Dim:
        return dims.canonical(self._translate(term))

    def type_of(self, value: Any) -> TensorType:
        """Return a traced value's type and shape. A symbolic number counts as a tensor of rank 0."""
        if type(value) in NUMBERS:
            return TensorType(NUMBERS[type(value)], ())
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_nested:
            raise UnsupportedError("only dense tensors are compiled")
        if value.dtype not in DTYPES:
            raise UnsupportedError(f"{value.dtype} is not compiled")
        return TensorType(DTYPES[value.dtype], tuple(map(self.dim, value.shape)))

    def is_dim(self, node: FxNode) -> bool:
        """Return whether a node is an integer that follows from the dims."""
        try:
            return isinstance(traced(node), torch.SymInt) and self.dim(traced(node)) is not None
        except UnsupportedError:
            return False

    def _translate(self, term: Any) -> Dim:
        if isinstance(term, int) or term.is_Integer:
            return int(term)
        if term in self.meanings:
            return self.meanings[term]
        name = type(term).__name__
        if name in ("Pow", "PowByNatural") and term.args[1].is_Integer and term.args[1] > 0:
            return dims.product([self._translate(term.args[0])] * int(term.args[1]))  # This multiplies a sum out.
        if name not in _FUNCTIONS:
            raise UnsupportedError("one of its sizes does not follow from those of the inputs")
        return reduce(_FUNCTIONS[name], map(self._translate, term.args))
