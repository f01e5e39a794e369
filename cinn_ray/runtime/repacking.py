"""Giving a loaded model's constant matrices the layouts that other kernels read.

A new layout is made from a packed copy, since the model's files may have changed or gone since it was loaded.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

from cinn_ray.dtypes import DType
from cinn_ray.formats.formulas import evaluate
from cinn_ray.formats.manifest import Packing
from cinn_ray.formats.plan import Plan
from cinn_ray.runtime.dispatch import BufferKey, KernelTable, Layouts
from cinn_ray.runtime.packing import Layout, packed_copy, unpack_columns
from cinn_ray.runtime.preparing import ConstantMemory

T = TypeVar("T")
# Plans that share a packed matrix also share its new layouts. The key is the old copy's `id` and the new packing, and
# the value holds both copies, so that the `id` stays taken.
Repacked: TypeAlias = dict[tuple[int, Packing], tuple[Any, Any]]


def repack(
    plan: Plan, kernels: KernelTable, held: Mapping[BufferKey, T], memory: ConstantMemory[T], repacked: Repacked
) -> dict[BufferKey, T]:
    """Return the `held` constants with each matrix in just the layouts that these kernels read."""
    used = Layouts(plan).of_steps(kernels)[len(plan["preparation"]) :]
    wanted = {key for keys in used for key in keys if isinstance(key, tuple)}
    constants = {key: each for key, each in held.items() if key in wanted or not isinstance(key, tuple)}
    sizes = evaluate(plan["formulas"], [0] * len(plan["dims"]))
    old_packings = {key[0]: key[1] for key in held if isinstance(key, tuple)}
    for number, packing in sorted(key for key in wanted if key not in held):
        spec, old = plan["buffers"][number], held[number, old_packings[number]]
        if (id(old), packing) not in repacked:
            k, n = (sizes[row] for row in spec["shape"])
            layout = Layout(k, n, DType(spec["dtype"]), *old_packings[number])
            panels = layout.view(memory.download(old, layout.bytes))
            matrix = unpack_columns(layout, panels, 0, n, is_transposed=True, shape=(n, k)).T
            repacked[id(old), packing] = old, memory.upload(packed_copy(matrix, packing).reshape(-1).view("u1"))
        constants[number, packing] = repacked[id(old), packing][1]
    return constants
