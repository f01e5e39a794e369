"""A model whose subplans take turns with partitions that run in another library."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import zip_longest
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import InputError
from cinn_ray.formats.plan import PartitionSpec, Plan
from cinn_ray.frontends.source import RunPartition, Source
from cinn_ray.runtime.dispatch import KernelTable
from cinn_ray.runtime.feeds import read_feeds
from cinn_ray.runtime.model import MAX_BOUND_SHAPES, Model, NativeModel, Stats, tuned_elsewhere
from cinn_ray.runtime.outputs import check_host_outputs, check_names
from cinn_ray.runtime.partitioned.shapes import BoundaryShapes, Dims
from cinn_ray.runtime.partitioned.subplans import Shaped, Subplan, split_plan
from cinn_ray.runtime.profile import Profile, StepProfile, describe_partition, time_call
from cinn_ray.runtime.signature import describe_outputs, describe_specs

# A call's values go by their buffers' numbers, or by name if they are only passed on as a partition gave them.
_Values: TypeAlias = dict[int | str, Any]


class _LoadedSubplan(NamedTuple):
    subplan: Subplan
    model: NativeModel


class _LoadedPartition(NamedTuple):
    spec: PartitionSpec
    run: RunPartition


# It is called with each subplan's model and each partition, and with their inputs, before they run.
_Observer: TypeAlias = Callable[[NativeModel | _LoadedPartition, dict[str, Any]], None]


class PartitionedModel(Model):
    """Runs a subplan before each partition and one after the last, passing arrays on the host between them."""

    def __init__(
        self,
        plan: Plan,
        source: Source,
        kernels: KernelTable,
        make_model: Callable[[Plan, Callable[[str], Array]], NativeModel],
        threads: int,
        target: str,
        hardware: str,
        stats: Stats,
    ) -> None:
        """`make_model` loads a subplan, given a function that reads weights."""
        super().__init__(describe_specs(plan["inputs"]), describe_outputs(plan), target, hardware, stats)
        stats.tuned_on = tuned_elsewhere(kernels, hardware, stats)
        self._plan, read, subplans = plan, cache(source.read), list(split_plan(plan))
        self._subplans = [_LoadedSubplan(each, make_model(each.plan, read)) if each else None for each in subplans]
        models = [loaded.model for loaded in self._subplans if loaded]
        for model in models[1:]:
            model.share_memory(models[0])
        self._partitions = [
            _LoadedPartition(spec, source.open_partition(spec["code"], threads)) for spec in plan["pieces"]
        ]
        self._seconds = [0.0] * len(self._partitions)  # This is what each took the last time.
        positions, buffers = {spec["name"]: at for at, spec in enumerate(plan["inputs"])}, enumerate(plan["buffers"])
        self._inputs = {number: positions[spec["key"]] for number, spec in buffers if spec["kind"] == "input"}
        self._constants = _boundary_constants(plan, read)
        self._dead_values = self._find_dead_values()
        self._shapes = BoundaryShapes(plan, subplans)
        # A cache of a bound method would keep a dropped model's weights until Python's next full collection.
        self._tuning = lru_cache(MAX_BOUND_SHAPES)(partial(_find_tuning, self._subplans, self._shapes))

    def run(self, feeds: Mapping[str, Any], stream: Any = None, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        if out is not None:
            check_names(out, self.output_names)
        results, dims = self._run(feeds, stream)
        if out:
            _copy_into(out, results, feeds)
            results.update(out)
        is_tuned, is_generic = self._tuning(dims, self.stats.refreshed_kernels)
        if not is_tuned:
            self._count_untuned_call(is_generic, dims)
        return results

    def profile(self, feeds: Mapping[str, Any]) -> Profile:
        steps: list[StepProfile] = []

        def measure(runnable: NativeModel | _LoadedPartition, inputs: dict[str, Any]) -> None:
            if isinstance(runnable, NativeModel):
                steps.extend(runnable.profile(inputs)["steps"])
            else:
                steps.append(describe_partition(runnable.spec, time_call(lambda: runnable.run(inputs))))

        call_us = time_call(lambda: self._run(feeds, None))
        self._run(feeds, None, measure)
        total = sum(step["time_us"] for step in steps)
        for number, step in enumerate(steps):
            step["step"], step["share"] = number, step["time_us"] / total
        return Profile(call_us=call_us, steps=steps)

    def _run(
        self, feeds: Mapping[str, Any], stream: Any, observe: _Observer | None = None
    ) -> tuple[dict[str, Any], Dims]:
        """Run the subplans and partitions in turn, and return the model's outputs and all its dims."""
        arrays = read_feeds(self._plan, feeds)
        dims = self._shapes.input_dims(tuple([array.shape for array in arrays]))
        values: _Values = self._constants | {number: arrays[at] for number, at in self._inputs.items()}
        for turn, (loaded, partition) in enumerate(zip_longest(self._subplans, self._partitions)):
            reads, carriers, passed = self._shapes.turn(turn, dims)
            if loaded:
                inputs = _by_name(reads, values) | carriers
                if observe:
                    observe(loaded.model, inputs)
                for name, array in loaded.model.run(inputs, stream).items():
                    values[int(name)] = array
            if partition:
                inputs = _by_name(passed, values)
                if observe:
                    observe(partition, inputs)
                if loaded:
                    loaded.model.leave_cores(self._seconds[turn])
                dims = self._run_partition(turn, inputs, dims, values)
        return _by_name(passed, values), dims

    def _run_partition(self, turn: int, inputs: dict[str, Any], dims: Dims, values: _Values) -> Dims:
        """Run a partition, and put its results in place of the values that are now dead. Return all known dims."""
        (spec, run), start = self._partitions[turn], perf_counter()
        results, types = run(inputs), []
        self._seconds[turn] = perf_counter() - start
        for (name, number, _), result in zip(spec["outputs"], results, strict=True):
            values[name] = result
            if number is not None:
                values[number] = result
                types.append((result.shape, result.dtype))
        for key in self._dead_values[turn]:
            del values[key]
        return self._shapes.dims_after(turn, dims, tuple(types))

    def _find_dead_values(self) -> list[list[int | str]]:
        """Return for each partition the keys of the values that nothing after it reads."""
        last_use: dict[int | str, int] = {}
        for turn, (loaded, partition) in enumerate(zip_longest(self._subplans, self._plan["pieces"])):
            tensors = [*partition["inputs"], *partition["outputs"]] if partition else self._plan["results"]
            keys = [name if number is None else number for name, number, _ in tensors]
            if partition:
                keys += [name for name, _, _ in partition["outputs"]]
            if loaded:
                keys += loaded.subplan.reads
            last_use |= dict.fromkeys(keys, turn)
        return [[key for key, last in last_use.items() if last == turn] for turn in range(len(self._partitions))]


