"""A loaded model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cinn_ray.backends.cpu.launcher import ABSOLUTE, NEEDS_A_COPY, STATUS_BITS, NativeRunner, Place
from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import InputError
from cinn_ray.runtime.dispatch import Dispatcher, KernelTable, Program
from cinn_ray.runtime.feeds import compute_sizes, read_feeds
from cinn_ray.runtime.memory import POOLED_FROM, OutputPool, aligned_bytes
from cinn_ray.runtime.plan import BufferSpec, Plan, Step, variants
from cinn_ray.symbolic.formulas import evaluate

_MOST_BOUND_SHAPES = 1024


@dataclass
class Stats:
    hits: int = 0  # Groups whose kernels were in the database.
    compiles: int = 0  # Groups that `load` compiled.
    untuned_calls: int = 0  # Calls of `run` that used a kernel that was not tuned for their shape.
    generic_calls: int = 0  # Those of them that fell outside the stored buckets.


@dataclass(frozen=True, slots=True)
class _Call:
    """All that follows from the shapes of a call's inputs."""

    program: Program
    outputs: tuple[tuple[tuple[int, ...], np.dtype[Any], int], ...]


class Model:
    """Made by `cinn_ray.load`."""

    def __init__(
        self,
        plan: Plan,
        read_weight: Callable[[str], Array],
        kernels: KernelTable,
        runner: NativeRunner,
        threads: int,
        stats: Stats,
    ) -> None:
        self.stats = stats
        self.input_names = tuple(spec["name"] for spec in plan["inputs"])
        self.output_names = tuple(plan["buffers"][number]["key"] for number in plan["outputs"])
        self._plan = plan
        self._execute = runner.run
        self._dispatcher = Dispatcher(plan, kernels, runner, threads)
        self._calls: dict[object, _Call] = {}
        self._pool = OutputPool()
        self._arenas: list[Array] = []
        self._constants = self._prepare(read_weight)
        self._places = _addresses(self._constants)
        for number, spec in enumerate(plan["buffers"]):
            if spec["kind"] == "input":
                self._places[number] = (self.input_names.index(spec["key"]), 0)
        self._places |= {number: (len(self.input_names) + slot, 0) for slot, number in enumerate(plan["outputs"])}

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """The model's outputs by name, in arrays that belong to the caller."""
        try:
            arrays = [feeds[name] for name in self.input_names]
            call = self._calls[len(feeds), *[(array.shape, array.dtype) for array in arrays]]
        except (KeyError, AttributeError, TypeError, IndexError):
            arrays = read_feeds(self._plan, feeds)
            call = self._bind(arrays)
        program = call.program
        outputs = [
            np.empty(shape, dtype) if size < POOLED_FROM else self._pool.empty(shape, dtype, size)
            for shape, dtype, size in call.outputs
        ]
        status = self._launch(program, arrays + outputs)
        if status == NEEDS_A_COPY:
            status = self._launch(program, read_feeds(self._plan, feeds) + outputs)
        if status:
            raise _index_error(self._plan["steps"], status)
        if not program.is_tuned:
            self.stats.untuned_calls += 1
            self.stats.generic_calls += program.is_generic
        return dict(zip(self.output_names, outputs))  # noqa: B905 (the keyword alone costs a twentieth of a small call)

    def _launch(self, program: Program, arrays: list[Array]) -> int:
        if not program.arena_bytes:
            return self._execute(program.code, arrays)
        try:
            arena = self._arenas.pop()  # Each concurrent call gets one of its own.
        except IndexError:
            arena = aligned_bytes(program.arena_bytes)
        if arena.size < program.arena_bytes:
            arena = aligned_bytes(program.arena_bytes + program.arena_bytes // 8)
        arrays.append(arena)
        status = self._execute(program.code, arrays)
        self._arenas.append(arena)
        return status

    def _bind(self, arrays: Sequence[Array]) -> _Call:
        key = (len(arrays), *[(array.shape, array.dtype) for array in arrays])
        if call := self._calls.get(key):
            return call
        sizes = compute_sizes(self._plan, [array.shape for array in arrays])
        specs = [self._plan["buffers"][number] for number in self._plan["outputs"]]
        program = self._dispatcher.program(self._plan["steps"], sizes, self._places, len(arrays) + len(specs))
        call = _Call(
            program, tuple((_shape(spec, sizes), DType(spec["dtype"]).numpy, sizes[spec["bytes"]]) for spec in specs)
        )
        if len(self._calls) >= _MOST_BOUND_SHAPES:
            self._calls.clear()
        self._calls[key] = call
        return call

    def _prepare(self, read_weight: Callable[[str], Array]) -> dict[int, Array]:
        """The constants that `run` reads, after running the steps that depend on nothing else."""
        plan = self._plan
        sizes = evaluate(plan["formulas"], [0] * len(plan["dims"]))
        constants = {}
        for number, spec in enumerate(plan["buffers"]):
            if spec["kind"] == "weight":
                constants[number] = read_weight(spec["key"])
            elif spec["kind"] == "literal":
                constants[number] = np.frombuffer(bytes.fromhex(spec["key"]), np.uint8).copy()
            elif spec["kind"] == "prepared":
                constants[number] = aligned_bytes(sizes[spec["bytes"]])
        if status := self._launch(self._dispatcher.program(plan["preparation"], sizes, _addresses(constants), 0), []):
            raise _index_error(plan["preparation"], status)
        parts = [part for step in plan["steps"] for part in (variants(step) if step["kind"] == "kernel" else [step])]
        return {number: constants[number] for part in parts for number in part["buffers"] if number in constants}


def _addresses(constants: Mapping[int, Array]) -> dict[int, Place]:
    return {number: (ABSOLUTE, array.ctypes.data) for number, array in constants.items()}


def _shape(spec: BufferSpec, sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sizes[row] for row in spec["shape"])


def _index_error(steps: Sequence[Step], status: int) -> InputError:
    step = steps[status >> STATUS_BITS]
    assert step["kind"] == "kernel", "a matrix product cannot fail"
    return InputError(
        f"An index is out of bounds in {' or '.join(step['gathers'])}. An axis of size n takes -n to n - 1."
    )
