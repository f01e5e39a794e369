"""The ops that are rewritten into those that we convert, mostly by PyTorch's own rules.

Ops that scatter or slide a window, and most random ones, are not here: they run faster in PyTorch whole.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, TypeAlias

import torch
from torch._decomp import decomposition_table, get_decompositions

from cinn_ray.frontends.torch import norm_gradients, sorting
from cinn_ray.frontends.torch.attention import CONVERTERS as ATTENTION
from cinn_ray.frontends.torch.movement import VIEWS
from cinn_ray.frontends.torch.reader import CONVERTERS, find_in
from cinn_ray.frontends.torch.reductions import MATMULS
from cinn_ray.frontends.torch.strides import with_eager_strides

Rule: TypeAlias = Callable[..., Any]  # Where it gives NotImplemented, the op stays whole.

aten = torch.ops.aten

_DECOMPOSED_BY_PYTORCH = """
    _fused_rms_norm _fused_rms_norm_backward _log_softmax_backward_data _native_batch_norm_legit_no_training
    _prelu_kernel _prelu_kernel_backward _softmax_backward_data _weight_norm_interface addcdiv addcmul addr aminmax
    binary_cross_entropy_backward binary_cross_entropy_with_logits celu count_nonzero deg2rad elu elu_backward eye frac
    gelu_backward glu glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh
    hardtanh_backward heaviside huber_loss huber_loss_backward isneginf isposinf leaky_relu leaky_relu_backward lerp
    linalg_vector_norm log_sigmoid_backward log_sigmoid_forward logaddexp logit logsumexp mish
    mish_backward mse_loss mse_loss_backward nan_to_num nansum native_dropout_backward
    native_layer_norm_backward nll_loss_backward nll_loss_forward
    pixel_shuffle pixel_unshuffle rad2deg roll select_backward sgn sigmoid_backward silu_backward slice_backward
    smooth_l1_loss smooth_l1_loss_backward softplus softplus_backward softshrink stack tanh_backward
    threshold threshold_backward tril triu unbind unsafe_split unsafe_split_with_sizes xlogy
"""
_NORMS = (
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
    aten.native_group_norm.default,
    aten.native_layer_norm.default,
)


@cache
def decompositions() -> dict[Any, Rule]:
    """Return the rules for an exported program."""
    return {op: _keeping_strides(op, rule) for op, rule in _rules().items()}


@cache
def compile_decompositions(has_our_devices: bool, has_gradients: bool) -> dict[Any, Rule]:
    """Return the rules for `torch.compile`, whose caller expects eager mode's strides and bits."""
    if not has_our_devices:  # Ops on other devices stay with PyTorch, which runs them faster whole.
        return {aten._assert_async.default: _assert_with_message}
    rules = _rules()
    # Eager mode sums these in the half type, in an order of its own.
    for op, operand in [(aten.nll_loss_forward.default, 0), (aten.native_layer_norm_backward.default, 5)]:
        rules[op] = partial(_unless_half, rules[op], operand)
    if has_gradients:
        rules |= {op: partial(norm_gradients.with_wide_statistics, op) for op in _NORMS}
    whole = {op: with_eager_strides(op) for op in _converted_ops()}
    if has_gradients:
        whole[aten.native_dropout.default] = _dropout  # No stand-in may run it, which would draw numbers.
    return whole | {op: _keeping_strides(op, rule) for op, rule in rules.items()}


def _rules() -> dict[Any, Rule]:
    return dict(get_decompositions([getattr(aten, name) for name in _DECOMPOSED_BY_PYTORCH.split()])) | {
        aten._assert_async.default: _assert_with_message,
        aten._native_batch_norm_legit.default: decomposition_table[aten._native_batch_norm_legit.default],
        aten.native_batch_norm_backward.default: norm_gradients.batch_norm_backward,
        aten.native_group_norm_backward.default: norm_gradients.group_norm_backward,
        aten.pow.Tensor_Scalar: _power_of_bools,
    }


def _keeping_strides(op: Any, rule: Rule) -> Rule:
    return with_eager_strides(op, rule) if _gives_new_tensors(op) else rule


def _gives_new_tensors(op: Any) -> bool:
    results = op._schema.returns
    return not op._schema.is_mutable and all(str(it.type) == "Tensor" and not it.alias_info for it in results)


def _converted_ops() -> Iterator[Any]:
    """Yield the overloads that `torch.compile` converts, but not matmuls and attention, which have one layout."""
    converted = CONVERTERS.keys() - sorting.CONVERTERS.keys()
    for name in {name.partition(".")[0] for name in converted - VIEWS.keys() - MATMULS.keys() - ATTENTION.keys()}:
        packet = getattr(aten, name, None)
        for op in (getattr(packet, overload) for overload in packet or ()):
            is_dispatched = torch._C._dispatch_has_kernel(op.name()) and not op._can_decompose()
            if is_dispatched and find_in(converted, op) and _gives_new_tensors(op):
                yield op


def _unless_half(rule: Rule, operand: int, *args: Any) -> Any:
    """Apply the rule, unless the argument at this position has a half type."""
    return NotImplemented if args[operand] is not None and args[operand].element_size() < 4 else rule(*args)


def _dropout(x: Any, p: float, is_training: bool | None) -> Any:
    """Have PyTorch draw only the mask, with eager mode's numbers. It needs no value of ours, so it splits no part."""
    if is_training is False or not isinstance(p, float) or not 0 < p < 1 or not x.is_contiguous():
        return NotImplemented
    if not x.is_cpu:
        return NotImplemented  # On a GPU eager mode has a fused kernel, which draws other numbers than `bernoulli`.
    mask = aten.bernoulli.p(torch.empty(x.shape, dtype=torch.bool, device=x.device), 1 - p)
    return x * mask * (1 / (1 - p)), mask


def _assert_with_message(condition: Any) -> None:
    """Assert with a message, since PyTorch takes the overload without one for dead code."""
    aten._assert_async.msg(condition, "Expected Tensor with single nonzero value, but got zero")


def _power_of_bools(base: Any, exponent: Any) -> Any:
    """Raise bools to a bool, whose result tracing would take for int64."""
    if base.dtype is torch.bool and isinstance(exponent, bool):
        return base.clone() if exponent else torch.ones_like(base)
    return NotImplemented
