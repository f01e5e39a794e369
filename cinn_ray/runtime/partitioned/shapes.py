"""The sizes of the values that pass between a model's subplans and partitions, some of which only a partition tells."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cinn_ray.dtypes import Array
from cinn_ray.errors import ModelError
from cinn_ray.formats.formulas import evaluate
from cinn_ray.formats.plan import Plan
from cinn_ray.runtime.feeds import check_requirements, read_dims
from cinn_ray.runtime.model import MAX_BOUND_SHAPES, Shapes
from cinn_ray.runtime.partitioned.subplans import Shaped, Subplan

Dims: TypeAlias = tuple[int, ...]  # These are the first of the plan's dims: as many as are known so far.


class Turn(NamedTuple):
    """What a subplan and the partition after it take. After the last subplan, the model's outputs are passed on."""

    reads: list[Shaped]
    carriers: dict[str, Array]
    passed: list[Shaped]


class BoundaryShapes:
    """Computes and checks the shapes of a call. All is cached, since it takes longer than a small partition does.

    The caches form a reference cycle, so this holds nothing that owns weights or a library's session.
    """

    def __init__(self, plan: Plan, subplans: Sequence[Subplan | None]) -> None:
        self._plan, self._subplans, self._dims_needed = plan, subplans, _dims_needed(plan)
        for_each_turn = lru_cache(MAX_BOUND_SHAPES * len(subplans))
        self.sizes = for_each_turn(self._compute_sizes)
        self.turn = for_each_turn(self._shape_turn)
        self.dims_after = for_each_turn(self._check_results)
        self.input_dims = lru_cache(MAX_BOUND_SHAPES)(self._read_input_dims)

    def _read_input_dims(self, shapes: Shapes) -> Dims:
        seen = read_dims(self._plan["inputs"], shapes)
        return tuple(seen[name][0] for name in self._plan["dims"] if name in seen)

    def _shape_turn(self, turn: int, dims: Dims) -> Turn:
        sizes, subplan = self.sizes(dims), self._subplans[turn]
        partitions = self._plan["pieces"]
        tensors = partitions[turn]["inputs"] if turn < len(partitions) else self._plan["results"]
        passed = [Shaped(name, number, tuple(sizes[row] for row in rows)) for name, number, rows in tensors]
        if not subplan:
            return Turn([], {}, passed)
        return Turn(subplan.read_tensors(sizes), subplan.carriers(dims), passed)

    def _check_results(self, turn: int, dims: Dims, types: tuple[tuple[tuple[int, ...], np.dtype[Any]], ...]) -> Dims:
        """Check the shapes and types of a partition's tensors. Return `dims` with those that the shapes reveal."""
        partition, buffers = self._plan["pieces"][turn], self._plan["buffers"]
        outputs = [(name, buffers[at]["dtype"], rows) for name, at, rows in partition["outputs"] if at is not None]
        tensors = [(*output, *own) for output, own in zip(outputs, types, strict=True)]
        found = {row: size for _, _, rows, shape, _ in tensors for row, size in zip(rows, shape, strict=False)}
        dims += tuple(found.get(row, 0) for row in range(len(dims), partition["dims"]))
        sizes = self.sizes(dims)
        for name, expected_dtype, rows, shape, dtype in tensors:
            expected = [sizes[row] for row in rows]
            if list(shape) != expected or dtype != expected_dtype:
                raise ModelError(
                    f"{partition['library']} gave {dtype}{list(shape)} for {name!r}, where the model's "
                    f"types imply {expected_dtype}{expected}. The model is not valid for these inputs."
                )
        return dims

    def _compute_sizes(self, dims: Dims) -> list[int]:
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
