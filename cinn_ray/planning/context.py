"""Finding the steps of a session's plan that run only once, as an encoder and its cross-attention's keys do."""

from collections.abc import Collection, Sequence, Set

from cinn_ray.formats.plan import BufferSpec, KernelStep, buffers_of, kernel_calls

_CONSTANT_KINDS = ("weight", "literal", "prepared", "matrix")


def find_context_steps(
    steps: Sequence[KernelStep], buffers: Sequence[BufferSpec], inputs: Collection[str], changing_rows: Set[int]
) -> list[int]:
    """Return the positions of the steps that depend on these inputs alone, or none if no matmul is among them."""
    fed = {number for number, spec in enumerate(buffers) if spec["kind"] == "input" and spec["key"] in inputs}
    known = fed | {number for number, spec in enumerate(buffers) if spec["kind"] in _CONSTANT_KINDS}
    unwritten = {number for number, spec in enumerate(buffers) if spec["kind"] == "arena"}
    found, has_matmul = [], False
    for position, step in enumerate(steps):
        touched = buffers_of(step)
        is_fixed = all(changing_rows.isdisjoint(call["dims"]) for call in kernel_calls(step))
        if is_fixed and all(number in known or number in unwritten for number in touched):
            found.append(position)
            known |= touched
            if not fed.isdisjoint(touched):
                fed |= touched & unwritten
                has_matmul = has_matmul or any(name == "K" for name, _, _ in step["generic"]["extents"])
        unwritten -= touched
    return found if has_matmul else []