def _find_tuning(
    subplans: Sequence[_LoadedSubplan | None], shapes: BoundaryShapes, dims: Dims, refreshed_kernels: int
) -> tuple[bool, bool]:
    """Return whether all kernels are tuned for these dims, and whether any is a generic one.

    The last argument only keeps a cache from giving an answer from before a refresh.
    """
    sizes = shapes.sizes(dims)
    programs = [each.model.program_for(each.subplan.input_shapes(sizes, dims)) for each in subplans if each]
    return all(program.is_tuned for program in programs), any(program.is_generic for program in programs)


def _copy_into(out: Mapping[str, Any], results: Mapping[str, Any], feeds: Mapping[str, Any]) -> None:
    """Check `out` and fill it. That comes last, since only a partition may know the shape of an output."""
    for name in out:
        if not isinstance(results[name], np.ndarray):
            raise InputError(f"Output {name!r} is not a tensor, so it cannot go into an array. Leave it out of out.")
    types = {name: (results[name].shape, results[name].dtype) for name in out}
    for name, array in check_host_outputs(out, types, feeds).items():
        np.copyto(array, results[name])


def _boundary_constants(plan: Plan, read: Callable[[str], Array]) -> _Values:
    """Return the weights and literals that a partition reads, or that are outputs of the model."""
    tensors = [*(tensor for partition in plan["pieces"] for tensor in partition["inputs"]), *plan["results"]]
    constants: _Values = {}
    for number in sorted({number for _, number, _ in tensors if number is not None}):
        spec = plan["buffers"][number]
        if spec["kind"] == "weight":
            constants[number] = read(spec["key"])
        elif spec["kind"] == "literal":
            constants[number] = np.frombuffer(bytes.fromhex(spec["key"]), DType(spec["dtype"]).numpy)
    return constants


def _by_name(tensors: list[Shaped], values: _Values) -> dict[str, Any]:
    """Return these values by name, each in its own shape."""
    return {name: values[name] if number is None else values[number].reshape(shape) for name, number, shape in tensors}
