"""Calling a part's kernels on PyTorch's tensors."""

import warnings
import weakref
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from cinn_ray.backends.cpu.compiler import find_compiler
from cinn_ray.errors import BuildError, CheckError, InputError, MissError, ModelError
from cinn_ray.frontends.torch.layouts import Layout
from cinn_ray.frontends.torch.parts import Part
from cinn_ray.frontends.torch.tensors import holds_its_values
from cinn_ray.runtime.cpu.model import CpuModel
from cinn_ray.runtime.model import MAX_BOUND_SHAPES, Shapes
from cinn_ray.serving.loader import load
from cinn_ray.torch_compile.outputs import OutputStorages
from cinn_ray.torch_compile.stats import stats
from cinn_ray.torch_compile.watching import address_of
from cinn_ray.torch_compile.weights import PackedModels

_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}

_models = weakref.WeakValueDictionary[int, CpuModel]()  # This has each loaded model by its `id`, while its graph lives.


def refresh() -> int:
    """Give every compiled graph the kernels that were stored since it was loaded, and return how many those are."""
    return sum(model.refresh() for reference in _models.valuerefs() if (model := reference()))


class PartLoader:
    """Loads the models of one graph's parts. They go by key, since a model's layers give equal parts."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {"target": "cpu", "threads": torch.get_num_threads(), **options}
        self._models: dict[str, CpuModel | None] = {}

    def model(self, part: Part, weights: Sequence[int]) -> CpuModel | None:
        """Return a part's model, still without its weights, or None if we fail to compile it."""
        source = part.source(weights)
        if source.key not in self._models:
            try:
                model: Any = load(source, **self._options)
            except MissError as error:
                remedy = "Run the model once with on_miss='compile' or 'record' first."  # There is no file to warm.
                raise MissError(error.problem, remedy) from None
            except (BuildError, ModelError) as error:
                find_compiler()  # Without one nothing can be compiled, which is an error.
                warnings.warn(f"cinn_ray leaves a part of the graph to PyTorch. {error}", stacklevel=1)
                model = None
            else:
                _models[id(model)] = model
                stats.hits += model.stats.hits
                stats.compiles += model.stats.compiles
            self._models[source.key] = model
        return self._models[source.key]


class _Call(NamedTuple):
    """What follows from the dims and from the types and layouts of a call's inputs."""

    shapes: Shapes  # These are of the plan's inputs.
    copied: list[int]  # Kernels cannot read these of the plan's inputs where they lie.
    outputs: list[tuple[tuple[int, ...], tuple[int, ...], Any]]  # Each is a shape, strides and a dtype.


class PartRunner:
    """The function that a split graph calls for a part.

    It loads in its first call, where Dynamo neither wraps our errors nor can be told to swallow them.
    """

    def __init__(self, part: Part, loader: PartLoader) -> None:
        self.__name__ = "run_part"  # FX names what it calls.
        self._part, self._models = part, PackedModels(part.spec["weights"], partial(loader.model, part))
        self._dtypes = [getattr(torch, each["dtype"]) for each in part.spec["inputs"]]
        self._positions: dict[tuple[str, ...], list[int]] = {}
        self._calls: dict[Hashable, _Call | None] = {}
        self._outputs = OutputStorages()
        stats.parts += 1

    def __call__(self, values: Sequence[Any], dims: tuple[int, ...]) -> list[Any]:
        if self._part.takes(values, dims) and (model := self._models.model_for(values)):
            try:
                if (outputs := self._run(model, values, dims)) is not None:
                    return outputs
            except CheckError:
                raise
            except InputError:
                pass  # A size is invalid, and PyTorch will say so.
        stats.eager_calls += 1
        return self._part.call_in_pytorch(values, dims)

    def _run(self, model: CpuModel, values: Sequence[Any], dims: tuple[int, ...]) -> list[Any] | None:
        """Return the outputs with the strides that were traced, or None if an input has another type than it had."""
        positions = self._input_positions(model.input_names)
        inputs = [it if isinstance(it, torch.Tensor) else _as_tensor(it) for it in map(values.__getitem__, positions)]
        key = model.input_names, dims, *[(it.shape, it.stride(), it.dtype, holds_its_values(it)) for it in inputs]
        if not (call := self._calls.get(key)):
            if len(self._calls) >= MAX_BOUND_SHAPES:
                self._calls.clear()
            if not (call := self._calls.setdefault(key, self._describe(positions, inputs, dims))):
                return None
        program = model.program_for(call.shapes)
        for at in call.copied:
            inputs[at] = _laid_out(inputs[at], self._part.layouts[positions[at]])
        outputs = self._outputs.empty(call.outputs)
        hidden = [0] * (len(call.shapes) - len(inputs))
        model.run_at(program, [*map(address_of, inputs), *hidden, *map(torch.Tensor.data_ptr, outputs)])
        return outputs

    def _input_positions(self, names: tuple[str, ...]) -> list[int]:
        """Return where a plan's inputs are among the part's. Its last ones only bring dims."""
        if names not in self._positions:
            own = names[: len(names) - len(self._part.spec["hidden_dims"])]
            self._positions[names] = [int(name.removeprefix("x")) for name in own]
        return self._positions[names]

    def _describe(self, positions: Sequence[int], inputs: Sequence[Any], dims: tuple[int, ...]) -> _Call | None:
        spec, layouts = self._part.spec, [self._part.layouts[at] for at in positions]
        for at, tensor, layout in zip(positions, inputs, layouts, strict=True):
            if tensor.dtype is not self._dtypes[at] or tensor.dim() != len(layout.order):
                return None
        shapes = [layout.block_shape(tensor.shape) for layout, tensor in zip(layouts, inputs, strict=True)]
        types = (getattr(torch, dtype) for dtype, _ in spec["outputs"])
        return _Call(
            shapes=(*shapes, *((0, abs(dims[at])) for at in spec["hidden_dims"])),
            copied=[at for at, tensor in enumerate(inputs) if not _lies_in(tensor, layouts[at])],
            outputs=[(*layout, dtype) for layout, dtype in zip(self._part.binding(dims).layouts, types, strict=True)],
        )


def _as_tensor(number: Any) -> Any:
    return torch.tensor(number, dtype=_NUMBER_TYPES.get(type(number)), device="cpu")


def _lies_in(tensor: Any, layout: Layout) -> bool:
    axes = zip(tensor.shape, tensor.stride(), layout.strides(tensor.shape), strict=True)
    return not tensor.numel() or (holds_its_values(tensor) and all(n == 1 or own == due for n, own, due in axes))


def _laid_out(tensor: Any, layout: Layout) -> Any:
    """Return a copy of a tensor that lies in a block with this layout, and count that."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    stats.copies[f"{dtype}{list(tensor.shape)} with strides {tensor.stride()}"] += 1
    strides = layout.strides(tensor.shape)
    distinct = tensor.detach()[tuple(slice(None if stride else 1) for stride in strides)]
    return distinct.new_empty_strided(distinct.shape, strides).copy_(distinct)
