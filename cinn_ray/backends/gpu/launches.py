"""From a GPU binary's manifest and one shape to the launches that run it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from cinn_ray.backends.gpu.library import WORKSPACE_ALIGNMENT, Library, PreparedGemm, prepare_gemm
from cinn_ray.errors import InputError
from cinn_ray.formats.formulas import evaluate
from cinn_ray.formats.gpu_manifest import MAX_ACCESS_BYTES, Manifest, VariantSpec, library_gemm, unmet_guards

_MAX_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class WorkingMemory:
    """The device addresses that kernels use beside their buffers. Counters must start at 0, and are left so."""

    scratch: int
    counters: int
    status: int  # An int32 that a kernel sets when it finds an index out of bounds.


@dataclass(frozen=True)
class Launch:
    """One stage at one shape and with given addresses, ready to be enqueued."""

    name: str
    grid: tuple[int, int]
    threads: int
    parameters: bytes
    buffers: Sequence[tuple[int, int]]  # Each pair is a parameter's position, and the group's buffer that it holds.
    file: str = ""
    shared_bytes: int = 0
    gemm: PreparedGemm | None = None  # A call of a library has this, and its last parameter is the workspace.


class SizedKernel:
    """A kernel at one shape, with the variants that are right for it.

    Guards and the library's consent depend on the shape, and are settled here. Alignments depend on a call's addresses,
    so `launches` makes the last choice. Scratch and counters are sized for whichever variant that takes.
    """

    def __init__(self, manifest: Manifest, dims: Sequence[int], library: Library | None = None) -> None:
        self._sizes = sizes = evaluate(manifest["formulas"], dims)
        self._variants: list[VariantSpec] = []
        self.gemm: PreparedGemm | None = None
        self.refusal = ""  # Why the library does not take this shape.
        for variant in manifest["variants"]:
            if unmet_guards(variant, sizes):
                continue
            if spec := library_gemm(variant):
                prepared = prepare_gemm(spec, sizes, library)
                if isinstance(prepared, str):
                    self.refusal = prepared
                    continue
                self.gemm = prepared
            self._variants.append(variant)
            if not variant["alignments"]:  # It takes any addresses, so no later variant would run.
                break
        stages = [stage for variant in self._variants for stage in variant["stages"]]
        if any(sizes[stage["blocks"]] > _MAX_BLOCKS for stage in stages):
            raise InputError("A tensor has more rows than one GPU launch can take. Run it in smaller batches.")
        self.scratch_bytes: int = max(sizes[variant["scratch_bytes"]] for variant in self._variants)
        self.counter_bytes: int = max(sizes[variant["counter_bytes"]] for variant in self._variants)
        self.best_variant = self._variants[0]  # It runs if the addresses meet its alignments.
        self.stage_count = len(self.best_variant["stages"])
        # Only the first variant can call a library, whose workspace then follows that variant's scratch memory.
        self._workspace_offset = sizes[self._variants[0]["scratch_bytes"]]
        if self.gemm:
            self.stage_count += self.gemm.call_count - 1
            end = self._workspace_offset + WORKSPACE_ALIGNMENT + self.gemm.workspace_bytes
            self.scratch_bytes = max(self.scratch_bytes, end + -end % MAX_ACCESS_BYTES)
        self.can_fail = any(kind == "status" for stage in stages for kind, _ in stage["parameters"])

    def launches(self, buffers: Sequence[int], memory: WorkingMemory) -> list[Launch]:
        """Return the launches of the first variant whose alignments these addresses meet.

        A stage without blocks is left out, since the driver refuses an empty grid.
        """
        sizes = self._sizes
        variant = next(
            each for each in self._variants if not any(buffers[at] % size for at, size in each["alignments"])
        )
        # A parameter of these kinds is its base plus a formula's value, and one of the `fixed` kinds needs no formula.
        bases = {"scratch": memory.scratch, "counters": memory.counters, "size": 0}
        fixed = {"status": memory.status, "null": 0}
        found = []
        for stage in variant["stages"]:
            if sizes[stage["blocks"]]:
                words = [
                    buffers[at] if kind == "buffer" else fixed[kind] if kind in fixed else bases[kind] + sizes[at]
                    for kind, at in stage["parameters"]
                ]
                grid = sizes[stage["blocks"]], sizes[stage["parts"]]
                used = [(number, at) for number, (kind, at) in enumerate(stage["parameters"]) if kind == "buffer"]
                gemm = self.gemm if "gemm" in stage else None
                if gemm:
                    workspace = memory.scratch + self._workspace_offset
                    words.append(workspace + -workspace % WORKSPACE_ALIGNMENT)
                packed, file, shared = array("q", words).tobytes(), stage.get("file", ""), stage.get("shared_bytes", 0)
                found.append(Launch(stage["name"], grid, stage["threads"], packed, used, file, shared, gemm))
        return found
