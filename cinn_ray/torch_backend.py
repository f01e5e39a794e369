"""The back end of `torch.compile(model, backend="cinn_ray")`."""

from collections.abc import Mapping, Sequence
from typing import Any

from cinn_ray.errors import UsageError, suggest
from cinn_ray.torch_compile.graph_compiler import GraphCompiler
from cinn_ray.torch_compile.running import refresh
from cinn_ray.torch_compile.stats import stats

__all__ = ["compile_graph", "refresh", "stats"]

_OPTIONS = ("db", "precision", "on_miss", "threads", "disable_passes", "misses_file", "name")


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
    given = (options or {}).get("name")
    if given is not None and not (isinstance(given, str) and given.strip()):
        raise UsageError(f"The option 'name' is the text that the database lists the model under, not {given!r}.")
    return GraphCompiler(module, example_inputs, options or {}).compile(example_inputs)
