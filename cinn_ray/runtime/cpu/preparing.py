"""What a model does once, at load: reading its constants, and running the steps that depend on nothing else."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from cinn_ray.dtypes import Array
from cinn_ray.runtime.cpu.packing import Layout, Weights, pack
from cinn_ray.runtime.memory import aligned_bytes
from cinn_ray.runtime.model import buffers_of
from cinn_ray.runtime.plan import Plan, Step
from cinn_ray.symbolic.formulas import evaluate

RunStep = Callable[[Step, Sequence[int], Mapping[int, Array]], None]


def prepare(plan: Plan, weights: Weights, run: RunStep) -> dict[int, Array]:
    """The constants that a call reads. Any other is read when a step needs it, and dropped after the last."""
    specs, sizes = plan["buffers"], evaluate(plan["formulas"], [0] * len(plan["dims"]))
    held: dict[int, Array] = {}

    def constant(number: int) -> Array:
        if number not in held:
            kind, key = specs[number]["kind"], specs[number]["key"]
            if kind == "prepared":
                held[number] = aligned_bytes(sizes[specs[number]["bytes"]])
            else:
                held[number] = (
                    weights.read(key) if kind == "weight" else np.frombuffer(bytes.fromhex(key), np.uint8).copy()
                )
        return held[number]

    # One block for all panels: numpy asks for huge pages from 4 MiB on, and most weights are smaller.
    lengths = {
        it["buffers"][1]: sizes[specs[it["buffers"][1]]["bytes"]] for it in plan["preparation"] if it["kind"] == "pack"
    }
    block = aligned_bytes(sum(lengths.values()))
    ends = zip(lengths.items(), accumulate(lengths.values()), strict=True)
    held |= {number: block[end - length : end] for (number, length), end in ends}
    in_calls = {number for step in plan["steps"] for number in buffers_of(step)}
    last_use = {number: step for step in plan["preparation"] for number in buffers_of(step)}
    for step in plan["preparation"]:
        if step["kind"] == "pack":
            (source, target), layout = step["buffers"], Layout(*(sizes[row] for row in step["dims"]))
            if specs[source]["kind"] == "weight":
                held[target] = weights.in_panels(specs[source]["key"], layout, held[target])
            else:
                pack(constant(source), layout, held[target])
        else:
            run(step, sizes, {number: constant(number) for number in buffers_of(step)})
        for number in buffers_of(step) - in_calls:
            if last_use[number] is step:
                held.pop(number, None)
    return {
        number: constant(number) for number in in_calls if specs[number]["kind"] in ("weight", "literal", "prepared")
    }
