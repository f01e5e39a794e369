"""A plan at one shape as launches and matrix products."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from cinn_ray.backends.gpu.manifest import SizedKernel
from cinn_ray.backends.gpu.products import Product
from cinn_ray.dtypes import DType
from cinn_ray.records import Binary
from cinn_ray.runtime.dispatch import KernelTable, choose_kernel, lay_out_arena
from cinn_ray.runtime.plan import Plan, Step
from cinn_ray.symbolic.buckets import GENERIC

_ALIGNMENT = 256  # That of CUDA's allocations, which cuBLAS is fastest with.
FIXED, IN_ARENA = -1, -2
Place = tuple[int, int]  # (position in the call's list of arrays, 0), (FIXED, address) or (IN_ARENA, offset).


@dataclass(frozen=True)
class SizedStep:
    number: int
    buffers: Sequence[Place]
    work: tuple[Any, SizedKernel] | Product  # A kernel comes after its loaded module.

    @property
    def arrays(self) -> list[int]:
        return [position for position, _ in self.buffers if position >= 0]

    def addresses(self, arrays: Sequence[int], arena: int) -> list[int]:
        bases = {FIXED: 0, IN_ARENA: arena}
        return [arrays[where] if where >= 0 else bases[where] + offset for where, offset in self.buffers]


class Stretch:
    """Steps that may be replayed as one graph, for as long as the arrays that they touch stay where they are."""

    def __init__(self, steps: Sequence[SizedStep]) -> None:
        self.steps = steps
        self.arrays = sorted({position for step in steps for position in step.arrays})
        self.launch_count = sum(1 if isinstance(step.work, Product) else step.work[1].stage_count for step in steps)


@dataclass(frozen=True)
class Program:
    whole: Stretch
    pieces: Sequence[Stretch]  # Those that touch none of the caller's arrays, and those between.
    scratch_offset: int
    arena_bytes: int
    counter_bytes: int
    can_fail: bool
    is_tuned: bool
    is_generic: bool
    dims: tuple[int, ...]  # The model's.


class Dispatcher:
    def __init__(self, plan: Plan, kernels: KernelTable, load: Callable[[bytes], Any]) -> None:
        self._plan, self._kernels, self._load = plan, kernels, load
        self._modules: dict[str, Any] = {}

    def program(self, steps: Sequence[Step], sizes: Sequence[int], places: Mapping[int, Place]) -> Program:
        """`places` holds all buffers but those in the arena."""
        offsets, end = lay_out_arena(self._plan, sizes, _ALIGNMENT)
        placed = {**places, **{number: (IN_ARENA, offset) for number, offset in offsets.items()}}
        sized, kernels, records = [], [], []
        for number, step in enumerate(steps):
            if step["kind"] == "matmul":
                product = Product(DType(step["dtype"]), [sizes[row] for row in step["dims"]])
                sized.append(SizedStep(number, [placed[each] for each in step["buffers"]], product))
                continue
            variant, record = choose_kernel(step, sizes, self._kernels)
            module = self._module(record.binary)
            kernel = SizedKernel(module.manifest, [sizes[row] for row in variant["dims"]])
            sized.append(SizedStep(number, [placed[each] for each in variant["buffers"]], (module, kernel)))
            kernels.append(kernel)
            records.append(record)
        return Program(
            whole=Stretch(sized),
            pieces=[Stretch(list(run)) for _, run in groupby(sized, lambda step: bool(step.arrays))],
            scratch_offset=end,
            arena_bytes=end + max((kernel.scratch_bytes for kernel in kernels), default=0),
            counter_bytes=max((kernel.counter_bytes for kernel in kernels), default=0),
            can_fail=any(kernel.can_fail for kernel in kernels),
            is_tuned=all(record.status != "untuned" for record in records),
            is_generic=any(record.bucket == GENERIC for record in records),
            dims=tuple(sizes[: len(self._plan["dims"])]),
        )

    def _module(self, binary: Binary) -> Any:
        return self._modules.get(binary.hash) or self._modules.setdefault(binary.hash, self._load(binary.code))
