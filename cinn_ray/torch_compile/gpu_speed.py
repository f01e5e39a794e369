"""Telling whether the kernels that a call would run on a GPU are far slower than PyTorch's."""

from math import prod
from typing import NamedTuple

from cinn_ray.backends.gpu.launches import SizedKernel
from cinn_ray.formats.gpu_manifest import VariantSpec
from cinn_ray.formats.plan import Plan
from cinn_ray.runtime.feeds import compute_sizes
from cinn_ray.runtime.gpu.programs import GpuProgram
from cinn_ray.runtime.model import Shapes

NOT_STORED = "no kernels are stored for a part's products"
NOT_TUNED = "a product has no tuned kernel for its shape"
MISALIGNED = "an operand of a product is not aligned"
LONG_ROWS = "a reduction of a few long rows has no tuned kernel"

MAX_SMALL_PRODUCT = 1 << 18  # Any kernel does so many multiply-adds in about the time that a launch takes.
MIN_LONG_ROW = 1 << 19  # Where rows are few, PyTorch spreads such a one over the device. A generic kernel may not.
_MAX_FEW_ROWS = 64


class Verdict(NamedTuple):
    """Why a program is slow, if it is, and what the addresses of its inputs must be for it to be fast."""

    reason: str
    alignments: list[tuple[int, int]]  # Each is the position of an input of the plan, and a number of bytes.


def judge(plan: Plan, program: GpuProgram, shapes: Shapes) -> Verdict:
    """Look at the kernel that each step runs for inputs of these shapes."""
    sizes, alignments = compute_sizes(plan, shapes), set[tuple[int, int]]()
    for spec, step in zip(plan["steps"], program.whole.steps, strict=True):
        call, kernel = program.binder.choose(spec, sizes)
        extents, is_untuned = {name: sizes[row] for name, row, _ in call["extents"]}, kernel.status == "untuned"
        if "R" in extents:
            is_split = step.sized.counter_bytes or step.sized.stage_count > 1
            if is_untuned and not is_split and extents["R"] >= MIN_LONG_ROW and 0 < extents["S"] <= _MAX_FEW_ROWS:
                return Verdict(LONG_ROWS, [])
        elif prod(extents.values()) > MAX_SMALL_PRODUCT:
            assert isinstance(step.sized, SizedKernel), "only the plans of 0.1.0 have other steps, and none on a GPU"
            if is_untuned or _is_plain_loops(variant := step.sized.best_variant):
                return Verdict(NOT_TUNED, [])
            places = ((step.buffers[at].base, size) for at, size in variant["alignments"])
            alignments.update((base, size) for base, size in places if 0 <= base < len(shapes))
    return Verdict("", sorted(alignments))


def _is_plain_loops(variant: VariantSpec) -> bool:
    """Return whether a variant has neither a call of cuBLASLt nor a module of Triton's."""
    return not any("gemm" in stage or stage.get("file", "").endswith(".py") for stage in variant["stages"])
