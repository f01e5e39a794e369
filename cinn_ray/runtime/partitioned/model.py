"""A model whose subplans take turns with partitions that run in another library."""

from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from itertools import zip_longest
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import InputError, ModelError
from cinn_ray.formats.formulas import evaluate
from cinn_ray.formats.plan import PartitionSpec, Plan
from cinn_ray.frontends.source import RunPartition, Source
from cinn_ray.runtime.dispatch import KernelTable
from cinn_ray.runtime.feeds import check_requirements, read_dims, read_feeds
from cinn_ray.runtime.model import MAX_BOUND_SHAPES, Model, NativeModel, Shapes, Stats, tuned_elsewhere
from cinn_ray.runtime.outputs import check_host_outputs, check_names
from cinn_ray.runtime.partitioned.subplans import Shaped, Subplan, split_plan
from cinn_ray.runtime.profile import Profile, StepProfile, describe_partition, time_call
from cinn_ray.runtime.signature import describe_outputs, describe_specs

# A call's values go by their buffers' numbers, or by name if they are only passed on as a partition gave them.
_Values: TypeAlias = dict[int | str, Any]
_Dims: TypeAlias = tuple[int, ...]  # These are the first of the plan's dims: as many as are known so far.


class _LoadedSubplan(NamedTuple):
    subplan: Subplan
    model: NativeModel


class _LoadedPartition(NamedTuple):
    spec: PartitionSpec
    run: RunPartition


class _Turn(NamedTuple):
    """What a subplan and the partition after it take. After the last subplan, the model's outputs are passed on."""

    reads: list[Shaped]
    carriers: dict[str, Array]
    passed: list[Shaped]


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
        self._plan, read = plan, cache(source.read)
        self._subplans = [
            _LoadedSubplan(subplan, make_model(subplan.plan, read)) if subplan else None for subplan in split_plan(plan)
        ]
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
        self._dims_needed = _dims_needed(plan)
        # All that follows from shapes is kept, since it takes longer than a small partition does.
        for_each_turn = lru_cache(MAX_BOUND_SHAPES * len(self._subplans))
        self._sizes = for_each_turn(self._compute_sizes)
        self._turn = for_each_turn(self._shape_turn)
        self._dims_after = for_each_turn(self._check_results)
        self._input_dims = lru_cache(MAX_BOUND_SHAPES)(self._read_input_dims)
        self._tuning = lru_cache(MAX_BOUND_SHAPES)(self._find_tuning)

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
    ) -> tuple[dict[str, Any], _Dims]:
        """Run the subplans and partitions in turn, and return the model's outputs and all its dims."""
        arrays = read_feeds(self._plan, feeds)
        dims = self._input_dims(tuple([array.shape for array in arrays]))
        values: _Values = self._constants | {number: arrays[at] for number, at in self._inputs.items()}
        for turn, (loaded, partition) in enumerate(zip_longest(self._subplans, self._partitions)):
            reads, carriers, passed = self._turn(turn, dims)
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

    def _run_partition(self, turn: int, inputs: dict[str, Any], dims: _Dims, values: _Values) -> _Dims:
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
        return self._dims_after(turn, dims, tuple(types))

    def _read_input_dims(self, shapes: Shapes) -> _Dims:
        seen = read_dims(self._plan["inputs"], shapes)
        return tuple(seen[name][0] for name in self._plan["dims"] if name in seen)

    def _shape_turn(self, turn: int, dims: _Dims) -> _Turn:
        sizes, loaded = self._sizes(dims), self._subplans[turn]
        tensors = self._partitions[turn].spec["inputs"] if turn < len(self._partitions) else self._plan["results"]
        passed = [Shaped(name, number, tuple(sizes[row] for row in rows)) for name, number, rows in tensors]
        if not loaded:
            return _Turn([], {}, passed)
        return _Turn(loaded.subplan.read_tensors(sizes), loaded.subplan.carriers(dims), passed)

    def _check_results(self, turn: int, dims: _Dims, types: tuple[tuple[tuple[int, ...], np.dtype[Any]], ...]) -> _Dims:
        """Check the shapes and types of a partition's tensors. Return `dims` with those that the shapes reveal."""
        partition, buffers = self._partitions[turn].spec, self._plan["buffers"]
        outputs = [(name, buffers[at]["dtype"], rows) for name, at, rows in partition["outputs"] if at is not None]
        tensors = [(*output, *own) for output, own in zip(outputs, types, strict=True)]
        found = {row: size for _, _, rows, shape, _ in tensors for row, size in zip(rows, shape, strict=False)}
        dims += tuple(found.get(row, 0) for row in range(len(dims), partition["dims"]))
        sizes = self._sizes(dims)
        for name, expected_dtype, rows, shape, dtype in tensors:
            expected = [sizes[row] for row in rows]
            if list(shape) != expected or dtype != expected_dtype:
                raise ModelError(
                    f"{partition['library']} gave {dtype}{list(shape)} for {name!r}, where the model's "
                    f"types imply {expected_dtype}{expected}. The model is not valid for these inputs."
                )
        return dims

    def _compute_sizes(self, dims: _Dims) -> list[int]:
        """Evaluate the formulas, and check the requirements whose dims are known. The other sizes mean nothing."""
        plan, needed = self._plan, self._dims_needed
        sizes = evaluate(plan["formulas"], [*dims, *[0] * (len(plan["dims"]) - len(dims))])
        due = [
            (relation, left, right, message)
            for relation, left, right, message in plan["requirements"]
            if max(needed[left], needed[right]) <= len(dims)
        ]
        check_requirements(due, sizes, ", ".join(map("{}={}".format, plan["dims"], dims)))
        return sizes

    def _find_tuning(self, dims: _Dims, refreshed_kernels: int) -> tuple[bool, bool]:
        """Return whether all kernels are tuned for these dims, and whether any is a generic one.

        The last argument only keeps the cache from giving an answer from before a refresh.
        """
        sizes = self._sizes(dims)
        programs = [each.model.program_for(each.subplan.input_shapes(sizes, dims)) for each in self._subplans if each]
        return all(program.is_tuned for program in programs), any(program.is_generic for program in programs)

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


def _dims_needed(plan: Plan) -> list[int]:
    """Return for each formula how many of the first dims must be known to evaluate it."""
    needed: list[int] = []
    for operation, left, right in plan["formulas"]:
        if operation == "dim":
            needed.append(left + 1)
        elif operation == "int":
            needed.append(0)
        else:
            needed.append(max(needed[left], needed[right]))
    return needed
