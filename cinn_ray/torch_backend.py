"""The back end of `torch.compile(model, backend="cinn_ray")`."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from cinn_ray.errors import UsageError, suggest
from cinn_ray.formats.precision import parse_precision
from cinn_ray.frontends.torch.decompositions import compile_decompositions
from cinn_ray.frontends.torch.eager import may_have_tangents
from cinn_ray.frontends.torch.norm_gradients import rescale_rms_norms
from cinn_ray.frontends.torch.parameters import InputKind, classify, find_weights
from cinn_ray.frontends.torch.placement import Role
from cinn_ray.frontends.torch.splitting import Splitter
from cinn_ray.frontends.torch.whole_attention import keep_attention_whole
from cinn_ray.torch_compile.running import PartLoader, PartRunner
from cinn_ray.torch_compile.stats import stats

__all__ = ["compile_graph", "stats"]

_OPTIONS = ("db", "precision", "on_miss", "threads", "disable_passes", "misses_file")


def compile_graph(
    module: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """Return a function that runs a graph from Dynamo, with the ops that we support in our kernels."""
    if mode is not None:
        raise UsageError(f"The cinn_ray back end has no mode {mode!r}. Tune its kernels with `cinn-ray warm --misses`.")
    for name in options or ():
        if name not in _OPTIONS:
            raise UsageError(
                f"The cinn_ray back end has no option {name!r}.{suggest(name, _OPTIONS)} It has {', '.join(_OPTIONS)}."
            )
    tensors = [each for each in example_inputs if isinstance(each, torch.Tensor)]
    has_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    compiler = _Compiler(options or {}, has_gradients, list(map(classify, example_inputs)))
    rules = compile_decompositions(all(each.is_cpu for each in tensors), has_gradients)
    eager = torch.fx.GraphModule(module, deepcopy(module.graph))
    keep_attention_whole(module)
    rescale_rms_norms(module)
    compiled = aot_autograd(fw_compiler=compiler.compile, decompositions=rules)(module, example_inputs)

    def run_graph(*arguments: Any) -> Any:
        if not may_have_tangents():
            return compiled(*arguments)
        stats.eager_calls += 1
        return eager.forward(*arguments)

    return run_graph


class _Compiler:
    """Splits AOTAutograd's graphs into our parts and PyTorch's ops."""

    def __init__(self, options: Mapping[str, Any], has_gradients: bool, kinds: Sequence[InputKind]) -> None:
        self._has_gradients, self._kinds = has_gradients, kinds
        self._loader = PartLoader({**options, "precision": parse_precision(options.get("precision"))})

    def compile(self, module: Any, _: Sequence[Any]) -> Any:
        weights = set() if self._has_gradients else find_weights(module, self._kinds)
        splitter = Splitter(module, self._has_gradients, weights)
        rewritten = splitter.rewrite(lambda part: PartRunner(part, self._loader))
        stats.compiled += splitter.count(Role.COMPILED)
        stats.left += splitter.count(Role.FALLBACK)
        return make_boxed_func(rewritten.forward)
