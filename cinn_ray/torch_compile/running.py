"""Calling a part's kernels on PyTorch's tensors."""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from cinn_ray.backends.cpu.compiler import find_compiler
from cinn_ray.errors import BuildError, CheckError, DatabaseError, InputError, MissError, ModelError, TrustError
from cinn_ray.errors.quoting import warn
from cinn_ray.frontends.source import Source
from cinn_ray.frontends.torch.parts import Part
from cinn_ray.frontends.torch.tensors import holds_its_values
from cinn_ray.runtime.cpu.model import CpuModel
from cinn_ray.runtime.cuda.model import CudaModel
from cinn_ray.runtime.model import MAX_BOUND_SHAPES, Model
from cinn_ray.serving.loader import load
from cinn_ray.torch_compile.calls import Call, as_tensor, describe_call, input_positions, laid_out
from cinn_ray.torch_compile.outputs import OutputStorages
from cinn_ray.torch_compile.stats import stats
from cinn_ray.torch_compile.watching import address_of
from cinn_ray.torch_compile.weights import PackedModels

_models = weakref.WeakValueDictionary[int, Model]()  # This has each loaded model by its `id`, while its graph lives.


def refresh() -> int:
    """Give every compiled graph the kernels that were stored since it was loaded, and return how many those are."""
    try:
        return sum(model.refresh() for reference in _models.valuerefs() if (model := reference()))
    finally:
        PartLoader.refreshes += 1


class PartLoader:
    """Loads the models of one graph's parts. They go by key, since a model's layers give equal parts."""

    refreshes = 0  # This counts the calls of `refresh`, each of which may have found new kernels.

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {"target": "cpu", "threads": torch.get_num_threads(), **options}
        self._models: dict[tuple[Any, ...], Any] = {}
        self._unstored: dict[Hashable, int] = {}  # Each model was last found missing after so many refreshes.

    def graph_keys(self) -> list[str]:
        """Return the keys of the graphs that have been asked for. A weight that is read in place makes another."""
        return [key[0] for key in list(self._models)]

    def model(self, part: Part, weights: Sequence[int]) -> CpuModel | None:
        """Return a part's model, still without its weights, or None if we fail to compile it."""
        return self._load(part.source(weights))  # type: ignore[no-any-return]

    def gpu_model(self, part: Part, ordinal: int, is_tf32: bool) -> CudaModel | None:
        """Return a part's model for a GPU, or None if we fail to compile it or it has products and is not stored.

        Generic kernels of products are too slow to run, and are compiled only so that `warm --misses` can tune them.
        """
        source, precision = part.source(()), self._options["precision"] or ("tf32" if is_tf32 else "")
        options = {"target": "cuda", "device": ordinal, "precision": precision}
        if not part.split_around_products or self._options.get("on_miss") == "record":
            return self._load(source, **options)  # type: ignore[no-any-return]
        if self._unstored.get(key := (source.key, ordinal, precision)) != self.refreshes:
            try:
                return self._load(source, **options, on_miss="error")  # type: ignore[no-any-return]
            except TrustError as error:
                warn(f"cinn_ray leaves a part's products to PyTorch. {error}", stacklevel=1)
                self._unstored[key] = self.refreshes
            except (MissError, DatabaseError):  # Loading the smaller parts reports a fault of the database.
                self._unstored[key] = self.refreshes
        return None

    def _load(self, source: Source, **options: Any) -> Any:
        key = source.key, *options.values()
        if key not in self._models:
            try:
                model = load(source, **self._options | options)
            except MissError as error:
                remedy = "Run the model once with on_miss='compile' or 'record' first."  # There is no file to warm.
                raise MissError(error.problem, remedy) from None
            except (BuildError, ModelError) as error:
                if "device" not in options:
                    find_compiler()  # Without one nothing can be compiled, which is an error.
                warn(f"cinn_ray leaves a part of the graph to PyTorch. {error}", stacklevel=1)
                self._models[key] = None
            else:
                self._models[key] = _models[id(model)] = model
                stats.hits += model.stats.hits
                stats.compiles += model.stats.compiles
        return self._models[key]


class PartRunner:
    """The function that a split graph calls for a part.

    It loads in its first call, where Dynamo neither wraps our errors nor can be told to swallow them.
    """

    def __init__(self, part: Part, loader: PartLoader) -> None:
        self.__name__ = "run_part"  # FX names what it calls.
        self._part, self._models = part, PackedModels(part.spec["weights"], partial(loader.model, part))
        self._positions: dict[tuple[str, ...], list[int]] = {}
        self._calls: dict[Hashable, Call | None] = {}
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
        inputs = [it if isinstance(it, torch.Tensor) else as_tensor(it) for it in map(values.__getitem__, positions)]
        key = model.input_names, dims, *[(it.shape, it.stride(), it.dtype, holds_its_values(it)) for it in inputs]
        if not (call := self._calls.get(key)):
            if len(self._calls) >= MAX_BOUND_SHAPES:
                self._calls.clear()
            if not (call := self._calls.setdefault(key, describe_call(self._part, positions, inputs, dims))):
                return None
        program = model.program_for(call.shapes)
        for at in call.copied:
            inputs[at] = laid_out(inputs[at], self._part.layouts[positions[at]])
        outputs = self._outputs.empty(call.outputs)
        hidden = [0] * (len(call.shapes) - len(inputs))
        model.run_at(program, [*map(address_of, inputs), *hidden, *map(torch.Tensor.data_ptr, outputs)])
        return outputs

    def _input_positions(self, names: tuple[str, ...]) -> list[int]:
        if names not in self._positions:
            self._positions[names] = input_positions(self._part, names)
        return self._positions[names]
