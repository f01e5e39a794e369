"""Choosing each step's kernel for a shape, and placing its buffers."""

from collections.abc import Mapping, Sequence

from cinn_ray.records import StoredKernel
from cinn_ray.runtime.plan import KernelStep, Plan, Variant
from cinn_ray.symbolic.buckets import GENERIC, Extent, bucket_label

KernelTable = Mapping[tuple[str, str], StoredKernel]  # By FusionInfo hash and bucket.


def find_leaf(step: KernelStep, sizes: Sequence[int]) -> Variant | None:
    return next((leaf for leaf in step["leaves"] if all(sizes[a] == sizes[b] for a, b in leaf["conditions"])), None)


def bucket_of(variant: Variant, sizes: Sequence[int]) -> str:
    return bucket_label([Extent(name, sizes[row], is_static) for name, row, is_static in variant["extents"]])


def cell_of(step: KernelStep, sizes: Sequence[int]) -> tuple[Variant, str] | None:
    """The leaf and the bucket that these sizes fall in, stored or not."""
    return (leaf, bucket_of(leaf, sizes)) if (leaf := find_leaf(step, sizes)) else None


def choose_kernel(step: KernelStep, sizes: Sequence[int], kernels: KernelTable) -> tuple[Variant, StoredKernel]:
    if (leaf := find_leaf(step, sizes)) and (record := kernels.get((leaf["fusion_hash"], bucket_of(leaf, sizes)))):
        return leaf, record
    return step["generic"], kernels[step["generic"]["fusion_hash"], GENERIC]


def lay_out_arena(plan: Plan, sizes: Sequence[int], alignment: int) -> tuple[dict[int, int], int]:
    """The byte offset of each buffer that lies in the arena, and where the last one ends."""
    slots: dict[str, int] = {}
    in_arena = {number: spec for number, spec in enumerate(plan["buffers"]) if spec["kind"] == "arena"}
    for spec in in_arena.values():
        slots[spec["key"]] = max(slots.get(spec["key"], 0), -(-sizes[spec["bytes"]] // alignment) * alignment)
    offsets, end = {}, 0
    for slot, size in slots.items():
        offsets[slot], end = end, end + size
    return {number: offsets[spec["key"]] for number, spec in in_arena.items()}, end
