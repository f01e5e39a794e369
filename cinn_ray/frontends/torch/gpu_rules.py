"""Which of the ops that we can compile are ours when their tensors are on a GPU."""

from typing import Any

from cinn_ray.frontends.torch import attention, convolution, pooling, resampling
from cinn_ray.frontends.torch.reader import find_in, is_item
from cinn_ray.frontends.torch.reductions import MATMULS
from cinn_ray.frontends.torch.sizes import FxNode, tensors_of

_ATTENTION = attention.CONVERTERS.keys() - {"_safe_softmax"}
# Tuning races our products against cuBLASLt, but races nothing against cuDNN.
_WINDOWS = {*convolution.CONVERTERS, *pooling.CONVERTERS, *resampling.CONVERTERS}
_COPIES = ("_to_copy", "copy")
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")


def device_of(node: FxNode) -> Any:
    """Return the device that an op runs on. Only its first result tells, since attention keeps seeds on the host."""
    return tensors_of([node.args[0] if is_item(node) else node])[0].device


def is_contraction(node: FxNode) -> bool:
    return bool(find_in(MATMULS, node.target) or find_in(_ATTENTION, node.target))


def suits_gpu(node: FxNode) -> bool:
    """Return whether to compile an op whose result is on a GPU."""
    result = tensors_of([node])[0]
    foreign = [each for each in tensors_of(node.all_input_nodes) if each.device != result.device]
    # A replayed graph repeats a copy from the host, but keeps the value that a scalar operand had.
    if foreign and (find_in(_COPIES, node.target) or not all(each.is_cpu and not each.dim() for each in foreign)):
        return False
    if find_in(_DIVISIONS, node.target) and not result.is_floating_point():
        # On a GPU eager mode lets a divisor of 0 pass, where our check would end the process.
        return isinstance(node.args[1], int) and node.args[1] != 0
    if find_in(_ATTENTION, node.target):
        return bool(result.itemsize < 4)  # PyTorch's float32 attention uses tensor cores, and ignores the TF32 flags.
    return not find_in(_WINDOWS, node.target)
