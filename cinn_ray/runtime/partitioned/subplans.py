"""Cutting a plan into subplans: the steps between two partitions, as a plan of their own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cinn_ray.dtypes import Array
from cinn_ray.formats.formulas import Formula, dims_under
from cinn_ray.formats.plan import BufferSpec, InputSpec, KernelStep, Plan, buffers_of, kernel_calls
from cinn_ray.runtime.binding import shape_of
from cinn_ray.runtime.feeds import carrier_shape, carrier_spec
from cinn_ray.runtime.model import Shapes


class Shaped(NamedTuple):
    """A value that a subplan, a partition or the caller takes, at the sizes of one call."""

    name: str
    number: int | None  # This is its buffer. Without one, it is passed on as a partition gave it.
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Subplan:
    """A plan whose inputs and outputs are named by their buffers' numbers. Its formulas keep the whole plan's rows."""

    plan: Plan
    reads: list[int]  # These buffers are its first inputs.
    dims: list[int]  # Each of these dims of the whole plan is brought by a further input, its carrier.

    def input_shapes(self, sizes: Sequence[int], dims: Sequence[int]) -> Shapes:
        """Return the shapes of its inputs, given the whole plan's sizes and dims."""
        tensors = [shape_of(self.plan["buffers"][number], sizes) for number in self.reads]
        return *tensors, *[carrier_shape(dims[dim]) for dim in self.dims]

    def read_tensors(self, sizes: Sequence[int]) -> list[Shaped]:
        """Return the inputs that are buffers of the whole plan."""
        return [Shaped(str(number), number, shape_of(self.plan["buffers"][number], sizes)) for number in self.reads]

    def carriers(self, dims: Sequence[int]) -> dict[str, Array]:
        """Return the other inputs by name. They are empty, so calls can share them."""
        pairs = zip(self.plan["inputs"][len(self.reads) :], self.dims, strict=True)
        return {spec["name"]: np.empty(carrier_shape(dims[dim]), np.uint8) for spec, dim in pairs}


def split_plan(plan: Plan) -> Iterator[Subplan | None]:
    """Yield a subplan before each partition and one after the last, or None where there are no steps."""
    ends = [partition["steps"] for partition in plan["pieces"]]
    made = {number for partition in plan["pieces"] for _, number, _ in partition["outputs"]}
    made |= {number for number, spec in enumerate(plan["buffers"]) if spec["kind"] == "input"}
    for first, end in pairwise([0, *ends, None]):
        steps = plan["steps"][first:end]
        preparation, touched = _needed_by(plan, steps)
        reads = [number for number in touched if number in made]
        writes = [number for number in touched if plan["buffers"][number]["kind"] == "passed" and number not in made]
        made.update(writes)
        yield _subplan(plan, steps, preparation, touched, reads, writes) if steps else None


def _needed_by(plan: Plan, steps: list[KernelStep]) -> tuple[list[KernelStep], list[int]]:
    """Return the part of the preparation that these steps depend on, and the buffers of both."""
    specs, preparation = plan["buffers"], plan["preparation"]
    writers = {number: at for at in reversed(range(len(preparation))) for number in buffers_of(preparation[at])}
    waiting, touched, needed = [number for step in steps for number in buffers_of(step)], set(), set()
    while waiting:
        if (number := waiting.pop()) not in touched:
            touched.add(number)
            waiting += (part for part, _, _ in specs[number].get("parts", ()))
            if specs[number]["kind"] == "prepared":
                needed.add(writers[number])
                waiting += buffers_of(preparation[writers[number]])
    return [preparation[at] for at in sorted(needed)], sorted(touched)


def _subplan(
    plan: Plan,
    steps: list[KernelStep],
    preparation: list[KernelStep],
    touched: list[int],
    reads: list[int],
    writes: list[int],
) -> Subplan:
    """Make a plan of some steps, whose inputs are the buffers in `reads` and whose outputs those in `writes`."""
    # Buffers keep their numbers, so those that it does not touch become blanks.
    buffers = [BufferSpec(kind="passed", key="", dtype="", shape=[], bytes=0)] * len(plan["buffers"])
    for number in touched:
        spec = buffers[number] = plan["buffers"][number].copy()
        if number in reads:
            spec["kind"], spec["key"] = "input", str(number)
        elif number in writes:
            spec["kind"], spec["key"] = "output", str(number)
    rows = {row for number in touched for row in (buffers[number]["bytes"], *buffers[number]["shape"])}
    dims = sorted(dims_under(plan["formulas"], rows.union(*map(_rows_of, steps))))
    inputs = [
        InputSpec(
            name=str(n), dtype=buffers[n]["dtype"], shape=[f"#{n}.{at}" for at in range(len(buffers[n]["shape"]))]
        )
        for n in reads
    ]
    inputs += (carrier_spec(plan["dims"][dim]) for dim in dims)
    own = Plan(
        dims=[plan["dims"][dim] for dim in dims],
        formulas=[_with_own_dims(formula, dims) for formula in plan["formulas"]],
        inputs=inputs,
        outputs=writes,
        requirements=[],
        buffers=buffers,
        preparation=preparation,
        steps=steps,
    )
    return Subplan(own, reads, dims)


def _with_own_dims(formula: Formula, dims: list[int]) -> Formula:
    """Renumber a formula that is a dim by its position in `dims`. A dim that the subplan does not need becomes 0."""
    operation, dim, _ = formula
    if operation != "dim":
        return formula
    return ("dim", dims.index(dim), 0) if dim in dims else ("int", 0, 0)


def _rows_of(step: KernelStep) -> set[int]:
    """Return the formulas that are needed to choose and call the step's kernel."""
    rows = set()
    for call in kernel_calls(step):
        rows.update(call["dims"])
        rows.update(row for _, row, _ in call["extents"])
        rows.update(side for condition in call["conditions"] for side in condition)
    return rows
